//! `mma.sync`: each warp multiplies fragments in its own registers.

use bittile_formats::DType;

use super::block_scales::Selected;
use super::promote::{FLOAT_ORIGIN, starts_as_float};
use super::{Form, Operands};
use crate::layout::Scaling;
use crate::lower::Lowerer;
use crate::plan::scales::takes_unit_scales;
use crate::thread::{Mma, Op, Reg};

const E8M0_ONE: u32 = 127;

impl Lowerer<'_> {
    pub(super) fn mma_sync_step(&mut self, form: Form, now: &Operands, running: Option<Vec<Reg>>) -> Vec<Reg> {
        let blocks = now.tokens.len() / 2;
        let start = self.b.constant(if starts_as_float(form) { FLOAT_ORIGIN } else { 0 });
        let mut sums = running.unwrap_or_else(|| vec![start; blocks * now.weights.len()]);
        for (block, tokens) in now.tokens.chunks(2).enumerate() {
            for (panel, weights) in now.weights.chunks(4).enumerate() {
                let scales = now.scales[0].get(block).map(|&tokens| [now.scales[1][panel], tokens]);
                self.mma(form, weights, tokens, &mut sums[4 * (panel * blocks + block)..][..4], scales);
            }
        }
        sums
    }

    /// 16 x 8 sums over 32 bytes of K. Turing has only halves and quarters of that instruction.
    pub(super) fn mma(&mut self, form: Form, a: &[Reg], b: &[Reg], sums: &mut [Reg], scales: Option<[Selected; 2]>) {
        let (k, operands) = (form.plan.step(), form.operands);
        let (kind, scales) = match (form.plan.scaling, form.dot.b_scales) {
            (Scaling::InMma(group), Some(of)) => (Some((self.kernel.dtype(of), k / group)), scales),
            _ if takes_unit_scales(self.kernel.target, operands[0]) => {
                (Some((DType::E8m0, 1)), Some([[E8M0_ONE, 0, 0].map(|value| self.b.constant(value)); 2]))
            }
            _ => (None, None),
        };
        let mut issue = |shape, a: &[Reg], b: &[Reg], sums: &mut [Reg]| {
            let arguments = [a, b, sums, scales.as_ref().map_or(&[], |scales| scales.as_flattened())].concat();
            let mma = Mma { shape, operands, scales: kind, transposed: [false; 2] };
            sums.copy_from_slice(&self.b.effect(Op::Mma(mma), &arguments));
        };
        if self.kernel.target.architecture().full_mma {
            return issue([16, 8, k], a, b, sums);
        }
        for (a, b) in a.chunks(2).zip(b.chunks(1)) {
            if operands[0].is_float() {
                issue([16, 8, k / 2], a, b, sums);
            } else {
                a.chunks(1).zip(sums.chunks_mut(2)).for_each(|(a, sums)| issue([8, 8, k / 2], a, b, sums));
            }
        }
    }
}
