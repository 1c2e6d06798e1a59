//! Moves copies ahead of the trips that use them, and releases as early as they can come.
//!
//! | A ring that is | Runs ahead by |
//! |---|---|
//! | Filled by a loader | Nothing here: the loader waits only for empty slots |
//! | Filled by its readers | A prologue that starts all slots but one, and a copy in each trip for that many later |
//!
//! Indices run ahead of the copies that they position by as much again, so a trip finds them in its own slot.
//!
//! Where a kernel starts before the previous one ends, the first round's weights are copied before the wait for it.

use crate::pins::Engine;
use crate::schedule::op::edit_bodies;
use crate::schedule::{Body, Buffer, BufferId, Op, Origin, Refusal, RingId, RoleId, Schedule, Signal};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    schedule.edit_roles(|schedule, role, body| {
        pipeline_loops(schedule, body, true);
        if role == RoleId::COMPUTE && schedule.spare_registers > 0 {
            hoist_epilogue_loads(body);
        }
    });
    Ok(())
}

/// `once` says that no loop is around `body`.
fn pipeline_loops(schedule: &mut Schedule, body: &mut Body, once: bool) {
    for op in body {
        let is_loop = matches!(op, Op::For { .. });
        op.bodies_mut().into_iter().for_each(|inner| pipeline_loops(schedule, inner, once && !is_loop));
        if let Op::Using(ring, around) = op
            && let Some(Op::For { entry, body, .. }) = around.last_mut()
        {
            let mut prologue = RingLoop { schedule, ring: *ring, entry, body }.pipeline(once);
            prologue.append(around);
            *around = prologue;
        }
    }
}

/// One role's part of the loop that owns a ring.
struct RingLoop<'a> {
    schedule: &'a mut Schedule,
    ring: RingId,
    entry: &'a mut Body,
    body: &'a mut Body,
}

