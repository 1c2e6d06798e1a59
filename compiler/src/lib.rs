//! The tile language of bittile, and its compiler to PTX.
//!
//! [`trace`] runs a kernel's body once, for one target and tiling, and gives tile IR. [`Traced::schedule`] runs the
//! passes, plans the variant, orders its work in the schedule IR, and lowers that to per-thread code, all without LLVM.
//! `Scheduled::ptx` takes that through LLVM.

// Without LLVM, per-thread code is built only to learn whether a variant fits.
#![cfg_attr(not(feature = "jit"), allow(dead_code))]

mod error;
mod gpus;
mod ir;
pub mod lang;
pub mod launch;
mod layout;
#[cfg(feature = "jit")]
mod llvm;
mod lower;
mod named;
mod passes;
mod pins;
mod pipeline;
mod plan;
mod schedule;
mod snapshot;
mod summary;
mod target;
mod thread;
mod tiling;

pub use error::Diagnostic;
pub use pipeline::{Ptx, Scheduled, Traced, trace};
pub use summary::Summary;
pub use target::Target;
pub use tiling::Tiling;

/// Changes whenever the code of this crate does, so that cached kernels of another compiler miss.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("BITTILE_SOURCE_HASH"));

/// The version of the LLVM that this build compiles with, if it has one.
#[doc(hidden)]
pub fn llvm_version() -> Option<String> {
    cfg_select! {
        feature = "jit" => {
            let (major, minor, patch) = inkwell::support::get_llvm_version();
            Some(format!("{major}.{minor}.{patch}"))
        }
        _ => None,
    }
}

/// What the compiler knows of GPUs and of its own choices, for the cost model and the tools.
#[doc(hidden)]
pub mod planning {
    pub use crate::gpus::{Gpu, Rates};
    pub use crate::pins::{Engine, MmaKind, Pins, StoreEngine};
    pub use crate::plan::{Gemm, Outline, TensorOutline, WeightsForm};
}

/// What the attributes expand to. Not for use by hand.
#[doc(hidden)]
pub mod expansion {
    pub use crate::lang::control::{branch, for_loop, set_grid, while_loop};
}
