//! How many rows experts really get, and which tilings suit that.

use bittile::lang::MatrixSpec;
use bittile::tune::{PlanRecord, Problem, Search, Size};
use bittile::{CostModel, Device, Family, Result, RowRange, Stream, Tiling, Variant, Workload};
use bittile_formats::Routing;

use super::product::Product;
use super::rules::TokenRules;
use super::sorter::Table;
use crate::gemm::Schedule;
use crate::keys;
use crate::plan::tilings::{self, Cuts};

const HEIGHTS: [u32; 7] = [8, 16, 32, 64, 128, 176, 256];
/// A guess at the life of a block that makes one load from L2.
const IDLE_BLOCK_CYCLES: f64 = 1000.0;

/// Seeded routing as a trained router gives it: each token has `top_k` different experts, whose weights add up to 1,
/// and the busiest of 128 experts gets about three times its even share. `top_k` is lowered to `experts`.
pub fn realistic_routing(tokens: usize, experts: usize, top_k: usize, seed: u64) -> Routing {
    let (mut rng, top_k) = (fastrand::Rng::with_seed(seed), top_k.min(experts));
    let mut by_popularity: Vec<i32> = (0..experts as i32).collect();
    rng.shuffle(&mut by_popularity);
    let mut routing = Routing { top_k, ids: Vec::new(), weights: Vec::new() };
    for token in 0..tokens {
        while routing.ids.len() < (token + 1) * top_k {
            let id = by_popularity[(rng.f64().powf(1.3) * experts as f64) as usize];
            if !routing.ids[token * top_k..].contains(&id) {
                routing.ids.push(id);
            }
        }
        let scores: Vec<f32> = (0..top_k).map(|rank| (1.0 + rng.f32()) / (2 + rank) as f32).collect();
        let total: f32 = scores.iter().sum();
        routing.weights.extend(scores.iter().map(|score| score / total));
    }
    routing
}

/// The tilings of one product under one load.
#[derive(Clone, Debug)]
pub(super) struct ProductSearch {
    pub product: Product,
    pub model: CostModel,
    pub batch_invariant: bool,
    pub rules: TokenRules,
    /// The decisions behind the call's kernels, for a bundle to keep.
    pub plans: Vec<PlanRecord>,
    /// A [typical](TokenRules::typical) number of tokens.
    pub tokens: usize,
    /// The rows of each expert of the stack, for that many.
    pub counts: Vec<u32>,
    /// The most rows that they could have together.
    pub most_rows: usize,
    /// Whether the table of tiles says how many there are, which a persistent grid needs.
    pub may_persist: bool,
    /// All else that the launches of the call depend on, so that a bundle tells such calls apart.
    pub context: String,
    /// The call's kernels that belong to no product. One of its searches brings them into a bundle.
    pub others: Vec<(Family, Tiling)>,
    /// The output that stored keys name, if that need not be the product's own.
    pub keyed_out: Option<MatrixSpec>,
}

impl ProductSearch {
    /// Compiles the GEMM with the tiling that the caller has `forced`, or else the best that is known.
    pub fn choose(&self, device: &Device, forced: Option<Tiling>) -> Result<Variant> {
        let build = |tiling| self.product.gemm(tiling).build(device, tiling);
        forced.map_or_else(|| device.cache().choose(device.info(), self, build), build)
    }

    /// The dense problem that takes as long, with tiles of `height` rows. Gate and up count as one wide matrix.
    fn workload(&self, height: u32) -> Workload {
        let product = &self.product;
        let mut work = Workload::of(product.stack.plan.target, height, product.operand(), product.deepest());
        work.gathers = product.gemm_rows().gather.is_some();
        work.n *= product.matrices() as u32;
        work.matrices = self.counts.iter().map(|count| count.div_ceil(height)).sum::<u32>().max(1);
        work
    }

    fn cuts(&self, height: u32) -> Cuts {
        let w = self.product.deepest();
        // Partial sums have room for the most tiles that any routing makes, so only short ones are split evenly.
        let is_small = height <= 32 && self.tokens <= 256;
        match self.batch_invariant {
            true => {
                Cuts::Invariant { slices: Schedule::invariant_split(w.n, w.k), apart: is_small && self.tokens <= 64 }
            }
            false if is_small => Cuts::Any,
            false => Cuts::Bounded,
        }
    }

    fn most_tiles(&self, height: u32) -> usize {
        Table { positions: 0..self.counts.len(), height: height as i32 }.most_tiles(self.most_rows)
    }

    fn tiles_across(&self, t: Tiling) -> usize {
        self.product.stack.outputs().div_ceil(t.n as usize)
    }

    /// Whether `t` is within the limits that the compiler does not see.
    fn fits(&self, t: Tiling) -> bool {
        // The tallest sums leave no registers for stream-K's bookkeeping.
        self.admits(t) && (t.persistent == 0 || t.m <= 128)
    }

