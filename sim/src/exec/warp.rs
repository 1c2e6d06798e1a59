//! The control flow of one warp. Lanes at the same instruction form a path and run together; a path waits at a
//! collective instruction until the lanes that it needs have come.

use super::Step;
use super::cluster::Cluster;
use super::state::warp::{Flow, State};
use crate::lanes::{ALL, At, each, first, select};
use crate::program::{Instr, Meeting, Op};
use crate::{FaultKind, HazardKind};

fn is_aligned(instr: &Instr) -> bool {
    instr.meeting == Meeting::Whole || matches!(&instr.op, Op::Barrier(barrier) if barrier.aligned)
}

impl<'a> Cluster<'a> {
    /// Runs a warp until all its lanes wait or have exited.
    pub fn run_warp(&mut self, warp: usize) -> Step {
        self.warps[warp].wake(State::Polling);
        while self.warps[warp].barrier.is_none() {
            match self.warps[warp].take(State::Ready, &self.cx.program.code) {
                Some(path) => self.run_path(At { warp, pc: path.pc, lanes: path.lanes }, false)?,
                None if self.untangle(warp)? => {}
                None => break,
            }
        }
        self.warps[warp].times_out = false;
        Ok(())
    }

    /// Runs a path for as long as there is nothing to choose. `forced` runs its first instruction without the others.
    fn run_path(&mut self, mut at: At, forced: bool) -> Step {
        let alone = self.warps[at.warp].paths.is_empty() && !forced;
        let follows_loads = self.cx.launch.hazards && self.cx.program.has_bulk_loads;
        loop {
            let instr = self.instr(at.pc);
            let active = at.only(if instr.guard.is_some() { self.guarded(at, instr) } else { at.lanes });
            if follows_loads && active.lanes != 0 {
                self.check.order.follow_loads(at.warp, instr);
            }
            let flow = match (&instr.op, instr.meeting) {
                _ if active.lanes == 0 => Flow::Next,
                (Op::Alu(alu), _) if instr.watched.is_empty() => {
                    self.warps[at.warp].registers.run(alu, active.lanes);
                    Flow::Next
                }
                (_, meeting) if meeting != Meeting::None && !forced && !self.have_met(active, at.lanes, instr) => {
                    Flow::Gather
                }
                _ => {
                    if !instr.watched.is_empty() {
                        self.watch_registers(active, instr);
                    }
                    self.execute(active, instr)?
                }
            };
            if !matches!(flow, Flow::Gather | Flow::Retry(_)) {
                self.count(at)?;
            }
            match flow {
                Flow::Next if alone && self.warps[at.warp].barrier.is_none() => at.pc += 1,
                Flow::Jump(target) if alone && active.lanes == at.lanes => at.pc = target,
                _ => {
                    self.diverge(at, active.lanes, flow);
                    return Ok(());
                }
            }
        }
    }

    #[inline]
    fn count(&mut self, at: At) -> Step {
        self.executed += 1;
        if let Some(counters) = &mut self.counters {
            counters.finish_instruction(at.pc);
        }
        if self.executed <= self.cx.launch.instruction_limit.saturating_mul(self.cx.shape.blocks as u64) {
            return Ok(());
        }
        let message =
            format!("the block has not finished after {} warp instructions", self.cx.launch.instruction_limit);
        Err(self.fault(at, FaultKind::InstructionLimit, message))
    }

    /// The lanes that pass the guard. An uninitialised guard on arithmetic only spoils the result.
    fn guarded(&mut self, at: At, instr: &Instr) -> u32 {
        let Some(guard) = instr.guard else { return at.lanes };
        let registers = &mut self.warps[at.warp].registers;
        let steps = match &instr.op {
            Op::Alu(alu) => std::slice::from_ref(alu),
            Op::Sequence(steps) => steps,
            _ => return self.condition(at, guard),
        };
        let (undefined, passed) = (registers.undefined(guard.slot) & at.lanes, registers.truth(guard));
        if undefined != 0 {
            steps.iter().flat_map(|alu| alu.result).for_each(|slot| registers.spoil(slot, &[ALL; 32], undefined));
        }
        passed & at.lanes & !undefined
    }

