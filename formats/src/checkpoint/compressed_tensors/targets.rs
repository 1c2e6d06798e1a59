//! Which group a layer belongs to. The library matches targets against a model's names in memory, which may differ from
//! the stored ones, and the config does not say which it used. The targets themselves do: under the wrong naming, some
//! of them select nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::checkpoint::context::Context;
use crate::checkpoint::module::Aliases;
use crate::checkpoint::patterns::PythonRegex;
use crate::checkpoint::renames::NAMINGS;
use crate::{Error, Result};

const IF_RENAMED: &str = "a layer that is meant by another name or by its class is read with the wrong group";

/// Entries of `targets` or `ignore`, each with the group that it selects.
#[derive(Debug, Default)]
pub(super) struct Selectors {
    /// Module names and class names.
    names: HashMap<String, usize>,
    /// In the order of their text, which is the library's order of precedence.
    patterns: Vec<(PythonRegex, usize)>,
}

/// An entry, without any `re:`, and its group.
type Entry<'a> = (&'a str, usize);

impl Selectors {
    pub fn new(entries: impl IntoIterator<Item = (String, usize)>) -> Result<Self> {
        // A later group wins an entry that two groups list.
        let entries: BTreeMap<String, usize> = entries.into_iter().collect();
        let mut selectors = Selectors::default();
        for (entry, group) in entries {
            match entry.strip_prefix("re:") {
                Some(pattern) => selectors.patterns.push((PythonRegex::new(pattern)?, group)),
                None => drop(selectors.names.insert(entry, group)),
            }
        }
        Ok(selectors)
    }

    fn entry(&self, name: &str) -> Option<Entry<'_>> {
        self.names.get_key_value(name).map(|(name, &group)| (name.as_str(), group))
    }

    /// An exact name counts under any naming.
    fn by_name(&self, aliases: &Aliases) -> Option<Entry<'_>> {
        aliases.all().find_map(|name| self.entry(name))
    }

    /// A checkpoint does not record classes: a quantized module is taken for a `Linear` unless its name says that it is
    /// an embedding.
    fn by_class(&self, aliases: &Aliases) -> Option<Entry<'_>> {
        self.entry("Embedding").filter(|_| is_embedding(aliases)).or(self.entry("Linear"))
    }

    /// An exact name wins, then a pattern, then a class.
    pub fn select(&self, aliases: &Aliases, naming: usize) -> Result<Option<Entry<'_>>> {
        if let Some(entry) = self.by_name(aliases) {
            return Ok(Some(entry));
        }
        for (pattern, group) in &self.patterns {
            if pattern.matches(aliases, naming)? {
                return Ok(Some((&pattern.text, *group)));
            }
        }
        Ok(self.by_class(aliases))
    }
}

#[derive(Debug)]
pub(super) struct Targets {
    targets: Selectors,
    ignore: Selectors,
    /// The namings under which the most targets select some layer.
    namings: Vec<usize>,
    /// The groups of exact names that no module has under any known renaming, by what a renaming would keep of them.
    unmatched: HashMap<String, BTreeSet<usize>>,
}

impl Targets {
    /// `quantizing` has the name of each group that quantizes weights.
    pub fn new(
        targets: Vec<(String, usize)>,
        ignore: Vec<String>,
        quantizing: &[Option<&str>],
        context: &Context,
    ) -> Result<Self> {
        let mut this = Targets {
            targets: Selectors::new(targets)?,
            ignore: Selectors::new(ignore.into_iter().map(|entry| (entry, 0)))?,
            namings: (0..NAMINGS).collect(),
            unmatched: HashMap::new(),
        };
        this.expect_named_layers_quantized(quantizing, context)?;
        if quantizing.len() > 1 {
            this.settle_naming(quantizing, context)?;
        }
        Ok(this)
    }

    /// Refuses a layer that a group names as quantized, and that is not.
    fn expect_named_layers_quantized(&self, quantizing: &[Option<&str>], context: &Context) -> Result<()> {
        if self.targets.names.keys().all(|name| name == "Linear") {
            return Ok(());
        }
        let modules = context.store.names("").filter_map(|name| name.strip_suffix(".weight"));
        for module in modules.filter(|module| !context.layers.contains(module)) {
            let aliases = Aliases::new(module, None, context.renames, context.store);
            let is_named = self.targets.by_name(&aliases).is_some_and(|(_, group)| quantizing[group].is_some());
            // Whether a pattern ignores the layer is not worth a false refusal.
            if is_named && self.ignore.by_name(&aliases).is_none() && self.ignore.patterns.is_empty() {
                return Err(
                    Error::Invalid("a group targets it, but its weight is not quantized".into()).in_layer(module)
                );
            }
        }
        Ok(())
    }

