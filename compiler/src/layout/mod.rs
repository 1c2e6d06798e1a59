//! Which thread holds which element of a tile.
//!
//! A layout is linear in the bits of the thread's number: each bit adds a basis to the coordinates. Registers are a
//! table of offsets, which allows any outer repeat count, and any part of a tile. Bases and offsets never share a
//! bit, so their sum is also their XOR, and a map on coordinate bits is a map on layouts.

mod mma;
mod order;
mod parts;
mod shared;
mod tensor;

pub(crate) use mma::{MMA_COLUMNS, MMA_ROWS, MmaPlan, Scaling, fragment_lanes, transposed_lanes};
pub(crate) use order::Order;
pub(crate) use parts::{Part, Parts};
pub(crate) use shared::{Extent, SharedLayout};
pub(crate) use tensor::*;

use crate::ir::{Reindex, Shape};

/// A row and a column.
pub(crate) type Coord = [u32; 2];

/// Bits of a thread's number that choose the lane.
pub(crate) const LANE_BITS: usize = 5;
pub(crate) const LANES: u32 = 1 << LANE_BITS;
pub(crate) const WARPGROUP_WARPS: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    /// What thread 0 holds.
    pub registers: Vec<Coord>,
    /// One basis per bit of the thread's number. Along a zero basis, threads hold copies.
    pub threads: Vec<Coord>,
    /// The bits along which threads hold partial sums instead of copies.
    pub partial: u32,
}

/// The largest power of two that divides `n`.
pub(crate) fn power_of_two_in(n: u32) -> u32 {
    1 << n.trailing_zeros().min(31)
}

impl Layout {
    /// Runs of up to `run` columns per thread, with neighbouring threads side by side: what global memory likes.
    pub fn blocked(shape: Shape, run: u32, thread_bits: usize) -> Self {
        let run = run.min(power_of_two_in(shape[1]));
        let mut covered = [1, run];
        let mut next_basis = |_| {
            let Some(axis) = [1, 0].into_iter().find(|&axis| shape[axis].is_multiple_of(2 * covered[axis])) else {
                return [0, 0];
            };
            let mut basis = [0, 0];
            basis[axis] = covered[axis];
            covered[axis] *= 2;
            basis
        };
        let threads = (0..thread_bits).map(&mut next_basis).collect();
        let starts = |axis: usize| (0..shape[axis]).step_by(covered[axis] as usize);
        let runs = starts(0).flat_map(|row| starts(1).map(move |col| [row, col]));
        let registers = runs.flat_map(|[row, col]| (col..col + run).map(move |col| [row, col])).collect();
        Self { registers, threads, partial: 0 }
    }

    /// As [`blocked`](Self::blocked), but each warp has a piece of its own, so that one address and small offsets
    /// reach all of a thread's runs. A piece's width need not be a power of two, which rules out a swizzle.
    pub fn by_warps(shape: Shape, run: u32, thread_bits: usize) -> Self {
        let (mut piece, mut warps) = (shape, Vec::new());
        for _ in LANE_BITS..thread_bits {
            let Some(axis) = (0..2).find(|&axis| piece[axis].is_multiple_of([2, 64 * run][axis])) else { break };
            piece[axis] /= 2;
            warps.insert(0, [0, 1].map(|along| if along == axis { piece[axis] } else { 0 }));
        }
        let mut layout = Self::blocked(piece, run, LANE_BITS);
        layout.threads.extend(warps);
        if layout.threads.len() == thread_bits && layout.copies() == 0 {
            layout
        } else {
            Self::blocked(shape, run, thread_bits)
        }
    }

    pub fn with_registers(&self, registers: Vec<Coord>) -> Self {
        Self { registers, threads: self.threads.clone(), partial: self.partial }
    }

    /// Applies a map that moves or drops coordinate bits. Registers keep their order, and may come to repeat.
    pub fn map(&self, map: impl Fn(Coord) -> Coord) -> Self {
        let apply = |coords: &[Coord]| coords.iter().map(|&coord| map(coord)).collect();
        Self { registers: apply(&self.registers), threads: apply(&self.threads), partial: self.partial }
    }

    /// The layout of a `small` tile whose elements stand for runs of this `large` one.
    pub fn coarsened(&self, large: Shape, small: Shape) -> Self {
        self.map(|coord| [0, 1].map(|axis| coord[axis] / (large[axis] / small[axis])))
    }

