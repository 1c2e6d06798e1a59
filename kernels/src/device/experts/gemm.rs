//! The grouped GEMMs, on the dense one's K loop and schedule, and the sum over each token's slots.
//!
//! The schedule sees the tiles as rows of one tall matrix. The grid has room for the most tiles that any routing can
//! make, and a block whose tile is empty ends at once; a persistent grid reads their number instead.

use bittile::lang::*;
use bittile::{Stream, Tiling, device_fn, quant_kernel};
use bittile_formats::{Activation, DType};

use super::range::{Ranged, of_rows, rounded_like_f16, store_in_range};
use super::slots::{RowTile, Slots, slots_at};
use crate::device::rounding::is_finite;
use crate::gemm::{Schedule, Work, multiply};

/// Where the rows of a tile come from, and where they go. Without either, that is their place in the order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rows {
    /// This many consecutive slots share a row of the input.
    pub gather: Option<i32>,
    /// The output has a row for each slot, and each token has this many.
    pub scatter: Option<i32>,
}

/// `out = activation(x · gateᵀ + gate_bias, x · upᵀ + up_bias)` for each tile, with `t.n` columns of both.
///
/// `x_up` takes the place of `x` for `up`, where the two are quantized or ordered differently. A bias has a row for
/// each expert. An f16 `out` has [`gains`](super::range); an f32 one stands in for f16 before a quantizer.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::gemm::gate_up",
    grid = most_work(tiles, deeper(gate, up), t).grid(),
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn gate_up(
    x: Activations,
    x_up: Option<Activations>,
    gate: Weights,
    up: Weights,
    gate_bias: Option<Matrix<f32>>,
    up_bias: Option<Matrix<f32>>,
    tiles: Matrix<i32>,
    order: Option<Matrix<i32>>,
    out: MatrixMut<Any>,
    partials: Option<MatrixMut<f32>>,
    counters: Option<Counters>,
    rows: Rows,
    activation: Activation,
    gains: Option<MatrixMut<f32>>,
    t: Tiling,
) {
    for_each_tile(tiles, deeper(gate, up), t, &|_| {}, &|schedule, work, tile| {
        let sources = sources(tile, order, rows, t);
        let [gate, up] = [gate, up].map(|w| (w.expert(tile.expert), work.col));
        let sums = schedule.sum_over_k(&work, |columns| match x_up {
            None => multiply(x, sources, [gate, up], columns, t),
            Some(x_up) => [(x, gate), (x_up, up)].map(|(x, w)| multiply(x, sources, [w], columns, t)[0]),
        });
        schedule.when_complete(&work, sums, partials.zip(counters), |[gate, up]| {
            let [gate, up] = [(gate, gate_bias), (up, up_bias)].map(|(sum, bias)| biased(sum, bias, tile, work));
            let (inner, out) = (activate(activation, gate, up), out.narrow(tile.first, tile.rows));
            if let Some((gains, counters)) = gains.zip(counters) {
                let gains = gains.narrow(tile.first, tile.rows);
                return store_in_range(inner, work.col, Ranged { out, gains, counters, tile: work.row / t.m });
            }
            let inner = if out.dtype() == DType::F32 { rounded_like_f16(inner) } else { inner };
            out.store((0, work.col), inner.cast_to(out.dtype()));
        });
    });
}

