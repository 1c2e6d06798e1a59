//! A model of how long a tiled GEMM takes. It orders tilings, for untuned defaults and for the tuner's search.
//!
//! Its figures are modelled, never measured, and mean something only beside each other. A multiprocessor is busy with
//! whichever is slowest of issuing instructions, multiplying and fetching; memory sets a floor for the whole GPU; and
//! the last wave of blocks counts in full.

use bittile_compiler::lang::{ActivationsSpec, WeightsSpec};
use bittile_compiler::{Target, Tiling};
use bittile_formats::DType;

use crate::DeviceInfo;

/// Cycles from asking for global memory to having it, on a busy GPU.
const LATENCY: f64 = 900.0;
/// Bytes that one multiprocessor takes from L2 in a cycle.
const L2_RATE: f64 = 40.0;
/// What an instruction costs the first time, when it comes from L2.
const FETCH_CYCLES: f64 = 2.0;
/// The instructions of a warp before and after its loop.
const OUTSIDE_LOOP: f64 = 500.0;
/// About how many instructions the nearest caches hold.
const CACHED_INSTRUCTIONS: f64 = 1024.0;
const REGISTERS_PER_SM: u32 = 65536;
/// Registers of a computing thread besides its accumulators: addresses, and two steps of operands.
const WORKING_REGISTERS: u32 = 64;
/// Shared memory that the driver keeps for each block.
const RESERVED_SHARED: u32 = 1024;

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
    /// 16-bit multiply-adds per cycle of one multiprocessor, by `mma.sync`.
    mma_rate: f64,
    /// Bytes from device memory per cycle, for each multiprocessor.
    memory_rate: f64,
    dependent_launch: bool,
}

impl CostModel {
    /// The model of `gpu`, whose architecture is `target`.
    pub fn new(gpu: &DeviceInfo, target: Target) -> Self {
        // From the data sheets of the best-known GPU of each architecture.
        let (mma_rate, memory_rate) = match gpu.sm() {
            ..80 => (512.0, 5.0),
            80..86 => (1024.0, 13.0),
            90..100 => (1280.0, 14.0),
            100..120 => (1280.0, 27.0),
            _ => (512.0, 4.0),
        };
        let (shared_per_block, shared_per_sm) = (gpu.shared_bytes_per_block, gpu.shared_bytes_per_sm);
        let (multiprocessors, dependent_launch) = (gpu.sm_count.max(1), gpu.sm() >= 90);
        Self { target, multiprocessors, shared_per_block, shared_per_sm, mma_rate, memory_rate, dependent_launch }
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
        let staging = if self.copies_asynchronously() { 0 } else { work.stage_bytes(t) as u32 / (48 * t.warps as u32) };
        let registers = sums + work.words_per_row * t.m as u32 / 4 + staging + WORKING_REGISTERS;
        if shared + RESERVED_SHARED > self.shared_per_block || registers > 240 {
            return 0;
        }
        let producer = if self.uses_warpgroups(work, t) { 128 * 40 } else { 0 };
        let by_registers = REGISTERS_PER_SM / (32 * t.warps as u32 * (registers + 16).max(112) + producer);
        by_registers.clamp(1, 4).min(self.shared_per_sm / (shared + 2 * RESERVED_SHARED)).max(1)
    }

    /// Modelled cycles of one launch, or `None` if `t.blocks` blocks are not expected to fit a multiprocessor.
    pub fn cycles(&self, work: &Workload, t: Tiling) -> Option<f64> {
        let resident = Some(t.blocks as u32).filter(|&blocks| blocks <= self.resident_blocks(work, t))?;
        let (tiles, steps) = (work.tiles(t) as f64, f64::from(work.k.div_ceil(t.k as u32)));
        let (blocks, steps_each, pieces, parts) = if t.persistent > 0 {
            let blocks = f64::from(t.persistent);
            let (waves, left) = ((tiles / blocks).floor(), tiles % blocks);
            let share = if left > 0.0 { (left * steps / blocks).max(steps / 8.0).ceil() } else { 0.0 };
            let parts = if left > 0.0 { steps / share + 1.0 } else { 1.0 };
            (blocks, waves * steps + share, waves + 2.0 * left.min(1.0), parts)
        } else {
            (tiles * f64::from(t.split), (steps / f64::from(t.split)).ceil(), 1.0, f64::from(t.split))
        };

        let on_busiest = (blocks / f64::from(self.multiprocessors)).ceil();
        let together = on_busiest.min(resident.into());
        let waves = (on_busiest / together).ceil();
        let working = on_busiest * steps_each * self.step_cycles(work, t, together);
        let waiting = waves * steps_each * LATENCY / self.steps_in_flight(t);

        let outputs = f64::from(t.m.min(work.m as i32) * t.n);
        // Nothing overlaps the wait for the first stage, nor the store of the result.
        let ends = waves * pieces * (LATENCY + (work.fetched_bytes(t) + outputs * 2.0) / L2_RATE);
        // Storing, counting and loading are three trips to L2, one after the other.
        let fix_up = if parts > 1.0 { 2.0 * LATENCY + (parts + 1.0) * outputs * 4.0 / L2_RATE } else { 0.0 };
        let first_trip = FETCH_CYCLES * self.loop_length(work, t);
        // Where two kernels fit side by side, one fills its ring while the one before it ends.
        let rings = together * (work.stage_bytes(t) * f64::from(t.stages) + f64::from(2 * RESERVED_SHARED));
        let fits_twice = 2.0 * rings <= f64::from(self.shared_per_sm) && together * f64::from(t.warps) <= 8.0;
        let ends = if self.dependent_launch && fits_twice && t.m <= 32 { ends - LATENCY / 2.0 } else { ends };
        let setting_up = on_busiest * pieces * f64::from(t.warps) * OUTSIDE_LOOP / 4.0;
        let total =
            overlapped([working, waiting, self.memory_cycles(work)], 4.0) + ends + fix_up + first_trip + setting_up;
        // Emulated products are slow, and need a newer driver.
        Some(if work.needs_warpgroups && !self.uses_warpgroups(work, t) { 2.0 * total } else { total })
    }

