//! torchao's tensor subclasses, as its safetensors support flattens them. The config only records the recipe: each
//! weight is described in the metadata of the files, as objects of the form `{"_type": ..., "_data": ...}`.

mod input;
mod tagged;
mod tensors;

use tagged::Tagged;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::Module;
use super::reader::{Quantized, Reader};
use crate::{Error, Result};

const KEYS: Keys = Keys {
    read: &[],
    harmless: &[
        "include_input_output_embeddings",
        "modules_to_not_convert",
        "quant_type",
        "quant_type_kwargs",
        "untie_embedding_weights",
    ],
    refused: &[],
};
/// The attributes of all subclasses. Each is read, or only picks a kernel or the type of the result.
const ATTRIBUTES: [&str; 14] = [
    "act_quant_kwargs",
    "activation_dtype",
    "activation_quantization",
    "block_size",
    "dtype",
    "elem_dtype",
    "is_swizzled_scales",
    "kernel_preference",
    "mm_config",
    "orig_dtype",
    "reduce_range",
    "shape",
    "target_dtype",
    "use_triton_kernel",
];

#[derive(Debug)]
struct Config;

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    account_for(config, &[&Keys::COMMON, &KEYS], context.warnings)?;
    Ok(Box::new(Config))
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        let weight = describe(module)?;
        if let Some(key) = weight.fields.keys().find(|key| !ATTRIBUTES.contains(key)) {
            return Err(Error::Unsupported(format!("the attribute {key:?} of a {}", weight.class)));
        }
        let weights = tensors::read(module, &weight)?.build()?;
        let factors = module.factors("_weight_act_pre_scale", weights.cols())?;
        input::read(module, &weight, Quantized { factors, ..weights.into() })
    }
}

/// What the metadata says of the layer's weight, under the name that its parameter had.
fn describe(module: &Module) -> Result<Tagged> {
    let name = match module.stack() {
        Some(stack) if stack.contains("._") => stack.replace("._", "."),
        stack => format!("{}.weight", stack.unwrap_or(module.name)),
    };
    let text = module.store.note(&name);
    let text = text.ok_or_else(|| Error::Invalid(format!("no file's metadata describes {name}, as torchao's must")))?;
    let object = serde_json::from_str(text).map_err(|error| Error::Invalid(error.to_string()));
    object
        .and_then(|object| Tagged::new(&object))
        .map_err(|error| Error::Invalid(format!("the metadata of {name}: {error}")))
}
