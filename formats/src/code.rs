//! What the bits of one stored weight mean, before zero points and scales.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The number format of a weight. A code is always held as an unsigned pattern of [`Code::bits`] bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Code {
    /// An integer of 1 to 8 bits. Its value is `code - zero`, where `zero` is `2^(bits - 1)` unless the scheme has
    /// zero points.
    Int {
        /// The width.
        bits: u8,
    },
    /// A signed float of 3 to 8 bits: the sign on top, bias `2^(exponent - 1) - 1`, with subnormals. Every code is
    /// finite, except e4m3's two NaNs and e5m2's IEEE infinities and NaNs.
    Float {
        /// Exponent bits, at least 1.
        exponent: u8,
        /// Mantissa bits.
        mantissa: u8,
    },
    /// A 4-bit index into a table.
    Codebook(Codebook),
}

/// The 16 values of a 4-bit table format. Two codebooks are equal when their bits are.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Codebook([u32; 16]);

/// NormalFloat4, from the QLoRA paper (Dettmers et al., 2023).
pub const NF4: Codebook = Codebook::new([
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
]);

/// The table of GGUF's `IQ4_NL` and `IQ4_XS`, from ggml.
pub const IQ4_NL: Codebook = Codebook::new([
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0,
]);

/// What bitsandbytes calls FP4. It is not e2m1: its smallest step is 1/192 of its largest value.
pub const BNB_FP4: Codebook = {
    let twelfths = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
    let (mut values, mut i) = ([0.0; 16], 1);
    while i < 8 {
        (values[i], values[8 + i]) = (twelfths[i] / 12.0, -twelfths[i] / 12.0);
        i += 1;
    }
    Codebook::new(values)
};

impl Codebook {
    /// The tables that have a name in a scheme's text.
    pub(crate) const NAMED: [(&str, Codebook); 3] = [("nf4", NF4), ("iq4_nl", IQ4_NL), ("bnb_fp4", BNB_FP4)];

    /// A table in which code `i` means `values[i]`.
    pub const fn new(values: [f32; 16]) -> Self {
        let mut bits = [0; 16];
        let mut i = 0;
        while i < 16 {
            bits[i] = values[i].to_bits();
            i += 1;
        }
        Codebook(bits)
    }

    /// The value of each code.
    pub fn values(&self) -> [f32; 16] {
        self.0.map(f32::from_bits)
    }
}

impl Code {
    /// fp8 with largest value 448.
    pub const E4M3: Code = Code::Float { exponent: 4, mantissa: 3 };
    /// fp8 with largest value 57344.
    pub const E5M2: Code = Code::Float { exponent: 5, mantissa: 2 };
    /// fp6 with largest value 7.5.
    pub const E2M3: Code = Code::Float { exponent: 2, mantissa: 3 };
    /// fp6 with largest value 28.
    pub const E3M2: Code = Code::Float { exponent: 3, mantissa: 2 };
    /// fp4 with largest value 6.
    pub const E2M1: Code = Code::Float { exponent: 2, mantissa: 1 };

    /// The width of one code.
    pub const fn bits(self) -> u32 {
        match self {
            Code::Int { bits } => bits as u32,
            Code::Float { exponent, mantissa } => 1 + exponent as u32 + mantissa as u32,
            Code::Codebook(_) => 4,
        }
    }

    /// The value of `code`. For integers this is with the default zero, `2^(bits - 1)`.
    #[inline]
    pub fn value(self, code: u8) -> f32 {
        let code = u32::from(code) & ((1 << self.bits()) - 1);
        match self {
            Code::Int { bits } => (code as i32 - (1 << (bits - 1))) as f32,
            Code::Codebook(table) => f32::from_bits(table.0[code as usize]),
            Code::Float { exponent, mantissa } => {
                let sign = 1 << (exponent + mantissa);
                let magnitude = match code & (sign - 1) {
                    0x7C if self == Code::E5M2 => f32::INFINITY,
                    special if special > self.largest_magnitude_code() => f32::NAN,
                    finite => finite_magnitude(finite, exponent, mantissa),
                };
                if code & sign == 0 { magnitude } else { -magnitude }
            }
        }
    }

