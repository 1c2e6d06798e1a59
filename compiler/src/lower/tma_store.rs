//! Stores by TMA: all threads lay the tile out in scratch space, and one starts the copies from there.

use super::Lowerer;
use super::launch::formula;
use super::pull::Held;
use crate::error::Result;
use crate::ir::{Access, Binary, Compare, Value};
use crate::launch::{Parameter, TensorMap};
use crate::layout::{Coord, SharedLayout};
use crate::thread::{Memory, Op, Touch};

impl Lowerer<'_> {
    /// A tile that scratch space cannot hold goes in rounds of rows, each of which waits until TMA has read the last.
    pub(super) fn store_by_tma(&mut self, value: Value, access: &Access, tile: Value) -> Result<()> {
        let ([height, width], bits) = (self.kernel.shape(tile), self.kernel.dtype(tile).bits());
        let home = self.plan.homes.get(&tile).filter(|home| home.partial == 0);
        let layout = home.unwrap_or(&self.plan.operands[&value]);
        let held = Held::new(layout, &self.pull(tile, layout)?);
        let rows = self.rows_per_round([layout; 2], width * bits / 8, u32::MAX);

        for first in (0..height).step_by(rows as usize) {
            let part = SharedLayout::swizzled([rows.min(height - first), width], bits);
            let (base, start) = (self.b.pure(Op::SharedBase, &[]), self.scratch_start);
            self.reserve_scratch(part.bytes())?;

            let is_in_round = |coord: &Coord| (first..first + rows).contains(&coord[0]);
            let own: Vec<Coord> = layout.registers.iter().copied().filter(is_in_round).collect();
            let in_part = layout.with_registers(own.iter().map(|[row, col]| [row - first, *col]).collect());
            self.b.touch(Touch { memory: Memory::Shared(start..start + part.bytes()), writes: true });
            self.write_shared(&part, &Held::new(&in_part, &held.at(&own)), base, start)?;
            self.emit(Op::ProxyFence);
            self.emit(self.barrier());
            self.elected(|this| this.start_stores(access, &part, first))?;
        }
        Ok(())
    }

    /// One copy for each block of columns of the `part` in scratch space, which starts at the tile's row `first`.
    fn start_stores(&mut self, access: &Access, part: &SharedLayout, first: u32) -> Result<()> {
        let (kernel, length) = (self.kernel, part.swizzle * 8 / part.bits);
        let view = &kernel[access.view];
        let parameter = self.parameter_index(Parameter::TensorMap(TensorMap {
            address: view.address,
            element_bytes: part.bits / 8,
            dims: vec![formula(kernel, view.cols)?, formula(kernel, view.rows)?],
            strides: vec![formula(kernel, view.stride_bytes)?],
            tile: vec![length, part.shape[0]],
            swizzle_bytes: part.swizzle,
        }));
        let (row, col) = (self.scalar(access.at[0].value())?, self.scalar(access.at[1].value())?);
        let (rows, cols) = (self.scalar(view.rows)?, self.scalar(view.cols)?);
        let (row, base) = (self.b.with(Binary::Add, row, first), self.b.pure(Op::SharedBase, &[]));
        if first == 0 {
            // Copies to the same place would land in no particular order.
            self.emit(Op::WaitStores { only_reads: false });
        }
        for block in (0..part.shape[1]).step_by(length as usize) {
            let col = self.b.with(Binary::Add, col, block);
            let source = self.b.with(Binary::Add, base, self.scratch_start + part.linear([0, block]));
            // The map of an empty view describes other memory, and a start that has wrapped is negative.
            let [down, across] = [(row, rows), (col, cols)].map(|(at, end)| self.b.compare(Compare::Below, at, end));
            let is_inside = self.b.integer(Binary::And, down, across);
            self.only_if(is_inside, |this| {
                this.b.effect(Op::StoreTensor { parameter }, &[source, col, row]);
                Ok(())
            })?;
        }
        self.emit(Op::CommitStores);
        Ok(())
    }
}
