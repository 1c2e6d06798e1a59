//! One grouped GEMM with the kernels that prepare its input: their variants, their scratch, and their launches.

use bittile::lang::{ActivationsSpec, MatrixSpec, WeightsSpec};
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Family, QuantizedTensor, Result, Stream, Tensor, Tiling, Variant};
use bittile_formats::{Activation, DType};

use super::arena::{Arena, Region, aligned, loose};
use super::kernels::{Rows, Slots, extremes_of_experts, gain_columns, gate_up, grouped_gemm, stage_rows};
use super::sorter::{ORDER, TILES};
use super::stack::{Stack, StackPlan};
use crate::gemm::Schedule;
use crate::input::{Recipe, gather_tiling, needs_extremes};
use crate::{Quantizer, RowRange, invalid};

/// How many blocks look for the extremes of one expert's input.
const SHARES: usize = 16;

/// The up projection that goes with a gate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gated {
    pub up: StackPlan,
    /// Whether it needs an input of its own, because some expert quantizes or orders it unlike the gate's.
    pub apart: bool,
    pub activation: Activation,
}

/// The sum over each token's slots, where the GEMM's last blocks make it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Total {
    pub ids: MatrixSpec,
    pub map: Option<MatrixSpec>,
    pub out: MatrixSpec,
    pub slots: Slots,
}

/// Everything that the kernels are specialised on, but for the tiling.
#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    pub stack: StackPlan,
    pub gated: Option<Gated>,
    /// The input as it is given. Only one that is not `quantized` is staged.
    pub x: ActivationsSpec,
    pub quantized: bool,
    /// About how many rows the input has.
    pub range: RowRange,
    pub rows: Rows,
    pub factors: Option<MatrixSpec>,
    pub out: MatrixSpec,
    pub total: Option<Total>,
    /// The gains of the inner activations, which gate and up write and down reads.
    pub gains: Option<MatrixSpec>,
}

#[derive(Clone, Copy, Debug)]
enum Staging {
    None,
    /// All experts take a token alike, so it is quantized once, and the GEMM gathers.
    ByToken(Recipe),
    /// Each slot's row is copied to its place in the order.
    BySlot,
}

/// How large one call is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    /// Rows of the input.
    pub inputs: usize,
    /// Rows of the order.
    pub slots: usize,
    /// Entries of the table of tiles.
    pub tiles: usize,
}

struct Scratch {
    extremes: Option<Region>,
    /// The offset and the rows of each staged input.
    staged: [Option<(usize, usize)>; 2],
    partials: Option<Region>,
    counters: usize,
}

impl Product {
    /// The weights whose K the schedule cuts.
    pub fn deepest(&self) -> WeightsSpec {
        self.gated.map(|gated| gated.up.weights).filter(|up| up.k > self.stack.weights.k).unwrap_or(self.stack.weights)
    }

    /// How many matrices share a block.
    pub fn matrices(&self) -> i32 {
        1 + i32::from(self.gated.is_some())
    }

    /// The input as the GEMM gets it.
    pub fn operand(&self) -> ActivationsSpec {
        if matches!(self.staging(), Staging::None) { self.x } else { staged_spec(&self.stack) }
    }

    /// The stacks that have an input of their own.
    fn readers(&self) -> [Option<StackPlan>; 2] {
        [Some(self.stack), self.gated.filter(|gated| gated.apart).map(|gated| gated.up)]
    }

    fn staging(&self) -> Staging {
        let (stack, apart) = (self.stack, self.readers()[1].is_some());
        if self.quantized || !apart && !stack.stages_input() {
            return Staging::None;
        }
        let is_common = |recipe: &Recipe| {
            let scheme = recipe.plan.scheme;
            let ignores_expert = scheme.dynamic && !scheme.rounding.has_global_scale() && !needs_extremes(&recipe.plan);
            ignores_expert && !apart && !stack.reorders && self.rows.gather > Some(1)
        };
        self.recipe(&stack).filter(is_common).map_or(Staging::BySlot, Staging::ByToken)
    }

    fn recipe(&self, stack: &StackPlan) -> Option<Recipe> {
        let gathered = stack.reorders.then_some(stack.weights.k);
        stack.plan.input.map(|plan| Recipe { plan, x: self.x.values, gathered, rows: self.range })
    }

    pub fn gemm_rows(&self) -> Rows {
        Rows { gather: self.rows.gather.filter(|_| !matches!(self.staging(), Staging::BySlot)), ..self.rows }
    }

    fn partials(&self, t: Tiling) -> Option<MatrixSpec> {
        (t.split > 1 || t.persistent > 0).then(|| aligned(DType::F32, (self.matrices() * t.n) as usize))
    }

