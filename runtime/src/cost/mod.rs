//! A model of how long a tiled GEMM takes. It orders tilings, for untuned defaults and for the tuner's search.
//!
//! Its figures are modelled, never measured, and mean something only beside each other. A multiprocessor is busy with
//! whichever is slowest of issuing instructions, multiplying and fetching; memory sets a floor for the whole GPU; and
//! the last wave of blocks counts in full. What a tiling compiles to, and how many of its blocks fit, is the compiler's
//! to say: the model asks for its [`Outline`].

mod clusters;
mod constants;
mod ping_pong;
mod tensor;
mod workload;

use bittile_compiler::planning::{Engine, MmaKind, Outline};
use bittile_compiler::{Target, Tiling};

pub use self::constants::CostConstants;
use self::constants::*;
pub use self::workload::Workload;
use crate::DeviceInfo;

/// The model of one GPU.
#[derive(Clone, Copy, Debug)]
pub struct CostModel {
    target: Target,
    multiprocessors: u32,
    constants: CostConstants,
    loads_sums: bool,
}

/// How the work of a launch falls on its blocks.
struct Share {
    blocks: f64,
    /// Trips of K for each block.
    trips: f64,
    /// The tiles, or parts of tiles, that each block works on.
    pieces: f64,
    /// How many blocks add up to a tile that is shared.
    parts: f64,
}

impl Share {
    fn of(work: &Workload, t: Tiling) -> Self {
        let tiles = work.tiles(t) as f64;
        let trips = f64::from(work.k.div_ceil(t.k as u32));
        if t.persistent == 0 {
            let parts = f64::from(t.split);
            return Self { blocks: tiles * parts, trips: (trips / parts).ceil(), pieces: 1.0, parts };
        }
        let blocks = f64::from(t.persistent);
        if !t.has_stream_k() {
            let waves = (tiles / blocks).ceil();
            return Self { blocks: blocks.min(tiles), trips: waves * trips, pieces: waves, parts: 1.0 };
        }
        let waves = (tiles / blocks).floor();
        let left = tiles % blocks;
        if left == 0.0 {
            return Self { blocks, trips: waves * trips, pieces: waves, parts: 1.0 };
        }
        // Stream-K spreads the trips of the tiles that are left, and a block's share may touch two.
        let share = (left * trips / blocks).max(trips / MOST_STREAM_K_PARTS).ceil();
        Self { blocks, trips: waves * trips + share, pieces: waves + 2.0, parts: trips / share + 1.0 }
    }
}

impl CostModel {
    /// The model of `gpu`, whose architecture is `target`.
    pub fn new(gpu: &DeviceInfo, target: Target) -> Self {
        let constants = CostConstants::of(target.gpu_named(&gpu.name).rates);
        Self { target, multiprocessors: gpu.sm_count.max(1), constants, loads_sums: clusters::loads_sums(gpu) }
    }

    /// The constants that it works with.
    #[doc(hidden)]
    pub fn constants(&self) -> CostConstants {
        self.constants
    }

    /// The same model with other constants, for fitting them to timings.
    #[doc(hidden)]
    #[must_use]
    pub fn with_constants(self, constants: CostConstants) -> Self {
        Self { constants, ..self }
    }

    /// How many multiprocessors the GPU has.
    pub fn multiprocessors(&self) -> u32 {
        self.multiprocessors
    }

    /// What the compiler makes of a tiling, whatever its `blocks`, `split` and `persistent`.
    #[doc(hidden)]
    pub fn outline(&self, work: &Workload, t: Tiling) -> Option<Outline> {
        work.gemm().outline(self.target, t)
    }

    /// Whether a loop with this tiling is expected to run on `wgmma`.
    #[deprecated = "a variant's `summary` names its instruction"]
    pub fn uses_warpgroups(&self, work: &Workload, t: Tiling) -> bool {
        self.mma(work, t) == MmaKind::Wgmma
    }

    /// The outline's instruction alone.
    #[doc(hidden)]
    pub fn mma(&self, work: &Workload, t: Tiling) -> MmaKind {
        work.gemm().mma(self.target, t)
    }

    /// How many blocks are expected to fit one multiprocessor; 0 if the tiling is too large.
    #[deprecated = "`cycles` gives `None` for more blocks than fit"]
    pub fn resident_blocks(&self, work: &Workload, t: Tiling) -> u32 {
        self.outline(work, t).map_or(0, |outline| outline.resident_blocks)
    }

    /// Modelled cycles of one launch, or `None` if `t.blocks` blocks are not expected to fit a multiprocessor.
    pub fn cycles(&self, work: &Workload, t: Tiling) -> Option<f64> {
        self.cycles_with(work, t, &self.outline(work, t)?)
    }

