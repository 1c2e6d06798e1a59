//! Floating-point formats: exact decoding, correctly rounded encoding, and branch-free forms of the common cases.

/// A rounding direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    /// Rounds to an integer.
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Rounding::NearestEven => x.round_ties_even(),
            Rounding::NearestAway => x.round(),
            Rounding::Zero => x.trunc(),
            Rounding::Down => x.floor(),
            Rounding::Up => x.ceil(),
        }
    }

    /// Rounds `near + error` to an f64, where `near` is the nearest one. A result that overflowed stays infinite.
    pub fn adjust(self, near: f64, error: f64) -> f64 {
        match self {
            _ if !near.is_finite() => near,
            Rounding::Up if error > 0.0 => near.next_up(),
            Rounding::Down if error < 0.0 => near.next_down(),
            Rounding::Zero if error > 0.0 && near < 0.0 => near.next_up(),
            Rounding::Zero if error < 0.0 && near > 0.0 => near.next_down(),
            _ => near,
        }
    }
}

/// A signed binary format with subnormals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    mantissa_bits: u32,
    /// The code of the largest finite value. Higher codes are infinity, if the format has it, and then NaN.
    largest: u64,
    has_infinity: bool,
}

const fn ieee(exponent_bits: u32, mantissa_bits: u32) -> Format {
    let largest = (((1 << exponent_bits) - 1) << mantissa_bits) - 1;
    Format { exponent_bits, mantissa_bits, largest, has_infinity: true }
}

const fn finite(exponent_bits: u32, mantissa_bits: u32, largest: u64) -> Format {
    Format { exponent_bits, mantissa_bits, largest, has_infinity: false }
}

pub const F64: Format = ieee(11, 52);
pub const F32: Format = ieee(8, 23);
pub const TF32: Format = ieee(8, 10);
pub const BF16: Format = ieee(8, 7);
pub const F16: Format = ieee(5, 10);
pub const E5M2: Format = ieee(5, 2);
pub const E4M3: Format = finite(4, 3, 0x7e);
pub const E3M2: Format = finite(3, 2, 0x1f);
pub const E2M3: Format = finite(2, 3, 0x1f);
pub const E2M1: Format = finite(2, 1, 0x7);

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    #[inline(always)]
    pub const fn bits(self) -> u32 {
        1 + self.exponent_bits + self.mantissa_bits
    }

    #[inline(always)]
    pub const fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The exponent of the smallest normal value.
    #[inline(always)]
    const fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The value of the code in the low bits of `code`.
    pub fn decode(self, code: u64) -> f64 {
        match self.exponent_bits {
            11 => f64::from_bits(code),
            8 => f32::from_bits((code as u32) << (32 - self.bits())).into(),
            _ => self.decode_small(code as u32).into(),
        }
    }

    /// [`decode`](Self::decode) without branches, for formats with fewer than 8 exponent bits.
    #[inline(always)]
    pub fn decode_small(self, code: u32) -> f32 {
        let magnitude = code & (self.sign() as u32 - 1);
        let step = f32::from_bits(((127 + self.min_exponent() - self.mantissa_bits as i32) as u32) << 23);
        let subnormal = (magnitude as i32 as f32 * step).to_bits();
        let normal = (magnitude << (23 - self.mantissa_bits)).wrapping_add(((126 + self.min_exponent()) as u32) << 23);
        let infinite = self.has_infinity & (magnitude == self.largest as u32 + 1);
        let special = if infinite { 0x7f80_0000 } else { 0x7fff_ffff };
        let value = if magnitude >> self.mantissa_bits == 0 { subnormal } else { normal };
        let value = if magnitude > self.largest as u32 { special } else { value };
        f32::from_bits(value | (code << (32 - self.bits())) & 0x8000_0000)
    }

    /// Rounds `x` to a code. NaN gives the all-ones magnitude, as on the GPU; `saturate` keeps all else finite.
    pub fn encode(self, x: f64, rounding: Rounding, saturate: bool) -> u64 {
        if x.is_nan() {
            return self.sign() - 1;
        } else if self == F64 {
            return x.to_bits();
        }
        let sign = if x.is_sign_negative() { self.sign() } else { 0 };
        let exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).clamp(self.min_exponent(), 200);
        let steps = rounding.apply(x * power_of_two(self.mantissa_bits as i32 - exponent)).abs();
        let code = (((exponent - self.min_exponent()) as u64) << self.mantissa_bits).saturating_add(steps as u64);
        let inwards = matches!((rounding, sign), (Rounding::Zero, _) | (Rounding::Down, 0) | (Rounding::Up, 1..));
        let stays_finite = saturate || !self.has_infinity || (inwards && x.is_finite());
        sign | code.min(self.largest + u64::from(!stays_finite))
    }

    /// Replaces a subnormal code by the zero of its sign.
    pub fn flush(self, code: u64) -> u64 {
        if (code & (self.sign() - 1)) >> self.mantissa_bits == 0 { code & self.sign() } else { code }
    }
}

