//! `quant_method: fp8`: e4m3 weights with a scale per block, as DeepSeek's, or per tensor.

use safetensors::Dtype;

use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::Module;
use super::patterns::Exclusions;
use super::reader::{Context, Quantized, Reader};
use super::writers::{AUTO_ROUND, check_auto_round, check_auto_round_input};
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{
    Code, DType, Error, Granularity, InputGranularity, InputScheme, QuantizedMatrix, Result, Rounding, StaticInput,
    WeightScheme,
};

const KEYS: Keys = Keys {
    read: &[
        "activation_scheme",
        "expert_dtype",
        "fmt",
        "format",
        "ignored_layers",
        "modules_to_not_convert",
        "scale_fmt",
        "store_dtype",
        "weight_block_size",
    ],
    harmless: &["export", "is_checkpoint_fp8_serialized", "modules_to_convert", "weight_per_tensor"],
    refused: &[
        ("act_per_tensor", "one dynamic scale for the whole input"),
        ("use_mxfp8", "MXFP8 under this quant_method"),
        ("weight_scale_method", "GPTQModel's fp8, whose scales divide"),
        ("weight_scale_semantics", "GPTQModel's fp8, whose scales divide"),
    ],
};
/// The spellings of the one code type.
const E4M3: [&str; 8] =
    ["e4m3", "e4m3fn", "fp8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"];

#[derive(Debug)]
struct Config {
    granularity: Granularity,
    input: Option<InputScheme>,
    ue8m0: bool,
    /// The parts of a fused `qkv_proj`, at each of which its blocks start again.
    qkv_shards: usize,
    /// Whether the model's own config says that experts are in fp4.
    has_fp4_experts: bool,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    account_for(config, &[&Keys::COMMON, &KEYS, &AUTO_ROUND], context.warnings)?;
    check_auto_round(config, "fp", 8)?;
    let choice = |key: &str, known: &[&str]| match config.word(&[key])? {
        Some(word) if !known.contains(&word.as_str()) => Err(Error::Unsupported(format!("the {key} {word:?}"))),
        word => Ok(word.unwrap_or(known[0].into())),
    };
    for key in ["fmt", "format", "expert_dtype", "store_dtype"] {
        choice(key, &E4M3)?;
    }
    let ue8m0 = choice("scale_fmt", &["float", "ue8m0"])? == "ue8m0";
    let block = config.get::<[u32; 2]>("weight_block_size")?.map(|[rows, cols]| Granularity::Block { rows, cols });
    let granularity = block.unwrap_or(Granularity::Tensor);
    WeightScheme::new(Code::E4M3, granularity, DType::F32).validate()?;
    let rounding = if ue8m0 { Rounding::DeepGemmUe8m0 } else { Rounding::DeepGemm };
    let input = match granularity.cols() {
        _ if choice("activation_scheme", &["dynamic", "static"])? == "static" => Some(InputScheme::fixed(DType::E4m3)),
        Some(size) => Some(InputScheme::dynamic(DType::E4m3, InputGranularity::Group(size), rounding)),
        // Quark's way to say that only weights are quantized.
        None if config.is_null("activation_scheme") => None,
        None => Some(InputScheme::dynamic(DType::E4m3, InputGranularity::Token, Rounding::Standard)),
    };
    if let Some(input) = input {
        check_auto_round_input(config, input)?;
    }
    let is_sharded = context.model.word(&["attention_projection_layout"])?.is_some_and(|layout| layout == "fused_qkv");
    let qkv_shards = if is_sharded { context.model.get("num_key_value_heads")?.unwrap_or(1) } else { 1 };
    let has_fp4_experts = context.model.word(&["expert_dtype"])?.is_some_and(|dtype| dtype == "fp4");
    let excluded = Exclusions::new(config, &["modules_to_not_convert", "ignored_layers"])?;
    Ok(Box::new(Config { granularity, input, ue8m0, qkv_shards, has_fp4_experts, excluded }))
}

impl Config {
    /// Refuses a fused `qkv_proj` whose shards end inside a block. The count of its scales does not always show that.
    fn expect_whole_blocks(&self, module: &Module) -> Result<()> {
        let Granularity::Block { rows, .. } = self.granularity else { return Ok(()) };
        if self.qkv_shards > 1 && module.name.ends_with("qkv_proj") {
            let (_, [n, _]) = module.matrix("weight", Dtype::F8_E4M3)?;
            ensure!(
                n.is_multiple_of(self.qkv_shards.saturating_mul(rows as usize)),
                "blocks of scales that start again at each of {} shards (fused_qkv) are not supported",
                self.qkv_shards
            );
        }
        Ok(())
    }
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        self.expect_whole_blocks(module)?;
        if self.has_fp4_experts && module.required("weight")?.dtype == Dtype::I8 {
            return Err(Error::Unsupported("the expert_dtype \"fp4\"".into()));
        }
        // Despite its name, `weight_scale_inv` multiplies.
        let scale = module.spelling(&["weight_scale_inv", "weight_scale"]);
        let weights = e4m3_weight(module, scale, self.granularity, self.ue8m0)?;
        let mut fixed = StaticInput::default();
        if self.input.is_some_and(|input| !input.dynamic) {
            module.expect_symmetric("input_zero_point")?;
            fixed.scale = module.scalar(module.spelling(&["activation_scale", "input_scale"]))?;
        }
        Ok(Quantized { weights, input: self.input, fixed })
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
