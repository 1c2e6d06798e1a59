//! The modules against the f64 reference: on CPU tensors, and with `cuda` on the test driver.
#![cfg(all(feature = "jit", feature = "sim"))]

mod common;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod driver;
