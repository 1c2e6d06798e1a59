//! One stage of the quantization of a weight or an input. Most have one, and NVFP4 has a second for its scales.

use crate::checkpoint::json::Object;
use crate::checkpoint::keys::{Keys, Warnings, account_for};
use crate::{Error, Result};

const KEYS: Keys = Keys {
    read: &[
        "block_size",
        "ch_axis",
        "dtype",
        "group_size",
        "is_dynamic",
        "is_scale_quant",
        "observer_cls",
        "qscheme",
        "round_method",
        "scale_calculation_mode",
        "scale_format",
        "scale_type",
        "symmetric",
        "zero_point_type",
    ],
    harmless: &["enable_buffer_reuse", "max_input_numel", "mx_element_dtype"],
    refused: &[],
};

#[derive(Debug)]
pub(super) struct Spec {
    pub dtype: String,
    pub qscheme: String,
    pub axis: Option<i64>,
    pub symmetric: bool,
    pub is_dynamic: bool,
    /// Whether it quantizes the scales of the stage before it, and not its values.
    pub is_of_scales: bool,
    pub has_e8m0_scales: bool,
    pub keys: Object,
}

impl Spec {
    /// The stages under `key`. One that only casts to 16 bits is none.
    pub fn stages(layer: &Object, key: &str, warnings: &Warnings) -> Result<Vec<Spec>> {
        let objects = layer.get(key).or_else(|_| layer.get(key).map(|one| one.map(|one: Object| vec![one])))?;
        let stages = objects.unwrap_or_default().into_iter().map(|keys| Spec::new(keys, warnings));
        let mut stages = stages.collect::<Result<Vec<_>>>()?;
        stages.retain(|stage| !["float16", "bfloat16"].contains(&stage.dtype.as_str()));
        Ok(stages)
    }

    fn new(keys: Object, warnings: &Warnings) -> Result<Spec> {
        account_for(&keys, &[&KEYS], warnings)?;
        let (format, scale_type) = (keys.word(&["scale_format"])?, keys.word(&["scale_type"])?);
        if let Some(word) = [&format, &scale_type].into_iter().flatten().find(|word| word.ends_with("e5m3")) {
            return Err(Error::Unsupported(format!("a scale of the type {word:?}")));
        }
        if let Some(word) = keys.word(&["zero_point_type"])?.filter(|word| word != "int32") {
            return Err(Error::Unsupported(format!("the zero_point_type {word:?}")));
        }
        Ok(Spec {
            dtype: keys.require::<String>(&["dtype"])?.to_ascii_lowercase(),
            qscheme: keys.word(&["qscheme"])?.unwrap_or_default(),
            axis: keys.get("ch_axis")?,
            symmetric: keys.get("symmetric")?.unwrap_or(true),
            is_dynamic: keys.is_set("is_dynamic"),
            is_of_scales: keys.is_set("is_scale_quant"),
            has_e8m0_scales: format.as_deref() == Some("e8m0") || scale_type.as_deref() == Some("float8_e8m0fnu"),
            keys,
        })
    }

    /// Whether it is e4m3 with one stored scale.
    pub fn is_static_fp8(&self) -> bool {
        self.dtype == "fp8_e4m3" && self.qscheme == "per_tensor" && !self.is_dynamic
    }

    /// The error for `stages` of `what` that bittile lacks.
    pub fn refusal(what: &str, stages: &[Spec]) -> Error {
        let describe = |Spec { dtype, qscheme, axis, is_dynamic, .. }: &Spec| {
            let axis = axis.map_or(String::new(), |axis| format!(" along ch_axis {axis}"));
            format!("{}{dtype} {qscheme}{axis}", if *is_dynamic { "dynamic " } else { "" })
        };
        Error::Unsupported(format!(
            "quantizing {what} to {}",
            Vec::from_iter(stages.iter().map(describe)).join(" and then ")
        ))
    }
}
