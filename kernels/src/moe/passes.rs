//! The kernel of each pass of a call, and the search for its tiling.

use bittile::lang::MatrixSpec;
use bittile::tune::{PlanRecord, Problem, Search, Size};
use bittile::{Family, Result, RowRange, Tiling};
use bittile_formats::DType;

use super::MoePlan;
use super::plan::BlockCall;
use super::pools::{Pass, Place};
use super::projection::{HeldPlan, PlainShape};
use super::sorter::Sort;
use crate::call::arena::{aligned, unscaled};
use crate::device::experts::{ORDER, Rows, TILES, gains_spec, plain_gate_up, plain_gemm, routing_specs};
use crate::keys::{self, BlockContext};
use crate::product::{ExpertLoad, Gated, Grouped, Load, Product, ProductSearch, Total, realistic_routing};

/// What the cache, the tuner and bundles see of a pass.
#[derive(Clone, Debug)]
pub(super) enum PassSearch {
    Packed(Box<ProductSearch>),
    Plain(Box<PlainSearch>),
}

/// A pass of unquantized weights, which has one tiling.
#[derive(Clone, Debug)]
pub(super) struct PlainSearch {
    pub variant: (Family, Tiling),
    /// N of all its matrices, and K.
    shape: [usize; 2],
    load: ExpertLoad,
    plans: Vec<PlanRecord>,
    others: Vec<(Family, Tiling)>,
}

impl PassSearch {
    pub fn packed(&self) -> Option<&ProductSearch> {
        if let Self::Packed(search) = self { Some(search) } else { None }
    }

    /// The tokens that are timed.
    pub fn rows(&self) -> usize {
        match self {
            Self::Packed(search) => search.rows(),
            Self::Plain(search) => search.load.tokens,
        }
    }

    pub fn size(&self, rows: usize) -> Size {
        match self {
            Self::Packed(search) => search.size(rows),
            Self::Plain(search) => {
                let (weights, counts) = ((search.shape[0] * search.shape[1]) as f64, &search.load.counts);
                let active = counts.iter().filter(|&&count| count > 0).count();
                Size::new(rows, 2.0 * weights * active as f64, 2.0 * weights * f64::from(counts.iter().sum::<u32>()))
            }
        }
    }

    pub fn modelled_cycles(&self, t: Tiling) -> Option<f64> {
        self.packed()?.modelled_cycles(t)
    }

    pub fn refinements(&self, t: Tiling) -> Vec<Tiling> {
        self.packed().map_or_else(Vec::new, |search| search.refinements(t))
    }

    /// Tells it that the pass before has quantized its input.
    pub fn skip_stage(&mut self) {
        if let Self::Packed(search) = self {
            search.product.grouped.iter_mut().for_each(|grouped| grouped.is_staged = true);
        }
    }
}

impl Search for PassSearch {
    fn problem(&self) -> Result<Problem> {
        let PlainSearch { variant: (family, t), shape: [n, k], load, plans, .. } = match self {
            Self::Packed(search) => return search.problem(),
            Self::Plain(search) => &**search,
        };
        let (mode, tokens) = (keys::plain_experts_mode(t.batch_invariant, &load.context), load.tokens);
        let label = format!("unquantized experts {}x{n}x{k} at M={tokens}", load.counts.len());
        let problem = Problem::new(family, &mode, RowRange::of(tokens).coarse(), label)?;
        Ok(problem.serving(load.served.clone()).planned(plans.clone()))
    }

    fn candidates(&self) -> Vec<Tiling> {
        match self {
            Self::Packed(search) => search.candidates(),
            Self::Plain(search) => vec![search.variant.1],
        }
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        match self {
            Self::Packed(search) => search.variants(tiling),
            Self::Plain(search) => [vec![search.variant.clone()], search.others.clone()].concat(),
        }
    }

    fn for_other_values(&self) -> Vec<Box<dyn Search>> {
        self.packed().map_or_else(Vec::new, Search::for_other_values)
    }

    fn admits(&self, tiling: Tiling) -> bool {
        match self {
            Self::Packed(search) => search.admits(tiling),
            Self::Plain(search) => tiling == search.variant.1,
        }
    }
}

impl MoePlan {
    /// One for each pass, in order. The first brings the call's other kernels into a bundle.
    pub(super) fn searches(&self, call: &BlockCall) -> Vec<PassSearch> {
        let (sort, counts) = (self.sort(call), self.counts(call));
        let (context, height) = (self.context(call, &sort), self.rules.height_for_few(call.tokens));
        let mut others = self.helpers(call);
        let search = |(index, pass): (usize, &Pass)| {
            let load = ExpertLoad {
                tokens: call.tokens,
                served: self.rules.served(call.tokens),
                counts: counts[pass.positions.clone()].to_vec(),
                most_rows: call.tokens * self.slots_among(&pass.positions, call.top_k),
                height,
                may_persist: height.is_none(),
                context: context.clone(),
                keyed_out: (pass.to == Place::Slots).then(|| self.keyed_outputs(call)),
            };
            let (plans, others) = (self.records(call), std::mem::take(&mut others));
            let Some(product) = self.product(index, call, &sort, &load) else {
                let [n, k] = self.held.stacks[pass.stacks.start].shape();
                let variant = (self.plain_family(pass, call), self.plain_tiling(&load));
                let shape = [n * pass.stacks.len(), k];
                return PassSearch::Plain(Box::new(PlainSearch { variant, shape, load, plans, others }));
            };
            let (model, batch_invariant) = (self.model, self.options().batch_invariant);
            let forced = self.options().tilings.map(|both| both[usize::from(pass.to != Place::Inner)]);
            let load = Load::Experts(load);
            PassSearch::Packed(Box::new(ProductSearch { product, load, model, batch_invariant, forced, plans, others }))
        };
        self.passes.iter().enumerate().map(search).collect()
    }

