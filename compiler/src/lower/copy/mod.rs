//! Copies from global memory to a ring, by each engine.

mod cp_async;
mod plain;
mod planes;
mod tma;

pub(super) use self::plain::InRegisters;
use super::Lowerer;
use crate::error::Result;
use crate::layout::Layout;
use crate::pins::Engine;
use crate::plan::StagedTile;
use crate::schedule::BufferId;

impl<'k> Lowerer<'k> {
    pub(super) fn tile_of(&self, buffer: BufferId) -> &'k StagedTile {
        let source =
            self.schedule[buffer].source.and_then(|source| self.plan.staged_with_lead(source.load, source.lead));
        source.expect("the buffer holds a staged load")
    }

    pub(super) fn copy(&mut self, buffer: BufferId) -> Result<()> {
        self.copying = Some(buffer);
        self.start_copy(buffer)?;
        self.copying = None;
        Ok(())
    }

    fn start_copy(&mut self, buffer: BufferId) -> Result<()> {
        let tile = self.tile_of(buffer);
        if self.schedule[buffer].ring.is_none() {
            return self.copy_to_registers(tile, buffer);
        }
        let (ring, offset) = self.place_in_ring(buffer);
        let slot = self.acquired(ring);
        match tile.engine {
            Engine::Plain => self.copy_through_registers(tile, slot.address, offset),
            Engine::CpAsync => self.copy_async(tile, slot.address, offset),
            Engine::Tma => match tile.planes {
                Some(planes) => self.copy_planes(tile, planes, slot, offset),
                None => self.copy_tensor(tile, slot, offset),
            },
        }
    }

    /// Runs of `length` elements, with neighbouring threads side by side.
    fn copy_layout(&self, tile: &StagedTile, length: u32) -> Layout {
        Layout::blocked(tile.layout.shape, length, self.thread_bits())
    }
}
