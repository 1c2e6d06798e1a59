//! Fits the cost model's constants to timings.
//!
//! The model of a time is `launch_microseconds + cycles / megahertz`. Errors and constants are taken as logarithms, so
//! a short call counts as much as a long one, and every constant stays positive.

use bittile::{CostConstants, CostModel, Result, Tiling, Workload};
use serde::Serialize;

use super::least_squares::{root_mean_square, solve};
use super::{Basis, Report, Verdict};
use crate::invalid;

/// What the fit starts from for the two numbers that the model itself has no need of.
const MEGAHERTZ: f64 = 1600.0;
const LAUNCH_MICROSECONDS: f64 = 2.0;

#[derive(Clone, Copy)]
struct Parameters {
    model: CostConstants,
    megahertz: f64,
    launch_microseconds: f64,
}

type Field = fn(&mut Parameters) -> &mut f64;

const FITTED: [(&str, Field); 10] = [
    ("float_mma_rate", |p| &mut p.model.float_mma_rate),
    ("warpgroup_rate", |p| &mut p.model.warpgroup_rate),
    ("memory_rate", |p| &mut p.model.memory_rate),
    ("l2_rate", |p| &mut p.model.l2_rate),
    ("latency", |p| &mut p.model.latency),
    ("stall_cycles", |p| &mut p.model.stall_cycles),
    ("fetch_cycles", |p| &mut p.model.fetch_cycles),
    ("outside_loop", |p| &mut p.model.outside_loop),
    ("megahertz", |p| &mut p.megahertz),
    ("launch_microseconds", |p| &mut p.launch_microseconds),
];

/// The constants that explain a report best.
#[derive(Clone, Debug, Serialize)]
pub struct Fit {
    /// The GPU's model.
    pub gpu: String,
    /// Whether the times mean anything.
    pub basis: Basis,
    /// How many were used.
    pub timings: usize,
    /// The root mean square of ln(modelled / timed) with today's constants.
    pub error_before: f64,
    /// The same with the fitted ones.
    pub error_after: f64,
    /// Each constant.
    pub constants: Vec<FittedConstant>,
}

/// One constant of the model.
#[derive(Clone, Debug, Serialize)]
pub struct FittedConstant {
    /// Its name in the model's source.
    pub name: &'static str,
    /// Its value today.
    pub current: f64,
    /// Its best value.
    pub fitted: f64,
    /// The standard error of that value's logarithm. Near 1, the timings say nothing of it.
    pub uncertainty: f64,
}

struct Observation {
    work: Workload,
    tiling: Tiling,
    microseconds: f64,
}

impl Parameters {
    fn of(model: &CostModel) -> Self {
        Self { model: model.constants(), megahertz: MEGAHERTZ, launch_microseconds: LAUNCH_MICROSECONDS }
    }

    /// With each fitted one multiplied by the exponential of its entry.
    fn scaled(mut self, logarithms: &[f64]) -> Self {
        FITTED.iter().zip(logarithms).for_each(|((_, field), logarithm)| *field(&mut self) *= logarithm.exp());
        self
    }

    fn microseconds(&self, model: CostModel, work: &Workload, tiling: Tiling) -> Option<f64> {
        Some(self.launch_microseconds + model.with_constants(self.model).cycles(work, tiling)? / self.megahertz)
    }
}

/// Fits to the unedited rows of layers that launch only their GEMM.
pub fn fit(report: &Report) -> Result<Fit> {
    let gpu = &report.header.gpu;
    let model = CostModel::new(gpu, gpu.target()?);
    let observations = observations(report, &model)?;
    let needed = 2 * FITTED.len();
    if observations.len() < needed {
        let found = observations.len();
        return Err(invalid(format!("a fit needs {needed} timings of a GEMM alone, and there are {found}")));
    }
    let mut start = Parameters::of(&model);
    let residuals = |logarithms: &[f64]| -> Vec<f64> {
        let parameters = start.scaled(logarithms);
        let residual = |seen: &Observation| {
            let modelled = parameters.microseconds(model, &seen.work, seen.tiling);
            (modelled.expect("what fits does not depend on the constants") / seen.microseconds).ln()
        };
        observations.iter().map(residual).collect()
    };
    let solution = solve(FITTED.len(), residuals);
    let error_before = root_mean_square(&residuals(&[]));
    let error_after = root_mean_square(&residuals(&solution.values));

    let mut end = start.scaled(&solution.values);
    let constant = |(&(name, field), uncertainty): (&(_, Field), _)| FittedConstant {
        name,
        current: *field(&mut start),
        fitted: *field(&mut end),
        uncertainty,
    };
    Ok(Fit {
        gpu: gpu.name.clone(),
        basis: report.header.basis,
        timings: observations.len(),
        error_before,
        error_after,
        constants: FITTED.iter().zip(solution.errors).map(constant).collect(),
    })
}

