//! The backend that runs PTX on the CPU.
//!
//! Work runs when it is queued, so streams are in order by construction and events have nothing to wait for. A capture
//! keeps the work as a list instead, and a replay runs the list.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use bittile_sim::{self as sim, Gpu, Machine};
use parking_lot::Mutex;

use super::{Backend, Handle, LoadedFunction, Rows};
use crate::{
    DeviceInfo, DeviceSpec, Error, Function, Hazard, Launch, LaunchProfile, Result, SourceCounts, TensorMap,
    TensorMapSpec, Version,
};

/// The newest PTX whose rules the simulator follows.
const MAX_PTX_VERSION: Version = Version::new(9, 0);

pub(crate) fn gpu_names() -> Vec<&'static str> {
    Gpu::ALL.iter().map(|gpu| gpu.id).collect()
}

pub(crate) fn is_simulated(name: &str) -> bool {
    Gpu::named(name).is_some()
}

pub(crate) fn open(name: &str) -> Result<Box<dyn Backend>> {
    let gpu = Gpu::named(name).ok_or_else(|| Error::UnknownDevice { name: format!("sim:{name}") })?;
    Ok(Box::new(Simulator {
        machine: Machine::new(gpu),
        hazard_checks: AtomicBool::new(true),
        launches: AtomicU64::new(0),
        next_handle: AtomicUsize::new(1),
        profile: Mutex::default(),
        modules: Mutex::default(),
        captures: Mutex::default(),
        graphs: Mutex::default(),
        entries: Mutex::default(),
    }))
}

struct Simulator {
    machine: Machine,
    hazard_checks: AtomicBool,
    /// Seeds each launch's order of blocks and warps, so that a result that depends on the order shows.
    launches: AtomicU64,
    next_handle: AtomicUsize,
    profile: Mutex<Option<Vec<LaunchProfile>>>,
    modules: Mutex<HashMap<Handle, sim::Module>>,
    /// Each kernel that was looked up, with its module.
    entries: Mutex<HashMap<Handle, (Handle, sim::Entry)>>,
    /// The work recorded so far on each capturing stream.
    captures: Mutex<HashMap<Handle, Vec<Work>>>,
    graphs: Mutex<HashMap<Handle, Arc<[Work]>>>,
}

enum Work {
    Fill { address: u64, len: u64, value: u8 },
    Copy { to: u64, from: u64, len: u64 },
    Launch { function: Function, launch: Launch, params: Vec<u8> },
}

impl Simulator {
    fn new_handle(&self) -> Handle {
        self.next_handle.fetch_add(1, Ordering::Relaxed)
    }

    /// The machine, told that no earlier kernel can overlap what comes next.
    fn idle(&self) -> &Machine {
        self.machine.synchronize();
        &self.machine
    }

    fn queue(&self, stream: Handle, work: Work) -> Result<()> {
        if let Some(captured) = self.captures.lock().get_mut(&stream) {
            captured.push(work);
            return Ok(());
        }
        self.run(&work)
    }

    fn run(&self, work: &Work) -> Result<()> {
        match work {
            Work::Fill { address, len, value } => self.idle().fill(*address, *len, *value).map_err(refusal),
            Work::Copy { to, from, len } => self.idle().copy(*to, *from, *len).map_err(refusal),
            Work::Launch { function, launch, params } => self.run_kernel(function, launch, params),
        }
    }

    fn run_kernel(&self, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
        let entry = self.entries.lock()[&function.handle()].1.clone();
        let Launch { grid, block, shared_bytes, dependent, cluster } = *launch;
        let mut options = sim::Launch::new(grid, block);
        options.dynamic_shared_bytes = shared_bytes;
        options.cluster = cluster;
        options.dependent = dependent;
        options.seed = self.launches.fetch_add(1, Ordering::Relaxed);
        options.hazards = self.hazard_checks.load(Ordering::Relaxed);
        options.profile = self.profile.lock().is_some();

        let report = self.machine.launch(&entry, &options, params).map_err(|error| stopped(function, error))?;
        print!("{}", report.printed);
        let kernel = function.name().to_owned();
        for warning in &report.warnings {
            log::info!("`{kernel}`: {}", with_source(function, warning));
        }
        if let (Some(profile), Some(counters)) = (&mut *self.profile.lock(), report.profile) {
            let source_lines = by_source(function, &counters);
            profile.push(LaunchProfile { kernel: kernel.clone(), grid, block, shared_bytes, counters, source_lines });
        }
        let hazards: Vec<_> = report.hazards.iter().map(|hazard| with_source(function, hazard)).collect();
        if hazards.is_empty() { Ok(()) } else { Err(Error::Hazards { kernel, hazards }) }
    }
}

