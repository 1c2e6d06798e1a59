//! What a launch hands back: hazards, warnings and counters.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Serialize, Serializer};

/// The outcome of a launch that ran to its end.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Broken ordering rules, one for each kind and pair of lines, in line order. The values may still be right.
    pub hazards: Vec<Hazard>,
    /// What is legal but rarely meant, or what the ISA leaves open.
    pub warnings: Vec<Hazard>,
    /// The counters, if [`Launch::profile`](crate::Launch::profile) was set.
    pub profile: Option<Profile>,
    /// What the kernel gave to `printf`, one cluster of blocks after the other.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub printed: String,
}

/// One thread of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Thread {
    /// `%ctaid`.
    pub block: [u32; 3],
    /// The thread's linear index in its block.
    pub thread: u32,
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.block;
        write!(f, "thread {} of block ({x}, {y}, {z})", self.thread)
    }
}

/// One side of a hazard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Site {
    /// The PTX line, from 1.
    pub line: u32,
    /// The thread that ran it. For a collective instruction this is the first thread of the warp.
    pub thread: Option<Thread>,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PTX line {}", self.line)?;
        self.thread.map_or(Ok(()), |thread| write!(f, " ({thread})"))
    }
}

/// A broken rule, with one example of where it was broken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Hazard {
    /// The rule.
    pub kind: HazardKind,
    /// The instruction at which it was found.
    pub access: Site,
    /// The earlier instruction that it conflicts with, if there is one.
    pub other: Option<Site>,
    /// What happened, in words.
    pub detail: String,
    /// How often this kind was found at these lines.
    pub count: u64,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}: {}", self.kind, self.access, self.detail)?;
        self.other.map_or(Ok(()), |other| write!(f, "; the other instruction is at {other}"))
    }
}

