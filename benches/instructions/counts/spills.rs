//! Defaults that spill, or whose `wgmma` the assembler serialises.
//!
//! There are thousands of defaults. Of each GPU and scheme, this assembles those that leave the fewest registers free.

use std::collections::BTreeMap;

use bittile::kernels::LinearPlan;
use bittile::prelude::*;
use bittile::{CostModel, Error, RowRange, Tiling};
use bittile_test_ptxas::Cubin;
use rayon::prelude::*;

use super::Count;
use crate::{Result, has_flag, models};

const GPUS: [&str; 6] = ["t4", "a100", "rtx4090", "h100", "b200", "rtx5090"];
const SCHEMES: [&str; 10] = [
    "W4A16",
    "W8A8",
    "W4A8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "MXFP8",
    "MXFP4A16",
    "MXFP4XFP8",
    "NVFP4",
    "w=int8:channel,a=int8:token:zp,out=bf16",
];
const ROWS: [usize; 10] = [16, 24, 56, 72, 104, 136, 176, 264, 448, 4096];
/// How many defaults of each GPU and scheme are assembled, and of how many layers one is looked at for each M.
const TIGHTEST: usize = 2;
const LAYER_STRIDE: usize = 9;
const REGISTERS_PER_SM: u32 = 65536;
const REGISTERS_PER_THREAD: u32 = 255;

/// A default, and the M for which it is one.
struct Case {
    plan: LinearPlan,
    rows: usize,
    /// The part of a thread's registers that it cannot do without.
    pressure: f64,
}

pub fn rows() -> Result<Vec<Count>> {
    let pairs = Vec::from_iter(GPUS.into_iter().flat_map(|gpu| SCHEMES.map(|scheme| (gpu, scheme))));
    let verdicts = pairs.into_par_iter().map(|(gpu, scheme)| faults(gpu, scheme)).collect::<Result<Vec<_>>>()?.concat();
    let faulty: Vec<String> = verdicts.iter().flatten().cloned().collect();
    let cases = [vec![verdicts.len().to_string()], faulty.clone()].concat().join("; ");
    Ok(vec![Count { what: "Defaults that spill, on any GPU".into(), figure: faulty.len() as f64, limit: 0.0, cases }])
}

/// What is wrong with each default that is assembled.
fn faults(gpu: &str, name: &str) -> Result<Vec<Option<String>>> {
    let mut cases = defaults(gpu, name.parse()?)?;
    cases.sort_by(|a, b| b.pressure.total_cmp(&a.pressure));
    cases.truncate(if has_flag("--all") { usize::MAX } else { TIGHTEST });
    let fault = |Case { plan, rows, .. }: Case| {
        let (tiling, traced) = plan.untuned(RowRange::of(rows))?;
        let (cubin, [n, k]) = (Cubin::assemble(&traced.schedule()?.ptx()?.text)?, plan.shape());
        let (faults, case) = (cubin.faults().join(", "), format!("{gpu} `{name}` {rows}x{n}x{k}, {tiling}"));
        if has_flag("--each") {
            eprintln!("{case}: {} registers {faults}", cubin.registers().unwrap_or(0));
        }
        Ok((!faults.is_empty()).then(|| format!("{case}: {faults}")))
    };
    cases.into_iter().map(fault).collect()
}

/// One default of each size of a block and each kind of grid.
fn defaults(gpu: &str, mut scheme: Scheme) -> Result<Vec<Case>> {
    let device = Device::open(&format!("sim:{gpu}"))?;
    let target = device.info().target()?;
    if !target.multiplies(DType::Bf16) {
        (scheme.dtype, scheme.out) = (DType::F16, DType::F16);
    }
    let (model, mut cases) = (CostModel::new(device.info(), target), BTreeMap::new());
    for (index, shape) in models::layers().into_iter().enumerate() {
        let plan = match LinearPlan::for_shape(device.info(), scheme, shape, Default::default()) {
            Err(Error::Refused(_)) => continue,
            plan => plan?,
        };
        let stride = if has_flag("--all") { 1 } else { LAYER_STRIDE };
        for rows in ROWS.into_iter().skip(index % stride).step_by(stride) {
            let t = models::first_choice(&plan, RowRange::of(rows))?;
            let needed = model.outline(&plan.workload_at(rows), t).map_or(0, |outline| outline.registers);
            let available = (REGISTERS_PER_SM / (32 * t.warps * t.blocks) as u32).min(REGISTERS_PER_THREAD);
            let pressure = f64::from(needed) / f64::from(available);
            cases.entry(kind(t)).or_insert(Case { plan, rows, pressure });
        }
    }
    Ok(cases.into_values().collect())
}

/// What decides a tiling's registers. Of two that need as many, the earlier is assembled.
fn kind(t: Tiling) -> impl Ord {
    (!t.has_stream_k(), t.split == 1, t.persistent == 0, [t.m, t.n, t.k, t.warps, t.blocks])
}
