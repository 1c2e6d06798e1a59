//! The search itself: rank, compile on all cores, check, time, and save after every candidate.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bittile_compiler::Tiling;
use bittile_formats::in_pool;
use rayon::prelude::*;

use super::choose::ATTEMPTS;
use super::timer::Timer;
use super::{Basis, Bench, Outcome, Problem, Record, Report, Trial, Tunable, Verdict, code_of};
use crate::{Cache, Device, Error, Result, Stream, Variant};

/// Turns the model's cycles into a time.
const NOMINAL_MEGAHERTZ: f64 = 1600.0;
/// How many candidates of one tile size are tried before other sizes get their turn.
const ALIKE: usize = 3;

/// Where a run of the tuner has got to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The problem in hand.
    pub label: &'a str,
    /// Candidates dealt with, over all problems.
    pub done: usize,
    /// How many there are at most.
    pub total: usize,
}

/// Finds the fastest correct tiling of each problem, and keeps every result in the device's cache.
///
/// What the cache already knows is not tried again, so an interrupted run resumes and a larger one extends it.
#[derive(Clone, Debug)]
pub struct Tuner {
    device: Device,
    candidates: usize,
    budget: Option<Duration>,
}

impl Tuner {
    /// A tuner that tries 16 candidates for each problem. On the simulator, which cannot overrule the model, it tries 2.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), candidates: if device.is_simulated() { 2 } else { 16 }, budget: None }
    }

    /// Sets how many candidates that fit are tried for each problem.
    #[must_use]
    pub fn candidates(self, candidates: usize) -> Self {
        Self { candidates: candidates.clamp(1, 1 << 20), ..self }
    }

    /// Starts no new work after this long, and shares the time evenly among the problems.
    #[must_use]
    pub fn budget(self, budget: Duration) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Tunes one problem.
    pub fn tune(&self, job: impl Tunable) -> Result<Report> {
        self.tune_all(vec![Box::new(job)], |_| {})
    }

    /// Tunes the problems in order, equal ones once. Each job is dropped as soon as it is done.
    pub fn tune_all<'a>(&self, jobs: Vec<Box<dyn Tunable + 'a>>, mut progress: impl FnMut(Progress)) -> Result<Report> {
        let (started, cache) = (Instant::now(), self.device.cache());
        let stream = Stream::new(&self.device)?;
        let jobs = distinct(&cache, jobs)?;
        let basis = if self.device.is_simulated() { Basis::Modelled } else { Basis::Measured };
        let timer = (basis == Basis::Measured).then(|| Timer::new(&self.device)).transpose()?;
        // The timer's own kernel is no candidate, and is left out of the report.
        let before = cache.counts();
        let (count, mut outcomes) = (jobs.len(), Vec::new());
        for (index, (problem, job, uses)) in jobs.into_iter().enumerate() {
            let left = self.budget.map(|budget| budget.saturating_sub(started.elapsed()));
            let share = left.map(|left| left / (count - index) as u32);
            let record = cache.record(Record::empty(self.device.info(), &problem, basis));
            let mut run = Run { tuner: self, job: &*job, stream: &stream, timer: timer.as_ref(), record, bench: None };
            let (first, total) = (index * self.candidates, count * self.candidates);
            let finished =
                run.search(share, &mut |done| progress(Progress { label: &problem.label, done: first + done, total }))?;
            outcomes.push(Outcome::new(&problem, &*job, uses, run.record, finished));
        }
        Ok(Report::new(self.device.info(), basis, [before, cache.counts()], started.elapsed(), outcomes))
    }
}

type Job<'a> = Box<dyn Tunable + 'a>;

/// One job of each problem, and how many had it.
fn distinct<'a>(cache: &Cache, jobs: Vec<Job<'a>>) -> Result<Vec<(Problem, Job<'a>, usize)>> {
    let (mut places, mut distinct) = (HashMap::new(), Vec::new());
    for job in jobs {
        let problem = job.problem()?;
        cache.claim_tuning(&problem)?;
        let place = *places.entry(problem.key()).or_insert(distinct.len());
        if place == distinct.len() {
            distinct.push((problem, job, 0));
        }
        distinct[place].2 += 1;
    }
    Ok(distinct)
}

/// The tuning of one problem.
struct Run<'a> {
    tuner: &'a Tuner,
    job: &'a dyn Tunable,
    stream: &'a Stream,
    timer: Option<&'a Timer>,
    record: Record,
    /// Made on first use, so that a problem that is already tuned allocates nothing.
    bench: Option<Box<dyn Bench + 'a>>,
}

