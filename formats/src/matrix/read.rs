//! Reads rectangles of a matrix's codes, scales and zero points through the selections of its parts. Ranges are
//! within the matrix: the public methods have checked them.

use std::ops::Range;

use super::storage::StoredCodes;
use super::transpose::{self, Column, SIDE};
use super::{GlobalScale, Part, QuantizedMatrix, Select, Term};
use crate::{Code, Result};

/// The smallest range that holds all of `indices`.
fn extent(indices: impl Iterator<Item = usize> + Clone) -> Range<usize> {
    indices.clone().min().unwrap_or(0)..indices.max().map_or(0, |last| last + 1)
}

impl Part {
    fn has_cheap_columns(&self) -> bool {
        self.step == 1 && self.source.codes.is_column_major()
    }
}

impl QuantizedMatrix {
    /// The parts that hold some of `rows`, each with those rows.
    pub(super) fn parts_in(&self, rows: Range<usize>) -> impl Iterator<Item = (&Part, Range<usize>)> {
        let first = self.parts.partition_point(|part| part.rows.end <= rows.start);
        let overlap = move |part: &Part| part.rows.start.max(rows.start)..part.rows.end.min(rows.end);
        self.parts[first..].iter().map(move |part| (part, overlap(part))).take_while(|(_, rows)| !rows.is_empty())
    }

    /// Which row of its source's scales a row uses.
    fn scale_row(&self, part: &Part, row: usize) -> usize {
        self.scheme.granularity.rows().map_or(0, |block| part.source_row(row) / block as usize)
    }

    /// Whether each aligned run of `count` rows takes its scales from one stored row.
    pub(crate) fn rows_share_scales(&self, count: usize) -> bool {
        let shared = |part: &Part, row: usize| {
            self.scale_row(part, row) == self.scale_row(part, (row + count).min(part.rows.end) - 1)
        };
        self.scheme.granularity.rows().is_some_and(|block| (block as usize).is_multiple_of(count))
            && self.parts.iter().all(|part| {
                let is_aligned = part.step == 1 && part.first.is_multiple_of(count);
                part.rows.start.is_multiple_of(count)
                    && (is_aligned || part.rows.clone().step_by(count).all(|row| shared(part, row)))
            })
    }

    /// Whether a few columns cost as much to read as whole rows.
    pub(crate) fn gathers_columns(&self) -> bool {
        self.parts.iter().any(|part| matches!(part.cols, Select::List(_)) && !part.has_cheap_columns())
    }

    /// Whether each row's codes lie in consecutive bytes.
    pub(crate) fn is_row_major(&self) -> bool {
        self.parts.iter().all(|part| part.source.codes.is_row_major())
    }

    /// The code that padding holds when there are no zero points.
    pub(crate) fn padding_code(code: Code) -> u8 {
        code.nearest(0.0)
    }

    /// Writes the code at `(rows.start + r, cols.start + c)` to `out[r * stride + c]`.
    pub(crate) fn read_codes(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
        out: &mut [u8],
        stride: usize,
    ) -> Result<()> {
        for (part, own) in self.parts_in(rows.clone()) {
            let out = &mut out[(own.start - rows.start) * stride..];
            let source_rows = part.source_row(own.start)..part.source_row(own.end - 1) + 1;
            match (&part.cols, part.step) {
                (&Select::From(start), 1) => {
                    part.source.codes.read(source_rows, start + cols.start..start + cols.end, out, stride)?;
                    continue;
                }
                _ if part.has_cheap_columns() => {
                    let cols: Vec<_> = cols.clone().map(|col| part.cols.get(col)).collect();
                    part.source.codes.pick(source_rows, &cols, Self::padding_code(self.scheme.code), out, stride);
                }
                _ => self.gather_codes(part, own.clone(), cols.clone(), out, stride)?,
            }
            let padding: Vec<usize> = cols.clone().filter(|&col| part.cols.get(col).is_none()).collect();
            if !padding.is_empty()
                && let Some(zeros) = self.zeros(own)?
            {
                for (zeros, out) in zeros.chunks(self.group_count).zip(out.chunks_mut(stride)) {
                    padding.iter().for_each(|&col| out[col - cols.start] = zeros[self.groups.of(col)]);
                }
            }
        }
        Ok(())
    }

