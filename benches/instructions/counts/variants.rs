//! How many GEMMs one layer compiles for all ranges of M. `benches/startup.rs` times that, in a release build.

use rayon::prelude::*;

use super::Count;
use crate::{Result, models};

/// What fits into 12 s of CPU.
const MOST: f64 = 43.0;

pub fn rows() -> Result<Vec<Count>> {
    let case = |[n, k]: [usize; 2]| {
        let defaults = models::defaults(&models::plan("h100", "W4A16".parse()?, [n, k])?)?;
        Ok((defaults.len() as f64, format!("{n}x{k}")))
    };
    let cases = models::layers().into_par_iter().map(case).collect::<Result<_>>()?;
    Ok(vec![Count::worst("H100 W4A16: GEMMs to compile for every M of one layer", MOST, cases)?])
}
