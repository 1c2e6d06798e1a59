//! How evenly the products of a GEMM with a middle number of rows fall on the multiprocessors.

use std::ops::RangeInclusive;

use bittile::prelude::*;
use bittile::{CostModel, RowRange, Tiling};
use rayon::prelude::*;

use super::Count;
use crate::{Result, models};

const WHAT: &str = "H100 W4A16, M = 40 to 512: the busiest SM's multiply-adds over an even share";
const ROWS: RangeInclusive<usize> = 40..=512;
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
    let mut cases = Vec::new();
    for range in RowRange::all().filter(|range| ROWS.contains(range.rows().end())) {
        let ranked = plan.candidates(range);
        for m in range.rows().filter(|m| m.is_multiple_of(8)) {
            let work = plan.workload_at(m);
            let rated = |&t: &Tiling| Some((t, model.cycles(&work, t)?, model.unevenness(&work, t)));
            let (tiling, cycles, figure) = ranked.first().and_then(rated).ok_or("no default fits")?;
            let mut even = ranked.iter().filter_map(rated).filter(|&(.., own)| own <= WORST);
            let price = (figure > WORST).then(|| even.next()).flatten().map(|(other, own, _)| {
                format!("; {other} is within the limit, but the model gives it {:.2} times the time", own / cycles)
            });
            cases.push((figure, format!("{m}x{n}x{k}, {tiling}{}", price.unwrap_or_default())));
        }
    }
    Ok(cases)
}
