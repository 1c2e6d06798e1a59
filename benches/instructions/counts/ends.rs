//! What the tensor cores wait for at the end of a tile that one block computes.

use bittile::kernels::LinearPlan;
use bittile::kernels::moe::MoeTuning;
use bittile::prelude::*;
use bittile::tune::{Search, Tunable, first_that_fits};
use bittile::{Family, MoeOptions, RowRange};
use rayon::prelude::*;

use super::Count;
use crate::{Result, models, sass};

const WHAT: &str = "Global loads or divisions between a tile's last MMA and its store, without split-K";
const LAYERS: [(&str, &str, [usize; 3]); 10] = [
    ("h100", "W4A16", [4096, 8192, 1024]),
    ("h100", "W4A16", [136, 28672, 4096]),
    ("h100", "FP8_BLOCK", [4096, 32768, 512]),
    ("h100", "FP8_DYNAMIC", [4096, 4096, 1792]),
    ("h100", "W8A8", [4096, 7168, 8192]),
    ("h100", "W8A8", [16, 10240, 8192]),
    ("h100", "W4A8", [264, 24576, 1536]),
    ("a100", "W8A8", [4096, 8192, 3584]),
    ("rtx4090", "FP8_DYNAMIC", [1024, 5120, 2880]),
    ("rtx5090", "NVFP4", [4096, 5120, 2048]),
];
const TOKENS: usize = 4096;

pub fn rows() -> Result<Vec<Count>> {
    let mut cases = LAYERS.into_par_iter().map(of_layer).collect::<Result<Vec<_>>>()?;
    cases.extend(models::BLOCKS.into_par_iter().map(of_block).collect::<Result<Vec<_>>>()?.concat());
    Ok(vec![Count::worst(WHAT, 0.0, cases)?])
}

/// With a bias.
fn of_layer((gpu, name, [m, n, k]): (&str, &str, [usize; 3])) -> Result<(f64, String)> {
    let (device, scheme) = (Device::open(&format!("sim:{gpu}"))?, name.parse::<Scheme>()?);
    let layer = Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?)?.with_bias(vec![1.0; n])?;
    let plan = LinearPlan::new(device.info(), &layer, Default::default())?;
    count(&device, plan.candidates(RowRange::of(m)), |t| plan.gemm(t), &format!("{gpu} `{name}` {m}x{n}x{k}"))
}

fn of_block((name, scheme, sizes): (&str, &str, [usize; 4])) -> Result<Vec<(f64, String)>> {
    let (device, block) = (Device::open("sim:h100")?, models::block(scheme.parse()?, sizes)?);
    let jobs = MoeTuning::new(device.info(), &block, MoeOptions::default(), [RowRange::of(TOKENS)])?;
    let of_job = |job: &MoeTuning| count(&device, job.candidates(), |t| job.variants(t).remove(0).0, name);
    jobs.iter().filter(|job| job.size().rows == TOKENS).map(of_job).collect()
}

/// Of the first of `tilings` whose blocks take all of K.
fn count(
    device: &Device,
    mut tilings: Vec<Tiling>,
    gemm: impl Fn(Tiling) -> Family,
    case: &str,
) -> Result<(f64, String)> {
    let target = device.info().target()?;
    tilings.retain(|t| t.split == 1 && !t.has_stream_k());
    let (t, scheduled) = first_that_fits(tilings, |t| Ok((t, gemm(t).trace(target, t)?.schedule()?)))?;
    let waits = sass::waits_after_products(&scheduled.ptx()?.text)?;
    Ok((waits as f64, format!("{case}, {} {t}", gemm(t).name())))
}
