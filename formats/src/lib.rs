//! Number types, quantization schemes, weight packing and checkpoint readers for bittile.

mod code;
mod dtype;
mod error;
mod scheme;

pub use code::{Code, Codebook, NF4};
pub use dtype::DType;
pub use error::{Error, Result};
pub use scheme::{Granularity, InputGranularity, InputScheme, Rounding, ScaleLayout, Scheme, WeightScheme};
