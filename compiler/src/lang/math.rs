//! Functions of one float. All are computed in f32; those that say so use the GPU's approximations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use bittile_formats::DType;

use super::{Float, Tile};
use crate::ir::{Op, Unary};

impl<T: Float> Tile<T> {
    #[track_caller]
    fn unary(self, op: Unary) -> Self {
        let wide = self.cast::<f32>().value;
        Tile::<f32>::build(|t| t.pure(Op::Unary(op, wide), DType::F32, t.kernel.shape(wide))).cast()
    }

    /// The magnitude.
    #[track_caller]
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// The square root, correctly rounded.
    #[track_caller]
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// The nearest integer, ties to even.
    #[track_caller]
    pub fn round(self) -> Self {
        self.unary(Unary::RoundEven)
    }

    /// The largest integer that is not larger.
    #[track_caller]
    pub fn floor(self) -> Self {
        self.unary(Unary::Floor)
    }

    /// Approximately `1 / x`, with subnormals flushed to zero. The operator `/` is exact, and slower.
    #[track_caller]
    pub fn recip(self) -> Self {
        self.unary(Unary::Reciprocal)
    }

    /// Approximately `e` to this power.
    #[track_caller]
    pub fn exp(self) -> Self {
        (self.cast::<f32>() * LOG2_E).unary(Unary::Exp2).cast()
    }

    /// Approximately the natural logarithm.
    #[track_caller]
    pub fn ln(self) -> Self {
        (self.cast::<f32>().unary(Unary::Log2) * LN_2).cast()
    }
}

impl Tile<f32> {
    /// The bits of each element.
    #[track_caller]
    pub fn to_bits(self) -> Tile<i32> {
        Tile::build(|t| t.pure(Op::Bitcast(self.value), DType::I32, t.kernel.shape(self.value)))
    }

    /// The floats with the given bits.
    #[track_caller]
    pub fn from_bits(bits: Tile<i32>) -> Self {
        Self::build(|t| t.pure(Op::Bitcast(bits.value), DType::F32, t.kernel.shape(bits.value)))
    }
}

/// `1 / (1 + exp(-x))`.
#[track_caller]
pub fn sigmoid(x: Tile<f32>) -> Tile<f32> {
    ((-x).exp() + 1.0).recip()
}

/// `x * sigmoid(x)`.
#[track_caller]
pub fn silu(x: Tile<f32>) -> Tile<f32> {
    x * sigmoid(x)
}

/// `x` times the normal distribution function, which is approximated to within 1e-7.
#[track_caller]
pub fn gelu(x: Tile<f32>) -> Tile<f32> {
    // Abramowitz and Stegun's formula 7.1.26 for erfc.
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = (z * 0.327_591_1 + 1.0).recip();
    let series = t * (t * (t * (t * (t * 1.061_405_4 - 1.453_152) + 1.421_413_7) - 0.284_496_74) + 0.254_829_6);
    let tail = series * (-z * z).exp() * 0.5;
    x * x.lt(0.0).select(tail, 1.0 - tail)
}

/// The form of GELU that is defined through `tanh`.
#[track_caller]
pub fn gelu_tanh(x: Tile<f32>) -> Tile<f32> {
    x * sigmoid((x + x * x * x * 0.044_715) * (2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
}
