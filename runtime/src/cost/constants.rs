//! Every number in the cost model: first those that `bittile fit` fits to timings, then those of the code's shape.

use bittile_compiler::planning::Rates;

/// What depends on the GPU. Rates are for one multiprocessor and one cycle.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct CostConstants {
    /// 16-bit multiply-adds by the plain `mma.sync` with f32 sums.
    pub float_mma_rate: f64,
    /// The same by the integer and the block-scaled `mma.sync`, where two 8-bit products count as one.
    pub other_mma_rate: f64,
    /// The same by `wgmma`, where there is one.
    pub warpgroup_rate: f64,
    /// Bytes from device memory.
    pub memory_rate: f64,
    /// Bytes from L2.
    pub l2_rate: f64,
    /// Cycles from asking for global memory to having it, on a busy GPU.
    pub latency: f64,
    /// Cycles that a warp waits after each instruction, which other warps can fill.
    pub stall_cycles: f64,
    /// What an instruction costs the first time, when it comes from L2.
    pub fetch_cycles: f64,
    /// The instructions of a warp before and after its loop.
    pub outside_loop: f64,
}

impl CostConstants {
    /// With the `rates` of the GPU's row in the compiler's table.
    pub(super) fn of(rates: Rates) -> Self {
        Self {
            float_mma_rate: rates.float_mma,
            other_mma_rate: rates.other_mma,
            warpgroup_rate: rates.best_mma,
            memory_rate: rates.memory,
            l2_rate: 40.0,
            latency: 900.0,
            stall_cycles: 1.5,
            fetch_cycles: 2.0,
            outside_loop: 500.0,
        }
    }
}

/// Warp schedulers of a multiprocessor. Each issues one instruction in a cycle.
pub(super) const SCHEDULERS: f64 = 4.0;
pub(super) const LANES: f64 = 32.0;
/// Of an element of the result, and of a partial sum.
pub(super) const OUTPUT_BYTES: f64 = 2.0;
pub(super) const PARTIAL_SUM_BYTES: f64 = 4.0;
/// About how many instructions the nearest caches hold.
pub(super) const CACHED_INSTRUCTIONS: f64 = 1024.0;
/// What a loop loses for each further cacheful of instructions.
pub(super) const CACHE_MISS_SLOWDOWN: f64 = 0.05;

/// The part of the instructions outside its loop that a persistent block runs again for each piece.
pub(super) const REPEATED_OUTSIDE_LOOP: f64 = 0.6;

/// A kernel with more warps on a multiprocessor leaves no registers for the next one to start early.
pub(super) const MOST_WARPS_BESIDE_ANOTHER: f64 = 8.0;

/// Up to this height a kernel is short enough to gain from starting early.
pub(super) const FEW_ROWS: i32 = 32;
/// Stream-K gives no block less than this part of a tile.
pub(super) const MOST_STREAM_K_PARTS: f64 = 8.0;
/// The stage that is being read, and the part of a trip for which the one before it is not yet free.
pub(super) const STAGES_NOT_IN_FLIGHT: f64 = 1.6;

/// Instructions for 1024 weights: for each bit of the operand if they are decoded, and in all if they are not.
pub(super) const DECODING_PER_OPERAND_BIT: f64 = 3.0;
pub(super) const LOADING_WITHOUT_DECODING: f64 = 2.0;
/// The same where each 8 weights of a lane take 10.
pub(super) const DECODING_WITH_FOLDED_SCALES: f64 = 41.0;
/// The same where `cvt` takes each pair to f16, and where that goes on to bf16.
pub(super) const CONVERTING_TO_F16: f64 = 18.0;
pub(super) const CONVERTING_TO_BF16: f64 = 40.0;
/// Fetching a group's scales costs as much as applying them to this many rows.
pub(super) const SCALE_FETCH_ROWS: f64 = 4.0;
/// One `mma.sync` takes 8 x 16 x 32 bytes, and comes with a quarter of an `ldmatrix`.
pub(super) const MMA_BITS: f64 = 32768.0;
pub(super) const INSTRUCTIONS_PER_MMA: f64 = 1.25;
/// A warp copies 512 bytes with one instruction, and needs another for the address.
pub(super) const COPIED_BYTES_PER_INSTRUCTION: f64 = 256.0;
/// A warp's barriers, counters and branches in each trip.
pub(super) const LOOP_OVERHEAD: f64 = 24.0;

/// How much longer products take that the GPU has to emulate.
pub(super) const EMULATION_SLOWDOWN: f64 = 2.0;

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::{CostModel, Device, DeviceInfo};

    fn constants(architecture: &str, name: &str) -> CostConstants {
        let info = Device::open(&format!("sim:{architecture}")).unwrap().info().clone();
        let target = info.target().unwrap();
        CostModel::new(&DeviceInfo { name: name.into(), ..info }, target).constants()
    }

    #[test]
    fn only_geforce_cards_halve_products_with_f32_sums() {
        for (architecture, name, rate) in [
            ("rtx4090", "NVIDIA GeForce RTX 4090", 256.0),
            ("rtx4090", "NVIDIA L40S", 512.0),
            ("rtx5090", "NVIDIA GeForce RTX 5090", 256.0),
            ("rtx5090", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 512.0),
            ("t4", "NVIDIA GeForce RTX 2080 Ti", 256.0),
            ("t4", "Tesla T4", 512.0),
        ] {
            let found = constants(architecture, name);
            assert_eq!((found.float_mma_rate, found.other_mma_rate), (rate, 512.0), "{name}");
        }
    }

    #[test]
    fn hopper_models_have_their_own_bandwidth_and_tensor_rate() {
        for (name, rates) in [
            ("NVIDIA H100 80GB HBM3", (1476.0, 13.0)),
            ("NVIDIA H200", (1476.0, 18.6)),
            ("NVIDIA H20", (457.0, 26.8)),
            ("NVIDIA H20-3e", (457.0, 26.8)),
        ] {
            let found = constants("h100", name);
            assert_eq!((found.warpgroup_rate, found.memory_rate), rates, "{name}");
        }
    }
}
