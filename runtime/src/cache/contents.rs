//! What a bundle holds, as format 2 stores it, and how entries are found.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bittile_compiler::Tiling;
use serde::{Deserialize, Serialize};

use super::Compiled;
use crate::DeviceInfo;
use crate::tune::{Basis, Problem, Span, Trial};

/// A field that is added later needs a default that means what files without it meant.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Contents {
    /// By [`key::variants`](super::key::variants).
    pub variants: BTreeMap<String, Vec<Bundled>>,
    /// By [`key::subject`](super::key::subject).
    pub choices: BTreeMap<String, Vec<Choice>>,
    /// What layers decided before they chose any kernel. The layers write both the keys and the values.
    pub plans: BTreeMap<String, serde_json::Value>,
    /// By [`key::unplanned`](super::key::unplanned).
    pub unplanned: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Bundled {
    pub tiling: Tiling,
    /// A hash of the traced IR, which tells whether the kernel has changed.
    pub ir: String,
    /// The build of the compiler that traced it.
    pub compiler: String,
    pub compiled: Arc<Compiled>,
}

/// The tilings of one problem on one GPU model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Choice {
    pub gpu: String,
    pub sm: u32,
    pub multiprocessors: u32,
    /// Format 1 has this in the key.
    #[serde(default)]
    pub rows: Span,
    pub tiling: Tiling,
    /// The tilings of the call's other kernels, by family. Format 1 has none.
    #[serde(default)]
    pub helpers: BTreeMap<String, Tiling>,
    pub basis: Basis,
    pub trials: Vec<Trial>,
}

impl Contents {
    /// Adds all of `other`, which wins where both have an entry, unless only this one's is measured.
    pub fn merge(&mut self, other: Self) {
        for (key, variants) in other.variants {
            variants.into_iter().for_each(|variant| self.add_variant(key.clone(), variant));
        }
        for (subject, choices) in other.choices {
            choices.into_iter().for_each(|choice| self.add_choice(subject.clone(), choice));
        }
        self.plans.extend(other.plans);
        self.unplanned.extend(other.unplanned);
    }

    pub fn add_variant(&mut self, key: String, new: Bundled) {
        let variants = self.variants.entry(key).or_default();
        variants.retain(|old| old.tiling != new.tiling);
        variants.push(new);
        variants.sort_by_key(|variant| variant.tiling);
    }

    pub fn add_choice(&mut self, subject: String, new: Choice) {
        let choices = self.choices.entry(subject).or_default();
        let same = |old: &Choice| {
            (&old.gpu, old.sm, old.multiprocessors, old.rows) == (&new.gpu, new.sm, new.multiprocessors, new.rows)
        };
        match choices.iter_mut().find(|old| same(old)) {
            Some(old) if old.basis == Basis::Measured && new.basis != Basis::Measured => {}
            Some(old) => *old = new,
            None => choices.push(new),
        }
    }

    pub fn variants_of(&self, key: &str) -> &[Bundled] {
        self.variants.get(key).map_or(&[], Vec::as_slice)
    }

    /// One architecture has many product names. Any choice for `sm` is correct, and the closest model's is taken.
    ///
    /// With `stand_ins`, a choice for another part of the problem's coarse range does where there is no better one.
    pub fn choice(&self, gpu: &DeviceInfo, sm: u32, problem: &Problem, stand_ins: bool) -> Option<&Choice> {
        let may_stand_in = stand_ins && problem.rows != problem.rows.coarse();
        let rated = |choice: &Choice| {
            let rows_apart = match choice.rows.serves(problem.span) {
                true => 0,
                false => problem.rows.distance_to(choice.rows.last).filter(|_| may_stand_in)?,
            };
            let size_apart = choice.multiprocessors.abs_diff(gpu.sm_count);
            Some((rows_apart, size_apart, choice.basis, choice.gpu != gpu.name, choice.rows.width()))
        };
        let choices = self.choices.get(&problem.subject)?.iter().filter(|choice| choice.sm == sm);
        choices.filter_map(|choice| Some((rated(choice)?, choice))).min_by_key(|rated| rated.0).map(|rated| rated.1)
    }
}
