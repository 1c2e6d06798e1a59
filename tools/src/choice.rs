//! Ways to pick a layer's tiling that make sense on every GPU, because they choose among the planner's candidates.

use bittile::planning::{MmaKind, StoreEngine};
use bittile::tune::first_that_fits;
use bittile::{CostModel, Device, Result, RowRange, Tiling, Variant};
use bittile_kernels::{LinearOptions, LinearPlan};

use crate::subject::Subject;

/// Tile heights are multiples of this.
const HEIGHT_STEP: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    /// What the layer takes by itself.
    Default,
    BatchInvariant,
    /// The best candidate with a block for each tile.
    PlainGrid,
    /// The best that cuts K evenly across blocks, and adds the slices up in global memory.
    SplitK,
    /// The same in a cluster's shared memory.
    ClusterSplitK,
    /// The best whose blocks share their loads in pairs, or the same tiling without that.
    Multicast(bool),
    /// The one whose two teams take tiles in turn.
    PingPong,
    /// The best with persistent blocks that share the K steps of their last wave.
    StreamK,
    /// The best with persistent blocks that take whole tiles in turn, and what stores them unless the compiler chooses.
    WholeTiles(Option<StoreEngine>),
    /// The best once its height is changed to cut M evenly, into tiles of at most this many rows.
    EvenHeight(usize),
    /// The candidate this many percent down the cost model's ranking.
    Percentile(usize),
    /// An MLP's default tilings, with hints to L2.
    Hinted {
        evict_first: bool,
        prefetch: bool,
    },
}

impl Choice {
    /// The options that make this choice. The GEMM that was compiled to see that it fits comes too, and stays loaded
    /// for as long as it is kept.
    pub fn options(self, device: &Device, subject: &Subject) -> Result<(LinearOptions, Option<Variant>)> {
        let options = LinearOptions::default().batch_invariant(matches!(self, Self::BatchInvariant));
        let plan = subject.plan(device.info())?;
        let Some(plan) = plan.filter(|_| !matches!(self, Self::Default | Self::BatchInvariant)) else {
            return Ok((options, None));
        };
        let model = CostModel::new(device.info(), plan.arithmetic().target);
        let candidates = self.candidates(&plan, &model, subject.shape[0]);
        let gemm = first_that_fits(candidates, |tiling| plan.gemm(tiling).build(device, tiling))?;
        Ok((options.tiling(gemm.tiling()), Some(gemm)))
    }

    /// The tilings that make this choice for `rows` rows, the best first.
    pub fn candidates(self, plan: &LinearPlan, model: &CostModel, rows: usize) -> Vec<Tiling> {
        let mut ranked = plan.candidates(RowRange::of(rows));
        match self {
            Self::Default | Self::BatchInvariant | Self::Hinted { .. } => {}
            Self::PlainGrid => ranked.retain(|t| t.split == 1 && t.persistent == 0),
            Self::SplitK => ranked.retain(|t| t.split > 1 && t.cluster[2] == 1),
            Self::ClusterSplitK => ranked.retain(|t| t.cluster[2] > 1),
            Self::Multicast(shares) => {
                ranked.retain(|t| t.cluster[0] * t.cluster[1] > 1 && !t.ping_pong);
                ranked.iter_mut().filter(|_| !shares).for_each(|t| t.cluster = [1; 3]);
            }
            Self::PingPong => {
                // A shape of a single wave has no such candidate of its own.
                let work = plan.workload_at(rows);
                ranked.retain(|&t| t.persistent > 0 && [t.warps, t.blocks] == [4, 1]);
                ranked.retain(|&t| model.mma(&work, t) == MmaKind::Wgmma);
                ranked.sort_by_key(|t| !t.ping_pong);
                ranked.iter_mut().for_each(|t| *t = t.stream_k(false).ping_pong(true));
            }
            Self::StreamK => ranked.retain(Tiling::has_stream_k),
            Self::WholeTiles(store) => {
                // A shape of a single wave has such grids only with stream-K.
                ranked.retain(|t| t.persistent > 0);
                ranked.sort_by_key(Tiling::has_stream_k);
                for t in &mut ranked {
                    *t = t.stream_k(false);
                    t.pins.store = store;
                }
            }
            Self::Percentile(percent) => drop(ranked.drain(..ranked.len() * percent / 100)),
            Self::EvenHeight(most) => {
                let height = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(HEIGHT_STEP);
                let work = plan.workload_at(rows);
                ranked.iter_mut().for_each(|t| t.m = height as i32);
                let mut rated: Vec<_> = ranked.iter().filter_map(|&t| Some((model.cycles(&work, t)?, t))).collect();
                rated.sort_by(|a, b| a.0.total_cmp(&b.0));
                ranked = rated.into_iter().map(|(_, tiling)| tiling).collect();
            }
        }
        ranked
    }
}

#[cfg(all(test, feature = "jit", feature = "sim"))]
mod tests {
    use super::*;

    #[test]
    fn even_heights_waste_under_eight_rows_of_a_tile_and_run_on_wgmma() -> Result<()> {
        let device = Device::open("sim:h100")?;
        for (rows, most, height) in [(72, 256, 72), (136, 256, 136), (264, 256, 136), (264, 128, 88)] {
            let subject = Subject::layer("W4A16", [rows, 8192, 8192]);
            let gemm = Choice::EvenHeight(most).options(&device, &subject)?.1.expect("a layer has a GEMM");
            assert_eq!(gemm.tiling().m, height);
            assert!(gemm.ptx().contains("wgmma"), "{gemm:?}");
        }
        Ok(())
    }
}
