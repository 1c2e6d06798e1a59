//! What GGUF's types cost: in memory against the file, and in the main loop against zero points in groups of the same size.

use bittile::formats::BlockFormat;
use bittile::prelude::*;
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
/// `--all` lists the loop of each, with no limit.
const TYPES: [&str; 13] =
    ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4A16"];

pub fn rows() -> Result<Vec<Count>> {
    Ok(vec![
        Count::worst(
            "A GGUF type's bytes on the device over those in the file",
            1.1,
            TYPES.map(bytes).into_iter().collect::<Result<_>>()?,
        )?,
        Count::worst(WHAT, LIMIT, CASES.into_par_iter().map(ratio).collect::<Result<_>>()?)?,
    ])
}

fn bytes(name: &str) -> Result<(f64, String)> {
    let (scheme, [n, k]): (Scheme, _) = (name.parse()?, [64, SHAPE[1]]);
    let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, 0)?)?;
    let (linear, blocks) =
        (Linear::new(&Device::open("sim:h100")?, &layer)?, BlockFormat::of_gguf(scheme.weights)?.codes);
    let in_file = n * k / blocks.count as usize * blocks.block_bytes as usize;
    Ok((linear.weights().bytes() as f64 / in_file as f64, name.into()))
}

fn ratio((gpu, m, dtype): (&str, usize, &str)) -> Result<(f64, String)> {
    let default =
        |scheme: &str| -> Result<Tiling> { Ok(models::plan(gpu, scheme.parse()?, SHAPE)?.untuned(RowRange::of(m))?.0) };
    for other in TYPES.iter().filter(|_| has_flag("--all")) {
        let scheme = format!("{other},a={dtype}");
        let tiling = default(&scheme)?;
        eprintln!("{gpu} {scheme} M = {m}, {tiling}: {:.1?}", per_1024(gpu, &scheme, tiling));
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
