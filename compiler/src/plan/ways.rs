//! Chooses which way round each dot goes, and how its warps share it, for all of a kernel's dots together.
//!
//! The hardware's two sides differ. The right one, in the IR's terms, lies in registers and is cut among the warps. The
//! left one is read by all of them, and by `wgmma` and `tcgen05` only from shared memory. Sums are the next dot's right
//! side as they lie, if every warp has whole columns. Each way is priced in cycles of one scheduler, roughly.

use rustc_hash::FxHashMap;

use super::links::{self, Descent, Link, Use};
use super::loops::{self, DotLoop};
use super::{choices, dots, orders};
use crate::ir::{Dot, Factor, Kernel, Op, RegionId, Value};
use crate::layout::{Coord, LANE_BITS, MMA_COLUMNS, MmaPlan};
use crate::pins::MmaKind;

/// 16 x 8 sums of one step, on `mma.sync` and on the others.
const SYNC_MMA: f32 = 8.0;
const ASYNCHRONOUS_MMA: f32 = 4.0;
/// One register of a warp from a ring, half of whose time the MMAs hide, and to or from scratch space.
const SHARED_WORD: f32 = 2.0;
const EXCHANGED_WORD: f32 = 4.0;
/// One operation on a register of an operand, and the decoding of one.
const OPERATION: f32 = 2.0;
const DECODING: f32 = 3.0;
/// The two barriers of an exchange, which also keep one warp's MMAs from running beside another's other work.
const MEETING: f32 = 200.0;
/// An operand that stays the same is kept in registers, and past this many it spills.
const MOST_KEPT_WORDS: u32 = 64;
const TRIPS: f32 = 16.0;
/// How much dearer any way but the written one is taken to be, for a dot that has no link to gain.
const DOUBT: f32 = 1.15;

struct Way {
    is_turned: bool,
    plan: MmaPlan,
    cost: f32,
}

/// Whether it has any dot but those of packed weights by rows of tokens, which have one way.
pub(crate) fn has_choices(kernel: &Kernel) -> bool {
    kernel.pinned(Kernel::ROOT).into_iter().any(|value| match &kernel[value].op {
        Op::Dot(dot) => !matches!(kernel.factors(dot), [left, right] if left.is_k_major && right.is_packed(kernel)),
        _ => false,
    })
}

/// The dots that are better turned round, in order.
pub(crate) fn to_turn(kernel: &Kernel) -> Vec<Value> {
    let loops = loops::find(kernel);
    choose(kernel, &loops, true).into_iter().filter(|(_, way)| way.is_turned).map(|(value, _)| value).collect()
}

/// The plan of each dot as it stands, with no scales yet.
pub(super) fn plans(kernel: &Kernel, loops: &[DotLoop]) -> impl Iterator<Item = (Value, MmaPlan)> + use<> {
    choose(kernel, loops, false).into_iter().map(|(value, way)| (value, way.plan))
}

fn choose(kernel: &Kernel, loops: &[DotLoop], may_turn: bool) -> Vec<(Value, Way)> {
    let chooser = Chooser { kernel, loops, uses: kernel.use_counts(), links: links::find(kernel) };
    let ways_of = |value: Value| match &kernel[value].op {
        Op::Dot(dot) => Some((value, chooser.ways(value, dot, may_turn))),
        _ => None,
    };
    let all: Vec<(Value, Vec<Way>)> = kernel.pinned(Kernel::ROOT).into_iter().filter_map(ways_of).collect();
    let total = |picks: &[usize]| chooser.total(&all.iter().zip(picks).map(|(own, &i)| (own.0, &own.1[i])).collect());

    // Linked dots gain only if they change together, so the search starts from each way for all of them.
    let most = all.iter().map(|(_, ways)| ways.len()).max().unwrap_or(0);
    let mut best = vec![0; all.len()];
    for start in (0..most).filter(|_| most > 1) {
        let mut picks: Vec<usize> = all.iter().map(|(_, ways)| start.min(ways.len() - 1)).collect();
        let mut least = total(&picks);
        let changes = all.iter().enumerate().flat_map(|(dot, (_, ways))| (0..ways.len()).map(move |way| (dot, way)));
        for (dot, way) in changes.clone().chain(changes) {
            let before = std::mem::replace(&mut picks[dot], way);
            match total(&picks) {
                cost if cost < least => least = cost,
                _ => picks[dot] = before,
            }
        }
        if least < total(&best) {
            best = picks;
        }
    }
    all.into_iter().zip(best).map(|((value, mut ways), pick)| (value, ways.swap_remove(pick))).collect()
}