    pub fn gemm(&self, t: Tiling) -> Family {
        let (x, rows, partials, total) = (self.operand(), self.gemm_rows(), self.partials(t), self.total);
        let (w, bias, out) = (self.stack.weights, self.stack.bias(), self.out);
        let gains = self.gains;
        let (order, counters) = ((rows != Rows::default()).then(|| *ORDER), partials.is_some() || total.is_some());
        if let Some(Gated { up, apart, activation }) = self.gated {
            let (x_up, up_bias, up) = (apart.then(|| staged_spec(&up)), up.bias(), up.weights);
            let counters = counters || gains.is_some();
            return gate_up::family(
                x, x_up, w, up, bias, up_bias, *TILES, order, out, partials, counters, rows, activation, gains,
            );
        }
        let (ids, map, slots) = (total.map(|t| t.ids), total.and_then(|t| t.map), total.map(|t| t.slots));
        let (factors, total) = (self.factors, total.map(|total| total.out));
        grouped_gemm::family(
            x, w, bias, *TILES, order, factors, out, partials, ids, map, total, counters, rows, slots, gains,
        )
    }

    /// The product that names this one's tuning results: the same with inner activations plainly in the model's type.
    /// Their range changes no main loop, so results from release 0.1 still hold.
    pub fn as_tuned(&self) -> Self {
        let out =
            if self.gated.is_some() { aligned(self.stack.plan.scheme.dtype, self.out.cols as usize) } else { self.out };
        Self { out, gains: None, ..*self }
    }

    /// The kernel that finds extremes, if one is needed, and the one that copies `stack`'s input by slot.
    fn stage(&self, stack: &StackPlan) -> (Option<(Family, Tiling)>, (Family, Tiling)) {
        let (x, plan, out) = (self.x.values, stack.plan.input, staged_spec(stack));
        let (order, gather) = (self.rows.gather.map(|_| *ORDER), self.rows.gather.unwrap_or(1));
        let shares = plan.filter(needs_extremes).map(|plan| (aligned(DType::F32, SHARES), plan.scheme));
        let find = shares.map(|(shares, scheme)| extremes_of_experts::family(x, *TILES, order, shares, gather, scheme));
        let copying = gather_tiling().split(stack.weights.k.div_ceil(gather_tiling().k as u32) as i32);
        let (stored, columns, shares) = (stack.stored(), stack.columns(), shares.map(|(shares, _)| shares));
        let copy = stage_rows::family(x, *TILES, order, stored, columns, shares, out, gather, plan);
        (find.map(|find| (find, Tiling::default())), (copy, self.recipe(stack).map_or(copying, |r| r.tiling())))
    }

    /// The kernels that run before the GEMM, in order.
    pub fn input_kernels(&self) -> Vec<(Family, Tiling)> {
        let by_slot = |stack: StackPlan| {
            let (find, copy) = self.stage(&stack);
            find.into_iter().chain([copy])
        };
        match self.staging() {
            Staging::None => Vec::new(),
            Staging::ByToken(recipe) => recipe.variants(),
            Staging::BySlot => self.readers().into_iter().flatten().flat_map(by_slot).collect(),
        }
    }

    /// Compiles what goes with `gemm`, a variant of [`gemm`](Self::gemm). `stack` is the gate's, if there are two.
    pub fn build(&self, helpers: &Helpers, stack: &Stack, gemm: Variant) -> Result<BuiltProduct> {
        let build = |variant| helpers.build(variant);
        let (mut quantizer, mut stages) = (None, Vec::new());
        match (self.staging(), &stack.stored) {
            (Staging::ByToken(recipe), Some(stored)) => quantizer = Some(recipe.build(helpers, stored, None)?),
            (Staging::BySlot, _) => {
                for (find, copy) in self.readers().iter().flatten().map(|stack| self.stage(stack)) {
                    stages.push((find.map(build).transpose()?, build(copy)?));
                }
            }
            _ => {}
        }
        Ok(BuiltProduct { product: *self, quantizer, stages, gemm })
    }
}

fn staged_spec(stack: &StackPlan) -> ActivationsSpec {
    let k = stack.weights.k;
    let plain = || ActivationsSpec::new(aligned(stack.plan.scheme.dtype, k as usize), None, false, false);
    stack.plan.input.map_or_else(plain, |input| input.spec(k))
}

/// The gains of rows of `inner` activations.
pub(super) fn gains_spec(inner: usize) -> MatrixSpec {
    loose(DType::F32, gain_columns(inner))
}

/// The specs of a routing's ids and weights.
pub(super) fn routing_specs(top_k: usize) -> [MatrixSpec; 2] {
    [DType::I32, DType::F32].map(|dtype| loose(dtype, top_k))
}

#[derive(Clone, Debug)]
pub(super) struct BuiltProduct {
    pub product: Product,
    quantizer: Option<Quantizer>,
    stages: Vec<(Option<Variant>, Variant)>,
    gemm: Variant,
}

