//! Reads a rectangle of codes or scales out of the bytes in which a checkpoint stores them, and nothing else.
//!
//! Every published packing is a set of *lines*, each a stream of codes along one axis, whose 32-bit words lie at a
//! fixed stride. Whoever builds these descriptions has checked the sizes.

use std::ops::Range;

use bytes::Bytes;

use super::blocks::Integers;
use super::transpose::{self, SIDE};
use crate::error::ensure;
use crate::{DType, Result};

/// How the codes of one line lie in its words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Code `i` is bits `i·b..(i+1)·b` of a little-endian bit string.
    Dense,
    /// A dense stream of GPTQ v1 zero points, stored less one.
    DenseLessOne,
    /// `32 / b` codes to a word, with the top bits unused.
    Padded,
    /// Each 32 codes as dense bit planes of widths 4, 2 and 1, low plane first.
    Planar,
    /// Eight codes to a word. If `interleaved`, as in AWQ, nibbles 0 to 7 hold codes 0, 2, 4, 6, 1, 3, 5, 7. If `signed`,
    /// they are two's complement.
    Nibbles { interleaved: bool, signed: bool },
    /// One code to a byte, as it is.
    Unsigned,
    /// One two's-complement value to a byte.
    Signed,
    /// A dense stream of two's-complement values.
    DenseSigned,
    /// Several codes to a byte, the first in its highest bits.
    HighFirst,
    /// One of -1, 0 and 1 to a byte, plus one, in the two bits from `shift` up. The other bits belong to other rows.
    Ternary { shift: u8 },
    /// Scattered over blocks, among their scales.
    Blocks(&'static Integers),
}

/// The axis of the matrix along which a line runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Along {
    K,
    N,
}

/// A matrix of codes in stored form.
#[derive(Clone, Debug)]
pub(crate) struct StoredCodes {
    pub bytes: Bytes,
    pub bits: u32,
    pub packing: Packing,
    pub along: Along,
    /// Bytes from one line to the next.
    pub line_stride: usize,
    /// Bytes from one word of a line to the next.
    pub word_stride: usize,
    /// Bytes in one line.
    pub line_bytes: usize,
}

impl StoredCodes {
    /// Lines of `line_bytes` that follow each other: the rows of the stored tensor.
    pub fn in_rows(bytes: Bytes, bits: u32, packing: Packing, along: Along, line_bytes: usize) -> Self {
        StoredCodes { bytes, bits, packing, along, line_stride: line_bytes, word_stride: 4, line_bytes }
    }

    /// `lines` lines that run down the columns of a stored tensor of words.
    pub fn in_columns(bytes: Bytes, bits: u32, packing: Packing, along: Along, lines: usize) -> Self {
        let line_bytes = bytes.len() / lines;
        StoredCodes { bytes, bits, packing, along, line_stride: 4, word_stride: 4 * lines, line_bytes }
    }

    /// As [`StoredCodes::in_columns`], for a stored tensor of bytes.
    pub fn in_byte_columns(bytes: Bytes, bits: u32, packing: Packing, along: Along, lines: usize) -> Self {
        StoredCodes { line_stride: 1, ..Self::in_columns(bytes, bits, packing, along, lines) }
    }

