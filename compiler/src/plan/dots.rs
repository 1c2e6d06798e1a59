//! Spreads each dot over the warps.

use bittile_formats::{DType, PackedLayout};
use rustc_hash::FxHashMap;

use super::chains::{self, Sequel};
use super::loops::DotLoop;
use super::scales::{Group, Scales};
use super::ways;
use crate::Tiling;
use crate::error::{Diagnostic, Result};
use crate::ir::{Kernel, Op, Value};
use crate::layout::{MMA_COLUMNS, MMA_ROWS, MmaPlan, Scaling, power_of_two_in};
use crate::pins::MmaKind;

/// With more rows, adding up the warps' partial sums costs more than sharing K saves.
const MOST_ROWS_TO_SHARE_K: u32 = 32;

/// Also gives each dot that is a term of a sum the part of that sum which comes before it.
pub(super) fn plan(kernel: &Kernel, loops: &[DotLoop]) -> Result<(FxHashMap<Value, MmaPlan>, FxHashMap<Value, Value>)> {
    let (uses, mut plans, mut settled) = (kernel.use_counts(), FxHashMap::default(), FxHashMap::default());
    let live: Vec<Value> = (0..).zip(&uses).filter(|(_, uses)| **uses > 0).map(|(value, _)| Value(value)).collect();
    for (value, mut plan) in ways::plans(kernel, loops) {
        let Op::Dot(dot) = kernel[value].op else { continue };
        let (k, operand, sequel) = (plan.size[2], kernel.dtype(dot.b), chains::sequel(kernel, &live, value));
        plan.is_sequel = sequel.is_some();
        if let Some(Sequel::IsAddedTo(sum)) = sequel {
            settled.insert(value, sum);
        }

        let group = |scales: Option<Value>, axis| Some(Group::of(kernel, scales?, axis, k));
        let scales = Scales {
            operand,
            tokens: group(dot.a_scales, 1),
            token_zeros: group(dot.a_zeros, 1),
            weights: group(dot.b_scales, 0),
        };
        scales
            .place(kernel.target, &mut plan, kernel.dtype(value), kernel.tiling.batch_invariant)
            .map_err(|error| Diagnostic { location: Some(kernel[value].site), ..error })?;
        plans.insert(value, plan);
    }
    Ok((plans, settled))
}

/// A product of `size`, M x N x K, with no scales yet. Only a loop's running sum may be held in parts.
pub(super) fn spread(kind: MmaKind, tiling: Tiling, size: [u32; 3], operand: DType, is_running_sum: bool) -> MmaPlan {
    let count = tiling.warps as u32;
    let warps = match kind {
        MmaKind::Sync => warps_along_axes(count, size, is_running_sum && !tiling.batch_invariant),
        MmaKind::Wgmma | MmaKind::Tcgen05 => [1, count, 1],
    };
    let (warp_bits, per_word) = (count.ilog2(), 32 / operand.bits());
    let (scaling, orders) = (Scaling::None, Default::default());
    MmaPlan {
        kind,
        scaling,
        scales_weights: false,
        parts: None,
        size,
        warps,
        warp_bits,
        per_word,
        orders,
        is_sequel: false,
        is_linked: false,
    }
}

/// The same product with whole columns of sums in each warp, which a reduction or another dot takes as they lie.
/// Warps that are left over repeat the work.
pub(super) fn by_columns(plan: &MmaPlan) -> MmaPlan {
    let along_n = power_of_two_in(plan.size[1] / MMA_COLUMNS).min(1 << plan.warp_bits);
    MmaPlan { warps: if plan.kind == MmaKind::Sync { [1, along_n, 1] } else { plan.warps }, ..plan.clone() }
}

/// Warps along M, N and K. N comes first, because warps that share columns would each decode the same weights;
/// but a warp keeps two panels where it can, so that each load of tokens serves two instructions.
fn warps_along_axes(mut warps: u32, [m, n, k]: [u32; 3], may_share_k: bool) -> [u32; 3] {
    let mut take = |most: u32| {
        let taken = warps.min(most.max(1));
        warps /= taken;
        taken
    };
    let blocks = power_of_two_in(m / MMA_ROWS);
    let panels = power_of_two_in(n / MMA_COLUMNS);
    // A warp's first column must share no bit with the columns that follow it.
    let shares_k = may_share_k && m <= MOST_ROWS_TO_SHARE_K && k.is_power_of_two();
    let units = if shares_k { k / PackedLayout::UNIT } else { 1 };
    let along_n = take(panels / 2);
    let along_k = take(units);
    let along_m = take(blocks / 4);
    let along_n = along_n * take(panels / along_n);
    [along_m * take(blocks / along_m), along_n, along_k]
}
