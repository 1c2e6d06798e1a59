//! `wgmma`: a warpgroup multiplies weights in its registers by tokens in shared memory, asynchronously.

use super::Operands;
use crate::ir::Binary;
use crate::layout::{Coord, MMA_COLUMNS, WARPGROUP_WARPS};
use crate::lower::Lowerer;
use crate::schedule::{BufferId, DotId, Token};
use crate::thread::{Mma, Op, Reg};

/// A descriptor keeps this many bits of an address, and counts in units of 16 bytes.
const ADDRESS_BITS: u32 = 18;
const UNIT_BYTES: u32 = 16;
/// Where the leading offset lies in its low word, and the swizzle in its high word.
const LEADING_OFFSET_AT: u32 = 16;
const SWIZZLE_AT: u32 = 30;

impl Lowerer<'_> {
    /// Starts one step, and gives the registers that will hold the sums.
    pub(super) fn wgmma_step(&mut self, id: DotId, now: &Operands, k: u32, run: Option<Vec<Reg>>) -> Vec<Reg> {
        let (form, declared) = (self.form(id), &self.schedule[id]);
        let starts_run = k.is_multiple_of(declared.run.unwrap_or(declared.depth));
        let accumulates = run.is_some();
        let (rows, words) = (self.part(id).rows(), self.part(id).sum_words() as usize);
        let mut run = run.unwrap_or_else(|| self.multiplying(id).scratch.get(..words).unwrap_or_default().to_vec());
        let tokens = declared.direct.expect("`wgmma` reads its tokens from a ring");
        let is_transposed = self.kernel.untransposed(form.dot.a).1;
        let descriptor = self.descriptor(tokens, [rows.start, k], is_transposed);

        // The fence covers the registers that other instructions have written since the last step.
        let written = [&now.weights[..], if starts_run { &run } else { &[] }].concat();
        let mut weights = self.b.effect(Op::WgmmaFence(written.len() as u32), &written);
        if starts_run {
            run = weights.split_off(now.weights.len());
        }
        let rows = rows.end - rows.start;
        let shape = [WARPGROUP_WARPS * MMA_COLUMNS, rows, form.plan.step()];
        let mma = Mma { shape, operands: form.operands, scales: None, transposed: [false, is_transposed] };
        let mut earlier = run.chunks(rows as usize / 2);
        let mut sums = Vec::new();
        for weights in weights.chunks(4) {
            let arguments = [weights, &descriptor, earlier.next().unwrap_or_default()].concat();
            sums.extend(self.b.effect(Op::Wgmma { mma, accumulates }, &arguments));
        }
        sums
    }

    /// The two halves of the descriptor of a buffer, from a row of the operand and a column of K on.
    fn descriptor(&mut self, buffer: BufferId, first: Coord, is_transposed: bool) -> [Reg; 2] {
        let layout = self.tile_of(buffer).layout;
        let (first, leading) = layout.for_descriptor(first, is_transposed);
        let (slot, offset) = self.open_buffer(buffer);
        let in_block = self.b.with(Binary::And, slot, (1 << ADDRESS_BITS) - 1);
        let start = self.b.with(Binary::ShrUnsigned, in_block, UNIT_BYTES.ilog2());
        let low = (offset + first) / UNIT_BYTES + ((leading / UNIT_BYTES) << LEADING_OFFSET_AT);
        // The stride is that of 8 rows.
        let stride = 8 * layout.swizzle / UNIT_BYTES;
        // 1, 2 and 3 stand for 128, 64 and 32 bytes.
        let swizzle = 8 - layout.swizzle.ilog2();
        [self.b.with(Binary::Add, start, low), self.b.constant(stride | swizzle << SWIZZLE_AT)]
    }

    pub(in crate::lower) fn commit_mmas(&mut self, id: DotId, token: Token) {
        self.multiplying(id).committed = Some(token);
        self.emit(Op::WgmmaCommit);
    }

    /// The sums pass through the last wait, so that nothing reads them earlier.
    pub(in crate::lower) fn wait_mmas(&mut self, id: DotId, token: Token) {
        let state = self.multiplying(id);
        let pending = state.committed.map_or(0, |latest| latest.0 - token.0);
        match state.run.take_if(|_| pending == 0) {
            Some(sums) => {
                let sums = self.b.effect(Op::WgmmaWait { pending, registers: sums.len() as u32 }, &sums);
                self.multiplying(id).run = Some(sums);
            }
            None => self.emit(Op::WgmmaWait { pending, registers: 0 }),
        }
    }
}
