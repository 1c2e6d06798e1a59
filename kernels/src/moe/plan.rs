//! Everything about a block that can be decided without a device: its pools, its kernels and their tilings.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use bittile::lang::MatrixSpec;
use bittile::tune::first_that_fits;
use bittile::{CostModel, DeviceInfo, Family, Result, Target, Tiling};
use bittile_formats::{Activation, DType, MoeBlock};
use serde::Serialize;

use super::passes::PassSearch;
use super::plain::PlainPlan;
use super::pools::{Pass, Place, Pools};
use super::projection::{Contents, HeldPlan};
use super::router::RouterPlan;
use super::rules::TokenRules;
use super::sorter::Sort;
use super::staging::Staged;
use super::tokens::{PreparationPlan, PreparationSpecs};
use super::{MAX_EXPERTS, MAX_TOP_K};
use crate::call::arena::{aligned, contiguous, unscaled};
use crate::call::{Call, describe_ends};
use crate::device::experts::{Slots, gains_spec, routing_specs, sum_slots, weigh_and_quantize, weigh_inputs};
use crate::invalid;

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
    pub(super) model: CostModel,
    pub(super) target: Target,
    options: MoeOptions,
    top_k: usize,
    hidden: usize,
    /// The model's type and the output's.
    types: [DType; 2],
    /// The columns that routed experts take and give.
    pub(super) width: usize,
    pub(super) activation: Activation,
    pub(super) weights_input: bool,
    pub(super) has_shared: bool,
    pub(super) rules: TokenRules,
    pub(super) router: Option<RouterPlan>,
    pub(super) preparation: PreparationPlan,
    pub(super) held: Pools,
    pub(super) passes: Vec<Pass>,
    /// A shared expert that is not quantized. Its position follows those of the pools.
    pub(super) plain: Option<PlainPlan>,
    pub(super) slots: Slots,
    /// The position of each of the router's experts, or -1.
    pub(super) map: Vec<i32>,
}

impl MoePlan {
    /// Plans `block` for `gpu`. It reads no code of the weights.
    pub fn new(gpu: &DeviceInfo, block: &MoeBlock, options: MoeOptions) -> Result<Self> {
        Ok(Self::with_contents(gpu, block, options)?.0)
    }

