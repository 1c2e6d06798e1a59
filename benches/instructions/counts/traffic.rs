//! What clusters save: bytes from L2 in a main loop, and partial sums that one block reads.

use bittile::kernels::moe::MoeTuning;
use bittile::prelude::*;
use bittile::tune::{Search, Tunable, first_that_fits};
use bittile::{Family, MoeOptions, RowRange};
use rayon::prelude::*;

use super::Count;
use crate::{Result, models};

const L2: &str = "H100 8-bit schemes at large M: bytes from L2 per tensor cycle";
const MOST_BYTES: f64 = 40.0;
/// Experts miss that goal, and these limits only keep them where they are. An expert has too few rows to share its
/// weights, so a pair of the largest tiles takes 40 and the scales. Gathered rows cannot be multicast, which makes that
/// 48. With a K of two steps memory sets the time, and two small blocks that hide each other's stores are faster.
const EXPERTS: [(&str, f64); 3] = [
    ("down projections", 41.0),
    ("gate and up, which gather their rows", 49.0),
    ("down projections with K = 256", 99.0),
];
const SHORT_K: usize = 256;
const SCHEMES: [&str; 4] = ["FP8_BLOCK", "FP8_DYNAMIC", "W8A8", "W4A8"];
/// The rows and the tokens that the last ranges are tiled for.
const ROWS: usize = 4096;
const TOKENS: usize = 4096;
/// Of 8-bit operands, in a multiprocessor.
const MULTIPLY_ADDS_PER_CYCLE: f64 = 4096.0;

const SPLIT_LAYER: [usize; 3] = [256, 4096, 14336];
const MOST_KIB: f64 = 128.0;

pub fn rows() -> Result<Vec<Count>> {
    let layers = SCHEMES.into_iter().flat_map(|scheme| models::layers().into_iter().map(move |shape| (scheme, shape)));
    let dense = Vec::from_iter(layers).into_par_iter().map(of_layer).collect::<Result<_>>()?;
    let experts = models::BLOCKS.into_par_iter().map(of_block).collect::<Result<Vec<_>>>()?.concat();
    let [m, n, k] = SPLIT_LAYER;
    let sums = ["W4A16", "FP8_BLOCK"].into_iter().map(partial_sums).collect::<Result<_>>()?;
    let mut rows = vec![Count::worst(format!("{L2}, dense"), MOST_BYTES, dense)?];
    for (kind, (what, limit)) in EXPERTS.into_iter().enumerate() {
        let cases = experts.iter().filter(|(own, _)| *own == kind).map(|(_, case)| case.clone()).collect();
        rows.push(Count::worst(format!("The same, experts' {what} (goal {MOST_BYTES})"), limit, cases)?);
    }
    rows.push(Count::worst(
        format!("The most partial sums that one block reads, {m} x {n} x {k}, in KB"),
        MOST_KIB,
        sums,
    )?);
    Ok(rows)
}

fn of_layer((name, [n, k]): (&str, [usize; 2])) -> Result<(f64, String)> {
    let plan = models::plan("h100", name.parse()?, [n, k])?;
    let (t, bytes) = l2_bytes(plan.candidates(RowRange::of(ROWS)), |t| plan.gemm(t))?;
    Ok((bytes, format!("`{name}` {ROWS}x{n}x{k}, {t}")))
}

/// Each case comes with its place in [`EXPERTS`].
fn of_block((name, _, sizes): (&str, &str, [usize; 4])) -> Result<Vec<(usize, (f64, String))>> {
    // Blocks of scales need sides that are multiples of them.
    let scheme = if sizes[1].is_multiple_of(128) { "FP8_BLOCK" } else { "FP8_DYNAMIC" };
    let (device, block) = (Device::open("sim:h100")?, models::block(scheme.parse()?, sizes)?);
    let jobs = MoeTuning::new(device.info(), &block, MoeOptions::default(), [RowRange::of(TOKENS)])?;
    let of_job = |job: &MoeTuning| {
        let gemm = |t| job.variants(t).remove(0).0;
        let (t, bytes) = l2_bytes(job.candidates(), gemm)?;
        let kind = if gemm(t).name().contains("gate_up") { 1 } else { 2 * usize::from(sizes[2] == SHORT_K) };
        Ok((kind, (bytes, format!("{name} in `{scheme}`, {} tokens, {} {t}", job.size().rows, gemm(t).name()))))
    };
    jobs.iter().map(of_job).collect()
}

/// The first of `tilings` that fits, and what its schedule copies for each cycle of its dots.
fn l2_bytes(tilings: Vec<Tiling>, gemm: impl Fn(Tiling) -> Family) -> Result<(Tiling, f64)> {
    let target = Device::open("sim:h100")?.info().target()?;
    let (t, text) = first_that_fits(tilings, |t| Ok((t, gemm(t).trace(target, t)?.schedule()?.schedule_ir())))?;
    let after = |line: &str, key: &str| line.split(' ').skip_while(|word| *word != key).nth(1)?.parse::<u32>().ok();
    let copied = |line: &str| Some(after(line, "size")? / after(line, "multicast").map_or(1, u32::count_ones));
    let bytes: u32 = text.lines().filter(|line| line.contains(" in ring")).filter_map(copied).sum();
    let dots = text.lines().filter(|line| line.starts_with("dot")).count();
    Ok((t, f64::from(bytes) * MULTIPLY_ADDS_PER_CYCLE / (dots as f64 * f64::from(t.m * t.n * t.k))))
}

/// From its peers in a cluster, and then, if it is the last of several clusters to finish, from global memory.
fn partial_sums(name: &str) -> Result<(f64, String)> {
    let [m, n, k] = SPLIT_LAYER;
    let (t, _) = models::plan("h100", name.parse()?, [n, k])?.untuned(RowRange::of(m))?;
    let (tiles, together) = (m.div_ceil(t.m as usize) * n.div_ceil(t.n as usize), t.cluster[2]);
    let apart = if t.has_stream_k() { (t.persistent as usize).div_ceil(tiles) as i32 + 1 } else { t.split / together };
    let strips = together - 1 + if apart > 1 { apart } else { 0 };
    Ok((f64::from(strips * 4 * t.m * t.n / together) / 1024.0, format!("`{name}`, {t}")))
}
