//! The driver's objects, and the rules by which queued work runs and captures break.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};

use bittile_sim::{Entry, Launch, Machine, Module};
use parking_lot::Mutex;

use crate::api::UserObject;
use crate::settings::{Plant, SETTINGS};
use crate::status::{Result, Status, require};

pub(crate) type Handle = usize;

/// The values of `CUstreamCaptureMode`.
pub(crate) const GLOBAL: u32 = 0;
pub(crate) const RELAXED: u32 = 2;

/// The handle of each context's default stream.
const DEFAULT_STREAM: Handle = 0;
/// `CU_STREAM_PER_THREAD`. All threads share one queue here, which is one of the orders that CUDA allows.
const PER_THREAD_STREAM: Handle = 2;

pub(crate) static DRIVER: Mutex<Driver> = Mutex::new(Driver {
    initialized: false,
    contexts: BTreeMap::new(),
    primaries: BTreeMap::new(),
    calls: BTreeMap::new(),
});

thread_local! {
    pub(crate) static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    pub(crate) static CAPTURE_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// Handles are never reused, so one that is stale, or of another context or kind, is simply not found.
pub(crate) fn insert<T>(table: &mut BTreeMap<Handle, T>, object: T) -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    let handle = NEXT.fetch_add(0x10, Ordering::Relaxed);
    table.insert(handle, object);
    handle
}

pub(crate) fn find<T>(table: &mut BTreeMap<Handle, T>, handle: Handle) -> Result<&mut T> {
    table.get_mut(&handle).ok_or(Status::InvalidHandle)
}

pub(crate) fn remove<T>(table: &mut BTreeMap<Handle, T>, handle: Handle) -> Result {
    table.remove(&handle).map(drop).ok_or(Status::InvalidHandle)
}

pub(crate) fn current_context() -> Handle {
    CONTEXT_STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(0)
}

pub(crate) struct Driver {
    pub initialized: bool,
    pub contexts: BTreeMap<Handle, Context>,
    /// Each device's primary context, and how often it is retained.
    pub primaries: BTreeMap<i32, (Handle, usize)>,
    pub calls: BTreeMap<&'static str, u64>,
}

impl Driver {
    /// The thread's current context, unless a kernel has ruined it.
    pub fn context(&mut self) -> Result<&mut Context> {
        let context = self.contexts.get_mut(&current_context()).ok_or(Status::InvalidContext)?;
        context.fault.map_or(Ok(context), Err)
    }

    /// The current context, for a call that may synchronise, and so breaks the captures that this thread must respect.
    pub fn context_outside_capture(&mut self) -> Result<&mut Context> {
        let (me, my_mode) = (thread::current().id(), CAPTURE_MODE.get());
        let streams = self.contexts.values_mut().flat_map(|context| context.streams.values_mut());
        let mut allowed = true;
        for capture in streams.filter_map(|stream| stream.capture.as_mut()) {
            let mine = capture.thread == me && capture.mode != RELAXED && my_mode != RELAXED;
            if mine || (capture.mode == GLOBAL && my_mode == GLOBAL) {
                (capture.broken, allowed) = (true, false);
            }
        }
        require(allowed, Status::CaptureUnsupported)?;
        self.context()
    }
}

pub(crate) struct Context {
    pub device: i32,
    pub machine: Machine,
    pub allocations: usize,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    pub modules: BTreeMap<Handle, LoadedModule>,
    pub functions: BTreeMap<Handle, Function>,
    pub linkers: BTreeMap<Handle, Linker>,
    pub graphs: BTreeMap<Handle, Graph>,
    pub executables: BTreeMap<Handle, Graph>,
    /// The references to user objects that the application holds.
    pub user_objects: BTreeMap<Handle, Vec<Arc<UserObject>>>,
    fault: Option<Status>,
}

#[derive(Default)]
pub(crate) struct Stream {
    pub non_blocking: bool,
    pub capture: Option<Capture>,
    pending: VecDeque<Work>,
    microseconds: f64,
}

pub(crate) struct Capture {
    pub thread: ThreadId,
    pub mode: u32,
    pub broken: bool,
    /// Also serves as the capture's id.
    pub graph: Handle,
    pub work: Vec<Work>,
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub work: Vec<Work>,
    pub objects: Vec<Arc<UserObject>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Fresh,
    Queued { stream: Handle },
    Done { microseconds: f64 },
}

pub(crate) struct LoadedModule {
    pub parsed: Module,
    pub ptx: String,
}

pub(crate) struct Function {
    pub module: Handle,
    pub entry: Entry,
    pub max_dynamic_shared_bytes: u32,
}

pub(crate) struct Linker {
    pub log: crate::api::ErrorLog,
    /// The `CUjit_target` that was asked for.
    pub target: Option<usize>,
    pub cubin: Option<Vec<u8>>,
}

#[derive(Clone)]
pub(crate) enum Work {
    Upload {
        to: u64,
        bytes: Arc<[u8]>,
    },
    Download {
        host: usize,
        from: u64,
        len: usize,
    },
    Fill {
        address: u64,
        len: u64,
        value: u8,
    },
    Copy {
        to: u64,
        from: u64,
        len: u64,
    },
    Free(u64),
    Record(Handle),
    /// Ends the launch of a graph, which keeps these alive until then.
    Release(Vec<Arc<UserObject>>),
    Kernel {
        function: Handle,
        launch: Launch,
        params: Arc<[u8]>,
    },
}

