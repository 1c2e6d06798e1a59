//! The order of accesses to tensor memory.
//!
//! Every access is asynchronous. It is over, for a later one, once that one's thread knows of a wait or a completed
//! commit that covers it; between threads, the two `tcgen05` fences must lie on the way too. Such knowledge travels
//! with any signal, even a relaxed one, so it is kept among the [`Phases`].

use std::ops::Range;

use super::Checker;
use super::tensor_shadow::{Progress, Record, Region, Usage, erase};
use crate::HazardKind::{NoTcgen05Fence, Tcgen05NotAwaited};
use crate::lanes::At;
use crate::order::{Agent, Event, Phases, Times};

impl Checker<'_> {
    pub fn tensor_event(&mut self, progress: Progress) -> Event {
        let next = self.tensor.events.len();
        Event::Tensor(*self.tensor.events.entry(progress).or_insert(next))
    }

    /// Makes these lanes know that `progress` covers all accesses so far.
    pub fn advance(&mut self, at: At, progress: Progress) {
        let (event, time) = (self.tensor_event(progress), self.order.tick());
        self.order.note(at, event, time);
    }

    /// Adds to `seen` the reads of shared memory that are over, because a commit that covers them is `known` to have arrived.
    pub fn see_committed_reads(&self, known: &Phases, seen: &mut Times) {
        for (&progress, &index) in &self.tensor.events {
            if let Progress::Committed(thread) = progress {
                let time = known.get(self.order.event(Event::Tensor(index)));
                seen.raise(self.order.group(Agent::Mma, thread as usize / 32), 1 << (thread % 32), &[time; 32]);
            }
        }
    }

    pub fn fence_after_sync(&mut self, at: At) {
        let fenced = self.tensor.fenced.entry(at.warp).or_default();
        fenced.retain_mut(|(lanes, _)| {
            *lanes &= !at.lanes;
            *lanes != 0
        });
        fenced.push((at.lanes, self.order.phases(at)));
    }

    /// Forgets the accesses to columns that are allocated anew.
    pub fn forget_columns(&mut self, rank: usize, columns: Range<usize>) {
        erase(self.tensor.records.entry(rank).or_default(), &Region::all_lanes(columns), |_| true);
    }

    /// Checks an access to the tensor memory of the block of `rank`, and remembers it.
    pub fn tensor_memory(&mut self, at: At, rank: usize, usage: Usage, region: Region) {
        if !self.cx.launch.hazards {
            return;
        }
        let mut records = self.tensor.records.remove(&rank).unwrap_or_default();
        for earlier in &records {
            if (usage.writes() || earlier.usage.writes()) && earlier.region.overlaps(&region) {
                self.check_tensor_order(at, usage, earlier, &region);
            }
        }
        let time = self.order.now;
        if usage != Usage::Free {
            // What is ordered after a thread's read is ordered after its earlier ones.
            let replaces =
                |earlier: &Record| usage.writes() || (earlier.usage, earlier.at.thread()) == (usage, at.thread());
            erase(&mut records, &region, replaces);
            records.push(Record { at, time, usage, region });
        }
        if usage.is_mma() {
            self.tensor.last_mma.insert(at.thread(), time);
        }
        self.tensor.records.insert(rank, records);
    }

    /// Whether the tensor core's queue alone orders two accesses of one thread.
    fn follows_in_queue(&self, earlier: &Record, usage: Usage) -> bool {
        let mma_between = self.tensor.last_mma.get(&earlier.at.thread()).is_some_and(|&time| time > earlier.time);
        match (earlier.usage, usage) {
            // The ISA does not list this pair, but DeepGEMM and Triton rely on it.
            (Usage::Scales, Usage::Copy { .. }) => true,
            (Usage::Copy { .. } | Usage::Shift, Usage::Copy { .. } | Usage::Shift) if mma_between => true,
            _ => earlier.usage.is_pipelined_with(usage),
        }
    }

    fn check_tensor_order(&mut self, at: At, usage: Usage, earlier: &Record, region: &Region) {
        let (warp, thread) = (earlier.at.warp, earlier.at.thread());
        if thread == at.thread() && self.follows_in_queue(earlier, usage) {
            return;
        }
        let (progress, remedy) = match earlier.usage {
            Usage::Load => (Progress::Loaded(warp), "a tcgen05.wait::ld for"),
            Usage::Store => (Progress::Stored(warp), "a tcgen05.wait::st for"),
            _ if earlier.usage.is_pipelined_with(usage) => (Progress::Issued(thread), "the issue of"),
            _ => (Progress::Committed(thread), "a wait on a tcgen05.commit that covers"),
        };
        let [done, fence] = [progress, Progress::Fenced(warp)].map(|progress| {
            let event = self.tensor_event(progress);
            self.order.event(event)
        });
        let knows = |entry| self.order.clocks(at).any(|clock| clock.local.phases.get(entry) >= earlier.time);
        let mut at_fence = self.tensor.fenced.get(&at.warp).into_iter().flatten();
        let waited_itself = warp == at.warp && matches!(earlier.usage, Usage::Load | Usage::Store);
        let (kind, problem) = if !knows(done) {
            (Tcgen05NotAwaited, format!("is not ordered after {remedy}"))
        } else if waited_itself || usage == Usage::Free {
            return;
        } else if !knows(fence) {
            (NoTcgen05Fence, "is signalled with no tcgen05.fence::before_thread_sync after".into())
        } else if !at_fence
            .any(|(lanes, known)| lanes & at.lanes != 0 && known.get(done).min(known.get(fence)) >= earlier.time)
        {
            (NoTcgen05Fence, "has no tcgen05.fence::after_thread_sync since its thread learned of".into())
        } else {
            return;
        };
        let [ours, theirs] = [at, earlier.at].map(|at| &self.cx.program.code[at.pc as usize].mnemonic);
        let column = region.columns.start.max(earlier.region.columns.start);
        let detail = format!("`{ours}` at column {column} of tensor memory {problem} `{theirs}`");
        self.report(kind, at, Some(earlier.at), &detail);
    }
}
