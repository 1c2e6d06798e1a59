//! A scheme as text. Printing and parsing are inverses for every valid scheme.
//!
//! ```text
//! w=CODE[:GRANULARITY][:zp|:offset][:MULTIPLIERS][:SCALE_TYPE][:global],
//! a=TYPE[:GRANULARITY][:static][:zp][:ROUNDING] [, dtype=T] [, out=T]
//! ```

use std::fmt;
use std::str::FromStr;

use super::{
    Granularity, InputGranularity, InputScheme, Multipliers, Rounding, ScaleLayout, Scheme, WeightScheme, presets,
};
use crate::{Code, Codebook, DType, Error, Result};

impl fmt::Display for Granularity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Granularity::Tensor => f.write_str("tensor"),
            Granularity::Channel => f.write_str("channel"),
            Granularity::Group(size) => write!(f, "g{size}"),
            Granularity::Block { rows, cols } => write!(f, "b{rows}x{cols}"),
        }
    }
}

impl fmt::Display for Multipliers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}x{}", if self.signed { 'i' } else { 'u' }, self.bits, self.span)
    }
}

impl fmt::Display for InputGranularity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            InputGranularity::Tensor => f.write_str("tensor"),
            InputGranularity::Token => f.write_str("token"),
            InputGranularity::Group(size) => write!(f, "g{size}"),
        }
    }
}

impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Rounding::Standard => "standard",
            Rounding::Vllm => "vllm",
            Rounding::DeepGemm => "deepgemm",
            Rounding::DeepGemmUe8m0 => "ue8m0",
            Rounding::Mx => "mx",
            Rounding::Nvfp4 => "nvfp4",
            Rounding::ModelOptNvfp4 => "modelopt",
            Rounding::MxFloor => "mxfloor",
            Rounding::MxEven => "mxeven",
        })
    }
}

impl fmt::Display for ScaleLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            ScaleLayout::RowMajor => "row-major",
            ScaleLayout::ColumnMajor => "column-major",
            ScaleLayout::PackedUe8m0 => "packed-ue8m0",
        })
    }
}

fn flag(set: bool, text: &str) -> &str {
    if set { text } else { "" }
}

impl WeightScheme {
    /// The text, which leaves out the scale type if it is `implied`. A codebook is spelled as `f` asks.
    fn spell(&self, implied: Option<DType>, f: &fmt::Formatter<'_>) -> String {
        let code = if f.alternate() { format!("{:#}", self.code) } else { self.code.to_string() };
        let offset = flag(self.offset, ":offset");
        let multipliers = self.multipliers.map(|levels| format!(":{levels}")).unwrap_or_default();
        let scale_type = format!(":{}", self.scale_type);
        let scale_type = flag(implied != Some(self.scale_type), &scale_type);
        let (zero_point, global) = (flag(self.zero_point, ":zp"), flag(self.global_scale, ":global"));
        format!("{code}:{}{zero_point}{offset}{multipliers}{scale_type}{global}", self.granularity)
    }
}

impl fmt::Display for WeightScheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.spell(None, f))
    }
}

impl fmt::Display for InputScheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtype = if self.dtype.is_float() { self.dtype.to_string() } else { format!("int{}", self.dtype.bits()) };
        let rounding = format!(":{}", self.rounding);
        let rounding = flag(self.rounding != Rounding::Standard, &rounding);
        let (fixed, zero_point) = (flag(!self.dynamic, ":static"), flag(!self.symmetric, ":zp"));
        f.pad(&format!("{dtype}:{}{fixed}{zero_point}{rounding}", self.granularity))
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Scheme { weights, input, dtype, out } = *self;
        let weights = weights.spell(Some(dtype), f);
        f.pad(&match input {
            None if out == dtype => format!("w={weights},a={dtype}"),
            None => format!("w={weights},a={dtype},out={out}"),
            Some(input) if out == dtype => format!("w={weights},a={input},out={out}"),
            Some(input) => format!("w={weights},a={input},dtype={dtype},out={out}"),
        })
    }
}

