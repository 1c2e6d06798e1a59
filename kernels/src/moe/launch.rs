//! The kernels of one kind of call to a block, and the order in which they run.

use bittile::tune::Helpers;
use bittile::{Argument, Buffer, QuantizedTensor, Result, Stream, Tensor, Variant};

use super::passes::PassSearch;
use super::plan::BlockCall;
use super::pools::{Pass, Place};
use super::projection::Held;
use super::sorter::{Sorter, Table};
use super::staging::Staged;
use super::tokens::PreparationSpecs;
use super::workspace::{PoolRegions, Regions};
use super::{DeviceRouting, Moe};
use crate::call::arena::Region;
use crate::product::{BuiltProduct, Grouped, Operands};
use crate::{InputPlan, invalid};

#[derive(Clone, Debug)]
pub(super) struct BlockKernels {
    pub call: BlockCall,
    /// Whether the router also sorts, and the passes of a pool share a table.
    few: bool,
    pub router: Option<Variant>,
    /// What prepares the tokens in the router's place.
    preparer: Option<Variant>,
    /// The parameters of that and of the router.
    pub preparations: [PreparationSpecs; 2],
    pub staged_tokens: [Option<Staged>; 2],
    /// Which of those each pass reads, if it reads one.
    forms: Vec<Option<usize>>,
    pub staged_slots: Option<Staged>,
    /// Whether the router takes the place of the first of `plain`.
    pub shared_with_router: bool,
    pub sorter: Sorter,
    tables: Vec<Table>,
    /// The two launches of a shared expert that is not quantized.
    plain: Vec<Variant>,
    weigher: Option<Variant>,
    pub passes: Vec<BuiltPass>,
    sum: Option<Variant>,
}

#[derive(Clone, Debug)]
pub(super) enum BuiltPass {
    Packed(Box<BuiltProduct>),
    Plain(Variant, Box<Grouped>),
}

impl BuiltPass {
    fn height(&self) -> i32 {
        match self {
            Self::Packed(product) => product.tiling().m,
            Self::Plain(kernel, _) => kernel.tiling().m,
        }
    }

    /// How it quantizes the next pass's input, if it does.
    pub fn next_input(&self) -> Option<InputPlan> {
        if let Self::Packed(built) = self { built.product.next_input(built.tiling()) } else { None }
    }
}

/// One call's arguments, which have been checked.
pub(super) struct Launcher<'a> {
    pub moe: &'a Moe,
    pub kernels: &'a BlockKernels,
    pub stream: &'a Stream,
    pub x: &'a Tensor,
    pub workspace: &'a Buffer,
    pub regions: Regions,
}

impl Moe {
    /// Compiles a call's kernels, with the passes that `searches` give.
    pub(super) fn build(&self, call: BlockCall, searches: Vec<PassSearch>) -> Result<BlockKernels> {
        let (device, plan) = (self.device(), &self.plan);
        let (sort, helpers) = (plan.sort(&call), Helpers::new(device, &searches)?);
        let build = |variant| helpers.build(variant);
        let mut passes: Vec<BuiltPass> = Vec::new();
        for (pass, mut search) in plan.passes.iter().zip(searches) {
            if passes.last().and_then(BuiltPass::next_input).is_some() {
                search.skip_stage();
            }
            passes.push(match search {
                PassSearch::Packed(search) => BuiltPass::Packed(Box::new(search.build(device, &helpers)?)),
                PassSearch::Plain(search) => {
                    BuiltPass::Plain(build(search.variant)?, Box::new(plan.grouped(pass, &call)))
                }
            });
        }
        let table =
            |(pass, built): (&Pass, &BuiltPass)| Table { positions: pass.positions.clone(), height: built.height() };
        let tables: Vec<Table> = match &sort.few {
            Some(few) => plan.runs().into_iter().map(|positions| Table { positions, height: few.height }).collect(),
            None => plan.passes.iter().zip(&passes).map(table).collect(),
        };
        Ok(BlockKernels {
            call,
            few: sort.few.is_some(),
            router: plan.router_variant(&call).map(build).transpose()?,
            preparer: plan.preparing_variant(&call).map(build).transpose()?,
            preparations: [false, true].map(|routes| plan.preparation(&call, routes)),
            staged_tokens: plan.staged_tokens(&call),
            forms: plan.passes.iter().map(|pass| Some(plan.staged_for(pass, &call)?.0)).collect(),
            staged_slots: plan.staged_slots(&call),
            shared_with_router: plan.shared_with_router(&call).is_some(),
            sorter: sort.build(device, &helpers, &tables)?,
            plain: plan.plain_variants(&call).into_iter().map(build).collect::<Result<_>>()?,
            weigher: plan.weighing_variant(&call).map(build).transpose()?,
            sum: plan.sum_variant(&call).map(build).transpose()?,
            tables,
            passes,
        })
    }
}

