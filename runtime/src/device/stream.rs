//! A queue of device work, and the state that must not be shared between queues.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Buffer, Device, Event, Function, Graph, Launch};
use crate::backend::{Handle, Rows};
use crate::{Error, Result};

/// Something that a graph's work uses, held only so that it is not freed.
pub(super) type Kept = Arc<dyn Any + Send + Sync>;

thread_local! {
    /// Whether this thread is inside [`Stream::capture`], where the driver forbids it to allocate or wait.
    static THREAD_CAPTURES: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn expect_thread_not_capturing(action: &'static str) -> Result<()> {
    if THREAD_CAPTURES.get() { Err(Error::Capturing { action }) } else { Ok(()) }
}

/// Work on one stream runs in the order it was queued. Clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    device: Device,
    handle: Handle,
    owned: bool,
    counters: OnceLock<Buffer>,
    /// Set while [`Stream::capture`] runs, so that other launches need not take the lock below.
    capturing: AtomicBool,
    kept: Mutex<Vec<Kept>>,
}

impl Stream {
    /// How many `u32`s [`counters`](Self::counters) holds.
    pub const COUNTERS: usize = 1 << 16;

    /// Creates a stream. It does not synchronise with CUDA's default stream.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self::wrap(device, device.backend().create_stream()?, true))
    }

    /// Queues work on a `CUstream` of the caller's; null is the default stream. Adopt a stream once and keep the
    /// result, because it owns the stream's [`counters`](Self::counters).
    ///
    /// # Safety
    /// `stream` must be live and outlive the result. A graph that the caller captures on it must not be launched
    /// after the result, or a buffer or function that the graph uses, is dropped.
    pub unsafe fn adopt(device: &Device, stream: *mut c_void) -> Result<Self> {
        device.backend().check_adopted_stream(stream as Handle)?;
        Ok(Self::wrap(device, stream as Handle, false))
    }

    fn wrap(device: &Device, handle: Handle, owned: bool) -> Self {
        Self(Arc::new(Inner {
            device: device.clone(),
            handle,
            owned,
            counters: OnceLock::new(),
            capturing: AtomicBool::new(false),
            kept: Mutex::default(),
        }))
    }

    /// The device that runs this stream.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for everything queued so far. On a GPU, this is where a kernel's fault shows.
    pub fn synchronize(&self) -> Result<()> {
        self.expect_not_capturing("wait for the stream")?;
        self.device().backend().synchronize(self.handle())
    }

    /// Makes later work wait until `event` has happened. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.device().expect_same(event.device(), "event")?;
        self.expect_not_capturing("wait for an event")?;
        self.device().backend().wait_for_event(self.handle(), event.handle())
    }

    /// This stream's arrival counters for split-K: [`COUNTERS`](Self::COUNTERS) `u32`s that no other stream shares.
    /// They are zero when a kernel starts, and the kernel must leave them zero.
    ///
    /// The first call allocates them. Make it ahead of time where a launch must not allocate. A capture that you have
    /// begun with your own calls to the driver is not harmed by it.
    pub fn counters(&self) -> Result<&Buffer> {
        if let Some(counters) = self.0.counters.get() {
            return Ok(counters);
        }
        // An engine may capture on a stream of its own, which nothing has run on before.
        self.device().backend().beside_capture(&mut || {
            let counters = Buffer::zeros(self.device(), Self::COUNTERS * size_of::<u32>())?;
            self.0.counters.get_or_init(|| counters);
            Ok(())
        })?;
        self.counters()
    }

    /// Queues a kernel. On a GPU this neither allocates nor waits, and can be captured. An empty grid does nothing.
    ///
    /// `params` holds the parameters in order, each at the next multiple of its declared alignment, with nothing after
    /// the last; [`Function::params`] builds it. The simulator runs the kernel before returning, and fails on a hazard.
    ///
    /// # Safety
    /// The kernel may do anything with the addresses in `params`: they must suit it, and stay allocated until it ends.
    pub unsafe fn launch(&self, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
        self.device().expect_same(function.device(), "kernel")?;
        function.check_launch(launch, params)?;
        if launch.grid.contains(&0) {
            return Ok(());
        }
        self.keep(&function.0);
        // Starting early is only safe for code that waits for its predecessor.
        let launch = launch.dependent(launch.dependent && function.waits_for_predecessor());
        let launched = self.device().backend().launch(self.handle(), function, &launch, params);
        self.recover(launched)
    }

    /// Records what `work` queues on this stream instead of running it. `work` may launch, fill and copy on the
    /// device; it may not allocate, load modules, copy to or from the host, or wait.
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        self.expect_not_capturing("start another capture")?;
        self.counters()?;
        self.device().backend().begin_capture(self.handle())?;
        self.0.capturing.store(true, Ordering::Relaxed);
        THREAD_CAPTURES.set(true);
        // The guard ends the capture when `work` fails or panics, so that the stream stays usable.
        let capture = scopeguard::guard((), |()| drop(self.end_capture()));
        work()?;
        scopeguard::ScopeGuard::into_inner(capture);
        Ok(self.end_capture()?)
    }

    fn end_capture(&self) -> Result<Graph> {
        self.0.capturing.store(false, Ordering::Relaxed);
        THREAD_CAPTURES.set(false);
        let kept = std::mem::take(&mut *self.0.kept.lock());
        Ok(Graph::new(self.clone(), self.device().backend().end_capture(self.handle())?, kept))
    }

    /// During [`capture`](Self::capture), makes the graph hold `buffer`; otherwise does nothing. Call it for each
    /// buffer whose address goes into a launch.
    pub fn keep_alive(&self, buffer: &Buffer) {
        self.keep(&buffer.0);
    }

    fn keep<T: Any + Send + Sync>(&self, used: &Arc<T>) {
        if self.0.capturing.load(Ordering::Relaxed) {
            self.0.kept.lock().push(used.clone());
        }
    }

    /// A simulated kernel that is stopped midway leaves the counters dirty, and the device lives on. A GPU does not.
    pub(super) fn recover(&self, ran: Result<()>) -> Result<()> {
        if let (Err(_), Some(counters)) = (&ran, self.0.counters.get())
            && self.device().is_simulated()
        {
            counters.fill(self, 0, counters.len(), 0)?;
        }
        ran
    }

    pub(super) fn upload(&self, to: Rows, bytes: &[u8]) -> Result<()> {
        self.expect_not_capturing("copy from the host")?;
        if bytes.is_empty() { Ok(()) } else { self.device().backend().upload(self.handle(), to, bytes) }
    }

    pub(super) fn download(&self, from: Rows, bytes: &mut [u8]) -> Result<()> {
        self.expect_not_capturing("copy to the host")?;
        if bytes.is_empty() { Ok(()) } else { self.device().backend().download(self.handle(), from, bytes) }
    }

    /// Asks first, because the driver answers a forbidden call by invalidating the capture, which may be the caller's.
    pub(super) fn expect_not_capturing(&self, action: &'static str) -> Result<()> {
        expect_thread_not_capturing(action)?;
        if self.device().backend().is_capturing(self.handle())? { Err(Error::Capturing { action }) } else { Ok(()) }
    }

    pub(super) fn handle(&self) -> Handle {
        self.0.handle
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.handle(), self.device())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.owned {
            self.device.backend().destroy_stream(self.handle);
        }
    }
}
