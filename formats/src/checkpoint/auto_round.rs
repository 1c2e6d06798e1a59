//! AutoRound's own format. Integers are laid out as in GPTQ or AWQ, and floats as in compressed-tensors.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::Value;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::{Aliases, Module, grouping};
use super::patterns::PythonRegex;
use super::reader::{Declared, Quantized, Reader, needs_tensors};
use super::weights::floats;
use super::writers::{AUTO_ROUND, UNQUANTIZED_BITS};
use super::{awq, gptq};
use crate::error::ensure;
use crate::matrix::storage::Packing;
use crate::{
    Code, DType, Error, GlobalScale, Granularity, InputGranularity, InputScheme, Result, Rounding, WeightScheme,
};

const KEYS: Keys = Keys {
    read: &["backend"],
    harmless: &[
        "activation_scheme",
        "fmt",
        "ignored_layers",
        "lm_head",
        "modules_in_block_to_quantize",
        "modules_to_not_convert",
        "weight_block_size",
    ],
    refused: &[("desc_act", "act-order in this format"), ("dynamic", "GPTQ's settings per layer in this format")],
};

#[derive(Debug)]
enum Weights {
    Gptq(gptq::Settings),
    Awq(awq::Settings),
    Mx(Code, Granularity),
    Nvfp4(Granularity),
    Fp8(Code, Granularity),
}

/// The settings of a layer that is quantized.
#[derive(Debug)]
struct Settings {
    weights: Weights,
    input: Option<InputScheme>,
}

impl Settings {
    /// `None` if they leave the layer unquantized.
    fn new(config: &Object, packing: &str) -> Result<Option<Self>> {
        let bits: u8 = config.require(&["bits"])?;
        if u32::from(bits) >= UNQUANTIZED_BITS {
            return Ok(None);
        }
        let kind = config.word(&["data_type"])?.unwrap_or("int".into());
        let granularity = match config.require(&["group_size"])? {
            Value::Array(_) => {
                config.require(&["group_size"]).map(|[rows, cols]: [u32; 2]| Granularity::Block { rows, cols })?
            }
            size if size == 0 => Granularity::Tensor,
            _ => grouping(config.require(&["group_size"])?)?,
        };
        let symmetric = config.get("sym")?.unwrap_or(true);
        let weights = match (plain_name(&kind), bits) {
            ("int" | "int_sym" | "int_asym", _) => integers(packing, bits, granularity, symmetric)?,
            ("mx_fp" | "mx_fp4" | "mx_fp4e2m1", 4) => Weights::Mx(Code::E2M1, granularity),
            ("mx_fp" | "mx_fp8" | "mx_fp8e4m3", 8) => Weights::Mx(Code::E4M3, granularity),
            ("nv_fp" | "nv_fp4", 4) => Weights::Nvfp4(granularity),
            ("fp" | "fp8" | "fp8_sym" | "fp8_e4m3" | "block_fp8" | "block_fp8_sym", 8) => {
                Weights::Fp8(Code::E4M3, granularity)
            }
            ("fp8_e5m2", 8) => Weights::Fp8(Code::E5M2, granularity),
            _ => return Err(Error::Unsupported(format!("the data_type {kind:?} with {bits} bits"))),
        };
        let input = input(config, &kind)?;
        if input.is_some() && matches!(weights, Weights::Gptq(_) | Weights::Awq(_)) {
            return Err(Error::Unsupported(
                "quantizing the inputs of integer weights (act_bits) in this format".into(),
            ));
        }
        Ok(Some(Settings { weights, input }))
    }

