//! A short run of every kernel family on one device, against the f64 reference.

mod clusters;
mod fused;
mod moe;
pub mod stress;
mod tensor_memory;

use std::fmt;

use bittile::{Buffer, Device, Error, Result, Stream, Tensor, Tiling};
use bittile_formats::{Code, DType, HostTensor, Layer, QuantizedMatrix, Scheme, StaticInput, reference};
use bittile_kernels::{CheckpointLayout, CheckpointTensors, Linear, LinearOptions};
use serde::Serialize;

use crate::verify::{self, Accuracy};

/// How one check ended.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// The result was right.
    Passed(Accuracy),
    /// The result was wrong.
    Wrong(Accuracy),
    /// The planner has no plan for this GPU, and said so.
    Refused {
        /// Why.
        reason: String,
    },
    /// Compiling or running failed.
    Failed {
        /// Why.
        reason: String,
    },
}

impl Outcome {
    /// Whether this shows a fault. A refusal does not.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Wrong(_) | Self::Failed { .. })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed(found) => write!(f, "ok, error {:.2e}", found.relative_l2),
            Self::Wrong(found) => write!(f, "WRONG, error {:.2e} is above {:.0e}", found.relative_l2, found.tolerance),
            Self::Refused { reason } => write!(f, "refused: {reason}"),
            Self::Failed { reason } => write!(f, "FAILED: {reason}"),
        }
    }
}

impl From<Result<Accuracy>> for Outcome {
    fn from(result: Result<Accuracy>) -> Self {
        match result {
            Ok(accuracy) if accuracy.passed() => Self::Passed(accuracy),
            Ok(accuracy) => Self::Wrong(accuracy),
            Err(Error::Refused(reason)) => Self::Refused { reason: reason.to_string() },
            Err(error) => Self::Failed { reason: error.to_string() },
        }
    }
}

type Body = Box<dyn Fn(&Device) -> Result<Accuracy> + Send + Sync>;

/// One check, not yet run.
pub struct Check {
    family: &'static str,
    name: String,
    body: Body,
    /// The first architecture that has what it is about.
    least_sm: u32,
}

impl Check {
    fn new(
        family: &'static str,
        name: String,
        body: impl Fn(&Device) -> Result<Accuracy> + Send + Sync + 'static,
    ) -> Self {
        Self { family, name, body: Box::new(body), least_sm: 0 }
    }

    /// The kernels or the schedule that it is about.
    pub fn family(&self) -> &'static str {
        self.family
    }

    /// Its scheme and shape.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Compiles and runs it.
    pub fn run(&self, device: &Device) -> Outcome {
        if device.info().sm() < self.least_sm {
            return Outcome::Refused { reason: format!("it needs sm_{} or later", self.least_sm) };
        }
        (self.body)(device).into()
    }
}

/// Schemes whose decoders differ. Each runs with few rows and with many, which take different instructions.
const WEIGHT_ONLY: &[&str] = &[
    "w=int4:g128,a=f16",
    "w=int4:g64:zp,a=bf16",
    "w=int3:g32:zp,a=f16",
    "w=int2:g64,a=f16",
    "w=int6:channel,a=f16",
    "w=int8:g128,a=bf16",
    "w=e4m3:channel,a=f16",
    "MXFP4A16",
    "NVFP4A16",
    "w=e2m1:g16:e4m3:global,a=f16",
    "NF4",
    "w=int4:g64:offset,a=bf16",
    "Q2_K",
    "Q4_K",
    "Q6_K,a=bf16",
    "IQ4_XS",
];

/// Every operand type and every rounding rule.
const QUANTIZED_INPUTS: &[&str] = &[
    "w=int8:channel,a=int8:token:vllm,dtype=f16",
    "w=int8:tensor,a=int8:tensor:static:zp,dtype=f16",
    "w=int4:g128,a=int8:tensor,dtype=f16",
    "w=int4:g128,a=int4:token:zp,dtype=f16",
    "w=int8:channel,a=int8:token:zp,dtype=f16",
    "W4AFP8",
    "MXFP4XFP8",
    "w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm,dtype=f16",
    UE8M0_BLOCK,
    "w=e5m2:channel,a=e5m2:token,dtype=bf16",
    "MXFP8",
    "MXFP4",
    "NVFP4",
    "w=e2m1:g16:e4m3:global,a=e2m1:g16:modelopt,dtype=f16",
];

const UE8M0_BLOCK: &str = "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0,dtype=bf16";
const W8A8: &str = "w=int8:channel,a=int8:token,dtype=f16";

