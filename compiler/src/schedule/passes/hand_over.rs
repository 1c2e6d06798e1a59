//! Hands each dot on `tcgen05` over to the issuer and the feeder, which get the loops and branches that lead to it.
//! The computing role keeps taking its sums. Expects roles; leaves no `Multiply` behind.

use crate::pins::Engine;
use crate::schedule::TensorOp::{self, *};
use crate::schedule::op::edit_bodies;
use crate::schedule::{Body, BufferId, Dot, DotId, Op, Refusal, RingId, RoleId, Schedule, Threads};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    let Some(issuer) = schedule.issuer() else { return Ok(()) };
    let (mut whole, meeting) = (Vec::new(), schedule.meeting());
    schedule.edit_roles(|schedule, role, body| {
        if role == RoleId::COMPUTE {
            whole = body.clone();
            edit_loops(schedule, body, |one| one.take_sums());
        } else if role == issuer {
            let issuing = share(schedule, &whole, |one| one.issue());
            let issuing = match meeting {
                Some(ring) => [issuing.clone(), following(issuing, ring)]
                    .into_iter()
                    .zip(0..)
                    .map(|(body, rank)| Op::Only(Threads::OfRank(rank), body))
                    .collect(),
                None => issuing,
            };
            *body = vec![Op::Only(Threads::Elected, issuing)];
        } else if role > issuer {
            *body = share(schedule, &whole, |one| one.feed());
        }
    });
    Ok(())
}

/// One loop with such dots.
struct Loop<'a> {
    schedule: &'a Schedule,
    ring: RingId,
    dots: Vec<DotId>,
    /// Its trip, as the computing role had it.
    trip: Body,
}

/// What a role does before a loop, in each trip, and after it.
#[derive(Default)]
struct Work {
    before: Body,
    trip: Body,
    after: Body,
}

fn edit_loops(schedule: &Schedule, body: &mut Body, work: impl Fn(&Loop) -> Work) {
    edit_bodies(body, &mut |body| {
        for mut op in std::mem::take(body) {
            let mut after = Vec::new();
            if let Op::Using(ring, around) = &mut op
                && let Some(Op::For { body: trip, .. }) = around.last_mut()
                && let dots @ [_, ..] = &dots_of(trip)[..]
            {
                let work = work(&Loop { schedule, ring: *ring, dots: dots.to_vec(), trip: std::mem::take(trip) });
                body.extend(work.before);
                (*trip, after) = (work.trip, work.after);
            }
            body.push(op);
            body.extend(after);
        }
    });
}

fn dots_of(trip: &Body) -> Vec<DotId> {
    trip.iter().filter_map(|op| if let Op::Multiply(id) = op { Some(*id) } else { None }).collect()
}

/// The body of a role that does nothing but `work`.
fn share(schedule: &Schedule, whole: &Body, work: impl Fn(&Loop) -> Work) -> Body {
    let mut body = whole.clone();
    let keep = |body: &mut Body, is_wanted: &dyn Fn(&Op) -> bool| {
        edit_bodies(body, &mut |body| body.retain(|op| is_wanted(op) || op.bodies().iter().any(|b| !b.is_empty())));
    };
    keep(&mut body, &|op| matches!(op, Op::Multiply(_)));
    edit_loops(schedule, &mut body, work);
    keep(&mut body, &|op| op.bodies().is_empty());
    body
}

/// What the second block of a pair does where the first does `body`: the same waits, and a report after them.
fn following(mut body: Body, meeting: RingId) -> Body {
    edit_bodies(&mut body, &mut |body| {
        let own = |op: Op| match op {
            Op::Wait(ring) if ring == meeting => Some(Op::Tensor(Report(ring))),
            Op::Open(ring) | Op::Tensor(Pass(ring)) if ring == meeting => None,
            Op::Tensor(ReleaseAfterMmas(ring)) => Some(Op::Tensor(Pass(ring))),
            Op::Tensor(_) => None,
            op => Some(op),
        };
        *body = std::mem::take(body).into_iter().filter_map(own).collect();
    });
    body
}

fn tensor<const N: usize>(ops: [TensorOp; N]) -> [Op; N] {
    ops.map(Op::Tensor)
}

