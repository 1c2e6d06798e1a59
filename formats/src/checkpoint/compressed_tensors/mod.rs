//! compressed-tensors: the config, and the reading of a layer by its group.

mod arguments;
mod targets;
mod tensors;
mod transforms;

use indexmap::IndexMap;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::{Aliases, Module};
use super::reader::{Declared, Quantized, Reader};
use crate::error::ensure;
use crate::{Code, DType, Error, Result, WeightScheme};
use arguments::{Group, Storage};
use targets::Targets;
pub(super) use transforms::Transforms;

const KEYS: Keys = Keys {
    read: &["config_groups", "format", "ignore", "sparsity_config", "transform_config", "version"],
    harmless: &[
        "attention_input_activations",
        "global_compression_ratio",
        "quantization_status",
        "run_compressed",
        "use_optimized_inference",
    ],
    refused: &[("moe_sparsity_config", "expert sparsity"), ("fp8_dtype_flavor", "Gaudi 2's fp8")],
};

#[derive(Debug)]
struct Config {
    /// Each with its name. `None` is a group that leaves weights alone.
    groups: Vec<(String, Option<Group>)>,
    targets: Targets,
    transforms: Transforms,
    /// Whether the writer packed 3, 5, 6 and 7 bits densely, as releases from 0.18 on do.
    dense_release: bool,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    account_for(config, &[&Keys::COMMON, &KEYS], context.warnings)?;
    // With the format "dense" the zeros are stored like any other weight.
    if config.is_set("sparsity_config") {
        let format = config.require::<Object>(&["sparsity_config"])?.word(&["format"])?.unwrap_or_default();
        if format != "dense" {
            return Err(Error::Unsupported(format!("sparse storage (sparsity_config, format {format:?})")));
        }
    }
    let format = config.word(&["format"])?;
    let (mut groups, mut targets) = (Vec::new(), Vec::new());
    for (name, group) in config.get::<IndexMap<String, Object>>("config_groups")?.unwrap_or_default() {
        let in_group = |error| match error {
            Error::Unsupported(what) => Error::Unsupported(format!("in {name}, {what}")),
            other => Error::Invalid(format!("in {name}, {other}")),
        };
        let own: Vec<String> = group.require(&["targets"]).map_err(in_group)?;
        targets.extend(own.into_iter().map(|target| (target, groups.len())));
        let group = Group::new(&group, format.as_deref(), context.warnings).map_err(in_group)?;
        groups.push((name, group));
    }
    let quantizing = groups.iter().map(|(name, group)| group.as_ref().map(|_| name.as_str()));
    let targets =
        Targets::new(targets, config.get("ignore")?.unwrap_or_default(), &Vec::from_iter(quantizing), context)?;
    let version = config.get::<String>("version")?.unwrap_or_default();
    let release: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    let transforms = Transforms::new(config, context)?;
    Ok(Box::new(Config { groups, targets, transforms, dense_release: release[..] >= [0, 18][..] }))
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        let chosen = self.targets.group_by_name(aliases)?.and_then(|index| self.groups[index].1.as_ref());
        let ignored = self.targets.ignores(aliases)?;
        let Some(group) = chosen.filter(|_| !ignored) else { return Ok(None) };
        let scale_type = match (group.e8m0_scales, group.weights.global_scale) {
            (true, _) => DType::E8m0,
            (_, true) => DType::E4m3,
            _ => dtype,
        };
        let layout = match (group.storage, group.weights.code) {
            (Storage::Words, code) if !self.dense_release && !code.bits().is_power_of_two() => {
                "compressed-tensors-padded"
            }
            (Storage::Plain, Code::Int { .. }) => "compressed-tensors-unpacked",
            _ => "compressed-tensors",
        };
        Ok(Some(Declared { weights: WeightScheme { scale_type, ..group.weights }, input: group.input, layout }))
    }

    fn transforms(&self) -> Option<&Transforms> {
        Some(&self.transforms)
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        let (config, aliases) = (module.config, module.aliases());
        ensure!(!self.targets.ignores(&aliases)?, "it is quantized, but {config} lists it under \"ignore\"");
        let named = |index: usize| Some((&self.groups[index].0, self.groups[index].1.as_ref()?));
        let mut groups: Vec<(&String, &Group)> = self.targets.groups(&aliases)?.into_iter().filter_map(named).collect();
        let Some(&(_, mut chosen)) = groups.first() else {
            return Err(Error::Invalid(format!("it is quantized, but no group in {config} quantizes its weights")));
        };
        if groups.len() > 1 {
            // The names leave a choice, which the tensors may not.
            groups.retain(|(_, group)| tensors::read(&module.clone(), group, self.dense_release).is_ok());
            chosen = groups.first().map_or(chosen, |(_, group)| group);
        }
        if let Some((other, _)) = groups.iter().find(|(_, group)| *group != chosen) {
            let first = groups[0].0;
            return Err(Error::Invalid(format!(
                "it may belong to {first} or to {other}, by the name it has in memory; give its stored name in the \
                 targets of {config}"
            )));
        }
        tensors::read(module, chosen, self.dense_release)
    }
}
