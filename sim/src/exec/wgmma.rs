//! `wgmma.mma_async`. Each warp computes its 16 rows when it issues the instruction; until the wait, the operands in
//! shared memory and the registers count as in use.

use super::Step;
use super::cluster::Cluster;
use super::descriptor::Descriptor;
use super::mma::{Spoiled, accumulate, row_words};
use super::operands::{ColumnWords, RowWords};
use crate::HazardKind;
use crate::check::Access;
use crate::lanes::{At, each, first, tabulate};
use crate::order::{Agent, LINE};
use crate::program::{Reg, Wgmma};
use crate::shape::in_block;

/// An operand in shared memory.
struct Matrix {
    descriptor: Descriptor,
    transposed: bool,
}

impl Matrix {
    fn new(bits: u64, transposed: bool) -> Matrix {
        Matrix { descriptor: Descriptor::of_wgmma(bits), transposed }
    }

    /// The addresses of the 16 lines that hold rows `8 * group` to `8 * group + 7`, 32 bytes of k each. A K-major line
    /// is half a row; a transposed one has all eight rows at one k.
    fn lines(&self, group: u32) -> [u32; 16] {
        match self.transposed {
            true => tabulate(|k| self.descriptor.mn_major(group, k as u32)),
            false => tabulate(|line| self.descriptor.k_major(8 * group + line as u32 / 2, line as u32 % 2)),
        }
    }

    /// The words of eight rows, from the bytes of their lines.
    fn words(&self, bytes: &[u8; 256]) -> ColumnWords {
        if !self.transposed {
            return tabulate(|i| u32::from_le_bytes(bytes.as_chunks().0[i]));
        }
        let element = |row: usize, k: usize| u32::from(u16::from_le_bytes(bytes.as_chunks().0[8 * k + row]));
        tabulate(|i| element(i / 8, 2 * (i % 8)) | element(i / 8, 2 * (i % 8) + 1) << 16)
    }
}

impl Cluster<'_> {
    pub fn wgmma(&mut self, at: At, wgmma: &Wgmma) -> Step {
        let [a, b] = wgmma.descriptors.map(|reg| self.uniform_descriptor(at, reg));
        let keep_d = self.condition(at, wgmma.keep_d) != 0;
        self.keep_in_step(at, [a, b, (u64::from(at.pc) << 1) | u64::from(keep_d)]);
        self.watch_wgmma(at, wgmma);
        self.warps[at.warp].products.push(self.check.order.now);
        let (rows, spoiled_rows) = self.read_rows(at, wgmma, &Matrix::new(a, wgmma.transposed[0]))?;
        self.operands.load_rows(&rows, wgmma.elements[0]);
        let b = Matrix::new(b, wgmma.transposed[1]);
        for (group, regs) in (0..).zip(wgmma.d.chunks(8 * wgmma.d.len() / wgmma.columns)) {
            let (columns, spoiled_columns) = self.read_eight(at, &b, group)?;
            let mut sums = self.operands.multiply(&columns, wgmma.elements[1], 0..8, false);
            if wgmma.negate {
                sums.as_flattened_mut().iter_mut().for_each(|sum| *sum = -*sum);
            }
            let (spoiled, d) = (Spoiled { rows: spoiled_rows, columns: spoiled_columns }, (wgmma.accumulator, regs));
            accumulate(&mut self.warps[at.warp].registers, at.lanes, &sums, spoiled, keep_d.then_some(d), d);
        }
        Ok(())
    }

    fn uniform_descriptor(&mut self, at: At, reg: Reg) -> u64 {
        let [low, high] = reg.map(|slot| self.control(at, slot));
        let of = |lane: usize| u64::from(low[lane]) | u64::from(high[lane]) << 32;
        if let Some(lane) = each(at.lanes).find(|&lane| of(lane) != of(first(at.lanes))) {
            self.check.report(HazardKind::WgmmaMismatch, at.lane(lane), None, "a descriptor differs between lanes");
        }
        of(first(at.lanes))
    }

    /// This warp's 16 rows of A, and the mask of those with uninitialised data.
    fn read_rows(&mut self, at: At, wgmma: &Wgmma, a: &Matrix) -> Step<(RowWords, u32)> {
        if !wgmma.a_registers.is_empty() {
            let (registers, regs) = (&self.warps[at.warp].registers, &wgmma.a_registers);
            let spoiled = match registers.any_undefined(regs) {
                0 => 0,
                _ => Spoiled::rows(&row_words(16, regs, |slot| registers.undefined_bits(slot))),
            };
            return Ok((row_words(16, regs, |slot| *registers.get(slot)), spoiled));
        }
        let group = 2 * (at.warp as u32 % 4);
        let halves = [self.read_eight(at, a, group)?, self.read_eight(at, a, group + 1)?];
        Ok((tabulate(|i| halves[i % 16 / 8].0[8 * (i % 8) + i / 16]), halves[0].1 | halves[1].1 << 8))
    }

    /// Eight rows of a matrix in shared memory, and the mask of those with uninitialised data.
    fn read_eight(&mut self, at: At, matrix: &Matrix, group: u32) -> Step<(ColumnWords, u32)> {
        let rank = self.cx.shape.rank(at.warp);
        let lines = matrix.lines(group).map(|line| in_block(line.into(), rank) as u32);
        self.check_lines(at, &lines)?;
        self.check.shared_lines(&Access::read(at, Agent::Mma), &lines);
        let (mut data, mut undefined) = ([0; 256], [0; 256]);
        for (i, address) in lines.into_iter().enumerate() {
            self.shared.read(
                self.cx.shape.shared_index(address),
                &mut data[LINE * i..][..LINE],
                &mut undefined[LINE * i..][..LINE],
            );
        }
        let spoiled = if undefined == [0; 256] { 0 } else { Spoiled::columns(&matrix.words(&undefined)) };
        Ok((matrix.words(&data), spoiled))
    }
}
