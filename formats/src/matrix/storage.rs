//! Reads a rectangle of codes or scales out of the bytes in which a checkpoint stores them, and nothing else.
//!
//! Every published packing is a set of *lines*, each a stream of codes along one axis, whose 32-bit words lie at a
//! fixed stride. Whoever builds these descriptions has checked the sizes.

use std::ops::Range;

use bytes::Bytes;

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
    /// Nibbles 0 to 7 of a word hold codes 0, 2, 4, 6, 1, 3, 5, 7.
    Awq,
    /// One code to a byte, as it is.
    Unsigned,
    /// One two's-complement value to a byte.
    Signed,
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

    /// Writes the unsigned code at `(rows.start + r, cols.start + c)` to `out[r * stride + c]`.
    pub fn read(&self, rows: Range<usize>, cols: Range<usize>, out: &mut [u8], stride: usize) -> Result<()> {
        if rows.is_empty() || cols.is_empty() {
            return Ok(());
        }
        let (lines, span) = if self.along == Along::K { (rows, cols) } else { (cols, rows) };
        let (period, period_bytes) = self.period();
        let periods = span.start / period..span.end.div_ceil(period);
        let wanted = span.start % period..span.start % period + span.len();
        let raw_bytes = periods.len() * period_bytes;
        // The odd spacing keeps the lines out of each other's cache sets.
        let raw_stride = raw_bytes | 64;
        let mut raw = self.gather(lines, periods.start * period_bytes, raw_bytes, raw_stride);

        let width = periods.len() * period;
        let mut decoded = vec![0; 8 * (width + 8)];
        for (batch, raw) in raw.chunks_mut(8 * raw_stride).enumerate() {
            let count = raw.len() / raw_stride;
            for (raw, codes) in raw.chunks_mut(raw_stride).zip(decoded.chunks_mut(width + 8)) {
                self.decode(&mut raw[..raw_bytes], &mut codes[..width])?;
            }
            if self.along == Along::N {
                transpose(&decoded[wanted.start..], width + 8, count, span.len(), &mut out[8 * batch..], stride);
                continue;
            }
            for (line, codes) in decoded.chunks(width + 8).take(count).enumerate() {
                out[(8 * batch + line) * stride..][..span.len()].copy_from_slice(&codes[wanted.clone()]);
            }
        }
        Ok(())
    }

    /// A count of codes that fills whole words, and their bytes.
    fn period(&self) -> (usize, usize) {
        match self.packing {
            Packing::Padded => (32 / self.bits as usize, 4),
            Packing::Unsigned | Packing::Signed => (32, 32),
            Packing::Dense | Packing::DenseLessOne | Packing::Planar | Packing::Awq => (32, 4 * self.bits as usize),
        }
    }

    /// Copies `len` bytes from `start` of each line, with zeros past the line's end.
    fn gather(&self, lines: Range<usize>, start: usize, len: usize, stride: usize) -> Vec<u8> {
        let mut raw = vec![0; lines.len() * stride];
        let len = len.min(self.line_bytes - start);
        if self.word_stride == 4 {
            for (line, raw) in lines.zip(raw.chunks_mut(stride)) {
                raw[..len].copy_from_slice(&self.bytes[line * self.line_stride + start..][..len]);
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
            Packing::Awq => {
                for (word, codes) in raw.as_chunks::<4>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
                    let word = u32::from_le_bytes(*word);
                    *codes = (nibbles_to_even_bytes(word) | nibbles_to_even_bytes(word >> 16) << 8).to_le_bytes();
                }
            }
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
    let by_width =
        [of_width::<1>, of_width::<2>, of_width::<3>, of_width::<4>, of_width::<5>, of_width::<6>, of_width::<7>];
    match by_width.get(bits as usize - 1) {
        Some(unpack) => unpack(raw, codes),
        None => codes.copy_from_slice(raw),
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

fn nibbles_to_even_bytes(word: u32) -> u64 {
    let x = u64::from(word & 0xFFFF);
    let x = (x | x << 24) & 0xFF_0000_00FF;
    (x | x << 12) & 0xF_000F_000F_000F
}

/// `out[i * out_stride + line] = lines[line * stride + i]` for up to eight lines, which may be read past `len`.
fn transpose(lines: &[u8], stride: usize, count: usize, len: usize, out: &mut [u8], out_stride: usize) {
    for start in (0..len).step_by(8) {
        let mut block = [0u64; 8];
        for (line, word) in block.iter_mut().enumerate() {
            *word = u64::from_le_bytes(lines[line * stride + start..].first_chunk().copied().unwrap_or_default());
        }
        for (distance, mask) in [(1, 0x00FF_00FF_00FF_00FF), (2, 0xFFFF_0000_FFFF), (4, 0xFFFF_FFFF_u64)] {
            for pair in 0..4 {
                let low = pair / distance * 2 * distance + pair % distance;
                let swap = (block[low] >> (8 * distance) ^ block[low + distance]) & mask;
                block[low] ^= swap << (8 * distance);
                block[low + distance] ^= swap;
            }
        }
        for (i, word) in (start..len).zip(block) {
            let out = &mut out[i * out_stride..][..count];
            match out.first_chunk_mut() {
                Some(whole) => *whole = word.to_le_bytes(),
                None => out.iter_mut().zip(word.to_le_bytes()).for_each(|(out, code)| *out = code),
            }
        }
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

    /// Appends the bits of the scales of `groups` in `row`.
    pub fn read(&self, row: usize, groups: &[usize], out: &mut Vec<u32>) {
        let at = groups.iter().map(|group| row * self.row_stride + group * self.group_stride);
        let bytes = &self.bytes[..];
        match self.dtype.bits() {
            8 => out.extend(at.map(|at| u32::from(bytes[at]))),
            16 => out.extend(at.map(|at| u32::from(u16::from_le_bytes(bytes.as_chunks().0[at])))),
            _ => out.extend(at.map(|at| u32::from_le_bytes(bytes.as_chunks().0[at]))),
        }
    }
}
