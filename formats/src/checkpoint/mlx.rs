//! MLX: rows of 32-bit words, with `scales` and, for integers, `biases` that are added to each group's weights.

use std::collections::HashMap;

use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, Warnings, account_for};
use super::module::{Aliases, Module};
use super::reader::{Quantized, Reader};
use super::weights::{Parts, expect_whole_groups};
use crate::error::ensure;
use crate::matrix::storage::{Packing, StoredScales};
use crate::{Code, DType, Error, GlobalScale, Granularity, Result};

/// A layer shows for itself whether it has a global scale.
const KEYS: Keys = Keys { read: &["bits", "group_size", "mode"], harmless: &["global_scale"], refused: &[] };
/// NVFP4's `global_scale` is the weight that the largest code and the largest scale stand for.
const NVFP4_RANGE: f32 = 6.0 * 448.0;

#[derive(Clone, Copy, Debug)]
struct Settings {
    code: Code,
    group: u32,
    /// What a byte of `scales` holds. Integers have wider scales, and offsets.
    scale_type: Option<DType>,
}

impl Settings {
    /// A key that is missing has the mode's default, for a layer too: nothing is inherited.
    fn new(config: &Object, warnings: &Warnings) -> Result<Self> {
        account_for(config, &[&Keys::COMMON, &KEYS], warnings)?;
        let (mode, bits) = (config.word(&["mode"])?.unwrap_or("affine".into()), config.get::<u8>("bits")?);
        let (code, usual, scale_type) = match (mode.as_str(), bits) {
            ("affine", None | Some(1..=8)) => (Code::Int { bits: bits.unwrap_or(4) }, 64, None),
            ("mxfp4", None | Some(4)) => (Code::E2M1, 32, Some(DType::E8m0)),
            ("mxfp8", None | Some(8)) => (Code::E4M3, 32, Some(DType::E8m0)),
            ("nvfp4", None | Some(4)) => (Code::E2M1, 16, Some(DType::E4m3)),
            (_, None) => return Err(Error::Unsupported(format!("the mode {mode:?}"))),
            (_, Some(bits)) => return Err(Error::Unsupported(format!("the mode {mode:?} with {bits} bits"))),
        };
        let group = config.get("group_size")?.unwrap_or(usual);
        ensure!(group > 0, "the group size is 0");
        Ok(Settings { code, group, scale_type })
    }
}

#[derive(Debug)]
struct Config {
    default: Settings,
    /// By the name of a layer or a stack. `None` means that it is not quantized.
    overrides: HashMap<String, Option<Settings>>,
    hidden_size: Option<usize>,
}

impl Config {
    /// How many inputs a layer of the language model has, where the model says so.
    fn known_width(&self, module: &Module) -> Option<usize> {
        let (parent, leaf) = module.name.rsplit_once('.')?;
        let is_text = module.name.starts_with("model.layers.") || module.name.contains("language_model.");
        let is_usual = [".self_attn", ".mlp"].iter().any(|name| parent.ends_with(name));
        match leaf {
            _ if !(is_text && is_usual) => None,
            "q_proj" | "k_proj" | "v_proj" | "gate_proj" | "up_proj" => self.hidden_size,
            "down_proj" => module.store.info(&format!("{parent}.up_proj.weight"))?.shape.first().copied(),
            _ => None,
        }
    }
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    if context.model.is_set("quantize_activations") {
        return Err(Error::Unsupported("quantizing inputs in MLX's format (quantize_activations)".into()));
    }
    // Settings and the names of layers share one object.
    let names_layer = |key: &str| {
        let is_entry = config.get::<Object>(key).is_ok() || config.get::<bool>(key).is_ok();
        is_entry
            && !KEYS.has(key)
            && !Keys::COMMON.has(key)
            && (key.contains('.') || context.store.has_module(key) || key == "lm_head")
    };
    let default = Settings::new(&config.without(names_layer), context.warnings)?;
    let mut overrides = HashMap::new();
    for key in config.keys().filter(|key| names_layer(key)) {
        let own = match config.get::<bool>(key) {
            Ok(is_quantized) => (is_quantized == Some(true)).then_some(default),
            Err(_) => {
                Some(Settings::new(&config.require(&[key])?, context.warnings).map_err(|error| error.in_layer(key))?)
            }
        };
        overrides.insert(key.to_owned(), own);
    }
    // Twice the bits in half the groups have the same shapes, so the tensors would not show an entry that was missed.
    let mut unmatched = overrides.clone();
    unmatched.retain(|key, own| own.is_some() && !context.store.has_module(key));
    for (name, place) in context.layers.places.iter().filter(|_| !overrides.is_empty()) {
        if unmatched.is_empty() {
            break;
        }
        Aliases::new(name, Some(place), context.renames, context.store)
            .all()
            .for_each(|name| _ = unmatched.remove(name));
    }
    if let Some(key) = unmatched.keys().min() {
        context
            .warnings
            .add(format!("the settings of {key:?} name no layer; one that is meant by another name is misread"));
    }
    let hidden_size = context.model.get("hidden_size").ok().flatten();
    Ok(Box::new(Config { default, overrides, hidden_size }))
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        let own = module.aliases().all().find_map(|name| self.overrides.get(name).copied());
        let Some(Settings { code, group, scale_type }) = own.unwrap_or(Some(self.default)) else {
            return Err(Error::Invalid(format!("it is quantized, but {} excludes it", module.config)));
        };
        let (bits, granularity) = (code.bits(), Granularity::Group(group));
        let (codes, [n, k]) = module.codes("weight", Dtype::U32, bits, Packing::Dense)?;
        ensure!(k * bits as usize == 8 * codes.line_bytes, "a row of its weight is not whole codes of {bits} bits");
        let fits_too =
            |&width: &usize| width != k && [2, 3, 4, 5, 6, 8].iter().any(|b| width * b == 8 * codes.line_bytes);
        if let Some(width) = self.known_width(module).filter(fits_too).filter(|_| own.is_none()) {
            return Err(Error::Invalid(format!(
                "with {bits} bits it has {k} inputs, and the model {width}; give its bits and group_size in {}",
                module.config
            )));
        }
        expect_whole_groups(module, granularity, k)?;
        let shape = granularity.scale_shape(n, k);
        let parts = |scales| Parts::new(code, granularity, (codes, [n, k]), scales);
        let Some(dtype) = scale_type else {
            let (scales, offsets) = (module.scales("scales", shape, false)?, module.scales("biases", shape, false)?);
            return Ok(parts(scales).with_offsets(offsets)?.build()?.into());
        };
        let mut parts =
            parts(StoredScales::row_major(module.shaped("scales", Dtype::U8, &shape)?.data, dtype, shape[1]));
        if dtype == DType::E4m3 && module.dtype("global_scale").is_some() {
            parts = parts.with_global(GlobalScale::Multiply(module.scalar("global_scale")? / NVFP4_RANGE));
        }
        Ok(parts.build()?.into())
    }
}
