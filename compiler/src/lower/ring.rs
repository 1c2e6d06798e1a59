//! Keeps each thread's place in a ring, and reads its slots.

use super::mbarriers::Cursor;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Compare, Value};
use crate::layout::{Layout, SharedLayout};
use crate::pins::Engine;
use crate::schedule::{Body, BufferId, RingId, RingMemory, Signal};
use crate::thread::{Builder, Memory, Op, Reg, Shared, Touch, Variable};

/// Which slots a thread reads and fills next.
#[derive(Clone, Copy)]
enum Position {
    /// As offsets from the ring's start.
    Offsets {
        reads: Variable,
        fills: Variable,
    },
    Cursors {
        reads: Cursor,
        fills: Cursor,
    },
}

/// The slot that copies go to.
#[derive(Clone, Copy)]
pub(super) struct Acquired {
    pub address: Reg,
    /// The mbarrier that says when it is full, if it has one.
    pub full: Option<Reg>,
}

pub(super) struct RingState {
    position: Position,
    acquired: Option<Acquired>,
    /// The address of the slot that is read.
    open: Option<Reg>,
    /// The loads that the trip before has made.
    preloads: Vec<Preload>,
    /// Where further loads are added to those, while a fetch asks for it.
    preloads_into: Option<BufferId>,
}

struct Preload {
    into: BufferId,
    shared: Shared,
    address: Reg,
    variables: Vec<Variable>,
    words: Vec<Reg>,
}

impl RingState {
    pub fn new(b: &mut Builder, signal: Signal) -> Self {
        let position = match signal {
            Signal::Barrier => Position::Offsets { reads: b.variable(), fills: b.variable() },
            Signal::Mbarriers => Position::Cursors { reads: Cursor::new(b), fills: Cursor::new(b) },
        };
        Self { position, acquired: None, open: None, preloads: Vec::new(), preloads_into: None }
    }
}

