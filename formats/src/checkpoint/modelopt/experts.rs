//! Routed experts in NVFP4 inside an fp8 checkpoint, which keeps its `quant_method` and its other layers.

use super::algorithm::Algorithm;
use super::{ALGORITHM_KEYS, Algorithms, KEYS, flat, group_size, mixed};
use crate::checkpoint::context::Context;
use crate::checkpoint::json::Object;
use crate::checkpoint::keys::Keys;
use crate::checkpoint::module::{Aliases, Module};
use crate::checkpoint::patterns::Exclusions;
use crate::checkpoint::reader::{Declared, Quantized};
use crate::checkpoint::weights::floats;
use crate::{
    Code, DType, Error, GlobalScale, Granularity, InputGranularity, InputScheme, Result, Rounding, WeightScheme,
};

const OWN_KEYS: Keys = Keys { read: &["moe_quant_algo", "moe_quant_format"], harmless: &[], refused: &[] };
const PACKED_FORMAT: &str = "nvfp4-pack-quantized";
const NVFP4_GROUP: u32 = 16;

#[derive(Debug)]
enum Storage {
    /// ModelOpt's tensors, in the blocks that the config lists.
    Listed(Algorithms),
    /// The same, in the blocks that have them. A draft model's experts stay as they were, and are under `ignore`.
    Found(Algorithm, Exclusions),
    /// compressed-tensors' names and scales, in groups of this size.
    Packed(u32),
}

#[derive(Debug)]
pub(in crate::checkpoint) struct Nvfp4Experts(Storage);

impl Nvfp4Experts {
    /// What a config with such experts may hold. Its `ignore` lists the layers that stayed in fp8.
    pub const KEYS: [&Keys; 3] = [&OWN_KEYS, &KEYS, &ALGORITHM_KEYS];

    /// `None` if neither `config` nor ModelOpt's file beside it has such.
    pub fn find(config: &Object, context: &Context) -> Result<Option<Self>> {
        let side = flat(&context.side_file("hf_quant_config.json", "modelopt")?).unwrap_or_default();
        if !(config.is_set("quantized_layers") || config.is_set("moe_quant_algo") || side.is_set("moe_quant_algo")) {
            return Ok(None);
        }
        let config = config.clone().over(&side);
        let name = config.get::<String>("moe_quant_algo")?.unwrap_or("NVFP4".into()).to_ascii_uppercase();
        let group = group_size(&config)?;
        if !name.contains("NVFP4") {
            return Err(Error::Unsupported(format!("the moe_quant_algo {name:?}")));
        }
        let algorithm = Algorithm::new(&name, group)?;
        Ok(Some(Self(match config.word(&["moe_quant_format"])?.as_deref() {
            Some(PACKED_FORMAT) if name == "NVFP4" => Storage::Packed(group.unwrap_or(NVFP4_GROUP)),
            Some(other) => return Err(Error::Unsupported(format!("the moe_quant_format {other:?} of {name}"))),
            None if config.is_set("quantized_layers") => Storage::Listed(mixed(&config, context.warnings)?),
            None => Storage::Found(algorithm, Exclusions::new(&config, &["exclude_modules", "ignore"])?),
        })))
    }

    /// `None` for an expert that stayed as it was.
    pub fn declared(&self, aliases: &Aliases, dtype: DType) -> Option<Result<Declared>> {
        match &self.0 {
            Storage::Listed(algorithms) => algorithms.find(aliases).map(|algorithm| algorithm.declared(dtype)),
            Storage::Found(algorithm, ignored) => (!ignored.covers(aliases)).then(|| algorithm.declared(dtype)),
            &Storage::Packed(group) => {
                let weights = WeightScheme::new(Code::E2M1, Granularity::Group(group), DType::E4m3);
                let input = InputScheme::dynamic(DType::E2m1, InputGranularity::Group(group), Rounding::Nvfp4);
                let weights = WeightScheme { global_scale: true, ..weights };
                Some(Ok(Declared { weights, input: Some(input), layout: "compressed-tensors" }))
            }
        }
    }

    /// `None` for a layer that is not one of them.
    pub fn read(&self, module: &Module) -> Result<Option<Quantized>> {
        if !module.name.contains(".experts.") {
            return Ok(None);
        }
        let has = |suffix| module.dtype(suffix).is_some();
        match &self.0 {
            Storage::Listed(algorithms) => algorithms.find(&module.aliases()).map(|algorithm| algorithm.read(module)),
            Storage::Found(algorithm, _) => has("weight_scale_2").then(|| algorithm.read(module)),
            Storage::Packed(group) => has("weight_packed").then(|| packed(module, *group)),
        }
        .transpose()
    }
}

fn packed(module: &Module, group: u32) -> Result<Quantized> {
    let parts = floats(module, ["weight_packed", "weight_scale"], Code::E2M1, Granularity::Group(group), false)?;
    let weights = parts.with_global(GlobalScale::Divide(module.scalar("weight_global_scale")?)).build()?;
    Ok(Quantized::from(weights).with_nvfp4_input(group, Rounding::Nvfp4, module.scalar("input_global_scale")?))
}
