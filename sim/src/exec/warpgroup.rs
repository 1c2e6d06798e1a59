//! The rules for four warps that act as one: running `wgmma` and `setmaxnreg` alike, keeping off the registers of a
//! running `wgmma`, and sharing the block's pool of registers.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::block::Block;
use super::warp::Flow;
use crate::HazardKind::{self, SetmaxnregMisuse, WgmmaMismatch, WgmmaNotAwaited, WgmmaWithoutFence};
use crate::lanes::{At, first};
use crate::order::Agent;
use crate::program::{Instr, Slot, Wgmma};

/// The steps that some warps of a warpgroup have taken and others have yet to.
#[derive(Clone, Default)]
struct Lockstep {
    steps: VecDeque<(At, [u64; 3])>,
    /// How many of them each warp has taken.
    taken: [usize; 4],
}

impl Lockstep {
    /// Returns the other warp's instruction if that one's step was different.
    fn step(&mut self, at: At, operands: [u64; 3]) -> Option<At> {
        let position = self.taken[at.warp % 4];
        if position == self.steps.len() {
            self.steps.push_back((at, operands));
        }
        let (leader, expected) = self.steps[position];
        self.taken[at.warp % 4] += 1;
        if !self.taken.contains(&0) {
            self.steps.pop_front();
            self.taken = self.taken.map(|taken| taken - 1);
        }
        (expected != operands).then_some(leader)
    }
}

pub struct Warpgroups {
    products: Vec<Lockstep>,
    register_changes: Vec<Lockstep>,
    /// Each warp's registers per thread. Empty if the kernel does not fix the count at launch.
    registers: Vec<u32>,
    /// In the same unit.
    pool: u32,
}

impl Warpgroups {
    pub fn new(warps: usize, registers: Option<u32>) -> Warpgroups {
        let steps = vec![Lockstep::default(); warps.div_ceil(4)];
        let registers = registers.map_or(Vec::new(), |count| vec![count; warps]);
        Warpgroups { products: steps.clone(), register_changes: steps, registers, pool: 0 }
    }
}

#[derive(Clone, Copy)]
enum Role {
    Input,
    Accumulator { columns: usize },
}

/// The last use of a register that some `wgmma` uses.
#[derive(Clone, Copy)]
struct Use {
    pc: u32,
    /// How many fences came before it.
    fences: u32,
    /// For a `wgmma`, the register's role and the time.
    product: Option<(Role, u32)>,
}

#[derive(Default)]
pub struct RegisterWatch {
    fences: u32,
    uses: FxHashMap<Slot, Use>,
}

impl RegisterWatch {
    pub fn fence(&mut self) {
        self.fences += 1;
    }
}

