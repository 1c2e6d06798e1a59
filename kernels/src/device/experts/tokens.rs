//! What a block does to each token before any expert sees it. Blocks beside the router's do it, or for a routing that is
//! given, a kernel of its own.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};

use super::padded;
use super::slots::Slots;
use crate::InputPlan;
use crate::device::quantize_tile::quantize_tile;
use crate::device::rounding::Stored;

/// The most columns of a token that a block holds at once.
pub(crate) const WIDEST_TOKEN: i32 = 16384;
/// The columns of a token's factors: on the shared expert's output, and on the router's logits.
pub(super) const SHARED_GATE: i32 = 0;
pub(super) const ROUTER_NORM: i32 = 1;
pub(crate) const TOKEN_FACTORS: usize = 2;

/// The values that go with a [`Preparation`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Duties {
    /// The epsilons of the experts' norm and of the router's.
    pub input_norm: Option<f32>,
    pub router_norm: Option<f32>,
    pub quantize: Option<InputPlan>,
    pub copies: Option<Copies>,
    /// The quantizer of experts that take the tokens in another form. It writes one row for each.
    pub second: Option<InputPlan>,
}

impl Duties {
    pub(super) fn blocks_per_token(self) -> i32 {
        self.copies.map_or(1, |copies| (copies.count + copies.each - 1) / copies.each)
    }
}

/// A token is quantized to `count` consecutive rows, each with another expert's stored scales. A block writes `each`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Copies {
    pub count: i32,
    pub each: i32,
}

/// `norm` and `gate` are rows of H weights. `stored` has the quantizer's stored scales, in a row for each copy;
/// `last_stored` may have the last one's. `second` has the scales and the output of the second quantizer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Preparation {
    pub norm: Option<Matrix<Any>>,
    pub gate: Option<Matrix<Any>>,
    pub stored: Option<Matrix<f32>>,
    pub last_stored: Option<Matrix<f32>>,
    pub normed: Option<MatrixMut<Any>>,
    pub factors: Option<MatrixMut<f32>>,
    pub quantized: Option<ActivationsMut>,
    pub second: Option<(Matrix<f32>, ActivationsMut)>,
    pub duties: Duties,
}

impl Preparation {
    /// Does the part of one `row` of `x` that falls to the `nth` of its blocks.
    pub fn run<T: Float>(self, x: Matrix<T>, [row, nth]: [Scalar<i32>; 2]) {
        let width = span(x.width(), self.duties.quantize).max(span(x.width(), self.duties.second));
        let if_first = nth.eq(0).select(row, -1);
        let starts = || (0..x.width()).step_by(width as usize);
        let values = |col: i32| x.load((row, col), [1, width]).cast::<f32>();
        let weights = |vector: Matrix<Any>, col: i32| vector.load([0, col], [1, width]).cast::<f32>();
        let total = |term: &dyn Fn(i32) -> Tile<f32>| starts().skip(1).fold(term(0), |sum, col| sum + term(col)).sum(1);

        let has_norm = self.duties.input_norm.or(self.duties.router_norm).is_some();
        let mean_square = has_norm.then(|| total(&|col| values(col) * values(col)) / x.width() as f32);
        let inverse_size = |epsilon: Option<f32>| Some(1.0 / (mean_square? + epsilon?).sqrt());
        if let Some(factors) = self.factors {
            let gate = self.gate.map(|gate| sigmoid(total(&|col| values(col) * weights(gate, col))));
            let [gate, size] = [gate, inverse_size(self.duties.router_norm)].map(|own| own.unwrap_or(1.0.into_tile()));
            factors.store((if_first, 0), Tile::col_indices(TOKEN_FACTORS as i32).eq(SHARED_GATE).select(gate, size));
        }
        for col in starts() {
            let mut values = values(col);
            if let (Some(norm), Some(size), Some(normed)) =
                (self.norm, inverse_size(self.duties.input_norm), self.normed)
            {
                let rounded = (values * size * weights(norm, col)).cast_to(normed.dtype());
                normed.store((if_first, col), rounded);
                values = rounded.cast();
            }
            if let Some(((stored, out), plan)) = self.second.zip(self.duties.second) {
                in_first_block(nth, &|| {
                    quantize_tile(values, [row, col.into_tile()], out, plan, Stored::load(stored, 0))
                });
            }
            if let (Some(out), Some(plan), Some(stored)) = (self.quantized, self.duties.quantize, self.stored) {
                let write = |row, stored| quantize_tile(values, [row, col.into_tile()], out, plan, stored);
                let Some(copies) = self.duties.copies else {
                    write(row, Stored::load(stored, 0));
                    continue;
                };
                for_each_copy(copies, nth, &|copy| {
                    let (own, last) = (Stored::load(stored, copy), self.last_stored.map(|last| Stored::load(last, 0)));
                    write(row * copies.count + copy, last.map_or(own, |last| own.or(copy.lt(copies.count - 1), last)));
                });
            }
        }
    }
}