    pub(super) fn with_contents<'a>(
        gpu: &DeviceInfo,
        block: &'a MoeBlock,
        mut options: MoeOptions,
    ) -> Result<(Self, Vec<Contents<'a>>)> {
        check_block(block)?;
        options.batch_invariant |= options.tilings.iter().flatten().any(|t| t.batch_invariant);
        options.tilings = options.tilings.map(|both| both.map(|t| t.batch_invariant(options.batch_invariant)));

        let (held, contents) = Pools::new(gpu, block, options.batch_invariant)?;
        let position = |index: usize| held.members.iter().position(|&own| own == index);
        let map =
            block.expert_map.iter().map(|&own| usize::try_from(own).ok().and_then(position).map_or(-1, |at| at as i32));
        let (first, target, activation) = (&block.experts[0], gpu.target()?, block.activation);
        let dtype = first.up.scheme.dtype;
        let rules = match held.stacks.iter().find_map(HeldPlan::packed) {
            Some(stack) => TokenRules::new(gpu, &stack)?,
            None => TokenRules::today(dtype),
        };
        let plain = block.plain_shared.as_ref().map(|expert| expert.inner());
        let plain = plain.map(|inner| PlainPlan {
            inner,
            activation,
            target,
            gains: rules.wide_inner.then(|| gains_spec(inner)),
        });
        let needs_slot = plain.is_some() || block.latent.is_some();
        let shared = position(block.experts.len()).or(needs_slot.then_some(held.members.len()));
        let positions = shared.map_or(0, |at| at + 1).max(held.members.len()) as i32;
        let plan = Self {
            model: CostModel::new(gpu, target),
            top_k: block.router.top_k,
            hidden: block.hidden(),
            types: [dtype, first.down.scheme.out],
            width: first.up.weights.cols(),
            weights_input: block.weights_input,
            has_shared: block.shared.is_some() || plain.is_some(),
            router: RouterPlan::new(&block.router, dtype),
            preparation: PreparationPlan::new(block),
            passes: held.passes(shared, block.weights_input),
            slots: Slots {
                experts: block.router.experts() as i32,
                held: positions,
                shared: shared.map(|at| at as i32),
            },
            map: map.collect(),
            target,
            options,
            activation,
            rules,
            plain,
            held,
        };
        Ok((plan, contents))
    }

    /// H, the width of a token.
    pub fn hidden(&self) -> usize {
        self.hidden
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
        self.types[0]
    }

    /// The type of the output, unless a call is prepared for another.
    pub fn out(&self) -> DType {
        self.types[1]
    }

    /// The options in force.
    pub fn options(&self) -> MoeOptions {
        self.options
    }

    /// What `forward` launches untuned for `tokens` rows of contiguous tensors, in order. It needs no LLVM.
    pub fn steps(&self, tokens: usize) -> Result<Vec<Step>> {
        let step = |(family, tile): (Family, Tiling)| {
            let scheduled = family.trace(self.target, tile)?.schedule()?;
            Ok(Step { kernel: family.name(), tile, instructions: scheduled.summary().instructions.clone() })
        };
        let all = |variants: Vec<(Family, Tiling)>| variants.into_iter().map(step).collect::<Result<Vec<_>>>();
        let call = self.dense_call(tokens);
        let (router, sort) = (self.router_variant(&call), self.sort(&call));
        let sort = if router.is_none() || sort.few.is_none() { sort.variants() } else { Vec::new() };
        let first = Vec::from_iter(router.or_else(|| self.preparing_variant(&call)));
        let plain = self.plain_variants(&call).split_off(usize::from(self.shared_with_router(&call).is_some()));
        let mut steps = all([first, sort, plain].concat())?;
        let mut is_staged = false;
        for (index, mut search) in self.searches(&call).into_iter().enumerate() {
            steps.extend(self.weighing_variant(&call).filter(|_| self.weighs_before(index)).map(step).transpose()?);
            if std::mem::take(&mut is_staged) {
                search.skip_stage();
            }
            match search {
                PassSearch::Plain(search) => steps.push(step(search.variant)?),
                PassSearch::Packed(search) => {
                    steps.extend(all(search.product.input_kernels())?);
                    let gemm = first_that_fits(search.untuned(), |tiling| step((search.product.gemm(tiling), tiling)))?;
                    is_staged = search.product.next_input(gemm.tile).is_some();
                    steps.push(gemm);
                }
            }
            steps.extend(self.sum_variant(&call).filter(|_| self.sums_after(index)).map(step).transpose()?);
        }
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

    /// Whether the map gives one expert several ids.
    pub(super) fn merges_ids(&self) -> bool {
        let mut seen = HashSet::new();
        self.map.iter().any(|&position| position >= 0 && !seen.insert(position))
    }

    /// The most slots of one token that can go to `positions`.
    pub(super) fn slots_among(&self, positions: &Range<usize>, top_k: usize) -> usize {
        let shared = usize::from(self.slots.shared.is_some_and(|at| positions.contains(&(at as usize))));
        shared + if positions.len() > shared { top_k } else { 0 }
    }

    pub(super) fn has_latent(&self) -> bool {
        !self.held.latent().is_empty()
    }

    /// The runs of positions that passes work on. With few tokens, each has one table of tiles.
    pub(super) fn runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<_> = self.passes.iter().map(|pass| pass.positions.clone()).collect();
        runs.sort_by_key(|run| run.start);
        runs.dedup();
        runs
    }

    pub(super) fn sort(&self, call: &BlockCall) -> Sort {
        let forced = self.options.tilings.as_ref().map_or(&[][..], |both| both);
        let mut sort =
            Sort::new(&self.rules, self.slots, [call.tokens, call.top_k], self.is_mapped(), &self.runs(), forced);
        sort.few.iter_mut().for_each(|few| few.merges = call.tokens == 1 && self.merges_ids());
        sort
    }

    /// The kernels of a call that belong to no pass.
    pub(super) fn helpers(&self, call: &BlockCall) -> Vec<(Family, Tiling)> {
        let single = [self.preparing_variant(call), self.weighing_variant(call), self.sum_variant(call)];
        let first = self.router_variant(call).into_iter().chain(self.sort(call).variants());
        first.chain(single.into_iter().flatten()).chain(self.plain_variants(call)).collect()
    }

    /// What is done to each token before the passes, by a kernel that also `routes` or by another.
    pub(super) fn preparation(&self, call: &BlockCall, routes: bool) -> PreparationSpecs {
        self.preparation.specs(call.x, self.staged_tokens(call), routes)
    }

    pub(super) fn router_variant(&self, call: &BlockCall) -> Option<(Family, Tiling)> {
        let (router, sort) = (self.router.filter(|_| call.top_k == self.top_k)?, self.sort(call));
        let family = router.family(call.x, &sort, self.preparation(call, true), self.shared_with_router(call));
        Some((family, router.tiling(call.tokens, &sort, self.options.batch_invariant)))
    }

    /// The unquantized shared expert, if the router's launch holds its gate and up. Before sm_80 there is no room.
    pub(super) fn shared_with_router(&self, call: &BlockCall) -> Option<PlainPlan> {
        let is_allowed =
            self.rules.shared_with_router && !self.options.batch_invariant && self.target.multiplies(DType::Bf16);
        let can = self.router.is_some() && !self.preparation.has_norm();
        self.plain.filter(|_| is_allowed && can && self.sort(call).few.is_some())
    }

    /// The kernel that prepares the tokens where a routing is given.
    pub(super) fn preparing_variant(&self, call: &BlockCall) -> Option<(Family, Tiling)> {
        self.preparation(call, false).variant(call.x, self.options.batch_invariant)
    }

    /// The tokens as the experts get them, unless they are quantized.
    pub(super) fn tokens(&self, call: &BlockCall) -> MatrixSpec {
        if self.preparation.has_norm() { aligned(self.dtype(), self.hidden) } else { call.x }
    }

    pub(super) fn weighing_variant(&self, call: &BlockCall) -> Option<(Family, Tiling)> {
        let (out, per_token) = (aligned(self.dtype(), self.width), self.slots.per_token(call.top_k as i32));
        let x = if self.has_latent() { out } else { self.tokens(call) };
        let [ids, weights] = routing_specs(call.top_k);
        let Some(Staged { plan, .. }) = self.staged_slots(call) else {
            let family = || weigh_inputs::family(x, weights, out, per_token);
            return self.weights_input.then(|| (family(), Tiling::new(2, 1, 1024)));
        };
        let (map, stored, out) = (self.sort(call).map, aligned(DType::F32, 4), plan.spec(out.cols));
        let family = weigh_and_quantize::family(x, weights, ids, map, stored, out, self.slots, plan);
        Some((family, Tiling::default().warps(8)))
    }

    pub(super) fn weighs_before(&self, pass: usize) -> bool {
        self.passes.iter().position(|pass| pass.from == Place::Weighed) == Some(pass)
    }

    pub(super) fn plain_variants(&self, call: &BlockCall) -> Vec<(Family, Tiling)> {
        let out = if self.has_latent() { aligned(DType::F32, self.hidden) } else { self.outputs(call) };
        let (ends, batch_invariant) = ([self.tokens(call), out], self.options.batch_invariant);
        self.plain.iter().flat_map(|plain| plain.variants(call.tokens, ends, batch_invariant)).collect()
    }

    /// Each slot's weighted output.
    pub(super) fn outputs(&self, call: &BlockCall) -> MatrixSpec {
        let wide = self.rules.has_wide_outputs(call.tokens, call.out.dtype) || self.options.batch_invariant;
        aligned(if wide { DType::F32 } else { call.out.dtype }, self.width)
    }

    /// The sum of each token's slots.
    pub(super) fn total(&self, call: &BlockCall) -> MatrixSpec {
        if self.has_latent() { aligned(self.dtype(), self.width) } else { call.out }
    }

    /// The slots as that sum sees them. In a latent space the last of each token adds nothing.
    pub(super) fn summed_slots(&self) -> Slots {
        if self.has_latent() { Slots { shared: Some(self.slots.held), ..self.slots } } else { self.slots }
    }

    pub(super) fn summed_gates(&self) -> Option<MatrixSpec> {
        self.preparation.gates().filter(|_| !self.has_latent())
    }

    pub(super) fn sums_after(&self, pass: usize) -> bool {
        self.passes.iter().rposition(|pass| pass.to == Place::Slots) == Some(pass)
    }

    /// The pass that also sums the slots, if they are few and its kernel can.
    pub(super) fn summing_pass(&self, sort: &Sort) -> Option<usize> {
        let last = (0..self.passes.len()).find(|&pass| self.sums_after(pass))?;
        (sort.few.is_some() && self.held.stacks[self.passes[last].stacks.start].packed().is_some()).then_some(last)
    }

    /// The kernel that sums them otherwise.
    pub(super) fn sum_variant(&self, call: &BlockCall) -> Option<(Family, Tiling)> {
        let (sort, [ids, _], parts) = (self.sort(call), routing_specs(call.top_k), self.outputs(call));
        let family =
            || sum_slots::family(parts, ids, sort.map, self.total(call), self.summed_slots(), self.summed_gates());
        let tiling = Tiling::new(1, self.width.next_power_of_two().min(1024) as i32, 1);
        self.summing_pass(&sort).is_none().then(|| (family(), tiling))
    }
}

fn check_block(block: &MoeBlock) -> Result<()> {
    block.validate()?;
    let (experts, top_k) = (block.router.experts().max(block.experts.len()), block.router.top_k);
    if experts > MAX_EXPERTS || top_k > MAX_TOP_K {
        let limits = format!("the limits are {MAX_EXPERTS} experts and top-{MAX_TOP_K}");
        return Err(invalid(format!("the block has {experts} experts and top-{top_k}; {limits}")));
    }
    let first = &block.experts[0].up;
    match block.layers().find(|layer| layer.scheme.dtype != first.scheme.dtype) {
        Some(other) => Err(invalid(format!(
            "the layers of a block share one model type, but {:?} is {} and {:?} is {}",
            first.name, first.scheme.dtype, other.name, other.scheme.dtype
        ))),
        None => Ok(()),
    }
}
