//! What it takes to compile one layer's GEMMs for every M.
//!
//! This build does not optimise bittile's own code, so the figure is the time in LLVM and `ptxas`, which is nearly all
//! of it in a release build. `benches/startup.rs` times the whole there, and holds it to its target.

use std::collections::BTreeSet;

use bittile::RowRange;
use bittile_test_ptxas::Cubin;

use super::Count;
use crate::{Result, cpu, models};

const WHAT: &str = "CPU seconds to compile every default of one layer";
const SIDE: usize = 8192;

pub fn rows() -> Result<Vec<Count>> {
    let plan = models::plan("h100", "W4A16".parse()?, [SIDE; 2])?;
    let defaults: BTreeSet<_> = RowRange::all().map(|rows| models::first_choice(&plan, rows)).collect::<Result<_>>()?;
    let mut figure = 0.0;
    for &tiling in &defaults {
        let scheduled = plan.gemm(tiling).trace(plan.arithmetic().target, tiling)?.schedule()?;
        let start = cpu::seconds()?;
        Cubin::assemble(&scheduled.ptx()?.text)?;
        figure += cpu::seconds()? - start;
    }
    let cases = format!("H100 W4A16 {SIDE}x{SIDE}: {} GEMMs", defaults.len());
    Ok(vec![Count { what: WHAT.into(), figure, limit: f64::INFINITY, cases }])
}
