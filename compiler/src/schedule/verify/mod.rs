//! Checks what every pass must keep true: each role follows the protocols of its rings and its MMAs, and buffers that
//! live at once do not overlap. A failure is a fault of the compiler.

mod synchronised;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Body, BufferId, DotId, Op, Refusal, RingId, RoleId, Schedule, Signal, Space, TensorOp, Token};
use crate::error::Diagnostic;

type Check = Result<(), String>;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(otherwise()) }
}

fn internal_error(cause: String) -> Refusal {
    Refusal { value: None, diagnostic: Diagnostic::new(format!("internal compiler error in the schedule: {cause}")) }
}

/// Where a role is with the slot that it fills.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Filling {
    #[default]
    Idle,
    /// A numbered slot, whose commit may come later.
    Numbered,
    Acquired,
}

/// Where a role is with the slot that it reads.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Reading {
    #[default]
    Idle,
    Full,
    Open,
}

/// A dot between its `Begin` and its `End`.
#[derive(Clone, Debug, Default, PartialEq)]
struct Running {
    part: u32,
    /// By part and column.
    fetched: BTreeSet<(u32, u32)>,
    /// The part that has the scratch sums.
    summing: Option<u32>,
    /// Whether MMAs have been issued since the last commit.
    uncommitted: bool,
    pending: BTreeSet<Token>,
}

impl Running {
    fn is_in_flight(&self) -> bool {
        self.uncommitted || !self.pending.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct State {
    /// Of the rings that are in use.
    rings: BTreeMap<RingId, (Filling, Reading)>,
    dots: BTreeMap<DotId, Running>,
}

impl Schedule {
    pub(super) fn verify(&self) -> Result<(), Refusal> {
        let all = || {
            self.verify_declarations()?;
            self.verify_places(&[])?;
            let is_whole = !matches!(self.body.last(), Some(Op::Roles(_)));
            let between_roles = self.ring_ids().filter(|&ring| self[ring].filled_by.is_some());
            let state =
                State { rings: between_roles.map(|ring| (ring, Default::default())).collect(), ..State::default() };
            Walk { schedule: self, role: None, is_whole, state }.balanced(&self.body)
        };
        all().map_err(internal_error)
    }

    fn verify_declarations(&self) -> Check {
        let starts = self.roles.iter().map(|role| role.warps.start);
        let ends = [0].into_iter().chain(self.roles.iter().map(|role| role.warps.end));
        require(starts.zip(ends).all(|(start, end)| start == end), || "the roles' warps leave a gap".into())?;
        for ring in self.ring_ids() {
            let spaces: Vec<Space> = self.buffers_of(ring).map(|buffer| self[buffer].space).collect();
            let is_shared = |space: &Space| matches!(space, Space::Shared | Space::Cluster);
            let in_one = spaces.iter().all(is_shared) || spaces.iter().all(|&space| space == Space::Tensor);
            require(in_one && (!spaces.is_empty() || self[ring].filled_by.is_some()), || {
                format!("{ring} does not lie in one memory")
            })?;
        }
        for buffer in self.buffer_ids() {
            let is_reached = self[buffer].source.is_none() || self[buffer].space != Space::Tensor;
            require(is_reached, || format!("no engine copies from global memory to {buffer}, in tensor memory"))?;
        }
        for (id, dot) in (0..).map(DotId).zip(&self.dots) {
            let adds_up = matches!(self[dot.accumulator].space, Space::Registers | Space::Tensor);
            require(adds_up, || format!("the accumulator of {id} is in shared memory"))?;
            let is_direct = dot.kind.is_asynchronous();
            require(dot.direct.is_some() == is_direct, || format!("{id} has operands that its MMA cannot read"))?;
        }
        Ok(())
    }

    /// What has been placed of all that lives as long as the kernel, and of the `running` rings.
    fn verify_places(&self, running: &[RingId]) -> Check {
        let is_live = |ring: &RingId| running.contains(ring) || self.signal(*ring) == Signal::Mbarriers;
        let mut places: Vec<(BufferId, Range<u32>)> = Vec::new();
        for id in self.buffer_ids().filter(|&buffer| self[buffer].ring.as_ref().is_none_or(is_live)) {
            let buffer = &self[id];
            let Some(offset) = buffer.offset else { continue };
            let slots = match buffer.ring.and_then(|ring| Some((self[ring].slots, self[ring].memory?))) {
                Some((slots, memory)) => (0..slots).map(|slot| memory.start + slot * memory.stride).collect(),
                None => vec![0],
            };
            for start in slots.into_iter().map(|slot| slot + offset) {
                require(start.is_multiple_of(buffer.extent.align), || format!("{id} is not aligned"))?;
                let own = start..start + buffer.extent.size;
                let is_near = |other: BufferId| (self[other].space == Space::Tensor) == (buffer.space == Space::Tensor);
                let overlap =
                    places.iter().find(|(other, at)| is_near(*other) && at.start < own.end && own.start < at.end);
                overlap.map_or(Ok(()), |(other, _)| Err(format!("{id} overlaps {other}")))?;
                places.push((id, own));
            }
        }
        Ok(())
    }
}

struct Walk<'a> {
    schedule: &'a Schedule,
    /// Inside `Roles`.
    role: Option<RoleId>,
    /// Whether one body holds the work of all roles.
    is_whole: bool,
    state: State,
}

impl Walk<'_> {
    fn body(&mut self, body: &Body) -> Check {
        body.iter().try_for_each(|op| self.op(op))
    }

