//! A dense product with steps around it. In order:
//!
//! | Kernel | Does |
//! |---|---|
//! | A pass | The residual before, the norm and the input's factors |
//! | A pass | The input's rotation |
//! | The input stage | Unless the last of those passes has run it |
//! | The GEMM | Also the activation, the residual after, and the next product's input stage |
//! | A pass | The output's rotation, and then the residual after |

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Family, QuantizedTensor, Result, Stream, Tensor, Tiling};
use bittile_formats::{Activation, DType};

use super::{BuiltProduct, Extent, Operands, Product};
use crate::call::arena::{Arena, aligned, unscaled};
use crate::device::fused_gemm::fused_gemm;
use crate::gemm::{Schedule, gemm};
use crate::input::outlet::{BuiltOutlet, Destination, Outlet, OutletRegions, OutletSpecs, Tiles, joined};
use crate::input::pass::{BuiltPass, Pass, PassInputs, Work};
use crate::input::{InputStage, StageInputs};
use crate::weights::{Stack, StackPlan, TransformPlan};

/// The up projection that goes with a dense gate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Up {
    pub stack: StackPlan,
    /// Whether it needs an input of its own, because it quantizes or orders it unlike the gate.
    pub apart: bool,
    pub activation: Activation,
}

/// What a product of a fused layer does besides that which its own weights ask for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fused {
    pub norm: bool,
    /// The residual, where the input is added to it, and where it is added to the output.
    pub before: Option<MatrixSpec>,
    pub after: Option<MatrixSpec>,
    pub up: Option<Up>,
    /// The weights whose input the result is. It then stays in the workspace.
    pub next: Option<StackPlan>,
}

impl Product {
    /// Whether it is dense, and more than a GEMM with its input stage.
    pub(super) fn has_steps(&self) -> bool {
        self.fused.is_some() || self.stack.transforms != TransformPlan::default()
    }

    pub(super) fn up(&self) -> Option<Up> {
        self.fused?.up
    }

    fn dtype(&self) -> DType {
        self.stack.plan.scheme.dtype
    }

    /// The stage before `stack`, if it needs one, for the input `x`.
    fn stage_of(&self, stack: StackPlan, x: MatrixSpec) -> Option<InputStage> {
        let columns = stack.reorders.then_some(stack.weights.k);
        stack.stages_input().then_some(InputStage {
            x,
            plan: stack.plan.input,
            columns,
            rows: self.range,
            by_slot: None,
        })
    }

    fn input_passes(&self) -> [Option<Pass>; 2] {
        let (Fused { norm, before, .. }, TransformPlan { factors, rotations: [rotation, _] }) =
            (self.fused.unwrap_or_default(), self.stack.transforms);
        let between = aligned(self.dtype(), self.stack.inputs);
        let stage = self.stage_of(self.stack, between).filter(|_| !self.up().is_some_and(|up| up.apart));
        let pass = |x, work, stage| Pass::new(x, work, self.range, self.dtype(), stage);
        let scale = Work::Scale { residual: before, norm, factors };
        let first = (norm || factors).then(|| pass(self.x.values, scale, stage.filter(|_| rotation.is_none())));
        let x = first.map_or(self.x.values, |_| between);
        [first, rotation.map(|rotation| pass(x, Work::Rotate { residual: None, rotation }, stage))]
    }

    /// The input after its passes, and whether it is staged by then.
    pub(super) fn passed(&self) -> (ActivationsSpec, bool) {
        let last = self.input_passes().into_iter().flatten().last();
        last.map_or((self.x, self.quantized), |pass| (pass.outlet.out(), pass.outlet.stage.is_some()))
    }

    /// The stages that are kernels of their own: the stack's, and that of an up projection which is apart.
    pub(super) fn stages_after_passes(&self) -> [Option<InputStage>; 2] {
        let ((x, is_staged), apart) = (self.passed(), self.up().filter(|up| up.apart));
        [Some(self.stack), apart.map(|up| up.stack)].map(|stack| self.stage_of(stack.filter(|_| !is_staged)?, x.values))
    }