    /// Writes the unsigned code at `(rows.start + r, cols.start + c)` to `out[r * stride + c]`.
    pub fn read(&self, rows: Range<usize>, cols: Range<usize>, out: &mut [u8], stride: usize) -> Result<()> {
        if rows.is_empty() || cols.is_empty() {
            return Ok(());
        }
        let (lines, span) = if self.along == Along::K { (rows, cols) } else { (cols, rows) };
        let (period, period_bytes) = self.period();
        let periods = span.start / period..span.end.div_ceil(period);
        let wanted = span.start % period..span.start % period + span.len();
        // An odd spacing keeps lines that are filled side by side out of each other's cache sets.
        let spacing = periods.len() | usize::from(self.word_stride != 4);
        let (raw_stride, width) = (spacing * period_bytes, spacing * period);
        let mut raw = self.gather(lines, periods.start * period_bytes, raw_stride);

        // A transposition reads up to one block past the last line.
        let mut decoded = vec![0; SIDE * width + SIDE];
        for (batch, raw) in raw.chunks_mut(SIDE * raw_stride).enumerate() {
            let count = raw.len() / raw_stride;
            self.decode(raw, &mut decoded[..count * width])?;
            if self.along == Along::K {
                for (line, codes) in decoded.chunks(width).take(count).enumerate() {
                    out[(SIDE * batch + line) * stride..][..span.len()].copy_from_slice(&codes[wanted.clone()]);
                }
                continue;
            }
            for done in (0..span.len()).step_by(SIDE) {
                let block = transpose::columns(&decoded[wanted.start + done..], width);
                transpose::store(&block, [span.len() - done, count], &mut out[done * stride + SIDE * batch..], stride);
            }
        }
        Ok(())
    }

    /// Whether each row of the matrix lies in consecutive bytes.
    pub fn is_row_major(&self) -> bool {
        self.along == Along::K && self.word_stride == 4
    }

    /// Whether each column of the matrix lies in consecutive words, as in GPTQ, and no code straddles two.
    pub fn is_column_major(&self) -> bool {
        let is_across = self.word_stride != 4 && self.line_stride == 4;
        self.along == Along::K && is_across && self.packing == Packing::Dense && self.bits.is_power_of_two()
    }

    /// As [`StoredCodes::read`], for any columns of a column-major matrix. `None` reads as `padding`.
    pub fn pick(&self, rows: Range<usize>, cols: &[Option<usize>], padding: u8, out: &mut [u8], stride: usize) {
        let (words, mask) = (self.bytes.as_chunks::<4>().0, u32::MAX >> (32 - self.bits));
        for (first, cols) in (0..).step_by(SIDE).zip(cols.chunks(SIDE)) {
            // Sixteen columns advance together, so that their cache misses overlap.
            for done in (0..rows.len()).step_by(SIDE) {
                let mut block = [[padding; SIDE]; SIDE];
                for (column, col) in block.iter_mut().zip(cols) {
                    let Some(bit) = col.map(|col| col * self.bits as usize) else { continue };
                    let code = |word: &[u8; 4]| (u32::from_le_bytes(*word) >> (bit % 32) & mask) as u8;
                    let words = &words[bit / 32 * (self.word_stride / 4) + rows.start + done..];
                    match words.first_chunk::<SIDE>() {
                        Some(words) => *column = std::array::from_fn(|row| code(&words[row])),
                        None => column.iter_mut().zip(words).for_each(|(out, word)| *out = code(word)),
                    }
                }
                let out = &mut out[done * stride + first..];
                transpose::store(&transpose::transposed(block), [rows.len() - done, cols.len()], out, stride);
            }
        }
    }

    /// A count of codes that fills whole words, and their bytes.
    fn period(&self) -> (usize, usize) {
        match self.packing {
            Packing::Blocks(kind) => (kind.count as usize, kind.block_bytes as usize),
            Packing::Padded => (32 / self.bits as usize, 4),
            Packing::Unsigned | Packing::Signed | Packing::Ternary { .. } => (32, 32),
            _ => (32, 4 * self.bits as usize),
        }
    }

    /// Copies `stride` bytes from `start` of each line, with zeros past the line's end.
    fn gather(&self, lines: Range<usize>, start: usize, stride: usize) -> Vec<u8> {
        let mut raw = vec![0; lines.len() * stride];
        let len = stride.min(self.line_bytes - start);
        if self.word_stride == 4 {
            for (line, raw) in lines.zip(raw.chunks_mut(stride)) {
                raw[..len].copy_from_slice(&self.bytes[line * self.line_stride + start..][..len]);
            }
            return raw;
        }
        if self.line_stride == 1 {
            for at in 0..len {
                let across = &self.bytes[(start + at) * (self.word_stride / 4)..][lines.clone()];
                across.iter().zip(raw.chunks_exact_mut(stride)).for_each(|(&byte, raw)| raw[at] = byte);
            }
            return raw;
        }
        for at in (0..len).step_by(4) {
            let across = &self.bytes[(start + at) / 4 * self.word_stride..][4 * lines.start..4 * lines.end];
            for (word, raw) in across.as_chunks::<4>().0.iter().zip(raw.chunks_exact_mut(stride)) {
                raw[at..at + 4].copy_from_slice(word);
            }
        }
        raw
    }

