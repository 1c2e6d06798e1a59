//! Turns a checkpoint's tensors into modules. This is all that an engine needs to know of bittile.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bittile::formats::{Checkpoint, DType, Format, Layer, QuantizedMatrix, Scheme};
use bittile_candle::{Backend, to_candle};
use candle_core::{Device, Module, Tensor};

use crate::gguf;

pub(crate) type Projection = Box<dyn Module>;

/// A row for each token. Quantized rows stay in the mapped file, and are decoded as they are needed.
pub(crate) enum Embedding {
    Plain(Tensor),
    Quantized(Box<QuantizedMatrix>, Device),
}

impl Embedding {
    pub fn tokens(&self) -> Result<usize> {
        Ok(match self {
            Self::Plain(table) => table.dim(0)?,
            Self::Quantized(table, _) => table.rows(),
        })
    }

    pub fn device(&self) -> &Device {
        match self {
            Self::Plain(table) => table.device(),
            Self::Quantized(_, device) => device,
        }
    }

    /// In f32.
    pub fn look_up(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(match self {
            Self::Plain(table) => {
                table.index_select(&Tensor::new(tokens, table.device())?, 0)?.to_dtype(candle_core::DType::F32)?
            }
            Self::Quantized(table, device) => {
                let rows = tokens.iter().map(|&token| table.dequantize_rows(token as usize..token as usize + 1));
                Tensor::from_vec(rows.collect::<Result<Vec<_>, _>>()?.concat(), (tokens.len(), table.cols()), device)?
            }
        })
    }
}

/// A checkpoint on its way to a device.
pub struct Weights {
    checkpoint: Checkpoint,
    backend: Backend,
    quantized: HashSet<String>,
    tensors: HashSet<String>,
    scheme: Option<Scheme>,
    dtype: Option<DType>,
}

impl Weights {
    /// Opens the checkpoint at `path`.
    pub fn open(path: &Path, backend: &Backend) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let [quantized, tensors] = [checkpoint.layer_names(), checkpoint.tensor_names()].map(HashSet::from_iter);
        Ok(Self { checkpoint, backend: backend.clone(), quantized, tensors, scheme: None, dtype: None })
    }

    /// The folder that holds it.
    pub fn folder(&self) -> &Path {
        self.checkpoint.folder()
    }

    /// Whether it has quantized layers of its own.
    pub fn is_quantized(&self) -> bool {
        !self.quantized.is_empty()
    }

    /// Rounds every projection but the last to `scheme` while loading.
    pub fn quantize(&mut self, scheme: Scheme) -> Result<()> {
        ensure!(!self.is_quantized(), "{} is quantized already; leave out --scheme", self.folder().display());
        let needs_calibration = scheme.input.is_some_and(|input| !input.dynamic);
        ensure!(!needs_calibration, "{scheme} has static input scales, which need calibration; use a dynamic scheme");
        self.scheme = Some(scheme);
        Ok(())
    }

    /// Runs the quantized layers in `dtype`, whatever the checkpoint or the scheme says.
    pub fn set_dtype(&mut self, dtype: DType) {
        self.dtype = Some(dtype);
    }

    pub(crate) fn device(&self) -> &Device {
        self.backend.candle()
    }

    /// The checkpoint, if it is a GGUF file.
    pub(crate) fn gguf(&self) -> Option<&Checkpoint> {
        Some(&self.checkpoint).filter(|checkpoint| checkpoint.format() == Format::Gguf)
    }

    /// The checkpoint's own name for a module. The model asks for each by its name in transformers.
    fn stored(&self, module: &str) -> String {
        self.gguf().map_or(module.to_owned(), |_| gguf::name(module))
    }

    pub(crate) fn has(&self, module: &str) -> bool {
        let module = &self.stored(module);
        self.quantized.contains(module) || self.tensors.contains(&format!("{module}.weight"))
    }

    /// The weight of a module that is not quantized, in its stored type.
    pub(crate) fn plain(&self, module: &str) -> Result<Tensor> {
        let module = &self.stored(module);
        ensure!(!self.quantized.contains(module), "{module} is quantized, and only matrices may be");
        self.tensor(&format!("{module}.weight"))
    }

    pub(crate) fn embedding(&self, module: &str) -> Result<Embedding> {
        let name = &self.stored(module);
        if !self.quantized.contains(name) {
            return Ok(Embedding::Plain(self.plain(module)?));
        }
        let layer = self.checkpoint.layer(name)?;
        let is_rotated = layer.input_rotation.is_some() || layer.output_rotation.is_some();
        ensure!(!is_rotated, "{name} is rotated at run time, which is not built here");
        Ok(Embedding::Quantized(Box::new(layer.weights), self.device().clone()))
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        to_candle(&self.checkpoint.tensor(name)?, self.device()).with_context(|| format!("tensor {name}"))
    }

    /// A linear layer: through bittile if it is quantized or becomes so, and else through candle.
    pub(crate) fn projection(&self, module: &str) -> Result<Projection> {
        let name = &self.stored(module);
        let load = || -> Result<Projection> {
            let bias = Some(format!("{name}.bias")).filter(|bias| self.tensors.contains(bias));
            let layer = match self.scheme {
                _ if self.quantized.contains(name) => self.checkpoint.layer(name)?,
                Some(scheme) if module != "lm_head" => self.round(name, scheme, bias)?,
                _ => return dense(&self.plain(module)?, bias.map(|bias| self.tensor(&bias)).transpose()?),
            };
            let dtype = self.dtype.unwrap_or(layer.scheme.dtype);
            Ok(Box::new(bittile_candle::Linear::new(&self.backend, &layer.with_types(dtype, dtype)?)?))
        };
        load().with_context(|| format!("layer {name}"))
    }

    fn round(&self, name: &str, scheme: Scheme, bias: Option<String>) -> Result<Layer> {
        let weight = self.checkpoint.tensor(&format!("{name}.weight"))?;
        let &[n, k] = weight.shape() else { bail!("its weight is {:?}, not a matrix", weight.shape()) };
        let layer = Layer::new(scheme, QuantizedMatrix::quantize(scheme.weights, n, k, &weight.to_f32())?)?;
        match bias {
            Some(bias) => Ok(layer.with_bias(self.checkpoint.tensor(&bias)?.to_f32())?),
            None => Ok(layer),
        }
    }
}

pub(crate) fn dense(weight: &Tensor, bias: Option<Tensor>) -> Result<Projection> {
    let wide = |tensor: &Tensor| tensor.to_dtype(candle_core::DType::F32);
    Ok(Box::new(candle_nn::Linear::new(wide(weight)?, bias.as_ref().map(wide).transpose()?)))
}
