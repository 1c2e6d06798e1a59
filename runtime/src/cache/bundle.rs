//! One file with the kernels and the choices that some problems need on some GPUs.
//!
//! Everything in it is found by kernel name, specs and range of M, never by IR, and its launches and weight layouts are
//! data. So a build with no compiler runs it, and so does a later release.
//!
//! The file is the line `bittile bundle 1`, then gzipped JSON, whose checksum catches damage.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use bittile_compiler::{BUILD, Target, Tiling};
use bittile_formats::{PackedLayout, in_pool, replace_file};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Cache, Compiled, key};
use crate::tune::{Basis, Problem, Record, Search, Trial};
use crate::{DeviceInfo, Error, Family, Result};

const MAGIC: &str = "bittile bundle ";
const VERSION: &str = "1\n";

/// Compiled variants and tuning results, to be shipped. Make it with [`add`](Self::add), which needs no GPU, and use
/// it with [`Cache::add_bundle`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bundle {
    /// By [`variant_key`].
    variants: BTreeMap<String, Bundled>,
    /// By the problem's key.
    choices: BTreeMap<String, Vec<Choice>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Bundled {
    /// A hash of the traced IR, by which a build that has a compiler notices that the kernel has changed.
    pub ir: String,
    pub compiled: Arc<Compiled>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Choice {
    gpu: String,
    sm: u32,
    multiprocessors: u32,
    tiling: Tiling,
    basis: Basis,
    trials: Vec<Trial>,
}

#[derive(Serialize, Deserialize)]
struct Contents<B> {
    compiler: String,
    weight_layout: u32,
    bundle: B,
}

/// Spelled out, so that it does not change when `Tiling` gains a field or prints differently.
pub(super) fn variant_key(family: &Family, target: Target, t: Tiling) -> Result<String> {
    let fields = [t.m, t.n, t.k, t.warps, t.stages, t.blocks, t.split, t.persistent, t.batch_invariant.into()];
    Ok(format!("{} {target} {fields:?}", family.key()?))
}

impl Bundle {
    /// An empty bundle.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what `searches` need on `gpu`, compiling on all cores through `cache`.
    ///
    /// That is the tiling which each would run with, and the winner on every GPU model of the same architecture that
    /// `cache` holds measurements of. The info of a `sim:G` device describes a GPU that this machine lacks.
    pub fn add(&mut self, cache: &Cache, gpu: &DeviceInfo, searches: &[&dyn Search]) -> Result<()> {
        let mut measured = cache.all_records();
        measured.retain(|record| record.basis == Basis::Measured && record.sm == gpu.sm());
        let mut distinct = BTreeMap::new();
        for &search in searches {
            distinct.entry(search.problem()?.key).or_insert(search);
        }
        let parts = distinct.par_iter().map(|(_, &search)| Self::for_search(cache, gpu, search, &measured));
        in_pool(|| parts.collect::<Result<Vec<_>>>())?.into_iter().for_each(|part| self.merge(part));
        Ok(())
    }

    fn for_search(cache: &Cache, gpu: &DeviceInfo, search: &dyn Search, measured: &[Record]) -> Result<Self> {
        let (mut bundle, problem) = (Self::new(), search.problem()?);
        let mut models = vec![gpu.clone()];
        for record in measured.iter().filter(|record| record.problem == problem.key) {
            models.push(DeviceInfo { name: record.gpu.clone(), sm_count: record.multiprocessors, ..gpu.clone() });
        }
        for model in models {
            let tiling = cache.choose(&model, search, |tiling| {
                let variants = search.variants(tiling);
                variants.iter().try_for_each(|(family, tiling)| bundle.add_variant(cache, &model, family, *tiling))?;
                Ok(tiling)
            })?;
            let trials = cache.record(Record::empty(&model, &problem, Basis::Measured)).trials;
            let timed = trials.iter().any(|trial| trial.tiling == tiling && trial.verdict.time().is_some());
            let basis = if timed { Basis::Measured } else { Basis::Modelled };
            let choice =
                Choice { sm: model.sm(), multiprocessors: model.sm_count, gpu: model.name, tiling, basis, trials };
            bundle.add_choice(problem.key.clone(), choice);
        }
        Ok(bundle)
    }

    /// Adds one variant, for a kernel that is built with a fixed tiling.
    pub fn add_variant(&mut self, cache: &Cache, gpu: &DeviceInfo, family: &Family, tiling: Tiling) -> Result<()> {
        let target = gpu.target()?;
        let traced = family.trace(target, tiling)?;
        let ir = key(&[&traced.to_string()]);
        let compiled = cache.compiled(family, target, tiling, &traced, ir)?;
        self.variants.insert(variant_key(family, target, tiling)?, Bundled { ir: ir.to_string(), compiled });
        Ok(())
    }

    /// Adds all of `other`, which wins where both have an entry, unless only this one's is measured.
    pub(super) fn merge(&mut self, other: Self) {
        self.variants.extend(other.variants);
        for (problem, choices) in other.choices {
            choices.into_iter().for_each(|choice| self.add_choice(problem.clone(), choice));
        }
    }

    fn add_choice(&mut self, problem: String, new: Choice) {
        let choices = self.choices.entry(problem).or_default();
        match choices.iter_mut().find(|old| (&old.gpu, old.multiprocessors) == (&new.gpu, new.multiprocessors)) {
            Some(old) if old.basis == Basis::Measured && new.basis != Basis::Measured => {}
            Some(old) => *old = new,
            None => choices.push(new),
        }
    }

    /// How many compiled variants it holds.
    pub fn variant_count(&self) -> usize {
        self.variants.len()
    }

    /// How many of its choices of a tiling have this basis.
    pub fn choice_count(&self, basis: Basis) -> usize {
        self.choices.values().flatten().filter(|choice| choice.basis == basis).count()
    }

    pub(super) fn variant(&self, key: &str) -> Option<&Bundled> {
        self.variants.get(key)
    }

    /// One architecture has many product names. Any of its choices is correct, and the closest model's is taken.
    pub(super) fn choice(&self, gpu: &DeviceInfo, problem: &Problem) -> Option<Tiling> {
        let alike = self.choices.get(&problem.key)?.iter().filter(|choice| choice.sm == gpu.sm());
        let distance =
            |choice: &&Choice| (choice.multiprocessors.abs_diff(gpu.sm_count), choice.basis, choice.gpu != gpu.name);
        Some(alike.min_by_key(distance)?.tiling)
    }

    /// Writes the file. If that fails, what was at `path` stays.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let contents = Contents { compiler: BUILD.to_owned(), weight_layout: PackedLayout::VERSION, bundle: self };
        let write = |mut file: &File| {
            write!(file, "{MAGIC}{VERSION}")?;
            let mut zipped = GzEncoder::new(file, Compression::fast());
            zipped.write_all(&serde_json::to_vec(&contents)?)?;
            zipped.try_finish()
        };
        replace_file(path.as_ref(), write)
            .map_err(|error| Error::File { path: path.as_ref().into(), message: error.to_string() })
    }

    /// Reads a file. It holds code that will run on the GPU, so trust it as you would a program.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref()).map_err(|message| Error::File { path: path.as_ref().into(), message })
    }

    fn read(path: &Path) -> Result<Self, String> {
        let mut file = File::open(path).map_err(|error| error.to_string())?;
        let mut header = Vec::new();
        (&mut file)
            .take((MAGIC.len() + VERSION.len()) as u64)
            .read_to_end(&mut header)
            .map_err(|error| error.to_string())?;
        let version = header.strip_prefix(MAGIC.as_bytes()).ok_or("this is not a bittile bundle")?;
        if version != VERSION.as_bytes() {
            let version = String::from_utf8_lossy(version);
            return Err(format!(
                "the bundle has format {:?}, and this release reads format 1; update bittile",
                version.trim()
            ));
        }
        let damaged = |error: &dyn std::fmt::Display| format!("the bundle is damaged ({error}); export it again");
        let mut json = Vec::new();
        GzDecoder::new(file).read_to_end(&mut json).map_err(|error| damaged(&error))?;
        let contents: Contents<Self> = serde_json::from_slice(&json).map_err(|error| damaged(&error))?;
        if contents.weight_layout != PackedLayout::VERSION {
            let (theirs, ours) = (contents.weight_layout, PackedLayout::VERSION);
            return Err(format!(
                "its kernels read weight layout {theirs}, and this release packs layout {ours}; export it again"
            ));
        }
        Ok(contents.bundle)
    }
}
