//! Runs the shards of a layer in turn on one device, to show what an engine's ranks would compute together.

mod linear;
mod moe;

pub use linear::TensorParallel;
pub use moe::{MoeParallel, MoeSplit};
