//! Everything about a block that can be decided without a device: its pools, its kernels and their tilings.

use std::fmt;
use std::ops::Range;

use bittile::lang::MatrixSpec;
use bittile::tune::{PlanRecord, first_that_fits};
use bittile::{CostModel, DeviceInfo, Family, Result, RowRange, Tiling};
use bittile_formats::{DType, Expert, Layer, MoeBlock, Regularized};
use serde::Serialize;

use super::plain::PlainPlan;
use super::router::RouterPlan;
use super::rules::TokenRules;
use super::sorter::Sort;
use super::{MAX_EXPERTS, MAX_TOP_K};
use crate::call::arena::{aligned, contiguous, unscaled};
use crate::call::{Call, describe_ends};
use crate::device::experts::{Rows, Slots, gains_spec, routing_specs, sum_slots};
use crate::invalid;
use crate::keys::{self, BlockContext};
use crate::product::{ExpertLoad, Gated, Grouped, Load, Product, ProductSearch, Total, realistic_routing};
use crate::weights::{StackPlan, kind_of};

/// Choices that a block is loaded with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MoeOptions {
    /// Makes a token's experts, weights and output bits independent of the other tokens, and of the tilings.
    pub batch_invariant: bool,
    /// Runs every M with these tilings of gate and up and of down. The first has `n` columns of each of its two.
    pub tilings: Option<[Tiling; 2]>,
}

impl MoeOptions {
    /// Sets [`batch_invariant`](Self#structfield.batch_invariant).
    #[must_use]
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Sets [`tilings`](Self#structfield.tilings).
    #[must_use]
    pub fn tilings(self, gate_up: Tiling, down: Tiling) -> Self {
        Self { tilings: Some([gate_up, down]), ..self }
    }
}

/// The places of a pool's two products.
pub(super) const GATE_UP: usize = 0;
pub(super) const DOWN: usize = 1;

/// Experts of one scheme and shape, which share launches. Most blocks are a single pool, the shared expert included.
#[derive(Clone, Debug)]
pub(super) struct Pool {
    pub positions: Range<usize>,
    pub gate: StackPlan,
    pub gated: Gated,
    pub down: StackPlan,
}

/// What one call's kernels are specialised on, besides the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlockCall {
    /// A [typical](TokenRules::typical) number.
    pub tokens: usize,
    pub top_k: usize,
    pub x: MatrixSpec,
    pub out: MatrixSpec,
}

impl Call for BlockCall {
    fn ends(&mut self) -> [&mut MatrixSpec; 2] {
        [&mut self.x, &mut self.out]
    }
}

impl fmt::Display for BlockCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "about {} tokens with top-{}, {}", self.tokens, self.top_k, describe_ends(unscaled(self.x), self.out))
    }
}

/// One launch of a block.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// The kernel's name.
    pub kernel: &'static str,
    /// Its tiling.
    pub tile: Tiling,
    /// The tensor-core and copy instructions that it uses.
    pub instructions: Vec<String>,
}

/// How one MoE block runs on one GPU.
#[derive(Clone, Debug)]
pub struct MoePlan {
    model: CostModel,
    options: MoeOptions,
    top_k: usize,
    pub(super) rules: TokenRules,
    pub(super) router: Option<RouterPlan>,
    pub(super) pools: Vec<Pool>,
    /// A shared expert that is not quantized. Its position follows those of the pools.
    pub(super) plain: Option<PlainPlan>,
    pub(super) slots: Slots,
    /// The position of each of the router's experts, or -1.
    pub(super) map: Vec<i32>,
    /// The expert at each position, as an index for [`member`].
    pub(super) members: Vec<usize>,
}

/// One of the block's routed experts, or after those the shared one.
pub(super) fn member(block: &MoeBlock, index: usize) -> &Expert {
    block.experts.get(index).or(block.shared.as_ref()).expect("members are numbered from the block's experts")
}

pub(super) fn projections(expert: &Expert) -> [&Layer; 3] {
    [&expert.gate, &expert.up, &expert.down]
}

/// Whether one staged input serves both layers.
pub(super) fn take_input_alike([gate, up]: [(&Layer, &Regularized); 2]) -> bool {
    (gate.0.scheme.input.is_none() || gate.0.input == up.0.input) && gate.1.columns == up.1.columns
}

/// The layers of one stack, and how each is packed.
pub(super) type Contents<'a> = (Vec<&'a Layer>, Vec<Regularized>);

impl MoePlan {
    /// Plans `block` for `gpu`. It reads no code of the weights.
    pub fn new(gpu: &DeviceInfo, block: &MoeBlock, options: MoeOptions) -> Result<Self> {
        Ok(Self::with_contents(gpu, block, options)?.0)
    }

