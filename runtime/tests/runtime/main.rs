//! Tests of the runtime. The CUDA path runs against the test driver, so none of them needs a GPU.
#![cfg(feature = "sim")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "every launch here is on the simulator, which checks it")]

mod common;
mod cuda;
mod device;
mod graphs;
mod replay;
mod simulator;
