//! What both kinds of ring share: reading a slot, and copying a tile into one.
//!
//! `ring_async` fills rings from all threads; `ring_producer` from a warpgroup of its own.

use super::fields::whole;
use super::pull::Held;
use super::shared::Transfer;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{self, Binary, Compare, Type, Value};
use crate::layout::{Layout, SharedLayout};
use crate::passes::StagedTile;
use crate::thread::{Block, Builder, Op, Reg, Shared, Variable};

/// A load that the previous iteration has made already.
pub(super) struct Prefetch {
    pub shared: Shared,
    pub address: Reg,
    pub variables: Vec<Variable>,
    pub words: Vec<Reg>,
}

pub(super) struct RingState {
    /// Where the ring starts in shared memory.
    pub start: u32,
    /// Where this thread is. With a producer: the addresses of the slot and of its mbarrier, and the parity of the
    /// round. Else the first two are the offsets of the slot in use and of the free one.
    pub cursor: [Variable; 3],
    /// The address of this iteration's slot, while the loop's body is lowered.
    pub slot: Option<Reg>,
    /// The scope of the loop's body, and how many of its statements there are up to the last that needs the slot.
    pub depth: usize,
    pub used_until: usize,
    pub prefetches: Vec<Prefetch>,
    /// Stores to the ring that wait for their loads, and so come as late as they can.
    pub late_stores: Block,
}

impl RingState {
    pub fn new(b: &mut Builder) -> Self {
        Self {
            start: 0,
            cursor: [(); 3].map(|()| b.variable()),
            slot: None,
            depth: 0,
            used_until: 0,
            prefetches: Vec::new(),
            late_stores: Vec::new(),
        }
    }
}