    pub(super) fn with_contents<'a>(
        gpu: &DeviceInfo,
        block: &'a MoeBlock,
        mut options: MoeOptions,
    ) -> Result<(Self, Vec<[Contents<'a>; 3]>)> {
        check_block(block)?;
        options.batch_invariant |= options.tilings.iter().flatten().any(|t| t.batch_invariant);
        options.tilings = options.tilings.map(|both| both.map(|t| t.batch_invariant(options.batch_invariant)));

        let kind = |index: usize| projections(member(block, index)).map(kind_of);
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for index in 0..block.experts.len() + usize::from(block.shared.is_some()) {
            match groups.iter_mut().find(|group| kind(group[0]) == kind(index)) {
                Some(group) => group.push(index),
                None => groups.push(vec![index]),
            }
        }
        let (mut pools, mut contents) = (Vec::<Pool>::new(), Vec::new());
        for group in &groups {
            let stack = |which: usize| {
                let layers: Vec<&Layer> = group.iter().map(|&index| projections(member(block, index))[which]).collect();
                StackPlan::new(gpu, &layers, options.batch_invariant).map(|(plan, arranged)| (plan, (layers, arranged)))
            };
            let ((gate, gates), (up, ups), (down, downs)) = (stack(0)?, stack(1)?, stack(2)?);
            let alike = |at: usize| take_input_alike([&gates, &ups].map(|(layers, packed)| (layers[at], &packed[at])));
            let apart = gate.plan.input != up.plan.input || !(0..group.len()).all(alike);
            let first = pools.last().map_or(0, |pool| pool.positions.end);
            let gated = Gated { up, apart, activation: block.activation };
            pools.push(Pool { positions: first..first + group.len(), gate, gated, down });
            contents.push([gates, ups, downs]);
        }

        let members = groups.concat();
        let position = |index: usize| members.iter().position(|&own| own == index).map(|position| position as i32);
        let map = block.expert_map.iter().map(|&held| usize::try_from(held).ok().and_then(position).unwrap_or(-1));
        let (arithmetic, activation) = (pools[0].gate.plan, block.activation);
        let rules = TokenRules::new(gpu, &pools[0].gate)?;
        let plain = block.plain_shared.as_ref();
        let plain = plain.map(|expert| PlainPlan {
            inner: expert.inner(),
            activation,
            target: arithmetic.target,
            gains: rules.wide_inner.then(|| gains_spec(expert.inner())),
        });
        let shared = position(block.experts.len()).or(plain.map(|_| members.len() as i32));
        let held = (members.len() + usize::from(plain.is_some())) as i32;
        let plan = Self {
            model: CostModel::new(gpu, arithmetic.target),
            options,
            top_k: block.router.top_k,
            rules,
            router: RouterPlan::new(&block.router, arithmetic.scheme.dtype),
            slots: Slots { experts: block.router.experts() as i32, held, shared },
            plain,
            map: map.collect(),
            pools,
            members,
        };
        Ok((plan, contents))
    }

    /// H, the width of a token.
    pub fn hidden(&self) -> usize {
        self.pools[0].gate.inputs
    }

    /// The number of the router's experts, on all ranks.
    pub fn experts(&self) -> usize {
        self.map.len()
    }

    /// How many of them the router gives each token.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// The model's type, which the input has.
    pub fn dtype(&self) -> DType {
        self.pools[0].gate.plan.scheme.dtype
    }

    /// The type of the output, unless a call is prepared for another.
    pub fn out(&self) -> DType {
        self.pools[0].down.plan.scheme.out
    }

    /// The options in force.
    pub fn options(&self) -> MoeOptions {
        self.options
    }

    /// What `forward` launches untuned for `tokens` rows of contiguous tensors, in order. It needs no LLVM.
    pub fn steps(&self, tokens: usize) -> Result<Vec<Step>> {
        let step = |(family, tile): (Family, Tiling)| {
            let scheduled = family.trace(self.pools[0].gate.plan.target, tile)?.schedule()?;
            Ok(Step { kernel: family.name(), tile, instructions: scheduled.summary().instructions.clone() })
        };
        let call = self.dense_call(tokens);
        let (router, sort) = (self.router_variant(&call), self.sort(&call));
        let sort = (router.is_none() || sort.few.is_none()).then(|| sort.variant());
        let first = router.into_iter().chain(sort).chain(self.plain_variants(&call));
        let mut steps = first.map(step).collect::<Result<Vec<_>>>()?;
        for search in self.searches(&call).iter().flatten() {
            steps.extend(search.product.input_kernels().into_iter().map(step).collect::<Result<Vec<_>>>()?);
            steps.push(first_that_fits(search.untuned(), |tiling| step((search.product.gemm(tiling), tiling)))?);
        }
        steps.extend(self.sum_variant(&call).map(step).transpose()?);
        Ok(steps)
    }

    /// The call with contiguous tensors that start on 16 bytes.
    pub(super) fn dense_call(&self, tokens: usize) -> BlockCall {
        let [x, out] = [self.dtype(), self.out()].map(|dtype| contiguous(dtype, self.hidden()));
        BlockCall { tokens: self.rules.typical(tokens), top_k: self.top_k, x, out }
    }

    /// Whether ids are not their own positions.
    pub(super) fn is_mapped(&self) -> bool {
        !self.map.iter().copied().eq(0..self.slots.experts)
    }

    /// The most slots of one token that can go to `positions`.
    pub(super) fn slots_among(&self, positions: &Range<usize>, top_k: usize) -> usize {
        let shared = usize::from(self.slots.shared.is_some_and(|at| positions.contains(&(at as usize))));
        shared + if positions.len() > shared { top_k } else { 0 }
    }

    pub(super) fn sort(&self, call: &BlockCall) -> Sort {
        let stacks: Vec<_> = self.pools.iter().map(|pool| pool.positions.clone()).collect();
        let forced = self.options.tilings.as_ref().map_or(&[][..], |both| both);
        Sort::new(&self.rules, self.slots, [call.tokens, call.top_k], self.is_mapped(), &stacks, forced)
    }

    pub(super) fn router_variant(&self, call: &BlockCall) -> Option<(Family, Tiling)> {
        let (router, sort) = (self.router.filter(|_| call.top_k == self.top_k)?, self.sort(call));
        Some((router.family(call.x, &sort), router.tiling(call.tokens, &sort, self.options.batch_invariant)))
    }

    pub(super) fn plain_variants(&self, call: &BlockCall) -> Vec<(Family, Tiling)> {
        let (ends, batch_invariant) = ([call.x, self.outputs(call)], self.options.batch_invariant);
        self.plain.iter().flat_map(|plain| plain.variants(call.tokens, ends, batch_invariant)).collect()
    }

    /// Each slot's weighted output.
    pub(super) fn outputs(&self, call: &BlockCall) -> MatrixSpec {
        let wide = self.rules.has_wide_outputs(call.tokens, call.out.dtype) || self.options.batch_invariant;
        aligned(if wide { DType::F32 } else { call.out.dtype }, self.hidden())
    }

    /// Those outputs as stored keys name them, whatever the rules. Their type changes no main loop, so winners hold.
    fn keyed_outputs(&self, call: &BlockCall) -> MatrixSpec {
        aligned(keys::slot_output_type(call.tokens, call.out.dtype, self.options.batch_invariant), self.hidden())
    }

    /// The kernel that sums the slots, unless they are so few that the last GEMM does.
    pub(super) fn sum_variant(&self, call: &BlockCall) -> Option<(Family, Tiling)> {
        let (sort, [ids, _]) = (self.sort(call), routing_specs(call.top_k));
        let family = || sum_slots::family(self.outputs(call), ids, sort.map, call.out, self.slots);
        sort.few.is_none().then(|| (family(), Tiling::new(1, self.hidden().next_power_of_two().min(1024) as i32, 1)))
    }

    /// The products of a call: for each pool gate and up, then down.
    pub(super) fn searches(&self, call: &BlockCall) -> Vec<[ProductSearch; 2]> {
        let sort = self.sort(call);
        let counts = self.counts(call);
        let context = self.context(call, &sort);
        let height = self.rules.height_for_few(call.tokens);
        let of_pool = |pool: &Pool| {
            let products = self.products(pool, call, &sort);
            [GATE_UP, DOWN].map(|half| ProductSearch {
                product: products[half],
                load: Load::Experts(ExpertLoad {
                    tokens: call.tokens,
                    served: self.rules.served(call.tokens),
                    counts: counts[pool.positions.clone()].to_vec(),
                    most_rows: call.tokens * self.slots_among(&pool.positions, call.top_k),
                    height,
                    may_persist: height.is_none(),
                    context: context.clone(),
                    keyed_out: (half == DOWN).then(|| self.keyed_outputs(call)),
                }),
                model: self.model,
                batch_invariant: self.options.batch_invariant,
                forced: self.options.tilings.map(|both| both[half]),
                plans: self.records(call),
                others: Vec::new(),
            })
        };
        let mut searches: Vec<_> = self.pools.iter().map(of_pool).collect();
        let others = [self.router_variant(call), Some(sort.variant()), self.sum_variant(call)];
        searches[0][GATE_UP].others.extend(others.into_iter().flatten().chain(self.plain_variants(call)));
        searches
    }

    fn products(&self, pool: &Pool, call: &BlockCall, sort: &Sort) -> [Product; 2] {
        let [ids, factors] = routing_specs(call.top_k);
        let per_token = Some(sort.per_token() as i32);
        // A quantizer reads any type. Only the tensor cores need f16, and so gains.
        let is_quantized = pool.down.plan.input.is_some();
        let inner_type = if self.rules.wide_inner && is_quantized { DType::F32 } else { self.dtype() };
        let inner = aligned(inner_type, pool.down.inputs);
        let gains = (self.rules.wide_inner && !is_quantized).then(|| gains_spec(pool.down.inputs));
        let sums_slots = pool.positions.end == self.members.len() && sort.few.is_some();
        let product = |stack, x, rows, out, grouped| Product {
            fused: None,
            stack,
            x: unscaled(x),
            quantized: false,
            range: RowRange::of(rows),
            out,
            grouped: Some(Grouped { gains, ..grouped }),
        };
        let gate_up =
            Grouped { rows: Rows { gather: per_token, scatter: None }, gated: Some(pool.gated), ..Grouped::default() };
        let down = Grouped {
            rows: Rows { gather: None, scatter: per_token },
            factors: Some(factors),
            total: sums_slots.then_some(Total { ids, map: sort.map, out: call.out, slots: self.slots }),
            ..Grouped::default()
        };
        [
            product(pool.gate, call.x, call.tokens, inner, gate_up),
            product(pool.down, inner, call.tokens * sort.per_token(), self.outputs(call), down),
        ]
    }

    fn context(&self, &BlockCall { top_k, x, out, .. }: &BlockCall, sort: &Sort) -> String {
        let context = BlockContext {
            x,
            out,
            top_k,
            slots: self.slots,
            pools: self.pools.iter().map(|pool| pool.positions.end).collect(),
            plain: self.plain.map(|plain| plain.inner),
            mapped: sort.map.is_some(),
            router: self.router.map(|router| router.rule),
        };
        context.text()
    }

    /// What a bundle keeps of this plan.
    fn records(&self, call: &BlockCall) -> Vec<PlanRecord> {
        let stacks = self.pools.iter().flat_map(|pool| [pool.gate, pool.gated.up, pool.down]);
        let mut records: Vec<_> = stacks.map(|stack| stack.record()).collect();
        records.push(self.rules.record(&self.pools[0].gate));
        records.extend(self.rules.record_outputs(&self.pools[0].gate, call.tokens, call.out.dtype));
        records
    }

    /// The rows of each position under the routing that tuning runs.
    fn counts(&self, call: &BlockCall) -> Vec<u32> {
        let mut counts = vec![0; self.slots.held as usize];
        let routing = realistic_routing(call.tokens, self.experts(), call.top_k, 0);
        let routed = routing.ids.iter().map(|&id| self.map[id as usize]);
        let shared = self.slots.shared.into_iter().flat_map(|shared| std::iter::repeat_n(shared, call.tokens));
        routed.chain(shared).filter(|&position| position >= 0).for_each(|position| counts[position as usize] += 1);
        counts
    }
}

