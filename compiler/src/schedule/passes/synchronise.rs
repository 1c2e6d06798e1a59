//! Adds what the rings' protocols need of the hardware: barriers, proxy fences, the one thread that drives TMA, and
//! the setting up of mbarriers. Barriers around scratch space are placed later, in per-thread code.

use crate::layout::LANES;
use crate::pins::Engine;
use crate::schedule::{Body, BufferId, Op, Refusal, RingId, RoleId, Schedule, Signal, TensorOp, Threads};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    let readers_fence: Vec<RingId> = schedule.ring_ids().filter(|&ring| readers_must_fence(schedule, ring)).collect();
    let set_up = set_up(schedule);
    schedule.edit_roles(|schedule, role, body| {
        let role = InRole { schedule, role, readers_fence: &readers_fence };
        role.elect(body);
        role.order(body, false);
        // A thread's copies must not outlive it. A reader has waited for them.
        if role.role != RoleId::COMPUTE && schedule.ring_ids().any(|ring| role.copies_with(ring, Engine::CpAsync)) {
            body.push(Op::DrainCopies);
        }
    });
    schedule.body.splice(..0, set_up);
    Ok(())
}

fn has_engine(schedule: &Schedule, ring: RingId, engine: Engine) -> bool {
    schedule.sources(ring).any(|source| source.engine == engine)
}

/// Ordinary loads from a slot must not be overtaken by TMA's next writes. An arrival does not wait for such a load, so
/// the readers fence first. Only if all their loads have ended anyway can the fence be left to the thread that drives
/// TMA, and not if `cp.async` copies may be in flight there, for which it might wait.
fn readers_must_fence(schedule: &Schedule, ring: RingId) -> bool {
    // What an asynchronous MMA of the same trip was made from has been loaded by the time it has been waited for.
    let has_ended = |op: &Op| match *op {
        Op::Fetch { dot, .. } | Op::Mma(dot, _) | Op::WaitMmas(dot, _) => schedule[dot].kind.is_asynchronous(),
        // The feeder has stored what it loaded, and the issuer loads nothing.
        Op::Tensor(_) => true,
        _ => false,
    };
    let may_be_pending = |op: &Op| !has_ended(op) && op.any(&|op| schedule.reads_ring(op, ring));
    let has_pending_loads = |op: &Op| match op {
        Op::For { of, body, .. } => *of == schedule[ring].owner && body.iter().any(may_be_pending),
        _ => false,
    };
    has_engine(schedule, ring, Engine::Tma)
        && (has_engine(schedule, ring, Engine::CpAsync) || schedule.body.iter().any(|op| op.any(&has_pending_loads)))
}

fn set_up(schedule: &Schedule) -> Body {
    let rings: Vec<RingId> = schedule.ring_ids().filter(|&ring| schedule.signal(ring) == Signal::Mbarriers).collect();
    if rings.is_empty() {
        return Vec::new();
    }
    let inits = rings.iter().map(|&ring| init_mbarriers(schedule, ring));
    let mut body = vec![Op::Only(Threads::Numbered(0), inits.chain([Op::ProxyFence]).collect())];
    if rings.iter().any(|&ring| has_engine(schedule, ring, Engine::Tma)) {
        // Fetched together, and by another warp if there is one, they cost one trip to memory instead of one each.
        let is_one_warp = schedule.roles.iter().all(|role| role.warps.end == 1);
        body.push(Op::Only(Threads::Numbered(if is_one_warp { 0 } else { LANES }), vec![Op::PrefetchTensorMaps]));
    }
    body.push(Op::Barrier);
    body.extend(rings.into_iter().map(Op::Rewind));
    body
}

/// A slot is full after one arrival for each role's TMA, and one of each thread for each other engine. It is empty
/// after one of each warp that reads it. A feeder fills it with one for each warp, and an issuer arrives once.
fn init_mbarriers(schedule: &Schedule, ring: RingId) -> Op {
    let bodies = match schedule.body.last() {
        Some(Op::Roles(bodies)) => bodies.as_slice(),
        _ => std::slice::from_ref(&schedule.body),
    };
    let (mut full, mut empty) = (0, 0);
    for (role, body) in (0..).map(RoleId).zip(bodies) {
        let threads = schedule[role].threads();
        for (engine, arrivals) in [(Engine::Tma, 1), (Engine::CpAsync, threads), (Engine::Plain, threads)] {
            full += if schedule.copies_with(role, ring, engine) { arrivals } else { 0 };
        }
        let reads = body.iter().any(|op| op.any(&|op| *op == Op::Release(ring)));
        empty += if reads { threads / LANES } else { 0 };

        let does = |wanted: TensorOp| u32::from(body.iter().any(|op| op.any(&|op| *op == Op::Tensor(wanted))));
        full += does(TensorOp::Arrive(ring)) * threads / LANES;
        full += does(TensorOp::ArriveAfterMmas(ring)) + does(TensorOp::Report(ring));
        empty += does(TensorOp::ReleaseAfterMmas(ring));
    }
    Op::InitMbarriers { ring, full, empty: empty.max(1) }
}

