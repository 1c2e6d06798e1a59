//! A model of how long a tiled GEMM takes. It orders tilings, for untuned defaults and for the tuner's search.
//!
//! Its figures are modelled, never measured, and mean something only beside each other. A multiprocessor is busy with
//! whichever is slowest of issuing instructions, multiplying and fetching; memory sets a floor for the whole GPU; and
//! the last wave of blocks counts in full.

mod constants;

use bittile_compiler::lang::{ActivationsSpec, WeightsSpec};
use bittile_compiler::{Target, Tiling};
use bittile_formats::DType;

pub use self::constants::CostConstants;
use self::constants::*;
use crate::DeviceInfo;

/// What the model knows of one product of M x K activations and N x K weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// Rows of activations, for each matrix of weights.
    pub m: u32,
    /// Rows of weights.
    pub n: u32,
    /// The length of the sums.
    pub k: u32,
    /// How many such products one launch computes, each with weights of its own.
    pub matrices: u32,
    /// Stored bits per weight, scales and zero points included.
    pub weight_bits: f64,
    /// Bits of the tensor cores' operands, in which the activations are stored.
    pub operand_bits: u32,
    /// Whether weights pass through registers to be decoded.
    pub decodes: bool,
    /// Every how many columns of K the sums are scaled, if they are. That takes a second set of accumulators.
    pub scales_sums_every: Option<u32>,
    /// Whether one more set of accumulators holds a running total.
    pub keeps_total: bool,
    /// The columns of K that share a scale of the weights.
    pub(crate) group: Option<u32>,
    /// Registers that a thread needs for each of its rows: for a scale, and for a zero point and its parts.
    pub(crate) words_per_row: u32,
    /// Whether only `wgmma` multiplies its operands natively.
    pub(crate) needs_warpgroups: bool,
    /// Whether it takes the plain MMA with f32 sums, which GeForce cards run at half the rate of the others.
    pub(crate) plain_float_mma: bool,
}

impl Workload {
    /// One product whose weights are decoded to operands of `operand_bits`, with one set of accumulators.
    pub fn new([m, n, k]: [u32; 3], weight_bits: f64, operand_bits: u32) -> Self {
        let (matrices, scales_sums_every, group) = (1, None, None);
        Self {
            m,
            n,
            k,
            matrices,
            weight_bits,
            operand_bits,
            decodes: true,
            scales_sums_every,
            keeps_total: false,
            group,
            words_per_row: 0,
            needs_warpgroups: false,
            plain_float_mma: true,
        }
    }

    /// The product of `rows` rows of `x` times one matrix of `w`.
    pub fn of(target: Target, rows: u32, x: ActivationsSpec, w: WeightsSpec) -> Self {
        let (layout, operand) = (w.layout, w.layout.operand);
        // Padding would make a tiny matrix seem to have huge weights.
        let [n, k] = [w.n, w.k].map(|side| side.next_multiple_of(256) as usize);
        let bytes: usize = layout.arrays(n, k).iter().flatten().map(|array| array.bytes()).sum();
        let mut work = Self::new([rows, w.n, w.k], (8 * bytes) as f64 / (n * k) as f64, operand.bits());
        work.group = layout.groups.map(|groups| groups.size);
        work.words_per_row = u32::from(x.row_scales) + 3 * u32::from(x.zero_points);
        work.decodes = layout.code.bits() != operand.bits() || layout.zero_points;

        let in_mma = x.groups.is_some_and(|groups| target.scales_in_mma(operand, groups.dtype, groups.size));
        let on_weights = |dtype| match operand {
            DType::F16 => matches!(dtype, DType::F16 | DType::E4m3),
            DType::Bf16 => !matches!(dtype, DType::F16 | DType::F32),
            _ => false,
        };
        let of_weights = layout.groups.filter(|groups| x.groups.is_some() || !on_weights(groups.dtype));
        let promotion = target.promotion_interval(operand);
        work.needs_warpgroups = promotion.is_some() && target.has_warpgroup_mma();
        work.plain_float_mma = operand.is_float() && !target.scales_in_mma(operand, DType::E8m0, MX_GROUP);
        let intervals = [x.groups.map(|groups| groups.size), of_weights.map(|groups| groups.size), promotion];
        work.scales_sums_every = intervals.into_iter().flatten().min().filter(|_| !in_mma);
        work
    }

    /// How many output tiles there are.
    pub fn tiles(&self, t: Tiling) -> u64 {
        u64::from(self.matrices) * u64::from(self.m.div_ceil(t.m as u32)) * u64::from(self.n.div_ceil(t.n as u32))
    }

    fn stage_bytes(&self, t: Tiling) -> f64 {
        f64::from(t.k) * (f64::from(t.n) * self.weight_bits + f64::from(t.m) * f64::from(self.operand_bits)) / 8.0
    }

    /// What a step reads. Rows past M take room in the ring, but no traffic.
    fn fetched_bytes(&self, t: Tiling) -> f64 {
        let mut live = t;
        live.m = t.m.min(self.m as i32);
        self.stage_bytes(live)
    }
}

