//! Each `quant_algo`, and the tensors that it implies.

use safetensors::Dtype;

use crate::checkpoint::module::Module;
use crate::checkpoint::reader::{Declared, Quantized, needs_tensors};
use crate::checkpoint::weights::{Codes, Parts, float_codes, floats};
use crate::error::ensure;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{
    Code, DType, Error, GlobalScale, Granularity, InputGranularity, InputScheme, Result, Rounding, WeightScheme,
};

const NAMES: [&str; 2] = ["weight", "weight_scale"];
/// The sides that a square fp8 block may have, the usual one first. The config does not give it.
const BLOCK_SIDES: [u32; 5] = [128, 64, 32, 16, 256];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Weights {
    Fp8,
    Fp8Channels,
    Fp8Blocks,
    Mxfp8,
    Mxfp4,
    Nvfp4,
    Int4,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Inputs {
    Plain,
    /// By the stored `input_scale`.
    Static(DType),
    /// fp8, with one scale that is stored if the model was calibrated.
    Fp8Tensor,
    Fp8Tokens,
    /// fp8, in the groups of the weights.
    Fp8Groups(Rounding),
    Nvfp4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Algorithm {
    weights: Weights,
    inputs: Inputs,
    /// `config.json` alone often leaves this to the shape of the scales.
    group: Option<u32>,
}

impl Algorithm {
    pub fn new(name: &str, group: Option<u32>) -> Result<Self> {
        let (weights, inputs) = match name.to_ascii_uppercase().as_str() {
            "FP8" => (Weights::Fp8, Inputs::Static(DType::E4m3)),
            "FP8_PER_CHANNEL_PER_TOKEN" => (Weights::Fp8Channels, Inputs::Fp8Tokens),
            "FP8_PB_WO" | "FP8_PB_REAL" => (Weights::Fp8Blocks, Inputs::Plain),
            "FP8_BLOCK_SCALES" => (Weights::Fp8Blocks, Inputs::Fp8Groups(Rounding::DeepGemm)),
            "MXFP8" => (Weights::Mxfp8, Inputs::Fp8Groups(Rounding::DeepGemmUe8m0)),
            "W4A8_MXFP4_FP8" => (Weights::Mxfp4, Inputs::Fp8Tensor),
            "NVFP4" | "NVFP4_AWQ" => (Weights::Nvfp4, Inputs::Nvfp4),
            "W4A16_NVFP4" => (Weights::Nvfp4, Inputs::Plain),
            "W4A8_NVFP4_FP8" => (Weights::Nvfp4, Inputs::Static(DType::E4m3)),
            "W4A16_AWQ" => (Weights::Int4, Inputs::Plain),
            "W4A8_AWQ" => (Weights::Int4, Inputs::Static(DType::E4m3)),
            "W8A16" => (Weights::Int8, Inputs::Plain),
            "W8A8_SQ_PER_CHANNEL" => (Weights::Int8, Inputs::Static(DType::I8)),
            "MXFP4" => {
                let what = format!("the quant_algo {name:?}, which does not say whether inputs are quantized,");
                return Err(Error::Unsupported(what));
            }
            _ => return Err(Error::Unsupported(format!("the quant_algo {name:?}"))),
        };
        ensure!(group != Some(0), "the group size is 0");
        Ok(Algorithm { weights, inputs, group })
    }

    /// The groups of an N × K weight: as the config gives them, or else the usual ones, unless only others fit the scales.
    fn groups(self, module: &Module, [n, k]: [usize; 2]) -> Granularity {
        let usual = match self.weights {
            Weights::Nvfp4 => 16,
            Weights::Mxfp8 | Weights::Mxfp4 => 32,
            _ => 128,
        };
        let fits = |size: &u32| module.has_shape("weight_scale", Granularity::Group(*size).scale_shape(n, k));
        let whole = [usual].into_iter().chain(BLOCK_SIDES).filter(|&size| k.is_multiple_of(size as usize));
        Granularity::Group(self.group.or_else(|| whole.clone().find(fits)).unwrap_or(usual))
    }

    fn grouped(self, module: &Module, code: Code, codes: Codes) -> Result<Parts> {
        let is_mx = matches!(self.weights, Weights::Mxfp8 | Weights::Mxfp4);
        Parts::scaled(module, code, self.groups(module, codes.1), codes, ("weight_scale", is_mx))
    }

    /// With the usual groups and blocks, where the config gives none.
    pub fn declared(self, dtype: DType) -> Result<Declared> {
        let group = |usual| Granularity::Group(self.group.unwrap_or(usual));
        let (code, granularity, scale_type) = match self.weights {
            Weights::Fp8 => (Code::E4M3, Granularity::Tensor, DType::F32),
            Weights::Fp8Channels => (Code::E4M3, Granularity::Channel, DType::F32),
            Weights::Fp8Blocks => {
                (Code::E4M3, Granularity::Block { rows: BLOCK_SIDES[0], cols: BLOCK_SIDES[0] }, DType::F32)
            }
            Weights::Mxfp8 => (Code::E4M3, group(32), DType::E8m0),
            Weights::Nvfp4 => (Code::E2M1, group(16), DType::E4m3),
            Weights::Int8 if self.inputs == Inputs::Plain => (Code::Int { bits: 8 }, Granularity::Channel, dtype),
            Weights::Mxfp4 | Weights::Int4 | Weights::Int8 => return Err(needs_tensors("this quant_algo")),
        };
        let global_scale = self.weights == Weights::Nvfp4;
        let weights = WeightScheme { global_scale, ..WeightScheme::new(code, granularity, scale_type) };
        let groups = InputGranularity::Group(granularity.cols().unwrap_or_default());
        let input = match self.inputs {
            Inputs::Plain | Inputs::Fp8Tensor => None,
            Inputs::Static(dtype) => Some(InputScheme::fixed(dtype)),
            Inputs::Fp8Tokens => Some(InputScheme::dynamic(DType::E4m3, InputGranularity::Token, Rounding::Standard)),
            Inputs::Fp8Groups(rounding) => Some(InputScheme::dynamic(DType::E4m3, groups, rounding)),
            Inputs::Nvfp4 => Some(InputScheme::dynamic(DType::E2m1, groups, Rounding::ModelOptNvfp4)),
        };
        Ok(Declared { weights, input, layout: "modelopt" })
    }

    pub fn read(self, module: &Module) -> Result<Quantized> {
        module.expect_symmetric("input_zero_point")?;
        let weights = self.weights(module)?.build()?;
        let factors = module.factors("pre_quant_scale", weights.cols())?;
        let group = weights.scheme().granularity.cols().unwrap_or_default();
        let layer = Quantized { factors, ..weights.into() };
        let fp8 = |granularity, rounding| Some(InputScheme::dynamic(DType::E4m3, granularity, rounding));
        Ok(match self.inputs {
            Inputs::Plain => layer,
            Inputs::Static(dtype) => layer.with_input_scale(dtype, module.scalar("input_scale")?),
            Inputs::Fp8Tensor if module.dtype("input_scale").is_some() => {
                layer.with_input_scale(DType::E4m3, module.scalar("input_scale")?)
            }
            Inputs::Fp8Tensor => layer.with_input(fp8(InputGranularity::Tensor, Rounding::Standard)),
            Inputs::Fp8Tokens => layer.with_input(fp8(InputGranularity::Token, Rounding::Standard)),
            Inputs::Fp8Groups(rounding) => layer.with_input(fp8(InputGranularity::Group(group), rounding)),
            Inputs::Nvfp4 => layer.with_nvfp4_input(group, Rounding::ModelOptNvfp4, module.scalar("input_scale")?),
        })
    }

    fn weights(self, module: &Module) -> Result<Parts> {
        let grouped = |code| self.grouped(module, code, float_codes(module, "weight", code)?);
        // The exporter turns a K-first stack round only for NVFP4 and fp8. It groups any other along the outputs.
        let is_grouped_as_stored = matches!(self.weights, Weights::Int4 | Weights::Mxfp4);
        if is_grouped_as_stored && module.stack().is_some() {
            return Err(Error::Unsupported(
                "a stack of experts with this quant_algo, whose groups run along N,".into(),
            ));
        }
        match self.weights {
            Weights::Fp8 => floats(module, NAMES, Code::E4M3, Granularity::Tensor, false),
            // The first axis of a stack is its experts, so each of those has one scale.
            Weights::Fp8Channels if module.stack().is_some() && module.has_shape("weight_scale", [1, 1]) => {
                floats(module, NAMES, Code::E4M3, Granularity::Tensor, false)
            }
            Weights::Fp8Channels => floats(module, NAMES, Code::E4M3, Granularity::Channel, false),
            Weights::Fp8Blocks => {
                let scale = module.spelling(&["weight_scale", "weight_scale_inv"]);
                let (codes, [n, k]) = float_codes(module, "weight", Code::E4M3)?;
                let blocks = BLOCK_SIDES.map(|side| Granularity::Block { rows: side, cols: side });
                let fitting = blocks.into_iter().find(|block| module.has_shape(scale, block.scale_shape(n, k)));
                Parts::scaled(module, Code::E4M3, fitting.unwrap_or(blocks[0]), (codes, [n, k]), (scale, false))
            }
            Weights::Mxfp8 => grouped(Code::E4M3),
            Weights::Mxfp4 => grouped(Code::E2M1),
            Weights::Nvfp4 => {
                let parts = grouped(Code::E2M1)?;
                Ok(parts.with_global(GlobalScale::Multiply(module.scalar("weight_scale_2")?)))
            }
            Weights::Int4 => {
                // With fp8 inputs, engines take this scale out of the groups' and apply it last. The product is the same.
                if self.inputs != Inputs::Plain {
                    module.optional("weight_scale_2")?;
                }
                // A byte holds one column of two rows.
                let (pairs, [half, k]) = module.matrix("weight", Dtype::U8)?;
                let codes = StoredCodes::in_byte_columns(pairs.data, 4, Packing::DenseSigned, Along::N, k);
                self.grouped(module, Code::Int { bits: 4 }, (codes, [2 * half, k]))
            }
            Weights::Int8 => {
                let codes = module.codes("weight", Dtype::I8, 8, Packing::Signed)?;
                Parts::scaled(module, Code::Int { bits: 8 }, Granularity::Channel, codes, ("weight_scale", false))
            }
        }
    }
}
