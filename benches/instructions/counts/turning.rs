//! The loops of the examples whose products the compiler turns round, or feeds from transposed weights.

use bittile::Family;
use bittile::prelude::*;
use rayon::prelude::*;

use super::Count;
use crate::{Result, sass};

#[expect(dead_code, reason = "only its kernel is counted")]
#[path = "../../../examples/backward.rs"]
pub mod backward;
#[expect(dead_code, reason = "only its kernel is counted")]
#[path = "../../../examples/prefill.rs"]
pub mod prefill;

const SIDE: u32 = 4096;
const SCHEMES: [&str; 5] = ["W4A16", "W4A16,a=bf16", "w=int4:g128:zp,a=f16", "w=int8:g128,a=f16", "w=nf4:g64,a=f16"];
/// `--all` adds these, which may miss the limit.
const OTHERS: [&str; 5] = ["w=int3:g128,a=f16", "w=int8:channel,a=f16", "Q4_K", "NVFP4A16", "MXFP4A16"];

/// The forward product, written as the backward one is.
#[quant_kernel(grid = [y.rows().div_ceil(t.m), y.cols().div_ceil(t.n)])]
pub fn forward<T: Float>(x: Matrix<T>, w: Weights, y: MatrixMut<T>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        sum = dot_scaled(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
    }
    y.store([row, col], sum.cast());
}

pub fn rows() -> Result<Vec<Count>> {
    Ok(vec![
        attention("h100", "wgmma", 600.0)?,
        attention("a100", "mma", 850.0)?,
        gradient("", 1.3, &[Tiling::new(64, 128, 64), Tiling::new(128, 256, 64).warps(8)])?,
        // Each step then loads scales and zero points for half as many weights.
        gradient(", with 16 columns for each warp", 1.4, &[Tiling::new(64, 64, 128)])?,
    ])
}

fn gradient(condition: &str, limit: f64, tilings: &[Tiling]) -> Result<Count> {
    let schemes = Vec::from_iter(SCHEMES.into_iter().chain(OTHERS.into_iter().filter(|_| crate::has_flag("--all"))));
    let cases = ["a100", "h100"].into_iter().flat_map(|gpu| tilings.iter().map(move |&tiling| (gpu, tiling)));
    let cases = cases.flat_map(|(gpu, tiling)| schemes.iter().map(move |&scheme| (gpu, scheme, tiling)));
    let ratios = Vec::from_iter(cases).into_par_iter().map(ratio).collect::<Result<_>>()?;
    Count::worst(format!("The loop of dY · W over the forward one{condition}"), limit, ratios)
}

/// The instructions of the main loop, and the kinds of its products.
fn main_loop(gpu: &str, family: &Family, tiling: Tiling) -> Result<(usize, Vec<String>)> {
    let scheduled = family.trace(Device::open(&format!("sim:{gpu}"))?.info().target()?, tiling)?.schedule()?;
    let code = sass::assemble(&scheduled.ptx()?.text)?;
    if !code.faults.is_empty() {
        return Err(format!("{} on {gpu}, {tiling}: {}", family.name(), code.faults.join(", ")).into());
    }
    Ok((
        code.instructions,
        scheduled.summary().instructions.iter().filter(|own| own.contains("mma")).cloned().collect(),
    ))
}

fn attention(gpu: &str, instruction: &str, limit: f64) -> Result<Count> {
    let (head, tiling) = (MatrixSpec::new(DType::F16, 128, 16), Tiling::new(128, 64, 128).warps(8).stages(2));
    let (instructions, products) = main_loop(gpu, &prefill::prefill::family(head, head, head, head), tiling)?;
    if !products.iter().all(|own| own.starts_with(instruction)) {
        return Err(format!("attention on {gpu} uses {}", products.join(" and ")).into());
    }
    let what = format!("The loop of prefill attention on {gpu}, 128 x 64, D = 128");
    Ok(Count { what, figure: instructions as f64, limit, cases: products.join(" and ") })
}

fn ratio((gpu, text, tiling): (&str, &str, Tiling)) -> Result<(f64, String)> {
    let scheme: Scheme = text.parse()?;
    let matrix = QuantizedMatrix::placeholder(scheme.weights, SIDE as usize, SIDE as usize)?;
    let (w, rows) = (DeviceWeights::spec_of(&[matrix], scheme.dtype)?, MatrixSpec::new(scheme.dtype, SIDE, 16));
    let own = main_loop(gpu, &backward::backward::family(rows, w, rows), tiling)?.0;
    let base = main_loop(gpu, &forward::family(rows, w, rows), tiling)?.0;
    Ok((own as f64 / base as f64, format!("{gpu} {text}, {tiling}, {own} and {base}")))
}
