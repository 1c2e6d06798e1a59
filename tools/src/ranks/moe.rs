//! Runs the shards of a block in turn on one device, to show what expert or tensor parallelism would compute.

use bittile::{Device, Result, Stream, Tensor};
use bittile_formats::{DType, HostTensor, MoeBlock, Rank, Routing, reference};
use bittile_kernels::{DeviceRouting, Moe, MoeOptions};

use crate::invalid;

/// What ranks share out. Either way each sees all tokens, and their outputs add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoeSplit {
    /// Each rank holds some experts whole: `MoeBlock::shard_experts`.
    Experts,
    /// Each holds part of every expert, with gate and up cut along N and down along K: `MoeBlock::shard_inner`.
    Inner,
}

/// A cut of a block across ranks. An engine gives each rank a [`Moe`] of its shard, and does the communication itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MoeParallel {
    /// How many ranks there are.
    pub ranks: usize,
    /// What they share out.
    pub split: MoeSplit,
}

impl Default for MoeParallel {
    /// One rank, which holds the whole block.
    fn default() -> Self {
        Self::new(1, MoeSplit::Experts)
    }
}

impl MoeParallel {
    /// A cut into `ranks` parts.
    pub fn new(ranks: usize, split: MoeSplit) -> Self {
        Self { ranks, split }
    }

    /// The part of `block` that each rank holds.
    pub fn shards(&self, block: &MoeBlock) -> Result<Vec<MoeBlock>> {
        let shard = |index| match (self.split, Rank { index, count: self.ranks }) {
            _ if self.ranks == 1 => block.validate().map(|()| block.clone()),
            (MoeSplit::Experts, rank) => block.shard_experts(rank),
            (MoeSplit::Inner, rank) => block.shard_inner(rank),
        };
        Ok((0..self.ranks.max(1)).map(shard).collect::<Result<_, _>>()?)
    }

    /// The block's output for the M x H matrix `x`, which is cast to the model's type, and the routing behind it: the
    /// router's, unless there is a `routing`. The ranks' outputs are summed in f32, in order, and narrowed once.
    pub fn run(
        &self,
        device: &Device,
        block: &MoeBlock,
        options: MoeOptions,
        x: &HostTensor,
        routing: Option<&Routing>,
    ) -> Result<(HostTensor, Routing)> {
        let (shards, hidden) = (self.shards(block)?, block.hidden());
        let (dtype, out) = (block.experts[0].gate.scheme.dtype, block.experts[0].down.scheme.out);
        if !matches!(x.shape(), &[_, cols] if cols == hidden) {
            return Err(invalid(format!("the input's shape is {:?}, but the block takes M x {hidden}", x.shape())));
        }
        let (stream, input) = (Stream::new(device)?, Tensor::from_host(device, &x.cast(dtype))?);
        let mut routing = routing.map(|routing| DeviceRouting::from_host(device, routing)).transpose()?;
        let mut sum = vec![0.0; x.len()];
        for shard in shards {
            let shard = shard.with_types(dtype, if self.ranks > 1 { DType::F32 } else { out })?;
            let (part, used) = Moe::with_options(device, &shard, options)?.run(&stream, &input, routing.as_ref())?;
            sum.iter_mut().zip(part.to_f32(&stream)?).for_each(|(sum, part)| *sum += part);
            routing = Some(used);
        }
        let routing = routing.expect("there is at least one rank").to_host(&stream)?;
        Ok((HostTensor::from_f32(out, x.shape(), &sum)?, routing))
    }

    /// What [`run`](Self::run) should give for `routing`, in f64. Each rank quantizes the inner columns that it has.
    pub fn reference(&self, block: &MoeBlock, x: &[f32], routing: &Routing) -> Result<Vec<f64>> {
        let mut sum = vec![0.0; x.len()];
        for shard in self.shards(block)? {
            sum.iter_mut().zip(reference::moe(&shard, x, routing)?).for_each(|(sum, part)| *sum += part);
        }
        Ok(sum)
    }
}
