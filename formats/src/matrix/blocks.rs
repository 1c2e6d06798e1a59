//! Weights stored as blocks: runs of bytes that each hold some columns of a row, with their scales.
//!
//! A format is a table of where each bit lies. The host's reader and the repack kernels both follow it.

use bytes::Bytes;
use serde::Serialize;

use super::storage::{Along, Packing, StoredCodes, StoredScales};
use super::{Compound, QuantizedMatrix, Source};
use crate::error::ensure;
use crate::{Result, WeightScheme};

/// Some bits of each of `count` consecutive integers of a block.
///
/// `run` neighbours lie in consecutive bytes. The next `run` lie in the same bytes, `width` bits higher, until those
/// have been used `per_byte` times. `run` and `per_byte` are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "the text above explains them together")]
pub struct Bits {
    /// The first of the integers.
    pub first: u32,
    pub count: u32,
    /// Where its bits start: the byte of the block, and the bit of that.
    pub from: [u32; 2],
    pub width: u32,
    pub run: u32,
    pub per_byte: u32,
    /// The bit of the integer that they start at.
    pub to: u32,
}

/// One kind of unsigned integer in a block: its codes, or its multipliers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Integers {
    /// How many a block has.
    pub count: u32,
    /// The size of a block.
    pub block_bytes: u32,
    /// The bits that are stored inverted, as the top one of a two's complement is.
    pub inverted: u8,
    /// Where the bits are.
    pub bits: &'static [Bits],
}

impl Integers {
    /// Turns whole blocks into one integer per byte.
    pub(super) fn unpack(&self, blocks: &[u8], out: &mut [u8]) {
        out.fill(self.inverted);
        for (block, out) in blocks.chunks(self.block_bytes as usize).zip(out.chunks_mut(self.count as usize)) {
            // With a constant length, each run is a few vector instructions.
            self.bits.iter().for_each(|bits| match bits.run {
                1 => bits.merge(1, block, out),
                16 => bits.merge(16, block, out),
                32 => bits.merge(32, block, out),
                run => bits.merge(run as usize, block, out),
            });
        }
    }
}

impl Bits {
    #[inline(always)]
    fn merge(&self, run: usize, block: &[u8], out: &mut [u8]) {
        let mask = u8::MAX >> (8 - self.width);
        for (index, out) in (0..).zip(out[self.first as usize..][..self.count as usize].chunks_exact_mut(run)) {
            let bytes = &block[self.from[0] as usize + (index >> self.per_byte.ilog2()) as usize * run..][..run];
            let shift = self.from[1] + (index & (self.per_byte - 1)) * self.width;
            out.iter_mut().zip(bytes).for_each(|(out, byte)| *out ^= (byte >> shift & mask) << self.to);
        }
    }
}

/// Where a block has one of its two floats, the scale or the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct BlockFloat {
    /// Its first byte, a multiple of its size.
    pub at: u32,
    /// Whether it is stored with the other sign.
    pub negated: bool,
    /// Its multiplier for each group, if the scheme has them.
    pub multipliers: Option<Integers>,
}

/// How the weights of one scheme lie in blocks. A block is one span, or without multipliers one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct BlockFormat {
    /// The arithmetic.
    pub scheme: WeightScheme,
    /// The codes.
    pub codes: Integers,
    /// The scale, which is not negated.
    pub scale: BlockFloat,
    /// The offset, if the scheme has one.
    pub offset: Option<BlockFloat>,
}

impl BlockFormat {
    /// The matrix whose `rows` rows of `row_bytes` are `bytes`.
    pub(crate) fn matrix(&'static self, bytes: Bytes, [rows, row_bytes]: [usize; 2]) -> Result<QuantizedMatrix> {
        let (scheme, block_bytes) = (self.scheme, self.codes.block_bytes as usize);
        ensure!(
            row_bytes.is_multiple_of(block_bytes),
            "a row of {row_bytes} bytes is not whole blocks of {scheme}, which have {block_bytes}"
        );
        let shape = [rows, row_bytes / block_bytes * self.codes.count as usize];
        QuantizedMatrix::check_shape(shape[0], shape[1])?;
        let integers = |bits, own| StoredCodes::in_rows(bytes.clone(), bits, Packing::Blocks(own), Along::K, row_bytes);
        let (dtype, size) = (scheme.scale_type, scheme.scale_type.bytes_for(1));
        let floats = |float: &BlockFloat| {
            let bytes = bytes.slice(float.at as usize..);
            StoredScales { bytes, dtype, row_stride: row_bytes / size, group_stride: block_bytes / size }
        };
        let terms = [Some(&self.scale), self.offset.as_ref()];
        let multipliers = terms.map(|float| Some(integers(8, float?.multipliers.as_ref()?)));
        let mut compound = Compound::new(scheme, self.offset.as_ref().map(floats), multipliers);
        compound.negated_offsets = self.offset.is_some_and(|offset| offset.negated);
        let codes = integers(scheme.code.bits(), &self.codes);
        let source = Source { codes, scales: floats(&self.scale), zeros: None, globals: Vec::new() };
        QuantizedMatrix::compound(scheme, shape, source, compound, None)
    }
}
