//! Rotations on the tensor cores. Each matrix is stored transposed, as weights are.
//!
//! A matrix of signs has 16 bits, and so makes exact products. Whatever is f32 is multiplied as a sum of 16-bit terms.

use bittile::lang::*;
use bittile::{device_fn, quant_kernel};
use bittile_formats::DType;

use super::outlet::{Outlet, Place};
use crate::InputPlan;

/// The columns that a block of [`rotate_rows`] computes.
pub(crate) const ROTATED_COLUMNS: i32 = 128;
/// The length along K of a step.
const STEP: i32 = 32;

/// How many blocks of [`rotate_segments`] share a row of `cols`, where `outer` and `inner` have these sides.
pub(crate) fn blocks_across(cols: i32, [outer, inner]: [i32; 2], height: i32) -> i32 {
    let rounded_up = |length: i32, unit: i32| (length + unit - 1) / unit;
    if outer == 1 { rounded_up(cols, height * inner) } else { cols / (outer * inner) * rounded_up(outer, height) }
}

fn sides(outer: Option<Matrix<Any>>, inner: Matrix<Any>) -> [i32; 2] {
    [outer.map_or(1, |outer| outer.width()), inner.width()]
}

/// Multiplies a row by the parts of a `Rotation`, and adds `added`. The row is cut into *segments* as long as `inner`
/// is wide, which take the place of tokens in the products. A block computes `height` of them.
#[quant_kernel(
    id = "bittile_kernels::input::rotate_segments",
    grid = [x.rows(), blocks_across(x.width(), sides(outer, inner), height)],
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn rotate_segments(
    x: Matrix<Any>,
    scale: Matrix<f32>,
    outer: Option<Matrix<Any>>,
    inner: Matrix<Any>,
    before: Option<Matrix<f16>>,
    after: Option<Matrix<f16>>,
    places: Option<Matrix<i32>>,
    added: Option<Matrix<Any>>,
    height: i32,
    plain: Option<MatrixMut<Any>>,
    staged: Option<ActivationsMut>,
    extremes: Option<MatrixMut<f32>>,
    stored: Option<Matrix<f32>>,
    columns: Option<Matrix<i32>>,
    most_rows: Scalar<i32>,
    counters: Option<Counters>,
    plan: Option<InputPlan>,
    dtype: DType,
) {
    let (sides @ [segments, length], is_exact) = (sides(outer, inner), plan.is_some());
    let (shape, flat, across) = ([height, length], [1, height * length], blocks_across(x.width(), sides, height));
    let (row, index) = (block_id(0), if across == 1 { 0.into_tile() } else { block_id(1) });
    let (scale, inner) = (scale.get([0, 0]), inner.load([0, 0], [length, length]).t());
    let times_inner = |segments| product(segments, inner, Tile::zeros(shape), is_exact);

    let (values, col) = if let Some(outer) = outer {
        let (size, slices) = (segments * length, (segments + height - 1) / height);
        let (start, first) = (index / slices * size, index % slices * height);
        let mixed = mix_segments(x, [row, start], (outer, first), (before, places), shape, is_exact);
        let values = times_inner((mixed * scale).cast_to(DType::F32)).reshape(flat);
        let own = first * length + Tile::col_indices(flat[1]);
        let col = match places.map(|places| places.load((0, first * length), flat)) {
            None if size == x.width() || segments % height == 0 => index * flat[1],
            place => own.lt(size).select(start + place.unwrap_or(own), -1),
        };
        (after.map_or(values, |signs| values * signs.load((0, first * length), flat).cast::<f32>()), col)
    } else {
        let col = index * flat[1];
        ((times_inner(x.load([row, col], flat).reshape(shape)) * scale).reshape(flat), col)
    };
    let values = added.map_or(values, |added| values + added.load([row, col], flat).cast::<f32>());
    let outlet = Outlet { plain, staged, extremes, stored, columns, most_rows, counters, plan, dtype };
    outlet.write(values, Place { row, col, index, across });
}