    /// A body that may run any number of times must end as it began.
    fn balanced(&mut self, body: &Body) -> Check {
        let before = self.state.clone();
        self.body(body)?;
        let mut after = std::mem::replace(&mut self.state, before.clone());
        // A numbered slot needs no commit of its own.
        for (ring, (filling, _)) in &mut after.rings {
            if matches!((*filling, before.rings[ring].0), (Filling::Numbered, _) | (Filling::Idle, Filling::Numbered)) {
                *filling = before.rings[ring].0;
            }
        }
        require(after == before, || "a loop or branch leaves a slot or an MMA in another state than it found".into())
    }

    fn ring(&mut self, ring: RingId) -> Result<&mut (Filling, Reading), String> {
        self.state.rings.get_mut(&ring).ok_or_else(|| format!("{ring} is not in use here"))
    }

    fn dot(&mut self, dot: DotId) -> Result<&mut Running, String> {
        self.state.dots.get_mut(&dot).ok_or_else(|| format!("{dot} has not begun"))
    }

    fn step_reading(&mut self, ring: RingId, from: Reading, to: Reading) -> Check {
        let was = std::mem::replace(&mut self.ring(ring)?.1, to);
        require(was == from, || format!("the slot that is read of {ring} is {was:?}, not {from:?}"))
    }

    fn op(&mut self, op: &Op) -> Check {
        let schedule = self.schedule;
        for ring in schedule.reads(op).into_iter().filter_map(|buffer| schedule[buffer].ring) {
            self.step_reading(ring, Reading::Open, Reading::Open)?;
        }
        match *op {
            Op::Run { value, .. } | Op::Carry { of: value, .. } | Op::Yield { of: value, .. } => {
                require(self.role.is_none_or(|role| role == RoleId::COMPUTE), || format!("a loader computes {value}"))
            }
            Op::For { ref entry, ref body, .. } => self.body(entry).and_then(|()| self.balanced(body)),
            Op::Roles(ref bodies) => {
                require(bodies.len() == schedule.roles.len(), || "a role has no body".into())?;
                (0..).map(RoleId).zip(bodies).try_for_each(|(role, body)| {
                    self.role = Some(role);
                    self.balanced(body)
                })
            }
            Op::Using(ring, ref body) => {
                self.state.rings.insert(ring, Default::default());
                schedule.verify_places(&self.state.rings.keys().copied().collect::<Vec<_>>())?;
                self.body(body)?;
                self.state.rings.remove(&ring);
                Ok(())
            }
            Op::If { .. } | Op::ByTurn(_) | Op::Only(..) | Op::Ahead { .. } | Op::AfterFirstRound(..) => {
                op.bodies().into_iter().try_for_each(|body| self.balanced(body))
            }
            _ => self.ring_op(op).and_then(|()| self.mma_op(op)),
        }
    }

