//! One entry of `config_groups`. Storage comes from its `format`, and arithmetic from its arguments: neither follows
//! from the other.

use serde_json::Value;

use crate::checkpoint::json::Object;
use crate::checkpoint::keys::{Keys, Warnings, account_for};
use crate::checkpoint::module::grouping;
use crate::error::ensure;
use crate::{Code, DType, Error, Granularity, InputGranularity, InputScheme, Result, Rounding, WeightScheme};

const GROUP_KEYS: Keys = Keys {
    read: &["targets", "weights", "input_activations", "format"],
    harmless: &[],
    refused: &[("output_activations", "quantizing a layer's output")],
};
/// Of both `weights` and `input_activations`.
const ARGUMENT_KEYS: Keys = Keys {
    read: &[
        "actorder",
        "block_structure",
        "dynamic",
        "group_size",
        "num_bits",
        "scale_dtype",
        "strategy",
        "symmetric",
        "type",
    ],
    harmless: &["observer", "observer_kwargs", "zp_dtype"],
    refused: &[
        ("sub_block_structure", "scaling parts of a block"),
        ("scale_block_structure", "scaling parts of a block"),
    ],
};
const WEIGHT_KEYS: Keys = Keys { read: &[], harmless: &[], refused: &[("dynamic", "quantizing weights at run time")] };

/// How codes are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    /// `weight_packed`, integers in 32-bit words.
    Words,
    /// `weight`, one value to a byte.
    Plain,
    /// `weight_packed`, floats as a dense stream of bytes.
    Stream,
}

#[derive(Debug, PartialEq)]
pub(super) struct Group {
    pub storage: Storage,
    /// The scale type is a stand-in: each layer's tensor gives its own.
    pub weights: WeightScheme,
    pub e8m0_scales: bool,
    pub act_order: bool,
    pub input: Option<InputScheme>,
}

/// What `weights` and `input_activations` have in common.
struct Arguments {
    bits: u8,
    is_float: bool,
    symmetric: bool,
    strategy: String,
    group_size: Option<i64>,
    scale_dtype: Option<String>,
}

impl Arguments {
    fn new(object: &Object) -> Result<Self> {
        let group_size = object.get("group_size")?;
        let implied = match group_size {
            None => "tensor",
            Some(-1) => "channel",
            Some(_) => "group",
        };
        let is_float = match object.word(&["type"])?.as_deref() {
            None | Some("int") => false,
            Some("float") => true,
            Some(other) => return Err(Error::Unsupported(format!("the type {other:?}"))),
        };
        Ok(Arguments {
            bits: object.require(&["num_bits"])?,
            is_float,
            symmetric: object.get("symmetric")?.unwrap_or(true),
            strategy: object.word(&["strategy"])?.unwrap_or(implied.into()),
            group_size,
            scale_dtype: object.word(&["scale_dtype"])?.map(|name| name.trim_start_matches("torch.").to_owned()),
        })
    }

    fn group(&self) -> Result<u32> {
        let size = self.group_size.map(grouping).transpose()?.and_then(Granularity::cols);
        size.ok_or_else(|| Error::Invalid(format!("the strategy {:?} needs a positive group_size", self.strategy)))
    }

    fn has_e8m0_scales(&self) -> bool {
        match self.scale_dtype.as_deref() {
            Some(name) => matches!(name, "uint8" | "float8_e8m0fnu"),
            // Before the key existed, this combination alone meant MXFP4.
            None => self.is_float && self.bits == 4 && self.strategy == "group" && self.group_size == Some(32),
        }
    }
}

