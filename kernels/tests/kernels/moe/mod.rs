//! MoE blocks and grouped GEMMs.

mod blocks;
mod described;
mod grouped;
mod offsets;
mod range;
mod reload;
mod routing;
mod work;

use bittile_formats::{Expert, HostTensor, Layer, MoeBlock, PlainExpert, QuantizedMatrix, Routing, reference};
use bittile_kernels::{DeviceRouting, Moe};
use bittile_runtime::{Buffer, Result, Stream, Tensor};
use bittile_tools::verify::moe::{self, random_block};
use bittile_tools::verify::random_input;

use crate::common::*;

/// `[experts, hidden, inner]`.
fn block(text: &str, sizes: [usize; 3], top_k: usize, seed: u64) -> MoeBlock {
    random_block(scheme(text), sizes, top_k, seed).unwrap()
}

fn tokens(block: &MoeBlock, count: usize, seed: u64) -> Vec<f32> {
    random_input(&block.experts[0].gate, count, seed)
}

fn layers(expert: &mut Expert) -> [&mut Layer; 3] {
    [&mut expert.gate, &mut expert.up, &mut expert.down]
}

/// Changes every layer. `change` also gets a seed of the expert's, and whether the layer is the up projection.
fn with_layers(mut block: MoeBlock, change: impl Fn(Layer, u64, bool) -> Layer) -> MoeBlock {
    for (seed, expert) in (0..).zip(block.experts.iter_mut().chain(&mut block.shared)) {
        for (index, layer) in layers(expert).into_iter().enumerate() {
            *layer = change(layer.clone(), seed, index == 1);
        }
    }
    block
}

/// Adds a shared expert that is not quantized.
fn with_plain_shared(mut block: MoeBlock, inner: usize, seed: u64) -> MoeBlock {
    let (hidden, dtype, mut rng) = (block.hidden(), block.experts[0].gate.scheme.dtype, fastrand::Rng::with_seed(seed));
    let weights = [[inner, hidden], [inner, hidden], [hidden, inner]].map(|shape| {
        let values: Vec<f32> = (0..inner * hidden).map(|_| (rng.f32() - 0.5) / 2.0).collect();
        HostTensor::from_f32(dtype, &shape, &values).unwrap()
    });
    block.plain_shared = Some(PlainExpert::new("shared_experts", weights).unwrap());
    block
}

/// The layer's codes and scales, with its columns dealt to the groups at random.
fn act_order(mut layer: Layer, seed: u64) -> Layer {
    let (old, n, k) = (&layer.weights, layer.weights.rows(), layer.weights.cols());
    let mut groups: Vec<i32> = (0..k).map(|col| old.column_groups().of(col) as i32).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut groups);
    let builder = QuantizedMatrix::builder(old.scheme(), n, k).codes(old.codes(0..n).unwrap()).group_index(groups);
    let zeros = old.zeros(0..n).unwrap().unwrap_or_default();
    layer.weights = builder.scales(old.scales(0..n).unwrap()).zeros(zeros).build().unwrap();
    layer
}

/// Runs `x` with the output and the workspace poisoned, and with `routing` in place of the router's if there is one.
fn run(moe: &Moe, x: &[f32], routing: Option<&Routing>) -> Result<Vec<f32>> {
    let (device, plan) = (moe.device(), moe.plan());
    let (stream, shape) = (Stream::new(device)?, [x.len() / plan.hidden(), plan.hidden()]);
    let (x, mut out) = (Tensor::from_f32(device, plan.dtype(), shape, x)?, Tensor::new(device, plan.out(), shape)?);
    let routing = routing.map(|routing| DeviceRouting::from_host(device, routing)).transpose()?;
    moe.prepare_for(&x, routing.as_ref(), &out)?;
    let workspace = Buffer::new(device, moe.workspace_bytes(shape[0]))?;
    [out.buffer(), &workspace].into_iter().try_for_each(|buffer| buffer.poison(&stream))?;
    match &routing {
        Some(routing) => moe.forward_routed(&stream, &x, routing, &mut out, &workspace)?,
        None => moe.forward(&stream, &x, &mut out, &workspace)?,
    }
    out.to_f32(&stream)
}

/// Why `moe` does not compute `block` for `x` and `routing`, if it does not.
fn fault(moe: &Moe, block: &MoeBlock, x: &[f32], routing: &Routing) -> Option<String> {
    let expected = reference::moe(block, x, routing).unwrap();
    let why = match run(moe, x, Some(routing)).map(|y| reference::relative_l2(&y, &expected)) {
        Ok(error) if error <= moe::tolerance(block) => return None,
        Ok(error) => format!("the error is {error:.2e}"),
        Err(error) => error.to_string(),
    };
    let (expert, count) = (&block.experts[0], x.len() / block.hidden());
    let sizes = [block.router.experts(), block.hidden(), expert.inner(), routing.top_k, count];
    Some(format!("{} {} E, H, I, k, M = {sizes:?}: {why}", moe.device(), expert.gate.scheme))
}

#[track_caller]
fn assert_computes(moe: &Moe, block: &MoeBlock, x: &[f32], routing: &Routing) {
    assert_no_faults(fault(moe, block, x, routing));
}
