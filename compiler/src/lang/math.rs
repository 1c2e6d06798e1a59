//! Functions of one float. All are computed in f32; those that say so use the GPU's approximations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, TAU};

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

    /// Approximately 2 to this power.
    #[track_caller]
    pub fn exp2(self) -> Self {
        self.unary(Unary::Exp2)
    }

    /// Approximately the logarithm to base 2.
    #[track_caller]
    pub fn log2(self) -> Self {
        self.unary(Unary::Log2)
    }

    /// Approximately `1 / sqrt(x)`.
    #[track_caller]
    pub fn rsqrt(self) -> Self {
        self.unary(Unary::Rsqrt)
    }

    /// The sine, to within about 1e-6 for angles of up to 2^24.
    #[track_caller]
    pub fn sin(self) -> Self {
        self.within_one_turn().unary(Unary::Sin).cast()
    }

    /// The cosine, as accurate as [`sin`](Self::sin).
    #[track_caller]
    pub fn cos(self) -> Self {
        self.within_one_turn().unary(Unary::Cos).cast()
    }

    /// The hyperbolic tangent, to within about 2e-6 of its size. The GPU's own instruction has only 11 bits.
    #[track_caller]
    pub fn tanh(self) -> Self {
        let x = self.cast::<f32>();
        let square = x * x;
        // Near zero the difference below would cancel, so Taylor's series takes over.
        let series = ((square * (62.0 / 2835.0) - 17.0 / 315.0) * square + 2.0 / 15.0) * square - 1.0 / 3.0;
        let far = ((x * (2.0 * LOG2_E)).exp2() + 1.0).recip() * -2.0 + 1.0;
        x.abs().lt(0.25).select(x * (series * square + 1.0), far).cast()
    }

    /// The bits of each element, with zeros above those of a 16-bit float.
    #[track_caller]
    pub fn to_bits(self) -> Tile<i32> {
        self.bitcast()
    }

    /// The GPU's sine loses accuracy as the angle grows, so whole turns come off first, in two parts.
    #[track_caller]
    fn within_one_turn(self) -> Tile<f32> {
        const REST_OF_TAU: f32 = (std::f64::consts::TAU - TAU as f64) as f32;
        let angle = self.cast::<f32>();
        let turns = (angle * TAU.recip()).round().value;
        Tile::build(|t| {
            [TAU, REST_OF_TAU].into_iter().fold(angle.value, |angle, part| {
                let part = t.float(-part, DType::F32);
                let terms = t.broadcast([turns, part, angle]);
                t.pure(Op::Fma(terms), DType::F32, t.kernel.shape(angle))
            })
        })
    }
}

impl Tile<f32> {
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
