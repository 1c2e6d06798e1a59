//! Turns logits into experts and weights, with a warp for each token and so without a barrier.
//!
//! A tile of 8 x 128 lies with one row in each of 8 warps, so a row of logits is held as several such *chunks*. They
//! are first combined element by element, which leaves one reduction within the warp.

use bittile::device_fn;
use bittile::lang::*;
use bittile_formats::{RouterKind, Score, Scoring};

use super::padded;
use super::router::Rule;
use crate::device::rounding::is_finite;

/// The tokens that a block chooses for at once, which is its number of warps.
pub(crate) const CHOOSING_WARPS: i32 = 8;
const CHUNK: i32 = 128;
/// A token's choices lie one in each lane.
pub(super) const LANES: i32 = 32;
/// The key of a column that cannot be chosen.
const OUT: i32 = i32::MIN;

/// Where experts lie in the chunks. A group is padded to a power of two, and lies in one chunk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Columns {
    groups: i32,
    size: i32,
}

impl Columns {
    pub fn of(kind: RouterKind, experts: i32) -> Self {
        let groups = kind.scoring().filter(|rule| rule.kept_groups < rule.groups).map_or(1, |rule| rule.groups as i32);
        Self { groups, size: experts / groups }
    }

    /// The columns from one group to the next.
    fn pitch(self) -> i32 {
        if self.groups > 1 { padded(self.size) } else { self.size }
    }

    fn chunk(self) -> i32 {
        if self.groups > 1 { self.pitch().max(CHUNK) } else { CHUNK }
    }

    fn starts(self) -> impl Iterator<Item = i32> {
        (0..self.groups * self.pitch()).step_by(self.chunk() as usize)
    }

    /// The expert in each column of the chunk from `start` on, or -1.
    fn expert(self, start: i32) -> Tile<i32> {
        let col = Tile::col_indices(self.chunk()) + start;
        if self.pitch() == self.size {
            return col.lt(self.groups * self.size).select(col, -1);
        }
        let (group, within) = (col / self.pitch(), col % self.pitch());
        (group.lt(self.groups) & within.lt(self.size)).select(group * self.size + within, -1)
    }

    /// The chunks of `rows` rows of a matrix that has a column for each expert.
    pub fn load(self, matrix: Matrix<f32>, row: Scalar<i32>, rows: i32) -> Vec<Tile<f32>> {
        let cols = |start: i32| if self.pitch() == self.size { start.into_tile() } else { self.expert(start) };
        self.starts().map(|start| matrix.load([row, cols(start)], [rows, self.chunk()])).collect()
    }
}

pub(super) fn each<A: Copy, B: Copy, C>(a: &[A], b: &[B], f: impl Fn(A, B) -> C) -> Vec<C> {
    a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()
}

fn joined<T>(chunks: Vec<T>, f: impl Fn(T, T) -> T) -> T {
    chunks.into_iter().reduce(f).expect("a router has experts")
}

/// Each token's experts, best first, and their weights before any scale. Columns past `top_k` mean nothing.
pub(super) fn choose(
    logits: &[Tile<f32>],
    choice_bias: &[Tile<f32>],
    columns: Columns,
    rule: Rule,
    top_k: i32,
) -> (Tile<i32>, Tile<f32>) {
    let experts: Vec<_> = columns.starts().map(|start| columns.expert(start)).collect();
    let logits = each(logits, &experts, |logit, expert| expert.ge(0).select(logit, f32::NEG_INFINITY));
    let exist: Vec<_> = experts.iter().map(|expert| expert.ge(0)).collect();
    let Some(scoring) = rule.kind.scoring() else {
        let (ids, chosen) = best(each(&logits, &exist, key), &experts, &logits, top_k);
        return (ids, sparse_mixer(&logits, &experts, (ids, chosen), rule.extras.jitter));
    };

    let is_biased = rule.extras.choice_bias || matches!(rule.kind, RouterKind::GroupedSigmoid { .. });
    let needs_all = is_biased || columns.groups > 1 || !scoring.renormalize;
    let softmax = (scoring.score == Score::Softmax && needs_all).then(|| {
        let largest = joined(logits.clone(), |a, b| a.max(b)).max_along(1);
        (largest, joined(logits.iter().map(|&logit| (logit - largest).exp()).collect(), |a, b| a + b).sum(1))
    });
    let score = |logit: Tile<f32>, (largest, total): (Tile<f32>, Tile<f32>)| match scoring.score {
        Score::Softmax => (logit - largest).exp() * total.recip(),
        Score::Sigmoid => sigmoid(logit),
        Score::SqrtSoftplus => softplus(logit).sqrt(),
        other => unreachable!("bittile-formats is of this release, which has no {other:?}"),
    };
    let unit = (0.0.into_tile(), 1.0.into_tile());
    let biased = each(&logits, choice_bias, |logit, bias| score(logit, softmax.unwrap_or(unit)) + bias);
    let eligible = if columns.groups > 1 { in_best_groups(&biased, &exist, columns, scoring) } else { exist };
    // Every score rises with its logit, which still tells experts apart where the scores have saturated.
    let merits = if is_biased { &biased } else { &logits };
    let (ids, chosen) = best(each(merits, &eligible, key), &experts, &logits, top_k);

    let is_used = Tile::col_indices(LANES).lt(top_k);
    let among_chosen = || (is_used.select(chosen, f32::NEG_INFINITY).max_along(1), unit.1);
    let reference = if scoring.score == Score::Softmax { softmax.unwrap_or_else(among_chosen) } else { unit };
    // The sigmoid of an infinity is finite.
    let scores = is_finite(chosen).select(score(chosen, reference), f32::NAN);
    (ids, if scoring.renormalize { scores / (is_used.select(scores, 0.0).sum(1) + 1e-20) } else { scores })
}

