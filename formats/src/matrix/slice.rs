//! Cuts and joins matrices without reading a code. Nothing is requantized: a cut may fall inside a group, a block or
//! a packed word, and every weight keeps its value.

use std::ops::Range;

use super::{ColumnGroups, Part, QuantizedMatrix, Select};
use crate::Result;
use crate::error::ensure;

impl Select {
    fn skip(&self, range: Range<usize>) -> Select {
        match self {
            Select::From(start) => Select::From(start + range.start),
            Select::List(list) => Select::List(list[range].into()),
        }
    }

    /// The selection of `indices` from this one. Negative indices stay padding.
    pub(super) fn pick(&self, indices: &[i32]) -> Select {
        let pick = |&index: &i32| usize::try_from(index).ok().and_then(|index| self.get(index));
        Select::List(indices.iter().map(|index| pick(index).map_or(-1, |index| index as i32)).collect())
    }
}

fn check_range(what: &str, range: &Range<usize>, extent: usize) -> Result<()> {
    ensure!(!range.is_empty() && range.end <= extent, "{what} {range:?} are empty, or not within 0..{extent}");
    Ok(())
}

impl QuantizedMatrix {
    /// The outputs in `rows`.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        self.step_rows(rows, 1)
    }

    /// Every `step`-th of `rows`, from the first. Gate and up rows that alternate come apart with a step of 2.
    #[doc(hidden)]
    pub fn step_rows(&self, rows: Range<usize>, step: usize) -> Result<Self> {
        check_range("rows", &rows, self.rows())?;
        ensure!((1..=self.rows()).contains(&step), "a step of {step} rows is not within 1..={}", self.rows());
        let taken_before = |row: usize| (row - rows.start).div_ceil(step);
        let cut = |(part, own): (&Part, Range<usize>)| {
            let taken = taken_before(own.start)..taken_before(own.end);
            let first = part.source_row(rows.start + taken.start * step);
            let step = if taken.len() > 1 { part.step * step } else { 1 };
            (!taken.is_empty()).then(|| Part { rows: taken, first, step, ..part.clone() })
        };
        Ok(self.with_parts(self.parts_in(rows.clone()).filter_map(cut).collect()))
    }

    /// The inputs in `cols`. With act-order the result keeps the scales of every group.
    pub fn slice_cols(&self, cols: Range<usize>) -> Result<Self> {
        check_range("columns", &cols, self.cols)?;
        let (groups, kept) = match &self.groups {
            ColumnGroups::Single => (ColumnGroups::Single, 0..1),
            &ColumnGroups::Uniform { size, origin } => (
                ColumnGroups::Uniform { size, origin: (origin + cols.start) % size },
                self.groups.of(cols.start)..self.groups.of(cols.end - 1) + 1,
            ),
            ColumnGroups::Listed(list) => (ColumnGroups::Listed(list[cols.clone()].into()), 0..self.group_count),
        };
        let cut = |part: &Part| Part {
            cols: part.cols.skip(cols.clone()),
            groups: part.groups.skip(kept.clone()),
            ..part.clone()
        };
        let parts = self.parts.iter().map(cut).collect();
        Ok(QuantizedMatrix { scheme: self.scheme, cols: cols.len(), groups, group_count: kept.len(), parts })
    }

    /// Stacks matrices along N, as for fused QKV or gate and up. Each keeps its own scales, global ones too.
    ///
    /// They must agree in scheme, in K and in which group each column uses.
    pub fn fuse(matrices: &[QuantizedMatrix]) -> Result<Self> {
        ensure!(!matrices.is_empty(), "there are no matrices to fuse");
        let (first, mut parts, mut rows) = (&matrices[0], Vec::new(), 0);
        for (index, matrix) in matrices.iter().enumerate() {
            let (scheme, cols) = (matrix.scheme, matrix.cols);
            ensure!(scheme == first.scheme, "cannot fuse: part {index} is {scheme}, but part 0 is {}", first.scheme);
            ensure!(cols == first.cols, "cannot fuse: part {index} has K = {cols}, but part 0 has {}", first.cols);
            ensure!(
                (&matrix.groups, matrix.group_count) == (&first.groups, first.group_count),
                "cannot fuse: part {index} groups its columns differently from part 0 (another g_idx or K origin)"
            );
            let moved = |part: &Part| Part { rows: rows + part.rows.start..rows + part.rows.end, ..part.clone() };
            parts.extend(matrix.parts.iter().map(moved));
            rows += matrix.rows();
        }
        Self::check_shape(rows, first.cols)?;
        Ok(first.with_parts(parts))
    }

    /// Undoes a [`Regularized::columns`](super::Regularized::columns) map: drops the padding and puts each column back
    /// where it was.
    #[doc(hidden)]
    pub fn restore_columns(&self, columns: &[i32]) -> Result<Self> {
        ensure!(columns.len() == self.cols, "the column map has {} entries for {} columns", columns.len(), self.cols);
        let mut live: Vec<i32> = (0..self.cols as i32).filter(|&col| columns[col as usize] >= 0).collect();
        live.sort_unstable_by_key(|&col| columns[col as usize]);
        let is_permutation = (0..).zip(&live).all(|(original, &col)| columns[col as usize] == original);
        ensure!(is_permutation && !live.is_empty(), "the column map does not name each original column once");
        let groups = ColumnGroups::Listed(live.iter().map(|&col| self.groups.of(col as usize) as u32).collect());
        let groups = if self.groups == ColumnGroups::Single { ColumnGroups::Single } else { groups };
        let parts = self.parts.iter().map(|part| Part { cols: part.cols.pick(&live), ..part.clone() }).collect();
        Ok(QuantizedMatrix { cols: live.len(), groups, ..self.with_parts(parts) })
    }

    pub(super) fn with_parts(&self, parts: Vec<Part>) -> Self {
        QuantizedMatrix { groups: self.groups.clone(), parts, ..*self }
    }
}
