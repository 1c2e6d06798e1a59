//! `quant_method: fp8`: e4m3 weights with a scale per block, as DeepSeek's, or per tensor, beside which experts may be
//! in MXFP4 or NVFP4. `mxfp8` is the same with E8M0 scales for blocks of 1 × 32.

use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::modelopt::Nvfp4Experts;
use super::module::{Aliases, Module};
use super::patterns::Exclusions;
use super::reader::{Declared, Quantized, Reader, needs_tensors};
use super::weights;
use super::writers::{AUTO_ROUND, check_auto_round, check_auto_round_input};
use crate::error::ensure;
use crate::matrix::storage::{Packing, StoredCodes, StoredScales};
use crate::{
    Code, DType, Error, Granularity, InputGranularity, InputScheme, QuantizedMatrix, Result, Rounding, WeightScheme,
};

const KEYS: Keys = Keys {
    read: &[
        "activation_scheme",
        "expert_dtype",
        "fmt",
        "format",
        "ignored_layers",
        "modules_to_not_convert",
        "mxfp4_block_size",
        "scale_fmt",
        "store_dtype",
        "use_mxfp8",
        "weight_block_size",
    ],
    harmless: &["export", "is_checkpoint_fp8_serialized", "modules_to_convert", "weight_per_tensor"],
    refused: &[
        ("act_per_tensor", "one dynamic scale for the whole input"),
        ("weight_scale_method", "GPTQModel's fp8, whose scales divide"),
        ("weight_scale_semantics", "GPTQModel's fp8, whose scales divide"),
    ],
};
/// The spellings of the one code type.
const E4M3: [&str; 8] =
    ["e4m3", "e4m3fn", "fp8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"];
/// The spellings of the experts' other type.
const FP4: [&str; 2] = ["fp4", "mxfp4"];
const MX_GROUP: u32 = 32;
const DEEP_GEMM_BLOCK: u32 = 128;

#[derive(Debug)]
struct Config {
    granularity: Granularity,
    input: Option<InputScheme>,
    ue8m0: bool,
    /// The parts of a fused `qkv_proj`, at each of which its blocks start again.
    qkv_shards: usize,
    /// The size of the groups of routed experts, if those are in fp4.
    fp4_group: Option<u32>,
    nvfp4: Option<Nvfp4Experts>,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    open_as(config, context, config.is_set("use_mxfp8"))
}

pub(super) fn open_mx(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    open_as(config, context, true)
}

fn open_as(config: &Object, context: &Context, is_mx: bool) -> Result<Box<dyn Reader>> {
    let nvfp4 = Nvfp4Experts::find(config, context)?;
    let of_experts = if nvfp4.is_some() { &Nvfp4Experts::KEYS[..] } else { &[] };
    account_for(config, &[&[&Keys::COMMON, &KEYS, &AUTO_ROUND], of_experts].concat(), context.warnings)?;
    check_auto_round(config, "fp", 8)?;
    let choice = |key: &str, known: &[&str]| match config.word(&[key])? {
        Some(word) if !known.contains(&word.as_str()) => Err(Error::Unsupported(format!("the {key} {word:?}"))),
        word => Ok(word.unwrap_or(known[0].into())),
    };
    for key in ["fmt", "format"] {
        choice(key, &E4M3)?;
    }
    // DeepSeek-V4's code takes fp4 unless it is told otherwise.
    let is_usual = context.model.word(&["model_type"])?.is_some_and(|family| family.starts_with("deepseek_v4"))
        && config.word(&["expert_dtype", "store_dtype"])?.is_none();
    let mut has_fp4_experts =
        context.model.word(&["expert_dtype"])?.map_or(is_usual, |word| FP4.contains(&word.as_str()));
    for key in ["expert_dtype", "store_dtype"] {
        has_fp4_experts |= FP4.contains(&choice(key, &[&E4M3[..], &FP4].concat())?.as_str());
    }
    let fp4_group = has_fp4_experts.then_some(config.get("mxfp4_block_size")?.unwrap_or(MX_GROUP));
    let ue8m0 = choice("scale_fmt", &["float", "ue8m0"])? == "ue8m0" || is_mx;
    let granularity = match config.get::<[u32; 2]>("weight_block_size")? {
        Some([1, cols]) if is_mx => Granularity::Group(cols),
        Some([rows, cols]) => Granularity::Block { rows, cols },
        None if is_mx => Granularity::Group(MX_GROUP),
        None => Granularity::Tensor,
    };
    WeightScheme::new(Code::E4M3, granularity, DType::F32).validate()?;
    // Engines fall back on kernels that divide by the scale where DeepGEMM does not take a shape. Ties then differ.
    let is_narrow = context.model.get::<u32>("hidden_size").ok().flatten().is_some_and(|width| width < DEEP_GEMM_BLOCK);
    let rounding = match (ue8m0, is_narrow) {
        (true, _) => Rounding::DeepGemmUe8m0,
        (false, true) => Rounding::Standard,
        (false, false) => Rounding::DeepGemm,
    };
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
    let excluded = Exclusions::new(config, &["modules_to_not_convert", "ignored_layers"])?;
    Ok(Box::new(Config { granularity, input, ue8m0, qkv_shards, fp4_group, nvfp4, excluded }))
}

