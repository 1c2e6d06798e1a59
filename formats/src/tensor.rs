//! A dense, row-major, little-endian tensor in host memory or in a mapped file.

use std::fmt;

use bytes::Bytes;

use crate::error::ensure;
use crate::{DType, Result};

/// A row-major tensor on the host. Cloning shares the data.
#[derive(Clone, PartialEq, Eq)]
pub struct HostTensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Bytes,
}

impl HostTensor {
    /// A tensor of the given little-endian bytes. 4-bit elements are packed densely, the even one in the low nibble.
    pub fn new(dtype: DType, shape: &[usize], data: Vec<u8>) -> Result<Self> {
        Self::from_shared(dtype, shape, data.into())
    }

    pub(crate) fn from_shared(dtype: DType, shape: &[usize], data: Bytes) -> Result<Self> {
        let bits = shape.iter().try_fold(dtype.bits() as usize, |bits, &extent| bits.checked_mul(extent));
        ensure!(
            bits.map(|bits| bits.div_ceil(8)) == Some(data.len()),
            "{} bytes do not make a tensor of {dtype} {shape:?}",
            data.len()
        );
        Ok(HostTensor { dtype, shape: shape.to_vec(), data })
    }

    /// `values`, each rounded to `dtype` as [`DType::encode`] rounds.
    pub fn from_f32(dtype: DType, shape: &[usize], values: &[f32]) -> Result<Self> {
        Self::from_bits(dtype, shape, values.iter().map(|&value| dtype.encode(value)))
    }

    /// An `I32` tensor.
    pub fn from_i32(shape: &[usize], values: &[i32]) -> Result<Self> {
        Self::from_bits(DType::I32, shape, values.iter().map(|&value| value as u32))
    }

    /// A tensor from the bits of each element.
    pub(crate) fn from_bits(dtype: DType, shape: &[usize], bits: impl ExactSizeIterator<Item = u32>) -> Result<Self> {
        let count = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent));
        ensure!(count == Some(bits.len()), "{} values do not make a tensor of shape {shape:?}", bits.len());
        let mut data = vec![0; dtype.bytes_for(bits.len())];
        match dtype.bits() {
            4 => bits.enumerate().for_each(|(i, bits)| data[i / 2] |= (bits as u8) << (i % 2 * 4)),
            8 => data.iter_mut().zip(bits).for_each(|(out, bits)| *out = bits as u8),
            16 => {
                data.as_chunks_mut().0.iter_mut().zip(bits).for_each(|(out, bits)| *out = (bits as u16).to_le_bytes())
            }
            _ => data.as_chunks_mut().0.iter_mut().zip(bits).for_each(|(out, bits)| *out = bits.to_le_bytes()),
        }
        Self::new(dtype, shape, data)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.data
    }

    pub(crate) fn shared_bytes(&self) -> Bytes {
        self.data.clone()
    }

    /// The bits of element `index`.
    #[inline]
    pub(crate) fn bits_at(&self, index: usize) -> u32 {
        match self.dtype.bits() {
            4 => u32::from(self.data[index / 2] >> (index % 2 * 4) & 0xF),
            8 => u32::from(self.data[index]),
            16 => u32::from(u16::from_le_bytes(self.data.as_chunks().0[index])),
            _ => u32::from_le_bytes(self.data.as_chunks().0[index]),
        }
    }

    /// The values. Exact, except for large `I32`.
    pub fn to_f32(&self) -> Vec<f32> {
        (0..self.len()).map(|index| self.dtype.decode(self.bits_at(index))).collect()
    }

    /// The values, exactly.
    pub fn to_f64(&self) -> Vec<f64> {
        (0..self.len()).map(|index| self.value_at(index)).collect()
    }

    #[inline]
    pub(crate) fn value_at(&self, index: usize) -> f64 {
        match self.dtype {
            DType::I32 => f64::from(self.bits_at(index) as i32),
            dtype => f64::from(dtype.decode(self.bits_at(index))),
        }
    }

    /// The values of an integer tensor.
    pub fn to_i32(&self) -> Result<Vec<i32>> {
        ensure!(!self.dtype.is_float(), "expected integers, but the tensor is {}", self.dtype);
        if self.dtype == DType::I32 {
            return Ok(self.data.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect());
        }
        Ok(self.to_f64().into_iter().map(|value| value as i32).collect())
    }

    /// The values rounded to `dtype`.
    pub fn cast(&self, dtype: DType) -> HostTensor {
        if dtype == self.dtype {
            return self.clone();
        }
        Self::from_f32(dtype, &self.shape, &self.to_f32()).expect("the shape is unchanged")
    }

    /// One index of the leading axis, such as one expert of a stack.
    pub fn index(&self, index: usize) -> Result<HostTensor> {
        ensure!(self.shape.first().is_some_and(|&extent| index < extent), "{self:?} has no index {index}");
        let (shape, len) = (&self.shape[1..], self.len() / self.shape[0]);
        if !(len * self.dtype.bits() as usize).is_multiple_of(8) {
            return Self::from_bits(self.dtype, shape, (index * len..(index + 1) * len).map(|at| self.bits_at(at)));
        }
        let bytes = self.dtype.bytes_for(len);
        Self::from_shared(self.dtype, shape, self.data.slice(index * bytes..(index + 1) * bytes))
    }

    /// The same elements in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<HostTensor> {
        let reshaped = Self::from_shared(self.dtype, shape, self.data.clone())?;
        ensure!(reshaped.len() == self.len(), "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(reshaped)
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostTensor({} {:?})", self.dtype, self.shape)
    }
}
