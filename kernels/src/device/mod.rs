//! The kernels that the layers launch besides the dense [`gemm`](crate::gemm). Each has an id that outlasts its path.

pub(crate) mod experts;
pub(crate) mod input;
pub(crate) mod repack;
mod rounding;
