//! Loaded code: modules, and the kernels in them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::ptx_header::{self, Entry};
use super::stream::expect_thread_not_capturing;
use super::{Device, Launch, Params, SourceMap};
use crate::backend::{Handle, LoadedFunction};
use crate::{Error, Result};

/// PTX loaded on a device.
#[derive(Clone)]
pub struct Module(Arc<LoadedModule>);

struct LoadedModule {
    device: Device,
    handle: Handle,
    entries: Vec<Entry>,
}

impl Module {
    /// Loads PTX. On a GPU the driver assembles it first, which [`load_cubin`](Self::load_cubin) avoids.
    pub fn load(device: &Device, ptx: &str) -> Result<Self> {
        Self::new(device, ptx, None)
    }

    /// Has the driver assemble PTX to a cubin for this GPU. Gives `None` where the PTX itself has to be loaded: on the
    /// simulator, and for code that uses `wgmma` or `setmaxnreg`, whose cubin only the driver's own cache can keep.
    pub fn assemble(device: &Device, ptx: &str) -> Result<Option<Vec<u8>>> {
        expect_supported_version(device, ptx)?;
        device.backend().assemble(ptx)
    }

    /// Loads a cubin beside the PTX that it was assembled from, which gives the kernels' signatures.
    ///
    /// # Safety
    /// `cubin` must be the intact result of assembling `ptx`: the driver trusts the sizes written in it.
    pub unsafe fn load_cubin(device: &Device, ptx: &str, cubin: &[u8]) -> Result<Self> {
        Self::new(device, ptx, Some(cubin))
    }

    fn new(device: &Device, ptx: &str, cubin: Option<&[u8]>) -> Result<Self> {
        expect_thread_not_capturing("load a module")?;
        if cubin.is_none() {
            expect_supported_version(device, ptx)?;
        }
        let handle = device.backend().load_module(ptx, cubin)?;
        let mut module = LoadedModule { device: device.clone(), handle, entries: Vec::new() };
        module.entries = ptx_header::entries(ptx)?;
        Ok(Self(Arc::new(module)))
    }

    /// The kernel called `name`, opted in to as much shared memory as the device has.
    pub fn function(&self, name: &str) -> Result<Function> {
        self.function_with_source(name, SourceMap::default())
    }

    /// As [`function`](Self::function), with the source lines that the simulator's reports should name.
    pub fn function_with_source(&self, name: &str, source: SourceMap) -> Result<Function> {
        let entries = &self.0.entries;
        let entry = entries.iter().find(|entry| entry.name == name).ok_or_else(|| Error::NoSuchKernel {
            name: name.to_owned(),
            available: entries.iter().map(|entry| entry.name.clone()).collect(),
        })?;
        let device = &self.0.device;
        let loaded = device.backend().function(self.0.handle, name, device.info().shared_bytes_per_block)?;
        Ok(Function(Arc::new(Kernel { module: self.clone(), entry: entry.clone(), loaded, source })))
    }
}

fn expect_supported_version(device: &Device, ptx: &str) -> Result<()> {
    let supported = device.info().max_ptx_version;
    match ptx_header::version(ptx) {
        Some(required) if required > supported => Err(Error::PtxTooNew { required, supported }),
        _ => Ok(()),
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.0.device).field(&self.0.entries).finish()
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        self.device.backend().unload_module(self.handle);
    }
}

/// A kernel that is ready for [`Stream::launch`](super::Stream::launch). It keeps its module loaded.
#[derive(Clone)]
pub struct Function(pub(super) Arc<Kernel>);

pub(super) struct Kernel {
    module: Module,
    entry: Entry,
    loaded: LoadedFunction,
    #[cfg_attr(not(feature = "sim"), expect(dead_code, reason = "only the simulator reports lines"))]
    source: SourceMap,
}

impl Function {
    /// The name of the PTX entry.
    pub fn name(&self) -> &str {
        &self.0.entry.name
    }

    /// The device that the kernel is loaded on.
    pub fn device(&self) -> &Device {
        &self.0.module.0.device
    }

    /// Starts packing the parameters of a launch.
    pub fn params(&self) -> Params<'_> {
        Params::new(self)
    }

    /// Where each parameter lies in the packed bytes.
    #[doc(hidden)]
    pub fn param_slots(&self) -> &[Range<usize>] {
        &self.0.entry.params
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.loaded.handle
    }

    #[cfg(feature = "sim")]
    pub(crate) fn source(&self) -> &SourceMap {
        &self.0.source
    }

    pub(super) fn waits_for_predecessor(&self) -> bool {
        self.0.entry.waits_for_predecessor
    }

    /// Names what the driver would only call an invalid value, or would read past.
    pub(super) fn check_launch(&self, launch: &Launch, params: &[u8]) -> Result<()> {
        let param_bytes = self.param_slots().last().map_or(0, |slot| slot.end);
        let threads = launch.block.iter().fold(1, |threads: u32, &side| threads.saturating_mul(side));
        let shared_limit = self.0.loaded.max_dynamic_shared_bytes;
        let reason = if params.len() != param_bytes {
            let count = self.param_slots().len();
            format!("its {count} parameters take {param_bytes} bytes, but {} were given", params.len())
        } else if !(1..=1024).contains(&threads) || launch.block[2] > 64 {
            format!("a block of {:?} is outside the limits of 1 to 1024 threads, at most 64 along z", launch.block)
        } else if launch.grid.iter().zip(MAX_GRID).any(|(&side, max)| side > max) {
            format!("a grid of {:?} is above the limit of {MAX_GRID:?}", launch.grid)
        } else if launch.shared_bytes > shared_limit {
            let (asked, device) = (launch.shared_bytes, self.device());
            format!("it asks for {asked} bytes of dynamic shared memory, and {device} has {shared_limit}")
        } else {
            return Ok(());
        };
        Err(Error::BadLaunch { kernel: self.name().to_owned(), reason })
    }
}

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({} on {})", self.name(), self.device())
    }
}
