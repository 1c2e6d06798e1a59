//! The kernels and layers that ship with bittile. They use nothing that another crate could not.
//!
//! A [`Plan`] says how a scheme runs on a GPU. A [`Linear`] holds one layer's packed weights, and launches the
//! [`gemm`] and whatever its input needs first. A [`Moe`] does the same for a whole block of experts.
//!
//! The layers are thin. Each holds `weights` in stacks, and runs `product`s, which are GEMMs with their `input` stage.
//! They share how a `call` is checked, prepared and given its workspace, and how they are `tuning`'s subjects.

extern crate bittile_runtime as bittile;

mod call;
#[doc(hidden)]
pub mod detached;
mod device;
pub mod gemm;
mod input;
mod keys;
mod linear;
pub mod moe;
mod plan;
mod product;
#[doc(hidden)]
pub mod tuning;
mod weights;

pub use input::Quantizer;
#[doc(hidden)]
pub use linear::FusedPlan;
pub use linear::{FusedLinear, FusedTuning, Linear, LinearOptions, LinearPlan, LinearTuning};
pub use moe::{DeviceRouting, GroupedLinear, Grouping, Moe, MoeOptions, MoePlan};
pub use plan::{InputPlan, Plan, RowRange};
pub use weights::live::LiveLayers;
pub use weights::{CheckpointLayout, CheckpointTensors};
#[doc(hidden)]
pub use weights::{Part, Storage};

/// An argument that breaks the rule which `message` states.
fn invalid(message: impl Into<String>) -> bittile::Error {
    bittile::Error::InvalidArgument { message: message.into() }
}
