//! The tokens' zero points: `(a - zero) . b` is `a . b` less `zero` times the sum of each column of `b`.

use crate::error::Result;
use crate::ir::{Binary, Value};
use crate::lower::Lowerer;
use crate::lower::fields::{whole, words};
use crate::schedule::DotId;
use crate::thread::{Builder, Conversion, Op, Reg};

impl Lowerer<'_> {
    /// A product with a column of ones gives each output's sum of weights, which the tokens' zero points multiply.
    pub(in crate::lower) fn sum_weights(&mut self, id: DotId, k: u32) {
        let form = self.form(id);
        let zero = self.b.constant(0);
        let ones = self.b.constant(u32::MAX / ((1 << form.operands[1].bits()) - 1));
        let state = self.multiplying(id);
        let weights = state.fetched[&(state.part, k)].weights.clone();
        let mut sums = state.weight_sums.take().unwrap_or_else(|| vec![zero; weights.len()]);
        for (weights, sums) in weights.chunks(4).zip(sums.chunks_mut(4)) {
            self.mma(form, weights, &[ones; 2], sums, None);
        }
        self.set_weight_sums(id, sums);
    }

    pub(in crate::lower) fn set_weight_sums(&mut self, id: DotId, sums: Vec<Reg>) {
        self.multiplying(id).weight_sums = Some(sums);
    }

    /// The value that the sums of the weights become, if the dot hands them on.
    fn weight_totals(&self, id: DotId) -> Option<Value> {
        self.form(id).dot.b_sums?;
        self.results_of(self.schedule[id].value).pop()
    }

    pub(super) fn begin_weight_totals(&mut self, id: DotId) -> Result<()> {
        if let Some((start, end)) = self.form(id).dot.b_sums.zip(self.weight_totals(id)) {
            self.multiplying(id).weight_totals = words(&self.pull(start, &self.plan.homes[&end])?);
        }
        Ok(())
    }

    /// Takes the sums of the weights since the last promotion.
    pub(super) fn add_to_weight_totals(&mut self, id: DotId) {
        let (form, b) = (self.form(id), &mut self.b);
        let state = self.dots.entry(id).or_default();
        let Some(sums) = state.weight_sums.take_if(|_| form.dot.b_sums.is_some()) else { return };
        // An instruction has each output's sum twice.
        for (output, (total, mut sum)) in state.weight_totals.iter_mut().zip(sums.into_iter().step_by(2)).enumerate() {
            if form.sum_type.is_float() {
                sum = b.pure(Op::Convert(Conversion::IntegerToFloat), &[sum]);
            }
            *total = match &state.scales.outputs {
                Some(scales) => b.pure(Op::Fma, &[sum, scales[output], *total]),
                None => b.arithmetic(Binary::Add, form.sum_type, *total, sum),
            };
        }
    }

    pub(super) fn end_weight_totals(&mut self, id: DotId) {
        let Some(end) = self.weight_totals(id) else { return };
        self.add_to_weight_totals(id);
        let totals = whole(std::mem::take(&mut self.multiplying(id).weight_totals));
        self.bind(end, &self.plan.homes[&end], &totals);
    }
}

impl Builder {
    /// `sum - zero * weights` in f32, for any `zero`. The part of it within a byte's range, which may cancel the sum,
    /// is taken off exactly. The rest could overflow an integer.
    pub(super) fn less_zero_point(&mut self, sum: Reg, zero: Reg, weights: Reg) -> Reg {
        let raised = self.with(Binary::Max, zero, -256i32 as u32);
        let near = self.with(Binary::Min, raised, 256);
        let (excess, far) = (self.integer(Binary::Mul, near, weights), self.integer(Binary::Sub, near, zero));
        let exact = self.integer(Binary::Sub, sum, excess);
        let floats =
            [far, weights, exact].map(|integer| self.pure(Op::Convert(Conversion::IntegerToFloat), &[integer]));
        self.pure(Op::Fma, &floats)
    }
}