fn locate(function: &Function, ptx_line: u32) -> Option<String> {
    function.source().locate(ptx_line).map(str::to_owned)
}

fn by_source(function: &Function, profile: &sim::Profile) -> Vec<SourceCounts> {
    let mut lines = BTreeMap::new();
    for line in &profile.lines {
        let counts = lines
            .entry(function.source().locate(line.line))
            .or_insert_with(|| SourceCounts { location: locate(function, line.line), ..SourceCounts::default() });
        counts.instructions += line.executions;
        counts.bank_conflicts += line.bank_conflicts;
        counts.global_bytes += line.global_bytes;
        counts.global_sectors += line.global_sectors;
    }
    let mut lines = Vec::from_iter(lines.into_values());
    lines.sort_by_key(|line| Reverse(line.instructions));
    lines
}

fn with_source(function: &Function, hazard: &sim::Hazard) -> Hazard {
    Hazard {
        kind: hazard.kind.name(),
        ptx_line: hazard.access.line,
        location: locate(function, hazard.access.line),
        other_location: hazard.other.and_then(|other| locate(function, other.line)),
        message: hazard.to_string(),
    }
}

fn stopped(function: &Function, error: sim::Error) -> Error {
    let kernel = function.name().to_owned();
    match error {
        sim::Error::InvalidLaunch(reason) => Error::BadLaunch { kernel, reason },
        sim::Error::Fault { line, ref printed, .. } => {
            print!("{printed}");
            Error::Fault { kernel, location: locate(function, line), message: error.to_string() }
        }
        error => refusal(error),
    }
}

fn refusal(error: sim::Error) -> Error {
    match error {
        sim::Error::OutOfMemory { requested, available } => Error::OutOfMemory { requested, free: available },
        sim::Error::Parse { .. } | sim::Error::WrongTarget { .. } => Error::InvalidPtx { message: error.to_string() },
        error => Error::invalid(error.to_string()),
    }
}

impl Backend for Simulator {
    fn info(&self) -> Result<DeviceInfo> {
        let gpu = self.machine.gpu();
        Ok(DeviceInfo {
            spec: DeviceSpec::Sim(gpu.id.to_owned()),
            name: gpu.name.to_owned(),
            compute_capability: Version::new(gpu.compute_capability.0, gpu.compute_capability.1),
            sm_count: gpu.sm_count,
            shared_bytes_per_block: gpu.shared_bytes_per_block,
            shared_bytes_per_sm: gpu.shared_bytes_per_sm,
            memory_bytes: gpu.memory_bytes,
            driver_version: None,
            max_ptx_version: MAX_PTX_VERSION,
            cache: Default::default(),
        })
    }

    fn context(&self) -> Handle {
        std::ptr::from_ref(self).addr()
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        self.machine.alloc(len as u64).map_err(refusal)
    }

    fn free(&self, address: u64) -> bool {
        let freed = self.machine.free(address);
        debug_assert!(freed.is_ok(), "only `allocate`'s addresses are freed, once each");
        freed.is_ok()
    }

    fn upload(&self, _stream: Handle, to: Rows, bytes: &[u8]) -> Result<()> {
        let machine = self.idle();
        bytes.chunks(to.row_bytes).zip(to.addresses()).try_for_each(|(row, at)| machine.write(at, row)).map_err(refusal)
    }

    fn download(&self, _stream: Handle, from: Rows, bytes: &mut [u8]) -> Result<()> {
        let machine = self.idle();
        let mut rows = bytes.chunks_mut(from.row_bytes).zip(from.addresses());
        rows.try_for_each(|(row, at)| machine.read(at, row)).map_err(refusal)
    }

    fn fill(&self, stream: Handle, address: u64, len: usize, value: u8) -> Result<()> {
        self.queue(stream, Work::Fill { address, len: len as u64, value })
    }

