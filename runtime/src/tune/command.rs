//! The tuner at a terminal: the options, the progress bar and the table that `bittile tune` and users' programs share.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use bittile_formats::replace_file;
use comfy_table::Table;
use indicatif::{ProgressBar, ProgressStyle};

use super::{Basis, Outcome, Report, Tunable, Tuner, Verdict};
use crate::{Device, Error, Result};

/// The options of `bittile tune`, to be flattened into a `clap` command of your own.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Command {
    /// Start no new work after this long; a later run goes on from there
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub budget: Option<Duration>,
    /// How many candidates to try for each range of M [default: 16, or 2 on the simulator]
    #[arg(long, value_name = "COUNT")]
    pub candidates: Option<std::num::NonZeroUsize>,
    /// Draw the winners' speed against M
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, from 0 up")
}

impl Command {
    /// Tunes `jobs` with a progress bar on standard error, and writes the plot. Print the report with `{}`, or as JSON.
    pub fn run<'a>(&self, device: &Device, jobs: Vec<Box<dyn Tunable + 'a>>) -> Result<Report> {
        let mut tuner = Tuner::new(device);
        if let Some(budget) = self.budget {
            tuner = tuner.budget(budget);
        }
        if let Some(candidates) = self.candidates {
            tuner = tuner.candidates(candidates.get());
        }
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} candidates, {elapsed} {wide_msg}");
        let bar = ProgressBar::new(0).with_style(style.expect("the template is valid"));
        let report = tuner.tune_all(jobs, |progress| {
            bar.set_length(progress.total as u64);
            bar.set_position(progress.done as u64);
            bar.set_message(progress.label.to_owned());
        });
        bar.finish_and_clear();
        let report = report?;
        if let Some(path) = &self.plot {
            let message = |error| format!("cannot write the plot ({error}); the tuning results are kept");
            replace_file(path, |mut file| file.write_all(report.plot().as_bytes()))
                .map_err(|error| Error::File { path: path.clone(), message: message(error) })?;
        }
        Ok(report)
    }
}

/// A table of the winners, then each wrong candidate with its reason, then a summary.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let measured = self.basis == Basis::Measured;
        let figures = ["µs", "GB/s", "TFLOP/s", "gain"]
            .map(|name| if measured { name.into() } else { format!("modelled\n{name}") });
        let mut table = Table::new();
        table.load_style(comfy_table::presets::NOTHING);
        table.set_header(
            ["problem", "M", "winner"].map(String::from).into_iter().chain(figures).chain(["passed".into()]),
        );
        table.add_rows(self.results.iter().map(row));
        writeln!(f, "{}", table.trim_fmt())?;
        for outcome in &self.results {
            let refusals_matter = outcome.finished && outcome.winner.is_none();
            for trial in outcome.trials.iter().filter(|trial| !trial.outdated) {
                let reason = match &trial.verdict {
                    Verdict::Wrong { reason } | Verdict::Faulted { reason } => reason,
                    Verdict::DoesNotFit { reason } if refusals_matter => reason,
                    _ => continue,
                };
                writeln!(f, "rejected for {}, M = {}: {}: {reason}", outcome.label, outcome.m, trial.tiling)?;
            }
        }
        write!(
            f,
            "{}: {} variants compiled and {} cached, in {:.1} s.",
            self.gpu, self.compiled, self.cached, self.seconds
        )?;
        let agreements: Vec<f64> = self.results.iter().filter_map(|outcome| outcome.model_agreement).collect();
        if !agreements.is_empty() {
            let mean = agreements.iter().sum::<f64>() / agreements.len() as f64;
            write!(
                f,
                "\nThe cost model's order agrees with the measured one at {mean:.2} (Kendall's tau, from -1 to 1)."
            )?;
        }
        if !measured {
            f.write_str("\nThe simulator checked the answers. It measures no time: every figure here is modelled.")?;
        }
        if self.finished { Ok(()) } else { f.write_str("\nThe budget ran out; run the same command again to go on.") }
    }
}

fn row(outcome: &Outcome) -> [String; 8] {
    let winner = outcome.winner.as_ref();
    let figure =
        |value: Option<f64>, digits: usize, unit| value.map_or("-".into(), |value| format!("{value:.digits$}{unit}"));
    let current = || outcome.trials.iter().filter(|trial| !trial.outdated);
    [
        if outcome.uses > 1 { format!("{} (x{})", outcome.label, outcome.uses) } else { outcome.label.clone() },
        outcome.m.to_string(),
        winner.map_or("none".into(), |winner| winner.tiling.to_string()),
        figure(winner.and_then(|winner| winner.microseconds), 1, ""),
        figure(winner.and_then(|winner| winner.gb_per_s), 0, ""),
        figure(winner.and_then(|winner| winner.tflop_per_s), 1, ""),
        figure(winner.and_then(|winner| winner.gain), 2, "x"),
        format!("{} of {}", current().filter(|trial| trial.verdict.time().is_some()).count(), current().count()),
    ]
}