macro_rules! hazard_kinds {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The rules that the simulator checks. Each has a [`name`](HazardKind::name) that never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum HazardKind { $($(#[$doc])* $variant,)* }

        impl HazardKind {
            /// Every kind.
            pub const ALL: &'static [HazardKind] = &[$(HazardKind::$variant,)*];

            /// The snake_case name used in reports.
            pub fn name(self) -> &'static str {
                match self { $(HazardKind::$variant => $name,)* }
            }
        }
    };
}

hazard_kinds! {
    /// Two unordered accesses to shared memory, at least one a write.
    SharedRace = "shared_race",
    /// Two unordered accesses to global memory, at least one a write.
    GlobalRace = "global_race",
    /// Uninitialised data reached global memory.
    UninitializedOutput = "uninitialized_output",
    /// Uninitialised data decided an address, a branch or a predicate with side effects.
    UninitializedControl = "uninitialized_control",
    /// Only some threads of a warp or warpgroup ran a barrier or another collective instruction.
    DivergentBarrier = "divergent_barrier",
    /// The threads of one round of a barrier disagree on its count or form.
    BarrierMisuse = "barrier_misuse",
    /// Memory that a `cp.async` uses was touched by a thread not ordered after the copy's wait.
    CpAsyncNotAwaited = "cp_async_not_awaited",
    /// Memory that a TMA or bulk copy uses was touched, or abandoned, before the copy was waited for.
    BulkCopyNotAwaited = "bulk_copy_not_awaited",
    /// Registers or shared memory that a `wgmma` uses were touched before its wait.
    WgmmaNotAwaited = "wgmma_not_awaited",
    /// A `wgmma` uses registers with no `wgmma.fence` since other instructions touched them.
    WgmmaWithoutFence = "wgmma_without_fence",
    /// The warps of a warpgroup ran different `wgmma` instructions or descriptors.
    WgmmaMismatch = "wgmma_mismatch",
    /// The async proxy read what `cp.async` wrote, with no `fence.proxy.async` between.
    CpAsyncWithoutProxyFence = "cp_async_without_proxy_fence",
    /// The async proxy read what a store wrote, with no `fence.proxy.async` between.
    StoreWithoutProxyFence = "store_without_proxy_fence",
    /// An mbarrier was used by a thread not ordered after its `init`, overwritten, or given a count out of range.
    MbarrierMisuse = "mbarrier_misuse",
    /// An mbarrier's phases can run ahead of a thread that waits on it.
    MbarrierPhase = "mbarrier_phase",
    /// `setmaxnreg` moved the count the wrong way, or differently within a warpgroup.
    SetmaxnregMisuse = "setmaxnreg_misuse",
    /// A dependent launch touched global memory too early for the kernel before it.
    AccessBeforeGriddepWait = "access_before_griddep_wait",
    /// A warning: a swizzled tile does not start where its pattern does.
    SwizzleMisaligned = "swizzle_misaligned",
    /// A warning: no `fence.proxy.async` where the ISA leaves open whether one is needed.
    ProxyFenceAdvised = "proxy_fence_advised",
    /// A bulk copy overwrote shared memory that its reader released, with no fence, while a load could still be running.
    LoadWithoutProxyFence = "load_without_proxy_fence",
    /// Another block of the cluster was reached although it may not have started, or may have exited.
    PeerNotRunning = "peer_not_running",
    /// An instruction that reaches only the block's own shared memory was given an address in another block.
    AddressOfPeer = "address_of_peer",
    /// Tensor or shared memory that a `tcgen05` instruction uses was touched before a wait or a commit that covers it.
    Tcgen05NotAwaited = "tcgen05_not_awaited",
    /// Two `tcgen05` instructions are synchronised, but with no `tcgen05.fence` before or after the synchronisation.
    NoTcgen05Fence = "no_tcgen05_fence",
    /// Tensor memory was allocated against the rules or never freed, or an MMA added to what nothing wrote.
    TensorMemoryMisuse = "tensor_memory_misuse",
}

impl fmt::Display for HazardKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for HazardKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Counts for one launch. None of them is a time.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// PTX instructions, counted once for each warp that reached them.
    pub warp_instructions: u64,
    /// The same by class: `integer`, `float`, `convert`, `move`, `control`, `warp`, `sync`, `global`, `shared`,
    /// `memory` (parameter, local and generic accesses), `async_copy`, `tensor_memory` and `mma`.
    pub instructions: BTreeMap<&'static str, u64>,
    /// `tcgen05.mma` operations that threads issued. One for a pair of blocks counts once.
    pub tcgen05_mmas: u64,
    /// Bytes of global memory read, counting each byte once for each warp instruction that asks for it.
    pub global_bytes_read: u64,
    /// Bytes of global memory written, counted in the same way.
    pub global_bytes_written: u64,
    /// 32-byte sectors touched by those reads and writes, summed over warp instructions.
    pub global_sectors: u64,
    /// Extra passes over the shared-memory banks, summed over warp instructions.
    pub bank_conflicts: u64,
    /// The traffic of each allocation that was touched, in address order.
    pub allocations: Vec<AllocationTraffic>,
    /// Each instruction that ran, in line order.
    pub lines: Vec<LineProfile>,
}

impl Profile {
    /// The share of the touched sectors' bytes that were asked for: 1 when fully coalesced, or with no traffic.
    pub fn sector_efficiency(&self) -> f64 {
        match self.global_sectors {
            0 => 1.0,
            sectors => (self.global_bytes_read + self.global_bytes_written) as f64 / (32 * sectors) as f64,
        }
    }
}

/// The global traffic of one allocation.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct AllocationTraffic {
    /// The address that [`Machine::alloc`](crate::Machine::alloc) returned.
    pub address: u64,
    /// Bytes read.
    pub bytes_read: u64,
    /// Bytes written.
    pub bytes_written: u64,
}

/// The counts of one instruction.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct LineProfile {
    /// The PTX line, from 1.
    pub line: u32,
    /// The opcode with its modifiers.
    pub mnemonic: String,
    /// How many times a warp reached it.
    pub executions: u64,
    /// Its extra passes over the shared-memory banks.
    pub bank_conflicts: u64,
    /// The bytes of global memory that it asked for.
    pub global_bytes: u64,
    /// The 32-byte sectors that it touched.
    pub global_sectors: u64,
}
