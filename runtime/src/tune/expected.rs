//! Compares a candidate's output with the right answer, element by element.

use bittile_formats::{DType, in_pool};
use rayon::prelude::*;

use crate::{Error, Result, Stream, Tensor};

/// The most of an output that is on the host at once.
const CHUNK_BYTES: usize = 32 << 20;

/// The right values of an output.
///
/// An element passes if it is off by at most `tolerance * (|expected| + rms)`, where `rms` is over all expected values.
#[derive(Clone, Debug)]
pub struct Expected {
    values: Vec<f32>,
    cols: usize,
    rms: f32,
    pub(super) tolerance: Option<f32>,
}

impl Expected {
    /// Row-major `values` in rows of `cols`. If the output has more rows, these repeat, so that a large input made of
    /// a few repeated rows needs only a small reference.
    pub fn new(values: impl IntoIterator<Item = impl Into<f64>>, cols: usize) -> Result<Self> {
        let values: Vec<f32> = values.into_iter().map(|value| value.into() as f32).collect();
        if !values.len().is_multiple_of(cols) {
            return Err(Error::invalid(format!("{} expected values are not whole rows of {cols}", values.len())));
        }
        let squares: f64 = values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2)).sum();
        Ok(Self { rms: (squares / values.len().max(1) as f64).sqrt() as f32, values, cols, tolerance: None })
    }

    /// Replaces the default, which is 0 for integers, 0.03 for floats of 16 bits or more, and one step for narrower ones.
    #[must_use]
    pub fn tolerance(self, tolerance: f32) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Describes the first wrong element of `output`, if there is one.
    pub fn mismatch(&self, stream: &Stream, output: &Tensor) -> Result<Option<String>> {
        if output.is_empty() {
            return Ok(None);
        }
        let (dtype, [rows, cols], period) = (output.dtype(), output.shape(), self.values.len() / self.cols.max(1));
        if cols != self.cols || period == 0 {
            return Err(Error::invalid(format!(
                "{period} x {} expected values do not fit a {rows} x {cols} output",
                self.cols
            )));
        }
        let (decoder, tolerance) = (Decoder::new(dtype), self.tolerance.unwrap_or(default_tolerance(dtype)));
        let step = (CHUNK_BYTES / output.row_bytes()).max(1);
        for first in (0..rows).step_by(step) {
            let bytes = output.slice_rows(first..rows.min(first + step))?.to_bytes(stream)?;
            let wrong = in_pool(|| {
                bytes.par_chunks(output.row_bytes()).enumerate().find_map_first(|(row, bytes)| {
                    let row = first + row;
                    self.values[row % period * cols..][..cols].iter().enumerate().find_map(|(col, &expected)| {
                        let actual = decoder.element(bytes, col);
                        let close = expected.is_finite()
                            && (actual - expected).abs() <= tolerance * (expected.abs() + self.rms);
                        let same = actual == expected || actual.is_nan() && expected.is_nan();
                        (!close && !same).then(|| format!("row {row}, column {col} is {actual}, not {expected}"))
                    })
                })
            });
            if wrong.is_some() {
                return Ok(wrong);
            }
        }
        Ok(None)
    }
}

/// Wide enough for the worst of millions of sums of bf16 products, and far below what one lost step of K does.
fn default_tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F32 | DType::F16 | DType::Bf16 => 0.03,
        DType::E4m3 => 0.125,
        DType::E5m2 => 0.25,
        DType::E2m1 => 0.5,
        _ => 0.0,
    }
}

/// Outputs reach a hundred million elements, so narrow types are decoded through a table.
struct Decoder {
    dtype: DType,
    bits: u32,
    table: Vec<f32>,
}

impl Decoder {
    fn new(dtype: DType) -> Self {
        let codes = if dtype.bits() < 32 { 1 << dtype.bits() } else { 0 };
        Self { dtype, bits: dtype.bits(), table: (0..codes).map(|code| dtype.decode(code)).collect() }
    }

    fn element(&self, row: &[u8], col: usize) -> f32 {
        match self.bits {
            4 => self.table[usize::from(row[col / 2] >> (col % 2 * 4) & 15)],
            8 => self.table[usize::from(row[col])],
            16 => self.table[usize::from(u16::from_le_bytes(row.as_chunks().0[col]))],
            _ => self.dtype.decode(u32::from_le_bytes(row.as_chunks().0[col])),
        }
    }
}
