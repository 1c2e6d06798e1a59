//! An MoE block as the tuner and bundles see it: one problem for each of its GEMMs and each number of tokens.

use std::sync::Arc;

use bittile::tune::Expected;
use bittile::{Buffer, Device, DeviceInfo, Result, RowRange, Stream, Tensor, Tiling};
use bittile_formats::{Expert, MoeBlock, Router, Routing, reference};

use super::launch::{BlockKernels, Which};
use super::plan::{member, projections};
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
    search: ProductSearch,
    which: Which,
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
        let all = || Which::all(shared.plan.pools.len());
        let searches = calls.flat_map(|call| all().zip(shared.plan.searches(&call).into_iter().flatten()));
        Ok(searches.map(|(which, search)| Self { search, which, shared: shared.clone() }).collect())
    }

    fn make_bench(&self, device: &Device) -> Result<LayerBench<BlockSubject>> {
        let copy = self.shared.fixture.on(device, || self.shared.copy(device))?;
        let plan = &copy.moe.plan;
        let tokens = self.search.rows().min(if device.is_simulated() { REDUCED[0] } else { usize::MAX });
        let routing = realistic_routing(tokens, plan.experts(), plan.top_k(), 0);
        let position = plan.members.iter().position(|&own| own == copy.leaders[self.which.pool]).unwrap_or(0);
        let subject = BlockSubject {
            which: Which { pool: plan.pools.partition_point(|pool| pool.positions.end <= position), ..self.which },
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
    /// The output of each position for those rows.
    outputs: Vec<Arc<[f64]>>,
    tolerance: f32,
}

impl Shared {
    fn copy(&self, device: &Device) -> Result<BlockCopy> {
        let (block, leaders) = if device.is_simulated() { self.reduced()? } else { self.repeating() };
        let moe = Moe::with_options(device, &block, self.plan.options())?;
        let stacks = || moe.stacks.iter().flatten().map(|stack| stack.plan.plan);
        // A scale per tensor depends on which rows an expert gets, unless they are all the same.
        let distinct =
            if stacks().any(|plan| plan.input.is_some_and(|input| input.needs_extremes())) { 1 } else { DISTINCT_ROWS };
        let rows = random_input(&block.experts[0].gate, distinct, 0);
        let mut outputs: Vec<Arc<[f64]>> = Vec::new();
        for pool in &moe.plan.pools {
            for position in pool.positions.clone() {
                let repeats = !device.is_simulated() && position >= pool.positions.start + DISTINCT_EXPERTS;
                let compute = || reference::expert(member(&block, moe.plan.members[position]), block.activation, &rows);
                outputs.push(if repeats { outputs[position - DISTINCT_EXPERTS].clone() } else { compute()?.into() });
            }
        }
        // An inner activation near a tie may round the other way, by one step of its type.
        let narrowest = stacks().filter_map(|plan| plan.scheme.input).map(|input| input.dtype.bits()).min();
        let tolerance = narrowest.map_or(0.05, |bits| if bits < 8 { 0.4 } else { 0.12 });
        Ok(BlockCopy { moe, leaders, rows, outputs, tolerance })
    }

    /// The block at its full size, with the first few experts of each pool over and over.
    fn repeating(&self) -> (MoeBlock, Vec<usize>) {
        let (mut block, members) = (self.block.clone(), &self.plan.members);
        // Its kernels are not tuned.
        block.plain_shared = None;
        for pool in &self.plan.pools {
            for (nth, position) in pool.positions.clone().enumerate() {
                let model = member(&self.block, members[pool.positions.start + nth % DISTINCT_EXPERTS]).clone();
                match block.experts.get_mut(members[position]) {
                    Some(expert) => *expert = model,
                    None => block.shared = Some(model),
                }
            }
        }
        (block, self.plan.pools.iter().map(|pool| members[pool.positions.start]).collect())
    }

    /// A corner of the first few experts of each pool, with the same ragged edges.
    fn reduced(&self) -> Result<(MoeBlock, Vec<usize>)> {
        let corner = |side: usize, most: usize| 0..side.min(most + side % 128);
        let hidden = corner(self.plan.hidden(), REDUCED[1]);
        let reduce = |expert: &Expert| {
            let (inner, [gate, up, down]) = (corner(expert.inner(), REDUCED[2]), projections(expert));
            let [gate, up] = [gate, up].map(|layer| layer.slice_rows(inner.clone())?.slice_cols(hidden.clone()));
            Expert::new(gate?, up?, down.slice_rows(hidden.clone())?.slice_cols(inner)?)
        };
        let (mut experts, mut leaders) = (Vec::new(), Vec::new());
        for pool in &self.plan.pools {
            // A pool of the shared expert alone comes last, where that expert's index is too.
            leaders.push(experts.len());
            let routed = self.plan.members[pool.positions.clone()].iter().filter_map(|&at| self.block.experts.get(at));
            experts.extend(routed.take(DISTINCT_EXPERTS).map(reduce).collect::<Result<Vec<_>, _>>()?);
        }
        let router = Router::external(experts.len(), hidden.len(), self.plan.top_k().min(experts.len()).min(2))?;
        let shared = self.block.shared.as_ref().map(reduce).transpose()?;
        Ok((MoeBlock::new(router, self.block.activation, experts, shared)?, leaders))
    }
}

impl BlockCopy {
    fn expected(&self, routing: &Routing) -> Result<Expected> {
        let (plan, hidden) = (&self.moe.plan, self.moe.plan.hidden());
        let slots = routing.ids.chunks(routing.top_k).zip(routing.weights.chunks(routing.top_k));
        let rows = slots.enumerate().flat_map(|(token, (ids, weights))| {
            let routed = ids.iter().map(|&id| plan.map[id as usize]).zip(weights.iter().copied());
            let mut row = vec![0.0; hidden];
            for (position, weight) in routed.chain(plan.slots.shared.map(|at| (at, 1.0))).filter(|(at, _)| *at >= 0) {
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
    /// The product's place in the copy.
    which: Which,
    x: Tensor,
    routing: DeviceRouting,
}

impl Subject for BlockSubject {
    type Kernels = BlockKernels;

    fn search(&self) -> ProductSearch {
        let plan = &self.copy.moe.plan;
        plan.searches(&plan.dense_call(self.x.rows()))[self.which.pool][self.which.half].clone()
    }

    fn build(&self, tiling: Tiling) -> Result<(BlockKernels, usize)> {
        let moe = &self.copy.moe;
        let call = moe.plan.dense_call(self.x.rows());
        let mut searches = moe.plan.searches(&call);
        searches.iter_mut().flatten().for_each(|search| search.forced = None);
        searches[self.which.pool][self.which.half].forced = Some(tiling);
        let kernels = moe.build(call, &searches)?;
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
        let Self { copy, which, x, routing } = self;
        let launcher = copy.moe.start(stream, kernels, [x, out, &routing.ids, &routing.weights], workspace)?;
        if whole { launcher.experts(routing, false, out) } else { launcher.product(*which, routing, out) }
    }
}
