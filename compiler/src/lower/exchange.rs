//! Moves a tile from one layout to another through scratch space in shared memory, adding up partial sums.

use super::fields::{whole, words};
use super::pull::Held;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Type};
use crate::layout::{Coord, Layout, SharedLayout};
use crate::thread::{Memory, Op, Shared, Touch};

/// Scratch space that a conversion may add to what the kernel has anyway. Larger tiles go in several rounds.
const SCRATCH_BYTES: u32 = 32 * 1024;

impl Lowerer<'_> {
    pub(super) fn convert(&mut self, ty: Type, from: &Held, to: &Layout) -> Result<Vec<Field>> {
        if let Some(fields) = self.transposed_in_warps(from, to, ty.dtype.bits()) {
            return Ok(fields);
        }
        let parts = self.exchange(ty, from, to)?;
        Ok(self.combine(Binary::Add, ty, parts))
    }

    /// Combines the parts in their order.
    pub(super) fn combine(&mut self, op: Binary, ty: Type, parts: Vec<Vec<Field>>) -> Vec<Field> {
        let combine = |a: Vec<Field>, b: Vec<Field>| {
            whole(words(&a).into_iter().zip(words(&b)).map(|(a, b)| self.b.arithmetic(op, ty.dtype, a, b)))
        };
        parts.into_iter().reduce(combine).expect("a tile has at least one part")
    }

    /// Gives every partial version of `from` in the layout `to`. The versions lie below each other in the scratch.
    pub(super) fn exchange(&mut self, ty: Type, from: &Held, to: &Layout) -> Result<Vec<Vec<Field>>> {
        if self.schedule.issuer().is_some_and(|issuer| self.own_role() >= issuer) {
            return Err(self.error("`tcgen05` cannot take an operand that has to move between threads"));
        }
        // 4-bit elements travel as bytes, since neighbours may come from different threads.
        let (bits, [height, width]) = (ty.dtype.bits().max(8), ty.shape);
        let parts = 1 << from.layout.partial.count_ones();
        let rows = self.rows_per_round([&from.layout, to], parts * width * bits / 8, SCRATCH_BYTES).min(height);
        let tile = SharedLayout::swizzled([parts * rows, width], bits);
        let (base, start) = (self.b.pure(Op::SharedBase, &[]), self.scratch_start);
        self.reserve_scratch(tile.bytes())?;
        let touch = |writes| Touch { memory: Memory::Shared(start..start + tile.bytes()), writes };

        let mut writers = Layout { partial: 0, ..Layout::clone(&from.layout) };
        let partial_bits = (0..writers.threads.len()).filter(|bit| from.layout.partial >> bit & 1 == 1);
        partial_bits.enumerate().for_each(|(power, bit)| writers.threads[bit] = [rows << power, 0]);

        let (mut order, mut results) = (Vec::new(), vec![Vec::new(); parts as usize]);
        for first in (0..height).step_by(rows as usize) {
            let in_round = |layout: &Layout| -> Vec<Coord> {
                layout.registers.iter().copied().filter(|coord| (first..first + rows).contains(&coord[0])).collect()
            };
            let moved =
                |coords: &[Coord], down: u32| coords.iter().map(|[row, col]| [row - first + down, *col]).collect();
            let (written, read) = (in_round(&from.layout), in_round(to));
            if read.is_empty() {
                continue;
            }
            let mut fields = from.at(&written);
            if ty.dtype.bits() < bits {
                fields = whole(fields.into_iter().map(|field| self.b.extract(field, ty.dtype.bits())));
            }
            self.b.touch(touch(true));
            self.write_shared(&tile, &Held::new(&writers.with_registers(moved(&written, 0)), &fields), base, start)?;
            self.b.touch(touch(false));
            for (part, result) in (0..).zip(&mut results) {
                let fields =
                    self.read_shared(&tile, &to.with_registers(moved(&read, part * rows)), |this, shared, address| {
                        let address = this.b.integer(Binary::Add, base, address);
                        this.b.effect(Op::LoadShared(Shared { offset: shared.offset + start, ..shared }), &[address])
                    })?;
                result.extend(
                    fields.into_iter().map(|field| Field { slot: field.slot * bits / ty.dtype.bits(), ..field }),
                );
            }
            order.extend(read);
        }
        let order = to.with_registers(order);
        Ok(results.iter().map(|fields| Held::new(&order, fields).at(&to.registers)).collect())
    }

    /// A round takes whole registers, so its rows are a multiple of what the threads of each layout span.
    pub(super) fn rows_per_round(&self, layouts: [&Layout; 2], bytes_per_row: u32, most_bytes: u32) -> u32 {
        let span = |layout: &Layout| (layout.threads.iter().map(|basis| basis[0]).sum::<u32>() + 1).next_power_of_two();
        let least = layouts.map(span).into_iter().fold(8, u32::max);
        let share = self.kernel.target.shared_bytes_per_block() / self.kernel.tiling.blocks as u32;
        let spare = share.saturating_sub(self.scratch_start + SharedLayout::ALIGN).min(most_bytes);
        (spare.max(self.shared_peak - self.scratch_start) / bytes_per_row / least).max(1) * least
    }

    /// Makes sure that there are `bytes` above the rings that are in use.
    pub(super) fn reserve_scratch(&mut self, bytes: u32) -> Result<()> {
        let (need, have) = (self.scratch_start.saturating_add(bytes), self.schedule.shared_limit);
        if need > have {
            let message =
                format!("moving this tile between threads needs {need} bytes of shared memory, and a block has {have}");
            return Err(self.error(message).help("use a smaller tile or fewer stages"));
        }
        self.shared_peak = self.shared_peak.max(need);
        Ok(())
    }
}
