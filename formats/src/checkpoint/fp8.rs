//! `quant_method: fp8`: e4m3 weights with a scale per block, as DeepSeek's, or per tensor.

use safetensors::Dtype;

use super::format::{Quantized, Reader};
use super::json::Object;
use super::module::Module;
use super::patterns::Exclusions;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{
    Code, DType, Error, Granularity, InputGranularity, InputScheme, QuantizedMatrix, Result, Rounding, StaticInput,
    WeightScheme,
};

#[derive(Debug)]
pub(super) struct Config {
    granularity: Granularity,
    input: InputScheme,
    ue8m0: bool,
    excluded: Exclusions,
}

impl Config {
    pub fn new(config: &Object) -> Result<Self> {
        let choice = |key: &str, known: &[&str]| match config.word(&[key])? {
            Some(word) if !known.contains(&word.as_str()) => Err(Error::Unsupported(format!("the {key} {word:?}"))),
            word => Ok(word.unwrap_or(known[0].into())),
        };
        choice("fmt", &["e4m3"])?;
        choice("expert_dtype", &["fp8"])?;
        let ue8m0 = choice("scale_fmt", &["float", "ue8m0"])? == "ue8m0";
        let block = config.get::<[u32; 2]>("weight_block_size")?.map(|[rows, cols]| Granularity::Block { rows, cols });
        let granularity = block.unwrap_or(Granularity::Tensor);
        WeightScheme::new(Code::E4M3, granularity, DType::F32).validate()?;
        let rounding = if ue8m0 { Rounding::DeepGemmUe8m0 } else { Rounding::DeepGemm };
        let input = match granularity.cols() {
            _ if choice("activation_scheme", &["dynamic", "static"])? == "static" => InputScheme::fixed(DType::E4m3),
            Some(size) => InputScheme::dynamic(DType::E4m3, InputGranularity::Group(size), rounding),
            None => InputScheme::dynamic(DType::E4m3, InputGranularity::Token, Rounding::Standard),
        };
        let excluded = Exclusions::new(config, &["modules_to_not_convert", "ignored_layers"])?;
        Ok(Config { granularity, input, ue8m0, excluded })
    }
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        // Despite its name, `weight_scale_inv` multiplies.
        let scale = module.spelling(&["weight_scale_inv", "weight_scale"]);
        let weights = e4m3_weight(module, scale, self.granularity, self.ue8m0)?;
        let mut fixed = StaticInput::default();
        if !self.input.dynamic {
            fixed.scale = module.scalar(module.spelling(&["activation_scale", "input_scale"]))?;
        }
        Ok(Quantized { weights, input: Some(self.input), fixed })
    }
}

/// An e4m3 `weight` with row-major scales.
pub(super) fn e4m3_weight(
    module: &Module,
    scale: &str,
    granularity: Granularity,
    ue8m0: bool,
) -> Result<QuantizedMatrix> {
    let (weight, [n, k]) = module.matrix("weight", Dtype::F8_E4M3)?;
    let codes = StoredCodes::in_rows(weight.data, 8, Packing::Unsigned, Along::K, k);
    let scales = module.scales(scale, granularity.scale_shape(n, k), ue8m0)?;
    let scheme = WeightScheme::new(Code::E4M3, granularity, scales.dtype);
    QuantizedMatrix::new(scheme, [n, k], Source { codes, scales, zeros: None, globals: Vec::new() }, None)
}
