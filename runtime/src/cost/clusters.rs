//! What clusters change in the model: where blocks fit, what they fetch, and how they add up slices of K.

use bittile_compiler::Tiling;
use bittile_compiler::planning::{Engine, Outline};

use super::constants::PARTIAL_SUM_BYTES;
use super::{CostModel, Workload};
use crate::{DeviceInfo, Version};

/// A cluster lies within one GPC, and GPCs differ in size. Pairs always fit, but larger clusters have been seen to reach
/// only 120 of an H100's 132 multiprocessors.
const REACHED_BY_LARGE_CLUSTERS: [u32; 2] = [120, 132];
/// Bytes in a cycle that a multiprocessor can take in, multicasts included.
const INTAKE_RATE: f64 = 64.0;
/// Guesses at the way to another multiprocessor, well below L2's: bytes in a cycle, and cycles for a signal.
const PEER_RATE: f64 = 16.0;
const PEER_LATENCY: f64 = 200.0;
/// `st.async` came with this version of PTX.
const SUMS_FROM_PTX: Version = Version::new(8, 1);

/// Whether the driver of `gpu` loads a sum across a cluster.
pub(super) fn loads_sums(gpu: &DeviceInfo) -> bool {
    gpu.max_ptx_version >= SUMS_FROM_PTX
}

impl CostModel {
    /// Whether clusters are worth trying for slices of K. Only the GPUs of data centres are known to run them well.
    #[doc(hidden)]
    pub fn sums_in_clusters(&self) -> bool {
        let architecture = self.target.architecture();
        self.loads_sums && architecture.clusters && architecture.capability < 120
    }

    /// The multiprocessors that the tiling's blocks can run on.
    pub(super) fn reached(&self, t: Tiling) -> f64 {
        let size = t.cluster_size().max(1) as u32;
        let [part, whole] = if size > 2 { REACHED_BY_LARGE_CLUSTERS } else { [1, 1] };
        f64::from((self.multiprocessors * part / whole / size).max(1) * size)
    }

    /// The cycles in which one block's stage arrives.
    pub(super) fn fetching(&self, work: &Workload, t: Tiling, outline: &Outline) -> f64 {
        let all = work.fetched_bytes(t);
        if t.cluster_size() == 1 || outline.engine != Engine::Tma {
            return all / self.constants.l2_rate;
        }
        let of_weights = work.stage_bytes(Tiling::new(0, t.n, t.k));
        let [down, across] = [t.cluster[0], if work.gathers { 1 } else { t.cluster[1] }].map(f64::from);
        let from_l2 = of_weights / down + (all - of_weights) / across;
        (from_l2 / self.constants.l2_rate).max(all / INTAKE_RATE)
    }
}

/// What a cluster's blocks wait for each other: at the start, and in a sum for room and then for their strips.
pub(super) fn meeting_cycles(t: Tiling) -> f64 {
    let start = if t.cluster_size() > 1 { PEER_LATENCY } else { 0.0 };
    let slices = f64::from(t.cluster[2].max(1));
    let sent = f64::from(t.m) * f64::from(t.n) * PARTIAL_SUM_BYTES * (slices - 1.0) / slices;
    start + if slices > 1.0 { 2.0 * PEER_LATENCY + sent / PEER_RATE } else { 0.0 }
}
