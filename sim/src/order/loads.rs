//! When a warp's loads from shared memory are certain to have finished.
//!
//! An arrival on an mbarrier does not wait for the loads before it, and a bulk copy that it lets go can overtake them.
//! A load has finished once its warp has run a fence or a barrier, or has given a value that depends on it to an
//! instruction with an effect, such as a store or a `wgmma`. Arithmetic and `mma.sync` prove nothing, since the
//! assembler may move them past the arrival.

use rustc_hash::FxHashMap;

use crate::program::{Instr, Op, Slot, Tcgen05};
use crate::ptx::Space;

/// Where a value comes from.
#[derive(Clone, Copy)]
enum Origin {
    /// The load of this time.
    Load(u32),
    /// Two earlier origins, by their index.
    Both(usize, usize),
    /// Loads that have finished.
    Finished,
}

const NEVER: u32 = u32::MAX;

#[derive(Clone, Default)]
pub struct Loads {
    /// For the time of each load, the time at which it was known to have finished.
    finished: FxHashMap<u32, u32>,
    /// Those since the last fence or barrier.
    origins: Vec<Origin>,
    /// For each register that depends on one of them, its index.
    registers: FxHashMap<Slot, usize>,
}

pub fn may_load_shared(op: &Op) -> bool {
    match op {
        Op::Load(load) => matches!(load.address.space, Space::Shared | Space::Generic),
        Op::LoadMatrix(_) => true,
        _ => false,
    }
}

impl Loads {
    /// Follows an instruction that the warp is about to run. No two loads have the same time.
    pub fn follow(&mut self, instr: &Instr, now: u32) {
        match &instr.op {
            op if may_load_shared(op) => {
                self.finished.insert(now, NEVER);
                let load = self.add(Origin::Load(now));
                self.compute(instr, Some(load));
            }
            _ if self.origins.is_empty() => {}
            Op::Nothing | Op::Alu(_) | Op::Sequence(_) | Op::Mma(_) | Op::Collective(_) | Op::Load(_) => {
                self.compute(instr, None)
            }
            Op::Tcgen05(op) if matches!(**op, Tcgen05::Load(_)) => self.compute(instr, None),
            Op::ProxyFence { shared: true, .. }
            | Op::Fence(_)
            | Op::Barrier(_)
            | Op::ClusterArrive { release: true } => {
                self.finish((0..self.origins.len()).collect(), now);
                self.origins.clear();
                self.registers.clear();
            }
            _ => {
                let used = instr.registers.iter().filter_map(|(slot, _)| self.registers.remove(slot)).collect();
                self.finish(used, now);
            }
        }
    }

    /// Whether the load of `time` may be running still, for one who knows what the warp did up to the time `known`.
    pub fn may_be_running(&self, time: u32, known: u32) -> bool {
        self.finished.get(&time).is_some_and(|&finished| finished == NEVER || finished > known)
    }

    fn add(&mut self, origin: Origin) -> usize {
        self.origins.push(origin);
        self.origins.len() - 1
    }

    /// Makes the results depend on the sources, and on `origin`.
    fn compute(&mut self, instr: &Instr, mut origin: Option<usize>) {
        for (slot, _) in instr.registers.iter().filter(|(_, written)| !written) {
            let source = self.registers.get(slot).copied();
            origin = match (origin, source) {
                (Some(a), Some(b)) if a != b => Some(self.add(Origin::Both(a, b))),
                _ => origin.or(source),
            };
        }
        for &(slot, _) in instr.registers.iter().filter(|(_, written)| *written) {
            match origin {
                Some(origin) => self.registers.insert(slot, origin),
                // Lanes that are guarded off keep the old value.
                None if instr.guard.is_some() => None,
                None => self.registers.remove(&slot),
            };
        }
    }

    fn finish(&mut self, mut origins: Vec<usize>, now: u32) {
        while let Some(index) = origins.pop() {
            match std::mem::replace(&mut self.origins[index], Origin::Finished) {
                Origin::Load(time) => drop(self.finished.insert(time, now)),
                Origin::Both(a, b) => origins.extend([a, b]),
                Origin::Finished => {}
            }
        }
    }
}
