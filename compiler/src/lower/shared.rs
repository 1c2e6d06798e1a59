//! Accesses to tiles in shared memory: `ldmatrix` and `stmatrix` where a layout has their form, else vectors.

use super::pull::Held;
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::Binary;
use crate::layout::{Coord, LANE_BITS, Layout, SharedLayout, power_of_two_in, transposed_lanes};
use crate::thread::{Op, Reg, Shared, Width};

/// One instruction, and the elements that it moves.
pub(super) struct Transfer {
    pub shared: Shared,
    /// From the start of the tile. It depends on the thread alone.
    pub address: Reg,
    pub elements: Vec<Coord>,
}

/// A layout seen as matrices of 8 rows of 16 bytes.
struct Matrices {
    /// The elements of each register, in turn.
    elements: Vec<Coord>,
    /// The steps from row to row of a matrix.
    rows: [Coord; 3],
    transposed: bool,
}

fn as_matrices(layout: &Layout, bits: u32) -> Option<Matrices> {
    let (per_word, threads) = (32 / bits, &layout.threads);
    let aligned = |coords: &[Coord]| coords.iter().all(|coord| coord[1].is_multiple_of(4 * per_word));
    let starts = |elements: &[Coord]| elements.iter().copied().step_by(per_word as usize).collect::<Vec<_>>();
    let sorted = layout.sorted();
    if threads[..2] == [[0, per_word], [0, 2 * per_word]] && sorted.run(per_word) == per_word {
        let fits =
            aligned(&threads[2..]) && aligned(&starts(&sorted.registers)) && !threads[2..LANE_BITS].contains(&[0, 0]);
        return fits.then(|| Matrices {
            elements: sorted.registers,
            rows: [threads[2], threads[3], threads[4]],
            transposed: false,
        });
    }
    let down = layout.map(|[row, col]| [col, row]).sorted();
    let elements: Vec<Coord> = down.registers.iter().map(|&[col, row]| [row, col]).collect();
    let fits = bits == 16 && threads[..LANE_BITS] == [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]] && down.run(2) == 2;
    (fits && aligned(&threads[LANE_BITS..]) && aligned(&starts(&elements))).then_some(Matrices {
        elements,
        rows: [[1, 0], [2, 0], [4, 0]],
        transposed: true,
    })
}

/// A layout as transposed matrices whose rows may lie anywhere. A register has 16 bits of each of two rows.
fn as_transposed_matrices(layout: &Layout, tile: &SharedLayout) -> Option<Matrices> {
    let (together, threads) = (16 / tile.bits, &layout.threads);
    let has_lanes = together > 0
        && threads[..2].iter().all(|&[row, col]| row > 0 && col == 0)
        && threads[2..LANE_BITS] == [1, 2, 4].map(|step| [0, step * together]);
    let is_aligned = |col: u32| col.is_multiple_of(8 * together);
    let warps_fit = threads[LANE_BITS..].iter().all(|basis| is_aligned(basis[1]));
    if !has_lanes || !warps_fit || !is_aligned(tile.shape[1]) || layout.sorted().run(together) < together {
        return None;
    }
    // The two rows are those of the first two registers that differ in theirs.
    let first = layout.registers[0][0];
    let step = layout.registers.iter().map(|&[row, _]| row ^ first).find(|&step| step > 0)?;
    let starts = layout.registers.iter().filter(|&&[row, col]| row & step == 0 && is_aligned(col));
    let mut starts: Vec<Coord> = starts.copied().collect();
    starts.sort_unstable();
    let word = |&[row, col]: &Coord| {
        [row, row + step].into_iter().flat_map(move |row| (col..col + together).map(move |col| [row, col]))
    };
    let elements: Vec<Coord> = starts.iter().flat_map(word).collect();
    (step.is_power_of_two() && layout.with_registers(elements.clone()).sorted() == layout.sorted()).then(|| Matrices {
        elements,
        rows: [[step, 0], threads[0], threads[1]],
        transposed: true,
    })
}

/// The runs of columns to which a lane's elements must be filled up, for `ldmatrix` or else to be whole bytes.
fn least_run(layout: &Layout, bits: u32) -> u32 {
    let (per_word, lanes) = (32 / bits, &layout.threads[..LANE_BITS]);
    if bits >= 16 {
        1
    } else if lanes[..2] == [[0, per_word], [0, 2 * per_word]] && lanes[2..].iter().all(|basis| basis[0] > 0) {
        per_word
    } else if lanes[..2].iter().all(|basis| basis[0] > 0) && lanes[2..] == transposed_lanes(per_word)[2..] {
        per_word / 2
    } else {
        8 / bits
    }
}

