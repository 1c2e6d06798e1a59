//! What a format's reader is given.

use super::json::Object;
use super::keys::Warnings;
use super::layers::Layers;
use super::limits::MAX_CONFIG_BYTES;
use super::paths::is_listed;
use super::renames::Renames;
use super::store::Store;
use crate::Result;

/// The checkpoint that a quantization config describes.
pub(super) struct Context<'a> {
    /// `None` for a config that comes alone.
    pub folder: Option<&'a std::path::Path>,
    /// The text model's own config.
    pub model: &'a Object,
    pub store: &'a Store,
    pub layers: &'a Layers,
    pub renames: &'a Renames,
    pub warnings: &'a Warnings,
}

impl Context<'_> {
    /// The names of the modules that have a weight, quantized or not.
    pub fn modules(&self) -> impl Iterator<Item = &str> {
        let plain = self.store.names("").filter_map(|name| name.strip_suffix(".weight"));
        self.layers.places.keys().map(String::as_str).chain(plain.filter(|name| !self.layers.contains(name)))
    }

    /// The keys of a file beside the config, unless it describes another format than `method`. A format's own library
    /// loads by that file, and transformers drops what it does not know from `config.json`.
    pub fn side_file(&self, name: &str, method: &str) -> Result<Object> {
        let path = self.folder.map(|folder| folder.join(name)).filter(|path| is_listed(path));
        let side = path.map_or_else(|| Ok(Object::default()), |path| Object::read(&path, MAX_CONFIG_BYTES));
        let side = side.unwrap_or_else(|error| {
            self.warnings.add(format!("a side file is passed over: {error}"));
            Object::default()
        });
        let is_other = side.word(&["quant_method", "method"])?.is_some_and(|own| own != method);
        Ok(if is_other { Object::default() } else { side })
    }
}
