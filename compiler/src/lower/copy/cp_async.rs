//! Copies by `cp.async`, in which every thread of a role takes part.

use crate::error::Result;
use crate::ir::Binary;
use crate::layout::Layout;
use crate::lower::Lowerer;
use crate::lower::shared::Transfer;
use crate::plan::StagedTile;
use crate::thread::{Op, Reg};

impl Lowerer<'_> {
    pub(super) fn copy_async(&mut self, tile: &StagedTile, slot: Reg, offset: u32) -> Result<()> {
        let length = self.kernel.run(&tile.access, tile.layout.shape);
        let layout = match tile.layout.swizzle {
            0 => Layout::by_warps(tile.layout.shape, length, self.thread_bits()),
            _ => self.copy_layout(tile, length),
        };
        let sources = self.runs(&tile.access, tile.layout.shape, &layout, length, false)?;
        let targets = self.vector_transfers(&tile.layout, &layout, length)?;
        self.once(&layout, |this| {
            for (source, Transfer { shared, address, .. }) in sources.iter().zip(targets) {
                let target = this.b.integer(Binary::Add, slot, address);
                let arguments = [&[target], &source.arguments(&[])[..]].concat();
                this.b.effect(Op::CopyAsync(source.global, shared.offset + offset), &arguments);
            }
            Ok(())
        })
    }
}
