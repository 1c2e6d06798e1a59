//! Config files as ordered objects whose values are parsed on demand, so that an error names its key and keys that
//! bittile does not use can hold anything.

use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::Regex;
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::tensor_file::map_file;
use crate::{Error, Result};

/// A JSON object. A null value counts as missing.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Object(IndexMap<String, Box<RawValue>>);

/// Python writes these words for numbers that JSON lacks, and published configs have them.
static NOT_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"([:,\[]\s*)(?:-?Infinity|NaN)\b").expect("the pattern is valid"));

impl Object {
    /// Reads a file of at most `limit` bytes.
    pub fn read(path: &Path, limit: u64) -> Result<Object> {
        let read = || {
            let bytes = map_file(path)?;
            if bytes.len() as u64 > limit {
                return Err(Error::Limit(format!("the file has {} bytes, past the limit of {limit}", bytes.len())));
            }
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            Self::parse(&text)
        };
        read().map_err(|error| error.in_file(path))
    }

    pub fn parse(text: &str) -> Result<Object> {
        serde_json::from_str(text)
            .or_else(|_| serde_json::from_str(&NOT_FINITE.replace_all(text, "${1}null")))
            .map_err(|error| Error::Invalid(format!("this is not a JSON object: {error}")))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(raw) = self.0.get(key) else { return Ok(None) };
        serde_json::from_str(raw.get()).map_err(|error| {
            // The position is within the value, not the file, and would mislead.
            let error = error.to_string();
            Error::Invalid(format!("the key {key:?}: {}", error.split(" at line ").next().unwrap_or(&error)))
        })
    }

    /// The value of the first of several spellings that is present.
    pub fn get_any<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    pub fn require<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<T> {
        self.get_any(keys)?.ok_or_else(|| Error::Invalid(format!("the key {:?} is missing", keys[0])))
    }

    /// A string in lower case, since writers disagree on case.
    pub fn word(&self, keys: &[&str]) -> Result<Option<String>> {
        Ok(self.get_any::<String>(keys)?.map(|word| word.to_ascii_lowercase()))
    }

    /// Whether the key holds something other than null, false, 0, or an empty string, list or object.
    pub fn is_set(&self, key: &str) -> bool {
        let compact = |raw: &RawValue| raw.get().split_whitespace().collect::<String>();
        self.0
            .get(key)
            .is_some_and(|raw| !matches!(compact(raw).as_str(), "null" | "false" | "0" | "\"\"" | "[]" | "{}"))
    }

    /// Whether the key is there, and holds null.
    pub fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|raw| raw.get() == "null")
    }

    /// The keys that hold something other than null.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|key| !self.is_null(key))
    }

    /// Whether both objects hold the same under `key`, or neither has it.
    pub fn agrees_with(&self, other: &Object, key: &str) -> bool {
        self.get::<serde_json::Value>(key).ok() == other.get(key).ok()
    }

    /// This object, less the keys that `is_dropped` picks.
    pub fn without(&self, is_dropped: impl Fn(&str) -> bool) -> Object {
        Object(self.0.iter().filter(|(key, _)| !is_dropped(key)).map(|(key, raw)| (key.clone(), raw.clone())).collect())
    }

    /// This object, with the keys that it lacks taken from `defaults`.
    pub fn over(mut self, defaults: &Object) -> Object {
        for (key, value) in &defaults.0 {
            if self.0.get(key).is_none_or(|own| matches!(own.get(), "null" | "{}")) {
                self.0.insert(key.clone(), value.clone());
            }
        }
        self
    }
}
