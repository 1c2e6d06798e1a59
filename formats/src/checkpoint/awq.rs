//! AWQ's gemm layout: 4-bit codes and zero points, both packed along N in an interleaved order. Quark's export
//! may leave them in order, or make them signed.

use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, account_for};
use super::module::{Aliases, Module, grouping};
use super::patterns::Exclusions;
use super::reader::{Declared, Quantized, Reader};
use super::writers::{AUTO_ROUND, GPTQ_MODEL, UNQUANTIZED_BITS, check_auto_round};
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{Code, DType, Error, Granularity, QuantizedMatrix, Result, WeightScheme};

const KEYS: Keys = Keys {
    read: &["version", "zero_point", "modules_to_not_convert", "pack_method", "export"],
    harmless: &["do_fuse", "fuse_max_seq_len", "modules_to_fuse"],
    refused: &[("dynamic", "AWQ with settings per layer")],
};
const LAYOUT_KEYS: [&str; 3] = ["version", "checkpoint_format", "format"];
const OTHER_LAYOUTS: [&str; 4] = ["marlin", "gemv", "llm", "bitblas"];
/// Under `export`, which only Quark writes.
pub(super) const EXPORT_KEYS: Keys = Keys {
    read: &["pack_method"],
    harmless: &["kv_cache_group", "kv_cache_post_rope", "min_kv_scale", "weight_format", "weight_merge_groups"],
    refused: &[],
};
/// Eight unsigned zero points in the middle of their range.
const CENTRED: [u8; 4] = [0x88; 4];

#[derive(Debug)]
pub(super) struct Settings {
    granularity: Granularity,
    symmetric: bool,
    interleaved: bool,
    is_from_quark: bool,
}

#[derive(Debug)]
struct Config {
    settings: Settings,
    excluded: Exclusions,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    let config = &config.clone().over(&context.side_file("quantize_config.json", "awq")?);
    let bits: u32 = config.require(&["bits", "w_bit"])?;
    let layout = config.word(&LAYOUT_KEYS)?.unwrap_or("gemm".into());
    for key in LAYOUT_KEYS {
        let is_other = |word: &String| OTHER_LAYOUTS.iter().any(|other| word.contains(other));
        if let Some(other) = config.word(&[key])?.filter(is_other).filter(|_| layout == "gemm") {
            return Err(Error::Unsupported(format!("AWQ with the {key} {other:?}")));
        }
    }
    if bits != 4 || layout != "gemm" {
        return Err(Error::Unsupported(format!("AWQ version {layout:?} with {bits} bits")));
    }
    if config.word(&["backend"])?.is_some_and(|backend| backend.replace('_', "-") == "llm-awq") {
        return Err(Error::Unsupported("the AWQ backend \"llm-awq\"".into()));
    }
    account_for(config, &[&Keys::COMMON, &KEYS, &GPTQ_MODEL, &AUTO_ROUND], context.warnings)?;
    check_auto_round(config, "int", UNQUANTIZED_BITS)?;
    let export: Object = config.get("export")?.unwrap_or_default();
    account_for(&export, &[&EXPORT_KEYS], context.warnings)?;
    let pack_method = config.word(&["pack_method"])?.or(export.word(&["pack_method"])?);
    let settings = Settings {
        granularity: grouping(config.require(&["group_size", "q_group_size"])?)?,
        symmetric: config.get("zero_point")? == Some(false),
        interleaved: is_interleaved(pack_method.as_deref())?,
        is_from_quark: pack_method.is_some() || config.is_set("export"),
    };
    Ok(Box::new(Config { settings, excluded: Exclusions::new(config, &["modules_to_not_convert"])? }))
}

/// Whether Quark's `pack_method` means AWQ's order of nibbles.
pub(super) fn is_interleaved(pack_method: Option<&str>) -> Result<bool> {
    match pack_method {
        None | Some("reorder") => Ok(true),
        Some("order") => Ok(false),
        Some(other) => Err(Error::Unsupported(format!("the pack_method {other:?}"))),
    }
}

/// The name of the layout of such nibbles.
pub(super) fn layout(signed: bool, interleaved: bool) -> &'static str {
    match (signed, interleaved) {
        (false, true) => "awq",
        (true, true) => "awq-signed",
        (false, false) => "awq-in-order",
        (true, false) => "awq-signed-in-order",
    }
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        Ok((!self.excluded.covers(aliases)).then(|| self.settings.declared(dtype)))
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        self.excluded.check(module)?;
        self.settings.read(module)
    }
}

impl Settings {
    /// The layout as AWQ's own library writes it.
    pub fn unsigned(granularity: Granularity) -> Self {
        Settings { granularity, symmetric: false, interleaved: true, is_from_quark: false }
    }

    /// Only its zero points show for certain whether a symmetric layer from Quark is signed.
    pub fn declared(&self, dtype: DType) -> Declared {
        let weights = WeightScheme::new(Code::Int { bits: 4 }, self.granularity, dtype);
        let layout = layout(self.symmetric && self.is_from_quark, self.interleaved);
        Declared { weights: WeightScheme { zero_point: true, ..weights }, input: None, layout }
    }

    /// Whether codes and zero points are two's complement. Symmetric layers from Quark are, and their zero points are
    /// 0; other writers store an unsigned 8.
    fn is_signed(&self, zeros: &[u8], module: &Module) -> Result<bool> {
        if !self.symmetric || zeros.starts_with(&CENTRED) {
            return Ok(false);
        }
        ensure!(
            zeros.starts_with(&[0; 4]) == self.is_from_quark,
            "{} says \"zero_point\": false, but neither it nor qzeros shows whether the codes are signed",
            module.config
        );
        Ok(self.is_from_quark)
    }

    pub fn read(&self, module: &Module) -> Result<Quantized> {
        let (codes, [k, words]) = module.matrix("qweight", Dtype::I32)?;
        let size = self.granularity.cols().map_or(k, |size| size as usize);
        ensure!(k.is_multiple_of(size), "K = {k} is no multiple of the group size {size} that {} gives", module.config);
        let (n, groups) = (8 * words, k / size);
        let scales = StoredScales { row_stride: 1, group_stride: n, ..module.scales("scales", [groups, n], false)? };
        // The gemm layout stores zero points, and its kernels use them, whatever the key `zero_point` says.
        let zeros = module.shaped("qzeros", Dtype::I32, &[groups, words])?.data;
        let packing = Packing::Nibbles { interleaved: self.interleaved, signed: self.is_signed(&zeros, module)? };
        let along_n = |data| StoredCodes::in_rows(data, 4, packing, Along::N, 4 * words);
        let scheme = WeightScheme {
            zero_point: true,
            ..WeightScheme::new(Code::Int { bits: 4 }, self.granularity, scales.dtype)
        };
        let source = Source { codes: along_n(codes.data), scales, zeros: Some(along_n(zeros)), globals: Vec::new() };
        Ok(QuantizedMatrix::new(scheme, [n, k], source, None)?.into())
    }
}
