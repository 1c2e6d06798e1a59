//! The accesses that each 16 bytes of memory have had, and the test of a new access against them.

use super::clock::{Clock, Fence};
use super::loads::Loads;
use crate::lanes::{Lanes, first, select};
use crate::program::Scope;

pub const LINE: usize = 16;

/// An access, by some lanes of one group of agents, to some bytes of a line.
#[derive(Clone, Copy)]
pub struct Record {
    pub cluster: u32,
    pub pc: u32,
    pub time: u32,
    pub lanes: u32,
    pub bytes: u16,
    pub group: u16,
    pub warp: u8,
    pub scope: Scope,
    pub write: bool,
    pub atomic: bool,
}

impl Record {
    /// Its first thread.
    pub fn thread(&self) -> u32 {
        32 * u32::from(self.warp) + first(self.lanes) as u32
    }
}

/// A range of memory, and who accesses it: the lanes in turn, `stride` bytes each, or with stride 0 all together.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub len: usize,
    pub lanes: u32,
    pub stride: usize,
}

impl Span {
    pub fn joint(address: u64, len: usize, lanes: u32) -> Span {
        Span { address, len, lanes, stride: 0 }
    }

    /// The lanes that access the byte `offset` bytes in.
    pub fn lanes_at(&self, offset: usize) -> u32 {
        offset.checked_div(self.stride).map_or(self.lanes, |skipped| 1 << (first(self.lanes) + skipped))
    }

    pub fn part(&self, range: &std::ops::Range<usize>) -> Span {
        Span {
            address: self.address + range.start as u64,
            len: range.len(),
            lanes: self.lanes_at(range.start),
            ..*self
        }
    }

    /// Cuts the span, which starts `start` bytes into a page, into parts of one accessor and one line.
    /// Each comes with its offset in the span.
    pub fn cells(self, start: usize) -> impl Iterator<Item = (usize, Cell)> {
        let (mut offset, mut lanes) = (0, self.lanes_at(0));
        std::iter::from_fn(move || {
            let (position, step) = (start + offset, if self.stride == 0 { LINE } else { self.stride });
            let len = (self.len - offset).min(step).min(LINE - position % LINE);
            let bytes = (((1u32 << len) - 1) << (position % LINE)) as u16;
            let cell = (len > 0).then_some((offset, Cell { line: position / LINE, len, bytes, lanes }));
            offset += len;
            // Strides are powers of two.
            lanes <<= u32::from(self.stride != 0 && offset & (self.stride - 1) == 0);
            cell
        })
    }
}

pub struct Cell {
    pub line: usize,
    pub len: usize,
    pub bytes: u16,
    pub lanes: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Unordered,
    /// Ordered, but across proxies with no fence.
    Unfenced,
    /// Ordered, but a bulk copy can overtake the load.
    LoadRunning,
    /// Ordered, but read through the non-coherent cache.
    NonCoherent,
}

/// A new access, with what its thread knows.
pub struct Probe<'a> {
    pub record: Record,
    pub clock: &'a Clock,
    /// For each agent that belongs to a thread, the time up to which that thread knows its accesses are over.
    pub own: &'a [Lanes],
    /// By warp.
    pub loads: &'a [Loads],
    /// Warps in the cluster. The first so many groups are threads, and the next are their `cp.async`.
    pub warps: u16,
    /// Those of this access's own block.
    pub block: std::ops::Range<usize>,
    /// The fence needed after generic accesses, if this one goes through the async proxy.
    pub proxy: Option<Fence>,
    pub non_coherent: bool,
    /// A plain store of the bytes that are there already.
    pub unchanged: bool,
}

/// The lanes of `earlier` whose access is later than `times`.
#[inline]
fn later_than(earlier: &Record, times: &Lanes) -> u32 {
    match earlier.lanes.is_power_of_two() {
        true => earlier.lanes * u32::from(times[first(earlier.lanes)] < earlier.time),
        false => earlier.lanes & select(|lane| times[lane] < earlier.time),
    }
}

