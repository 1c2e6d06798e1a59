//! Chooses the MMA instruction, the copy engine and the roles. Any of each works with any of the others; the defaults
//! are the combinations that other libraries have measured to be best.

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use super::loops::DotLoop;
use super::tensor;
use crate::error::{Diagnostic, Result};
use crate::ir::{Kernel, Op, Value};
use crate::layout::{MMA_COLUMNS, SharedLayout, TENSOR_LANES, WARPGROUP_WARPS};
use crate::pins::{Engine, MmaKind};
use crate::{Target, Tiling};

/// The most warps that a block can have.
const BLOCK_WARPS: u32 = 32;
/// The most warps on `wgmma`, and the most rows of one instruction.
const WGMMA_WARPS: u32 = 16;
const WGMMA_ROWS: u32 = 256;
/// With fewer rows `mma.sync` keeps up with memory, and starts sooner.
const WGMMA_PAYS_FROM_ROWS: u32 = 32;
const TCGEN05_PAYS_FROM_ROWS: u32 = 24;
const MOST_FP4_ROWS_WITHOUT_LOADER: u32 = 32;

pub(super) struct Choices {
    /// The instruction of each dot that does not run on `mma.sync`.
    pub asynchronous: FxHashMap<Value, MmaKind>,
    /// The engine of every tile that it can copy. Others take the next simpler one.
    pub engine: Engine,
    /// Roles that do nothing but copy, of a warpgroup each.
    pub loaders: u32,
}

/// Whether `wgmma` has a form for `rows` x `cols` sums on the tiling's warps.
fn wgmma_exists(target: Target, tiling: Tiling, [rows, cols]: [u32; 2], operand: DType) -> bool {
    let warps = tiling.warps as u32;
    let fills_warps = (WARPGROUP_WARPS..=WGMMA_WARPS).contains(&warps) && cols.is_multiple_of(MMA_COLUMNS * warps);
    let has_rows = rows <= WGMMA_ROWS && (operand != DType::I8 || rows <= 32 || rows.is_multiple_of(16));
    target.architecture().wgmma && !tiling.batch_invariant && fills_warps && has_rows
}

/// The instruction for `sums` whose left operand comes straight from a ring.
pub(super) fn mma_kind(target: Target, tiling: Tiling, sums: [u32; 2], operand: DType) -> MmaKind {
    let (kind, exists, pays) = if target.architecture().tensor_memory {
        let pays = sums[0] >= TCGEN05_PAYS_FROM_ROWS && sums[1] >= TENSOR_LANES || tensor::is_needed(operand);
        (MmaKind::Tcgen05, tensor::exists(target, tiling, sums, operand), pays)
    } else {
        // `mma.sync` has no native fp8 beside `wgmma`.
        let pays = sums[0] >= WGMMA_PAYS_FROM_ROWS || operand.bits() == 8;
        (MmaKind::Wgmma, wgmma_exists(target, tiling, sums, operand), pays)
    };
    if exists && tiling.pins.mma.map_or(pays, |pinned| pinned == kind) { kind } else { MmaKind::Sync }
}

/// Whether a product of that many rows leaves no issue slots or registers for copying. `tcgen05` always has a loader.
pub(super) fn wants_loader(target: Target, tiling: Tiling, kind: MmaKind, rows: u32, operand: DType) -> bool {
    let is_large = rows > MOST_FP4_ROWS_WITHOUT_LOADER && [4, 8].contains(&tiling.warps);
    kind.is_asynchronous() || operand == DType::E2m1 && target.architecture().block_scales && is_large
}

pub(super) fn loaders(tiling: Tiling, is_wanted: bool) -> u32 {
    tiling.pins.loaders.map_or(u32::from(is_wanted || tiling.ping_pong), u32::from)
}

/// By default TMA is driven by a loader alone: among computing warps, its thread would wait for the slowest.
pub(super) fn engine(target: Target, tiling: Tiling, loaders: u32) -> Engine {
    let usual = if loaders > 0 { Engine::Tma } else { Engine::CpAsync };
    tiling.pins.copy.unwrap_or(usual.min(target.architecture().best_copy))
}

