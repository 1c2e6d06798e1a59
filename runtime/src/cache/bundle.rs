//! One file with the kernels, the plans and the choices that some problems need on some GPUs.
//!
//! Everything in it is found by kernel id, specs and range of M, never by IR, and its launches are data. So a build with
//! no compiler runs it, and so does a later release.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bittile_compiler::{BUILD, Tiling};
use bittile_formats::in_pool;
use rayon::prelude::*;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::contents::{Bundled, Choice, Contents};
use super::{Cache, Owners, file, format1, ir_of, key};
use crate::tune::{Basis, Problem, Record, Search};
use crate::{DeviceInfo, Error, Family, Result};

/// Compiled variants and tuning results, to be shipped. Make it with [`add`](Self::add), which needs no GPU, and use
/// it with [`Cache::add_bundle`].
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    pub(super) contents: Contents,
    /// The kernels behind what this process has added.
    owners: Owners,
    /// The entries of `unplanned` that the plans added by this process contradict.
    displaced: BTreeSet<String>,
}

impl Bundle {
    /// An empty bundle.
    pub fn new() -> Self {
        Self::default()
    }

    fn of(contents: Contents) -> Self {
        Self { contents, ..Self::default() }
    }

    /// Adds what `searches` need on `gpu`, compiling on all cores through `cache`.
    ///
    /// That is the tiling which each would run with, and the winner on every GPU model of the same architecture that
    /// `cache` holds measurements of. The info of a `sim:G` device describes a GPU that this machine lacks.
    pub fn add(&mut self, cache: &Cache, gpu: &DeviceInfo, searches: &[&dyn Search]) -> Result<()> {
        let mut measured = cache.all_records();
        measured.retain(|record| record.basis == Basis::Measured && record.sm == gpu.sm());
        let (mut added, mut distinct) = (Self::new(), BTreeMap::new());
        let others: Vec<_> = searches.iter().flat_map(|search| search.for_other_values()).collect();
        for search in searches.iter().copied().chain(others.iter().map(|search| &**search as &dyn Search)) {
            let problem = search.problem()?;
            added.owners.claim(&problem.subject, problem.kernel)?;
            distinct.entry(problem.key()).or_insert(search);
            for plan in problem.plans {
                added.contents.plans.insert(plan.key, plan.value);
                added.displaced.extend(plan.displaces);
            }
        }
        self.expect_same_plans(&added)?;
        let parts = distinct.par_iter().map(|(_, &search)| Self::for_search(cache, gpu, search, &measured));
        in_pool(|| parts.collect::<Result<Vec<_>>>())?.into_iter().try_for_each(|part| added.merge(part))?;
        self.merge(added)
    }

    fn for_search(cache: &Cache, gpu: &DeviceInfo, search: &dyn Search, measured: &[Record]) -> Result<Self> {
        let (mut bundle, problem) = (Self::new(), search.problem()?);
        let mut models = vec![gpu.clone()];
        for record in measured.iter().filter(|record| record.serves(&problem)) {
            models.push(DeviceInfo { name: record.gpu.clone(), sm_count: record.multiprocessors, ..gpu.clone() });
        }
        for model in models {
            let choice = bundle.choose(cache, model, search, &problem)?;
            bundle.contents.add_choice(problem.subject.clone(), choice);
        }
        Ok(bundle)
    }

    /// Adds the variants of the best tiling.
    fn choose(&mut self, cache: &Cache, gpu: DeviceInfo, search: &dyn Search, problem: &Problem) -> Result<Choice> {
        let (tiling, variants) = cache.choose(&gpu, search, |tiling| {
            let variants = search.variants(tiling);
            variants.iter().try_for_each(|(family, tiling)| self.add_variant(cache, &gpu, family, *tiling))?;
            Ok((tiling, variants))
        })?;
        let helpers = variants.iter().skip(1).map(|(family, tiling)| Ok((family.key()?, *tiling)));
        let trials = cache.known(&gpu, problem, Basis::Measured).trials;
        let timed = trials.iter().any(|trial| trial.tiling == tiling && trial.verdict.time().is_some());
        Ok(Choice {
            sm: gpu.code_sm(),
            multiprocessors: gpu.sm_count,
            gpu: gpu.name,
            rows: problem.span,
            tiling,
            helpers: helpers.collect::<Result<_>>()?,
            basis: if timed { Basis::Measured } else { Basis::Modelled },
            trials,
        })
    }

