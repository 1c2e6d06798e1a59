//! The length of the dense GEMM's main loop, against its limits. docs/performance.md explains the columns.

use bittile::kernels::{LinearPlan, verify};
use bittile::prelude::*;
use bittile::{LinearOptions, RowRange};
use rayon::prelude::*;

use crate::{Result, sass};

const SIDE: usize = 8192;

/// Scheme, GPU, M, tiling and limit. The tilings are pinned, so that a change to the cost model moves no count.
fn rows() -> Vec<(&'static str, (&'static str, usize), Tiling, Limit)> {
    let tile = |m, n, k, warps| Tiling::new(m, n, k).warps(warps).stages(4);
    let narrow = tile(16, 128, 128, 4).blocks(3).split(5);
    let wide = tile(16, 256, 128, 8).split(3);
    let deep = tile(16, 64, 512, 8);
    let tall = tile(176, 256, 64, 8).persistent(132);
    let [int4_f16, int4_bf16, int3_f16] = ["w=int4:g128,a=f16", "w=int4:g128,a=bf16", "w=int3:g128,a=f16"];
    let [int8_f16, int8_bf16] = ["w=int8:g128,a=f16", "w=int8:g128,a=bf16"];
    let [mxfp4, int4_int8] = ["w=e2m1:g32:e8m0,a=bf16", "w=int4:g128,a=int8:token,out=bf16"];
    let (a100, h100, h100_large) = (("a100", 16), ("h100", 16), ("h100", 4096));
    let per_1024 = [
        (int4_f16, a100, narrow, 70),
        (int4_bf16, a100, narrow, 78),
        (int3_f16, a100, narrow, 82),
        (int8_f16, a100, wide, 75),
        (int8_bf16, a100, wide, 115),
        (mxfp4, a100, narrow, 110),
        (int4_int8, a100, narrow.blocks(2).split(3), 60),
        (int4_f16, h100, deep, 70),
        (int4_bf16, h100, deep, 78),
        (int3_f16, h100, deep, 82),
        (int8_f16, h100, deep, 75),
        (int8_bf16, h100, deep, 115),
        (mxfp4, h100, deep, 110),
        (int4_int8, h100, deep.warps(4), 50),
        ("FP8_BLOCK", h100, tile(16, 64, 256, 4), 27),
        ("MXFP4XFP8", h100, tile(16, 128, 256, 4).split(2), 56),
        (int4_f16, h100_large, tall, 78),
        (int4_bf16, h100_large, tall, 86),
        (int3_f16, h100_large, tall, 95),
        (int8_f16, h100_large, tall, 78),
    ];
    let rows = per_1024.map(|(name, column, tiling, most)| (name, column, tiling, Limit::Per1024Weights(most)));
    let large = (int4_f16, ("a100", 4096), tile(128, 256, 64, 8).persistent(108), Limit::OthersPerProduct(2));
    rows.into_iter().chain([large]).collect()
}

#[derive(Clone, Copy)]
enum Limit {
    Per1024Weights(u32),
    OthersPerProduct(u32),
}

/// Runs whole tiles of `tiling` over all of K. Gives the PTX instructions of all warps per 1024 weights, and the faults.
fn simulate(device: &Device, scheme: Scheme, tiling: Tiling) -> Result<(f64, Vec<&'static str>)> {
    let (rows, n) = (tiling.m as usize, (tiling.n as usize).max(128));
    let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, SIDE, 0)?)?;
    let options = LinearOptions::default().tiling(tiling.persistent(tiling.persistent.min(1)));
    let linear = Linear::with_options(device, &layer, options)?;
    device.start_profile()?;
    let right = verify::live(&linear, &layer, rows, 0)?.passed();
    let gemm = device.take_profile().pop().ok_or("nothing was launched")?;

    let (counters, codes) = (&gemm.counters, linear.weights().buffers()[0].as_ref().ok_or("the layer has no codes")?);
    let read = counters.allocations.iter().find(|traffic| traffic.address == codes.address());
    let warps = u64::from(gemm.grid.iter().product::<u32>() * gemm.block[0] / 32);
    let mut in_loop = counters.lines.iter().filter(|line| line.executions > warps);
    let faults = [
        ("wrong result", !right),
        ("bank conflicts", in_loop.any(|line| line.bank_conflicts > 0)),
        ("weights not read once", read.is_none_or(|traffic| traffic.bytes_read != codes.len() as u64)),
    ];
    let faults = faults.into_iter().filter_map(|(fault, found)| found.then_some(fault)).collect();
    Ok((counters.warp_instructions as f64 * 1024.0 / (n * SIDE) as f64, faults))
}

/// One row, and whether it is within its limits.
fn row(name: &str, (gpu, m): (&str, usize), tiling: Tiling, limit: Limit) -> Result<(String, bool)> {
    let (device, scheme) = (Device::open(&format!("sim:{gpu}"))?, name.parse()?);
    let plan = LinearPlan::for_shape(device.info(), scheme, [SIDE; 2], LinearOptions::default())?;
    let traced = plan.gemm(tiling).trace(plan.arithmetic().target, tiling)?;
    let code = sass::assemble(&traced.schedule()?.ptx()?.text)?;
    let per_1024 = (1024 * code.instructions) as f64 * f64::from(tiling.m) / code.multiply_adds as f64;
    let others = (code.instructions - code.products) as f64 / code.products as f64;
    let (figure, most, text) = match limit {
        Limit::Per1024Weights(most) => (per_1024, most, format!("{per_1024:.1} | {most}")),
        Limit::OthersPerProduct(most) => {
            (others, most, format!("{per_1024:.1} ({others:.2} per MMA) | {most} per MMA"))
        }
    };
    let (executed, mut faults) = simulate(&device, scheme, tiling)?;
    faults.extend(code.faults.into_iter().chain((figure > most.into()).then_some("too long")));
    let mut verdict = if faults.is_empty() { "ok".into() } else { faults.join(", ") };
    let (default, traced) = plan.untuned(RowRange::of(m))?;
    if default != tiling {
        let own = sass::assemble(&traced.schedule()?.ptx()?.text)?;
        let length = (1024 * own.instructions) as f64 * f64::from(default.m) / own.multiply_adds as f64;
        verdict += &format!("; the untuned default is {default}, with a loop of {length:.1}");
    }
    let line =
        format!("| `{name}` | {gpu} | {m} | {tiling} | {} | {text} | {executed:.1} | {verdict} |", code.registers);
    Ok((line, faults.is_empty()))
}

/// Prints the table, and says whether every loop is within its limit.
pub fn table() -> Result<bool> {
    println!("| Scheme | GPU | M | Tiling | Registers | Loop | Limit | Executed | Checks |\n{}|", "|---".repeat(9));
    let lines = rows().into_par_iter().map(|(name, column, tiling, limit)| row(name, column, tiling, limit));
    let lines = lines.collect::<Result<Vec<_>>>()?;
    lines.iter().for_each(|(line, _)| println!("{line}"));
    Ok(lines.iter().all(|&(_, met)| met))
}
