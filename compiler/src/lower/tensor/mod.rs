//! The operations on tensor memory. An address there has its lane in the upper half and its column in the lower.

mod feed;
mod issue;
mod sums;

use super::Lowerer;
use crate::error::Result;
use crate::ir::{Binary, Compare};
use crate::layout::{LANE_BITS, LANES, ONES_BYTES, TENSOR_COLUMNS, TENSOR_GRANULE, TENSOR_LANES, WARP_LANES};
use crate::plan::memory::MBARRIER_BYTES;
use crate::plan::tensor::{TensorDot, TensorPlan};
use crate::schedule::{DotId, RingId, RoleId, Space, TensorOp};
use crate::thread::{Cluster, Op, Reg, Shared, Tensor, Width};

const LANE_AT: u32 = 16;

impl<'k> Lowerer<'k> {
    pub(super) fn tensor_op(&mut self, op: TensorOp) -> Result<()> {
        match op {
            TensorOp::Allocate => {
                let (word, columns) = (self.word_for_address(), self.tensor_columns());
                self.write_ones()?;
                self.in_first_warp(Tensor::Allocate { columns }, word)?;
            }
            TensorOp::Locate => {
                let users = self.schedule.roles.iter().zip(0..).filter(|(_, role)| !self.is_loader(RoleId(*role)));
                // The roles' own barriers are numbered from 1.
                let number = self.schedule.roles.len() as u32 + 1;
                self.emit(Op::Barrier(Some((number, users.map(|(role, _)| role.threads()).sum()))));
                let word = self.word_for_address();
                let address = self.b.effect(Op::LoadShared(Shared { width: Width::Bytes(4), offset: 0 }), &[word])[0];
                self.tensor_base = Some(address);
            }
            TensorOp::Free => {
                let (base, columns) = (self.tensor_base(), self.tensor_columns());
                self.in_first_warp(Tensor::Free { columns }, base)?;
            }
            TensorOp::FenceBefore => drop(self.tensor(Tensor::FenceBefore, &[])),
            TensorOp::FenceAfter => drop(self.tensor(Tensor::FenceAfter, &[])),
            TensorOp::WaitLoads => drop(self.tensor(Tensor::WaitLoads, &[])),
            TensorOp::WaitStores => drop(self.tensor(Tensor::WaitStores, &[])),

            TensorOp::StoreWeights(id) => self.store_weights(id)?,
            TensorOp::StoreScales(id) => self.store_scales(id)?,
            TensorOp::CopyScales(id) => self.copy_scales(id),
            TensorOp::Mma(id, k) => self.tensor_mma(id, k)?,
            TensorOp::LoadSums(id) => self.load_sums(id)?,

            TensorOp::Arrive(ring) => {
                let (full, is_first_lane) = (self.acquired(ring).full, self.is_first_along(LANES - 1));
                self.only_if(is_first_lane, |this| {
                    this.b.effect(Op::Arrive { bytes: 0 }, full.as_slice());
                    Ok(())
                })?;
            }
            TensorOp::ArriveAfterMmas(ring) => {
                let full = self.acquired(ring).full.expect("a ring between roles has mbarriers");
                self.arrive_after_mmas(ring, full);
            }
            TensorOp::ReleaseAfterMmas(ring) => {
                let empty = self.leave(ring);
                self.arrive_after_mmas(ring, empty);
            }

            TensorOp::Pass(ring) => _ = self.leave(ring),
            TensorOp::Report(ring) => {
                let (empty, first_block) = (self.leave(ring), self.b.constant(0));
                let full = self.b.with(Binary::Sub, empty, self.schedule[ring].slots * MBARRIER_BYTES);
                let there = self.b.effect(Op::Cluster(Cluster::Map), &[full, first_block]);
                self.b.effect(Op::Cluster(Cluster::Arrive), &there);
            }
            TensorOp::MeetPeer => {
                self.emit(Op::Cluster(Cluster::BarrierArrive { releases: true }));
                self.emit(Op::Cluster(Cluster::BarrierWait));
            }
        }
        Ok(())
    }

    fn tensor(&mut self, op: Tensor, arguments: &[Reg]) -> Vec<Reg> {
        self.b.effect(Op::Tensor { op, is_paired: self.tensor_plan().is_paired }, arguments)
    }

    /// Whether `role` only copies, in a kernel that has tensor memory.
    pub(super) fn is_loader(&self, role: RoleId) -> bool {
        role != RoleId::COMPUTE && self.schedule.issuer().is_some_and(|issuer| role < issuer)
    }

