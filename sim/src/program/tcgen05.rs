//! The decoded `tcgen05` instructions.

use super::{Address, Combine, Predicate, Reg, Slot};

/// The columns of one SM's tensor memory. Each has 128 lanes of 32 bits.
pub const TENSOR_COLUMNS: usize = 512;

pub enum Tcgen05 {
    Allocate { result: Address, columns: Slot },
    Free { address: Slot, columns: Slot },
    Relinquish,
    Load(TensorTransfer),
    Store(TensorTransfer),
    WaitLoads,
    WaitStores,
    FenceBefore,
    FenceAfter,
    Commit { mbarrier: Address, multicast: Option<Slot> },
    Copy(TensorCopy),
    Shift(TensorAddress),
    Mma(TensorMma),
}

/// Its value has a lane in the high half and a column in the low one.
#[derive(Clone, Copy)]
pub struct TensorAddress {
    pub base: Slot,
    pub offset: u32,
}

/// The lanes and bits that one repetition of a load or store moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TransferShape {
    Lanes32,
    Lanes16Bits64,
    Lanes16Bits128,
    Lanes16Bits256,
    /// Each half of the warp has its own columns, this far apart.
    Lanes16Twice(u32),
}

pub struct TensorTransfer {
    pub address: TensorAddress,
    pub shape: TransferShape,
    pub values: Vec<Slot>,
    /// Whether a register holds the low halves of two columns.
    pub packed: bool,
    /// The result and the operation of a load that also reduces each thread's values.
    pub reduction: Option<(Slot, Combine)>,
}

/// Which rows of a copy go to which lanes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyRows {
    All,
    /// 64 rows, of which warps 0 and 2 get the first half.
    Alternating,
    /// 64 rows, of which warps 0 and 1 get the first half.
    Neighbouring,
    /// 32 rows, for every warp.
    Broadcast,
    /// One row for each warp.
    Four,
}

pub struct TensorCopy {
    pub to: TensorAddress,
    pub descriptor: Reg,
    pub rows: CopyRows,
    /// The 16-byte lines of each row.
    pub lines: usize,
    /// The width of each line's 16 elements, where the copy widens them to a byte each.
    pub packed_bits: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MmaKind {
    F16,
    Tf32,
    F8F6F4,
    I8,
    MxF8F6F4,
    MxF4,
    MxF4NvF4,
}

#[derive(Clone, Copy)]
pub enum MatrixA {
    Shared(Reg),
    Tensor(TensorAddress),
}

pub struct TensorScales {
    /// Of A and of B.
    pub addresses: [TensorAddress; 2],
    /// The values along k that share a scale.
    pub block: usize,
}

/// What an MMA does with a buffer that keeps an operand for the next one.
#[derive(Clone, Copy)]
pub struct Collector {
    pub buffer: u8,
    pub needs_fill: bool,
    pub keeps: bool,
}

pub struct TensorMma {
    pub kind: MmaKind,
    pub d: TensorAddress,
    pub a: MatrixA,
    pub b: Reg,
    pub instruction: Slot,
    /// A bit for each lane of D that stays as it is. May be empty.
    pub disabled_lanes: Vec<Slot>,
    pub scales: Option<TensorScales>,
    pub keep_d: Predicate,
    /// D is divided by two to this power before the sum.
    pub d_exponent: u32,
    /// The zero-column mask descriptor, which only `.ws` has.
    pub weight_stationary: Option<Reg>,
    pub shifts_a: bool,
    pub collector: Collector,
}
