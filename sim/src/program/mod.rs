//! A decoded kernel: every name is resolved and every modifier is read, so that running it parses nothing.

mod tcgen05;

pub use tcgen05::*;

use crate::lanes::Lanes;
use crate::number::Format;
use crate::ptx::{Bounds, Space};

/// An index into a warp's 32-bit registers. Constants and special registers have slots too.
pub type Slot = u32;
/// Reads as zero.
pub const ZERO: Slot = 0;
/// Takes the results that nobody wants.
pub const SINK: Slot = 1;

/// The low and the high word of a value. A narrow source has [`ZERO`] as its high word, a narrow result [`SINK`].
pub type Reg = [Slot; 2];

/// Where the block's shared memory starts. The GPU keeps the first KiB too, and address 0 stays invalid.
pub const SHARED_START: u32 = 1024;

/// The bits of a shared address from here up are the rank of its block in the cluster, even in a block's own addresses.
pub const RANK_SHIFT: u32 = 24;

/// Where each state space other than global lies among generic addresses, in units of 2^32 bytes.
pub const WINDOWS: [(Space, u64); 4] =
    [(Space::Shared, 0x7f00), (Space::Local, 0x7e00), (Space::Param, 0x7d00), (Space::Const, 0x7c00)];

/// The generic address of the first byte of a state space.
pub fn window(space: Space) -> u64 {
    WINDOWS.iter().find(|window| window.0 == space).map_or(0, |window| window.1 << 32)
}

/// The state space that a generic address lies in.
pub fn space_of(address: u64) -> Space {
    WINDOWS.iter().find(|window| window.1 == address >> 32).map_or(Space::Global, |window| window.0)
}

/// A kernel parameter's place among the parameter bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Param {
    /// Its name in the PTX.
    pub name: String,
    /// Its first byte.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
}

#[derive(Default)]
pub struct Program {
    pub code: Vec<Instr>,
    pub bounds: Bounds,
    pub slots: u32,
    /// The slots that hold a value from the start.
    pub presets: Vec<(Slot, Preset)>,
    /// The module's `.const` and `.global` variables that this kernel uses.
    pub constants: Vec<u8>,
    pub local_bytes: u32,
    pub static_shared_bytes: u32,
    pub dynamic_shared_start: u32,
    /// Whether bulk copies write its shared memory.
    pub has_bulk_loads: bool,
    pub target: &'static str,
    /// Whether its `tcgen05` instructions work on pairs of blocks, if it has any that say.
    pub paired: Option<bool>,
    /// The columns of tensor memory that a block is known to take.
    pub tensor_columns: u32,
}

impl Program {
    /// The registers that each thread starts with, if the kernel moves them and its directives fix the count. The
    /// assembler gives a thread no more than the largest `setmaxnreg.inc` asks for.
    pub fn launch_registers(&self) -> Option<u32> {
        let counts = self.code.iter().filter_map(|instr| match instr.op {
            Op::SetMaxRegisters { count, increase } => Some((increase, count)),
            _ => None,
        });
        let ((increase, count), most) = counts.max().zip(self.bounds.registers())?;
        Some(if increase { most.min(count) } else { most })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u32),
    ThreadId(usize),
    BlockSize(usize),
    BlockId(usize),
    GridSize(usize),
    ClusterId(usize),
    ClusterCount(usize),
    ClusterSize(usize),
    BlockInCluster(usize),
    Rank,
    RankCount,
    IsExplicitCluster,
    /// This address in the block's own shared memory.
    SharedAddress(u32),
    Lane,
    Warp,
    /// The lanes below, at and above this one, as chosen.
    LaneMask([bool; 3]),
    Sm,
    SmCount,
    DynamicSharedBytes,
    TotalSharedBytes,
}

pub struct Instr {
    pub op: Op,
    pub guard: Option<Predicate>,
    pub meeting: Meeting,
    pub line: u32,
    /// Diverged lanes run the lowest rank first, which brings them together again where paths join.
    pub rank: u32,
    /// The registers it names, and whether it writes each.
    pub registers: Vec<(Slot, bool)>,
    /// Those of them that some `wgmma` uses too.
    pub watched: Vec<(Slot, bool)>,
    /// The result and source of a plain `mov`.
    pub copy: Option<(Slot, Slot)>,
    pub class: &'static str,
    pub mnemonic: String,
}

/// The lanes that must be at an instruction before any of them runs it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meeting {
    None,
    /// Those of a member mask that have not exited.
    Members(Slot),
    /// All that have not exited.
    Live,
    /// All 32.
    Whole,
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub slot: Slot,
    pub negated: bool,
}

