//! Turns a checkpoint's tensors into modules. This is all that an engine needs to know of bittile.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bittile::formats::{Checkpoint, DType, Layer, QuantizedMatrix, Scheme};
use bittile_candle::{Backend, to_candle};
use candle_core::{Module, Tensor};

pub(crate) type Projection = Box<dyn Module>;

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

    pub(crate) fn device(&self) -> &candle_core::Device {
        self.backend.candle()
    }

    pub(crate) fn has(&self, module: &str) -> bool {
        self.quantized.contains(module) || self.tensors.contains(&format!("{module}.weight"))
    }

    /// The weight of a module that is not quantized, in its stored type.
    pub(crate) fn plain(&self, module: &str) -> Result<Tensor> {
        ensure!(!self.quantized.contains(module), "{module} is quantized, and only projections may be");
        self.tensor(&format!("{module}.weight"))
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        to_candle(&self.checkpoint.tensor(name)?, self.device()).with_context(|| format!("tensor {name}"))
    }

    /// A linear layer: through bittile if it is quantized or becomes so, and else through candle.
    pub(crate) fn projection(&self, name: &str) -> Result<Projection> {
        let load = || -> Result<Projection> {
            let bias = Some(format!("{name}.bias")).filter(|bias| self.tensors.contains(bias));
            let layer = match self.scheme {
                _ if self.quantized.contains(name) => self.checkpoint.layer(name)?,
                Some(scheme) if name != "lm_head" => self.round(name, scheme, bias)?,
                _ => return dense(&self.plain(name)?, bias.map(|bias| self.tensor(&bias)).transpose()?),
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