/// Fills a slot that the text may name only once.
fn set_once<T>(slot: &mut Option<T>, value: T, what: &str) -> Result<()> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err(Error::Scheme(format!("{what} is given twice"))),
    }
}

fn is_model_type(dtype: &DType) -> bool {
    matches!(dtype, DType::F16 | DType::Bf16)
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = with_preset_expanded(text)?;
        let [mut w, mut a, mut dtype, mut out] = [None; 4];
        for part in text.split(',') {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let slot = match key {
                "w" => &mut w,
                "a" => &mut a,
                "dtype" => &mut dtype,
                "out" => &mut out,
                _ => return Err(Error::Scheme(format!("{part:?} is none of w=, a=, dtype= and out="))),
            };
            set_once(slot, value, key)?;
        }
        let (Some(w), Some(a)) = (w, a) else {
            return Err(Error::Scheme(format!("{text:?} needs both w= and a=, as in w=int4:g128,a=f16")));
        };
        let (mut dtype, out) = (dtype.map(str::parse).transpose()?, out.map(str::parse).transpose()?);
        let input = match a.parse().ok().filter(is_model_type) {
            Some(plain) if dtype.is_some_and(|dtype| dtype != plain) => {
                return Err(Error::Scheme(format!("a={plain} contradicts dtype= in {text:?}")));
            }
            Some(plain) => {
                dtype = Some(plain);
                None
            }
            None => Some(parse_input(a)?),
        };
        let dtype = dtype.or(out.filter(is_model_type)).unwrap_or(DType::Bf16);
        let scheme = Scheme { weights: parse_weights(w, dtype)?, input, dtype, out: out.unwrap_or(dtype) };
        scheme.validate()?;
        Ok(scheme)
    }
}

/// Lower-cases `text`, drops its white space, and replaces a leading preset by those of its keys that the rest of the
/// text does not set: `W4A16,a=bf16` is `w=int4:g128,a=bf16`.
fn with_preset_expanded(text: &str) -> Result<String> {
    let text: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
    let mut parts: Vec<&str> = text.split(',').collect();
    if parts[0].contains('=') {
        return Ok(text);
    }
    let name = parts.remove(0).replace('-', "_");
    let Some((_, preset)) = presets::all_names().find(|(preset, _)| preset.eq_ignore_ascii_case(&name)) else {
        let names: Vec<String> = presets::all_names().map(|(name, _)| name).collect();
        return Err(Error::Scheme(format!(
            "{name:?} is no preset; spell the scheme out, as in w=int4:g128,a=f16, or use one of {}",
            names.join(", ")
        )));
    };
    let overridden = |part: &str| parts.iter().any(|given| given.split('=').next() == part.split('=').next());
    let kept: Vec<&str> = preset.split(',').filter(|part| !overridden(part)).collect();
    Ok([kept, parts].concat().join(","))
}

impl FromStr for Code {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        let int = || Some(Code::Int { bits: text.strip_prefix("int")?.parse().ok()? });
        let float = || {
            let (exponent, mantissa) = text.strip_prefix('e')?.split_once('m')?;
            Some(Code::Float { exponent: exponent.parse().ok()?, mantissa: mantissa.parse().ok()? })
        };
        let table = || {
            let values = text.strip_prefix("lut[")?.strip_suffix(']')?.split('/').map(|value| value.parse().ok());
            Some(Code::Codebook(Codebook::new(values.collect::<Option<Vec<f32>>>()?.try_into().ok()?)))
        };
        let named = || Codebook::NAMED.iter().find(|(name, _)| *name == text).map(|&(_, table)| Code::Codebook(table));
        let code = match text.as_str() {
            "fp8" => Some(Code::E4M3),
            "fp4" => Some(Code::E2M1),
            _ => int().or_else(float).or_else(named).or_else(table),
        };
        let code = code.ok_or_else(|| {
            Error::Scheme(format!(
                "{text:?} is no weight type; use int1 to int8, a float such as e2m1 or e4m3, nf4, \
                 iq4_nl, bnb_fp4 or lut[v0/v1/.../v15]"
            ))
        })?;
        WeightScheme::new(code, Granularity::Tensor, DType::F32).validate()?;
        Ok(code)
    }
}

