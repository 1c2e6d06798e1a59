//! What happens to a tile's finished sums, whether its weights are quantized or not.

use bittile::lang::*;
use bittile::{Stream, device_fn};
use bittile_formats::{Activation, DType};

use super::padded;
use super::range::{Ranged, of_rows, rounded_like_f16, store_in_range};
use super::slots::{RowTile, slots_at};
use super::tokens::SHARED_GATE;
use crate::InputPlan;
use crate::device::quantize_tile::quantize_tile;
use crate::device::rounding::{Stored, is_finite};

/// The most inner activations that the last block of some rows quantizes at once.
pub(crate) const QUANTIZED_AT_ONCE: i32 = 4096;

/// Where the rows of a tile come from, and where they go. Without either, that is their place in the order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rows {
    /// This many consecutive slots share a row of the input.
    pub gather: Option<i32>,
    /// The output has a row for each slot, and each token has this many.
    pub scatter: Option<i32>,
    /// Whether it has a row for each token instead, which only one of its slots writes.
    pub by_token: bool,
    /// Each token has this many rows of the input, one for each expert, and the stack's start at the second number.
    pub copies: Option<[i32; 2]>,
}

impl Rows {
    /// The rows of the input. Without a gather, the next expert's come along and are dropped.
    pub(super) fn sources(self, tile: RowTile, order: Option<Matrix<i32>>, height: i32) -> Tile<i32> {
        let Some((order, divisor)) = order.zip(self.gather) else { return tile.first };
        let row = slots_at(order, tile.places(0, height), divisor);
        self.copies.map_or(row, |[count, first]| row.ge(0).select(row * count + (tile.expert + first), -1))
    }
}

/// `bias` has a row for each expert.
pub(super) fn biased(sum: Tile<f32>, bias: Option<Matrix<f32>>, tile: RowTile, col: Scalar<i32>) -> Tile<f32> {
    bias.map_or(sum, |bias| sum + bias.load([tile.expert, col], [1, sum.shape()[1]]))
}

pub(crate) fn activate(activation: Activation, gate: Tile<f32>, up: Tile<f32>) -> Tile<f32> {
    // A clamp would hide an infinity.
    let if_finite = |value: Tile<f32>| (is_finite(gate) & is_finite(up)).select(value, f32::NAN);
    match activation {
        Activation::Silu => silu(gate) * up,
        Activation::Gelu => gelu(gate) * up,
        Activation::GeluTanh => gelu_tanh(gate) * up,
        Activation::Relu2 => if_finite(gate.max(0.0) * gate * up),
        Activation::ClampedSilu { limit } => if_finite(silu(gate.min(limit)) * up.max(-limit).min(limit)),
        Activation::ClampedSwiglu { limit, alpha } => {
            let gate = gate.min(limit);
            if_finite((up.max(-limit).min(limit) + 1.0) * gate * sigmoid(gate * alpha))
        }
        other => unreachable!("bittile-formats is of this release, which has no {other:?}"),
    }
}

/// The quantizer of the next GEMM. `stored` has a row for each expert.
#[derive(Clone, Copy, Debug)]
pub(super) struct NextInput {
    pub out: ActivationsMut,
    pub plan: InputPlan,
    pub stored: Matrix<f32>,
}

/// Where inner activations go, in the order of the slots. An f16 `out` has [`gains`](super::range), and an f32 one stands
/// in for f16 before a quantizer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Inner {
    pub out: MatrixMut<Any>,
    pub gains: Option<MatrixMut<f32>>,
    pub counters: Option<Counters>,
    pub next: Option<NextInput>,
}

