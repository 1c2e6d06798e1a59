//! Hands the tiles that a kernel computes on to the next GEMM, with as much of that one's input stage as pays.

use bittile::lang::*;
use bittile::{Stream, Tiling, device_fn};
use bittile_formats::DType;

use super::input::quantize_share;
use super::quantize_tile::quantize_tile;
use super::rounding::{Extremes, Stored};
use crate::InputPlan;

/// Split tiles count from the first counter up.
const LAST_COUNTER: i32 = Stream::COUNTERS as i32 - 1;
/// The most columns that a block stages, and extremes of tiles that it joins, in one step.
const COLUMNS_AT_ONCE: u32 = 4096;
const LEAST_COLUMNS: u32 = 512;
const TILES_AT_ONCE: i32 = 256;

/// The parameters with which such a kernel ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlet {
    /// The result as it is. Without it, each tile is quantized by itself.
    pub plain: Option<MatrixMut<Any>>,
    /// The next GEMM's input. The block that completes rows of `plain` writes it, if they are at most `most_rows` in all.
    pub staged: Option<ActivationsMut>,
    /// A column of minima and maxima in turn: those of the whole result, and then those of each tile.
    pub extremes: Option<MatrixMut<f32>>,
    pub stored: Option<Matrix<f32>>,
    pub columns: Option<Matrix<i32>>,
    pub most_rows: Scalar<i32>,
    pub counters: Option<Counters>,
    pub plan: Option<InputPlan>,
    /// The model's type.
    pub dtype: DType,
}

/// Where a tile lies in the result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub row: Scalar<i32>,
    /// Its first column, or a row of all its columns in which -1 is none.
    pub col: Tile<i32>,
    /// Its number among the tiles of its rows, and how many those are.
    pub index: Scalar<i32>,
    pub across: i32,
}

impl Outlet {
    /// What the result is rounded to.
    pub fn result_type(self) -> DType {
        self.plain.map_or(self.dtype, |plain| plain.dtype())
    }

    /// Takes each tile of the result exactly once.
    pub fn write(self, values: Tile<f32>, at: Place) {
        let narrowed = values.cast_to(self.result_type());
        // An accumulator spreads a row over many warps, whose extremes would meet in shared memory.
        let in_rows = || narrowed.reshape(values.shape()).cast::<f32>();
        match (self.plain, self.staged, self.plan, self.stored) {
            (Some(plain), ..) => {
                plain.store([at.row, at.col], narrowed);
                match self.extremes {
                    Some(extremes) => stage_after_all(self, *plain, in_rows(), at, extremes),
                    None if self.staged.is_some() => stage_if_complete(self, *plain, values.shape()[0], at),
                    None => {}
                }
            }
            (None, Some(out), Some(plan), Some(stored)) => {
                // Scales are stored for a few rows past the last, whose sums may be anything.
                let height = values.shape()[0];
                let values = if plan.layout.is_some() && height > 1 {
                    (at.row + Tile::row_indices(height)).lt(out.rows()).select(in_rows(), 0.0)
                } else {
                    in_rows()
                };
                quantize_tile(values, [at.row, at.col], out, plan, Stored::load(stored, 0));
            }
            _ => require(false, "the kernel has no output"),
        }
    }

    fn is_last(self, counter: impl IntoTile<i32>, blocks: impl IntoTile<i32>) -> Scalar<bool> {
        let counters = self.counters.expect("tiles that wait for each other have counters");
        counters.arrive(LAST_COUNTER - counter.into_tile(), blocks)
    }
}

/// Tiles of one row complete it by themselves. Taller ones are for so few rows that one block stages them all.
#[device_fn]
fn stage_if_complete(to: Outlet, plain: Matrix<Any>, height: i32, at: Place) {
    if height == 1 && at.across == 1 {
        return stage_row(to, plain, at.row, None);
    }
    let (first, rows) = if height == 1 { (at.row, 1.into_tile()) } else { (0.into_tile(), plain.rows()) };
    if when(plain.rows().le(to.most_rows)) {
        if when(to.is_last(first, rows.div_ceil(height) * at.across)) {
            for row in range(first, first + rows, 1) {
                stage_row(to, plain, row, None);
            }
        }
    }
}

/// For a scale per tensor. The last block leaves the extremes of all tiles for whichever kernel quantizes.
#[device_fn]
fn stage_after_all(to: Outlet, plain: Matrix<Any>, values: Tile<f32>, at: Place, extremes: MatrixMut<f32>) {
    let ([height, width], scheme) = (values.shape(), to.plan.expect("only a quantizer needs extremes").scheme);
    let cols = if at.col.shape() == [1, 1] { at.col + Tile::col_indices(width) } else { at.col };
    let inside = (at.row + Tile::row_indices(height)).lt(plain.rows()) & cols.ge(0) & cols.lt(plain.cols());
    let own = Extremes::of_runs(inside.select(values, 0.0), inside, width, scheme).of_finite_runs();
    let tile = at.row / height * at.across + at.index;
    store_extremes(extremes, tile + 1, own);

    let tiles = plain.rows().div_ceil(height) * at.across;
    if when(to.is_last(0, tiles)) {
        let all = store_extremes(extremes, 0.into_tile(), of_tiles(*extremes, tiles));
        if to.staged.is_some() {
            for row in range(0, plain.rows().le(to.most_rows).select(plain.rows(), 0), 1) {
                stage_row(to, plain, row, Some(all));
            }
        }
    }
}

/// Joins a column of extremes, and stores them as pair number `pair`.
fn store_extremes(to: MatrixMut<f32>, pair: Scalar<i32>, Extremes { low, high }: Extremes) -> Extremes {
    let joined = Extremes { low: low.min_along(0), high: high.max_along(0) };
    to.store((pair * 2, 0), joined.low);
    to.store((pair * 2 + 1, 0), joined.high);
    joined
}

#[device_fn]
fn of_tiles(extremes: Matrix<f32>, tiles: Scalar<i32>) -> Extremes {
    let shape = [TILES_AT_ONCE, 1];
    let (mut low, mut high) = (Tile::full(shape, f32::INFINITY), Tile::full(shape, f32::NEG_INFINITY));
    for first in range(0, tiles, TILES_AT_ONCE).with_plain_loads() {
        // Past the end, the last tile counts again.
        let pair = (first + Tile::row_indices(TILES_AT_ONCE) + 1).min(tiles);
        low = low.min(extremes.load((pair * 2, 0), shape));
        high = high.max(extremes.load((pair * 2 + 1, 0), shape));
    }
    Extremes { low, high }
}

/// The whole input stage, for one row.
#[device_fn]
fn stage_row(to: Outlet, plain: Matrix<Any>, row: Scalar<i32>, extremes: Option<Extremes>) {
    let out = to.staged.expect("a row is staged only if there is a place for it");
    let step = out.spec().values.cols.next_power_of_two().clamp(LEAST_COLUMNS, COLUMNS_AT_ONCE);
    if let Some((plan, stored)) = to.plan.zip(to.stored) {
        let t = Tiling::new(1, 1, step.max(plan.least_width()) as i32);
        return quantize_share(plain, [row; 2], 0.into_tile(), stored, to.columns, extremes, out, plan, t);
    }
    let (columns, shape) = (to.columns.expect("a stage quantizes or reorders"), [1, step as i32]);
    for col in range(0, out.cols(), shape[1]).with_plain_loads() {
        out.store_values([row, col], plain.load([row, columns.load((0, col), shape)], shape));
    }
}