    /// Finds the namings that the targets were written for, and the targets that fit none.
    fn settle_naming(&mut self, quantizing: &[Option<&str>], context: &Context) -> Result<()> {
        let mut selecting: [HashSet<Entry>; NAMINGS] = Default::default();
        let mut matched = HashSet::new();
        for (name, place) in &context.layers.places {
            let aliases = Aliases::new(name, Some(place), context.renames, context.store);
            let mut found = [None; NAMINGS];
            for naming in 0..NAMINGS {
                let like = aliases.first_like(naming);
                found[naming] = if like < naming { found[like] } else { self.targets.select(&aliases, naming)? };
                selecting[naming].extend(found[naming]);
            }
            matched.extend(aliases.all().filter_map(|name| self.targets.entry(name)));
        }
        // A class takes whatever is left, so it only breaks a tie.
        let scores = selecting.each_ref().map(|entries| {
            let classes = entries.iter().filter(|(text, _)| ["Linear", "Embedding"].contains(text)).count();
            (entries.len() - classes, classes)
        });
        self.namings.retain(|&naming| Some(&scores[naming]) == scores.iter().max());

        let is_unmatched = |&(name, group): &Entry| {
            name.contains('.') && !matched.contains(&(name, group)) && !context.store.has_module(name)
        };
        let names = self.targets.names.iter().map(|(name, &group)| (name.as_str(), group));
        let unmatched: BTreeSet<Entry> = names.filter(is_unmatched).collect();
        for &(name, group) in &unmatched {
            self.unmatched.entry(skeleton(name)).or_default().insert(group);
        }
        if let Some((name, _)) = unmatched.iter().find(|(_, group)| quantizing[*group].is_some()) {
            context.warnings.add(format!("the target {name:?} names no quantized layer; {IF_RENAMED}"));
        }
        let used: HashSet<usize> = self.namings.iter().flat_map(|&at| &selecting[at]).map(|entry| entry.1).collect();
        // A class that other targets have left nothing of was still understood.
        let is_idle = |group: &usize| !used.contains(group) && self.targets.names.get("Linear") != Some(group);
        for name in (0..quantizing.len()).filter(is_idle).filter_map(|group| quantizing[group]) {
            context.warnings.add(format!("the targets of {name:?} select no quantized layer; {IF_RENAMED}"));
        }
        let selected: HashSet<&str> = self.namings.iter().flat_map(|&at| &selecting[at]).map(|entry| entry.0).collect();
        for (pattern, group) in &self.targets.patterns {
            if !is_idle(group) && !selected.contains(&*pattern.text) && misses_its_layers(pattern, context)? {
                let text = &pattern.text;
                context.warnings.add(format!("the pattern {text:?} matches no quantized layer; {IF_RENAMED}"));
            }
        }
        Ok(())
    }

    pub fn ignores(&self, aliases: &Aliases) -> Result<bool> {
        for (pattern, _) in &self.ignore.patterns {
            if pattern.excludes(aliases)? {
                return Ok(true);
            }
        }
        Ok(self.ignore.by_name(aliases).or(self.ignore.by_class(aliases)).is_some())
    }

    /// The group of a layer that is known by the name which the targets were written for.
    pub fn group_by_name(&self, aliases: &Aliases) -> Result<Option<usize>> {
        Ok(self.targets.select(aliases, 0)?.map(|(_, group)| group))
    }

    /// The groups that the layer may belong to. There is one, unless a renaming leaves a doubt.
    pub fn groups(&self, aliases: &Aliases) -> Result<BTreeSet<usize>> {
        let mut groups = BTreeSet::new();
        for naming in BTreeSet::from_iter(self.namings.iter().map(|&naming| aliases.first_like(naming))) {
            groups.extend(self.targets.select(aliases, naming)?.map(|(_, group)| group));
        }
        if !self.unmatched.is_empty() && self.targets.by_name(aliases).is_none() {
            groups.extend(aliases.all().filter_map(|name| self.unmatched.get(&skeleton(name))).flatten());
        }
        Ok(groups)
    }
}

/// Whether `pattern` names a kind of layer that the checkpoint has, and yet matches none. Patterns for an engine's fused
/// layers, such as `qkv_proj`, match none either, and mean no harm.
fn misses_its_layers(pattern: &PythonRegex, context: &Context) -> Result<bool> {
    let words: HashSet<&str> = pattern.text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let mut has_kind = false;
    for (name, place) in context.layers.places.iter().filter(|(name, _)| words.contains(last_part(name))) {
        let aliases = Aliases::new(name, Some(place), context.renames, context.store);
        for naming in aliases.namings() {
            if pattern.matches(&aliases, naming)? {
                return Ok(false);
            }
        }
        has_kind = true;
    }
    Ok(has_kind)
}

pub(super) fn is_embedding(aliases: &Aliases) -> bool {
    let last = last_part(aliases.stored());
    last.contains("embed") || last == "wte"
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// A name's indices and its last part, which outlast a change of prefix.
fn skeleton(name: &str) -> String {
    let indices = name.split('.').filter(|part| part.parse::<u64>().is_ok());
    indices.chain([last_part(name)]).collect::<Vec<_>>().join(".")
}
