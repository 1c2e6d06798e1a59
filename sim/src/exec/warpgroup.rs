//! The rules for four warps that act as one: running `wgmma` and `setmaxnreg` alike, keeping off the registers of a
//! running `wgmma`, and sharing the block's pool of registers.

use super::cluster::Cluster;
use super::state::warp::Flow;
use super::state::warpgroups::{Role, Use};
use crate::HazardKind::{self, SetmaxnregMisuse, WgmmaMismatch, WgmmaNotAwaited, WgmmaWithoutFence};
use crate::lanes::{ALL, At, first};
use crate::order::{Agent, Clock, Event};
use crate::program::{Instr, Wgmma};

impl Cluster<'_> {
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

    /// What follows for the whole warpgroup from the `wgmma`s that these lanes have waited for. `None` until all four
    /// warps have issued them.
    pub fn warpgroup_progress(&self, at: At) -> Option<Clock> {
        let (order, mut clock) = (&self.check.order, Clock::default());
        let waited = order.own[order.group(Agent::Mma, at.warp)][first(at.lanes)];
        let Some(last) = self.warps[at.warp].products.partition_point(|&time| time <= waited).checked_sub(1) else {
            return Some(clock);
        };
        for warp in (at.warp / 4 * 4..).take(4) {
            let issued = *self.warps[warp].products.get(last)?;
            clock.local.seen.raise(order.group(Agent::Mma, warp), ALL, &[issued; 32]);
            clock.local.phases.raise(order.event(Event::Warp(warp)), issued - 1);
        }
        Some(clock)
    }

    /// The role of a register, if a `wgmma` that the warp has not waited for uses it.
    fn running(&self, at: At, last: Option<Use>) -> Option<(Role, At)> {
        let waited = self.check.order.own[self.check.order.group(Agent::Mma, at.warp)][first(at.lanes)];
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
        let pool = &mut groups.pools[self.cx.shape.rank(at.warp)];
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
        } else if count > *held + *pool {
            return Flow::Retry(at.lanes);
        } else if count != *held {
            *pool = *pool + *held - count;
            *held = count;
            if let Some(other) = groups.register_changes[at.warp / 4].step(at, [count.into(); 3]) {
                self.check.report(SetmaxnregMisuse, at, Some(other), "warps of a warpgroup set different counts");
            }
        }
        Flow::Next
    }
}
