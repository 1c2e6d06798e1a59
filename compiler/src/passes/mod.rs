//! The passes from traced IR to scheduled IR. Constants are folded and equal nodes shared as the IR is built.

mod assign_layouts;
mod plan_dots;
mod prune;
mod sink_scales;
mod stage_loads;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::stage_loads::{Engine, Ring, StagedTile};
use crate::error::Result;
use crate::ir::{Kernel, Op, Value};
use crate::layout::{Layout, MmaPlan};

/// Threads of the warpgroup that fills the rings of a specialised kernel.
pub(crate) const PRODUCERS: u32 = 128;

/// What the passes decide, beside the IR.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub rings: Vec<Ring>,
    /// The dots that run on `wgmma`.
    pub warpgroup_dots: FxHashSet<Value>,
    pub dots: FxHashMap<Value, MmaPlan>,
    /// The layout in which a value comes to exist. One that has none can be made in whichever is asked for.
    pub homes: FxHashMap<Value, Layout>,
    /// The layout in which a store, a reduction or a scan takes its operand.
    pub operands: FxHashMap<Value, Layout>,
    pub registers: Registers,
}

/// Registers per thread.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Registers {
    /// What every thread starts with.
    pub at_launch: u32,
    /// What producers give up theirs to, and what computing threads then have.
    pub producer: u32,
    pub consumer: u32,
    /// What a computing thread is thought to need.
    pub estimate: u32,
}

impl Registers {
    /// The estimate, with room for what it does not see.
    pub fn with_margin(&self) -> u32 {
        self.estimate + self.estimate / 2
    }
}

impl Schedule {
    /// Whether a producer warpgroup fills the rings.
    pub fn is_specialised(&self) -> bool {
        !self.warpgroup_dots.is_empty()
    }

    /// Whether TMA fills every ring, so that one thread is all the producer needs.
    pub fn only_tma(&self) -> bool {
        self.rings.iter().flat_map(|ring| &ring.tiles).all(StagedTile::by_tma)
    }
}

pub(crate) fn run(kernel: &mut Kernel) -> Result<Schedule> {
    let mut schedule = Schedule::default();
    for pass in [prune::run, sink_scales::run, stage_loads::run, plan_dots::run, assign_layouts::run] {
        pass(kernel, &mut schedule)?;
        kernel.verify()?;
    }
    Ok(schedule)
}

/// The loop that `dot` accumulates over and its place among the carried values, if nothing else sees the running sum.
fn running_sum(kernel: &Kernel, uses: &[u32], dot: Value) -> Option<(Value, usize)> {
    let Op::Dot(operands) = kernel[dot].op else { return None };
    let region = kernel[dot].region;
    let index = kernel[region].yields.iter().position(|&yielded| yielded == dot)?;
    let private = [dot, operands.acc].iter().all(|&value| uses[usize::from(value)] == 1);
    let is_owner = |&value: &Value| matches!(kernel[value].op, Op::For { body, .. } if body == region);
    let owner = kernel[kernel[region].parent?].body.iter().copied().find(is_owner)?;
    (private && kernel[region].parameters[index + 1] == operands.acc).then_some((owner, index))
}
