//! Ascend's `ACL_FORMAT_FRACTAL_NZ`, as a host layout.
//!
//! An R × C matrix is cut into tiles of 16 rows by 32 bytes, so a tile row has `C0` elements, and is padded with zeros
//! to whole tiles. The stored shape is `[ceil(C / C0), ceil(R / 16), 16, C0]`; leading axes, such as experts, stay
//! outside.

use crate::error::ensure;
use crate::{DType, Error, HostTensor, Result};

/// The geometry of one matrix.
struct Tiles {
    rows: usize,
    cols: usize,
    padded_rows: usize,
    width: usize,
}

impl Tiles {
    fn new(dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        if dtype.bits() > 16 {
            return Err(Error::Unsupported(format!("{dtype} in FRACTAL_NZ (view packed int4 as i4)")));
        }
        crate::QuantizedMatrix::check_shape(rows, cols)?;
        Ok(Tiles { rows, cols, padded_rows: rows.next_multiple_of(16), width: 256 / dtype.bits() as usize })
    }

    fn shape(&self) -> [usize; 4] {
        [self.cols.div_ceil(self.width), self.padded_rows / 16, 16, self.width]
    }

    fn len(&self) -> usize {
        self.shape().iter().product()
    }
}

impl HostTensor {
    /// A `[..., R, C]` tensor of 4-, 8- or 16-bit elements in Ascend's FRACTAL_NZ layout:
    /// `[..., ceil(C / C0), ceil(R / 16), 16, C0]`, where `C0` elements make 32 bytes, padded with zeros.
    pub fn to_fractal_nz(&self) -> Result<HostTensor> {
        let Some((leading, &[rows, cols])) = self.shape().split_last_chunk() else {
            return Err(Error::Invalid(format!("FRACTAL_NZ is for matrices, not {self:?}")));
        };
        let tiles = Tiles::new(self.dtype(), rows, cols)?;
        let len = tiles.len();
        let element = |at: usize| {
            let (matrix, line) = (at / len, at % len / tiles.width);
            let (row, col) = (line % tiles.padded_rows, line / tiles.padded_rows * tiles.width + at % tiles.width);
            if row < rows && col < cols { self.bits_at((matrix * rows + row) * cols + col) } else { 0 }
        };
        let count = leading.iter().product::<usize>() * len;
        HostTensor::from_bits(self.dtype(), &[leading, &tiles.shape()].concat(), (0..count).map(element))
    }

    /// The `[..., rows, cols]` tensor that a FRACTAL_NZ tensor holds: the inverse of [`HostTensor::to_fractal_nz`].
    pub fn from_fractal_nz(stored: &HostTensor, rows: usize, cols: usize) -> Result<HostTensor> {
        let tiles = Tiles::new(stored.dtype(), rows, cols)?;
        let expected = tiles.shape();
        ensure!(
            stored.shape().ends_with(&expected),
            "{rows} x {cols} in FRACTAL_NZ ends in {expected:?}, unlike {stored:?}"
        );
        let (leading, len) = (&stored.shape()[..stored.shape().len() - 4], tiles.len());
        let element = |at: usize| {
            let (matrix, row, col) = (at / (rows * cols), at / cols % tiles.rows, at % cols);
            stored
                .bits_at(matrix * len + (col / tiles.width * tiles.padded_rows + row) * tiles.width + col % tiles.width)
        };
        let count = leading.iter().product::<usize>() * rows * cols;
        HostTensor::from_bits(stored.dtype(), &[leading, &[rows, cols]].concat(), (0..count).map(element))
    }
}

impl crate::MatrixBuilder {
    /// Integer codes from one matrix as vllm-ascend holds it: transposed to K × N, two's complement, in FRACTAL_NZ.
    /// The tensor is `I8`, or `I4` for pairs packed along N. Take one expert of a stack with [`HostTensor::index`].
    pub fn fractal_nz_codes(self, stored: &HostTensor) -> Result<Self> {
        let (code, [n, k]) = (self.scheme.code, self.shape);
        self.scheme.validate()?;
        let fits = matches!((code, stored.dtype()), (crate::Code::Int { .. }, DType::I8 | DType::I4));
        ensure!(fits && stored.shape().len() == 4, "{stored:?} is not one matrix of {code} codes in FRACTAL_NZ");
        let values = HostTensor::from_fractal_nz(stored, k, n)?;
        let value = |at: usize| stored.dtype().decode(values.bits_at(at % k * n + at / k));
        let outside = (0..n * k).map(value).find(|&value| code.value(code.nearest(value)) != value);
        ensure!(outside.is_none(), "the value {} is not an {code} code", outside.unwrap_or_default());
        Ok(self.codes((0..n * k).map(|at| code.nearest(value(at))).collect()))
    }
}

impl crate::QuantizedMatrix {
    /// The integer codes in the form that [`MatrixBuilder::fractal_nz_codes`](crate::MatrixBuilder::fractal_nz_codes)
    /// takes: `I4` up to 4 bits, and `I8` above.
    pub fn fractal_nz_codes(&self) -> Result<HostTensor> {
        let (code, n, k) = (self.scheme().code, self.rows(), self.cols());
        let crate::Code::Int { bits } = code else {
            return Err(Error::Unsupported(format!("{code} in FRACTAL_NZ")));
        };
        let (codes, dtype) = (self.codes(0..n)?, if bits <= 4 { DType::I4 } else { DType::I8 });
        let transposed = (0..n * k).map(|at| dtype.encode(code.value(codes[at % n * k + at / n])));
        HostTensor::from_bits(dtype, &[k, n], transposed)?.to_fractal_nz()
    }
}
