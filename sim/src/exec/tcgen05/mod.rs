//! The `tcgen05` instructions. Each takes effect when it is issued; until a wait or a commit says otherwise, the memory
//! that it uses counts as in use.

mod allocation;
mod copy;
mod instruction;
mod matrix;
mod mma;
mod slab;
mod transfer;

use std::ops::Range;

pub use slab::Slab;

use super::Step;
use super::cluster::Cluster;
use super::state::barriers::{InFlight, Work};
use super::state::warp::Flow;
use crate::check::{Access, Progress, Region, Usage};
use crate::lanes::{At, each, first};
use crate::order::Agent;
use crate::program::{Address, Reg, Slot, Tcgen05, TensorAddress};
use crate::shape::{in_block, rank_of};
use crate::{FaultKind, HazardKind};

/// A place in tensor memory.
#[derive(Clone, Copy)]
struct Place {
    lane: usize,
    column: usize,
}

impl Place {
    fn columns(self, count: usize) -> Range<usize> {
        self.column..self.column + count
    }
}

/// The same lanes in each warp's quarter of tensor memory.
fn in_every_quarter(lanes: u32) -> u128 {
    (0..4).map(|quarter| u128::from(lanes) << (32 * quarter)).sum()
}

impl Cluster<'_> {
    pub fn tcgen05(&mut self, at: At, op: &Tcgen05) -> Step<Flow> {
        match op {
            Tcgen05::Allocate { .. } | Tcgen05::Free { .. } => return self.manage_tensor_memory(at),
            Tcgen05::Relinquish => self.tensor_memory[self.cx.shape.rank(at.warp)].relinquished = Some(at),
            Tcgen05::Load(load) => self.load_tensor_memory(at, load)?,
            Tcgen05::Store(store) => self.store_tensor_memory(at, store)?,
            Tcgen05::WaitLoads => self.check.advance(at, Progress::Loaded(at.warp)),
            Tcgen05::WaitStores => self.check.advance(at, Progress::Stored(at.warp)),
            Tcgen05::FenceBefore => self.check.advance(at, Progress::Fenced(at.warp)),
            Tcgen05::FenceAfter => self.check.fence_after_sync(at),
            Tcgen05::Commit { mbarrier, multicast } => {
                each(at.lanes).try_for_each(|lane| self.commit_tensor_work(at.lane(lane), mbarrier, *multicast))?
            }
            Tcgen05::Copy(copy) => self.issue(at, |cluster, at| cluster.copy_to_tensor_memory(at, copy))?,
            Tcgen05::Shift(address) => self.issue(at, |cluster, at| cluster.shift_tensor_memory(at, *address))?,
            Tcgen05::Mma(mma) => self.issue(at, |cluster, at| cluster.tensor_mma(at, mma))?,
        }
        Ok(Flow::Next)
    }

    /// Every active thread issues an operation of its own.
    fn issue(&mut self, at: At, operation: impl Fn(&mut Self, At) -> Step) -> Step {
        for at in each(at.lanes).map(|lane| at.lane(lane)) {
            self.group_of(at).for_each(|rank| self.check.check_started(at, rank));
            operation(self, at)?;
            self.check.advance(at, Progress::Issued(at.thread()));
        }
        Ok(())
    }

    /// The ranks of the blocks that an instruction works on: its own, or its pair.
    fn group_of(&self, at: At) -> Range<usize> {
        let rank = self.cx.shape.rank(at.warp);
        if self.cx.program.paired == Some(true) { rank & !1..(rank | 1) + 1 } else { rank..rank + 1 }
    }

    /// A controlling operand that all the lanes must agree on.
    fn uniform(&mut self, at: At, slot: Slot) -> u32 {
        let values = self.control(at, slot);
        let value = values[first(at.lanes)];
        if let Some(lane) = each(at.lanes).find(|&lane| values[lane] != value) {
            let detail = "the threads of a warp give different addresses or sizes";
            self.check.report(HazardKind::TensorMemoryMisuse, at.lane(lane), None, detail);
        }
        value
    }

    fn uniform_wide(&mut self, at: At, reg: Reg) -> u64 {
        u64::from(self.uniform(at, reg[0])) | u64::from(self.uniform(at, reg[1])) << 32
    }

    /// CuTe keeps the byte of a scale in the top two bits of its address, which are no part of the lane.
    fn place(&mut self, at: At, address: TensorAddress) -> Place {
        let bits = self.uniform(at, address.base).wrapping_add(address.offset) as usize;
        Place { lane: bits >> 16 & 0x3fff, column: bits & 0xffff }
    }

    fn check_lane(&self, at: At, what: &str, place: Place, allowed: &[usize]) -> Step {
        if allowed.contains(&place.lane) {
            return Ok(());
        }
        let message = format!("{what} starts at lane {} of tensor memory, not at one of {allowed:?}", place.lane);
        Err(self.fault(at, FaultKind::Misaligned, message))
    }

    /// Checks the bounds and the order of an access.
    fn use_tensor_memory(&mut self, at: At, rank: usize, usage: Usage, region: Region) -> Step {
        let memory = &self.tensor_memory[rank];
        if !memory.is_allocated(&region.columns) {
            let (columns, held) = (region.columns, Vec::from_iter(memory.allocations.iter().map(|taken| &taken.0)));
            let message = format!("columns {columns:?} of tensor memory are not allocated; the block has {held:?}");
            return Err(self.fault(at, FaultKind::OutOfBounds, message));
        }
        self.check.tensor_memory(at, rank, usage, region);
        Ok(())
    }

    /// One thread's commit. Its arrivals stay in flight until a wait needs them, and come in the order of the commits.
    fn commit_tensor_work(&mut self, at: At, mbarrier: &Address, multicast: Option<Slot>) -> Step {
        let address = self.shared_addresses(at, mbarrier)?[first(at.lanes)];
        let ranks = match multicast {
            Some(slot) => Vec::from_iter(each(self.multicast_mask(at, slot)?)),
            None => vec![rank_of(address)],
        };
        self.check.advance(at, Progress::Fenced(at.warp));
        let (time, committed) = (self.check.order.now, self.check.tensor_event(Progress::Committed(at.thread())));
        let known = self.check.order.clocks(at).next().cloned().unwrap_or_default();
        let mut phases = known.local.phases.clone();
        let entry = self.check.order.event(committed);
        phases.raise(entry, time);
        for rank in ranks {
            let index = self.find_mbarrier(at, in_block(address, rank))?;
            if rank != self.cx.shape.rank(at.warp) {
                self.check.check_started(at, rank);
                self.check.must_outlive(at, rank, committed, time);
            }
            if self.touch_mbarrier_as(&Access { async_proxy: false, ..Access::read(at, Agent::Mma) }, index) {
                let work = Work::Commit(Box::new(known.clone()), multicast.map(|_| entry));
                self.mbarriers[index].in_flight.push_back(InFlight { at, time, phases: phases.clone(), work });
            }
        }
        self.check.order.tick();
        Ok(())
    }
}
