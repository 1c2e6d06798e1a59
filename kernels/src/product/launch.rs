//! The compiled kernels of a product, their scratch, and their launches.

use bittile::tune::Helpers;
use bittile::{Argument, Buffer, QuantizedTensor, Result, Stream, Tensor, Tiling, Variant};

use super::Product;
use super::fused::{BuiltSteps, StepRegions};
use crate::call::arena::{Arena, Region};
use crate::device::experts::Rows;
use crate::gemm::Schedule;
use crate::input::{BuiltStage, StageInputs, StageRegions};
use crate::weights::Stack;

#[derive(Clone, Debug)]
pub(crate) struct BuiltProduct {
    pub product: Product,
    pub(super) stages: [Option<BuiltStage>; 2],
    pub(super) gemm: Variant,
    pub(super) steps: Option<Box<BuiltSteps>>,
}

/// How large one call is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// Rows of the input.
    pub inputs: usize,
    /// Rows of the output, or of the order.
    pub slots: usize,
    /// Entries of the table of tiles, if there is one.
    pub tiles: Option<usize>,
}

/// The tensors of one launch. Those that the product has no use for are ignored.
pub(crate) struct Operands<'a> {
    /// The stack, and after it the up projection's unless that is `up`.
    pub stacks: &'a [Stack],
    pub up: Option<&'a Stack>,
    pub x: &'a QuantizedTensor,
    pub out: &'a Tensor,
    pub tiles: Option<&'a Tensor>,
    pub order: Option<&'a Tensor>,
    pub factors: Option<&'a Tensor>,
    /// The ids, the map and the output of a [`Total`](super::Total).
    pub total: [Option<&'a Tensor>; 3],
    pub gains: Option<&'a Tensor>,
    /// The stored scales and the result of the quantizer that it runs on its output.
    pub next: Option<(&'a Tensor, &'a QuantizedTensor)>,
    /// The shared expert's output, and the tokens' factors.
    pub shared: [Option<&'a Tensor>; 2],
}

impl<'a> Operands<'a> {
    /// All that a dense product needs.
    pub fn new(stacks: &'a [Stack], x: &'a QuantizedTensor, out: &'a Tensor) -> Self {
        Self {
            stacks,
            x,
            out,
            tiles: None,
            order: None,
            factors: None,
            total: [None; 3],
            gains: None,
            up: None,
            next: None,
            shared: [None; 2],
        }
    }
}

/// Where a launch's scratch lies in the workspace.
pub(crate) struct Scratch {
    pub(super) stages: [Option<StageRegions>; 2],
    pub(super) partials: Option<Region>,
    pub(super) steps: Option<StepRegions>,
    counters: usize,
}

impl Scratch {
    pub(super) fn check_counters(&self) -> Result<()> {
        crate::call::check_counters(self.counters)
    }
}

impl Product {
    /// Compiles what goes with `gemm`, a variant of [`gemm`](Self::gemm).
    pub(super) fn build(&self, helpers: &Helpers, gemm: Variant) -> Result<BuiltProduct> {
        let [own, up] = self.own_stages().map(|stage| stage.map(|stage| stage.build(helpers)).transpose());
        let steps = self.has_steps().then(|| self.build_steps(helpers, gemm.tiling()).map(Box::new)).transpose()?;
        Ok(BuiltProduct { product: *self, stages: [own?, up?], gemm, steps })
    }
}

impl BuiltProduct {
    pub fn tiling(&self) -> Tiling {
        self.gemm.tiling()
    }

    /// Adds its scratch to `arena`.
    pub fn reserve(&self, arena: &mut Arena, extent: Extent) -> Scratch {
        let (product, t) = (&self.product, self.tiling());
        let stages =
            self.stages.each_ref().map(|stage| Some(stage.as_ref()?.reserve(arena, extent.inputs, extent.slots)));
        let rows = extent.tiles.map_or(extent.slots, |tiles| tiles * t.m as usize);
        let shared = Schedule::scratch(rows, product.stack.outputs(), t);
        let partials = product.partials(t).zip(shared).map(|(spec, shared)| arena.matrix(spec, shared.partials[0]));

        let mut counters = shared.map_or(0, |shared| shared.counters);
        if let Some(grouped) = &product.grouped {
            counters += grouped.total.map_or(0, |_| product.stack.outputs().div_ceil(t.n as usize));
            counters += extent.tiles.filter(|_| product.counts_rows(t)).unwrap_or(0);
        }
        let steps = self.steps.as_ref().map(|steps| steps.reserve(arena, extent.slots));
        Scratch { stages, partials, counters: counters + usize::from(steps.is_some()), steps }
    }

    /// Queues the kernels, with their scratch at the end of `arena`.
    pub fn launch(&self, stream: &Stream, given: &Operands, workspace: &Buffer, mut arena: Arena) -> Result<()> {
        if self.steps.is_some() {
            return self.launch_steps(stream, given, Default::default(), workspace, &mut arena).map(drop);
        }
        let &Operands { stacks, x, out, tiles, order, .. } = given;
        let extent =
            Extent { inputs: x.values().rows(), slots: out.rows(), tiles: tiles.map(|tiles| tiles.rows() - 1) };
        let scratch = self.reserve(&mut arena, extent);
        scratch.check_counters()?;
        let partials = scratch.partials.map(|region| region.view(workspace)).transpose()?;

        let mut staged = [None, None];
        for (index, stack) in stacks.iter().chain(given.up).enumerate() {
            let Some((stage, at)) = self.stages[index].as_ref().zip(scratch.stages[index]) else { continue };
            let (stored, columns) = (stack.stored.as_ref(), stack.columns.as_ref());
            let inputs = StageInputs { x: x.values(), stored, columns, tiles, order };
            staged[index] = Some(stage.launch(stream, inputs, at, workspace)?);
        }

        let x = staged[0].as_ref().unwrap_or(x).into();
        let w = (&stacks[0].weights).into();
        let [bias, out, partials] = [stacks[0].bias.as_ref(), Some(out), partials.as_ref()].map(Argument::from);
        let Some(grouped) = &self.product.grouped else {
            return self.gemm.launch(stream, &[x, w, bias, out, partials]);
        };

        let order = order.filter(|_| self.product.gemm_rows() != Rows::default());
        let [tiles, order, gains] = [tiles, order, given.gains].map(Argument::from);
        if self.product.activation().is_some() {
            let x_up = staged[1].as_ref().into();
            let (up, up_bias) =
                (given.up.map(|up| &up.weights).into(), given.up.and_then(|up| up.bias.as_ref()).into());
            let (stored, next) = given.next.unzip();
            return self.gemm.launch(
                stream,
                &[x, x_up, w, up, bias, up_bias, tiles, order, out, partials, gains, stored.into(), next.into()],
            );
        }
        let [ids, map, total] = given.total.map(|tensor| grouped.total.and(tensor).into());
        let factors = grouped.factors.and(given.factors).into();
        let [shared, gates] = given.shared.map(Argument::from);
        self.gemm
            .launch(stream, &[x, w, bias, tiles, order, factors, out, partials, ids, map, total, gains, shared, gates])
    }
}
