//! Where the elements of a tile lie in shared memory.

use super::{Coord, power_of_two_in};
use crate::ir::Shape;

/// The size of something in memory, and what its start is a multiple of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub size: u32,
    pub align: u32,
}

/// Row-major, or cut into blocks of columns `swizzle` bytes wide whose 16-byte chunks are permuted by row.
/// The second form is the one that TMA writes and `wgmma` reads, and `ldmatrix` meets no bank conflict in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedLayout {
    pub shape: Shape,
    pub bits: u32,
    /// 32, 64 or 128; 0 for none.
    pub swizzle: u32,
}

impl SharedLayout {
    /// Every swizzle pattern repeats within this many bytes, and starts on a multiple of it.
    pub const ALIGN: u32 = 1024;

    /// Of a tile in a ring. Packed weights lie in the order in which lanes read them already.
    pub fn in_ring(shape: Shape, bits: u32, is_packed: bool) -> Self {
        if is_packed { Self { shape, bits, swizzle: 0 } } else { Self::swizzled(shape, bits) }
    }

    /// With the widest swizzle that the shape allows.
    pub fn swizzled(shape: Shape, bits: u32) -> Self {
        let width = power_of_two_in(shape[1] * bits / 8).min(128);
        Self { shape, bits, swizzle: if width >= 32 && shape[0].is_multiple_of(8) { width } else { 0 } }
    }

    pub fn row_bytes(&self) -> u32 {
        (self.shape[1] * self.bits).div_ceil(8)
    }

    pub fn bytes(&self) -> u32 {
        self.shape[0] * self.row_bytes()
    }

    /// A swizzle repeats every 8 rows, and TMA writes to multiples of 128 bytes.
    pub fn extent(&self) -> Extent {
        Extent { size: self.bytes(), align: (8 * self.swizzle).max(128) }
    }

    /// The byte offset before swizzling. It is additive over coordinates that share no bit.
    pub fn linear(&self, [row, col]: Coord) -> u32 {
        let byte = col * self.bits / 8;
        match self.swizzle {
            0 => row * self.row_bytes() + byte,
            width => (byte / width * self.shape[0] + row) * width + byte % width,
        }
    }

    /// For an MMA that reads a swizzled tile from a `row` of the operand and a column `k` on: that place's offset, and
    /// the descriptor's leading offset. Only a transposed operand has a use for that, to reach the next block.
    pub fn for_descriptor(&self, [row, k]: Coord, is_transposed: bool) -> (u32, u32) {
        if is_transposed { (self.linear([k, row]), self.shape[0] * self.swizzle) } else { (self.linear([row, k]), 16) }
    }

    /// The bits of an offset that are XORed with the bits three places above them.
    pub fn swizzled_bits(&self) -> u32 {
        self.swizzle.saturating_sub(16)
    }

    /// The bits of an offset that take part in the swizzle. The others can be added afterwards.
    pub fn pattern_bits(&self) -> u32 {
        (8 * self.swizzle).saturating_sub(16)
    }
}
