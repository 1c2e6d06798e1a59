//! What the schedule IR has for dots on `tcgen05`.
//!
//! Such a dot has rings of its own, each between two roles: for its sums, for decoded weights, and for block scales.
//! They follow the protocols of all rings, but those who fill them arrive by themselves.

use std::fmt::{self, Display, Formatter};

use super::print::flag;
use super::{Buffer, BufferId, DotId, Ring, RingId, RoleId, Schedule, Space};
use crate::ir::Value;
use crate::layout::{CHUNK_BYTES, CHUNK_COLUMNS, Extent, ONES_BYTES};
use crate::plan::tensor::{self, COLUMN_ALIGNMENT, TensorPlan, Weights};

/// The buffers of a dot on `tcgen05`, besides its accumulator and its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TensorDot {
    /// Whether its sums stay in tensor memory until its loop has ended.
    pub held: bool,
    /// Whether its runs are scaled as they are promoted.
    pub scales_runs: bool,
    /// In the loop's ring, or in tensor memory.
    pub weights: BufferId,
    /// In shared memory, and then in tensor memory.
    pub block_scales: Option<[BufferId; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorOp {
    /// The first warp takes the block's columns, and leaves their address in shared memory, with any matrix of ones.
    Allocate,
    /// All roles but the loaders meet, and read that address.
    Locate,
    /// The first warp gives them back.
    Free,

    /// Orders this thread's work on tensor memory before its next arrival, or after its last wait.
    FenceBefore,
    FenceAfter,
    WaitLoads,
    WaitStores,

    /// Decodes a trip's weights into the acquired slot.
    StoreWeights(DotId),
    /// Writes a trip's block scales to the acquired slot, as chunks.
    StoreScales(DotId),
    /// Starts copying those chunks to tensor memory.
    CopyScales(DotId),
    /// Issues the instructions of the step at this column.
    Mma(DotId, u32),
    /// Loads the sums of a run from the open slot, or adds those of a whole loop to its result.
    LoadSums(DotId),

    /// One lane of each warp arrives at the acquired slot.
    Arrive(RingId),
    /// Arrives at the acquired slot once the MMAs so far have ended.
    ArriveAfterMmas(RingId),
    /// Releases the open slot once they have.
    ReleaseAfterMmas(RingId),

    /// Leaves the open slot without an arrival, since the release by an issuer that waits for this role implies it.
    Pass(RingId),
    /// Tells the first block of a pair that the second has waited for all that the next MMAs need.
    Report(RingId),
    /// Waits for all threads of the pair that have not ended.
    MeetPeer,
}

impl TensorOp {
    /// Whether it is the issuing thread's.
    pub fn is_issued(self) -> bool {
        matches!(self, Self::CopyScales(_) | Self::Mma(..) | Self::ArriveAfterMmas(_) | Self::ReleaseAfterMmas(_))
            || matches!(self, Self::Report(_))
    }
}

impl Schedule {
    /// The role that starts the MMAs on `tcgen05`, if there are any.
    pub fn issuer(&self) -> Option<RoleId> {
        let dot = self.dots.iter().find(|dot| dot.tensor.is_some())?;
        self[self[dot.accumulator].ring?].filled_by
    }

    /// The ring of no buffers through which the second block of a pair reports to the first.
    pub fn meeting(&self) -> Option<RingId> {
        self.ring_ids().find(|&ring| self.buffers_of(ring).next().is_none())
    }

    /// Each report follows a wait for a slot that only the first block's next MMAs give back. So with a slot for
    /// each of those, the second block never waits for an empty one.
    pub(super) fn add_meeting(&mut self, issuer: RoleId) {
        let (owner, slots) = (self.rings[0].owner, self.rings.iter().map(|ring| ring.slots).sum());
        self.rings.push(Ring { owner, slots, filled_by: Some(issuer), memory: None });
    }

    /// The bytes of a matrix of ones, which follows the mbarriers and the address of the columns, if one is needed.
    pub fn ones(&self, mbarriers_end: u32) -> Option<std::ops::Range<u32>> {
        let start = (mbarriers_end + 4).next_multiple_of(128);
        self.dots.iter().any(|dot| dot.tensor.is_some() && dot.zero_points).then_some(start..start + ONES_BYTES)
    }

    pub fn tensor_dot(&self, id: DotId) -> TensorDot {
        self[id].tensor.expect("only a dot on `tcgen05` uses tensor memory")
    }

    pub fn ring_of(&self, buffer: BufferId) -> RingId {
        self[buffer].ring.expect("the buffer lies in a ring")
    }

    pub fn is_in_tensor_memory(&self, ring: RingId) -> bool {
        self.buffers_of(ring).any(|buffer| self[buffer].space == Space::Tensor)
    }

    /// The buffers of rings that `op` reads.
    pub(super) fn tensor_reads(&self, op: TensorOp) -> Vec<BufferId> {
        match op {
            TensorOp::StoreWeights(id) => self[id].operands.clone(),
            TensorOp::StoreScales(id) => self[id].scales.clone(),
            TensorOp::CopyScales(id) => {
                self.tensor_dot(id).block_scales.map(|[chunks, _]| chunks).into_iter().collect()
            }
            TensorOp::Mma(id, _) => self[id].direct.into_iter().chain([self.tensor_dot(id).weights]).collect(),
            TensorOp::LoadSums(id) => vec![self[id].accumulator],
            _ => vec![],
        }
    }

    /// The ring whose acquired slot `op` fills.
    pub(super) fn tensor_writes(&self, op: TensorOp) -> Option<RingId> {
        match op {
            TensorOp::StoreWeights(id) => self[self.tensor_dot(id).weights].ring,
            TensorOp::StoreScales(id) => self[self.tensor_dot(id).block_scales?[0]].ring,
            TensorOp::Mma(id, _) => self[self[id].accumulator].ring,
            TensorOp::Arrive(ring) | TensorOp::ArriveAfterMmas(ring) => Some(ring),
            _ => None,
        }
    }

    /// Declares the rings of the dot `value`, and gives its accumulator with its other buffers.
    pub(super) fn add_tensor_dot(
        &mut self,
        plan: &TensorPlan,
        value: Value,
        scales_runs: bool,
    ) -> (BufferId, TensorDot) {
        let tensor::TensorDot { owner, held, continues, weights, footprint, .. } = plan.dots[&value];
        let (issuer, feeder) = (RoleId(plan.issuer), RoleId(plan.issuer + 1));
        let buffer = |space, size, align, label: &str| Buffer {
            space,
            extent: Extent { size, align },
            ..Buffer::registers(0, format!("{label} of {value}"))
        };
        let in_ring = |this: &mut Self, filler: RoleId, buffer: Buffer| {
            let slots = if filler == issuer { plan.slots.sums } else { plan.slots.fed };
            let ring = Some(RingId(this.rings.len() as u32));
            this.rings.push(Ring { owner, slots, filled_by: Some(filler), memory: None });
            this.add_buffer(Buffer { ring, ..buffer })
        };
        let sums = match self.dots.iter().find(|dot| Some(dot.value) == continues) {
            Some(first) => first.accumulator,
            None => in_ring(self, issuer, buffer(Space::Tensor, footprint.sums, COLUMN_ALIGNMENT, "sums")),
        };
        let weights = match weights {
            Weights::Plain(load) | Weights::Packed(load, _) => self.buffer_of(load).expect("they are staged"),
            Weights::Decoded => {
                in_ring(self, feeder, buffer(Space::Tensor, footprint.weights, COLUMN_ALIGNMENT, "weights"))
            }
        };
        let block_scales = footprint.scales.map(|chunks| {
            let shared = in_ring(self, feeder, buffer(Space::Shared, chunks.count() * CHUNK_BYTES, 128, "scales"));
            [shared, self.add_buffer(buffer(Space::Tensor, chunks.columns(), CHUNK_COLUMNS, "scales"))]
        });
        (sums, TensorDot { held: held.is_some(), scales_runs, weights, block_scales })
    }
}

impl Display for TensorDot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "weights {}{}{}", self.weights, flag("held", self.held), flag("scales_runs", self.scales_runs))?;
        self.block_scales.iter().try_for_each(|[chunks, columns]| write!(f, " block_scales {chunks},{columns}"))
    }
}

