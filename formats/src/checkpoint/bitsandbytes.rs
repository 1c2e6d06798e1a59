//! bitsandbytes' NF4 and FP4. A weight is one flat run of codes, cut into blocks with a scale each. Its shape and
//! settings are in a tensor that holds JSON.

use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::{Aliases, Module};
use super::patterns::Exclusions;
use super::reader::{Declared, Quantized, Reader};
use super::weights::{Parts, f32_scales};
use crate::error::ensure;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{BNB_FP4, Code, Codebook, DType, Error, Granularity, NF4, QuantizedMatrix, Result, WeightScheme};

const KEYS: Keys = Keys {
    read: &[],
    // Each layer records its own settings.
    harmless: &[
        "_load_in_4bit",
        "bnb_4bit_compute_dtype",
        "bnb_4bit_quant_storage",
        "bnb_4bit_quant_type",
        "bnb_4bit_use_double_quant",
        "llm_int8_enable_fp32_cpu_offload",
        "llm_int8_has_fp16_weight",
        "llm_int8_skip_modules",
        "llm_int8_threshold",
        "load_in_4bit",
    ],
    refused: &[("load_in_8bit", "LLM.int8()"), ("_load_in_8bit", "LLM.int8()")],
};
const STATE_KEYS: [&str; 7] =
    ["quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"];
/// The tensor of a layer's settings, for each type of code.
const STATES: [&str; 2] = ["weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"];
/// Settings take a few hundred bytes.
const MAX_STATE_BYTES: usize = 1 << 16;
/// No config names it: transformers leaves it to the library.
const USUAL_BLOCK: u32 = 64;
const SKIPPED: &str = "llm_int8_skip_modules";

#[derive(Debug)]
struct Config(Object);

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    account_for(config, &[&Keys::COMMON, &KEYS], context.warnings)?;
    Ok(Box::new(Config(config.clone())))
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, _dtype: DType) -> Result<Option<Declared>> {
        let Config(config) = self;
        // A list takes the place of the default, which is the head.
        let spares_head = config.get::<Vec<String>>(SKIPPED)?.is_none() && aliases.stored().ends_with("lm_head");
        if spares_head || Exclusions::new(config, &[SKIPPED])?.covers(aliases) {
            return Ok(None);
        }
        let table = table_named(config.word(&["bnb_4bit_quant_type"])?.as_deref().unwrap_or("fp4"))?;
        let weights = WeightScheme::new(Code::Codebook(table), Granularity::Group(USUAL_BLOCK), DType::F32);
        Ok(Some(Declared { weights, input: None, layout: "bitsandbytes" }))
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        let state = state(module)?;
        let table = codebook(module, &state)?;
        let [n, k] = match state.require::<Vec<usize>>(&["shape"])?[..] {
            [n, k] => [n, k],
            ref other => return Err(Error::Unsupported(format!("a weight of {} axes", other.len()))),
        };
        QuantizedMatrix::check_shape(n, k)?;
        let block: u32 = state.require(&["blocksize"])?;
        ensure!(block.is_power_of_two() && block >= 32, "a blocksize of {block} is not a power of two from 32 up");

        // The storage type only changes how the same bytes are labelled.
        let (weight, len) = (module.required("weight")?, (n * k).div_ceil(2));
        if weight.data.len() != len || weight.shape.iter().skip(1).any(|&extent| extent != 1) {
            return Err(module.contradiction("weight", &weight, format_args!("one column of {len} bytes")));
        }
        let codes = if k.is_multiple_of(2) {
            StoredCodes::in_rows(weight.data, 4, Packing::HighFirst, Along::K, k / 2)
        } else {
            let nibbles = weight.data.iter().flat_map(|byte| [byte >> 4, byte & 0xF]);
            StoredCodes::in_rows(nibbles.collect(), 4, Packing::Unsigned, Along::K, k)
        };
        // Blocks run on from one row into the next. The longest group that divides both lies within one of each.
        let group = block.min(1 << k.trailing_zeros());
        let scales = scales(module, &state, [n, k], block as usize, group as usize)?;
        Ok(Parts::new(Code::Codebook(table), Granularity::Group(group), (codes, [n, k]), scales).build()?.into())
    }
}

fn state(module: &Module) -> Result<Object> {
    let suffix = module.spelling(&STATES);
    let bytes = module.required(suffix)?.data;
    ensure!(bytes.len() <= MAX_STATE_BYTES, "{suffix} has {} bytes, past the limit of {MAX_STATE_BYTES}", bytes.len());
    let state: Object = serde_json::from_slice(&bytes)
        .map_err(|error| Error::Invalid(format!("{suffix} is not a JSON object: {error}")))?;
    if let Some(key) = state.keys().find(|key| !STATE_KEYS.contains(key)) {
        return Err(Error::Unsupported(format!("the key {key:?} of {suffix}")));
    }
    Ok(state)
}

fn table_named(name: &str) -> Result<Codebook> {
    match name {
        "nf4" => Ok(NF4),
        "fp4" => Ok(BNB_FP4),
        other => Err(Error::Unsupported(format!("the quant_type {other:?}"))),
    }
}

/// The library decodes by the type's name. The stored table repeats it, and may have been rounded to 16 bits.
fn codebook(module: &Module, state: &Object) -> Result<Codebook> {
    let name: String = state.require(&["quant_type"])?;
    let table = table_named(&name)?;
    let stored = module.vector("weight.quant_map", 16)?;
    let agrees = table.values().iter().zip(stored).all(|(own, stored)| (own - stored).abs() <= own.abs() / 128.0);
    ensure!(agrees, "weight.quant_map is not the table of {name}");
    Ok(table)
}

/// The scale of each `group` weights. Nested ones are bytes that index a table, times a scale of their own, plus an
/// offset; they are worked out as the library does it, in f32.
fn scales(module: &Module, state: &Object, [n, k]: [usize; 2], block: usize, group: usize) -> Result<StoredScales> {
    const NAME: &str = "weight.absmax";
    let (blocks, groups) = ((n * k).div_ceil(block), k / group);
    let values = match state.get::<usize>("nested_blocksize")? {
        None if group == block => {
            let scales = module.scales(NAME, [blocks, 1], false)?;
            return Ok(StoredScales::row_major(scales.bytes, scales.dtype, groups));
        }
        None => module.vector(NAME, blocks)?,
        Some(run) => {
            ensure!(run > 0, "the nested_blocksize is 0");
            let bytes = module.shaped(NAME, Dtype::U8, &[blocks])?.data;
            let table = module.vector("weight.nested_quant_map", 256)?;
            let outer = module.vector("weight.nested_absmax", blocks.div_ceil(run))?;
            let offset = state.require::<f64>(&["nested_offset"])? as f32;
            bytes.iter().enumerate().map(|(at, &byte)| table[usize::from(byte)] * outer[at / run] + offset).collect()
        }
    };
    Ok(f32_scales((0..n * groups).map(|at| values[at / (block / group)]), groups))
}
