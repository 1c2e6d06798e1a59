//! `tcgen05.mma`. Each quarter of tensor memory works for itself: its lanes have the rows of A that it multiplies, its
//! own copy of the scales, and its part of D.

use super::instruction::{Instruction, Operand, ZeroColumns};
use super::matrix::Matrix;
use super::slab::{Floats, Slab, product};
use super::{Place, in_every_quarter};
use crate::HazardKind::TensorMemoryMisuse;
use crate::check::{Region, Usage};
use crate::exec::Step;
use crate::exec::cluster::Cluster;
use crate::exec::state::tensor_memory::{Cell, TensorMemory};
use crate::lanes::{ALL, At, Lanes, select, tabulate, truth, vectorized};
use crate::number::*;
use crate::program::{Accumulator, Element, MatrixA, TensorMma, TensorScales};

/// The columns of an A in tensor memory.
const A_COLUMNS: usize = 8;

/// How one block's part of D lies in its lanes.
#[derive(Clone, Copy)]
struct Layout {
    rows: usize,
    /// Whether each quarter has only 16 of them. Otherwise fewer than 128 rows repeat, each time with another part of N.
    half_used: bool,
    /// The columns of D, which are one such part.
    width: usize,
    /// Those in use, of each quarter.
    lanes: u32,
}

impl Layout {
    fn row(self, quarter: usize, lane: usize) -> usize {
        if self.half_used { 16 * quarter + lane % 16 } else { (32 * quarter + lane) % self.rows }
    }

    fn part(self, quarter: usize) -> usize {
        if self.half_used { 0 } else { 32 * quarter / self.rows }
    }

    /// The slabs of B in one part.
    fn slabs(self) -> usize {
        self.width.div_ceil(32)
    }
}

/// What the blocks and quarters of one MMA share.
struct Product<'a> {
    mma: &'a TensorMma,
    instruction: Instruction,
    layout: Layout,
    d: Place,
    keep_d: bool,
}

/// The scales of 32 rows, for each run of k, and the rows that have an uninitialised one.
#[derive(Default)]
struct Scales {
    runs: Vec<[f64; 32]>,
    spoiled: u32,
}

/// Where an operand's scales lie. Row `r` is in lane `r % 32` of column `r / 32`, and four scales fill a word.
#[derive(Clone, Copy)]
struct ScaleColumns {
    start: usize,
    /// The columns from one word of a row to its next.
    step: usize,
    first_byte: usize,
    runs: usize,
    ue4m3: bool,
}

impl ScaleColumns {
    fn read(self, memory: &TensorMemory, quarter: usize, slab: usize) -> Scales {
        let mut scales = Scales::default();
        for byte in self.first_byte..self.first_byte + self.runs {
            let (cell, shift) = (Cell { column: self.start + byte / 4 * self.step + slab, quarter }, 8 * (byte % 4));
            let words = memory.get(cell);
            scales.runs.push(match self.ue4m3 {
                true => tabulate(|lane| E4M3.decode_small(words[lane] >> shift & 0x7f).into()),
                false => tabulate(|lane| decode_ue8m0((words[lane] >> shift) as u8)),
            });
            if memory.spoiled(cell) != 0 {
                let undefined = memory.undefined_bits(cell);
                scales.spoiled |= select(|lane| undefined[lane] >> shift & 0xff != 0);
            }
        }
        scales
    }
}

/// The bits of a word that its elements use.
fn used_bits(element: Element) -> u32 {
    match element {
        Element::Float { format, bits: 8, shift } => (((1 << format.bits()) - 1) << shift) * 0x0101_0101,
        _ => ALL,
    }
}