impl Probe<'_> {
    /// The lanes of `earlier` that do not happen before this access.
    #[inline(always)]
    fn unordered(&self, earlier: &Record) -> u32 {
        let (this, group) = (&self.record, usize::from(earlier.group));
        if earlier.cluster != this.cluster {
            let known = self.clock.remote.get(earlier.cluster);
            return known.map_or(earlier.lanes, |known| later_than(earlier, known.seen.group(group)));
        }
        let late = later_than(earlier, self.clock.local.seen.group(group));
        let same_thread = late != 0 && earlier.warp == this.warp && this.lanes.is_power_of_two();
        let over = same_thread && self.own.get(group).is_some_and(|own| own[first(this.lanes)] >= earlier.time);
        if over { late & !this.lanes } else { late }
    }

    /// Whether this is a bulk copy into shared memory, and `earlier`, of this cluster, a load that may not have finished.
    fn overtakes(&self, earlier: &Record) -> bool {
        let is_bulk_load = self.record.write && matches!(self.proxy, Some(Fence::SharedProxy));
        if !is_bulk_load || earlier.write || earlier.group >= self.warps {
            return false;
        }
        let warp = usize::from(earlier.warp);
        let latest = self.clock.local.seen.group(warp).iter().fold(0, |latest, &time| time.max(latest));
        let known = if earlier.warp == self.record.warp { self.record.time } else { latest };
        self.loads[warp].may_be_running(earlier.time, known)
    }

    /// Tests against an access that overlaps this one, where one of the two writes. Returns whether the pair is let
    /// pass although it is unordered.
    #[inline(always)]
    fn test(&self, earlier: &Record, found: &mut impl FnMut(Record, Cause)) -> bool {
        let (late, same_cluster) = (self.unordered(earlier), earlier.cluster == self.record.cluster);
        if late != 0 {
            let same_block = same_cluster && self.block.contains(&earlier.warp.into());
            let needed = match (same_block, same_cluster) {
                (true, _) => Scope::Block,
                (_, true) => Scope::Cluster,
                _ => Scope::Gpu,
            };
            let both_strong = earlier.scope.min(self.record.scope) >= needed;
            let same_value = self.unchanged && earlier.write && same_block && earlier.group < self.warps;
            if both_strong || same_value {
                return true;
            }
            found(Record { lanes: late, ..*earlier }, Cause::Unordered);
        } else if self.non_coherent {
            found(*earlier, Cause::NonCoherent);
        } else if self.overtakes(earlier) {
            found(*earlier, Cause::LoadRunning);
        } else if let Some(fence) = self.proxy.filter(|_| same_cluster && earlier.group < 2 * self.warps) {
            let lanes = later_than(earlier, self.clock.local.fenced[fence as usize].group(earlier.group.into()));
            if lanes != 0 {
                found(Record { lanes, ..*earlier }, Cause::Unfenced);
            }
        }
        false
    }
}

/// The accesses to a line that a later one may still race with, in three parts that let most accesses skip the longest:
/// writes, then reads, then the accesses that are strong for the whole GPU, oldest first.
#[derive(Clone, Default)]
pub struct Line {
    records: Vec<Record>,
    writes_end: u32,
    reads_end: u32,
    /// The bytes that belong to a live mbarrier.
    pub mbarrier: u16,
    /// Those of them whose mbarrier has completed a phase.
    pub used_mbarrier: u16,
    /// Whether an access was strong for its block or cluster alone.
    has_near_scope: bool,
}

/// How far back to look for a record that a new one replaces. This covers the warps of a block.
const RECENT: usize = 64;

impl Line {
    pub fn clear(&mut self) {
        self.records.clear();
        (self.writes_end, self.reads_end, self.mbarrier, self.used_mbarrier) = (0, 0, 0, 0);
    }

    /// Reports the conflicts of a new access, and remembers it.
    #[inline]
    pub fn access(&mut self, probe: &Probe, mut found: impl FnMut(Record, Cause)) {
        let this = &probe.record;
        self.has_near_scope |= matches!(this.scope, Scope::Block | Scope::Cluster);
        let last_seen = if self.has_near_scope { self.last_strong_read(probe) } else { 0 };
        let mut found = |earlier: Record, cause| {
            let is_strong_write = earlier.scope != Scope::Weak && (earlier.write || earlier.atomic);
            let observed = is_strong_write && earlier.cluster == this.cluster && earlier.time < last_seen;
            if !observed || cause != Cause::Unordered {
                found(earlier, cause);
            }
        };
        let (weak, strong) = self.records.split_at_mut(self.reads_end as usize);
        let overwrites = this.write && this.scope == Scope::Weak;
        let mut emptied = false;
        for earlier in if this.write { weak } else { &mut weak[..self.writes_end as usize] } {
            if earlier.bytes & this.bytes != 0 && !probe.test(earlier, &mut found) && overwrites {
                earlier.bytes &= !this.bytes;
                emptied |= earlier.bytes == 0;
            }
        }
        if this.scope != Scope::Gpu {
            // A thread that is ordered after a strong read is also ordered after the strong writes that it saw, and
            // an atomic's read goes with its write.
            let mut observed = 0;
            for earlier in strong.iter_mut().rev().filter(|earlier| earlier.bytes & this.bytes != 0) {
                let seen = (earlier.write || earlier.atomic) && earlier.bytes & !observed == 0;
                if (earlier.write || this.write) && !seen {
                    probe.test(earlier, &mut found);
                }
                if !earlier.write && probe.unordered(earlier) != earlier.lanes {
                    observed |= earlier.bytes;
                }
                if overwrites {
                    earlier.bytes &= !this.bytes;
                    emptied |= earlier.bytes == 0;
                }
            }
        }
        if emptied {
            self.sweep();
        }
        self.remember(*this);
    }

