//! A block's 16 named barriers, and the barrier of its cluster.

use super::Step;
use super::cluster::Cluster;
use super::collective::tally;
use super::state::barriers::{ClusterStage, Round};
use super::state::warp::{Flow, Warp};
use crate::HazardKind::{BarrierMisuse, DivergentBarrier};
use crate::lanes::{ALL, At, first};
use crate::order::Fence;
use crate::program::{Barrier, Op};

impl<'a> Cluster<'a> {
    fn barrier_at(&self, at: At) -> &'a Barrier {
        let Op::Barrier(barrier) = &self.instr(at.pc).op else {
            unreachable!("only barriers arrive at named barriers")
        };
        barrier
    }

    pub fn barrier(&mut self, at: At, barrier: &Barrier) -> Step {
        self.arrive_at_barrier(at, at.lanes, barrier)
    }

    /// The lanes of `at` give the operands; `lanes` arrive, perhaps from other instructions too.
    pub fn arrive_at_barrier(&mut self, at: At, lanes: u32, barrier: &Barrier) -> Step {
        let id = self.control(at, barrier.id)[first(at.lanes)];
        let threads = barrier.threads.map(|slot| self.control(at, slot)[first(at.lanes)]);
        if id >= 16 {
            return self.illegal(at, format!("there is no barrier {id}; a block has 0 to 15"));
        } else if let Some(threads) = threads.filter(|&threads| threads == 0 || threads % 32 != 0) {
            return self.illegal(at, format!("a barrier counts whole warps, not {threads} threads"));
        }
        let at = at.only(lanes);
        self.check_arrival(at, id as usize, threads, barrier);
        let rank = self.cx.shape.rank(at.warp);
        let (round, warp) = (&mut self.barriers.named[rank][id as usize], &mut self.warps[at.warp]);
        if round.arrivals.is_empty() {
            round.threads = threads;
        }
        round.arrivals.push(at);
        self.check.order.release(at, &mut round.clock);
        if let Some((_, _, vote)) = barrier.reduction {
            round.ayes += (warp.registers.truth(vote) & lanes).count_ones();
            round.voters += lanes.count_ones();
            round.undefined |= warp.registers.undefined(vote.slot) & lanes != 0;
        }
        warp.wrote &= !lanes;
        warp.barrier = barrier.waits.then_some(at.pc);
        self.release_barriers(rank);
        Ok(())
    }

    fn check_arrival(&mut self, at: At, id: usize, threads: Option<u32>, barrier: &Barrier) {
        let round = &self.barriers.named[self.cx.shape.rank(at.warp)][id];
        let Some(&opener) = round.arrivals.first() else { return };
        let (other, everyone) =
            (self.barrier_at(opener), self.cx.launch.block.iter().product::<u32>().next_multiple_of(32));
        let (kind, other, detail) = if let Some(&earlier) =
            round.arrivals.iter().find(|earlier| earlier.warp == at.warp)
        {
            (BarrierMisuse, earlier, "a warp arrives twice in one round of a barrier")
        } else if round.threads.unwrap_or(everyone) != threads.unwrap_or(everyone) {
            (BarrierMisuse, opener, "the thread counts differ within one round of a barrier")
        } else if other.reduction.is_some() != barrier.reduction.is_some() {
            (BarrierMisuse, opener, "a reduction is mixed with another form in one round of a barrier")
        } else if threads.is_none() && round.threads.is_none() && barrier.aligned && other.aligned && opener.pc != at.pc
        {
            (DivergentBarrier, opener, "warps reach an aligned barrier for the whole block at different instructions")
        } else {
            return;
        };
        self.check.report(kind, at, Some(other), detail);
    }

    /// Completes every barrier of a block that has all its threads.
    pub fn release_barriers(&mut self, rank: usize) {
        for id in 0..16 {
            let live_warps = self.cx.shape.warps_of(rank).filter(|&warp| self.warps[warp].live != 0);
            if self.barriers.named[rank][id].is_complete(live_warps) {
                let round = std::mem::take(&mut self.barriers.named[rank][id]);
                self.complete_round(rank, round);
            }
        }
    }

    fn complete_round(&mut self, rank: usize, round: Round) {
        // An early return is legal. Threads that did work and left were probably meant to come here, or to have a
        // barrier of their own.
        let deserter = self.warps[self.cx.shape.warps_of(rank)].iter().position(|warp| warp.wrote & !warp.live != 0);
        if let Some(warp) = deserter.filter(|_| round.threads.is_none()) {
            let detail = format!(
                "this barrier is for the whole block, but threads of warp {warp} wrote memory and exited without it"
            );
            self.check.report(DivergentBarrier, round.arrivals[0], None, &detail);
        }
        for &at in &round.arrivals {
            let (barrier, warp) = (self.barrier_at(at), &mut self.warps[at.warp]);
            if barrier.waits {
                warp.barrier = None;
                self.check.order.adopt(at, round.clock.clone());
            }
            if let Some((vote, result, _)) = barrier.reduction {
                warp.registers.set(result, &[tally(vote, round.ayes, round.voters); 32], at.lanes);
                warp.registers.spoil(result, &[ALL; 32], if round.undefined { at.lanes } else { 0 });
            }
        }
    }

    pub fn cluster_arrive(&mut self, at: At, release: bool) {
        let stage = std::mem::replace(&mut self.warps[at.warp].cluster_barrier, ClusterStage::Arrived);
        if stage != ClusterStage::Outside {
            self.check.report(BarrierMisuse, at, None, "a warp arrives at the cluster's barrier twice without a wait");
        }
        let arrived = &mut self.barriers.cluster_arrived;
        arrived.local.phases.join(&self.check.order.phases(at));
        if release {
            self.check.order.release(at, arrived);
        } else if let Some(clock) = self.check.order.fenced(at, Fence::Block) {
            arrived.join(&clock);
        }
        self.release_cluster_barrier();
    }

    /// Completes the cluster's barrier if every warp has arrived or exited.
    pub fn release_cluster_barrier(&mut self) {
        let arrived = |warp: &Warp| warp.cluster_barrier == ClusterStage::Arrived;
        if !self.warps.iter().any(arrived) || !self.warps.iter().all(|warp| arrived(warp) || warp.live == 0) {
            return;
        }
        self.barriers.cluster_completed = std::mem::take(&mut self.barriers.cluster_arrived);
        for (index, warp) in self.warps.iter_mut().enumerate() {
            if arrived(warp) {
                warp.cluster_barrier = ClusterStage::Released;
            }
            // Threads that have exited publish no memory, but whatever they did is over.
            let exited = At { warp: index, pc: 0, lanes: !warp.live };
            self.barriers.cluster_completed.local.phases.join(&self.check.order.phases(exited));
        }
        self.progress += 1;
    }

    pub fn cluster_wait(&mut self, at: At) -> Flow {
        let stage = &mut self.warps[at.warp].cluster_barrier;
        if *stage != ClusterStage::Released {
            return Flow::Retry(at.lanes);
        }
        *stage = ClusterStage::Outside;
        self.check.order.update(at, |clock| clock.join(&self.barriers.cluster_completed));
        Flow::Next
    }
}
