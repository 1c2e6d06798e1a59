//! What loaded bundles say besides their code: how layers were planned, and the tilings of their helper kernels.
//!
//! Layers ask here before they apply today's rules, so a bundle's kernels are found whatever those have become.

use std::collections::BTreeMap;

use bittile_compiler::{Target, Tiling};
use bittile_formats::{Code, DType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::key;
use crate::tune::Search;
use crate::{Device, DeviceInfo, Error, Family, Result, Variant};

/// A decision that a problem's kernels follow from, for a bundle to keep.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PlanRecord {
    pub(super) key: String,
    pub(super) value: serde_json::Value,
    pub(super) displaces: Option<String>,
}

impl PlanRecord {
    /// What [`DeviceInfo::recorded_plan`] will give for `name` on GPUs of `target`.
    pub fn new(target: Target, name: &str, plan: &impl Serialize) -> Self {
        let value = serde_json::to_value(plan).expect("plans hold only plain data");
        Self { key: key::plan(name, target.capability()), value, displaces: None }
    }

    /// Says that release 0.1 planned otherwise, for weights as [`DeviceInfo::holds_unplanned`] takes them.
    #[must_use]
    pub fn displacing(self, target: Target, code: Code, operand: DType, n: u32) -> Self {
        Self { displaces: Some(key::unplanned(target.capability(), code, operand, n)), ..self }
    }
}

impl DeviceInfo {
    /// The plan that a bundle in this device's cache has under `name`.
    #[doc(hidden)]
    pub fn recorded_plan<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let (cache, key) = (self.cache.get(), key::plan(name, self.code_sm()));
        let plan = cache.0.bundled.lock().plans.get(&key).map(T::deserialize);
        let unknown = |error| format!("a bundle's plan for {name} is from a later release ({error}); update bittile");
        plan.transpose().map_err(|error| Error::invalid(unknown(error)))
    }

    /// Whether such a bundle has kernels of release 0.1 for weights of `n` rows. That release recorded no plans.
    #[doc(hidden)]
    pub fn holds_unplanned(&self, code: Code, operand: DType, n: u32) -> bool {
        let key = key::unplanned(self.code_sm(), code, operand, n);
        self.cache.get().0.bundled.lock().unplanned.contains(&key)
    }
}

/// Builds those kernels of a call whose tilings come from a rule, and not from a search.
///
/// Where nothing may be compiled, a bundle's tiling takes the place of the rule's. So a helper must be right at every M
/// with any tiling that its family has ever had.
#[derive(Debug)]
pub struct Helpers<'a> {
    device: &'a Device,
    recorded: BTreeMap<String, Tiling>,
}

impl<'a> Helpers<'a> {
    /// For the call that `searches` are the problems of.
    pub fn new<'s, S: Search + 's>(device: &'a Device, searches: impl IntoIterator<Item = &'s S>) -> Result<Self> {
        let (cache, mut helpers) = (device.cache(), Self::alone(device));
        for search in searches.into_iter().filter(|_| !cache.may_compile()) {
            let (problem, sm) = (search.problem()?, device.info().code_sm());
            if let Some(choice) = cache.0.bundled.lock().choice(device.info(), sm, &problem, true) {
                helpers.recorded.extend(choice.helpers.clone());
            }
        }
        Ok(helpers)
    }

    /// For kernels that go with no search.
    pub fn alone(device: &'a Device) -> Self {
        Self { device, recorded: BTreeMap::new() }
    }

    /// The tiling to build `family` with, where today's rule gives `wanted`.
    pub fn tiling(&self, family: &Family, wanted: Tiling) -> Result<Tiling> {
        let cache = self.device.cache();
        if cache.may_compile() {
            return Ok(wanted);
        }
        let (key, sm) = (family.key()?, self.device.info().code_sm());
        let bundled = cache.0.bundled.lock();
        let held = bundled.variants_of(&key::variants(&key, sm)).iter().map(|held| held.tiling);
        let alike = held.filter(|held| held.batch_invariant == wanted.batch_invariant);
        let nearest = alike.min_by_key(|&held| distance(held, wanted));
        Ok(self.recorded.get(&key).copied().or(nearest).unwrap_or(wanted))
    }

    /// Builds a family with the [`tiling`](Self::tiling) for it.
    pub fn build(&self, (family, wanted): (Family, Tiling)) -> Result<Variant> {
        family.build(self.device, self.tiling(&family, wanted)?)
    }
}

/// How many doublings lie between two tilings, and then whether they differ at all.
fn distance(a: Tiling, b: Tiling) -> (u32, bool) {
    let sizes = |t: Tiling| [t.m, t.n, t.k, t.warps, t.split].map(|size| size.max(1).ilog2());
    (sizes(a).into_iter().zip(sizes(b)).map(|(a, b)| a.abs_diff(b)).sum(), a != b)
}
