//! One block's tensor memory, and its allocations.

use std::ops::Range;

use crate::exec::registers::Registers;
use crate::lanes::{ALL, At, Lanes};
use crate::program::{Slot, TENSOR_COLUMNS};

/// The 32 lanes of a column that one warp of a warpgroup can reach.
#[derive(Clone, Copy)]
pub struct Cell {
    pub column: usize,
    pub quarter: usize,
}

impl Cell {
    #[inline]
    fn slot(self) -> Slot {
        (4 * self.column + self.quarter) as Slot
    }
}

/// Where a block of a pair is in an allocation or a release, which the two make together.
#[derive(Clone, Copy, Default)]
pub enum Joint {
    #[default]
    Outside,
    Waiting(At),
    /// The peer has come, and this warp may go on.
    Done(usize),
}

#[derive(Default)]
pub struct TensorMemory {
    /// Empty until the first allocation.
    cells: Registers,
    /// For each cell, the lanes that have been written since its allocation.
    written: Vec<u32>,
    pub allocations: Vec<(Range<usize>, At)>,
    pub last_request: Option<(usize, At)>,
    pub relinquished: Option<At>,
    pub joint: Joint,
    /// A bit for each collector buffer that holds an operand.
    pub collectors: u8,
}

impl TensorMemory {
    pub fn is_free(&self, columns: &Range<usize>) -> bool {
        self.allocations.iter().all(|(taken, _)| taken.end <= columns.start || columns.end <= taken.start)
    }

    pub fn is_allocated(&self, columns: &Range<usize>) -> bool {
        let overlap = |taken: &Range<usize>| taken.end.min(columns.end).saturating_sub(taken.start.max(columns.start));
        self.allocations.iter().map(|(taken, _)| overlap(taken)).sum::<usize>() == columns.len()
    }

    pub fn allocate(&mut self, columns: Range<usize>, at: At) {
        if self.written.is_empty() {
            (self.cells, self.written) = (Registers::new(4 * TENSOR_COLUMNS as u32), vec![0; 4 * TENSOR_COLUMNS]);
        }
        for slot in 4 * columns.start..4 * columns.end {
            self.cells.forget(slot as Slot);
            self.written[slot] = 0;
        }
        self.allocations.push((columns, at));
    }

    #[inline]
    pub fn get(&self, cell: Cell) -> &Lanes {
        self.cells.get(cell.slot())
    }

    /// The lanes that have an uninitialised bit.
    #[inline]
    pub fn spoiled(&self, cell: Cell) -> u32 {
        self.cells.undefined(cell.slot())
    }

    pub fn undefined_bits(&self, cell: Cell) -> Lanes {
        self.cells.undefined_bits(cell.slot())
    }

    #[inline]
    pub fn written(&self, cell: Cell) -> u32 {
        self.written[cell.slot() as usize]
    }

    #[inline]
    pub fn set(&mut self, cell: Cell, lanes: u32, values: &Lanes) {
        self.cells.set(cell.slot(), values, lanes);
        self.written[cell.slot() as usize] |= lanes;
    }

    /// Writes values whose uninitialised bits are the ones of `undefined`.
    pub fn set_partly(&mut self, cell: Cell, lanes: u32, values: &Lanes, undefined: &Lanes) {
        self.set(cell, lanes, values);
        if *undefined != [0; 32] {
            self.cells.spoil(cell.slot(), undefined, lanes);
        }
    }

    pub fn spoil(&mut self, cell: Cell, lanes: u32) {
        self.cells.spoil(cell.slot(), &[ALL; 32], lanes);
    }
}