/// The value of a `ue8m0` scale.
pub fn decode_ue8m0(code: u8) -> f64 {
    if code == 0xff { f64::NAN } else { power_of_two(i32::from(code) - 127) }
}

/// Rounds the magnitude of `x` to a `ue8m0` scale, up or towards zero.
pub fn encode_ue8m0(x: f64, up: bool, saturate: bool) -> u64 {
    let below = ((x.abs().to_bits() >> 52) as i64 - 1023 + 127).clamp(0, 255) as u8;
    let code = u64::from(below) + u64::from(up && x.abs() > decode_ue8m0(below));
    if x.is_nan() { 0xff } else { code.min(if saturate { 0xfe } else { 0xff }) }
}

/// The bits of an f32 result; the GPU has one NaN.
#[inline(always)]
pub fn f32_bits(x: f32) -> u32 {
    if x.is_nan() { 0x7fff_ffff } else { x.to_bits() }
}

/// What the rounding of `sum = a + b` lost.
#[inline(always)]
pub fn sum_error(a: f64, b: f64, sum: f64) -> f64 {
    let b_part = sum - a;
    (a - (sum - b_part)) + (b - b_part)
}

/// `a + b` rounded to odd, so that one more rounding, in any direction, to f32 or narrower is still correct.
pub fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = sum_error(a, b, sum);
    if error == 0.0 || !sum.is_finite() {
        return sum;
    }
    f64::from_bits((sum.to_bits() - u64::from((error < 0.0) != (sum < 0.0))) | 1)
}

/// `a * b + c` rounded to an odd f32, which can be rounded again to 16 bits.
#[inline(always)]
pub fn fma_to_odd(a: f32, b: f32, c: f32) -> f32 {
    let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + c;
    let near = sum as f32;
    let error = (sum - f64::from(near)) + sum_error(product, c, sum);
    let odd = near.to_bits().wrapping_sub(u32::from((error < 0.0) != (sum < 0.0))) | 1;
    if (error != 0.0) & near.is_finite() { f32::from_bits(odd) } else { near }
}

/// A 16-bit format with branch-free conversions that round to nearest even.
pub trait Half: 'static {
    /// The value of the low 16 bits.
    fn widen(code: u32) -> f32;
    fn narrow(x: f32) -> u32;
}

pub struct Binary16;
pub struct Brain16;

impl Half for Binary16 {
    #[inline(always)]
    fn widen(code: u32) -> f32 {
        F16.decode_small(code)
    }

    #[inline(always)]
    fn narrow(x: f32) -> u32 {
        let magnitude = x.to_bits() & 0x7fff_ffff;
        // An f32 near one half has the spacing of the f16 subnormals, so the addition does the rounding.
        let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = magnitude.wrapping_sub(112 << 23).wrapping_add(0xfff + (magnitude >> 13 & 1)) >> 13;
        let code = if magnitude < 113 << 23 { subnormal } else { normal.min(0x7c00) };
        if x.is_nan() { 0x7fff } else { code | (x.to_bits() >> 16 & 0x8000) }
    }
}

impl Half for Brain16 {
    #[inline(always)]
    fn widen(code: u32) -> f32 {
        f32::from_bits(code << 16)
    }

    #[inline(always)]
    fn narrow(x: f32) -> u32 {
        let bits = x.to_bits();
        if x.is_nan() { 0x7fff } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    #[test]
    fn sixteen_bit_codes_agree_with_the_half_crate() {
        for code in 0..=u16::MAX {
            for (ours, theirs) in [(F16, f16::from_bits(code).to_f64()), (BF16, bf16::from_bits(code).to_f64())] {
                let value = ours.decode(code.into());
                assert!(value.to_bits() == theirs.to_bits() || value.is_nan() && theirs.is_nan(), "{code:#x}");
            }
        }
    }

    #[test]
    fn narrowing_agrees_with_the_half_crate_around_every_tie() {
        let near_ties = (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)));
        for x in near_ties.filter(|x| !x.is_nan()) {
            let want = [f16::from_f32(x).to_bits(), bf16::from_f32(x).to_bits()].map(u32::from);
            assert_eq!([Binary16::narrow(x), Brain16::narrow(x)], want, "{x:e}");
            assert_eq!([F16, BF16].map(|f| f.encode(x.into(), Rounding::NearestEven, false) as u32), want, "{x:e}");
        }
    }

    #[test]
    fn small_formats_round_trip_and_saturate() {
        for (format, largest) in [(E4M3, 448.0), (E5M2, 57344.0), (E3M2, 28.0), (E2M3, 7.5), (E2M1, 6.0)] {
            assert_eq!(format.decode(format.encode(f64::INFINITY, Rounding::NearestEven, true)), largest);
            for code in (0..1 << format.bits()).filter(|&code| format.decode(code).is_finite()) {
                assert_eq!(format.encode(format.decode(code), Rounding::NearestEven, true), code);
            }
        }
    }
}
