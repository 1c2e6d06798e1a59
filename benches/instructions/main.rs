//! The length of the untuned GEMM's main loop, against its limits: `make instructions`. It needs no GPU.
//!
//! docs/performance.md explains the columns. The run fails if a limit is missed.

mod moe;
mod sass;

use std::process::ExitCode;

use bittile::kernels::{LinearPlan, verify};
use bittile::prelude::*;
use bittile::{LinearOptions, RowRange};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIDE: usize = 8192;
const COLUMNS: [(&str, usize); 3] = [("a100", 16), ("h100", 16), ("h100", 4096)];

/// The most instructions per 1024 weights, for each of [`COLUMNS`].
const LIMITS: [(&str, [Option<u32>; 3]); 8] = [
    ("w=int4:g128,a=f16", [Some(70), Some(70), Some(78)]),
    ("w=int4:g128,a=bf16", [Some(78), Some(78), Some(86)]),
    ("w=int3:g128,a=f16", [Some(82), Some(82), Some(95)]),
    ("w=int8:g128,a=f16", [Some(75), Some(75), Some(78)]),
    ("w=int8:g128,a=bf16", [Some(115), Some(115), None]),
    ("w=e2m1:g32:e8m0,a=bf16", [Some(110), Some(110), None]),
    ("w=int4:g128,a=int8:token,out=bf16", [Some(60), Some(50), None]),
    ("FP8_BLOCK", [None, Some(27), None]),
];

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

/// Prints one row, and says whether it is within its limits.
fn row(name: &str, (gpu, m): (&str, usize), limit: Limit) -> Result<bool> {
    let (device, scheme) = (Device::open(&format!("sim:{gpu}"))?, name.parse()?);
    let plan = LinearPlan::for_shape(device.info(), scheme, [SIDE; 2], LinearOptions::default())?;
    let (tiling, traced) = plan.untuned(RowRange::of(m))?;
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
    let verdict = if faults.is_empty() { "ok".into() } else { faults.join(", ") };
    println!("| `{name}` | {gpu} | {m} | {tiling} | {} | {text} | {executed:.1} | {verdict} |", code.registers);
    Ok(faults.is_empty())
}

fn main() -> Result<ExitCode> {
    println!("| Scheme | GPU | M | Tiling | Registers | Loop | Limit | Executed | Checks |\n{}|", "|---".repeat(9));
    let mut met = true;
    for (index, column) in COLUMNS.into_iter().enumerate() {
        for (name, most) in LIMITS.into_iter().filter_map(|(name, limits)| Some((name, limits[index]?))) {
            met &= row(name, column, Limit::Per1024Weights(most))?;
        }
    }
    met &= row(LIMITS[0].0, ("a100", 4096), Limit::OthersPerProduct(2))?;
    met &= moe::table()?;
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