fn observations(report: &Report, model: &CostModel) -> Result<Vec<Observation>> {
    let mut all = Vec::new();
    for row in report.rows.iter().filter(|row| !row.edited) {
        let Verdict::Ok { tile: Some(tiling), microseconds } = row.verdict else { continue };
        let Some(plan) = row.subject.plan(&report.header.gpu)? else { continue };
        let rows = row.subject.shape[0];
        let Tiling { m, n, k, warps, stages, blocks, split, .. } = tiling;
        let in_range = [m, n, k, warps, stages - 1, blocks, split].iter().all(|side| (1..=1024).contains(side));
        if !in_range || rows == 0 || microseconds.median <= 0.0 {
            return Err(invalid(format!("{} cannot have taken {} µs with {tiling}", row.subject, microseconds.median)));
        }
        let work = plan.workload_at(rows);
        let alone = plan.arithmetic().input.is_none() && !plan.gathers_columns();
        if alone && model.cycles(&work, tiling).is_some() {
            all.push(Observation { work, tiling, microseconds: microseconds.median });
        }
    }
    Ok(all)
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use bittile::Device;

    use super::super::questions::COST_MODEL;
    use super::super::{Header, Row};
    use super::*;
    use crate::bench::Timing;

    /// How far each constant of the made-up GPU is from today's.
    const FACTORS: [f64; FITTED.len()] = [0.8, 0.9, 1.15, 1.3, 0.7, 1.4, 2.0, 1.5, 1.1, 1.6];

    /// Fits the rows that a real run would take, with the model's own times, each off by up to `noise`.
    fn fit_made_up(gpu: &str, noise: f64) -> Result<Fit> {
        let device = Device::open(gpu)?;
        let model = CostModel::new(device.info(), device.info().target()?);
        let today = Parameters::of(&model);
        let truth = today.scaled(&FACTORS.map(f64::ln));
        let mut rng = fastrand::Rng::with_seed(0);
        let mut rows = Vec::new();
        for subject in COST_MODEL[0].subjects() {
            let plan = subject.plan(device.info())?.expect("they are layers");
            for arm in COST_MODEL[0].arms {
                let tiling = arm.choice.candidates(&plan, &model, subject.shape[0])[0];
                let exact = truth.microseconds(model, &plan.workload_at(subject.shape[0]), tiling).expect("it fits");
                let microseconds = Timing::of(vec![exact * (1.0 + noise * (2.0 * rng.f64() - 1.0))]);
                let verdict = Verdict::Ok { tile: Some(tiling), microseconds };
                rows.push(Row {
                    question: String::new(),
                    arm: String::new(),
                    edited: false,
                    subject: subject.clone(),
                    verdict,
                });
            }
        }
        fit(&Report { header: Header::new(&device), rows })
    }

    #[test]
    fn exact_times_give_back_every_constant() -> Result<()> {
        let fit = fit_made_up("sim:h100", 0.0)?;
        assert!(fit.error_before > 0.05 && fit.error_after < 1e-4, "{fit:#?}");
        for (constant, factor) in fit.constants.iter().zip(FACTORS) {
            assert!((constant.fitted / (factor * constant.current) - 1.0).abs() < 0.01, "{fit:#?}");
        }
        Ok(())
    }

    #[test]
    fn noisy_times_give_constants_within_their_uncertainty_and_leave_unused_ones_alone() -> Result<()> {
        let fit = fit_made_up("sim:a100", 0.03)?;
        for (constant, factor) in fit.constants.iter().zip(FACTORS) {
            assert!(
                (constant.fitted / (factor * constant.current)).ln().abs() < 3.0 * constant.uncertainty,
                "{fit:#?}"
            );
        }
        let [mma, warpgroup, ..] = &fit.constants[..] else { unreachable!() };
        assert!(
            mma.uncertainty < 0.2 && warpgroup.uncertainty > 0.99 && warpgroup.fitted == warpgroup.current,
            "{fit:#?}"
        );
        Ok(())
    }
}
