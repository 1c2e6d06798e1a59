//! The feeder's work: weights decoded into tensor memory, and block scales written as chunks.

use super::panel_offset;
use crate::error::Result;
use crate::ir::Binary;
use crate::layout::{CHUNK_BYTES, CHUNK_GROUPS, LANE_BITS, Layout, MMA_COLUMNS, MmaPlan, ScaleChunks, power_of_two_in};
use crate::lower::mma::Form;
use crate::lower::{Field, Lowerer};
use crate::schedule::DotId;
use crate::thread::{Op, Reg, Shared, Tensor, Width};

/// The registers of decoded weights that a thread holds at once.
const WORDS_AT_ONCE: u32 = 16;
/// An A fragment is four registers, and one step takes eight columns.
const FRAGMENT_WORDS: usize = 4;
const E8M0_ONES: u32 = 0x7f7f_7f7f;

impl Lowerer<'_> {
    pub(super) fn store_weights(&mut self, id: DotId) -> Result<()> {
        let form = self.form(id);
        let warp_bits = (self.thread_bits() - LANE_BITS) as u32;
        let plan = MmaPlan { warps: [1, 1 << warp_bits, 1], warp_bits, ..form.plan.clone() };
        let slot = self.acquired(self.schedule.ring_of(self.schedule.tensor_dot(id).weights)).address;
        let lanes = self.own_lanes(slot);

        let (step, depth) = (plan.step(), plan.depth());
        let steps = power_of_two_in(depth / step).min((WORDS_AT_ONCE / plan.weight_words()).next_power_of_two());
        for first in (0..depth).step_by((steps * step) as usize) {
            let mut by_step = Vec::new();
            for k in (first..first + steps * step).step_by(step as usize) {
                let weights = self.pull(form.dot.b, &plan.weights(k))?;
                by_step.push(self.b.pack(&weights, form.operands[0].bits()));
            }
            // A tile of one panel fills both halves of a warp's lanes, unless another warp has the second.
            let twice = (plan.size[1] == MMA_COLUMNS && warp_bits == 2).then_some((0, MMA_COLUMNS));
            for (panel, n) in plan.panels().into_iter().enumerate().chain(twice) {
                let words = by_step.iter().flat_map(|words| &words[panel * FRAGMENT_WORDS..][..FRAGMENT_WORDS]);
                let arguments: Vec<Reg> = [&lanes].into_iter().chain(words).copied().collect();
                let offset = panel_offset(n, depth / plan.per_word) + first / plan.per_word;
                self.tensor(Tensor::Store { words: arguments.len() as u32 - 1, offset }, &arguments);
            }
        }
        Ok(())
    }

    /// A side that has no scales gets ones.
    pub(super) fn store_scales(&mut self, id: DotId) -> Result<()> {
        let (Form { dot, plan, .. }, buffers) = (self.form(id), self.schedule.tensor_dot(id).block_scales);
        let (Some(chunks), Some([buffer, _])) = (self.tensor_dot(id).footprint.scales, buffers) else {
            unreachable!("only block scales are stored")
        };
        let slot = self.acquired(self.schedule.ring_of(buffer)).address;
        for (side, scales) in [dot.a_scales.filter(|_| !plan.scales_weights), dot.b_scales].into_iter().enumerate() {
            let layout = chunks.layout(side, self.thread_bits());
            let (own, size) = match side {
                0 => (layout.clone(), [chunks.rows[0], chunks.groups]),
                _ => (layout.map(|[row, group]| [group, row % plan.size[1]]), [chunks.groups, plan.size[1]]),
            };
            self.once(&layout, |this| {
                let count = layout.registers.len();
                let bytes = match scales {
                    Some(scales) => this.pull(scales, &own.coarsened(size, this.kernel.shape(scales)))?,
                    None => Field::all(&vec![this.b.constant(E8M0_ONES); count], 8, count),
                };
                this.write_chunks(slot, chunks, side, &layout, &bytes);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn write_chunks(&mut self, slot: Reg, chunks: ScaleChunks, side: usize, layout: &Layout, bytes: &[Field]) {
        let bases: Vec<u32> = layout.threads.iter().map(|&basis| chunks.byte(side, basis)).collect();
        let own = self.thread_sum(&bases);
        let address = self.b.integer(Binary::Add, slot, own);
        let places: Vec<(u32, Field)> =
            layout.registers.iter().map(|&at| chunks.byte(side, at)).zip(bytes.iter().copied()).collect();
        let word = |row: &[(u32, Field)]| {
            let fields: Vec<Field> = row.iter().map(|(_, field)| *field).collect();
            (row[0].0, self.b.pack(&fields, 8)[0])
        };
        let words: Vec<(u32, Reg)> =
            places.chunk_by(|a, b| a.0 / CHUNK_GROUPS == b.0 / CHUNK_GROUPS).map(word).collect();
        let widest = bases.iter().fold(16, |widest, &base| power_of_two_in(base).min(widest));
        let mut rest = &words[..];
        while let [(first, _), ..] = *rest {
            let fills = |bytes: &u32| {
                let is_run = (first..first + bytes).step_by(4).eq(rest.iter().take(*bytes as usize / 4).map(|w| w.0));
                *bytes <= widest && first.is_multiple_of(*bytes) && is_run
            };
            let bytes = [16, 8].into_iter().find(fills).unwrap_or(4);
            let (run, later) = rest.split_at(bytes as usize / 4);
            let arguments: Vec<Reg> = [address].into_iter().chain(run.iter().map(|(_, word)| *word)).collect();
            let offset = chunks.first(side) * CHUNK_BYTES + first;
            self.b.effect(Op::StoreShared(Shared { width: Width::Bytes(bytes), offset }), &arguments);
            rest = later;
        }
    }
}
