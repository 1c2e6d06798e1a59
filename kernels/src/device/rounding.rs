//! The formulas of each [`Rounding`] on tiles. They give the host's bits, so no operation here may be reordered or
//! replaced by an approximation.

use bittile::lang::*;
use bittile_formats::{DType, InputScheme, Rounding};

/// The least and the greatest of some values. A symmetric scheme needs only the largest magnitude, which is `high`.
/// That is infinite if any value is not finite.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extremes {
    pub low: Tile<f32>,
    pub high: Tile<f32>,
}

impl Extremes {
    /// Of each run of `run` columns of `x`, among the elements that are `inside`. Those outside are zero.
    pub fn of_runs(x: Tile<f32>, inside: Tile<bool>, run: i32, scheme: InputScheme) -> Self {
        if scheme.symmetric {
            // As integers, magnitudes keep their order, and NaN comes after infinity.
            let high = (x.to_bits() & i32::MAX).max_runs(1, run).min(f32::INFINITY.to_bits().cast_signed());
            let high = Tile::from_bits(high);
            return Self { low: -high, high };
        }
        let x = is_finite(x).select(x, f32::INFINITY);
        let [low, high] = [f32::INFINITY, f32::NEG_INFINITY].map(|neutral| inside.select(x, neutral));
        Self { low: low.min_runs(1, run), high: high.max_runs(1, run) }
    }

    /// `scale`, or NaN where a value was not finite.
    pub fn mark(self, scale: Tile<f32>) -> Tile<f32> {
        self.high.lt(f32::INFINITY).select(scale, f32::NAN)
    }

    /// Leaves out the runs that are not finite, so that they do not move a scale which other rows share.
    pub fn of_finite_runs(self) -> Self {
        let finite = self.high.lt(f32::INFINITY);
        Self { low: finite.select(self.low, f32::INFINITY), high: finite.select(self.high, f32::NEG_INFINITY) }
    }
}

pub(crate) fn is_finite(x: Tile<f32>) -> Tile<bool> {
    x.abs().lt(f32::INFINITY)
}

/// What a layer stores about its input: the fields of a `StaticInput`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    scale: Scalar<f32>,
    zero: Scalar<f32>,
    global: Scalar<f32>,
}

impl Stored {
    /// Reads a row of scale, zero point and global scale.
    pub fn load(stored: Matrix<f32>, row: impl IntoTile<i32>) -> Self {
        let [scale, zero, global] = [0, 1, 2].map(|col| stored.get((row, col)));
        Self { scale, zero, global }
    }

    /// These where `holds`, and else the `other`.
    pub fn or(self, holds: Scalar<bool>, other: Self) -> Self {
        let pairs = [(self.scale, other.scale), (self.zero, other.zero), (self.global, other.global)];
        let [scale, zero, global] = pairs.map(|(own, other)| holds.select(own, other));
        Self { scale, zero, global }
    }

    /// What multiplies the group scales of the NVFP4 rules.
    pub fn global_factor(&self, rounding: Rounding) -> Scalar<f32> {
        if rounding == Rounding::Nvfp4 { 1.0 / self.global } else { self.global }
    }
}

/// The grid onto which each group of values is rounded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    scheme: InputScheme,
    /// The step, with any global scale applied.
    pub scale: Tile<f32>,
    /// The step without the global scale.
    pub local_scale: Tile<f32>,
    pub zero: Option<Tile<f32>>,
    /// Set where values are multiplied by this instead of divided by the scale.
    factor: Option<Tile<f32>>,
}

impl Grid {
    /// The grid of a static scheme.
    pub fn fixed(scheme: InputScheme, stored: Stored) -> Self {
        Self { zero: (!scheme.symmetric).then_some(stored.zero), ..Self::dividing(scheme, stored.scale) }
    }

    /// The grids of a dynamic scheme, one per element of `extremes`. The scale is NaN where a value was not finite.
    pub fn spanning(scheme: InputScheme, extremes: Extremes, stored: Stored) -> Self {
        let grid = Self::by_rule(scheme, extremes, stored);
        Self { scale: extremes.mark(grid.scale), local_scale: extremes.mark(grid.local_scale), ..grid }
    }

