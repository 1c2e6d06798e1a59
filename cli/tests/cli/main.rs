//! The command as users run it: its output, its streams and its exit status.
#![cfg(all(feature = "jit", feature = "sim"))]

mod accounting;
mod bench;
mod bundles;
mod check;
mod common;
mod dequantize;
mod doctor;
mod formats;
mod gguf;
mod hardware;
mod layers;
mod moe;
mod outputs;
mod release;
mod replay;
mod rotations;
mod timings;
mod tune;
mod usage;
mod walkthrough;