struct Chooser<'k> {
    kernel: &'k Kernel,
    loops: &'k [DotLoop],
    uses: Vec<u32>,
    links: Vec<Link>,
}

impl Chooser<'_> {
    /// The written way comes first.
    fn ways(&self, value: Value, dot: &Dot, may_turn: bool) -> Vec<Way> {
        let kernel = self.kernel;
        let ([m, n], k, sides) = (kernel.shape(value), kernel.shape(dot.a)[1], kernel.factors(dot));
        let is_free = !kernel.tiling.batch_invariant && !kernel.is_as_written;
        let is_linked = self.is_linked(value) && is_free;
        let has_scales = dot.factors().len() > 2 || dot.b_sums.is_some();
        let is_packed = sides[1].is_packed(kernel);
        let can_turn = may_turn && is_free && m.is_multiple_of(MMA_COLUMNS) && !has_scales && (is_linked || !is_packed);
        // The cost model knows a plain GEMM only as it is written.
        let is_plain = !is_linked && sides.iter().all(|side| self.is_staged(side) && side.is_k_major && side.work == 0);

        let mut ways: Vec<Way> = Vec::new();
        for is_turned in [false, true].into_iter().filter(|&is_turned| can_turn || !is_turned) {
            let kind = choices::instruction(kernel, self.loops, value, is_turned);
            if is_turned && is_plain && (kind != MmaKind::Wgmma || ways[0].plan.kind == kind) {
                continue;
            }
            let (size, sides) = if is_turned { ([n, m, k], [sides[1], sides[0]]) } else { ([m, n, k], sides) };
            // How a block format is decoded changes along K, so warps that shared K would each compute every case.
            let is_of_blocks = sides[1].source.is_some_and(|tile| kernel.inside.contains_key(&tile));
            let may_share_k = kernel.running_sum(&self.uses, &[value]).is_some() && !is_of_blocks;
            let usual = dots::spread(kind, kernel.tiling, size, kernel.dtype(dot.b), may_share_k);
            let by_columns = is_linked.then(|| dots::by_columns(&usual));
            for mut plan in [usual].into_iter().chain(by_columns) {
                plan.is_linked = is_linked;
                if !has_scales {
                    plan.orders = orders::choose(kernel, &plan, sides, sides.map(|side| self.is_staged(&side)));
                }
                let doubt = if ways.is_empty() || is_linked { 1.0 } else { DOUBT };
                ways.push(Way { is_turned, cost: doubt * self.cost(value, &plan, sides), plan });
            }
        }
        ways
    }

    /// Whether its sums are an operand of a dot, or the reverse, or it meets sums for which that holds.
    fn is_linked(&self, dot: Value) -> bool {
        let mut group = vec![dot];
        let mut next = 0;
        while let Some(&member) = group.get(next) {
            for link in self.links.iter().filter(|link| [link.from.dot, link.user()].contains(&member)) {
                if matches!(link.to, Use::Operand(..)) {
                    return true;
                }
                let other = if link.from.dot == member { link.user() } else { link.from.dot };
                group.extend((!group.contains(&other)).then_some(other));
            }
            next += 1;
        }
        false
    }

    fn is_staged(&self, side: &Factor) -> bool {
        let load = side.source.map(|tile| match self.kernel[tile].op {
            Op::Codes(_, words) | Op::Decode(_, words, _) => words,
            _ => tile,
        });
        let load = load.map(|load| self.kernel.copied_for(load));
        load.is_some_and(|load| self.loops.iter().any(|one| one.loads.contains(&load)))
    }

    /// How often `region` runs.
    fn trips(&self, region: RegionId) -> f32 {
        let around = std::iter::successors(Some(region), |&region| self.kernel[region].parent);
        TRIPS.powi(around.filter(|&region| !self.kernel[region].parameters.is_empty()).count() as i32)
    }

    /// Of the instructions, and of the operands that are not in registers already.
    fn cost(&self, value: Value, plan: &MmaPlan, sides: [Factor; 2]) -> f32 {
        let (kernel, steps) = (self.kernel, plan.depth() / plan.step());
        let mma = if plan.kind.is_asynchronous() { ASYNCHRONOUS_MMA } else { SYNC_MMA };
        let mut cost = mma * (steps * plan.sum_words() / 4) as f32;
        for (index, (side, words)) in sides.iter().zip([plan.token_words(), plan.weight_words()]).enumerate() {
            let Some(source) = side.source else { continue };
            let (words, work) = (steps * words, OPERATION * side.work as f32);
            let is_kept = kernel[source].region != kernel[value].region && !self.is_staged(side);
            let each = match kernel[source].op {
                // The warps of a warpgroup read it together.
                _ if index == 0 && plan.kind.is_asynchronous() => SHARED_WORD / 4.0,
                _ if is_kept && words <= MOST_KEPT_WORDS => 0.0,
                _ if is_kept => 2.0 * EXCHANGED_WORD,
                Op::Codes(..) | Op::Decode(..) => DECODING * OPERATION + work,
                Op::Load(_) => SHARED_WORD + work,
                _ => 0.0,
            };
            cost += each * words as f32;
        }
        cost * self.trips(kernel[value].region)
    }

    fn total(&self, ways: &FxHashMap<Value, &Way>) -> f32 {
        let mut dots: Vec<_> = ways.iter().collect();
        dots.sort_by_key(|(value, _)| **value);
        let links = self.links.iter().map(|link| moving(link, ways) * self.trips(link.region));
        dots.into_iter().map(|(_, way)| way.cost).chain(links).sum()
    }
}

