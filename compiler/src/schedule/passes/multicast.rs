//! Extends the rings that get multicasts over the blocks that send them.
//!
//! | A block must not | So |
//! |---|---|
//! | Signal an mbarrier that is not set up | The barrier after the set-up is the cluster's |
//! | Fill a slot that a peer still reads | Readers release a slot to every block that writes it, and each counts them all |
//! | Leave while a peer may still signal it | The thread that drives TMA ends by waiting until all slots are empty |
//!
//! A loader's proxy fence stays one of its own block. It stands only where the readers' loads have ended anyway, and one
//! for the cluster's memory would wait for the whole GPU in every trip.

use crate::schedule::op::edit_bodies;
use crate::schedule::{Op, Refusal, RingId, Schedule, Threads};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    let rings: Vec<RingId> = schedule.ring_ids().filter(|&ring| schedule.writers(ring) > 1).collect();
    if rings.is_empty() {
        return Ok(());
    }
    let mut body = std::mem::take(&mut schedule.body);
    edit_bodies(&mut body, &mut |body| {
        for op in body {
            if let Op::InitMbarriers { ring, empty, .. } = op {
                *empty *= schedule.writers(*ring);
            }
        }
    });
    let set_up = body.iter_mut().find(|op| **op == Op::Barrier).expect("a barrier ends the set-up of mbarriers");
    *set_up = Op::ClusterBarrier;
    schedule.body = body;

    schedule.edit_roles(|schedule, role, body| {
        let sends = |ring| schedule.sources(ring).find(|source| source.multicast.is_some()).map(|source| source.role);
        let drains: Vec<Op> =
            rings.iter().filter(|&&ring| sends(ring) == Some(role)).map(|&ring| Op::Drain(ring)).collect();
        body.extend((!drains.is_empty()).then_some(Op::Only(Threads::Elected, drains)));
    });
    Ok(())
}

impl Schedule {
    /// How many blocks copy into each block's `ring`, and so read what it copies.
    pub fn writers(&self, ring: RingId) -> u32 {
        self.sources(ring).filter_map(|source| source.multicast).fold(1, |all, ranks| all | ranks).count_ones()
    }
}
