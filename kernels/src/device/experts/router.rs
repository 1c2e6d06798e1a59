//! The router: logits on the tensor cores, and the choice of experts in whichever block finishes them last.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};
use bittile_formats::RouterKind;

use super::padded;
use super::slots::Slots;
use super::sort::{Few, sort_few};
use crate::device::rounding::is_finite;

/// Slices of H are multiples of this many columns, so that they do not move with the tiling.
pub(crate) const SLICE_UNIT: i32 = 256;

/// What a router does with its logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rule {
    pub kind: RouterKind,
    pub scale: f32,
    /// How many matrices of the input's type add up to the weight.
    pub terms: i32,
}

/// Writes the ids and weights of each row of `x`, best first.
///
/// `weight` holds its terms below each other. The rows of `vectors` are each expert's factor on its logit, its bias and
/// its choice bias. `logits` is scratch with M rows for each term and each of `t.split` slices of H. With `few`, one
/// tile holds all tokens, and its last block goes on as [`sort_few`].
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::router::route",
    grid = [x.rows().div_ceil(t.m), logits.cols().div_ceil(t.n), t.split * rule.terms],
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
    t: Tiling,
) {
    let (row, col, part, experts) = (block_id(0) * t.m, block_id(1) * t.n, block_id(2), logits.width());
    let (term, slice) = (weight.narrow(part / t.split * experts, experts), part % t.split);
    let units = x.cols().div_ceil(SLICE_UNIT);
    let [start, end] = [slice, slice + 1].map(|slice| slice * units / t.split * SLICE_UNIT);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(start, end.min(x.cols()), t.k) {
        sum = dot(x.load([row, k], [t.m, t.k]), term.load([col, k], [t.n, t.k]).t(), sum);
    }
    logits.narrow(part * x.rows(), x.rows()).store([row, col], sum);

    let (parts, columns) = (t.split * rule.terms, Columns::of(rule.kind, experts));
    if when(counters.arrive(block_id(0), logits.cols().div_ceil(t.n) * parts)) {
        // The shape decides the order of a softmax's sum, so it must not follow the tiling where bits are promised.
        let most = if t.batch_invariant { 8 } else { few.as_ref().map_or(t.m, |(_, few)| few.tokens) };
        let height = (2048 / columns.width()).clamp(1, most);
        for first in range(row, (row + t.m).min(x.rows()), height) {
            let of_part = |part| columns.load(*logits.narrow(part * x.rows(), x.rows()), first, height);
            let sum = (1..parts).fold(of_part(0), |sum, part| sum + of_part(part));
            let [factor, bias, choice_bias] = [0, 1, 2].map(|row| columns.load(vectors, row.into_tile(), 1));
            let (rank, weight) = choose(sum * factor + bias, choice_bias, columns, rule.kind, ids.width());
            let (at, shape) = ([(first + Tile::row_indices(height)).repeat_to(rank.shape()), rank], rank.shape());
            ids.store(at, columns.expert().repeat_to(shape));
            weights.store(at, weight * rule.scale);
        }
        if let (Some((slots, few)), Some(order), Some(tiles)) = (few.clone(), order, tiles) {
            require(few.tokens <= t.m, "a block that sorts must hold all tokens");
            sort_few(*ids, map, order, tiles, slots, few);
        }
    }
}

/// Where experts lie in a tile. Their groups, and the size of those, are padded to powers of two.
#[derive(Clone, Copy, Debug)]
struct Columns {
    groups: i32,
    size: i32,
}

impl Columns {
    fn of(kind: RouterKind, experts: i32) -> Self {
        let groups = match kind {
            RouterKind::GroupedSigmoid { groups, kept_groups, .. } if kept_groups < groups => groups as i32,
            _ => 1,
        };
        Self { groups, size: experts / groups }
    }

    fn width(self) -> i32 {
        padded(self.groups) * padded(self.size)
    }

    /// The expert in each column, or -1.
    fn expert(self) -> Tile<i32> {
        let col = Tile::col_indices(self.width());
        let (group, within) = (col / padded(self.size), col % padded(self.size));
        (group.lt(self.groups) & within.lt(self.size)).select(group * self.size + within, -1)
    }

    fn load(self, matrix: Matrix<f32>, row: Scalar<i32>, rows: i32) -> Tile<f32> {
        let in_place = self.groups == 1 || self.size == padded(self.size);
        matrix.load([row, if in_place { 0.into_tile() } else { self.expert() }], [rows, self.width()])
    }
}

/// The rank of each expert among its token's `top_k`, or -1, and its weight.
fn choose(
    logits: Tile<f32>,
    choice_bias: Tile<f32>,
    columns: Columns,
    kind: RouterKind,
    top_k: i32,
) -> (Tile<i32>, Tile<f32>) {
    let exists = columns.expert().ge(0);
    let RouterKind::GroupedSigmoid { kept_groups, renormalize, .. } = kind else {
        let rank = ranks(logits, exists, top_k);
        let scores = (logits - exists.select(logits, f32::NEG_INFINITY).max_along(1)).exp();
        let over_all = kind == RouterKind::SoftmaxThenTopK { renormalize: false };
        return (rank, scores / (if over_all { exists } else { rank.ge(0) }).select(scores, 0.0).sum(1));
    };
    let scores = sigmoid(logits);
    let (biased, mut eligible) = (scores + choice_bias, exists);
    if columns.groups > 1 {
        let rates = two_largest(exists.select(biased, f32::NEG_INFINITY), columns.size);
        let kept = ranks(rates, Tile::col_indices(padded(columns.groups)).lt(columns.groups), kept_groups as i32);
        eligible = exists & kept.repeat_to(biased.shape()).ge(0);
    }
    let rank = ranks(biased, eligible, top_k);
    // The sigmoid of an infinity is finite.
    let scores = is_finite(logits).select(scores, f32::NAN);
    (rank, if renormalize { scores / (rank.ge(0).select(scores, 0.0).sum(1) + 1e-20) } else { scores })
}

/// The sum of the two largest of each group of `size` columns.
fn two_largest(scores: Tile<f32>, size: i32) -> Tile<f32> {
    let (shape, run) = (scores.shape(), padded(size));
    let (largest, col) = (scores.max_runs(1, run), Tile::col_indices(shape[1]));
    if size == 1 {
        return largest;
    }
    let its_col = scores.eq(largest.repeat_to(shape)).select(col, shape[1]).min_runs(1, run);
    largest + col.ne(its_col.repeat_to(shape)).select(scores, f32::NEG_INFINITY).max_runs(1, run)
}

/// Numbers the `count` best `eligible` columns of each row from 0, and the others -1. The earlier wins a tie.
///
/// Scores are compared as integers, so even a row of NaN gets `count` different columns.
#[device_fn]
fn ranks(scores: Tile<f32>, eligible: Tile<bool>, count: i32) -> Tile<i32> {
    let (shape, bits) = (scores.shape(), scores.ne(0.0).select(scores, 0.0).to_bits());
    let col = Tile::col_indices(shape[1]);
    let mut keys = eligible.select((bits ^ ((bits >> 31) & i32::MAX)).max(i32::MIN + 1), i32::MIN);
    let mut rank = Tile::full(shape, -1);
    for nth in range(0, count, 1) {
        let passed_over = keys.eq(keys.max_along(1)).select(col, shape[1]).min_along(1).ne(col);
        (keys, rank) = (passed_over.select(keys, i32::MIN), passed_over.select(rank, nth));
    }
    rank
}
