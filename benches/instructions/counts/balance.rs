//! How evenly the products of a GEMM with a middle number of rows fall on the multiprocessors.

use bittile::prelude::*;
use bittile::{CostModel, RowRange};
use rayon::prelude::*;

use super::Count;
use crate::{Result, models};

const WHAT: &str = "H100 W4A16, M = 40 to 512: the busiest SM's multiply-adds over an even share";
const MEAN: f64 = 1.15;
const WORST: f64 = 1.3;

pub fn rows() -> Result<Vec<Count>> {
    let cases = models::layers().into_par_iter().map(of_layer).collect::<Result<Vec<_>>>()?.concat();
    let figure = cases.iter().map(|case| case.0).sum::<f64>() / cases.len() as f64;
    let mean = Count { what: format!("{WHAT}, mean"), figure, limit: MEAN, cases: cases.len().to_string() };
    Ok(vec![mean, Count::worst("The same, worst", WORST, cases)?])
}

fn of_layer([n, k]: [usize; 2]) -> Result<Vec<(f64, String)>> {
    let plan = models::plan("h100", "W4A16".parse()?, [n, k])?;
    let model = CostModel::new(Device::open("sim:h100")?.info(), plan.arithmetic().target);
    let case = |m| {
        let (tiling, work) = (models::first_choice(&plan, RowRange::of(m))?, plan.workload_at(m));
        let cycles = model.cycles(&work, tiling).ok_or("a default does not fit")?;
        Ok((model.unevenness(&work, tiling), format!("{m}x{n}x{k}, {tiling}, {cycles:.0} cycles by the model")))
    };
    (40..=512).step_by(8).map(case).collect()
}
