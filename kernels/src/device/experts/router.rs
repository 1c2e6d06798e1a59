//! The router: logits on the tensor cores, and the choice of experts in whichever block finishes them last.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};
use bittile_formats::{Activation, RouterKind};

use super::choice::{CHOOSING_WARPS, Columns, LANES, choose, each};
use super::plain::PlainLayer;
use super::slots::Slots;
use super::sort::{Few, list_slots, sort_in_block};
use super::tokens::{Duties, Preparation, ROUTER_NORM};

/// Slices of H are multiples of this many columns, so that they do not move with a batch-invariant tiling.
pub(crate) const SLICE_UNIT: i32 = 256;
/// The shared expert's inner columns that one block computes. They are few, so that many blocks fetch its weights.
const SHARED_COLUMNS: i32 = 16;

/// What a router does with its logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rule {
    pub kind: RouterKind,
    pub scale: f32,
    /// How many matrices of the input's type add up to the weight.
    pub terms: i32,
    pub extras: Extras,
}

/// The parts of a rule that most routers lack.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Extras {
    pub logit_scale: Option<f32>,
    pub jitter: f32,
    /// Whether a kind that need not have a choice bias has one.
    pub choice_bias: bool,
    pub expert_scales: bool,
}

/// Writes the ids and weights of each row of `x`, best first.
///
/// `weight` holds its terms below each other. The rows of `vectors` are each expert's factor on its logit, its bias, its
/// choice bias and any scale. `logits` is scratch with M rows for each term and each of `t.split` slices of H. With
/// `few`, one tile holds all tokens, and its last block also sorts. With `duties`, further blocks do each token's
/// [`Preparation`]. With an `activation`, yet others write the `inner` activations of an unquantized shared expert,
/// unless that has no rows: routing leaves most of the GPU idle.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::router::route",
    grid = [
        x.rows().div_ceil(t.m),
        logits.cols().div_ceil(t.n),
        token_layers(x.rows(), duties, logits.width(), t) + shared_layers(inner, logits.width(), t) + t.split * rule.terms,
    ],
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn route<T: Float>(
    x: Matrix<T>,
    weight: Matrix<T>,
    vectors: Matrix<f32>,
    logits: MatrixMut<f32>,
    ids: MatrixMut<i32>,
    weights: MatrixMut<f32>,
    map: Option<Matrix<i32>>,
    order: Option<MatrixMut<i32>>,
    tiles: Option<MatrixMut<i32>>,
    counters: Counters,
    rule: Rule,
    few: Option<(Slots, Few)>,
    norm: Option<Matrix<Any>>,
    gate: Option<Matrix<Any>>,
    stored: Option<Matrix<f32>>,
    last_stored: Option<Matrix<f32>>,
    normed: Option<MatrixMut<Any>>,
    factors: Option<MatrixMut<f32>>,
    quantized: Option<ActivationsMut>,
    second_stored: Option<Matrix<f32>>,
    second: Option<ActivationsMut>,
    duties: Option<Duties>,
    shared_gate: Option<Matrix<T>>,
    shared_up: Option<Matrix<T>>,
    inner: Option<MatrixMut<Any>>,
    gains: Option<MatrixMut<f32>>,
    activation: Option<Activation>,
    t: Tiling,
) {
    let (row, parts, across) = (block_id(0) * t.m, t.split * rule.terms, logits.cols().div_ceil(t.n));
    let sizes = factors.filter(|_| duties.is_some_and(|duties| duties.router_norm.is_some()));
    let chooser = Chooser { logits: *logits, vectors, sizes: sizes.map(|own| *own), ids, weights, rule, parts };
    let finish = |blocks: Scalar<i32>| {
        when_last(counters, blocks, &|| {
            let (Some((slots, few)), Some(order), Some(tiles)) = (few.clone(), order, tiles) else {
                return chooser.run(row, t.m);
            };
            require(few.tokens <= t.m, "a block that sorts must hold all tokens");
            if few.tokens == 1 && !few.merges && slots.per_token(ids.width()) <= LANES {
                return list_slots(chooser.at_once(row), ids.width(), map, [order, tiles], slots, &few);
            }
            chooser.run(row, t.m);
            sort_in_block(*ids, map, [order, tiles], slots, &few);
        });
    };
    let (layer, of_tokens) = (block_id(2), token_layers(x.rows(), duties, logits.width(), t));
    if duties.is_none() && activation.is_none() {
        write_logits(x, weight, logits, t);
        finish(across * parts);
    } else {
        if when(layer.lt(parts)) {
            write_logits(x, weight, logits, t);
        } else {
            let nth = (layer - parts) * across + block_id(1);
            if let Some(own) = duties {
                let (token, nth) = (nth / own.blocks_per_token(), nth % own.blocks_per_token());
                if when(token.lt(t.m) & (row + token).lt(x.rows())) {
                    let second = second_stored.zip(second);
                    let preparation = Preparation {
                        norm,
                        gate,
                        stored,
                        last_stored,
                        normed,
                        factors,
                        quantized,
                        second,
                        duties: own,
                    };
                    preparation.run(x, [row + token, nth]);
                }
            }
            if let (Some(w), Some(out), Some(activation)) = (shared_gate, inner, activation) {
                let (tile, step) = (nth - of_tokens * across, if t.m > 8 { t.k.min(SLICE_UNIT) } else { t.k });
                if when(tile.ge(0) & (tile * SHARED_COLUMNS).lt(out.cols()) & out.rows().gt(0)) {
                    let shared =
                        PlainLayer { w, up: shared_up, out, activation, gains, counters: gains.map(|_| counters) };
                    shared.run(x, [block_id(0), tile], Tiling::new(t.m, SHARED_COLUMNS, step));
                }
            }
        }
        // The choice waits for the tokens' blocks only if it needs their sizes.
        let layers = if sizes.is_some() { of_tokens + parts } else { parts.into_tile() };
        if when(layer.lt(layers)) {
            finish(across * layers);
        }
    }
}

