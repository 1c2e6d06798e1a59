//! The kernels that an MLP launches at decode, with its norm and residual.

use bittile::formats::{Activation, FusedLayer, Residual, RmsNorm};
use bittile::kernels::FusedPlan;
use bittile::prelude::*;
use rayon::prelude::*;

use super::Count;
use crate::Result;

const GPUS: [&str; 4] = ["a100", "h100", "b200", "rtx5090"];
const SIXTEEN_BITS: [&str; 2] = ["W4A16", "MXFP4A16"];
const QUANTIZED: [&str; 7] = [
    "W8A8",
    "W4AFP8",
    "FP8_BLOCK",
    "MXFP8",
    "NVFP4",
    "w=e4m3:tensor,a=e4m3:tensor:static,dtype=bf16",
    "w=int8:channel,a=int8:tensor:static,dtype=bf16",
];
/// Its scale waits for every row. Past a few rows, one block would quantize them more slowly than a fifth launch does.
const DYNAMIC_PER_TENSOR: [&str; 1] = ["w=e4m3:tensor,a=e4m3:tensor,dtype=bf16"];
/// The tokens, the hidden and the inner width: Llama 8B, Llama 70B at TP 8, and DeepSeek-V3's dense layers.
const SHAPES: [[usize; 3]; 4] = [[1, 4096, 14336], [8, 4096, 14336], [16, 8192, 3584], [4, 7168, 18432]];

pub fn rows() -> Result<Vec<Count>> {
    Ok(vec![
        Count::worst(
            "Launches for a decode MLP with its norm and residual, 16-bit inputs",
            3.0,
            cases(&SIXTEEN_BITS)?,
        )?,
        Count::worst("The same, quantized inputs", 4.0, cases(&QUANTIZED)?)?,
        Count::worst("The same, one dynamic scale per tensor (target 4)", 5.0, cases(&DYNAMIC_PER_TENSOR)?)?,
    ])
}

/// Each scheme with each shape, on the GPUs in turn.
fn cases(schemes: &[&str]) -> Result<Vec<(f64, String)>> {
    let gpus = |first| GPUS.into_iter().cycle().skip(first);
    let all = (0..).zip(schemes).flat_map(|(first, &name)| gpus(first).zip(SHAPES).map(move |case| (name, case)));
    Vec::from_iter(all).into_par_iter().map(|(name, (gpu, shape))| launches(gpu, name, shape)).collect()
}

fn launches(gpu: &str, name: &str, [tokens, hidden, inner]: [usize; 3]) -> Result<(f64, String)> {
    let scheme: Scheme = name.parse()?;
    let layer = |n, k| Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?);
    let mlp = FusedLayer::mlp(layer(inner, hidden)?, layer(inner, hidden)?, layer(hidden, inner)?, Activation::Silu)?;
    let mlp = mlp.with_norm(RmsNorm::new(vec![1.0; hidden], 1e-5))?.with_residual(Residual::Around)?;
    let launches =
        FusedPlan::new(Device::open(&format!("sim:{gpu}"))?.info(), &mlp, Default::default())?.launches(tokens)?;
    Ok((launches.len() as f64, format!("{gpu} `{name}`, {tokens} tokens, {hidden} x {inner}")))
}
