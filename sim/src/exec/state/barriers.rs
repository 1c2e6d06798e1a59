//! The arrivals at a block's barriers and mbarriers.

use std::collections::VecDeque;

use super::copies::BulkLoad;
use crate::lanes::At;
use crate::order::{Clock, Phases};

/// The arrivals since a barrier last completed.
#[derive(Default)]
pub struct Round {
    pub arrivals: Vec<At>,
    /// `None` for all threads that have not exited.
    pub threads: Option<u32>,
    pub clock: Clock,
    pub ayes: u32,
    pub voters: u32,
    pub undefined: bool,
}

#[derive(Default)]
pub struct Barriers {
    pub named: [Round; 16],
    pub cluster: Round,
    /// The warps that have yet to wait for the cluster's last round, and what it released.
    pub cluster_passes: (u32, Clock),
}

impl Round {
    pub fn warps(&self) -> u32 {
        self.arrivals.iter().fold(0, |all, at| all | 1 << at.warp)
    }

    pub fn is_complete(&self, live_warps: u32) -> bool {
        let counted = self.threads.map(|threads| 32 * self.arrivals.len() as u32 >= threads);
        !self.arrivals.is_empty() && counted.unwrap_or_else(|| live_warps & !self.warps() == 0)
    }
}

pub struct InFlight {
    pub at: At,
    pub time: u32,
    pub phases: Phases,
    /// `None` for the arrival that follows the lanes' `cp.async`.
    pub load: Option<BulkLoad>,
}

#[derive(Default)]
pub struct MbarrierState {
    pub address: u32,
    pub live: bool,
    /// Completed phases. The count runs on over a new `init`, at which it was `first_phase`.
    pub phase: u32,
    pub first_phase: u32,
    pub expected: i64,
    pub pending: i64,
    pub bytes: i64,
    /// What all arrivals so far have released, and what those of completed phases have.
    pub arrived: Clock,
    pub completed: Clock,
    /// Each warp's last successful wait in this phase, with its time.
    pub waiters: Vec<(At, u32)>,
    pub in_flight: VecDeque<InFlight>,
}
