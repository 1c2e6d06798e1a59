//! The tilings of one product under one load, as the cache, the tuner and bundles see them.

use bittile::planning::MmaKind;
use bittile::tune::{Helpers, PlanRecord, Problem, Search, Size};
use bittile::{CostModel, Device, Error, Family, Result, RowRange, Stream, Tiling, Workload};

use super::{BuiltProduct, ExpertLoad, Load, Product};
use crate::gemm::Schedule;
use crate::keys;
use crate::plan::tilings::{self, Cuts};

/// A guess at the life of a block that makes one load from L2.
const IDLE_BLOCK_CYCLES: f64 = 1000.0;
/// Up to this height, and this many tokens, experts' tiles are few and short enough to split K evenly: partial sums
/// have room for the most tiles that any routing makes.
const SHORT_TILE: u32 = 32;
const MOST_TOKENS_TO_SPLIT: usize = 256;
/// Up to these many rows, and tokens of experts, each batch-invariant slice of K may have a block of its own.
const MOST_ROWS_APART: usize = 256;
const MOST_TOKENS_APART: usize = 64;
/// Taller tiles of experts leave no registers for stream-K's bookkeeping.
const TALLEST_PERSISTENT_TILE: i32 = 128;
/// A table in which under one of this many tiles is used is worth a persistent grid.
const SPARSE: usize = 3;
/// Guesses at what a quantizer's launch adds, and at its rate where memory sets it.
const LAUNCH_CYCLES: f64 = 3000.0;
const VALUES_QUANTIZED_PER_CYCLE: f64 = 400.0;
/// About what memory delivers between the end of one kernel and the first loads of the next.
const PREFETCHED_KIB: usize = 4096;
const MOST_KIB_PER_BLOCK: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct ProductSearch {
    pub product: Product,
    pub load: Load,
    pub model: CostModel,
    pub batch_invariant: bool,
    /// The caller's tiling, which takes the place of any other.
    pub forced: Option<Tiling>,
    /// The decisions behind the call's kernels, for a bundle to keep.
    pub plans: Vec<PlanRecord>,
    /// The call's kernels that belong to no product. One of its searches brings them into a bundle.
    pub others: Vec<(Family, Tiling)>,
}

impl ProductSearch {
    /// Compiles the product with the best tiling that is known. Every tiling that a layer runs with is picked here.
    pub fn build(&self, device: &Device, helpers: &Helpers) -> Result<BuiltProduct> {
        let build = |tiling| self.product.gemm(tiling).build(device, tiling);
        // A bundle from before `tcgen05` has no pinned tiling for any M.
        let build_pinned = |tiling| match build(self.pinned(tiling)) {
            Err(Error::MissingVariant { .. }) => build(tiling),
            built => built,
        };
        let gemm = self.forced.map_or_else(|| device.cache().choose(device.info(), self, build_pinned), build)?;
        self.product.build(helpers, gemm)
    }

    /// A stored winner may lack the pin that gives every range of M the same bits.
    fn pinned(&self, tiling: Tiling) -> Tiling {
        if self.forced.is_some() { tiling } else { self.cuts(tiling.m as u32).pinned(tiling) }
    }

    /// The tilings that `build` tries untuned.
    pub fn untuned(&self) -> Vec<Tiling> {
        self.forced.map_or_else(|| self.candidates(), |tiling| vec![tiling])
    }

    /// The rows that are timed: those of the input, or for experts its tokens.
    pub fn rows(&self) -> usize {
        self.experts().map_or(self.product.range.typical(), |load| load.tokens)
    }

    fn experts(&self) -> Option<&ExpertLoad> {
        if let Load::Experts(load) = &self.load { Some(load) } else { None }
    }

    /// The dense problem that takes as long. For experts that is a matrix of `rows` rows for each tile of that height,
    /// with gate and up side by side.
    pub fn workload(&self, rows: u32) -> Workload {
        let product = &self.product;
        let mut work = Workload::of(product.stack.plan.target, rows, product.operand(), product.deepest());
        work.n *= product.matrices() as u32;
        work.matrices = self.experts().map_or(1, |load| load.tiles(rows));
        // The tall tiles of one expert run side by side, and find its weights in L2.
        let read = |load: &ExpertLoad| if rows > SHORT_TILE { load.tiles(u32::MAX) } else { work.matrices };
        work.in_memory = self.experts().map(|load| [read(load), load.counts.iter().sum()]);
        work.gathers = product.gemm_rows().gather.is_some();
        work
    }

    fn cuts(&self, height: u32) -> Cuts {
        let rows = self.rows();
        let (may_split, apart) = match self.load {
            Load::Dense => (!self.product.range.is_open(), rows <= MOST_ROWS_APART),
            Load::Experts(_) if height <= SHORT_TILE => (rows <= MOST_TOKENS_TO_SPLIT, rows <= MOST_TOKENS_APART),
            Load::Experts(_) => (false, false),
        };
        let w = self.product.deepest();
        // Beside `tcgen05`, `mma.sync` only emulates fp8 and fp4.
        let is_narrow = w.layout.operand.is_float() && w.layout.operand.bits() <= 8;
        let mma =
            (is_narrow && self.product.stack.plan.target.architecture().tensor_memory).then_some(MmaKind::Tcgen05);
        match (self.batch_invariant, may_split) {
            (true, _) => Cuts::Invariant { slices: Schedule::invariant_split(w.n, w.k), apart, mma },
            (false, true) => Cuts::Any,
            (false, false) => Cuts::Bounded,
        }
    }

