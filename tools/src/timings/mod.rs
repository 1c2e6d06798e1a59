//! Times the alternatives of design questions side by side, and fits the cost model to the result.

mod fit;
mod least_squares;
mod questions;
mod report;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bittile::{Cache, Device, Error, Result, Stream, Tiling};
use bittile_formats::in_pool;
use bittile_kernels::LinearOptions;
pub use fit::{Fit, FittedConstant, fit};
use questions::{Arm, CHOICES, COST_MODEL, Question, in_turns};
use rayon::prelude::*;
pub use report::{Basis, Header, Report, Row, Verdict};

use crate::bench::{LAUNCHES, Stopwatch, Timing};
use crate::choice::Choice;
use crate::invalid;
use crate::subject::{Input, Subject, Weights, is_rehearsal};

const SAMPLES: usize = 15;
/// Copies of an MLP's or a block's weights in one graph. They take far longer to load than a layer's.
const BLOCK_LAUNCHES: usize = 4;

/// One call, to be timed with each alternative of one question.
pub struct Comparison {
    group: &'static str,
    question: &'static Question,
    subject: Subject,
}

impl Comparison {
    /// All of them, the most valuable first. Questions take turns, so that a run that is cut short has some of each.
    pub fn all() -> Vec<Self> {
        let of_group = |(group, questions): (_, &'static [Question])| {
            in_turns(questions.iter().map(|question| {
                question.subjects().into_iter().map(|subject| Self { group, question, subject }).collect()
            }))
        };
        [("choice", CHOICES), ("cost model", COST_MODEL)].into_iter().flat_map(of_group).collect()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}: {}", self.group, self.question.name, self.subject)
    }
}

/// Times comparisons on one GPU.
pub struct Timer {
    watch: Stopwatch,
}

/// An arm whose answer was right.
struct Timed {
    tiling: Option<Tiling>,
    microseconds: Timing,
    output: Vec<u8>,
}

impl Timer {
    /// Gives the device a cache of its own, so that no tuning result changes what the default is.
    pub fn new(device: &Device) -> Result<Self> {
        if device.is_simulated() {
            return Err(invalid(format!("{device} is simulated, and measures no time")));
        }
        device.set_cache(Cache::in_memory());
        let samples = if is_rehearsal(device) { 1 } else { SAMPLES };
        Ok(Self { watch: Stopwatch::new(&Stream::new(device)?, samples)? })
    }

    fn device(&self) -> &Device {
        self.watch.stream.device()
    }

    /// Passes `record` a row for each arm, as soon as it has one.
    pub fn compare(&self, comparison: &Comparison, mut record: impl FnMut(Row)) -> Result<()> {
        let device = self.device();
        let question = comparison.question;
        let subject = comparison.subject.sized_for(device);
        let weights = subject.weights()?;
        let input = weights.input(device, subject.shape[0], 2)?;
        let choose = |arm: &Arm| arm.choice.options(device, &subject);
        let chosen: Vec<_> = in_pool(|| question.arms.par_iter().map(choose).collect());

        let mut first_output = None;
        for (arm, chosen) in question.arms.iter().zip(chosen) {
            let timed = chosen.and_then(|(options, _gemm)| self.time_arm(arm, &weights, &input, options));
            let verdict = match timed {
                Ok(None) => Verdict::Skipped { reason: "the kernels have nothing to turn off".into() },
                Ok(Some(timed)) if arm.edit.is_some() && first_output.as_ref() != Some(&timed.output) => {
                    Verdict::Failed { reason: "the bits differ from those of the first arm".into() }
                }
                Ok(Some(Timed { tiling, microseconds, output })) => {
                    first_output.get_or_insert(output);
                    Verdict::Ok { tile: tiling, microseconds }
                }
                Err(error @ (Error::Refused(_) | Error::Compile(_))) => Verdict::Skipped { reason: error.to_string() },
                Err(error) => Verdict::Failed { reason: error.to_string() },
            };
            record(Row {
                question: question.name.into(),
                arm: arm.name.into(),
                edited: arm.edit.is_some(),
                subject: subject.clone(),
                verdict,
            });
        }
        Ok(())
    }

    /// Gives `None` if the arm's edit changes nothing.
    fn time_arm(&self, arm: &Arm, weights: &Weights, input: &Input, options: LinearOptions) -> Result<Option<Timed>> {
        let Some(edit) = arm.edit else { return self.time(weights, input, options, arm.choice).map(Some) };
        let changed = Arc::new(AtomicBool::new(false));
        let witness = changed.clone();
        // SAFETY: an arm's edit neither adds nor moves an access to memory.
        let editing =
            unsafe { Cache::editing(move |ptx, launch| _ = witness.fetch_or(edit(ptx, launch), Ordering::Relaxed)) };
        let usual = self.device().cache();
        self.device().set_cache(editing);
        let timed = self.time(weights, input, options, arm.choice);
        self.device().set_cache(usual);
        Ok(Some(timed?).filter(|_| changed.load(Ordering::Relaxed)))
    }

    /// Each launch of the graph has its own copy of the weights, and so meets them cold. A wrong answer is an error.
    fn time(&self, weights: &Weights, input: &Input, options: LinearOptions, choice: Choice) -> Result<Timed> {
        let stream = &self.watch.stream;
        let launches = match weights {
            _ if is_rehearsal(self.device()) => 1,
            Weights::Layer(_) => LAUNCHES,
            Weights::Mlp(_) | Weights::Block(_) => BLOCK_LAUNCHES,
        };
        let copies = weights.load_copies(input, options, choice, launches)?;
        let workspace = copies[0].workspace(input)?;
        [input.out.buffer(), &workspace].into_iter().try_for_each(|buffer| buffer.poison(stream))?;
        let microseconds =
            self.watch.time(launches, |copy| copies[copy].forward(stream, &input.x, &input.out, &workspace))?;
        if let Some(mismatch) = input.mismatch(stream)? {
            return Err(invalid(format!("the answer is wrong: {mismatch}")));
        }
        Ok(Timed { tiling: copies[0].tiling(input), microseconds, output: input.out.to_bytes(stream)? })
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use bittile::CostModel;

    use super::*;

    /// A rehearsal shrinks the shapes, so nothing else would show an arm that a real run has to skip.
    #[test]
    fn every_arm_has_candidates_at_full_size_on_hopper() -> Result<()> {
        let device = Device::open("sim:h100")?;
        for comparison in Comparison::all() {
            let Some(plan) = comparison.subject.plan(device.info())? else { continue };
            let model = CostModel::new(device.info(), plan.arithmetic().target);
            for arm in comparison.question.arms {
                let candidates = arm.choice.candidates(&plan, &model, comparison.subject.shape[0]);
                assert!(!candidates.is_empty(), "{comparison}, {}", arm.name);
            }
        }
        Ok(())
    }
}
