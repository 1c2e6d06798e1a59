//! compressed-tensors: the config, and which of its groups a layer belongs to.

mod arguments;
mod tensors;

use std::collections::HashMap;

use indexmap::IndexMap;

use super::format::{Quantized, Reader};
use super::json::Object;
use super::module::Module;
use super::patterns::PythonRegex;
use crate::error::ensure;
use crate::{Error, Result};
use arguments::Group;

/// Entries of `targets` or `ignore`, each with the group that it selects.
#[derive(Debug, Default)]
struct Selectors {
    /// Module names and class names.
    names: HashMap<String, usize>,
    /// In the order of their text, which is the library's order of precedence.
    patterns: Vec<(PythonRegex, usize)>,
}

impl Selectors {
    fn new(entries: impl IntoIterator<Item = (String, usize)>) -> Result<Self> {
        // A later group wins an entry that two groups list.
        let entries: std::collections::BTreeMap<String, usize> = entries.into_iter().collect();
        let mut selectors = Selectors::default();
        for (entry, group) in entries {
            match entry.strip_prefix("re:") {
                Some(pattern) => selectors.patterns.push((PythonRegex::new(pattern)?, group)),
                None => drop(selectors.names.insert(entry, group)),
            }
        }
        Ok(selectors)
    }

    /// An exact name wins, then a pattern, then a class. A checkpoint does not record classes: a quantized module is
    /// taken for a `Linear` unless its name says that it is an embedding.
    fn select(&self, module: &Module) -> Result<Option<usize>> {
        if let Some(&group) = module.names().iter().find_map(|name| self.names.get(*name)) {
            return Ok(Some(group));
        }
        for (pattern, group) in &self.patterns {
            if pattern.matches(module)? {
                return Ok(Some(*group));
            }
        }
        let is_embedding = module.name.rsplit('.').next().is_some_and(|last| last.contains("embed") || last == "wte");
        let embedding = self.names.get("Embedding").filter(|_| is_embedding);
        Ok(embedding.or(self.names.get("Linear")).copied())
    }
}

#[derive(Debug)]
pub(super) struct Config {
    /// `None` for a group that leaves weights alone.
    groups: Vec<Option<Group>>,
    targets: Selectors,
    ignore: Selectors,
    /// Whether the writer packed 3, 5, 6 and 7 bits densely, as releases from 0.18 on do.
    dense_release: bool,
}

impl Config {
    pub fn new(config: &Object) -> Result<Self> {
        config.refuse(&[
            ("transform_config", "transforming weights and inputs"),
            ("moe_sparsity_config", "expert sparsity"),
        ])?;
        // With the format "dense" the zeros are stored like any other weight.
        if config.is_set("sparsity_config") {
            let format = config.require::<Object>(&["sparsity_config"])?.word(&["format"])?.unwrap_or_default();
            if format != "dense" {
                return Err(Error::Unsupported(format!("sparse storage (sparsity_config, format {format:?})")));
            }
        }
        let format = config.word(&["format"])?;
        let (mut groups, mut targets) = (Vec::new(), Vec::new());
        for (name, group) in config.get::<IndexMap<String, Object>>("config_groups")?.unwrap_or_default() {
            let in_group = |error| match error {
                Error::Unsupported(what) => Error::Unsupported(format!("in {name}, {what}")),
                other => Error::Invalid(format!("in {name}, {other}")),
            };
            let own: Vec<String> = group.require(&["targets"]).map_err(in_group)?;
            targets.extend(own.into_iter().map(|target| (target, groups.len())));
            groups.push(Group::new(&group, format.as_deref()).map_err(in_group)?);
        }
        let ignore = config.get::<Vec<String>>("ignore")?.unwrap_or_default().into_iter().map(|entry| (entry, 0));
        let version = config.get::<String>("version")?.unwrap_or_default();
        let release: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
        let dense_release = release[..] >= [0, 18][..];
        Ok(Config { groups, targets: Selectors::new(targets)?, ignore: Selectors::new(ignore)?, dense_release })
    }
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        let config = module.config;
        ensure!(self.ignore.select(module)?.is_none(), "it is quantized, but {config} lists it under \"ignore\"");
        match self.targets.select(module)?.and_then(|group| self.groups[group].as_ref()) {
            Some(group) => tensors::read(module, group, self.dense_release),
            None => Err(Error::Invalid(format!("it is quantized, but no group in {config} quantizes its weights"))),
        }
    }

    fn named_layers(&self) -> Vec<&str> {
        let quantized = self.targets.names.iter().filter(|(_, group)| self.groups[**group].is_some());
        let names = quantized.map(|(name, _)| name.as_str()).filter(|name| !self.ignore.names.contains_key(*name));
        // Whether a pattern ignores the layer is not worth a false refusal.
        names.filter(|_| self.ignore.patterns.is_empty()).collect()
    }
}
