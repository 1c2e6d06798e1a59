//! NVIDIA ModelOpt, from either form of its config. `quant_algo` decides the arithmetic: `config_groups` looks like
//! compressed-tensors' but does not follow its rules.

mod algorithm;
mod experts;

use std::collections::HashMap;

use indexmap::IndexMap;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, Warnings, account_for};
use super::module::{Aliases, Module};
use super::patterns::{Exclusions, wildcard};
use super::reader::{Declared, Quantized, Reader};
use crate::{DType, Error, Result};
use algorithm::Algorithm;
pub(super) use experts::Nvfp4Experts;

/// The keys of a whole model's algorithm, or of one layer's.
const ALGORITHM_KEYS: Keys = Keys {
    read: &["quant_algo", "group_size"],
    // A layer shows for itself whether it has factors: most are folded into the norm before it.
    harmless: &["pre_quant_scale"],
    refused: &[("has_zero_point", "a zero point"), ("lora_rank", "a low-rank correction")],
};
const KEYS: Keys = Keys {
    read: &["quantization", "config_groups", "exclude_modules", "ignore", "quantized_layers"],
    harmless: &["quant_library"],
    refused: &[],
};
const GROUP_KEYS: Keys = Keys {
    read: &["weights", "input_activations"],
    harmless: &["targets"],
    refused: &[("output_activations", "quantizing a layer's output")],
};
const ARGUMENT_KEYS: Keys =
    Keys { read: &["group_size", "num_bits", "symmetric", "type"], harmless: &["dynamic", "strategy"], refused: &[] };

#[derive(Debug)]
enum Algorithms {
    /// Only the KV cache is quantized.
    None,
    One(Algorithm),
    /// By the name of a layer or of a block's experts, or else by the first wildcard that matches.
    Mixed(HashMap<String, Algorithm>, Vec<(glob::Pattern, Algorithm)>),
}

#[derive(Debug)]
struct Config {
    algorithms: Algorithms,
    /// What else in the config disagrees with those. It is reported for a layer whose tensors do not show the fault.
    contradiction: Option<String>,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    let (config, side) = (&flat(config)?, flat(&context.side_file("hf_quant_config.json", "modelopt")?)?);
    let name = config.get::<String>("quant_algo")?.map(|name| name.to_ascii_uppercase());
    let mut contradiction = config.word(&["quant_algo"])?.zip(side.word(&["quant_algo"])?).and_then(|(own, other)| {
        (own != other).then(|| format!("the quant_algo is {own:?}, but hf_quant_config.json says {other:?}"))
    });
    let algorithms = match name.as_deref() {
        Some("MIXED_PRECISION") => mixed(&config.clone().over(&side), context.warnings)?,
        _ if config.is_set("quantized_layers") => {
            return Err(Error::Invalid("there are quantized_layers, but the quant_algo is not MIXED_PRECISION".into()));
        }
        None => Algorithms::None,
        Some(name) => Algorithms::One(Algorithm::new(name, group_size(config)?.or(side.get("group_size")?))?),
    };
    for keys in [config, &side] {
        account_for(keys, &[&Keys::COMMON, &KEYS, &ALGORITHM_KEYS], context.warnings)?;
    }
    for group in config.get::<IndexMap<String, Object>>("config_groups")?.unwrap_or_default().values() {
        account_for(group, &[&GROUP_KEYS, &ALGORITHM_KEYS], context.warnings)?;
        for side in ["weights", "input_activations"] {
            account_for(&group.get(side)?.unwrap_or_default(), &[&ARGUMENT_KEYS], context.warnings)?;
        }
        contradiction = contradiction.or(contradiction_in(group, name.as_deref())?);
    }
    let excluded = Exclusions::new(config, &["exclude_modules", "ignore"])?;
    Ok(Box::new(Config { algorithms, contradiction, excluded }))
}

/// The side file has its keys one level down.
fn flat(config: &Object) -> Result<Object> {
    Ok(config.get::<Object>("quantization")?.unwrap_or_default().over(config))
}

