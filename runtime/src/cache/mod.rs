//! Compiled kernels and tuning results, in memory and on disk.
//!
//! A kernel's key is a hash of its traced IR, which holds its tiling and target, of the compiler's build, and of the
//! version of the weights' layout. It has no path in it, so a copied cache hits, and a change to any code that the kernel
//! runs misses.

mod bundle;
mod store;
mod upkeep;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use bittile_compiler::{BUILD, Ptx, Summary, Target, Tiling, Traced, launch};
use bittile_formats::PackedLayout;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use bundle::Bundle;
use bundle::{Bundled, variant_key};
pub use store::EntryKind;
use store::Store;
pub(crate) use store::{Key, key};
pub use upkeep::CacheEntry;

use crate::kernel::WeakVariant;
use crate::tune::{Problem, Record};
use crate::{Device, DeviceInfo, Family, Module, Result, SourceMap, Variant};

/// All that is kept of a compiled variant.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Compiled {
    /// The kernel, target and tiling, for listings.
    pub label: String,
    pub launch: launch::Launch,
    pub summary: Summary,
    pub ptx: Ptx,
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
    /// By [`variant_key`]. That alone does not tell kernels apart: two functions of a module may share a name.
    loaded: Mutex<HashMap<String, Vec<WeakVariant>>>,
    records: Mutex<HashMap<Key, Record>>,
    bundle: Mutex<Bundle>,
    counts: Mutex<CacheCounts>,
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

    /// Serves the variants and the choices of `bundle` from now on.
    pub fn add_bundle(&self, bundle: Bundle) {
        self.0.bundle.lock().merge(bundle);
    }

    /// A variant on `device`. Equal layers share one module.
    pub(crate) fn load(&self, device: &Device, family: &Family, tiling: Tiling) -> Result<Variant> {
        let target = device.info().target()?;
        let (compiled, source) = self.code(family, target, tiling, device.is_simulated())?;
        let identity = variant_key(family, target, tiling)?;
        let same = |loaded: &WeakVariant| loaded.upgrade().filter(|old| old.device() == device && old.runs(&compiled));
        let loaded = self.0.loaded.lock().get(&identity).and_then(|loaded| loaded.iter().find_map(same));
        if let Some(variant) = loaded {
            return Ok(variant);
        }
        let function = self.module(device, &compiled.ptx.text)?.function_with_source(&compiled.launch.entry, source)?;
        let variant = Variant::new(family.clone(), tiling, compiled, function)?;
        let mut loaded = self.0.loaded.lock();
        let loaded = loaded.entry(identity).or_default();
        loaded.retain(|variant| variant.upgrade().is_some());
        loaded.push(variant.downgrade());
        Ok(variant)
    }

    fn code(&self, family: &Family, target: Target, tiling: Tiling, lines: bool) -> Result<(Arc<Compiled>, SourceMap)> {
        // Without a compiler the bundle is all there is, even if this release would trace the kernel differently.
        if let Some(bundled) = self.bundled(family, target, tiling)?.filter(|_| !cfg!(feature = "jit")) {
            let compiled = self.once(key(&[&bundled.ir]), || Ok((bundled.compiled, false)))?;
            return Ok((compiled, SourceMap::default()));
        }
        let traced = family.trace(target, tiling)?;
        let compiled = self.compiled(family, target, tiling, &traced, key(&[&traced.to_string()]))?;
        let location = |operation| traced.location(operation).map(|site| format!("{}:{}", site.file(), site.line()));
        let operations = compiled.ptx.operations.iter().filter(|_| lines);
        let source = operations.map(|&(line, operation)| (line, location(operation).unwrap_or_default())).collect();
        Ok((compiled, source))
    }

    /// `ir` is the hash of `traced`.
    fn compiled(
        &self,
        family: &Family,
        target: Target,
        tiling: Tiling,
        traced: &Traced,
        ir: Key,
    ) -> Result<Arc<Compiled>> {
        let code = key(&[BUILD, &PackedLayout::VERSION.to_string(), &ir.to_hex()]);
        self.once(code, || {
            if let Some(stored) = self.read_json(EntryKind::Kernel, &code) {
                return Ok((Arc::new(stored), false));
            }
            if let Some(bundled) = self.bundled(family, target, tiling)?.filter(|bundled| bundled.ir == *ir.to_hex()) {
                return Ok((bundled.compiled, false));
            }
            let mut compiled = compile(traced, format!("{} {target} {tiling}", family.label()))?;
            if let Some(edit) = &self.0.edit {
                edit(&mut compiled.ptx.text, &mut compiled.launch);
            }
            self.write_json(EntryKind::Kernel, &code, &compiled);
            Ok((Arc::new(compiled), true))
        })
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

    fn bundled(&self, family: &Family, target: Target, tiling: Tiling) -> Result<Option<Bundled>> {
        let key = variant_key(family, target, tiling)?;
        Ok(self.0.bundle.lock().variant(&key).cloned())
    }

    pub(crate) fn bundled_choice(&self, gpu: &DeviceInfo, problem: &Problem) -> Option<Tiling> {
        self.0.bundle.lock().choice(gpu, problem)
    }

    /// Adds to `record` the trials that this process and others have saved. Its own come first.
    pub(crate) fn record(&self, mut record: Record) -> Record {
        let key = record.key();
        let in_memory = self.0.records.lock().get(&key).cloned();
        in_memory.into_iter().chain(self.read_json(EntryKind::Tuning, &key)).for_each(|saved| record.absorb(saved));
        record
    }

    /// Two processes that save at the same instant can lose a trial, which is then only tried again.
    pub(crate) fn save_record(&self, record: &Record) {
        let record = self.record(record.clone());
        self.write_json(EntryKind::Tuning, &record.key(), &record);
        self.0.records.lock().insert(record.key(), record);
    }

    fn all_records(&self) -> Vec<Record> {
        let files = self.entries().unwrap_or_default().into_iter().filter(|entry| entry.kind == EntryKind::Tuning);
        let stored = files.filter_map(|entry| serde_json::from_slice(&entry.payload()?).ok());
        stored.chain(self.0.records.lock().values().cloned().collect::<Vec<_>>()).collect()
    }

    /// Loads the driver's cubin where there is one, since assembling takes longer than all that comes before.
    fn module(&self, device: &Device, ptx: &str) -> Result<Module> {
        let info = device.info();
        let (Some(store), Some(driver)) = (&self.0.store, info.driver_version) else {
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
    Ok(Compiled { label, launch, summary, ptx: scheduled.ptx()? })
}

#[cfg(not(feature = "jit"))]
fn compile(traced: &Traced, label: String) -> Result<Compiled> {
    traced.schedule()?;
    Err(crate::Error::MissingVariant { variant: label })
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.directory()).finish()
    }
}
