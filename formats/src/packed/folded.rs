//! MXFP4 weights whose scales a kernel folds into the decoded fp8 values, so that its sums need no scale for each 32
//! columns. e5m2 holds e2m1 times any of 27 powers of two exactly, and a row's own scale puts its groups among those.
//!
//! | Array | Holds |
//! |---|---|
//! | codes | A word for 8 weights of one row and group: magnitudes in the order of K, as the selectors of two `prmt` |
//! | group scales | A byte in [`PackedLayout::FOLDED_SCALES`]: the e5m2 exponent field of half the scale |
//! | row scales | The power of two that is left |
//!
//! A group of zeros may have any scale, and gets the nearest of those bytes.

use std::ops::RangeInclusive;

use rayon::prelude::*;

use super::pack::{Packer, Tile};
use super::{Encoding, PackedLayout, Piece, Placement, Register};
use crate::{Code, DType, Error, QuantizedMatrix, Result, in_pool};

/// An e8m0 scale less its byte, in a row whose own scale is 1.
const USUAL_BASE: i32 = 127 - PackedLayout::FOLDED_SCALE_OF_ONE;
/// The bits of an e2m1 code but its sign.
const MAGNITUDE: u8 = 7;
/// Rows that one task looks at.
const BAND: usize = 64;

impl PackedLayout {
    /// The bytes of folded scales. With any of them, or with 0, every code decodes to a finite value.
    #[doc(hidden)]
    pub const FOLDED_SCALES: RangeInclusive<i32> = 1..=27;
    /// The byte that stands for 1.
    #[doc(hidden)]
    pub const FOLDED_SCALE_OF_ONE: i32 = 14;

    /// This layout with its scales folded, if it has such a form. Only some matrices [fit](Self::can_fold) that.
    #[doc(hidden)]
    pub fn folding(self) -> Option<Self> {
        let has_mx_scales = self.groups.is_some_and(|own| own.dtype == DType::E8m0 && own.size >= 32 && !own.per_panel);
        let has_form = (self.code, self.operand) == (Code::E2M1, DType::E4m3) && has_mx_scales && !self.row_scales;
        has_form.then_some(Self { folded: true, row_scales: true, ..self })
    }

    /// Undoes [`folding`](Self::folding).
    #[doc(hidden)]
    #[must_use]
    pub fn unfolded(self) -> Self {
        Self { folded: false, row_scales: self.row_scales && !self.folded, ..self }
    }

    /// Whether folding changes no weight of `matrix`, which is regularized. It reads the codes of few rows.
    #[doc(hidden)]
    pub fn can_fold(matrix: &QuantizedMatrix) -> bool {
        bases(matrix).is_ok()
    }

    /// What is taken off the e8m0 scales of a row, and the row's own scale. `low` and `high` are the extremes of those
    /// whose groups are not all zeros; without any, `low` is the larger.
    #[doc(hidden)]
    pub fn fold_row(row: usize, [low, high]: [i32; 2]) -> Result<(i32, f32)> {
        let (least, most) = (high - Self::FOLDED_SCALES.end(), low - Self::FOLDED_SCALES.start());
        if least > most {
            let (span, limit) = (high - low, Self::FOLDED_SCALES.end() - Self::FOLDED_SCALES.start());
            return Err(Error::Invalid(format!(
                "the scales of row {row} differ by 2^{span}, and the layer was packed for at most 2^{limit}; load it anew"
            )));
        }
        let base = USUAL_BASE.clamp(least, most);
        Ok((base, f32::from_bits(((127 + base - USUAL_BASE) as u32) << 23)))
    }
}

/// [`PackedLayout::fold_row`] for each row.
pub(super) fn bases(matrix: &QuantizedMatrix) -> Result<Vec<(i32, f32)>> {
    let size = matrix.scheme().granularity.cols().unwrap_or(u32::MAX) as usize;
    let band = |first: usize| {
        let rows = first..matrix.rows().min(first + BAND);
        let scales = matrix.read_floats(crate::matrix::Term::Scale, rows.clone(), 0..matrix.group_count());
        let fold = |row: usize| {
            let own = scales[row - first..].iter().step_by(rows.len()).map(|&scale| scale as i32);
            if let Ok(usual @ (USUAL_BASE, _)) = PackedLayout::fold_row(row, extremes(own.clone())) {
                return Ok(usual);
            }
            let codes = matrix.codes(row..row + 1)?;
            let live = own.zip(codes.chunks(size)).filter(|(_, codes)| codes.iter().any(|code| code & MAGNITUDE != 0));
            PackedLayout::fold_row(row, extremes(live.map(|(scale, _)| scale)))
        };
        rows.clone().map(fold).collect::<Vec<_>>()
    };
    let rows: Vec<_> = in_pool(|| (0..matrix.rows()).into_par_iter().step_by(BAND).flat_map_iter(band).collect());
    rows.into_iter().collect()
}

fn extremes(scales: impl Iterator<Item = i32>) -> [i32; 2] {
    scales.fold([255, 0], |[low, high], scale| [low.min(scale), high.max(scale)])
}

impl Packer<'_> {
    /// Turns the e8m0 `scales` of a tile into folded ones.
    pub(super) fn fold_scales(&self, scales: &mut [u32], tile: &Tile) {
        let (low, high) = PackedLayout::FOLDED_SCALES.into_inner();
        for group in scales.chunks_mut(tile.rows.len()) {
            for (scale, &(base, _)) in group.iter_mut().zip(&self.folds[tile.rows.clone()]) {
                *scale = (*scale as i32 - base).clamp(low, high) as u32;
            }
        }
    }
}

/// Turns the folded scales of each row into e8m0 again.
pub(super) fn unfold_scales(scales: &mut [u8], row_scales: &[f32]) {
    let groups = scales.len() / row_scales.len();
    for (row, row_scale) in scales.chunks_mut(groups).zip(row_scales) {
        let base = USUAL_BASE + (row_scale.to_bits() >> 23) as i32 - 127;
        row.iter_mut().for_each(|scale| *scale = (i32::from(*scale) + base).clamp(0, 254) as u8);
    }
}

impl Placement {
    /// The signs of a word's first register lie on top of its bytes, and those of its second on top of the low nibbles.
    pub(super) fn folded() -> Self {
        let register = |index: u32| {
            let (word, second) = (index / 4 * 2 + index % 2, (index / 2 % 2) as i32);
            let signs = Piece { word, shift: 4 * second, mask: 0x8080_8080 };
            let magnitude = |slot: i32| Piece { word, shift: 4 * slot - 16 * second, mask: 7u32 << (8 * slot) };
            Register { pieces: [signs].into_iter().chain((0..4).map(magnitude)).collect(), offset: 0 }
        };
        let registers = (0..8).map(register).collect();
        Self { bits: 4, slot: 8, encoding: Encoding::Float { magnitude_at: 0 }, registers }
    }
}