/// `out = (x · wᵀ + bias) × factor` for each tile. `factors` has a row for each token; slots past its width get 1.
///
/// With a `total`, the last block of each column of tiles goes on as [`sum_slots`], which pays for few tokens.
/// `gains` are those that [`gate_up`] gave the rows of `x`.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::gemm::grouped_gemm",
    grid = most_work(tiles, w, t).grid(),
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn grouped_gemm(
    x: Activations,
    w: Weights,
    bias: Option<Matrix<f32>>,
    tiles: Matrix<i32>,
    order: Option<Matrix<i32>>,
    factors: Option<Matrix<f32>>,
    out: MatrixMut<Any>,
    partials: Option<MatrixMut<f32>>,
    ids: Option<Matrix<i32>>,
    map: Option<Matrix<i32>>,
    total: Option<MatrixMut<Any>>,
    counters: Option<Counters>,
    rows: Rows,
    slots: Option<Slots>,
    gains: Option<Matrix<f32>>,
    t: Tiling,
) {
    let finish = |work: Work| {
        let (Some(total), Some(ids), Some(slots), Some(counters)) = (total, ids, slots, counters) else { return };
        require(t.persistent == 0, "a persistent grid cannot also sum the slots");
        // Split tiles count from the first counter up.
        let counter = Stream::COUNTERS as i32 - 1 - work.col / t.n;
        if when(counters.arrive(counter, (tiles.rows() - 1) * t.split)) {
            // All slots of a step are loaded at once, and more rows than these would not fit the registers.
            for row in range(0, total.rows(), 8) {
                add_up(*out, ids, map, total, slots, [row, work.col], Tiling::new(8, t.n, 1));
            }
        }
    };
    for_each_tile(tiles, w, t, &finish, &|schedule, work, tile| {
        let (sources, w) = (sources(tile, order, rows, t), w.expert(tile.expert));
        let sums = schedule.sum_over_k(&work, |columns| multiply(x, sources, [(w, work.col)], columns, t));
        schedule.when_complete(&work, sums, partials.zip(counters), |[sum]| {
            let sum = gains.map_or(sum, |gains| sum * of_rows(gains.narrow(tile.first, tile.rows), t.m));
            let sum = biased(sum, bias, tile, work);
            let Some((order, per_token)) = order.zip(rows.scatter) else {
                return out.narrow(tile.first, tile.rows).store((0, work.col), sum.cast_to(out.dtype()));
            };
            let slot = slots_at(order, tile.places(0, t.m), 1);
            let weighted = factors.map_or(sum, |factors| {
                let (token, index) = (slot.max(0) / per_token, slot.max(0) % per_token);
                sum * index.lt(factors.width()).select(factors.load([token, index], [t.m, 1]), 1.0)
            });
            out.store([slot, work.col], weighted.cast_to(out.dtype()));
        });
    });
}

/// `out = x · wᵀ` for weights that are not quantized, or with `up`, `activation(x · wᵀ, x · upᵀ)`.
///
/// With `counters`, it writes the [`gains`](super::range) of `out`. Without, they are those of `x`.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::gemm::plain_layer",
    grid = [x.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn plain_layer<T: Float>(
    x: Matrix<T>,
    w: Matrix<T>,
    up: Option<Matrix<T>>,
    out: MatrixMut<Any>,
    activation: Activation,
    gains: Option<MatrixMut<f32>>,
    counters: Option<Counters>,
    t: Tiling,
) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    let mut up_sum = up.map(|_| sum);
    for k in range(0, x.cols(), t.k) {
        let add = |w: Matrix<T>, sum| dot(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
        (sum, up_sum) = (add(w, sum), up.zip(up_sum).map(|(up, sum)| add(up, sum)));
    }
    let result = up_sum.map_or(sum, |up| activate(activation, sum, up));
    let gains = gains.map(|gains| gains.narrow(row, t.m));
    if let Some((gains, counters)) = gains.zip(counters) {
        store_in_range(result, col, Ranged { out: out.narrow(row, t.m), gains, counters, tile: block_id(0) });
    } else {
        let result = gains.map_or(result, |gains| result * of_rows(*gains, t.m));
        out.store([row, col], result.cast_to(out.dtype()));
    }
}

/// Adds the rows of each token's live slots in f32, in the order of the slots. A token with none gets zeros.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::gemm::sum_slots",
    grid = [total.rows().div_ceil(t.m), total.cols().div_ceil(t.n)],
)]
pub(crate) fn sum_slots(
    parts: Matrix<Any>,
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    total: MatrixMut<Any>,
    slots: Slots,
    t: Tiling,
) {
    add_up(parts, ids, map, total, slots, [block_id(0) * t.m, block_id(1) * t.n], t);
}