    /// What becomes of the GEMM's tiles.
    pub(super) fn outlet(&self, t: Tiling) -> Outlet {
        let (next, is_rotated) =
            (self.fused.and_then(|fused| fused.next), self.stack.transforms.rotations[1].is_some());
        let plain = if is_rotated { aligned(DType::F32, self.stack.outputs()) } else { self.out };
        let shape = Schedule::strip(t);
        Outlet {
            plain,
            is_final: next.is_none() && !is_rotated,
            stage: next.filter(|next| !next.transforms.changes_input()).and_then(|next| self.stage_of(next, plain)),
            tiles: Tiles { shape, across: plain.cols.div_ceil(shape[1].max(1) as u32) as i32, in_order: true },
            dtype: self.dtype(),
        }
    }

    fn output_pass(&self) -> Option<Pass> {
        let work = Work::Rotate {
            residual: self.fused.and_then(|own| own.after),
            rotation: self.stack.transforms.rotations[1]?,
        };
        let mut pass = Pass::new(aligned(DType::F32, self.stack.outputs()), work, self.range, self.dtype(), None);
        (pass.outlet.plain, pass.outlet.is_final) = (self.out, true);
        Some(pass)
    }

    /// What the next product reads, and whether it is staged. That does not depend on the tiling.
    pub fn handed_on(&self) -> (ActivationsSpec, bool) {
        let outlet = self.outlet(Tiling::default());
        (outlet.out(), outlet.stage.is_some())
    }

    /// What the GEMM adds to its sums.
    fn added(&self) -> Option<MatrixSpec> {
        self.fused?.after.filter(|_| self.stack.transforms.rotations[1].is_none())
    }

    fn prefetches(&self, t: Tiling) -> bool {
        self.fused.is_some() && t.prefetch > 0
    }

    fn has_plain_gemm(&self, t: Tiling) -> bool {
        self.up().is_none() && self.added().is_none() && !self.prefetches(t)
    }

    pub(super) fn gemm_with_steps(&self, t: Tiling) -> Family {
        let (x, w, up, partials, outlet) =
            (self.operand(), self.stack.weights, self.up(), self.partials(t), self.outlet(t));
        let bias_of = |stack: StackPlan| stack.has_bias().then(|| aligned(DType::F32, stack.outputs()));
        let (bias, up_bias) = (bias_of(self.stack), up.and_then(|up| bias_of(up.stack)));
        if self.has_plain_gemm(t) {
            return gemm::family(x, w, bias, outlet.plain, partials, partials.is_some());
        }
        let own_input = || self.stages()[1].map_or(unscaled(self.passed().0.values), |stage| stage.out());
        let (x_up, activation) = (up.filter(|up| up.apart).map(|_| own_input()), up.map(|up| up.activation));
        let (up, added) = (up.map(|up| up.stack.weights), self.added());
        let next = self.prefetches(t).then(|| aligned(DType::U8, 128));
        let OutletSpecs { plain, staged, extremes, stored, columns, counters, plan, dtype } = outlet.specs();
        let counters = counters || partials.is_some();
        fused_gemm::family(
            x, x_up, w, up, bias, up_bias, added, next, partials, activation, plain, staged, extremes, stored, columns,
            counters, plan, dtype,
        )
    }

    /// The passes before the input stage, with what follows them for `rows` rows.
    pub(super) fn kernels_of_passes(&self, rows: usize) -> Vec<(Family, Tiling)> {
        self.input_passes().iter().flatten().flat_map(|pass| pass.variants(rows)).collect()
    }

    /// The kernels after a GEMM of tiling `t`, for `rows` rows.
    pub(super) fn output_kernels(&self, t: Tiling, rows: usize) -> Vec<(Family, Tiling)> {
        if !self.has_steps() {
            return Vec::new();
        }
        let outlet = self.outlet(t);
        let follower = outlet.follower().filter(|_| outlet.is_followed(rows));
        follower.into_iter().chain(self.output_pass().into_iter().flat_map(|pass| pass.variants(rows))).collect()
    }

    /// What a dense call of `rows` rows launches with the tiling `t`, in order.
    pub fn launches(&self, t: Tiling, rows: usize) -> Vec<(Family, Tiling)> {
        let stages = self.stages().iter().flatten().flat_map(InputStage::variants).collect();
        [self.kernels_of_passes(rows), stages, vec![(self.gemm(t), t)], self.output_kernels(t, rows)].concat()
    }

