//! Rings that a warpgroup of its own fills, by TMA where it can, while the other warps run `wgmma`.
//!
//! Each slot has two mbarriers. *Full* counts the producer's arrivals and bytes; *empty* counts the consumer warps.
//! Both sides walk the same loops, and keep their place in a ring from one run of its loop to the next, so the
//! producer fetches the next output tile during the epilogue of this one.

use super::Lowerer;
use super::launch::formula;
use crate::error::Result;
use crate::ir::{self, Binary, Compare, Kernel, Mutability, RegionId, Value};
use crate::launch::{Arithmetic, Formula, Parameter, TensorMap};
use crate::layout::{LANE_BITS, SharedLayout};
use crate::passes::{Engine, PRODUCERS, Registers, StagedTile};
use crate::thread::{Op, Reg, Statement};

const BARRIER_BYTES: u32 = 8;

#[derive(Clone, Copy)]
enum State {
    Full,
    Empty,
}

impl StagedTile {
    fn by_tma(&self) -> bool {
        matches!(self.engine, Engine::Tma(_))
    }
}

impl Lowerer<'_> {
    pub(super) fn specialised_kernel(&mut self) -> Result<()> {
        self.b.origin = self.schedule.rings[0].owner.0;
        // The mbarriers come first.
        self.shared_in_use =
            (2 * self.stages() * self.rings.len() as u32 * BARRIER_BYTES).next_multiple_of(SharedLayout::ALIGN);
        (0..self.rings.len()).try_for_each(|ring| self.allocate_ring(ring))?;
        let first = self.b.compare_with(Compare::Eq, self.thread, 0);
        self.only_if(first, |this| {
            (0..this.rings.len()).for_each(|ring| this.initialise(ring));
            this.b.effect(Op::ProxyFence, &[]);
            Ok(())
        })?;
        self.b.effect(Op::Barrier(None), &[]);
        let zero = self.b.constant(0);
        for state in &self.rings {
            self.b.set(state.position, zero);
            self.b.set(state.other, zero);
        }

        // The shuffle tells the assembler that a warp branches as one, so it can keep addresses in uniform registers.
        let warp = self.b.shift(self.thread, -(LANE_BITS as i32));
        let warp = self.b.pure(Op::Shuffle, &[warp, zero]);
        let computes = self.b.compare_with(Compare::Lt, warp, self.kernel.tiling.warps as u32);
        let Registers { producer, consumer, .. } = self.schedule.registers;
        let consumers = self.scope(|this| {
            this.set_registers(consumer);
            this.region(Kernel::ROOT)
        })?;
        // Producers follow a whole number of warpgroups, so the low bits of their numbers count from zero.
        self.thread_bits = PRODUCERS.ilog2() as usize;
        let producers = self.scope(|this| {
            this.set_registers(producer);
            this.producer()
        })?;
        self.b.push(Statement::If(computes, [consumers, producers]));
        Ok(())
    }

    fn set_registers(&mut self, count: u32) {
        let at_launch = self.schedule.registers.at_launch;
        if count != at_launch {
            self.b.effect(Op::SetRegisters { count, grows: count > at_launch }, &[]);
        }
    }

    fn mbarrier(&mut self, ring: usize, state: State, position: Reg) -> Reg {
        let base = self.b.pure(Op::SharedBase, &[]);
        let bytes = self.b.with(Binary::Mul, position, BARRIER_BYTES);
        let address = self.b.integer(Binary::Add, base, bytes);
        self.b.with(Binary::Add, address, (2 * ring as u32 + state as u32) * self.stages() * BARRIER_BYTES)
    }

    fn initialise(&mut self, ring: usize) {
        let by_threads = [Engine::Async, Engine::Plain].into_iter().filter(|&engine| self.uses_engine(ring, engine));
        let by_tma = self.schedule.rings[ring].tiles.iter().any(StagedTile::by_tma);
        let producers = PRODUCERS * by_threads.count() as u32 + u32::from(by_tma);
        for (state, arrivals) in [(State::Full, producers), (State::Empty, self.kernel.tiling.warps as u32)] {
            for stage in 0..self.stages() {
                let position = self.b.constant(stage);
                let barrier = self.mbarrier(ring, state, position);
                self.b.effect(Op::InitBarrier { arrivals }, &[barrier]);
            }
        }
    }

    fn slot_at(&mut self, ring: usize, position: Reg) -> Reg {
        let bytes = self.b.with(Binary::Mul, position, self.schedule.rings[ring].slot_bytes);
        self.slot_address(ring, bytes)
    }

    fn step_on(&mut self, ring: usize) {
        let variables = [self.rings[ring].position, self.rings[ring].other];
        let [position, parity] = variables.map(|variable| self.b.get(variable));
        let (after, first) = (self.b.with(Binary::Add, position, 1), self.b.constant(0));
        let wraps = self.b.compare_with(Compare::Eq, after, self.stages());
        let next = [self.b.select(wraps, first, after), self.b.integer(Binary::Xor, parity, wraps)];
        variables.into_iter().zip(next).for_each(|(variable, value)| self.b.set(variable, value));
    }

    /// Gives the slot's address.
    pub(super) fn wait_until_full(&mut self, ring: usize, position: Reg) -> Reg {
        let (full, parity) = (self.mbarrier(ring, State::Full, position), self.b.get(self.rings[ring].other));
        self.b.effect(Op::WaitBarrier, &[full, parity]);
        let (kernel, tiles) = (self.kernel, &self.schedule.rings[ring].tiles);
        let written_by_threads = |dot: &Value| match kernel[*dot].op {
            ir::Op::Dot(dot) => {
                matches!(kernel[dot.a].op, ir::Op::Staged(wait, tile) if self.ring_of(wait) == ring && !tiles[tile].by_tma())
            }
            _ => false,
        };
        if self.schedule.warpgroup_dots.iter().any(written_by_threads) {
            self.b.effect(Op::ProxyFence, &[]);
        }
        self.slot_at(ring, position)
    }

    pub(super) fn mark_empty(&mut self, ring: usize) -> Result<()> {
        let position = self.b.get(self.rings[ring].position);
        let (empty, first_lane) =
            (self.mbarrier(ring, State::Empty, position), self.is_first_along((1 << LANE_BITS) - 1));
        // After a `wgmma` wait the lanes are together already.
        let body = self.kernel[self.schedule.rings[ring].owner].op.regions()[0];
        let last = self.kernel[body].body.iter().rev().nth(1);
        if !last.is_some_and(|last| self.schedule.warpgroup_dots.contains(last))
            || self.kernel[body].yields.iter().any(|value| !self.schedule.dots.contains_key(value))
        {
            self.b.effect(Op::SyncWarp, &[]);
        }
        self.only_if(first_lane, |this| {
            this.b.effect(Op::Arrive { bytes: 0 }, &[empty]);
            Ok(())
        })?;
        self.step_on(ring);
        Ok(())
    }

    /// The two halves of the `wgmma` descriptor of a staged tile, from column `k` on.
    pub(super) fn descriptor(&mut self, staged: Value, k: u32) -> [Reg; 2] {
        let ir::Op::Staged(wait, tile) = self.kernel[staged].op else { unreachable!("`wgmma` reads staged tokens") };
        let ring = self.ring_of(wait);
        let StagedTile { layout, offset, .. } = self.schedule.rings[ring].tiles[tile];
        let slot = self.rings[ring].slot.expect("a dot lies between its ring's wait and release");
        let in_block = self.b.with(Binary::And, slot, (1 << 18) - 1);
        let start = self.b.shift(in_block, -4);
        let (leading, stride, mode) = (1, 8 * layout.swizzle / 16, 8 - layout.swizzle.ilog2());
        [
            self.b.with(Binary::Add, start, (offset + layout.linear([0, k])) / 16 + (leading << 16)),
            self.b.constant(stride | mode << 30),
        ]
    }

    fn only_tma(&self) -> bool {
        self.schedule.rings.iter().flat_map(|ring| &ring.tiles).all(StagedTile::by_tma)
    }

    fn producer(&mut self) -> Result<()> {
        if self.only_tma() {
            let first = self.is_first_thread();
            return self.only_if(first, |this| this.produce(Kernel::ROOT, true));
        }
        self.produce(Kernel::ROOT, true)?;
        if (0..self.rings.len()).any(|ring| self.uses_engine(ring, Engine::Async)) {
            // A thread's copies must not outlive it.
            self.b.effect(Op::CommitCopies, &[]);
            self.b.effect(Op::WaitCopies(0), &[]);
        }
        Ok(())
    }

    /// Runs `body` in the thread that drives TMA.
    fn in_one_thread(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.only_tma() {
            return body(self);
        }
        let first = self.is_first_thread();
        self.only_if(first, body)
    }

    /// Follows the loops and branches of `region` that lead to a ring. `once` says that no loop is around it.
    fn produce(&mut self, region: RegionId, once: bool) -> Result<()> {
        let kernel = self.kernel;
        let fills =
            |region| kernel.pinned(region).iter().any(|&value| matches!(kernel[value].op, ir::Op::RingFill(..)));
        for &value in kernel[region].body.iter().filter(|&&value| kernel[value].op.regions().into_iter().any(fills)) {
            self.b.origin = value.0;
            match (&kernel[value].op, self.schedule.rings.iter().position(|ring| ring.owner == value)) {
                (_, Some(ring)) => self.with_ring_of(value, |this| this.produce_ring(ring, once))?,
                (&ir::Op::If(condition, branches), _) => {
                    self.either(condition, branches, |this, region| this.produce(region, once))?
                }
                (op, _) => self.repeat(value, |this| this.produce(op.regions()[0], false))?,
            }
        }
        Ok(())
    }

    fn produce_ring(&mut self, ring: usize, once: bool) -> Result<()> {
        let (kernel, plan) = (self.kernel, &self.schedule.rings[ring]);
        let (by_tma, by_threads): (Vec<_>, Vec<_>) = plan.tiles.iter().partition(|tile| tile.by_tma());
        let bytes = by_tma.iter().map(|tile| tile.layout.bytes()).sum();
        let is_early = |tile: &&StagedTile| once && kernel[tile.access.view].mutability == Mutability::Constant;
        let (early, late): (Vec<_>, Vec<_>) = by_tma.into_iter().partition(is_early);
        let [start, _, step] = self.bounds(plan.owner)?;

        // All slots start empty, so their weights need wait for nothing, not even the previous kernel. Bytes may
        // reach an mbarrier before they are expected, since its arrival is still missing.
        self.in_one_thread(|this| {
            (0..this.stages()).filter(|_| !early.is_empty()).try_for_each(|stage| {
                let position = this.b.constant(stage);
                this.in_iteration(ring, start, stage, |this| this.copy_tensors(ring, &early, position))
            })
        })?;
        self.b.effect(Op::WaitForPrevious, &[]);
        let first_round = self.b.with(Binary::Mul, step, self.stages());
        let second_round = self.b.integer(Binary::Add, start, first_round);

        self.repeat(plan.owner, |this| {
            let [position, parity] =
                [this.rings[ring].position, this.rings[ring].other].map(|variable| this.b.get(variable));
            let (empty, previous) = (this.mbarrier(ring, State::Empty, position), this.b.with(Binary::Xor, parity, 1));
            let (full, slot) = (this.mbarrier(ring, State::Full, position), this.slot_at(ring, position));
            this.b.effect(Op::WaitBarrier, &[empty, previous]);
            if bytes > 0 {
                this.in_one_thread(|this| {
                    // Consumers read the slot with ordinary loads, which TMA's writes must not overtake.
                    this.b.effect(Op::ProxyFence, &[]);
                    this.b.effect(Op::Arrive { bytes }, &[full]);
                    let index = this.scalar(this.index_of(plan.owner))?;
                    let still_to_copy = this.b.compare(Compare::Le, second_round, index);
                    this.only_if(still_to_copy, |this| this.copy_tensors(ring, &early, position))?;
                    this.copy_tensors(ring, &late, position)
                })?;
            }
            by_threads.iter().try_for_each(|tile| this.copy_now(tile, slot))?;
            for (engine, arrival) in [(Engine::Async, Op::ArriveAfterCopies), (Engine::Plain, Op::Arrive { bytes: 0 })]
            {
                if this.uses_engine(ring, engine) {
                    this.b.effect(arrival, &[full]);
                }
            }
            this.step_on(ring);
            Ok(())
        })
    }

    fn copy_tensors(&mut self, ring: usize, tiles: &[&StagedTile], position: Reg) -> Result<()> {
        let (slot, full) = (self.slot_at(ring, position), self.mbarrier(ring, State::Full, position));
        tiles.iter().try_for_each(|tile| self.copy_tensor(tile, slot, full))
    }

    /// A swizzled tile takes one copy per block of columns. A wide dense one is seen as rows of several box rows.
    fn copy_tensor(&mut self, tile: &StagedTile, slot: Reg, full: Reg) -> Result<()> {
        let (StagedTile { access, layout, offset, engine: Engine::Tma(length) }, kernel) = (tile, self.kernel) else {
            unreachable!("only tiles planned for TMA come here")
        };
        let (view, [rows, cols]) = (&kernel[access.view], layout.shape);
        let (row, col, first_row) =
            (self.scalar(access.at[0].value())?, self.scalar(access.at[1].value())?, self.scalar(access.first_row)?);
        let row = self.b.integer(Binary::Add, first_row, row);
        let mut map = TensorMap {
            address: view.address,
            element_bytes: layout.bits / 8,
            dims: vec![formula(kernel, view.cols)?, formula(kernel, view.rows)?],
            strides: vec![formula(kernel, view.stride_bytes)?],
            tile: vec![*length, rows],
            swizzle_bytes: layout.swizzle,
        };
        let copies: Vec<(u32, Vec<Reg>)> = if layout.swizzle == 0 && *length < cols {
            let constant = |value: u32| Formula::Constant(value.into());
            let pieces = Formula::Apply(Arithmetic::Div, Box::new([map.dims[0].clone(), constant(*length)]));
            map.dims.splice(..1, [constant(*length), pieces]);
            map.strides.insert(0, constant(length * map.element_bytes));
            map.tile.insert(1, cols / length);
            vec![(0, vec![self.b.constant(0), self.b.with(Binary::Shr, col, length.ilog2()), row])]
        } else {
            let block = |first| (layout.linear([0, first]), vec![self.b.with(Binary::Add, col, first), row]);
            (0..cols).step_by(*length as usize).map(block).collect()
        };
        let (parameter, dependent) =
            (self.parameter_index(Parameter::TensorMap(map)), view.mutability != Mutability::Constant);
        for (start, coordinates) in copies {
            let target = self.b.with(Binary::Add, slot, offset + start);
            self.b.effect(Op::CopyTensor { parameter, dependent }, &[vec![target, full], coordinates].concat());
        }
        Ok(())
    }
}
