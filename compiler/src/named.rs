//! Tuning parameters that a kernel names itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

type Values = BTreeMap<String, i32>;

/// Values by name. Each distinct set is kept once for the life of the process, so that a tiling stays small and `Copy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Values", into = "Values")]
pub(crate) struct Named(Option<&'static Values>);

impl Named {
    pub fn iter(self) -> impl Iterator<Item = (&'static str, i32)> {
        self.0.into_iter().flatten().map(|(name, &value)| (name.as_str(), value))
    }

    pub fn with(self, name: &str, value: i32) -> Self {
        let mut values = Values::from(self);
        values.insert(name.into(), value);
        values.into()
    }
}

impl From<Values> for Named {
    fn from(values: Values) -> Self {
        static KEPT: Mutex<BTreeSet<&'static Values>> = Mutex::new(BTreeSet::new());
        if values.is_empty() {
            return Self(None);
        }
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        let known = kept.get(&values).copied().unwrap_or_else(|| &*Box::leak(Box::new(values)));
        kept.insert(known);
        Self(Some(known))
    }
}

impl From<Named> for Values {
    fn from(named: Named) -> Self {
        named.0.cloned().unwrap_or_default()
    }
}