    /// The matrix at `place`, as `pass` reads or writes it.
    pub(super) fn spec(&self, place: Place, pass: &Pass, call: &BlockCall) -> MatrixSpec {
        match place {
            Place::Tokens => self.tokens(call),
            Place::Latent | Place::Weighed | Place::Sum => aligned(self.dtype(), self.width),
            Place::Half => aligned(DType::F32, self.down_of(pass).shape()[1]),
            // A quantizer reads any type. Only the tensor cores need f16, and so gains.
            Place::Inner if self.rules.wide_inner && self.gains(pass).is_none() => self.spec(Place::Half, pass, call),
            Place::Inner => aligned(self.dtype(), self.down_of(pass).shape()[1]),
            Place::Slots => self.outputs(call),
            Place::Shared => aligned(DType::F32, self.hidden()),
            Place::Output => call.out,
        }
    }

    fn down_of(&self, pass: &Pass) -> HeldPlan {
        self.held.stacks[pass.pool.map_or(pass.stacks.start, |pool| self.held.pools[pool].stacks.end - 1)]
    }

    /// The gains of the inner activations that `pass` reads or writes.
    pub(super) fn gains(&self, pass: &Pass) -> Option<MatrixSpec> {
        let down = self.down_of(pass);
        let is_quantized = down.packed().is_some_and(|down| down.plan.input.is_some());
        let has_gains = self.rules.wide_inner && !is_quantized && [pass.from, pass.to].contains(&Place::Inner);
        has_gains.then(|| gains_spec(down.shape()[1]))
    }

    /// All of a pass that does not depend on its weights.
    pub(super) fn grouped(&self, pass: &Pass, call: &BlockCall) -> Grouped {
        let per_token = self.slots.per_token(call.top_k as i32);
        let gather = match pass.from {
            Place::Inner => None,
            Place::Weighed => Some(1),
            _ => Some(per_token),
        };
        let scatter = (![Place::Half, Place::Inner].contains(&pass.to)).then_some(per_token);
        let adds_shared = pass.to == Place::Output && self.has_shared;
        Grouped {
            rows: Rows { gather, scatter, by_token: scatter.is_some() && pass.to != Place::Slots, copies: None },
            factors: (pass.to == Place::Slots && !self.weights_input).then(|| routing_specs(call.top_k)[1]),
            gains: self.gains(pass),
            shared: adds_shared.then(|| self.spec(Place::Shared, pass, call)),
            gates: self.preparation.gates().filter(|_| adds_shared),
            ..Grouped::default()
        }
    }

    /// The product of a pass of quantized weights, with an input stage of its own.
    pub(super) fn bare_product(&self, pass: &Pass, call: &BlockCall) -> Option<Product> {
        let stacks: Vec<_> = self.held.stacks[pass.stacks.clone()].iter().filter_map(HeldPlan::packed).collect();
        let (stack, activation, mut grouped) = (*stacks.first()?, self.activation, self.grouped(pass, call));
        if let Some((&up, pool)) = stacks.get(1).zip(pass.pool) {
            grouped.gated = Some(Gated { up, apart: self.held.pools[pool].apart, activation });
        } else if pass.to == Place::Inner {
            grouped.ungated = Some(activation);
        }
        grouped.is_one_expert = self.rules.fused_quantizers && pass.positions.len() == 1 && pass.from == Place::Tokens;
        let per_row = if matches!(pass.from, Place::Inner | Place::Weighed) {
            self.slots.per_token(call.top_k as i32)
        } else {
            1
        };
        Some(Product {
            stack,
            x: unscaled(self.spec(pass.from, pass, call)),
            quantized: false,
            range: RowRange::of(call.tokens * per_row as usize),
            out: self.spec(pass.to, pass, call),
            grouped: Some(grouped),
            fused: None,
        })
    }