    fn ring_op(&mut self, op: &Op) -> Check {
        let schedule = self.schedule;
        match *op {
            Op::Acquire(ring, slot) => {
                let now = if slot.is_some() { Filling::Numbered } else { Filling::Acquired };
                let was = std::mem::replace(&mut self.ring(ring)?.0, now);
                require(was != Filling::Acquired, || format!("{ring} is acquired twice"))
            }
            Op::Copy(buffer) => {
                let source = schedule[buffer].source.ok_or_else(|| format!("{buffer} has no source"))?;
                require(self.is_whole || self.role == Some(source.role), || format!("{buffer} is another role's"))?;
                let Some(ring) = schedule[buffer].ring else { return Ok(()) };
                require(self.ring(ring)?.0 != Filling::Idle, || format!("{buffer} is copied to with no slot acquired"))
            }
            Op::Commit(ring) => {
                let was = std::mem::take(&mut self.ring(ring)?.0);
                require(was != Filling::Idle, || format!("{ring} is committed with no slot acquired"))
            }
            // The barrier of the next wait makes it seen, so it may come after the commit.
            Op::Store { to, .. } => {
                let ring = schedule[to].ring.filter(|&ring| schedule.signal(ring) == Signal::Barrier);
                let ring = ring.ok_or_else(|| format!("no barrier follows the store to {to}"))?;
                self.step_reading(ring, Reading::Open, Reading::Open)
            }
            Op::Tensor(TensorOp::ReleaseAfterMmas(ring) | TensorOp::Pass(ring)) => {
                self.step_reading(ring, Reading::Open, Reading::Idle)
            }
            Op::Tensor(op) => schedule.tensor_writes(op).map_or(Ok(()), |ring| {
                require(self.ring(ring)?.0 == Filling::Acquired, || format!("`{op}` has acquired no slot of {ring}"))
            }),
            Op::Wait(ring) => self.step_reading(ring, Reading::Idle, Reading::Full),
            Op::Preload(ring, _) => self.step_reading(ring, Reading::Full, Reading::Full),
            Op::Open(ring) => self.step_reading(ring, Reading::Full, Reading::Open),
            Op::Release(ring) => {
                let reads = |id: DotId| schedule[id].direct.is_some_and(|buffer| schedule[buffer].ring == Some(ring));
                let reader = self.state.dots.iter().find(|(id, running)| reads(**id) && running.is_in_flight());
                reader.map_or(Ok(()), |(id, _)| Err(format!("{ring} is released while {id} still reads it")))?;
                self.step_reading(ring, Reading::Open, Reading::Idle)
            }
            _ => Ok(()),
        }
    }

    fn mma_op(&mut self, op: &Op) -> Check {
        match *op {
            Op::Begin(id) => {
                require(self.state.dots.insert(id, Running::default()).is_none(), || format!("{id} begins twice"))?;
            }
            Op::Part(id, part) => {
                let exists = self.schedule[id].parts.is_some_and(|parts| part < parts.count());
                require(exists, || format!("{id} has no part {part}"))?;
                self.dot(id)?.part = part;
            }
            Op::Fetch { dot, k, .. } => {
                let running = self.dot(dot)?;
                running.fetched.insert((running.part, k));
            }
            Op::Mma(id, k) => {
                let is_asynchronous = self.schedule[id].kind.is_asynchronous();
                let running = self.dot(id)?;
                let part = running.part;
                require(running.fetched.remove(&(part, k)), || format!("{id} has no operands for column {k}"))?;
                require(*running.summing.get_or_insert(part) == part, || format!("two parts of {id} mix their sums"))?;
                running.uncommitted = is_asynchronous;
            }
            Op::CommitMmas(id, token) => {
                let running = self.dot(id)?;
                require(std::mem::take(&mut running.uncommitted), || format!("{token} holds no MMA"))?;
                running.pending.insert(token);
            }
            Op::WaitMmas(id, token) => {
                let pending = &mut self.dot(id)?.pending;
                require(pending.contains(&token), || format!("{token} is not pending"))?;
                pending.retain(|&later| later > token);
            }
            Op::Promote(id) | Op::End(id) => {
                require(!self.dot(id)?.is_in_flight(), || format!("the sums of {id} are used before their wait"))?;
                let Running { summing, part, .. } = self.dot(id)?;
                require(summing.take().is_none_or(|own| own == *part), || format!("{id} promotes another part"))?;
                if *op == Op::End(id) {
                    self.state.dots.remove(&id);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