    /// Turns whole periods into one code per byte.
    fn decode(&self, raw: &mut [u8], codes: &mut [u8]) -> Result<()> {
        let bits = self.bits;
        let mask = u8::MAX >> (8 - bits);
        match self.packing {
            Packing::Dense => spread(bits, raw, codes),
            // The writer subtracted on the whole word, so a zero point of 0 borrowed from its neighbour.
            Packing::DenseLessOne if bits.is_power_of_two() => {
                for word in raw.as_chunks_mut::<4>().0 {
                    *word = u32::from_le_bytes(*word).wrapping_add(u32::MAX / u32::from(mask)).to_le_bytes();
                }
                spread(bits, raw, codes);
            }
            Packing::DenseLessOne => {
                spread(bits, raw, codes);
                codes.iter_mut().for_each(|code| *code = (*code + 1) & mask);
            }
            Packing::Padded => {
                for (word, codes) in raw.as_chunks::<4>().0.iter().zip(codes.chunks_mut(32 / bits as usize)) {
                    let word = u32::from_le_bytes(*word);
                    (0..).zip(codes).for_each(|(i, code)| *code = (word >> (i * bits)) as u8 & mask);
                }
            }
            Packing::Planar => {
                raw.chunks(4 * bits as usize)
                    .zip(codes.chunks_mut(32))
                    .for_each(|(raw, codes)| join_planes(raw, codes));
            }
            Packing::Nibbles { interleaved, signed } => {
                let sign_bits = if signed { 0x8888_8888 } else { 0 };
                let swap = |x: u32, mask: u32, by: u32| x ^ (((x ^ x >> by) & mask) * (1 + (1 << by)));
                for word in raw.as_chunks_mut::<4>().0 {
                    let x = u32::from_le_bytes(*word) ^ sign_bits;
                    // Swapping the middle bytes, and then the middle nibbles of each half, puts the nibbles in order.
                    *word = if interleaved { swap(swap(x, 0xFF00, 8), 0xF0_00F0, 4) } else { x }.to_le_bytes();
                }
                spread(bits, raw, codes);
            }
            Packing::DenseSigned => {
                spread(bits, raw, codes);
                codes.iter_mut().for_each(|code| *code ^= 1 << (bits - 1));
            }
            Packing::HighFirst if bits == 4 => {
                raw.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
                spread(bits, raw, codes);
            }
            Packing::HighFirst => {
                spread(bits, raw, codes);
                codes.chunks_mut(8 / bits as usize).for_each(<[u8]>::reverse);
            }
            Packing::Ternary { shift } => {
                codes.iter_mut().zip(&*raw).for_each(|(code, byte)| *code = (byte >> shift & 3) + 1);
                ensure!(codes.iter().fold(0, |seen, code| seen | code) <= mask, "a stored weight is not -1, 0 or 1");
            }
            Packing::Blocks(kind) => kind.unpack(raw, codes),
            Packing::Unsigned => codes.copy_from_slice(raw),
            Packing::Signed => {
                let zero = 1u8 << (bits - 1);
                codes.iter_mut().zip(&*raw).for_each(|(code, value)| *code = value.wrapping_add(zero));
                let seen = codes.iter().fold(0, |seen, code| seen | code);
                ensure!(seen <= mask, "a stored value does not fit in the {bits} bits that the config gives");
            }
        }
        Ok(())
    }
}