    /// The product of pass `index`, with what it takes over from the kernels around it.
    fn product(&self, index: usize, call: &BlockCall, sort: &Sort, load: &ExpertLoad) -> Option<Product> {
        let pass = &self.passes[index];
        let mut product = self.bare_product(pass, call)?;
        let mut grouped = product.grouped?;
        if self.summing_pass(sort) == Some(index) {
            let (ids, slots) = (routing_specs(call.top_k)[0], self.summed_slots());
            grouped.total = Some(Total { ids, map: sort.map, out: self.total(call), slots });
            grouped.gates = self.summed_gates();
        }
        if self.rules.fused_quantizers && pass.to == Place::Inner {
            grouped.next = self.bare_product(&self.passes[index + 1], call).and_then(|down| down.lone_quantizer());
            let values = load.busiest() as usize * product.out.cols.next_power_of_two() as usize;
            grouped.quantizes_last = self.rules.quantized_last.is_none_or(|most| values <= most);
        }
        if let Some((_, staged)) = self.staged_for(pass, call) {
            (grouped.is_staged, grouped.rows.copies) = (true, staged.copies_of(pass));
        }
        product.grouped = Some(grouped);
        Some(product)
    }

    /// The unquantized gate and up of a pass that writes inner activations, and whether the other's outputs are given.
    pub(super) fn plain_sides(&self, pass: &Pass) -> ([Option<usize>; 2], bool) {
        let stacks = pass.pool.map_or(pass.stacks.clone(), |pool| self.held.pools[pool].stacks.clone());
        let gate = (stacks.len() == 3).then_some(stacks.start);
        let sides = [gate, Some(stacks.end - 2)].map(|side| side.filter(|side| pass.stacks.contains(side)));
        (sides, gate.is_some() && pass.stacks.len() == 1)
    }

    fn plain_family(&self, pass: &Pass, call: &BlockCall) -> Family {
        let [x, out] = [pass.from, pass.to].map(|place| self.spec(place, pass, call));
        let Grouped { rows, factors, gains, shared, gates, .. } = self.grouped(pass, call);
        let specs = |stack: usize| self.held.stacks[stack].plain().map(PlainShape::specs);
        if pass.to != Place::Inner {
            let (w, bias) = specs(pass.stacks.start).expect("a pass without a product has unquantized weights");
            return plain_gemm::family(x, w, bias, *TILES, *ORDER, factors, out, gains, shared, gates, rows);
        }
        let (sides, is_given) = self.plain_sides(pass);
        let [(gate, gate_bias), (up, up_bias)] = sides.map(|side| side.and_then(specs).unzip());
        let (given, counters) = (is_given.then(|| self.spec(Place::Half, pass, call)), gains.is_some());
        let (gate_bias, up_bias, activation) = (gate_bias.flatten(), up_bias.flatten(), self.activation);
        plain_gate_up::family(
            x, gate, up, gate_bias, up_bias, given, *TILES, *ORDER, out, gains, counters, rows, activation,
        )
    }

    fn plain_tiling(&self, load: &ExpertLoad) -> Tiling {
        let rows = load.height.map_or(load.busiest() as usize, |height| height as usize);
        let mut tiling = super::plain::tiling(rows, self.target, self.options().batch_invariant);
        tiling.m = load.height.unwrap_or(tiling.m);
        tiling
    }

    fn context(&self, &BlockCall { top_k, x, out, .. }: &BlockCall, sort: &Sort) -> String {
        let context = BlockContext {
            x,
            out,
            top_k,
            slots: self.slots,
            pools: self.held.pools.iter().map(|pool| pool.positions.end).collect(),
            plain: self.plain.map(|plain| plain.inner),
            mapped: sort.map.is_some(),
            router: self.router.map(|router| router.rule),
            others: self.rare_parts(sort),
        };
        context.text()
    }

    /// Text for stored keys, which is empty for most blocks.
    fn rare_parts(&self, sort: &Sort) -> Vec<String> {
        let plain = self.held.stacks.iter().enumerate().filter(|(_, stack)| stack.plain().is_some());
        let mut parts: Vec<_> = plain.map(|(index, stack)| format!(" plain{index}={:?}", stack.shape())).collect();
        let ungated = self.held.pools.iter().filter(|pool| pool.stacks.len() == 2);
        parts.extend(ungated.map(|pool| format!(" ungated{}", pool.positions.start)));
        parts.extend(self.weights_input.then(|| " weights_input".into()));
        parts.extend(self.has_latent().then(|| format!(" latent={}/{}", self.width, self.has_shared)));
        parts.extend(self.preparation.text());
        parts.extend(sort.few.as_ref().filter(|few| few.merges).map(|_| " merges".into()));
        parts
    }

    /// What a bundle keeps of this plan.
    fn records(&self, call: &BlockCall) -> Vec<PlanRecord> {
        let stacks = || self.held.stacks.iter().filter_map(HeldPlan::packed);
        let mut records: Vec<_> = stacks().map(|stack| stack.record()).collect();
        if let Some(first) = stacks().next() {
            records.push(self.rules.record(&first));
            records.extend(self.rules.record_outputs(&first, call.tokens, call.out.dtype));
        }
        records
    }

    /// Each slot's output as stored keys name it, whatever the rules. Its type changes no main loop, so winners hold.
    fn keyed_outputs(&self, call: &BlockCall) -> MatrixSpec {
        aligned(keys::slot_output_type(call.tokens, call.out.dtype, self.options().batch_invariant), self.width)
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
