//! An MoE block as the tuner and bundles see it: one problem for each of its GEMMs and each number of tokens.

use std::sync::{Arc, Mutex, PoisonError};

use bittile::tune::{Bench, Expected, Problem, Search, Size, Tunable};
use bittile::{Buffer, Device, DeviceInfo, Family, Result, RowRange, Stream, Tensor, Tiling};
use bittile_formats::{Expert, MoeBlock, Router, Routing, reference};

use super::launch::{Prepared, Run};
use super::load::{ProductSearch, realistic_routing};
use super::plan::{member, projections};
use super::{DeviceRouting, Moe, MoeOptions, MoePlan};
use crate::gemm::Schedule;
use crate::input::needs_extremes;
use crate::verify::random_input;

/// The input repeats this many different rows, and each stack this many different experts, so the f64 reference stays
/// cheap for any block. No tile's side is a multiple of either.
const DISTINCT_ROWS: usize = 7;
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
    /// The index of the product.
    index: usize,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    block: MoeBlock,
    plan: MoePlan,
    /// Made on first use.
    fixture: Mutex<Option<Arc<Fixture>>>,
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
        let shared = Arc::new(Shared { block: block.clone(), plan, fixture: Mutex::default() });
        let steps = ranges.into_iter().flat_map(|range| shared.plan.rules.steps_for(&range.rows()));
        let calls = steps.map(|&tokens| shared.plan.dense_call(tokens));
        let searches = calls.flat_map(|call| shared.plan.searches(&call).into_iter().enumerate());
        Ok(searches.map(|(index, search)| Self { search, index, shared: shared.clone() }).collect())
    }
}

impl Search for MoeTuning {
    fn problem(&self) -> Result<Problem> {
        self.search.problem()
    }

    fn candidates(&self) -> Vec<Tiling> {
        self.search.candidates()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        self.search.variants(tiling)
    }

    fn admits(&self, tiling: Tiling) -> bool {
        self.search.admits(tiling)
    }
}

impl Tunable for MoeTuning {
    fn size(&self) -> Size {
        self.search.size()
    }

    fn modelled_cycles(&self, tiling: Tiling) -> Option<f64> {
        self.search.modelled_cycles(tiling)
    }

    fn bench(&self, device: &Device) -> Result<Box<dyn Bench + '_>> {
        let fixture = self.shared.fixture(device)?;
        let (plan, hidden) = (&fixture.moe.plan, fixture.moe.plan.hidden());
        let tokens = self.search.tokens.min(if device.is_simulated() { REDUCED[0] } else { usize::MAX });
        let routing = realistic_routing(tokens, plan.experts(), plan.top_k(), 0);
        let x: Vec<f32> = fixture.rows.iter().copied().cycle().take(tokens * hidden).collect();
        let position = plan.members.iter().position(|&own| own == fixture.leaders[self.index / 2]).unwrap_or(0);
        Ok(Box::new(MoeBench {
            index: 2 * plan.banks.partition_point(|bank| bank.positions.end <= position) + self.index % 2,
            x: Tensor::from_f32(device, plan.dtype(), [tokens, hidden], &x)?,
            routing: DeviceRouting::from_host(device, &routing)?,
            out: Tensor::new(device, plan.out(), [tokens, hidden])?,
            expected: fixture.expected(&routing)?,
            workspace: Buffer::new(device, 0)?,
            candidate: None,
            fixture,
        }))
    }
}

#[derive(Debug)]
struct Fixture {
    moe: Moe,
    /// For each bank of the real block, one of its members in this one.
    leaders: Vec<usize>,
    rows: Vec<f32>,
    /// The output of each position for those rows.
    outputs: Vec<Arc<[f64]>>,
    tolerance: f32,
}

impl Shared {
    fn fixture(&self, device: &Device) -> Result<Arc<Fixture>> {
        let mut known = self.fixture.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(fixture) = known.as_ref().filter(|fixture| fixture.moe.device() == device) {
            return Ok(fixture.clone());
        }
        let (block, leaders) = if device.is_simulated() { self.reduced()? } else { self.repeating() };
        let moe = Moe::with_options(device, &block, self.plan.options())?;
        let stacks = || moe.stacks.iter().flatten().map(|stack| stack.plan.plan);
        // A scale per tensor depends on which rows an expert gets, unless they are all the same.
        let distinct =
            if stacks().any(|plan| plan.input.as_ref().is_some_and(needs_extremes)) { 1 } else { DISTINCT_ROWS };
        let rows = random_input(&block.experts[0].gate, distinct, 0);
        let mut outputs: Vec<Arc<[f64]>> = Vec::new();
        for bank in &moe.plan.banks {
            for position in bank.positions.clone() {
                let repeats = !device.is_simulated() && position >= bank.positions.start + DISTINCT_EXPERTS;
                let compute = || reference::expert(member(&block, moe.plan.members[position]), block.activation, &rows);
                outputs.push(if repeats { outputs[position - DISTINCT_EXPERTS].clone() } else { compute()?.into() });
            }
        }
        // An inner activation near a tie may round the other way, by one step of its type.
        let narrowest = stacks().filter_map(|plan| plan.scheme.input).map(|input| input.dtype.bits()).min();
        let tolerance = narrowest.map_or(0.05, |bits| if bits < 8 { 0.4 } else { 0.12 });
        Ok(known.insert(Arc::new(Fixture { moe, leaders, rows, outputs, tolerance })).clone())
    }