/// The columns that a block takes at once, of a token that has `cols`.
fn span(cols: i32, quantize: Option<InputPlan>) -> i32 {
    padded(cols).clamp(256, WIDEST_TOKEN).max(quantize.map_or(1, |plan| plan.least_width() as i32))
}

#[device_fn]
fn in_first_block(nth: Scalar<i32>, body: &dyn Fn()) {
    if when(nth.eq(0)) {
        body();
    }
}

#[device_fn]
fn for_each_copy(copies: Copies, nth: Scalar<i32>, body: &dyn Fn(Scalar<i32>)) {
    for copy in range(nth * copies.each, ((nth + 1) * copies.each).min(copies.count), 1).with_plain_loads() {
        body(copy);
    }
}

/// A [`Preparation`] alone.
#[quant_kernel(id = "bittile.moe.prepare_tokens", grid = [x.rows(), duties.blocks_per_token()])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn prepare_tokens<T: Float>(
    x: Matrix<T>,
    norm: Option<Matrix<Any>>,
    gate: Option<Matrix<Any>>,
    stored: Option<Matrix<f32>>,
    last_stored: Option<Matrix<f32>>,
    normed: Option<MatrixMut<Any>>,
    factors: Option<MatrixMut<f32>>,
    quantized: Option<ActivationsMut>,
    second_stored: Option<Matrix<f32>>,
    second: Option<ActivationsMut>,
    duties: Duties,
) {
    let second = second_stored.zip(second);
    let preparation = Preparation { norm, gate, stored, last_stored, normed, factors, quantized, second, duties };
    preparation.run(x, [block_id(0), block_id(1)]);
}

/// Gives each of a token's `per_token` slots a row of `out`: the token times the slot's weight, or past those times 1.
#[quant_kernel(id = "bittile.moe.weigh_inputs", grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.k)])]
pub(crate) fn weigh_inputs<T: Float>(x: Matrix<T>, weights: Matrix<f32>, out: MatrixMut<T>, per_token: i32, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.k);
    let slot = row + Tile::row_indices(t.m);
    let (token, index) = (slot / per_token, slot % per_token);
    let weight = index.lt(weights.width()).select(weights.load([token, index], [t.m, 1]), 1.0);
    out.store([row, col], (x.load([token, col], [t.m, t.k]).cast::<f32>() * weight).cast());
}

/// As [`weigh_inputs`], and quantizes the rows of the first positions, of which `stored` has the scales.
#[quant_kernel(id = "bittile.moe.weigh_and_quantize", grid = [x.rows() * slots.per_token(weights.width())])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn weigh_and_quantize<T: Float>(
    x: Matrix<T>,
    weights: Matrix<f32>,
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    stored: Matrix<f32>,
    out: ActivationsMut,
    slots: Slots,
    plan: InputPlan,
) {
    let (slot, per_token, width) = (block_id(0), slots.per_token(weights.width()), span(x.width(), Some(plan)));
    let (token, index, position) = (slot / per_token, slot % per_token, slots.position_of(ids, map, slot));
    let weight = index.lt(weights.width()).select(weights.get([token, index]), 1.0);
    if when(position.lt(stored.rows())) {
        for col in (0..x.width()).step_by(width as usize) {
            let values = (x.load((token, col), [1, width]).cast::<f32>() * weight).cast::<T>();
            quantize_tile(values.cast(), [slot, col.into_tile()], out, plan, Stored::load(stored, position));
        }
    }
}