    /// The time of the last strong read of these bytes, by this cluster, that the new access is ordered after. That read
    /// saw the cluster's earlier strong writes.
    #[cold]
    fn last_strong_read(&self, probe: &Probe) -> u32 {
        let this = &probe.record;
        let reads = self.records.iter().filter(|read| !read.write && read.scope != Scope::Weak);
        let covering = reads.filter(|read| read.cluster == this.cluster && this.bytes & !read.bytes == 0);
        covering.filter(|read| probe.unordered(read) != read.lanes).map(|read| read.time).max().unwrap_or(0)
    }

    fn sweep(&mut self) {
        self.records.retain(|record| record.bytes != 0 && record.lanes != 0);
        self.reads_end = self.records.partition_point(|record| record.scope != Scope::Gpu) as u32;
        self.writes_end = self.records[..self.reads_end as usize].partition_point(|record| record.write) as u32;
    }

    #[inline(always)]
    fn remember(&mut self, this: Record) {
        let (writes_end, reads_end) = (self.writes_end as usize, self.reads_end as usize);
        let (start, end) = match (this.scope, this.write) {
            (Scope::Gpu, _) => (reads_end, self.records.len()),
            (_, true) => (0, writes_end),
            (_, false) => (writes_end, reads_end),
        };
        let recent = &mut self.records[start.max(end.saturating_sub(RECENT))..end];
        // The order of strong accesses tells which writes a read saw, so none joins a record from before a conflict.
        let conflicts = |other: &Record| {
            let same_instruction = (other.cluster, other.group, other.pc) == (this.cluster, this.group, this.pc);
            !same_instruction && other.bytes & this.bytes != 0 && (other.write || this.write)
        };
        let last_conflict = if this.scope == Scope::Gpu { recent.iter().rposition(conflicts) } else { None };
        let (mut merged, mut emptied) = (false, false);
        for (index, earlier) in recent.iter_mut().enumerate() {
            let joins = (earlier.time, earlier.pc, earlier.bytes) == (this.time, this.pc, this.bytes)
                && last_conflict.is_none_or(|conflict| conflict < index);
            if (earlier.group, earlier.cluster, earlier.write) != (this.group, this.cluster, this.write) {
                continue;
            } else if !merged && joins {
                earlier.lanes |= this.lanes;
                merged = true;
            } else if earlier.bytes & !this.bytes == 0 && earlier.scope == this.scope {
                // What is ordered after an agent's access is ordered after its earlier ones.
                earlier.lanes &= !this.lanes;
                emptied |= earlier.lanes == 0;
            }
        }
        if !merged {
            // Most lines of global memory only ever get one record.
            self.records.reserve_exact(usize::from(self.records.is_empty()));
            if end == self.records.len() {
                self.records.push(this)
            } else {
                self.records.insert(end, this)
            }
            self.reads_end += u32::from(this.scope != Scope::Gpu);
            self.writes_end += u32::from(this.scope != Scope::Gpu && this.write);
        }
        if emptied {
            self.sweep();
        }
    }
}

/// How many reads a page lists before it looks for repeated ones.
const MANY_READS: usize = 16 << 10;

/// The accesses to a page of global memory. Until something writes it, reads cannot race and are only listed.
#[derive(Default)]
pub struct PageShadow {
    reads: Vec<(Record, usize, Span)>,
    lines: Vec<Line>,
}

impl PageShadow {
    pub fn is_written(&self) -> bool {
        !self.lines.is_empty()
    }

    pub fn list_read(&mut self, record: Record, offset: usize, span: Span) {
        if self.reads.len() == self.reads.capacity() && self.reads.len() >= MANY_READS {
            // A loop may read the same bytes without end, and only the last time counts.
            let key = |(record, offset, span): &(Record, usize, Span)| {
                (record.cluster, record.group, record.pc, *offset, span.len, span.lanes)
            };
            self.reads.sort_unstable_by_key(|read| (key(read), !read.0.time));
            self.reads.dedup_by_key(|read| key(read));
            self.reads.reserve(self.reads.len());
        }
        self.reads.push((record, offset, span));
    }

    /// The lines of a page of `size` bytes, with the listed reads entered in them.
    pub fn lines(&mut self, size: usize) -> &mut [Line] {
        if self.lines.is_empty() {
            self.lines.resize(size.div_ceil(LINE), Line::default());
            self.reads.sort_by_key(|read| (read.0.cluster, read.0.time));
            for (record, offset, span) in std::mem::take(&mut self.reads) {
                for (_, cell) in span.cells(offset) {
                    self.lines[cell.line].remember(Record { lanes: cell.lanes, bytes: cell.bytes, ..record });
                }
            }
        }
        &mut self.lines
    }
}
