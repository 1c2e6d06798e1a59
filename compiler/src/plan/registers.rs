//! Shares a block's registers among its roles, and checks that the accumulators fit.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::StagedLoop;
use super::parts::{self, PerToken};
use super::tensor::TensorPlan;
use super::tensor_roles::{self, EPILOGUE_SPARE};
use crate::error::Result;
use crate::gpus::REGISTERS_PER_SM;
use crate::ir::{Kernel, Op, Value};
use crate::layout::{LANES, MmaPlan, Scaling, WARPGROUP_WARPS};
use crate::pins::{Engine, MmaKind};
use crate::{Target, Tiling};

/// Registers are given out in multiples of this, up to the two limits: at launch, and by `setmaxnreg`.
pub(super) const GRANULE: u32 = 8;
const MOST_AT_LAUNCH: u32 = 255;
pub(super) const MOST_BY_REQUEST: u32 = 248;
/// Of a loader that only drives TMA, which is also the least that a thread can have, and of one whose threads copy.
pub(super) const TMA_LOADER: u32 = 24;
const COPYING_LOADER: u32 = 72;
/// Addresses, counters and masks.
const BOOKKEEPING: u32 = 32;
/// What a whole GEMM is expected to take besides its sums, and the most that it can then take without a spill.
const WORKING: u32 = 64;
const MOST_EXPECTED: u32 = 240;
/// Where blocks share a multiprocessor: what each is left beyond that, and the fewest that it is left.
const SPARE_BESIDE_OTHERS: u32 = 16;
const FEWEST_FOR_A_GEMM: u32 = 112;
/// The columns of one 8-bit instruction.
const SHORT_RUN: u32 = 32;
const STEPS_LOADED_AHEAD: u32 = 4;
/// The registers of two `ldmatrix`.
const FEW_FRAGMENTS: u32 = 8;
/// Bytes of a stage that cost a warp one register, addresses included, where stages pass through registers.
const STAGED_BYTES_PER_REGISTER: u32 = 48;
/// The fewest and the most that hold the epilogue's loads during the main loop.
const FEWEST_FOR_EARLY_LOADS: u32 = 12;
const MOST_FOR_EARLY_LOADS: u32 = 24;
/// Of `wgmma`. More would only hold registers.
const MOST_STEPS_IN_FLIGHT: u32 = 5;

/// Warps that run the same code. The first role computes, and the others copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Role {
    pub warps: Range<u32>,
    /// Per thread.
    pub registers: u32,
}

impl Role {
    pub fn threads(&self) -> u32 {
        LANES * (self.warps.end - self.warps.start)
    }
}

/// Registers per thread.
#[derive(Clone, Debug)]
pub(crate) struct Registers {
    /// What every thread starts with.
    pub at_launch: u32,
    /// What each has once the loaders have given theirs to the computing warps.
    pub roles: Vec<Role>,
    /// What a computing thread is thought to need.
    pub estimate: u32,
}

impl Registers {
    /// For a computing role that needs `estimate`, beside loaders whose simplest engines are given.
    pub(super) fn share(target: Target, tiling: Tiling, loaders: &[Engine], estimate: u32) -> Self {
        let warps = tiling.warps as u32 * if tiling.ping_pong { 2 } else { 1 };
        let threads = LANES * (warps + WARPGROUP_WARPS * loaders.len() as u32);
        let share = REGISTERS_PER_SM / (threads * tiling.blocks as u32);
        let at_launch = (share / GRANULE * GRANULE).clamp(TMA_LOADER, MOST_AT_LAUNCH);
        let firsts = (warps..).step_by(WARPGROUP_WARPS as usize).take(loaders.len());
        let ranges = std::iter::once(0..warps).chain(firsts.map(|first| first..first + WARPGROUP_WARPS));
        let roles = ranges.map(|warps| Role { warps, registers: at_launch }).collect();
        let mut registers = Self { at_launch, roles, estimate };

        // Moving registers makes a block hold its full share, which would keep the next kernel from starting early.
        let is_short = registers.with_margin() > at_launch && at_launch < MOST_AT_LAUNCH;
        if is_short && target.architecture().setmaxnreg {
            let mut freed = 0;
            for (role, &engine) in registers.roles[1..].iter_mut().zip(loaders) {
                role.registers = at_launch.min(if engine == Engine::Tma { TMA_LOADER } else { COPYING_LOADER });
                freed += (at_launch - role.registers) * role.threads();
            }
            let computing = &mut registers.roles[0];
            let raised = at_launch + freed / computing.threads() / GRANULE * GRANULE;
            computing.registers = raised.min(MOST_BY_REQUEST);
        }
        registers
    }

