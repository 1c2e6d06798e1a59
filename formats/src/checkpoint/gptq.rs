//! GPTQ as GPTQModel and AutoGPTQ write it: codes packed down each column, zero points along each row.

use indexmap::IndexMap;
use safetensors::Dtype;

use super::context::Context;
use super::json::Object;
use super::keys::{Keys, Warnings, account_for};
use super::module::{Aliases, Module, grouping};
use super::patterns::PythonRegex;
use super::reader::{Declared, Quantized, Reader};
use super::writers::{AUTO_ROUND, GPTQ_MODEL, UNQUANTIZED_BITS, check_auto_round};
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{Code, DType, Error, Granularity, QuantizedMatrix, Result, WeightScheme};

const KEYS: Keys =
    Keys { read: &["sym", "desc_act", "dynamic", "pack_dtype"], harmless: &["modules_to_not_convert"], refused: &[] };

/// The settings of one layer.
#[derive(Debug)]
pub(super) struct Settings {
    bits: u8,
    granularity: Granularity,
    symmetric: bool,
    act_order: bool,
    codes: Packing,
    zeros: Packing,
}

impl Settings {
    /// Codes in a dense stream and in the order of their groups, as other tools write them.
    pub fn dense(bits: u8, granularity: Granularity, symmetric: bool, zeros: Packing) -> Result<Self> {
        WeightScheme::new(Code::Int { bits }, granularity, DType::F16).validate()?;
        Ok(Settings { bits, granularity, symmetric, act_order: false, codes: Packing::Dense, zeros })
    }

    fn new(config: &Object, warnings: &Warnings) -> Result<Self> {
        account_for(config, &[&Keys::COMMON, &KEYS, &GPTQ_MODEL, &AUTO_ROUND], warnings)?;
        check_auto_round(config, "int", UNQUANTIZED_BITS)?;
        if let Some(word) = config.word(&["pack_dtype"])?.filter(|word| !word.ends_with("int32")) {
            return Err(Error::Unsupported(format!("the pack_dtype {word:?}")));
        }
        let bits = config.require(&["bits", "w_bit"])?;
        let granularity = grouping(config.get_any(&["group_size", "q_group_size"])?.unwrap_or(-1))?;
        WeightScheme::new(Code::Int { bits }, granularity, DType::F16).validate()?;
        let (format, twin) = (config.word(&["checkpoint_format"])?, config.word(&["format"])?);
        if let (Some(format), Some(twin)) = (&format, &twin) {
            ensure!(format == twin, "checkpoint_format is {format:?}, but format is {twin:?}");
        }
        let (codes, zeros) = match (format.or(twin).as_deref().unwrap_or("gptq"), bits) {
            ("gptq_p", _) => (Packing::Planar, Packing::Planar),
            ("gptq", 2 | 3 | 4 | 8) => (Packing::Dense, Packing::DenseLessOne),
            ("gptq_v2", 2 | 3 | 4 | 8) => (Packing::Dense, Packing::Dense),
            (other, _) => return Err(Error::Unsupported(format!("the GPTQ format {other:?} with {bits} bits"))),
        };
        let (symmetric, act_order) = (config.get("sym")?.unwrap_or(true), config.get("desc_act")?.unwrap_or(false));
        Ok(Settings { bits, granularity, symmetric, act_order, codes, zeros })
    }
}

#[derive(Debug)]
struct Config {
    default: Settings,
    /// The first pattern that matches decides. `None` means that the layer is not quantized.
    overrides: Vec<(PythonRegex, Option<Settings>)>,
}

pub(super) fn open(config: &Object, context: &Context) -> Result<Box<dyn Reader>> {
    let config = &with_side_file(config, context)?;
    let parse = |(pattern, own): (String, Option<Object>)| match pattern.strip_prefix("-:") {
        Some(pattern) => Ok((PythonRegex::new(pattern)?, None)),
        None => Ok((
            PythonRegex::new(pattern.strip_prefix("+:").unwrap_or(&pattern))?,
            Some(Settings::new(&own.unwrap_or_default().over(config), context.warnings)?),
        )),
    };
    let dynamic: IndexMap<String, Option<Object>> = config.get("dynamic")?.unwrap_or_default();
    Ok(Box::new(Config {
        default: Settings::new(config, context.warnings)?,
        overrides: dynamic.into_iter().map(parse).collect::<Result<_>>()?,
    }))
}

/// `config`, with the keys that only `quantize_config.json` has.
fn with_side_file(config: &Object, context: &Context) -> Result<Object> {
    let side = context.side_file("quantize_config.json", "gptq")?;
    let [own, other] = [config, &side].map(|config| config.word(&["checkpoint_format", "format"]));
    if let (Some(own), Some(other)) = (own?, other?) {
        ensure!(own == other, "checkpoint_format is {own:?}, but quantize_config.json says {other:?}");
    }
    Ok(config.clone().over(&side))
}

