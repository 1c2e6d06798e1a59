//! What the B200's defaults are made of from M = 256 on.

use bittile::kernels::verify;
use bittile::prelude::*;
use bittile::{LinearOptions, RowRange};
use bittile_test_ptxas::Cubin;
use rayon::prelude::*;

use super::Count;
use crate::{Result, models};

const FP8_BLOCK_OF_POWERS: &str = "w=e4m3:b128x128:e8m0,a=e4m3:g128:ue8m0,dtype=bf16";

/// Each scheme, and its own machine instruction.
const KINDS: [(&str, &str); 11] = [
    ("W4A16", "UTCHMMA"),
    ("MXFP4A16", "UTCHMMA"),
    ("W8A8", "UTCIMMA"),
    ("W4A8", "UTCIMMA"),
    ("FP8_DYNAMIC", "UTCQMMA"),
    ("FP8_BLOCK", "UTCQMMA"),
    (FP8_BLOCK_OF_POWERS, "UTCQMMA"),
    ("MXFP8", "UTCQMMA"),
    ("MXFP4XFP8", "UTCQMMA"),
    ("MXFP4", "UTCOMMA"),
    ("NVFP4", "UTCOMMA"),
];
const ROWS: [usize; 3] = [256, 300, 4096];

const UNDECODED: [&str; 6] = ["W8A8", "FP8_DYNAMIC", FP8_BLOCK_OF_POWERS, "MXFP8", "MXFP4", "NVFP4"];
/// One operation on each of 1024 weights would take twice as many. What there is are barriers, MMAs and block scales.
const MOST_INSTRUCTIONS: f64 = 16.0;

pub fn rows() -> Result<Vec<Count>> {
    let layers = models::layers();
    let cases = KINDS.into_iter().flat_map(|kind| ROWS.map(|rows| (kind, rows))).zip(layers.into_iter().cycle());
    let fault = |(((name, own), rows), shape): (((&str, &str), usize), [usize; 2])| -> Result<Option<String>> {
        let (tiling, traced) = models::plan("b200", name.parse()?, shape)?.untuned(RowRange::of(rows))?;
        let cubin = Cubin::assemble(&traced.schedule()?.ptx()?.text)?;
        let (listing, mut faults) = (cubin.sass()?, cubin.faults());
        let products = Vec::from_iter(listing.split([' ', '.']).filter(|word| word.ends_with("MMA")));
        faults.extend((products.is_empty() || products.iter().any(|&name| name != own)).then_some("another MMA"));
        Ok((!faults.is_empty()).then(|| format!("`{name}` {rows}x{shape:?}, {tiling}: {}", faults.join(", "))))
    };
    let verdicts = Vec::from_iter(cases).into_par_iter().map(fault).collect::<Result<Vec<_>>>()?;
    let faulty = Vec::from_iter(verdicts.iter().flatten().cloned());
    let mut counts = vec![Count {
        what: "B200, M >= 256: defaults with a spill, or any MMA but their scheme's `UTC*MMA`".into(),
        figure: faulty.len() as f64,
        limit: 0.0,
        cases: [vec![verdicts.len().to_string()], faulty].concat().join("; "),
    }];
    let what = "B200, M = 4096, weights that need no decoding: instructions of all warps per 1024 weights";
    counts.push(Count::worst(what, MOST_INSTRUCTIONS, UNDECODED.into_par_iter().map(in_loop).collect::<Result<_>>()?)?);
    Ok(counts)
}

/// The PTX instructions of all warps, from the difference between a long K and a short one.
fn in_loop(name: &str) -> Result<(f64, String)> {
    let (device, scheme): (_, Scheme) = (Device::open("sim:b200")?, name.parse()?);
    let default = models::first_choice(&models::plan("b200", scheme, [8192; 2])?, RowRange::of(4096))?;
    let tiling = default.persistent(default.persistent.min(default.cluster_size()));
    let ([m, n], short) =
        ([tiling.m * tiling.cluster[0], tiling.n * tiling.cluster[1]].map(|side| side as usize), 1024);
    let executed = |k: usize| -> Result<u64> {
        let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, 0)?)?;
        let linear = Linear::with_options(&device, &layer, LinearOptions::default().tiling(tiling))?;
        device.start_profile()?;
        if !verify::live(&linear, &layer, m, 0)?.passed() {
            return Err(format!("`{name}` is wrong with {tiling}").into());
        }
        Ok(device.take_profile().pop().ok_or("nothing was launched")?.counters.warp_instructions)
    };
    let weights = n * short * tiling.cluster[0] as usize;
    let figure = (executed(2 * short)? - executed(short)?) as f64 * 1024.0 / weights as f64;
    Ok((figure, format!("`{name}`, {default}")))
}
