//! `quant_method: mxfp4`: gpt-oss's stacked experts, as blocks of 32 fp4 codes with one E8M0 scale each.

use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::{Aliases, Module};
use super::patterns::Exclusions;
use super::reader::{Declared, Quantized, Reader};
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes};
use crate::{Code, DType, Granularity, QuantizedMatrix, Result, WeightScheme};

#[derive(Debug)]
struct Config {
    excluded: Exclusions,
}

const KEYS: Keys = Keys { read: &["modules_to_not_convert"], harmless: &[], refused: &[] };

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    account_for(config, &[&Keys::COMMON, &KEYS], context.warnings)?;
    Ok(Box::new(Config { excluded: Exclusions::new(config, &["modules_to_not_convert"])? }))
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, _dtype: DType) -> Result<Option<Declared>> {
        let weights = WeightScheme::new(Code::E2M1, Granularity::Group(32), DType::E8m0);
        let is_quantized = aliases.stored().split('.').any(|part| part == "experts") && !self.excluded.covers(aliases);
        Ok(is_quantized.then_some(Declared { weights, input: None, layout: "compressed-tensors" }))
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        let blocks = module.required("blocks")?;
        let (Dtype::U8, &[n, groups, 16]) = (blocks.dtype, &blocks.shape[..]) else {
            return Err(module.contradiction("blocks", &blocks, "U8 [N, K/32, 16] for each expert"));
        };
        let codes = StoredCodes::in_rows(blocks.data, 4, Packing::Dense, Along::K, 16 * groups);
        let scales = module.scales("scales", [n, groups], true)?;
        let scheme = WeightScheme::new(Code::E2M1, Granularity::Group(32), scales.dtype);
        let source = Source { codes, scales, zeros: None, globals: Vec::new() };
        Ok(QuantizedMatrix::new(scheme, [n, 32 * groups], source, None)?.into())
    }
}
