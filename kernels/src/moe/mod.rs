//! Mixtures of experts: the whole block as [`Moe`], and its grouped GEMMs alone as [`GroupedLinear`].
//!
//! A call routes, sorts its slots by expert, multiplies by gate and up in one kernel that also applies the activation,
//! multiplies by down, and sums each token's slots. With few tokens the router also sorts, and down also sums.

mod block;
mod detached;
mod grouped;
mod launch;
mod passes;
mod plain;
mod plan;
mod pools;
mod projection;
mod reload;
mod router;
mod rules;
mod sorter;
mod staging;
mod tokens;
mod tuning;
mod workspace;

#[doc(hidden)]
pub use crate::product::realistic_routing;
use bittile::{Result, Tensor};
use bittile_formats::DType;
pub use block::{DeviceRouting, Moe};
pub use grouped::{GroupedLinear, Grouping};
pub use plan::{MoeOptions, MoePlan, Step};
pub use reload::{ExpertId, Projection};
pub use tuning::MoeTuning;

use crate::invalid;

/// The most experts of a router, or in a stack.
pub const MAX_EXPERTS: usize = 1024;
/// The most experts of one token.
pub const MAX_TOP_K: usize = 32;
/// The most tokens of one call.
pub const MAX_TOKENS: usize = 1 << 19;

fn check_ids(ids: &Tensor) -> Result<()> {
    match (ids.dtype(), ids.cols()) {
        (DType::I32, 1..=MAX_TOP_K) => Ok(()),
        (DType::I32, top_k) => Err(invalid(format!("a token has 1 to {MAX_TOP_K} expert ids, not {top_k}"))),
        (other, _) => Err(invalid(format!("expert ids must be i32, not {other}"))),
    }
}

fn check_weights(weights: &Tensor, ids: &Tensor) -> Result<()> {
    let ([tokens, top_k], [rows, cols], dtype) = (ids.shape(), weights.shape(), weights.dtype());
    if (dtype, weights.shape()) == (DType::F32, ids.shape()) {
        return Ok(());
    }
    Err(invalid(format!("the routing weights must be {tokens} x {top_k} of f32, not {rows} x {cols} of {dtype}")))
}
