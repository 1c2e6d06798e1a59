//! `tcgen05.ld` and `tcgen05.st`: between a warp's registers and its quarter of tensor memory.

use crate::check::{Region, Usage};
use crate::exec::Step;
use crate::exec::cluster::Cluster;
use crate::exec::state::tensor_memory::Cell;
use crate::lanes::{ALL, At, Lanes, tabulate};
use crate::program::{Slot, TensorTransfer, TransferShape};
use crate::{FaultKind, HazardKind};

/// The cells that a transfer touches, in the order in which [`position`] numbers them, and its lanes of each.
struct Footprint {
    cells: Vec<Cell>,
    first_lane: usize,
    lanes: u32,
}

/// The lane and the column of a thread's register, out of `count`, before any packing.
#[inline(always)]
fn position(shape: TransferShape, count: usize, register: usize, thread: usize) -> (usize, usize) {
    let (group, member) = (thread / 4, thread % 4);
    match shape {
        TransferShape::Lanes32 => (thread, register),
        TransferShape::Lanes16Bits64 => (group + 8 * (thread % 2), 2 * register + thread / 2 % 2),
        TransferShape::Lanes16Bits128 => (group + 8 * (register % 2), 4 * (register / 2) + member),
        TransferShape::Lanes16Bits256 => {
            (group + 8 * (register / 2 % 2), 8 * (register / 4) + 2 * member + register % 2)
        }
        TransferShape::Lanes16Twice(_) => (thread % 16, register + thread / 16 * count),
    }
}

/// One register of a load, from the columns of its footprint.
fn gather(transfer: &TensorTransfer, first_lane: usize, columns: &[Lanes], register: usize) -> Lanes {
    tabulate(|thread| {
        let (lane, column) = position(transfer.shape, transfer.values.len(), register, thread);
        let word = |column: usize| columns[column][first_lane + lane];
        if transfer.packed { word(2 * column) & 0xffff | word(2 * column + 1) << 16 } else { word(column) }
    })
}

/// The columns of a store's footprint.
fn scatter(transfer: &TensorTransfer, footprint: &Footprint, read: impl Fn(Slot) -> Lanes) -> Vec<Lanes> {
    let mut columns = vec![[0; 32]; footprint.cells.len()];
    for (register, &slot) in transfer.values.iter().enumerate() {
        for (thread, word) in read(slot).into_iter().enumerate() {
            let (lane, column) = position(transfer.shape, transfer.values.len(), register, thread);
            let lane = footprint.first_lane + lane;
            if transfer.packed {
                (columns[2 * column][lane], columns[2 * column + 1][lane]) = (word & 0xffff, word >> 16);
            } else {
                columns[column][lane] = word;
            }
        }
    }
    columns
}

impl Cluster<'_> {
    fn footprint(&mut self, at: At, transfer: &TensorTransfer, usage: Usage) -> Step<Footprint> {
        let (place, shape) = (self.place(at, transfer.address), self.cx.shape);
        let (rank, quarter) = (shape.rank(at.warp), at.warp % shape.warps_per_block % 4);
        let own = 32 * quarter;
        if place.lane < 32 && quarter != 0 {
            let detail =
                format!("the address names lane {}, and is taken to mean the warp's own, from {own}", place.lane);
            self.check.warn(HazardKind::TensorMemoryMisuse, at, &detail);
        } else if place.lane / 32 != quarter {
            let message = format!("this warp reaches lanes {own} to {} of tensor memory, not {}", own + 31, place.lane);
            return Err(self.fault(at, FaultKind::OutOfBounds, message));
        }
        let (first_lane, width) = (place.lane % 32, transfer.values.len() << usize::from(transfer.packed));
        let (height, width, second) = match transfer.shape {
            TransferShape::Lanes32 => (32, width, None),
            TransferShape::Lanes16Twice(offset) => (16, width, Some(place.column + offset as usize)),
            _ => (16, 2 * width, None),
        };
        if first_lane % height != 0 {
            let message = format!("lane {} of tensor memory is not a multiple of {height}", place.lane);
            return Err(self.fault(at, FaultKind::Misaligned, message));
        }
        let (lanes, mut cells) = (ALL >> (32 - height) << first_lane, Vec::new());
        let mut checked = 0;
        for start in [Some(place.column), second].into_iter().flatten() {
            cells.extend((start..start + width).map(|column| Cell { column, quarter }));
            // The halves of a warp may share columns.
            let columns = start.max(checked)..start + width;
            checked = columns.end;
            if columns.is_empty() {
                continue;
            }
            self.use_tensor_memory(at, rank, usage, Region { lanes: u128::from(lanes) << own, columns })?;
        }
        Ok(Footprint { cells, first_lane, lanes })
    }

    pub(super) fn load_tensor_memory(&mut self, at: At, load: &TensorTransfer) -> Step {
        let Footprint { cells, first_lane, lanes } = self.footprint(at, load, Usage::Load)?;
        let memory = &self.tensor_memory[self.cx.shape.rank(at.warp)];
        let registers = &mut self.warps[at.warp].registers;
        let columns = Vec::from_iter(cells.iter().map(|&cell| *memory.get(cell)));
        let is_spoiled = cells.iter().any(|&cell| memory.spoiled(cell) & lanes != 0);
        let undefined = is_spoiled.then(|| Vec::from_iter(cells.iter().map(|&cell| memory.undefined_bits(cell))));
        for (register, &slot) in load.values.iter().enumerate() {
            registers.set(slot, &gather(load, first_lane, &columns, register), at.lanes);
            if let Some(undefined) = &undefined {
                registers.spoil(slot, &gather(load, first_lane, undefined, register), at.lanes);
            }
        }
        if let Some((result, combine)) = &load.reduction {
            let of_thread = |thread: usize| {
                let values = load.values.iter().map(|&slot| u64::from(registers.get(slot)[thread]));
                values.reduce(|a, b| combine(a, b, 0)).unwrap_or_default() as u32
            };
            let spoiled = load.values.iter().fold(0, |all, &slot| all | registers.undefined(slot));
            let reduced = tabulate(of_thread);
            registers.set(*result, &reduced, at.lanes);
            registers.spoil(*result, &[ALL; 32], spoiled & at.lanes);
        }
        Ok(())
    }

    pub(super) fn store_tensor_memory(&mut self, at: At, store: &TensorTransfer) -> Step {
        let footprint = self.footprint(at, store, Usage::Store)?;
        let memory = &mut self.tensor_memory[self.cx.shape.rank(at.warp)];
        let registers = &self.warps[at.warp].registers;
        let columns = scatter(store, &footprint, |slot| *registers.get(slot));
        if let TransferShape::Lanes16Twice(offset) = store.shape {
            let (first, second) = columns.split_at(columns.len() / 2);
            if first.iter().skip(offset as usize).zip(second).any(|(ours, theirs)| ours != theirs) {
                let detail = "the halves of the warp store different values to one column";
                self.check.report(HazardKind::TensorMemoryMisuse, at, None, detail);
            }
        }
        let is_spoiled = store.values.iter().any(|&slot| registers.undefined(slot) != 0);
        let undefined = is_spoiled.then(|| scatter(store, &footprint, |slot| registers.undefined_bits(slot)));
        for (index, &cell) in footprint.cells.iter().enumerate() {
            match &undefined {
                Some(undefined) => memory.set_partly(cell, footprint.lanes, &columns[index], &undefined[index]),
                None => memory.set(cell, footprint.lanes, &columns[index]),
            }
        }
        Ok(())
    }
}
