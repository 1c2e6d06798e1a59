//! The shipped kernels on the simulator, with hazard checks on, against the host's references.
#![cfg(all(feature = "jit", feature = "sim"))]

extern crate bittile_runtime as bittile;

mod backward;
mod blackwell;
mod block_scales;
mod by_values;
mod checker;
mod checkpoints;
mod choices;
mod clusters;
mod common;
mod compound;
mod conversions;
mod determinism;
mod field;
mod fused;
mod gpus;
mod hazards;
mod launches;
mod moe;
mod mutants;
mod not_finite;
mod numerics;
mod parts;
mod ping_pong;
mod planner;
mod production;
mod quantizer;
mod reload;
mod rotations;
mod shapes;
mod sharding;
mod snapshots;
mod storage;
mod tile_ends;
