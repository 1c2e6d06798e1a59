//! Converts and scales the sums of one run of K, and adds them to the accumulator.

use bittile_formats::DType;

use super::Form;
use crate::error::Result;
use crate::ir::{Binary, Value};
use crate::layout::{Layout, Scaling};
use crate::lower::Lowerer;
use crate::lower::fields::words;
use crate::pins::MmaKind;
use crate::schedule::DotId;
use crate::thread::{Conversion, Op, Reg};

/// 1.5 * 2^23. An integer sum that starts from these bits is, read as a float, this number plus the sum. Subtracting
/// it costs a quarter of a conversion on sm_80.
pub(super) const FLOAT_ORIGIN: u32 = 0x4b40_0000;
/// The longest sum of 8-bit products that stays within that float's mantissa.
const FLOAT_ORIGIN_RUN: u32 = 128;

/// What turns the sums of one run into their share of the result. Tokens have two entries per block, outputs two
/// per panel.
#[derive(Default)]
pub(super) struct RunScales {
    tokens: Option<Vec<Reg>>,
    pub outputs: Option<Vec<Reg>>,
    zeros: Option<Vec<Reg>>,
}

impl Lowerer<'_> {
    pub(in crate::lower) fn fetch_scales(&mut self, id: DotId, k: u32) -> Result<()> {
        let declared = &self.schedule[id];
        if declared.parts.is_some() {
            // Keeping a scale for the next part that needs it would take the registers that parts are meant to save.
            self.loading_anew(&declared.scales, |this| this.load_scales(id, k))
        } else {
            self.load_scales(id, k)
        }
    }

    fn load_scales(&mut self, id: DotId, k: u32) -> Result<()> {
        let (Form { dot, plan, .. }, own) = (self.form(id), self.part(id));
        let mut fetch = |part: Option<Value>, of: Value, layout: Layout, dtype: DType| -> Result<Option<Vec<Reg>>> {
            let Some(part) = part else { return Ok(None) };
            let fields = self.pull(part, &layout.coarsened(self.kernel.shape(of), self.kernel.shape(part)))?;
            Ok(Some(words(&self.cast(&fields, self.kernel.dtype(part), dtype))))
        };
        let scales = RunScales {
            tokens: fetch(dot.a_scales, dot.a, own.of_blocks(&plan.per_token(k)), DType::F32)?,
            outputs: fetch(
                dot.b_scales.filter(|_| !plan.scales_weights),
                dot.b,
                own.of_panels(&plan.per_output(k)),
                DType::F32,
            )?,
            zeros: fetch(dot.a_zeros, dot.a, own.of_blocks(&plan.per_token(k)), DType::I32)?,
        };
        self.multiplying(id).scales = scales;
        Ok(())
    }

    pub(in crate::lower) fn promote(&mut self, id: DotId) {
        let (form, own) = (self.form(id), self.part(id));
        let blocks = own.blocks.len();
        self.add_to_weight_totals(id);
        let (b, state) = (&mut self.b, self.dots.entry(id).or_default());
        let (scales, weight_sums) = (&state.scales, state.weight_sums.take());
        let run = state.run.take().expect("a run has at least one step");
        if form.plan.parts.is_some() {
            state.scratch.splice(..run.len().min(state.scratch.len()), run.iter().copied());
        }
        for (index, mut part) in run.into_iter().enumerate() {
            // Each instruction has four sums: two tokens by two outputs.
            let (panel, block) = (index / 4 / blocks, index / 4 % blocks);
            let sum = &mut state.accumulator[own.in_accumulator(panel, block) + index % 4];
            let token = 2 * block + index % 2;
            let output = 2 * panel + index / 2 % 2;
            if starts_as_float(form) {
                let origin = b.constant(FLOAT_ORIGIN);
                part = b.arithmetic(Binary::Sub, DType::F32, part, origin);
            } else if let (Some(zeros), Some(weight_sums)) = (&scales.zeros, &weight_sums) {
                part = b.less_zero_point(part, zeros[token], weight_sums[2 * output]);
            } else if form.sum_type.is_float() && !form.operands[0].is_float() {
                part = b.pure(Op::Convert(Conversion::IntegerToFloat), &[part]);
            }
            let factors = [scales.tokens.as_ref().map(|s| s[token]), scales.outputs.as_ref().map(|s| s[output])];
            *sum = match factors.into_iter().flatten().reduce(|x, y| b.arithmetic(Binary::Mul, DType::F32, x, y)) {
                Some(factor) => b.pure(Op::Fma, &[part, factor, *sum]),
                None => b.arithmetic(Binary::Add, form.sum_type, *sum, part),
            };
        }
    }
}

pub(super) fn starts_as_float(form: Form) -> bool {
    let short = matches!(form.plan.scaling, Scaling::PerRun(run) if run <= FLOAT_ORIGIN_RUN);
    let converts = form.sum_type.is_float() && !form.operands[0].is_float();
    // A caller's zero point may be any integer, so nothing bounds such sums.
    short && converts && form.plan.kind == MmaKind::Sync && form.dot.a_zeros.is_none()
}