impl Inner {
    /// Stores columns of `tile`, which is number `index` of its table.
    pub fn store(self, values: Tile<f32>, tile: RowTile, [index, col]: [Scalar<i32>; 2]) {
        let (out, [height, width]) = (self.out.narrow(tile.first, tile.rows), values.shape());
        if let Some((gains, counters)) = self.gains.zip(self.counters) {
            let gains = gains.narrow(tile.first, tile.rows);
            return store_in_range(values, col, Ranged { out, gains, counters, tile: index });
        }
        let rounded = if out.dtype() == DType::F32 { rounded_like_f16(values) } else { values }.cast_to(out.dtype());
        let Some(next) = self.next else { return out.store((0, col), rounded) };
        if next.plan.fits_tiles(width, out.width() as u32) {
            let stored = Stored::load(next.stored, tile.expert);
            return quantize_tile(rounded.cast(), [tile.places(0, height), col], next.out, next.plan, stored);
        }
        out.store((0, col), rounded);
        require(self.counters.is_some(), "tiles that share a scale need counters");
        self.counters.into_iter().for_each(|counters| quantize_if_last(*out, next, tile, index, width, counters));
    }
}

/// Where a scale covers more than a tile's `width`, the block that completes the rows quantizes them.
#[device_fn]
fn quantize_if_last(
    rows: Matrix<Any>,
    next: NextInput,
    tile: RowTile,
    index: Scalar<i32>,
    width: i32,
    counters: Counters,
) {
    let span = padded(rows.width()).min(QUANTIZED_AT_ONCE).max(next.plan.least_width() as i32);
    let height = (QUANTIZED_AT_ONCE / span).clamp(1, 8);
    // Split tiles count from the first counter up.
    if when(counters.arrive(Stream::COUNTERS as i32 - 1 - index, rows.cols().div_ceil(width))) {
        let stored = Stored::load(next.stored, tile.expert);
        for row in range(0, tile.rows, height) {
            for col in range(0, rows.cols(), span).with_plain_loads() {
                let values = rows.load([row, col], [height, span]).cast();
                quantize_tile(values, [tile.places(row, height), col], next.out, next.plan, stored);
            }
        }
    }
}

/// Where a projection's outputs go, and what they meet on the way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outputs {
    pub out: MatrixMut<Any>,
    pub rows: Rows,
    pub order: Option<Matrix<i32>>,
    pub bias: Option<Matrix<f32>>,
    /// Those that the rows of the input were stored with.
    pub gains: Option<Matrix<f32>>,
    /// A row for each token. Slots past its width get 1.
    pub factors: Option<Matrix<f32>>,
    /// The shared expert's output, for rows by token, and the tokens' factors if it has a gate.
    pub shared: Option<(Matrix<f32>, Option<Matrix<f32>>)>,
}

impl Outputs {
    pub fn store(self, sum: Tile<f32>, tile: RowTile, col: Scalar<i32>) {
        let (out, shape @ [height, _]) = (self.out, sum.shape());
        let sum = self.gains.map_or(sum, |gains| sum * of_rows(gains.narrow(tile.first, tile.rows), height));
        let sum = biased(sum, self.bias, tile, col);
        let Some((order, per_token)) = self.order.zip(self.rows.scatter) else {
            return out.narrow(tile.first, tile.rows).store((0, col), sum.cast_to(out.dtype()));
        };
        let row = slots_at(order, tile.places(0, height), if self.rows.by_token { per_token } else { 1 });
        let sum = self.factors.map_or(sum, |factors| {
            let (token, index) = (row.max(0) / per_token, row.max(0) % per_token);
            let loaded = factors.load([token, index], [height, 1]);
            sum * if factors.width() < per_token { index.lt(factors.width()).select(loaded, 1.0) } else { loaded }
        });
        let sum = self.shared.map_or(sum, |(shared, gates)| sum + gated(shared.load([row, col], shape), gates, row));
        out.store([row, col], sum.cast_to(out.dtype()));
    }
}

/// The shared expert's `outputs` for a column of `tokens`, behind its gate if those have factors.
pub(super) fn gated(outputs: Tile<f32>, factors: Option<Matrix<f32>>, tokens: Tile<i32>) -> Tile<f32> {
    factors.map_or(outputs, |factors| outputs * factors.load((tokens, SHARED_GATE), tokens.shape()))
}