    /// Adds one variant, for a kernel that is built with a fixed tiling.
    pub fn add_variant(&mut self, cache: &Cache, gpu: &DeviceInfo, family: &Family, tiling: Tiling) -> Result<()> {
        let key = key::variants(&family.key()?, gpu.code_sm());
        self.owners.claim(&key, family.kernel())?;
        let traced = family.trace(gpu.target()?, tiling)?;
        let ir = ir_of(&traced);
        let compiled = cache.compiled(gpu, family, tiling, &traced, ir)?;
        self.contents.add_variant(key, Bundled { tiling, ir: ir.to_string(), compiler: BUILD.into(), compiled });
        Ok(())
    }

    fn merge(&mut self, other: Self) -> Result<()> {
        self.expect_same_plans(&other)?;
        self.owners.merge(&other.owners)?;
        self.displaced.extend(other.displaced);
        self.contents.merge(other.contents);
        Ok(())
    }

    /// A layer is packed once, so a second plan for it would leave the first one's kernels unreachable.
    fn expect_same_plans(&self, other: &Self) -> Result<()> {
        let Contents { plans, unplanned, .. } = &self.contents;
        let differs = |&(key, plan): &(&String, &_)| plans.get(key).is_some_and(|own| own != plan);
        let replanned = other.contents.plans.iter().find(differs).map(|(key, _)| key);
        match replanned.or(other.displaced.intersection(unplanned).next()) {
            None => Ok(()),
            Some(layer) => Err(Error::invalid(format!(
                "the bundle holds another plan for {layer}; give it to `Cache::add_bundle` before the layers are \
                 planned, or export to a new file"
            ))),
        }
    }

    /// How many compiled variants it holds.
    pub fn variant_count(&self) -> usize {
        self.contents.variants.values().map(Vec::len).sum()
    }

    /// How many of its choices of a tiling have this basis.
    pub fn choice_count(&self, basis: Basis) -> usize {
        self.contents.choices.values().flatten().filter(|choice| choice.basis == basis).count()
    }

    /// Writes the file. If that fails, what was at `path` stays.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), &self.contents).map_err(|error| file_error(path.as_ref(), error))
    }

    /// Adds this bundle to the file, which is made if there is none, and gives all that the file then holds. Several
    /// processes may do so at once.
    pub fn append_to(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let _turn = file::lock(path).map_err(|error| file_error(path, error))?;
        let mut all = if path.exists() { Self::open(path)? } else { Self::new() };
        all.merge(self)?;
        all.save(path)?;
        Ok(all)
    }

    /// Reads a file, of this release or an earlier one. It holds code that will run on the GPU, so trust it as you would
    /// a program.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        file::read(path.as_ref()).map(Self::of).map_err(|message| file_error(path.as_ref(), message))
    }
}

fn file_error(path: &Path, cause: impl ToString) -> Error {
    Error::File { path: path.into(), message: cause.to_string() }
}

/// A bundle inside another document, where no first line gives its format.
#[derive(Serialize, Deserialize)]
struct Embedded<C> {
    format: u32,
    contents: C,
}

impl Serialize for Bundle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Embedded { format: file::FORMAT, contents: &self.contents }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Bundle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Any {
            Current(Embedded<Contents>),
            First(format1::Entries),
        }

        let contents = match Any::deserialize(deserializer)? {
            Any::Current(Embedded { format: file::FORMAT, contents }) => Ok(contents),
            Any::Current(Embedded { format, .. }) => Err(file::unknown_format(format)),
            Any::First(entries) => file::migrate(entries, ""),
        };
        contents.map(Self::of).map_err(D::Error::custom)
    }
}
