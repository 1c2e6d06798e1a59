//! The one error type of the runtime. Each message names its cause without needing a chain of sources.

use std::path::PathBuf;

use crate::{DeviceSpec, Hazard, Version};

/// The result type of the runtime.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the runtime refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name is not that of a device.
    #[error("unknown device `{name}`: {}", device_names())]
    UnknownDevice {
        /// The name as given.
        name: String,
    },
    /// There is no driver, it does not start, or it shows no such GPU.
    #[error("no usable GPU: {reason}")]
    NoGpu {
        /// What is missing.
        reason: String,
    },
    /// The driver is older than the oldest that bittile supports.
    #[error("the NVIDIA driver supports CUDA {found}, and bittile needs {required} or later; update the driver")]
    DriverTooOld {
        /// The CUDA version of the driver.
        found: Version,
        /// The lowest that works.
        required: Version,
    },
    /// The driver lacks a function that this operation needs.
    #[error("the NVIDIA driver has no `{symbol}`; update the driver")]
    MissingSymbol {
        /// The function's name.
        symbol: &'static str,
    },
    /// A call to the driver failed.
    #[error("{call} failed: {message}")]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// The `CUresult`.
        code: u32,
        /// The driver's words for it.
        message: String,
    },
    /// The device has too little free memory. It stays usable.
    #[error("out of device memory: {requested} bytes requested, {free} free")]
    OutOfMemory {
        /// Bytes asked for.
        requested: u64,
        /// Bytes free at the time.
        free: u64,
    },
    /// The PTX is of a later version than the device loads.
    #[error("the kernel needs PTX {required}, and the driver supports up to PTX {supported}; update the driver")]
    PtxTooNew {
        /// The module's `.version`.
        required: Version,
        /// The newest that the device loads.
        supported: Version,
    },
    /// The PTX is malformed, or is not for this device.
    #[error("cannot load the PTX: {message}")]
    InvalidPtx {
        /// The complaint, with its line where there is one.
        message: String,
    },
    /// The module has no kernel of this name.
    #[error("the module has no kernel `{name}`; it has: {}", available.join(", "))]
    NoSuchKernel {
        /// The name asked for.
        name: String,
        /// The names that exist.
        available: Vec<String>,
    },
    /// A launch was refused before it ran. The device stays usable.
    #[error("cannot launch `{kernel}`: {reason}")]
    BadLaunch {
        /// The kernel's name.
        kernel: String,
        /// What does not fit.
        reason: String,
    },
    /// The simulator stopped a kernel: a bad address, a trap or a deadlock.
    #[error("`{kernel}` faulted{}: {message}", location.as_ref().map(|at| format!(" at {at}")).unwrap_or_default())]
    Fault {
        /// The kernel's name.
        kernel: String,
        /// The source line, if the kernel has a [`SourceMap`](crate::SourceMap).
        location: Option<String>,
        /// The PTX line, the thread and what happened.
        message: String,
    },
    /// A simulated kernel ran to its end, and broke ordering rules on the way. Its output may be wrong on a GPU.
    #[error("`{kernel}` has {} hazard(s):{}", hazards.len(), hazards.iter().map(|h| format!("\n  {h}")).collect::<String>())]
    Hazards {
        /// The kernel's name.
        kernel: String,
        /// Each broken rule.
        hazards: Vec<Hazard>,
    },
    /// The operation cannot be part of a graph. The capture is unharmed.
    #[error("cannot {action} while a graph is being captured")]
    Capturing {
        /// What was tried.
        action: &'static str,
    },
    /// An object of one device was used with another.
    #[error("the {what} belongs to another device ({found}) than the one in use ({expected})")]
    WrongDevice {
        /// The kind of object.
        what: &'static str,
        /// The device in use.
        expected: String,
        /// The object's device.
        found: String,
    },
    /// A range of bytes is not inside its buffer.
    #[error("{len} bytes at offset {offset} do not fit in a buffer of {size} bytes")]
    OutOfBounds {
        /// The start of the range.
        offset: usize,
        /// Its length.
        len: usize,
        /// The buffer's length.
        size: usize,
    },
    /// An argument breaks a rule that the message states.
    #[error("{message}")]
    InvalidArgument {
        /// The rule, and the value that breaks it.
        message: String,
    },
    /// This kind of device cannot do that.
    #[error("{what}")]
    Unsupported {
        /// What cannot be done.
        what: &'static str,
    },
    /// A file cannot be read or written, or does not hold what it should.
    #[error("{}: {message}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        message: String,
    },
    /// The compiler refused a kernel: a mistake in its body, or a variant that the GPU cannot hold.
    #[error(transparent)]
    Compile(#[from] bittile_compiler::Diagnostic),
    /// A build without the `jit` feature needs a variant that neither a bundle nor the cache holds.
    #[error(
        "this build has no compiler or may not use it, and no loaded bundle holds {variant}; add it with \
         `bittile cache export CHECKPOINT --gpu GPU --output FILE --append`, and the --dtype, --out-type, --tp and \
         --batch-invariant that it runs with"
    )]
    MissingVariant {
        /// The kernel, the target and the tiling.
        variant: String,
    },
    /// A valid scheme has no plan on this GPU.
    #[error(transparent)]
    Refused(#[from] crate::Refusal),
    /// A layer was run on arguments for which it has compiled nothing.
    #[error("the layer is not prepared for {call}; prepare it first, since running never compiles")]
    NotPrepared {
        /// What was asked for.
        call: String,
    },
    /// A checkpoint, a scheme or host data is at fault.
    #[error(transparent)]
    Format(#[from] bittile_formats::Error),
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::InvalidArgument { message: message.into() }
    }
}

fn device_names() -> String {
    match DeviceSpec::simulated_gpus().as_slice() {
        [] => "use cuda or cuda:N (this build lacks the `sim` feature)".into(),
        gpus => format!("use cuda, cuda:N or sim:G, where G is one of {}, or sm_75 to sm_121", gpus.join(", ")),
    }
}
