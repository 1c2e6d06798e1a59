//! What GGUF's second level of scale costs in the main loop, against integer zero points in groups of the same size.

use bittile::{RowRange, Tiling};
use rayon::prelude::*;

use super::Count;
use crate::{Result, has_flag, models, sass};

const WHAT: &str = "Q4_K's loop over that of `int4:g32:zp`, at Q4_K's tiling";
const LIMIT: f64 = 1.5;
const SHAPE: [usize; 2] = [14336, 4096];
const CASES: [(&str, usize, &str); 6] = [
    ("a100", 16, "f16"),
    ("a100", 16, "bf16"),
    ("a100", 4096, "f16"),
    ("h100", 16, "f16"),
    ("h100", 16, "bf16"),
    ("h100", 4096, "f16"),
];
/// `--all` lists these too, with no limit.
const OTHERS: [&str; 10] = ["Q4_0", "Q4_1", "Q8_0", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "NF4"];

pub fn rows() -> Result<Vec<Count>> {
    Ok(vec![Count::worst(WHAT, LIMIT, CASES.into_par_iter().map(ratio).collect::<Result<_>>()?)?])
}

fn ratio((gpu, m, dtype): (&str, usize, &str)) -> Result<(f64, String)> {
    let default =
        |scheme: &str| -> Result<Tiling> { Ok(models::plan(gpu, scheme.parse()?, SHAPE)?.untuned(RowRange::of(m))?.0) };
    for other in OTHERS.iter().filter(|_| has_flag("--all")) {
        let scheme = format!("{other},a={dtype}");
        let tiling = default(&scheme)?;
        eprintln!("{gpu} {scheme} M = {m}, {tiling}: {:.1}", per_1024(gpu, &scheme, tiling)?);
    }
    let scheme = format!("Q4_K,a={dtype}");
    let tiling = default(&scheme)?;
    let [own, base] = [per_1024(gpu, &scheme, tiling)?, per_1024(gpu, &format!("w=int4:g32:zp,a={dtype}"), tiling)?];
    Ok((own / base, format!("{gpu} {dtype} M = {m}, {tiling}, {own:.1} and {base:.1} per 1024 weights")))
}

fn per_1024(gpu: &str, scheme: &str, tiling: Tiling) -> Result<f64> {
    let plan = models::plan(gpu, scheme.parse()?, SHAPE)?;
    let code = sass::assemble(&plan.gemm(tiling).trace(plan.arithmetic().target, tiling)?.schedule()?.ptx()?.text)?;
    if !code.faults.is_empty() {
        return Err(format!("{gpu} {scheme} {tiling}: {}", code.faults.join(", ")).into());
    }
    Ok((1024 * code.instructions) as f64 * f64::from(tiling.m) / code.multiply_adds as f64)
}