/// Some rows of `outer`, from the given one on, times the segments of the block that starts at `start`.
#[device_fn]
fn mix_segments(
    x: Matrix<Any>,
    [row, start]: [Scalar<i32>; 2],
    (outer, first): (Matrix<Any>, Scalar<i32>),
    (signs, places): (Option<Matrix<f16>>, Option<Matrix<i32>>),
    shape @ [height, length]: [i32; 2],
    is_exact: bool,
) -> Tile<f32> {
    let (mut sum, flat) = (Tile::zeros(shape), [1, STEP * length]);
    for segment in range(0, outer.cols(), STEP) {
        // What lies past the block's end meets zeros.
        let at = segment * length;
        let values = x.load([row, start + places.map_or(at, |places| places.load((0, at), flat))], flat);
        let signed = signs.map(|signs| values.cast::<f32>() * signs.load((0, at), flat).cast::<f32>());
        let values = signed.map_or(values, |signed| signed.cast_to(x.dtype())).reshape([STEP, length]);
        sum = product(outer.load([first, segment], [height, STEP]), values, sum, is_exact);
    }
    sum
}

/// Multiplies each block of columns by `matrix`, of any size, and by `scale`, and adds `added`. It is a GEMM with tiles
/// of `height` rows that skips the zeros of its block-diagonal weights.
#[quant_kernel(
    id = "bittile_kernels::input::rotate_rows",
    grid = [x.rows().div_ceil(height), x.cols().div_ceil(ROTATED_COLUMNS)],
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn rotate_rows(
    x: Matrix<Any>,
    scale: Matrix<f32>,
    matrix: Matrix<Any>,
    added: Option<Matrix<Any>>,
    height: i32,
    plain: Option<MatrixMut<Any>>,
    staged: Option<ActivationsMut>,
    extremes: Option<MatrixMut<f32>>,
    stored: Option<Matrix<f32>>,
    columns: Option<Matrix<i32>>,
    most_rows: Scalar<i32>,
    counters: Option<Counters>,
    plan: Option<InputPlan>,
    dtype: DType,
) {
    let (size, shape, index) = (matrix.width(), [height, ROTATED_COLUMNS], block_id(1));
    let (row, col) = (block_id(0) * height, index * ROTATED_COLUMNS);
    let (start, end) = (col / size * size, ((col + ROTATED_COLUMNS).div_ceil(size) * size).min(x.cols()));
    let mut sum = Tile::zeros(shape);
    for k in range(start / STEP * STEP, end, STEP) {
        let (to, from) = (col + Tile::row_indices(ROTATED_COLUMNS), k + Tile::col_indices(STEP));
        let at = match size % ROTATED_COLUMNS {
            0 => [col - start, k - start],
            _ => [to % size, (to / size).eq(from / size).select(from % size, -1)],
        };
        let weights = matrix.load(at, [ROTATED_COLUMNS, STEP]).t();
        sum = product(x.load([row, k], [height, STEP]), weights, sum, plan.is_some());
    }
    let values = sum * scale.get([0, 0]);
    let values = added.map_or(values, |added| values + added.load([row, col], shape).cast::<f32>());
    let outlet = Outlet { plain, staged, extremes, stored, columns, most_rows, counters, plan, dtype };
    outlet.write(values, Place { row, col, index, across: (x.width() + ROTATED_COLUMNS - 1) / ROTATED_COLUMNS });
}

/// The 16-bit type whose terms stand for f32 values: the one with their range, where there is one.
pub(crate) fn term_type(target: bittile::Target) -> DType {
    if target.multiplies(DType::Bf16) { DType::Bf16 } else { DType::F16 }
}

/// `sum + a · b`. A quantizer's codes can depend on the last bit, so for one the result `is_exact` to f32's precision.
fn product(a: Tile<Any>, b: Tile<Any>, mut sum: Tile<f32>, is_exact: bool) -> Tile<f32> {
    let dtype = [a.dtype(), b.dtype()].into_iter().find(|&dtype| dtype != DType::F32).unwrap_or(term_type(target()));
    let count = if is_exact && dtype == DType::Bf16 { 3 } else { 2 };
    let [a, b] = [a, b].map(|operand| terms(operand, dtype, count));
    // The smallest come first, since tensor cores drop the bits that lie far below the sum's.
    for (index, &a) in a.iter().enumerate().rev() {
        sum = b.iter().take(count - index).rev().fold(sum, |sum, &b| dot(a, b, sum));
    }
    sum
}

/// Up to `count` tiles of `dtype` that add up to `tile`, the largest first.
fn terms(tile: Tile<Any>, dtype: DType, count: usize) -> Vec<Tile<Any>> {
    let mut rest = tile.cast::<f32>();
    let term = |_| {
        let term = rest.cast_to(dtype);
        rest -= term.cast::<f32>();
        term
    };
    if tile.dtype() == dtype { vec![tile] } else { (0..count).map(term).collect() }
}
