//! Accesses to global memory: addresses, edge masks, and the widest instructions that alignment allows.

use bittile_formats::DType;

use super::fields::{whole, words};
use super::pull::Held;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Access, Atomic, Binary, Compare, Mutability, Position, SCALAR, Shape, Type, Value};
use crate::launch::Parameter;
use crate::layout::Layout;
use crate::thread::{Global, Memory, Op, Reg, Touch};

const MOST_SEPARATE_ADDRESSES: usize = 16;

/// One instruction's worth of a tile.
pub(super) struct Run {
    pub global: Global,
    pub address: Reg,
    pub guard: Option<Reg>,
}

impl Run {
    pub fn arguments(&self, between: &[Reg]) -> Vec<Reg> {
        [self.address].into_iter().chain(between.iter().copied()).chain(self.guard).collect()
    }
}

/// One coordinate of the start of each run: parts that all share, then each one's own part and constant.
struct Axis {
    shared: Vec<Reg>,
    own: Vec<(Option<Reg>, u32)>,
    /// What the coordinate must stay below, unless it is known to.
    limit: Option<Reg>,
}

impl Lowerer<'_> {
    /// Splits the registers of `layout`, which are sorted, into runs of `length`. With `once`, threads that hold
    /// copies of another's elements stay out.
    pub(super) fn runs(
        &mut self,
        access: &Access,
        shape: Shape,
        layout: &Layout,
        length: u32,
        once: bool,
    ) -> Result<Vec<Run>> {
        let view = &self.kernel[access.view];
        let bits = view.dtype.bits();
        if length * bits < 8 {
            let message = format!("this access to `{}` may split a byte of {} elements", view.name, view.dtype);
            return Err(self.error(message).help(match access.at[1] {
                Position::From(_) => "keep its width, its first column and the matrix's width even",
                Position::Each(_) => "start it at one even column, and pick columns within the tile by `Tile::gather`",
            }));
        }
        let starts = layout.with_registers(layout.registers.iter().copied().step_by(length as usize).collect());
        let unpadded = self.outside_padding(access, shape, &starts);
        let shape = access.unpadded.unwrap_or(shape);
        let axes = [self.axis(access, shape, &starts, 0)?, self.axis(access, shape, &starts, 1)?];
        let (base, first_row) = (self.parameter(Parameter::Address(view.address)), self.scalar(access.first_row)?);
        let (stride, element) = (self.scalar(view.stride_bytes)?, self.b.constant(bits.div_ceil(8)));
        let first = (once && layout.copies() != 0).then(|| self.is_first_along(layout.copies()));

        // Sums that are stored and read back leave no registers for addresses. Chained, none is made early.
        let is_plain = axes.iter().all(|axis| axis.own.iter().all(|(own, _)| own.is_none()));
        let are_sums = view.mutability == Mutability::Writable && bits == 32;
        let chains = are_sums && is_plain && starts.registers.len() > MOST_SEPARATE_ADDRESSES;
        let mut last: Option<(u32, Reg)> = None;
        let run = |index: usize| {
            let [(own_row, row), (own_col, col)] = [axes[0].own[index], axes[1].own[index]];
            // An immediate offset has 24 bits in the machine's encoding.
            let row_bytes = self.b.value_of(stride).and_then(|stride| stride.checked_mul(row)).filter(|&b| b < 1 << 22);
            let mut rows: Vec<Reg> = axes[0].shared.iter().copied().chain(own_row).chain([first_row]).collect();
            rows.extend(row_bytes.is_none().then(|| self.b.constant(row)));
            let cols = axes[1].shared.iter().copied().chain(own_col);
            let cols = cols.map(|col| self.b.with(Binary::Shr, col, u32::from(bits == 4))).collect();
            let address = match last {
                Some((last_row, address)) if last_row == row => address,
                Some((last_row, address)) => {
                    let distance = self.b.constant(row.wrapping_sub(last_row));
                    self.b.pure(Op::Follow, &[address, distance, stride])
                }
                None => self.address(base, [(rows, stride), (cols, element)]),
            };
            last = (chains && self.b.value_of(stride).is_none()).then_some((row, address));
            let inside = axes.iter().filter_map(|axis| self.is_inside(axis, index)).collect::<Vec<_>>();
            let guard =
                inside.into_iter().chain(first).chain(unpadded[index]).reduce(|a, b| self.b.integer(Binary::And, a, b));
            let (bytes, offset) = (length * bits / 8, row_bytes.unwrap_or(0) + col * bits / 8);
            let dependent = view.depends_on_previous_kernel();
            Run { global: Global { bytes, offset, guarded: guard.is_some(), dependent }, address, guard }
        };
        Ok((0..starts.registers.len()).map(run).collect())
    }

    /// For each run, whether it lies before the tile's padding, unless that is so in every thread.
    fn outside_padding(&mut self, access: &Access, shape: Shape, starts: &Layout) -> Vec<Option<Reg>> {
        let mut guards = vec![None; starts.registers.len()];
        let ends = access.unpadded.unwrap_or(shape);
        for axis in (0..2).filter(|&axis| ends[axis] < shape[axis]) {
            let farthest: u32 = starts.threads.iter().map(|basis| basis[axis]).sum();
            let own = self.thread_offset(starts, axis);
            for (guard, coord) in guards.iter_mut().zip(&starts.registers) {
                if coord[axis] + farthest >= ends[axis] {
                    let counts = self.b.compare_with(Compare::Below, own, ends[axis].saturating_sub(coord[axis]));
                    *guard = Some(guard.map_or(counts, |other| self.b.integer(Binary::And, other, counts)));
                }
            }
        }
        guards
    }

    fn axis(&mut self, access: &Access, shape: Shape, starts: &Layout, axis: usize) -> Result<Axis> {
        let kernel = self.kernel;
        let (shared, own, reach) = match access.at[axis] {
            Position::From(start) => {
                let own = starts.registers.iter().map(|coord| (None, coord[axis])).collect();
                (vec![self.scalar(start)?, self.thread_offset(starts, axis)], own, shape[axis])
            }
            Position::Each(indices) => {
                (vec![], self.pull(indices, starts)?.into_iter().map(|index| (Some(index.word), 0)).collect(), 1)
            }
        };
        let (limit, position) = ([access.rows, kernel[access.view].cols][axis], kernel[access.at[axis].value()].facts);
        let always_inside = position.low >= 0 && position.high + i64::from(reach) <= kernel[limit].facts.low;
        Ok(Axis { shared, own, limit: if always_inside { None } else { Some(self.scalar(limit)?) } })
    }

    fn is_inside(&mut self, axis: &Axis, run: usize) -> Option<Reg> {
        let (limit, (own, constant)) = (axis.limit?, axis.own[run]);
        let mut parts: Vec<Reg> = axis.shared.iter().copied().chain(own).chain([self.b.constant(constant)]).collect();
        parts.sort_by_key(|&part| self.b.depth_of(part));
        let coordinate = parts.into_iter().reduce(|a, b| self.b.integer(Binary::Add, a, b))?;
        Some(self.b.compare(Compare::Below, coordinate, limit))
    }

    /// `base` plus each list of counts times its size. What changes least often is added first, so that it leaves
    /// the loop. Products have 64 bits.
    fn address(&mut self, mut base: Reg, terms: [(Vec<Reg>, Reg); 2]) -> Reg {
        let outside = self.b.hoist_to.unwrap_or(self.b.depth());
        for varying in [false, true] {
            for (counts, size) in &terms {
                let now: Vec<Reg> =
                    counts.iter().copied().filter(|&count| (self.b.depth_of(count) > outside) == varying).collect();
                if let Some(count) = now.into_iter().reduce(|a, b| self.b.integer(Binary::Add, a, b)) {
                    base = self.b.pure(Op::Advance, &[base, count, *size]);
                }
            }
        }
        base
    }

    pub(super) fn load(&mut self, access: &Access, ty: Type, layout: &Layout, pinned: bool) -> Result<Vec<Field>> {
        let (sorted, longest) = (layout.sorted(), self.kernel.run(access, ty.shape));
        let (length, mut fields) = (sorted.run(longest), Vec::new());
        if length * ty.dtype.bits() < 8 && longest > 1 {
            return self.out_of_runs(layout, [2, 4], |this, bytes| this.load(access, ty, bytes, pinned));
        }
        for run in self.runs(access, ty.shape, &sorted, length, false)? {
            let (op, arguments) = (Op::LoadGlobal(run.global), run.arguments(&[]));
            let words = if pinned { self.b.effect(op, &arguments) } else { self.b.pure_many(op, &arguments) };
            fields.extend(Field::all(&words, ty.dtype.bits(), length as usize));
        }
        Ok(Held::new(&sorted, &fields).at(&layout.registers))
    }

    pub(super) fn load_pinned(&mut self, value: Value, access: &Access) -> Result<()> {
        let layout = &self.plan.homes[&value];
        self.b.touch(Touch { memory: Memory::Global(access.view), writes: false });
        let fields = self.load(access, self.kernel[value].ty, layout, true)?;
        self.bind(value, layout, &fields);
        Ok(())
    }

    pub(super) fn store(&mut self, value: Value, access: &Access, tile: Value) -> Result<()> {
        let longest = self.kernel.run(access, self.kernel.shape(tile));
        self.write(value, access, tile, longest, Op::StoreGlobal)
    }

    pub(super) fn atomic(&mut self, value: Value, op: Atomic, access: &Access, tile: Value) -> Result<()> {
        let dtype = self.kernel.dtype(tile);
        self.write(value, access, tile, 1, |global| Op::Atomic(op, global, dtype))
    }

    pub(super) fn prefetch(&mut self, access: &Access, shape: Shape) -> Result<()> {
        for run in self.runs(access, shape, &Layout::blocked(shape, 1, self.thread_bits()), 1, true)? {
            self.b.effect(Op::Prefetch(run.global), &run.arguments(&[]));
        }
        Ok(())
    }

    fn write(
        &mut self,
        value: Value,
        access: &Access,
        tile: Value,
        longest: u32,
        op: impl Fn(Global) -> Op,
    ) -> Result<()> {
        let (Type { dtype, shape }, layout) = (self.kernel[tile].ty, self.plan.operands[&value].sorted());
        // Pairs of 16-bit elements form in the order asked for, so ask in the order of memory.
        let (fields, length) = (self.pull(tile, &layout)?, layout.run(longest));
        let runs = self.runs(access, shape, &layout, length, true)?;
        self.b.touch(Touch { memory: Memory::Global(access.view), writes: true });
        for (run, fields) in runs.iter().zip(fields.chunks(length as usize)) {
            let words = self.b.pack(fields, dtype.bits());
            self.b.effect(op(run.global), &run.arguments(&words));
        }
        Ok(())
    }

    /// One thread counts for the block. The barrier before it and the one in the broadcast extend its order to all.
    pub(super) fn arrive(&mut self, value: Value, access: &Access, blocks: Value) -> Result<()> {
        let (layout, blocks) = (self.scalar_layout(), self.scalar(blocks)?);
        let last = self.b.with(Binary::Sub, blocks, 1);
        let Run { address, guard, .. } = self.runs(access, SCALAR, &layout, 1, true)?.remove(0);
        let (ticket, nothing) = (self.b.variable(), self.b.constant(u32::MAX));
        self.b.set(ticket, nothing);
        self.b.effect(self.barrier(), &[]);
        self.only_if(guard.expect("all threads but one stay out"), |this| {
            let old = this.b.effect(Op::AtomicCount, &[address, last])[0];
            this.b.set(ticket, old);
            Ok(())
        })?;
        let own = Held::new(&layout, &whole([self.b.get(ticket)]));
        let ticket = words(&self.exchange(Type { dtype: DType::I32, shape: SCALAR }, &own, &layout)?[0])[0];
        let is_last = self.b.compare(Compare::Eq, ticket, last);
        self.bind(value, &layout, &whole([is_last]));
        Ok(())
    }
}
