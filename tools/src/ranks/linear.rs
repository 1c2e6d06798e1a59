//! Runs the shards of a layer in turn on one device, to show what tensor parallelism would compute.

use std::ops::{AddAssign, Range};

use bittile::{Device, Result, Stream, Tensor};
use bittile_formats::{DType, HostTensor, Layer, Rank, Split, reference};
use bittile_kernels::{Linear, LinearOptions};

use crate::invalid;

/// A cut of a layer across ranks. An engine gives each rank a `Linear` of its `Layer::shard`, and does the
/// communication itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorParallel {
    /// How many ranks there are.
    pub ranks: usize,
    /// The axis of the cut.
    pub split: Split,
}

impl Default for TensorParallel {
    /// One rank, which holds the whole layer.
    fn default() -> Self {
        Self::new(1, Split::N)
    }
}

impl TensorParallel {
    /// A cut along `split` into `ranks` parts.
    pub fn new(ranks: usize, split: Split) -> Self {
        Self { ranks, split }
    }

    /// The layer's output for the M x K matrix `x`, which is cast to the model's type. Shards along N are joined;
    /// those along K are summed in f32, in the order of their ranks, and narrowed once.
    pub fn run(&self, device: &Device, layer: &Layer, options: LinearOptions, x: &HostTensor) -> Result<HostTensor> {
        let (n, k, scheme) = (layer.weights.rows(), layer.weights.cols(), layer.scheme);
        let m = match *x.shape() {
            [m, cols] if cols == k => m,
            ref shape => return Err(invalid(format!("the input's shape is {shape:?}, but the layer takes M x {k}"))),
        };
        let (stream, x) = (Stream::new(device)?, x.to_f32());
        let out = if self.split == Split::K && self.ranks > 1 { DType::F32 } else { scheme.out };
        let y = self.combine(layer, m, |shard, inputs| {
            let linear = Linear::with_options(device, &shard.with_types(scheme.dtype, out)?, options)?;
            let x = Tensor::from_f32(device, scheme.dtype, [m, inputs.len()], &columns(&x, k, inputs))?;
            linear.run(&stream, &x)?.to_f32(&stream)
        })?;
        Ok(HostTensor::from_f32(scheme.out, &[m, n], &y)?)
    }

    /// What [`run`](Self::run) should give, in f64. Each rank quantizes the columns of `x` that it sees.
    pub fn reference(&self, layer: &Layer, x: &[f32]) -> Result<Vec<f64>> {
        let k = layer.weights.cols();
        if !x.len().is_multiple_of(k) {
            return Err(invalid(format!("an input of {} values is not whole rows of {k}", x.len())));
        }
        self.combine(layer, x.len() / k, |shard, inputs| Ok(reference::linear(&shard, &columns(x, k, inputs))?))
    }

    /// Puts together the outputs that `run` gives for each shard and its columns of the input.
    fn combine<T: Copy + Default + AddAssign>(
        &self,
        layer: &Layer,
        m: usize,
        run: impl Fn(Layer, Range<usize>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let (n, k) = (layer.weights.rows(), layer.weights.cols());
        let mut y = vec![T::default(); m * n];
        for index in 0..self.ranks.max(1) {
            let rank = Rank { index, count: self.ranks };
            let range = layer.shard_range(self.split, rank)?;
            let (outputs, inputs) = if self.split == Split::N { (range, 0..k) } else { (0..n, range) };
            let part = run(layer.shard(self.split, rank)?, inputs)?;
            for (row, part) in y.chunks_mut(n).zip(part.chunks(outputs.len())) {
                if self.split == Split::N || index == 0 {
                    row[outputs.clone()].copy_from_slice(part);
                } else {
                    row.iter_mut().zip(part).for_each(|(sum, &part)| *sum += part);
                }
            }
        }
        Ok(y)
    }
}

/// Some columns of rows of `k`, packed together as a rank would hold them.
fn columns(x: &[f32], k: usize, wanted: Range<usize>) -> Vec<f32> {
    x.chunks(k).flat_map(|row| &row[wanted.clone()]).copied().collect()
}
