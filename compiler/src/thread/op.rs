//! The instructions of per-thread code. Comments give the arguments.

use bittile_formats::DType;

use super::{Tensor, Variable};
use crate::ir::{Atomic, Binary, Compare, Unary};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Conversion {
    IntegerToFloat,
    /// To the nearest, saturating.
    FloatToInteger,
    /// One half of a pair of this 16-bit type to f32.
    Widen(DType, u8),
    /// Two f32, the low one first, to a pair of this type in the low bits.
    Narrow(DType),
    /// A pair of e4m3 in the low 16 bits to a pair of f16.
    E4m3ToF16,
    /// The pair of e2m1 in this byte to a pair of f16.
    E2m1ToF16(u8),
}

/// A global address plus `offset`. With `guarded`, the last argument says whether the access happens; a load that
/// does not gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Global {
    pub bytes: u32,
    pub offset: u32,
    pub guarded: bool,
    /// Whether the previous kernel in the stream may still use this memory.
    pub dependent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Width {
    Bytes(u32),
    /// Matrices of 8 x 16 bytes, one register each; lanes give the addresses of their rows.
    Matrices {
        count: u32,
        transposed: bool,
    },
}

impl Width {
    pub fn words(self) -> u32 {
        match self {
            Self::Bytes(bytes) => bytes.div_ceil(4),
            Self::Matrices { count, .. } => count,
        }
    }
}

/// A shared address plus `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shared {
    pub width: Width,
    pub offset: u32,
}

/// The hardware's m, n and k, and its A and B types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mma {
    pub shape: [u32; 3],
    pub operands: [DType; 2],
    /// The type of block scales, and how many there are per row.
    pub scales: Option<(DType, u32)>,
    /// Whether A and B lie in shared memory with K down their columns.
    pub transposed: [bool; 2],
}

/// A part of a tile's work that only one of two teams does at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Section {
    /// The loops that read the rings.
    Rings,
    /// All that follows them, with the scratch space.
    Rest,
}

impl Section {
    pub fn name(self) -> &'static str {
        if self == Self::Rings { "rings" } else { "rest" }
    }
}

/// The barriers of two teams, which are a block's first two warpgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Team {
    /// For the thread's own team.
    Meet,
    /// Waits for the own team, and for the other's `Give`.
    Take(Section),
    Give(Section),
}

/// What concerns the other blocks of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cluster {
    /// The cluster's place along x.
    Id,
    /// The block's number in its cluster.
    Rank,
    /// Shared address, rank. Gives the address of the same place in that block.
    Map,
    /// A mapped address, an mbarrier in the same block, words. Stores them, and then credits their bytes.
    Send {
        offset: u32,
    },
    /// A mapped mbarrier.
    Arrive,
    /// Makes this thread's `InitBarrier` seen by whoever passes the cluster's barrier after it has come there.
    InitFence,
    /// Comes to the barrier of all threads of the cluster that have not ended. A warp may be apart.
    BarrierArrive {
        /// Whether those who pass it see this thread's earlier accesses.
        releases: bool,
    },
    BarrierWait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Constant(u32),
    ThreadId,
    BlockId(u32),
    /// One of the entry's addresses or scalars.
    Parameter(u32),
    SharedBase,
    Integer(Binary),
    /// On f32, or on pairs of a 16-bit type.
    Float(Binary, DType),
    Unary(Unary),
    /// `a * b + c` in f32.
    Fma,
    /// The same on pairs of a 16-bit type.
    PairFma(DType),
    Compare(Compare, DType),
    Select,
    /// Any function of three words, bit by bit, given by its truth table.
    Logic(u8),
    /// Four of the eight bytes of two words, as `prmt` picks them.
    Permute(u16),
    /// The same, by the low half of a third word.
    PermuteBy,
    /// One half of each of two words.
    Halves([u8; 2]),
    Convert(Conversion),
    /// An instruction of the user's.
    Inline(&'static str),
    /// A global address plus the full product of two signed words.
    Advance,
    /// The same in one instruction, which LLVM cannot regroup with its neighbours.
    Follow,
    /// A word, from the lane whose number differs in these bits.
    ShuffleXor(u32),
    /// A word, from the lane that the second argument names.
    Shuffle,
    /// Transposes the 8 x 8 matrix of 16-bit elements that a warp has in one word.
    TransposeMatrix,
    /// The sum, the least or the largest of all lanes' signed words.
    ReduceWarp(Binary),
    /// A, B, C, and with block scales A's and B's, each with its selectors of bytes and lanes.
    Mma(Mma),

    /// Its argument, but tied to this place, so that nothing computed from it moves out.
    Pin,
    /// Has its argument computed by this place, and not where it is used.
    Keep,
    Get(Variable),
    Set(Variable),
    LoadGlobal(Global),
    /// Address, words.
    StoreGlobal(Global),
    /// Address, word.
    Atomic(Atomic, Global, DType),
    /// Stops the kernel unless its argument holds.
    Assert,
    /// Stops it with a report. The texts are the message, the file and the kernel's name.
    Fail {
        texts: [u32; 3],
        line: u32,
    },
    /// The values for a text that is a format of `printf`. The last `floats` of them are f32.
    Print {
        format: u32,
        floats: u32,
    },
    /// Address. Asks L2 for its line.
    Prefetch(Global),
    /// Address, last value. Counts up and wraps to zero, releasing and acquiring across the GPU; gives the old value.
    AtomicCount,
    LoadShared(Shared),
    /// Address, words.
    StoreShared(Shared),
    /// For all threads, or the barrier of that number for that many.
    Barrier(Option<(u32, u32)>),
    SyncWarp,
    /// True in one lane of the warp.
    Elect,

    /// Shared address, global address; the field is the former's offset.
    CopyAsync(Global, u32),
    CommitCopies,
    /// Until at most this many groups are pending.
    WaitCopies(u32),
    /// Shared address, mbarrier, coordinates, and with `multicast` a mask of the ranks that get the tile and its bytes.
    CopyTensor {
        parameter: u32,
        dependent: bool,
        multicast: bool,
    },
    /// Shared address, coordinates.
    StoreTensor {
        parameter: u32,
    },
    CommitStores,
    /// Until this thread's `StoreTensor`s have ended, or only until they have read shared memory.
    WaitStores {
        only_reads: bool,
    },
    /// Starts fetching every tensor map among the parameters.
    PrefetchMaps,
    /// mbarrier.
    InitBarrier {
        arrivals: u32,
    },
    /// mbarrier. Expects that many more bytes first.
    Arrive {
        bytes: u32,
    },
    /// mbarrier. Arrives when this thread's `cp.async` copies are done.
    ArriveAfterCopies,
    /// mbarrier, parity.
    WaitBarrier,
    /// Orders ordinary accesses to shared memory with those of TMA and `wgmma`.
    ProxyFence,
    SetRegisters {
        count: u32,
        grows: bool,
    },

    /// Passes this many registers through, so that their earlier writes stay before it.
    WgmmaFence(u32),
    /// A, the two halves of B's descriptor, and with `accumulates` the sums. Without, any registers to overwrite.
    Wgmma {
        mma: Mma,
        accumulates: bool,
    },
    WgmmaCommit,
    /// Until at most `pending` groups run; passes `registers` through, so that their later reads stay after it.
    WgmmaWait {
        pending: u32,
        registers: u32,
    },

    Cluster(Cluster),
    Team(Team),
    /// In a pair, for both of its blocks.
    Tensor {
        op: Tensor,
        is_paired: bool,
    },

    /// Until the previous kernel has ended.
    WaitForPrevious,
    /// Lets the next kernel start.
    ReleaseNext,
}

