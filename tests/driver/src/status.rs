//! The `CUresult`s that this driver gives.

use std::ffi::CStr;

use bittile_sim::{Error, FaultKind};

pub(crate) type Result<T = ()> = std::result::Result<T, Status>;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal, $meaning:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Status { $($variant = $code,)* }

        /// The name and the meaning of a code.
        pub(crate) fn describe(code: u32) -> Option<[&'static CStr; 2]> {
            match code {
                $($code => Some([$name, $meaning]),)*
                _ => None,
            }
        }
    };
}

statuses! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"the driver is not initialised";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no device was found";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device number";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"the cubin is invalid";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"the code is for another GPU";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"the PTX does not assemble";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the resource is in the wrong state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"no such name";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"the work has not finished";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"a kernel used an illegal address";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"a kernel used a misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"a kernel failed";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"not supported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not allowed during a capture";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier call broke the capture";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"another thread began the capture";
    InvalidClusterSize = 912, c"CUDA_ERROR_INVALID_CLUSTER_SIZE", c"the cluster does not suit the kernel or the grid";
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory { .. } => Self::OutOfMemory,
            Error::Parse { .. } | Error::WrongTarget { .. } => Self::InvalidPtx,
            Error::NoSuchEntry { .. } => Self::NotFound,
            Error::Fault { kind: FaultKind::OutOfBounds, .. } => Self::IllegalAddress,
            Error::Fault { kind: FaultKind::Misaligned, .. } => Self::MisalignedAddress,
            Error::Fault { .. } => Self::LaunchFailed,
            _ => Self::InvalidValue,
        }
    }
}

pub(crate) fn require(holds: bool, otherwise: Status) -> Result {
    if holds { Ok(()) } else { Err(otherwise) }
}