/// Every check, in the order in which to run them.
pub fn checks() -> Vec<Check> {
    let plain = LinearOptions::default();
    let mut checks = Vec::new();
    for (family, schemes) in [("gemm", WEIGHT_ONLY), ("quantized inputs", QUANTIZED_INPUTS)] {
        checks.extend(schemes.iter().flat_map(|scheme| [5, 100].map(|m| dense(family, scheme, [m, 272, 768], plain))));
    }
    let (int4, small, large) = ("W4A16", Tiling::new(16, 128, 128), Tiling::new(64, 128, 64));
    checks.extend([
        dense("ragged edges", "w=int5:channel:zp,a=f16", [17, 70, 301], plain),
        dense("column gather", "w=int4:g100,a=f16", [9, 128, 500], plain),
        dense("column gather", "w=int4:g100,a=int8:token,dtype=f16", [9, 128, 500], plain),
        dense("split-K", int4, [16, 1024, 2048], plain.tiling(small.split(8))),
        dense("stream-K", int4, [150, 384, 1024], plain.tiling(large.persistent(7))),
        dense("batch-invariant", int4, [3, 256, 2048], plain.batch_invariant(true)),
        dense("batch-invariant", int4, [70, 256, 2048], plain.tiling(large.batch_invariant(true))),
    ]);
    // On sm_90 these have two consumer warpgroups, which take registers from the producer with `setmaxnreg`.
    let wide = Tiling::new(128, 256, 64).warps(8).stages(2);
    checks.extend([
        dense("wide tiles", int4, [200, 400, 512], plain.tiling(wide)),
        dense("wide tiles", W8A8, [200, 400, 512], plain.tiling(wide.persistent(3))),
        graph(int4, plain.tiling(small.split(4))),
        graph(W8A8, plain),
        dropped_during_capture(),
    ]);
    checks.extend(["w=int3:g32:zp,a=f16", "w=e2m1:g16:e4m3:global,a=f16", "MXFP4XFP8"].map(repack));
    checks.extend([5, 100].map(powers_of_two));
    checks.extend(tensor_memory::checks());
    checks.push(repack_blocks());
    checks.extend(clusters::checks());
    checks.extend(fused::checks());
    checks.extend(moe::checks());
    checks
}

/// A layer of random weights, with a bias and with stored input scales that are not 1.
fn random_layer(scheme: Scheme, [n, k]: [usize; 2], seed: u64) -> Result<Layer> {
    let bias = (0..n).map(|i| DType::Bf16.round((i % 7) as f32 * 0.1 - 0.3)).collect();
    let zero = if scheme.input.is_some_and(|input| !input.symmetric && !input.dynamic) { 3 } else { 0 };
    let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, seed)?)?.with_bias(bias)?;
    Ok(layer.with_input(StaticInput { scale: 0.013, zero, global: 1.7 })?)
}

fn dense(family: &'static str, scheme: &'static str, [m, n, k]: [usize; 3], options: LinearOptions) -> Check {
    Check::new(family, format!("{scheme} {m}x{n}x{k}"), move |device| {
        verify::layer(device, &random_layer(scheme.parse()?, [n, k], 1)?, options, m, 2)
    })
}

/// From sm_100 on, such f32 scales are held as e8m0.
fn powers_of_two(m: usize) -> Check {
    let [n, k] = [272, 768];
    Check::new("powers of two", format!("{UE8M0_BLOCK} {m}x{n}x{k}"), move |device| {
        let scheme: Scheme = UE8M0_BLOCK.parse()?;
        let layer = Layer::new(scheme, QuantizedMatrix::random_with_powers_of_two(scheme.weights, n, k, 1)?)?;
        verify::layer(device, &layer, LinearOptions::default(), m, 2)
    })
}

/// Captures two layers, of which the second reads the first's output, and replays them on two inputs in turn.
fn graph(scheme: &'static str, options: LinearOptions) -> Check {
    let [m, n] = [9, 1024];
    Check::new("captured graph", format!("{scheme} {m}x{n}x{n}"), move |device| {
        let (layer, stream) = (random_layer(scheme.parse()?, [n, n], 1)?, Stream::new(device)?);
        let (linear, dtype) = (Linear::with_options(device, &layer, options)?, layer.scheme.dtype);
        linear.prepare(m..=m)?;
        let workspace = Buffer::new(device, linear.workspace_bytes(m))?;
        let tensor = || Tensor::new(device, dtype, [m, n]);
        let (x, mut between, mut out) = (tensor()?, tensor()?, tensor()?);
        let graph = stream.capture(|| {
            linear.forward(&stream, &x, &mut between, &workspace)?;
            linear.forward(&stream, &between, &mut out, &workspace)
        })?;

        let mut results = Vec::new();
        for seed in [2, 3] {
            let input = verify::random_input(&layer, m, seed);
            x.upload(&stream, HostTensor::from_f32(dtype, &[m, n], &input)?.bytes())?;
            [between.buffer(), out.buffer(), &workspace].into_iter().try_for_each(|buffer| buffer.poison(&stream))?;
            graph.replay()?;
            let (between, out) = (between.to_f32(&stream)?, out.to_f32(&stream)?);
            for (x, y) in [(&input, &between), (&between, &out)] {
                results.push(Accuracy::of(&layer.scheme, y, &reference::linear(&layer, x)?));
            }
        }
        Ok(results.into_iter().max_by(|a, b| a.relative_l2.total_cmp(&b.relative_l2)).expect("it was replayed"))
    })
}