impl Group {
    /// `None` if the group does not quantize weights.
    pub fn new(group: &Object, default_format: Option<&str>, warnings: &Warnings) -> Result<Option<Group>> {
        let Some(object) = group.get::<Object>("weights")? else { return Ok(None) };
        account_for(group, &[&GROUP_KEYS], warnings)?;
        let format = group.word(&["format"])?;
        let format = format.as_deref().or(default_format).filter(|format| *format != "mixed-precision");
        let format = format.ok_or_else(|| Error::Invalid("the key \"format\" is missing".into()))?;
        let arguments = Arguments::new(&object);
        let storage = storage(format, arguments.as_ref().ok())?;
        let arguments = arguments?;
        account_for(&object, &[&ARGUMENT_KEYS, &WEIGHT_KEYS], warnings)?;

        let code = match (arguments.is_float, arguments.bits) {
            (false, bits) => Code::Int { bits },
            (true, 4) => Code::E2M1,
            (true, 6) => Code::E2M3,
            (true, 8) => Code::E4M3,
            (true, bits) => return Err(Error::Unsupported(format!("a float of {bits} bits"))),
        };
        let granularity = match arguments.strategy.as_str() {
            "tensor" => Granularity::Tensor,
            "channel" => Granularity::Channel,
            "group" if arguments.group_size == Some(-1) => Granularity::Channel,
            "group" | "tensor_group" => Granularity::Group(arguments.group()?),
            "block" => {
                object.require(&["block_structure"]).map(|[rows, cols]: [u32; 2]| Granularity::Block { rows, cols })?
            }
            other => return Err(Error::Unsupported(format!("the weight strategy {other:?}"))),
        };
        let weights = WeightScheme {
            zero_point: !arguments.symmetric,
            global_scale: arguments.strategy == "tensor_group",
            ..WeightScheme::new(code, granularity, DType::F32)
        };
        weights.validate()?;
        let act_order = match object.get::<Value>("actorder")? {
            Some(Value::String(order)) => order.eq_ignore_ascii_case("group") || order.eq_ignore_ascii_case("dynamic"),
            other => other == Some(Value::Bool(true)),
        };
        let input = group.get::<Object>("input_activations")?;
        input.iter().try_for_each(|input| account_for(input, &[&ARGUMENT_KEYS], warnings))?;
        let input = input.as_ref().map(input_scheme).transpose()?;
        let e8m0_scales = format.starts_with("mx") || arguments.has_e8m0_scales();
        Ok(Some(Group { storage, weights, e8m0_scales, act_order, input }))
    }
}

/// The storage of a format, which must be able to hold the codes of `arguments`.
fn storage(format: &str, arguments: Option<&Arguments>) -> Result<Storage> {
    let (is_float, bits) = arguments.map_or((false, 0), |arguments| (arguments.is_float, arguments.bits));
    let (storage, fits) = match format {
        "pack-quantized" => (Storage::Words, !is_float),
        "int-quantized" => (Storage::Plain, !is_float),
        "float-quantized" | "mxfp8-quantized" => (Storage::Plain, is_float && bits == 8),
        "naive-quantized" => (Storage::Plain, !is_float || bits == 8),
        "nvfp4-pack-quantized" | "mxfp4-pack-quantized" => (Storage::Stream, is_float && bits == 4),
        "mxfp6-pack-quantized" => (Storage::Stream, is_float && bits == 6),
        "dense" | "fakequant" => {
            return Err(Error::Unsupported(format!(
                "the format {format:?}, in which weights were saved uncompressed,"
            )));
        }
        other => return Err(Error::Unsupported(format!("the format {other:?}"))),
    };
    let kind = if is_float { "floats" } else { "integers" };
    ensure!(fits || arguments.is_none(), "the format {format:?} cannot hold {bits}-bit {kind}");
    Ok(storage)
}

fn input_scheme(object: &Object) -> Result<InputScheme> {
    let arguments = Arguments::new(object)?;
    let dtype = match (arguments.is_float, arguments.bits) {
        (false, 8) => DType::I8,
        (false, 4) => DType::I4,
        (true, 8) => DType::E4m3,
        (true, 4) => DType::E2m1,
        (_, bits) => return Err(Error::Unsupported(format!("quantizing inputs to {bits} bits"))),
    };
    let dynamic = match object.get::<Value>("dynamic")? {
        None => false,
        Some(Value::Bool(dynamic)) => dynamic,
        Some(Value::String(mode)) if mode.eq_ignore_ascii_case("local") => true,
        Some(other) => return Err(Error::Invalid(format!("the key \"dynamic\" is {other}, not a bool or \"local\""))),
    };
    let (granularity, rounding) = match (arguments.strategy.as_str(), dynamic) {
        ("tensor", _) => (InputGranularity::Tensor, Rounding::Standard),
        ("token", true) => (InputGranularity::Token, Rounding::Standard),
        ("group", true) if arguments.has_e8m0_scales() => (InputGranularity::Group(arguments.group()?), Rounding::Mx),
        ("group", true) => (InputGranularity::Group(arguments.group()?), Rounding::Standard),
        ("tensor_group", true) => (InputGranularity::Group(arguments.group()?), Rounding::Nvfp4),
        (other, _) => {
            let when = if dynamic { "dynamic" } else { "static" };
            return Err(Error::Unsupported(format!("the {when} input strategy {other:?}")));
        }
    };
    if let Some(name) =
        arguments.scale_dtype.filter(|name| dynamic && rounding == Rounding::Standard && name != "float32")
    {
        return Err(Error::Unsupported(format!("rounding dynamic input scales to {name} (scale_dtype)")));
    }
    let scheme = InputScheme { dtype, granularity, dynamic, symmetric: arguments.symmetric, rounding };
    scheme.validate()?;
    Ok(scheme)
}
