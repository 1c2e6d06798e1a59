//! Tensor maps: the rules of `cuTensorMapEncodeTiled`, and the simulator's own form of the 128 opaque bytes.

use crate::bytes::from_le;
use crate::swizzle::Swizzle;
use crate::{Error, Result};

const PACKED_4_BITS: u32 = 13;
const PADDED_4_BITS: u32 = 14;
const PADDED_6_BITS: u32 = 15;
/// Padded values move in rows of this many.
pub(crate) const PADDED_ROW: u32 = 128;

/// Where the opaque bytes hold `count` numbers of `width` bytes. Each is aligned, so that a kernel's
/// `tensormap.replace` is one store.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    offset: usize,
    pub width: usize,
    pub count: usize,
}

pub(crate) const ADDRESS: Field = Field { offset: 0, width: 8, count: 1 };
pub(crate) const STRIDES: Field = Field { offset: 8, width: 8, count: 5 };
/// 0 stands for 2^32.
pub(crate) const DIMS: Field = Field { offset: 48, width: 4, count: 5 };
pub(crate) const BOX_DIMS: Field = Field { offset: 68, width: 4, count: 5 };
pub(crate) const ELEMENT_STRIDES: Field = Field { offset: 88, width: 4, count: 5 };
pub(crate) const RANK_LESS_ONE: Field = Field { offset: 108, width: 4, count: 1 };
pub(crate) const DATA_TYPE: Field = Field { offset: 112, width: 4, count: 1 };
pub(crate) const INTERLEAVE: Field = Field { offset: 116, width: 4, count: 1 };
pub(crate) const SWIZZLE: Field = Field { offset: 120, width: 4, count: 1 };
pub(crate) const OOB_FILL: Field = Field { offset: 124, width: 4, count: 1 };

impl Field {
    pub fn at(self, index: usize) -> std::ops::Range<usize> {
        self.offset + index * self.width..self.offset + (index + 1) * self.width
    }

    fn write<T: Copy + Into<u64>>(self, bytes: &mut [u8; 128], values: &[T]) {
        for (index, &value) in values.iter().enumerate() {
            bytes[self.at(index)].copy_from_slice(&value.into().to_le_bytes()[..self.width]);
        }
    }
}

/// The arguments of `cuTensorMapEncodeTiled`. Arrays run innermost first; enums have the driver's numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TensorMap {
    /// `CUtensorMapDataType`: u8 0, u16 1, u32 2, s32 3, u64 4, s64 5, f16 6, f32 7, f64 8, bf16 9, f32 with
    /// flush-to-zero 10, 4 bits 13, and 4 or 6 bits that are padded in shared memory 14 and 15.
    pub data_type: u32,
    /// The device address of element 0.
    pub address: u64,
    /// The tensor's size in elements. Its length is the rank.
    pub dims: Vec<u64>,
    /// Strides in bytes, from dimension 1 on.
    pub strides: Vec<u64>,
    /// The size of the box that one copy moves, in elements.
    pub box_dims: Vec<u32>,
    /// The step between the elements that a copy takes.
    pub element_strides: Vec<u32>,
    /// `CUtensorMapInterleave`. Only 0, none, is simulated.
    pub interleave: u32,
    /// `CUtensorMapSwizzle`: none 0, 32 bytes 1, 64 bytes 2, 128 bytes 3, 128 bytes in units of 32 bytes 4.
    pub swizzle: u32,
    /// `CUtensorMapL2promotion`, 0 to 3.
    pub l2_promotion: u32,
    /// `CUtensorMapFloatOOBfill`: zero 0, NaN 1.
    pub oob_fill: u32,
}

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(Error::InvalidTensorMap(format!($($message)*)));
        }
    };
}

impl TensorMap {
    /// Checks the arguments as the driver does, and returns the bytes to pass to a simulated kernel.
    pub fn encode(&self) -> Result<[u8; 128]> {
        self.check()?;
        let mut bytes = [0; 128];
        ADDRESS.write(&mut bytes, &[self.address]);
        STRIDES.write(&mut bytes, &self.strides);
        DIMS.write(&mut bytes, &self.dims);
        BOX_DIMS.write(&mut bytes, &self.box_dims);
        ELEMENT_STRIDES.write(&mut bytes, &self.element_strides);
        RANK_LESS_ONE.write(&mut bytes, &[self.strides.len() as u64]);
        DATA_TYPE.write(&mut bytes, &[self.data_type]);
        SWIZZLE.write(&mut bytes, &[self.swizzle]);
        OOB_FILL.write(&mut bytes, &[self.oob_fill]);
        Ok(bytes)
    }