    fn by_rule(scheme: InputScheme, extremes: Extremes, Stored { global, .. }: Stored) -> Self {
        if !scheme.symmetric {
            return Self::asymmetric(scheme, extremes);
        }
        let (amax, [lo, hi]) = (extremes.high, limits(scheme.dtype));
        let dividing = |scale| Self::dividing(scheme, scale);
        let multiplying = |scale| Self { factor: Some(1.0 / scale), ..dividing(scale) };
        let e4m3 = |scale: Tile<f32>| scale.cast_to(DType::E4m3).cast::<f32>();
        match scheme.rounding {
            Rounding::Standard => dividing(or_else(amax / ((hi - lo) / 2.0), Rounding::TINY_SCALE)),
            Rounding::Vllm => {
                let factor = hi / amax;
                Self { factor: Some(factor.lt(f32::INFINITY).select(factor, 0.0)), ..dividing(amax / hi) }
            }
            Rounding::DeepGemm => multiplying(amax.max(1e-4) / hi),
            Rounding::DeepGemmUe8m0 => multiplying(power_of_two(((amax.max(1e-4) / hi).to_bits() + 0x7F_FFFF) >> 23)),
            // These rules divide, but the reciprocal of a power of two is exact.
            Rounding::Mx | Rounding::MxFloor | Rounding::MxEven => {
                let carry = scheme.rounding.mx_carry(scheme.dtype).cast_signed();
                multiplying(power_of_two(((amax.to_bits() + carry) >> 23) - hi.log2().floor() as i32))
            }
            Rounding::Nvfp4 => {
                let local_scale = or_else(e4m3(global * (amax / hi)), 0.125);
                Self { local_scale, ..dividing(local_scale / global) }
            }
            Rounding::ModelOptNvfp4 => {
                let local_scale = amax.ne(0.0).select(e4m3((amax / (global * hi)).max(1.0 / 512.0)), 1.0);
                Self { local_scale, ..dividing(local_scale * global) }
            }
            rule => unreachable!("bittile-formats is of this release, which has no {rule:?}"),
        }
    }

    fn asymmetric(scheme: InputScheme, Extremes { low, high }: Extremes) -> Self {
        let [lo, hi] = limits(scheme.dtype);
        let (mut min, mut max) = (low.min(0.0), high.max(0.0));
        if scheme.rounding == Rounding::Vllm {
            (min, max) = (low.lt(high).select(low, min), low.lt(high).select(high, max));
        }
        let scale = or_else((max - min) / (hi - lo), Rounding::TINY_SCALE);
        let zero = lo - min / scale;
        let zero = if scheme.rounding == Rounding::Vllm { zero.round() } else { zero.cast_to(scheme.dtype).cast() };
        Self { zero: Some(zero), ..Self::dividing(scheme, scale) }
    }

    fn dividing(scheme: InputScheme, scale: Tile<f32>) -> Self {
        Self { scheme, scale, local_scale: scale, zero: None, factor: None }
    }

    /// The codes of `x`, in the scheme's type.
    pub fn round(&self, x: Tile<f32>) -> Tile<Any> {
        let each = |per_group: Tile<f32>| per_group.repeat_to(x.shape());
        let scaled = self.factor.map_or_else(|| x / each(self.scale), |factor| x * each(factor));
        let shifted = match (self.zero, self.scheme.rounding) {
            (None, _) => scaled,
            (Some(zero), Rounding::Vllm) => scaled.round() + each(zero),
            (Some(zero), _) => scaled + each(zero),
        };
        shifted.cast_to(self.scheme.dtype)
    }
}

fn limits(dtype: DType) -> [f32; 2] {
    let hi = dtype.max_value();
    [if dtype.is_float() { -hi } else { -hi - 1.0 }, hi]
}

fn or_else(scale: Tile<f32>, instead_of_zero: f32) -> Tile<f32> {
    scale.ne(0.0).select(scale, instead_of_zero)
}

/// The e8m0 scale nearest to a biased exponent. The least is subnormal in f32.
fn power_of_two(exponent: Tile<i32>) -> Tile<f32> {
    Tile::from_bits((exponent.clamp(0, 254) << 23).max(1 << 22))
}
