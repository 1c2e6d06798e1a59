//! Runs a block on seeded random input, and measures it against the f64 reference. Also its part of the self-test.

use bittile::{Buffer, Device, Result, Stream, Tensor, Tiling};
use bittile_formats::{Activation, DType, Expert, HostTensor, Layer, MoeBlock, QuantizedMatrix, Router, RouterKind};
use bittile_formats::{Routing, Scheme, reference};

use super::plan::projections;
use super::{GroupedLinear, Grouping, MoeOptions, MoeParallel};
use crate::selftest::{Check, random_layer};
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
    block.experts.iter().chain(&block.shared).flat_map(projections).map(of_layer).fold(0.0, f64::max)
}

/// Runs `rows` random tokens through `block`, cut as `parallel` says. The reference does its own routing.
pub fn verify(
    device: &Device,
    block: &MoeBlock,
    options: MoeOptions,
    parallel: MoeParallel,
    rows: usize,
    seed: u64,
) -> Result<Accuracy> {
    block.validate()?;
    let values = decisive_input(block, rows, seed)?;
    let x = HostTensor::from_f32(block.experts[0].gate.scheme.dtype, &[rows, block.hidden()], &values)?;
    let (y, _) = parallel.run(device, block, options, &x, None)?;
    let expected = parallel.reference(block, &values, &reference::route(&block.router, &values)?)?;
    Ok(Accuracy { relative_l2: reference::relative_l2(&y.to_f32(), &expected), tolerance: tolerance(block) })
}

/// Random tokens, less those whose choice of experts is so close that f32 may rightly make another.
fn decisive_input(block: &MoeBlock, rows: usize, seed: u64) -> Result<Vec<f32>> {
    let (gate, hidden, candidates) = (&block.experts[0].gate, block.hidden(), 2 * rows + 8);
    let (x, noise) = (random_input(gate, candidates, seed), random_input(gate, candidates, !seed));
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

/// Each sort, router rule, kind of staging, schedule and grouping.
pub(crate) fn checks() -> Vec<Check> {
    let (plain, int4) = (MoeOptions::default(), "w=int4:g64,a=f16");
    let (split, streamed) = (Tiling::new(8, 64, 64).split(2), Tiling::new(64, 64, 64).persistent(5));
    let deepseek: fn(&mut MoeBlock) = |block| {
        block.router.kind = RouterKind::GroupedSigmoid { groups: 2, kept_groups: 1, renormalize: true };
        block.shared = block.experts.last().cloned();
    };
    let gpt_oss: fn(&mut MoeBlock) = |block| {
        block.router.kind = RouterKind::TopKThenSoftmax;
        block.activation = Activation::ClampedSwiglu { limit: 1.0, alpha: 1.702 };
    };
    vec![
        block_check(int4, 3, plain, |_| {}),
        block_check(int4, 200, plain, |_| {}),
        block_check("w=int3:g32:zp,a=f16", 20, plain, deepseek),
        block_check("MXFP4A16", 5, plain, gpt_oss),
        block_check("w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16", 40, plain, |_| {}),
        block_check("w=int4:g100,a=int8:tensor,dtype=f16", 5, plain, |_| {}),
        block_check(int4, 6, plain.tilings(split, split), |_| {}),
        block_check(int4, 90, plain.tilings(streamed, streamed), |_| {}),
        grouped_check(false),
        grouped_check(true),
    ]
}

fn block_check(scheme: &'static str, tokens: usize, options: MoeOptions, adapt: fn(&mut MoeBlock)) -> Check {
    let tiling = options.tilings.map(|[t, _]| format!(", {t}")).unwrap_or_default();
    Check::new("moe", format!("{scheme}, {tokens} tokens{tiling}"), move |device| {
        let mut block = random_block(scheme.parse()?, [6, 256, 256], 2, 1)?;
        adapt(&mut block);
        verify(device, &block, options, MoeParallel::default(), tokens, 2)
    })
}

/// Three experts that use all of their 20 rows each.
fn grouped_check(masked: bool) -> Check {
    let (name, [rows, n, k]) = (if masked { "masked" } else { "contiguous" }, [20, 80, 256]);
    Check::new("moe", format!("W4A16, {name} grouped GEMM"), move |device| {
        let experts = (0..3).map(|seed| random_layer("W4A16".parse()?, [n, k], seed)).collect::<Result<Vec<_>>>()?;
        let (grouped, values) = (GroupedLinear::new(device, &experts)?, random_input(&experts[0], 3 * rows, 1));
        let bounds: &[i32] = if masked { &[20; 3] } else { &[0, 20, 40, 60] };
        let bounds = &Tensor::from_host(device, &HostTensor::from_i32(&[1, bounds.len()], bounds)?)?;
        let grouping = if masked {
            Grouping::Masked { counts: bounds, expected_rows: 60 }
        } else {
            Grouping::Contiguous { offsets: bounds }
        };
        let x = Tensor::from_f32(device, DType::F16, [3 * rows, k], &values)?;
        let (stream, mut out) = (Stream::new(device)?, Tensor::new(device, DType::F16, [3 * rows, n])?);
        grouped.prepare_for(&x, grouping, &out)?;
        out.buffer().poison(&stream)?;
        grouped.forward(&stream, &x, grouping, &mut out, &Buffer::new(device, grouped.workspace_bytes(3 * rows))?)?;
        let expected = experts.iter().zip(values.chunks(rows * k)).map(|(layer, x)| reference::linear(layer, x));
        Ok(Accuracy::of(&experts[0].scheme, &out.to_f32(&stream)?, &expected.collect::<Result<Vec<_>, _>>()?.concat()))
    })
}
