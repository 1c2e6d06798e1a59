//! An MoE block as the tuner and bundles see it: one problem for each of its GEMMs and each number of tokens.

use std::sync::Arc;

use bittile::tune::Expected;
use bittile::{Buffer, Device, DeviceInfo, Result, RowRange, Stream, Tensor, Tiling};
use bittile_formats::{Expert, Latent, Layer, MoeBlock, Router, Routing, reference};

use super::launch::BlockKernels;
use super::passes::PassSearch;
use super::pools::member;
use super::{DeviceRouting, Moe, MoeOptions, MoePlan};
use crate::product::{ProductSearch, realistic_routing};
use crate::tuning::{DISTINCT_ROWS, Fixture, LayerBench, Subject, random_input, repeated_rows, tunable};

/// Each stack repeats this many different experts, so the f64 reference stays cheap for any block.
const DISTINCT_EXPERTS: usize = 3;
/// The tokens, H and I that the simulator checks.
const REDUCED: [usize; 3] = [75, 256, 128];

/// One GEMM of one block at one number of tokens, for a [`Tuner`](bittile::tune::Tuner) or a
/// [`Bundle`](bittile::Bundle).
///
/// Each candidate is checked inside a copy of the whole block against the f64 reference, and then timed alone. The
/// routing is skewed, and passes through the block's expert map, so each expert gets the rows that it really would.
#[derive(Clone, Debug)]
pub struct MoeTuning {
    search: PassSearch,
    pass: usize,
    shared: Arc<Shared>,
}

tunable!(MoeTuning);

#[derive(Debug)]
struct Shared {
    block: MoeBlock,
    plan: MoePlan,
    fixture: Fixture<BlockCopy>,
}

impl MoeTuning {
    /// The problems of `block` on `gpu` for `ranges` of tokens. The first range has four: at 1, 2, 4 and 8 tokens. It
    /// reads no code of the weights.
    pub fn new(
        gpu: &DeviceInfo,
        block: &MoeBlock,
        options: MoeOptions,
        ranges: impl IntoIterator<Item = RowRange>,
    ) -> Result<Vec<Self>> {
        let plan = MoePlan::new(gpu, block, options)?;
        let shared = Arc::new(Shared { block: block.clone(), plan, fixture: Fixture::new() });
        let mut steps = Vec::from_iter(ranges.into_iter().flat_map(|range| shared.plan.rules.steps_for(&range.rows())));
        // Several ranges share a step.
        steps.dedup();
        let calls = steps.into_iter().map(|&tokens| shared.plan.dense_call(tokens));
        let searches = calls.flat_map(|call| shared.plan.searches(&call).into_iter().enumerate());
        Ok(searches.map(|(pass, search)| Self { search, pass, shared: shared.clone() }).collect())
    }

    fn make_bench(&self, device: &Device) -> Result<LayerBench<BlockSubject>> {
        let copy = self.shared.fixture.on(device, || self.shared.copy(device))?;
        let plan = &copy.moe.plan;
        let tokens = self.search.rows().min(if device.is_simulated() { REDUCED[0] } else { usize::MAX });
        let mut routing = realistic_routing(tokens, plan.experts(), plan.top_k(), 0);
        if plan.weights_input {
            // Only then does an expert's output for a row follow from that row alone.
            routing.weights.fill(1.0);
        }
        let own = &self.shared.plan.passes[self.pass];
        let position = own.pool.and_then(|pool| plan.held.members.iter().position(|&at| at == copy.leaders[pool]));
        let pool = position.map(|position| plan.held.pools.partition_point(|pool| pool.positions.end <= position));
        let subject = BlockSubject {
            pass: plan
                .passes
                .iter()
                .position(|pass| (pass.pool, pass.to) == (pool, own.to))
                .expect("a copy has every pass"),
            x: repeated_rows(device, plan.dtype(), [tokens, plan.hidden()], &copy.rows)?,
            routing: DeviceRouting::from_host(device, &routing)?,
            copy: copy.clone(),
        };
        LayerBench::new(subject, Tensor::new(device, plan.out(), [tokens, plan.hidden()])?, copy.expected(&routing)?)
    }
}

