//! `bittile fit`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use bittile_tools::timings::{Basis, Fit, FittedConstant, Report, fit};

use crate::context::Context;
use crate::output::table;

/// Fit the cost model's constants to a file of `bittile timings`. It needs no GPU, and changes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile fit timings.jsonl")]
pub struct Args {
    /// The file of timings
    timings: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let read_and_fit = || anyhow::Ok(fit(&Report::parse(&std::fs::read_to_string(&args.timings)?)?)?);
    let fit = read_and_fit().with_context(|| format!("cannot fit to {}", args.timings.display()))?;
    context.report(&fit, || describe(&fit))
}

/// The line that goes above times that were not measured.
pub(super) fn rehearsal_warning(basis: Basis) -> &'static str {
    match basis {
        Basis::Measured => "",
        Basis::Rehearsal => "REHEARSAL: these times are the test driver's, and say nothing of any GPU.\n",
    }
}

fn describe(fit: &Fit) -> String {
    let line = |&FittedConstant { name, current, fitted, uncertainty }: &FittedConstant| {
        [name.into(), format!("{current:.2}"), format!("{fitted:.2}"), format!("{:.0}%", 100.0 * uncertainty)]
    };
    let constants = table(&["constant", "today", "fitted", "uncertainty"], fit.constants.iter().map(line));
    let [before, after] = [fit.error_before, fit.error_after].map(|error| 100.0 * error);
    let Fit { gpu, timings, .. } = fit;
    let warning = rehearsal_warning(fit.basis);
    format!(
        "{warning}{constants}\n{timings} timings of {gpu}: the model is off by {before:.0}% today, and {after:.0}% fitted"
    )
}
