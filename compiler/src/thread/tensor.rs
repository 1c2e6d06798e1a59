//! The instructions that concern tensor memory. Comments give the arguments.

use super::Mma;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Tensor {
    /// The shared word that gets their address. The block takes no more afterwards.
    Allocate {
        columns: u32,
    },
    /// Their address.
    Free {
        columns: u32,
    },
    /// An address, plus `offset`. Gives 16 lanes as the sums of `mma.sync`.
    Load {
        words: u32,
        offset: u32,
    },
    /// An address, plus `offset`, and 16 lanes as the A fragments of `mma.sync`.
    Store {
        words: u32,
        offset: u32,
    },
    WaitLoads,
    WaitStores,
    FenceBefore,
    FenceAfter,
    /// An address, and the two halves of a chunk's descriptor.
    CopyScales,
    /// The sums' address, the instruction's descriptor, whether it accumulates, the halves of B's descriptor, A's
    /// address if it is `decoded` and else the halves of its descriptor, and with block scales A's and B's.
    Mma {
        mma: Mma,
        decoded: bool,
    },
    /// An mbarrier, and with `multicast` a mask of ranks. Arrives when this thread's MMAs and copies have ended.
    Commit {
        multicast: bool,
    },
}
