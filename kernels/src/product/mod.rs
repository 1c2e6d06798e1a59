//! One GEMM with its input stage: dense, grouped by expert, or gate and up together. Every layer is made of these.

mod fused;
mod launch;
mod load;
mod search;

use bittile::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};
use bittile::{Family, Tiling};
use bittile_formats::{Activation, DType};
pub(crate) use fused::{Fused, FusedOperands, Up};
pub(crate) use launch::{BuiltProduct, Extent, Operands};
pub use load::realistic_routing;
pub(crate) use load::{ExpertLoad, Load, most_tiles};
pub(crate) use search::ProductSearch;

use crate::call::arena::{aligned, contiguous};
use crate::device::experts::{ORDER, QUANTIZED_AT_ONCE, Rows, Slots, TILES, gate_up, grouped_gemm};
use crate::gemm::{Schedule, gemm};
use crate::input::{BySlot, InputStage};
use crate::weights::StackPlan;
use crate::{InputPlan, RowRange};

/// The tallest tile whose rows one block may quantize alone, after the others have finished.
const TALLEST_QUANTIZED_LAST: i32 = 16;

/// The up projection that goes with a gate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gated {
    pub up: StackPlan,
    /// Whether it needs an input of its own, because some expert quantizes or orders it unlike the gate's.
    pub apart: bool,
    pub activation: Activation,
}

/// The sum over each token's slots, where the GEMM's last blocks make it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Total {
    pub ids: MatrixSpec,
    pub map: Option<MatrixSpec>,
    pub out: MatrixSpec,
    pub slots: Slots,
}

/// Everything that the kernels are specialised on, but for the tiling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub stack: StackPlan,
    /// The input as it is given. Only one that is not `quantized` is staged.
    pub x: ActivationsSpec,
    pub quantized: bool,
    /// About how many rows the input has.
    pub range: RowRange,
    pub out: MatrixSpec,
    /// Set if a table of tiles gives each row its expert.
    pub grouped: Option<Grouped>,
    /// Set if it is part of a fused layer, and so dense.
    pub fused: Option<Fused>,
}

/// What a product over several experts does besides multiplying.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grouped {
    pub rows: Rows,
    pub gated: Option<Gated>,
    /// The activation of experts that have no gate.
    pub ungated: Option<Activation>,
    pub factors: Option<MatrixSpec>,
    pub total: Option<Total>,
    /// The gains of the inner activations, which gate and up write and down reads.
    pub gains: Option<MatrixSpec>,
    /// The shared expert's output, which it adds, and the tokens' factors, for that or for the total.
    pub shared: Option<MatrixSpec>,
    pub gates: Option<MatrixSpec>,
    /// Whether there is one expert, so that its stored scales serve every token.
    pub is_one_expert: bool,
    /// Whether an earlier kernel does its input stage, which then leaves each row in its place.
    pub is_staged: bool,
    /// The quantizer of its output, which it runs where its tiling allows.
    pub next: Option<InputPlan>,
    /// Whether a tile's rows are so few that the block which completes them may run that quantizer alone.
    pub quantizes_last: bool,
}

impl Product {
    pub fn gated(&self) -> Option<Gated> {
        self.grouped?.gated
    }

    /// Set if it gives inner activations.
    fn activation(&self) -> Option<Activation> {
        self.gated().map(|gated| gated.activation).or(self.grouped?.ungated)
    }

    /// The plan of an input stage that does nothing but quantize each row.
    pub fn lone_quantizer(&self) -> Option<InputPlan> {
        let [Some(InputStage { plan, columns: None, x: _, rows: _, by_slot: _ }), None] = self.stages() else {
            return None;
        };
        plan.filter(|plan| !plan.needs_extremes() && !self.has_steps())
    }

    /// Whether the GEMM itself picks the rows of its input.
    pub fn gathers(&self) -> bool {
        self.gemm_rows().gather.is_some()
    }

    /// The quantizer that the GEMM runs on its output, with the tiling `t`.
    pub fn next_input(&self, t: Tiling) -> Option<InputPlan> {
        let fits = |plan: &InputPlan, width| plan.fits_tiles(width, self.out.cols);
        let may_be_last = self.grouped?.quantizes_last && t.m <= TALLEST_QUANTIZED_LAST;
        self.grouped?.next.filter(|plan| fits(plan, t.n) || may_be_last && fits(plan, QUANTIZED_AT_ONCE))
    }

    /// Whether the blocks of each row of tiles count each other.
    fn counts_rows(&self, t: Tiling) -> bool {
        let quantizes_last = self.next_input(t).is_some_and(|plan| !plan.fits_tiles(t.n, self.out.cols));
        quantizes_last || self.activation().is_some() && self.grouped.is_some_and(|grouped| grouped.gains.is_some())
    }

    /// The stages that it launches itself.
    fn own_stages(&self) -> [Option<InputStage>; 2] {
        if self.grouped.is_some_and(|grouped| grouped.is_staged) { [None; 2] } else { self.stages() }
    }

    /// The weights whose K the blocks share.
    pub fn deepest(&self) -> WeightsSpec {
        let own = self.stack.weights;
        self.gated()
            .map(|gated| gated.up)
            .or(self.up().map(|up| up.stack))
            .map(|up| up.weights)
            .filter(|up| up.k > own.k)
            .unwrap_or(own)
    }

    /// The same product with each other choice of forms that its weights' values could make.
    fn in_other_forms(self) -> Vec<Self> {
        let with_other_up = |mut product: Self| {
            let up = product.up_mut()?;
            *up = up.other_form()?;
            Some(product)
        };
        let other = self.stack.other_form().map(|stack| Self { stack, ..self });
        [other, with_other_up(self), other.and_then(with_other_up)].into_iter().flatten().collect()
    }