impl Product<'_> {
    /// Two columns of A times B.
    #[inline(always)]
    fn sums(&self, a: &Slab, b: &Slab, pair: usize, [of_a, of_b]: [&Scales; 2]) -> [Floats; 2] {
        let k = self.instruction.k;
        let Some(TensorScales { block, .. }) = self.mma.scales else {
            return product(&a.values[..k], &b.values[..k], pair);
        };
        // The product of two scales may lie outside the range of f32.
        let mut totals = [[0.0; 32]; 2];
        for (run, (of_a, of_b)) in of_a.runs.iter().zip(&of_b.runs).enumerate() {
            let sums = product(&a.values[run * block..][..block], &b.values[run * block..][..block], pair);
            for (index, total) in totals.iter_mut().enumerate() {
                let scale = of_b[2 * pair + index];
                *total = tabulate(|lane| f64::from(sums[index][lane]).mul_add(of_a[lane] * scale, total[lane]));
            }
        }
        [tabulate(|lane| totals[0][lane] as f32), tabulate(|lane| totals[1][lane] as f32)]
    }

    /// A column of D from its old value and its sums.
    #[inline(always)]
    fn accumulate(&self, old: &Lanes, sums: &Floats) -> Lanes {
        let (sign, factor) =
            (if self.instruction.negate { -1.0 } else { 1.0 }, 1.0 / (1 << self.mma.d_exponent) as f32);
        let kept = truth(self.keep_d);
        match self.instruction.accumulator {
            Accumulator::S32 { saturate: true } => {
                tabulate(|lane| ((old[lane] & kept) as i32).saturating_add(sums[lane] as i32) as u32)
            }
            Accumulator::S32 { .. } => tabulate(|lane| (old[lane] & kept).wrapping_add(sums[lane] as i32 as u32)),
            Accumulator::F16 => {
                tabulate(|lane| Binary16::narrow(Binary16::widen(old[lane] & kept) * factor + sign * sums[lane]))
            }
            _ => tabulate(|lane| f32_bits(f32::from_bits(old[lane] & kept) * factor + sign * sums[lane])),
        }
    }

    /// Updates `lanes` of one quarter. Returns whether it added to lanes that nothing has written.
    #[inline(always)]
    fn update(
        &self,
        memory: &mut TensorMemory,
        (quarter, lanes): (usize, u32),
        (a, b): (&Slab, &[Slab]),
        scales: Option<[ScaleColumns; 2]>,
    ) -> bool {
        let read = |memory: &_, operand: usize, slab| {
            scales.map_or_else(Scales::default, |all| all[operand].read(memory, quarter, slab))
        };
        let (of_a, mut unwritten) = (read(memory, 0, self.layout.row(quarter, 0) / 32), 0);
        for (slab, b) in b.iter().enumerate() {
            let of_b = read(memory, 1, slab);
            for pair in 0..(self.layout.width - 32 * slab).min(32) / 2 {
                for (sums, row) in self.sums(a, b, pair, [&of_a, &of_b]).iter().zip(2 * pair..) {
                    let cell = Cell { column: self.d.column + 32 * slab + row, quarter };
                    let mut spoiled = a.spoiled | of_a.spoiled | truth((b.spoiled | of_b.spoiled) >> row & 1 != 0);
                    if self.keep_d {
                        spoiled |= memory.spoiled(cell);
                        unwritten |= !memory.written(cell);
                    }
                    memory.set(cell, lanes, &self.accumulate(memory.get(cell), sums));
                    if spoiled & lanes != 0 {
                        memory.spoil(cell, spoiled & lanes);
                    }
                }
            }
        }
        unwritten & lanes != 0
    }
}

