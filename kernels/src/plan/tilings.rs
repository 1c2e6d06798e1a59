//! The tilings worth trying for a GEMM, ranked by the cost model. The first that compiles is the untuned default.

use bittile::{CostModel, Tiling, Workload};

/// Rows, columns and warps of a block. Of two that the model rates alike, the earlier wins.
#[rustfmt::skip]
const BLOCKS: &[[i32; 3]] = &[
    [8, 128, 4], [8, 128, 8], [8, 64, 4], [8, 64, 8], [8, 32, 4], [8, 32, 8], [8, 256, 8],
    [16, 128, 4], [16, 128, 8], [16, 64, 4], [16, 64, 8], [16, 32, 4], [16, 32, 8], [16, 256, 8],
    [32, 128, 4], [32, 128, 8], [32, 64, 4], [32, 64, 8], [32, 256, 8],
    [64, 128, 4], [64, 256, 8], [64, 128, 8], [64, 64, 4],
    [128, 256, 8], [128, 128, 4], [128, 128, 8],
    [176, 256, 8], [256, 128, 8],
];
const SPLITS: [i32; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16];

/// How K may be cut across blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cuts {
    /// In any way.
    Any,
    /// Only by stream-K, whose partial sums do not grow with M.
    Bounded,
    /// Batch-invariantly, in this many slices. `apart` allows each a block of its own.
    Invariant { slices: i32, apart: bool },
}

impl Cuts {
    /// A block that takes every batch-invariant slice in turn keeps their total.
    pub fn applied(self, mut work: Workload, tiling: Tiling) -> Workload {
        work.keeps_total |= matches!(self, Self::Invariant { slices: 2.., .. }) && tiling.split == 1;
        work
    }
}

/// The tilings that are expected to fit, the fastest first; if none is, all of them, the smallest first.
pub(crate) fn ranked(model: &CostModel, work: Workload, cuts: Cuts) -> Vec<Tiling> {
    let mut blocks: Vec<Tiling> = blocks(model, work, matches!(cuts, Cuts::Invariant { .. })).collect();
    let mut rated = Vec::new();
    for &block in &blocks {
        // Keeping a total is all that a schedule changes in the outline.
        let outline_of = |tiling| model.outline(&cuts.applied(work, tiling), tiling);
        let Some(whole) = outline_of(block) else { continue };
        for tiling in schedules(model, work, block, whole.resident_blocks, cuts) {
            let is_apart = matches!(cuts, Cuts::Invariant { .. }) && tiling.split > 1;
            let Some(outline) = (if is_apart { outline_of(tiling) } else { Some(whole) }) else { continue };
            let needed = blocks_needed(model, work, tiling).min(outline.resident_blocks).max(1);
            let tiling = if tiling.persistent > 0 { tiling } else { tiling.blocks(needed as i32) };
            let cycles = model.cycles_with(&work, tiling, &outline);
            rated.extend(cycles.map(|cycles| (cycles * doubt(&work, tiling), tiling)));
        }
    }
    // A spill is better than a refusal. The compiler says which of them it can hold.
    if rated.is_empty() {
        blocks
            .sort_by_cached_key(|&t| model.outline(&work, t).map(|outline| (outline.registers, outline.shared_bytes)));
        return blocks;
    }
    rated.sort_by(|a, b| a.0.total_cmp(&b.0));
    rated.into_iter().map(|(_, tiling)| tiling).collect()
}

/// The model cannot tell a few percent apart. Within that, a tiling wins by being like those that other libraries have
/// measured to be best: a ring of four, and per step 128 bytes of each row of activations, or for few rows at least
/// 32 x 128 weights for each warp.
fn doubt(work: &Workload, t: Tiling) -> f64 {
    let usual_size = if t.m <= 32 { t.n * t.k >= 32 * 128 * t.warps } else { t.k as u32 * work.operand_bits == 1024 };
    let unusual = [t.stages != 4, !usual_size];
    1.05f64.powi(unusual.into_iter().filter(|&unusual| unusual).count() as i32)
}

/// Tile sizes and ring depths that suit the shape.
fn blocks(model: &CostModel, work: Workload, batch_invariant: bool) -> impl Iterator<Item = Tiling> {
    let rows = work.m.max(8).next_power_of_two() as i32;
    let sizes = BLOCKS.iter().filter(move |[m, ..]| (rows.min(64)..=rows).contains(m));
    let tiles = sizes.flat_map(|&[m, n, warps]| [128, 64, 256, 512].map(|k| Tiling::new(m, n, k).warps(warps)));
    let suits = move |t: &Tiling| {
        // A row of activations in a stage is a whole cache line, where K has one.
        let long_enough = t.k as u32 * work.operand_bits >= 1024 || t.k as u32 >= work.k;
        let longest = if t.n <= 64 && !batch_invariant { 512 } else { 256 };
        let not_too_long = t.k == 64 || (t.k as u32) < 2 * work.k && t.k <= longest;
        // With few rows, the warps that N has no room for share K, at least 64 columns each.
        let room_for_warps = t.m > 32 || t.n / 32 * (t.k / 64) >= t.warps;
        long_enough && not_too_long && room_for_warps && (t.m <= 128 || model.mma(&work, *t).is_asynchronous())
    };
    let tiles = tiles.map(move |t| t.batch_invariant(batch_invariant)).filter(suits);
    tiles.flat_map(|t| [4, 3, 2, 6].map(|stages| t.stages(stages)))
}

fn schedules(model: &CostModel, work: Workload, t: Tiling, resident: u32, cuts: Cuts) -> Vec<Tiling> {
    let sms = model.multiprocessors() as i32;
    let steps = work.k.div_ceil(t.k as u32) as i32;
    // Splitting pays only while it fills multiprocessors that would be idle.
    let useful = |&split: &i32| split == 1 || split * 2 <= steps && work.tiles(t) * split as u64 <= 4 * sms as u64;
    let splits = SPLITS.into_iter().filter(useful).map(|split| t.split(split));
    // Stream-K's prologue divides at run time, which few rows cannot pay for.
    let streams =
        (1..=resident.min(2) as i32).filter(|_| work.m > 32).map(|blocks| t.blocks(blocks).persistent(blocks * sms));
    match cuts {
        Cuts::Any => splits.chain(streams).collect(),
        Cuts::Bounded => [t].into_iter().chain(streams).collect(),
        Cuts::Invariant { slices: slices @ 2.., apart: true } => vec![t, t.split(slices)],
        Cuts::Invariant { .. } => vec![t],
    }
}

/// Asking for more resident blocks than the grid has would only take registers away.
fn blocks_needed(model: &CostModel, work: Workload, t: Tiling) -> u32 {
    let on_busiest = (work.tiles(t) * t.split as u64).div_ceil(model.multiprocessors().into());
    on_busiest.try_into().unwrap_or(u32::MAX)
}
