//! One simulated GPU: its memory, and launches on it.

use std::ops::Range;
use std::sync::Mutex;

use crate::bytes::any_set;
use crate::context::Context;
use crate::exec::run_grid;
use crate::memory::{Launches, Memory, PAGE, lock};
use crate::{Entry, Error, Gpu, Launch, Report, Result};

/// The bytes of device memory in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Allocated now.
    pub current: u64,
    /// The most that was ever allocated at once.
    pub peak: u64,
    /// The most that can be allocated at once.
    pub capacity: u64,
}

/// A simulated GPU with its memory. Threads can share it; their calls take turns.
pub struct Machine {
    gpu: Gpu,
    state: Mutex<State>,
}

struct State {
    memory: Memory,
    usage: MemoryUsage,
    launches: Launches,
}

impl std::fmt::Debug for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Machine").field("gpu", &self.gpu.id).finish_non_exhaustive()
    }
}

impl Machine {
    /// A machine with as much memory as the real GPU. Only what is written takes host memory.
    pub fn new(gpu: Gpu) -> Machine {
        Machine::with_capacity(gpu, gpu.memory_bytes)
    }

    /// A machine with `bytes` of memory.
    pub fn with_capacity(gpu: Gpu, bytes: u64) -> Machine {
        let usage = MemoryUsage { current: 0, peak: 0, capacity: bytes };
        Machine { gpu, state: Mutex::new(State { memory: Memory::default(), usage, launches: Launches::default() }) }
    }

    /// The GPU that is simulated.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// How much memory is in use.
    pub fn memory(&self) -> MemoryUsage {
        lock(&self.state).usage
    }

    /// Allocates uninitialised memory at a multiple of 256, and returns its device address.
    pub fn alloc(&self, bytes: u64) -> Result<u64> {
        let State { memory, usage, .. } = &mut *lock(&self.state);
        let available = usage.capacity - usage.current;
        let address = if bytes <= available { memory.allocate(bytes) } else { None };
        let address = address.ok_or(Error::OutOfMemory { requested: bytes, available })?;
        usage.current += bytes;
        usage.peak = usage.peak.max(usage.current);
        Ok(address)
    }

    /// Frees the allocation that starts at `address`.
    pub fn free(&self, address: u64) -> Result<()> {
        let mut state = lock(&self.state);
        state.usage.current -= state.memory.free(address)?;
        Ok(())
    }

    /// The addresses of the allocation that holds `address`.
    pub fn allocation(&self, address: u64) -> Option<Range<u64>> {
        lock(&self.state).memory.find(address, 1).ok().map(|found| found.start..found.start + found.size)
    }

    /// Copies from the host.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        lock(&self.state).write(address, bytes, None)
    }

    /// Copies to the host. Uninitialised bytes read as `0xff`.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (state, mut undefined) = (lock(&self.state), [0; PAGE]);
        for piece in state.memory.find(address, bytes.len() as u64)?.pieces(address, bytes.len()) {
            piece.page.bytes.read(piece.offset, &mut bytes[piece.range.clone()], &mut undefined[..piece.range.len()]);
        }
        Ok(())
    }

    /// Copies `len` bytes within the device. What was uninitialised stays so.
    pub fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        let state = lock(&self.state);
        let source = state.memory.find(from, len)?;
        let (mut data, mut undefined) = (vec![0; len as usize], vec![0; len as usize]);
        for piece in source.pieces(from, data.len()) {
            piece.page.bytes.read(piece.offset, &mut data[piece.range.clone()], &mut undefined[piece.range]);
        }
        state.write(to, &data, any_set(&undefined).then_some(&undefined))
    }

    /// Sets `len` bytes to one value.
    pub fn fill(&self, address: u64, len: u64, byte: u8) -> Result<()> {
        lock(&self.state).fill(address, len, Some(byte))
    }

    /// Makes `len` bytes uninitialised again, to show that a kernel does not depend on them.
    pub fn mark_uninitialized(&self, address: u64, len: u64) -> Result<()> {
        lock(&self.state).fill(address, len, None)
    }

    /// Declares all launches so far finished, so that a [dependent](Launch::dependent) one may read their results
    /// before its `griddepcontrol.wait`.
    pub fn synchronize(&self) {
        let launches = &mut lock(&self.state).launches;
        launches.finished = launches.current;
    }

    /// Runs a kernel to its end. `params` holds its parameters as [`Entry::params`] lays them out.
    ///
    /// Hazards are not errors: look at [`Report::hazards`].
    pub fn launch(&self, entry: &Entry, launch: &Launch, params: &[u8]) -> Result<Report> {
        let placement = launch.place(self.gpu, entry, params.len())?;
        let State { memory, launches, .. } = &mut *lock(&self.state);
        let previous = launches.current;
        *launches =
            Launches { current: previous + 1, finished: if launch.dependent { launches.finished } else { previous } };
        let context = Context::new(self.gpu, entry.program(), launch, placement, params, memory, *launches);
        let outcome = run_grid(&context)?;
        if outcome.waited_before_signal {
            launches.finished = previous;
        }
        Ok(outcome.report)
    }
}

impl State {
    fn write(&self, address: u64, data: &[u8], undefined: Option<&[u8]>) -> Result<()> {
        for mut piece in self.memory.find(address, data.len() as u64)?.pieces(address, data.len()) {
            let bytes = piece.page.for_host_write(piece.offset, piece.range.len());
            bytes.write(piece.offset, &data[piece.range.clone()], undefined.map(|bits| &bits[piece.range]));
        }
        Ok(())
    }

    fn fill(&self, address: u64, len: u64, byte: Option<u8>) -> Result<()> {
        for mut piece in self.memory.find(address, len)?.pieces(address, len as usize) {
            piece.page.for_host_write(piece.offset, piece.range.len()).fill(piece.offset, piece.range.len(), byte);
        }
        Ok(())
    }
}
