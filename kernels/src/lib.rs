//! The kernels and layers that ship with bittile. They use nothing that another crate could not.
//!
//! A [`Plan`] says how a scheme runs on a GPU. A [`Linear`] holds one layer's packed weights, and launches the
//! [`gemm`] and whatever its input needs first. A [`Moe`] does the same for a whole block of experts.

extern crate bittile_runtime as bittile;

pub mod gemm;
mod input;
mod keys;
mod linear;
mod live;
pub mod moe;
mod plan;
mod repack;
#[doc(hidden)]
pub mod verify;

pub use input::Quantizer;
#[doc(hidden)]
pub use linear::TensorParallel;
pub use linear::{Linear, LinearOptions, LinearPlan, LinearTuning};
pub use live::LiveLayers;
pub use moe::{DeviceRouting, GroupedLinear, Grouping, Moe, MoeOptions, MoePlan};
pub use plan::{InputPlan, Plan, RowRange};
pub use repack::{CheckpointLayout, CheckpointTensors};

/// An argument that breaks the rule which `message` states.
fn invalid(message: impl Into<String>) -> bittile::Error {
    bittile::Error::InvalidArgument { message: message.into() }
}
