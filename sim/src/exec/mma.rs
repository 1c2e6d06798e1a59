//! `mma.sync`, and the 16 x 8 product that `wgmma` is made of too.
//!
//! In every shape, a row of A and a column of B are up to eight 32-bit words with the same k in the same place. So the
//! words are put in order, decoded in place, and multiplied word by word. Sums are taken in f32, where the products of
//! 16-bit inputs and the sums of integer inputs are exact.

use super::Step;
use super::cluster::Cluster;
use super::operands::{ColumnWords, RowWords};
use super::product::Sums;
use super::registers::Registers;
use crate::lanes::{At, Lanes, each, first, tabulate, truth};
use crate::number::*;
use crate::program::{Accumulator, BlockScales, Element, Mma, Reg};

/// Orders the words of an A fragment of 8 or 16 rows.
pub fn row_words(rows: usize, regs: &[Reg], read: impl Fn(u32) -> Lanes) -> RowWords {
    let mut words = [0; 128];
    for (r, reg) in regs.iter().enumerate() {
        let (lanes, start) = (read(reg[0]), if rows == 8 { 64 * r } else { 64 * (r / 2) + 8 * (r % 2) });
        for (t, row) in words[start..].chunks_mut(16).take(4).enumerate() {
            row[..8].copy_from_slice(&tabulate::<u32, 8>(|g| lanes[4 * g + t]));
        }
    }
    words
}

fn column_words(regs: &[Reg], read: impl Fn(u32) -> Lanes) -> ColumnWords {
    let mut words = [0; 64];
    for (r, reg) in regs.iter().enumerate() {
        for (column, quad) in words.chunks_exact_mut(8).zip(read(reg[0]).chunks_exact(4)) {
            column[4 * r..][..4].copy_from_slice(quad);
        }
    }
    words
}

/// The rows and the columns of a product that have an uninitialised input, as masks.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Spoiled {
    pub rows: u32,
    pub columns: u32,
}

impl Spoiled {
    pub fn rows(undefined: &RowWords) -> u32 {
        (0..128).fold(0, |rows, i| rows | u32::from(undefined[i] != 0) << (i % 16))
    }

    pub fn columns(undefined: &ColumnWords) -> u32 {
        (0..64).fold(0, |columns, i| columns | u32::from(undefined[i] != 0) << (i / 8))
    }

    fn of_fragments(registers: &Registers, rows: usize, a: &[Reg], b: &[Reg]) -> Spoiled {
        let read = |slot| registers.undefined_bits(slot);
        match registers.any_undefined(a) | registers.any_undefined(b) {
            0 => Spoiled::default(),
            _ => Spoiled {
                rows: Spoiled::rows(&row_words(rows, a, read)),
                columns: Spoiled::columns(&column_words(b, read)),
            },
        }
    }

    fn includes(self, value: usize, lane: usize) -> bool {
        let (m, n) = position(value, lane);
        (self.rows >> m | self.columns >> n) & 1 != 0
    }
}

/// The row and the column of a lane's accumulator value.
#[inline(always)]
fn position(value: usize, lane: usize) -> (usize, usize) {
    (lane / 4 + 8 * (value / 2), 2 * (lane % 4) + value % 2)
}

/// The accumulator registers of one 16 x 8 product.
pub type Fragment<'r> = (Accumulator, &'r [Reg]);

/// The register that holds a value of a fragment, and the value's shift in it.
fn place((kind, regs): Fragment, value: usize) -> (u32, usize) {
    if kind == Accumulator::F16 { (regs[value / 2][0], 16 * (value % 2)) } else { (regs[value][0], 0) }
}

/// `d = sums + c`, or with no `c` the sums alone.
pub fn accumulate(
    registers: &mut Registers,
    lanes: u32,
    sums: &Sums,
    spoiled: Spoiled,
    c: Option<Fragment>,
    d: Fragment,
) {
    let halves = d.0 == Accumulator::F16;
    let (mut results, mut undefined) = ([[0; 32]; 4], [[0; 32]; 4]);
    let tainted = spoiled != Spoiled::default() || c.is_some_and(|c| registers.any_undefined(c.1) != 0);
    for value in 0..d.1.len() << usize::from(halves) {
        let mut products = [0.0; 32];
        for (g, quad) in products.chunks_exact_mut(4).enumerate() {
            quad.copy_from_slice(&tabulate::<f32, 4>(|t| sums[2 * t + value % 2][g + 8 * (value / 2 % 2)]));
        }
        let (slot, shift) = c.map_or((crate::program::ZERO, 0), |c| place(c, value));
        let (old, from_halves) = (registers.get(slot), c.is_some_and(|c| c.0 == Accumulator::F16));
        let addend =
            |lane: usize| if from_halves { Binary16::widen(old[lane] >> shift) } else { f32::from_bits(old[lane]) };
        let (index, up) = if halves { (value / 2, 16 * (value % 2)) } else { (value, 0) };
        results[index] = match d.0 {
            Accumulator::F32 if !from_halves => tabulate(|lane| f32_bits(products[lane] + f32::from_bits(old[lane]))),
            Accumulator::F16 => {
                tabulate(|lane| results[index][lane] | Binary16::narrow(products[lane] + addend(lane)) << up)
            }
            Accumulator::S32 { saturate: true } => {
                tabulate(|lane| (old[lane] as i32).saturating_add(products[lane] as i32) as u32)
            }
            Accumulator::S32 { .. } => tabulate(|lane| old[lane].wrapping_add(products[lane] as i32 as u32)),
            _ => tabulate(|lane| f32_bits(products[lane] + addend(lane))),
        };
        if tainted {
            let (old, [from_mask, to_mask]) =
                (registers.undefined_bits(slot), [from_halves, halves].map(|half| u32::MAX >> (16 * u32::from(half))));
            let is_spoiled = |lane: usize| spoiled.includes(value, lane) || old[lane] >> shift & from_mask != 0;
            undefined[index] = tabulate(|lane| undefined[index][lane] | (truth(is_spoiled(lane)) & to_mask) << up);
        }
    }
    for (i, reg) in d.1.iter().enumerate() {
        registers.set(reg[0], &results[i], lanes);
        if tainted {
            registers.spoil(reg[0], &undefined[i], lanes);
        }
    }
}

