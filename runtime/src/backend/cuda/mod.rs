//! The backend for NVIDIA GPUs, through the driver API.

mod code;
mod context;
mod driver;
mod graph;
mod retired;

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUgraphExec, CUresult, CUstream};

use self::context::Context;
use self::driver::{Versioned, call};
use super::{Backend, Handle, Kept, LoadedFunction, Rows};
use crate::{DeviceInfo, Error, Function, Launch, Result, TensorMap, TensorMapSpec};

pub(crate) struct Cuda {
    context: Context,
}

/// Makes one driver call with the context current.
macro_rules! in_context {
    ($cuda:expr, $($call:tt)*) => {
        // SAFETY: `Backend`'s caller passes live handles and checked ranges; any pointer is to a local of the right type.
        $cuda.context.enter(|| unsafe { call!($($call)*) })
    };
}

/// Makes one driver call that releases a resource.
macro_rules! release {
    ($cuda:expr, $($call:tt)*) => {
        // SAFETY: the resource's owner is being dropped, so this is its last use.
        $cuda.context.release(|| unsafe { call!($($call)*) })
    };
}

impl Cuda {
    pub fn count() -> Result<u32> {
        context::device_count()
    }

    pub fn open(ordinal: u32) -> Result<Self> {
        Ok(Self { context: Context::primary(ordinal)? })
    }

    pub fn adopt(context: Handle) -> Result<Self> {
        Ok(Self { context: Context::adopt(context)? })
    }

    /// Waits even if queueing failed midway: the host memory is borrowed, and earlier copies may still be using it.
    fn finish_copies(&self, stream: Handle, queued: Result<()>) -> Result<()> {
        queued.and(self.synchronize(stream))
    }
}

impl Backend for Cuda {
    fn info(&self) -> Result<DeviceInfo> {
        self.context.info()
    }

    fn context(&self) -> Handle {
        self.context.handle
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let (mut address, mut free, mut total) = (0, 0, 0);
        match in_context!(self, cuMemAlloc_v2(&mut address, len)) {
            Err(Error::Driver { code, .. }) if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 => {
                in_context!(self, cuMemGetInfo_v2(&mut free, &mut total))?;
                Err(Error::OutOfMemory { requested: len as u64, free: free as u64 })
            }
            allocated => allocated.map(|()| address),
        }
    }

    fn free(&self, address: u64) -> bool {
        release!(self, cuMemFree_v2(address))
    }

    fn upload(&self, stream: Handle, to: Rows, bytes: &[u8]) -> Result<()> {
        let queued = bytes.chunks(to.row_bytes).zip(to.addresses()).try_for_each(|(row, address)| {
            in_context!(self, cuMemcpyHtoDAsync_v2(address, row.as_ptr().cast(), row.len(), stream as CUstream))
        });
        self.finish_copies(stream, queued)
    }

    fn download(&self, stream: Handle, from: Rows, bytes: &mut [u8]) -> Result<()> {
        let queued = bytes.chunks_mut(from.row_bytes).zip(from.addresses()).try_for_each(|(row, address)| {
            in_context!(self, cuMemcpyDtoHAsync_v2(row.as_mut_ptr().cast(), address, row.len(), stream as CUstream))
        });
        self.finish_copies(stream, queued)
    }

    fn fill(&self, stream: Handle, address: u64, len: usize, value: u8) -> Result<()> {
        in_context!(self, cuMemsetD8Async(address, value, len, stream as CUstream))
    }

    fn copy(&self, stream: Handle, to: u64, from: u64, len: usize) -> Result<()> {
        in_context!(self, cuMemcpyDtoDAsync_v2(to, from, len, stream as CUstream))
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = ptr::null_mut();
        in_context!(self, cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(stream as Handle)
    }

    fn check_adopted_stream(&self, stream: Handle) -> Result<()> {
        let mut owner = ptr::null_mut();
        in_context!(self, cuStreamGetCtx(stream as CUstream, &mut owner))?;
        if owner as Handle != self.context.handle {
            return Err(Error::invalid("the stream to adopt belongs to another context than the device"));
        }
        Ok(())
    }

    fn destroy_stream(&self, stream: Handle) {
        release!(self, cuStreamDestroy_v2(stream as CUstream));
    }

    fn synchronize(&self, stream: Handle) -> Result<()> {
        in_context!(self, cuStreamSynchronize(stream as CUstream))
    }

    fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        in_context!(self, cuStreamIsCapturing(stream as CUstream, &mut status))?;
        Ok(status != none)
    }

