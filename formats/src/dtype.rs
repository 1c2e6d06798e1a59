//! Element types of tensors, activations and scales, and conversion of one element to and from f32.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Code, Error};

/// The element type of a tensor, an activation or a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// Two's complement, 32 bits.
    I32,
    /// Two's complement, 8 bits.
    I8,
    /// Unsigned, 8 bits.
    U8,
    /// Two's complement, 4 bits. The even element is in a byte's low nibble.
    I4,
    /// fp8 with no infinity, largest value 448.
    E4m3,
    /// fp8 with IEEE infinities and NaNs, largest value 57344.
    E5m2,
    /// fp4, largest value 6. The even element is in a byte's low nibble.
    E2m1,
    /// A power of two: byte `u` is `2^(u - 127)`, and 255 is NaN.
    E8m0,
}

impl DType {
    /// Every element type.
    #[doc(hidden)]
    pub const ALL: [DType; 11] = {
        use DType::*;
        [F32, F16, Bf16, I32, I8, U8, I4, E4m3, E5m2, E2m1, E8m0]
    };

    /// The width of one element.
    pub const fn bits(self) -> u32 {
        match self {
            DType::F32 | DType::I32 => 32,
            DType::F16 | DType::Bf16 => 16,
            DType::I8 | DType::U8 | DType::E4m3 | DType::E5m2 | DType::E8m0 => 8,
            DType::I4 | DType::E2m1 => 4,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(self, DType::I32 | DType::I8 | DType::U8 | DType::I4)
    }

    /// The bytes that `elements` densely packed elements take.
    pub const fn bytes_for(self, elements: usize) -> usize {
        (elements * self.bits() as usize).div_ceil(8)
    }

    /// The largest finite value.
    pub fn max_value(self) -> f32 {
        match self {
            DType::F32 => f32::MAX,
            DType::F16 => f16::MAX.to_f32(),
            DType::Bf16 => bf16::MAX.to_f32(),
            DType::I32 => i32::MAX as f32,
            DType::I8 => 127.0,
            DType::U8 => 255.0,
            DType::I4 => 7.0,
            DType::E4m3 => 448.0,
            DType::E5m2 => 57344.0,
            DType::E2m1 => 6.0,
            DType::E8m0 => f32::from_bits(254 << 23),
        }
    }

    /// The value of the element whose bits are the low bits of `raw`. Exact, except for large `I32`.
    #[inline]
    pub fn decode(self, raw: u32) -> f32 {
        match self {
            DType::F32 => f32::from_bits(raw),
            DType::F16 => f16::from_bits(raw as u16).to_f32(),
            DType::Bf16 => f32::from_bits(raw << 16),
            DType::I32 => raw as i32 as f32,
            DType::I8 => f32::from(raw as i8),
            DType::U8 => f32::from(raw as u8),
            DType::I4 => f32::from((raw << 4) as i8 >> 4),
            DType::E4m3 => Code::E4M3.value(raw as u8),
            DType::E5m2 => Code::E5M2.value(raw as u8),
            DType::E2m1 => Code::E2M1.value(raw as u8),
            DType::E8m0 => match raw as u8 {
                0 => f32::from_bits(1 << 22),
                255 => f32::NAN,
                exponent => f32::from_bits(u32::from(exponent) << 23),
            },
        }
    }

    /// The bits of the element nearest to `value`, ties to even.
    ///
    /// Integers and floats of 8 bits or fewer saturate; f16 and bf16 overflow to infinity. `E8m0` rounds **up** to a
    /// power of two, so that a scale never makes its values overflow.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        match self {
            DType::F32 => value.to_bits(),
            DType::F16 => f16::from_f32(value).to_bits().into(),
            DType::Bf16 => bf16::from_f32(value).to_bits().into(),
            DType::I32 => value.round_ties_even() as i32 as u32,
            DType::I8 => u32::from(value.round_ties_even() as i8 as u8),
            DType::U8 => u32::from(value.round_ties_even() as u8),
            DType::I4 => value.round_ties_even().clamp(-8.0, 7.0) as i32 as u32 & 0xF,
            DType::E4m3 => Code::E4M3.nearest(value).into(),
            DType::E5m2 => Code::E5M2.nearest(value).into(),
            DType::E2m1 => Code::E2M1.nearest(value).into(),
            DType::E8m0 if value.is_nan() => 255,
            DType::E8m0 if value <= DType::E8m0.decode(0) => 0,
            DType::E8m0 => ((value.to_bits() + 0x7F_FFFF) >> 23).min(254),
        }
    }

    /// `value` rounded to this type, as [`DType::encode`] rounds.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        self.decode(self.encode(value))
    }

    fn name(self) -> &'static str {
        match self {
            DType::F32 => "f32",
            DType::F16 => "f16",
            DType::Bf16 => "bf16",
            DType::I32 => "i32",
            DType::I8 => "i8",
            DType::U8 => "u8",
            DType::I4 => "i4",
            DType::E4m3 => "e4m3",
            DType::E5m2 => "e5m2",
            DType::E2m1 => "e2m1",
            DType::E8m0 => "e8m0",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Takes the printed names and the usual long ones (`float16`, `int8`, `fp8`), in any letter case.
    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.to_ascii_lowercase();
        let name = match lower.as_str() {
            "float32" | "fp32" | "float" => "f32",
            "float16" | "fp16" | "half" => "f16",
            "bfloat16" => "bf16",
            "int32" => "i32",
            "int8" => "i8",
            "uint8" => "u8",
            "int4" => "i4",
            "fp8" => "e4m3",
            "fp4" => "e2m1",
            "ue8m0" => "e8m0",
            other => other,
        };
        DType::ALL
            .into_iter()
            .find(|dtype| dtype.name() == name)
            .ok_or_else(|| Error::Scheme(format!("{text:?} is not a number type")))
    }
}
