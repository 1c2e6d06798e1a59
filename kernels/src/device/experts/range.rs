//! Keeps inner activations within f16, where the product of gate and up can overflow though the result does not.
//!
//! A row that would overflow is stored divided by a power of two, its *gain*, and down multiplies its sums by that. Every
//! other row has the gain 1, and the bits that it would have without any of this.

use bittile::lang::*;
use bittile::{Stream, device_fn};

use super::padded;

/// Columns that share a gain until their row is complete. It is no tiling's choice, so that the bits are not either.
const RUN: i32 = 16;
/// The least magnitude that f16 rounds to infinity.
const OVERFLOW: f32 = 65520.0;
/// The exponent that the largest value of a run gets, if it would overflow.
const SAFE_EXPONENT: i32 = 14;
/// How many gains of runs a block looks at together.
const GAINS_AT_ONCE: i32 = 4096;

/// The width of the gains of rows of `inner` values: one for each run, and then the row's.
pub(crate) fn gain_columns(inner: usize) -> usize {
    inner.div_ceil(RUN as usize) + 1
}

/// The gains of the first `rows` rows, as a column.
pub(super) fn of_rows(gains: Matrix<f32>, rows: i32) -> Tile<f32> {
    gains.load([0, gains.width() - 1], [rows, 1])
}

/// The rows of inner activations that one tile of rows writes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ranged {
    pub out: MatrixMut<Any>,
    pub gains: MatrixMut<f32>,
    pub counters: Counters,
    /// The number of the tile of rows.
    pub tile: Scalar<i32>,
}

/// Stores `values` from column `col` on. The block that completes the rows gives each a single gain.
#[device_fn]
pub(super) fn store_in_range(values: Tile<f32>, col: Scalar<i32>, to: Ranged) {
    let (shape, width) = (values.shape(), values.shape()[1]);
    let inside = Tile::row_indices(shape[0]).lt(to.out.rows()) & (col + Tile::col_indices(width)).lt(to.out.cols());
    let magnitudes = inside.select(values.abs(), 0.0);
    // A run past the end may land on the row's gain, which is written later.
    let first_run = (0, col / RUN);
    // One maximum of the whole tile takes far fewer shuffles than one of each run.
    if when(magnitudes.max_along(0).max_along(1).lt(OVERFLOW)) {
        to.out.store((0, col), values.cast_to(to.out.dtype()));
        to.gains.store(first_run, Tile::full([shape[0], width / RUN], 1.0));
    } else {
        let largest = magnitudes.max_runs(1, RUN);
        let exponent = largest.ge(OVERFLOW).select((largest.to_bits() >> 23) - (127 + SAFE_EXPONENT), 0);
        to.out.store((0, col), (values * power_of_two(-exponent).repeat_to(shape)).cast_to(to.out.dtype()));
        to.gains.store(first_run, power_of_two(exponent));
    }

    // Split tiles count from the first counter up.
    let counter = Stream::COUNTERS as i32 - 1 - to.tile;
    if when(to.counters.arrive(counter, to.out.cols().div_ceil(width))) {
        if when(join_runs(to.gains, shape[0]).gt(1.0)) {
            rescale(to);
        }
    }
}

/// Gives each of up to `rows` rows the largest gain of its runs, and returns the largest of all.
#[device_fn]
fn join_runs(gains: MatrixMut<f32>, rows: i32) -> Scalar<f32> {
    let runs = gains.width() - 1;
    let height = (GAINS_AT_ONCE / padded(runs)).clamp(1, padded(rows));
    let mut largest = Tile::full([1, 1], 1.0);
    for row in range(0, gains.rows(), height).with_plain_loads() {
        let of_runs = gains.load((row, 0), [height, padded(runs)]);
        let joined = Tile::col_indices(padded(runs)).lt(runs).select(of_runs, 1.0).max_along(1);
        gains.store((row, runs), joined);
        largest = largest.max(joined.max_along(0));
    }
    largest
}

/// Brings every run to its row's gain. It is rarely needed, so it is small and slow.
#[device_fn]
fn rescale(Ranged { out, gains, .. }: Ranged) {
    const WIDTH: i32 = 512;
    for row in range(0, out.rows(), 1).with_plain_loads() {
        let joined = gains.get((row, gains.width() - 1));
        for col in range(0, out.cols(), WIDTH).with_plain_loads() {
            let own = gains.load([row, (col + Tile::col_indices(WIDTH)) / RUN], [1, WIDTH]);
            out.store(
                [row, col],
                (out.load([row, col], [1, WIDTH]).cast::<f32>() * (own / joined)).cast_to(out.dtype()),
            );
        }
    }
}

fn power_of_two(exponent: Tile<i32>) -> Tile<f32> {
    Tile::from_bits((exponent + 127) << 23)
}

/// For a quantizer, which reads f32: `values` with the precision of f16, but not its limit.
pub(super) fn rounded_like_f16(values: Tile<f32>) -> Tile<f32> {
    values.abs().lt(OVERFLOW).select(values.cast::<f16>().cast::<f32>(), values)
}
