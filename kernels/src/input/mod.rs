//! What happens to activations before a GEMM: quantization, and the gathering of reordered columns.

mod kernels;
mod quantizer;
pub(crate) mod rounding;

pub use kernels::{extremes, gather_columns, quantize};
pub use quantizer::Quantizer;
pub(crate) use quantizer::{Recipe, gather_tiling, stored_values};