/// `ln(1 + exp(x))`. The GPU's logarithm has an absolute error, so near 1 a series takes its place.
fn softplus(x: Tile<f32>) -> Tile<f32> {
    let small = (-x.abs()).exp();
    let ratio = small * (small + 2.0).recip();
    let terms = [13.0f32, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0];
    x.max(0.0) + ratio * terms.into_iter().fold(0.0.into_tile(), |sum, odd| sum * (ratio * ratio) + 2.0 / odd)
}

/// An integer in the order of `score`, so that even a row of NaN gets different experts.
fn key(score: Tile<f32>, eligible: Tile<bool>) -> Tile<i32> {
    let bits = score.ne(0.0).select(score, 0.0).to_bits();
    eligible.select((bits ^ ((bits >> 31) & i32::MAX)).max(OUT + 1), OUT)
}

/// The name of each row's largest key, the least if they tie, and the keys without it.
fn take_largest(keys: &[Tile<i32>], names: &[Tile<i32>]) -> (Tile<i32>, Vec<Tile<i32>>) {
    let largest = joined(keys.to_vec(), |a, b| a.max(b)).max_along(1);
    let name =
        joined(each(keys, names, |key, name| key.eq(largest).select(name, i32::MAX)), |a, b| a.min(b)).min_along(1);
    (name, each(keys, names, |key, own| name.ne(own).select(key, OUT)))
}

/// The experts with the `count` largest keys, and their logits.
#[device_fn]
fn best(mut keys: Vec<Tile<i32>>, experts: &[Tile<i32>], logits: &[Tile<f32>], count: i32) -> (Tile<i32>, Tile<f32>) {
    let mut ids = Tile::<i32>::zeros([CHOOSING_WARPS, LANES]);
    let mut chosen = Tile::<i32>::zeros([CHOOSING_WARPS, LANES]);
    for nth in range(0, count, 1) {
        let (id, rest) = take_largest(&keys, experts);
        let own = each(logits, experts, |logit, expert| id.eq(expert).select(logit.to_bits(), i32::MIN));
        let (bits, is_nth) = (joined(own, |a, b| a.max(b)).max_along(1), Tile::col_indices(LANES).eq(nth));
        (keys, ids, chosen) = (rest, is_nth.select(id, ids), is_nth.select(bits, chosen));
    }
    (ids, Tile::from_bits(chosen))
}

/// Which experts `exist` in one of the groups that are kept.
#[device_fn]
fn in_best_groups(scores: &[Tile<f32>], exist: &[Tile<bool>], columns: Columns, rule: Scoring) -> Vec<Tile<bool>> {
    let (pitch, top) = (columns.pitch(), columns.size.min(rule.group_top as i32));
    let groups: Vec<_> =
        columns.starts().map(|start| Tile::col_indices(columns.chunk() / pitch) + start / pitch).collect();
    let rates = each(scores, exist, |scores, exist| rate(exist.select(scores, f32::NEG_INFINITY), pitch, top));
    let mut keys = each(&rates, &groups, |rate, group| key(rate, group.lt(columns.groups)));
    for _ in range(0, rule.kept_groups as i32, 1) {
        keys = take_largest(&keys, &groups).1;
    }
    each(&keys, exist, |key, exist| key.repeat_to(scores[0].shape()).eq(OUT) & exist)
}

/// The sum of the `top` largest, one or two, of each `run` of columns.
fn rate(scores: Tile<f32>, run: i32, top: i32) -> Tile<f32> {
    let shape = scores.shape();
    let (largest, col) = (scores.max_runs(1, run), Tile::col_indices(shape[1]));
    if top == 1 {
        return largest;
    }
    let its_col = scores.eq(largest.repeat_to(shape)).select(col, shape[1]).min_runs(1, run);
    largest + col.ne(its_col.repeat_to(shape)).select(scores, f32::NEG_INFINITY).max_runs(1, run)
}

/// The weights of two chosen experts: each one's softmax among those that are left and near it.
fn sparse_mixer(
    logits: &[Tile<f32>],
    experts: &[Tile<i32>],
    (ids, chosen): (Tile<i32>, Tile<f32>),
    jitter: f32,
) -> Tile<f32> {
    let lane = Tile::col_indices(LANES);
    let first = lane.eq(0).select(ids, -1).max_along(1);
    let [best, second] = [0, 1].map(|nth| {
        let own = Tile::from_bits(lane.eq(nth).select(chosen.to_bits(), i32::MIN).max_along(1));
        let shares = each(logits, experts, |logit, expert| {
            let is_far = (own - logit).gt(logit.abs().max(own) * (2.0 * jitter));
            let is_out = if nth == 0 { is_far } else { is_far | first.eq(expert) };
            (!is_out).select((logit - own).exp(), 0.0)
        });
        joined(shares, |a, b| a + b).sum(1).recip()
    });
    lane.eq(0).select(best, second)
}
