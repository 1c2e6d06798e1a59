//! How a torchao weight asks for its input to be quantized.

use super::tagged::Tagged;
use crate::checkpoint::module::Module;
use crate::checkpoint::reader::Quantized;
use crate::{DType, Error, InputGranularity, InputScheme, Result, Rounding};

const SCALE: &str = "_weight_act_quant_scale";
const ZERO: &str = "_weight_act_quant_zero_point";
/// A lower bound on `amax` up to this only keeps a row of zeros from a scale of 0.
const NEGLIGIBLE: f64 = 1e-6;

/// Adds the input's scheme, and what is stored for it, to `layer`.
pub(super) fn read(module: &Module, weight: &Tagged, mut layer: Quantized) -> Result<Quantized> {
    let Some(mut scheme) = scheme(weight)? else { return Ok(layer) };
    if module.dtype(SCALE).is_some() {
        layer.fixed.scale = module.scalar(SCALE)?;
        if scheme.symmetric || module.dtype(ZERO).is_none() {
            module.expect_symmetric(ZERO)?;
        } else {
            layer.fixed.zero = module.scalar(ZERO)? as i32;
        }
        scheme = InputScheme { symmetric: scheme.symmetric, ..InputScheme::fixed(scheme.dtype) };
    }
    Ok(layer.with_input(Some(scheme)))
}

fn scheme(weight: &Tagged) -> Result<Option<InputScheme>> {
    let per_token = |dtype| InputScheme::dynamic(dtype, InputGranularity::Token, Rounding::Standard);
    match weight.word("activation_dtype")?.or(weight.word("activation_quantization")?).as_deref() {
        None | Some("bfloat16") => {}
        Some("float8_e4m3fn") => return Ok(Some(per_token(DType::E4m3))),
        Some("int8_asym_per_token") => return Ok(Some(InputScheme { symmetric: false, ..per_token(DType::I8) })),
        Some(other) => return Err(Error::Unsupported(format!("quantizing inputs to {other}"))),
    }
    let Some(own) = weight.object("act_quant_kwargs")? else { return Ok(None) };
    let refuse = |key: &str| Err(Error::Unsupported(format!("that {key} of {}", own.class)));
    let bounds = ["hp_value_ub", "reduce_range"].into_iter().find(|key| own.fields.is_set(key));
    let lower = own.fields.get::<f64>("hp_value_lb")?.filter(|&bound| bound > NEGLIGIBLE).map(|_| "hp_value_lb");
    if let Some(key) = bounds.or(lower) {
        return refuse(key);
    }
    Ok(Some(match own.class.as_str() {
        "QuantizeTensorToFloat8Kwargs" => {
            InputScheme::dynamic(float_type(&own, "float8_dtype")?, granularity(&own)?, Rounding::Standard)
        }
        "QuantizeTensorToInt8Kwargs" => {
            let symmetric = match own.word("mapping_type")?.as_deref() {
                None | Some("symmetric") => true,
                Some("asymmetric") => false,
                Some(_) => return refuse("mapping_type"),
            };
            InputScheme { symmetric, ..InputScheme::dynamic(DType::I8, granularity(&own)?, Rounding::Standard) }
        }
        "QuantizeTensorToMXKwargs" => {
            let dtype = float_type(&own, "elem_dtype")?;
            let rounding = match own.word("scaling_mode")?.as_deref() {
                None | Some("floor") => Rounding::MxFloor,
                Some("even") => Rounding::mx_even(dtype),
                Some("rceil") => Rounding::DeepGemmUe8m0,
                Some(_) => return refuse("scaling_mode"),
            };
            InputScheme::dynamic(dtype, InputGranularity::Group(own.fields.require(&["block_size"])?), rounding)
        }
        other => return Err(Error::Unsupported(format!("quantizing inputs by torchao's {other}"))),
    }))
}

fn float_type(settings: &Tagged, key: &str) -> Result<DType> {
    match settings.word(key)?.as_deref() {
        None | Some("float8_e4m3fn") => Ok(DType::E4m3),
        Some("float8_e5m2") => Ok(DType::E5m2),
        Some("float4_e2m1fn_x2") => Ok(DType::E2m1),
        Some(other) => Err(Error::Unsupported(format!("quantizing inputs to {other}"))),
    }
}

fn granularity(settings: &Tagged) -> Result<InputGranularity> {
    let Some(own) = settings.object("granularity")? else { return Ok(InputGranularity::Token) };
    match (own.class.as_str(), own.fields.get::<Vec<u32>>("block_size")?.as_deref()) {
        ("PerTensor", _) => Ok(InputGranularity::Tensor),
        ("PerRow" | "PerToken", _) if own.fields.get("dim")?.unwrap_or(-1) == -1 => Ok(InputGranularity::Token),
        ("PerGroup", _) => own.fields.require(&["group_size"]).map(InputGranularity::Group),
        ("PerBlock", Some(&[1, size])) => Ok(InputGranularity::Group(size)),
        (other, _) => Err(Error::Unsupported(format!("that {other} as the granularity of inputs"))),
    }
}