/// The loop of the dot `value`, if an instruction other than `mma.sync` can read its left side there as it lies. With
/// `is_turned`, that is what was written as the right side.
fn fed_in<'a>(kernel: &Kernel, loops: &'a [DotLoop], value: Value, is_turned: bool) -> Option<&'a DotLoop> {
    let (Op::Dot(dot), Some(own)) = (&kernel[value].op, loops.iter().find(|one| one.dots.contains(&value))) else {
        return None;
    };
    let (sides, has_tensor_memory) = (kernel.factors(dot), kernel.target.architecture().tensor_memory);
    let [left, right] = if is_turned { [sides[1], sides[0]] } else { sides };
    let can_be_handed_over =
        |value: Value| matches!(&kernel[value].op, Op::Dot(dot) if tensor::can_be_handed_over(kernel, own, value, dot));
    // A right side that stays the same would fill a feeder's registers. Beside a dot that the computing warps run
    // anyway, it is better kept in theirs.
    let is_kept = right.source.is_some_and(|tile| kernel[tile].region != kernel[value].region);
    let are_followed = loops.iter().all(|one| one.can_be_followed_alone(kernel, loops));
    let is_in_reach = match has_tensor_memory {
        true => {
            are_followed && can_be_handed_over(value) && (!is_kept || own.dots.iter().copied().all(can_be_handed_over))
        }
        false => are_followed || kernel.tiling.pins.mma.is_some(),
    };
    let load = left.source.filter(|load| left.work == 0 && own.loads.contains(load))?;
    // Parts of a product start on a block of the swizzle only if its rows are a power of two.
    let may_have_parts = !kernel.shape(load)[1].is_power_of_two() && dot.factors().len() > 2;
    let has_form = left.is_k_major || is_read_transposed(kernel, load) && !may_have_parts && !kernel.is_as_written;
    (is_in_reach && has_form).then_some(own)
}

/// Whether the MMA can read a staged `load` whose columns, and not its rows, run along K.
pub(super) fn is_read_transposed(kernel: &Kernel, load: Value) -> bool {
    let (bits, fewest) = (kernel.dtype(load).bits(), if kernel.target.architecture().tensor_memory { 8 } else { 16 });
    (fewest..=16).contains(&bits) && SharedLayout::swizzled(kernel.shape(load), bits).swizzle > 0
}

/// The instruction of the dot `value`, or that which it would have if it were turned round.
pub(super) fn instruction(kernel: &Kernel, loops: &[DotLoop], value: Value, is_turned: bool) -> MmaKind {
    let (Op::Dot(dot), Some(_)) = (&kernel[value].op, fed_in(kernel, loops, value, is_turned)) else {
        return MmaKind::Sync;
    };
    let [m, n] = kernel.shape(value);
    mma_kind(kernel.target, kernel.tiling, if is_turned { [n, m] } else { [m, n] }, kernel.dtype(dot.b))
}

pub(super) fn make(kernel: &Kernel, loops: &[DotLoop]) -> Result<Choices> {
    let (target, tiling) = (kernel.target, kernel.tiling);
    let not_followed = loops.iter().find(|one| !one.can_be_followed_alone(kernel, loops));

    let mut asynchronous = FxHashMap::default();
    for &value in loops.iter().flat_map(|one| &one.dots) {
        let kind = instruction(kernel, loops, value, false);
        if kind.is_asynchronous() {
            asynchronous.insert(value, kind);
        }
    }
    let is_wanted = loops.iter().flat_map(|one| &one.dots).any(|value| {
        let Op::Dot(dot) = &kernel[*value].op else { return false };
        let kind = asynchronous.get(value).copied().unwrap_or(MmaKind::Sync);
        wants_loader(target, tiling, kind, kernel.shape(*value)[0], kernel.dtype(dot.b))
    });
    let loaders = if loops.is_empty() { 0 } else { loaders(tiling, is_wanted && not_followed.is_none()) };
    let choices = Choices { asynchronous, engine: engine(target, tiling, loaders), loaders };

    if let Some(one) = not_followed.filter(|_| choices.loaders > 0 || choices.engine == Engine::Tma) {
        let message = "what this loop copies depends on tiles, so neither TMA nor a loader can follow it";
        return Err(kernel.error(one.owner, message).help("use `copy=cp.async loaders=0`"));
    }
    choices.check_pins(target, tiling).map_err(|cause| Diagnostic::new(format!("the tiling {tiling} {cause}")))?;
    Ok(choices)
}

impl Choices {
    /// What was pinned is never replaced by something else.
    fn check_pins(&self, target: Target, tiling: Tiling) -> std::result::Result<(), String> {
        let (best_copy, warps) = (target.architecture().best_copy, tiling.warps as u32);
        if let Some(kind) = tiling.pins.mma.filter(|kind| kind.is_asynchronous() && self.asynchronous.is_empty()) {
            return Err(format!("has no product that `{kind}` can take on {target}"));
        }
        if tiling.pins.loaders.is_some_and(|wanted| u32::from(wanted) != self.loaders) {
            return Err("asks for a loader, but no loop has anything to copy".into());
        }
        if tiling.ping_pong && self.asynchronous.values().any(|&kind| kind == MmaKind::Tcgen05) {
            return Err("asks for ping-pong on `tcgen05`, whose epilogue has warps of its own already".into());
        }
        if self.engine > best_copy {
            return Err(format!("asks for {}, which {target} lacks", self.engine));
        }
        if self.loaders > 0 && best_copy < Engine::Tma {
            return Err(format!("asks for a loader, whose mbarriers {target} lacks"));
        }
        if self.loaders > 0 && (warps < WARPGROUP_WARPS || warps + self.loaders * WARPGROUP_WARPS > BLOCK_WARPS) {
            return Err(format!("asks for a loader, which needs from {WARPGROUP_WARPS} to {WGMMA_WARPS} other warps"));
        }
        Ok(())
    }
}
