//! How Quark quantizes a layer's input.

use super::spec::Spec;
use crate::checkpoint::module::{Module, grouping};
use crate::checkpoint::reader::Quantized;
use crate::{DType, Error, InputGranularity, InputScheme, Result, Rounding};

#[derive(Clone, Copy, Debug)]
pub(super) struct Input(pub InputScheme);

impl Input {
    pub fn new(stages: &[Spec]) -> Result<Option<Input>> {
        let refusal = || Spec::refusal("inputs", stages);
        let Some(first) = stages.first() else { return Ok(None) };
        let dtype = match first.dtype.as_str() {
            "int8" => DType::I8,
            "int4" => DType::I4,
            "fp8_e4m3" => DType::E4m3,
            "fp8_e5m2" => DType::E5m2,
            "fp4" => DType::E2m1,
            _ => return Err(refusal()),
        };
        let granularity = match (first.qscheme.as_str(), first.is_dynamic, first.axis) {
            ("per_tensor", ..) => InputGranularity::Tensor,
            // The axis of tokens, in an input of two axes or of three.
            ("per_channel", true, Some(-2 | 0 | 1)) => InputGranularity::Token,
            ("per_group", true, Some(-1 | 2)) => grouping(first.keys.require(&["group_size"])?)?
                .cols()
                .map_or(InputGranularity::Token, InputGranularity::Group),
            _ => return Err(refusal()),
        };
        let rounding = match stages {
            [only] => rounding(only, dtype)?,
            [_, scales] if scales.is_of_scales && scales.is_static_fp8() => Rounding::ModelOptNvfp4,
            _ => return Err(refusal()),
        };
        let symmetric = first.symmetric || dtype.is_float();
        let scheme = InputScheme { dtype, granularity, dynamic: first.is_dynamic, symmetric, rounding };
        scheme.validate().map(|()| Some(Input(scheme)))
    }

    /// Adds the scheme, and what the layer stores for it, to `layer`.
    pub fn read(self, module: &Module, mut layer: Quantized) -> Result<Quantized> {
        let Input(scheme) = self;
        if scheme.rounding.has_global_scale() {
            layer.fixed.global = module.scalar("input_scale_2")?;
        }
        if !scheme.dynamic {
            layer.fixed.scale = module.scalar("input_scale")?;
            if scheme.symmetric {
                module.expect_symmetric("input_zero_point")?;
            } else {
                layer.fixed.zero = module.scalar("input_zero_point")? as i32;
            }
        }
        Ok(layer.with_input(Some(scheme)))
    }
}

fn rounding(spec: &Spec, dtype: DType) -> Result<Rounding> {
    let word = |key: &str| spec.keys.word(&[key]);
    let refuse =
        |key: &str| Err(Error::Unsupported(format!("the {key} {:?} for inputs", word(key)?.unwrap_or_default())));
    if !dtype.is_float() && word("round_method")?.is_some_and(|method| method != "half_even") {
        return refuse("round_method");
    }
    if !spec.is_dynamic {
        return Ok(Rounding::Standard);
    }
    if spec.has_e8m0_scales {
        return match word("scale_calculation_mode")?.as_deref() {
            None | Some("even") => Ok(Rounding::mx_even(dtype)),
            Some("floor") => Ok(Rounding::MxFloor),
            Some(_) => refuse("scale_calculation_mode"),
        };
    }
    let is_plain = |observer: &str| observer.ends_with("minmaxobserver");
    match (word("scale_format")?.as_deref(), word("scale_type")?.as_deref()) {
        (_, Some(kind)) if !["float", "float32"].contains(&kind) => refuse("scale_type"),
        (Some("float32"), _) => Ok(Rounding::Standard),
        (Some(_), _) => refuse("scale_format"),
        (None, _) if word("observer_cls")?.is_none_or(|observer| is_plain(&observer)) => Ok(Rounding::Standard),
        (None, _) => refuse("observer_cls"),
    }
}
