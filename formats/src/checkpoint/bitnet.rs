//! BitNet b1.58 as transformers packs it: weights of -1, 0 and 1 with one scale, and int8 inputs per token.

use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::Module;
use super::patterns::Exclusions;
use super::reader::{Quantized, Reader};
use super::weights::{Parts, f32_scales};
use crate::error::ensure;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{Code, DType, Error, Granularity, InputGranularity, InputScheme, QuantizedMatrix, Result, Rounding};

const KEYS: Keys = Keys {
    read: &["linear_class", "quantization_mode", "modules_to_not_convert"],
    harmless: &["rms_norm_eps"],
    refused: &[("use_rms_norm", "a norm inside each linear layer")],
};

#[derive(Debug)]
struct Config {
    /// Whether the scale multiplies the whole output, bias included. Otherwise it divides the product.
    multiplies: bool,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    account_for(config, &[&Keys::COMMON, &KEYS], context.warnings)?;
    if let Some(mode) = config.word(&["quantization_mode"])?.filter(|mode| mode != "offline") {
        return Err(Error::Unsupported(format!("the quantization_mode {mode:?}, whose weights are not packed,")));
    }
    let multiplies = match config.word(&["linear_class"])?.as_deref() {
        None | Some("bitlinear") => false,
        Some("autobitlinear") => true,
        Some(other) => return Err(Error::Unsupported(format!("the linear_class {other:?}"))),
    };
    Ok(Box::new(Config { multiplies, excluded: Exclusions::new(config, &["modules_to_not_convert"])? }))
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        let (packed, [rows, k]) = module.matrix("weight", Dtype::U8)?;
        let stored = module.scalar("weight_scale")?;
        let scale = if self.multiplies { stored } else { 1.0 / stored };
        ensure!(scale.is_finite(), "a weight_scale of {stored} makes weights that are not finite");
        // Each pair of bits of the stored bytes is one quarter of the rows.
        let quarter = |shift| {
            let codes = StoredCodes::in_rows(packed.data.clone(), 2, Packing::Ternary { shift }, Along::K, k);
            Parts::new(Code::Int { bits: 2 }, Granularity::Tensor, (codes, [rows, k]), f32_scales([scale], 1)).build()
        };
        let quarters = [0, 2, 4, 6].into_iter().map(quarter).collect::<Result<Vec<_>>>()?;
        let layer = Quantized::from(QuantizedMatrix::fuse(&quarters)?);
        let input = InputScheme::dynamic(DType::I8, InputGranularity::Token, Rounding::Vllm);
        Ok(Quantized { bias_factor: if self.multiplies { scale } else { 1.0 }, ..layer.with_input(Some(input)) })
    }
}
