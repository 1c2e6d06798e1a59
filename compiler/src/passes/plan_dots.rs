//! Spreads each dot over the warps, says how its scales are applied, and checks that its sums fit the registers.

use bittile_formats::{DType, PackedLayout};

use super::{PRODUCERS, Registers, Schedule, running_sum};
use crate::error::Result;
use crate::ir::{Dot, Kernel, Op, Value};
use crate::layout::{Family, MmaPlan, Scaling, power_of_two_in};

const REGISTERS_PER_SM: u32 = 65536;
/// Addresses, counters and masks.
const BOOKKEEPING_REGISTERS: u32 = 32;

pub(super) fn run(kernel: &mut Kernel, schedule: &mut Schedule) -> Result<()> {
    let uses = kernel.use_counts();
    let pinned = kernel.pinned(Kernel::ROOT);
    for &value in &pinned {
        let Op::Dot(dot) = kernel[value].op else { continue };
        let family = if schedule.warpgroup_dots.contains(&value) { Family::Warpgroup } else { Family::Warp };
        let ([m, n], k, warps) = (kernel.shape(value), kernel.shape(dot.a)[1], kernel.tiling.warps as u32);
        let may_split_k = running_sum(kernel, &uses, value).is_some() && !kernel.tiling.batch_invariant;
        let mut plan = MmaPlan {
            family,
            scaling: Scaling::None,
            size: [m, n, k],
            warps: if family == Family::Warpgroup { [1, warps, 1] } else { spread(warps, [m, n, k], may_split_k) },
            warp_bits: warps.ilog2(),
            per_word: 32 / kernel.dtype(dot.b).bits(),
        };
        plan.scaling = scaling(kernel, value, &dot, &plan)?;
        schedule.dots.insert(value, plan);
    }

    schedule.registers = budget(kernel, schedule);
    for &value in pinned.iter().filter(|value| schedule.dots.contains_key(value)) {
        let together = kernel[kernel[value].region].body.iter().filter_map(|dot| schedule.dots.get(dot));
        let (need, have) = (estimate(together.collect()), schedule.registers.consumer);
        if need > have {
            let message = format!("this product needs about {need} registers per thread, and there are {have}");
            return Err(kernel.error(value, message).help("use a smaller tile, more warps or fewer blocks"));
        }
        schedule.registers.estimate = schedule.registers.estimate.max(need);
    }
    // Moving registers makes a block hold its full share of them, which would keep the next kernel from starting early.
    let at_launch = schedule.registers.at_launch;
    if schedule.registers.with_margin() <= at_launch {
        schedule.registers = Registers { producer: at_launch, consumer: at_launch, ..schedule.registers };
    }
    Ok(())
}

/// Warps along M, N and K. N comes first, because warps that share columns would each decode the same weights;
/// but a warp keeps two panels where it can, so that each load of tokens serves two instructions.
fn spread(mut warps: u32, [m, n, k]: [u32; 3], may_split_k: bool) -> [u32; 3] {
    let mut take = |most: u32| {
        let taken = warps.min(most.max(1));
        warps /= taken;
        taken
    };
    let (blocks, panels) = (power_of_two_in(m / 8), power_of_two_in(n / 16));
    let along_n = take(panels / 2);
    let along_k = take(if may_split_k && m <= 32 { power_of_two_in(k) / PackedLayout::UNIT } else { 1 });
    let along_m = take(blocks / 4);
    let along_n = along_n * take(panels / along_n);
    [along_m * take(blocks / along_m), along_n, along_k]
}

fn scaling(kernel: &Kernel, value: Value, dot: &Dot, plan: &MmaPlan) -> Result<Scaling> {
    let group = |part: Option<Value>, axis: usize| part.map(|part| plan.size[2] / kernel.shape(part)[axis]);
    let groups = [group(dot.a_scales, 1), group(dot.b_scales, 0), group(dot.a_zeros, 1)];
    let operand = kernel.dtype(dot.b);
    if let ([Some(size), Some(other), None], Some(a), Some(b)) = (groups, dot.a_scales, dot.b_scales)
        && (size, kernel.dtype(a)) == (other, kernel.dtype(b))
        && kernel.target.scales_in_mma(operand, kernel.dtype(a), size)
    {
        return Ok(Scaling::InMma(size));
    }
    if operand == DType::E2m1 {
        let help = "give both sides e8m0 scales per 32 or e4m3 scales per 16, or pack the weights for 16 bits";
        return Err(kernel.error(value, "e2m1 is multiplied only with block scales").help(help));
    }
    let promotion = kernel.target.promotion_interval(operand).map(|run| run.min(power_of_two_in(plan.depth())));
    let converts = operand.is_float() != kernel.dtype(value).is_float();
    let limits = groups.into_iter().flatten().chain(promotion);
    let Some(run) = limits.chain(converts.then_some(plan.depth())).min() else { return Ok(Scaling::None) };
    if run < plan.step() {
        let message =
            format!("groups of {run} are shorter than the {} columns of one {operand} instruction", plan.step());
        return Err(kernel.error(value, message).help("use 16-bit operands"));
    }
    let pinned = if kernel.tiling.batch_invariant { PackedLayout::UNIT.min(power_of_two_in(run)) } else { run };
    Ok(Scaling::PerRun(pinned.min(plan.depth())))
}

fn budget(kernel: &Kernel, schedule: &Schedule) -> Registers {
    let (consumers, blocks) = (32 * kernel.tiling.warps as u32, kernel.tiling.blocks as u32);
    let threads = consumers + if schedule.is_specialised() { PRODUCERS } else { 0 };
    let at_launch = (REGISTERS_PER_SM / (threads * blocks) / 8 * 8).clamp(24, 255);
    let producer = if schedule.only_tma() { 24 } else { 72 };
    if !schedule.is_specialised() || at_launch == 255 || at_launch <= producer {
        return Registers { at_launch, producer: at_launch, consumer: at_launch, estimate: BOOKKEEPING_REGISTERS };
    }
    let consumer = ((at_launch * threads - producer * PRODUCERS) / consumers / 8 * 8).min(248);
    Registers { at_launch, producer, consumer, estimate: BOOKKEEPING_REGISTERS }
}

/// Dots of one region keep all their sums at once, and take turns with operands and scratch sums.
fn estimate(plans: Vec<&MmaPlan>) -> u32 {
    let sums = |plan: &MmaPlan| 4 * (plan.panels().len() * plan.token_blocks().len()) as u32;
    let passing = |plan: &MmaPlan| {
        let tokens = if plan.family == Family::Warp { 2 * plan.token_blocks().len() } else { 0 };
        let scratch = if matches!(plan.scaling, Scaling::PerRun(_)) { sums(plan) } else { 0 };
        2 * (tokens + 4 * plan.panels().len()) as u32 + scratch
    };
    let kept: u32 = plans.iter().map(|plan| sums(plan)).sum();
    kept + plans.into_iter().map(passing).max().unwrap_or(0) + BOOKKEEPING_REGISTERS
}
