//! Host conversions of activation scales between their memory layouts. None of them changes a value.

use crate::error::ensure;
use crate::{DType, HostTensor, Result, ScaleLayout};

/// The byte of 2⁰, which fills the unused bytes of a packed word.
const ONE: u32 = 127;

impl ScaleLayout {
    /// The element type of the stored tensor.
    pub const fn dtype(self) -> DType {
        if matches!(self, ScaleLayout::PackedUe8m0) { DType::I32 } else { DType::F32 }
    }

    /// The row-major shape in which `rows` × `groups` scales lie, padding included.
    pub const fn stored_shape(self, rows: usize, groups: usize) -> [usize; 2] {
        match self {
            ScaleLayout::RowMajor => [rows, groups],
            ScaleLayout::ColumnMajor => [groups, rows.next_multiple_of(4)],
            ScaleLayout::PackedUe8m0 => [groups.div_ceil(4), rows.next_multiple_of(4)],
        }
    }

    /// Lays out `[..., M, S]` scales. Leading axes, as of a grouped GEMM, stay outside.
    ///
    /// The packed layout refuses a scale that is not a power of two, which it would corrupt.
    pub fn store(self, scales: &HostTensor) -> Result<HostTensor> {
        ensure!(scales.dtype().is_float() && scales.shape().len() >= 2, "{scales:?} is not a matrix of scales");
        let (leading, matrix) = scales.shape().split_at(scales.shape().len() - 2);
        let (rows, groups, values) = (matrix[0], matrix[1], scales.to_f32());
        if let Some(scale) =
            values.iter().find(|&&scale| self == ScaleLayout::PackedUe8m0 && DType::E8m0.round(scale) != scale)
        {
            return Err(crate::Error::Invalid(format!("the {self} layout holds only powers of two, not {scale}")));
        }
        let [lines, width] = self.stored_shape(rows, groups);
        let element = |at: usize| {
            let (matrix, line, col) = (at / (lines * width), at / width % lines, at % width);
            let scale =
                |row, group| (row < rows && group < groups).then(|| values[(matrix * rows + row) * groups + group]);
            match self {
                ScaleLayout::RowMajor => values[at].to_bits(),
                ScaleLayout::ColumnMajor => scale(col, line).map_or(0, f32::to_bits),
                ScaleLayout::PackedUe8m0 => (0..4).fold(0, |word, byte| {
                    word | scale(col, 4 * line + byte).map_or(ONE, |scale| DType::E8m0.encode(scale)) << (8 * byte)
                }),
            }
        };
        let shape = [leading, &[lines, width]].concat();
        HostTensor::from_bits(self.dtype(), &shape, (0..shape.iter().product()).map(element))
    }

    /// The f32 `[..., rows, groups]` scales that `stored` holds: the inverse of [`ScaleLayout::store`]. Padding is
    /// ignored. A tensor of another layout's type or shape is refused.
    pub fn load(self, stored: &HostTensor, rows: usize, groups: usize) -> Result<HostTensor> {
        let (dtype, [lines, width]) = (self.dtype(), self.stored_shape(rows, groups));
        ensure!(
            stored.dtype() == dtype && stored.shape().ends_with(&[lines, width]),
            "{rows} x {groups} scales in the {self} layout are {dtype} [{lines}, {width}], not {stored:?}"
        );
        let element = |at: usize| {
            let (start, row, group) = (at / (rows * groups) * lines * width, at / groups % rows, at % groups);
            match self {
                ScaleLayout::RowMajor => stored.bits_at(at),
                ScaleLayout::ColumnMajor => stored.bits_at(start + group * width + row),
                ScaleLayout::PackedUe8m0 => {
                    DType::E8m0.decode(stored.bits_at(start + group / 4 * width + row) >> (group % 4 * 8)).to_bits()
                }
            }
        };
        let shape = [&stored.shape()[..stored.shape().len() - 2], &[rows, groups]].concat();
        HostTensor::from_bits(DType::F32, &shape, (0..shape.iter().product()).map(element))
    }
}