impl Display for TensorOp {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allocate => f.write_str("allocate"),
            Self::Locate => f.write_str("locate"),
            Self::Free => f.write_str("free"),
            Self::FenceBefore => f.write_str("fence_before"),
            Self::FenceAfter => f.write_str("fence_after"),
            Self::WaitLoads => f.write_str("wait_loads"),
            Self::WaitStores => f.write_str("wait_stores"),
            Self::StoreWeights(dot) => write!(f, "store_weights {dot}"),
            Self::StoreScales(dot) => write!(f, "store_scales {dot}"),
            Self::CopyScales(dot) => write!(f, "copy_scales {dot}"),
            Self::Mma(dot, k) => write!(f, "mma {dot} {k}"),
            Self::LoadSums(dot) => write!(f, "load_sums {dot}"),
            Self::Arrive(ring) => write!(f, "arrive {ring}"),
            Self::ArriveAfterMmas(ring) => write!(f, "arrive_after_mmas {ring}"),
            Self::ReleaseAfterMmas(ring) => write!(f, "release_after_mmas {ring}"),
            Self::Pass(ring) => write!(f, "pass {ring}"),
            Self::Report(ring) => write!(f, "report {ring}"),
            Self::MeetPeer => f.write_str("meet_peer"),
        }
    }
}
