//! Quantizes a tile in the kernel that has computed it, with the bits that the separate quantizer would give.

use bittile::device_fn;
use bittile::lang::*;
use bittile_formats::ScaleLayout;

use super::input::{quantize_groups, stored_form};
use super::rounding::{Extremes, Grid, Stored, is_finite};
use crate::InputPlan;

/// Packed scales are written a word at a time.
const SCALES_PER_WORD: u32 = 4;

impl InputPlan {
    /// Whether [`quantize_tile`] takes tiles that are `width` wide, of a matrix of `cols` columns.
    pub(crate) fn fits_tiles(&self, width: i32, cols: u32) -> bool {
        let width = width.cast_unsigned();
        match self.group {
            Some(_) => width.is_multiple_of(self.least_width()),
            None => self.marks_in_codes() || width >= cols && !self.needs_extremes(),
        }
    }

    /// The columns whose group scales are written together.
    pub(crate) fn least_width(&self) -> u32 {
        let is_packed = self.packs_e4m3 || self.layout == Some(ScaleLayout::PackedUe8m0);
        self.group.unwrap_or(1) * if is_packed { SCALES_PER_WORD } else { 1 }
    }

    /// Whether the scale is fixed, and a code can say that its value was not finite. Else the row's scale has to.
    fn marks_in_codes(&self) -> bool {
        !self.scheme.dynamic && self.scheme.dtype.is_float() && self.scheme.dtype.bits() == 8
    }
}

/// Writes `values` to `out` at `row` and `col`, quantized. Round them to the model's type first.
///
/// `row` is the first row, or a column of rows in which -1 is none. `col` is a multiple of the tile's width, which
/// [`InputPlan::fits_tiles`] must allow. What the tile holds past the last column does not matter.
#[device_fn]
pub(crate) fn quantize_tile(
    values: Tile<f32>,
    [row, col]: [Tile<i32>; 2],
    out: ActivationsMut,
    plan: InputPlan,
    stored: Stored,
) {
    let ([height, width], scheme, cols) = (values.shape(), plan.scheme, out.spec().values.cols);
    require(plan.fits_tiles(width, cols), format_args!("a tile of {width} columns cannot be quantized as {scheme}"));
    let inside = (col + Tile::col_indices(width)).lt(out.cols());
    let mut values = if cols.is_multiple_of(width.cast_unsigned()) { values } else { inside.select(values, 0.0) };

    let (grid, row_scales) = if plan.group.is_some() {
        (quantize_groups(values, [row, col], out, plan, stored), stored.global_factor(scheme.rounding))
    } else if plan.marks_in_codes() {
        values = is_finite(values).select(values, f32::NAN);
        let grid = Grid::fixed(scheme, stored);
        (grid, grid.scale)
    } else {
        let extremes = Extremes::of_runs(values, inside, width, scheme);
        let grid = if scheme.dynamic { Grid::spanning(scheme, extremes, stored) } else { Grid::fixed(scheme, stored) };
        (grid, extremes.mark(grid.scale))
    };
    out.store_values([row, col], stored_form(grid.round(values), grid, plan));

    let row_zeros = grid.zero.filter(|_| plan.group.is_none() && out.spec().zero_points);
    if out.spec().row_scales {
        if when(col.eq(0)) {
            out.store_row_scales(row, row_scales.repeat_to([height, 1]));
            if let Some(zeros) = row_zeros {
                out.store_zeros((row, 0), zeros.cast::<i32>().repeat_to([height, 1]));
            }
        }
    }
}
