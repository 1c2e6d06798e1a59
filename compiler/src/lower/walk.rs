//! Sends each operation of the schedule to the code that lowers it.

use super::Lowerer;
use crate::error::Result;
use crate::ir::{self, Value};
use crate::schedule::TensorOp::{CopyScales, LoadSums, Mma, StoreScales, StoreWeights};
use crate::schedule::{Body, Op};
use crate::thread::{self, load_before_loop};

impl Lowerer<'_> {
    pub(super) fn body(&mut self, body: &Body) -> Result<()> {
        for op in body {
            if let Some(value) = self.origin(op) {
                self.b.origin = value.0;
            }
            self.op(op)?;
        }
        Ok(())
    }

    /// The tile operation to whose source line the instructions belong, unless it is the same as before.
    fn origin(&self, op: &Op) -> Option<Value> {
        let schedule = self.schedule;
        match *op {
            Op::Run { value, .. } => Some(value),
            Op::Carry { of, .. } | Op::For { of, .. } | Op::If { of, .. } | Op::Yield { of, .. } => Some(of),
            Op::Using(ring, _) | Op::Acquire(ring, _) | Op::Commit(ring) | Op::Wait(ring) | Op::Release(ring) => {
                Some(schedule[ring].owner)
            }
            Op::Ahead { ring, .. } | Op::InitMbarriers { ring, .. } => Some(schedule[ring].owner),
            Op::Tensor(StoreWeights(id) | StoreScales(id) | CopyScales(id) | Mma(id, _) | LoadSums(id)) => {
                Some(schedule[id].value)
            }
            Op::Copy(buffer) => schedule[buffer].source.map(|source| source.load),
            Op::Begin(id) | Op::Fetch { dot: id, .. } | Op::Mma(id, _) | Op::Promote(id) => Some(schedule[id].value),
            _ => None,
        }
    }

    fn op(&mut self, op: &Op) -> Result<()> {
        match *op {
            Op::Run { value, .. } => self.run(value)?,
            Op::Carry { of, .. } => self.start_carrying(of)?,
            Op::For { of, ref entry, ref body } => self.for_loop(of, entry, body)?,
            Op::If { of, ref branches, .. } => self.branch(of, branches)?,
            Op::Yield { of, side, .. } => self.carry_on(of, side)?,
            Op::HoistLoads => load_before_loop(&mut self.b, self.schedule.spare_registers),

            Op::Roles(ref bodies) => self.roles(bodies)?,
            Op::Only(threads, ref body) => self.only(threads, body)?,

            Op::ByTurn(ref bodies) => self.by_turn(bodies)?,
            Op::NextTurn => self.next_turn(),
            Op::Take(section) => self.emit(thread::Op::Team(thread::Team::Take(section))),
            Op::Give(section) => self.emit(thread::Op::Team(thread::Team::Give(section))),
            Op::StepOver(ring) => self.step_over(ring),

            Op::Using(ring, ref body) => self.using(ring, body)?,
            Op::Ahead { ring, trips, from, ref body } => self.ahead(self.schedule[ring].owner, from, trips, body)?,
            Op::AfterFirstRound(ring, ref body) => {
                self.after_trips(self.schedule[ring].owner, self.schedule[ring].slots, body)?
            }
            Op::Rewind(ring) => self.rewind(ring),
            Op::Acquire(ring, slot) => self.acquire(ring, slot),
            Op::Copy(buffer) => self.copy(buffer)?,
            Op::Store { from, to } => self.store_to_ring(from, to)?,
            Op::Commit(ring) => self.commit(ring),
            Op::Wait(ring) => self.wait(ring),
            Op::Preload(ring, buffer) => self.preload(ring, buffer),
            Op::Open(ring) => self.open(ring),
            Op::Release(ring) => self.release(ring)?,

            Op::Multiply(id) => return Err(self.error(format!("internal compiler error: {id} is whole"))),
            Op::Begin(id) => self.begin_dot(id)?,
            Op::Part(id, part) => self.turn_to_part(id, part),
            Op::Fetch { dot: id, k, preloaded } => self.fetch(id, k, preloaded)?,
            Op::FetchScales(id, k) => self.fetch_scales(id, k)?,
            Op::SumWeights(id, k) => self.sum_weights(id, k),
            Op::Mma(id, k) => self.issue(id, k),
            Op::CommitMmas(id, token) => self.commit_mmas(id, token),
            Op::WaitMmas(id, token) => self.wait_mmas(id, token),
            Op::Promote(id) => self.promote(id),
            Op::End(id) => self.end_dot(id),

            Op::Tensor(op) => self.tensor_op(op)?,
            Op::InitMbarriers { ring, full, empty } => self.init_mbarriers(ring, full, empty),
            Op::InitSum(value) => self.init_sum(value),
            Op::Expect(ring, bytes) => self.expect_bytes(ring, bytes),
            Op::PrefetchTensorMaps => self.emit(thread::Op::PrefetchMaps),
            Op::Barrier => self.emit(self.barrier()),
            Op::ClusterBarrier => self.cluster_barrier(),
            Op::Drain(ring) => self.drain(ring),
            Op::SyncWarp => self.emit(thread::Op::SyncWarp),
            Op::ProxyFence => self.emit(thread::Op::ProxyFence),
            Op::DrainCopies => {
                [thread::Op::CommitCopies, thread::Op::WaitCopies(0)].into_iter().for_each(|op| self.emit(op))
            }
            Op::WaitForPrevious => self.emit(thread::Op::WaitForPrevious),
        }
        Ok(())
    }

    /// An instruction with neither arguments nor results.
    pub(super) fn emit(&mut self, op: thread::Op) {
        self.b.effect(op, &[]);
    }

    fn run(&mut self, value: Value) -> Result<()> {
        match self.kernel[value].op {
            ir::Op::LoadPinned(access) => self.load_pinned(value, &access),
            ir::Op::Store(access, tile) if self.plan.tma_stores.contains(&value) => {
                self.store_by_tma(value, &access, tile)
            }
            ir::Op::Store(access, tile) => self.store(value, &access, tile),
            ir::Op::Atomic(op, access, tile) => self.atomic(value, op, &access, tile),
            ir::Op::Assert(holds, ref message) => self.assert(value, holds, message.as_ref()),
            ir::Op::Print(ref message, conversion, tile, block) => self.print(value, message, conversion, tile, block),
            ir::Op::Take(tile, places) => self.take(value, tile, places),
            ir::Op::Partner { of, axis, distance, .. } => self.partner(value, of, axis, distance),
            ir::Op::Prefetch(access, lines) => self.prefetch(&access, self.kernel.shape(lines)),
            ir::Op::Arrive(access, blocks) => self.arrive(value, &access, blocks),
            ir::Op::Reduce(op, tile) => self.reduce(value, op, tile),
            ir::Op::ClusterSum(axis, tile) => self.cluster_sum(value, axis, tile),
            ir::Op::Scan(axis, tile) => self.scan(value, axis, tile),
            _ => Err(self.error(format!("internal compiler error: {value} is pinned"))),
        }
    }
}
