//! The tilings worth trying for a GEMM, ranked by the cost model. The first that compiles is the untuned default.

use std::collections::BTreeSet;

use bittile::planning::{MmaKind, Outline, StoreEngine};
use bittile::{CostModel, Tiling, Workload};

use super::{clusters, ping_pong};

/// Columns and warps of a block, after the most rows that they serve. Of two that the model rates alike, the earlier
/// wins.
#[rustfmt::skip]
const WIDTHS: [(i32, &[[i32; 2]]); 5] = [
    (16, &[[128, 4], [128, 8], [64, 4], [64, 8], [32, 4], [32, 8], [256, 8]]),
    (FEW_ROWS, &[[128, 4], [128, 8], [64, 4], [64, 8], [256, 8]]),
    (128, &[[128, 4], [256, 8], [128, 8], [64, 4]]),
    (176, &[[256, 8], [128, 8]]),
    (TALLEST, &[[128, 8]]),
];
/// Up to this height, tiles wait for memory and not for the tensor cores.
const FEW_ROWS: i32 = 32;
const TALLEST: i32 = 256;
/// Heights are multiples of the first, and for 8-bit integers on `wgmma` of the second.
const HEIGHT_STEPS: [u32; 2] = [8, 16];
/// Past this many rows, a range of M is too wide for a height to be fitted to it.
const MOST_ROWS_CUT_EVENLY: u32 = 512;
const HEIGHTS_FOR_MANY_ROWS: [i32; 4] = [64, 128, 176, TALLEST];
/// With 128 columns of 8-bit operands, the shortest of those that a pair of blocks can feed from L2 at the full rate.
const HEIGHT_FOR_PAIRS: i32 = 192;
const MOST_ROWS_OF_TILES: u32 = 12;
/// How many heights get all their lengths of a step and depths of the ring rated.
const HEIGHTS_KEPT: usize = 3;
/// How many of the best tilings are rated on clusters too.
const TRIED_ON_CLUSTERS: usize = 64;
/// The usual one comes first.
const STAGES: [i32; 4] = [4, 3, 2, 6];
const SPLITS: [i32; 13] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 16];
/// What a tiling is charged for each way in which it is unusual.
const DOUBT: f64 = 1.05;
/// The model does not see that the tallest 16-bit tile writes half again as much to shared memory as the widest.
const TALL_DOUBT: f64 = 1.02;
/// A tiling is charged its [`CostModel::unevenness`] beyond this, up to two doubts.
const USUAL_UNEVENNESS: f64 = 1.2;

/// How K may be cut across blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cuts {
    /// In any way.
    Any,
    /// At most by stream-K, whose partial sums do not grow with M.
    Bounded,
    /// Batch-invariantly, in this many slices. `apart` allows each a block of its own, and `mma` is pinned for all.
    Invariant { slices: i32, apart: bool, mma: Option<MmaKind> },
}

impl Cuts {
    /// `tiling` with the instruction that all must have.
    pub fn pinned(self, mut tiling: Tiling) -> Tiling {
        if let Self::Invariant { mma: Some(mma), .. } = self {
            tiling.pins.mma = Some(mma);
        }
        tiling
    }

    /// A block that takes every batch-invariant slice in turn keeps their total.
    pub fn applied(self, mut work: Workload, tiling: Tiling) -> Workload {
        work.keeps_total |= matches!(self, Self::Invariant { slices: 2.., .. }) && tiling.split == 1;
        work
    }
}

/// The tilings that are expected to fit, the fastest first; if none is, all of them, the smallest first.
pub(crate) fn ranked(model: &CostModel, work: Workload, cuts: Cuts) -> Vec<Tiling> {
    let mut heights = heights(work);
    if heights.len() > HEIGHTS_KEPT && work.m <= MOST_ROWS_CUT_EVENLY {
        // Rating every tiling of every height would slow each start down. The usual ones tell the heights apart.
        let mut usual = blocks(model, work, cuts, &heights);
        usual.retain(|&t| has_usual_size(model, &work, t) && t.stages <= STAGES[0] && t.stages > 2);
        let best = rated(model, work, cuts, &usual);
        heights.sort_by_cached_key(|&height| best.iter().position(|t| t.m == height).unwrap_or(usize::MAX));
        heights.truncate(HEIGHTS_KEPT);
    }
    let mut ranked = ranked_among(model, work, cuts, &heights);
    if let Some(&best) = ranked.first() {
        ranked.splice(1..1, ping_pong::candidate(model, &work, &ranked));
        ranked.splice(1..1, stored_otherwise(model, work, best));
    }
    ranked
}