impl BlockKernels {
    /// The index of a pass's table, and the most tiles in it.
    pub fn table_of(&self, moe: &Moe, pass: usize, tokens: usize) -> (usize, usize) {
        let positions = &moe.plan.passes[pass].positions;
        let index =
            if self.few { self.tables.partition_point(|table| table.positions.start < positions.start) } else { pass };
        (index, self.tables[index].most_tiles(tokens * moe.plan.slots_among(positions, self.call.top_k)))
    }
}

impl Launcher<'_> {
    fn view(&self, region: Option<Region>) -> Result<Option<Tensor>> {
        region.map(|region| region.view(self.workspace)).transpose()
    }

    fn pool(&self, pool: Option<usize>) -> PoolRegions {
        let mut arena = self.regions.inner;
        self.kernels.reserve_pool(self.moe, &mut arena, pool, self.x.rows())
    }

    /// The matrix at `place`. `pool` has the regions of the pass that asks.
    fn at(&self, place: Place, pool: Option<PoolRegions>, out: &Tensor) -> Result<Tensor> {
        let latent = |which: usize| self.regions.latent.map(|regions| regions[which]);
        let region = match place {
            Place::Tokens => self.regions.normed,
            Place::Latent => latent(0),
            Place::Sum => latent(1),
            Place::Shared => latent(2),
            Place::Weighed => self.regions.weighed,
            Place::Half => pool.and_then(|pool| pool.half),
            Place::Inner => pool.map(|pool| pool.inner),
            Place::Slots => Some(self.regions.outputs),
            Place::Output => None,
        };
        // Without a norm the tokens are the input, and without a latent space the sum is the output.
        Ok(self.view(region)?.unwrap_or_else(|| if place == Place::Tokens { self.x } else { out }.clone()))
    }

    /// The workspace's own room for a routing.
    pub fn own_routing(&self) -> Result<DeviceRouting> {
        let [ids, weights] = self.regions.routing.map(|region| region.view(self.workspace));
        Ok(DeviceRouting { ids: ids?, weights: weights? })
    }

    fn stored(&self, stack: Option<usize>) -> Option<&Tensor> {
        self.moe.stacks.get(stack?)?.packed()?.stored.as_ref()
    }

    /// Launches `kernel` with the arguments by which it prepares the tokens, between the `first` and the `last`.
    fn prepare(&self, kernel: &Variant, [first, last]: [&[Argument]; 2], routes: bool) -> Result<()> {
        let Self { moe, kernels, workspace, regions, .. } = self;
        let factors = kernels.preparations[usize::from(routes)].factors.and(regions.factors);
        let (normed, factors) = (self.view(regions.normed)?, self.view(factors)?);
        let [quantized, second] = regions.quantized.map(|form| form.map(|region| region.view(workspace)).transpose());
        let (quantized, second, [staged, other]) = (quantized?, second?, kernels.staged_tokens);
        let [norm, gate] = moe.vectors.each_ref().map(|vector| vector.as_ref().map(|vector| &vector.tensor));
        let stacks = staged.map_or([None; 2], |staged| [Some(staged.stack), staged.last]);
        let [stored, last_stored] = stacks.map(|stack| self.stored(stack));
        let own = [norm, gate, stored, last_stored, normed.as_ref(), factors.as_ref()].map(Argument::from);
        let second_stored = self.stored(other.map(|other| other.stack));
        let forms = [quantized.as_ref().into(), second_stored.into(), second.as_ref().into()];
        kernel.launch(self.stream, &[first, &own, &forms, last].concat())
    }

    /// Writes `routing` and prepares the tokens. If they are few, it also sorts. Only if the experts `follow` may it
    /// start the shared one.
    pub fn route(&self, routing: &DeviceRouting, follow: bool) -> Result<()> {
        let Self { moe, kernels, regions, .. } = self;
        let (Some(kernel), Some(router), Some(logits)) = (&kernels.router, &moe.router, self.view(regions.logits)?)
        else {
            return Err(invalid("this block has no router of its own; give it a routing with `forward_routed`"));
        };
        let [order, tiles] =
            [regions.sorted.order, regions.sorted.tiles].map(|part| self.view(kernels.few.then_some(part)));
        let (order, tiles, [weight, vectors]) = (order?, tiles?, router.arguments());
        let [x, weight, vectors, logits, ids, weights] =
            [self.x, weight, vectors, &logits, &routing.ids, &routing.weights].map(Argument::from);
        let [map, order, tiles] =
            [moe.map.as_ref().filter(|_| kernels.few), order.as_ref(), tiles.as_ref()].map(Argument::from);
        let own = kernels.shared_with_router.then(|| self.pool(None));
        let rows = if follow { self.x.rows() } else { 0 };
        let inner = self.view(own.map(|own| own.inner))?.map(|inner| inner.slice_rows(..rows)).transpose()?;
        let gains = self.view(own.and_then(|own| own.gains))?;
        let [gate, up] = [0, 1].map(|which| own.map(|_| &moe.plain[which].tensor));
        let shared = [gate, up, inner.as_ref(), gains.as_ref()].map(Argument::from);
        self.prepare(kernel, [&[x, weight, vectors, logits, ids, weights, map, order, tiles], &shared], true)
    }

    /// Everything after the router, which `has_run` unless the routing is the caller's.
    pub fn experts(&self, routing: &DeviceRouting, has_run: bool, out: &Tensor) -> Result<()> {
        let Self { moe: Moe { plan, map, .. }, kernels, stream, workspace, regions, .. } = self;
        if let Some(kernel) = kernels.preparer.as_ref().filter(|_| !has_run) {
            self.prepare(kernel, [&[self.x.into()], &[]], false)?;
        }
        if !(has_run && kernels.few) {
            kernels.sorter.launch(stream, &routing.ids, map.as_ref(), regions.sorted, workspace)?;
        }
        self.plain_expert(out, has_run && kernels.shared_with_router)?;
        let at = |place| self.at(place, None, out);
        for pass in 0..kernels.passes.len() {
            if let Some(kernel) = kernels.weigher.as_ref().filter(|_| plan.weighs_before(pass)) {
                self.weigh(kernel, routing, out)?;
            }
            self.pass(pass, routing, out)?;
            if let Some(kernel) = kernels.sum.as_ref().filter(|_| plan.sums_after(pass)) {
                let (parts, total) = (at(Place::Slots)?, at(Place::Sum)?);
                let gates = self.view(plan.summed_gates().and(regions.factors))?;
                let arguments = [Some(&parts), Some(&routing.ids), map.as_ref(), Some(&total), gates.as_ref()];
                kernel.launch(stream, &arguments.map(Argument::from))?;
            }
        }
        Ok(())
    }

    fn weigh(&self, kernel: &Variant, routing: &DeviceRouting, out: &Tensor) -> Result<()> {
        let x = self.at(if self.moe.plan.has_latent() { Place::Latent } else { Place::Tokens }, None, out)?;
        let Some(region) = self.regions.staged_slots else {
            let to = self.at(Place::Weighed, None, out)?;
            return kernel.launch(self.stream, &[&x, &routing.weights, &to].map(Argument::from));
        };
        let (to, stored) = (region.view(self.workspace)?, self.stored(self.kernels.staged_slots.map(|own| own.stack)));
        let [x, weights, ids, map, stored] =
            [Some(&x), Some(&routing.weights), Some(&routing.ids), self.moe.map.as_ref(), stored].map(Argument::from);
        kernel.launch(self.stream, &[x, weights, ids, map, stored, Some(&to).into()])
    }

    fn plain_expert(&self, out: &Tensor, has_inner: bool) -> Result<()> {
        let &Self { moe, kernels, stream, workspace, .. } = self;
        let ([first, second], [gate, up, down]) = (&kernels.plain[..], &moe.plain[..]) else { return Ok(()) };
        let (own, x) = (self.pool(None), self.at(Place::Tokens, None, out)?);
        let (inner, gains) = (own.inner.view(workspace)?, self.view(own.gains)?);
        let to = if moe.plan.has_latent() {
            self.at(Place::Shared, None, out)?
        } else {
            // The last slot of each token.
            let (all, top_k) = (self.at(Place::Slots, None, out)?, kernels.call.top_k);
            let (offset, stride) = (all.byte_offset() + top_k * all.row_stride_bytes(), (top_k + 1) * all.row_stride());
            Tensor::from_buffer(workspace.clone(), offset, all.dtype(), x.shape(), stride)?
        };
        let [gate, up, down] = [gate, up, down].map(|layer| Some(&layer.tensor));
        if !has_inner {
            first.launch(stream, &[Some(&x), gate, up, Some(&inner), gains.as_ref()].map(Argument::from))?;
        }
        second.launch(stream, &[Some(&inner), down, None, Some(&to), gains.as_ref()].map(Argument::from))
    }

    pub fn pass(&self, index: usize, routing: &DeviceRouting, out: &Tensor) -> Result<()> {
        let Self { moe, kernels, stream, workspace, regions, .. } = self;
        let (pass, built) = (&moe.plan.passes[index], &kernels.passes[index]);
        let grouped = match built {
            BuiltPass::Packed(built) => built.product.grouped.unwrap_or_default(),
            BuiltPass::Plain(_, grouped) => **grouped,
        };
        let pool = pass.pool.map(|_| self.pool(pass.pool));
        let at = |place| self.at(place, pool, out);
        let (x, to, order) = (at(pass.from)?, at(pass.to)?, regions.sorted.order.view(workspace)?);
        let (table, most) = kernels.table_of(moe, index, self.x.rows());
        let tiles = regions.sorted.table(&regions.sorted.tiles.view(workspace)?, table, most)?;
        let gains = self.view(grouped.gains.and(pool).and_then(|pool| pool.gains))?;
        let (shared, gates) =
            (grouped.shared.map(|_| at(Place::Shared)).transpose()?, self.view(grouped.gates.and(regions.factors))?);
        let factors = grouped.factors.map(|_| &routing.weights);

        let kernel = match built {
            BuiltPass::Plain(kernel, _) => kernel,
            BuiltPass::Packed(product) => {
                let inner = pool.and_then(|pool| pool.quantized);
                let staged = match pass.from {
                    Place::Inner => inner,
                    Place::Weighed => regions.staged_slots,
                    _ => kernels.forms[index].and_then(|form| regions.quantized[form]),
                };
                let staged = staged.filter(|_| grouped.is_staged);
                let x = staged.map_or_else(|| Ok(QuantizedTensor::from(&x)), |region| region.view(workspace))?;
                let next = built.next_input().and(inner).map(|region| region.view(workspace)).transpose()?;
                let stored = self.stored(Some(pass.stacks.end));
                let mut stacks = moe.stacks[pass.stacks.clone()].iter().filter_map(Held::packed);
                let first = stacks.next().expect("a product has quantized weights");
                let operands = Operands {
                    stacks: std::slice::from_ref(first),
                    up: stacks.next(),
                    x: &x,
                    out: &to,
                    tiles: Some(&tiles),
                    order: Some(&order),
                    factors,
                    total: [Some(&routing.ids), moe.map.as_ref(), Some(&at(Place::Sum)?)],
                    gains: gains.as_ref(),
                    next: stored.zip(next.as_ref()),
                    shared: [shared.as_ref(), gates.as_ref()],
                };
                return product.launch(stream, &operands, workspace, regions.scratch);
            }
        };
        let parts = |stack: Option<usize>| {
            let stack = stack.and_then(|stack| moe.stacks[stack].plain());
            (stack.map(|stack| &stack.weights), stack.and_then(|stack| stack.bias.as_ref()))
        };
        let [x, tiles, order, to] = [&x, &tiles, &order, &to].map(Some);
        if pass.to != Place::Inner {
            let (w, bias) = parts(Some(pass.stacks.start));
            let arguments = [x, w, bias, tiles, order, factors, to, gains.as_ref(), shared.as_ref(), gates.as_ref()];
            return kernel.launch(stream, &arguments.map(Argument::from));
        }
        let (sides, is_given) = moe.plan.plain_sides(pass);
        let ([(gate, gate_bias), (up, up_bias)], given) =
            (sides.map(parts), is_given.then(|| at(Place::Half)).transpose()?);
        let arguments = [x, gate, up, gate_bias, up_bias, given.as_ref(), tiles, order, to, gains.as_ref()];
        kernel.launch(stream, &arguments.map(Argument::from))
    }
}
