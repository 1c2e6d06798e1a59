//! Row-major matrices in device memory, and views of them.
//!
//! Rows start on byte boundaries. Two 4-bit elements share a byte, the even one in the low half, and an odd row ends
//! with four bits of padding. Host bytes are `rows` runs of [`Tensor::row_bytes`].

use std::ops::{Bound, Range, RangeBounds};

use bittile_formats::{DType, HostTensor};

use super::{Buffer, Device, Stream};
use crate::backend::Rows;
use crate::{Error, Result};

/// A matrix on a device. Clones and views share its memory. It may have no rows or no columns.
#[derive(Clone, Debug)]
pub struct Tensor {
    buffer: Buffer,
    byte_offset: usize,
    dtype: DType,
    rows: usize,
    cols: usize,
    row_stride: usize,
}

impl Tensor {
    /// Allocates a dense matrix with undefined contents.
    pub fn new(device: &Device, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        Self::dense(dtype, shape, |len| Buffer::new(device, len))
    }

    /// Allocates a dense matrix with all bits zero.
    pub fn zeros(device: &Device, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        Self::dense(dtype, shape, |len| Buffer::zeros(device, len))
    }

    /// Allocates a copy of dense little-endian host data.
    pub fn from_bytes(device: &Device, dtype: DType, shape: [usize; 2], bytes: &[u8]) -> Result<Self> {
        Self::dense(dtype, shape, |len| {
            expect_host_len(dtype, shape, len, bytes.len())?;
            Buffer::from_bytes(device, bytes)
        })
    }

    /// Allocates a copy of a host tensor. Its last axis gives the columns, and all others together the rows.
    pub fn from_host(device: &Device, host: &HostTensor) -> Result<Self> {
        let (dtype, (&cols, outer)) = (host.dtype(), host.shape().split_last().unwrap_or((&1, &[])));
        let rows = outer.iter().product();
        if cols.is_multiple_of(per_byte(dtype)) {
            return Self::from_bytes(device, dtype, [rows, cols], host.bytes());
        }
        let padded: Vec<f32> = host.to_f32().chunks(cols).flat_map(|row| row.iter().copied().chain([0.0])).collect();
        Self::from_bytes(device, dtype, [rows, cols], HostTensor::from_f32(dtype, &[rows, cols + 1], &padded)?.bytes())
    }

    /// Allocates a matrix of row-major `values`, each rounded to `dtype`.
    pub fn from_f32(device: &Device, dtype: DType, shape: [usize; 2], values: &[f32]) -> Result<Self> {
        Self::from_host(device, &HostTensor::from_f32(dtype, &shape, values)?)
    }

    /// Views part of a buffer. `row_stride` is in elements.
    pub fn from_buffer(
        buffer: Buffer,
        byte_offset: usize,
        dtype: DType,
        shape @ [rows, cols]: [usize; 2],
        row_stride: usize,
    ) -> Result<Self> {
        buffer.expect_inside(byte_offset, span(dtype, shape, row_stride)?)?;
        let address = buffer.address().wrapping_add(byte_offset as u64);
        if !address.is_multiple_of(dtype.bytes_for(1) as u64) {
            return Err(Error::invalid(format!("the address {address:#x} is not aligned for {dtype} elements")));
        }
        Ok(Self { buffer, byte_offset, dtype, rows, cols, row_stride })
    }

    /// Views a matrix that the caller owns. `row_stride` is in elements.
    ///
    /// # Safety
    /// As for [`Buffer::adopt`], from the first element to the last.
    pub unsafe fn adopt(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: [usize; 2],
        row_stride: usize,
    ) -> Result<Self> {
        let len = span(dtype, shape, row_stride)?;
        // SAFETY: the caller vouches for the memory.
        Self::from_buffer(unsafe { Buffer::adopt(device, address, len) }, 0, dtype, shape, row_stride)
    }

    fn dense(dtype: DType, shape: [usize; 2], allocate: impl FnOnce(usize) -> Result<Buffer>) -> Result<Self> {
        let row_stride = shape[1].checked_next_multiple_of(per_byte(dtype)).ok_or_else(|| too_large(dtype, shape))?;
        Self::from_buffer(allocate(span(dtype, shape, row_stride)?)?, 0, dtype, shape, row_stride)
    }

    /// The device that holds the matrix.
    pub fn device(&self) -> &Device {
        self.buffer.device()
    }

    /// The buffer that this is a view of.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Where the first element lies in [`buffer`](Self::buffer).
    pub fn byte_offset(&self) -> usize {
        self.byte_offset
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.buffer.address() + self.byte_offset as u64
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// Elements from the start of one row to the start of the next.
    pub fn row_stride(&self) -> usize {
        self.row_stride
    }

    /// Bytes from the start of one row to the start of the next.
    pub fn row_stride_bytes(&self) -> usize {
        self.dtype.bytes_for(self.row_stride)
    }

    /// The bytes that one row's elements take.
    pub fn row_bytes(&self) -> usize {
        self.dtype.bytes_for(self.cols)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.cols == 0
    }

    /// Whether there are no gaps between the rows.
    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.row_stride_bytes() == self.row_bytes()
    }

