//! The clusters worth trying with a tiling.

use bittile::planning::{Engine, Outline};
use bittile::{CostModel, Tiling, Workload};

/// Two blocks can share a tile of activations if it has two halves of whole eights.
const SHARED_ROWS: i32 = 16;
/// What a tiling is charged for tying pairs of blocks together, and for larger clusters, whose places are less sure.
const DOUBTS: [f64; 2] = [1.02, 1.05];

/// `t`, whose outline is given, on each cluster that saves it some traffic.
pub(super) fn variants(model: &CostModel, work: &Workload, t: Tiling, outline: &Outline) -> Vec<Tiling> {
    let mut shapes = Vec::new();
    // Multicast is slow on the GPUs that have only `mma.sync`.
    if outline.engine == Engine::Tma && outline.mma.is_asynchronous() && t.persistent % 2 == 0 {
        shapes.extend((work.m > t.m as u32).then_some([2, 1, 1]));
        shapes.extend((work.n > t.n as u32 && t.m % SHARED_ROWS == 0 && !work.gathers).then_some([1, 2, 1]));
    }
    if model.sums_in_clusters() {
        let has_strips = |blocks: i32| t.m % (8 * blocks) == 0 || t.n % (8 * blocks) == 0;
        let in_pairs = t.split % 2 == 0 && !t.batch_invariant;
        let slices = (2..=8).filter(|&blocks| blocks == t.split || blocks == 2 && in_pairs);
        shapes.extend(slices.filter(|&blocks| has_strips(blocks)).map(|blocks| [1, 1, blocks]));
    }
    shapes.into_iter().map(|shape| t.cluster(shape)).collect()
}

pub(super) fn doubt(t: Tiling) -> f64 {
    if t.cluster_size() == 1 { 1.0 } else { DOUBTS[usize::from(t.cluster_size() > 2)] }
}
