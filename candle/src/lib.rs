//! The quantized layers of [`bittile`] as candle modules.
//!
//! A [`Backend`] pairs a candle device with the bittile device that runs its tensors. [`Linear`] and [`Moe`] load on
//! one, and implement [`Module`](candle_core::Module).
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | CUDA tensors. It turns on candle's CUDA build, which needs nvcc. |
//! | `sim` (default) | CPU tensors, which run on the simulator |
//! | `jit` (default) | Compiling kernels at run time, through LLVM |

mod backend;
#[cfg(feature = "cuda")]
mod cuda;
mod input;
mod linear;
mod moe;

pub use backend::{Backend, to_candle};
pub use bittile;
pub use linear::Linear;
pub use moe::Moe;

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct CandlePage;

#[cfg(doctest)]
#[doc = include_str!("../tests/release.md")]
struct ReleasedProgram;
