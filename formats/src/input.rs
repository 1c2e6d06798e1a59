//! Input quantization on the host, by the exact f32 formulas of each [`Rounding`]. Kernels are tested against this.

use crate::error::ensure;
use crate::{DType, InputGranularity, InputScheme, Result, Rounding};

/// What a checkpoint stores about a layer's input. A field that the scheme does not use keeps its default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StaticInput {
    /// The scale of a static scheme. Default 1.
    pub scale: f32,
    /// The signed zero point of a static, asymmetric scheme. Default 0.
    pub zero: i32,
    /// The global scale of the NVFP4 rules, as stored: it divides under [`Rounding::Nvfp4`] and multiplies under
    /// [`Rounding::ModelOptNvfp4`]. Default 1.
    pub global: f32,
}

impl Default for StaticInput {
    fn default() -> Self {
        StaticInput { scale: 1.0, zero: 0, global: 1.0 }
    }
}

impl StaticInput {
    /// Refuses scales that are not positive and finite, and a zero point that `scheme` cannot have.
    pub fn validate(&self, scheme: &InputScheme) -> Result<()> {
        for (what, value) in [("scale", self.scale), ("global scale", self.global)] {
            ensure!(value.is_finite() && value > 0.0, "the input's {what} is {value}, but must be positive and finite");
        }
        let zero = self.zero as f32;
        let fits = if scheme.symmetric || scheme.dynamic { self.zero == 0 } else { scheme.dtype.round(zero) == zero };
        ensure!(fits, "an input quantized as {scheme} cannot have the zero point {zero}");
        Ok(())
    }
}

/// An M × K input after quantization. Scales and zero points are `[M, groups]`, row-major, whatever the granularity.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizedInput {
    /// How it was quantized.
    pub scheme: InputScheme,
    /// K.
    pub cols: usize,
    /// Scales in each row.
    pub groups: usize,
    /// The bits of each quantized value, one per byte. Integers are two's complement, in the type's own width.
    pub codes: Vec<u8>,
    /// The scales as a kernel stores them: `t` under the NVFP4 rules, and otherwise `s`.
    pub scales: Vec<f32>,
    /// `s`, with the global scale applied.
    pub effective_scales: Vec<f32>,
    /// The signed zero points; 0 if symmetric.
    pub zeros: Vec<i32>,
}

impl QuantizedInput {
    /// The values that enter the product: `(q - z) × s` in f32.
    pub fn dequantize(&self) -> Vec<f32> {
        let width = self.scheme.group_width(self.cols);
        let value = |(at, &code): (usize, &u8)| {
            let group = at / self.cols * self.groups + at % self.cols / width;
            (self.scheme.dtype.decode(code.into()) - self.zeros[group] as f32) * self.effective_scales[group]
        };
        self.codes.iter().enumerate().map(value).collect()
    }
}

/// The parameters of one group.
#[derive(Clone, Copy)]
struct Grid {
    stored: f32,
    scale: f32,
    zero: f32,
    /// Set where the rule multiplies by this instead of dividing by the scale.
    factor: Option<f32>,
}

impl Grid {
    fn dividing(scale: f32) -> Grid {
        Grid { stored: scale, scale, zero: 0.0, factor: None }
    }
}

fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

fn range<'a>(values: impl IntoIterator<Item = &'a f32>) -> (f32, f32) {
    values.into_iter().fold((f32::INFINITY, f32::NEG_INFINITY), |(min, max), &x| (min.min(x), max.max(x)))
}

fn or_tiny(scale: f32) -> f32 {
    if scale == 0.0 { Rounding::TINY_SCALE } else { scale }
}

