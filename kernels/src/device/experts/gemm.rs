//! The grouped GEMMs, on the dense one's K loop and schedule, and the sum over each token's slots.
//!
//! The schedule sees the tiles as rows of one tall matrix. The grid has room for the most tiles that any routing can
//! make, and a block whose tile is empty ends at once; a persistent grid reads their number instead.

use bittile::lang::*;
use bittile::{Stream, Tiling, device_fn, quant_kernel};
use bittile_formats::Activation;

use super::epilogue::{Inner, NextInput, Outputs, Rows, activate, biased, gated};
use super::slots::{RowTile, Slots};
use crate::InputPlan;
use crate::gemm::{Schedule, Work, multiply};

/// `out = activation(x · gateᵀ + gate_bias, x · upᵀ + up_bias)` for each tile, with `t.n` columns of both.
///
/// `x_up` takes the place of `x` for `up`, where the two are quantized or ordered differently. A bias has a row for
/// each expert. Ungated experts have their one matrix as `gate`. With a `plan`, the result is `quantized` for the next
/// GEMM, and `out` is only scratch.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::gemm::gate_up",
    grid = most_work(tiles, deeper(gate, up), t).grid(),
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn gate_up(
    x: Activations,
    x_up: Option<Activations>,
    gate: Weights,
    up: Option<Weights>,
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
    stored: Option<Matrix<f32>>,
    quantized: Option<ActivationsMut>,
    plan: Option<InputPlan>,
    t: Tiling,
) {
    let next = quantized.zip(plan).zip(stored).map(|((out, plan), stored)| NextInput { out, plan, stored });
    let inner = Inner { out, gains, counters, next };
    for_each_tile(tiles, deeper(gate, up), t, &|_| {}, &|schedule, work, tile| {
        let (sources, own) = (rows.sources(tile, order, t.m), |w: Weights| (w.expert(tile.expert), work.col));
        let finish = |gate: Tile<f32>, up: Tile<f32>| {
            let values =
                activate(activation, biased(gate, gate_bias, tile, work.col), biased(up, up_bias, tile, work.col));
            // Rows that came along may never have been written, and a quantizer takes two rows in one word.
            let has_strays = next.is_some() && rows.gather.is_none();
            let values = if has_strays { Tile::row_indices(t.m).lt(tile.rows).select(values, 0.0) } else { values };
            inner.store(values, tile, [work.row / t.m, work.col]);
        };
        let Some(up) = up else {
            let sums = schedule.sum_over_k(&work, |columns| multiply(x, sources, [own(gate)], columns, t));
            return schedule.when_complete(&work, sums, partials.zip(counters), |[sum]| finish(sum, 1.0.into_tile()));
        };
        let sums = schedule.sum_over_k(&work, |columns| match x_up {
            None => multiply(x, sources, [own(gate), own(up)], columns, t),
            Some(x_up) => [(x, gate), (x_up, up)].map(|(x, w)| multiply(x, sources, [own(w)], columns, t)[0]),
        });
        schedule.when_complete(&work, sums, partials.zip(counters), |[gate, up]| finish(gate, up));
    });
}

/// `out = (x · wᵀ + bias) × factor` for each tile. `factors` has a row for each token; slots past its width get 1.
///
/// With a `total`, the last block of each column of tiles goes on as [`sum_slots`], which pays for few tokens.
/// The other parameters are those of [`Outputs`]; `gates` go with `shared`, or else with the total.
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
    shared: Option<Matrix<f32>>,
    gates: Option<Matrix<f32>>,
    t: Tiling,
) {
    let finish = |work: Work| {
        let (Some(total), Some(ids), Some(slots), Some(counters)) = (total, ids, slots, counters) else { return };
        require(t.persistent == 0, "a persistent grid cannot also sum the slots");
        // Split tiles count from the first counter up.
        let counter = Stream::COUNTERS as i32 - 1 - work.col / t.n;
        if when(counters.arrive(counter, (tiles.rows() - 1) * t.split)) {
            // All slots of a step are loaded at once, and more rows than these would not fit the registers.
            for row in range(0, total.rows(), 8).with_plain_loads() {
                add_up(*out, ids, map, gates, total, slots, [row, work.col], Tiling::new(8, t.n, 1));
            }
        }
    };
    let outputs = Outputs { out, rows, order, bias, gains, factors, shared: shared.map(|shared| (shared, gates)) };
    for_each_tile(tiles, w, t, &finish, &|schedule, work, tile| {
        let (sources, w) = (rows.sources(tile, order, t.m), w.expert(tile.expert));
        let sums = schedule.sum_over_k(&work, |columns| multiply(x, sources, [(w, work.col)], columns, t));
        schedule.when_complete(&work, sums, partials.zip(counters), |[sum]| outputs.store(sum, tile, work.col));
    });
}

/// Adds the rows of each token's live slots in f32, in the order of the slots. A token with none gets zeros.
/// `gates` are the tokens' factors, if the shared expert has a gate.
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
    gates: Option<Matrix<f32>>,
    t: Tiling,
) {
    add_up(parts, ids, map, gates, total, slots, [block_id(0) * t.m, block_id(1) * t.n], t);
}

#[allow(clippy::too_many_arguments)]
fn add_up(
    parts: Matrix<Any>,
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    gates: Option<Matrix<f32>>,
    total: MatrixMut<Any>,
    slots: Slots,
    [row, col]: [Scalar<i32>; 2],
    t: Tiling,
) {
    let (token, per_token) = (row + Tile::row_indices(t.m), slots.per_token(ids.width()));
    let part = |index: i32| {
        let is_live = slots.position(ids, map, [token, index.into_tile()]).lt(slots.held);
        let part = parts.load([is_live.select(token * per_token + index, -1), col], [t.m, t.n]).cast::<f32>();
        gated(part, gates.filter(|_| index == ids.width()), token)
    };
    let sum = (0..per_token).fold(Tile::zeros([t.m, t.n]), |sum, index| sum + part(index));
    total.store([row, col], sum.cast_to(total.dtype()));
}

/// Padding between reordered groups can give the two different K. Past its own, each is zero.
fn deeper(gate: Weights, up: Option<Weights>) -> Weights {
    up.filter(|up| up.spec().k > gate.spec().k).unwrap_or(gate)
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
