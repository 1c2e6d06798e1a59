//! Compiled kernels and tuning results, in memory and on disk.
//!
//! A kernel's key is a hash of its traced IR, which holds its tiling and target, of the compiler's build, and of the
//! weights' layout. It has no path in it, so a copied cache hits, and a change to any code that the kernel runs misses.

mod borrowing;
mod bundle;
mod contents;
mod file;
mod format1;
pub(crate) mod key;
mod owners;
mod recorded;
mod records;
mod slot_release;
mod store;
mod upkeep;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};

use bittile_compiler::{BUILD, Diagnostic, Ptx, Summary, Tiling, Traced, launch, llvm_version};
use bittile_formats::PackedLayout;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use bundle::Bundle;
use contents::{Bundled, Contents};
use owners::Owners;
pub use recorded::{Helpers, PlanRecord};
use records::Records;
pub use store::EntryKind;
use store::Store;
pub(crate) use store::{Key, key};
pub use upkeep::CacheEntry;

use crate::kernel::{WeakVariant, warn_once};
use crate::tune::Problem;
use crate::{Device, DeviceInfo, Error, Family, Module, Result, SourceMap, Variant};

/// Names all of bittile that decides the PTX of a given IR: the compiler, and where the packing puts each weight.
pub(crate) static CODE_GENERATOR: LazyLock<String> =
    LazyLock::new(|| key(&[BUILD, &PackedLayout::VERSION.to_string(), PackedLayout::SOURCE]).to_string());

/// All that is kept of a compiled variant.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Compiled {
    /// The kernel, target and tiling, for listings.
    pub label: String,
    pub launch: launch::Launch,
    pub summary: Summary,
    pub ptx: Ptx,
    /// The version of LLVM that made it. Keys leave this out, so that a build without LLVM finds the entry too.
    #[serde(default)]
    pub llvm: Option<String>,
}

fn ir_of(traced: &Traced) -> Key {
    key(&[&traced.to_string()])
}

/// How many different variants a [`Cache`] has supplied in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CacheCounts {
    /// Those that it had to compile.
    pub compiled: usize,
    /// Those that it found on disk or in a bundle.
    pub cached: usize,
}

/// Holds compiled kernels and tuning results. Clones are the same cache.
///
/// Every [`Device`] starts with [`Cache::global`]. A cache never fails a build: a damaged entry is a miss, and where
/// nothing can be written it warns once and works from memory.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

type Slot = Mutex<Option<Arc<Compiled>>>;

type Edit = Box<dyn Fn(&mut String, &mut launch::Launch) + Send + Sync>;

#[derive(Default)]
struct Shared {
    store: Option<Store>,
    /// Only a cache with no store has one.
    edit: Option<Edit>,
    /// Each kernel has its own lock, so that different ones compile side by side and none compiles twice.
    kernels: Mutex<HashMap<Key, Arc<Slot>>>,
    /// By family and tiling. That alone does not tell kernels apart: two functions of a module may share a name.
    loaded: Mutex<HashMap<(String, Tiling), Vec<WeakVariant>>>,
    records: Records,
    bundled: Mutex<Contents>,
    /// By a GPU's capability and shared memory, the other architecture whose bundled kernels it runs.
    lenders: Mutex<HashMap<[u32; 2], Option<u32>>>,
    /// The kernels that have run bundled code on the strength of their ids.
    trusting: Mutex<Owners>,
    has_bundles: AtomicBool,
    bundles_only: AtomicBool,
    not_bundled: Warning,
    outdated: Warning,
    counts: Mutex<CacheCounts>,
}

/// Logs only its first message as a warning.
struct Warning(Once);

impl Default for Warning {
    fn default() -> Self {
        Self(Once::new())
    }
}

impl Warning {
    fn log(&self, message: fmt::Arguments) {
        let mut level = log::Level::Info;
        self.0.call_once(|| level = log::Level::Warn);
        log::log!(level, "{message}");
    }
}