impl InputScheme {
    /// Quantizes the row-major input `x`, whose rows have `cols` values.
    ///
    /// A group with a value that is not finite gets NaN as its scale. With one scale per tensor, such a row does not
    /// count towards that scale, and in fp8 the value's code is NaN instead.
    pub fn quantize(&self, x: &[f32], cols: usize, fixed: &StaticInput) -> Result<QuantizedInput> {
        self.validate()?;
        fixed.validate(self)?;
        ensure!(cols > 0 && x.len().is_multiple_of(cols), "{} values are not whole rows of {cols}", x.len());
        let finite_rows = x.chunks(cols).filter(|row| is_finite(row)).flatten();
        let whole = (self.granularity == InputGranularity::Tensor).then(|| self.grid(range(finite_rows), fixed));
        let codes_hold_nan = whole.is_some() && matches!(self.dtype, DType::E4m3 | DType::E5m2);
        let width = self.group_width(cols);
        let (mut codes, mut grids) = (Vec::with_capacity(x.len()), Vec::new());
        for group in x.chunks(cols).flat_map(|row| row.chunks(width)) {
            let mut grid = whole.unwrap_or_else(|| self.grid(range(group), fixed));
            if !codes_hold_nan && !is_finite(group) {
                grid = Grid::dividing(f32::NAN);
            }
            codes.extend(group.iter().map(|&x| self.code(if x.is_finite() { x } else { f32::NAN }, grid)));
            grids.push(grid);
        }
        Ok(QuantizedInput {
            scheme: *self,
            cols,
            groups: cols.div_ceil(width),
            codes,
            scales: grids.iter().map(|grid| grid.stored).collect(),
            effective_scales: grids.iter().map(|grid| grid.scale).collect(),
            zeros: grids.iter().map(|grid| grid.zero as i32).collect(),
        })
    }

    fn group_width(&self, cols: usize) -> usize {
        match self.granularity {
            InputGranularity::Group(size) => size as usize,
            InputGranularity::Tensor | InputGranularity::Token => cols,
        }
    }

    fn code(&self, x: f32, grid: Grid) -> u8 {
        let scaled = grid.factor.map_or(x / grid.scale, |factor| x * factor);
        let shifted = match self.rounding {
            _ if self.symmetric => scaled,
            Rounding::Vllm => scaled.round_ties_even() + grid.zero,
            _ => scaled + grid.zero,
        };
        self.dtype.encode(shifted) as u8
    }

    fn grid(&self, (min, max): (f32, f32), fixed: &StaticInput) -> Grid {
        let amax = max.max(-min).max(0.0);
        let hi = self.dtype.max_value();
        let lo = if self.dtype.is_float() { -hi } else { -hi - 1.0 };
        let global = fixed.global;
        match self.rounding {
            Rounding::Standard if !self.dynamic => Grid { zero: fixed.zero as f32, ..Grid::dividing(fixed.scale) },
            Rounding::Standard if self.symmetric => Grid::dividing(or_tiny(amax / ((hi - lo) / 2.0))),
            Rounding::Standard => {
                let (min, max) = (min.min(0.0), max.max(0.0));
                let scale = or_tiny((max - min) / (hi - lo));
                Grid { zero: self.dtype.round(lo - min / scale), ..Grid::dividing(scale) }
            }
            Rounding::Vllm if self.symmetric => {
                let factor = Some(hi / amax).filter(|factor| factor.is_finite()).unwrap_or(0.0);
                Grid { factor: Some(factor), ..Grid::dividing(amax / hi) }
            }
            Rounding::Vllm => {
                let (min, max) = if min < max { (min, max) } else { (min.min(0.0), max.max(0.0)) };
                let scale = or_tiny((max - min) / (hi - lo));
                Grid { zero: (lo - min / scale).round_ties_even(), ..Grid::dividing(scale) }
            }
            Rounding::DeepGemm | Rounding::DeepGemmUe8m0 => {
                let scale = self.rounding.scale_type().round(amax.max(1e-4) / hi);
                Grid { factor: Some(1.0 / scale), ..Grid::dividing(scale) }
            }
            Rounding::Mx | Rounding::MxFloor | Rounding::MxEven => {
                let exponent = (amax.abs().to_bits() + self.rounding.mx_carry(self.dtype)) >> 23;
                Grid::dividing(DType::E8m0.decode(exponent.saturating_sub((hi.to_bits() >> 23) - 127)))
            }
            Rounding::Nvfp4 => {
                let stored = Some(DType::E4m3.round(global * (amax / hi))).filter(|&t| t != 0.0).unwrap_or(0.125);
                Grid { stored, ..Grid::dividing(stored / global) }
            }
            Rounding::ModelOptNvfp4 => {
                let stored = if amax == 0.0 { 1.0 } else { DType::E4m3.round((amax / (hi * global)).max(1.0 / 512.0)) };
                Grid { stored, ..Grid::dividing(stored * global) }
            }
        }
    }
}
