//! The shipped kernels on the simulator, with hazard checks on, against the host's references.
#![cfg(all(feature = "jit", feature = "sim"))]

mod checker;
mod checkpoints;
mod common;
mod determinism;
mod launches;
mod mutants;
mod numerics;
mod planner;
mod quantizer;
mod reload;
mod shapes;
mod sharding;
mod snapshots;
