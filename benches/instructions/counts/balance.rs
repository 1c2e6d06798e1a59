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
/// The limit is not worth a tiling to which the model gives this many times the default's time.
const TOO_SLOW: f64 = 1.1;

struct Case {
    figure: f64,
    description: String,
    /// Whether it is over the limit, and every candidate within it is too slow.
    is_faster_uneven: bool,
}

pub fn rows() -> Result<Vec<Count>> {
    let layers = models::layers().into_par_iter().map(of_layer).collect::<Result<Vec<_>>>()?;
    let cases = Vec::from_iter(layers.into_iter().flatten());
    let figure = cases.iter().map(|case| case.figure).sum::<f64>() / cases.len() as f64;
    let mean = Count { what: format!("{WHAT}, mean"), figure, limit: MEAN, cases: cases.len().to_string() };
    let [held, beyond] = [false, true].map(|wanted| {
        let own = cases.iter().filter(|case| case.is_faster_uneven == wanted);
        Vec::from_iter(own.map(|case| (case.figure, case.description.clone())))
    });
    let mut counts = vec![mean, Count::worst("The same, worst but for the next row's cases", WORST, held)?];
    if !beyond.is_empty() {
        let what = format!("The same, where the model gives each tiling within {WORST} over {TOO_SLOW} times the time");
        counts.push(Count::worst(what, f64::INFINITY, beyond)?);
    }
    Ok(counts)
}

fn of_layer([n, k]: [usize; 2]) -> Result<Vec<Case>> {
    let plan = models::plan("h100", "W4A16".parse()?, [n, k])?;
    let model = CostModel::new(Device::open("sim:h100")?.info(), plan.arithmetic().target);
    let mut cases = Vec::new();
    for range in RowRange::all().filter(|range| ROWS.contains(range.rows().end())) {
        let ranked = plan.candidates(range);
        for m in range.rows().filter(|m| m.is_multiple_of(8)) {
            let work = plan.workload_at(m);
            let timed = |&t: &Tiling| Some((t, model.cycles(&work, t)?));
            let (tiling, cycles) = ranked.first().and_then(timed).ok_or("no default fits")?;
            let (figure, mut description) = (model.unevenness(&work, tiling), format!("{m}x{n}x{k}, {tiling}"));
            let even = ranked.iter().filter(|&&t| figure > WORST && model.unevenness(&work, t) <= WORST);
            let price = even.filter_map(timed).map(|(t, own)| (t, own / cycles)).min_by(|a, b| a.1.total_cmp(&b.1));
            description.extend(price.map(|(other, ratio)| format!("; {other} would take {ratio:.2} times as long")));
            cases.push(Case { figure, description, is_faster_uneven: price.is_some_and(|price| price.1 > TOO_SLOW) });
        }
    }
    Ok(cases)
}
