//! A tile language and compiler for quantized GEMM and MoE kernels.
//!
//! Write a kernel with [`quant_kernel`] and the types of [`lang`], and launch it on a [`Device`]. [`formats`] reads
//! checkpoints, and a [`Linear`] runs their layers with the shipped [`kernels`].
//! `use bittile::prelude::*` brings in what most programs need.
//!
//! | Feature | Adds |
//! |---|---|
//! | `jit` (default) | Compiling kernels at run time, through LLVM |
//! | `sim` (default) | The `sim:G` devices, which run PTX on the CPU |
//! | `terminal` (default) | The tuner's options, progress bar, table and plot |
//!
//! Items that are hidden from this documentation serve bittile's own crates, and may change in any release.

pub use bittile_formats as formats;
pub use bittile_kernels::{FusedLinear, Linear, LinearOptions, Moe, MoeOptions};
pub use bittile_runtime::*;
#[doc(hidden)]
pub use bittile_tools::replay;

/// The kernels and layers that ship with bittile.
pub mod kernels {
    pub use bittile_kernels::*;
    #[doc(hidden)]
    pub use bittile_tools::{bench, ranks::TensorParallel, selftest, verify};

    /// Mixtures of experts: the whole block as [`Moe`], and its grouped GEMMs alone as [`GroupedLinear`].
    pub mod moe {
        pub use bittile_kernels::moe::*;
        #[doc(hidden)]
        pub use bittile_tools::ranks::{MoeParallel, MoeSplit};
        #[doc(hidden)]
        pub use bittile_tools::verify::moe::{random_block, tolerance, verify};
    }
}

/// Choosing tilings: by the cost model until a problem has been tuned, and by measurement after.
pub mod tune {
    pub use bittile_runtime::tune::*;
    #[cfg(feature = "terminal")]
    pub use bittile_tools::tune::Command;
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/language.md")]
struct LanguagePage;

#[cfg(doctest)]
#[doc = include_str!("../docs/clusters.md")]
struct ClustersPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
struct TutorialPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/checkpoints.md")]
struct CheckpointsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/devices.md")]
struct DevicesPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/linear.md")]
struct LinearPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/fused.md")]
struct FusedPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/moe.md")]
struct MoePage;

#[cfg(doctest)]
#[doc = include_str!("../docs/tuning.md")]
struct TuningPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/reload-and-sharding.md")]
struct ReloadPage;

#[cfg(doctest)]
#[doc = include_str!("../tests/release/programs.md")]
struct ReleasedPrograms;

/// The language, the attributes, and the host types that most programs use.
pub mod prelude {
    pub use bittile_formats::{Checkpoint, DType, Layer, QuantizedMatrix, Scheme};
    pub use bittile_kernels::{Linear, Moe};
    pub use bittile_runtime::lang::*;
    pub use bittile_runtime::{
        Device, DeviceWeights, QuantizedTensor, Stream, Tensor, Tiling, device_fn, quant_kernel,
    };
}
