//! What an MoE block does besides multiplying: its launches, the serial end of its router, and the ends of its tiles.

use bittile::formats::{Activation, Expert, HostTensor, MoeBlock, Parameter, PlainExpert, RouterKind};
use bittile::kernels::{DeviceRouting, MoePlan};
use bittile::prelude::*;
use bittile::{Buffer, MoeOptions};
use rayon::prelude::*;

use super::Count;
use crate::{Result, models};

const GPUS: [&str; 3] = ["a100", "h100", "b200"];
const DEEPSEEK: RouterKind = RouterKind::GroupedSigmoid { groups: 8, kept_groups: 4, renormalize: true };
const STATIC_FP8: &str = "w=e4m3:tensor,a=e4m3:tensor:static,dtype=bf16";

#[derive(Clone, Copy)]
enum Shared {
    None,
    /// Its scheme, and its inner width.
    Quantized(&'static str, usize),
    Plain(usize),
}

/// Name, scheme, experts, H, I and top-k, and the shared expert. Qwen's have a gate.
const BLOCKS: [(&str, &str, [usize; 4], Shared); 17] = [
    ("DeepSeek-V3 at TP 8", "FP8_BLOCK", [256, 7168, 256, 8], Shared::Quantized("FP8_BLOCK", 256)),
    ("DeepSeek-V3", "NVFP4", [256, 7168, 2048, 8], Shared::Quantized("NVFP4", 2048)),
    ("DeepSeek-V3", "w=int4:g32,a=bf16", [256, 7168, 2048, 8], Shared::Plain(2048)),
    (
        "DeepSeek-V4",
        "w=e2m1:g32:e8m0,a=e4m3:g128:ue8m0,dtype=bf16",
        [256, 4096, 2048, 6],
        Shared::Quantized("w=e4m3:b128x128:e8m0,a=e4m3:g128:ue8m0,dtype=bf16", 2048),
    ),
    ("GLM-4.5", "FP8_DYNAMIC", [160, 5120, 1536, 8], Shared::Quantized("FP8_DYNAMIC", 1536)),
    ("Llama 4 Maverick at TP 8", "FP8_DYNAMIC", [128, 5120, 1024, 1], Shared::Plain(1024)),
    ("Llama 4 Scout", "W4A16", [16, 5120, 8192, 1], Shared::Plain(8192)),
    ("Nemotron 3 Nano", STATIC_FP8, [128, 2688, 1856, 6], Shared::Quantized(STATIC_FP8, 3712)),
    ("MiniMax-M3", "MXFP8", [128, 6144, 3072, 4], Shared::Quantized("MXFP8", 3072)),
    ("Mixtral", "W8A8", [8, 4096, 14336, 2], Shared::None),
    ("Nemotron 3 Nano", "w=e2m1:g16:e4m3:global,a=bf16", [128, 2688, 1856, 6], Shared::Quantized(STATIC_FP8, 3712)),
    ("Qwen2-57B", "W4A16", [64, 3584, 2560, 8], Shared::Quantized("W4A16", 20480)),
    ("Qwen3-30B-A3B", STATIC_FP8, [128, 2048, 768, 8], Shared::None),
    ("Qwen3.5-35B-A3B", "FP8_BLOCK", [256, 2048, 512, 8], Shared::Plain(512)),
    ("Qwen3-Next", "NVFP4", [512, 2048, 512, 10], Shared::Plain(512)),
    ("Qwen3-Next", "W4A16", [512, 2048, 512, 10], Shared::Plain(512)),
    ("Nemotron 3 Nano", "NVFP4", [128, 2688, 1856, 6], Shared::Quantized(STATIC_FP8, 3712)),
];

pub fn rows() -> Result<Vec<Count>> {
    let calls = (0..BLOCKS.len()).flat_map(|index| [(index, 1), (index, 8)]);
    let calls = calls.map(|(index, tokens)| (index, tokens, GPUS[(index + tokens) % GPUS.len()]));
    let calls = calls.chain([(BLOCKS.len() - 1, 1, "h100"), (BLOCKS.len() - 1, 8, "b200")]);
    // Here a copy of the tokens for every expert would cost more than the launch that it saves.
    let keeps_stage = |&(index, tokens, gpu): &(usize, usize, &str)| match BLOCKS[index] {
        (_, STATIC_FP8, _, Shared::Quantized(..)) => tokens > 1,
        // Without fp4 tensor cores, the copies are 16 bits wide.
        (_, "NVFP4", _, Shared::Quantized(STATIC_FP8, _)) => tokens > 1 && gpu != "b200",
        _ => false,
    };
    let calls: (Vec<_>, Vec<_>) = calls.partition(keeps_stage);
    let [staged, launches] =
        [calls.0, calls.1].map(|calls| calls.into_par_iter().map(launches).collect::<Result<Vec<_>>>());
    let routers = [("h100", DType::Bf16), ("a100", DType::Bf16), ("b200", DType::Bf16), ("h100", DType::F32)];
    let barriers = routers.into_par_iter().map(barriers).collect::<Result<_>>()?;
    let calls = (0..BLOCKS.len()).step_by(2).chain([BLOCKS.len() - 2]);
    let grids = Vec::from_iter(calls).into_par_iter().map(exposed_grids).collect::<Result<_>>()?;
    Ok(vec![
        Count::worst("Launches for an MoE block at decode, with its shared expert", 5.0, launches?)?,
        Count::worst(
            "The same at 8 tokens, with stored input scales and a shared expert of another width",
            6.0,
            staged?,
        )?,
        Count::worst("DeepSeek's router at one token: barriers on the last block's path", 8.0, barriers)?,
        Count::worst("H100 MoE at 4096 tokens: GEMMs with one block on an SM and no persistent grid", 0.0, grids)?,
    ])
}

fn zeros(dtype: DType, shape: &[usize]) -> Result<HostTensor> {
    Ok(HostTensor::new(dtype, shape, vec![0; shape.iter().product::<usize>() * dtype.bits() as usize / 8])?)
}

fn launches((index, tokens, gpu): (usize, usize, &str)) -> Result<(f64, String)> {
    let (name, scheme, ..) = BLOCKS[index];
    Ok((plan(gpu, index)?.steps(tokens)?.len() as f64, format!("{gpu} {name} in `{scheme}`, {tokens} tokens")))
}

/// Nothing hides the start and the end of such a kernel's tiles.
fn exposed_grids(index: usize) -> Result<(f64, String)> {
    let ((name, scheme, ..), mut steps) = (BLOCKS[index], plan("h100", index)?.steps(4096)?);
    steps.retain(|step| ["gate_up", "grouped_gemm"].contains(&step.kernel));
    let exposed = steps.iter().filter(|step| step.tile.persistent == 0 && step.tile.blocks == 1).count();
    let tiles = Vec::from_iter(steps.iter().map(|step| step.tile.to_string()));
    Ok((exposed as f64, format!("{name} in `{scheme}`, {}", tiles.join("; "))))
}

fn plan(gpu: &str, index: usize) -> Result<MoePlan> {
    let (name, scheme, sizes @ [_, hidden, ..], shared) = BLOCKS[index];
    let mut block = models::block(scheme.parse()?, sizes)?;
    block.router.kind = if name.starts_with("DeepSeek-V3") { DEEPSEEK } else { RouterKind::TopKThenSoftmax };
    match shared {
        Shared::None => {}
        Shared::Quantized(own, inner) => {
            block.shared = models::block(own.parse()?, [1, hidden, inner, 1])?.experts.pop()
        }
        Shared::Plain(inner) => {
            let [wide, narrow] = [zeros(DType::Bf16, &[inner, hidden])?, zeros(DType::Bf16, &[hidden, inner])?];
            block.plain_shared = Some(PlainExpert::new("shared", [wide.clone(), wide, narrow])?);
        }
    }
    if name.starts_with("Qwen") && !matches!(shared, Shared::None) {
        block.shared_gate = Some(Parameter::new("gate", zeros(DType::Bf16, &[hidden])?));
    }
    block.weights_input = name.starts_with("Llama");
    if name.starts_with("Nemotron") {
        block.activation = Activation::Relu2;
        for expert in block.experts.iter_mut().chain(&mut block.shared) {
            *expert = Expert::ungated(expert.up.clone(), expert.down.clone())?;
        }
    }
    let block = block.with_types(DType::Bf16, DType::Bf16)?;
    Ok(MoePlan::new(Device::open(&format!("sim:{gpu}"))?.info(), &block, MoeOptions::default())?)
}

/// By the simulator's counts, from the kernel's first instruction to the end of the sort.
fn barriers((gpu, stored): (&str, DType)) -> Result<(f64, String)> {
    let [experts, hidden, top_k] = [256, 7168, 8];
    let mut block = models::block("FP8_BLOCK".parse()?, [experts, hidden, 16, top_k])?.select_experts(&[0])?;
    (block.router.kind, block.router.weight) = (DEEPSEEK, zeros(stored, &[experts, hidden])?);
    block.shared = block.experts.first().cloned();
    let block: MoeBlock = block.with_types(DType::Bf16, DType::Bf16)?;

    let device = Device::open(&format!("sim:{gpu}"))?;
    let (moe, x) = (Moe::new(&device, &block)?, Tensor::zeros(&device, DType::Bf16, [1, hidden])?);
    moe.prepare(1..=1)?;
    let (mut routing, workspace) =
        (DeviceRouting::new(&device, 1, top_k)?, Buffer::new(&device, moe.workspace_bytes(1))?);
    let stream = Stream::new(&device)?;
    device.start_profile()?;
    moe.route(&stream, &x, &mut routing, &workspace)?;
    stream.synchronize()?;
    let launch = device.take_profile().pop().ok_or("the router did not run")?;

    // A line runs in every block that makes logits, or only in the last of them. Any that runs only in the block which
    // quantizes the token is counted too.
    let t = moe.plan().steps(1)?[0].tile;
    let terms = if stored == DType::Bf16 { 1 } else { 3 };
    let blocks = (experts as i32 / t.n * t.split * terms) as u64;
    let lines =
        launch.counters.lines.iter().filter(|line| line.mnemonic.starts_with("bar") && !line.mnemonic.contains("warp"));
    let runs = lines.map(|line| line.executions / t.warps as u64);
    let barriers: u64 = runs.map(|runs| if runs < blocks { runs } else { runs.div_ceil(blocks) }).sum();
    Ok((barriers as f64, format!("{gpu}, a router in {stored}, {t}")))
}
