//! Rotations on the tensor cores. Each matrix is stored transposed, as weights are.
//!
//! A matrix of signs has 16 bits, and so makes exact products. Whatever is f32 is multiplied as a sum of 16-bit terms.

use bittile::lang::*;
use bittile::{device_fn, quant_kernel};
use bittile_formats::DType;
use serde::Serialize;

use super::gradient::store_with_factors;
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
    let across = blocks_across(x.width(), sides(outer, inner), height);
    let (row, index) = (block_id(0), if across == 1 { 0.into_tile() } else { block_id(1) });
    let tables = Tables { scale, outer, inner, before, after, places, is_backwards: false };
    let (values, col) = tables.times_segments(x, [row, index], height, plan.is_some());
    let values = added.map_or(values, |added| values + added.load([row, col], values.shape()).cast::<f32>());
    let outlet = Outlet { plain, staged, extremes, stored, columns, most_rows, counters, plan, dtype };
    outlet.write(values, Place { row, col, index, across });
}

/// The parts of a `Rotation`, in the order in which they are applied.
#[derive(Clone, Copy)]
struct Tables {
    scale: Matrix<f32>,
    outer: Option<Matrix<Any>>,
    inner: Matrix<Any>,
    before: Option<Matrix<f16>>,
    after: Option<Matrix<f16>>,
    places: Option<Matrix<i32>>,
    /// Whether the matrices are taken as they are stored, which multiplies by the rotation's transpose.
    is_backwards: bool,
}

impl Tables {
    /// Block `index` of a `row`'s result, and its first column or all of them.
    fn times_segments(
        self,
        x: Matrix<Any>,
        [row, index]: [Scalar<i32>; 2],
        height: i32,
        is_exact: bool,
    ) -> (Tile<f32>, Tile<i32>) {
        let [segments, length] = sides(self.outer, self.inner);
        let (shape, flat) = ([height, length], [1, height * length]);
        let (scale, inner) = (self.scale.get([0, 0]), self.inner.load([0, 0], [length, length]));
        let inner = if self.is_backwards { inner } else { inner.t() };
        let times_inner = |segments| product(segments, inner, Tile::zeros(shape), is_exact);

        let Some(outer) = self.outer else {
            let col = index * flat[1];
            return ((times_inner(x.load([row, col], flat).reshape(shape)) * scale).reshape(flat), col);
        };
        let (size, slices) = (segments * length, (segments + height - 1) / height);
        let (start, first) = (index / slices * size, index % slices * height);
        let mixed = mix_segments(x, [row, start], (outer, first), self, shape, is_exact);
        let values = times_inner((mixed * scale).cast_to(DType::F32)).reshape(flat);
        let own = first * length + Tile::col_indices(flat[1]);
        let col = match self.places.map(|places| places.load((0, first * length), flat)) {
            None if size == x.width() || segments % height == 0 => index * flat[1],
            place => own.lt(size).select(start + place.unwrap_or(own), -1),
        };
        (self.after.map_or(values, |signs| values * signs.load((0, first * length), flat).cast::<f32>()), col)
    }
}

/// Some rows of `outer`, from the given one on, times the segments of the block that starts at `start`.
#[device_fn]
fn mix_segments(
    x: Matrix<Any>,
    [row, start]: [Scalar<i32>; 2],
    (outer, first): (Matrix<Any>, Scalar<i32>),
    tables: Tables,
    shape @ [height, length]: [i32; 2],
    is_exact: bool,
) -> Tile<f32> {
    let Tables { before: signs, places, is_backwards, .. } = tables;
    let (mut sum, flat) = (Tile::zeros(shape), [1, STEP * length]);
    for segment in range(0, outer.cols(), STEP).with_plain_loads() {
        // What lies past the block's end meets zeros.
        let at = segment * length;
        let values = x.load([row, start + places.map_or(at, |places| places.load((0, at), flat))], flat);
        let signed = signs.map(|signs| values.cast::<f32>() * signs.load((0, at), flat).cast::<f32>());
        let values = signed.map_or(values, |signed| signed.cast_to(x.dtype())).reshape([STEP, length]);
        let mixes = match is_backwards {
            true => outer.load([segment, first], [STEP, height]).t(),
            false => outer.load([first, segment], [height, STEP]),
        };
        sum = product(mixes, values, sum, is_exact);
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
    let (shape, index) = ([height, ROTATED_COLUMNS], block_id(1));
    let (row, col) = (block_id(0) * height, index * ROTATED_COLUMNS);
    let values = times_blocks(x, [row, col], (matrix, false), height, plan.is_some()) * scale.get([0, 0]);
    let values = added.map_or(values, |added| values + added.load([row, col], shape).cast::<f32>());
    let outlet = Outlet { plain, staged, extremes, stored, columns, most_rows, counters, plan, dtype };
    outlet.write(values, Place { row, col, index, across: (x.width() + ROTATED_COLUMNS - 1) / ROTATED_COLUMNS });
}

/// A tile of `x` times copies of `matrix` along the diagonal.
#[device_fn]
fn times_blocks(
    x: Matrix<Any>,
    [row, col]: [Scalar<i32>; 2],
    (matrix, is_backwards): (Matrix<Any>, bool),
    height: i32,
    is_exact: bool,
) -> Tile<f32> {
    let size = matrix.width();
    let (start, end) = (col / size * size, ((col + ROTATED_COLUMNS).div_ceil(size) * size).min(x.cols()));
    let mut sum = Tile::zeros([height, ROTATED_COLUMNS]);
    for k in range(start / STEP * STEP, end, STEP).with_plain_loads() {
        let (to, from) = (col + Tile::row_indices(ROTATED_COLUMNS), k + Tile::col_indices(STEP));
        let at = match size % ROTATED_COLUMNS {
            0 => [col - start, k - start],
            _ => [to % size, (to / size).eq(from / size).select(from % size, -1)],
        };
        let weights = match is_backwards {
            true => matrix.load([at[1].t(), at[0].t()], [STEP, ROTATED_COLUMNS]),
            false => matrix.load(at, [ROTATED_COLUMNS, STEP]).t(),
        };
        sum = product(x.load([row, k], [height, STEP]), weights, sum, is_exact);
    }
    sum
}

/// The tiles of [`rotate_segments`] or of [`rotate_rows`].
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Blocks {
    pub shape: [i32; 2],
    pub across: i32,
    pub has_segments: bool,
}

/// Multiplies by the transpose of the rotation that those two apply with the same tables, and then by `factors`.
#[quant_kernel(id = "bittile.linear.rotate_back", grid = [x.rows().div_ceil(blocks.shape[0]), blocks.across])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn rotate_back(
    x: Matrix<Any>,
    scale: Matrix<f32>,
    outer: Option<Matrix<Any>>,
    inner: Matrix<Any>,
    before: Option<Matrix<f16>>,
    after: Option<Matrix<f16>>,
    places: Option<Matrix<i32>>,
    factors: Option<Matrix<f32>>,
    out: MatrixMut<Any>,
    blocks: Blocks,
) {
    let ([height, width], index) = (blocks.shape, block_id(1));
    let row = block_id(0) * height;
    let (values, col) = if blocks.has_segments {
        let tables = Tables { scale, outer, inner, before: after, after: before, places, is_backwards: true };
        tables.times_segments(x, [row, index], width / inner.width(), false)
    } else {
        (times_blocks(x, [row, index * width], (inner, true), height, false) * scale.get([0, 0]), index * width)
    };
    store_with_factors(out, [row, col], values, factors);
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