    /// The same, for a caller that has the tiling's outline already.
    #[doc(hidden)]
    pub fn cycles_with(&self, work: &Workload, t: Tiling, outline: &Outline) -> Option<f64> {
        let CostConstants { latency, l2_rate, fetch_cycles, outside_loop, .. } = self.constants;
        let resident = Some(t.blocks as u32).filter(|&blocks| blocks <= outline.resident_blocks)?;
        if t.has_stream_k() && outline.tensor.is_some_and(|tensor| !tensor.has_spare_registers) {
            return None;
        }
        let share = Share::of(work, t);
        let on_busiest = self.on_busiest(&share, t);
        let together = on_busiest.min(resident.into());
        let waves = (on_busiest / together).ceil();

        let instructions = trip_instructions(work, t, outline);
        let trip = self.tensor_trip(work, t, outline, together);
        let working = on_busiest
            * share.trips
            * trip.unwrap_or_else(|| self.trip_cycles(work, t, outline, instructions, together));
        // A slot is free again only some way into the next trip. A copy through registers is one trip ahead.
        let in_flight = if outline.engine == Engine::Plain { 1.0 } else { f64::from(t.stages) - STAGES_NOT_IN_FLIGHT };
        let waiting = waves * share.trips * latency / in_flight;
        let main_loop = overlapped_in_launch([working, waiting, self.memory_cycles(work)]);

        // Nothing overlaps the store of a result, nor the wait for a block's first stage. A loader fetches the first
        // stage of any later piece during the store before it.
        let strips = f64::from(t.cluster[2].max(1));
        let outputs = f64::from(t.m.min(work.m as i32)) * f64::from(t.n) / strips;
        let cold_starts = if outline.loaders > 0 { 1.0 } else { share.pieces };
        let filling = cold_starts * (latency + work.fetched_bytes(t) / l2_rate);
        let ends = waves * (filling + share.pieces * outputs * OUTPUT_BYTES / l2_rate);
        let head_start = if self.starts_early(t, outline, together) { latency / 2.0 } else { 0.0 };
        // Storing, counting and loading are three trips to L2, one after the other.
        let parts = share.parts / strips;
        let partial_sums = (parts + 1.0) * outputs * PARTIAL_SUM_BYTES;
        let fix_up = if parts > 1.0 { 2.0 * latency + partial_sums / l2_rate } else { 0.0 };
        let fix_up = fix_up + waves * clusters::meeting_cycles(t);
        let first_trip = fetch_cycles * instructions / f64::from(t.warps);
        let set_ups = 1.0 + (share.pieces - 1.0) * REPEATED_OUTSIDE_LOOP;
        let setting_up = on_busiest * set_ups * f64::from(t.warps) * outside_loop / SCHEDULERS;

        let epilogue =
            outputs * OUTPUT_BYTES / l2_rate + REPEATED_OUTSIDE_LOOP * f64::from(t.warps) * outside_loop / SCHEDULERS;
        let gain = |tensor| tensor::overlap_gain(t, tensor, share.pieces, epilogue, main_loop / waves / share.pieces);
        let head_start = head_start + waves * outline.tensor.map_or(0.0, gain);

        let ends = ends - self.ping_pong_gain(t, &share, main_loop);
        let total = main_loop + ends - head_start + fix_up + first_trip + setting_up;
        // Emulated products are slow, and need a newer driver.
        Some(if outline.emulated { EMULATION_SLOWDOWN * total } else { total })
    }

    /// The multiply-adds of the busiest multiprocessor, those on padding included, over an even share of the work's.
    #[doc(hidden)]
    pub fn unevenness(&self, work: &Workload, t: Tiling) -> f64 {
        let share = Share::of(work, t);
        let busiest = self.on_busiest(&share, t) * share.trips * [t.m, t.n, t.k].map(f64::from).iter().product::<f64>();
        let all: f64 = [work.matrices, work.m, work.n, work.k].map(f64::from).iter().product();
        busiest * f64::from(self.multiprocessors) / all.max(1.0)
    }

    /// The blocks that the busiest multiprocessor runs.
    fn on_busiest(&self, share: &Share, t: Tiling) -> f64 {
        (share.blocks / self.reached(t)).ceil()
    }

    /// Where two kernels fit side by side, one fills its ring while the one before it ends.
    fn starts_early(&self, t: Tiling, outline: &Outline, together: f64) -> bool {
        let has_registers = together * f64::from(t.warps) <= MOST_WARPS_BESIDE_ANOTHER;
        let has_room = has_registers && outline.leaves_room_for(self.target, 2 * together as u32);
        self.target.architecture().dependent_launch && has_room && t.m <= FEW_ROWS
    }

