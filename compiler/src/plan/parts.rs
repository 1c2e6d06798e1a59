//! Decides whether a product that promotes its sums does so in parts, and how large they are.

use super::registers::estimate;
use crate::layout::{MmaPlan, Parts, Scaling};

/// The most rows of a part, the best first. Under 64 rows `wgmma` loses its full rate.
const MOST_ROWS: [u32; 2] = [128, 64];

/// What a product reads for each token after each run.
#[derive(Clone, Copy)]
pub(super) struct PerToken {
    pub scales: bool,
    pub zero_points: bool,
}

/// Whether any amount of room could have this product cut up.
pub(super) fn are_possible(plan: &MmaPlan) -> bool {
    plan.kind.is_asynchronous() && matches!(plan.scaling, Scaling::PerRun(_))
}

/// Cuts up the products of one region, unless they fit whole in under `room` registers, or would not fit in parts either.
pub(super) fn choose(together: &mut [MmaPlan], per_token: PerToken, room: u32) {
    together.iter_mut().for_each(|plan| plan.parts = None);
    // While it multiplies, a whole product loads two more steps, and the scales of a thread's quarter of the rows.
    let ahead = |plan: &MmaPlan| 2 * plan.weight_words() + u32::from(per_token.scales) * plan.size[0] / 4;
    if per_token.zero_points || estimate(together) + together.iter().map(ahead).max().unwrap_or(0) < room {
        return;
    }
    for most_rows in MOST_ROWS {
        for plan in together.iter_mut().filter(|plan| are_possible(plan)) {
            let along_m = plan.size[0].div_ceil(most_rows);
            plan.parts = Some(Parts { panels: plan.panels().len() as u32, along_m });
        }
        if estimate(together) <= room {
            return;
        }
    }
    together.iter_mut().for_each(|plan| plan.parts = None);
}