impl RingLoop<'_> {
    /// Gives the prologue.
    fn pipeline(mut self, once: bool) -> Body {
        let (ring, copies) = (self.ring, self.take_copies());
        let reads = self.body.contains(&Op::Release(ring));
        if reads {
            self.release_early();
        }
        match self.schedule.signal(ring) {
            _ if copies.is_empty() => Vec::new(),
            Signal::Barrier => self.fill_between_barriers(&copies),
            Signal::Mbarriers => {
                // Only in the first run of the loop are the slots known to be empty, and only TMA signals them itself.
                let is_early = |&buffer: &BufferId| once && self.is_early(buffer) && self.engine(buffer) == Engine::Tma;
                let (early, late): (Vec<_>, Vec<_>) = copies.into_iter().partition(is_early);
                if reads { self.fill_beside_reading(&early, &late) } else { self.fill_as_loader(&early, &late) }
            }
        }
    }

    /// Removes the acquire, the copies and the commit with which a trip starts.
    fn take_copies(&mut self) -> Vec<BufferId> {
        let end = self.body.iter().position(|op| *op == Op::Commit(self.ring)).map_or(0, |commit| commit + 1);
        self.body.drain(..end).filter_map(|op| if let Op::Copy(buffer) = op { Some(buffer) } else { None }).collect()
    }

    fn is_early(&self, buffer: BufferId) -> bool {
        self.schedule[buffer].source.is_some_and(|source| source.early)
    }

    fn engine(&self, buffer: BufferId) -> Engine {
        self.schedule[buffer].source.expect("a buffer that is copied to has a source").engine
    }

    /// How many trips readers fill ahead. One slot is in use.
    fn distance(&self) -> u32 {
        self.schedule[self.ring].slots - 1
    }

    fn ahead(&self, from: Origin, trips: u32, body: Body) -> Op {
        Op::Ahead { ring: self.ring, trips, from, body }
    }

    /// The copies into the slot of the trip that is `trips` further than `from`.
    fn by_lead(&self, from: Origin, trips: u32, buffers: &[BufferId]) -> Body {
        let lead_of = |buffer: BufferId| self.schedule[buffer].source.map_or(0, |source| source.lead);
        let with_lead = |lead: u32| {
            let own = buffers.iter().copied().filter(|&buffer| lead_of(buffer) == lead).map(Op::Copy);
            self.ahead(from, trips + lead * self.distance(), own.collect())
        };
        (0..=buffers.iter().copied().map(lead_of).max().unwrap_or(0)).map(with_lead).collect()
    }

    /// The slot is given up after its last use. Synchronous MMAs have their operands in registers, so the last of
    /// them can come afterwards, and hide the wait for the next slot.
    fn release_early(&mut self) {
        let (schedule, ring) = (&*self.schedule, self.ring);
        self.body.retain(|op| *op != Op::Release(ring));
        // The positions of an inner ring's copies may come from this slot.
        let needs_slot =
            |op: &Op| *op == Op::Open(ring) || matches!(op, Op::Using(..)) || schedule.reads_ring(op, ring);
        let is_synchronous = |op: &Op| matches!(*op, Op::Mma(dot, _) if !schedule[dot].kind.is_asynchronous());
        let after_uses = self.body.iter().rposition(|op| op.any(&needs_slot)).map_or(0, |last| last + 1);
        let last_mma = self.body.iter().rposition(is_synchronous).unwrap_or(0);
        self.body.insert(after_uses.max(last_mma), Op::Release(ring));
    }

    /// Copies `buffers` into the first `slots` slots. Bytes may reach an mbarrier before they are expected, since its
    /// arrival is still missing.
    fn start_early(&self, buffers: &[BufferId], slots: u32) -> Body {
        let slots = (0..slots).filter(|_| !buffers.is_empty());
        let start = |slot| [Op::Acquire(self.ring, Some(slot)), self.ahead(Origin::First, slot, copy_all(buffers))];
        slots.flat_map(start).chain(self.schedule.starts_early.then_some(Op::WaitForPrevious)).collect()
    }

    fn fill_slot(&self, copies: Body) -> Body {
        [vec![Op::Acquire(self.ring, None)], copies, vec![Op::Commit(self.ring)]].concat()
    }

    fn fill_as_loader(&mut self, early: &[BufferId], late: &[BufferId]) -> Body {
        let again = (!early.is_empty()).then(|| Op::AfterFirstRound(self.ring, copy_all(early)));
        *self.body = self.fill_slot(again.into_iter().chain(copy_all(late)).collect());
        self.start_early(early, self.schedule[self.ring].slots)
    }

    fn fill_beside_reading(&mut self, early: &[BufferId], late: &[BufferId]) -> Body {
        let all = self.fill_slot(copy_all(&[early, late].concat()));
        self.body.insert(0, self.ahead(Origin::Current, self.distance(), all));
        let mut prologue = self.start_early(early, self.distance());
        prologue
            .extend((0..self.distance()).map(|trip| self.ahead(Origin::First, trip, self.fill_slot(copy_all(late)))));
        prologue
    }

    /// A trip copies into the slot that the one before it used. Its one barrier says both that this slot is empty and
    /// that the next is full, so the wait for the next slot moves to the release.
    fn fill_between_barriers(&mut self, copies: &[BufferId]) -> Body {
        let (ring, distance) = (self.ring, self.distance());
        self.body.retain(|op| *op != Op::Wait(ring));
        self.entry.push(Op::Wait(ring));
        if let Some(registers) = self.preload_first_steps() {
            self.entry.push(Op::Preload(ring, registers));
        }

        // A copy through registers is stored as late as it can be, since the store waits for the load.
        let mut stores = Vec::new();
        let mut targets = copies.to_vec();
        for target in &mut targets {
            if self.engine(*target) == Engine::Plain {
                let Buffer { source, ref label, .. } = self.schedule[*target];
                let from = self.schedule.add_buffer(Buffer { source, ..Buffer::registers(0, label.clone()) });
                stores.push(Op::Store { from, to: std::mem::replace(target, from) });
            }
        }
        let stores = (!stores.is_empty()).then(|| self.ahead(Origin::Current, distance, stores));

        let fill = self.fill_slot(self.by_lead(Origin::Current, distance, &targets));
        let release = self.body.iter().position(|op| *op == Op::Release(ring)).expect("its readers release a ring");
        let turn = stores.into_iter().chain([Op::Release(ring)]).chain(self.entry.iter().cloned());
        self.body.splice(release..=release, turn);
        self.body.splice(..0, fill);

        let (early, late): (Vec<_>, Vec<_>) = copies.iter().partition(|&&buffer| self.is_early(buffer));
        let mut prologue = self.start_early(&early, distance);
        // A commit comes even where nothing was copied: the wait counts groups.
        for slot in 0..distance {
            prologue.push(Op::Acquire(ring, Some(slot)));
            prologue.extend(self.by_lead(Origin::First, slot, &late));
            prologue.push(Op::Commit(ring));
        }
        prologue.push(Op::Rewind(ring));
        prologue
    }

    /// Has the trip before load the operands of the first step of each dot that can start at once, and gives the
    /// registers that hold them.
    fn preload_first_steps(&mut self) -> Option<BufferId> {
        let mut registers = None;
        for op in self.body.iter_mut() {
            let is_fed = self.schedule.reads_ring(op, self.ring);
            if let (true, Op::Fetch { dot, k: 0, preloaded }) = (is_fed, op)
                && !self.schedule[*dot].follows
            {
                let new = || self.schedule.add_buffer(Buffer::registers(0, "operands of a first step"));
                *preloaded = Some(*registers.get_or_insert_with(new));
            }
        }
        registers
    }
}

fn copy_all(buffers: &[BufferId]) -> Body {
    buffers.iter().copied().map(Op::Copy).collect()
}

/// The tensor cores would stand still for the epilogue's trips to memory.
fn hoist_epilogue_loads(body: &mut Body) {
    edit_bodies(body, &mut |body| {
        let is_ring_loop = |op: &Op| matches!(op, Op::Using(..));
        // Sums may come from several runs of a ring's loop.
        let repeats_one = |op: &Op| matches!(op, Op::For { .. }) && op.any(&is_ring_loop);
        if body.iter().any(is_ring_loop) || body.iter().rev().skip(1).any(repeats_one) {
            let end = body.iter().position(|op| matches!(op, Op::Yield { .. })).unwrap_or(body.len());
            body.insert(end, Op::HoistLoads);
        }
        // Inside another ring's loop, loads keep their places beside its release.
        for op in body {
            if let Op::Using(_, inside) = op {
                edit_bodies(inside, &mut |body| body.retain(|op| *op != Op::HoistLoads));
            }
        }
    });
}