impl Op {
    pub fn results(&self) -> u32 {
        use Op::*;
        match *self {
            Mma(mma) => mma.shape[0] / 4,
            Wgmma { mma, .. } => mma.shape[1] / 2,
            LoadGlobal(global) => global.bytes.div_ceil(4),
            LoadShared(shared) => shared.width.words(),
            WgmmaFence(registers) | WgmmaWait { registers, .. } => registers,
            Constant(_) | ThreadId | BlockId(_) | Parameter(_) | SharedBase | Integer(_) | Float(..) | Unary(_) => 1,
            Follow | TransposeMatrix => 1,
            Fma | Compare(..) | Select | Logic(_) | Permute(_) | Halves(_) | Convert(_) | Advance | ShuffleXor(_) => 1,
            Shuffle | PairFma(_) | PermuteBy | ReduceWarp(_) | Pin | Get(_) | AtomicCount | Elect => 1,
            Cluster(self::Cluster::Id | self::Cluster::Rank | self::Cluster::Map) => 1,
            Tensor { op: super::Tensor::Load { words, .. }, .. } => words,
            Inline(_) => 1,
            Tensor { .. } | Assert | Fail { .. } | Print { .. } => 0,
            Prefetch(_) | PrefetchMaps | Team(_) | Cluster(_) => 0,
            Keep | StoreTensor { .. } | CommitStores | WaitStores { .. } => 0,
            Set(_) | StoreGlobal(_) | Atomic(..) | StoreShared(_) | Barrier(_) | SyncWarp | CopyAsync(..) => 0,
            CommitCopies | WaitCopies(_) | CopyTensor { .. } | InitBarrier { .. } | Arrive { .. } | ProxyFence => 0,
            ArriveAfterCopies | WaitBarrier | SetRegisters { .. } | WgmmaCommit | WaitForPrevious | ReleaseNext => 0,
        }
    }

    /// Whether it must wait for the previous kernel.
    pub fn is_dependent(&self) -> bool {
        match *self {
            Self::LoadGlobal(global) | Self::StoreGlobal(global) => global.dependent,
            Self::Atomic(_, global, _) | Self::CopyAsync(global, _) => global.dependent,
            Self::CopyTensor { dependent, .. } => dependent,
            Self::AtomicCount | Self::WaitForPrevious | Self::StoreTensor { .. } => true,
            _ => false,
        }
    }
}
