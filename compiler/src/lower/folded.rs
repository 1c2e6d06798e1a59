//! Folded MXFP4 weights to e5m2. A group's scale makes a table of the eight magnitudes, in which `prmt` looks up four
//! weights at once.

use bittile_formats::PackedLayout;

use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Value};
use crate::layout::Layout;
use crate::thread::{Op, Reg};

/// 0, 0.5, 1 and 1.5, and then 2, 3, 4 and 6, where 0.5 has the exponent field 0. Each comes with what one more in
/// that field adds to it.
const TABLE: [(u32, u32); 2] = [(0x0604_0000, 0x0404_0400), (0x0e0c_0a08, 0x0404_0404)];
/// The bits of a word that select from the table.
const MAGNITUDES: u32 = 0x7777_7777;

impl Lowerer<'_> {
    pub(super) fn decode_folded(
        &mut self,
        packing: &PackedLayout,
        packed: Value,
        scales: Value,
        layout: &Layout,
    ) -> Result<Vec<Field>> {
        let placement = packing.placement();
        let mut tables: Vec<[Reg; 2]> = Vec::new();
        for &[n, k] in &layout.registers {
            // Loaded alone, a byte needs no instruction to take it out of its word.
            let step = 8 * placement.slots();
            let scale = self.pull(scales, &layout.with_registers(vec![[n, k / step * step]]))?[0];
            let scale = self.b.extract(scale, 8);
            tables.push(TABLE.map(|(bytes, per_doubling)| {
                let raised = self.b.with(Binary::Mul, scale, per_doubling);
                self.b.with(Binary::Add, raised, bytes)
            }));
        }
        self.each_element(&placement, packed, layout, |b, index, source| {
            let (signs, first) = (source.register.pieces[0], source.register.pieces[1]);
            let (word, [low, high]) = (source.words[signs.word as usize], tables[index]);
            let selectors = b.with(Binary::And, source.words[first.word as usize], MAGNITUDES);
            let selectors = b.shift(selectors, first.shift);
            let (magnitudes, signed) = (b.pure(Op::PermuteBy, &[low, high, selectors]), b.shift(word, signs.shift));
            Field { word: b.mask_or(signed, signs.mask, magnitudes), slot: source.slot }
        })
    }
}
