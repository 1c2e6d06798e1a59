//! Rings that a warpgroup of its own fills, by TMA where it can, while the other warps run `wgmma`.
//!
//! Both sides walk the same loops, and keep their place in a ring from one run of its loop to the next, so the
//! producer fetches the next output tile during the epilogue of this one.

use super::Lowerer;
use super::launch::formula;
use super::ring_barriers::Place;
use crate::error::Result;
use crate::ir::{self, Binary, Compare, Kernel, Mutability, RegionId};
use crate::launch::{Arithmetic, Formula, Parameter, TensorMap};
use crate::layout::{LANE_BITS, SharedLayout};
use crate::passes::{Engine, PRODUCERS, Registers, StagedTile};
use crate::thread::{Op, Reg, Statement, sync};

impl Lowerer<'_> {
    pub(super) fn specialised_kernel(&mut self) -> Result<()> {
        self.b.origin = self.schedule.rings[0].owner.0;
        self.shared_in_use = self.barrier_bytes(self.rings.len()).next_multiple_of(SharedLayout::ALIGN);
        (0..self.rings.len()).try_for_each(|ring| self.allocate_ring(ring))?;
        let first = self.b.compare_with(Compare::Eq, self.thread, 0);
        self.only_if(first, |this| {
            (0..this.rings.len()).for_each(|ring| this.initialise_barriers(ring));
            this.b.effect(Op::ProxyFence, &[]);
            Ok(())
        })?;
        let second_warp = self.b.compare_with(Compare::Eq, self.thread, 1 << LANE_BITS);
        let before_barrier = self.b.block(0).len();
        self.b.effect(Op::Barrier(None), &[]);
        (0..self.rings.len()).for_each(|ring| self.start_at_first_slot(ring));

        let warp = self.warp();
        let computes = self.b.compare_with(Compare::Lt, warp, self.kernel.tiling.warps as u32);
        let Registers { producer, consumer, .. } = self.schedule.registers;
        let mut consumers = self.scope(|this| {
            this.set_registers(consumer);
            this.region(Kernel::ROOT)
        })?;
        // Producers follow a whole number of warpgroups, so the low bits of their numbers count from zero.
        self.thread_bits = PRODUCERS.ilog2() as usize;
        let mut producers = self.scope(|this| {
            this.set_registers(producer);
            this.producer()
        })?;
        sync::place_dependency_wait(&mut consumers, true);
        sync::place_dependency_wait(&mut producers, false);
        self.b.push(Statement::If(computes, [consumers, producers]));

        // Only now are the tensor maps known. Fetched together, they cost one trip to memory instead of one each.
        let maps = (0..).zip(&self.parameters).filter(|(_, parameter)| matches!(parameter, Parameter::TensorMap(_)));
        let prefetches = maps.map(|(index, _)| Statement::effect(Op::PrefetchMap(index), self.b.origin)).collect();
        self.b.block(0).insert(before_barrier, Statement::If(second_warp, [prefetches, Vec::new()]));
        Ok(())
    }

    /// The shuffle tells the assembler that a warp branches as one, so it can keep addresses in uniform registers.
    fn warp(&mut self) -> Reg {
        let (warp, first_lane) = (self.b.shift(self.thread, -(LANE_BITS as i32)), self.b.constant(0));
        self.b.pure(Op::Shuffle, &[warp, first_lane])
    }

    /// Runs `body` in one producer, always the same. Elected so, it is known to the assembler to be alone.
    fn in_elected_thread(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let warp = self.warp();
        let first_warp = self.b.compare_with(Compare::Eq, warp, self.kernel.tiling.warps as u32);
        self.only_if(first_warp, |this| {
            let elected = this.b.effect(Op::Elect, &[])[0];
            this.only_if(elected, body)
        })
    }

    fn set_registers(&mut self, count: u32) {
        let at_launch = self.schedule.registers.at_launch;
        if count != at_launch {
            self.b.effect(Op::SetRegisters { count, grows: count > at_launch }, &[]);
        }
    }

    fn producer(&mut self) -> Result<()> {
        if self.schedule.only_tma() {
            return self.in_elected_thread(|this| this.produce(Kernel::ROOT, true));
        }
        self.produce(Kernel::ROOT, true)?;
        if (0..self.rings.len()).any(|ring| self.uses_engine(ring, Engine::Async)) {
            // A thread's copies must not outlive it.
            self.b.effect(Op::CommitCopies, &[]);
            self.b.effect(Op::WaitCopies(0), &[]);
        }
        Ok(())
    }

    /// Runs `body` in the thread that drives TMA, which may be `alone` here already.
    fn in_one_thread(&mut self, alone: bool, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if alone { body(self) } else { self.in_elected_thread(body) }
    }

    /// Follows the loops and branches of `region` that lead to a ring. `once` says that no loop is around it.
    fn produce(&mut self, region: RegionId, once: bool) -> Result<()> {
        let kernel = self.kernel;
        let fills =
            |region| kernel.pinned(region).iter().any(|&value| matches!(kernel[value].op, ir::Op::RingFill(..)));
        for &value in kernel[region].body.iter().filter(|&&value| kernel[value].op.regions().into_iter().any(fills)) {
            self.b.origin = value.0;
            match (&kernel[value].op, self.schedule.rings.iter().position(|ring| ring.owner == value)) {
                (_, Some(ring)) => {
                    let fill = |this: &mut Self| this.with_ring_of(value, |this| this.produce_ring(ring, once));
                    // A thread that the consumers do not wait for could fall two rounds behind, and then wait for ever.
                    match self.schedule.rings[ring].tiles.iter().all(StagedTile::by_tma) {
                        true => self.in_one_thread(self.schedule.only_tma(), fill)?,
                        false => fill(self)?,
                    }
                }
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
        let start = self.bounds(plan.owner)?[0];

        // All slots start empty, so their weights need wait for nothing, not even the previous kernel. Bytes may
        // reach an mbarrier before they are expected, since its arrival is still missing.
        self.in_one_thread(by_threads.is_empty(), |this| {
            (0..this.stages()).filter(|_| !early.is_empty()).try_for_each(|stage| {
                let place = this.place_of(ring, stage);
                this.in_iteration(ring, start, stage, |this| this.copy_tensors(&early, place))
            })
        })?;
        self.b.effect(Op::WaitForPrevious, &[]);
        let second_round = self.index_after(plan.owner, self.stages())?;

        self.repeat(plan.owner, |this| {
            let (place @ Place { slot, full, empty }, parity) = this.current_place(ring);
            let previous = this.b.with(Binary::Xor, parity, 1);
            this.b.effect(Op::WaitBarrier, &[empty, previous]);
            if bytes > 0 {
                this.in_one_thread(by_threads.is_empty(), |this| {
                    if !this.consumers_fence(ring) {
                        this.b.effect(Op::ProxyFence, &[]);
                    }
                    this.b.effect(Op::Arrive { bytes }, &[full]);
                    let index = this.scalar(this.index_of(plan.owner))?;
                    let still_to_copy = this.b.compare(Compare::Le, second_round, index);
                    this.only_if(still_to_copy, |this| this.copy_tensors(&early, place))?;
                    this.copy_tensors(&late, place)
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

    fn copy_tensors(&mut self, tiles: &[&StagedTile], Place { slot, full, .. }: Place) -> Result<()> {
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