    /// A view of some rows.
    pub fn slice_rows(&self, rows: impl RangeBounds<usize>) -> Result<Self> {
        let rows = resolve(rows, self.rows, "rows")?;
        Ok(self.view(rows.start.saturating_mul(self.row_stride_bytes()), [rows.len(), self.cols]))
    }

    /// A view of some columns. It may not split a byte between 4-bit elements.
    pub fn slice_cols(&self, cols: impl RangeBounds<usize>) -> Result<Self> {
        let cols = resolve(cols, self.cols, "columns")?;
        let splits_a_byte = |edge: usize| edge != self.cols && !edge.is_multiple_of(per_byte(self.dtype));
        if splits_a_byte(cols.start) || splits_a_byte(cols.end) {
            return Err(Error::invalid(format!("columns {cols:?} split a byte of {} elements", self.dtype)));
        }
        Ok(self.view(self.dtype.bytes_for(cols.start), [self.rows, cols.len()]))
    }

    /// An empty view stays where its parent starts, since its own start could lie beyond the buffer.
    fn view(&self, skipped_bytes: usize, [rows, cols]: [usize; 2]) -> Self {
        let skipped_bytes = if rows == 0 || cols == 0 { 0 } else { skipped_bytes };
        Self { byte_offset: self.byte_offset + skipped_bytes, rows, cols, ..self.clone() }
    }

    /// Overwrites the elements with dense host data, after the stream's earlier work, and waits for it.
    pub fn upload(&self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        expect_host_len(self.dtype, self.shape(), self.rows * self.row_bytes(), bytes.len())?;
        stream.upload(self.runs(stream)?, bytes)
    }

    /// Reads the elements as dense bytes, after the stream's earlier work.
    pub fn to_bytes(&self, stream: &Stream) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.rows * self.row_bytes()];
        stream.download(self.runs(stream)?, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads the matrix, after the stream's earlier work.
    pub fn to_host(&self, stream: &Stream) -> Result<HostTensor> {
        let padded_cols = self.cols.next_multiple_of(per_byte(self.dtype));
        let padded = HostTensor::new(self.dtype, &[self.rows, padded_cols], self.to_bytes(stream)?)?;
        if padded_cols == self.cols {
            return Ok(padded);
        }
        let values: Vec<f32> = padded.to_f32().chunks(padded_cols).flat_map(|row| &row[..self.cols]).copied().collect();
        Ok(HostTensor::from_f32(self.dtype, &self.shape(), &values)?)
    }

    /// Reads the elements as row-major values, after the stream's earlier work. Exact but for `i32` above 2^24.
    pub fn to_f32(&self, stream: &Stream) -> Result<Vec<f32>> {
        Ok(self.to_host(stream)?.to_f32())
    }

    fn runs(&self, stream: &Stream) -> Result<Rows> {
        stream.device().expect_same(self.device(), "tensor")?;
        Ok(if self.is_contiguous() {
            Rows::dense(self.address(), self.rows * self.row_bytes())
        } else {
            Rows { address: self.address(), row_bytes: self.row_bytes(), pitch: self.row_stride_bytes() }
        })
    }
}

fn per_byte(dtype: DType) -> usize {
    (8 / dtype.bits() as usize).max(1)
}

/// The bytes from a matrix's first element to its last.
fn span(dtype: DType, shape @ [rows, cols]: [usize; 2], row_stride: usize) -> Result<usize> {
    if rows > 1 && row_stride < cols {
        return Err(Error::invalid(format!("a row stride of {row_stride} is less than the {cols} columns")));
    }
    if rows > 1 && !row_stride.is_multiple_of(per_byte(dtype)) {
        return Err(Error::invalid(format!("a row stride of {row_stride} {dtype} elements is not whole bytes")));
    }
    // Bounding the bits of whole rows keeps every later product of these numbers from overflowing.
    let elements = rows.max(1).checked_mul(row_stride.max(cols));
    elements.and_then(|count| count.checked_mul(dtype.bits() as usize)).ok_or_else(|| too_large(dtype, shape))?;
    Ok(if rows == 0 || cols == 0 { 0 } else { dtype.bytes_for((rows - 1) * row_stride + cols) })
}

fn too_large(dtype: DType, [rows, cols]: [usize; 2]) -> Error {
    Error::invalid(format!("a {rows} x {cols} matrix of {dtype} is larger than any memory"))
}

fn expect_host_len(dtype: DType, [rows, cols]: [usize; 2], needed: usize, given: usize) -> Result<()> {
    if needed == given {
        return Ok(());
    }
    Err(Error::invalid(format!("a {rows} x {cols} matrix of {dtype} needs {needed} bytes, but {given} were given")))
}

fn resolve(range: impl RangeBounds<usize>, len: usize, what: &str) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::invalid(format!("{what} {start}..{end} are not among the tensor's {len}")));
    }
    Ok(start..end)
}
