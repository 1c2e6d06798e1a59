//! The element types of GGUF files, which are ggml's, and the blocks of those that bittile multiplies.

use safetensors::Dtype;

use crate::error::ensure;
use crate::matrix::blocks::{Bits, BlockFloat, BlockFormat, Integers};
use crate::{Code, DType, Error, Granularity, HostTensor, IQ4_NL, Multipliers, QuantizedMatrix, Result, WeightScheme};

/// What bittile makes of an element type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Plain(Dtype),
    Blocks(&'static BlockFormat),
    /// It is quantized in a way that no scheme describes.
    Other {
        /// Of one block.
        values: u32,
        bytes: u32,
    },
}

impl Kind {
    /// The values and the bytes of a block.
    pub fn block(self) -> [u64; 2] {
        match self {
            Kind::Plain(dtype) => [1, dtype.bitsize() as u64 / 8],
            Kind::Blocks(format) => [format.codes.count, format.codes.block_bytes].map(u64::from),
            Kind::Other { values, bytes } => [values, bytes].map(u64::from),
        }
    }
}

/// The number by which a file calls each type, and its name.
pub(crate) static TYPES: &[(u32, &str, Kind)] = &[
    (0, "F32", Kind::Plain(Dtype::F32)),
    (1, "F16", Kind::Plain(Dtype::F16)),
    (2, "Q4_0", Kind::Blocks(&Q4_0)),
    (3, "Q4_1", Kind::Blocks(&Q4_1)),
    (6, "Q5_0", Kind::Blocks(&Q5_0)),
    (7, "Q5_1", Kind::Blocks(&Q5_1)),
    (8, "Q8_0", Kind::Blocks(&Q8_0)),
    (9, "Q8_1", other(32, 36)),
    (10, "Q2_K", Kind::Blocks(&Q2_K)),
    (11, "Q3_K", Kind::Blocks(&Q3_K)),
    (12, "Q4_K", Kind::Blocks(&Q4_K)),
    (13, "Q5_K", Kind::Blocks(&Q5_K)),
    (14, "Q6_K", Kind::Blocks(&Q6_K)),
    (15, "Q8_K", other(256, 292)),
    (16, "IQ2_XXS", other(256, 66)),
    (17, "IQ2_XS", other(256, 74)),
    (18, "IQ3_XXS", other(256, 98)),
    (19, "IQ1_S", other(256, 50)),
    (20, "IQ4_NL", Kind::Blocks(&IQ4_NL_BLOCKS)),
    (21, "IQ3_S", other(256, 110)),
    (22, "IQ2_S", other(256, 82)),
    (23, "IQ4_XS", Kind::Blocks(&IQ4_XS)),
    (24, "I8", Kind::Plain(Dtype::I8)),
    (25, "I16", Kind::Plain(Dtype::I16)),
    (26, "I32", Kind::Plain(Dtype::I32)),
    (27, "I64", Kind::Plain(Dtype::I64)),
    (28, "F64", Kind::Plain(Dtype::F64)),
    (29, "IQ1_M", other(256, 56)),
    (30, "BF16", Kind::Plain(Dtype::BF16)),
    (34, "TQ1_0", other(256, 54)),
    (35, "TQ2_0", other(256, 66)),
    (39, "MXFP4", Kind::Blocks(&MXFP4)),
    (40, "NVFP4", other(64, 36)),
    (41, "Q1_0", other(128, 18)),
];

const fn other(values: u32, bytes: u32) -> Kind {
    Kind::Other { values, bytes }
}

/// The types that have a scheme.
fn formats() -> impl Iterator<Item = (&'static str, &'static BlockFormat)> {
    TYPES
        .iter()
        .filter_map(|&(_, name, kind)| if let Kind::Blocks(format) = kind { Some((name, format)) } else { None })
}

/// Their names, for a message.
pub(crate) fn supported() -> String {
    formats().map(|(name, _)| name).collect::<Vec<_>>().join(", ")
}

impl BlockFormat {
    /// The blocks in which GGUF stores `scheme`.
    pub fn of_gguf(scheme: WeightScheme) -> Result<&'static Self> {
        formats().map(|(_, format)| format).find(|format| format.scheme == scheme).ok_or_else(|| {
            Error::Invalid(format!("GGUF has no type for {scheme} weights; bittile reads {}", supported()))
        })
    }
}

impl QuantizedMatrix {
    /// The matrix in a GGUF tensor's bytes: a `U8` tensor with a row of whole blocks for each of N. `scheme` is the one
    /// that the type's name parses to, such as `Q4_K`, or for MXFP4 `MXFP4A16`. The bytes are shared.
    pub fn from_gguf(scheme: WeightScheme, blocks: &HostTensor) -> Result<Self> {
        let shape = blocks.shape();
        ensure!(blocks.dtype() == DType::U8 && shape.len() == 2, "GGUF blocks are a matrix of u8, not {blocks:?}");
        BlockFormat::of_gguf(scheme)?.matrix(blocks.shared_bytes(), [shape[0], shape[1]])
    }
}

/// `count` integers from `byte` on, which fill their bytes.
const fn plane(count: u32, byte: u32, width: u32, run: u32, to: u32) -> Bits {
    Bits { first: 0, count, from: [byte, 0], width, run, per_byte: 8 / width, to }
}

/// `count` integers from `first` on, one to a byte.
const fn field(first: u32, count: u32, from: [u32; 2], width: u32, to: u32) -> Bits {
    Bits { first, count, from, width, run: count, per_byte: 1, to }
}

const fn integers(count: u32, block_bytes: u32, bits: &'static [Bits]) -> Integers {
    Integers { count, block_bytes, inverted: 0, bits }
}

