//! The arrivals at a cluster's barriers and mbarriers.

use std::collections::VecDeque;
use std::sync::Arc;

use super::copies::Tile;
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

/// Where a warp is in a round of the cluster's barrier.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ClusterStage {
    #[default]
    Outside,
    Arrived,
    /// The round is complete, and the warp has yet to wait for it.
    Released,
}

#[derive(Default)]
pub struct Barriers {
    /// By rank.
    pub named: Vec<[Round; 16]>,
    /// What the arrivals at the cluster's barrier have released in this round, and what those of the last did.
    pub cluster_arrived: Clock,
    pub cluster_completed: Clock,
}

impl Barriers {
    pub fn new(blocks: usize) -> Barriers {
        Barriers { named: (0..blocks).map(|_| Default::default()).collect(), ..Barriers::default() }
    }
}

impl Round {
    pub fn is_complete(&self, mut live_warps: impl Iterator<Item = usize>) -> bool {
        let counted = self.threads.map(|threads| 32 * self.arrivals.len() as u32 >= threads);
        let has_arrived = |warp| self.arrivals.iter().any(|at| at.warp == warp);
        !self.arrivals.is_empty() && counted.unwrap_or_else(|| live_warps.all(has_arrived))
    }
}

pub struct InFlight {
    pub at: At,
    pub time: u32,
    pub phases: Phases,
    pub work: Work,
}

/// What completes through an mbarrier.
pub enum Work {
    /// The arrival that follows the lanes' `cp.async`.
    Arrival,
    /// The arrival that follows a thread's `tcgen05` operations. It passes on what the thread knew. If it is
    /// multicast, it has the entry of the thread's commits among the phases.
    Commit(Box<Clock>, Option<usize>),
    /// A tile that lands in the block of this rank.
    Load(Arc<Tile>, usize),
    /// This many bytes, which are in place already.
    Stored(usize),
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
    /// The multicast commits of this phase and of the last, each as an entry among the phases and a time.
    pub multicasts: Vec<(usize, u32)>,
    pub last_multicasts: Vec<(usize, u32)>,
    /// Whether it was initialised with a count of 0.
    pub is_void: bool,
}