    /// The most that a computing thread can get.
    pub(super) fn room(target: Target, tiling: Tiling, loaders: &[Engine]) -> u32 {
        Self::share(target, tiling, loaders, MOST_AT_LAUNCH).available()
    }

    /// What a computing thread has.
    pub fn available(&self) -> u32 {
        self.roles[0].registers
    }

    /// The estimate, with room for what it does not see.
    fn with_margin(&self) -> u32 {
        self.estimate + self.estimate / 2
    }

    /// How many can hold the epilogue's loads during the main loop.
    pub fn for_early_loads(&self) -> u32 {
        self.available().saturating_sub(self.with_margin()).clamp(FEWEST_FOR_EARLY_LOADS, MOST_FOR_EARLY_LOADS)
    }

    /// How many steps of `plan` can have their weights in registers at once. The estimate counts two.
    pub fn steps_in_flight(&self, plan: &MmaPlan) -> u32 {
        (2 + (self.available() - self.estimate) / plan.weight_words()).min(MOST_STEPS_IN_FLIGHT)
    }
}

/// Dots of one region keep all their accumulators at once, and take turns with operands and the sums of a run. A chain
/// has one accumulator.
pub(super) fn estimate(together: &[MmaPlan]) -> u32 {
    let passing = |plan: &MmaPlan| {
        if plan.kind == MmaKind::Tcgen05 {
            // No operand passes through the computing threads.
            return if matches!(plan.scaling, Scaling::PerRun(_)) { plan.part(0).sum_words() } else { 0 };
        }
        if let (Some(parts), Scaling::PerRun(run)) = (plan.parts, plan.scaling) {
            // A panel keeps its weights for the whole run.
            return plan.part(0).sum_words() + plan.weight_words() / parts.panels * run / plan.step();
        }
        let tokens = if plan.kind == MmaKind::Sync { plan.token_words() } else { 0 };
        let run = if matches!(plan.scaling, Scaling::PerRun(_)) { plan.sum_words() } else { 0 };
        // Linked dots have few instructions for each fragment, and the assembler loads those as it needs them.
        let operands = if plan.is_linked {
            tokens.min(FEW_FRAGMENTS) + plan.weight_words()
        } else {
            2 * (tokens + plan.weight_words())
        };
        operands + run
    };
    let kept: u32 = together.iter().filter(|plan| !plan.is_sequel).map(MmaPlan::sum_words).sum();
    kept + together.iter().map(passing).max().unwrap_or(0) + BOOKKEEPING
}

/// What a GEMM keeps in registers besides its dot's own.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    pub keeps_total: bool,
    pub row_scales: bool,
    /// Whether the loop adds up the weights for the tokens' zero points, and whether it holds those too.
    pub weight_sums: bool,
    pub zero_points: bool,
    /// Of a stage that passes through registers.
    pub staged_bytes: u32,
}

/// What the assembler is seen to take for a whole GEMM when it has the room. It needs no more than `estimate`, but
/// between the two it may spill, so defaults stay clear of this.
pub(super) fn expected(plan: &MmaPlan, extras: Extras) -> u32 {
    let has_second_set = matches!(plan.scaling, Scaling::PerRun(_)) && plan.parts.is_none();
    let sets = 1 + u32::from(has_second_set) + u32::from(extras.keeps_total);
    // A zero point is held in three parts. A thread has sums of a quarter of the rows.
    let per_row = u32::from(extras.row_scales) + 3 * u32::from(extras.zero_points);
    let staging = extras.staged_bytes / (STAGED_BYTES_PER_REGISTER << plan.warp_bits);
    let weight_sums = u32::from(extras.weight_sums) * plan.weight_words();
    let whole = sets * plan.sum_words() + per_row * plan.size[0] / 4 + weight_sums + staging + WORKING;
    // The scales and weights of later short runs are loaded while those of this one are in use.
    let ahead = match plan.scaling {
        _ if plan.kind == MmaKind::Tcgen05 => 0,
        Scaling::PerRun(..=SHORT_RUN) => plan.size[0] / 2 + STEPS_LOADED_AHEAD * plan.weight_words(),
        Scaling::PerRun(_) if staging > 0 => plan.size[0] / 2,
        _ => 0,
    };
    let unseen_in_loop = staging + staging / 2 + ahead;
    // Nothing of a part is loaded ahead, and the epilogue has its scratch sums.
    let loop_decides = plan.parts.is_some() || unseen_in_loop > 0;
    if loop_decides { whole.max(estimate(std::slice::from_ref(plan)) + unseen_in_loop) } else { whole }
}