struct InRole<'a> {
    schedule: &'a Schedule,
    role: RoleId,
    readers_fence: &'a [RingId],
}

impl InRole<'_> {
    fn copies_with(&self, ring: RingId, engine: Engine) -> bool {
        self.schedule.copies_with(self.role, ring, engine)
    }

    fn has_tma_copy(&self, op: &Op) -> bool {
        op.any(&|op| matches!(*op, Op::Copy(buffer) if self.schedule.is_by_tma(buffer)))
    }

    /// Whether one thread can do all of `op` for the role.
    fn takes_one_thread(&self, op: &Op) -> bool {
        match *op {
            Op::Copy(buffer) => self.schedule.is_by_tma(buffer),
            Op::Acquire(ring, Some(_)) => self.copies_with(ring, Engine::Tma),
            Op::Acquire(ring, None) | Op::Commit(ring) => {
                !self.copies_with(ring, Engine::CpAsync) && !self.copies_with(ring, Engine::Plain)
            }
            Op::For { .. } | Op::If { .. } | Op::Using(..) | Op::Ahead { .. } | Op::AfterFirstRound(..) => {
                let mut inside = op.bodies().into_iter().flatten();
                self.has_tma_copy(op) && inside.all(|op| *op == Op::WaitForPrevious || self.takes_one_thread(op))
            }
            _ => false,
        }
    }

    /// Leaves as much as it can around TMA's copies to one thread. Any other that waited for empty slots, while no
    /// reader waits for it, could fall two rounds behind, and then wait for ever.
    fn elect(&self, body: &mut Body) {
        let ops = std::mem::take(body);
        for run in ops.chunk_by(|a, b| self.takes_one_thread(a) && self.takes_one_thread(b)) {
            if self.takes_one_thread(&run[0]) && run.iter().any(|op| self.has_tma_copy(op)) {
                body.push(Op::Only(Threads::Elected, run.to_vec()));
                continue;
            }
            for mut op in run.iter().cloned() {
                op.bodies_mut().into_iter().for_each(|inner| self.elect(inner));
                body.push(op);
            }
        }
    }

    /// `is_elected` says that one thread runs `body`.
    fn order(&self, body: &mut Body, is_elected: bool) {
        for op in body.iter_mut() {
            let is_elected = is_elected || matches!(op, Op::Only(..));
            op.bodies_mut().into_iter().for_each(|inner| self.order(inner, is_elected));
        }
        let mut ops = std::mem::take(body).into_iter().peekable();
        while let Some(op) = ops.next() {
            if let Op::Release(ring) = op {
                body.extend(self.before_release(ring, body.last()));
            }
            let after = match (&op, ops.peek_mut()) {
                (&Op::Acquire(ring, None), Some(Op::Only(Threads::Elected, copies))) => {
                    copies.splice(..0, self.after_acquire(ring));
                    Vec::new()
                }
                // The slot's copies by TMA have started early.
                (&Op::Acquire(ring, None), _) if !is_elected && self.copies_with(ring, Engine::Tma) => {
                    vec![Op::Only(Threads::Elected, self.after_acquire(ring))]
                }
                (&Op::Acquire(ring, None), _) => self.after_acquire(ring),
                (&Op::Wait(ring), _) => self.after_wait(ring),
                _ => Vec::new(),
            };
            body.push(op);
            body.extend(after);
        }
    }

    fn after_acquire(&self, ring: RingId) -> Body {
        let schedule = self.schedule;
        let is_own = |&buffer: &BufferId| schedule[buffer].source.is_some_and(|source| source.role == self.role);
        let by_tma = schedule.buffers_of(ring).filter(is_own).filter(|&buffer| self.schedule.is_by_tma(buffer));
        match by_tma.map(|buffer| schedule[buffer].extent.size).sum() {
            0 => Vec::new(),
            bytes if self.readers_fence.contains(&ring) => vec![Op::Expect(ring, bytes)],
            bytes => vec![Op::ProxyFence, Op::Expect(ring, bytes)],
        }
    }

    /// What threads wrote reaches an MMA that reads memory by itself only through a fence.
    fn after_wait(&self, ring: RingId) -> Body {
        let mut direct = self.schedule.dots.iter().filter_map(|dot| dot.direct);
        let multiplies = self.schedule.issuer().is_none_or(|issuer| issuer == self.role);
        let fences = multiplies
            && direct.any(|buffer| self.schedule[buffer].ring == Some(ring) && !self.schedule.is_by_tma(buffer));
        let meets = self.schedule.signal(ring) == Signal::Barrier;
        [fences.then_some(Op::ProxyFence), meets.then_some(Op::Barrier)].into_iter().flatten().collect()
    }

    /// One lane arrives for its warp. Straight after the wait for an MMA, the lanes are together already.
    fn before_release(&self, ring: RingId, previous: Option<&Op>) -> Body {
        match previous {
            _ if self.schedule.signal(ring) == Signal::Barrier => Vec::new(),
            _ if self.readers_fence.contains(&ring) => vec![Op::ProxyFence, Op::SyncWarp],
            Some(Op::WaitMmas(..)) => Vec::new(),
            _ => vec![Op::SyncWarp],
        }
    }
}
