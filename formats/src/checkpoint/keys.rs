//! Accounts for each key of a quantization config: it is read, known to be harmless, refused, or warned of.

use std::cell::RefCell;

use indexmap::IndexSet;

use super::json::Object;
use crate::{Error, Result};

/// Doubts that do not stop a checkpoint from loading, each once.
#[derive(Debug, Default)]
pub(super) struct Warnings(RefCell<IndexSet<String>>);

impl Warnings {
    pub fn add(&self, warning: String) {
        self.0.borrow_mut().insert(warning);
    }

    pub fn into_list(self) -> Vec<String> {
        self.0.into_inner().into_iter().collect()
    }
}

/// The keys that one tool writes into one object of a config.
pub(super) struct Keys {
    /// The reader looks at these.
    pub read: &'static [&'static str],
    /// These change no linear layer: they record the calibration, pick a loader's kernels, describe the KV cache, or
    /// repeat what the tensors show.
    pub harmless: &'static [&'static str],
    /// Where set, these ask for arithmetic that bittile lacks. Each comes with a name for it.
    pub refused: &'static [(&'static str, &'static str)],
}

impl Keys {
    /// What any format's config may have, from transformers or from vLLM's conventions.
    pub const COMMON: Keys = Keys {
        read: &["quant_method", "method"],
        harmless: &["dequantize", "kv_cache_scheme", "kv_cache_quant_algo", "producer", "provider"],
        refused: &[],
    };

    pub fn has(&self, key: &str) -> bool {
        self.read.contains(&key) || self.harmless.contains(&key) || self.refused.iter().any(|(own, _)| *own == key)
    }
}

/// Refuses what `config` asks for and bittile lacks, and warns of each key that none of `writers` has.
pub(super) fn account_for(config: &Object, writers: &[&Keys], warnings: &Warnings) -> Result<()> {
    if let Some((key, what)) = writers.iter().flat_map(|keys| keys.refused).find(|(key, _)| config.is_set(key)) {
        return Err(Error::Unsupported(format!("{what} ({key})")));
    }
    for key in config.keys().filter(|key| !writers.iter().any(|keys| keys.has(key))) {
        warnings.add(format!(
            "the quantization config has the unknown key {key:?}; results are wrong if it changes the arithmetic"
        ));
    }
    Ok(())
}