/// Whether each of the tiling's blocks has room for `expected` registers in its computing threads. A loader that
/// copies by itself may take from that room, down to the `estimate`.
pub(super) fn fit(target: Target, tiling: Tiling, loaders: &[Engine], estimate: u32, expected: u32) -> bool {
    let wanted = if tiling.blocks == 1 { expected } else { (expected + SPARE_BESIDE_OTHERS).max(FEWEST_FOR_A_GEMM) };
    let leaves = |loaders: &[Engine], need| Registers::share(target, tiling, loaders, need).available() >= need;
    expected <= MOST_EXPECTED && leaves(&[Engine::Tma; 2][..loaders.len()], wanted) && leaves(loaders, estimate)
}

pub(super) fn plan(
    kernel: &Kernel,
    loops: &[StagedLoop],
    dots: &mut FxHashMap<Value, MmaPlan>,
    loaders: u32,
    tensor: Option<&TensorPlan>,
) -> Result<Registers> {
    let simplest_engine = |role: u32| {
        let own = loops.iter().flat_map(|staged| &staged.tiles).filter(|tile| tile.role == role);
        own.map(|tile| tile.engine).min().unwrap_or(Engine::Tma)
    };
    let engines: Vec<Engine> = (1..=loaders).map(simplest_engine).collect();
    let share = |need| match tensor {
        Some(tensor) => tensor_roles::share(kernel.tiling, &engines, &tensor.footprints(), need),
        None => Registers::share(kernel.target, kernel.tiling, &engines, need),
    };
    let room = share(MOST_AT_LAUNCH).available().saturating_sub(tensor.map_or(0, |_| EPILOGUE_SPARE));
    let all: Vec<Value> = kernel.pinned(Kernel::ROOT).into_iter().filter(|v| dots.contains_key(v)).collect();
    let needs: Vec<_> = all.into_iter().map(|dot| (dot, fit_region(kernel, dot, dots, room))).collect();
    let most = needs.iter().map(|&(_, need)| need).fold(BOOKKEEPING, u32::max);
    let registers = share(most);

    let have = registers.available();
    match needs.into_iter().find(|&(_, need)| need > have) {
        Some((dot, need)) => {
            let message = format!("this product needs about {need} registers per thread, and there are {have}");
            Err(kernel.error(dot, message).help("use a smaller tile, more warps or fewer blocks"))
        }
        None => Ok(registers),
    }
}

/// Cuts the dots of `dot`'s region into parts if `room` asks for that, and gives what they then need.
fn fit_region(kernel: &Kernel, dot: Value, dots: &mut FxHashMap<Value, MmaPlan>, room: u32) -> u32 {
    let body = kernel[kernel[dot].region].body.iter();
    let (values, mut together): (Vec<Value>, Vec<MmaPlan>) =
        body.filter_map(|value| Some((*value, dots.get(value)?.clone()))).unzip();
    let any = |has: fn(&Op) -> bool| values.iter().any(|&value| has(&kernel[value].op));
    let per_token = PerToken {
        scales: any(|op| matches!(op, Op::Dot(dot) if dot.a_scales.is_some())),
        zero_points: any(|op| matches!(op, Op::Dot(dot) if dot.sums_weights())),
    };
    parts::choose(&mut together, per_token, room);
    let need = estimate(&together);
    dots.extend(values.into_iter().zip(together));
    need
}