    fn diverge(&mut self, at: At, active: u32, flow: Flow) {
        let (warp, next) = (&mut self.warps[at.warp], at.pc + 1);
        warp.resume(next, at.lanes & !active);
        match flow {
            Flow::Next => warp.resume(next, active),
            Flow::Jump(target) => warp.resume(target, active),
            Flow::Scattered => {}
            Flow::Yield => warp.park(next, active, State::Polling),
            Flow::Gather => warp.park(at.pc, active, State::Gathering),
            Flow::Retry(lanes) => {
                warp.park(at.pc, lanes, State::Polling);
                warp.resume(next, active & !lanes);
            }
            Flow::Exit => {
                warp.live &= !active;
                warp.wake(State::Gathering);
                self.progress += 1;
                self.release_barriers(self.cx.shape.rank(at.warp));
                self.release_cluster_barrier();
            }
        }
    }

    /// Whether a collective instruction can run. `present` are the lanes at it, guarded off or not.
    fn have_met(&mut self, at: At, present: u32, instr: &Instr) -> bool {
        let warp = &self.warps[at.warp];
        let problem = match instr.meeting {
            Meeting::Members(slot) => {
                let members = warp.registers.get(slot);
                if each(at.lanes).fold(0, |all, lane| all | members[lane]) & warp.live & !at.lanes != 0 {
                    return false;
                }
                let outsiders = at.lanes & select(|lane| members[lane] & (1 << lane) == 0);
                (outsiders != 0).then_some("a thread runs this instruction but is not in its member mask")
            }
            _ if at.lanes != present && is_aligned(instr) => {
                Some("the guard of an aligned instruction differs within a warp")
            }
            _ if at.lanes != warp.live => return false,
            Meeting::Whole if at.lanes != ALL => Some("this instruction needs all 32 lanes, but some have exited"),
            _ => None,
        };
        problem.into_iter().for_each(|detail| self.check.report(HazardKind::DivergentBarrier, at, None, detail));
        true
    }

    /// Gets on with a warp whose paths wait for each other at different instructions. Returns whether it could.
    fn untangle(&mut self, warp: usize) -> Step<bool> {
        let paths = self.warps[warp].paths.iter().filter(|path| path.state == State::Gathering);
        let gathering: Vec<At> = paths.map(|path| At { warp, pc: path.pc, lanes: path.lanes }).collect();
        if let Some(at) = self.matching_warp_syncs(&gathering) {
            self.check.order.sync_lanes(at);
            self.warps[warp].step_over(at.lanes);
            return self.count(at).map(|()| true);
        } else if gathering.is_empty() || gathering.len() < self.warps[warp].paths.len() {
            return Ok(false);
        }
        let barrier_id = |at: &At| match &self.instr(at.pc).op {
            Op::Barrier(barrier) => Some(self.warps[warp].registers.get(barrier.id)[first(at.lanes)]),
            _ => None,
        };
        let one_barrier =
            gathering.iter().all(|at| barrier_id(at).is_some() && barrier_id(at) == barrier_id(&gathering[0]));
        if !one_barrier || gathering.iter().any(|at| is_aligned(self.instr(at.pc))) {
            let detail = "lanes of one warp wait for each other at different instructions";
            self.check.report(HazardKind::DivergentBarrier, gathering[0], gathering.get(1).copied(), detail);
        }
        if let (true, Op::Barrier(barrier)) = (one_barrier, &self.instr(gathering[0].pc).op) {
            self.arrive_at_barrier(gathering[0], self.warps[warp].live, barrier)?;
            self.warps[warp].step_over(ALL);
            self.count(gathering[0])?;
        } else if let Some(path) = self.warps[warp].take(State::Gathering, &self.cx.program.code) {
            self.run_path(At { warp, pc: path.pc, lanes: path.lanes }, true)?;
        }
        Ok(true)
    }

    /// Lanes that are at different `bar.warp.sync` with one mask, and together complete it.
    fn matching_warp_syncs(&self, gathering: &[At]) -> Option<At> {
        let members = |at: &At| match self.instr(at.pc).op {
            Op::WarpSync(slot) => Some(self.warps[at.warp].registers.get(slot)[first(at.lanes)]),
            _ => None,
        };
        gathering.iter().find_map(|at| {
            let mask = members(at)?;
            let lanes = gathering.iter().filter(|other| members(other) == Some(mask)).fold(0, |all, at| all | at.lanes);
            (mask & self.warps[at.warp].live & !lanes == 0).then_some(at.only(lanes))
        })
    }
}
