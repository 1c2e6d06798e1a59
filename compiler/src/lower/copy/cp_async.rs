//! Copies by `cp.async`, in which every thread of a role takes part.

use crate::error::Result;
use crate::ir::{Binary, Compare, Position};
use crate::layout::Layout;
use crate::lower::Lowerer;
use crate::lower::shared::Transfer;
use crate::plan::StagedTile;
use crate::thread::{Op, Reg, Statement};

impl Lowerer<'_> {
    pub(super) fn copy_async(&mut self, tile: &StagedTile, slot: Reg, offset: u32) -> Result<()> {
        let Some(length) = tile.tested_run else {
            return self.copy_runs(tile, self.kernel.run(&tile.access, tile.layout.shape), slot, offset);
        };
        let first = self.scalar(tile.access.at[1].value())?;
        let rest = self.b.with(Binary::And, first, length - 1);
        let is_aligned = self.b.compare_with(Compare::Eq, rest, 0);
        let aligned = self.scope(|this| this.copy_runs(tile, length, slot, offset))?;
        // Hoisted, the many addresses of the rare case would hold registers throughout the loop.
        let hoist_to = self.b.hoist_to.take();
        let unaligned = self.scope(|this| this.copy_through_registers(tile, slot, offset))?;
        self.b.hoist_to = hoist_to;
        self.b.push(Statement::If(is_aligned, [aligned, unaligned]));
        Ok(())
    }

    fn copy_runs(&mut self, tile: &StagedTile, length: u32, slot: Reg, offset: u32) -> Result<()> {
        let [rows, cols] = tile.layout.shape;
        if !self.kernel.is_span(tile.load) {
            // Indices are computed in this layout, and a repeat or a join of them takes its coordinates bit by bit.
            let has_indices = tile.access.at.iter().any(|at| matches!(at, Position::Each(_)));
            let layout = Some(Layout::by_warps([rows, cols], length, self.thread_bits()))
                .filter(|own| tile.layout.swizzle == 0 && (!has_indices || own.shares_no_bits()))
                .unwrap_or_else(|| self.copy_layout(tile, length));
            return self.copy_in(tile, &layout, length, (slot, offset));
        }
        // A span has an odd number of runs. In pieces of a power of two, neighbouring lanes still read neighbours.
        for width in (0..u32::BITS).map(|bit| 1 << bit).filter(|width| cols & width != 0) {
            let mut layout = Layout::blocked([rows, width], length, self.thread_bits());
            layout.registers.iter_mut().for_each(|[_, col]| *col += cols & !(2 * width - 1));
            self.copy_in(tile, &layout, length, (slot, offset))?;
        }
        Ok(())
    }

    fn copy_in(&mut self, tile: &StagedTile, layout: &Layout, length: u32, (slot, offset): (Reg, u32)) -> Result<()> {
        let sources = self.runs(&tile.access, tile.layout.shape, layout, length, false)?;
        let targets = self.vector_transfers(&tile.layout, layout, length)?;
        self.once(layout, |this| {
            for (source, Transfer { shared, address, .. }) in sources.iter().zip(targets) {
                let target = this.b.integer(Binary::Add, slot, address);
                let arguments = [&[target], &source.arguments(&[])[..]].concat();
                this.b.effect(Op::CopyAsync(source.global, shared.offset + offset), &arguments);
            }
            Ok(())
        })
    }
}
