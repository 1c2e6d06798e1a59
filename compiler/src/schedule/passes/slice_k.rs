//! Cuts each dot into instruction steps along K, fetching each step's operands while the one before runs.
//! Leaves only the `Multiply` of `tcgen05` behind.

use crate::layout::Parts;
use crate::pins::MmaKind;
use crate::schedule::op::edit_bodies;
use crate::schedule::{Body, Dot, DotId, Op, Refusal, Schedule, Token};

pub(super) fn run(schedule: &mut Schedule) -> Result<(), Refusal> {
    let Schedule { dots, body, .. } = schedule;
    let mut tokens = 0;
    edit_bodies(body, &mut |body| {
        for op in std::mem::take(body) {
            match op {
                Op::Multiply(id) if dots[id.0 as usize].tensor.is_none() => {
                    Slicer { id, dot: &dots[id.0 as usize], body, tokens: &mut tokens, part: 0 }.all()
                }
                other => body.push(other),
            }
        }
    });
    Ok(())
}

struct Slicer<'a> {
    id: DotId,
    dot: &'a Dot,
    body: &'a mut Body,
    /// How many have been given out.
    tokens: &'a mut u32,
    /// The part that the operations so far have turned to.
    part: u32,
}

impl Slicer<'_> {
    fn all(&mut self) {
        self.body.push(Op::Begin(self.id));
        self.fetch(0);
        match self.dot.run.zip(self.dot.parts) {
            Some((run, parts)) => self.in_parts(run, parts),
            None => self.whole(),
        }
        self.body.push(Op::End(self.id));
    }

    /// Each part of each run is one group, and is promoted before the next takes over its scratch sums.
    fn in_parts(&mut self, run: u32, parts: Parts) {
        let (id, &Dot { step, depth, .. }) = (self.id, self.dot);
        let starts = (0..depth).step_by(run as usize);
        let mut turns = starts.flat_map(|start| (0..parts.count()).map(move |part| (start, part))).peekable();
        while let Some((start, part)) = turns.next() {
            self.turn_to(part);
            self.body.push(Op::Mma(id, start));
            for k in (start + step..start + run).step_by(step as usize) {
                self.fetch(k);
                self.body.push(Op::Mma(id, k));
            }
            self.commit();
            if let Some(&(start, next)) = turns.peek() {
                self.turn_to(next);
                self.fetch(start);
                self.turn_to(part);
            }
            self.wait(0);
            self.body.extend([Op::FetchScales(id, start), Op::Promote(id)]);
        }
    }

    fn commit(&mut self) {
        self.body.push(Op::CommitMmas(self.id, Token(*self.tokens)));
        *self.tokens += 1;
    }

    fn turn_to(&mut self, part: u32) {
        if std::mem::replace(&mut self.part, part) != part {
            self.body.push(Op::Part(self.id, part));
        }
    }

    fn whole(&mut self) {
        let Dot { depth, run, .. } = *self.dot;
        for start in (0..depth).step_by(run.unwrap_or(depth) as usize) {
            self.body.extend(run.map(|_| Op::FetchScales(self.id, start)));
            self.one_run(start, run.unwrap_or(depth));
            self.body.extend(run.map(|_| Op::Promote(self.id)));
        }
    }

    fn fetch(&mut self, k: u32) {
        self.body.extend((k < self.dot.depth).then_some(Op::Fetch { dot: self.id, k, preloaded: None }));
    }

    fn one_run(&mut self, start: u32, length: u32) {
        let Dot { kind, step, zero_points, .. } = *self.dot;
        let steps = length / step;
        for (index, k) in (0..steps).map(|index| (index, start + index * step)) {
            self.body.extend(zero_points.then_some(Op::SumWeights(self.id, k)));
            match kind {
                MmaKind::Sync => {
                    self.fetch(k + step);
                    self.body.push(Op::Mma(self.id, k));
                }
                MmaKind::Wgmma | MmaKind::Tcgen05 => {
                    self.body.push(Op::Mma(self.id, k));
                    self.make_room(index + 1, steps, k + step);
                    self.fetch(k + step);
                }
            }
        }
        if kind.is_asynchronous() {
            self.wait(0);
        }
    }

    /// A running MMA keeps its operand's registers. Where there is no room for those of a run's `steps` and of the
    /// step after, each is a group of its own, and the fetch at `next` waits for the oldest of the `started` ones.
    fn make_room(&mut self, started: u32, steps: u32, next: u32) {
        let Dot { step, depth, in_flight, .. } = *self.dot;
        let has_other_runs = steps * step < depth;
        if steps + u32::from(has_other_runs) > in_flight || started == steps {
            self.commit();
        }
        if next < depth && started >= in_flight {
            self.wait(in_flight - 1);
        }
    }

    /// Waits for all groups but the latest `pending`.
    fn wait(&mut self, pending: u32) {
        self.body.push(Op::WaitMmas(self.id, Token(*self.tokens - 1 - pending)));
    }
}
