//! Packs and unpacks the second and third array of weights with offsets or multipliers.

use super::pack::{Packer, Tile};
use super::unpack::by_row;
use super::{GroupScales, PackedLayout, paired};
use crate::error::ensure;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::matrix::{Compound, Source, Term};
use crate::{Code, DType, Granularity, QuantizedMatrix, Result, WeightScheme};

impl PackedLayout {
    /// The most by which a stored scale, and a stored offset, are multiplied on their way into a weight.
    #[doc(hidden)]
    pub fn reach(&self) -> [f32; 2] {
        let code = match self.code {
            Code::Int { bits } if self.offsets => ((1u32 << bits) - 1) as f32,
            code => code.max_magnitude().max(1.0),
        };
        let multiplier = f32::from(self.multipliers.map_or(1, |levels| levels.highest().max(levels.zero())));
        [code * multiplier, multiplier]
    }

    /// The bound on a stored scale and offset, each times its [reach](Self::reach), under which no weight overflows
    /// the operand. It leaves room for the rounding of both.
    #[doc(hidden)]
    pub fn largest_weight(&self) -> f32 {
        self.operand.max_value() * (63.0 / 64.0)
    }

    pub(super) fn unpack_compound(
        &self,
        [n, k]: [usize; 2],
        GroupScales { size, dtype, .. }: GroupScales,
        codes: StoredCodes,
        [second, third]: [&[u8]; 2],
    ) -> Result<QuantizedMatrix> {
        let plain = WeightScheme::new(self.code, Granularity::Group(size), dtype);
        let scheme = WeightScheme { offset: self.offsets, multipliers: self.multipliers, ..plain };
        let groups = k.div_ceil(size as usize);
        let (spans, terms) = (groups.div_ceil(scheme.groups_per_span()), 1 + usize::from(self.offsets));
        let Some(levels) = self.multipliers else {
            let [scales, offsets] = [second, third].map(|array| {
                StoredScales::row_major(by_row(array, dtype.bytes_for(1), n, groups, paired).into(), dtype, groups)
            });
            let source = Source { codes, scales, zeros: None, globals: Vec::new() };
            let compound = Compound::new(scheme, Some(offsets), [None, None]);
            return QuantizedMatrix::compound(scheme, [n, k], source, compound, None);
        };

        let floats = bytes::Bytes::from(by_row(second, 2 * terms, n, spans, paired));
        let floats = |term: usize| StoredScales {
            bytes: floats.slice(2 * term..),
            dtype,
            row_stride: terms * spans,
            group_stride: terms,
        };
        let bits = self.multiplier_bits() as usize;
        let element = (terms * bits).div_ceil(8);
        let integers = by_row(third, element, n, groups, paired);
        let multipliers = |term: usize| {
            let at = term * bits;
            let own: Vec<u8> =
                integers.chunks(element).map(|own| (own[at / 8] >> (at % 8)) & (u8::MAX >> (8 - bits))).collect();
            let fits = own.iter().all(|&own| u32::from(own) >> levels.bits == 0);
            ensure!(fits, "a packed multiplier does not fit in {} bits", levels.bits);
            Ok(StoredCodes::in_rows(own.into(), 8, Packing::Unsigned, Along::K, groups))
        };
        let multipliers = [Some(multipliers(0)?), self.offsets.then(|| multipliers(1)).transpose()?];
        let compound = Compound::new(scheme, self.offsets.then(|| floats(1)), multipliers);
        let source = Source { codes, scales: floats(0), zeros: None, globals: Vec::new() };
        QuantizedMatrix::compound(scheme, [n, k], source, compound, None)
    }
}

impl Packer<'_> {
    /// A kernel may meet a scale with any code and multiplier, since it reads past a matrix into the next. So the check
    /// is of the worst.
    pub(super) fn compound_scales(&self, tile: Tile) -> Result<()> {
        let (layout, dtype) = (self.layout, self.matrix.scheme().scale_type);
        let per_span =
            layout.multipliers.zip(layout.groups).map_or(1, |(levels, own)| (levels.span / own.size) as usize);
        let groups = tile.steps.clone().map(|span| span * per_span);
        let [mut scales, offsets] =
            [Term::Scale, Term::Offset].map(|term| self.matrix.read_floats(term, tile.rows.clone(), groups.clone()));
        let (reach, largest) = (layout.reach(), layout.largest_weight());
        for (at, (&scale, &offset)) in scales.iter().zip(&offsets).enumerate() {
            let [scale, offset] = [scale, offset].map(|bits| dtype.decode(bits));
            let row = tile.rows.start + at % tile.rows.len();
            ensure!(
                scale.abs() * reach[0] + offset.abs() * reach[1] <= largest,
                "row {row}, group {} has the scale {scale}{}, whose weights {} cannot hold{}",
                (tile.steps.start + at / tile.rows.len()) * per_span,
                if layout.offsets { format!(" and the offset {offset}") } else { String::new() },
                layout.operand,
                if layout.operand == DType::F16 && (scale + offset).is_finite() { "; use bf16" } else { "" }
            );
        }
        let together = layout.offsets && layout.multipliers.is_some();
        if together {
            scales.iter_mut().zip(offsets).for_each(|(scale, offset)| *scale |= offset << 16);
        }
        self.place(&scales, dtype.bits() << u32::from(together), tile);
        Ok(())
    }

    pub(super) fn offsets(&self, tile: Tile) -> Result<()> {
        let offsets = self.matrix.read_floats(Term::Offset, tile.rows.clone(), tile.steps.clone());
        self.place(&offsets, self.matrix.scheme().scale_type.bits(), tile);
        Ok(())
    }

    pub(super) fn multipliers(&self, tile: Tile) -> Result<()> {
        let (bits, [rows, groups]) = (self.layout.multiplier_bits(), [tile.rows.len(), tile.steps.len()]);
        let mut elements = vec![0; rows * groups];
        for term in [Term::Scale, Term::Offset] {
            let multipliers = self.matrix.read_multipliers(term, tile.rows.clone(), tile.steps.clone())?;
            for (row, own) in multipliers.chunks(groups).enumerate() {
                let elements = elements[row..].iter_mut().step_by(rows);
                elements.zip(own).for_each(|(element, &own)| *element |= u32::from(own) << (term as u32 * bits));
            }
        }
        self.place(&elements, bits << u32::from(self.layout.offsets), tile);
        Ok(())
    }
}