    /// A slot is free again only some way into the next step. Without asynchronous copies, a load is one step ahead.
    fn steps_in_flight(&self, t: Tiling) -> f64 {
        if self.copies_asynchronously() { f64::from(t.stages) - 1.6 } else { 1.0 }
    }

    /// `cp.async` came with bf16.
    fn copies_asynchronously(&self) -> bool {
        self.target.multiplies(DType::Bf16)
    }

    /// With few rows, the warps that N has no room for share K instead.
    fn warps_on_outputs(&self, work: &Workload, t: Tiling) -> i32 {
        if t.m <= 32 && !self.uses_warpgroups(work, t) { t.warps.min(t.n / 32).max(1) } else { t.warps }
    }

    /// The instructions that all warps of a block issue in one step.
    fn step_instructions(&self, work: &Workload, t: Tiling) -> f64 {
        let [m, n, k, warps, bits] = [t.m, t.n, t.k, t.warps, work.operand_bits as i32].map(f64::from);
        let warpgroups = self.uses_warpgroups(work, t);
        let decoders = if warpgroups || t.m <= 32 { 1.0 } else { (warps * 32.0 / n).max(1.0) };
        let decoding = decoders * n * k / 1024.0 * if work.decodes { 3.0 * bits } else { 2.0 };
        // Warps that share K each scale their own part of a group.
        let depth = k * f64::from(self.warps_on_outputs(work, t)) / warps;
        let on_sums = |every: u32| (m + 4.0) * n * k / 32.0 / depth.min(every.into());
        let scaling = match (work.scales_sums_every, work.group) {
            (Some(every), _) => 2.0 * on_sums(every),
            (None, Some(group)) if bits == 16.0 => on_sums(group).min(decoders * n * k / 64.0),
            _ => 0.0,
        };
        // One `mma.sync` per 8 x 16 x 32 bytes, a quarter as many `ldmatrix`, and copies of 512 bytes.
        let feeding = if warpgroups { 0.0 } else { 1.25 * m * n * k * bits / 32768.0 + work.stage_bytes(t) / 256.0 };
        decoding + scaling + feeding + 24.0 * warps
    }

    /// The instructions of the main loop.
    fn loop_length(&self, work: &Workload, t: Tiling) -> f64 {
        self.step_instructions(work, t) / f64::from(t.warps)
    }

    /// What one step of one block takes of a multiprocessor that runs `together` blocks.
    fn step_cycles(&self, work: &Workload, t: Tiling, together: f64) -> f64 {
        let warpgroups = self.uses_warpgroups(work, t);
        let products = f64::from(t.m) * f64::from(t.n) * f64::from(t.k) * f64::from(work.operand_bits) / 16.0;
        let multiplying = products / if warpgroups { 2048.0 } else { self.mma_rate };
        // Each of the four schedulers needs several warps to issue in every cycle.
        let stalls = 1.0 + 1.5 / (f64::from(t.warps) * together / 4.0);
        let cache_misses = 1.0 + 0.05 * (self.loop_length(work, t) / CACHED_INSTRUCTIONS - 1.0).max(0.0);
        let issuing = self.step_instructions(work, t) / 4.0 * stalls;
        overlapped([multiplying, issuing, work.fetched_bytes(t) / L2_RATE], 2.5) * cache_misses
    }

    fn memory_cycles(&self, work: &Workload) -> f64 {
        let [m, n, k, bits] = [work.m, work.n, work.k, work.operand_bits].map(f64::from);
        let bytes = f64::from(work.matrices) * (k * (n * work.weight_bits + m * bits) / 8.0 + 2.0 * m * n);
        bytes / self.memory_rate / f64::from(self.multiprocessors)
    }
}

/// The time of things that run side by side: that of the slowest, and more when another comes close to it. The higher
/// the `power`, the better they overlap.
fn overlapped(cycles: [f64; 3], power: f64) -> f64 {
    cycles.iter().map(|cycles| cycles.powf(power)).sum::<f64>().powf(power.recip())
}