    pub(super) fn build_steps(&self, helpers: &Helpers, t: Tiling) -> Result<BuiltSteps> {
        let [scale, rotate] = self.input_passes();
        let [scale, rotate, last] =
            [scale, rotate, self.output_pass()].map(|pass| pass.map(|pass| pass.build(helpers)).transpose());
        Ok(BuiltSteps { passes: [scale?, rotate?, last?], outlet: self.outlet(t).build(helpers)? })
    }
}

#[derive(Clone, Debug)]
pub(super) struct BuiltSteps {
    /// Two before the GEMM, and one after it.
    passes: [Option<BuiltPass>; 3],
    outlet: BuiltOutlet,
}

/// Where the results of the passes and of the GEMM lie in the workspace.
pub(super) struct StepRegions([Option<OutletRegions>; 3], OutletRegions);

impl BuiltSteps {
    pub fn reserve(&self, arena: &mut Arena, rows: usize) -> StepRegions {
        let passes = self.passes.each_ref().map(|pass| Some(pass.as_ref()?.reserve(arena, rows)));
        StepRegions(passes, self.outlet.reserve(arena, rows))
    }
}

/// The tensors that a [`Fused`] asks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct FusedOperands<'a> {
    /// The weight and the epsilon.
    pub norm: Option<&'a [Tensor; 2]>,
    pub residual: Option<&'a Tensor>,
    pub next: Option<&'a Stack>,
    /// The lines of the weights that are read after this product's.
    pub lines: Option<&'a Tensor>,
}

impl BuiltProduct {
    /// Queues the kernels of a product that has steps, with their scratch at the end of `arena`, and gives the result.
    pub fn launch_steps(
        &self,
        stream: &Stream,
        &Operands { stacks, x, out, .. }: &Operands,
        FusedOperands { norm, residual, next, lines }: FusedOperands,
        workspace: &Buffer,
        arena: &mut Arena,
    ) -> Result<QuantizedTensor> {
        let (product, t, rows) = (&self.product, self.tiling(), out.rows());
        let scratch = self.reserve(arena, Extent { inputs: rows, slots: rows, tiles: None });
        scratch.check_counters()?;
        let (Some(steps), Some(StepRegions(regions, of_gemm))) = (&self.steps, scratch.steps) else {
            unreachable!("the product has steps")
        };
        let to = Destination { workspace, out, stack: &stacks[0] };
        let pass = |index: usize, x: QuantizedTensor| match steps.passes[index].as_ref().zip(regions[index]) {
            Some((pass, at)) => {
                pass.launch(stream, PassInputs { x: x.values(), residual, norm, side: index / 2 }, at, to)
            }
            None => Ok(x),
        };
        let passed = pass(1, pass(0, x.clone())?)?;

        let staged = |index: usize| match self.stages[index].as_ref().zip(scratch.stages[index]) {
            Some((stage, at)) => {
                let (stored, columns) = (stacks[index].stored.as_ref(), stacks[index].columns.as_ref());
                let inputs = StageInputs { x: passed.values(), stored, columns, tiles: None, order: None };
                stage.launch(stream, inputs, at, workspace)
            }
            None => Ok(passed.clone()),
        };
        let (x, x_up) = (staged(0)?, product.up().filter(|up| up.apart).map(|_| staged(1)).transpose()?);

        let partials = scratch.partials.map(|region| region.view(workspace)).transpose()?;
        let [w, up] = [0, 1].map(|index| Argument::from(stacks.get(index).map(|stack| &stack.weights)));
        let [bias, up_bias] = [0, 1].map(|index| stacks.get(index).and_then(|stack| stack.bias.as_ref()).into());
        let (added, lines) = (product.added().and(residual).into(), lines.filter(|_| product.prefetches(t)).into());
        let own = [(&x).into(), x_up.as_ref().into(), w, up, bias, up_bias, added, lines, partials.as_ref().into()];
        let result =
            steps.outlet.launch(stream, of_gemm, Destination { stack: next.unwrap_or(to.stack), ..to }, |last| {
                if product.has_plain_gemm(t) {
                    self.gemm.launch(stream, &[own[0], w, bias, last[0], own[8]])
                } else {
                    self.gemm.launch(stream, &joined::<15>(&own, last))
                }
            })?;
        pass(2, result)
    }
}
