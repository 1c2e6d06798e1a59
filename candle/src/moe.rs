//! An MoE block as a module.

use std::sync::Arc;

use bittile::formats::MoeBlock;
use bittile::kernels::{DeviceRouting, MoeOptions};
use bittile::{Buffer, Stream};
use candle_core::{DType, Error, Module, Result, Tensor, bail};

use crate::backend::{Backend, Call};
use crate::input::Input;

/// A quantized MoE block, with its router. It maps `(.., H)` to `(.., H)`, and treats types as a [`Linear`](crate::Linear) does.
#[derive(Clone, Debug)]
pub struct Moe {
    backend: Backend,
    inner: Arc<bittile::kernels::Moe>,
}

impl Moe {
    /// Packs `block` for `backend`. Kernels are compiled, or taken from the cache, when a call first needs them.
    pub fn new(backend: &Backend, block: &MoeBlock) -> Result<Self> {
        Self::with_options(backend, block, MoeOptions::default())
    }

    /// As [`Moe::new`], with options.
    pub fn with_options(backend: &Backend, block: &MoeBlock, options: MoeOptions) -> Result<Self> {
        let inner = bittile::kernels::Moe::with_options(backend.device(), block, options).map_err(Error::wrap)?;
        Ok(Self { backend: backend.clone(), inner: Arc::new(inner) })
    }

    /// The block behind the module, to prepare, reload or check.
    pub fn inner(&self) -> &bittile::kernels::Moe {
        &self.inner
    }

    /// Runs the experts that the caller chose, in place of the router.
    ///
    /// `ids` is u32 or i32, and `weights` is used as given; both are `(.., top_k)`, with a row for each of `x`. An id
    /// that names no expert of this block adds nothing.
    pub fn forward_routed(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let input = self.input(x)?;
        [ids, weights].into_iter().try_for_each(|tensor| self.backend.expect_own(tensor))?;
        if !matches!(ids.dtype(), DType::U32 | DType::I32) {
            bail!("expert ids must be u32 or i32, not {}", ids.dtype().as_str());
        }
        let rows = input.matrix.dim(0)?;
        let shape = match ids.dims() {
            [outer @ .., top_k] if ids.dims() == weights.dims() && outer.iter().product::<usize>() == rows => {
                (rows, *top_k)
            }
            dims => bail!("{rows} tokens need a row each of ids and of weights, not {dims:?} and {:?}", weights.dims()),
        };
        let routing = [ids.reshape(shape)?, weights.to_dtype(DType::F32)?.reshape(shape)?];
        input.through(&self.backend, &*self.inner, &routing, self.inner.plan().hidden())
    }

    fn input<'a>(&self, x: &'a Tensor) -> Result<Input<'a>> {
        let plan = self.inner.plan();
        Input::new(&self.backend, x, plan.hidden(), [plan.dtype(), plan.out()])
    }
}

impl Module for Moe {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.input(x)?.through(&self.backend, &*self.inner, &[], self.inner.plan().hidden())
    }
}

impl Call for bittile::kernels::Moe {
    fn prepare(&self, inputs: &[bittile::Tensor], out: &bittile::Tensor) -> bittile::Result<usize> {
        self.prepare_for(&inputs[0], routing(inputs).as_ref(), out)?;
        Ok(self.workspace_bytes(out.rows()))
    }

    fn launch(
        &self,
        stream: &Stream,
        inputs: &[bittile::Tensor],
        out: &mut bittile::Tensor,
        workspace: &Buffer,
    ) -> bittile::Result<()> {
        match routing(inputs) {
            Some(routing) => self.forward_routed(stream, &inputs[0], &routing, out, workspace),
            None => self.forward(stream, &inputs[0], out, workspace),
        }
    }
}

fn routing(inputs: &[bittile::Tensor]) -> Option<DeviceRouting> {
    let [_, ids, weights] = inputs else { return None };
    Some(DeviceRouting { ids: ids.clone(), weights: weights.clone() })
}
