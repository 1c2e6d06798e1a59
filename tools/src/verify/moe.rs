//! Runs a block on seeded random input, and measures it against the f64 reference.

use bittile::{Device, Result};
use bittile_formats::{Activation, Expert, HostTensor, Layer, MoeBlock, QuantizedMatrix, Router, RouterKind};
use bittile_formats::{Routing, Scheme, reference};
use bittile_kernels::MoeOptions;
use bittile_kernels::moe::realistic_routing;

use crate::ranks::MoeParallel;
use crate::verify::{Accuracy, random_input};

/// A seeded block of `[experts, hidden, inner]` with random weights, SiLU, and a softmax router that renormalises.
pub fn random_block(scheme: Scheme, [experts, hidden, inner]: [usize; 3], top_k: usize, seed: u64) -> Result<MoeBlock> {
    let (mut rng, mut router) = (fastrand::Rng::with_seed(seed), Router::external(experts, hidden, top_k)?);
    let values: Vec<f32> = (0..experts * hidden).map(|_| (rng.f32() - 0.5) * 8.0 / (hidden as f32).sqrt()).collect();
    router.weight = HostTensor::from_f32(scheme.dtype, &[experts, hidden], &values)?;
    (router.name, router.kind) = ("gate".into(), RouterKind::SoftmaxThenTopK { renormalize: true });
    let mut layer = |name: String, n, k| {
        let mut layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, rng.u64(..))?)?;
        (layer.name, layer.input.scale) = (name, 0.02);
        Ok::<_, bittile_formats::Error>(layer)
    };
    let expert = |index| {
        let [gate, up] = ["gate", "up"].map(|role| layer(format!("experts.{index}.{role}_proj"), inner, hidden));
        Expert::new(gate?, up?, layer(format!("experts.{index}.down_proj"), hidden, inner)?)
    };
    Ok(MoeBlock::new(router, Activation::Silu, (0..experts).map(expert).collect::<Result<_, _>>()?, None)?)
}

/// The relative L2 error that rounding explains: of three layers and what passes between them, and of inner
/// activations so close to a tie that the quantizer takes the other code.
pub fn tolerance(block: &MoeBlock) -> f64 {
    let of_layer = |layer: &Layer| match layer.scheme.input {
        Some(input) if input.dtype.bits() < 8 => 5e-2,
        Some(_) => 2e-2,
        None => 3.0 * crate::verify::tolerance(&layer.scheme),
    };
    block.layers().map(of_layer).fold(0.0, f64::max)
}

/// Runs `rows` random tokens through `block`, cut as `parallel` says. The reference does its own routing. A block
/// without a router gets a random one.
pub fn verify(
    device: &Device,
    block: &MoeBlock,
    options: MoeOptions,
    parallel: MoeParallel,
    rows: usize,
    seed: u64,
) -> Result<Accuracy> {
    block.validate()?;
    let values = random_tokens(block, rows, seed)?;
    let x = HostTensor::from_f32(block.experts[0].gate.scheme.dtype, &[rows, block.hidden()], &values)?;
    let Router { kind, top_k, .. } = block.router;
    let given = (kind == RouterKind::External).then(|| realistic_routing(rows, block.router.experts(), top_k, seed));
    let (y, _) = parallel.run(device, block, options, &x, given.as_ref())?;
    let routing = given.map_or_else(|| reference::route(&block.router, &values), Ok)?;
    let expected = parallel.reference(block, &values, &routing)?;
    Ok(Accuracy { relative_l2: reference::relative_l2(&y.to_f32(), &expected), tolerance: tolerance(block) })
}

/// Random tokens, less those whose choice of experts is so close that f32 may rightly make another.
pub fn random_tokens(block: &MoeBlock, rows: usize, seed: u64) -> Result<Vec<f32>> {
    let first = block.latent.as_ref().map_or(&block.experts[0].gate, |latent| &latent.to);
    let (hidden, candidates) = (block.hidden(), 2 * rows + 8);
    if block.router.kind == RouterKind::External {
        return Ok(random_input(first, rows, seed));
    }
    let (x, noise) = (random_input(first, candidates, seed), random_input(first, candidates, !seed));
    let chosen = |nudge: f32| {
        let nudged: Vec<f32> = x.iter().zip(&noise).map(|(x, noise)| x + nudge * noise).collect();
        let Routing { top_k, mut ids, .. } = reference::route(&block.router, &nudged)?;
        ids.chunks_mut(top_k).for_each(<[i32]>::sort_unstable);
        Ok::<_, bittile_formats::Error>(ids)
    };
    let (one_way, other_way, top_k) = (chosen(3e-4)?, chosen(-3e-4)?, block.router.top_k);
    let mut order: Vec<usize> = (0..candidates).collect();
    order.sort_by_key(|row| one_way[row * top_k..][..top_k] != other_way[row * top_k..][..top_k]);
    Ok(order[..rows].iter().flat_map(|row| &x[row * hidden..][..hidden]).copied().collect())
}
