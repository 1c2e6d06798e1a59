//! The device layer: one interface to a CUDA GPU and to the simulator.
//!
//! Every object here is a shared handle: cloning is cheap, and the last clone releases what it owns. Arguments are
//! checked here, once, so that both kinds of device refuse the same things in the same words.

mod buffer;
mod counters;
mod event;
mod graph;
mod info;
mod launch;
mod module;
pub(crate) mod ptx_header;
mod queue;
mod report;
mod source_map;
mod spec;
mod stream;
mod tensor;
mod tensor_map;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use buffer::Buffer;
pub use event::Event;
pub use graph::Graph;
pub use info::{DeviceInfo, Version};
pub use launch::{Launch, Param, Params};
pub use module::{Function, Module};
pub(crate) use queue::Queue;
pub use report::{Hazard, LaunchProfile, SourceCounts};
pub use source_map::SourceMap;
pub use spec::DeviceSpec;
pub use stream::Stream;
pub use tensor::Tensor;
pub use tensor_map::{Swizzle, TensorMap, TensorMapSpec};

use crate::backend::{self, Backend, Handle, cuda::Cuda};
use crate::{Error, Result};

/// A GPU, real or simulated.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    backend: Box<dyn Backend>,
    info: DeviceInfo,
    /// Carries the copies that fill new buffers, so that they wait for none of the caller's streams.
    setup_stream: Handle,
    bytes_in_use: AtomicUsize,
}

impl Device {
    /// Opens `cuda`, `cuda:N` or `sim:G`.
    pub fn open(name: &str) -> Result<Self> {
        Self::from_spec(&name.parse()?)
    }

    /// Opens a device. A GPU is used through its primary context, the one that the CUDA runtime and PyTorch use.
    /// Each simulated device has its own memory.
    pub fn from_spec(spec: &DeviceSpec) -> Result<Self> {
        match spec {
            DeviceSpec::Cuda(ordinal) => Self::new(Box::new(Cuda::open(*ordinal)?)),
            DeviceSpec::Sim(gpu) => Self::new(backend::simulator(gpu)?),
        }
    }

    /// Opens the first GPU. Without a usable one, opens `sim:a100` and logs a warning that says why.
    pub fn open_default() -> Result<Self> {
        match Self::open("cuda") {
            Err(reason @ (Error::NoGpu { .. } | Error::DriverTooOld { .. })) if cfg!(feature = "sim") => {
                log::warn!("using the simulator, sim:a100 ({reason})");
                Self::open("sim:a100")
            }
            opened => opened,
        }
    }

    /// Works in a `CUcontext` of the caller's. Each call leaves the thread's current context as it found it.
    ///
    /// # Safety
    /// `context` must be a live context, and outlive this device and everything made from it.
    pub unsafe fn adopt(context: *mut c_void) -> Result<Self> {
        Self::new(Box::new(Cuda::adopt(context as Handle)?))
    }

    /// How many GPUs the driver shows. Fails with the reason if the driver is missing or unusable.
    pub fn gpu_count() -> Result<u32> {
        Cuda::count()
    }

    fn new(backend: Box<dyn Backend>) -> Result<Self> {
        let info = backend.info()?;
        let setup_stream = backend.create_stream()?;
        Ok(Self(Arc::new(Inner { backend, info, setup_stream, bytes_in_use: AtomicUsize::new(0) })))
    }

    /// What the device is, and its limits.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Whether this is the simulator, which checks and counts but measures no time.
    pub fn is_simulated(&self) -> bool {
        matches!(self.info().spec, DeviceSpec::Sim(_))
    }

    /// Bytes held by the buffers allocated through this device. Adopted memory is not counted.
    pub fn memory_in_use(&self) -> usize {
        self.0.bytes_in_use.load(Ordering::Relaxed)
    }

    /// Where this device's kernels and tuning results are kept.
    pub fn cache(&self) -> crate::Cache {
        self.0.info.cache.get()
    }

    /// Uses `cache` from now on, in place of [`Cache::global`](crate::Cache::global).
    pub fn set_cache(&self, cache: crate::Cache) {
        self.0.info.cache.set(cache);
    }

    /// Turns the simulator's hazard checks off or on; they start on. A GPU has none, and ignores this.
    pub fn set_hazard_checks(&self, on: bool) {
        self.backend().set_hazard_checks(on);
    }

    /// Starts keeping the counters of each launch, for [`take_profile`](Self::take_profile). Only the simulator counts.
    pub fn start_profile(&self) -> Result<()> {
        self.backend().start_profile()
    }

    /// The launches since [`start_profile`](Self::start_profile) or the last call of this function, in order.
    pub fn take_profile(&self) -> Vec<LaunchProfile> {
        self.backend().take_profile()
    }

    /// Refuses `what` if it lives on `other`, whose addresses and handles mean nothing here.
    pub(crate) fn expect_same(&self, other: &Device, what: &'static str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        Err(Error::WrongDevice { what, expected: self.to_string(), found: other.to_string() })
    }

    fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }
}

/// Devices are equal when they share their memory: the same CUDA context, or the same opened simulator.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.backend().context() == other.backend().context()
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().spec.fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.backend.destroy_stream(self.setup_stream);
    }
}