/// The same tiling with the stores that the compiler would not choose. Only a timing can tell which are faster.
fn stored_otherwise(model: &CostModel, work: Workload, mut t: Tiling) -> Option<Tiling> {
    let has_loader = model.outline(&work, t)?.loaders > 0;
    t.pins.store = Some(if t.persistent > 0 { StoreEngine::Plain } else { StoreEngine::Tma });
    (has_loader && t.m > FEW_ROWS && t.split == 1).then_some(t)
}

/// As [`ranked`], for tiles of these heights alone.
pub(crate) fn ranked_among(model: &CostModel, work: Workload, cuts: Cuts, heights: &[i32]) -> Vec<Tiling> {
    let mut blocks = blocks(model, work, cuts, heights);
    let rated = rated(model, work, cuts, &blocks);
    if !rated.is_empty() {
        return rated;
    }
    // A spill is better than a refusal. The compiler says which of them it can hold.
    blocks.sort_by_cached_key(|&t| model.outline(&work, t).map(|outline| (outline.registers, outline.shared_bytes)));
    blocks
}

/// Each of `blocks` with each of its schedules, if it is expected to fit, the fastest first.
fn rated(model: &CostModel, work: Workload, cuts: Cuts, blocks: &[Tiling]) -> Vec<Tiling> {
    let mut rated = Vec::new();
    for &block in blocks {
        // Keeping a total is all that a schedule changes in the outline.
        let outline_of = |tiling| model.outline(&cuts.applied(work, tiling), tiling);
        let Some(whole) = outline_of(block) else { continue };
        for tiling in schedules(model, work, block, &whole, cuts) {
            let is_apart = matches!(cuts, Cuts::Invariant { .. }) && tiling.split > 1;
            let Some(outline) = (if is_apart { outline_of(tiling) } else { Some(whole) }) else { continue };
            let needed = blocks_needed(model, work, tiling).min(outline.resident_blocks).max(1);
            let tiling = if tiling.persistent > 0 { tiling } else { tiling.blocks(needed as i32) };
            let cycles = model.cycles_with(&work, tiling, &outline);
            rated.extend(cycles.map(|cycles| (cycles * doubt(model, &work, tiling), tiling, outline)));
        }
    }
    rated.sort_by(|a, b| a.0.total_cmp(&b.0));
    let best = rated.iter().take(TRIED_ON_CLUSTERS);
    let on_clusters = best.flat_map(|(_, tiling, outline)| clusters::variants(model, &work, *tiling, outline));
    for tiling in Vec::from_iter(on_clusters) {
        let Some(outline) = model.outline(&cuts.applied(work, tiling), tiling) else { continue };
        let doubt = doubt(model, &work, tiling) * clusters::doubt(tiling);
        rated.extend(model.cycles_with(&work, tiling, &outline).map(|cycles| (cycles * doubt, tiling, outline)));
    }
    rated.sort_by(|a, b| a.0.total_cmp(&b.0));
    rated.into_iter().map(|(_, tiling, _)| tiling).collect()
}

/// The model cannot tell a few percent apart. Within that, a tiling wins by being like those that other libraries have
/// measured to be best, and by sharing the products evenly, whose cost is the model's surest term.
pub(super) fn doubt(model: &CostModel, work: &Workload, t: Tiling) -> f64 {
    let unusual = [t.stages != STAGES[0], !has_usual_size(model, work, t)];
    let uneven = if work.m > FEW_ROWS as u32 { model.unevenness(work, t) / USUAL_UNEVENNESS } else { 1.0 };
    let is_tall = work.m > MOST_ROWS_CUT_EVENLY && work.operand_bits == 16 && t.m == TALLEST;
    let filling = if is_tall && model.mma(work, t) == MmaKind::Wgmma { TALL_DOUBT } else { 1.0 };
    let count = unusual.into_iter().filter(|&unusual| unusual).count();
    uneven.clamp(1.0, DOUBT * DOUBT) * DOUBT.powi(count as i32) * filling
}

/// 128 bytes of each row of activations. For 4 bits on `mma.sync`, half of that leaves room for enough stages.
fn usual_step(model: &CostModel, work: &Workload, t: Tiling) -> u32 {
    let is_halved = work.operand_bits == 4 && !model.mma(work, t).is_asynchronous();
    1024 / work.operand_bits / (1 + u32::from(is_halved))
}

/// A step is the [usual one](usual_step), or has for few rows at least 32 x 128 weights for each warp.
fn has_usual_size(model: &CostModel, work: &Workload, t: Tiling) -> bool {
    if t.m <= FEW_ROWS { t.n * t.k >= 32 * 128 * t.warps } else { t.k as u32 == usual_step(model, work, t) }
}

