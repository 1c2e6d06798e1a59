//! The main loops of 8-bit and 4-bit operands.

use bittile::RowRange;
use rayon::prelude::*;

use super::Count;
use crate::sass::{self, Assembled};
use crate::{Result, models};

/// N and K: a square, and one layer each of Llama 8B and gpt-oss.
const SHAPES: [[usize; 2]; 3] = [[8192, 8192], [28672, 4096], [5120, 2880]];
const MANY_ROWS: usize = 8192;
const ZERO_POINTS: &str = "w=int8:channel,a=int8:token:zp,out=bf16";

#[derive(Clone, Copy)]
enum Per {
    Weights,
    Product,
}

pub fn rows() -> Result<Vec<Count>> {
    let rows = [
        ("H100 MXFP4 x fp8, folded (goal 56)", "h100", "MXFP4XFP8", 16, Per::Weights, 64.0),
        ("RTX 5090 NVFP4", "rtx5090", "NVFP4", MANY_ROWS, Per::Product, 3.0),
        ("A100 int8 with zero points", "a100", ZERO_POINTS, MANY_ROWS, Per::Product, 1.0),
        ("H100 int8 with zero points", "h100", ZERO_POINTS, MANY_ROWS, Per::Weights, 20.0),
        ("B200 NVFP4 x f16", "b200", "NVFP4A16,a=f16", 1, Per::Weights, 64.0),
        ("B200 NVFP4 x bf16", "b200", "NVFP4A16", 1, Per::Weights, 96.0),
    ];
    let row = |(name, gpu, scheme, m, per, limit): (&str, &str, &str, usize, Per, f64)| {
        let cases = SHAPES.into_par_iter().map(|shape| case(gpu, scheme, m, shape, per)).collect::<Result<_>>()?;
        let unit = match per {
            Per::Weights => "instructions per 1024 weights",
            Per::Product => "other instructions per MMA",
        };
        Count::worst(format!("{name}, M = {m}: {unit}"), limit, cases)
    };
    rows.into_iter().map(row).collect()
}

fn case(gpu: &str, scheme: &str, m: usize, [n, k]: [usize; 2], per: Per) -> Result<(f64, String)> {
    let (tiling, traced) = models::plan(gpu, scheme.parse()?, [n, k])?.untuned(RowRange::of(m))?;
    let Assembled { instructions, products, multiply_adds, .. } = sass::assemble(&traced.schedule()?.ptx()?.text)?;
    let figure = match per {
        Per::Weights => (1024 * instructions) as f64 * f64::from(tiling.m) / multiply_adds as f64,
        Per::Product => (instructions - products) as f64 / products as f64,
    };
    Ok((figure, format!("{n}x{k}, {tiling}")))
}