    fn declared(&self, dtype: DType) -> Declared {
        let weights = match self.weights {
            Weights::Gptq(ref settings) => return settings.declared(dtype),
            Weights::Awq(ref settings) => return settings.declared(dtype),
            Weights::Mx(code, groups) => WeightScheme::new(code, groups, DType::E8m0),
            Weights::Nvfp4(groups) => {
                WeightScheme { global_scale: true, ..WeightScheme::new(Code::E2M1, groups, DType::E4m3) }
            }
            Weights::Fp8(code, granularity) => WeightScheme::new(code, granularity, DType::F32),
        };
        Declared { weights, input: self.input, layout: "compressed-tensors" }
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        let codes = module.spelling(&["weight_packed", "weight"]);
        let parts = match self.weights {
            Weights::Gptq(ref settings) => return settings.read(module),
            Weights::Awq(ref settings) => return settings.read(module),
            Weights::Mx(code, groups) => floats(module, [codes, "weight_scale"], code, groups, true)?,
            Weights::Nvfp4(groups) => floats(module, [codes, "weight_scale"], Code::E2M1, groups, false)?
                .with_global(GlobalScale::Divide(module.scalar("weight_global_scale")?)),
            Weights::Fp8(code, granularity) => {
                let scale = module.spelling(&["weight_scale", "weight_scale_inv"]);
                floats(module, ["weight", scale], code, granularity, false)?
            }
        };
        let layer = Quantized::from(parts.build()?);
        Ok(match self.input {
            Some(input) if !input.dynamic => layer.with_input_scale(input.dtype, module.scalar("input_scale")?),
            Some(InputScheme { granularity: InputGranularity::Group(size), rounding: Rounding::Nvfp4, .. }) => {
                layer.with_nvfp4_input(size, Rounding::Nvfp4, module.scalar("input_global_scale")?)
            }
            input => layer.with_input(input),
        })
    }
}

/// The name of a type without the words that only say how its values were found.
fn plain_name(kind: &str) -> &str {
    kind.trim_start_matches("opt_").trim_start_matches("rtn_").trim_end_matches("_rceil")
}

fn integers(packing: &str, bits: u8, granularity: Granularity, symmetric: bool) -> Result<Weights> {
    ensure!(granularity.rows() == Some(1), "integer weights have groups along K, not {granularity}");
    let has = |word: &str| packing.split(':').any(|part| part.trim_start_matches("auto_") == word);
    let zeros = match packing {
        _ if has("awq") && bits == 4 => return Ok(Weights::Awq(awq::Settings::unsigned(granularity))),
        _ if has("gptq") => Packing::DenseLessOne,
        "auto_round" | "auto_round:gptqmodel" | "auto_round:exllamav2" | "auto_round:tritonv2" => Packing::Dense,
        _ => return Err(Error::Unsupported(format!("the packing_format {packing:?} with integers of {bits} bits"))),
    };
    gptq::Settings::dense(bits, granularity, symmetric, zeros).map(Weights::Gptq)
}

fn input(config: &Object, weights: &str) -> Result<Option<InputScheme>> {
    let Some(bits) = config.get::<u32>("act_bits")?.filter(|&bits| bits < UNQUANTIZED_BITS) else { return Ok(None) };
    let kind = config.word(&["act_data_type"])?.unwrap_or(weights.into());
    let size = config.get::<i64>("act_group_size").ok().flatten().or(config.get("group_size").ok().flatten());
    let granularity = match size {
        Some(0) => InputGranularity::Tensor,
        Some(size) => grouping(size)?.cols().map_or(InputGranularity::Token, InputGranularity::Group),
        None => return Err(Error::Invalid("the key \"act_group_size\" is missing, or no number".into())),
    };
    let mx = if kind.ends_with("_rceil") { Rounding::DeepGemmUe8m0 } else { Rounding::MxFloor };
    let scheme = match (plain_name(&kind), bits) {
        ("mx_fp" | "mx_fp4" | "mx_fp4e2m1", 4) => InputScheme::dynamic(DType::E2m1, granularity, mx),
        ("mx_fp" | "mx_fp8" | "mx_fp8e4m3", 8) => InputScheme::dynamic(DType::E4m3, granularity, mx),
        ("nv_fp4_with_static_gs", 4) => InputScheme::dynamic(DType::E2m1, granularity, Rounding::Nvfp4),
        ("fp" | "fp8" | "fp8_sym" | "fp8_e4m3", 8) => match config.get("act_dynamic")? {
            Some(false) => InputScheme::fixed(DType::E4m3),
            _ => InputScheme::dynamic(DType::E4m3, granularity, Rounding::Standard),
        },
        _ => return Err(Error::Unsupported(format!("the act_data_type {kind:?} with {bits} bits (act_bits)"))),
    };
    scheme.validate().map(|()| Some(scheme))
}