impl Context {
    pub fn new(device: i32) -> Self {
        Self {
            device,
            machine: Machine::with_capacity(SETTINGS.gpu, SETTINGS.memory),
            allocations: 0,
            streams: BTreeMap::from([(DEFAULT_STREAM, Stream::default()), (PER_THREAD_STREAM, Stream::default())]),
            events: BTreeMap::new(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            linkers: BTreeMap::new(),
            graphs: BTreeMap::new(),
            executables: BTreeMap::new(),
            user_objects: BTreeMap::new(),
            fault: None,
        }
    }

    pub fn live_objects(&self) -> usize {
        let code = self.modules.len() + self.linkers.len() + self.graphs.len() + self.executables.len();
        self.allocations + (self.streams.len() - 2) + self.events.len() + self.user_objects.len() + code
    }

    /// Fails, and breaks the capture, if `stream` is being captured.
    pub fn forbid_capture(&mut self, stream: Handle) -> Result {
        let Some(capture) = &mut find(&mut self.streams, stream)?.capture else { return Ok(()) };
        capture.broken = true;
        Err(Status::CaptureUnsupported)
    }

    pub fn queue(&mut self, handle: Handle, work: Work) -> Result {
        let stream = find(&mut self.streams, handle)?;
        if let Some(capture) = &mut stream.capture {
            capture.work.push(work);
            return require(!capture.broken, Status::CaptureInvalidated);
        }
        // The default stream and the blocking streams wait for each other.
        if !stream.non_blocking {
            self.drain_where(|other, stream| {
                !stream.non_blocking && (other == DEFAULT_STREAM) != (handle == DEFAULT_STREAM)
            })?;
        }
        find(&mut self.streams, handle)?.pending.push_back(work);
        Ok(())
    }

    pub fn drain_where(&mut self, wanted: impl Fn(Handle, &Stream) -> bool) -> Result {
        let handles: Vec<_> = self.streams.iter().filter(|(h, stream)| wanted(**h, stream)).map(|(h, _)| *h).collect();
        handles.into_iter().try_for_each(|handle| self.drain(handle))
    }

    /// Runs the work that is queued on a stream. Nothing runs before something waits for it.
    pub fn drain(&mut self, stream: Handle) -> Result {
        while let Some(work) = find(&mut self.streams, stream)?.pending.pop_front() {
            self.run(stream, work).inspect_err(|&status| self.fault = Some(status))?;
        }
        self.machine.synchronize();
        Ok(())
    }

    fn run(&mut self, stream: Handle, work: Work) -> Result {
        if !matches!(work, Work::Kernel { .. }) {
            self.machine.synchronize();
        }
        match work {
            Work::Upload { to, bytes } => self.machine.write(to, &bytes)?,
            Work::Download { host, from, len } => {
                // SAFETY: whoever asks for an asynchronous copy keeps its destination valid until the stream is done.
                self.machine.read(from, unsafe { std::slice::from_raw_parts_mut(host as *mut u8, len) })?
            }
            Work::Fill { address, len, value } => self.machine.fill(address, len, value)?,
            Work::Copy { to, from, len } => self.machine.copy(to, from, len)?,
            Work::Free(address) => {
                self.machine.free(address)?;
                self.allocations -= 1;
            }
            Work::Release(objects) => drop(objects),
            Work::Record(event) => {
                let microseconds = find(&mut self.streams, stream)?.microseconds;
                self.events.entry(event).and_modify(|event| *event = Event::Done { microseconds });
            }
            Work::Kernel { function, launch, params } => {
                let microseconds = self.run_kernel(function, &launch, &params)?;
                find(&mut self.streams, stream)?.microseconds += microseconds;
            }
        }
        Ok(())
    }

    /// Gives the planted time. Why a kernel failed goes to standard error, since a status cannot carry it.
    fn run_kernel(&self, function: Handle, launch: &Launch, params: &[u8]) -> Result<f64> {
        let function = self.functions.get(&function).ok_or(Status::LaunchFailed)?;
        let name = function.entry.name();
        let plants = plants_for(name, launch, &self.modules[&function.module].ptx);
        require(!plants.contains(&Plant::Fault), Status::LaunchFailed)?;
        if plants.contains(&Plant::Hang) {
            loop {
                thread::park();
            }
        }
        if !plants.contains(&Plant::Skip) {
            let launched = self.machine.launch(&function.entry, launch, params);
            let report = launched.inspect_err(|error| eprintln!("test driver: `{name}`: {error}"))?;
            print!("{}", report.printed);
            report.hazards.iter().for_each(|hazard| eprintln!("test driver: `{name}`: {hazard}"));
            require(report.hazards.is_empty(), Status::LaunchFailed)?;
        }
        let planted =
            plants.iter().find_map(|plant| if let Plant::Microseconds(time) = plant { Some(*time) } else { None });
        Ok(planted.unwrap_or(10.0))
    }
}

fn plants_for(name: &str, launch: &Launch, ptx: &str) -> Vec<Plant> {
    let dims = |[x, y, z]: [u32; 3]| format!("{x}x{y}x{z}");
    let (grid, block, shared) = (dims(launch.grid), dims(launch.block), launch.dynamic_shared_bytes);
    let summary = format!("{name} grid={grid} block={block} shared={shared}");
    let matching = SETTINGS.plants.iter().filter(|(pattern, _)| summary.contains(pattern) || ptx.contains(pattern));
    matching.map(|(_, plant)| *plant).collect()
}
