//! The tuner at a terminal: the options and the progress bar that `bittile tune` and users' programs share.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use bittile::tune::{Report, Tunable, Tuner};
use bittile::{Device, Error, Result};
use bittile_formats::replace_file;
use indicatif::{ProgressBar, ProgressStyle};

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