impl Config {
    /// The settings under one naming.
    fn settings(&self, module: &Module, aliases: &Aliases, naming: usize) -> Result<&Settings> {
        for (pattern, settings) in &self.overrides {
            match settings {
                Some(settings) if pattern.matches(aliases, naming)? => return Ok(settings),
                Some(_) => {}
                None => {
                    let (config, text) = (module.config, &pattern.text);
                    ensure!(!pattern.excludes(aliases)?, "it is quantized, but {config} excludes it with -:{text}");
                }
            }
        }
        Ok(&self.default)
    }
}

impl Reader for Config {
    fn declared(&self, aliases: &Aliases, dtype: DType) -> Result<Option<Declared>> {
        let mut settings = &self.default;
        for (pattern, own) in &self.overrides {
            if pattern.matches(aliases, 0)? {
                let Some(own) = own else { return Ok(None) };
                settings = own;
                break;
            }
        }
        Ok(Some(settings.declared(dtype)))
    }

    fn read(&self, module: &Module) -> Result<Quantized> {
        if self.overrides.is_empty() {
            return self.default.read(module);
        }
        // Settings that differ imply other shapes, so the tensors tell which naming the overrides were written for.
        let aliases = module.aliases();
        let read = |naming| self.settings(module, &aliases, naming)?.read(module);
        read(0).or_else(|error| aliases.namings().skip(1).find_map(|naming| read(naming).ok()).ok_or(error))
    }
}

impl Settings {
    pub fn declared(&self, dtype: DType) -> Declared {
        let Settings { bits, granularity, symmetric, zeros, .. } = *self;
        let weights =
            WeightScheme { zero_point: !symmetric, ..WeightScheme::new(Code::Int { bits }, granularity, dtype) };
        let layout = match zeros {
            Packing::Planar => "gptq_p",
            Packing::DenseLessOne => "gptq",
            _ => "gptq_v2",
        };
        Declared { weights, input: None, layout }
    }

    pub fn read(&self, module: &Module) -> Result<Quantized> {
        let (bits, granularity) = (u32::from(self.bits), self.granularity);
        let words = |codes: usize| (codes * bits as usize).div_ceil(32);
        let (_, [stored_words, n]) = module.matrix("qweight", Dtype::I32)?;
        let g_idx = module.integers("g_idx")?;
        let needs_g_idx = self.act_order && granularity != Granularity::Channel;
        ensure!(g_idx.is_some() || !needs_g_idx, "{} says desc_act, but there is no g_idx", module.config);
        let k = g_idx.as_ref().map_or(stored_words * 32 / bits as usize, Vec::len);
        QuantizedMatrix::check_shape(n, k)?;
        let whole = self.codes != Packing::Planar || bits.is_power_of_two() || (n | k).is_multiple_of(32);
        ensure!(whole, "bit planes need N and K to be multiples of 32, but the layer is {n} x {k}");

        let [_, groups] = granularity.scale_shape(n, k);
        let codes = module.shaped("qweight", Dtype::I32, &[words(k), n])?;
        let codes = StoredCodes::in_columns(codes.data, bits, self.codes, Along::K, n);
        let scales = StoredScales { row_stride: 1, group_stride: n, ..module.scales("scales", [groups, n], false)? };
        let zeros = module.shaped("qzeros", Dtype::I32, &[groups, words(n)])?;
        let zeros = StoredCodes::in_rows(zeros.data, bits, self.zeros, Along::N, 4 * words(n));
        let zeros = if self.symmetric { unless_centred(zeros, [n, groups], module)? } else { Some(zeros) };

        let code = Code::Int { bits: self.bits };
        let scheme = WeightScheme { zero_point: zeros.is_some(), ..WeightScheme::new(code, granularity, scales.dtype) };
        let source = Source { codes, scales, zeros, globals: Vec::new() };
        Ok(QuantizedMatrix::new(scheme, [n, k], source, g_idx.as_deref())?.into())
    }
}

/// A symmetric layer still stores zero points, and the library decodes with them, so they are dropped only if all are
/// the default. If all are off by one, the file has the other of the two formats.
fn unless_centred(zeros: StoredCodes, [n, groups]: [usize; 2], module: &Module) -> Result<Option<StoredCodes>> {
    // Where all groups store the same bytes, as they nearly always do, one stands for all.
    let first_line = &zeros.bytes[..zeros.line_bytes];
    let groups = if zeros.bytes.chunks(zeros.line_bytes).all(|line| line == first_line) { 1 } else { groups };
    let mut values = vec![0; n * groups];
    zeros.read(0..n, 0..groups, &mut values, groups)?;
    let (first, centre) = (values[0], 1u8 << (zeros.bits - 1));
    let uniform = values.iter().all(|&zero| zero == first);
    ensure!(
        !uniform || first.abs_diff(centre) != 1,
        "{} says sym, but every zero point decodes to {first}, not {centre}; is checkpoint_format (gptq or gptq_v2) right?",
        module.config
    );
    Ok((!uniform || first != centre).then_some(zeros))
}
