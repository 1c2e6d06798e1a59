//! Devices, launches, caching and tuning for bittile.
//!
//! A [`Device`] is a CUDA GPU or the simulator. [`Buffer`]s and [`Tensor`]s hold its memory, a [`Module`] its code,
//! and a [`Stream`] its queue of work. Nothing here needs CUDA to build, and the driver is loaded only when a GPU is
//! opened.
//!
//! | Feature | Adds |
//! |---|---|
//! | `sim` (default) | The `sim:G` devices |
//! | `jit` (default) | Compiling kernels at run time, through LLVM |
//! | `terminal` (default) | A tuning report as a table and as a plot |

// The attribute's expansion names this crate `bittile`.
extern crate self as bittile;

mod backend;
mod cache;
mod cost;
mod device;
mod error;
mod kernel;
mod refusal;
pub mod tune;

pub use bittile_compiler::{Diagnostic, Ptx, Scheduled, Summary, Target, Tiling, Traced, lang};
#[doc(hidden)]
pub use bittile_compiler::{launch, planning};
pub use bittile_formats::DType;
pub use bittile_macros::{device_fn, quant_kernel};
#[cfg(feature = "sim")]
pub use bittile_sim::Profile as LaunchCounters;
pub use cache::{Bundle, Cache, CacheCounts, CacheEntry, EntryKind};
#[doc(hidden)]
pub use cost::CostConstants;
pub use cost::{CostModel, Workload};
#[doc(hidden)]
pub use device::ptx_header::param_types;
pub use device::{
    Buffer, Device, DeviceInfo, DeviceSpec, Event, Function, Graph, Hazard, Launch, LaunchProfile, Module, Param,
    Params, SourceCounts, SourceMap, Stream, Swizzle, Tensor, TensorMap, TensorMapSpec, Version,
};
pub use error::{Error, Result};
#[doc(hidden)]
pub use kernel::expansion;
pub use kernel::{Argument, DeviceWeights, Family, QuantizedTensor, Variant};
pub use refusal::Refusal;
pub use tune::RowRange;
