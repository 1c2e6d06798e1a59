//! Where the warps and the shared memory of a cluster's blocks lie. A block that is launched alone is a cluster of one.

use std::ops::Range;

use crate::order::LINE;
use crate::program::{RANK_SHIFT, SHARED_START};

/// Warps are numbered through the cluster, block after block. So are the bytes of shared memory.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Blocks along x, y and z.
    pub cluster: [u32; 3],
    pub blocks: usize,
    /// In a larger cluster, warps with no threads round this up to whole warpgroups.
    pub warps_per_block: usize,
    /// Of one block.
    pub shared_bytes: usize,
}

/// The block of the cluster that a shared address lies in.
pub fn rank_of(address: u64) -> usize {
    (address as u32 >> RANK_SHIFT) as usize
}

/// The same place in the shared memory of another block.
pub fn in_block(address: u64, rank: usize) -> u64 {
    address & !(0xff << RANK_SHIFT) | u64::from(rank as u8) << RANK_SHIFT
}

impl Shape {
    pub fn new(cluster: [u32; 3], threads: u32, shared_bytes: usize) -> Shape {
        let blocks = cluster.iter().product::<u32>() as usize;
        let warps_per_block = threads.div_ceil(32).next_multiple_of(if blocks == 1 { 1 } else { 4 }) as usize;
        Shape { cluster, blocks, warps_per_block, shared_bytes }
    }

    pub fn warps(&self) -> usize {
        self.blocks * self.warps_per_block
    }

    /// The block that a warp belongs to.
    #[inline]
    pub fn rank(&self, warp: usize) -> usize {
        warp / self.warps_per_block
    }

    pub fn warps_of(&self, rank: usize) -> Range<usize> {
        rank * self.warps_per_block..(rank + 1) * self.warps_per_block
    }

    #[inline]
    fn shared_stride(&self) -> usize {
        self.shared_bytes.next_multiple_of(LINE)
    }

    pub fn all_shared_bytes(&self) -> usize {
        self.blocks * self.shared_stride()
    }

    /// Which byte of the cluster's shared memory a valid address names.
    #[inline]
    pub fn shared_index(&self, address: u32) -> usize {
        let within = address & ((1 << RANK_SHIFT) - 1);
        rank_of(address.into()) * self.shared_stride() + (within - SHARED_START) as usize
    }

    /// The inverse of [`shared_index`](Self::shared_index).
    pub fn shared_address(&self, index: usize) -> u64 {
        in_block(u64::from(SHARED_START) + (index % self.shared_stride()) as u64, index / self.shared_stride())
    }
}
