//! AMD Quark's own format: which settings a layer has.

mod input;
mod spec;
mod tensors;

use indexmap::IndexMap;

use super::awq::EXPORT_KEYS;
use super::context::Context;
use super::json::Object;
use super::keys::{Keys, Warnings, account_for};
use super::module::{Aliases, Module, feeds_cache};
use super::patterns::{Exclusions, wildcard};
use super::reader::{Declared, Quantized, Reader, needs_tensors};
use crate::{DType, Error, Result};
use input::Input;
use spec::Spec;
use tensors::Weights;

const KEYS: Keys = Keys {
    read: &["algo_config", "exclude", "export", "global_quant_config", "layer_quant_config", "layer_type_quant_config"],
    harmless: &["kv_cache_post_rope", "kv_cache_quant_config", "quant_mode", "softmax_quant_spec", "version"],
    refused: &[],
};
const LAYER_KEYS: Keys = Keys {
    read: &["weight", "input_tensors", "output_tensors"],
    harmless: &["target_device"],
    refused: &[("bias", "quantizing a bias")],
};
/// The keys by which an entry of `algo_config` rotates inputs at run time. Other algorithms only change the weights.
const ONLINE: [&str; 4] = ["online_r1_rotation", "r4", "online_had", "online-had"];

#[derive(Debug)]
struct Settings {
    weights: Weights,
    input: Option<Input>,
    quantizes_output: bool,
}

impl Settings {
    /// `None` if they leave weights unquantized.
    fn new(layer: &Object, warnings: &Warnings) -> Result<Option<Self>> {
        account_for(layer, &[&LAYER_KEYS], warnings)?;
        let Some(weights) = Weights::new(&Spec::stages(layer, "weight", warnings)?)? else { return Ok(None) };
        let input = Input::new(&Spec::stages(layer, "input_tensors", warnings)?)?;
        Ok(Some(Settings { weights, input, quantizes_output: layer.is_set("output_tensors") }))
    }
}

#[derive(Debug)]
struct Config {
    default: Option<Settings>,
    /// The first that matches decides.
    overrides: Vec<(glob::Pattern, Option<Settings>)>,
    /// Whether int4 codes are in AWQ's order.
    interleaved: bool,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    let warnings = context.warnings;
    account_for(config, &[&Keys::COMMON, &KEYS], warnings)?;
    let algorithms =
        config.get("algo_config").or_else(|_| config.get("algo_config").map(|one| one.map(|one| vec![one])));
    for algorithm in algorithms?.unwrap_or(Vec::<Object>::new()) {
        if let Some(key) = ONLINE.iter().find(|key| algorithm.is_set(key)) {
            return Err(Error::Unsupported(format!("Quark's rotation of inputs at run time ({key})")));
        }
    }
    let export: Object = config.get("export")?.unwrap_or_default();
    account_for(&export, &[&EXPORT_KEYS], warnings)?;
    if let Some(format) = export.word(&["weight_format"])?.filter(|format| format != "real_quantized") {
        return Err(Error::Unsupported(format!("the weight_format {format:?}, whose weights are not packed,")));
    }
    let interleaved = super::awq::is_interleaved(export.word(&["pack_method"])?.as_deref())?;

    let entries = |key| config.get::<IndexMap<String, Object>>(key).map(Option::unwrap_or_default);
    let parse = |(pattern, own): (String, Object)| {
        Ok((wildcard(&pattern)?, Settings::new(&own, warnings).map_err(|error| error.in_layer(&pattern))?))
    };
    let overrides = entries("layer_quant_config")?.into_iter().map(parse).collect::<Result<_>>()?;
    let default = match entries("layer_type_quant_config")?.swap_remove("Linear") {
        Some(linear) => linear,
        None => config.require(&["global_quant_config"])?,
    };
    let (default, excluded) = (Settings::new(&default, warnings)?, Exclusions::new(config, &["exclude"])?);
    Ok(Box::new(Config { default, overrides, interleaved, excluded }))
}

impl Config {
    fn settings(&self, aliases: &Aliases) -> Option<&Settings> {
        let names: Vec<&str> = aliases.namings_for_exclusion().flat_map(|naming| aliases.under(naming)).collect();
        let matching =
            |names: &[&str]| self.overrides.iter().find(|(pattern, _)| names.iter().any(|name| pattern.matches(name)));
        let own = matching(&names).or_else(|| matching(&Vec::from_iter(aliases.all())));
        own.map_or(&self.default, |(_, own)| own).as_ref()
    }
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        let Some(settings) = self.settings(aliases).filter(|_| !self.excluded.covers(aliases)) else { return Ok(None) };
        if settings.quantizes_output && !feeds_cache(aliases.stored()) {
            return Err(needs_tensors("quantizing a layer's output (output_tensors)"));
        }
        let declared = settings.weights.declared(dtype, self.interleaved)?;
        Ok(Some(Declared { input: settings.input.map(|Input(own)| own), ..declared }))
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        let Some(settings) = self.settings(&module.aliases()) else {
            return Err(Error::Invalid(format!("it is quantized, but {} leaves its weight alone", module.config)));
        };
        // That is how the config describes a quantized KV cache.
        if settings.quantizes_output && !feeds_cache(module.name) {
            return Err(Error::Unsupported("quantizing a layer's output (output_tensors)".into()));
        }
        let layer = Quantized::from(settings.weights.read(module, self.interleaved)?);
        match settings.input {
            Some(input) => input.read(module, layer),
            None => Ok(layer),
        }
    }
}