    fn up_mut(&mut self) -> Option<&mut StackPlan> {
        let of_experts = self.grouped.as_mut().and_then(|grouped| Some(&mut grouped.gated.as_mut()?.up));
        of_experts.or_else(|| Some(&mut self.fused.as_mut()?.up.as_mut()?.stack))
    }

    /// How many matrices share a block.
    fn matrices(&self) -> i32 {
        1 + i32::from(self.gated().is_some() || self.up().is_some())
    }

    /// The stage before the stack, if it needs one, and that of an up projection which needs its own.
    fn stages(&self) -> [Option<InputStage>; 2] {
        if self.has_steps() {
            return self.stages_after_passes();
        }
        let apart = self.gated().filter(|gated| gated.apart).map(|gated| gated.up);
        if self.quantized || apart.is_none() && !self.stack.stages_input() {
            return [None; 2];
        }
        // If all experts take a token alike, it is quantized once, and the GEMM gathers.
        let is_common = |rows: Rows| {
            let is_one = self.grouped.is_some_and(|grouped| grouped.is_one_expert);
            let ignores_expert = self
                .stack
                .plan
                .input
                .is_some_and(|plan| (is_one || !plan.reads_stored_scales()) && !plan.needs_extremes());
            ignores_expert && apart.is_none() && !self.stack.reorders && rows.gather > Some(1)
        };
        let is_gathered = |own: &Grouped| is_common(own.rows) || own.is_staged && own.rows.gather.is_some();
        let rows = self.grouped.filter(|grouped| !is_gathered(grouped)).map(|grouped| grouped.rows);
        [Some(self.stack), apart].map(|stack| {
            stack.map(|stack| InputStage {
                x: self.x.values,
                plan: stack.plan.input,
                columns: stack.reorders.then_some(stack.weights.k),
                rows: self.range,
                by_slot: rows.map(|rows| BySlot { experts: stack.weights.experts as usize, gather: rows.gather }),
            })
        })
    }

    /// The kernels that run before the GEMM, in order.
    pub fn input_kernels(&self) -> Vec<(Family, Tiling)> {
        let stages = self.own_stages().iter().flatten().flat_map(InputStage::variants).collect();
        [self.kernels_of_passes(usize::MAX), stages].concat()
    }

    /// The input as the GEMM gets it.
    fn operand(&self) -> ActivationsSpec {
        self.stages()[0].map_or_else(|| self.passed().0, |stage| stage.out())
    }

    /// What is left for the GEMM to gather and scatter.
    fn gemm_rows(&self) -> Rows {
        let rows = self.grouped.unwrap_or_default().rows;
        let is_in_order = self.stages()[0].is_some_and(|stage| stage.by_slot.is_some());
        Rows { gather: rows.gather.filter(|_| !is_in_order), ..rows }
    }

    fn partials(&self, t: Tiling) -> Option<MatrixSpec> {
        Schedule::shares_tiles(t).then(|| aligned(DType::F32, (self.matrices() * t.n) as usize))
    }

    pub fn gemm(&self, t: Tiling) -> Family {
        if self.has_steps() {
            return self.gemm_with_steps(t);
        }
        let (x, w, out) = (self.operand(), self.stack.weights, self.out);
        let partials = self.partials(t);
        let Some(Grouped { gated, factors, total, gains, shared, gates, .. }) = self.grouped else {
            let bias = self.stack.has_bias().then(|| aligned(DType::F32, w.n as usize));
            return gemm::family(x, w, bias, out, partials, partials.is_some());
        };
        let biases = |stack: StackPlan| stack.has_bias().then(|| contiguous(DType::F32, stack.outputs()));
        let bias = biases(self.stack);
        let rows = self.gemm_rows();
        let order = (rows != Rows::default()).then(|| *ORDER);
        if let Some(activation) = self.activation() {
            let x_up = self.stages()[1].map(|stage| stage.out());
            let counters = partials.is_some() || self.counts_rows(t);
            let (up, up_bias) = (gated.map(|gated| gated.up.weights), gated.and_then(|gated| biases(gated.up)));
            let next = self.next_input(t);
            let (stored, quantized) = next.map(|plan| (aligned(DType::F32, 4), plan.spec(out.cols))).unzip();
            return gate_up::family(
                x, x_up, w, up, bias, up_bias, *TILES, order, out, partials, counters, rows, activation, gains, stored,
                quantized, next,
            );
        }
        let counters = partials.is_some() || total.is_some();
        let (ids, map) = (total.map(|total| total.ids), total.and_then(|total| total.map));
        let (slots, total) = (total.map(|total| total.slots), total.map(|total| total.out));
        grouped_gemm::family(
            x, w, bias, *TILES, order, factors, out, partials, ids, map, total, counters, rows, slots, gains, shared,
            gates,
        )
    }

    /// The product that names this one's tuning results: the same with inner activations plainly in the model's type.
    /// Their range changes no main loop, so results from release 0.1 still hold.
    fn as_tuned(&self) -> Self {
        let plain_out = aligned(self.stack.plan.scheme.dtype, self.out.cols as usize);
        let grouped = self.grouped.map(|grouped| {
            let rows = Rows { copies: None, ..grouped.rows };
            Grouped { rows, gains: None, next: None, is_one_expert: false, is_staged: false, ..grouped }
        });
        // How a tile is handed on follows from the tiling, which is no part of a problem.
        let fused = self.fused.map(|fused| Fused { next: None, ..fused });
        Self { out: if self.activation().is_some() { plain_out } else { self.out }, grouped, fused, ..*self }
    }
}