fn check_block(block: &MoeBlock) -> Result<()> {
    block.validate()?;
    let (router, activation) = (&block.router, block.activation);
    let is_new =
        matches!(router.kind, bittile_formats::RouterKind::Scored(_) | bittile_formats::RouterKind::SparseMixer)
            || matches!(
                activation,
                bittile_formats::Activation::Relu2 | bittile_formats::Activation::ClampedSilu { .. }
            )
            || router.expert_scales.is_some()
            || router.norm.is_some()
            || router.logit_scale != 1.0
            || block.shared_gate.is_some()
            || block.weights_input
            || block.input_norm.is_some()
            || block.latent.is_some()
            || !block.layers().all(Layer::is_quantized)
            || !block.experts.iter().chain(&block.shared).all(Expert::is_gated);
    if is_new {
        return Err(invalid("no kernel runs a block of this description yet"));
    }
    let (experts, top_k) = (block.router.experts().max(block.experts.len()), block.router.top_k);
    if experts > MAX_EXPERTS || top_k > MAX_TOP_K {
        let limits = format!("the limits are {MAX_EXPERTS} experts and top-{MAX_TOP_K}");
        return Err(invalid(format!("the block has {experts} experts and top-{top_k}; {limits}")));
    }
    let (first, mut layers) = (&block.experts[0].gate, block.experts.iter().chain(&block.shared).flat_map(projections));
    match layers.find(|layer| layer.scheme.dtype != first.scheme.dtype) {
        Some(other) => Err(invalid(format!(
            "the layers of a block share one model type, but {:?} is {} and {:?} is {}",
            first.name, first.scheme.dtype, other.name, other.scheme.dtype
        ))),
        None => Ok(()),
    }
}