pub enum Op {
    Nothing,
    Alu(Alu),
    Sequence(Vec<Alu>),
    Clock(Reg),
    Branch(u32),
    BranchIndexed(Slot, Vec<u32>),
    Exit,
    Trap,
    /// `vprintf`, with the local addresses of its arguments.
    Print {
        format: u64,
        values: u64,
    },
    /// `__assertfail`, likewise.
    Fail {
        message: u64,
        file: u64,
        line: u64,
    },
    Load(Transfer),
    Store(Transfer),
    Atomic(Box<Atomic>),
    LoadMatrix(Matrices),
    StoreMatrix(Matrices),
    Collective(Collective),
    WarpSync(Slot),
    Barrier(Barrier),
    ClusterArrive {
        release: bool,
    },
    ClusterWait,
    Fence(Ordering),
    ProxyFence {
        shared: bool,
        global: bool,
    },
    MbarrierInitFence,
    Mbarrier(Address, Mbarrier),
    CpAsync(CpAsync),
    Bulk(Box<Bulk>),
    StoreAsync(Box<StoreAsync>),
    CopyTensorMap {
        to: Address,
        from: Address,
    },
    Commit(Queue),
    /// Waits until at most this many groups are pending.
    Wait(Queue, u32),
    CpAsyncWaitAll,
    Mma(Box<Mma>),
    Wgmma(Box<Wgmma>),
    WgmmaFence,
    Tcgen05(Box<Tcgen05>),
    TryCancel {
        response: Address,
        mbarrier: Address,
        multicast: bool,
    },
    /// `st.bulk`, which writes this many zero bytes.
    Zero(Address, Slot),
    SetMaxRegisters {
        count: u32,
        increase: bool,
    },
    GridWait,
    GridSignal,
}

/// The low words of up to four operands, then their high words.
pub type Inputs<'a> = [&'a Lanes; 8];
/// Computes the low and the high word of a result in every lane.
pub type Compute = Box<dyn Fn(&Inputs, &mut [Lanes; 2]) + Send + Sync>;

/// An instruction in which each lane computes on its own registers.
pub struct Alu {
    pub result: Reg,
    /// Laid out as [`Inputs`].
    pub sources: [Slot; 8],
    pub compute: Compute,
    pub spread: Spread,
}

/// How uninitialised bits of the operands reach the result.
#[derive(Clone, Copy)]
pub enum Spread {
    /// Any such bit spoils the whole result.
    Whole,
    /// Each 16-bit half spoils its own half.
    Halves,
    /// A conversion to a pair, from a pair or from two f32: each element spoils its own.
    Elements { from_bits: u32, to_bits: u32 },
    /// A bit spoils the bits from its position up.
    Upwards,
    /// Each result bit depends on at most one bit of each of the first so many operands. The others steer.
    Bits(usize),
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Reg,
    pub offset: u64,
    /// Whether a shared address may lie in another block of the cluster.
    pub reaches_peers: bool,
}

/// The threads with which an access or a fence synchronises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// None: a plain access.
    #[default]
    Weak,
    Block,
    Cluster,
    Gpu,
}

#[derive(Clone, Copy, Default)]
pub struct Ordering {
    pub scope: Scope,
    pub acquire: bool,
    pub release: bool,
}

/// A load or store of `values.len()` elements of `width` bytes.
pub struct Transfer {
    pub address: Address,
    pub values: Vec<Reg>,
    pub width: usize,
    pub signed: bool,
    pub ordering: Ordering,
    pub non_coherent: bool,
}

/// Gives the new contents of an element from the old ones and two operands.
pub type Combine = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub struct Atomic {
    /// Its values are the first operand.
    pub transfer: Transfer,
    /// What `cas` swaps in.
    pub second: Reg,
    /// Empty for `red`.
    pub results: Vec<Reg>,
    pub combine: Combine,
    /// Whether the new contents ignore the old.
    pub exchange: bool,
}

pub struct Matrices {
    pub address: Address,
    /// Each register goes with eight rows of 16 bytes.
    pub values: Vec<Slot>,
    pub layout: MatrixLayout,
    /// The width of each row's 16 elements, where a load widens them to a byte each.
    pub packed_bits: Option<u32>,
}

/// What a lane's register holds of a matrix.
#[derive(Clone, Copy)]
pub enum MatrixLayout {
    /// Four bytes of a row.
    Rows,
    /// Two 16-bit elements of a column.
    HalfColumns,
    /// Bytes of two columns eight apart.
    ByteColumns,
}