    /// The cost model's figure, or `None` if `t` is not expected to fit.
    pub fn modelled_cycles(&self, t: Tiling) -> Option<f64> {
        Some(self.busy_cycles(t)? + self.experts().map_or(0.0, |load| self.idle_cycles(load, t)))
    }

    fn busy_cycles(&self, mut t: Tiling) -> Option<f64> {
        let rows = self.experts().map_or(self.rows() as u32, |_| t.m as u32);
        t.n *= self.product.matrices();
        self.model.cycles(&self.cuts(rows).applied(self.workload(rows), t), t)
    }

    fn tiles_across(&self, t: Tiling) -> usize {
        self.product.stack.outputs().div_ceil(t.n as usize)
    }

    /// What the blocks take that only find their tile empty. A persistent grid has none.
    fn idle_cycles(&self, load: &ExpertLoad, t: Tiling) -> f64 {
        let empty = load.most_tiles(t.m as u32).saturating_sub(load.tiles(t.m as u32) as usize);
        let blocks = if t.persistent > 0 { 0 } else { empty * self.tiles_across(t) * t.split as usize };
        blocks as f64 * IDLE_BLOCK_CYCLES / f64::from(self.model.multiprocessors() * t.blocks as u32)
    }

    /// What the next product's quantizer costs, if other tiles would take its place and those of `t` do not.
    fn quantizer_cycles(&self, load: &ExpertLoad, t: Tiling) -> f64 {
        let is_left =
            self.product.grouped.is_some_and(|own| own.next.is_some()) && self.product.next_input(t).is_none();
        let values = f64::from(load.counts.iter().sum::<u32>()) * f64::from(self.product.out.cols);
        if is_left { LAUNCH_CYCLES + values / VALUES_QUANTIZED_PER_CYCLE } else { 0.0 }
    }

    /// The tilings of one height with their cycles. Their order stays the dense one, but for what empty tiles and a
    /// quantizer cost.
    fn rated(&self, load: &ExpertLoad, height: u32) -> Vec<(f64, Tiling)> {
        let work = self.workload(height);
        let is_sparse = height <= SHORT_TILE && load.most_tiles(height) > SPARSE * work.matrices as usize;
        let mut rated = Vec::new();
        let mut slowest = 0.0f64;
        for wide in tilings::ranked_among(&self.model, work, self.cuts(height), &[height as i32]) {
            let mut t = wide;
            t.n /= self.product.matrices();
            let keeps_mma = self.model.mma(&work, t) == self.model.mma(&work, wide);
            if !keeps_mma || !self.admits(t) || t.has_stream_k() && t.m > TALLEST_PERSISTENT_TILE {
                continue;
            }
            slowest = slowest.max(self.busy_cycles(t).unwrap_or(f64::INFINITY));
            let quantizer = self.quantizer_cycles(load, t);
            rated.push((slowest + self.idle_cycles(load, t) + quantizer, t));
            if is_sparse && load.may_persist && t.split == 1 && t.persistent == 0 && !t.batch_invariant {
                let t = t.persistent(t.blocks * self.model.multiprocessors() as i32);
                rated.extend(self.busy_cycles(t).map(|cycles| (cycles.max(slowest) + quantizer, t)));
            }
        }
        rated
    }

    /// The tilings of a dense gate and up, from those of one matrix as wide as both. Their order stays, but for what a
    /// quantizer of its own costs where wider tiles would need none.
    fn for_gate_and_up(&self, ranked: Vec<Tiling>) -> Vec<Tiling> {
        if self.product.up().is_none() {
            return ranked;
        }
        let work = self.workload(self.rows() as u32);
        let halved = ranked.into_iter().filter_map(|wide| {
            let mut t = wide;
            t.n /= 2;
            let keeps_mma = self.model.mma(&work, t) == self.model.mma(&work, wide);
            (keeps_mma && !(t.has_stream_k() && t.m > TALLEST_PERSISTENT_TILE)).then_some(t)
        });
        let mut tilings: Vec<(bool, Tiling)> = halved.map(|t| (self.product.outlet(t).is_in_tile(), t)).collect();
        let first_in_tile = tilings.iter().position(|&(is_in_tile, _)| is_in_tile).unwrap_or(0);
        let cycles = |at: usize| self.busy_cycles(tilings.get(at)?.1);
        let quantizer = LAUNCH_CYCLES + f64::from(work.m) * f64::from(work.n / 2) / VALUES_QUANTIZED_PER_CYCLE;
        if cycles(first_in_tile).zip(cycles(0)).is_some_and(|(own, best)| own < best + quantizer) {
            tilings[..=first_in_tile].rotate_right(1);
        }
        tilings.into_iter().map(|(_, tiling)| tiling).collect()
    }