/// The model of one GPU.
#[derive(Clone, Copy, Debug)]
pub struct CostModel {
    target: Target,
    multiprocessors: u32,
    shared_per_block: u32,
    shared_per_sm: u32,
    dependent_launch: bool,
    constants: CostConstants,
}

impl CostModel {
    /// The model of `gpu`, whose architecture is `target`.
    pub fn new(gpu: &DeviceInfo, target: Target) -> Self {
        Self {
            target,
            multiprocessors: gpu.sm_count.max(1),
            shared_per_block: gpu.shared_bytes_per_block,
            shared_per_sm: gpu.shared_bytes_per_sm,
            dependent_launch: gpu.sm() >= 90,
            constants: CostConstants::of(gpu),
        }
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

    /// Whether a loop with this tiling is expected to run on `wgmma`.
    pub fn uses_warpgroups(&self, work: &Workload, t: Tiling) -> bool {
        self.target.suits_warpgroups(t, work.operand_bits)
    }

    /// How many blocks are expected to fit one multiprocessor; 0 if the tiling is too large.
    pub fn resident_blocks(&self, work: &Workload, t: Tiling) -> u32 {
        let shared = (work.stage_bytes(t) * f64::from(t.stages)) as u32;
        let sets = 1 + u32::from(work.scales_sums_every.is_some()) + u32::from(work.keeps_total);
        let sums = sets * (t.m * t.n / self.warps_on_outputs(work, t) / 32) as u32;
        // Without asynchronous copies, a stage passes through registers, and its addresses take more.
        let staging = if self.copies_asynchronously() {
            0
        } else {
            work.stage_bytes(t) as u32 / (STAGED_BYTES_PER_REGISTER * t.warps as u32)
        };
        let registers = sums + work.words_per_row * t.m as u32 / 4 + staging + WORKING_REGISTERS;
        if shared + RESERVED_SHARED > self.shared_per_block || registers > MOST_REGISTERS {
            return 0;
        }
        let producer = if self.uses_warpgroups(work, t) { PRODUCER_REGISTERS } else { 0 };
        let allotted = (registers + SPARE_REGISTERS).max(FEWEST_REGISTERS);
        let by_registers = REGISTERS_PER_SM / (32 * t.warps as u32 * allotted + producer);
        by_registers.clamp(1, MOST_RESIDENT_BLOCKS).min(self.shared_per_sm / (shared + 2 * RESERVED_SHARED)).max(1)
    }

    /// Modelled cycles of one launch, or `None` if `t.blocks` blocks are not expected to fit a multiprocessor.
    pub fn cycles(&self, work: &Workload, t: Tiling) -> Option<f64> {
        let CostConstants { latency, l2_rate, fetch_cycles, outside_loop, .. } = self.constants;
        let resident = Some(t.blocks as u32).filter(|&blocks| blocks <= self.resident_blocks(work, t))?;
        let (tiles, steps) = (work.tiles(t) as f64, f64::from(work.k.div_ceil(t.k as u32)));
        let (blocks, steps_each, pieces, parts) = if t.persistent > 0 {
            let blocks = f64::from(t.persistent);
            let (waves, left) = ((tiles / blocks).floor(), tiles % blocks);
            let share = if left > 0.0 { (left * steps / blocks).max(steps / MOST_STREAM_K_PARTS).ceil() } else { 0.0 };
            let parts = if left > 0.0 { steps / share + 1.0 } else { 1.0 };
            (blocks, waves * steps + share, waves + 2.0 * left.min(1.0), parts)
        } else {
            (tiles * f64::from(t.split), (steps / f64::from(t.split)).ceil(), 1.0, f64::from(t.split))
        };

        let on_busiest = (blocks / f64::from(self.multiprocessors)).ceil();
        let together = on_busiest.min(resident.into());
        let waves = (on_busiest / together).ceil();
        let working = on_busiest * steps_each * self.step_cycles(work, t, together);
        let waiting = waves * steps_each * latency / self.steps_in_flight(t);

        let outputs = f64::from(t.m.min(work.m as i32) * t.n);
        // Nothing overlaps the wait for the first stage, nor the store of the result.
        let ends = waves * pieces * (latency + (work.fetched_bytes(t) + outputs * 2.0) / l2_rate);
        // Storing, counting and loading are three trips to L2, one after the other.
        let fix_up = if parts > 1.0 { 2.0 * latency + (parts + 1.0) * outputs * 4.0 / l2_rate } else { 0.0 };
        let first_trip = fetch_cycles * self.loop_length(work, t);
        // Where two kernels fit side by side, one fills its ring while the one before it ends.
        let rings = together * (work.stage_bytes(t) * f64::from(t.stages) + f64::from(2 * RESERVED_SHARED));
        let fits_twice =
            2.0 * rings <= f64::from(self.shared_per_sm) && together * f64::from(t.warps) <= MOST_WARPS_BESIDE_ANOTHER;
        let ends = if self.dependent_launch && fits_twice && t.m <= FEW_ROWS { ends - latency / 2.0 } else { ends };
        let setting_up = on_busiest * pieces * f64::from(t.warps) * outside_loop / SCHEDULERS;
        let main_loop = overlapped([working, waiting, self.memory_cycles(work)], LAUNCH_OVERLAP);
        let total = main_loop + ends + fix_up + first_trip + setting_up;
        // Emulated products are slow, and need a newer driver.
        Some(if work.needs_warpgroups && !self.uses_warpgroups(work, t) { EMULATION_SLOWDOWN * total } else { total })
    }

    /// A slot is free again only some way into the next step. Without asynchronous copies, a load is one step ahead.
    fn steps_in_flight(&self, t: Tiling) -> f64 {
        if self.copies_asynchronously() { f64::from(t.stages) - STAGES_NOT_IN_FLIGHT } else { 1.0 }
    }

    /// `cp.async` came with bf16.
    fn copies_asynchronously(&self) -> bool {
        self.target.multiplies(DType::Bf16)
    }

    /// With few rows, the warps that N has no room for share K instead.
    fn warps_on_outputs(&self, work: &Workload, t: Tiling) -> i32 {
        if t.m <= FEW_ROWS && !self.uses_warpgroups(work, t) { t.warps.min(t.n / 32).max(1) } else { t.warps }
    }

    /// The instructions that all warps of a block issue in one step.
    fn step_instructions(&self, work: &Workload, t: Tiling) -> f64 {
        let [m, n, k, warps, bits] = [t.m, t.n, t.k, t.warps, work.operand_bits as i32].map(f64::from);
        let warpgroups = self.uses_warpgroups(work, t);
        let decoders = if warpgroups || t.m <= FEW_ROWS { 1.0 } else { (warps * 32.0 / n).max(1.0) };
        let per_1024_weights = if work.decodes { DECODING_PER_OPERAND_BIT * bits } else { LOADING_WITHOUT_DECODING };
        let decoding = decoders * n * k / 1024.0 * per_1024_weights;
        // Warps that share K each scale their own part of a group.
        let depth = k * f64::from(self.warps_on_outputs(work, t)) / warps;
        let on_sums = |every: u32| (m + SCALE_FETCH_ROWS) * n * k / 32.0 / depth.min(every.into());
        let scaling = match (work.scales_sums_every, work.group) {
            (Some(every), _) => 2.0 * on_sums(every),
            (None, Some(group)) if bits == 16.0 => on_sums(group).min(decoders * n * k / 64.0),
            _ => 0.0,
        };
        let multiplying = INSTRUCTIONS_PER_MMA * m * n * k * bits / MMA_BITS;
        let feeding = if warpgroups { 0.0 } else { multiplying + work.stage_bytes(t) / COPIED_BYTES_PER_INSTRUCTION };
        decoding + scaling + feeding + LOOP_OVERHEAD * warps
    }

    /// The instructions of the main loop.
    fn loop_length(&self, work: &Workload, t: Tiling) -> f64 {
        self.step_instructions(work, t) / f64::from(t.warps)
    }

    /// What one step of one block takes of a multiprocessor that runs `together` blocks.
    fn step_cycles(&self, work: &Workload, t: Tiling, together: f64) -> f64 {
        let products = f64::from(t.m) * f64::from(t.n) * f64::from(t.k) * f64::from(work.operand_bits) / 16.0;
        let multiplying = products / self.tensor_rate(work, t);
        let warps_per_scheduler = f64::from(t.warps) * together / SCHEDULERS;
        let stalls = 1.0 + self.constants.stall_cycles / warps_per_scheduler;
        let cache_misses = 1.0 + CACHE_MISS_SLOWDOWN * (self.loop_length(work, t) / CACHED_INSTRUCTIONS - 1.0).max(0.0);
        let issuing = self.step_instructions(work, t) / SCHEDULERS * stalls;
        overlapped([multiplying, issuing, work.fetched_bytes(t) / self.constants.l2_rate], STEP_OVERLAP) * cache_misses
    }

    fn tensor_rate(&self, work: &Workload, t: Tiling) -> f64 {
        if self.uses_warpgroups(work, t) {
            self.constants.warpgroup_rate
        } else if work.plain_float_mma {
            self.constants.float_mma_rate
        } else {
            self.constants.other_mma_rate
        }
    }

    fn memory_cycles(&self, work: &Workload) -> f64 {
        let [m, n, k, bits] = [work.m, work.n, work.k, work.operand_bits].map(f64::from);
        let bytes = f64::from(work.matrices) * (k * (n * work.weight_bits + m * bits) / 8.0 + 2.0 * m * n);
        bytes / self.constants.memory_rate / f64::from(self.multiprocessors)
    }
}

/// The time of things that run side by side: that of the slowest, and more when another comes close to it. The higher
/// the `power`, the better they overlap.
fn overlapped(cycles: [f64; 3], power: f64) -> f64 {
    cycles.iter().map(|cycles| cycles.powf(power)).sum::<f64>().powf(power.recip())
}