    fn copy(&self, stream: Handle, to: u64, from: u64, len: usize) -> Result<()> {
        self.queue(stream, Work::Copy { to, from, len: len as u64 })
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(self.new_handle())
    }

    fn check_adopted_stream(&self, _stream: Handle) -> Result<()> {
        Err(Error::Unsupported { what: "the simulator cannot adopt a CUDA stream" })
    }

    fn destroy_stream(&self, _stream: Handle) {}

    fn synchronize(&self, _stream: Handle) -> Result<()> {
        self.machine.synchronize();
        Ok(())
    }

    fn is_capturing(&self, stream: Handle) -> Result<bool> {
        Ok(self.captures.lock().contains_key(&stream))
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.captures.lock().entry(stream).or_default();
        Ok(())
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (graph, work) = (self.new_handle(), self.captures.lock().remove(&stream).unwrap_or_default());
        self.graphs.lock().insert(graph, work.into());
        Ok(graph)
    }

    fn replay(&self, graph: Handle, _stream: Handle) -> Result<()> {
        let work = self.graphs.lock()[&graph].clone();
        self.machine.synchronize();
        work.iter().try_for_each(|work| self.run(work))
    }

    fn destroy_graph(&self, graph: Handle) {
        self.graphs.lock().remove(&graph);
    }

    fn create_event(&self) -> Result<Handle> {
        Ok(self.new_handle())
    }

    fn record_event(&self, _event: Handle, _stream: Handle) -> Result<()> {
        Ok(())
    }

    fn wait_for_event(&self, stream: Handle, _event: Handle) -> Result<()> {
        self.synchronize(stream)
    }

    fn elapsed(&self, _start: Handle, _end: Handle) -> Result<Duration> {
        Err(Error::Unsupported { what: "the simulator measures no time" })
    }

    fn destroy_event(&self, _event: Handle) {}

    fn assemble(&self, _ptx: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn load_module(&self, ptx: &str, _cubin: Option<&[u8]>) -> Result<Handle> {
        let module = sim::Module::parse(ptx).map_err(refusal)?;
        module.check(self.machine.gpu()).map_err(refusal)?;
        let handle = self.new_handle();
        self.modules.lock().insert(handle, module);
        Ok(handle)
    }

    fn unload_module(&self, module: Handle) {
        self.modules.lock().remove(&module);
        self.entries.lock().retain(|_, (owner, _)| *owner != module);
    }

    fn function(&self, module: Handle, name: &str, shared_bytes: u32) -> Result<LoadedFunction> {
        let entry = self.modules.lock()[&module].entry(name).map_err(refusal)?;
        let max_dynamic_shared_bytes = shared_bytes.saturating_sub(entry.static_shared_bytes());
        let handle = self.new_handle();
        self.entries.lock().insert(handle, (module, entry));
        Ok(LoadedFunction { handle, max_dynamic_shared_bytes })
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let map = sim::TensorMap {
            data_type: spec.element,
            address: spec.address,
            dims: spec.dims[..spec.rank].to_vec(),
            strides: spec.strides[..spec.rank - 1].to_vec(),
            box_dims: spec.tile[..spec.rank].to_vec(),
            element_strides: spec.element_strides[..spec.rank].to_vec(),
            interleave: spec.interleave,
            swizzle: spec.swizzle,
            l2_promotion: spec.l2_promotion,
            oob_fill: spec.fill,
        };
        map.encode().map(TensorMap).map_err(refusal)
    }

    fn launch(&self, stream: Handle, function: &Function, launch: &Launch, params: &[u8]) -> Result<()> {
        self.queue(stream, Work::Launch { function: function.clone(), launch: *launch, params: params.to_vec() })
    }

    fn mark_uninitialized(&self, address: u64, len: usize) -> Result<()> {
        self.machine.mark_uninitialized(address, len as u64).map_err(refusal)
    }

    fn set_hazard_checks(&self, on: bool) {
        self.hazard_checks.store(on, Ordering::Relaxed);
    }

    fn start_profile(&self) -> Result<()> {
        self.profile.lock().get_or_insert_default();
        Ok(())
    }

    fn take_profile(&self) -> Vec<LaunchProfile> {
        self.profile.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }
}
