//! Tensor memory, and the chunks in which block scales reach it.
//!
//! Its lanes hold the columns of N, a *band* of 128 at a time, and its columns hold the rows of M. A warp reaches only
//! the quarter of the lanes that its number within a warpgroup names.

use super::{Coord, LANES, Layout, power_of_two_in};

pub(crate) const TENSOR_LANES: u32 = 128;
/// A multiprocessor has this many columns, and gives out no fewer than the second.
pub(crate) const TENSOR_COLUMNS: u32 = 512;
pub(crate) const TENSOR_GRANULE: u32 = 32;
/// The first lane of a warp, by the bits of its number. A second warpgroup takes the other half of each quarter.
pub(crate) const WARP_LANES: [u32; 3] = [32, 64, 16];

/// Weights are added up by a product with this many rows of ones in each block, for one step of 32 bytes. A pair has
/// twice the columns of sums, and no narrower instruction for integers.
pub(crate) const ONES_ROWS: u32 = 16;
pub(crate) const ONES_BYTES: u32 = ONES_ROWS * 32;
pub(crate) const WEIGHT_SUM_COLUMNS: u32 = 2 * ONES_ROWS;

/// A chunk has the scales of 128 rows and 4 groups, and fills 4 columns.
pub(crate) const CHUNK_BYTES: u32 = 512;
pub(crate) const CHUNK_COLUMNS: u32 = 4;
pub(crate) const CHUNK_GROUPS: u32 = 4;

/// The scales of one trip of a dot. The tokens' chunks come first, and each side's go by rows, then by groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ScaleChunks {
    /// Of the tokens, and of the weights.
    pub rows: [u32; 2],
    pub groups: u32,
}

impl ScaleChunks {
    fn bands(&self, side: usize) -> u32 {
        self.rows[side].div_ceil(TENSOR_LANES)
    }

    /// The number of a side's first chunk.
    pub fn first(&self, side: usize) -> u32 {
        (0..side).map(|before| self.bands(before)).sum::<u32>() * self.groups.div_ceil(CHUNK_GROUPS)
    }

    pub fn count(&self) -> u32 {
        self.first(2)
    }

    pub fn columns(&self) -> u32 {
        self.count() * CHUNK_COLUMNS
    }

    /// The chunk of a row and a group, counted from the side's first.
    pub fn chunk(&self, side: usize, [row, group]: Coord) -> u32 {
        group / CHUNK_GROUPS * self.bands(side) + row / TENSOR_LANES
    }

    /// The byte of a row and a group, from the side's first. It is additive over coordinates that share no bit.
    pub fn byte(&self, side: usize, at @ [row, group]: Coord) -> u32 {
        self.chunk(side, at) * CHUNK_BYTES + row % LANES * 16 + row % TENSOR_LANES / LANES * 4 + group % CHUNK_GROUPS
    }

    /// Who moves which scale of a side. Warps take whole chunks. A thread's tokens fill 16 bytes of one, and its weights
    /// are the four rows whose packed scales share a word.
    pub fn layout(&self, side: usize, thread_bits: usize) -> Layout {
        let (rows, groups) = (self.rows[side], self.groups);
        let powers = |first: u32, of: u32| (first.ilog2()..power_of_two_in(of).ilog2()).map(|bit| 1 << bit);
        let of_lanes = [[1, 2, 4, 8, 16], [2, 4, 16, 32, 64]][side];
        let mut threads: Vec<Coord> =
            powers(1, rows).filter(|row| of_lanes.contains(row)).map(|row| [row, 0]).collect();
        threads.extend(powers(CHUNK_GROUPS, groups).map(|group| [0, group]));
        threads.extend(powers(TENSOR_LANES, rows).map(|row| [row, 0]));
        threads.resize(thread_bits, [0, 0]);

        let taken = [0, 1].map(|axis| threads.iter().map(|basis| basis[axis]).sum::<u32>());
        let own = |axis: usize, end: u32| (0..end).filter(move |index| index & taken[axis] == 0);
        let mut registers: Vec<Coord> =
            own(0, rows).flat_map(|row| own(1, groups).map(move |group| [row, group])).collect();
        registers.sort_by_key(|&at| self.byte(side, at));
        Layout { registers, threads, partial: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_move_every_scale_once_to_a_byte_of_its_own() {
        for (rows, groups) in [8, 40, 128, 176, 256].into_iter().flat_map(|r| [1, 2, 4, 12, 16].map(|g| (r, g))) {
            let side = usize::from(rows % TENSOR_LANES == 0 && groups != 4);
            let chunks = ScaleChunks { rows: [rows; 2], groups };
            let layout = chunks.layout(side, 7);
            let mut bytes = Vec::new();
            for thread in (0..128).filter(|thread| thread & layout.copies() == 0) {
                let bases = layout.threads.iter().enumerate().filter(|(bit, _)| thread >> bit & 1 == 1);
                let start: u32 = bases.map(|(_, &basis)| chunks.byte(side, basis)).sum();
                bytes.extend(layout.registers.iter().map(|&at| start + chunks.byte(side, at)));
            }
            let mut all: Vec<u32> = (0..rows * groups).map(|i| chunks.byte(side, [i / groups, i % groups])).collect();
            [&mut bytes, &mut all].into_iter().for_each(|list| list.sort_unstable());
            assert_eq!(bytes, all, "{chunks:?}");
            assert!(all.windows(2).all(|pair| pair[0] < pair[1]) && all[all.len() - 1] < chunks.first(1) * CHUNK_BYTES);
        }
    }
}