/// The layers of the grid that hold the blocks of a tile's tokens.
fn token_layers(tokens: Scalar<i32>, duties: Option<Duties>, experts: i32, t: Tiling) -> Scalar<i32> {
    (tokens.min(t.m) * duties.map_or(0, Duties::blocks_per_token)).div_ceil((experts + t.n - 1) / t.n)
}

/// Those that hold the shared expert's.
fn shared_layers(inner: Option<MatrixMut<Any>>, experts: i32, t: Tiling) -> Scalar<i32> {
    let layers = |inner: MatrixMut<Any>| inner.cols().div_ceil(SHARED_COLUMNS * ((experts + t.n - 1) / t.n));
    inner.map_or(0.into_tile(), |inner| inner.rows().min(1) * layers(inner))
}

#[device_fn]
fn when_last(counters: Counters, blocks: Scalar<i32>, body: &dyn Fn()) {
    if when(counters.arrive(block_id(0), blocks)) {
        body();
    }
}

#[device_fn]
fn write_logits<T: Float>(x: Matrix<T>, weight: Matrix<T>, logits: MatrixMut<f32>, t: Tiling) {
    let (row, col, part, experts) = (block_id(0) * t.m, block_id(1) * t.n, block_id(2), logits.width());
    let (term, slice) = (weight.narrow(part / t.split * experts, experts), part % t.split);
    let unit = SLICE_UNIT.max(t.k);
    let [start, end] = [slice, slice + 1].map(|slice| slice * x.cols().div_ceil(unit) / t.split * unit);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(start, end.min(x.cols()), t.k) {
        sum = dot(x.load([row, k], [t.m, t.k]), term.load([col, k], [t.n, t.k]).t(), sum);
    }
    logits.narrow(part * x.rows(), x.rows()).store([row, col], sum);
}

/// The last block's work. `sizes` are the tokens' factors, if the router has a norm.
#[derive(Clone, Copy)]
struct Chooser {
    logits: Matrix<f32>,
    vectors: Matrix<f32>,
    sizes: Option<Matrix<f32>>,
    ids: MatrixMut<i32>,
    weights: MatrixMut<f32>,
    rule: Rule,
    parts: i32,
}

impl Chooser {
    fn run(self, row: Scalar<i32>, rows: i32) {
        if rows == CHOOSING_WARPS {
            self.at_once(row);
        } else {
            in_turns(self, row, rows);
        }
    }

    /// Routes as many tokens from `first` on as there are warps, and gives their experts.
    fn at_once(self, first: Scalar<i32>) -> Tile<i32> {
        let Self { logits, vectors, ids, rule, .. } = self;
        let (columns, tokens) = (Columns::of(rule.kind, logits.width()), ids.rows());
        let of_part = |part| columns.load(logits.narrow(tokens * part, tokens), first, CHOOSING_WARPS);
        let sums = (1..self.parts).fold(of_part(0), |sums, part| each(&sums, &of_part(part), |a, b| a + b));
        let [factor, bias, choice_bias] = [0, 1, 2].map(|row| columns.load(vectors, row.into_tile(), 1));
        let size = self.sizes.map(|sizes| sizes.load((first, ROUTER_NORM), [CHOOSING_WARPS, 1]));
        let scales = size.into_iter().chain(rule.extras.logit_scale.map(IntoTile::into_tile));
        let scaled = each(&sums, &factor, |sum, factor| scales.clone().fold(sum * factor, |sum, scale| sum * scale));
        let (chosen, weights) = choose(&each(&scaled, &bias, |a, b| a + b), &choice_bias, columns, rule, ids.width());

        let shape = chosen.shape();
        let own = rule.extras.expert_scales.then(|| vectors.load([Tile::full(shape, 3), chosen], shape));
        ids.store((first, 0), chosen);
        self.weights.store((first, 0), own.map_or(weights, |own| weights * own) * rule.scale);
        chosen
    }
}

#[device_fn]
fn in_turns(chooser: Chooser, row: Scalar<i32>, rows: i32) {
    for first in range(row, (row + rows).min(chooser.ids.rows()), CHOOSING_WARPS).with_plain_loads() {
        chooser.at_once(first);
    }
}
