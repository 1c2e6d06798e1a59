//! Copies through registers: for sm_75, and for rows that are aligned to under 4 bytes.

use crate::error::Result;
use crate::layout::Layout;
use crate::lower::pull::Held;
use crate::lower::{Field, Lowerer};
use crate::plan::StagedTile;
use crate::schedule::BufferId;
use crate::thread::{Reg, Variable};

/// What each thread gathers, in however many pieces, for one store.
const STORE_BITS: u32 = 128;

/// A tile on its way to a ring.
pub(in crate::lower) struct InRegisters {
    layout: Layout,
    variables: Vec<Variable>,
}

impl Lowerer<'_> {
    fn load_for_ring(&mut self, tile: &StagedTile) -> Result<(Layout, Vec<Field>)> {
        let layout = self.copy_layout(tile, STORE_BITS / tile.layout.bits);
        let fields = self.load(&tile.access, self.kernel[tile.load].ty, &layout, false)?;
        Ok((layout, fields))
    }

    pub(super) fn copy_through_registers(&mut self, tile: &StagedTile, slot: Reg, offset: u32) -> Result<()> {
        let (layout, fields) = self.load_for_ring(tile)?;
        self.write_shared(&tile.layout, &Held::new(&layout, &fields), slot, offset)
    }

    pub(super) fn copy_to_registers(&mut self, tile: &StagedTile, buffer: BufferId) -> Result<()> {
        let (layout, fields) = self.load_for_ring(tile)?;
        let mut variables = Vec::new();
        for word in self.b.pack(&fields, tile.layout.bits) {
            let variable = self.b.variable();
            self.b.set(variable, word);
            variables.push(variable);
        }
        self.in_registers.insert(buffer, InRegisters { layout, variables });
        Ok(())
    }

    pub(in crate::lower) fn store_to_ring(&mut self, from: BufferId, to: BufferId) -> Result<()> {
        let tile = self.tile_of(to);
        let (ring, offset) = self.place_in_ring(to);
        let InRegisters { layout, variables } = &self.in_registers[&from];
        let words: Vec<Reg> = variables.iter().map(|&variable| self.b.get(variable)).collect();
        let held = Held::new(layout, &Field::all(&words, tile.layout.bits, layout.registers.len()));
        let slot = self.acquired(ring).address;
        self.write_shared(&tile.layout, &held, slot, offset)
    }
}
