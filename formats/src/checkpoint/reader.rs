//! What a format's reader provides.

use std::fmt;

use super::compressed_tensors::Transforms;
use super::context::Context;
use super::json::Object;
use super::module::{Aliases, Module};
use crate::{
    DType, Error, InputGranularity, InputScheme, QuantizedMatrix, Result, Rounding, StaticInput, WeightScheme,
};

/// A parsed quantization config.
pub(super) trait Reader: fmt::Debug + Send + Sync {
    /// Checks a layer's tensors against the config, and describes them without reading the codes. A tensor that it
    /// does not ask for refuses the layer.
    fn read(&self, module: &Module) -> Result<Quantized>;

    /// What the config alone says of a layer in a model of `dtype`, unless it leaves that unquantized.
    fn declared(&self, _aliases: &Aliases, _dtype: DType) -> Result<Option<Declared>> {
        Err(needs_tensors("this format"))
    }

    /// The rotations that are applied at run time, if the format has such.
    fn transforms(&self) -> Option<&Transforms> {
        None
    }
}

pub(super) struct Declared {
    pub weights: WeightScheme,
    pub input: Option<InputScheme>,
    pub layout: &'static str,
}

pub(super) fn needs_tensors(what: &str) -> Error {
    Error::Unsupported(format!("{what}, apart from its checkpoint,"))
}

/// Makes a format's reader from its quantization config, each of whose keys it uses, knows to be harmless, refuses or
/// warns of.
pub(super) type Open = fn(&Object, &Context) -> Result<Box<dyn Reader>>;

/// What a format knows of one layer.
pub(super) struct Quantized {
    pub weights: QuantizedMatrix,
    pub input: Option<InputScheme>,
    pub fixed: StaticInput,
    /// K values that multiply the input's columns.
    pub factors: Option<Vec<f32>>,
    /// What multiplies the stored bias.
    pub bias_factor: f32,
}

impl Quantized {
    /// The layer with inputs that are quantized by scales of their own, or not at all.
    pub fn with_input(self, input: Option<InputScheme>) -> Self {
        Quantized { input, ..self }
    }

    /// The layer with inputs that are quantized to `dtype` by a stored scale.
    pub fn with_input_scale(self, dtype: DType, scale: f32) -> Self {
        Quantized { input: Some(InputScheme::fixed(dtype)), fixed: StaticInput { scale, ..self.fixed }, ..self }
    }

    /// The layer with NVFP4 inputs, in groups of `size`.
    pub fn with_nvfp4_input(self, size: u32, rounding: Rounding, global: f32) -> Self {
        let input = InputScheme::dynamic(DType::E2m1, InputGranularity::Group(size), rounding);
        Quantized { input: Some(input), fixed: StaticInput { global, ..self.fixed }, ..self }
    }
}

impl From<QuantizedMatrix> for Quantized {
    fn from(weights: QuantizedMatrix) -> Self {
        Quantized { weights, input: None, fixed: StaticInput::default(), factors: None, bias_factor: 1.0 }
    }
}