    /// The largest finite magnitude that a code can have. For integers that is the most negative value's.
    pub fn max_magnitude(self) -> f32 {
        match self {
            Code::Int { .. } => -self.value(0),
            Code::Float { .. } => self.value(self.largest_magnitude_code() as u8),
            Code::Codebook(table) => table.values().into_iter().fold(0.0, |most, value| value.abs().max(most)),
        }
    }

    /// The code nearest to `value`, ties to the even one, saturating. NaN gives a NaN code where there is one, and
    /// otherwise the code nearest to zero.
    #[inline]
    pub fn nearest(self, value: f32) -> u8 {
        if value.is_nan() {
            return if self == Code::E4M3 || self == Code::E5M2 { 0x7F } else { self.nearest(0.0) };
        }
        match self {
            Code::Int { bits } => {
                let zero = f32::from(1u8 << (bits - 1));
                (value.round_ties_even().clamp(-zero, zero - 1.0) + zero) as u8
            }
            Code::Float { exponent, mantissa } => {
                let magnitude = nearest_magnitude(value.abs().min(self.max_magnitude()), exponent, mantissa);
                (u32::from(value.is_sign_negative()) << (exponent + mantissa) | magnitude) as u8
            }
            Code::Codebook(table) => {
                let value = value.clamp(-self.max_magnitude(), self.max_magnitude());
                let distance = |code: &u8| (f32::from_bits(table.0[usize::from(*code)]) - value).abs();
                (0..16).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
            }
        }
    }

    /// A code whose value is zero under the default zero point. A codebook may have none.
    pub fn zero_code(self) -> Option<u8> {
        Some(self.nearest(0.0)).filter(|&code| self.value(code) == 0.0)
    }

    fn largest_magnitude_code(self) -> u32 {
        match self {
            Code::E4M3 => 0x7E,
            Code::E5M2 => 0x7B,
            _ => (1 << (self.bits() - 1)) - 1,
        }
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

fn bias(exponent: u8) -> i32 {
    (1 << (exponent - 1)) - 1
}

fn finite_magnitude(code: u32, exponent: u8, mantissa: u8) -> f32 {
    let (field, fraction) = (code >> mantissa, code & ((1 << mantissa) - 1));
    let significand = if field == 0 { fraction } else { fraction | 1 << mantissa };
    significand as f32 * power_of_two(field.max(1) as i32 - bias(exponent) - i32::from(mantissa))
}

/// Codes count steps upwards from zero, and the step doubles with each binade. A significand that rounds up to the
/// next binade therefore carries into the exponent field by itself.
fn nearest_magnitude(magnitude: f32, exponent: u8, mantissa: u8) -> u32 {
    let lowest = 1 - bias(exponent);
    let binade = ((magnitude.to_bits() >> 23) as i32 - 127).max(lowest);
    let steps = f64::from(magnitude) * f64::from(power_of_two(i32::from(mantissa) - binade));
    (f64::from((binade - lowest) << mantissa) + steps).round_ties_even() as u32
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Code::Int { bits } => write!(f, "int{bits}"),
            Code::Float { exponent, mantissa } => write!(f, "e{exponent}m{mantissa}"),
            Code::Codebook(table) => fmt::Display::fmt(table, f),
        }
    }
}

/// The alternate form, `{:#}`, is for stored keys: it names NF4 alone, however many tables come to have a name.
impl fmt::Display for Codebook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = Self::NAMED.iter().find(|(_, table)| table == self && (*self == NF4 || !f.alternate()));
        if let Some((name, _)) = named {
            return f.write_str(name);
        }
        write!(f, "lut[{}]", self.values().map(|value| value.to_string()).join("/"))
    }
}

impl fmt::Debug for Codebook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
