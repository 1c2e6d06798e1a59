//! Whether a block of the cluster is running when another reaches it: known to have started, and unable to exit before.

use super::Checker;
use crate::HazardKind::PeerNotRunning;
use crate::lanes::{ALL, At};
use crate::order::{Event, Phases};

impl Checker<'_> {
    /// Checks that the block of `rank` has started.
    pub fn check_started(&mut self, at: At, rank: usize) {
        let start = self.order.event(Event::Start(rank));
        if self.order.clocks(at).any(|clock| clock.local.phases.get(start) == 0) {
            let detail = format!("nothing shows that the block of rank {rank} has started, such as a cluster barrier");
            self.report(PeerNotRunning, at, None, &detail);
        }
    }

    /// Notes that these threads access the block of `rank`, which may be their own.
    pub fn visit(&mut self, at: At, rank: usize) {
        if self.cx.shape.blocks > 1 && rank != self.cx.shape.rank(at.warp) && self.cx.launch.hazards {
            self.check_started(at, rank);
            let time = self.order.tick();
            self.order.note(at, Event::Warp(at.warp), time);
            self.must_outlive(at, rank, Event::Warp(at.warp), time);
        }
    }

    /// Notes that the block of `rank` may exit only once it knows that an event has reached `value`.
    pub fn must_outlive(&mut self, at: At, rank: usize, event: Event, value: u32) {
        self.visits.insert((rank, event), (value, at));
    }

    /// At the end of the cluster, when each thread still knows what it knew at its exit.
    pub fn check_exits(&mut self) {
        for ((rank, event), (value, at)) in std::mem::take(&mut self.visits) {
            let mut known = Phases::default();
            for warp in self.cx.shape.warps_of(rank) {
                known.join(&self.order.phases(At { warp, pc: 0, lanes: ALL }));
            }
            if known.get(self.order.event(event)) < value {
                let detail = format!("the block of rank {rank} can exit before this instruction is done with it");
                self.report(PeerNotRunning, at, None, &detail);
            }
        }
    }
}
