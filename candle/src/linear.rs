//! A linear layer as a module.

use std::sync::Arc;

use bittile::formats::Layer;
use bittile::{Buffer, LinearOptions, Stream};
use candle_core::{Error, Module, Result, Tensor};

use crate::backend::{Backend, Call};
use crate::input::Input;

/// A quantized linear layer. It maps `(.., K)` to `(.., N)`, and has no gradient. Clones share its weights.
///
/// An input of the model's type gives the scheme's output type. An f32 input is rounded to the model's type, and gives
/// f32.
#[derive(Clone, Debug)]
pub struct Linear {
    backend: Backend,
    inner: Arc<bittile::Linear>,
}

impl Linear {
    /// Packs `layer` for `backend`. Kernels are compiled, or taken from the cache, when a call first needs them.
    pub fn new(backend: &Backend, layer: &Layer) -> Result<Self> {
        Self::with_options(backend, layer, LinearOptions::default())
    }

    /// As [`Linear::new`], with options.
    pub fn with_options(backend: &Backend, layer: &Layer, options: LinearOptions) -> Result<Self> {
        let inner = bittile::Linear::with_options(backend.device(), layer, options).map_err(Error::wrap)?;
        Ok(Self { backend: backend.clone(), inner: Arc::new(inner) })
    }

    /// The layer behind the module, to prepare, reload or check.
    pub fn inner(&self) -> &bittile::Linear {
        &self.inner
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (scheme, [n, k]) = (self.inner.plan().arithmetic().scheme, self.inner.plan().shape());
        let input = Input::new(&self.backend, x, k, [scheme.dtype, scheme.out])?;
        input.through(&self.backend, &*self.inner, &[], n)
    }
}

impl Call for bittile::Linear {
    fn prepare(&self, inputs: &[bittile::Tensor], out: &bittile::Tensor) -> bittile::Result<usize> {
        self.prepare_for(&inputs[0], out)?;
        Ok(self.workspace_bytes(out.rows()))
    }

    fn launch(
        &self,
        stream: &Stream,
        inputs: &[bittile::Tensor],
        out: &mut bittile::Tensor,
        workspace: &Buffer,
    ) -> bittile::Result<()> {
        self.forward(stream, &inputs[0], out, workspace)
    }
}
