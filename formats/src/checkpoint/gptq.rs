//! GPTQ as GPTQModel and AutoGPTQ write it: codes packed down each column, zero points along each row.

use indexmap::IndexMap;
use safetensors::Dtype;

use super::format::{Quantized, Reader};
use super::json::Object;
use super::module::{Module, grouping};
use super::patterns::PythonRegex;
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{Code, DType, Error, Granularity, QuantizedMatrix, Result, WeightScheme};

/// The settings of one layer.
#[derive(Debug)]
struct Settings {
    bits: u8,
    granularity: Granularity,
    symmetric: bool,
    act_order: bool,
    codes: Packing,
    zeros: Packing,
}

impl Settings {
    fn new(config: &Object) -> Result<Self> {
        config.refuse(&[
            ("is_marlin_format", "the Marlin layout"),
            ("adapter", "a low-rank adapter"),
            ("rotation", "rotating weights and inputs"),
        ])?;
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
pub(super) struct Config {
    default: Settings,
    /// The first pattern that matches decides. `None` means that the layer is not quantized.
    overrides: Vec<(PythonRegex, Option<Settings>)>,
}

impl Config {
    pub fn new(config: &Object) -> Result<Self> {
        let parse = |(pattern, own): (String, Option<Object>)| match pattern.strip_prefix("-:") {
            Some(pattern) => Ok((PythonRegex::new(pattern)?, None)),
            None => Ok((
                PythonRegex::new(pattern.strip_prefix("+:").unwrap_or(&pattern))?,
                Some(Settings::new(&own.unwrap_or_default().over(config))?),
            )),
        };
        let dynamic: IndexMap<String, Option<Object>> = config.get("dynamic")?.unwrap_or_default();
        Ok(Config {
            default: Settings::new(config)?,
            overrides: dynamic.into_iter().map(parse).collect::<Result<_>>()?,
        })
    }

    fn settings(&self, module: &Module) -> Result<&Settings> {
        for (pattern, settings) in &self.overrides {
            if pattern.matches(module)? {
                let excluded = || format!("it is quantized, but {} excludes it with -:{}", module.config, pattern.text);
                return settings.as_ref().ok_or_else(|| Error::Invalid(excluded()));
            }
        }
        Ok(&self.default)
    }
}

impl Reader for Config {
    fn read(&self, module: &Module) -> Result<Quantized> {
        let settings = self.settings(module)?;
        let (bits, granularity) = (u32::from(settings.bits), settings.granularity);
        let words = |codes: usize| (codes * bits as usize).div_ceil(32);
        let (_, [stored_words, n]) = module.matrix("qweight", Dtype::I32)?;
        let g_idx = module.integers("g_idx")?;
        let needs_g_idx = settings.act_order && granularity != Granularity::Channel;
        ensure!(g_idx.is_some() || !needs_g_idx, "{} says desc_act, but there is no g_idx", module.config);
        let k = g_idx.as_ref().map_or(stored_words * 32 / bits as usize, Vec::len);
        QuantizedMatrix::check_shape(n, k)?;
        let whole = settings.codes != Packing::Planar || bits.is_power_of_two() || (n | k).is_multiple_of(32);
        ensure!(whole, "bit planes need N and K to be multiples of 32, but the layer is {n} x {k}");

        let [_, groups] = granularity.scale_shape(n, k);
        let codes = module.shaped("qweight", Dtype::I32, &[words(k), n])?;
        let codes = StoredCodes::in_columns(codes.data, bits, settings.codes, Along::K, n);
        let scales = StoredScales { row_stride: 1, group_stride: n, ..module.scales("scales", [groups, n], false)? };
        let zeros = module.shaped("qzeros", Dtype::I32, &[groups, words(n)])?;
        let zeros = StoredCodes::in_rows(zeros.data, bits, settings.zeros, Along::N, 4 * words(n));
        let zeros = if settings.symmetric { unless_centred(zeros, [n, groups], module)? } else { Some(zeros) };

        let code = Code::Int { bits: settings.bits };
        let scheme = WeightScheme { zero_point: zeros.is_some(), ..WeightScheme::new(code, granularity, scales.dtype) };
        let source = Source { codes, scales, zeros, globals: Vec::new() };
        Ok(QuantizedMatrix::new(scheme, [n, k], source, g_idx.as_deref())?.into())
    }
}

/// A symmetric layer still stores zero points, and the library decodes with them, so they are dropped only if all are
/// the default. If all are off by one, the file has the other of the two formats.
fn unless_centred(zeros: StoredCodes, [n, groups]: [usize; 2], module: &Module) -> Result<Option<StoredCodes>> {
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
