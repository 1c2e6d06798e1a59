//! Lays matrices out in a workspace. The same walk gives its size and, at a launch, the views into it.

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::{Buffer, QuantizedTensor, Result, Tensor};
use bittile_formats::DType;

/// Each part starts on a multiple of this, so that whole sectors are written.
const ALIGN: usize = 256;

/// The end of what has been laid out. A copy lays other parts over those that the original adds later.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arena {
    pub end: usize,
}

/// One matrix in a workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    offset: usize,
    spec: MatrixSpec,
    rows: usize,
}

impl Arena {
    pub fn matrix(&mut self, spec: MatrixSpec, rows: usize) -> Region {
        Region { offset: self.take(rows * stride_bytes(spec)), spec, rows }
    }

    /// The offset for [`QuantizedTensor::in_buffer`].
    pub fn activations(&mut self, spec: ActivationsSpec, rows: usize) -> usize {
        self.take(QuantizedTensor::bytes_needed(spec, rows))
    }

    /// Makes room for what a copy of this arena has laid out.
    pub fn cover(&mut self, other: Self) {
        self.end = self.end.max(other.end);
    }

    fn take(&mut self, bytes: usize) -> usize {
        let offset = self.end;
        self.end += bytes.next_multiple_of(ALIGN);
        offset
    }
}

impl Region {
    pub fn view(self, workspace: &Buffer) -> Result<Tensor> {
        let Self { offset, spec, rows } = self;
        let stride = stride_bytes(spec) / spec.dtype.bytes_for(1);
        Tensor::from_buffer(workspace.clone(), offset, spec.dtype, [rows, spec.cols as usize], stride)
    }
}

fn stride_bytes(spec: MatrixSpec) -> usize {
    spec.dtype.bytes_for(spec.cols as usize).next_multiple_of(spec.align as usize)
}

/// A matrix whose rows start on 16 bytes.
pub(crate) fn aligned(dtype: DType, cols: usize) -> MatrixSpec {
    MatrixSpec::new(dtype, cols as u32, 16)
}

/// A matrix whose rows follow each other directly.
pub(crate) fn contiguous(dtype: DType, cols: usize) -> MatrixSpec {
    MatrixSpec::new(dtype, cols as u32, dtype.bytes_for(cols) as u32)
}

/// A matrix of 32-bit elements that may lie anywhere.
pub(crate) fn loose(dtype: DType, cols: usize) -> MatrixSpec {
    MatrixSpec::new(dtype, cols as u32, 4)
}

/// Activations with no scales.
pub(crate) fn unscaled(values: MatrixSpec) -> ActivationsSpec {
    ActivationsSpec::new(values, None, false, false)
}
