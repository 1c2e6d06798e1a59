//! NVIDIA ModelOpt's FP8 and NVFP4, from either form of its config. `quant_algo` decides the arithmetic:
//! `config_groups` looks like compressed-tensors' but does not follow its rules.

use indexmap::IndexMap;
use safetensors::Dtype;

use super::fp8::e4m3_weight;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::Module;
use super::patterns::Exclusions;
use super::reader::{Context, Quantized, Reader};
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{
    Code, DType, Error, GlobalScale, Granularity, InputGranularity, InputScheme, QuantizedMatrix, Result, Rounding,
    StaticInput, WeightScheme,
};

const KEYS: Keys = Keys {
    read: &["quantization", "quant_algo", "group_size", "config_groups", "exclude_modules", "ignore"],
    harmless: &["quant_library"],
    refused: &[
        ("has_zero_point", "a zero point"),
        ("lora_rank", "a low-rank correction"),
        ("pre_quant_scale", "scaling inputs by channel"),
        ("quantized_layers", "a scheme for each layer"),
    ],
};
const GROUP_KEYS: Keys = Keys {
    read: &["weights", "input_activations"],
    harmless: &["targets"],
    refused: &[("output_activations", "quantizing a layer's output")],
};
const ARGUMENT_KEYS: Keys =
    Keys { read: &["group_size", "num_bits", "symmetric", "type"], harmless: &["dynamic", "strategy"], refused: &[] };

#[derive(Clone, Copy, Debug)]
enum Algorithm {
    Fp8,
    Nvfp4 { group: u32, quantizes_input: bool },
}

impl Algorithm {
    /// How a group of `config_groups` says something else.
    fn contradiction_in(self, group: &Object) -> Result<Option<String>> {
        let (bits, quantizes_input) = match self {
            Self::Fp8 => (8, true),
            Self::Nvfp4 { quantizes_input, .. } => (4, quantizes_input),
        };
        let sides = ["weights"].into_iter().chain(quantizes_input.then_some("input_activations"));
        for side in sides {
            let own: Object = group.get(side)?.unwrap_or_default();
            let agrees = !group.is_null(side)
                && own.get::<u32>("num_bits")?.is_none_or(|own| own == bits)
                && own.word(&["type"])?.is_none_or(|kind| kind == "float")
                && own.get("symmetric")? != Some(false);
            if !agrees {
                return Ok(Some(format!(
                    "the quant_algo means symmetric floats of {bits} bits, unlike a group's {side}"
                )));
            }
        }
        Ok(None)
    }
}

#[derive(Debug)]
struct Config {
    /// `None` if only the KV cache is quantized.
    algorithm: Option<Algorithm>,
    /// What else in the config disagrees with that. It is reported for a layer whose tensors do not show the fault.
    contradiction: Option<String>,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    let flat =
        |config: &Object| config.get::<Object>("quantization").map(|inner| inner.unwrap_or_default().over(config));
    let (config, side) = (&flat(config)?, flat(&context.side_file("hf_quant_config.json", "modelopt")?)?);
    let mut contradiction = config.word(&["quant_algo"])?.zip(side.word(&["quant_algo"])?).and_then(|(own, other)| {
        (own != other).then(|| format!("the quant_algo is {own:?}, but hf_quant_config.json says {other:?}"))
    });
    let algorithm = match config.get::<String>("quant_algo")?.map(|name| name.to_ascii_uppercase()).as_deref() {
        None => None,
        Some("FP8") => Some(Algorithm::Fp8),
        Some(name @ ("NVFP4" | "W4A16_NVFP4")) => {
            Some(Algorithm::Nvfp4 { group: group_size(config)?, quantizes_input: name == "NVFP4" })
        }
        Some(other) => return Err(Error::Unsupported(format!("the quant_algo {other:?}"))),
    };
    [config, &side].into_iter().try_for_each(|keys| account_for(keys, &[&Keys::COMMON, &KEYS], context.warnings))?;
    for group in config.get::<IndexMap<String, Object>>("config_groups")?.unwrap_or_default().values() {
        account_for(group, &[&GROUP_KEYS], context.warnings)?;
        for side in ["weights", "input_activations"] {
            account_for(&group.get(side)?.unwrap_or_default(), &[&ARGUMENT_KEYS], context.warnings)?;
        }
        if let Some(algorithm) = algorithm {
            contradiction = contradiction.or(algorithm.contradiction_in(group)?);
        }
    }
    Ok(Box::new(Config {
        algorithm,
        contradiction,
        excluded: Exclusions::new(config, &["exclude_modules", "ignore"])?,
    }))
}

fn group_size(config: &Object) -> Result<u32> {
    let groups: IndexMap<String, Object> = config.get("config_groups")?.unwrap_or_default();
    let weights = groups.values().next().map(|group| group.get::<Object>("weights")).transpose()?.flatten();
    let size = config.clone().over(&weights.unwrap_or_default()).get("group_size")?.unwrap_or(16);
    ensure!(size > 0, "the group size is 0");
    Ok(size)
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        module.expect_symmetric("input_zero_point")?;
        let layer = match self.algorithm {
            None => Err(Error::Invalid(format!("it is quantized, but {} has no quant_algo", module.config))),
            Some(Algorithm::Fp8) => Ok(Quantized {
                weights: e4m3_weight(module, "weight_scale", Granularity::Tensor, false)?,
                input: Some(InputScheme::fixed(DType::E4m3)),
                fixed: StaticInput { scale: module.scalar("input_scale")?, ..StaticInput::default() },
            }),
            Some(Algorithm::Nvfp4 { group, quantizes_input: false }) => Ok(nvfp4_weight(module, group)?.into()),
            Some(Algorithm::Nvfp4 { group, quantizes_input: true }) => Ok(Quantized {
                weights: nvfp4_weight(module, group)?,
                input: Some(InputScheme::dynamic(DType::E2m1, InputGranularity::Group(group), Rounding::ModelOptNvfp4)),
                fixed: StaticInput { global: module.scalar("input_scale")?, ..StaticInput::default() },
            }),
        }?;
        self.contradiction.clone().map_or(Ok(layer), |cause| Err(Error::Invalid(cause)))
    }
}

fn nvfp4_weight(module: &Module, group: u32) -> Result<QuantizedMatrix> {
    let (weight, [n, bytes]) = module.matrix("weight", Dtype::U8)?;
    let (k, granularity) = (2 * bytes, Granularity::Group(group));
    ensure!(
        k.is_multiple_of(group as usize),
        "K = {k} is no multiple of the group size {group} that {} gives",
        module.config
    );
    let codes = StoredCodes::in_rows(weight.data, 4, Packing::Dense, Along::K, bytes);
    let scales = module.scales("weight_scale", granularity.scale_shape(n, k), false)?;
    let globals = vec![GlobalScale::Multiply(module.scalar("weight_scale_2")?)];
    let scheme = WeightScheme { global_scale: true, ..WeightScheme::new(Code::E2M1, granularity, scales.dtype) };
    QuantizedMatrix::new(scheme, [n, k], Source { codes, scales, zeros: None, globals }, None)
}