impl Block<'_> {
    /// Checks that the four warps run the same `wgmma` with the same operands.
    pub fn keep_in_step(&mut self, at: At, operands: [u64; 3]) {
        if let Some(other) = self.warpgroups.products[at.warp / 4].step(at, operands) {
            self.check.report(
                WgmmaMismatch,
                at,
                Some(other),
                "warps of a warpgroup differ in instruction or descriptor",
            );
        }
    }

    pub fn check_warpgroups_finished(&mut self) {
        let kinds: [(HazardKind, _); 2] =
            [(WgmmaMismatch, &self.warpgroups.products), (SetmaxnregMisuse, &self.warpgroups.register_changes)];
        for (kind, groups) in kinds {
            for &(at, _) in groups.iter().filter_map(|group| group.steps.front()) {
                self.check.report(kind, at, None, "not all four warps of the warpgroup ran this instruction");
            }
        }
    }

    /// The role of a register, if a `wgmma` that the warp has not waited for uses it.
    fn running(&self, at: At, last: Option<Use>) -> Option<(Role, At)> {
        let waited = self.check.order.own[self.check.order.group(Agent::Wgmma, at.warp)][first(at.lanes)];
        let (last, (role, time)) = (last?, last?.product?);
        (time > waited).then_some((role, At { pc: last.pc, ..at }))
    }

    /// Checks an ordinary instruction that names registers of some `wgmma`.
    pub fn watch_registers(&mut self, at: At, instr: &Instr) {
        let last_use = |block: &Self, slot| block.warps[at.warp].watch.uses.get(&slot).copied();
        // The assembler gives both sides of a `mov` one register, so the result takes over the source's state.
        let renamed = instr.copy.map(|(_, from)| last_use(self, from));
        let handed_on = matches!(self.running(at, renamed.flatten()), Some((Role::Accumulator { .. }, _)));
        for &(slot, written) in instr.watched.iter().filter(|(_, written)| *written || renamed.is_none()) {
            let running = self.running(at, last_use(self, slot));
            match running {
                Some((Role::Input, _)) if !written => continue,
                Some((Role::Accumulator { .. }, _)) if handed_on => {}
                Some((_, other)) => {
                    self.check.report(
                        WgmmaNotAwaited,
                        at,
                        Some(other),
                        "a register of a wgmma is touched before its wait",
                    );
                }
                None => {}
            }
            let watch = &mut self.warps[at.warp].watch;
            match renamed.unwrap_or(Some(Use { pc: at.pc, fences: watch.fences, product: None })) {
                Some(now) => watch.uses.insert(slot, now),
                None => watch.uses.remove(&slot),
            };
        }
    }

    pub fn watch_wgmma(&mut self, at: At, wgmma: &Wgmma) {
        if !self.cx.launch.hazards {
            return;
        }
        let (fences, time, columns) = (self.warps[at.warp].watch.fences, self.check.order.now, wgmma.columns);
        if fences == 0 {
            self.check.report(WgmmaWithoutFence, at, None, "no wgmma.fence comes before the warp's first wgmma");
        }
        let inputs = wgmma.a_registers.iter().map(|reg| (reg[0], Role::Input));
        for (slot, role) in inputs.chain(wgmma.d.iter().map(|reg| (reg[0], Role::Accumulator { columns }))) {
            let now = Use { pc: at.pc, fences, product: Some((role, time)) };
            let Some(last) = self.warps[at.warp].watch.uses.insert(slot, now) else { continue };
            let (kind, detail) = match (last.product.map(|product| product.0), role) {
                (Some(Role::Input), Role::Input) => continue,
                (Some(Role::Accumulator { columns: before }), Role::Accumulator { .. }) if before == columns => {
                    continue;
                }
                (Some(Role::Input), _) | (Some(_), Role::Input) if self.running(at, Some(last)).is_some() => {
                    (WgmmaNotAwaited, "a register of a running wgmma is used in another role")
                }
                _ if last.fences == fences && fences != 0 => {
                    (WgmmaWithoutFence, "a register of this wgmma was touched after the last wgmma.fence")
                }
                _ => continue,
            };
            self.check.report(kind, at, Some(At { pc: last.pc, ..at }), detail);
        }
    }

    pub fn set_max_registers(&mut self, at: At, count: u32, increase: bool) -> Flow {
        let groups = &mut self.warpgroups;
        let Some(held) = groups.registers.get_mut(at.warp) else {
            let detail = "the assembler drops setmaxnreg without .maxnreg, or .maxntid and .minnctapersm";
            self.check.warn(SetmaxnregMisuse, at, detail);
            return Flow::Next;
        };
        if count != *held && increase != (count > *held) {
            self.check.report(
                SetmaxnregMisuse,
                at,
                None,
                &format!("the count goes the wrong way, from {held} to {count}"),
            );
        } else if count > *held + groups.pool {
            return Flow::Retry(at.lanes);
        } else if count != *held {
            groups.pool = groups.pool + *held - count;
            *held = count;
            if let Some(other) = groups.register_changes[at.warp / 4].step(at, [count.into(); 3]) {
                self.check.report(SetmaxnregMisuse, at, Some(other), "warps of a warpgroup set different counts");
            }
        }
        Flow::Next
    }
}