impl Config {
    /// A fused `qkv_proj` whose shards end inside a block, as those shards. The count of its scales does not always
    /// show that, so the config decides where both readings fit.
    fn in_shards(&self, module: &Module, scale: &str) -> Result<Option<QuantizedMatrix>> {
        let (granularity, shards) = (self.granularity, self.qkv_shards);
        let Granularity::Block { rows: block, .. } = granularity else { return Ok(None) };
        if shards < 2 || !module.name.ends_with("qkv_proj") || module.stack().is_some() {
            return Ok(None);
        }
        let (codes, [n, k]) = module.codes("weight", Dtype::F8_E4M3, 8, Packing::Unsigned)?;
        ensure!(n.is_multiple_of(shards), "its {n} rows are not {shards} equal shards (fused_qkv)");
        let (rows, [scale_rows, groups]) = (n / shards, granularity.scale_shape(n / shards, k));
        let shape = [shards * scale_rows, groups];
        let is_whole = !module.has_shape(scale, shape) && module.has_shape(scale, granularity.scale_shape(n, k));
        if is_whole || rows.is_multiple_of(block as usize) {
            return Ok(None);
        }
        let scales = module.scales(scale, shape, self.ue8m0)?;
        let part = |bytes: &bytes::Bytes, at: usize| {
            bytes.slice(at * (bytes.len() / shards)..(at + 1) * (bytes.len() / shards))
        };
        let shard = |at| {
            let codes = StoredCodes { bytes: part(&codes.bytes, at), ..codes.clone() };
            let scales = StoredScales { bytes: part(&scales.bytes, at), ..scales.clone() };
            weights::Parts::new(Code::E4M3, granularity, (codes, [rows, k]), scales).build()
        };
        QuantizedMatrix::fuse(&(0..shards).map(shard).collect::<Result<Vec<_>>>()?).map(Some)
    }

    fn weights(&self, module: &Module) -> Result<QuantizedMatrix> {
        // Despite its name, `weight_scale_inv` multiplies.
        let scale = module.spelling(&["weight_scale_inv", "weight_scale", "scale"]);
        if let Some(group) = self.fp4_group.filter(|_| module.dtype("weight") != Some(Dtype::F8_E4M3)) {
            return weights::floats(module, ["weight", scale], Code::E2M1, Granularity::Group(group), true)?.build();
        }
        match self.in_shards(module, scale)? {
            Some(weights) => Ok(weights),
            None => weights::floats(module, ["weight", scale], Code::E4M3, self.granularity, self.ue8m0)?.build(),
        }
    }
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        let is_mx = matches!(self.granularity, Granularity::Group(_));
        let is_expert = aliases.stored().split('.').any(|part| part == "experts");
        if self.excluded.covers(aliases) {
            return Ok(None);
        }
        if let Some(expert) = self.nvfp4.as_ref().filter(|_| is_expert).and_then(|own| own.declared(aliases, dtype)) {
            return expert.map(Some);
        }
        let weights = match self.fp4_group.filter(|_| is_expert) {
            Some(size) => WeightScheme::new(Code::E2M1, Granularity::Group(size), DType::E8m0),
            None if self.qkv_shards > 1 && aliases.stored().ends_with("qkv_proj") => {
                return Err(needs_tensors("a qkv_proj whose blocks start again at each shard"));
            }
            None => WeightScheme::new(Code::E4M3, self.granularity, if is_mx { DType::E8m0 } else { DType::F32 }),
        };
        Ok(Some(Declared { weights, input: self.input, layout: "compressed-tensors" }))
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        if let Some(expert) = self.nvfp4.as_ref().map_or(Ok(None), |experts| experts.read(module))? {
            return Ok(expert);
        }
        let layer = Quantized::from(self.weights(module)?);
        if self.input.is_none_or(|input| input.dynamic) {
            return Ok(layer.with_input(self.input));
        }
        module.expect_symmetric("input_zero_point")?;
        Ok(layer.with_input_scale(DType::E4m3, module.scalar(module.spelling(&["activation_scale", "input_scale"]))?))
    }
}
