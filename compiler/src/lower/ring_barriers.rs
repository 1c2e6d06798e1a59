//! The mbarriers through which a producer and its consumers share a ring, and the consumers' side of that.
//!
//! Each slot has two. *Full* counts the producer's arrivals and bytes; *empty* counts the consumer warps. The
//! mbarriers of all rings lie at the start of shared memory, each ring's from its last slot to its first.

use super::Lowerer;
use crate::error::Result;
use crate::ir::{self, Binary, Compare, Value};
use crate::layout::{LANE_BITS, SharedLayout};
use crate::passes::{Engine, PRODUCERS, StagedTile};
use crate::thread::{Op, Reg};

const BARRIER_BYTES: u32 = 8;

/// The addresses of one slot and of its mbarriers.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub slot: Reg,
    pub full: Reg,
    pub empty: Reg,
}

impl Lowerer<'_> {
    /// The bytes of the mbarriers of the first `rings` rings.
    pub(super) fn barrier_bytes(&self, rings: usize) -> u32 {
        2 * self.stages() * rings as u32 * BARRIER_BYTES
    }

    fn place(&mut self, slot: Reg, full: Reg) -> Place {
        Place { slot, full, empty: self.b.with(Binary::Add, full, self.stages() * BARRIER_BYTES) }
    }

    pub(super) fn place_of(&mut self, ring: usize, stage: u32) -> Place {
        let (base, bytes) =
            (self.b.pure(Op::SharedBase, &[]), self.b.constant(stage * self.schedule.rings[ring].slot_bytes));
        let full =
            self.b.with(Binary::Add, base, self.barrier_bytes(ring) + (self.stages() - 1 - stage) * BARRIER_BYTES);
        let slot = self.slot_address(ring, bytes);
        self.place(slot, full)
    }

    /// Where this thread is in the ring, and the parity of the round.
    pub(super) fn current_place(&mut self, ring: usize) -> (Place, Reg) {
        let [slot, full, parity] = self.rings[ring].cursor.map(|variable| self.b.get(variable));
        (self.place(slot, full), parity)
    }

    fn move_to(&mut self, ring: usize, cursor: [Reg; 3]) {
        self.rings[ring].cursor.into_iter().zip(cursor).for_each(|(variable, value)| self.b.set(variable, value));
    }

    pub(super) fn start_at_first_slot(&mut self, ring: usize) {
        let (Place { slot, full, .. }, parity) = (self.place_of(ring, 0), self.b.constant(0));
        self.move_to(ring, [slot, full, parity]);
    }

    /// Nothing here uses the start of shared memory, which the assembler would fetch anew in every iteration.
    pub(super) fn step_on(&mut self, ring: usize) {
        let ((now, parity), stages) = (self.current_place(ring), self.stages());

        let low_bits = self.b.with(Binary::And, now.full, SharedLayout::ALIGN - 1);
        let wraps = self.b.compare_with(Compare::Eq, low_bits, self.barrier_bytes(ring) % SharedLayout::ALIGN);
        let steps = [(now.slot, self.schedule.rings[ring].slot_bytes), (now.full, BARRIER_BYTES.wrapping_neg())];
        let [slot, full] = steps.map(|(address, bytes)| {
            let [back, on] =
                [bytes.wrapping_neg().wrapping_mul(stages - 1), bytes].map(|distance| self.b.constant(distance));
            let distance = self.b.select(wraps, back, on);
            self.b.integer(Binary::Add, address, distance)
        });
        let parity = self.b.integer(Binary::Xor, parity, wraps);
        self.move_to(ring, [slot, full, parity]);
    }

    pub(super) fn uses_tma(&self, ring: usize) -> bool {
        self.schedule.rings[ring].tiles.iter().any(StagedTile::by_tma)
    }

    pub(super) fn initialise_barriers(&mut self, ring: usize) {
        let by_threads = [Engine::Async, Engine::Plain].into_iter().filter(|&engine| self.uses_engine(ring, engine));
        let producers = PRODUCERS * by_threads.count() as u32 + u32::from(self.uses_tma(ring));
        for stage in 0..self.stages() {
            let Place { full, empty, .. } = self.place_of(ring, stage);
            self.b.effect(Op::InitBarrier { arrivals: producers }, &[full]);
            self.b.effect(Op::InitBarrier { arrivals: self.kernel.tiling.warps as u32 }, &[empty]);
        }
    }

    /// Gives the slot's address.
    pub(super) fn wait_until_full(&mut self, ring: usize) -> Reg {
        let (Place { slot, full, .. }, parity) = self.current_place(ring);
        self.b.effect(Op::WaitBarrier, &[full, parity]);
        let written_by_threads = |dot: &Value| match self.kernel[*dot].op {
            ir::Op::Dot(dot) => matches!(self.staged_tile(dot.a), (of, tile) if of == ring && !tile.by_tma()),
            _ => false,
        };
        if self.schedule.warpgroup_dots.iter().any(written_by_threads) {
            self.b.effect(Op::ProxyFence, &[]);
        }
        slot
    }

    /// Consumers read a slot with ordinary loads, which TMA's next writes must not overtake. An arrival does not wait
    /// for such a load, so the consumers fence first. Only if all their loads have ended anyway can the fence be the
    /// producer's, and not if that has copies of its own in flight, for which a fence might wait.
    pub(super) fn consumers_fence(&self, ring: usize) -> bool {
        self.uses_tma(ring) && (self.uses_engine(ring, Engine::Async) || self.loads_may_be_pending(ring))
    }

    /// Whether anything reads the slot but the operands of a `wgmma`, which has ended before the release.
    fn loads_may_be_pending(&self, ring: usize) -> bool {
        let kernel = self.kernel;
        let body = kernel[self.schedule.rings[ring].owner].op.regions()[0];
        let unfinished = |value: Value| match kernel[value].op {
            ir::Op::Dot(dot) if self.schedule.warpgroup_dots.contains(&value) && kernel[value].region == body => {
                [Some(dot.acc), dot.a_scales, dot.a_zeros, dot.b_scales].into_iter().flatten().collect()
            }
            _ => kernel.inputs(value),
        };
        let roots = kernel.pinned(body).into_iter().flat_map(unfinished).chain(kernel[body].yields.clone());
        let is_read =
            |&value: &Value| matches!(kernel[value].op, ir::Op::Staged(wait, _) if self.ring_of(wait) == ring);
        kernel.reach(roots, ir::Op::is_pure).iter().any(is_read)
    }

    pub(super) fn mark_empty(&mut self, ring: usize) -> Result<()> {
        let body = &self.kernel[self.kernel[self.schedule.rings[ring].owner].op.regions()[0]];
        // After a `wgmma` wait the lanes are together already.
        let ends_in_wait =
            body.body.iter().rev().nth(1).is_some_and(|last| self.schedule.warpgroup_dots.contains(last));
        let fences = self.consumers_fence(ring);
        if fences {
            self.b.effect(Op::ProxyFence, &[]);
        }
        if fences || !ends_in_wait || body.yields.iter().any(|value| !self.schedule.dots.contains_key(value)) {
            self.b.effect(Op::SyncWarp, &[]);
        }
        let (empty, first_lane) = (self.current_place(ring).0.empty, self.is_first_along((1 << LANE_BITS) - 1));
        self.only_if(first_lane, |this| {
            this.b.effect(Op::Arrive { bytes: 0 }, &[empty]);
            Ok(())
        })?;
        self.step_on(ring);
        Ok(())
    }

    /// The ring and the tile behind the tokens of a `wgmma`.
    fn staged_tile(&self, staged: Value) -> (usize, &StagedTile) {
        let ir::Op::Staged(wait, tile) = self.kernel[staged].op else { unreachable!("`wgmma` reads staged tokens") };
        let ring = self.ring_of(wait);
        (ring, &self.schedule.rings[ring].tiles[tile])
    }

    /// The two halves of the `wgmma` descriptor of a staged tile, from column `k` on.
    pub(super) fn descriptor(&mut self, staged: Value, k: u32) -> [Reg; 2] {
        let (ring, &StagedTile { layout, offset, .. }) = self.staged_tile(staged);
        let slot = self.rings[ring].slot.expect("a dot lies between its ring's wait and release");
        let in_block = self.b.with(Binary::And, slot, (1 << 18) - 1);
        let start = self.b.shift(in_block, -4);
        let (leading, stride, mode) = (1, 8 * layout.swizzle / 16, 8 - layout.swizzle.ilog2());
        let low = self.b.with(Binary::Add, start, (offset + layout.linear([0, k])) / 16 + (leading << 16));
        [low, self.b.constant(stride | mode << 30)]
    }
}
