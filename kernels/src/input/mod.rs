//! What happens to activations before a GEMM: quantization, and the gathering of reordered columns.

mod kernels;
mod quantizer;
pub(crate) mod rounding;

pub(crate) use kernels::{extremes_of_rows, gather_columns, quantize_rows};
pub use quantizer::Quantizer;
pub(crate) use quantizer::{Recipe, gather_tiling, needs_extremes, stored_values};
pub(crate) use rounding::is_finite;