fn group_size(config: &Object) -> Result<Option<u32>> {
    let groups: IndexMap<String, Object> = config.get("config_groups")?.unwrap_or_default();
    let weights = groups.values().next().map(|group| group.get::<Object>("weights")).transpose()?.flatten();
    config.clone().over(&weights.unwrap_or_default()).get("group_size")
}

fn mixed(config: &Object, warnings: &Warnings) -> Result<Algorithms> {
    let (mut names, mut wildcards) = (HashMap::new(), Vec::new());
    for (name, own) in config.require::<IndexMap<String, Object>>(&["quantized_layers"])? {
        account_for(&own, &[&ALGORITHM_KEYS], warnings)?;
        let algorithm = Algorithm::new(&own.require::<String>(&["quant_algo"])?, own.get("group_size")?);
        // Where it renames modules, the exporter may leave behind a marker of its own that starts with a NUL.
        let name = name.split(".\0").next().unwrap_or_default();
        let algorithm = algorithm.map_err(|error| error.in_layer(name))?;
        match wildcard(name) {
            Ok(pattern) if name.contains('*') => wildcards.push((pattern, algorithm)),
            _ => drop(names.insert(name.to_owned(), algorithm)),
        }
    }
    Ok(Algorithms::Mixed(names, wildcards))
}

/// How a group of `config_groups` says something else than the `quant_algo`. The exporter's groups for other algorithms
/// than these are missing or wrong.
fn contradiction_in(group: &Object, algorithm: Option<&str>) -> Result<Option<String>> {
    let (bits, sides) = match algorithm {
        Some("FP8") => (8, 2),
        Some("NVFP4") => (4, 2),
        Some("W4A16_NVFP4") => (4, 1),
        _ => return Ok(None),
    };
    for side in ["weights", "input_activations"].into_iter().take(sides) {
        let own: Object = group.get(side)?.unwrap_or_default();
        let agrees = !group.is_null(side)
            && own.get::<u32>("num_bits")?.is_none_or(|own| own == bits)
            && own.word(&["type"])?.is_none_or(|kind| kind == "float")
            && own.get("symmetric")? != Some(false);
        if !agrees {
            return Ok(Some(format!("the quant_algo means symmetric floats of {bits} bits, unlike a group's {side}")));
        }
    }
    Ok(None)
}

impl Algorithms {
    fn find(&self, aliases: &Aliases) -> Option<Algorithm> {
        let (names, wildcards) = match self {
            Algorithms::None => return None,
            Algorithms::One(algorithm) => return Some(*algorithm),
            Algorithms::Mixed(names, wildcards) => (names, wildcards),
        };
        let matching = || wildcards.iter().find(|(pattern, _)| aliases.all().any(|name| pattern.matches(name)));
        // Experts that were one module in memory are listed as that, and saved one by one.
        let experts = |name: &str| names.get(&format!("{}.experts", name.split_once(".experts.")?.0));
        let found = aliases.all().find_map(|name| names.get(name)).or_else(|| aliases.all().find_map(experts));
        found.or_else(|| matching().map(|(_, algorithm)| algorithm)).copied()
    }

    fn of(&self, module: &Module) -> Result<Algorithm> {
        let config = module.config;
        self.find(&module.aliases()).ok_or_else(|| match self {
            Algorithms::None => Error::Invalid(format!("it is quantized, but {config} has no quant_algo")),
            _ => Error::Invalid(format!("it is quantized, but not among {config}'s quantized_layers")),
        })
    }
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        if let Some(cause) = &self.contradiction {
            return Err(Error::Invalid(cause.clone()));
        }
        let algorithm = self.algorithms.find(aliases).filter(|_| !self.excluded.covers(aliases));
        algorithm.map(|algorithm| algorithm.declared(dtype)).transpose()
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        let layer = self.algorithms.of(module)?.read(module)?;
        self.contradiction.clone().map_or(Ok(layer), |cause| Err(Error::Invalid(cause)))
    }
}
