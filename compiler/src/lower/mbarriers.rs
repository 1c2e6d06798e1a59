//! The mbarriers of a ring. Each slot has two: *full* counts the arrivals and bytes of those who copy, and *empty* the
//! warps that read. A ring's full ones lie from its last slot to its first, and then its empty ones likewise.

use super::Lowerer;
use super::ring::Acquired;
use crate::error::Result;
use crate::ir::{Binary, Compare};
use crate::layout::{LANES, SharedLayout};
use crate::plan::memory::MBARRIER_BYTES;
use crate::schedule::RingId;
use crate::thread::{Builder, Op, Reg, Variable};

/// Where a thread is in a ring: the addresses of the slot and of its full mbarrier, and the parity of the round.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub slot: Variable,
    full: Variable,
    parity: Variable,
}

impl Cursor {
    pub fn new(b: &mut Builder) -> Self {
        Self { slot: b.variable(), full: b.variable(), parity: b.variable() }
    }

    fn set(self, b: &mut Builder, place: Place, parity: Reg) {
        b.set(self.slot, place.slot);
        b.set(self.full, place.full);
        b.set(self.parity, parity);
    }

    fn get(self, b: &mut Builder) -> (Place, Reg) {
        (Place { slot: b.get(self.slot), full: b.get(self.full) }, b.get(self.parity))
    }
}

/// The addresses of one slot and of its full mbarrier.
#[derive(Clone, Copy)]
pub(super) struct Place {
    slot: Reg,
    full: Reg,
}

impl From<Place> for Acquired {
    fn from(place: Place) -> Self {
        Self { address: place.slot, full: Some(place.full) }
    }
}

impl Lowerer<'_> {
    fn first_mbarrier(&self, ring: RingId) -> u32 {
        self.ring_memory(ring).mbarriers.expect("a ring with cursors has mbarriers")
    }

    fn empty_of(&mut self, ring: RingId, place: Place) -> Reg {
        self.b.with(Binary::Add, place.full, self.schedule[ring].slots * MBARRIER_BYTES)
    }

    pub(super) fn empty_at(&mut self, ring: RingId, cursor: Cursor) -> Reg {
        let place = cursor.get(&mut self.b).0;
        self.empty_of(ring, place)
    }

    pub(super) fn numbered_place(&mut self, ring: RingId, slot: u32) -> Place {
        let base = self.b.pure(Op::SharedBase, &[]);
        let from_last = self.schedule[ring].slots - 1 - slot;
        let full = self.b.with(Binary::Add, base, self.first_mbarrier(ring) + from_last * MBARRIER_BYTES);
        Place { slot: self.numbered_slot(ring, slot), full }
    }

    pub(super) fn init_mbarriers(&mut self, ring: RingId, full: u32, empty: u32) {
        for slot in 0..self.schedule[ring].slots {
            let place = self.numbered_place(ring, slot);
            for (address, arrivals) in [(place.full, full), (self.empty_of(ring, place), empty)] {
                self.b.effect(Op::InitBarrier { arrivals }, &[address]);
            }
        }
    }

    pub(super) fn rewind_cursor(&mut self, ring: RingId, cursor: Cursor) {
        let place = self.numbered_place(ring, 0);
        let parity = self.b.constant(0);
        cursor.set(&mut self.b, place, parity);
    }

    /// Nothing here uses the start of shared memory, which the assembler would fetch anew in every iteration.
    pub(super) fn step_cursor(&mut self, ring: RingId, cursor: Cursor) {
        let (now, parity) = cursor.get(&mut self.b);
        let slots = self.schedule[ring].slots;
        let low_bits = self.b.with(Binary::And, now.full, SharedLayout::ALIGN - 1);
        let wraps = self.b.compare_with(Compare::Eq, low_bits, self.first_mbarrier(ring) % SharedLayout::ALIGN);
        let steps = [(now.slot, self.ring_memory(ring).stride), (now.full, MBARRIER_BYTES.wrapping_neg())];
        let [slot, full] = steps.map(|(address, bytes)| {
            let back = self.b.constant(bytes.wrapping_neg().wrapping_mul(slots - 1));
            let on = self.b.constant(bytes);
            let distance = self.b.select(wraps, back, on);
            self.b.integer(Binary::Add, address, distance)
        });
        let parity = self.b.integer(Binary::Xor, parity, wraps);
        cursor.set(&mut self.b, Place { slot, full }, parity);
    }

    /// In the first round that is the phase before the first, which counts as complete.
    pub(super) fn wait_until_empty(&mut self, ring: RingId, cursor: Cursor) -> Place {
        let (place, parity) = cursor.get(&mut self.b);
        let empty = self.empty_of(ring, place);
        let previous_round = self.b.with(Binary::Xor, parity, 1);
        self.b.effect(Op::WaitBarrier, &[empty, previous_round]);
        place
    }

    pub(super) fn expect_bytes(&mut self, ring: RingId, bytes: u32) {
        let full = self.acquired(ring).full;
        self.b.effect(Op::Arrive { bytes }, full.as_slice());
    }

    pub(super) fn wait_until_full(&mut self, cursor: Cursor) {
        let (place, parity) = cursor.get(&mut self.b);
        self.b.effect(Op::WaitBarrier, &[place.full, parity]);
    }

    pub(super) fn mark_empty(&mut self, ring: RingId, cursor: Cursor) -> Result<()> {
        if self.schedule.writers(ring) > 1 {
            let place = cursor.get(&mut self.b).0;
            let empty = self.empty_of(ring, place);
            let writers = self.writers_of(ring);
            self.arrive_in(writers, empty)?;
            self.step_cursor(ring, cursor);
            return Ok(());
        }
        // Hoisted, the test for the first lane would hold a register throughout the loop.
        let outer = self.b.hoist_to.take();
        let place = cursor.get(&mut self.b).0;
        let empty = self.empty_of(ring, place);
        let is_first_lane = self.is_first_along(LANES - 1);
        self.b.hoist_to = outer;
        self.only_if(is_first_lane, |this| {
            this.b.effect(Op::Arrive { bytes: 0 }, &[empty]);
            Ok(())
        })?;
        self.step_cursor(ring, cursor);
        Ok(())
    }
}
