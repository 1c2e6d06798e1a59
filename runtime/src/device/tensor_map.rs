//! Descriptors for the tensor memory accelerator of sm_90 and later. Encoding one does not allocate on a GPU.

use super::{Device, Tensor};
use crate::{Error, Result};

const MAX_RANK: usize = 5;

/// An encoded `CUtensorMap`, to be passed to a kernel by value. It holds an address, and does not keep the memory alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(128))]
pub struct TensorMap(pub(crate) [u8; 128]);

impl TensorMap {
    /// Encodes `spec` for `device`. The bytes mean nothing to another kind of device.
    pub fn encode(device: &Device, spec: &TensorMapSpec) -> Result<Self> {
        let super::Version { major, minor } = device.info().compute_capability;
        if crate::Target::new(major, minor)?.architecture().best_copy < crate::planning::Engine::Tma {
            return Err(Error::Unsupported { what: "tensor maps need a GPU of sm_90 or later" });
        }
        device.backend().encode_tensor_map(spec)
    }

    /// The opaque bytes.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }
}

/// How a tile's 16-byte chunks are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swizzle {
    /// Not at all.
    None = 0,
    /// Within rows of 32 bytes.
    Bytes32 = 1,
    /// Within rows of 64 bytes.
    Bytes64 = 2,
    /// Within rows of 128 bytes.
    Bytes128 = 3,
}

/// The arguments of `cuTensorMapEncodeTiled`. Arrays run innermost first, and enums have the driver's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorMapSpec {
    /// `CUtensorMapDataType`.
    pub element: u32,
    pub(crate) address: u64,
    pub(crate) rank: usize,
    pub(crate) dims: [u64; MAX_RANK],
    pub(crate) strides: [u64; MAX_RANK],
    pub(crate) tile: [u32; MAX_RANK],
    /// The step between the elements that a copy takes. Starts as all ones.
    pub element_strides: [u32; MAX_RANK],
    /// `CUtensorMapInterleave`. Starts as none.
    pub interleave: u32,
    /// `CUtensorMapSwizzle`. Starts as none.
    pub swizzle: u32,
    /// `CUtensorMapL2promotion`. Starts as 128 bytes.
    pub l2_promotion: u32,
    /// `CUtensorMapFloatOOBfill`. Starts as zeros.
    pub fill: u32,
}

impl TensorMapSpec {
    /// A tensor of `dims` elements, copied `tile` elements at a time. `strides` are in bytes, from dimension 1 on.
    pub fn new(element: u32, address: u64, dims: &[u64], strides: &[u64], tile: &[u32]) -> Result<Self> {
        let rank = dims.len();
        if !(1..=MAX_RANK).contains(&rank) || strides.len() != rank - 1 || tile.len() != rank {
            return Err(Error::invalid(format!(
                "a tensor map needs 1 to {MAX_RANK} dimensions, one stride fewer and as many tile sizes, \
                 not {rank}, {} and {}",
                strides.len(),
                tile.len()
            )));
        }
        Ok(Self {
            element,
            address,
            rank,
            dims: padded(dims),
            strides: padded(strides),
            tile: padded(tile),
            element_strides: [1; MAX_RANK],
            interleave: 0,
            swizzle: Swizzle::None as u32,
            l2_promotion: 2,
            fill: 0,
        })
    }

    /// Tiles of `[rows, cols]` elements of a tensor, with zeros beyond its edges. 4-bit elements move as whole bytes,
    /// so the kernel's column coordinate counts pairs.
    pub fn tiles(tensor: &Tensor, [rows, cols]: [u32; 2], swizzle: Swizzle) -> Result<Self> {
        let dtype = tensor.dtype();
        let (address, pitch) = (tensor.address(), tensor.row_stride_bytes() as u64);
        if !address.is_multiple_of(16) || !pitch.is_multiple_of(16) {
            return Err(Error::invalid(format!(
                "a tensor map needs an address and a row stride that are multiples of 16 bytes, \
                 not {address:#x} and {pitch}"
            )));
        }
        // A copy only moves bits, so the unsigned type of the right width serves for all: u8 is 0, u16 1 and u32 2.
        let unit = dtype.bytes_for(1);
        let units = |elements| dtype.bytes_for(elements) / unit;
        let dims = [units(tensor.cols()) as u64, tensor.rows() as u64];
        let spec = Self::new(unit.ilog2(), address, &dims, &[pitch], &[units(cols as usize) as u32, rows])?;
        Ok(Self { swizzle: swizzle as u32, ..spec })
    }
}

fn padded<T: Copy + Default>(values: &[T]) -> [T; MAX_RANK] {
    std::array::from_fn(|i| values.get(i).copied().unwrap_or_default())
}
