//! A block's place in its cluster, and its signals to the others. Its *rank* counts the cluster's blocks along M first, then N, then K.

use super::Lowerer;
use crate::error::Result;
use crate::ir::{Binary, Compare};
use crate::plan::sharing::{Axes, ranks_along};
use crate::schedule::RingId;
use crate::thread::{Cluster, Op, Reg};

impl Lowerer<'_> {
    /// The hardware's clusters lie along x, so along y and z it counts them as it counts blocks.
    pub(super) fn cluster_id(&mut self, axis: u32) -> Reg {
        let has_peers = axis == 0 && self.kernel.tiling.cluster_size() > 1;
        self.b.pure(if has_peers { Op::Cluster(Cluster::Id) } else { Op::BlockId(axis) }, &[])
    }

    pub(super) fn rank(&mut self) -> Reg {
        self.b.pure(Op::Cluster(Cluster::Rank), &[])
    }

    /// How far apart the ranks of neighbours along `axis` are.
    pub(super) fn rank_step(&self, axis: u32) -> u32 {
        self.kernel.tiling.cluster[..axis as usize].iter().product::<i32>() as u32
    }

    pub(super) fn block_in_cluster(&mut self, axis: u32) -> Reg {
        let (step, side) = (self.rank_step(axis), self.kernel.tiling.cluster[axis as usize] as u32);
        let rank = self.rank();
        if step.is_power_of_two() && side.is_power_of_two() {
            let steps = self.b.shift(rank, -(step.ilog2() as i32));
            return self.b.with(Binary::And, steps, side - 1);
        }
        let steps = self.b.with(Binary::Div, rank, step);
        self.b.with(Binary::Rem, steps, side)
    }

    /// This block's number among those that lie along `axes` from it, and the rank of the first of them.
    pub(super) fn place_along(&mut self, axes: Axes) -> [Reg; 2] {
        let (mut number, mut first, mut blocks) = (self.b.constant(0), self.b.constant(0), 1);
        for (axis, side) in (0..).zip(self.kernel.tiling.cluster).filter(|&(_, side)| side > 1) {
            let own = self.block_in_cluster(axis);
            let (sum, step) =
                if axes[axis as usize] { (&mut number, blocks) } else { (&mut first, self.rank_step(axis)) };
            let term = self.b.with(Binary::Mul, own, step);
            *sum = self.b.integer(Binary::Add, *sum, term);
            blocks *= if axes[axis as usize] { side as u32 } else { 1 };
        }
        [number, first]
    }

    /// The ranks of those blocks, a bit for each.
    pub(super) fn ranks_along(&mut self, axes: Axes) -> Reg {
        let pattern = self.b.constant(ranks_along(self.kernel.tiling.cluster, axes));
        let [_, first] = self.place_along(axes);
        self.b.integer(Binary::Shl, pattern, first)
    }

    /// The ranks of the blocks that copy into this block's `ring`.
    pub(super) fn writers_of(&mut self, ring: RingId) -> Reg {
        let mut all = self.b.constant(0);
        for source in self.schedule.sources(ring) {
            if let Some(multicast) = self.plan.staged(source.load).and_then(|tile| tile.multicast) {
                let ranks = self.ranks_along(multicast.axes);
                all = self.b.integer(Binary::Or, all, ranks);
            }
        }
        all
    }

    /// Arrives for the warp at `mbarrier` in each of `ranks`. The lane of that number does so.
    pub(super) fn arrive_in(&mut self, ranks: Reg, mbarrier: Reg) -> Result<()> {
        let lane = self.lane();
        let has_peer = match self.b.value_of(ranks).map(|ranks| ranks + 1) {
            Some(next) if next.is_power_of_two() => self.b.compare_with(Compare::Lt, lane, next.ilog2()),
            _ => {
                let from_own = self.b.integer(Binary::ShrUnsigned, ranks, lane);
                self.b.with(Binary::And, from_own, 1)
            }
        };
        self.only_if(has_peer, |this| {
            // Only here is the lane a rank, so the address must not be hoisted.
            let there = this.b.effect(Op::Cluster(Cluster::Map), &[mbarrier, lane]);
            this.b.effect(Op::Cluster(Cluster::Arrive), &there);
            Ok(())
        })
    }

    pub(super) fn cluster_barrier(&mut self) {
        for op in [Cluster::InitFence, Cluster::BarrierArrive { releases: false }, Cluster::BarrierWait] {
            self.emit(Op::Cluster(op));
        }
    }
}