impl Lowerer<'_> {
    fn ring(&mut self, ring: RingId) -> &mut RingState {
        &mut self.rings[ring.0 as usize]
    }

    fn position(&self, ring: RingId) -> Position {
        self.rings[ring.0 as usize].position
    }

    pub(super) fn ring_memory(&self, ring: RingId) -> RingMemory {
        self.schedule[ring].memory.expect("every ring has been allocated")
    }

    /// Moves scratch space above `ring`.
    pub(super) fn occupy(&mut self, ring: RingId) {
        if self.schedule.is_in_tensor_memory(ring) {
            return;
        }
        let RingMemory { start, stride, .. } = self.ring_memory(ring);
        let end = (start + self.schedule[ring].slots * stride).next_multiple_of(SharedLayout::ALIGN);
        self.scratch_start = self.scratch_start.max(end);
        self.shared_peak = self.shared_peak.max(end);
    }

    pub(super) fn using(&mut self, ring: RingId, body: &Body) -> Result<()> {
        self.bounds(self.schedule[ring].owner)?;
        let below = self.scratch_start;
        self.occupy(ring);
        // Unless the ring lives as long as the kernel, scratch space had this memory before, and has it afterwards.
        let shares_memory = self.schedule.signal(ring) == Signal::Barrier;
        let memory = Memory::Shared(below..self.scratch_start);
        let touch = |writes| shares_memory.then(|| Touch { memory: memory.clone(), writes });

        // A ring around this one counts on finding what depends on the thread alone outside its own loop.
        let outer = self.b.hoist_to;
        self.b.hoist_to = outer.or(Some(self.b.depth()));
        touch(true).into_iter().for_each(|touch| self.b.touch(touch));
        self.body(body)?;
        // The last trip preloads too, from a slot that holds nothing new.
        touch(false).into_iter().for_each(|touch| self.b.touch(touch));
        self.b.hoist_to = outer;
        self.scratch_start = below;
        self.ring(ring).preloads.clear();
        Ok(())
    }

    /// The address of the slot that starts `offset` bytes into the ring.
    fn slot_at(&mut self, ring: RingId, offset: Reg) -> Reg {
        let base = self.base_of(ring);
        let start = self.b.with(Binary::Add, base, self.ring_memory(ring).start);
        self.b.integer(Binary::Add, start, offset)
    }

    pub(super) fn numbered_slot(&mut self, ring: RingId, slot: u32) -> Reg {
        let offset = self.b.constant(slot * self.ring_memory(ring).stride);
        self.slot_at(ring, offset)
    }

    fn slot_in(&mut self, ring: RingId, offset: Variable) -> Reg {
        let offset = self.b.get(offset);
        self.slot_at(ring, offset)
    }

    pub(super) fn rewind(&mut self, ring: RingId) {
        match self.position(ring) {
            Position::Offsets { reads, fills } => {
                for (variable, slot) in [(reads, 0), (fills, self.schedule[ring].slots - 1)] {
                    let offset = self.b.constant(slot * self.ring_memory(ring).stride);
                    self.b.set(variable, offset);
                }
            }
            Position::Cursors { reads, fills } => {
                self.occupy(ring);
                [reads, fills].into_iter().for_each(|cursor| self.rewind_cursor(ring, cursor));
            }
        }
    }

    pub(super) fn acquire(&mut self, ring: RingId, slot: Option<u32>) {
        let acquired = match (self.position(ring), slot) {
            (Position::Offsets { .. }, Some(slot)) => Acquired { address: self.numbered_slot(ring, slot), full: None },
            (Position::Offsets { fills, .. }, None) => Acquired { address: self.slot_in(ring, fills), full: None },
            (Position::Cursors { .. }, Some(slot)) => self.numbered_place(ring, slot).into(),
            (Position::Cursors { fills, .. }, None) => self.wait_until_empty(ring, fills).into(),
        };
        self.ring(ring).acquired = Some(acquired);
    }

    pub(super) fn acquired(&mut self, ring: RingId) -> Acquired {
        self.ring(ring).acquired.expect("a verified schedule acquires a slot before it fills it")
    }

    fn copies_with(&self, ring: RingId, engine: Engine) -> bool {
        self.schedule.copies_with(self.own_role(), ring, engine)
    }

    pub(super) fn commit(&mut self, ring: RingId) {
        let Position::Cursors { fills, .. } = self.position(ring) else {
            if self.copies_with(ring, Engine::CpAsync) {
                self.emit(Op::CommitCopies);
            }
            return;
        };
        let full = self.acquired(ring).full;
        for (engine, arrival) in [(Engine::CpAsync, Op::ArriveAfterCopies), (Engine::Plain, Op::Arrive { bytes: 0 })] {
            if self.copies_with(ring, engine) {
                self.b.effect(arrival, full.as_slice());
            }
        }
        self.step_cursor(ring, fills);
    }

    pub(super) fn wait(&mut self, ring: RingId) {
        match self.position(ring) {
            // Each trip commits one group, and all slots but the one just released have been started.
            Position::Offsets { .. } if self.copies_with(ring, Engine::CpAsync) => {
                self.emit(Op::WaitCopies(self.schedule[ring].slots - 2));
            }
            Position::Offsets { .. } => {}
            Position::Cursors { reads, .. } => self.wait_until_full(reads),
        }
    }

    fn slot_to_read(&mut self, ring: RingId) -> Reg {
        match self.position(ring) {
            Position::Offsets { reads, .. } => self.slot_in(ring, reads),
            Position::Cursors { reads, .. } => self.b.get(reads.slot),
        }
    }

    pub(super) fn open(&mut self, ring: RingId) {
        self.ring(ring).open = Some(self.slot_to_read(ring));
    }

    /// The address of the open slot that holds `buffer`, and the buffer's offset in it.
    pub(super) fn open_buffer(&mut self, buffer: BufferId) -> (Reg, u32) {
        let (ring, offset) = self.place_in_ring(buffer);
        (self.ring(ring).open.expect("a verified schedule reads only open slots"), offset)
    }

    pub(super) fn place_in_ring(&self, buffer: BufferId) -> (RingId, u32) {
        self.schedule[buffer].ring.zip(self.schedule[buffer].offset).expect("the buffer has been allocated in a ring")
    }

    pub(super) fn release(&mut self, ring: RingId) -> Result<()> {
        self.ring(ring).open = None;
        match self.position(ring) {
            Position::Offsets { reads, fills } => {
                let stride = self.ring_memory(ring).stride;
                let now = self.b.get(reads);
                let after = self.b.with(Binary::Add, now, stride);
                let wraps = self.b.compare_with(Compare::Eq, after, self.schedule[ring].slots * stride);
                let first = self.b.constant(0);
                let next = self.b.select(wraps, first, after);
                self.b.set(fills, now);
                self.b.set(reads, next);
                Ok(())
            }
            Position::Cursors { reads, .. } => self.mark_empty(ring, reads),
        }
    }

    pub(super) fn step_over(&mut self, ring: RingId) {
        let Position::Cursors { reads, .. } = self.position(ring) else { unreachable!("teams have a loader") };
        self.step_cursor(ring, reads);
    }

    pub(super) fn drain(&mut self, ring: RingId) {
        let Position::Cursors { fills, .. } = self.position(ring) else { unreachable!("peers signal mbarriers") };
        for _ in 0..self.schedule[ring].slots {
            self.wait_until_empty(ring, fills);
            self.step_cursor(ring, fills);
        }
    }

    /// Moves on from the open slot, and gives the mbarrier that says when it is empty.
    pub(super) fn leave(&mut self, ring: RingId) -> Reg {
        let Position::Cursors { reads, .. } = self.position(ring) else { unreachable!("an issuer signals mbarriers") };
        self.ring(ring).open = None;
        let empty = self.empty_at(ring, reads);
        self.step_cursor(ring, reads);
        empty
    }

    /// The elements of `load`, if a ring has them at this point.
    pub(super) fn load_from_ring(&mut self, load: Value, layout: &Layout) -> Result<Option<Vec<Field>>> {
        let (schedule, inside) = (self.schedule, self.kernel.inside.get(&load));
        let copying = self.copying.and_then(|buffer| schedule[buffer].source);
        let ring_of = |load: Value, lead: u32| schedule[schedule.buffer_with_lead(load, lead)?].ring;
        let ring = ring_of(self.kernel.copied_for(load), 0);
        if let Some(copy) = copying
            && let Some(own) = ring_of(copy.load, copy.lead).filter(|&own| ring.is_none_or(|ring| ring == own))
        {
            // It positions a copy for a later trip, whose indices lie in the slot of this one.
            let Some(buffer) = schedule
                .buffer_with_lead(load, copy.lead + 1)
                .filter(|_| self.is_in_trip && ring_of(load, copy.lead + 1) == Some(own))
            else {
                return Ok(None);
            };
            let (slot, offset) = (self.slot_to_read(own), self.place_in_ring(buffer).1);
            let read = |this: &mut Self, shared: Shared, address| {
                let address = this.b.integer(Binary::Add, slot, address);
                this.b.pure_many(Op::LoadShared(Shared { offset: shared.offset + offset, ..shared }), &[address])
            };
            return self.read_shared(&self.tile_of(buffer).layout, layout, read).map(Some);
        }
        match (inside.and_then(|inside| Some((inside, self.plan.staged(inside.wider)?))), self.plan.staged(load)) {
            (Some((inside, tile)), _) => self.out_of_span(inside, &tile.layout, layout).map(Some),
            (_, Some(tile)) => self.staged(load, &tile.layout, layout).map(Some),
            _ => Ok(None),
        }
    }

    /// The elements of a staged load, from the open slot.
    fn staged(&mut self, load: Value, tile: &SharedLayout, layout: &Layout) -> Result<Vec<Field>> {
        let none = self.b.constant(0);
        self.staged_at(load, tile, layout, none)
    }

    /// The same for a tile without a swizzle that each thread reads `further` bytes on.
    pub(super) fn staged_at(
        &mut self,
        load: Value,
        tile: &SharedLayout,
        layout: &Layout,
        further: Reg,
    ) -> Result<Vec<Field>> {
        let buffer = self.schedule.buffer_of(load).expect("each staged load has a buffer");
        let ring = self.place_in_ring(buffer).0;
        let (slot, offset) = self.open_buffer(buffer);
        self.read_shared(tile, layout, |this, shared, address| {
            let shared = Shared { offset: shared.offset + offset, ..shared };
            let address = this.b.integer(Binary::Add, address, further);
            this.preloaded(ring, shared, address).unwrap_or_else(|| {
                let address = this.b.integer(Binary::Add, slot, address);
                this.b.pure_many(Op::LoadShared(shared), &[address])
            })
        })
    }

    /// Runs `fetch` so that it shares no load of `buffers` with what comes before or after it.
    pub(super) fn loading_anew<T>(&mut self, buffers: &[BufferId], fetch: impl FnOnce(&mut Self) -> T) -> T {
        let open: Vec<Option<Reg>> = self.rings.iter().map(|ring| ring.open).collect();
        for ring in buffers.iter().filter_map(|&buffer| self.schedule[buffer].ring) {
            self.ring(ring).open = open[ring.0 as usize].map(|slot| self.b.effect(Op::Pin, &[slot])[0]);
        }
        self.pulled.push(Default::default());
        let fetched = fetch(self);
        self.pulled.pop();
        self.rings.iter_mut().zip(open).for_each(|(ring, open)| ring.open = open);
        fetched
    }

    /// Runs `fetch` with its loads taken from `buffer`, which `preload` fills a trip earlier.
    pub(super) fn fetch_from<T>(&mut self, buffer: BufferId, fetch: impl FnOnce(&mut Self) -> T) -> T {
        let ring = self.schedule.preloaded_from(buffer);
        self.ring(ring).preloads_into = Some(buffer);
        let fetched = fetch(self);
        self.ring(ring).preloads_into = None;
        fetched
    }

    fn preloaded(&mut self, ring: RingId, shared: Shared, address: Reg) -> Option<Vec<Reg>> {
        let state = self.ring(ring);
        if let Some(known) = state.preloads.iter().find(|known| (known.shared, known.address) == (shared, address)) {
            return Some(known.words.clone());
        }
        let into = state.preloads_into?;
        let variables: Vec<Variable> = (0..shared.width.words()).map(|_| self.b.variable()).collect();
        let words: Vec<Reg> = variables.iter().map(|&variable| self.b.get(variable)).collect();
        self.ring(ring).preloads.push(Preload { into, shared, address, variables, words: words.clone() });
        Some(words)
    }

    pub(super) fn preload(&mut self, ring: RingId, buffer: BufferId) {
        let slot = self.slot_to_read(ring);
        for preload in self.rings[ring.0 as usize].preloads.iter().filter(|preload| preload.into == buffer) {
            let address = self.b.integer(Binary::Add, slot, preload.address);
            for (&variable, word) in
                preload.variables.iter().zip(self.b.effect(Op::LoadShared(preload.shared), &[address]))
            {
                self.b.set(variable, word);
            }
        }
    }
}