    /// The block at its full size, with the first few experts of each bank over and over.
    fn repeating(&self) -> (MoeBlock, Vec<usize>) {
        let (mut block, members) = (self.block.clone(), &self.plan.members);
        // Its kernels are not tuned.
        block.plain_shared = None;
        for bank in &self.plan.banks {
            for (nth, position) in bank.positions.clone().enumerate() {
                let model = member(&self.block, members[bank.positions.start + nth % DISTINCT_EXPERTS]).clone();
                match block.experts.get_mut(members[position]) {
                    Some(expert) => *expert = model,
                    None => block.shared = Some(model),
                }
            }
        }
        (block, self.plan.banks.iter().map(|bank| members[bank.positions.start]).collect())
    }

    /// A corner of the first few experts of each bank, with the same ragged edges.
    fn reduced(&self) -> Result<(MoeBlock, Vec<usize>)> {
        let corner = |side: usize, most: usize| 0..side.min(most + side % 128);
        let hidden = corner(self.plan.hidden(), REDUCED[1]);
        let reduce = |expert: &Expert| {
            let (inner, [gate, up, down]) = (corner(expert.inner(), REDUCED[2]), projections(expert));
            let [gate, up] = [gate, up].map(|layer| layer.slice_rows(inner.clone())?.slice_cols(hidden.clone()));
            Expert::new(gate?, up?, down.slice_rows(hidden.clone())?.slice_cols(inner)?)
        };
        let (mut experts, mut leaders) = (Vec::new(), Vec::new());
        for bank in &self.plan.banks {
            // A bank of the shared expert alone comes last, where that expert's index is too.
            leaders.push(experts.len());
            let routed = self.plan.members[bank.positions.clone()].iter().filter_map(|&at| self.block.experts.get(at));
            experts.extend(routed.take(DISTINCT_EXPERTS).map(reduce).collect::<Result<Vec<_>, _>>()?);
        }
        let router = Router::external(experts.len(), hidden.len(), self.plan.top_k().min(experts.len()).min(2))?;
        let shared = self.block.shared.as_ref().map(reduce).transpose()?;
        Ok((MoeBlock::new(router, self.block.activation, experts, shared)?, leaders))
    }
}

impl Fixture {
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

struct MoeBench {
    fixture: Arc<Fixture>,
    /// The product's index in the fixture.
    index: usize,
    x: Tensor,
    routing: DeviceRouting,
    out: Tensor,
    expected: Expected,
    workspace: Buffer,
    candidate: Option<Prepared>,
}

impl MoeBench {
    fn with_run(&self, stream: &Stream, body: impl FnOnce(Run) -> Result<()>) -> Result<()> {
        let (Some(prepared), moe) = (&self.candidate, &self.fixture.moe) else { return Ok(()) };
        let layout = prepared.layout(moe, self.x.rows());
        body(Run { moe, prepared, stream, x: &self.x, workspace: &self.workspace, layout })
    }
}

impl Bench for MoeBench {
    fn check(&mut self, stream: &Stream, mut tiling: Tiling) -> Result<Option<String>> {
        let (moe, call) = (&self.fixture.moe, self.fixture.moe.plan.dense_call(self.x.rows()));
        if tiling.batch_invariant && tiling.split > 1 {
            // That split follows the shape, which may have been reduced.
            let weights = moe.plan.searches(&call)[self.index].product.deepest();
            tiling.split = Schedule::invariant_split(weights.n, weights.k);
        }
        let candidate = self.candidate.insert(moe.build(call, |index| (index == self.index).then_some(tiling))?);
        let needed = candidate.layout(moe, self.x.rows()).bytes;
        if needed > self.workspace.len() {
            self.workspace = Buffer::new(stream.device(), needed)?;
        }
        [self.out.buffer(), &self.workspace].into_iter().try_for_each(|buffer| buffer.poison(stream))?;
        self.with_run(stream, |run| run.experts(&self.routing, false, &self.out))?;
        self.expected.mismatch(stream, &self.out)
    }

    fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.with_run(stream, |run| run.product(self.index, &self.routing, &self.out))
    }
}