#[derive(Debug)]
struct BlockCopy {
    moe: Moe,
    /// For each pool of the real block, one of its members in this one.
    leaders: Vec<usize>,
    rows: Vec<f32>,
    /// What each position adds to the output for those rows, and what the output is without any.
    outputs: Vec<Arc<[f64]>>,
    base: Vec<f64>,
    tolerance: f32,
}

impl Shared {
    fn copy(&self, device: &Device) -> Result<BlockCopy> {
        let (mut block, leaders) = if device.is_simulated() { self.reduced()? } else { self.repeating() };
        // The kernels that apply these are not tuned.
        (block.plain_shared, block.shared_gate, block.input_norm) = (None, None, None);
        let moe = Moe::with_options(device, &block, self.plan.options())?;
        let inputs = || moe.plan.held.stacks.iter().filter_map(|stack| stack.packed()?.plan.input);
        // A scale per tensor depends on which rows an expert gets, unless they are all the same.
        let distinct = if inputs().any(|input| input.needs_extremes()) { 1 } else { DISTINCT_ROWS };
        let rows = random_input(block.latent.as_ref().map_or(&block.experts[0].up, |latent| &latent.to), distinct, 0);

        // Without its quantizer and its bias, the way back from a latent space takes each expert's output apart.
        let mut linear = block.clone();
        let back = linear.latent.as_mut().map(|latent| (latent.from.scheme.input.take(), latent.from.bias.take()));
        let (rounding, bias) = back.unwrap_or_default();
        let output = |index: usize| {
            let Some(expert) = linear.experts.get(index) else {
                return reference::expert(member(&block, index), block.activation, &rows);
            };
            let mut alone =
                MoeBlock::unchecked(Router::external(1, block.hidden(), 1)?, block.activation, vec![expert.clone()]);
            alone.latent = linear.latent.clone();
            reference::moe(&alone, &rows, &Routing { top_k: 1, ids: vec![0; distinct], weights: vec![1.0; distinct] })
        };
        let mut outputs: Vec<Arc<[f64]>> = Vec::new();
        for pool in &moe.plan.held.pools {
            for position in pool.positions.clone() {
                let repeats = !device.is_simulated() && position >= pool.positions.start + DISTINCT_EXPERTS;
                let compute = || output(moe.plan.held.members[position]);
                outputs.push(if repeats { outputs[position - DISTINCT_EXPERTS].clone() } else { compute()?.into() });
            }
        }
        let base = bias.map_or(vec![0.0; block.hidden()], |bias| bias.into_iter().map(f64::from).collect());
        // An inner activation near a tie may round the other way, by one step of its type.
        let narrowest = inputs().map(|input| input.scheme.dtype.bits()).min();
        let tolerance = narrowest.map_or(0.05, |bits| if bits < 8 { 0.4 } else { 0.12 });
        let tolerance = if rounding.is_some() { 2.5 * tolerance } else { tolerance };
        Ok(BlockCopy { moe, leaders, rows, outputs, base, tolerance })
    }

    /// The block at its full size, with the first few experts of each pool over and over.
    fn repeating(&self) -> (MoeBlock, Vec<usize>) {
        let (mut block, held) = (self.block.clone(), &self.plan.held);
        for pool in &held.pools {
            for (nth, position) in pool.positions.clone().enumerate() {
                let model = member(&self.block, held.members[pool.positions.start + nth % DISTINCT_EXPERTS]).clone();
                match block.experts.get_mut(held.members[position]) {
                    Some(expert) => *expert = model,
                    None => block.shared = Some(model),
                }
            }
        }
        (block, held.pools.iter().map(|pool| held.members[pool.positions.start]).collect())
    }

