//! A queue of device work, and the state that must not be shared between queues.

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::counters::Counters;
use super::queue::{Holdings, Queue};
use super::{Buffer, Device, Event, Function, Graph, Launch};
use crate::backend::{Handle, Rows};
use crate::{Error, Result};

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
    counters: Counters,
    /// Set while [`Stream::capture`] runs, so that other launches need not take the lock below.
    capturing: AtomicBool,
    /// For the graph of [`Stream::capture`], if the stream is owned.
    holdings: Mutex<Option<Arc<Holdings>>>,
    /// The latest capture that an adopted stream was found in, by its id. The driver's graph owns the holdings.
    found: Mutex<Option<(u64, Weak<Holdings>)>>,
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
    /// A graph that you capture on it gets counters of its own, and keeps the kernels and the buffers that bittile
    /// allocated for as long as it can run.
    ///
    /// # Safety
    /// `stream` must be live now, and whenever the result is used.
    pub unsafe fn adopt(device: &Device, stream: *mut c_void) -> Result<Self> {
        device.backend().check_adopted_stream(stream as Handle)?;
        Ok(Self::wrap(device, stream as Handle, false))
    }

    fn wrap(device: &Device, handle: Handle, owned: bool) -> Self {
        Self(Arc::new(Inner {
            device: device.clone(),
            handle,
            owned,
            counters: Counters::default(),
            capturing: AtomicBool::new(false),
            holdings: Mutex::default(),
            found: Mutex::default(),
        }))
    }

    /// The device that runs this stream.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for everything queued so far. On a GPU, this is where a kernel's fault shows.
    pub fn synchronize(&self) -> Result<()> {
        self.expect_not_capturing("wait for the stream")?;
        self.device().backend().drop_after_graphs();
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
    /// The first call allocates them, without harming a capture. While an adopted stream is being captured, they are
    /// that graph's own, and stay allocated for as long as the stream too.
    pub fn counters(&self) -> Result<&Buffer> {
        Ok(self.0.counters.pin(&self.queue()?.counters()?))
    }

    /// Promises that no two of the graphs which are captured on this adopted stream from now on will run at the same
    /// time. They then share one set of counters.
    #[doc(hidden)]
    pub fn graphs_take_turns(&self) {
        self.0.counters.of_graphs.get_or_init(Mutex::default);
    }

    /// Queues a kernel. On a GPU this neither allocates nor waits, and can be captured. An empty grid does nothing.
    ///
    /// `params` holds the parameters in order, each at the next multiple of its declared alignment, with nothing after
    /// the last; [`Function::params`] builds it. The simulator runs the kernel before returning, and fails on a hazard.
    ///
    /// # Safety
    /// The kernel may do anything with the addresses in `params`: they must suit it, and stay allocated until it ends.
    pub unsafe fn launch(&self, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.queue()?.launch(function, launch, params) }
    }

    /// Records what `work` queues on this stream instead of running it. `work` may launch, fill and copy on the
    /// device; it may not allocate, load modules, copy to or from the host, or wait.
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        self.expect_not_capturing("start another capture")?;
        self.device().backend().begin_capture(self.handle())?;
        *self.0.holdings.lock() = self.0.owned.then(Arc::default);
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
        let holdings = self.0.holdings.lock().take();
        Ok(Graph::new(self.clone(), self.device().backend().end_capture(self.handle())?, holdings))
    }

    /// During a capture, makes the graph hold `buffer`; otherwise does nothing. Call it for each buffer whose address
    /// goes into a launch.
    pub fn keep_alive(&self, buffer: &Buffer) {
        // What fails here fails the launch too.
        if let Ok(queue) = self.queue() {
            queue.keep_alive(buffer);
        }
    }

    /// As [`keep_alive`](Self::keep_alive), for what holds a caller's memory.
    #[doc(hidden)]
    pub fn keep_guard(&self, guard: impl Send + Sync + 'static) -> Result<()> {
        self.queue().map(|queue| queue.keep(&Arc::new(guard)))
    }

    /// Looks up the capture that this stream is in. Only the driver knows that of an adopted stream.
    pub(crate) fn queue(&self) -> Result<Queue<'_>> {
        let graph = if self.is_adopted() {
            self.device().backend().capture_id(self.handle())?.map(|id| self.holdings_of(id)).transpose()?
        } else if self.0.capturing.load(Ordering::Relaxed) {
            self.0.holdings.lock().clone()
        } else {
            None
        };
        Ok(Queue { stream: self, graph })
    }

    fn holdings_of(&self, capture: u64) -> Result<Arc<Holdings>> {
        let mut found = self.0.found.lock();
        if let Some(holdings) = found.as_ref().filter(|(id, _)| *id == capture).and_then(|(_, known)| known.upgrade()) {
            return Ok(holdings);
        }
        let holdings = Arc::<Holdings>::default();
        self.device().backend().give_to_graph(self.handle(), holdings.clone())?;
        *found = Some((capture, Arc::downgrade(&holdings)));
        Ok(holdings)
    }

    pub(super) fn is_adopted(&self) -> bool {
        !self.0.owned
    }

    pub(super) fn own_counters(&self) -> &Counters {
        &self.0.counters
    }

    /// A simulated kernel that is stopped midway leaves the counters dirty, and the device lives on. A GPU does not.
    pub(super) fn recover(&self, ran: Result<()>) -> Result<()> {
        if ran.is_err()
            && self.device().is_simulated()
            && let Some(counters) = self.0.counters.existing()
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
        self.device.backend().drop_after_graphs();
        if self.owned {
            self.device.backend().destroy_stream(self.handle);
        }
    }
}
