//! Byte transposition in 16 × 16 blocks, for checkpoints that pack along N and for gathering columns.

use wide::u8x16;

/// The side of a block.
pub(super) const SIDE: usize = 16;

/// One byte from each of 16 lines.
pub(super) type Column = [u8; SIDE];

/// Four perfect shuffles swap the two halves of each byte's 8-bit position.
#[inline(always)]
pub(super) fn transposed(block: [Column; SIDE]) -> [Column; SIDE] {
    let mut lines = block.map(u8x16::from);
    for _ in 0..4 {
        let before = lines;
        for i in 0..SIDE / 2 {
            lines[2 * i] = u8x16::unpack_low(before[i], before[i + SIDE / 2]);
            lines[2 * i + 1] = u8x16::unpack_high(before[i], before[i + SIDE / 2]);
        }
    }
    lines.map(u8x16::to_array)
}

/// The first 16 columns of the 16 lines that start `stride` apart in `lines`.
#[inline(always)]
pub(super) fn columns(lines: &[u8], stride: usize) -> [Column; SIDE] {
    let mut block = [[0; SIDE]; SIDE];
    for (line, bytes) in block.iter_mut().enumerate() {
        bytes.copy_from_slice(&lines[line * stride..][..SIDE]);
    }
    transposed(block)
}

/// Writes the first `width` bytes of the first `height` lines of `block`, `stride` apart.
#[inline(always)]
pub(super) fn store(block: &[Column; SIDE], [height, width]: [usize; 2], out: &mut [u8], stride: usize) {
    for (line, bytes) in block.iter().take(height).enumerate() {
        // A copy of constant length is one instruction, not a call.
        if width >= SIDE {
            out[line * stride..][..SIDE].copy_from_slice(bytes);
        } else {
            out[line * stride..].iter_mut().zip(bytes).take(width).for_each(|(out, &byte)| *out = byte);
        }
    }
}