fn add_up(
    parts: Matrix<Any>,
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    total: MatrixMut<Any>,
    slots: Slots,
    [row, col]: [Scalar<i32>; 2],
    t: Tiling,
) {
    let (token, per_token) = (row + Tile::row_indices(t.m), slots.per_token(ids.width()));
    let part = |index: i32| {
        let is_live = slots.position(ids, map, [token, index.into_tile()]).lt(slots.held);
        parts.load([is_live.select(token * per_token + index, -1), col], [t.m, t.n]).cast::<f32>()
    };
    let sum = (0..per_token).fold(Tile::zeros([t.m, t.n]), |sum, index| sum + part(index));
    total.store([row, col], sum.cast_to(total.dtype()));
}

/// Padding between reordered groups can give the two different K. Past its own, each is zero.
fn deeper(gate: Weights, up: Weights) -> Weights {
    if up.spec().k > gate.spec().k { up } else { gate }
}

/// The schedule of `tiles` tiles. The clamp only tells the compiler that their rows fit 32 bits.
fn schedule(tiles: Scalar<i32>, w: Weights, t: Tiling) -> Schedule {
    // Blocks count each other's arrivals, so none may lie past the edge.
    let is_whole = t.cluster[0] == 1 && w.spec().n.div_ceil(t.n as u32).is_multiple_of(t.cluster[1] as u32);
    require(is_whole, "a cluster of experts' tiles has one block along M, and divides the tiles along N");
    Schedule::new(tiles.clamp(0, (1 << 30) / t.m) * t.m, w.spec(), t)
}

fn most_work(tiles: Matrix<i32>, w: Weights, t: Tiling) -> Schedule {
    schedule(tiles.rows() - 1, w, t)
}

/// Runs `body` for each piece of this block's work whose tile has rows, and `after` for every piece.
#[device_fn]
fn for_each_tile(
    tiles: Matrix<i32>,
    w: Weights,
    t: Tiling,
    after: &dyn Fn(Work),
    body: &dyn Fn(Schedule, Work, RowTile),
) {
    let schedule = if t.persistent > 0 { schedule(tiles.get([0, 0]), w, t) } else { most_work(tiles, w, t) };
    schedule.for_each(|mut work| {
        let tile = RowTile::load(tiles, work.row / t.m);
        work.rows = tile.rows;
        if t.persistent > 0 {
            body(schedule, work, tile);
        } else if when(tile.rows.gt(0)) {
            body(schedule, work, tile);
        }
        after(work);
    });
}

/// The rows of the input, as [`multiply`] takes them. Without a gather, the next expert's come along and are dropped.
fn sources(tile: RowTile, order: Option<Matrix<i32>>, rows: Rows, t: Tiling) -> Tile<i32> {
    order.zip(rows.gather).map_or(tile.first, |(order, divisor)| slots_at(order, tile.places(0, t.m), divisor))
}

fn biased(sum: Tile<f32>, bias: Option<Matrix<f32>>, tile: RowTile, work: Work) -> Tile<f32> {
    bias.map_or(sum, |bias| sum + bias.load([tile.expert, work.col], [1, sum.shape()[1]]))
}

pub(crate) fn activate(activation: Activation, gate: Tile<f32>, up: Tile<f32>) -> Tile<f32> {
    match activation {
        Activation::Silu => silu(gate) * up,
        Activation::Gelu => gelu(gate) * up,
        Activation::GeluTanh => gelu_tanh(gate) * up,
        Activation::ClampedSwiglu { limit, alpha } => {
            // The clamps would hide an infinity.
            let finite = is_finite(gate) & is_finite(up);
            let gate = gate.min(limit);
            finite.select((up.max(-limit).min(limit) + 1.0) * gate * sigmoid(gate * alpha), f32::NAN)
        }
        other => unreachable!("bittile-formats is of this release, which has no {other:?}"),
    }
}
