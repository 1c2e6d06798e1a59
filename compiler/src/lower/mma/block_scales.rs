//! The scales of a block-scaled `mma.sync`. An instruction reads them from some bytes of a register in some lanes of
//! each four, so one load serves several.

use super::Form;
use crate::error::Result;
use crate::layout::Scaling;
use crate::lower::{Field, Lowerer};
use crate::thread::Reg;

/// A register, and the constants that say which of its bytes and of its lanes count.
pub(super) type Selected = [Reg; 3];

impl Lowerer<'_> {
    /// For the step at column `k`: one for each block of tokens, and one for each panel.
    pub(super) fn block_scales(&mut self, Form { dot, plan, .. }: Form, k: u32) -> Result<[Vec<Selected>; 2]> {
        let mut sides = [Vec::new(), Vec::new()];
        let (Scaling::InMma(group), Some(a), Some(b)) = (plan.scaling, dot.a_scales, dot.b_scales) else {
            return Ok(sides);
        };
        for ((side, (layout, served)), (scales, operand)) in
            sides.iter_mut().zip(plan.block_scales(k, group)).zip([(a, dot.a), (b, dot.b)])
        {
            let bytes = self.pull(scales, &layout.coarsened(self.kernel.shape(operand), self.kernel.shape(scales)))?;
            for bytes in bytes.chunks((plan.step() / group) as usize) {
                let (Field { word, slot }, count) = (bytes[0], bytes.len() as u32);
                let in_place = slot % count == 0 && (slot..).zip(bytes).all(|(slot, own)| *own == Field { word, slot });
                let (word, byte) = if in_place { (word, slot) } else { (self.b.pack(bytes, 8)[0], 0) };
                side.extend((0..served).map(|lanes| [word, self.b.constant(byte), self.b.constant(lanes)]));
            }
        }
        Ok(sides)
    }
}