/// The heights that cut M into some number of even rows of tiles, the shortest first.
fn heights(work: Workload) -> Vec<i32> {
    let rows = work.m.max(1);
    if rows > MOST_ROWS_CUT_EVENLY {
        return HEIGHTS_FOR_MANY_ROWS.into_iter().chain((work.operand_bits == 8).then_some(HEIGHT_FOR_PAIRS)).collect();
    }
    let steps = &HEIGHT_STEPS[..if work.operand_bits == 8 && rows > 16 { 2 } else { 1 }];
    let counts = 1..=rows.div_ceil(FEW_ROWS as u32).min(MOST_ROWS_OF_TILES);
    let even = counts.flat_map(|count| steps.iter().map(move |&step| rows.div_ceil(count).next_multiple_of(step)));
    BTreeSet::from_iter(even.map(|height| height as i32).filter(|&height| height <= TALLEST)).into_iter().collect()
}

/// Tile sizes and ring depths that suit the shape.
fn blocks(model: &CostModel, work: Workload, cuts: Cuts, heights: &[i32]) -> Vec<Tiling> {
    let batch_invariant = matches!(cuts, Cuts::Invariant { .. });
    let widths = |m: i32| WIDTHS.into_iter().find(|&(most, _)| m <= most).map_or(&[][..], |(_, widths)| widths);
    let sizes = heights.iter().flat_map(|&m| widths(m).iter().map(move |&[n, warps]| [m, n, warps]));
    let tiles = sizes.flat_map(|[m, n, warps]| [128, 64, 256, 512].map(|k| Tiling::new(m, n, k).warps(warps)));
    let suits = |t: &Tiling| {
        // A row of activations in a stage is a whole cache line, where K has one.
        let long_enough = t.k as u32 * work.operand_bits >= 1024
            || t.m > FEW_ROWS && t.k as u32 == usual_step(model, &work, *t)
            || t.k as u32 >= work.k;
        let longest = if t.n <= 64 && !batch_invariant { 512 } else { 256 };
        let not_too_long = t.k == 64 || (t.k as u32) < 2 * work.k && t.k <= longest;
        // With few rows, the warps that N has no room for share K, at least 64 columns each.
        let room_for_warps = t.m > FEW_ROWS || t.n / 32 * (t.k / 64) >= t.warps;
        long_enough && not_too_long && room_for_warps && (t.m <= 128 || model.mma(&work, *t).is_asynchronous())
    };
    let tiles = tiles.map(|t| cuts.pinned(t.batch_invariant(batch_invariant))).filter(suits);
    tiles.flat_map(|t| STAGES.map(|stages| t.stages(stages))).collect()
}

fn schedules(model: &CostModel, work: Workload, t: Tiling, outline: &Outline, cuts: Cuts) -> Vec<Tiling> {
    let sms = model.multiprocessors() as i32;
    let steps = work.k.div_ceil(t.k as u32) as i32;
    // Splitting pays only while it fills multiprocessors that would be idle.
    let useful = |&split: &i32| split == 1 || split * 2 <= steps && work.tiles(t) * split as u64 <= 4 * sms as u64;
    let splits = SPLITS.into_iter().filter(useful).map(|split| t.split(split));
    let grids = (1..=outline.resident_blocks.min(2) as i32).map(|blocks| t.blocks(blocks).persistent(blocks * sms));
    // Stream-K's prologue divides at run time, which few rows cannot pay for.
    let streams = grids.filter(|_| work.m > FEW_ROWS as u32);
    // Whole tiles in turn gain over a plain grid where a loader can run ahead into a next one.
    let runs_ahead = |t: &Tiling| outline.loaders > 0 && work.tiles(*t) > t.persistent as u64;
    let in_turn = streams.clone().filter(runs_ahead).map(|t| t.stream_k(false));
    match cuts {
        Cuts::Any => splits.chain(in_turn).chain(streams).collect(),
        Cuts::Bounded => [t].into_iter().chain(in_turn).chain(streams).collect(),
        Cuts::Invariant { slices: slices @ 2.., apart: true, .. } => vec![t, t.split(slices)],
        Cuts::Invariant { .. } => vec![t],
    }
}

/// Asking for more resident blocks than the grid has would only take registers away.
fn blocks_needed(model: &CostModel, work: Workload, t: Tiling) -> u32 {
    let on_busiest = (work.tiles(t) * t.split as u64).div_ceil(model.multiprocessors().into());
    on_busiest.try_into().unwrap_or(u32::MAX)
}
