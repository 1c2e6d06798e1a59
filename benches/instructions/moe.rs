//! The main loops of the MoE GEMMs, against the dense one with the same tiling. docs/moe.md has the table.

use bittile::kernels::moe::MoeTuning;
use bittile::kernels::{GroupedLinear, Grouping, LinearPlan};
use bittile::prelude::*;
use bittile::tune::{Search, Tunable, first_that_fits};
use bittile::{Family, LinearOptions, MoeOptions, RowRange};

use crate::{Result, models, sass};

/// How much longer than the dense loop one that gathers may be.
const MOST: f64 = 1.1;

/// Prints the table, and says whether every loop is within its limit.
pub fn table() -> Result<bool> {
    println!("\n| Model | Tokens | Tile | Dense | Indexed | `gate_up` | Checks |\n{}|", "|---".repeat(7));
    let mut met = true;
    // The blocks whose inputs are not quantized.
    for (name, scheme, sizes) in models::BLOCKS.into_iter().skip(1) {
        for tokens in [1, 8, 16, 4096] {
            met &= row(name, scheme.parse()?, sizes, tokens)?;
        }
    }
    Ok(met)
}

fn row(name: &str, scheme: Scheme, [experts, hidden, inner, top_k]: [usize; 4], tokens: usize) -> Result<bool> {
    let device = Device::open("sim:h100")?;
    let (gpu, target) = (device.info(), device.info().target()?);
    let layer = |n, k| Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?);
    let block = models::block(scheme, [experts, hidden, inner, top_k])?;
    let jobs = MoeTuning::new(gpu, &block, MoeOptions::default(), [RowRange::of(tokens)])?;
    let job = jobs.iter().find(|job| job.size().rows == tokens).ok_or("no job has these tokens")?;
    let gate_up = |t| job.variants(t).remove(0).0;
    let fused = [layer(2 * inner, hidden)?, layer(2 * inner, hidden)?];
    let (ids, x) = (Tensor::new(&device, DType::I32, [1, 2])?, Tensor::new(&device, scheme.dtype, [1, hidden])?);
    let out = Tensor::new(&device, scheme.out, [2, 2 * inner])?;
    // The best tiling of gate and up that the indexed kernel can take too, with all columns in one matrix.
    let (t, wide, indexed) = first_that_fits(job.candidates(), |t| {
        let mut wide = t;
        wide.n *= 2;
        gate_up(t).trace(target, t)?.schedule()?;
        let grouped = GroupedLinear::with_options(&device, &fused, LinearOptions::default().tiling(wide))?;
        grouped.prepare_for(&x, Grouping::Indexed { ids: &ids, weights: None }, &out)?;
        Ok((t, wide, grouped.searches()?[0].variants(wide).remove(0).0))
    })?;
    let dense = LinearPlan::new(gpu, &fused[0], LinearOptions::default())?.gemm(wide);

    let mut faults = Vec::new();
    let mut per_1024 = |family: Family, t: Tiling| -> Result<f64> {
        let code = sass::assemble(&family.trace(target, t)?.schedule()?.ptx()?.text)?;
        faults.extend(code.faults);
        Ok((1024 * code.instructions) as f64 * f64::from(t.m) / code.multiply_adds as f64)
    };
    let (dense, indexed, gate_up) = (per_1024(dense, wide)?, per_1024(indexed, wide)?, per_1024(gate_up(t), t)?);
    faults.extend((indexed.max(gate_up) > MOST * dense).then_some("too long"));
    let verdict = if faults.is_empty() { "ok".into() } else { faults.join(", ") };
    let Tiling { m, n, k, .. } = wide;
    println!("| {name} | {tokens} | {m}x{n}x{k} | {dense:.1} | {indexed:.1} | {gate_up:.1} | {verdict} |");
    Ok(faults.is_empty())
}