impl Cluster<'_> {
    pub(super) fn tensor_mma(&mut self, at: At, mma: &TensorMma) -> Step {
        let product = self.product(at, mma)?;
        self.use_collector(at, mma);
        let mut slabs = std::mem::take(&mut self.slabs);
        slabs.resize_with(
            slabs.len().max(1 + product.instruction.n / product.layout.width * product.layout.slabs()),
            Slab::default,
        );
        let (a, b) = slabs.split_first_mut().expect("there is one for A");
        self.load_b(at, &product, b)?;
        self.group_of(at).try_for_each(|rank| self.multiply_in_block(at, rank, &product, a, b))?;
        self.slabs = slabs;
        if let Some(counters) = &mut self.counters {
            counters.tcgen05_mmas += 1;
        }
        match mma.a {
            MatrixA::Tensor(address) if mma.shifts_a => self.shift_tensor_memory(at, address),
            _ => Ok(()),
        }
    }

    fn product<'m>(&mut self, at: At, mma: &'m TensorMma) -> Step<Product<'m>> {
        let bits = self.uniform(at, mma.instruction);
        let instruction = Instruction::new(bits, mma, self.cx.program)
            .or_else(|why| self.illegal(at, format!("in the instruction descriptor {bits:#010x}, {why}")))?;
        let (d, rows) = (self.place(at, mma.d), instruction.m / self.group_of(at).len());
        let half_used = instruction.m == 64 && mma.weight_stationary.is_none();
        self.check_lane(at, "D", d, if half_used { &[0, 16] } else { &[0] })?;
        let (width, lanes) =
            if half_used { (instruction.n, 0xffff << d.lane) } else { (instruction.n * rows / 128, ALL) };
        let (layout, keep_d) = (Layout { rows, half_used, width, lanes }, self.condition(at, mma.keep_d) != 0);
        Ok(Product { mma, instruction, layout, d, keep_d })
    }

    /// The tensor core may read an operand again instead of taking it from its collector, so here it always does.
    fn use_collector(&mut self, at: At, mma: &TensorMma) {
        let (filled, bit) =
            (&mut self.tensor_memory[self.cx.shape.rank(at.warp)].collectors, 1 << mma.collector.buffer);
        if mma.collector.needs_fill && *filled & bit == 0 {
            self.check.report(TensorMemoryMisuse, at, None, "this MMA uses a collector buffer that is not filled");
        }
        *filled = if mma.collector.keeps { *filled | bit } else { *filled & !bit };
    }

    /// Decodes B, part after part. Each block of a pair holds half of it.
    fn load_b(&mut self, at: At, product: &Product, slabs: &mut [Slab]) -> Step {
        let Product { mma, instruction: Instruction { m, n, operands: [_, operand], .. }, layout, .. } = *product;
        let descriptor = self.descriptor(at, mma.b, operand.storage)?;
        let zeros = ZeroColumns(mma.weight_stationary.map_or(0, |reg| self.uniform_wide(at, reg)));
        if zeros.shift() > if m == 32 { 16 } else { 32 } {
            return self.illegal(at, format!("B cannot be shifted by {} columns where M is {m}", zeros.shift()));
        }
        let (mut matrix, group) = (Matrix::default(), self.group_of(at));
        for rank in group.clone() {
            matrix.append(self.read_matrix(at, rank, &descriptor, operand.storage, n / group.len() + zeros.shift())?);
        }
        for (index, slab) in slabs.iter_mut().take(n / layout.width * layout.slabs()).enumerate() {
            let (part, start) = (index / layout.slabs(), 32 * (index % layout.slabs()));
            slab.load_rows(operand.element, &matrix, |row| {
                let is_used = start + row < layout.width && !zeros.masks(part, start + row);
                is_used.then_some(part * layout.width + start + row + zeros.shift())
            });
        }
        Ok(())
    }

    fn multiply_in_block(&mut self, at: At, rank: usize, product: &Product, a: &mut Slab, b: &[Slab]) -> Step {
        let Product { mma, instruction: Instruction { m, n, operands: [operand, _], .. }, layout, d, .. } = *product;
        let (matrix, a_column) = match mma.a {
            MatrixA::Shared(reg) => {
                let descriptor = self.descriptor(at, reg, operand.storage)?;
                (Some(self.read_matrix(at, rank, &descriptor, operand.storage, layout.rows)?), 0)
            }
            MatrixA::Tensor(address) => {
                let place = self.place(at, address);
                self.check_lane(at, "A", place, &[d.lane])?;
                let region = Region { lanes: in_every_quarter(layout.lanes), columns: place.columns(A_COLUMNS) };
                self.use_tensor_memory(at, rank, Usage::MatrixA, region)?;
                (None, place.column)
            }
        };
        let scales = mma.scales.as_ref().map(|scales| self.use_scales(at, rank, product, scales)).transpose()?;
        let mut lanes = [layout.lanes; 4];
        for (lanes, &slot) in lanes.iter_mut().zip(mma.disabled_lanes.iter().skip(4 * (rank - self.group_of(at).start)))
        {
            *lanes &= !self.uniform(at, slot);
        }
        let updated = lanes.iter().rev().fold(0, |all, &lanes| all << 32 | u128::from(lanes));
        let usage = Usage::Accumulator([d.lane << 16 | d.column, m, n].map(|value| value as u32));
        self.use_tensor_memory(at, rank, usage, Region { lanes: updated, columns: d.columns(layout.width) })?;

        let (memory, mut adds_to_unwritten) = (&mut self.tensor_memory[rank], false);
        for (quarter, lanes) in lanes.into_iter().enumerate() {
            match &matrix {
                Some(matrix) => a.load_rows(operand.element, matrix, |lane| Some(layout.row(quarter, lane))),
                None => load_from_columns(a, operand, memory, Cell { column: a_column, quarter }),
            }
            let b = &b[layout.part(quarter) * layout.slabs()..][..layout.slabs()];
            adds_to_unwritten |= vectorized(
                #[inline(always)]
                || product.update(memory, (quarter, lanes), (a, b), scales),
            );
        }
        if adds_to_unwritten {
            self.check.report(TensorMemoryMisuse, at, None, "this MMA adds to columns that nothing has written");
        }
        Ok(())
    }

    /// Finds the scales of A and of B, and checks the access to them.
    fn use_scales(&mut self, at: At, rank: usize, product: &Product, scales: &TensorScales) -> Step<[ScaleColumns; 2]> {
        let (instruction, layout) = (&product.instruction, product.layout);
        let mut locate = |operand: usize, slabs: usize| -> Step<ScaleColumns> {
            let place = self.place(at, scales.addresses[operand]);
            self.check_lane(at, "a matrix of scales", place, &[0])?;
            let (first_byte, runs) = (instruction.operands[operand].scale_byte, instruction.k / scales.block);
            let step = slabs.next_multiple_of(4);
            for start in (place.column..).step_by(step).take((first_byte + runs).div_ceil(4)) {
                self.use_tensor_memory(at, rank, Usage::Scales, Region::all_lanes(start..start + slabs))?;
            }
            Ok(ScaleColumns { start: place.column, step, first_byte, runs, ue4m3: instruction.ue4m3_scales })
        };
        Ok([locate(0, layout.rows / 32)?, locate(1, layout.slabs())?])
    }
}

/// Decodes the rows of A in one quarter of tensor memory, whose first words are in `first`.
fn load_from_columns(a: &mut Slab, operand: Operand, memory: &TensorMemory, first: Cell) {
    let cell = |word| Cell { column: first.column + word, ..first };
    a.load(operand.element, A_COLUMNS, |word| *memory.get(cell(word)));
    a.spoiled = 0;
    for cell in (0..A_COLUMNS).map(cell).filter(|&cell| memory.spoiled(cell) != 0) {
        let undefined = memory.undefined_bits(cell);
        a.spoiled |= select(|lane| undefined[lane] & used_bits(operand.element) != 0);
    }
}