impl Run<'_> {
    /// Says whether it got to the end within `share` of the time.
    fn search(&mut self, share: Option<Duration>, progress: &mut dyn FnMut(usize)) -> Result<bool> {
        let (started, wanted, target) = (Instant::now(), self.tuner.candidates, self.tuner.device.info().target()?);
        for trial in &mut self.record.trials {
            let check_again = match trial.verdict {
                // It may have been the reference that was wrong.
                Verdict::Wrong { .. } => true,
                Verdict::Faulted { .. } | Verdict::DoesNotFit { .. } => false,
                Verdict::Measured { .. } | Verdict::Modelled { .. } => trial.checks != self.job.checks(),
            };
            trial.outdated = check_again || trial.code != code_of(self.job, target, trial.tiling);
        }
        let order = self.order();
        loop {
            let (done, mut untried) = self.pending(&order);
            progress(if untried.is_empty() { wanted } else { done });
            if untried.is_empty() && self.timer.is_some() {
                untried = self.untried_refinements(&order);
            }
            if untried.is_empty() {
                // Whoever tunes expects the next start to compile nothing, even if the cache was pruned in between.
                let winner = self.record.winner(self.job);
                winner.map(|(trial, _)| build(self.job, &self.tuner.device, trial.tiling)).transpose()?;
                return Ok(true);
            }
            if share.is_some_and(|share| started.elapsed() >= share) {
                return Ok(false);
            }
            let batch = &untried[..untried.len().min(in_pool(rayon::current_num_threads))];
            let (job, device) = (self.job, &self.tuner.device);
            let built: Vec<_> = in_pool(|| batch.par_iter().map(|&tiling| build(job, device, tiling)).collect());
            for (index, (&tiling, loaded)) in batch.iter().zip(built).enumerate() {
                self.try_one(tiling, loaded, code_of(self.job, target, tiling))?;
                progress((done + index + 1).min(wanted));
            }
        }
    }

    /// The default leads, for the gain to be measured against. Then come the winners under an older compiler, and
    /// the model's ranking with its tile sizes mixed, because that is where a model errs most.
    fn order(&self) -> Vec<Tiling> {
        let mut ranked = self.job.candidates();
        let fits = |&tiling: &Tiling| match self.record.trial(tiling).filter(|trial| !trial.outdated) {
            Some(trial) => !matches!(trial.verdict, Verdict::DoesNotFit { .. }),
            None => true,
        };
        let default = ranked.iter().copied().find(fits);
        let earlier =
            self.record.ranking().into_iter().filter(|(trial, _)| trial.outdated).map(|(trial, _)| trial.tiling);
        let mut order: Vec<Tiling> = default.into_iter().chain(earlier.take(ALIKE)).collect();
        let mut seen = HashMap::new();
        let rounds: HashMap<Tiling, usize> = ranked
            .iter()
            .map(|&t| (t, *seen.entry((t.m, t.n, t.warps)).and_modify(|count| *count += 1).or_insert(0) / ALIKE))
            .collect();
        ranked.sort_by_key(|tiling| rounds[tiling]);
        order.extend(ranked);
        let mut listed = std::collections::HashSet::new();
        order.retain(|&tiling| listed.insert(tiling));
        order
    }

    /// How many of the wanted candidates have been run, and those that are still to be.
    fn pending(&self, order: &[Tiling]) -> (usize, Vec<Tiling>) {
        let (mut done, mut refused, mut untried) = (0, 0, Vec::new());
        for &tiling in order {
            if done + untried.len() == self.tuner.candidates || refused == ATTEMPTS + 4 * self.tuner.candidates {
                break;
            }
            match self.record.trial(tiling).filter(|trial| !trial.outdated).map(|trial| &trial.verdict) {
                None => untried.push(tiling),
                Some(Verdict::DoesNotFit { .. }) => refused += 1,
                Some(_) => done += 1,
            }
        }
        (done, untried)
    }

    fn untried_refinements(&self, order: &[Tiling]) -> Vec<Tiling> {
        let ranking = self.record.ranking();
        let fastest = ranking.iter().find(|(trial, _)| !trial.outdated && order.contains(&trial.tiling));
        let mut refinements = fastest.map_or_else(Vec::new, |(trial, _)| self.job.refinements(trial.tiling));
        refinements.retain(|&tiling| self.record.trial(tiling).is_none_or(|trial| trial.outdated));
        refinements
    }

    /// `loaded` keeps the candidate's modules on the device for the bench to find.
    fn try_one(&mut self, tiling: Tiling, loaded: Result<Vec<Variant>>, code: String) -> Result<()> {
        let verdict = match loaded.and_then(|_loaded| self.check_and_time(tiling)) {
            Ok(verdict) => verdict,
            Err(Error::Compile(reason)) => Verdict::DoesNotFit { reason: reason.message },
            Err(error @ (Error::Hazards { .. } | Error::Fault { .. })) => Verdict::Wrong { reason: error.to_string() },
            // Only a fault leaves the context unable to wait.
            Err(error @ Error::Driver { .. }) if self.bench.is_some() && self.stream.synchronize().is_err() => {
                Verdict::Faulted { reason: error.to_string() }
            }
            Err(error) => return Err(error),
        };
        let ruined = matches!(verdict, Verdict::Faulted { .. });
        self.record.insert(Trial { tiling, verdict, outdated: false, code, checks: self.job.checks() });
        self.tuner.device.cache().save_record(&self.record);
        if ruined {
            return Err(Error::invalid(format!(
                "the candidate {tiling} faulted, which ends this process's use of the GPU; tune again to go on without it"
            )));
        }
        Ok(())
    }

    fn check_and_time(&mut self, tiling: Tiling) -> Result<Verdict> {
        let bench = match &mut self.bench {
            Some(bench) => bench,
            empty => empty.insert(self.job.bench(&self.tuner.device)?),
        };
        if let Some(reason) = bench.check(self.stream, tiling)? {
            return Ok(Verdict::Wrong { reason });
        }
        let Some(timer) = self.timer else {
            let modelled_microseconds = self.job.modelled_cycles(tiling).map(|cycles| cycles / NOMINAL_MEGAHERTZ);
            return Ok(Verdict::Modelled { modelled_microseconds });
        };
        let leader = self.record.ranking().first().filter(|(trial, _)| !trial.outdated).map(|&(_, time)| time);
        timer.measure(self.stream, leader, || bench.launch(self.stream))
    }
}

fn build(job: &dyn Tunable, device: &Device, tiling: Tiling) -> Result<Vec<Variant>> {
    job.variants(tiling).into_iter().map(|(family, tiling)| family.build(device, tiling)).collect()
}
