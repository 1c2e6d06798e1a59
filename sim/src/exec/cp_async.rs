//! `cp.async`, and the commit groups of every kind of asynchronous work. A copy reads its source when issued, and lands
//! only when a wait forces it to.

use super::Step;
use super::cluster::Cluster;
use super::staging::{Io, Staging, spans};
use super::state::copies::PendingCopy;
use crate::check::Access;
use crate::lanes::{At, Lanes, each, select};
use crate::order::{Agent, Span};
use crate::program::{CpAsync, Queue};
use crate::ptx::Space;

impl Cluster<'_> {
    pub fn cp_async(&mut self, at: At, copy: &CpAsync) -> Step {
        let (size, source_sizes) = (copy.size as usize, self.control(at, copy.source_size));
        let reading = at.lanes & select(|lane| source_sizes[lane] != 0) & !self.condition(at, copy.ignore_source);
        let (to, from) = (self.addresses(at, &copy.to), self.addresses(at.only(reading), &copy.from));
        let (whole, mut staging) = (reading & select(|lane| source_sizes[lane] == copy.size), Staging::new());
        self.access_lanes(&Access::read(at.only(whole), Agent::CpAsync), Space::Global, &from, size, &mut staging)?;
        for lane in each(reading & !whole) {
            let (at, len) = (at.lane(lane), source_sizes[lane] as usize);
            if len > size {
                return self.illegal(at, format!("the source size {len} is above the copy size {size}"));
            }
            self.check_aligned(at, Space::Global, from[lane], size)?;
            let io = staging.io(false, lane * size..lane * size + len);
            self.access_span(
                &Access::read(at, Agent::CpAsync),
                Space::Global,
                Span::joint(from[lane], len, at.lanes),
                io,
            )?;
        }
        for span in spans(at.lanes, &to, size) {
            self.check_aligned(at.only(span.lanes), Space::Shared, span.address, size)?;
            self.access_span(&Access::write(at, Agent::CpAsync), Space::Shared, span, Io::Claim)?;
        }
        if let Some(counters) = &mut self.counters {
            counters.count_banks(at, &to, size);
        }
        self.warps[at.warp].copies.push(PendingCopy { time: self.check.order.now, lanes: at.lanes, size, to, staging });
        Ok(())
    }

    /// Lands each lane's copies up to its entry of `times`.
    pub fn land_copies(&mut self, at: At, times: &Lanes) {
        self.warps[at.warp].copies.retain_mut(|copy| {
            let due = copy.lanes & at.lanes & select(|lane| copy.time <= times[lane]);
            for span in spans(due, &copy.to, copy.size) {
                let start = copy.size * span.lanes.trailing_zeros() as usize;
                let (data, undefined) =
                    (&copy.staging.data[start..][..span.len], &copy.staging.undefined[start..][..span.len]);
                self.shared.write(self.cx.shape.shared_index(span.address as u32), data, Some(undefined));
            }
            copy.lanes &= !due;
            copy.lanes != 0
        });
    }

    pub fn commit(&mut self, at: At, queue: Queue) {
        let (group, groups) = ((at.lanes, self.check.order.tick()), &mut self.warps[at.warp].groups);
        groups[queue as usize].0.push(group);
        if queue == Queue::Bulk {
            groups[Queue::BulkRead as usize].0.push(group);
        }
    }

    pub fn wait(&mut self, at: At, queue: Queue, pending: u32) {
        let times = self.warps[at.warp].groups[queue as usize].finish(at.lanes, pending);
        match queue {
            Queue::CpAsync => {
                self.land_copies(at, &times);
                self.check.order.complete(at, Agent::CpAsync, &times);
            }
            Queue::BulkRead => self.check.order.complete(at, Agent::BulkRead, &times),
            Queue::Bulk => {
                self.land_bulk_stores(at, &times);
                self.check.order.complete(at, Agent::BulkRead, &times);
                self.check.order.complete(at, Agent::BulkWrite, &times);
            }
            Queue::Wgmma => {
                // The lanes pass this wait together, so any of them may then release what the warp has read.
                self.check.order.complete(at, Agent::Mma, &times);
                self.check.order.sync_lanes(at);
            }
        }
    }
}
