//! The operations that a kind of device has to provide, on bare addresses and handles.
//!
//! The device layer is the only caller. It has already checked bounds, devices and capture state, passes no empty
//! ranges, and keeps every handle alive while it is used.

pub(crate) mod cuda;
#[cfg(feature = "sim")]
mod sim;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "sim")]
pub(crate) use sim::{gpu_names as simulated_gpus, is_simulated, open as simulator};

use crate::{DeviceInfo, Error, Function, Launch, LaunchProfile, Result, TensorMap, TensorMapSpec};

/// A stream, event, graph, module or function, as its backend knows it.
pub(crate) type Handle = usize;

/// Something that a graph's work uses, held only so that it is not freed.
pub(crate) type Kept = Arc<dyn Any + Send + Sync>;

/// Equally spaced runs of device bytes, whose host side is dense.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub address: u64,
    pub row_bytes: usize,
    pub pitch: usize,
}

impl Rows {
    pub fn dense(address: u64, len: usize) -> Self {
        Self { address, row_bytes: len, pitch: len }
    }

    pub fn addresses(self) -> impl Iterator<Item = u64> {
        (0..).map(move |row| self.address + row * self.pitch as u64)
    }
}

pub(crate) struct LoadedFunction {
    pub handle: Handle,
    pub max_dynamic_shared_bytes: u32,
}

/// Releasing cannot fail: after a fault the driver refuses every call, and the fault has been reported already.
pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> Result<DeviceInfo>;
    /// Equal for backends that share their memory.
    fn context(&self) -> Handle;

    fn allocate(&self, len: usize) -> Result<u64>;
    /// Says whether it could.
    fn free(&self, address: u64) -> bool;
    /// Returns when the copy is complete, as does `download`.
    fn upload(&self, stream: Handle, to: Rows, bytes: &[u8]) -> Result<()>;
    fn download(&self, stream: Handle, from: Rows, bytes: &mut [u8]) -> Result<()>;
    fn fill(&self, stream: Handle, address: u64, len: usize, value: u8) -> Result<()>;
    fn copy(&self, stream: Handle, to: u64, from: u64, len: usize) -> Result<()>;

    fn create_stream(&self) -> Result<Handle>;
    fn check_adopted_stream(&self, stream: Handle) -> Result<()>;
    fn destroy_stream(&self, stream: Handle);
    fn synchronize(&self, stream: Handle) -> Result<()>;

    fn is_capturing(&self, stream: Handle) -> Result<bool>;
    fn begin_capture(&self, stream: Handle) -> Result<()>;
    fn end_capture(&self, stream: Handle) -> Result<Handle>;
    fn replay(&self, graph: Handle, stream: Handle) -> Result<()>;
    fn destroy_graph(&self, graph: Handle);

    fn create_event(&self) -> Result<Handle>;
    fn record_event(&self, event: Handle, stream: Handle) -> Result<()>;
    fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()>;
    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration>;
    fn destroy_event(&self, event: Handle);

    fn assemble(&self, ptx: &str) -> Result<Option<Vec<u8>>>;
    fn load_module(&self, ptx: &str, cubin: Option<&[u8]>) -> Result<Handle>;
    fn unload_module(&self, module: Handle);
    /// Finds a kernel, and lets it use `shared_bytes` of shared memory, its static share included.
    fn function(&self, module: Handle, name: &str, shared_bytes: u32) -> Result<LoadedFunction>;
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;
    fn launch(&self, stream: Handle, function: &Function, launch: &Launch, params: &[u8]) -> Result<()>;

    /// Runs `work`, which may allocate and use other streams, without harming a capture that the caller has begun.
    fn beside_capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }

    /// The number of the capture that an adopted stream is in. No two captures of a process have the same.
    fn capture_id(&self, _stream: Handle) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Makes the graph that an adopted stream is capturing hold `kept`, for as long as it or a copy of it can run.
    fn give_to_graph(&self, _stream: Handle, _kept: Kept) -> Result<()> {
        Ok(())
    }

    /// Drops what the caller's graphs held, where that could not be done when they were destroyed.
    fn drop_after_graphs(&self) {}

    /// Finishes `unload_module`. Call it only just after an allocation, which shows that no capture can be harmed.
    fn unload_retired_modules(&self) {}

    fn mark_uninitialized(&self, _address: u64, _len: usize) -> Result<()> {
        Ok(())
    }

    fn set_hazard_checks(&self, _on: bool) {}

    fn start_profile(&self) -> Result<()> {
        Err(Error::Unsupported { what: "only the simulator counts instructions; profile on a `sim:` device" })
    }

    fn take_profile(&self) -> Vec<LaunchProfile> {
        Vec::new()
    }
}

#[cfg(not(feature = "sim"))]
pub(crate) fn simulated_gpus() -> Vec<&'static str> {
    Vec::new()
}

#[cfg(not(feature = "sim"))]
pub(crate) fn is_simulated(_: &str) -> bool {
    false
}

#[cfg(not(feature = "sim"))]
pub(crate) fn simulator(gpu: &str) -> Result<Box<dyn Backend>> {
    Err(Error::UnknownDevice { name: format!("sim:{gpu}") })
}