/// Drops a layer inside the capture of another, as a garbage collector may. That frees memory and unloads kernels, and
/// must leave the capture whole.
fn dropped_during_capture() -> Check {
    let [m, n] = [9, 256];
    Check::new("captured graph", format!("W4A16 {m}x{n}x{n}, while a layer is dropped"), move |device| {
        let layer = random_layer("W4A16".parse()?, [n, n], 1)?;
        let kept = Linear::new(device, &layer)?;
        let dropped = Linear::new(device, &random_layer(W8A8.parse()?, [n, n], 2)?)?;
        let stream = Stream::new(device)?;
        let input = verify::random_input(&layer, m, 2);
        let x = Tensor::from_f32(device, DType::F16, [m, n], &input)?;
        let mut before = Tensor::new(device, DType::F16, [m, n])?;
        let mut after = Tensor::new(device, DType::F16, [m, n])?;
        dropped.run(&stream, &x)?;
        kept.prepare(m..=m)?;
        let workspace = Buffer::new(device, kept.workspace_bytes(m))?;

        let graph = stream.capture(|| {
            kept.forward(&stream, &x, &mut before, &workspace)?;
            drop(dropped);
            kept.forward(&stream, &x, &mut after, &workspace)
        })?;
        [before.buffer(), after.buffer()].into_iter().try_for_each(|buffer| buffer.poison(&stream))?;
        graph.replay()?;
        let both = [before.to_f32(&stream)?, after.to_f32(&stream)?].concat();
        Ok(Accuracy::of(&layer.scheme, &both, &reference::linear(&layer, &input)?.repeat(2)))
    })
}

/// Loads one layer, and then another over it from tensors on the device.
fn repack(scheme: &'static str) -> Check {
    let [m, n, k] = [5, 72, 288];
    Check::new("repack", format!("{scheme} {m}x{n}x{k}"), move |device| {
        let (old, new) = (random_layer(scheme.parse()?, [n, k], 1)?, random_layer(scheme.parse()?, [n, k], 2)?);
        let linear = Linear::new(device, &old)?;
        linear.reload_from_device(&Stream::new(device)?, &checkpoint_tensors(device, &new)?)?;
        verify::live(&linear, &new, m, 2)
    })
}

/// The same from GGUF's blocks. A block's first four bytes are its f16 scales, which must stay small.
fn repack_blocks() -> Check {
    let [m, n, k] = [5, 72, 512];
    Check::new("repack", format!("Q4_K {m}x{n}x{k}"), move |device| {
        let (scheme, row_bytes): (Scheme, _) = ("Q4_K".parse()?, k / 256 * 144);
        let mask = |at: usize| if at % 144 < 4 { 0x0F } else { 0xFF };
        let bytes = (0..n * row_bytes).map(|at| (at * at / 7) as u8 & mask(at)).collect();
        let blocks = HostTensor::new(DType::U8, &[n, row_bytes], bytes)?;
        let linear = Linear::new(device, &Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, 1)?)?)?;
        let tensors = CheckpointTensors::gguf(Tensor::from_host(device, &blocks)?);
        linear.reload_from_device(&Stream::new(device)?, &tensors)?;
        verify::live(&linear, &Layer::new(scheme, QuantizedMatrix::from_gguf(scheme.weights, &blocks)?)?, m, 2)
    })
}

fn checkpoint_tensors(device: &Device, layer: &Layer) -> Result<CheckpointTensors> {
    let (weights, scheme) = (&layer.weights, layer.scheme.weights);
    let (n, groups) = (weights.rows(), weights.group_count());
    let upload = |dtype, shape, values: &[f32]| Tensor::from_f32(device, dtype, shape, values);
    let signed = |codes: Vec<u8>| codes.into_iter().map(|code| scheme.code.value(code)).collect::<Vec<_>>();
    let code_type = if scheme.code == Code::E2M1 { DType::E2m1 } else { DType::I8 };
    let codes = upload(code_type, [n, weights.cols()], &signed(weights.codes(0..n)?))?;
    let scales = upload(scheme.scale_type, [n, groups], &weights.scales(0..n)?)?;

    let mut tensors = CheckpointTensors::new(CheckpointLayout::ModelOpt, codes, scales);
    tensors.zeros = weights.zeros(0..n)?.map(|zeros| upload(DType::I8, [n, groups], &signed(zeros))).transpose()?;
    let global = weights.global_scales().map(|all| upload(DType::F32, [1, 1], &[all[0].multiplier()]));
    tensors.global_scale = global.transpose()?;
    tensors.bias = layer.bias.as_ref().map(|bias| upload(DType::F32, [1, n], bias)).transpose()?;
    Ok(tensors)
}
