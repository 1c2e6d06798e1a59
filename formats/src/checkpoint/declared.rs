//! What a quantization config alone says of a layer, for an engine that plans before it has read any tensor.

use super::compressed_tensors::Transforms;
use super::context::Context;
use super::description::choose;
use super::json::Object;
use super::keys::Warnings;
use super::layers::Layers;
use super::models::Models;
use super::module::Aliases;
use super::patterns::Exclusions;
use super::reader::{Declared, needs_tensors};
use super::renames::Renames;
use super::store::Store;
use super::{Format, model_type};
use crate::{DType, Result, Scheme};

/// How a config says that one layer is quantized.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct DeclaredLayer {
    /// Its scale type is the usual one, since only the tensors show the real one.
    pub scheme: Scheme,
    /// The name of the layout of its tensors. That of compressed-tensors has `-unpacked` after it for one integer to a
    /// byte. AWQ's may have `-signed` and `-in-order`, for nibbles that are rewritten before a device repacks them.
    pub layout: &'static str,
}

impl DeclaredLayer {
    /// `json` is a model's config, or its `quantization_config`. `None` means that the layer `name` is not quantized.
    pub fn in_config(json: &str, name: &str, dtype: Option<DType>) -> Result<Option<Self>> {
        let whole = Object::parse(json)?;
        let model = Models::new(&whole)?.text;
        let own = model.get_any::<Object>(&["quantization_config", "compression_config"])?;
        let config = match own {
            Some(own) => own,
            // A file beside it may still describe a quantization.
            None if whole.is_set("model_type") => return Err(needs_tensors("a model with no quantization_config")),
            None => whole.clone(),
        };
        // GPTQ, AWQ and MLX have the same keys.
        if !["quant_method", "method", "quant_algo", "quantization"].into_iter().any(|key| config.is_set(key)) {
            return Err(needs_tensors("a config with no quant_method"));
        }
        if json.to_ascii_uppercase().contains("NVFP4_AWQ") {
            return Err(needs_tensors("a config with input factors"));
        }
        let (store, warnings, renames) =
            (Store::of_parts(Vec::new())?, Warnings::default(), Renames::new(&whole, &model));
        let (format, open) = choose(&config, &store)?;
        let layers = Layers::discover(&store, Default::default(), &warnings)?;
        let context = Context {
            folder: None,
            model: &model,
            store: &store,
            layers: &layers,
            renames: &renames,
            warnings: &warnings,
        };
        let (reader, dtype) = (open(&config, &context)?, dtype.map_or_else(|| model_type(&model, format), Ok)?);
        if reader.transforms().is_some_and(Transforms::has_online) {
            return Err(needs_tensors("a config with rotations at run time"));
        }
        // These formats leave the head alone without listing it.
        let spares_head = matches!(format, Format::Gptq | Format::Awq | Format::Fp8 | Format::Mxfp8);
        if spares_head && name.rsplit('.').next() == Some("lm_head") && !config.is_set("lm_head") {
            return Ok(None);
        }
        let aliases = Aliases::new(name, None, &renames, &store);
        if format == Format::Gptq && Exclusions::new(&config, &["modules_to_not_convert"])?.covers(&aliases) {
            return Ok(None);
        }
        let Some(Declared { weights, input, layout }) = reader.declared(&aliases, dtype)? else { return Ok(None) };
        let scheme = Scheme { weights, input, dtype, out: dtype };
        scheme.validate().map(|()| Some(Self { scheme, layout }))
    }
}
