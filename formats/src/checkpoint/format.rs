//! Recognises a checkpoint's format from its config files, and defines what each format's reader provides.

use std::fmt;
use std::path::{Path, PathBuf};

use super::json::Object;
use super::module::Module;
use super::store::{Store, is_listed};
use super::{Checkpoint, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4};
use crate::{Error, InputScheme, QuantizedMatrix, Result, StaticInput};

/// The convention by which a checkpoint stores its quantized layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// No layer is quantized.
    Unquantized,
    /// vLLM's compressed-tensors.
    CompressedTensors,
    /// GPTQ: v1, v2 or planar.
    Gptq,
    /// AWQ's gemm layout.
    Awq,
    /// fp8 in blocks, as DeepSeek's, or per tensor.
    Fp8,
    /// gpt-oss's MXFP4 experts.
    Mxfp4,
    /// NVIDIA ModelOpt.
    ModelOpt,
}

impl Format {
    const QUANTIZED: [Format; 6] =
        [Format::CompressedTensors, Format::Gptq, Format::Awq, Format::Fp8, Format::Mxfp4, Format::ModelOpt];
}

impl fmt::Display for Format {
    /// The format's `quant_method`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Format::Unquantized => "unquantized",
            Format::CompressedTensors => "compressed-tensors",
            Format::Gptq => "gptq",
            Format::Awq => "awq",
            Format::Fp8 => "fp8",
            Format::Mxfp4 => "mxfp4",
            Format::ModelOpt => "modelopt",
        })
    }
}

/// What a format knows of one layer.
pub(super) struct Quantized {
    pub weights: QuantizedMatrix,
    pub input: Option<InputScheme>,
    pub fixed: StaticInput,
}

impl From<QuantizedMatrix> for Quantized {
    fn from(weights: QuantizedMatrix) -> Self {
        Quantized { weights, input: None, fixed: StaticInput::default() }
    }
}

/// A parsed quantization config.
pub(super) trait Reader: fmt::Debug + Send + Sync {
    /// Checks a layer's tensors against the config, and describes them without reading the codes.
    fn read(&self, module: &Module) -> Result<Quantized>;

    /// Layers that the config names one by one as quantized.
    fn named_layers(&self) -> Vec<&str> {
        Vec::new()
    }
}

/// A checkpoint's description of its quantization.
#[derive(Debug)]
pub(super) struct Quantization {
    pub format: Format,
    /// The file that holds the description.
    pub path: PathBuf,
    pub reader: Box<dyn Reader>,
}

impl Quantization {
    /// Reads `config.json`'s own description, or failing that a file beside it.
    pub fn find(folder: &Path, model: &Object, store: &Store) -> Result<Option<Quantization>> {
        let main = folder.join("config.json");
        let own = model.get_any::<Object>(&["quantization_config", "compression_config"]);
        let own = own.map_err(|error| error.in_file(&main))?;
        let side = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"].map(|name| folder.join(name));
        let (path, config) = match (own, side.into_iter().find(|path| is_listed(path))) {
            (Some(own), side) if own.is_set("quant_method") || side.is_none() => (main, own),
            (_, Some(side)) => (side.clone(), Object::read(&side, Checkpoint::MAX_CONFIG_BYTES)?),
            (_, None) => return Ok(None),
        };
        let (format, reader) = parse(&config, store).map_err(|error| error.in_file(&path))?;
        Ok(Some(Quantization { format, path, reader }))
    }
}

fn parse(config: &Object, store: &Store) -> Result<(Format, Box<dyn Reader>)> {
    let format = match config.word(&["quant_method"])? {
        None => infer(config, store)?,
        Some(method) => {
            let known = Format::QUANTIZED.into_iter().find(|format| format.to_string() == method.replace('_', "-"));
            known.ok_or_else(|| {
                let known = Format::QUANTIZED.map(|format| format.to_string()).join(", ");
                Error::Unsupported(format!("the quant_method {method:?} (bittile reads {known})"))
            })?
        }
    };
    let reader: Box<dyn Reader> = match format {
        Format::CompressedTensors => Box::new(compressed_tensors::Config::new(config)?),
        Format::Gptq => Box::new(gptq::Config::new(config)?),
        Format::Awq => Box::new(awq::Config::new(config)?),
        Format::Fp8 => Box::new(fp8::Config::new(config)?),
        Format::Mxfp4 => Box::new(mxfp4::Config::new(config)?),
        Format::ModelOpt => Box::new(modelopt::Config::new(config)?),
        Format::Unquantized => return Err(Error::Invalid("the key \"quant_method\" is missing".into())),
    };
    Ok((format, reader))
}

/// The format of a description that does not name it. AWQ and GPTQ share file names and keys, but only GPTQ's
/// `qweight` has as many columns as its `scales`.
fn infer(config: &Object, store: &Store) -> Result<Format> {
    if config.is_set("quantization") || config.is_set("quant_algo") {
        return Ok(Format::ModelOpt);
    }
    if config.get_any::<u32>(&["bits", "w_bit"])?.is_none() {
        return Ok(Format::Unquantized);
    }
    let columns = |name: &str| store.info(name).and_then(|info| info.shape.last().copied());
    let is_awq = store.names("").find_map(|name| {
        let stem = name.strip_suffix("qweight")?;
        Some(columns(name)? != columns(&format!("{stem}scales"))?)
    });
    Ok(if is_awq.unwrap_or(config.is_set("w_bit")) { Format::Awq } else { Format::Gptq })
}