    /// In both blocks of a pair, or in every block that copies into `ring`.
    fn arrive_after_mmas(&mut self, ring: RingId, mbarrier: Reg) {
        let ranks = match self.tensor_plan().is_paired {
            true => Some(self.b.constant(0b11)),
            false => (self.schedule.writers(ring) > 1).then(|| self.writers_of(ring)),
        };
        self.tensor(Tensor::Commit { multicast: ranks.is_some() }, &[&[mbarrier], ranks.as_slice()].concat());
    }

    fn tensor_plan(&self) -> &'k TensorPlan {
        self.plan.tensor.as_ref().expect("a schedule with tensor memory has a plan for it")
    }

    fn tensor_dot(&self, id: DotId) -> &'k TensorDot {
        &self.tensor_plan().dots[&self.schedule[id].value]
    }

    /// Where the memory of `ring` starts. While mbarriers are set up there is no tensor memory yet, and none is used.
    pub(super) fn base_of(&mut self, ring: RingId) -> Reg {
        if self.schedule.is_in_tensor_memory(ring) { self.tensor_base() } else { self.b.pure(Op::SharedBase, &[]) }
    }

    fn tensor_base(&mut self) -> Reg {
        self.tensor_base.unwrap_or_else(|| self.b.constant(0))
    }

    fn word_for_address(&mut self) -> Reg {
        let base = self.b.pure(Op::SharedBase, &[]);
        self.b.with(Binary::Add, base, self.schedule.mbarriers_end())
    }

    /// Where the matrix of ones lies, if a dot adds up its weights.
    fn ones(&mut self) -> Option<Reg> {
        let (bytes, base) = (self.schedule.ones(self.schedule.mbarriers_end())?, self.b.pure(Op::SharedBase, &[]));
        Some(self.b.with(Binary::Add, base, bytes.start))
    }

    fn write_ones(&mut self) -> Result<()> {
        let Some(matrix) = self.ones() else { return Ok(()) };
        let (ones, bytes) = (self.b.constant(0x0101_0101), ONES_BYTES / LANES);
        let is_first_warp = self.b.compare_with(Compare::Lt, self.thread, LANES);
        self.only_if(is_first_warp, |this| {
            let own = this.b.with(Binary::Mul, this.thread, bytes);
            let address = this.b.integer(Binary::Add, matrix, own);
            let store = Op::StoreShared(Shared { width: Width::Bytes(bytes), offset: 0 });
            this.b.effect(store, &[address, ones, ones, ones, ones]);
            this.emit(Op::ProxyFence);
            Ok(())
        })
    }

    /// The least shared memory that a block asks for. One that started without its columns would wait for them, and
    /// in a cluster their holder may wait for that block's peer.
    pub(super) fn least_shared_bytes(&self) -> u32 {
        if self.plan.tensor.is_none() || self.kernel.tiling.cluster_size() == 1 {
            return 0;
        }
        let (blocks, gpu) = (TENSOR_COLUMNS / self.tensor_columns(), self.kernel.target.architecture());
        gpu.shared_kib_per_sm / (blocks + 1) * 1024
    }

    fn tensor_columns(&self) -> u32 {
        let buffers = self.schedule.buffers.iter().filter(|buffer| buffer.space == Space::Tensor);
        let ends = buffers.map(|buffer| match buffer.ring {
            Some(ring) => self.ring_memory(ring).start + self.schedule[ring].slots * self.ring_memory(ring).stride,
            None => buffer.offset.unwrap_or(0) + buffer.extent.size,
        });
        ends.fold(TENSOR_GRANULE, u32::max).next_power_of_two()
    }

    fn in_first_warp(&mut self, op: Tensor, argument: Reg) -> Result<()> {
        let warp = self.warp();
        let is_first = self.b.compare_with(Compare::Eq, warp, 0);
        self.only_if(is_first, |this| {
            this.tensor(op, &[argument]);
            Ok(())
        })
    }

    /// The address of this warp's first lane in the slot at `slot`.
    fn own_lanes(&mut self, slot: Reg) -> Reg {
        let mut bases = vec![0; LANE_BITS];
        bases.extend(WARP_LANES.map(|lane| lane << LANE_AT));
        let lanes = self.thread_sum(&bases[..self.thread_bits()]);
        self.b.integer(Binary::Add, slot, lanes)
    }
}

/// Where a warp's panel that starts at column `n` of N lies from its first, if each band has that many `columns`.
fn panel_offset(n: u32, columns: u32) -> u32 {
    ((n % TENSOR_LANES) << LANE_AT) + n / TENSOR_LANES * columns
}