const fn twos_complement(integers: Integers) -> Integers {
    Integers { inverted: 0x80, ..integers }
}

/// One group of 32, whose f16 scale comes first. An offset follows it.
const fn simple(code: Code, offset: bool, codes: Integers) -> BlockFormat {
    let scheme = WeightScheme { offset, ..WeightScheme::new(code, Granularity::Group(32), DType::F16) };
    let scale = BlockFloat { at: 0, negated: false, multipliers: None };
    BlockFormat { scheme, codes, scale, offset: if offset { Some(BlockFloat { at: 2, ..scale }) } else { None } }
}

/// A span of 256, whose f16 scale is `at` that byte. With minimums, their own follows it, and multipliers of `bits` are
/// unsigned.
const fn spanned(code: Code, codes: Integers, at: u32, bits: u8, of: (Integers, Option<Integers>)) -> BlockFormat {
    let (scales, minimums) = of;
    let plain = WeightScheme::new(code, Granularity::Group(256 / scales.count), DType::F16);
    let multipliers = Some(Multipliers::new(bits, minimums.is_none(), 256));
    let offset = BlockFloat { at: at + 2, negated: true, multipliers: minimums };
    BlockFormat {
        scheme: WeightScheme { offset: minimums.is_some(), multipliers, ..plain },
        codes,
        scale: BlockFloat { at, negated: false, multipliers: Some(scales) },
        offset: if minimums.is_some() { Some(offset) } else { None },
    }
}

const fn int(bits: u8) -> Code {
    Code::Int { bits }
}

static Q4_0: BlockFormat = simple(int(4), false, integers(32, 18, &[plane(32, 2, 4, 16, 0)]));
static Q4_1: BlockFormat = simple(int(4), true, integers(32, 20, &[plane(32, 4, 4, 16, 0)]));
static Q5_0: BlockFormat = simple(int(5), false, integers(32, 22, &[plane(32, 6, 4, 16, 0), plane(32, 2, 1, 1, 4)]));
static Q5_1: BlockFormat = simple(int(5), true, integers(32, 24, &[plane(32, 8, 4, 16, 0), plane(32, 4, 1, 1, 4)]));
static Q8_0: BlockFormat = simple(int(8), false, twos_complement(integers(32, 34, &[plane(32, 2, 8, 32, 0)])));
static IQ4_NL_BLOCKS: BlockFormat = simple(Code::Codebook(IQ4_NL), false, Q4_0.codes);

static MXFP4: BlockFormat = BlockFormat {
    scheme: WeightScheme::new(Code::E2M1, Granularity::Group(32), DType::E8m0),
    ..simple(Code::E2M1, false, integers(32, 17, &[plane(32, 1, 4, 16, 0)]))
};

static Q2_K: BlockFormat = {
    const CODES: &[Bits] = &[plane(256, 16, 2, 32, 0)];
    const SCALES: &[Bits] = &[field(0, 16, [0, 0], 4, 0)];
    const MINIMUMS: &[Bits] = &[field(0, 16, [0, 4], 4, 0)];
    spanned(int(2), integers(256, 84, CODES), 80, 4, (integers(16, 84, SCALES), Some(integers(16, 84, MINIMUMS))))
};

static Q3_K: BlockFormat = {
    const CODES: &[Bits] = &[plane(256, 32, 2, 32, 0), plane(256, 0, 1, 32, 2)];
    const SCALES: &[Bits] = &[plane(16, 96, 4, 8, 0), plane(16, 104, 2, 4, 4)];
    spanned(int(3), integers(256, 110, CODES), 108, 6, (integers(16, 110, SCALES), None))
};

/// The twelve bytes in which Q4_K and Q5_K have eight scales and eight minimums. The first four of each are whole, and
/// the bits above them complete the nibbles of the others.
const fn six_bit_pairs(block_bytes: u32) -> (Integers, Option<Integers>) {
    const SCALES: &[Bits] = &[field(0, 4, [4, 0], 6, 0), field(4, 4, [12, 0], 4, 0), field(4, 4, [4, 6], 2, 4)];
    const MINIMUMS: &[Bits] = &[field(0, 4, [8, 0], 6, 0), field(4, 4, [12, 4], 4, 0), field(4, 4, [8, 6], 2, 4)];
    (integers(8, block_bytes, SCALES), Some(integers(8, block_bytes, MINIMUMS)))
}

static Q4_K: BlockFormat = spanned(int(4), integers(256, 144, &[plane(256, 16, 4, 32, 0)]), 0, 6, six_bit_pairs(144));

static Q5_K: BlockFormat = {
    const CODES: &[Bits] = &[plane(256, 48, 4, 32, 0), plane(256, 16, 1, 32, 4)];
    spanned(int(5), integers(256, 176, CODES), 0, 6, six_bit_pairs(176))
};

static Q6_K: BlockFormat = {
    const CODES: &[Bits] = &[plane(256, 0, 4, 64, 0), plane(256, 128, 2, 32, 4)];
    const SCALES: &[Bits] = &[plane(16, 192, 8, 16, 0)];
    spanned(int(6), integers(256, 210, CODES), 208, 8, (twos_complement(integers(16, 210, SCALES)), None))
};

static IQ4_XS: BlockFormat = {
    const CODES: &[Bits] = &[plane(256, 8, 4, 16, 0)];
    const SCALES: &[Bits] = &[plane(8, 4, 4, 1, 0), plane(8, 2, 2, 1, 4)];
    spanned(Code::Codebook(IQ4_NL), integers(256, 136, CODES), 0, 6, (integers(8, 136, SCALES), None))
};
