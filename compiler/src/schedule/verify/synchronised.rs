//! Checks what only a finished schedule has: that each operation runs on the threads which its mbarrier counts, and
//! that each ring has its barriers.

use super::{Check, internal_error, require};
use crate::pins::Engine;
use crate::schedule::{Body, Op, Refusal, RingId, RoleId, Schedule, Signal, TensorOp};

impl Schedule {
    pub(in crate::schedule) fn verify_synchronised(&self) -> Result<(), Refusal> {
        let all = || {
            for ring in self.ring_ids().filter(|&ring| self.signal(ring) == Signal::Mbarriers) {
                let inits = |op: &Op| matches!(*op, Op::InitMbarriers { ring: own, .. } if own == ring);
                require(self.body.iter().any(|op| op.any(&inits)), || format!("{ring} has no mbarriers"))?;
                let has = |wanted: Op| self.body.iter().any(|op| op.any(&|op| *op == wanted));
                let is_safe = self.writers(ring) == 1 || has(Op::ClusterBarrier) && has(Op::Drain(ring));
                require(is_safe, || format!("peers may reach {ring} in a block that is not running"))?;
            }
            Threads { schedule: self, role: RoleId::COMPUTE, is_one: false }.body(&self.body)
        };
        all().map_err(internal_error)
    }
}

/// The threads that run a body.
#[derive(Clone, Copy)]
struct Threads<'a> {
    schedule: &'a Schedule,
    role: RoleId,
    is_one: bool,
}

impl Threads<'_> {
    fn body(self, body: &Body) -> Check {
        for (index, op) in body.iter().enumerate() {
            self.can_run(op)?;
            self.is_followed(op, &body[index + 1..])?;
            for (nth, inner) in (0..).zip(op.bodies()) {
                let role = if matches!(op, Op::Roles(_)) { RoleId(nth) } else { self.role };
                Self { role, is_one: self.is_one || matches!(op, Op::Only(..)), ..self }.body(inner)?;
            }
        }
        Ok(())
    }

    fn copies_with(self, ring: RingId, engine: Engine) -> bool {
        self.schedule.copies_with(self.role, ring, engine)
    }

    fn can_run(self, op: &Op) -> Check {
        let takes_one = match *op {
            Op::Expect(..) | Op::InitMbarriers { .. } | Op::InitSum(_) | Op::Drain(_) => true,
            Op::ClusterBarrier | Op::Take(_) | Op::Give(_) => false,
            Op::Tensor(TensorOp::FenceAfter | TensorOp::Pass(_)) => return Ok(()),
            Op::Tensor(op) => op.is_issued(),
            Op::Wait(_) if self.schedule.issuer() == Some(self.role) => true,
            Op::Copy(buffer) => self.schedule.is_by_tma(buffer),
            Op::Commit(ring) if self.copies_with(ring, Engine::CpAsync) || self.copies_with(ring, Engine::Plain) => {
                false
            }
            Op::Barrier | Op::SyncWarp | Op::Wait(_) | Op::Release(_) | Op::Mma(..) | Op::Run { .. } => false,
            _ => return Ok(()),
        };
        let threads = if takes_one { "one thread" } else { "all threads" };
        require(takes_one == self.is_one, || format!("{op:?} is for {threads} of {}", self.role))
    }

    fn is_followed(self, op: &Op, rest: &[Op]) -> Check {
        match *op {
            Op::Acquire(ring, None) => {
                let filling = rest.iter().take_while(|op| **op != Op::Commit(ring));
                let expects = filling.filter(|op| op.any(&|op| matches!(*op, Op::Expect(own, _) if own == ring)));
                let wanted = usize::from(self.copies_with(ring, Engine::Tma));
                require(expects.count() == wanted, || format!("a slot of {ring} needs {wanted} `expect`"))
            }
            Op::Wait(ring) if self.schedule.signal(ring) == Signal::Barrier => {
                let next = rest.iter().find(|op| **op != Op::ProxyFence);
                require(next == Some(&Op::Barrier), || format!("no barrier follows the wait for {ring}"))
            }
            _ => Ok(()),
        }
    }
}
