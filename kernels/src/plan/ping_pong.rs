//! The tiling with ping-pong that is worth a timing. The model is too unsure of it to make it a default.

use bittile::planning::MmaKind;
use bittile::{CostModel, Tiling, Workload};

use super::{clusters, tilings};

/// How many tilings of one warpgroup are rated with it.
const RATED: usize = 16;
/// It is left out if the model takes it to be this many times as slow as the default.
const HOPELESS: f64 = 1.5;

/// The best that `ranked` gives with two teams in place of one warpgroup.
pub(super) fn candidate(model: &CostModel, work: &Workload, ranked: &[Tiling]) -> Option<Tiling> {
    let limit = HOPELESS * model.cycles(work, *ranked.first()?)?;
    let in_turn = |t: &&Tiling| t.persistent > 0 && !t.has_stream_k() && t.blocks == 1 && t.cluster_size() == 1;
    let of_one_team = ranked.iter().filter(in_turn).filter(|t| t.warps == 4 && model.mma(work, **t) == MmaKind::Wgmma);
    let with_clusters = of_one_team.take(RATED).map(|t| t.ping_pong(true)).flat_map(|t| {
        let shared = model.outline(work, t).map(|outline| clusters::variants(model, work, t, &outline));
        [t].into_iter().chain(shared.into_iter().flatten())
    });
    let rated = with_clusters
        .filter_map(|t| Some((model.cycles(work, t)? * tilings::doubt(model, work, t) * clusters::doubt(t), t)));
    rated.filter(|&(cycles, _)| cycles < limit).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, t)| t)
}