/// What it costs to get sums to their use.
fn moving(link: &Link, ways: &FxHashMap<Value, &Way>) -> f32 {
    let turned = |threads: Vec<Coord>, is_turned: bool| -> Vec<Coord> {
        threads.into_iter().map(|[row, col]| if is_turned { [col, row] } else { [row, col] }).collect()
    };
    let threads = |of: Descent| turned(ways[&of.dot].plan.sum_threads(), ways[&of.dot].is_turned != of.is_transposed);
    let (from, plan) = (threads(link.from), &ways[&link.from.dot].plan);
    let (wanted, reduced, words) = match link.to {
        Use::Reduced(axes) => {
            let crosses = from[LANE_BITS..].iter().any(|basis| (0..2).any(|axis| axes[axis] && basis[axis] > 0));
            return if crosses { MEETING } else { 0.0 };
        }
        Use::Beside(other) => {
            let reduced = [0, 1].map(|axis| link.from.reduced[axis] || other.reduced[axis]);
            (threads(other), reduced, plan.sum_words())
        }
        Use::Operand(dot, side) => {
            let Way { is_turned, plan: user, .. } = ways[&dot];
            let (layout, words) = match (side == 0) != *is_turned {
                true => (user.tokens(&[]), user.token_words()),
                false => (user.weights(0), user.weight_words()),
            };
            (turned(layout.threads, *is_turned), link.from.reduced, words * user.depth() / user.step())
        }
    };
    let kept = |basis: &Coord| [0, 1].map(|axis| if reduced[axis] { 0 } else { basis[axis] });
    match from.iter().map(kept).eq(wanted.iter().map(kept)) && plan.warps[2] == 1 {
        true => 0.0,
        false if reduced != [false; 2] => MEETING,
        false => MEETING + EXCHANGED_WORD * (plan.sum_words() + words) as f32,
    }
}