impl Loop<'_> {
    fn sums(&self, id: DotId) -> RingId {
        self.schedule.ring_of(self.schedule[id].accumulator)
    }

    /// Of a chain, the first.
    fn held(&self) -> impl Iterator<Item = DotId> {
        let is_first = |id: DotId| self.dots.iter().find(|&&own| self.sums(own) == self.sums(id)) == Some(&id);
        self.dots.iter().copied().filter(move |&id| self.schedule.tensor_dot(id).held && is_first(id))
    }

    /// The rings of a dot's decoded weights and of its block scales.
    fn fed(&self, id: DotId) -> [Option<RingId>; 2] {
        let dot = self.schedule.tensor_dot(id);
        let own = |buffer: BufferId| Some(self.schedule.ring_of(buffer)).filter(|&ring| ring != self.ring);
        [own(dot.weights), dot.block_scales.and_then(|[chunks, _]| own(chunks))]
    }

    /// `work` between the wait for the loop's slot and `leave`, unless it reads nothing there.
    fn with_slot(&self, work: Body, leave: Op) -> Body {
        let ring = self.ring;
        let needs_slot = |op: &Op| matches!(op, Op::Using(..)) || self.schedule.reads_ring(op, ring);
        if !work.iter().any(|op| op.any(&needs_slot)) {
            return work;
        }
        [vec![Op::Wait(ring), Op::Open(ring)], work, vec![leave]].concat()
    }

    fn feed(&self) -> Work {
        let mut trip = Vec::new();
        for &id in &self.dots {
            let fills = [
                tensor([FenceAfter, StoreWeights(id), WaitStores, FenceBefore]).to_vec(),
                vec![Op::Tensor(StoreScales(id)), Op::ProxyFence],
            ];
            // Scales take the least time, and can be on their way while the weights are decoded.
            for (ring, fill) in self.fed(id).into_iter().zip(fills).rev() {
                let Some(ring) = ring else { continue };
                trip.push(Op::Acquire(ring, None));
                trip.extend(fill);
                trip.extend([Op::SyncWarp, Op::Tensor(Arrive(ring)), Op::Commit(ring)]);
            }
        }
        // Scales alone end with a fence and an arrival, which the issuer waits for before it releases the slot.
        let decodes = self.dots.iter().any(|&id| self.fed(id)[0].is_some());
        let leave = if decodes { Op::Release(self.ring) } else { Op::Tensor(Pass(self.ring)) };
        Work { trip: self.with_slot(trip, leave), ..Work::default() }
    }

    /// Waits until the other block of a pair has come this far.
    fn meet(&self) -> Body {
        let meeting = self.schedule.meeting().into_iter();
        meeting.flat_map(|ring| [Op::Wait(ring), Op::Open(ring), Op::Tensor(Pass(ring))]).collect()
    }

    fn issue(&self) -> Work {
        let commit = |id: DotId| [Op::Tensor(ArriveAfterMmas(self.sums(id))), Op::Commit(self.sums(id))];
        let mut trip = vec![Op::Wait(self.ring), Op::Open(self.ring)];
        let by_threads = |&id: &DotId| {
            let source = self.schedule[self.schedule.tensor_dot(id).weights].source;
            source.is_some_and(|source| source.engine != Engine::Tma)
        };
        trip.extend(self.dots.iter().any(by_threads).then_some(Op::ProxyFence));

        for (index, &id) in self.dots.iter().enumerate() {
            let (Dot { step, depth, run, .. }, [weights, scales]) = (&self.schedule[id], self.fed(id));
            let fed: Vec<RingId> = [scales, weights].into_iter().flatten().collect();
            trip.extend(fed.iter().flat_map(|&ring| [Op::Wait(ring), Op::Open(ring)]));
            let length = run.unwrap_or(*depth);
            for start in (0..*depth).step_by(length as usize) {
                trip.extend(run.map(|_| Op::Acquire(self.sums(id), None)));
                trip.extend(self.meet().into_iter().filter(|_| index == 0 || run.is_some() || !fed.is_empty()));
                trip.push(Op::Tensor(FenceAfter));
                trip.extend(scales.filter(|_| start == 0).map(|_| Op::Tensor(CopyScales(id))));
                trip.extend((start..start + length).step_by(*step as usize).map(|k| Op::Tensor(Mma(id, k))));
                // The block may end once its last sums are out, so no arrival comes after theirs.
                if start + length == *depth {
                    let last = (index + 1 == self.dots.len()).then_some(self.ring);
                    trip.extend(fed.iter().copied().chain(last).map(|ring| Op::Tensor(ReleaseAfterMmas(ring))));
                }
                trip.extend(run.iter().flat_map(|_| commit(id)));
            }
        }
        let before =
            self.held().flat_map(|id| [vec![Op::Acquire(self.sums(id), None)], self.meet()].concat()).collect();
        Work { before, trip, after: self.held().flat_map(commit).collect() }
    }

    fn take_sums(&self) -> Work {
        let open = |id: DotId| [Op::Wait(self.sums(id)), Op::Open(self.sums(id)), Op::Tensor(FenceAfter)];
        let release = |id: DotId| [Op::Tensor(FenceBefore), Op::Release(self.sums(id))];
        let load = |id: DotId| tensor([LoadSums(id), WaitLoads]);
        let mut trip = Vec::new();
        for op in &self.trip {
            match *op {
                Op::Wait(ring) | Op::Open(ring) | Op::Release(ring) if ring == self.ring => {}
                Op::Multiply(id) => {
                    let Dot { run: Some(run), depth, parts, .. } = self.schedule[id] else { continue };
                    let has_scales = self.schedule.tensor_dot(id).scales_runs;
                    let count = parts.map_or(1, |parts| parts.count());
                    trip.push(Op::Begin(id));
                    for (start, part) in (0..depth).step_by(run as usize).flat_map(|k| (0..count).map(move |p| (k, p)))
                    {
                        trip.extend(parts.map(|_| Op::Part(id, part)));
                        trip.extend(has_scales.then_some(Op::FetchScales(id, start)));
                        trip.extend(open(id).into_iter().filter(|_| part == 0));
                        trip.extend(load(id));
                        trip.extend(release(id).into_iter().filter(|_| part + 1 == count));
                        trip.push(Op::Promote(id));
                    }
                    trip.push(Op::End(id));
                }
                _ => trip.push(op.clone()),
            }
        }
        let after = self.held().flat_map(|id| [&open(id)[..], &load(id), &release(id)].concat()).collect();
        Work { before: Vec::new(), trip: self.with_slot(trip, Op::Release(self.ring)), after }
    }
}
