//! Runs a numbered list of checks on a GPU, so that another process can go on where a fault or a hang has ended one.
//!
//! The lines of `--log` are what `scripts/supervise.sh` reads: `WORD N/TOTAL TEXT`, where the word is `begin` before a
//! check, and `ok`, `skipped` or `FAILED` after it.

use anyhow::{Result, ensure};
use bittile_runtime::{Device, Stream};

use crate::layers::progress;
use crate::output::note;

#[derive(clap::Args)]
pub struct Steps {
    /// Only the checks whose family or name contains this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Start at this check, counted from 1, to go on after a fault or a hang
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    from: u32,
    /// Print a line on standard error before and after each check
    #[arg(long)]
    log: bool,
}

/// How a check ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ok,
    Skipped,
    Failed,
}

/// What came of a list of checks.
pub struct Tally {
    ran: usize,
    failures: Vec<String>,
    /// The first check that a fault kept from running.
    resume_at: Option<usize>,
}

impl Steps {
    /// Those of `checks` that `--only` asks for.
    pub fn select<T>(&self, mut checks: Vec<T>, name: impl Fn(&T) -> String) -> Result<Vec<(String, T)>> {
        let text = self.only.as_deref().unwrap_or_default();
        checks.retain(|check| name(check).contains(text));
        ensure!(!checks.is_empty(), "no check has {text:?} in its family or name");
        ensure!(self.from as usize <= checks.len(), "there are only {} checks to start from", checks.len());
        Ok(checks.into_iter().map(|check| (name(&check), check)).collect())
    }

    /// Runs each check from `--from` on, until one leaves the GPU unusable. `run` gives its status and what to log.
    pub fn run<'a, T>(
        &self,
        device: &Device,
        checks: &'a [(String, T)],
        mut run: impl FnMut(&'a T) -> Result<(Status, String)>,
    ) -> Result<Tally> {
        let mut tally = Tally { ran: 0, failures: Vec::new(), resume_at: None };
        let bar = progress(checks.len());
        for ((name, check), number) in bar.wrap_iter(checks.iter()).zip(1..).skip(self.from as usize - 1) {
            let log = |word: &str, text: &str| {
                if self.log {
                    bar.suspend(|| note(format_args!("{word} {number}/{} {}", checks.len(), text.replace('\n', " "))));
                }
            };
            bar.set_message(name.clone());
            log("begin", name);
            let (status, detail) = run(check)?;
            let line = format!("{name}: {detail}");
            tally.ran += 1;
            match status {
                Status::Ok => log("ok", &line),
                Status::Skipped => log("skipped", &line),
                Status::Failed => {
                    log("FAILED", &line);
                    tally.failures.push(line);
                    if number < checks.len() && is_ruined(device) {
                        tally.resume_at = Some(number + 1);
                        break;
                    }
                }
            }
        }
        bar.finish_and_clear();
        Ok(tally)
    }
}

/// After a kernel's fault, the driver fails every call that the process makes.
fn is_ruined(device: &Device) -> bool {
    Stream::new(device).and_then(|stream| stream.synchronize()).is_err()
}

impl Tally {
    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }

    /// An error that lists the failures, if there were any.
    pub fn into_result(self) -> Result<()> {
        let advice = |next| format!("\nthat fault ended this process's use of the GPU; go on with --from {next}");
        let advice = self.resume_at.map(advice).unwrap_or_default();
        let Self { ran, failures, .. } = &self;
        ensure!(self.passed(), "{} of {ran} checks failed:\n  {}{advice}", failures.len(), failures.join("\n  "));
        Ok(())
    }
}
