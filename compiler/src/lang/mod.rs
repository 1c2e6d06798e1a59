//! The language in which kernels are written: typed handles whose methods add to the kernel being traced.
//!
//! Every tile has two dimensions, and a scalar is a tile of 1 x 1. Sides of length 1 stretch to fit the other
//! operand. Shapes and everything in a [`Tiling`](crate::Tiling) are plain Rust values, known while tracing.

mod activations;
mod cluster;
mod compound;
pub(crate) mod control;
mod debugging;
mod dot;
mod element;
mod inline_ptx;
mod integers;
mod masks;
mod math;
mod matrix;
mod operators;
mod shapes;
mod sorting;
mod tile;
pub(crate) mod tracer;
mod weights;

pub use activations::{Activations, ActivationsMut, ActivationsSpec, InputGroups};
pub use cluster::{block_in_cluster, cluster_id, cluster_sum};
pub use control::{Carry, Condition, Range, block_id, range, require, target, when};
pub use debugging::{assert, print};
pub use dot::{Scaled, dot, dot_scaled, dot_tf32};
pub use element::{Any, Element, Float, Known, Number};
pub use half::{bf16, f16};
pub use inline_ptx::inline_ptx;
pub use math::{gelu, gelu_tanh, sigmoid, silu};
pub use matrix::{At, Counters, Matrix, MatrixMut, MatrixSpec};
pub use tile::{IntoTile, Operand, Scalar, Tile};
pub use weights::{WeightTile, Weights, WeightsSpec};

/// A type that a kernel can take as a parameter.
///
/// A kernel is specialised on each parameter's `Spec`. What may change from one launch to the next arrives in 64-bit
/// words, which each type takes in a documented order.
pub trait Param {
    /// What is known of the argument while tracing.
    type Spec;

    /// Takes the next words of the call, and gives the handle that the body sees.
    fn declare(name: &str, spec: &Self::Spec) -> Self;
}

/// An absent argument takes no words, and the body can tell while tracing.
impl<P: Param> Param for Option<P> {
    type Spec = Option<P::Spec>;

    #[track_caller]
    fn declare(name: &str, spec: &Self::Spec) -> Self {
        Some(P::declare(name, spec.as_ref()?))
    }
}