#[derive(Debug)]
struct Config {
    /// `None` wherever layers are not quantized.
    default: Option<Settings>,
    by_name: HashMap<String, Option<Settings>>,
    /// A key of `extra_config` that is no module's name is a pattern, which may match anywhere. The first decides.
    by_pattern: Vec<(PythonRegex, Option<Settings>)>,
    /// The modules outside which only the layers of `extra_config` are quantized, if the config names them.
    blocks: Option<Vec<String>>,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    let account = |config: &Object| account_for(config, &[&Keys::COMMON, &KEYS, &AUTO_ROUND], context.warnings);
    account(config)?;
    // Early releases name the packing under `backend`, which now picks kernels.
    let backend = config.word(&["backend"])?.filter(|word| word.starts_with("auto_round") || word.contains("awq"));
    let packing = config.word(&["packing_format"])?.or(backend).filter(|word| word != "auto");
    let packing = packing.unwrap_or("auto_round:auto_gptq".into());
    if packing.ends_with("fake") {
        return Err(Error::Unsupported(format!("the packing_format {packing:?}, whose weights are not packed,")));
    }
    let extra: IndexMap<String, Object> = config.get("extra_config")?.unwrap_or_default();
    let shared = config.without(|key| key == "extra_config");
    let mut unknown: HashSet<&str> =
        extra.keys().map(String::as_str).filter(|key| !context.store.has_module(key)).collect();
    for name in context.modules() {
        if unknown.is_empty() {
            break;
        }
        let aliases = Aliases::new(name, context.layers.places.get(name), context.renames, context.store);
        aliases.all().for_each(|name| _ = unknown.remove(name));
    }
    let (mut by_name, mut by_pattern) = (HashMap::new(), Vec::new());
    for (key, own) in &extra {
        let settings = account(own).and_then(|()| Settings::new(&own.clone().over(&shared), &packing));
        let settings = settings.map_err(|error| error.in_layer(key))?;
        if !unknown.contains(key.as_str()) {
            by_name.insert(key.clone(), settings);
        } else {
            match PythonRegex::anywhere(key) {
                Err(_) if settings.is_none() => {}
                pattern => by_pattern.push((pattern?, settings)),
            }
        }
    }
    let blocks = config.get_any(&["block_name_to_quantize", "to_quant_block_names"])?.map(|list| names_in(&list));
    Ok(Box::new(Config { default: Settings::new(config, &packing)?, by_name, by_pattern, blocks }))
}

/// Releases write one text with commas, a list, or a list of lists.
fn names_in(list: &Value) -> Vec<String> {
    match list {
        Value::Array(items) => items.iter().flat_map(names_in).collect(),
        _ => list.as_str().unwrap_or_default().split(',').map(|name| name.trim().to_owned()).collect(),
    }
}

impl Config {
    fn settings(&self, module: &Module) -> Result<Option<&Settings>> {
        if self.by_name.is_empty() && self.by_pattern.is_empty() {
            return Ok(self.default.as_ref());
        }
        let aliases = module.aliases();
        if let Some(own) = aliases.all().find_map(|name| self.by_name.get(name)) {
            return Ok(own.as_ref());
        }
        for naming in aliases.namings() {
            for (pattern, settings) in &self.by_pattern {
                // The tensors have shown that this layer is quantized, whatever a pattern for others matches.
                if settings.is_some() && pattern.matches(&aliases, naming)? {
                    return Ok(settings.as_ref());
                }
            }
        }
        Ok(self.default.as_ref())
    }
}

impl Reader for Config {
    /// With no tensors every key is among the patterns, so a module's name has to be told by its look.
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        let declared = |settings: &Option<Settings>| Ok(settings.as_ref().map(|own| own.declared(dtype)));
        if let Some((_, own)) = self.by_pattern.iter().find(|(key, _)| aliases.all().any(|name| name == key.text)) {
            return declared(own);
        }
        let name = aliases.stored();
        let (dotted, root) = (format!(".{name}."), name.split('.').next());
        for (key, own) in &self.by_pattern {
            if !key.matches(aliases, 0)? {
                continue;
            }
            let is_plain = key.text.chars().all(|own| own.is_alphanumeric() || "._".contains(own));
            if !is_plain || dotted.contains(&format!(".{}.", key.text)) {
                return declared(own);
            }
            // The router `model.mlp.gate` says nothing of `model.mlp.gate_proj`, but a pattern `gate` may.
            if key.text.split('.').next() != root {
                return Err(needs_tensors(&format!("the key {:?}, which may be a name or a pattern", key.text)));
            }
        }
        let holds = |block: &String| aliases.all().any(|name| name.starts_with(&format!("{block}.")));
        let is_head = name.rsplit('.').next() == Some("lm_head");
        declared(if self.blocks.as_ref().map_or(!is_head, |all| all.iter().any(holds)) { &self.default } else { &None })
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        let excluded = || Error::Invalid(format!("it is quantized, but {} gives it 16 bits", module.config));
        self.settings(module)?.ok_or_else(excluded)?.read(module)
    }
}
