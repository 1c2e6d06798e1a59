//! What `tcgen05` changes in the model. Decoding, multiplying and the epilogue each have warps of their own, and the
//! tensor core reads its operands through shared memory.

use bittile_compiler::Tiling;
use bittile_compiler::planning::{Outline, TensorOutline};

use super::constants::*;
use super::{CostModel, Workload, overlapped_in_trip, promotion_instructions};

/// The columns of N in one instruction. A narrower tile takes as long.
const BAND: f64 = 128.0;
/// Bytes in a cycle: of shared memory, and a guess at those that leave tensor memory.
const SHARED_RATE: f64 = 128.0;
const TENSOR_MEMORY_RATE: f64 = 256.0;
/// Guesses at the cycles of the issuing thread's waits and commits in one trip, and of a turn from one role to another.
const ISSUING: f64 = 80.0;
const HAND_OVER: f64 = 300.0;
/// A warp's instructions for 32 block scales.
const INSTRUCTIONS_PER_SCALE: f64 = 1.5;

impl CostModel {
    /// What one trip of one block takes of a multiprocessor that runs `together` blocks.
    pub(super) fn tensor_trip(&self, work: &Workload, t: Tiling, outline: &Outline, together: f64) -> Option<f64> {
        let TensorOutline { is_paired, decodes, feeders, block_scales, .. } = outline.tensor?;
        let [m, k, bits] = [t.m, t.k, work.operand_bits as i32].map(f64::from);
        let n = f64::from(t.n).max(BAND);
        let multiplying = m * n * k * bits / 16.0 / self.constants.warpgroup_rate;

        let tokens = m * k * bits / 8.0 / if is_paired { 2.0 } else { 1.0 };
        let weights = work.stage_bytes(Tiling::new(0, t.n, t.k));
        // Each byte is written once, and the tokens are read for every band.
        let passing = (2.0 * weights + (1.0 + n / BAND) * tokens) / SHARED_RATE;

        let per_weight = DECODING_PER_OPERAND_BIT * bits / 1024.0 + f64::from(outline.scales_weights) / (2.0 * LANES);
        let feeding =
            f64::from(decodes) * n * k * per_weight + f64::from(block_scales) / LANES * INSTRUCTIONS_PER_SCALE;
        let issued = |instructions: f64, warps: u32| {
            let stalls = self.constants.stall_cycles * SCHEDULERS / (f64::from(warps.max(1)) * together);
            instructions / SCHEDULERS * (1.0 + stalls)
        };
        let issuing = issued(feeding, feeders) + issued(promotion_instructions(t, outline), t.warps as u32);
        let on_chip = multiplying.max(passing).max(ISSUING / together) + passing / 10.0;
        Some(overlapped_in_trip([on_chip, issuing, self.fetching(work, t, outline)]))
    }
}

/// What a block's `pieces` gain from epilogues of `each` cycles that run beside a next loop of `a_loop`, less what it
/// costs to take tensor memory, and to wait for a single slot of sums to be empty.
pub(super) fn overlap_gain(t: Tiling, tensor: TensorOutline, pieces: f64, each: f64, a_loop: f64) -> f64 {
    let sums = f64::from(t.m) * f64::from(t.n) * PARTIAL_SUM_BYTES;
    let emptying = if tensor.has_spare_sums { 0.0 } else { HAND_OVER + sums / TENSOR_MEMORY_RATE };
    (pieces - 1.0) * (each.min(a_loop) - emptying) - HAND_OVER
}