impl Lowerer<'_> {
    /// Lowers the loop `owner`, with what its ring needs before and after if it has one.
    pub(super) fn with_ring_of(&mut self, owner: Value, lower: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Some(ring) = self.schedule.rings.iter().position(|ring| ring.owner == owner) else { return lower(self) };
        self.bounds(owner)?;
        // A ring around this one counts on finding what depends on the thread alone outside its own loop.
        let outer = self.b.hoist_to;
        self.b.hoist_to = outer.or(Some(self.b.depth()));
        if self.schedule.is_specialised() { lower(self) } else { self.with_async_ring(ring, lower) }?;
        self.b.hoist_to = outer;
        Ok(())
    }

    /// Takes the ring's slots from the stack of shared memory.
    pub(super) fn allocate_ring(&mut self, ring: usize) -> Result<()> {
        let (stages, slot_bytes) = (self.stages(), self.schedule.rings[ring].slot_bytes);
        self.b.origin = self.schedule.rings[ring].owner.0;
        let help = match self.kernel.target.shared_bytes_per_block().saturating_sub(self.shared_in_use) / slot_bytes {
            ..2 => "use a smaller tile".into(),
            fit => format!("use at most {fit} stages, or a smaller tile"),
        };
        self.reserve_shared(stages * slot_bytes, &format!("this loop, with {stages} stages,"), &help)?;
        self.rings[ring].start = self.shared_in_use;
        self.shared_in_use = (self.shared_in_use + stages * slot_bytes).next_multiple_of(SharedLayout::ALIGN);
        self.shared_peak = self.shared_peak.max(self.shared_in_use);
        Ok(())
    }

    pub(super) fn stages(&self) -> u32 {
        self.kernel.tiling.stages as u32
    }

    /// The address of the slot that starts `bytes` into the ring.
    pub(super) fn slot_address(&mut self, ring: usize, bytes: Reg) -> Reg {
        let base = self.b.pure(Op::SharedBase, &[]);
        let start = self.b.with(Binary::Add, base, self.rings[ring].start);
        self.b.integer(Binary::Add, start, bytes)
    }

    pub(super) fn ring_fill(&mut self, ring: usize) -> Result<()> {
        if self.schedule.is_specialised() { Ok(()) } else { self.fill_ahead(ring) }
    }

    pub(super) fn ring_wait(&mut self, ring: usize) {
        let slot = if self.schedule.is_specialised() {
            self.wait_until_full(ring)
        } else {
            let offset = self.b.get(self.rings[ring].cursor[0]);
            self.slot_address(ring, offset)
        };
        (self.rings[ring].slot, self.rings[ring].depth) = (Some(slot), self.b.depth());
        self.mark_ring_use();
    }

    /// The slot is given up right after its last use, not at the end of the body.
    pub(super) fn ring_release(&mut self, wait: Value) -> Result<()> {
        let ring = self.ring_of(wait);
        // What the loop carries on may read the slot too.
        let body = &self.kernel[self.kernel[wait].region];
        for (&yielded, parameter) in body.yields.iter().zip(&body.parameters[1..]) {
            self.pull(yielded, &self.schedule.homes[parameter])?;
        }
        let (depth, until) = (self.rings[ring].depth, self.rings[ring].used_until);
        self.b.open();
        // Nothing may move to the end of the body, which comes after the place where this goes.
        let outer = self.b.hoist_to.replace(self.b.depth());
        if self.schedule.is_specialised() { self.mark_empty(ring) } else { self.advance(ring) }?;
        self.b.hoist_to = outer;
        let release = self.b.close();
        let block = self.b.block(depth);
        let at = until.min(block.len());
        block.splice(at..at, release);
        self.rings[ring].slot = None;
        Ok(())
    }

    /// Says that everything so far must come before the release of the open slots.
    pub(super) fn mark_ring_use(&mut self) {
        for state in self.rings.iter_mut().filter(|state| state.slot.is_some()) {
            // A loop or branch that is still open will be the next statement.
            state.used_until = self.b.block(state.depth).len() + usize::from(self.b.depth() > state.depth);
        }
    }

    pub(super) fn ring_of(&self, wait: Value) -> usize {
        let ir::Op::RingWait(ring) = self.kernel[wait].op else { unreachable!("a slot comes from a wait") };
        ring
    }

    pub(super) fn staged(&mut self, wait: Value, tile: usize, layout: &Layout) -> Result<Vec<Field>> {
        let ring = self.ring_of(wait);
        let StagedTile { layout: ref shared_layout, offset, .. } = self.schedule.rings[ring].tiles[tile];
        let slot = self.rings[ring].slot.ok_or_else(|| self.error("internal compiler error: no slot is open"))?;
        let fields = self.read_shared(shared_layout, layout, |this, shared, address| {
            let shared = Shared { offset: shared.offset + offset, ..shared };
            this.prefetched(ring, shared, address).unwrap_or_else(|| {
                let address = this.b.integer(Binary::Add, slot, address);
                this.b.pure_many(Op::LoadShared(shared), &[address])
            })
        })?;
        self.mark_ring_use();
        Ok(fields)
    }

    /// Runs `body` as if the ring's loop were `ahead` iterations after index `from`, if it gets that far.
    pub(super) fn in_iteration(
        &mut self,
        ring: usize,
        from: Reg,
        ahead: u32,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let owner = self.schedule.rings[ring].owner;
        let ([_, end, step], index) = (self.bounds(owner)?, self.index_of(owner));
        let distance = self.b.with(Binary::Mul, step, ahead);
        let later = self.b.integer(Binary::Add, from, distance);
        let exists = match self.limit_before(owner, ahead)? {
            Some(limit) => self.b.compare(Compare::Lt, from, limit),
            None => self.b.compare(Compare::Lt, later, end),
        };
        let (pulled, bound) = (std::mem::take(&mut self.pulled), self.bound.remove(&index));
        self.only_if(exists, |this| {
            // Masks were dropped on the strength of the index being in range, so no load may leave this branch.
            let later = this.b.effect(Op::Pin, &[later]);
            this.bind(index, &this.scalar_layout(), &whole(later));
            body(this)
        })?;
        self.pulled = pulled;
        self.bound.extend(bound.map(|held| (index, held)));
        Ok(())
    }

    fn copy_layout(&self, tile: &StagedTile, run: u32) -> Layout {
        Layout::blocked(tile.layout.shape, run, self.thread_bits)
    }

    /// Loads a tile that no engine can copy. Each thread gathers 16 bytes, in however many pieces.
    pub(super) fn load_for_ring(&mut self, tile: &StagedTile) -> Result<Held> {
        let layout = self.copy_layout(tile, 128 / tile.layout.bits);
        let ty = Type { dtype: self.kernel[tile.access.view].dtype, shape: tile.layout.shape };
        Ok(Held::new(&layout, &self.load(&tile.access, ty, &layout, false)?))
    }

    pub(super) fn copy_async(&mut self, tile: &StagedTile, slot: Reg) -> Result<()> {
        let length = self.kernel.run(&tile.access, tile.layout.shape);
        let layout = match tile.layout.swizzle {
            0 => Layout::by_warps(tile.layout.shape, length, self.thread_bits),
            _ => self.copy_layout(tile, length),
        };
        let sources = self.runs(&tile.access, tile.layout.shape, &layout, length, false)?;
        let targets = self.vector_transfers(&tile.layout, &layout, length)?;
        self.once(&layout, |this| {
            for (source, Transfer { shared, address, .. }) in sources.iter().zip(targets) {
                let target = this.b.integer(Binary::Add, slot, address);
                let arguments = [&[target], &source.arguments(&[])[..]].concat();
                this.b.effect(Op::CopyAsync(source.global, shared.offset + tile.offset), &arguments);
            }
            Ok(())
        })
    }
}