    /// Where the elements of a reindexed tile of `shape` lie in its `source`. `Alternate` gives the whole pair of each.
    pub fn before(&self, how: Reindex, shape: Shape, source: Shape) -> Self {
        match how {
            Reindex::Transpose => self.map(|[row, col]| [col, row]),
            Reindex::Reshape => self.map(|[row, col]| {
                let index = row * shape[1] + col;
                [index / source[1], index % source[1]]
            }),
            Reindex::Slice(at) => self.moved(at),
            Reindex::Cycle => self.map(|coord| [0, 1].map(|axis| coord[axis] % source[axis])),
            Reindex::Alternate { axis, .. } => {
                let step = [0, 1].map(|along| u32::from(along == axis));
                let even = self.map(|[row, col]| [row << step[0], col << step[1]]);
                let pairs = even.registers.iter().zip(even.moved(step).registers);
                even.with_registers(pairs.flat_map(|(&even, odd)| [even, odd]).collect())
            }
            Reindex::Repeat => self.coarsened(shape, source),
            Reindex::Unpair => self.map(|[row, col]| [row, bittile_formats::paired(col as usize) as u32]),
        }
    }

    /// With `step` added to each element's coordinates, none of which shares a bit with it.
    fn moved(&self, step: Coord) -> Self {
        self.with_registers(self.registers.iter().map(|[row, col]| [row + step[0], col + step[1]]).collect())
    }

    /// The layout of the piece of `shape` at `at` of this `whole` tile, if every thread has as much of it.
    pub fn piece(&self, whole: Shape, at: Coord, shape: Shape) -> Option<Self> {
        let is_even = |axis: usize| {
            let fits = |basis: &Coord| basis[axis] == 0 || shape[axis].is_multiple_of(2 * basis[axis]);
            let is_whole = shape[axis] == whole[axis];
            is_whole || self.threads.iter().all(|basis| basis[axis].count_ones() <= 1 && fits(basis))
        };
        let inside = |coord: &&Coord| (0..2).all(|axis| (at[axis]..at[axis] + shape[axis]).contains(&coord[axis]));
        let registers = self.registers.iter().filter(inside).map(|[row, col]| [row - at[0], col - at[1]]);
        (0..2).all(is_even).then(|| self.with_registers(registers.collect()))
    }

    /// Whether no sum of bases and an offset carries. Only [`by_warps`](Self::by_warps) makes a layout where one does.
    pub fn shares_no_bits(&self) -> bool {
        (0..2).all(|axis| {
            let offsets = self.registers.iter().fold(0, |bits, coord| bits | coord[axis]);
            let add = |bits: u32, basis: &Coord| (bits & basis[axis] == 0).then_some(bits | basis[axis]);
            self.threads.iter().try_fold(offsets, add).is_some()
        })
    }

    /// Without repeated registers.
    pub fn distinct(&self) -> Self {
        let mut seen = rustc_hash::FxHashSet::default();
        self.with_registers(self.registers.iter().copied().filter(|&coord| seen.insert(coord)).collect())
    }

    /// With each element's whole aligned run of `run` columns in the same thread.
    pub fn in_runs(&self, run: u32) -> Self {
        let starts = self.map(|[row, col]| [row, col / run * run]).distinct();
        starts.with_registers(
            starts.registers.iter().flat_map(|&[row, col]| (col..col + run).map(move |col| [row, col])).collect(),
        )
    }

    /// With its registers in the order of row-major memory.
    pub fn sorted(&self) -> Self {
        let mut sorted = self.clone();
        sorted.registers.sort_unstable();
        sorted
    }

    /// The thread bits along which threads hold copies.
    pub fn copies(&self) -> u32 {
        let zero = self.threads.iter().enumerate().filter(|(_, basis)| **basis == [0, 0]);
        zero.fold(0, |mask, (bit, _)| mask | 1 << bit) & !self.partial
    }

    /// The longest aligned run of columns, up to `most`, into which all registers fall in their order.
    pub fn run(&self, most: u32) -> u32 {
        let holds = |run: &u32| {
            let is_run = |chunk: &[Coord]| {
                let [row, col] = chunk[0];
                col.is_multiple_of(*run) && chunk.iter().copied().eq((col..col + run).map(|col| [row, col]))
            };
            self.registers.chunks(*run as usize).all(is_run) && self.threads.iter().all(|b| b[1].is_multiple_of(*run))
        };
        (0..=most.ilog2()).rev().map(|power| 1 << power).find(holds).unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocked_layouts_cover_each_element_once() {
        let shapes = [[1, 1], [16, 128], [40, 64], [176, 24], [3, 7], [2, 768], [2, 1536]];
        for (shape, make) in
            shapes.into_iter().flat_map(|shape| [Layout::blocked, Layout::by_warps].map(|f| (shape, f)))
        {
            let layout = make(shape, 8, 7);
            let mut held = Vec::new();
            for thread in (0..128).filter(|thread| thread & layout.copies() == 0) {
                let bases = || layout.threads.iter().enumerate().filter(|(bit, _)| thread >> bit & 1 == 1);
                let start = [0, 1].map(|axis| bases().map(|(_, basis)| basis[axis]).sum::<u32>());
                held.extend(layout.registers.iter().map(|[row, col]| (row + start[0]) * shape[1] + col + start[1]));
            }
            held.sort_unstable();
            assert_eq!(held, (0..shape[0] * shape[1]).collect::<Vec<_>>(), "{shape:?}");
        }
    }
}
