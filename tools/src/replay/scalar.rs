//! The bytes of a `scalar` parameter.

use half::{bf16, f16};
use serde::Deserialize;
use serde_json::Value;

/// The `element` of a float scalar.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

impl Float {
    fn of_size(size: usize) -> Result<Self, String> {
        match size {
            4 => Ok(Self::F32),
            8 => Ok(Self::F64),
            _ => Err(format!("a float of {size} bytes needs an `element`: f16 or bf16 for 2 bytes")),
        }
    }

    /// The bytes of the nearest value, and that value.
    fn round(self, value: f64) -> (Vec<u8>, f64) {
        match self {
            Self::F16 => (f16::from_f64(value).to_le_bytes().into(), f16::from_f64(value).into()),
            Self::Bf16 => (bf16::from_f64(value).to_le_bytes().into(), bf16::from_f64(value).into()),
            Self::F32 => ((value as f32).to_le_bytes().into(), (value as f32).into()),
            Self::F64 => (value.to_le_bytes().into(), value),
        }
    }
}

/// An integer below this is no plausible bit pattern of a float, since the float would be subnormal.
const LEAST_NORMAL_BITS: i128 = f32::MIN_POSITIVE.to_bits() as i128;

/// `declared` is the parameter's type in the PTX, such as `f32`. Only `b` types leave open what it holds.
pub(super) fn bytes(value: &Value, size: usize, element: Option<Float>, declared: &str) -> Result<Vec<u8>, String> {
    if !(1..=8).contains(&size) {
        return Err(format!("a scalar has 1 to 8 bytes, not {size}"));
    }
    let integer = value.as_bool().map(i128::from).or_else(|| value.as_number()?.as_i128());
    let is_number = |integer: &i128| declared.starts_with('f') && *integer < LEAST_NORMAL_BITS;
    if let Some(integer) = integer.filter(|integer| element.is_none() && !is_number(integer)) {
        return integer_bytes(integer, size);
    }
    // JSON has no infinity or NaN, so those come as text.
    let spelled = value.as_str().and_then(|text| text.parse().ok()).filter(|number: &f64| !number.is_finite());
    let number = value.as_f64().or(spelled).ok_or_else(|| format!("{value} is not a number"))?;
    if element.is_none() && declared.starts_with(['u', 's']) {
        return Err(format!("{value} is not an integer, and the kernel takes a .{declared}; `element` passes a float"));
    }
    let (bytes, rounded) = element.map_or_else(|| Float::of_size(size), Ok)?.round(number);
    if bytes.len() != size || rounded.is_finite() != number.is_finite() {
        return Err(format!("{value} is not a float of {size} bytes"));
    }
    Ok(bytes)
}

/// It may be written as signed or as unsigned.
fn integer_bytes(integer: i128, size: usize) -> Result<Vec<u8>, String> {
    let range = -(1i128 << (8 * size - 1))..1 << (8 * size);
    if !range.contains(&integer) {
        return Err(format!("{integer} is not an integer of {size} bytes"));
    }
    Ok(integer.to_le_bytes()[..size].to_vec())
}
