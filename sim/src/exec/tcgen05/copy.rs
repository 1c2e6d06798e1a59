//! `tcgen05.cp` and `tcgen05.shift`.

use super::in_every_quarter;
use super::matrix::Storage;
use crate::check::{Region, Usage};
use crate::exec::Step;
use crate::exec::cluster::Cluster;
use crate::exec::state::tensor_memory::Cell;
use crate::lanes::{ALL, At, Lanes, tabulate};
use crate::program::{CopyRows, TensorAddress, TensorCopy};

/// The columns that a shift moves.
const SHIFTED_COLUMNS: usize = 8;

/// The row of the source that a lane of a quarter gets.
fn source_row(rows: CopyRows, quarter: usize, lane: usize) -> usize {
    match rows {
        CopyRows::All => 32 * quarter + lane,
        CopyRows::Alternating => 32 * (quarter % 2) + lane,
        CopyRows::Neighbouring => 32 * (quarter / 2) + lane,
        CopyRows::Broadcast => lane,
        CopyRows::Four => quarter,
    }
}

impl Cluster<'_> {
    /// Each block of a pair copies from its own shared memory.
    pub(super) fn copy_to_tensor_memory(&mut self, at: At, copy: &TensorCopy) -> Step {
        let storage = Storage { lines: copy.lines, packed_bits: copy.packed_bits, transposed: None };
        let (place, descriptor) = (self.place(at, copy.to), self.descriptor(at, copy.descriptor, storage)?);
        let four_rows = copy.rows == CopyRows::Four;
        self.check_lane(at, "the copy", place, &Vec::from_iter(0..if four_rows { 32 } else { 1 }))?;
        let (lanes, columns) = (if four_rows { 1 << place.lane } else { ALL }, place.columns(4 * copy.lines));
        // In tensor memory, a 4-bit value lies in the middle of its byte.
        let shift = if copy.packed_bits == Some(4) { 2 } else { 0 };
        for rank in self.group_of(at) {
            let region = Region { lanes: in_every_quarter(lanes), columns: columns.clone() };
            self.use_tensor_memory(at, rank, Usage::Copy { four_rows }, region)?;
            let matrix = self.read_matrix(at, rank, &descriptor, storage, source_row(copy.rows, 3, 31) + 1)?;
            for (word, column) in columns.clone().enumerate() {
                for quarter in 0..4 {
                    let [values, undefined]: [Lanes; 2] = [&matrix.data, &matrix.undefined].map(|plane| {
                        tabulate(|lane| matrix.word(plane, source_row(copy.rows, quarter, lane), word) << shift)
                    });
                    self.tensor_memory[rank].set_partly(Cell { column, quarter }, lanes, &values, &undefined);
                }
            }
        }
        Ok(())
    }

    /// In each quarter, every lane but the last takes the value of the next.
    pub(super) fn shift_tensor_memory(&mut self, at: At, address: TensorAddress) -> Step {
        let place = self.place(at, address);
        self.check_lane(at, "the shift", place, &[0, 32, 64, 96])?;
        for rank in self.group_of(at) {
            self.use_tensor_memory(at, rank, Usage::Shift, Region::all_lanes(place.columns(SHIFTED_COLUMNS)))?;
            let memory = &mut self.tensor_memory[rank];
            for cell in
                place.columns(SHIFTED_COLUMNS).flat_map(|column| (0..4).map(move |quarter| Cell { column, quarter }))
            {
                let [values, undefined] =
                    [*memory.get(cell), memory.undefined_bits(cell)].map(|old| tabulate(|lane| old[(lane + 1) % 32]));
                memory.set_partly(cell, ALL >> 1, &values, &undefined);
            }
        }
        Ok(())
    }
}
