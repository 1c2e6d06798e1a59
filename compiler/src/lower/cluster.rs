//! A block's place in its cluster. Its *rank* counts the cluster's blocks along M first, then N, then K.

use super::Lowerer;
use crate::ir::Binary;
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
}
