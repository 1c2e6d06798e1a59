//! The kernels that the layers launch besides the dense [`gemm`](crate::gemm). Each has an id that outlasts its path.

pub(crate) mod experts;
pub(crate) mod fold;
pub(crate) mod fused_gemm;
pub(crate) mod gradient;
pub(crate) mod input;
pub(crate) mod norm;
mod outlet;
pub(crate) mod quantize_tile;
pub(crate) mod repack;
pub(crate) mod repack_blocks;
pub(crate) mod rotate;
pub(crate) mod rounding;
