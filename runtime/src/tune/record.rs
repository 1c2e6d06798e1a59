//! What tuning has found out about one problem on one GPU model, candidate by candidate.
//!
//! A record's key has no code in it, so it outlives a compiler. Each trial carries a hash of the code that it ran.

use bittile_compiler::{Target, Tiling, llvm_version};
use serde::{Deserialize, Serialize};

use super::{Problem, Search, Span};
use crate::DeviceInfo;
use crate::cache::{CODE_GENERATOR, Key, key};

/// Where times come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Basis {
    /// Events on a GPU.
    Measured,
    /// The cost model. Such times mean something only beside each other.
    Modelled,
}

impl Basis {
    /// `measured` or `modelled`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Modelled => "modelled",
        }
    }
}

/// What became of one candidate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "verdict")]
#[non_exhaustive]
pub enum Verdict {
    /// It gave the right answer, and was timed on a GPU.
    Measured {
        /// The median time.
        microseconds: f64,
        /// How many runs that is the median of. A clear loser gets few.
        samples: u32,
    },
    /// It gave the right answer on the simulator, which measures no time.
    Modelled {
        /// The cost model's time, if it has one for this tiling.
        modelled_microseconds: Option<f64>,
    },
    /// The compiler refused it.
    DoesNotFit {
        /// The compiler's words.
        reason: String,
    },
    /// It gave a wrong answer, or the simulator caught it breaking a rule. Each run of the tuner checks it again.
    Wrong {
        /// What was seen.
        reason: String,
    },
    /// It faulted on a GPU, which ends the process's use of it. It is not run again until its code changes.
    Faulted {
        /// The driver's words.
        reason: String,
    },
}

impl Verdict {
    /// What candidates that passed are ranked by: microseconds, or infinity where the model has no figure.
    pub(crate) fn time(&self) -> Option<f64> {
        match *self {
            Self::Measured { microseconds, .. } => Some(microseconds),
            Self::Modelled { modelled_microseconds } => Some(modelled_microseconds.unwrap_or(f64::INFINITY)),
            Self::DoesNotFit { .. } | Self::Wrong { .. } | Self::Faulted { .. } => None,
        }
    }

    /// Why a candidate that compiles must not be used.
    pub(crate) fn fault(&self) -> Option<&str> {
        match self {
            Self::Wrong { reason } | Self::Faulted { reason } => Some(reason),
            Self::Measured { .. } | Self::Modelled { .. } | Self::DoesNotFit { .. } => None,
        }
    }
}

/// One candidate and its verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trial {
    /// The candidate.
    pub tiling: Tiling,
    /// What became of it.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// Whether the kernel, the compiler or the check is known to have changed since.
    pub outdated: bool,
    pub(crate) code: String,
    /// What [`Tunable::checks`](super::Tunable::checks) said.
    pub(crate) checks: String,
}

/// The hash of all code that a candidate runs.
pub(crate) fn code_of(search: &dyn Search, target: Target, tiling: Tiling) -> String {
    let text = |(family, tiling): (crate::Family, Tiling)| match family.trace(target, tiling) {
        Ok(traced) => traced.to_string(),
        Err(_) => String::new(),
    };
    let ir: String = search.variants(tiling).into_iter().map(text).collect();
    key(&[&CODE_GENERATOR, &llvm_version().unwrap_or_default(), &ir]).to_hex()[..32].to_owned()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(default = "first_format")]
    pub format: u32,
    pub label: String,
    /// The problem's subject.
    pub problem: String,
    /// Format 1 has this in `problem`.
    #[serde(default)]
    pub rows: Span,
    pub gpu: String,
    pub sm: u32,
    pub multiprocessors: u32,
    pub basis: Basis,
    pub trials: Vec<Trial>,
}

fn first_format() -> u32 {
    1
}

impl Record {
    pub const FORMAT: u32 = 2;

    pub fn empty(gpu: &DeviceInfo, problem: &Problem, basis: Basis) -> Self {
        Self {
            label: format!("{}, M {}, {}, {}", problem.label, problem.rows, gpu.name, basis.name()),
            format: Self::FORMAT,
            problem: problem.subject.clone(),
            rows: problem.span,
            gpu: gpu.name.clone(),
            sm: gpu.sm(),
            multiprocessors: gpu.sm_count,
            basis,
            trials: Vec::new(),
        }
    }

    /// The basis is part of it, so modelled results cannot displace measured ones.
    pub fn key(&self) -> Key {
        let rows = format!("{}..={}", self.rows.first, self.rows.last);
        key(&[&self.problem, &rows, &self.gpu, &self.multiprocessors.to_string(), self.basis.name()])
    }

    /// Whether its tilings do for `problem`.
    pub fn serves(&self, problem: &Problem) -> bool {
        self.problem == problem.subject && self.rows.serves(problem.span)
    }

    pub fn trial(&self, tiling: Tiling) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.tiling == tiling)
    }

    pub fn insert(&mut self, trial: Trial) {
        match self.trials.iter_mut().find(|old| old.tiling == trial.tiling) {
            Some(old) => *old = trial,
            None => self.trials.push(trial),
        }
    }

    /// Adds the trials of tilings that this record lacks.
    pub fn absorb(&mut self, other: Self) {
        for trial in other.trials {
            if self.trial(trial.tiling).is_none() {
                self.trials.push(trial);
            }
        }
    }

    /// The current trial that `search` will run with, and its time. The model's order decides among modelled ones.
    pub fn winner(&self, search: &dyn Search) -> Option<(&Trial, f64)> {
        let mut passed = self.ranking();
        passed.retain(|(trial, _)| !trial.outdated);
        if self.basis == Basis::Modelled {
            let order = search.candidates();
            passed.sort_by_key(|(trial, _)| order.iter().position(|&t| t == trial.tiling).unwrap_or(usize::MAX));
        }
        passed.first().copied()
    }

    /// The trials that passed, with their times, from the fastest. Outdated ones come last.
    pub fn ranking(&self) -> Vec<(&Trial, f64)> {
        let mut passed: Vec<_> = self.trials.iter().filter_map(|trial| Some((trial, trial.verdict.time()?))).collect();
        passed.sort_by(|(a, a_time), (b, b_time)| a.outdated.cmp(&b.outdated).then(a_time.total_cmp(b_time)));
        passed
    }
}
