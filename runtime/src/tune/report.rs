//! What a run of the tuner found, as plain data. Its JSON is what `--json` prints.

use std::time::Duration;

use bittile_compiler::Tiling;
use serde::Serialize;

use super::{Basis, Problem, Record, Trial, Tunable, Verdict};
use crate::{CacheCounts, DeviceInfo};

/// The result of one run of a [`Tuner`](super::Tuner).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The name that opens the device.
    pub device: String,
    /// The GPU's model.
    pub gpu: String,
    /// Whether every time and rate here is measured or modelled.
    pub basis: Basis,
    /// Variants that this run compiled.
    pub compiled: usize,
    /// Variants that it took from the disk or a bundle instead.
    pub cached: usize,
    /// How long it took.
    pub seconds: f64,
    /// Whether no problem was cut short by the budget.
    pub finished: bool,
    /// One for each distinct problem.
    pub results: Vec<Outcome>,
}

impl Report {
    pub(super) fn new(
        gpu: &DeviceInfo,
        basis: Basis,
        [before, after]: [CacheCounts; 2],
        time: Duration,
        results: Vec<Outcome>,
    ) -> Self {
        Self {
            device: gpu.spec.to_string(),
            gpu: gpu.name.clone(),
            basis,
            compiled: after.compiled - before.compiled,
            cached: after.cached - before.cached,
            seconds: time.as_secs_f64(),
            finished: results.iter().all(|outcome| outcome.finished),
            results,
        }
    }
}

/// What is known of one problem, from this run and earlier ones.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The kernel, or the layer's scheme and shape.
    pub label: String,
    /// How many of the jobs had this problem.
    pub uses: usize,
    /// The M that was run.
    pub m: usize,
    /// The first and the last M that the result serves.
    pub rows: [usize; 2],
    /// Whether every wanted candidate has been tried.
    pub finished: bool,
    /// The fastest correct candidate.
    pub winner: Option<Winner>,
    /// The tiling that runs untuned.
    pub default: Option<Tiling>,
    /// Kendall's tau between the model's order and the measured one: 1 if they agree on every pair of candidates, and
    /// -1 if on none. Absent on the simulator, and with fewer than two candidates.
    pub model_agreement: Option<f64>,
    /// Every candidate tried, with the reason for each rejection.
    pub trials: Vec<Trial>,
}

/// The fastest correct candidate of a problem. The figures are absent where the model has none.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Winner {
    /// Its tiling.
    pub tiling: Tiling,
    /// Whether the figures are measured or modelled.
    pub basis: Basis,
    /// The time of one call.
    pub microseconds: Option<f64>,
    /// Bytes of inputs and outputs over that time.
    pub gb_per_s: Option<f64>,
    /// Operations over that time.
    pub tflop_per_s: Option<f64>,
    /// The default's time over the winner's.
    pub gain: Option<f64>,
}

impl Outcome {
    pub(super) fn new(problem: &Problem, job: &dyn Tunable, uses: usize, record: Record, finished: bool) -> Self {
        let current = |tiling| record.trial(tiling).filter(|trial| !trial.outdated).map(|trial| &trial.verdict);
        let fits = |&tiling: &Tiling| !matches!(current(tiling), Some(Verdict::DoesNotFit { .. }));
        let (default, size) = (job.candidates().into_iter().find(fits), job.size());
        let mut ranking = record.ranking();
        ranking.retain(|(trial, _)| !trial.outdated);
        let winner = record.winner(job).map(|(trial, time)| {
            let time = Some(time).filter(|time| time.is_normal());
            let default_time = default.and_then(current).and_then(Verdict::time).filter(|time| time.is_finite());
            Winner {
                tiling: trial.tiling,
                basis: record.basis,
                microseconds: time,
                gb_per_s: time.map(|time| size.bytes / time / 1e3),
                tflop_per_s: time.map(|time| size.flops / time / 1e6),
                gain: default_time.zip(time).map(|(default, time)| default / time),
            }
        });
        let pairs: Vec<_> =
            ranking.iter().filter_map(|&(trial, time)| Some((job.modelled_cycles(trial.tiling)?, time))).collect();
        let (first, last) = problem.rows.rows().into_inner();
        Self {
            label: problem.label.clone(),
            uses,
            m: size.rows,
            rows: [first, last],
            finished,
            winner,
            default,
            model_agreement: kendall_tau(&pairs).filter(|_| record.basis == Basis::Measured),
            trials: record.trials.clone(),
        }
    }
}

/// Pairs that tie on either side are left out.
fn kendall_tau(points: &[(f64, f64)]) -> Option<f64> {
    let pairs =
        points.iter().enumerate().flat_map(|(index, a)| points[..index].iter().map(move |b| (a.0 - b.0) * (a.1 - b.1)));
    let signs: Vec<f64> = pairs.filter(|&product| product != 0.0).map(f64::signum).collect();
    (!signs.is_empty()).then(|| signs.iter().sum::<f64>() / signs.len() as f64)
}

#[cfg(test)]
mod tests {
    use super::kendall_tau;

    #[test]
    fn agreement_counts_pairs_in_the_same_order() {
        assert_eq!(kendall_tau(&[(1.0, 5.0), (2.0, 6.0), (3.0, 9.0)]), Some(1.0));
        assert_eq!(kendall_tau(&[(1.0, 9.0), (2.0, 6.0), (3.0, 5.0)]), Some(-1.0));
        assert_eq!(kendall_tau(&[(1.0, 6.0), (2.0, 5.0), (3.0, 9.0)]), Some(1.0 / 3.0));
        assert_eq!(kendall_tau(&[(1.0, 6.0), (1.0, 5.0)]), None);
    }
}
