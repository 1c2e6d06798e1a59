//! Spreads each dot over the warps.

use bittile_formats::{DType, PackedLayout};
use rustc_hash::FxHashMap;

use super::choices::Choices;
use super::scales::{Group, Scales};
use crate::Tiling;
use crate::error::{Diagnostic, Result};
use crate::ir::{Kernel, Op, Value};
use crate::layout::{MMA_COLUMNS, MMA_ROWS, MmaPlan, Scaling, power_of_two_in};
use crate::pins::MmaKind;

/// With more rows, adding up the warps' partial sums costs more than sharing K saves.
const MOST_ROWS_TO_SHARE_K: u32 = 32;

pub(super) fn plan(kernel: &Kernel, choices: &Choices) -> Result<FxHashMap<Value, MmaPlan>> {
    let uses = kernel.use_counts();
    let mut plans = FxHashMap::default();
    for value in kernel.pinned(Kernel::ROOT) {
        let Op::Dot(dot) = kernel[value].op else { continue };
        let kind = choices.asynchronous.get(&value).copied().unwrap_or(MmaKind::Sync);
        let ([m, n], k, operand) = (kernel.shape(value), kernel.shape(dot.a)[1], kernel.dtype(dot.b));
        let is_running_sum = kernel.running_sum(&uses, value).is_some();
        let mut plan = spread(kind, kernel.tiling, [m, n, k], operand, is_running_sum);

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
    Ok(plans)
}

/// A product of `size`, M x N x K, with no scales yet. Only a loop's running sum may be held in parts.
pub(super) fn spread(kind: MmaKind, tiling: Tiling, size: [u32; 3], operand: DType, is_running_sum: bool) -> MmaPlan {
    let count = tiling.warps as u32;
    let warps = match kind {
        MmaKind::Sync => warps_along_axes(count, size, is_running_sum && !tiling.batch_invariant),
        MmaKind::Wgmma | MmaKind::Tcgen05 => [1, count, 1],
    };
    let (warp_bits, per_word) = (count.ilog2(), 32 / operand.bits());
    MmaPlan { kind, scaling: Scaling::None, scales_weights: false, parts: None, size, warps, warp_bits, per_word }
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
    let units = if may_share_k && m <= MOST_ROWS_TO_SHARE_K { power_of_two_in(k) / PackedLayout::UNIT } else { 1 };
    let along_n = take(panels / 2);
    let along_k = take(units);
    let along_m = take(blocks / 4);
    let along_n = along_n * take(panels / along_n);
    [along_m * take(blocks / along_m), along_n, along_k]
}
