//! The kernels that the layers launch besides the dense [`gemm`](crate::gemm). Each has an id that outlasts its path.

pub(crate) mod experts;
pub(crate) mod input;
#[allow(dead_code)]
pub(crate) mod quantize_tile;
pub(crate) mod repack;
pub(crate) mod rounding;