impl Lowerer<'_> {
    /// The instructions that move the registers of `layout`, which are distinct.
    pub(super) fn transfers(&mut self, tile: &SharedLayout, layout: &Layout, matrices: bool) -> Result<Vec<Transfer>> {
        match as_matrices(layout, tile.bits).filter(|_| matrices) {
            Some(matrices) => Ok(self.matrix_transfers(tile, layout, &matrices)),
            None => {
                let sorted = layout.sorted();
                let length = sorted.run((128 / tile.bits).min(power_of_two_in(tile.shape[1])));
                self.vector_transfers(tile, &sorted, length)
            }
        }
    }

    pub(super) fn vector_transfers(
        &mut self,
        tile: &SharedLayout,
        sorted: &Layout,
        length: u32,
    ) -> Result<Vec<Transfer>> {
        if length * tile.bits < 8 {
            return Err(self.error("this use of a 4-bit tile splits its bytes").help("keep K along its rows"));
        }
        let bases: Vec<u32> = sorted.threads.iter().map(|&basis| tile.linear(basis)).collect();
        let transfer = |run: &[Coord]| self.transfer(tile, &bases, Width::Bytes(length * tile.bits / 8), run);
        Ok(sorted.registers.chunks(length as usize).map(transfer).collect())
    }

    fn matrix_transfers(&mut self, tile: &SharedLayout, layout: &Layout, matrices: &Matrices) -> Vec<Transfer> {
        let per_word = 32 / tile.bits as usize;
        let (mut rest, mut transfers) = (&matrices.elements[..], Vec::new());
        while !rest.is_empty() {
            // Lanes 8 to 31 address the other matrices, so those must lie on a grid of two steps.
            let at = |word: usize| Some(tile.linear(*rest.get(word * per_word)?).wrapping_sub(tile.linear(rest[0])));
            let (count, steps) = match (at(1), at(2), at(3)) {
                (Some(a), Some(b), Some(both)) if a.wrapping_add(b) == both => (4, [a, b]),
                (Some(a), ..) => (2, [a, 0]),
                _ => (1, [0, 0]),
            };
            let linear = |coords: &[Coord]| coords.iter().map(|&coord| tile.linear(coord)).collect::<Vec<_>>();
            let bases = [linear(&matrices.rows), steps.to_vec(), linear(&layout.threads[LANE_BITS..])].concat();
            let (elements, later) = rest.split_at(count as usize * per_word);
            transfers.push(self.transfer(
                tile,
                &bases,
                Width::Matrices { count, transposed: matrices.transposed },
                elements,
            ));
            rest = later;
        }
        transfers
    }

    fn transfer(&mut self, tile: &SharedLayout, bases: &[u32], width: Width, elements: &[Coord]) -> Transfer {
        let (start, thread) = (tile.linear(elements[0]), self.thread_sum(bases));
        let linear = self.b.with(Binary::Add, thread, start & tile.pattern_bits());
        let rows = self.b.shift(linear, -3);
        let flips = self.b.with(Binary::And, rows, tile.swizzled_bits());
        let address = self.b.integer(Binary::Xor, linear, flips);
        Transfer {
            shared: Shared { width, offset: start & !tile.pattern_bits() },
            address,
            elements: elements.to_vec(),
        }
    }

    /// Reads a tile; `issue` emits each instruction.
    pub(super) fn read_shared(
        &mut self,
        tile: &SharedLayout,
        layout: &Layout,
        mut issue: impl FnMut(&mut Self, Shared, Reg) -> Vec<Reg>,
    ) -> Result<Vec<Field>> {
        let run = least_run(layout, tile.bits).min(power_of_two_in(tile.shape[1]));
        match layout.sorted().run(run) < run {
            true => self.out_of_runs(layout, [run, tile.bits], |this, runs| this.read_runs(tile, runs, &mut issue)),
            false => self.read_runs(tile, layout, &mut issue),
        }
    }

    fn read_runs(
        &mut self,
        tile: &SharedLayout,
        layout: &Layout,
        issue: &mut impl FnMut(&mut Self, Shared, Reg) -> Vec<Reg>,
    ) -> Result<Vec<Field>> {
        let transfers = match as_transposed_matrices(layout, tile).filter(|_| as_matrices(layout, tile.bits).is_none())
        {
            Some(matrices) => self.matrix_transfers(tile, layout, &matrices),
            None => self.transfers(tile, layout, true)?,
        };
        let (mut registers, mut fields) = (Vec::new(), Vec::new());
        for Transfer { shared, address, elements } in transfers {
            fields.extend(Field::all(&issue(self, shared, address), tile.bits, elements.len()));
            registers.extend(elements);
        }
        Ok(Held::new(&layout.with_registers(registers), &fields).at(&layout.registers))
    }

    /// Writes `held` to the tile that starts `offset` bytes after `base`. Of threads that hold copies, one writes.
    pub(super) fn write_shared(&mut self, tile: &SharedLayout, held: &Held, base: Reg, offset: u32) -> Result<()> {
        let transfers = self.transfers(tile, &held.layout, self.kernel.target.architecture().stmatrix)?;
        self.once(&held.layout, |this| {
            for Transfer { shared, address, elements } in transfers {
                let mut arguments = vec![this.b.integer(Binary::Add, base, address)];
                arguments.extend(this.b.pack(&held.at(&elements), tile.bits));
                this.b.effect(Op::StoreShared(Shared { offset: shared.offset + offset, ..shared }), &arguments);
            }
            Ok(())
        })
    }

    /// Runs `body` in the first of each set of threads that hold the same elements.
    pub(super) fn once(&mut self, layout: &Layout, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if layout.copies() == 0 {
            return body(self);
        }
        let first = self.is_first_along(layout.copies());
        self.only_if(first, body)
    }
}
