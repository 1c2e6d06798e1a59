//! The patterns by which configs name layers: Python regular expressions, and shell wildcards.

use std::collections::HashSet;

use fancy_regex::Regex;

use super::json::Object;
use super::module::{Aliases, Module};
use crate::error::ensure;
use crate::{Error, Result};

/// A pattern with the meaning of Python's `re.match`: anchored at the start only.
#[derive(Debug)]
pub(super) struct PythonRegex {
    pub text: String,
    regex: Regex,
}

impl PythonRegex {
    pub fn new(text: &str) -> Result<Self> {
        // Python's end of text is `\Z`. Splitting at escaped backslashes keeps `\\Z` a backslash and a letter.
        let translated: Vec<String> = text.split(r"\\").map(|part| part.replace(r"\Z", r"\z")).collect();
        let regex = Regex::new(&format!("^(?:{})", translated.join(r"\\")));
        let regex = regex.map_err(|error| Error::Invalid(format!("the pattern {text:?} is not valid: {error}")))?;
        Ok(PythonRegex { text: text.to_owned(), regex })
    }

    /// With the meaning of `re.search` instead.
    pub fn anywhere(text: &str) -> Result<Self> {
        Ok(PythonRegex { text: text.to_owned(), ..Self::new(&format!(".*?(?:{text})"))? })
    }

    /// Whether the pattern matches one of a layer's names under `naming`.
    pub fn matches(&self, aliases: &Aliases, naming: usize) -> Result<bool> {
        for name in aliases.under(naming) {
            let found = self.regex.is_match(name);
            if found.map_err(|error| Error::Limit(format!("the pattern {:?}: {error}", self.text)))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the pattern, as one for layers that are not quantized, applies to the layer. A pattern of the form
    /// "all but these" matches every name of a naming that it was not written for, so it must match under each.
    pub fn excludes(&self, aliases: &Aliases) -> Result<bool> {
        let found = aliases.namings_for_exclusion().map(|naming| self.matches(aliases, naming));
        let found = found.collect::<Result<Vec<bool>>>()?;
        let is_negative = self.text.contains("(?!") || self.text.contains("(?<!");
        Ok(if is_negative { !found.contains(&false) } else { found.contains(&true) })
    }
}

/// A pattern with the meaning of Python's `fnmatch`, to which a run of stars is one.
pub(super) fn wildcard(text: &str) -> Result<glob::Pattern> {
    let mut chars: Vec<char> = text.chars().collect();
    chars.dedup_by(|a, b| *a == '*' && *b == '*');
    let pattern = glob::Pattern::new(&String::from_iter(chars));
    pattern.map_err(|error| Error::Invalid(format!("the pattern {text:?} is not valid: {error}")))
}

/// Layers that a config says are not quantized, as names or shell wildcards over the whole name.
#[derive(Debug)]
pub(super) struct Exclusions {
    names: HashSet<String>,
    wildcards: Vec<glob::Pattern>,
}

impl Exclusions {
    pub fn new(config: &Object, keys: &[&str]) -> Result<Self> {
        let entries: Vec<String> = config.get_any(keys)?.unwrap_or_default();
        let wild = entries.iter().filter(|entry| entry.contains(['*', '?', '[']));
        let wildcards = wild.filter_map(|entry| wildcard(entry).ok()).collect();
        Ok(Exclusions { wildcards, names: entries.into_iter().collect() })
    }

    /// Refuses a quantized layer that is excluded.
    pub fn check(&self, module: &Module) -> Result<()> {
        if self.names.is_empty() {
            return Ok(());
        }
        ensure!(!self.lists(&module.aliases()), "it is quantized, but {} excludes it", module.config);
        Ok(())
    }

    /// Whether a writer would have passed the layer over. An entry may also name a module above it, or only a tail.
    pub fn covers(&self, aliases: &Aliases) -> bool {
        let dotted = format!(".{}.", aliases.stored());
        let is_inside = |pattern: &glob::Pattern| {
            dotted.rmatch_indices('.').any(|(at, _)| at > 0 && pattern.matches(&dotted[1..at]))
        };
        self.lists(aliases)
            || self.names.iter().any(|entry| dotted.contains(&format!(".{}.", entry.trim_matches('.'))))
            || self.wildcards.iter().any(is_inside)
    }

    fn lists(&self, aliases: &Aliases) -> bool {
        let mut names = aliases.namings_for_exclusion().flat_map(|naming| aliases.under(naming));
        aliases.all().any(|name| self.names.contains(name))
            || names.any(|name| self.wildcards.iter().any(|pattern| pattern.matches(name)))
    }
}
