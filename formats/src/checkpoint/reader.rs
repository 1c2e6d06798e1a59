//! What a format's reader is given, and what it provides.

use std::fmt;

use super::json::Object;
use super::keys::Warnings;
use super::layers::Layers;
use super::module::Module;
use super::renames::Renames;
use super::store::Store;
use crate::{InputScheme, QuantizedMatrix, Result, StaticInput};

/// A parsed quantization config.
pub(super) trait Reader: fmt::Debug + Send + Sync {
    /// Checks a layer's tensors against the config, and describes them without reading the codes. A tensor that it
    /// does not ask for refuses the layer.
    fn read(&self, module: &Module) -> Result<Quantized>;
}

/// Makes a format's reader from its quantization config, each of whose keys it uses, knows to be harmless, refuses or
/// warns of.
pub(super) type Open = fn(&Object, &Context) -> Result<Box<dyn Reader>>;

/// The checkpoint that a quantization config describes.
pub(super) struct Context<'a> {
    pub folder: &'a std::path::Path,
    /// The model's own config.
    pub model: &'a Object,
    pub store: &'a Store,
    pub layers: &'a Layers,
    pub renames: &'a Renames,
    pub warnings: &'a Warnings,
}

/// What a format knows of one layer.
pub(super) struct Quantized {
    pub weights: QuantizedMatrix,
    pub input: Option<InputScheme>,
    pub fixed: StaticInput,
}

impl From<QuantizedMatrix> for Quantized {
    fn from(weights: QuantizedMatrix) -> Self {
        Quantized { weights, input: None, fixed: StaticInput::default() }
    }
}