    pub fn modelled_cycles(&self, t: Tiling) -> Option<f64> {
        Some(self.busy_cycles(t)? + self.idle_cycles(t))
    }

    /// What the blocks take that only find their tile empty. A persistent grid has none.
    fn idle_cycles(&self, t: Tiling) -> f64 {
        let empty = self.most_tiles(t.m as u32).saturating_sub(self.workload(t.m as u32).matrices as usize);
        let blocks = if t.persistent > 0 { 0 } else { empty * self.tiles_across(t) * t.split as usize };
        blocks as f64 * IDLE_BLOCK_CYCLES / f64::from(self.model.multiprocessors() * t.blocks as u32)
    }

    fn busy_cycles(&self, mut t: Tiling) -> Option<f64> {
        t.n *= self.product.matrices();
        self.model.cycles(&self.cuts(t.m as u32).applied(self.workload(t.m as u32), t), t)
    }

    fn heights(&self) -> Vec<u32> {
        if let Some(height) = self.rules.height_for_few(self.tokens) {
            return vec![height as u32];
        }
        let tallest = self.counts.iter().copied().max().unwrap_or(0).max(8).next_power_of_two();
        HEIGHTS.into_iter().filter(|&height| (tallest.min(256) / 8..=tallest).contains(&height)).collect()
    }

    pub fn size(&self) -> Size {
        let (work, out) = (self.workload(8), self.product.out);
        let active = self.counts.iter().filter(|&&count| count > 0).count() as f64;
        let [rows, n, k] = [self.counts.iter().sum(), work.n, work.k].map(f64::from);
        let row_bits = k * f64::from(work.operand_bits) + f64::from(out.cols * out.dtype.bits());
        Size::new(self.tokens, (active * n * k * work.weight_bits + rows * row_bits) / 8.0, 2.0 * rows * n * k)
    }
}

impl Search for ProductSearch {
    fn problem(&self) -> Result<Problem> {
        let (product, tokens, w) = (&self.product, self.tokens, self.product.stack.weights);
        let product = &Product { out: self.keyed_out.unwrap_or(product.out), ..*product };
        let order = if self.batch_invariant { " batch-invariant" } else { "" };
        let (scheme, role) = (product.stack.plan.scheme, if product.gated.is_some() { "gate+up" } else { "experts" });
        let exact = if tokens <= 8 { format!(" at M={tokens}") } else { String::new() };
        let label = format!("{scheme} {role} {}x{}x{}{exact}{order}", w.experts, w.n, product.stack.inputs);
        let up = product.gated.map(|gated| gated.up.plan.scheme);
        let mode = keys::experts_mode(scheme, (w, product.stack.inputs), up, self.batch_invariant, &self.context);
        let problem = Problem::new(&product.as_tuned().gemm(Tiling::default()), &mode, RowRange::of(tokens), label)?;
        Ok(problem.serving(self.rules.served(tokens)).planned(self.plans.clone()))
    }

    fn candidates(&self) -> Vec<Tiling> {
        let (mut rated, matrices) = (Vec::new(), self.product.matrices());
        for height in self.heights() {
            let (work, mut slowest) = (self.workload(height), 0.0f64);
            let is_sparse = self.may_persist && height <= 32 && self.most_tiles(height) > 3 * work.matrices as usize;
            for wide in tilings::ranked(&self.model, work, self.cuts(height)) {
                let mut t = wide;
                t.n /= matrices;
                let keeps_family = self.model.uses_warpgroups(&work, t) == self.model.uses_warpgroups(&work, wide);
                if t.m as u32 != height || !keeps_family || !self.fits(t) {
                    continue;
                }
                // Within one height the order stays the dense planner's, but for what empty tiles cost.
                slowest = slowest.max(self.busy_cycles(t).unwrap_or(f64::INFINITY));
                rated.push((slowest + self.idle_cycles(t), t));
                if is_sparse && t.split == 1 && !t.batch_invariant {
                    let t = t.persistent(t.blocks * self.model.multiprocessors() as i32);
                    rated.extend(self.busy_cycles(t).map(|cycles| (cycles.max(slowest), t)));
                }
            }
        }
        rated.sort_by(|a, b| a.0.total_cmp(&b.0));
        rated.into_iter().map(|(_, tiling)| tiling).collect()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(Family, Tiling)> {
        [vec![(self.product.gemm(tiling), tiling)], self.product.input_kernels(), self.others.clone()].concat()
    }

    fn admits(&self, t: Tiling) -> bool {
        let counters = if t.split > 1 { (self.most_tiles(t.m as u32) + 1) * self.tiles_across(t) } else { 0 };
        let suits_table = self.rules.height_for_few(self.tokens).is_none_or(|height| t.m == height);
        suits_table && counters <= Stream::COUNTERS && (t.persistent == 0 || self.may_persist)
    }
}
