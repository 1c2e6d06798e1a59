//! The shapes of real models, which the counts sweep over.

use bittile::formats::{Activation, Expert, MoeBlock, Router};
use bittile::kernels::LinearPlan;
use bittile::prelude::*;
use bittile::{LinearOptions, RowRange, Tiling};

use crate::Result;

/// The width of Llama 8B and 70B, of their queries, of their keys and values together, and of their MLP.
const LLAMAS: [[usize; 4]; 2] = [[4096, 4096, 2048, 14336], [8192, 8192, 2048, 28672]];
/// The same of Qwen2.5-7B, Qwen3-32B, Gemma-3-27B, Phi-4 and Llama-3.1-405B, which `--others` takes.
const OTHERS: [[usize; 4]; 5] = [
    [3584, 3584, 1024, 18944],
    [5120, 8192, 2048, 25600],
    [5376, 4096, 4096, 21504],
    [5120, 5120, 2560, 17920],
    [16384, 16384, 2048, 53248],
];
const DEEPSEEK_V3: [[usize; 2]; 6] =
    [[2112, 7168], [24576, 1536], [32768, 512], [7168, 16384], [36864, 7168], [7168, 18432]];
const QWEN3_30B_A3B: [[usize; 2]; 2] = [[5120, 2048], [2048, 4096]];
const GPT_OSS: [[usize; 2]; 2] = [[5120, 2880], [2880, 4096]];

/// Name, scheme, and experts, H, I and top-k.
pub const BLOCKS: [(&str, &str, [usize; 4]); 3] = [
    ("DeepSeek-V3 at TP 8", "FP8_BLOCK", [256, 7168, 256, 8]),
    ("Qwen3-30B-A3B", "w=int4:g128,a=bf16", [128, 2048, 768, 8]),
    ("gpt-oss-20b", "MXFP4A16", [32, 2880, 2880, 4]),
];

/// N and K of the dense layers, fused as engines fuse them. The Llamas come at TP 1 and 8, the others at 1 and 4.
pub fn layers() -> Vec<[usize; 2]> {
    let llama = |[width, queries, keys, inner]: [usize; 4], tp: usize| {
        [[(queries + keys) / tp, width], [width, queries / tp], [2 * inner / tp, width], [width, inner / tp]]
    };
    if crate::has_flag("--others") {
        return OTHERS.into_iter().flat_map(|sizes| [1, 4].map(|tp| llama(sizes, tp))).flatten().collect();
    }
    let llamas = LLAMAS.into_iter().flat_map(|sizes| [1, 8].map(|tp| llama(sizes, tp))).flatten();
    llamas.chain(DEEPSEEK_V3).chain(QWEN3_30B_A3B).chain(GPT_OSS).collect()
}

/// The plan of a layer without a bias on a simulated GPU.
pub fn plan(gpu: &str, scheme: Scheme, shape: [usize; 2]) -> Result<LinearPlan> {
    let device = Device::open(&format!("sim:{gpu}"))?;
    Ok(LinearPlan::for_shape(device.info(), scheme, shape, LinearOptions::default())?)
}

/// The cost model's first tiling, which is the untuned default unless the compiler refuses it.
pub fn first_choice(plan: &LinearPlan, rows: RowRange) -> Result<Tiling> {
    Ok(*plan.candidates(rows).first().ok_or("there is no candidate")?)
}

/// A block with these experts, H, I and top-k, whose routing is given and whose weights are placeholders.
pub fn block(scheme: Scheme, [experts, hidden, inner, top_k]: [usize; 4]) -> Result<MoeBlock> {
    let layer = |n, k| Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?);
    let expert = Expert::new(layer(inner, hidden)?, layer(inner, hidden)?, layer(hidden, inner)?)?;
    let router = Router::external(experts, hidden, top_k)?;
    Ok(MoeBlock::new(router, Activation::Silu, vec![expert; experts], None)?)
}