impl Cache {
    /// The process's cache: in `BITTILE_CACHE_DIR`, else in `bittile` under the user's cache directory.
    pub fn global() -> Self {
        static GLOBAL: LazyLock<Cache> = LazyLock::new(|| {
            let chosen = std::env::var_os("BITTILE_CACHE_DIR").filter(|directory| !directory.is_empty());
            let directory = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("bittile")));
            directory.map(Cache::in_directory).unwrap_or_else(|| {
                log::warn!("there is no cache directory (set BITTILE_CACHE_DIR); working from memory");
                Cache::in_memory()
            })
        });
        GLOBAL.clone()
    }

    /// A cache in `directory`, which is created when the first entry is written.
    pub fn in_directory(directory: impl Into<PathBuf>) -> Self {
        Self(Arc::new(Shared { store: Some(Store::new(directory.into())), ..Shared::default() }))
    }

    /// A cache that touches no file.
    pub fn in_memory() -> Self {
        Self(Arc::default())
    }

    /// A cache that touches no file, and passes the PTX and the launch of all that it compiles through `edit`. It
    /// serves to time a kernel without one of its parts.
    ///
    /// # Safety
    /// An edited kernel must stay inside the memory that it is given.
    #[doc(hidden)]
    pub unsafe fn editing(edit: impl Fn(&mut String, &mut launch::Launch) + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared { edit: Some(Box::new(edit)), ..Shared::default() }))
    }

    /// Where its files are.
    pub fn directory(&self) -> Option<&Path> {
        self.0.store.as_ref().map(|store| store.directory.as_path())
    }

    /// What it has compiled and found so far.
    pub fn counts(&self) -> CacheCounts {
        *self.0.counts.lock()
    }

    /// Serves the variants, the plans and the choices of `bundle` from now on. Add it before the layers are loaded.
    ///
    /// A variant that no bundle holds is then compiled with a warning, unless that is
    /// [forbidden](Self::forbid_compiling).
    pub fn add_bundle(&self, bundle: Bundle) {
        self.0.bundled.lock().merge(bundle.contents);
        self.0.lenders.lock().clear();
        self.0.has_bundles.store(true, Ordering::Relaxed);
    }

    /// Has layers planned as `bundle` has them, so that more of their kernels can be added to it.
    #[doc(hidden)]
    pub fn follow_plans(&self, bundle: Bundle) {
        let Contents { plans, unplanned, .. } = bundle.contents;
        self.0.bundled.lock().merge(Contents { plans, unplanned, ..Contents::default() });
    }

    /// From now on takes kernels from bundles alone, as a build without the `jit` feature does on a new machine. Any
    /// other is an [`Error::MissingVariant`], even if it was compiled before.
    pub fn forbid_compiling(&self) {
        self.0.bundles_only.store(true, Ordering::Relaxed);
    }

    fn may_compile(&self) -> bool {
        cfg!(feature = "jit") && !self.0.bundles_only.load(Ordering::Relaxed)
    }

    /// A variant on `device`. Equal layers share one module.
    pub(crate) fn load(&self, device: &Device, family: &Family, tiling: Tiling) -> Result<Variant> {
        let (compiled, source, warnings) = self.code(device, family, tiling)?;
        // The compiler knows the limits of an architecture, but the driver has the last word on this GPU's.
        let (needed, limit) = (compiled.launch.shared_bytes, device.info().shared_bytes_per_block);
        if needed > limit {
            let message = format!("{} needs {needed} bytes of shared memory; this GPU has {limit}", compiled.label);
            return Err(Diagnostic::new(message).into());
        }
        let identity = (family.key()?, tiling);
        let same = |loaded: &WeakVariant| loaded.upgrade().filter(|old| old.device() == device && old.runs(&compiled));
        let loaded = self.0.loaded.lock().get(&identity).and_then(|loaded| loaded.iter().find_map(same));
        if let Some(variant) = loaded {
            return Ok(variant);
        }
        let module = self.module(device, &borrowing::labelled_for(device.info(), &compiled.ptx.text))?;
        let function = module.function_with_source(&compiled.launch.entry, source)?;
        let variant = Variant::new(family.clone(), tiling, compiled, warnings, function)?;
        let mut loaded = self.0.loaded.lock();
        let loaded = loaded.entry(identity).or_default();
        loaded.retain(|variant| variant.upgrade().is_some());
        loaded.push(variant.downgrade());
        Ok(variant)
    }

    fn code(
        &self,
        device: &Device,
        family: &Family,
        tiling: Tiling,
    ) -> Result<(Arc<Compiled>, SourceMap, Vec<String>)> {
        let gpu = device.info();
        // Without a compiler the bundle is all there is, even if this release would trace the kernel differently.
        if let Some(bundled) = self.bundled(gpu, family, tiling)?.filter(|_| !self.may_compile()) {
            self.expect_own(&bundled, gpu, family)?;
            let compiled = self.once(key(&[&bundled.compiler, &bundled.ir]), || Ok((bundled.compiled, false)))?;
            return Ok((compiled, SourceMap::default(), Vec::new()));
        }
        let traced = family.trace(gpu.target()?, tiling)?;
        let compiled = self.compiled(gpu, family, tiling, &traced, ir_of(&traced))?;
        let location = |operation| traced.location(operation).map(|site| format!("{}:{}", site.file(), site.line()));
        let operations = compiled.ptx.operations.iter().filter(|_| device.is_simulated());
        let source = operations.map(|&(line, operation)| (line, location(operation).unwrap_or_default())).collect();
        let warnings = traced.warnings_with(&compiled.summary)?;
        warnings.iter().for_each(warn_once);
        Ok((compiled, source, warnings.iter().map(ToString::to_string).collect()))
    }

    /// Refuses bundled code that is known to come from another source than `family`, and warns of code that may lack
    /// a later correction.
    fn expect_own(&self, bundled: &Bundled, gpu: &DeviceInfo, family: &Family) -> Result<()> {
        let kernel = family.kernel();
        let traced = family.trace(gpu.target()?, bundled.tiling);
        if !traced.is_ok_and(|traced| bundled.ir == *ir_of(&traced).to_hex()) {
            // Another compiler may trace the same source differently, and an id says that older code still serves.
            if bundled.compiler == BUILD && kernel.given_id.is_none() {
                return Err(Error::invalid(format!(
                    "the bundle's `{}` is not the kernel at {}: that has been edited, or another has its name; export \
                     the bundle again, and give each such kernel an `id`",
                    kernel.id(),
                    kernel.site,
                )));
            }
            self.0.outdated.log(format_args!(
                "the bundle has older code for {}, which runs without any correction made since; export it again",
                bundled.compiled.label
            ));
        }
        self.0.trusting.lock().claim(&family.key()?, kernel)
    }

    /// `ir` is the hash of `traced`.
    fn compiled(
        &self,
        gpu: &DeviceInfo,
        family: &Family,
        tiling: Tiling,
        traced: &Traced,
        ir: Key,
    ) -> Result<Arc<Compiled>> {
        let label = format!("{} sm_{} {tiling}", family.label(), gpu.sm());
        let bundled = self.bundled(gpu, family, tiling)?;
        let fault = if bundled.is_some() { "has older code for" } else { "lacks" };
        let bundled = bundled.filter(|bundled| bundled.ir == *ir.to_hex());
        if bundled.is_none() && self.0.bundles_only.load(Ordering::Relaxed) {
            return Err(missing(traced, label));
        }
        let is_missed = bundled.is_none() && self.0.has_bundles.load(Ordering::Relaxed);
        let code = key(&[&CODE_GENERATOR, &ir.to_hex()]);
        let compiled = self.once(code, || {
            let same_llvm = |stored: &Compiled| llvm_version().is_none_or(|own| stored.llvm == Some(own));
            if let Some(stored) = self.read_json(EntryKind::Kernel, &code).filter(same_llvm) {
                return Ok((Arc::new(stored), false));
            }
            if let Some(bundled) = bundled {
                return Ok((bundled.compiled, false));
            }
            let mut compiled = compile(traced, label.clone())?;
            if let Some(edit) = &self.0.edit {
                edit(&mut compiled.ptx.text, &mut compiled.launch);
            }
            self.write_json(EntryKind::Kernel, &code, &compiled);
            Ok((Arc::new(compiled), true))
        })?;
        if is_missed {
            self.0.not_bundled.log(format_args!(
                "the bundle {fault} {label}, which is compiled or taken from the cache instead; there may be others"
            ));
        }
        Ok(compiled)
    }

    /// `supply` gives the kernel, and whether it had to compile it.
    fn once(&self, code: Key, supply: impl FnOnce() -> Result<(Arc<Compiled>, bool)>) -> Result<Arc<Compiled>> {
        let slot = self.0.kernels.lock().entry(code).or_default().clone();
        let mut slot = slot.lock();
        if let Some(compiled) = &*slot {
            return Ok(compiled.clone());
        }
        let (compiled, is_new) = supply()?;
        let mut counts = self.0.counts.lock();
        *if is_new { &mut counts.compiled } else { &mut counts.cached } += 1;
        Ok(slot.insert(compiled).clone())
    }

    fn bundled(&self, gpu: &DeviceInfo, family: &Family, tiling: Tiling) -> Result<Option<Bundled>> {
        let (key, is_own) = (key::variants(&family.key()?, gpu.code_sm()), gpu.code_sm() == gpu.sm());
        let serves = |bundled: &&Bundled| bundled.tiling == tiling && (is_own || bundled.compiled.runs_on(gpu));
        Ok(self.0.bundled.lock().variants_of(&key).iter().find(serves).cloned())
    }

    pub(crate) fn bundled_choice(&self, gpu: &DeviceInfo, problem: &Problem) -> Option<Tiling> {
        let (sm, stand_ins) = (gpu.code_sm(), !self.may_compile());
        Some(self.0.bundled.lock().choice(gpu, sm, problem, stand_ins)?.tiling)
    }

    /// Loads the driver's cubin where there is one, since assembling takes longer than all that comes before.
    fn module(&self, device: &Device, ptx: &str) -> Result<Module> {
        let info = device.info();
        let store = self.0.store.as_ref().filter(|_| !crate::device::ptx_header::must_not_be_linked(ptx));
        let (Some(store), Some(driver)) = (store, info.driver_version) else {
            return Module::load(device, ptx);
        };
        let key = key(&[&driver.to_string(), &info.compute_capability.to_string(), ptx]);
        // SAFETY: a cubin comes from the driver, or from an entry whose hash ties it to this PTX and this driver.
        let load = |cubin: &[u8]| unsafe { Module::load_cubin(device, ptx, cubin) };
        if let Some(Ok(module)) = store.read(EntryKind::Cubin, &key).as_deref().map(load) {
            return Ok(module);
        }
        // The linker only saves time later. Loading the PTX reports whatever is wrong with it.
        let Ok(Some(cubin)) = Module::assemble(device, ptx) else { return Module::load(device, ptx) };
        store.write(EntryKind::Cubin, &key, &cubin);
        load(&cubin).or_else(|_| Module::load(device, ptx))
    }

    fn read_json<T: serde::de::DeserializeOwned>(&self, kind: EntryKind, key: &Key) -> Option<T> {
        serde_json::from_slice(&self.0.store.as_ref()?.read(kind, key)?).ok()
    }

    fn write_json(&self, kind: EntryKind, key: &Key, value: &impl Serialize) {
        if let Some(store) = &self.0.store {
            store.write(kind, key, &serde_json::to_vec(value).expect("entries hold only plain data"));
        }
    }
}

#[cfg(feature = "jit")]
fn compile(traced: &Traced, label: String) -> Result<Compiled> {
    let scheduled = traced.schedule()?;
    let (launch, summary) = (scheduled.launch().clone(), scheduled.summary().clone());
    Ok(Compiled { label, launch, summary, ptx: scheduled.ptx()?, llvm: llvm_version() })
}

#[cfg(not(feature = "jit"))]
fn compile(traced: &Traced, label: String) -> Result<Compiled> {
    Err(missing(traced, label))
}

/// Why a variant that cannot be compiled is not there. One that does not fit would be in no bundle.
fn missing(traced: &Traced, label: String) -> Error {
    traced.schedule().map_or_else(Error::from, |_| Error::MissingVariant { variant: label })
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.directory()).finish()
    }
}