    /// What one trip of one block takes of a multiprocessor that runs `together` blocks.
    fn trip_cycles(&self, work: &Workload, t: Tiling, outline: &Outline, instructions: f64, together: f64) -> f64 {
        let products = f64::from(t.m) * f64::from(t.n) * f64::from(t.k) * f64::from(work.operand_bits) / 16.0;
        let multiplying = products / self.tensor_rate(work, outline);
        let warps_per_scheduler = f64::from(t.warps) * together / SCHEDULERS;
        let stalls = 1.0 + self.constants.stall_cycles / warps_per_scheduler;
        let issuing = instructions / SCHEDULERS * stalls;
        let fetching = self.fetching(work, t, outline);
        let cachefuls = instructions / f64::from(t.warps) / CACHED_INSTRUCTIONS;
        let cache_misses = 1.0 + CACHE_MISS_SLOWDOWN * (cachefuls - 1.0).max(0.0);
        overlapped_in_trip([multiplying, issuing, fetching]) * cache_misses
    }

    fn tensor_rate(&self, work: &Workload, outline: &Outline) -> f64 {
        match outline.mma {
            MmaKind::Wgmma | MmaKind::Tcgen05 => self.constants.warpgroup_rate,
            MmaKind::Sync if work.gemm().operand.is_float() && !outline.block_scaled => self.constants.float_mma_rate,
            MmaKind::Sync => self.constants.other_mma_rate,
        }
    }

    fn memory_cycles(&self, work: &Workload) -> f64 {
        let [m, n, k, bits, all] = [work.m, work.n, work.k, work.operand_bits, work.matrices].map(f64::from);
        let [matrices, rows] = work.in_memory.map_or([all, all * m], |own| own.map(f64::from));
        let bytes = k * (matrices * n * work.weight_bits + rows * bits) / 8.0 + OUTPUT_BYTES * rows * n;
        bytes / self.constants.memory_rate / f64::from(self.multiprocessors)
    }
}

/// The instructions that all warps of a block issue in one trip.
fn trip_instructions(work: &Workload, t: Tiling, outline: &Outline) -> f64 {
    let [m, n, k, warps, bits] = [t.m, t.n, t.k, t.warps, work.operand_bits as i32].map(f64::from);
    let decoded = f64::from(outline.decoders) * n * k;
    let per_1024_weights = match work.forms {
        Some((_, layout)) if layout.folded => DECODING_WITH_FOLDED_SCALES,
        Some((_, layout)) if layout.nibbles && layout.operand == bittile_formats::DType::F16 => CONVERTING_TO_F16,
        Some((_, layout)) if layout.nibbles => CONVERTING_TO_BF16,
        _ if work.decodes => DECODING_PER_OPERAND_BIT * bits,
        _ => LOADING_WITHOUT_DECODING,
    };
    let decoding = decoded / 1024.0 * per_1024_weights;

    // One instruction scales a pair of weights in each lane, or one sum.
    let on_weights = if outline.scales_weights { decoded / (2.0 * LANES) } else { 0.0 };
    let on_sums = promotion_instructions(t, outline);

    let multiplying =
        if outline.mma == MmaKind::Sync { INSTRUCTIONS_PER_MMA * m * n * k * bits / MMA_BITS } else { 0.0 };
    let copies = outline.loaders == 0 && outline.engine != Engine::Tma;
    let copying = if copies { work.stage_bytes(t) / COPIED_BYTES_PER_INSTRUCTION } else { 0.0 };
    decoding + on_weights + on_sums + multiplying + copying + LOOP_OVERHEAD * warps
}

/// Those of them that scale sums and add them to the accumulators.
fn promotion_instructions(t: Tiling, outline: &Outline) -> f64 {
    let sums = (f64::from(t.m) + SCALE_FETCH_ROWS) * f64::from(t.n) / LANES;
    let runs = outline.promotes_every.map_or(0.0, |every| f64::from(t.k) / f64::from(every));
    runs * sums * f64::from(outline.promotion_instructions)
}

/// The time of multiplying, issuing and fetching side by side: that of the slowest, and more when another comes close
/// to it. This is their 2.5-norm, with a single `powf`, since every start rates thousands of tilings.
fn overlapped_in_trip(cycles: [f64; 3]) -> f64 {
    cycles.iter().map(|cycles| cycles * cycles * cycles.sqrt()).sum::<f64>().powf(0.4)
}

/// The same for working, waiting and memory, which overlap better: their 4-norm.
fn overlapped_in_launch(cycles: [f64; 3]) -> f64 {
    cycles.iter().map(|cycles| (cycles * cycles) * (cycles * cycles)).sum::<f64>().sqrt().sqrt()
}