/// The tensors of one launch. Those that the product has no use for are ignored.
pub(super) struct Operands<'a> {
    /// The stack, and after it the up projection's.
    pub stacks: &'a [Stack],
    pub x: &'a QuantizedTensor,
    pub tiles: &'a Tensor,
    pub order: Option<&'a Tensor>,
    pub factors: Option<&'a Tensor>,
    pub out: &'a Tensor,
    /// The ids, the map and the output of a [`Total`].
    pub total: [Option<&'a Tensor>; 3],
    pub gains: Option<&'a Tensor>,
}

impl BuiltProduct {
    pub fn tiling(&self) -> Tiling {
        self.gemm.tiling()
    }

    /// Adds its scratch to `arena`.
    pub fn reserve(&self, arena: &mut Arena, extent: Extent) {
        self.scratch(arena, extent);
    }

    fn scratch(&self, arena: &mut Arena, extent: Extent) -> Scratch {
        let (product, t) = (&self.product, self.tiling());
        let rows = match product.staging() {
            Staging::None => None,
            Staging::ByToken(_) => Some(extent.inputs),
            Staging::BySlot => Some(extent.slots),
        };
        let stage = |stack: Option<StackPlan>| Some((arena.activations(staged_spec(&stack?), rows?), rows?));
        let staged = product.readers().map(stage);
        let finds = self.stages.iter().any(|(find, _)| find.is_some());
        let shared = Schedule::scratch(extent.tiles * t.m as usize, product.stack.outputs(), t);
        let experts = product.stack.weights.experts as usize;
        Scratch {
            staged,
            extremes: finds.then(|| arena.matrix(aligned(DType::F32, SHARES), 2 * experts)),
            partials: product.partials(t).zip(shared).map(|(spec, shared)| arena.matrix(spec, shared.partials[0])),
            counters: shared.map_or(0, |shared| shared.counters),
        }
    }

    /// Queues the kernels, with their scratch at the end of `arena`.
    pub fn launch(&self, stream: &Stream, given: &Operands, workspace: &Buffer, mut arena: Arena) -> Result<()> {
        let (product, &Operands { stacks, x, tiles, out, .. }) = (&self.product, given);
        let extent = Extent { inputs: x.values().rows(), slots: out.rows(), tiles: tiles.rows() - 1 };
        let scratch = self.scratch(&mut arena, extent);
        let totals = product.total.map_or(0, |_| out.cols().div_ceil(self.tiling().n as usize));
        let ranged = product.gated.and(product.gains).map_or(0, |_| extent.tiles);
        let (needed, most) = (scratch.counters + totals + ranged, Stream::COUNTERS);
        if needed > most {
            return Err(invalid(format!(
                "the call's tiles need {needed} counters, and a stream has {most}; pass fewer rows"
            )));
        }
        let view = |region: Option<Region>| region.map(|region| region.view(workspace)).transpose();
        let (extremes, partials) = (view(scratch.extremes)?, view(scratch.partials)?);

        let mut staged = [None, None];
        for (index, (stack, place)) in stacks.iter().zip(scratch.staged).enumerate() {
            let Some((offset, rows)) = place else { continue };
            let staged =
                staged[index].insert(QuantizedTensor::in_buffer(workspace, offset, staged_spec(&stack.plan), rows)?);
            if let Some(quantizer) = &self.quantizer {
                quantizer.forward(stream, x.values(), staged, workspace)?;
                continue;
            }
            let (find, copy) = &self.stages[index];
            let order = Argument::from(product.rows.gather.and(given.order));
            let [stored, columns, extremes] =
                [stack.stored.as_ref(), stack.columns.as_ref(), find.as_ref().and(extremes.as_ref())]
                    .map(Argument::from);
            let [x, tiles] = [x.values(), tiles].map(Argument::from);
            find.iter().try_for_each(|find| find.launch(stream, &[x, tiles, order, extremes]))?;
            copy.launch(stream, &[x, tiles, order, stored, columns, extremes, staged.into()])?;
        }

        let order = given.order.filter(|_| product.gemm_rows() != Rows::default());
        let [bias, tiles, order, out, partials] =
            [stacks[0].bias.as_ref(), Some(tiles), order, Some(out), partials.as_ref()].map(Argument::from);
        let (x, w) = (staged[0].as_ref().unwrap_or(x).into(), (&stacks[0].weights).into());
        let gains = given.gains.into();
        if let [_, up] = stacks {
            let (x_up, up_bias, up) = (staged[1].as_ref().into(), up.bias.as_ref().into(), (&up.weights).into());
            return self.gemm.launch(stream, &[x, x_up, w, up, bias, up_bias, tiles, order, out, partials, gains]);
        }
        let [ids, map, total] = given.total.map(|tensor| product.total.and(tensor).into());
        let factors = product.factors.and(given.factors).into();
        self.gemm.launch(stream, &[x, w, bias, tiles, order, factors, out, partials, ids, map, total, gains])
    }
}
