//! Parts the threads of a block: into roles, and down to the one thread that does something for all.

use super::Lowerer;
use crate::error::Result;
use crate::ir::{Binary, Compare};
use crate::layout::{LANE_BITS, WARPGROUP_WARPS};
use crate::schedule::{Body, RoleId, Threads};
use crate::thread::{Op, Reg, Statement, Team, sync};

impl Lowerer<'_> {
    pub(super) fn own_role(&self) -> RoleId {
        self.role.unwrap_or(RoleId::COMPUTE)
    }

    fn has_teams(&self, role: RoleId) -> bool {
        self.schedule.has_teams && role == RoleId::COMPUTE
    }

    /// How many bits of the thread's number count within its role, or its team.
    pub(super) fn thread_bits(&self) -> usize {
        self.schedule[self.own_role()].threads().ilog2() as usize - usize::from(self.has_teams(self.own_role()))
    }

    /// The barrier for all threads that run this code.
    pub(super) fn barrier(&self) -> Op {
        self.role.map_or(Op::Barrier(None), |role| self.barrier_of(role))
    }

    pub(super) fn barrier_of(&self, role: RoleId) -> Op {
        if self.has_teams(role) {
            return Op::Team(Team::Meet);
        }
        // Barrier 0 is the whole block's.
        Op::Barrier((self.schedule.roles.len() > 1).then(|| (role.0 + 1, self.schedule[role].threads())))
    }

    /// Roles that share a warpgroup part only after it has set its registers, which is one instruction for all four.
    pub(super) fn roles(&mut self, bodies: &[Body]) -> Result<()> {
        let (schedule, at_launch) = (self.schedule, self.plan.registers.at_launch);
        let all = Vec::from_iter((0..bodies.len() as u32).map(RoleId));
        let shares = |&before: &RoleId, &role: &RoleId| {
            before != RoleId::COMPUTE && schedule.issuer().is_some() && schedule[role].warps.start % WARPGROUP_WARPS > 0
        };
        self.part_into(&Vec::from_iter(all.chunk_by(shares)), &|this, group| {
            let count = schedule[group[0]].registers;
            if count != at_launch {
                this.emit(Op::SetRegisters { count, grows: count > at_launch });
            }
            let each = Vec::from_iter(group.chunks(1));
            this.part_into(&each, &|this, own| this.role_body(own[0], &bodies[own[0].0 as usize]))
        })?;
        self.role = None;
        Ok(())
    }

    /// Runs `body` for each of some neighbouring groups of roles, in its own warps.
    fn part_into(&mut self, groups: &[&[RoleId]], body: &dyn Fn(&mut Self, &[RoleId]) -> Result<()>) -> Result<()> {
        let [own, others @ ..] = groups else { return Ok(()) };
        let Some(next) = others.first() else { return body(self, own) };
        let warp = self.warp();
        let is_first = self.b.compare_with(Compare::Lt, warp, self.schedule[next[0]].warps.start);
        let own = self.scope(|this| body(this, own))?;
        let others = self.scope(|this| this.part_into(others, body))?;
        self.b.push(Statement::If(is_first, [own, others]));
        Ok(())
    }

    fn role_body(&mut self, role: RoleId, body: &Body) -> Result<()> {
        self.role = Some(role);
        self.body(body)?;
        if self.schedule.starts_early {
            sync::place_dependency_wait(self.b.current_block(), role == RoleId::COMPUTE);
        }
        // The next kernel could take the tensor memory that this block has yet to get.
        if self.is_loader(role) {
            sync::remove(self.b.current_block(), Op::ReleaseNext);
        }
        Ok(())
    }

    /// The shuffle tells the assembler that a warp branches as one, so it can keep addresses in uniform registers.
    pub(super) fn warp(&mut self) -> Reg {
        let warp = self.b.shift(self.thread, -(LANE_BITS as i32));
        let first_lane = self.b.constant(0);
        self.b.pure(Op::Shuffle, &[warp, first_lane])
    }

    pub(super) fn only(&mut self, threads: Threads, body: &Body) -> Result<()> {
        match threads {
            Threads::Numbered(number) => {
                let is_own = self.b.compare_with(Compare::Eq, self.thread, number);
                self.only_if(is_own, |this| this.body(body))
            }
            Threads::OfRank(wanted) => {
                let rank = self.rank();
                let is_own = self.b.compare_with(Compare::Eq, rank, wanted);
                self.only_if(is_own, |this| this.body(body))
            }
            Threads::Elected => self.elected(|this| this.body(body)),
        }
    }

    /// Runs `body` in one thread of the role, always the same. Elected, it is known to the assembler to be alone.
    pub(super) fn elected(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let warp = self.warp();
        let warp =
            if self.has_teams(self.own_role()) { self.b.with(Binary::And, warp, WARPGROUP_WARPS - 1) } else { warp };
        let is_first_warp = self.b.compare_with(Compare::Eq, warp, self.schedule[self.own_role()].warps.start);
        self.only_if(is_first_warp, |this| {
            let elected = this.b.effect(Op::Elect, &[])[0];
            this.only_if(elected, body)
        })
    }
}