fn parse_granularity(text: &str) -> Option<Granularity> {
    match text {
        "tensor" => Some(Granularity::Tensor),
        "channel" => Some(Granularity::Channel),
        _ if text.starts_with('g') => text[1..].parse().ok().map(Granularity::Group),
        _ => {
            let (rows, cols) = text.strip_prefix('b')?.split_once('x')?;
            Some(Granularity::Block { rows: rows.parse().ok()?, cols: cols.parse().ok()? })
        }
    }
}

fn parse_multipliers(text: &str) -> Option<Multipliers> {
    let (bits, span) = text.strip_prefix(['u', 'i'])?.split_once('x')?;
    Some(Multipliers::new(bits.parse().ok()?, text.starts_with('i'), span.parse().ok()?))
}

fn parse_weights(text: &str, model: DType) -> Result<WeightScheme> {
    let mut options = text.split(':');
    let mut scheme = WeightScheme::new(options.next().unwrap_or("").parse()?, Granularity::Channel, model);
    let (mut granularity, mut scale_type) = (None, None);
    for option in options {
        if let Some(levels) = parse_multipliers(option) {
            set_once(&mut scheme.multipliers, levels, "the kind of multipliers")?;
            continue;
        }
        match (option, parse_granularity(option), option.parse::<DType>()) {
            ("offset", ..) => scheme.offset = true,
            ("zp", ..) => scheme.zero_point = true,
            ("global", ..) => scheme.global_scale = true,
            (_, Some(parsed), _) => set_once(&mut granularity, parsed, "the weights' granularity")?,
            (_, _, Ok(parsed)) => set_once(&mut scale_type, parsed, "the scale type")?,
            _ => {
                return Err(Error::Scheme(format!(
                    "{option:?} in w={text} is none of tensor, channel, gN, bRxC, zp, offset, global, multipliers such as \
                     u6x256, or a scale type"
                )));
            }
        }
    }
    scheme.granularity = granularity.unwrap_or(scheme.granularity);
    scheme.scale_type = scale_type.unwrap_or(model);
    Ok(scheme)
}

fn parse_input(text: &str) -> Result<InputScheme> {
    let mut options = text.split(':');
    let dtype = options.next().unwrap_or("").parse()?;
    let (mut granularity, mut rounding, mut dynamic, mut symmetric) = (None, None, None, true);
    for option in options {
        let grouping = match (option, parse_granularity(option)) {
            ("token", _) => Some(InputGranularity::Token),
            (_, Some(Granularity::Tensor)) => Some(InputGranularity::Tensor),
            (_, Some(Granularity::Group(size))) => Some(InputGranularity::Group(size)),
            _ => None,
        };
        match (option, grouping, Rounding::ALL.into_iter().find(|rule| rule.to_string() == option)) {
            ("zp", ..) => symmetric = false,
            ("static" | "dynamic", ..) => set_once(&mut dynamic, option == "dynamic", "static or dynamic")?,
            (_, Some(parsed), _) => set_once(&mut granularity, parsed, "the input's granularity")?,
            (_, _, Some(parsed)) => set_once(&mut rounding, parsed, "the rounding")?,
            _ => {
                let rules = Rounding::ALL.map(|rule| rule.to_string()).join(", ");
                return Err(Error::Scheme(format!(
                    "{option:?} in a={text} is none of tensor, token, gN, static, zp or a rounding ({rules})"
                )));
            }
        }
    }
    let dynamic = dynamic.unwrap_or(true);
    let granularity = granularity.unwrap_or(if dynamic { InputGranularity::Token } else { InputGranularity::Tensor });
    Ok(InputScheme { dtype, granularity, dynamic, symmetric, rounding: rounding.unwrap_or(Rounding::Standard) })
}

impl FromStr for ScaleLayout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ScaleLayout::ALL.into_iter().find(|layout| layout.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::Scheme(format!("{text:?} is no scale layout; use row-major, column-major or packed-ue8m0"))
        })
    }
}
