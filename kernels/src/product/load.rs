//! How many rows a product really gets.

use std::ops::RangeInclusive;

use bittile::lang::MatrixSpec;
use bittile_formats::Routing;

const HEIGHTS: [u32; 7] = [8, 16, 32, 64, 128, 176, 256];

/// The rows that a tiling is chosen for.
#[derive(Clone, Debug)]
pub(crate) enum Load {
    /// The product's range of M.
    Dense,
    Experts(ExpertLoad),
}

#[derive(Clone, Debug)]
pub(crate) struct ExpertLoad {
    /// A typical number of tokens, and all that get the same kernels.
    pub tokens: usize,
    pub served: RangeInclusive<usize>,
    /// The rows of each expert of the stack, for that many.
    pub counts: Vec<u32>,
    /// The most rows that they could have together.
    pub most_rows: usize,
    /// The one height that tiles can have, if the tokens are few.
    pub height: Option<i32>,
    /// Whether the table of tiles says how many there are, which a persistent grid needs.
    pub may_persist: bool,
    /// All else that the launches of the call depend on, so that a bundle tells such calls apart.
    pub context: String,
    /// The output that stored keys name, if that need not be the product's own.
    pub keyed_out: Option<MatrixSpec>,
}

/// The most tiles of `height` that `rows` rows can make, however they fall on `experts` experts.
pub(crate) fn most_tiles(rows: usize, experts: usize, height: usize) -> usize {
    (rows + experts.min(rows) * (height - 1)) / height
}

impl ExpertLoad {
    /// The most rows that one expert has.
    pub fn busiest(&self) -> u32 {
        self.counts.iter().copied().max().unwrap_or(0)
    }

    pub(super) fn tiles(&self, height: u32) -> u32 {
        self.counts.iter().map(|count| count.div_ceil(height)).sum::<u32>().max(1)
    }

    pub(super) fn most_tiles(&self, height: u32) -> usize {
        most_tiles(self.most_rows, self.counts.len(), height as usize)
    }

    /// The heights of tiles that are worth trying.
    pub(super) fn heights(&self) -> Vec<u32> {
        if let Some(height) = self.height {
            return vec![height as u32];
        }
        let tallest = self.busiest().max(8).next_power_of_two();
        HEIGHTS.into_iter().filter(|&height| (tallest.min(256) / 8..=tallest).contains(&height)).collect()
    }
}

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