/// f64 products: each register is one element, and the sum is a chain of fused operations.
fn double_mma(registers: &mut Registers, lanes: u32, mma: &Mma) {
    let read = |regs: &[Reg]| {
        Vec::from_iter(regs.iter().map(|&reg| (registers.get_wide(reg), registers.any_undefined(&[reg]))))
    };
    let (a, b, c) = (read(&mma.a), read(&mma.b), read(&mma.c.1));
    for (value, &result) in mma.d.1.iter().enumerate() {
        let (mut sums, mut undefined) = c[value];
        for (lane, k) in each(lanes).flat_map(|lane| (0..4 * b.len()).map(move |k| (lane, k))) {
            let (m, n) = position(value, lane);
            let ((a, a_lane), (b, b_lane)) =
                ((&a[k / 4 * (mma.rows / 8) + m / 8], 4 * (m % 8) + k % 4), (&b[k / 4], 4 * n + k % 4));
            sums[lane] =
                f64::from_bits(a.0[a_lane]).mul_add(f64::from_bits(b.0[b_lane]), f64::from_bits(sums[lane])).to_bits();
            undefined |= ((a.1 >> a_lane | b.1 >> b_lane) & 1) << lane;
        }
        registers.set_wide(result, &sums, lanes);
        result.into_iter().for_each(|slot| registers.spoil(slot, &[u32::MAX; 32], undefined & lanes));
    }
}

impl Cluster<'_> {
    pub fn mma(&mut self, at: At, mma: &Mma) -> Step {
        let registers = &mut self.warps[at.warp].registers;
        if mma.d.0 == Accumulator::F64 {
            double_mma(registers, at.lanes, mma);
            return Ok(());
        }
        let mut spoiled = Spoiled::of_fragments(registers, mma.rows, &mma.a, &mma.b);
        self.operands.load_rows(&row_words(mma.rows, &mma.a, |slot| *registers.get(slot)), mma.elements[0]);
        let columns = column_words(&mma.b, |slot| *registers.get(slot));
        let sums = match &mma.scales {
            None => self.operands.multiply(&columns, mma.elements[1], 0..4 * mma.b.len(), mma.xor),
            Some(scales) => self.scaled_product(at, scales, &columns, mma.elements[1], &mut spoiled)?,
        };
        let (c, d) = ((mma.c.0, mma.c.1.as_slice()), (mma.d.0, mma.d.1.as_slice()));
        accumulate(&mut self.warps[at.warp].registers, at.lanes, &sums, spoiled, Some(c), d);
        Ok(())
    }

    fn scaled_product(
        &mut self,
        at: At,
        scales: &BlockScales,
        columns: &ColumnWords,
        element: Element,
        spoiled: &mut Spoiled,
    ) -> Step<Sums> {
        let (by_row, rows) = self.read_scales(at, scales, 0)?;
        let (by_column, spoiled_columns) = self.read_scales(at, scales, 1)?;
        *spoiled = Spoiled { rows: spoiled.rows | rows, columns: spoiled.columns | spoiled_columns };
        let (mut total, len) = ([[0.0f64; 16]; 8], 8 / scales.runs);
        for run in 0..scales.runs {
            let sums = self.operands.multiply(columns, element, run * len..(run + 1) * len, false);
            total =
                tabulate(|n| tabulate(|m| total[n][m] + f64::from(sums[n][m]) * by_row[run][m] * by_column[run][n]));
        }
        Ok(total.map(|column| column.map(|sum| sum as f32)))
    }

    /// The scales of A's rows (operand 0) or B's columns (operand 1) for each run, and the mask of those uninitialised.
    fn read_scales(&mut self, at: At, scales: &BlockScales, operand: usize) -> Step<([[f64; 16]; 4], u32)> {
        let [slot, byte, thread] = scales.operands[operand];
        let [byte, thread] = [byte, thread].map(|slot| self.control(at, slot)[first(at.lanes)] as usize & 0xffff);
        if byte > 3 || byte % scales.runs != 0 || thread >= 2 << operand {
            return self.illegal(
                at,
                format!("{{{byte}, {thread}}} is not a scale selector for this operand and scale vector"),
            );
        }
        let registers = &self.warps[at.warp].registers;
        let (words, undefined) = (registers.get(slot), registers.undefined_bits(slot));
        let (mut values, mut spoiled) = ([[0.0; 16]; 4], 0);
        for (run, x) in (0..scales.runs).flat_map(|run| (0..16 >> operand).map(move |x| (run, x))) {
            let lane = if operand == 0 { 4 * (x % 8) + 2 * thread + x / 8 } else { 4 * x + thread };
            let code = words[lane].to_le_bytes()[byte + run];
            values[run][x] = if scales.ue4m3 { E4M3.decode(u64::from(code & 0x7f)) } else { decode_ue8m0(code) };
            spoiled |= u32::from(undefined[lane].to_le_bytes()[byte + run] != 0) << x;
        }
        Ok((values, spoiled))
    }
}
