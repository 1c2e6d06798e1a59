//! `bittile selftest`.

use std::time::Instant;

use anyhow::{Result, ensure};
use bittile_runtime::DeviceInfo;
use bittile_tools::selftest::{self, Outcome};
use serde::Serialize;

use crate::context::Context;
use crate::layers::progress;
use crate::output::table;

/// Run every kernel family on the device against an f64 reference
///
/// A scheme that the GPU cannot run is listed as refused, and is no failure.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile selftest --json > selftest.json")]
pub struct Args {
    /// Only the checks whose family or name contains this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

#[derive(Serialize)]
struct Report<'a> {
    bittile: &'static str,
    gpu: &'a DeviceInfo,
    passed: bool,
    /// Wall-clock time, most of it compiling.
    seconds: f64,
    checks: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    family: &'static str,
    name: &'a str,
    #[serde(flatten)]
    outcome: Outcome,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let (mut checks, text) = (selftest::checks(), args.only.unwrap_or_default());
    checks.retain(|check| check.family().contains(&text) || check.name().contains(&text));
    ensure!(!checks.is_empty(), "no check has {text:?} in its family or name");

    let (device, bar, start) = (context.device()?, progress(checks.len()), Instant::now());
    let mut rows = Vec::new();
    for check in bar.wrap_iter(checks.iter()) {
        bar.set_message(check.name().to_owned());
        rows.push(Row { family: check.family(), name: check.name(), outcome: check.run(device) });
    }
    let faults: Vec<String> =
        rows.iter().filter(|row| row.outcome.is_fault()).map(|row| format!("{}: {}", row.name, row.outcome)).collect();
    let (bittile, seconds) = (env!("CARGO_PKG_VERSION"), start.elapsed().as_secs_f64());
    let report = Report { bittile, gpu: device.info(), passed: faults.is_empty(), seconds, checks: rows };
    context.report(&report, || describe(&report))?;
    ensure!(report.passed, "{} of {} checks failed:\n  {}", faults.len(), checks.len(), faults.join("\n  "));
    Ok(())
}

fn describe(report: &Report) -> String {
    let rows = report.checks.iter().map(|row| [row.family.into(), row.name.into(), row.outcome.to_string()]);
    let count = |is: fn(&Outcome) -> bool| report.checks.iter().filter(|row| is(&row.outcome)).count();
    let (passed, failed) = (count(|outcome| matches!(outcome, Outcome::Passed(_))), count(Outcome::is_fault));
    let (refused, device) = (report.checks.len() - passed - failed, &report.gpu.spec);
    let checks = table(&["family", "check", "result"], rows);
    format!("{checks}\n{passed} passed, {failed} failed and {refused} refused on {device}")
}