/// Unpacks a dense stream, eight codes at a time.
fn spread(bits: u32, raw: &[u8], codes: &mut [u8]) {
    fn of_width<const B: usize>(raw: &[u8], codes: &mut [u8]) {
        for (packed, codes) in raw.as_chunks::<B>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
            let mut bytes = [0; 8];
            bytes[..B].copy_from_slice(packed);
            let mut x = u64::from_le_bytes(bytes);
            for (count, repeat) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
                let mask = ((1u64 << (count * B)) - 1) * repeat;
                x = x & mask | (x >> (count * B) & mask) << (8 * count);
            }
            *codes = x.to_le_bytes();
        }
    }
    match bits {
        1 => of_width::<1>(raw, codes),
        2 => of_width::<2>(raw, codes),
        3 => of_width::<3>(raw, codes),
        4 => codes.as_chunks_mut().0.iter_mut().zip(raw).for_each(|(pair, byte)| *pair = [byte & 0xF, byte >> 4]),
        5 => of_width::<5>(raw, codes),
        6 => of_width::<6>(raw, codes),
        7 => of_width::<7>(raw, codes),
        _ => codes.copy_from_slice(raw),
    }
}

fn join_planes(raw: &[u8], codes: &mut [u8]) {
    let (bits, mut done) = (raw.len() / 4, 0);
    codes.fill(0);
    for width in [8, 4, 2, 1].into_iter().filter(|width| bits & width != 0) {
        let mut plane = [0; 32];
        spread(width as u32, &raw[4 * done..][..4 * width], &mut plane);
        codes.iter_mut().zip(plane).for_each(|(code, part)| *code |= part << done);
        done += width;
    }
}

/// Packs `codes` as a dense stream into `out`, which must be zero.
pub(crate) fn write_dense(codes: &[u8], bits: u32, out: &mut [u8]) {
    for (codes, out) in codes.chunks(8).zip(out.chunks_mut(bits as usize)) {
        let packed = codes.iter().rev().fold(0u64, |packed, &code| packed << bits | u64::from(code));
        out.copy_from_slice(&packed.to_le_bytes()[..out.len()]);
    }
}

/// A matrix of scales in stored form. Strides count elements.
#[derive(Clone, Debug)]
pub(crate) struct StoredScales {
    pub bytes: Bytes,
    pub dtype: DType,
    pub row_stride: usize,
    pub group_stride: usize,
}

impl StoredScales {
    /// Row-major scales with `groups` in a row.
    pub fn row_major(bytes: Bytes, dtype: DType, groups: usize) -> Self {
        StoredScales { bytes, dtype, row_stride: groups, group_stride: 1 }
    }

    /// The same scales with rows and groups swapped.
    pub fn transposed(self) -> Self {
        StoredScales { row_stride: self.group_stride, group_stride: self.row_stride, ..self }
    }

    /// Writes the bits of the scale of `groups[g]` in `rows[r]` to `out[g * stride + r]`.
    pub fn read(&self, rows: &[usize], groups: &[usize], out: &mut [u32], stride: usize) {
        match self.dtype.bits() {
            8 => self.read_sized(rows, groups, out, stride, |[byte]| byte.into()),
            16 => self.read_sized(rows, groups, out, stride, |bytes| u16::from_le_bytes(bytes).into()),
            _ => self.read_sized(rows, groups, out, stride, u32::from_le_bytes),
        }
    }

    fn read_sized<const SIZE: usize>(
        &self,
        rows: &[usize],
        groups: &[usize],
        out: &mut [u32],
        stride: usize,
        bits: impl Fn([u8; SIZE]) -> u32,
    ) {
        let starts: Vec<usize> = rows.iter().map(|row| row * self.row_stride).collect();
        for (group, out) in groups.iter().zip(out.chunks_mut(stride)) {
            let elements = &self.bytes.as_chunks().0[group * self.group_stride..];
            out.iter_mut().zip(&starts).for_each(|(out, &start)| *out = bits(elements[start]));
        }
    }
}
