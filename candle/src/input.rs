//! Between the axes and types of candle's tensors and the matrices that a layer takes.

use candle_core::{DType, Result, Tensor, bail};

use crate::backend::{Backend, Call, candle_type};

/// A module's input as a matrix of the model's type.
pub(crate) struct Input<'a> {
    pub matrix: Tensor,
    /// The axes that became its rows.
    outer: &'a [usize],
    out: bittile::DType,
}

impl<'a> Input<'a> {
    pub fn new(backend: &Backend, x: &'a Tensor, cols: usize, [model, out]: [bittile::DType; 2]) -> Result<Self> {
        backend.expect_own(x)?;
        let Some(outer) = x.dims().strip_suffix(&[cols]) else {
            bail!("the input's last axis must be {cols}, but its shape is {:?}", x.dims())
        };
        let (given, dtype) = (x.dtype(), candle_type(model)?);
        if given != dtype && given != DType::F32 {
            bail!("the input is {}, but the layer takes {model} or f32; `with_types` changes that", given.as_str());
        }
        let matrix = x.detach().to_dtype(dtype)?.reshape((outer.iter().product::<usize>(), cols))?;
        Ok(Self { matrix, outer, out: if given == DType::F32 { bittile::DType::F32 } else { out } })
    }

    /// The output of `call`, `cols` wide, with the input's outer axes.
    pub fn through(self, backend: &Backend, call: &dyn Call, others: &[Tensor], cols: usize) -> Result<Tensor> {
        let shape = [self.matrix.dim(0)?, cols];
        let out = backend.run(call, &[&[self.matrix], others].concat(), self.out, shape)?;
        out.reshape([self.outer, &[cols]].concat())
    }
}