    /// Reads the whole span of the selected columns, and picks from that.
    fn gather_codes(
        &self,
        part: &Part,
        rows: Range<usize>,
        cols: Range<usize>,
        out: &mut [u8],
        stride: usize,
    ) -> Result<()> {
        let span = extent(cols.clone().filter_map(|col| part.cols.get(col)));
        // Padding reads the column after the span, which holds the padding code.
        let from: Vec<usize> =
            cols.clone().map(|col| part.cols.get(col).map_or(span.len(), |col| col - span.start)).collect();
        let width = (span.len() + 1).next_multiple_of(SIDE) | 64;
        let source_rows = part.source_row(rows.start)..part.source_row(rows.end - 1) + 1;
        let mut stored = vec![Self::padding_code(self.scheme.code); source_rows.len() * width];
        part.source.codes.read(source_rows, span, &mut stored, width)?;
        for row in (1..rows.len()).filter(|_| part.step > 1) {
            stored.copy_within(row * part.step * width..(row * part.step + 1) * width, row * width);
        }
        stored.resize(rows.len().next_multiple_of(SIDE) * width, 0);

        // Transposed, sixteen rows of a column move as one.
        let mut columns: Vec<Column> = Vec::with_capacity(width);
        for (done, band) in (0..rows.len()).step_by(SIDE).zip(stored.chunks(SIDE * width)) {
            columns.clear();
            (0..width).step_by(SIDE).for_each(|col| columns.extend(transpose::columns(&band[col..], width)));
            for (at, from) in from.chunks(SIDE).enumerate() {
                let mut block = [[0; SIDE]; SIDE];
                block.iter_mut().zip(from).for_each(|(column, &from)| *column = columns[from]);
                let out = &mut out[done * stride + at * SIDE..];
                transpose::store(&transpose::transposed(block), [rows.len() - done, from.len()], out, stride);
            }
        }
        Ok(())
    }

    /// The bits of the stored scales or offsets of `groups` in `rows`, group by group, without their multipliers.
    pub(crate) fn read_floats(
        &self,
        term: Term,
        rows: Range<usize>,
        groups: impl ExactSizeIterator<Item = usize> + Clone,
    ) -> Vec<u32> {
        let mut out = vec![0; rows.len() * groups.len()];
        for (part, own) in self.parts_in(rows.clone()) {
            let scales = if term == Term::Scale { Some(&part.source.scales) } else { part.compound.offsets.as_ref() };
            let Some(scales) = scales else { continue };
            let groups: Vec<usize> = groups.clone().filter_map(|group| part.stored_float(group)).collect();
            let scale_rows: Vec<usize> = own.clone().map(|row| self.scale_row(part, row)).collect();
            let out = &mut out[own.start - rows.start..];
            scales.read(&scale_rows, &groups, out, rows.len());
            let negated = term == Term::Offset && part.compound.negated_offsets;
            let sign = u32::from(negated) << (scales.dtype.bits() - 1);
            let written = out.chunks_mut(rows.len()).flat_map(|group| &mut group[..own.len()]);
            if scales.dtype != self.scheme.scale_type {
                written.for_each(|bits| *bits = self.scheme.scale_type.encode(scales.dtype.decode(*bits ^ sign)));
            } else if negated {
                written.for_each(|bits| *bits ^= sign);
            }
        }
        out
    }

    /// The zero points of `groups` in `rows`, row-major. Empty without zero points.
    pub(crate) fn read_zeros(&self, rows: Range<usize>, groups: Range<usize>) -> Result<Vec<u8>> {
        self.read_integers(|part| part.source.zeros.as_ref(), rows, groups)
    }

    /// The same for the unsigned multipliers of scales or of offsets.
    pub(crate) fn read_multipliers(&self, term: Term, rows: Range<usize>, groups: Range<usize>) -> Result<Vec<u8>> {
        self.read_integers(|part| part.compound.multipliers[term as usize].as_ref(), rows, groups)
    }

    fn read_integers(
        &self,
        of: impl Fn(&Part) -> Option<&StoredCodes>,
        rows: Range<usize>,
        groups: Range<usize>,
    ) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(rows.len() * groups.len());
        for (part, rows) in self.parts_in(rows) {
            let Some(integers) = of(part) else { continue };
            let groups: Vec<usize> = groups.clone().filter_map(|group| part.groups.get(group)).collect();
            let span = extent(groups.iter().copied());
            let scale_rows = self.scale_row(part, rows.start)..self.scale_row(part, rows.end - 1) + 1;
            let mut stored = vec![0; scale_rows.len() * span.len()];
            integers.read(scale_rows.clone(), span.clone(), &mut stored, span.len())?;
            for row in rows {
                let stored = &stored[(self.scale_row(part, row) - scale_rows.start) * span.len()..];
                out.extend(groups.iter().map(|group| stored[group - span.start]));
            }
        }
        Ok(out)
    }

    /// The global scales of `rows`. Empty without them.
    pub(crate) fn read_globals(&self, rows: Range<usize>) -> Vec<GlobalScale> {
        let of_row = |part: &Part, row| match part.source.globals[..] {
            [only] => Some(only),
            ref each => each.get(part.source_row(row)).copied(),
        };
        self.parts_in(rows).flat_map(|(part, rows)| rows.filter_map(move |row| of_row(part, row))).collect()
    }
}
