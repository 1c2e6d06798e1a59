//! The checks of MoE blocks and grouped GEMMs.

use bittile::{Buffer, Result, Stream, Tensor, Tiling};
use bittile_formats::{
    Activation, DType, Expert, HostTensor, Latent, Layer, MoeBlock, Norm, Parameter, PlainExpert, RouterKind, Score,
    Scoring, reference,
};
use bittile_kernels::{GroupedLinear, Grouping, MoeOptions};

use super::{Check, random_layer};
use crate::ranks::MoeParallel;
use crate::verify::moe::random_block;
use crate::verify::moe::verify;
use crate::verify::{Accuracy, random_input};

/// Each sort, router rule, kind of staging, schedule and grouping.
pub(super) fn checks() -> Vec<Check> {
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
        block_check("Q4_K", 5, plain, |_| {}),
        block_check("w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16", 40, plain, |_| {}),
        block_check("w=int4:g100,a=int8:tensor,dtype=f16", 5, plain, |_| {}),
        block_check(int4, 6, plain.tilings(split, split), |_| {}),
        block_check(int4, 90, plain.tilings(streamed, streamed), |_| {}),
        described_check("w=e4m3:tensor,a=e4m3:tensor:static,dtype=f16", 2, "a plain shared expert", plain_shared),
        described_check("w=int8:channel,a=int8:token,dtype=f16", 7, "norms and weighed inputs", normed),
        described_check(int4, 30, "ungated and unquantized experts in a latent space", latent),
        described_check(int4, 1030, "a counting sort", |block| {
            random_block(block.experts[0].up.scheme, [6, 64, 64], 4, 1).map(|small| *block = small)
        }),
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

fn described_check(scheme: &'static str, tokens: usize, parts: &str, adapt: fn(&mut MoeBlock) -> Result<()>) -> Check {
    Check::new("moe", format!("{scheme}, {tokens} tokens, {parts}"), move |device| {
        let mut block = random_block(scheme.parse()?, [6, 256, 256], 2, 1)?;
        adapt(&mut block)?;
        verify(device, &block, MoeOptions::default(), MoeParallel::default(), tokens, 2)
    })
}

/// `len` values around `middle`.
fn vector(len: usize, middle: f32) -> Result<Parameter> {
    let values: Vec<f32> = (0..len).map(|at| middle + (at as f32).sin() / 8.0).collect();
    Ok(Parameter::new("", HostTensor::from_f32(DType::F32, &[len], &values)?))
}

fn plain_shared(block: &mut MoeBlock) -> Result<()> {
    let Expert { gate, up, down, .. } = &block.experts[0];
    let [gate, up, down] = [gate, up, down].map(|layer| layer.weights_as(DType::F16));
    block.plain_shared = Some(PlainExpert::new("shared", [gate?, up?, down?])?);
    block.shared_gate = Some(vector(block.hidden(), 0.0)?);
    block.router.kind = RouterKind::Scored(Scoring::new(Score::SqrtSoftplus, true));
    block.activation = Activation::ClampedSilu { limit: 1.0 };
    block.experts.iter_mut().step_by(2).for_each(|own| (own.gate.input.scale, own.up.input.scale) = (0.03, 0.03));
    Ok(())
}

fn normed(block: &mut MoeBlock) -> Result<()> {
    let norm = Norm::new(vector(block.hidden(), 1.0)?, 1e-6);
    (block.input_norm, block.router.norm, block.weights_input) = (Some(norm.clone()), Some(norm), true);
    block.router.expert_scales = Some(vector(block.router.experts(), 1.0)?);
    Ok(())
}

fn latent(block: &mut MoeBlock) -> Result<()> {
    let plain = |layer: &Layer| Layer::unquantized(&layer.weights_as(DType::F16)?, DType::F16);
    block.latent = Some(Latent::new(block.experts[0].gate.clone(), plain(&block.experts[1].gate)?));
    for expert in &mut block.experts {
        *expert = Expert::ungated(expert.up.clone(), expert.down.clone())?;
    }
    block.experts[0] = Expert::ungated(plain(&block.experts[0].up)?, plain(&block.experts[0].down)?)?;
    (block.activation, block.router.kind, block.router.jitter) = (Activation::Relu2, RouterKind::SparseMixer, 0.1);
    Ok(())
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
