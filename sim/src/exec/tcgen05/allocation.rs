//! `tcgen05.alloc` and `tcgen05.dealloc`. In a pair either block may wait for the other, so here both do.

use crate::HazardKind::TensorMemoryMisuse;
use crate::check::{Access, Region, Usage};
use crate::exec::Step;
use crate::exec::cluster::Cluster;
use crate::exec::staging::Io;
use crate::exec::state::tensor_memory::Joint;
use crate::exec::state::warp::Flow;
use crate::lanes::{At, first};
use crate::order::{Agent, Span};
use crate::program::{Address, Op, TENSOR_COLUMNS, Tcgen05};
use crate::ptx::Space;

/// What a warp asks for: so many columns, from this address if it gives them back.
#[derive(PartialEq)]
struct Request {
    columns: usize,
    freed: Option<usize>,
}

impl<'a> Cluster<'a> {
    pub(super) fn manage_tensor_memory(&mut self, at: At) -> Step<Flow> {
        let (rank, mut callers) = (self.cx.shape.rank(at.warp), vec![at]);
        if self.cx.program.paired == Some(true) {
            match (self.tensor_memory[rank].joint, self.tensor_memory[rank ^ 1].joint) {
                (Joint::Done(warp), _) if warp == at.warp => {
                    self.tensor_memory[rank].joint = Joint::Outside;
                    return Ok(Flow::Next);
                }
                (Joint::Outside, Joint::Waiting(peer)) => callers.push(peer),
                (Joint::Outside, _) => {
                    self.tensor_memory[rank].joint = Joint::Waiting(at);
                    return Ok(Flow::Retry(at.lanes));
                }
                _ => return Ok(Flow::Retry(at.lanes)),
            }
        }
        let request = self.request(at)?;
        if callers.len() == 2 && self.request(callers[1])? != request {
            return self.illegal(at, "the blocks of a pair allocate or free different columns".into());
        }
        let Some(start) = request.freed.or_else(|| self.free_columns(rank, request.columns)) else {
            return Ok(Flow::Retry(at.lanes));
        };
        for &caller in &callers {
            self.group_of(caller).for_each(|rank| self.check.check_started(caller, rank));
            match self.tensor_op(caller) {
                Tcgen05::Allocate { result, .. } => self.allocate(caller, result, start, request.columns)?,
                _ => self.free(caller, start, request.columns)?,
            }
        }
        if let [_, peer] = callers[..] {
            self.tensor_memory[rank ^ 1].joint = Joint::Done(peer.warp);
        }
        self.progress += 1;
        Ok(Flow::Next)
    }

    fn tensor_op(&self, at: At) -> &'a Tcgen05 {
        let Op::Tcgen05(op) = &self.instr(at.pc).op else { unreachable!("only tcgen05 manages tensor memory") };
        op
    }

    fn request(&mut self, at: At) -> Step<Request> {
        let (columns, address) = match *self.tensor_op(at) {
            Tcgen05::Allocate { columns, .. } => (columns, None),
            Tcgen05::Free { address, columns } => (columns, Some(address)),
            _ => unreachable!("only these two make requests"),
        };
        let columns = self.uniform(at, columns) as usize;
        if !columns.is_power_of_two() || !(32..=TENSOR_COLUMNS).contains(&columns) {
            return self.illegal(at, format!("{columns} columns of tensor memory, not a power of two from 32 to 512"));
        }
        Ok(Request { columns, freed: address.map(|slot| self.uniform(at, slot) as usize) })
    }

    /// Where blocks share an SM, any of them may have come first, so not all get column 0.
    fn free_columns(&self, rank: usize, count: usize) -> Option<usize> {
        let starts = (0..TENSOR_COLUMNS).step_by(count);
        let free = Vec::from_iter(starts.filter(|&start| self.tensor_memory[rank].is_free(&(start..start + count))));
        let ahead = self.cx.launch.seed.wrapping_add(self.index.into()) % u64::from(self.cx.placement.blocks_per_sm);
        free.get(ahead as usize % free.len().max(1)).copied()
    }

    fn allocate(&mut self, at: At, result: &Address, start: usize, count: usize) -> Step {
        let rank = self.cx.shape.rank(at.warp);
        let memory = &mut self.tensor_memory[rank];
        if let Some(other) = memory.relinquished {
            let detail = "the block allocates after it gave up its permit";
            self.check.report(TensorMemoryMisuse, at, Some(other), detail);
        }
        if let Some((before, other)) = memory.last_request.replace((count, at)).filter(|last| last.0 < count) {
            let detail = format!("the block asks for {count} columns after only {before}, and requests must not grow");
            self.check.report(TensorMemoryMisuse, at, Some(other), &detail);
        }
        memory.allocate(start..start + count, at);
        self.check.forget_columns(rank, start..start + count);
        let writer = at.lane(first(at.lanes));
        let address = self.shared_addresses(writer, result)?[first(at.lanes)];
        self.check_aligned(writer, Space::Shared, address, 4)?;
        let io = Io::Write(&(start as u32).to_le_bytes(), &[0; 4]);
        self.check.order.sync_lanes(at);
        self.access_span(
            &Access::write(writer, Agent::Thread),
            Space::Shared,
            Span::joint(address, 4, writer.lanes),
            io,
        )?;
        self.check.order.sync_lanes(at);
        Ok(())
    }

    fn free(&mut self, at: At, start: usize, count: usize) -> Step {
        let columns = start..start + count;
        let allocations = &mut self.tensor_memory[self.cx.shape.rank(at.warp)].allocations;
        let Some(index) = allocations.iter().position(|taken| taken.0 == columns) else {
            return self.illegal(at, format!("{count} columns at {start:#x} are not an allocation of tensor memory"));
        };
        allocations.remove(index);
        for rank in self.group_of(at) {
            self.check.tensor_memory(at, rank, Usage::Free, Region::all_lanes(columns.clone()));
        }
        Ok(())
    }

    /// At the end of the cluster.
    pub fn check_tensor_memory_freed(&mut self) {
        for &(_, at) in self.tensor_memory.iter().flat_map(|memory| &memory.allocations) {
            self.check.report(
                TensorMemoryMisuse,
                at,
                None,
                "the block exits with no tcgen05.dealloc for these columns",
            );
        }
    }
}