/// An instruction that passes values between lanes.
pub struct Collective {
    pub kind: CollectiveKind,
    /// The value, and a predicate where there is one.
    pub results: [Slot; 2],
    pub source: Reg,
    pub members: Slot,
}

pub enum CollectiveKind {
    Shuffle { mode: Shuffle, lane: Slot, clamp: Slot },
    Vote { mode: Vote, negated: bool },
    Reduce(Combine),
    Match { all: bool },
    Elect,
    ActiveMask,
    Transpose,
}

#[derive(Clone, Copy)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vote {
    All,
    Any,
    Uniform,
    Ballot,
    Count,
}

pub struct Barrier {
    pub id: Slot,
    pub threads: Option<Slot>,
    pub waits: bool,
    pub aligned: bool,
    pub reduction: Option<(Vote, Slot, Predicate)>,
}

pub enum Mbarrier {
    Init {
        count: Slot,
    },
    Invalidate,
    /// Adds bytes to those expected, or takes them off.
    Bytes {
        bytes: Slot,
        complete: bool,
    },
    Arrive {
        /// The phase in the low word, and in the high one the arrivals that were pending.
        state: Reg,
        count: Slot,
        bytes: Slot,
        drop: bool,
        may_complete: bool,
        release: bool,
    },
    ArriveAfterCopies {
        increment: bool,
    },
    /// The low bit of `parity` is the parity, in a state from `Arrive` too.
    Wait {
        result: Slot,
        parity: Slot,
        acquire: bool,
    },
}

pub struct CpAsync {
    pub to: Address,
    pub from: Address,
    pub size: u32,
    pub source_size: Slot,
    pub ignore_source: Predicate,
}

/// A bulk copy. One into shared memory has an mbarrier, and one into global memory has none.
pub struct Bulk {
    /// The destination of a copy that has an mbarrier, and else the source.
    pub shared: Address,
    /// The data at the other end, or the tensor map.
    pub other: Address,
    pub extent: Extent,
    pub mbarrier: Option<Address>,
    /// Whether the mbarrier may be in the other block of the receiver's pair.
    pub paired: bool,
    pub multicast: Option<Slot>,
    pub reduction: Option<Reduction>,
}

pub enum Extent {
    Bytes(Slot),
    /// A tensor map's box at these coordinates.
    Tile(Vec<Slot>),
    /// Four boxes one row high: their column, then their rows.
    Rows(Vec<Slot>),
}

/// `st.async` or `red.async`: registers go to a block's shared memory, and are credited to an mbarrier there.
pub struct StoreAsync {
    pub transfer: Transfer,
    pub mbarrier: Address,
    pub reduction: Option<Combine>,
}

/// How a reducing bulk store combines elements: for each tensor-map data type that it allows, or for its stated
/// type alone, the element's bytes and the operation.
pub type Reduction = Vec<Option<(usize, Combine)>>;

/// The kinds of commit group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    CpAsync,
    /// Bulk stores, as far as reading their source.
    BulkRead,
    Bulk,
    Wgmma,
}

/// The type of an MMA's A or B elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// A code `shift` bits above the start of its container of `bits`.
    Float {
        format: Format,
        bits: u32,
        shift: u32,
    },
    Integer {
        bits: u32,
        signed: bool,
    },
}

impl Element {
    pub fn bits(self) -> u32 {
        let (Element::Float { bits, .. } | Element::Integer { bits, .. }) = self;
        bits
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Accumulator {
    F16,
    F32,
    F64,
    S32 { saturate: bool },
}

pub struct Mma {
    /// 8 or 16.
    pub rows: usize,
    pub elements: [Element; 2],
    /// Whether single bits are combined by xor instead of multiplied.
    pub xor: bool,
    pub a: Vec<Reg>,
    pub b: Vec<Reg>,
    pub c: (Accumulator, Vec<Reg>),
    pub d: (Accumulator, Vec<Reg>),
    pub scales: Option<BlockScales>,
}

pub struct BlockScales {
    /// How many equal runs k is split into.
    pub runs: usize,
    pub ue4m3: bool,
    /// For A and then B: the scales, the byte selector and the thread selector.
    pub operands: [[Slot; 3]; 2],
}

pub struct Wgmma {
    pub columns: usize,
    pub elements: [Element; 2],
    pub accumulator: Accumulator,
    pub d: Vec<Reg>,
    /// Empty if A is in shared memory.
    pub a_registers: Vec<Reg>,
    pub descriptors: [Reg; 2],
    pub keep_d: Predicate,
    pub negate: bool,
    pub transposed: [bool; 2],
}
