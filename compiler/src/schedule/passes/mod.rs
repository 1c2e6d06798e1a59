//! The passes that turn the plainest schedule into a fast one. Each keeps the protocols that `verify` checks.

mod allocate;
mod claim;
mod cluster_sums;
mod hand_over;
mod multicast;
mod partition;
mod ping_pong;
mod pipeline;
mod slice_k;
mod synchronise;
#[cfg(test)]
mod tests;

use super::{Refusal, Schedule};

type Pass = fn(&mut Schedule) -> Result<(), Refusal>;

const PASSES: [Pass; 10] = [
    slice_k::run,
    partition::run,
    hand_over::run,
    pipeline::run,
    allocate::run,
    synchronise::run,
    ping_pong::run,
    multicast::run,
    cluster_sums::run,
    claim::run,
];

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    schedule.verify()?;
    PASSES.into_iter().try_for_each(|pass| {
        pass(schedule)?;
        schedule.verify()
    })?;
    schedule.verify_synchronised()
}
