//! Takes sums out of tensor memory. They arrive in the layout that `mma.sync` leaves them in.

use super::panel_offset;
use crate::error::Result;
use crate::ir::{self, Binary, Compare};
use crate::layout::{MMA_ROWS, Part, WEIGHT_SUM_COLUMNS};
use crate::lower::Lowerer;
use crate::schedule::DotId;
use crate::thread::{Reg, Tensor};

/// The most blocks of tokens that one instruction loads. It needs their registers in a row.
const MOST_BLOCKS: usize = 8;

impl Lowerer<'_> {
    pub(super) fn load_sums(&mut self, id: DotId) -> Result<()> {
        let (dot, part) = (self.tensor_dot(id), self.part(id));
        let Some(index) = dot.held else {
            let sums = self.sums_in_slot(id, &part);
            self.set_run(id, sums);
            if let Some(sums) = self.weight_sums_in_slot(id) {
                self.set_weight_sums(id, sums);
            }
            return Ok(());
        };
        let kernel = self.kernel;
        let ir::Op::For { bounds: [start, end, _], ref initial, .. } = kernel[dot.owner].op else {
            unreachable!("only loops hold sums")
        };
        let (from_zero, dtype) = (kernel[initial[index]].op == ir::Op::Constant(0), kernel.dtype(initial[index]));
        // A loop of no trips leaves the slot as it was.
        let has_trips = if kernel[start].facts.high < kernel[end].facts.low {
            self.b.constant(1)
        } else {
            let [start, end, _] = self.bounds(dot.owner)?;
            self.b.compare(Compare::Lt, start, end)
        };
        self.only_if(has_trips, |this| {
            let sums = this.sums_in_slot(id, &part);
            for (variable, mut sum) in this.carrier(dot.owner, index).into_iter().zip(sums) {
                if !from_zero {
                    let initial = this.b.get(variable);
                    sum = this.b.arithmetic(Binary::Add, dtype, initial, sum);
                }
                this.b.set(variable, sum);
            }
            if let Some((index, sums)) = dot.held_weight_sums.zip(this.weight_sums_in_slot(id)) {
                // They start from zero, and a load has each twice.
                for (variable, sum) in this.carrier(dot.owner, index).into_iter().zip(sums.into_iter().step_by(2)) {
                    this.b.set(variable, sum);
                }
            }
            Ok(())
        })?;
        self.take_results(dot.owner);
        Ok(())
    }

    /// Four for each panel, as an `mma.sync` with ones leaves them.
    fn weight_sums_in_slot(&mut self, id: DotId) -> Option<Vec<Reg>> {
        let first = self.tensor_dot(id).footprint.weight_sums?;
        let slot = self.open_buffer(self.schedule[id].accumulator).0;
        let lanes = self.own_lanes(slot);
        let offsets = self.form(id).plan.panels().into_iter().map(|n| first + panel_offset(n, WEIGHT_SUM_COLUMNS));
        Some(offsets.flat_map(|offset| self.tensor(Tensor::Load { words: 4, offset }, &[lanes])).collect())
    }

    fn sums_in_slot(&mut self, id: DotId, part: &Part) -> Vec<Reg> {
        let plan = self.form(id).plan;
        let slot = self.open_buffer(self.schedule[id].accumulator).0;
        let lanes = self.own_lanes(slot);
        let mut sums = Vec::new();
        for &n in &plan.panels()[part.panels.clone()] {
            let mut block = part.blocks.start;
            while block < part.blocks.end {
                let blocks = 1 << (part.blocks.end - block).min(MOST_BLOCKS).ilog2();
                let offset = panel_offset(n, plan.size[0]) + block as u32 * MMA_ROWS;
                sums.extend(self.tensor(Tensor::Load { words: 4 * blocks as u32, offset }, &[lanes]));
                block += blocks;
            }
        }
        sums
    }
}