    /// The inverse of [`encode`](Self::encode), for bytes that a kernel may have edited or made.
    pub(crate) fn decode(bytes: &[u8; 128]) -> Result<TensorMap> {
        let one = |field: Field| from_le(&bytes[field.at(0)]);
        let rank = one(RANK_LESS_ONE) as usize + 1;
        let list = |field: Field, len: usize| (0..len.min(field.count)).map(move |i| from_le(&bytes[field.at(i)]));
        let map = TensorMap {
            data_type: one(DATA_TYPE) as u32,
            address: one(ADDRESS),
            dims: list(DIMS, rank).map(|dim| if dim == 0 { 1 << 32 } else { dim }).collect(),
            strides: list(STRIDES, rank - 1).collect(),
            box_dims: list(BOX_DIMS, rank).map(|size| size as u32).collect(),
            element_strides: list(ELEMENT_STRIDES, rank).map(|step| step as u32).collect(),
            interleave: one(INTERLEAVE) as u32,
            swizzle: one(SWIZZLE) as u32,
            l2_promotion: 0,
            oob_fill: one(OOB_FILL) as u32,
        };
        map.check().map(|()| map)
    }

    pub(crate) fn element_bits(&self) -> u32 {
        match self.data_type {
            PACKED_4_BITS | PADDED_4_BITS => 4,
            PADDED_6_BITS => 6,
            0 => 8,
            1 | 6 | 9 => 16,
            4 | 5 | 8 => 64,
            _ => 32,
        }
    }

    /// Whether each 16 elements take 16 bytes of shared memory although they are narrower than a byte.
    pub(crate) fn is_padded(&self) -> bool {
        matches!(self.data_type, PADDED_4_BITS | PADDED_6_BITS)
    }

    pub(crate) fn swizzle_mode(&self) -> Swizzle {
        if self.swizzle == 4 { Swizzle::WIDE_UNITS } else { Swizzle::of_width(16 << self.swizzle) }
    }

    fn check(&self) -> Result<()> {
        let rank = self.dims.len();
        require!((1..=5).contains(&rank), "the rank is {rank}, not 1 to 5");
        require!(
            self.strides.len() == rank - 1 && self.box_dims.len() == rank && self.element_strides.len() == rank,
            "rank {rank} needs {} strides, {rank} box dimensions and {rank} element strides",
            rank - 1
        );
        let known = matches!(self.data_type, 0..=10 | PACKED_4_BITS..=PADDED_6_BITS);
        require!(known, "data type {} is not simulated; 0 to 10 and 13 to 15 are", self.data_type);
        require!(self.interleave == 0, "interleave {} is not simulated; 0 is", self.interleave);
        require!(self.swizzle <= 4, "swizzle {} is not simulated; 0 to 4 are", self.swizzle);
        require!(self.l2_promotion <= 3, "L2 promotion is {}, not 0 to 3", self.l2_promotion);
        require!(self.oob_fill <= 1, "the fill mode is {}, not 0 or 1", self.oob_fill);
        require!(self.oob_fill == 0 || (6..=10).contains(&self.data_type), "NaN fill needs a floating-point type");
        require!(self.address.is_multiple_of(16), "the address {:#x} is not a multiple of 16", self.address);
        for i in 0..rank {
            let (dim, size, step) = (self.dims[i], self.box_dims[i], self.element_strides[i]);
            require!((1..=1 << 32).contains(&dim), "dimension {i} is {dim}, not 1 to 2^32");
            require!((1..=256).contains(&size), "box dimension {i} is {size}, not 1 to 256");
            require!((1..=8).contains(&step), "element stride {i} is {step}, not 1 to 8");
        }
        // Strides come in any order, and rows may overlap.
        for (i, &stride) in self.strides.iter().enumerate() {
            require!(stride % 16 == 0 && stride < 1 << 40, "stride {i} is {stride}, not a multiple of 16 below 2^40");
        }
        if self.is_padded() {
            return self.check_padded();
        }
        let (length, bits) = (self.dims[0], self.box_dims[0] * self.element_bits());
        require!(
            self.data_type != PACKED_4_BITS || length % 2 == 0,
            "a row has {length} values of 4 bits, an odd number"
        );
        let row = f64::from(bits) / 8.0;
        require!(bits.is_multiple_of(128), "a box row has {row} bytes, not a multiple of 16");
        let fits = self.swizzle == 0 || bits / 8 <= self.swizzle_mode().width;
        require!(fits, "a box row has {row} bytes, more than the swizzle");
        Ok(())
    }

    fn check_padded(&self) -> Result<()> {
        let (length, row) = (self.dims[0], self.box_dims[0]);
        require!(row == PADDED_ROW, "a box row has {row} padded values, not {PADDED_ROW}");
        require!(
            length % u64::from(PADDED_ROW) == 0,
            "a row has {length} padded values, not a multiple of {PADDED_ROW}"
        );
        let aligned = self.strides.iter().chain([&self.address]).all(|bytes| bytes % 32 == 0);
        require!(aligned, "padded values need an address and strides that are multiples of 32");
        require!(!matches!(self.swizzle, 1 | 2), "padded values take no swizzle of 32 or 64 bytes");
        Ok(())
    }
}
