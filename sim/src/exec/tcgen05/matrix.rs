//! Reads a matrix from shared memory for the tensor core.

use super::slab::Slab;
use crate::bytes::any_set;
use crate::check::Access;
use crate::exec::Step;
use crate::exec::cluster::Cluster;
use crate::exec::descriptor::Descriptor;
use crate::exec::transfer::widen_rows;
use crate::lanes::{At, select, tabulate};
use crate::order::{Agent, LINE};
use crate::program::{Element, Reg};
use crate::shape::in_block;
use crate::swizzle::Swizzle;

/// How the elements of a matrix are stored.
#[derive(Clone, Copy)]
pub struct Storage {
    /// The 16-byte lines of a row.
    pub lines: usize,
    /// The width of each line's 16 elements, if they are narrower than the byte that each counts for.
    pub packed_bits: Option<u32>,
    /// The bytes of an element, if the matrix is MN-major.
    pub transposed: Option<usize>,
}

/// Rows one after another, k running fastest. Packed elements are in the low bits of a byte each.
#[derive(Default)]
pub struct Matrix {
    pub row_bytes: usize,
    pub data: Vec<u8>,
    pub undefined: Vec<u8>,
}

impl Matrix {
    /// Word `index` of a row of `data` or of `undefined`.
    #[inline]
    pub fn word(&self, plane: &[u8], row: usize, index: usize) -> u32 {
        u32::from_le_bytes(plane.as_chunks().0[row * self.row_bytes / 4 + index])
    }

    pub fn is_spoiled(&self, row: usize) -> bool {
        any_set(&self.undefined[row * self.row_bytes..][..self.row_bytes])
    }

    pub fn append(&mut self, mut other: Matrix) {
        self.row_bytes = other.row_bytes;
        self.data.append(&mut other.data);
        self.undefined.append(&mut other.undefined);
    }
}

impl Slab {
    /// Takes the rows of `matrix` that `row` names. Where it names none, the row is zero.
    pub fn load_rows(&mut self, element: Element, matrix: &Matrix, row: impl Fn(usize) -> Option<usize>) {
        let rows: [Option<usize>; 32] = tabulate(row);
        let words = |index| tabulate(|lane| rows[lane].map_or(0, |row| matrix.word(&matrix.data, row, index)));
        self.load(element, matrix.row_bytes / 4, words);
        self.spoiled = select(|lane| rows[lane].is_some_and(|row| matrix.is_spoiled(row)));
    }
}

/// Turns lines that each hold neighbouring rows at one k into rows. Elements have `width` bytes.
fn transpose(lines: &[u8], row_bytes: usize, width: usize) -> Vec<u8> {
    let (mut rows, depth, together) = (vec![0; lines.len()], row_bytes / width, LINE / width);
    for (index, line) in lines.chunks_exact(LINE).enumerate() {
        let start = index / depth * together * row_bytes + index % depth * width;
        for (row, element) in line.chunks_exact(width).enumerate() {
            rows[start + row * row_bytes..][..width].copy_from_slice(element);
        }
    }
    rows
}

impl Cluster<'_> {
    pub(super) fn descriptor(&mut self, at: At, reg: Reg, storage: Storage) -> Step<Descriptor> {
        let bits = self.uniform_wide(at, reg);
        let checked = Descriptor::of_tcgen05(bits).and_then(|descriptor| {
            let has_wide_rows = descriptor.swizzle == Swizzle::of_width(128) && storage.transposed.is_none();
            if (descriptor.swizzle == Swizzle::WIDE_UNITS) != (storage.transposed == Some(4)) {
                Err("MN-major tf32, and nothing else, is swizzled in units of 32 bytes".into())
            } else if descriptor.leading_is_address && !(has_wide_rows && self.cx.program.target == "sm_103a") {
                Err("bit 52 needs sm_103a and a K-major matrix with a swizzle of 128 bytes".into())
            } else {
                Ok(descriptor)
            }
        });
        checked.or_else(|why| self.illegal(at, format!("in the matrix descriptor {bits:#018x}, {why}")))
    }

    /// At least `rows` rows from the shared memory of the block of `rank`.
    pub(super) fn read_matrix(
        &mut self,
        at: At,
        rank: usize,
        from: &Descriptor,
        storage: Storage,
        rows: usize,
    ) -> Step<Matrix> {
        let row_bytes = LINE * storage.lines;
        let (outer, inner) = match storage.transposed {
            Some(width) => ((rows * width).div_ceil(LINE), row_bytes / width),
            None => (rows, storage.lines),
        };
        let mut lines = Vec::with_capacity(outer * inner);
        for outer in 0..outer as u32 {
            lines.extend((0..inner as u32).map(|inner| {
                let line =
                    if storage.transposed.is_some() { from.mn_major(outer, inner) } else { from.k_major(outer, inner) };
                in_block(line.into(), rank) as u32
            }));
        }
        self.check_lines(at, &lines)?;
        self.check.shared_lines(&Access::read(at, Agent::Mma), &lines);
        let (mut data, mut undefined) = (vec![0; LINE * lines.len()], vec![0; LINE * lines.len()]);
        let places = data.as_chunks_mut::<LINE>().0.iter_mut().zip(undefined.as_chunks_mut::<LINE>().0);
        for (&line, (data, undefined)) in lines.iter().zip(places) {
            self.shared.read(self.cx.shape.shared_index(line), data, undefined);
        }
        let [data, undefined] = [data, undefined].map(|mut plane| {
            storage.packed_bits.into_iter().for_each(|bits| widen_rows(&mut plane, bits));
            match storage.transposed {
                Some(width) if any_set(&plane) => transpose(&plane, row_bytes, width),
                _ => plane,
            }
        });
        Ok(Matrix { row_bytes, data, undefined })
    }
}