    fn beside_capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.context.relaxed(work)
    }

    fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        if !self.is_capturing(stream)? {
            return Ok(None);
        }
        Ok(graph::being_captured(&self.context, stream)?.map(|capture| capture.id))
    }

    fn give_to_graph(&self, stream: Handle, kept: Kept) -> Result<()> {
        graph::being_captured(&self.context, stream)?.map_or(Ok(()), |capture| capture.hold(&self.context, kept))
    }

    fn drop_after_graphs(&self) {
        retired::drop_held(&self.context);
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        // Other threads stay free to allocate and load while this one captures.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let mut captures = retired::OWN_CAPTURES.lock();
        in_context!(self, cuStreamBeginCapture_v2(stream as CUstream, mode))?;
        *captures += 1;
        Ok(())
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        let ended = in_context!(self, cuStreamEndCapture(stream as CUstream, &mut graph));
        *retired::OWN_CAPTURES.lock() -= 1;
        ended?;
        let instantiated = in_context!(self, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        release!(self, cuGraphDestroy(graph));
        instantiated.map(|()| executable as Handle)
    }

    fn replay(&self, graph: Handle, stream: Handle) -> Result<()> {
        in_context!(self, cuGraphLaunch(graph as CUgraphExec, stream as CUstream))
    }

    fn destroy_graph(&self, graph: Handle) {
        release!(self, cuGraphExecDestroy(graph as CUgraphExec));
    }

    fn create_event(&self) -> Result<Handle> {
        let mut event = ptr::null_mut();
        in_context!(self, cuEventCreate(&mut event, 0))?;
        Ok(event as Handle)
    }

    fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        in_context!(self, cuEventRecord(event as CUevent, stream as CUstream))
    }

    fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        in_context!(self, cuStreamWaitEvent(stream as CUstream, event as CUevent, 0))
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
        // SAFETY: that is the signature in cuda.h.
        static ELAPSED: Versioned<ElapsedTime> = unsafe { Versioned::new(c"cuEventElapsedTime") };
        let (start, end, mut milliseconds) = (start as CUevent, end as CUevent, 0.0);
        in_context!(self, cuEventSynchronize(start))?;
        in_context!(self, cuEventSynchronize(end))?;
        // SAFETY: the events are live, and `milliseconds` is a valid destination.
        self.context.enter(|| ELAPSED.call(|elapsed| unsafe { elapsed(&mut milliseconds, start, end) }))?;
        Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3)
            .map_err(|_| Error::invalid("the event happened before the start event"))
    }

    fn destroy_event(&self, event: Handle) {
        release!(self, cuEventDestroy_v2(event as CUevent));
    }

    fn assemble(&self, ptx: &str) -> Result<Option<Vec<u8>>> {
        // Only the linker hands out cubins.
        if crate::device::ptx_header::must_not_be_linked(ptx) {
            return Ok(None);
        }
        self.context.enter(|| code::assemble(ptx)).map(Some)
    }

    fn load_module(&self, ptx: &str, cubin: Option<&[u8]>) -> Result<Handle> {
        self.context.enter(|| code::load(ptx, cubin))
    }

    fn unload_module(&self, module: Handle) {
        retired::add_module(&self.context, module);
    }

    fn unload_retired_modules(&self) {
        retired::unload_modules(&self.context);
    }

    fn function(&self, module: Handle, name: &str, shared_bytes: u32) -> Result<LoadedFunction> {
        self.context.enter(|| code::function(module, name, shared_bytes))
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        self.context.enter(|| code::encode_tensor_map(spec))
    }

    fn launch(&self, stream: Handle, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
        self.context.enter(|| code::launch(stream, function, launch, params))
    }
}