    /// A corner of the first few experts of each pool, with the same ragged edges.
    fn reduced(&self) -> Result<(MoeBlock, Vec<usize>)> {
        let side = |side: usize, most: usize| side.min(most + side % 128);
        let corner = |layer: &Layer, [n, k]: [usize; 2]| {
            layer.slice_rows(0..side(layer.weights.rows(), n))?.slice_cols(0..side(layer.weights.cols(), k))
        };
        let [_, wide, inner] = REDUCED;
        let reduce = |expert: &Expert| {
            let mut own = expert.clone();
            (own.gate, own.up) = (corner(&expert.gate, [inner, wide])?, corner(&expert.up, [inner, wide])?);
            own.down = corner(&expert.down, [wide, inner])?;
            Ok::<_, bittile_formats::Error>(own)
        };
        let (mut experts, mut leaders, held) = (Vec::new(), Vec::new(), &self.plan.held);
        for pool in &held.pools {
            // A pool of the shared expert alone comes last, where that expert's index is too.
            leaders.push(experts.len());
            let routed = held.members[pool.positions.clone()].iter().filter_map(|&at| self.block.experts.get(at));
            experts.extend(routed.take(DISTINCT_EXPERTS).map(reduce).collect::<Result<Vec<_>, _>>()?);
        }
        let top_k = self.plan.top_k().min(experts.len()).min(2);
        let router = Router::external(experts.len(), side(self.plan.hidden(), wide), top_k)?;
        let mut block = MoeBlock::unchecked(router, self.block.activation, experts);
        (block.shared, block.weights_input) =
            (self.block.shared.as_ref().map(reduce).transpose()?, self.block.weights_input);
        if let Some(latent) = &self.block.latent {
            block.latent = Some(Latent::new(corner(&latent.to, [wide; 2])?, corner(&latent.from, [wide; 2])?));
        }
        Ok((block, leaders))
    }
}

impl BlockCopy {
    fn expected(&self, routing: &Routing) -> Result<Expected> {
        let (plan, hidden) = (&self.moe.plan, self.moe.plan.hidden());
        let shared = plan.slots.shared.filter(|_| plan.has_shared).map(|at| (at, 1.0));
        let slots = routing.ids.chunks(routing.top_k).zip(routing.weights.chunks(routing.top_k));
        let rows = slots.enumerate().flat_map(|(token, (ids, weights))| {
            let routed = ids.iter().map(|&id| plan.map[id as usize]).zip(weights.iter().copied());
            let mut row = self.base.clone();
            for (position, weight) in routed.chain(shared).filter(|(at, _)| *at >= 0) {
                let output = &self.outputs[position as usize][token * hidden % self.rows.len()..];
                row.iter_mut().zip(output).for_each(|(sum, value)| *sum += f64::from(weight) * value);
            }
            row
        });
        Ok(Expected::new(rows, hidden)?.tolerance(self.tolerance))
    }
}

struct BlockSubject {
    copy: Arc<BlockCopy>,
    /// The pass, in the copy.
    pass: usize,
    x: Tensor,
    routing: DeviceRouting,
}

impl Subject for BlockSubject {
    type Kernels = BlockKernels;

    fn search(&self) -> ProductSearch {
        let plan = &self.copy.moe.plan;
        let searches = plan.searches(&plan.dense_call(self.x.rows()));
        searches[self.pass].packed().expect("only a pass of quantized weights splits K").clone()
    }

    fn build(&self, tiling: Tiling) -> Result<(BlockKernels, usize)> {
        let moe = &self.copy.moe;
        let call = moe.plan.dense_call(self.x.rows());
        let mut searches = moe.plan.searches(&call);
        for (pass, search) in searches.iter_mut().enumerate() {
            match search {
                PassSearch::Packed(search) => search.forced = (pass == self.pass).then_some(tiling),
                PassSearch::Plain(search) if pass == self.pass => search.variant.1 = tiling,
                PassSearch::Plain(_) => {}
            }
        }
        let kernels = moe.build(call, searches)?;
        let bytes = kernels.regions(moe, self.x.rows()).bytes;
        Ok((kernels, bytes))
    }

    fn launch(
        &self,
        stream: &Stream,
        kernels: &BlockKernels,
        out: &Tensor,
        workspace: &Buffer,
        whole: bool,
    ) -> Result<()> {
        let Self { copy, pass, x, routing } = self;
        let launcher = copy.moe.start(stream, kernels, [x, out, &routing.ids, &routing.weights], workspace)?;
        if whole { launcher.experts(routing, false, out) } else { launcher.pass(*pass, routing, out) }
    }
}
