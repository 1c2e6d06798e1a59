//! A block's 16 named barriers, and the barrier of its cluster of one.

use super::Step;
use super::block::Block;
use super::collective::tally;
use super::state::barriers::Round;
use super::state::warp::Flow;
use crate::HazardKind::{BarrierMisuse, DivergentBarrier};
use crate::lanes::{ALL, At, first, select};
use crate::order::Fence;
use crate::program::{Barrier, Op};

impl<'a> Block<'a> {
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
        let (round, warp) = (&mut self.barriers.named[id as usize], &mut self.warps[at.warp]);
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
        self.release_barriers();
        Ok(())
    }

    fn check_arrival(&mut self, at: At, id: usize, threads: Option<u32>, barrier: &Barrier) {
        let round = &self.barriers.named[id];
        let Some(&opener) = round.arrivals.first() else { return };
        let (other, everyone) = (self.barrier_at(opener), 32 * self.warps.len() as u32);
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

    /// Completes every barrier that has all its threads.
    pub fn release_barriers(&mut self) {
        let live_warps = select(|warp| self.warps.get(warp).is_some_and(|warp| warp.live != 0));
        for id in 0..16 {
            if self.barriers.named[id].is_complete(live_warps) {
                let round = std::mem::take(&mut self.barriers.named[id]);
                self.complete_round(round);
            }
        }
        if self.barriers.cluster.is_complete(live_warps) {
            let round = std::mem::take(&mut self.barriers.cluster);
            self.barriers.cluster_passes = (round.warps(), round.clock);
        }
    }

    fn complete_round(&mut self, round: Round) {
        // An early return is legal. Threads that did work and left were probably meant to come here, or to have a
        // barrier of their own.
        let deserter = self.warps.iter().position(|warp| warp.wrote & !warp.live != 0);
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
        let round = &mut self.barriers.cluster;
        if (round.warps() | self.barriers.cluster_passes.0) >> at.warp & 1 != 0 {
            self.check.report(BarrierMisuse, at, None, "a warp arrives at the cluster's barrier twice without a wait");
        }
        round.arrivals.push(at);
        if release {
            self.check.order.release(at, &mut round.clock);
        } else if let Some(clock) = self.check.order.fenced(at, Fence::Block) {
            round.clock.join(&clock);
        }
        self.release_barriers();
    }

    pub fn cluster_wait(&mut self, at: At) -> Flow {
        let (warps, released) = &mut self.barriers.cluster_passes;
        if *warps >> at.warp & 1 == 0 {
            return Flow::Retry(at.lanes);
        }
        *warps &= !(1 << at.warp);
        self.check.order.update(at, |clock| clock.join(released));
        Flow::Next
    }
}
