//! Rings that all threads fill, with `cp.async` or through registers, and one barrier per iteration.
//!
//! An iteration starts the copies for the one `stages - 1` later, into the slot that the one before it used. Before
//! its last MMAs it waits for the next slot and loads that slot's first operands, so those MMAs hide the barrier and
//! the loads.

use super::pull::Held;
use super::ring::Prefetch;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Compare, Mutability};
use crate::passes::{Engine, StagedTile};
use crate::thread::{Memory, Op, Reg, Shared, Statement, Touch, Variable};

impl Lowerer<'_> {
    pub(super) fn with_async_ring(&mut self, ring: usize, lower: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let below = self.shared_in_use;
        self.allocate_ring(ring)?;
        let memory = Memory::Shared(below..self.shared_in_use);
        self.b.touch(Touch { memory: memory.clone(), writes: true });
        self.prologue(ring)?;
        lower(self)?;

        // Only the body could tell which loads to make early; the first iteration's go before the loop.
        let the_loop = self.b.block(self.b.depth()).pop().expect("the loop was just lowered");
        let first = self.b.constant(0);
        self.wait_and_prefetch(ring, first);
        self.rings[ring].prefetches.clear();
        self.b.push(the_loop);
        // The last iteration prefetches too, from a slot that holds nothing new.
        self.b.touch(Touch { memory, writes: false });
        self.shared_in_use = below;
        Ok(())
    }

    /// Starts all slots but one. Weights go first where the previous kernel may still be running.
    fn prologue(&mut self, ring: usize) -> Result<()> {
        let (kernel, plan) = (self.kernel, &self.schedule.rings[ring]);
        let start = self.bounds(plan.owner)?[0];
        let overlaps = kernel.target.architecture().hopper;
        let is_early = |tile: &&StagedTile| overlaps && kernel[tile.access.view].mutability == Mutability::Constant;
        let (early, late): (Vec<_>, Vec<_>) = plan.tiles.iter().partition(is_early);
        for (tiles, commits) in [(early, false), (late, true)] {
            if commits && overlaps {
                self.b.effect(Op::WaitForPrevious, &[]);
            }
            for stage in 0..self.stages() - 1 {
                let bytes = self.b.constant(stage * plan.slot_bytes);
                let slot = self.slot_address(ring, bytes);
                self.in_iteration(ring, start, stage, |this| {
                    tiles.iter().try_for_each(|tile| this.copy_now(tile, slot))
                })?;
                if commits {
                    self.commit(ring);
                }
            }
        }
        for (variable, stage) in self.rings[ring].cursor.into_iter().zip([0, self.stages() - 1]) {
            let bytes = self.b.constant(stage * plan.slot_bytes);
            self.b.set(variable, bytes);
        }
        Ok(())
    }

    pub(super) fn copy_now(&mut self, tile: &StagedTile, slot: Reg) -> Result<()> {
        if tile.engine == Engine::Async {
            return self.copy_async(tile, slot);
        }
        let held = self.load_for_ring(tile)?;
        self.write_shared(&tile.layout, &held, slot, tile.offset)
    }

    pub(super) fn uses_engine(&self, ring: usize, engine: Engine) -> bool {
        self.schedule.rings[ring].tiles.iter().any(|tile| tile.engine == engine)
    }

    /// Commits even when nothing was copied: the wait counts groups, so the last iterations need theirs too.
    fn commit(&mut self, ring: usize) {
        if self.uses_engine(ring, Engine::Async) {
            self.b.effect(Op::CommitCopies, &[]);
        }
    }

    pub(super) fn fill_ahead(&mut self, ring: usize) -> Result<()> {
        let plan = &self.schedule.rings[ring];
        let (index, free) = (self.scalar(self.index_of(plan.owner))?, self.b.get(self.rings[ring].cursor[1]));
        let (slot, ahead) = (self.slot_address(ring, free), self.stages() - 1);
        let mut in_flight: Vec<(&StagedTile, Held, Vec<Variable>)> = Vec::new();
        self.in_iteration(ring, index, ahead, |this| {
            for tile in &plan.tiles {
                if tile.engine == Engine::Async {
                    this.copy_async(tile, slot)?;
                    continue;
                }
                let held = this.load_for_ring(tile)?;
                let variables = this.set_aside(&held, tile.layout.bits);
                in_flight.push((tile, held, variables));
            }
            Ok(())
        })?;
        self.commit(ring);
        if in_flight.is_empty() {
            return Ok(());
        }
        self.in_iteration(ring, index, ahead, |this| {
            in_flight.iter().try_for_each(|(tile, held, variables)| {
                let words: Vec<Reg> = variables.iter().map(|&variable| this.b.get(variable)).collect();
                let fields = Field::all(&words, tile.layout.bits, held.layout.registers.len());
                this.write_shared(&tile.layout, &Held::new(&held.layout, &fields), slot, tile.offset)
            })
        })?;
        self.rings[ring].late_stores = self.b.block(self.b.depth()).pop().into_iter().collect();
        Ok(())
    }

    fn set_aside(&mut self, held: &Held, bits: u32) -> Vec<Variable> {
        let words = self.b.pack(&held.at(&held.layout.registers), bits);
        let set_aside = |word| {
            let variable = self.b.variable();
            self.b.set(variable, word);
            variable
        };
        words.into_iter().map(set_aside).collect()
    }

    /// The words of a load that belongs to the first step, which the iteration before has made.
    pub(super) fn prefetched(&mut self, ring: usize, shared: Shared, address: Reg) -> Option<Vec<Reg>> {
        let state = &self.rings[ring];
        if let Some(known) = state.prefetches.iter().find(|known| (known.shared, known.address) == (shared, address)) {
            return Some(known.words.clone());
        }
        if !self.in_first_step || self.schedule.is_specialised() || self.b.depth() != state.depth {
            return None;
        }
        let variables: Vec<Variable> = (0..shared.width.words()).map(|_| self.b.variable()).collect();
        let words: Vec<Reg> = variables.iter().map(|&variable| self.b.get(variable)).collect();
        self.rings[ring].prefetches.push(Prefetch { shared, address, variables, words: words.clone() });
        Some(words)
    }

    pub(super) fn advance(&mut self, ring: usize) -> Result<()> {
        std::mem::take(&mut self.rings[ring].late_stores).into_iter().for_each(|store: Statement| self.b.push(store));
        let (state, slot_bytes) = (&self.rings[ring], self.schedule.rings[ring].slot_bytes);
        let [position, free, _] = state.cursor;
        let now = self.b.get(position);
        let (after, first) = (self.b.with(Binary::Add, now, slot_bytes), self.b.constant(0));
        let wraps = self.b.compare_with(Compare::Eq, after, self.stages() * slot_bytes);
        let next = self.b.select(wraps, first, after);
        self.b.set(free, now);
        self.b.set(position, next);
        self.wait_and_prefetch(ring, next);
        Ok(())
    }

    fn wait_and_prefetch(&mut self, ring: usize, bytes: Reg) {
        self.b.origin = self.schedule.rings[ring].owner.0;
        if self.uses_engine(ring, Engine::Async) {
            self.b.effect(Op::WaitCopies(self.stages() - 2), &[]);
        }
        self.b.effect(self.barrier(), &[]);
        let slot = self.slot_address(ring, bytes);
        for Prefetch { shared, address, variables, .. } in &self.rings[ring].prefetches {
            let address = self.b.integer(Binary::Add, slot, *address);
            for (&variable, word) in variables.iter().zip(self.b.effect(Op::LoadShared(*shared), &[address])) {
                self.b.set(variable, word);
            }
        }
    }
}