    /// The uses of L2 that are worth timing with `t`, if a single row of tiles reads each weight once.
    pub fn refinements(&self, t: Tiling) -> Vec<Tiling> {
        if self.experts().is_some() || self.forced.is_some() || self.rows() > t.m as usize {
            return Vec::new();
        }
        let blocks = if t.persistent > 0 { t.persistent as usize } else { self.tiles_across(t) * t.split as usize };
        let prefetching = t.prefetch((PREFETCHED_KIB / blocks).next_power_of_two().min(MOST_KIB_PER_BLOCK) as i32);
        let with_prefetch =
            [prefetching, prefetching.evict_first(true)].into_iter().filter(|_| self.product.fused.is_some());
        [t.evict_first(true)].into_iter().chain(with_prefetch).collect()
    }

    /// How much a call does, with `rows` rows if it is dense.
    pub fn size(&self, rows: usize) -> Size {
        let Product { stack, x, out, .. } = self.product;
        let work = self.workload(1);
        let (matrices, slots, k, input_bits) = match self.experts() {
            Some(ExpertLoad { counts, .. }) => {
                let active = counts.iter().filter(|&&count| count > 0).count();
                (active, counts.iter().sum(), work.k, work.operand_bits)
            }
            None => (1, rows as u32, stack.inputs as u32, x.values.dtype.bits()),
        };
        let [slots, n, k] = [slots, work.n, k].map(f64::from);
        let row_bits = k * f64::from(input_bits) + f64::from(out.cols) * f64::from(out.dtype.bits());
        Size::new(rows, (matrices as f64 * n * k * work.weight_bits + slots * row_bits) / 8.0, 2.0 * slots * n * k)
    }
}

impl Search for ProductSearch {
    fn problem(&self) -> Result<Problem> {
        let Self { product, batch_invariant, .. } = self;
        let out = self.experts().and_then(|load| load.keyed_out).unwrap_or(product.out);
        let gemm = Product { out, ..product.as_tuned() }.gemm(Tiling::default());
        let stack = product.stack;
        let (scheme, [n, k]) = (stack.plan.scheme, stack.shape());
        let order = if *batch_invariant { " batch-invariant" } else { "" };
        let problem = match &self.load {
            Load::Dense => {
                let mode = keys::dense_mode(scheme, stack.reorders.then_some(k), *batch_invariant);
                let mode = mode + &keys::steps_mode(stack.transforms, product.fused);
                let role = product.fused.map_or("", |fused| if fused.up.is_some() { " gate+up" } else { " fused" });
                Problem::new(&gemm, &mode, product.range, format!("{scheme}{role} {n}x{k}{order}"))?
            }
            Load::Experts(ExpertLoad { tokens, served, context, .. }) => {
                let up = product.gated().map(|gated| gated.up.plan.scheme);
                let mode = keys::experts_mode(scheme, (stack.weights, k), up, *batch_invariant, context);
                let role = if up.is_some() { "gate+up" } else { "experts" };
                let exact = if *tokens <= 8 { format!(" at M={tokens}") } else { String::new() };
                let label = format!("{scheme} {role} {}x{n}x{k}{exact}{order}", stack.weights.experts);
                Problem::new(&gemm, &mode, RowRange::of(*tokens).coarse(), label)?.serving(served.clone())
            }
        };
        Ok(problem.planned(self.plans.clone()))
    }

    fn candidates(&self) -> Vec<Tiling> {
        let Some(load) = self.experts() else {
            let rows = self.rows() as u32;
            let ranked = || self.for_gate_and_up(tilings::ranked(&self.model, self.workload(rows), self.cuts(rows)));
            return self.forced.map_or_else(ranked, |tiling| vec![tiling]);
        };
        let mut rated: Vec<_> = load.heights().into_iter().flat_map(|height| self.rated(load, height)).collect();
        rated.sort_by(|a, b| a.0.total_cmp(&b.0));
        rated.into_iter().map(|(_, tiling)| tiling).collect()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        let tiling = self.pinned(tiling);
        let (gemm, after) = (self.product.gemm(tiling), self.product.output_kernels(tiling, usize::MAX));
        [vec![(gemm, tiling)], self.product.input_kernels(), after, self.others.clone()].concat()
    }

    fn for_other_values(&self) -> Vec<Box<dyn Search>> {
        self.product
            .in_other_forms()
            .into_iter()
            .map(|product| Box::new(Self { product, ..self.clone() }) as _)
            .collect()
    }

    fn admits(&self, t: Tiling) -> bool {
        let Some(load) = self.experts() else { return true };
        let counters = if t.split > 1 { (load.most_tiles(t.m as u32) + 1) * self.tiles_across(t) } else { 0 };
        let suits_table = load.height.is_none_or(|height| t.m == height);
        let [down, across, deep] = t.cluster.map(|side| side as usize);
        let suits_cluster = down * deep == 1 && self.tiles_across(t).is_multiple_of(across);
        suits_table && suits_cluster && counters <= Stream::COUNTERS && (t.persistent == 0 || load.may_persist)
    }
}
