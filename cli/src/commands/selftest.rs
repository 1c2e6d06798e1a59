//! `bittile selftest`.

use std::time::Instant;

use anyhow::Result;
use bittile_runtime::DeviceInfo;
use bittile_tools::selftest::{self, Outcome};
use serde::Serialize;

use super::steps::{Status, Steps};
use crate::context::Context;
use crate::output::table;

/// Run every kernel family on the device against an f64 reference
///
/// A scheme that the GPU cannot run is listed as refused, and is no failure.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile selftest --json > selftest.json")]
pub struct Args {
    /// Instead, repeat full-size launches of each schedule 300 times, and compare their bits
    #[arg(long)]
    stress: bool,
    #[command(flatten)]
    steps: Steps,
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
    let checks = if args.stress { selftest::stress::checks() } else { selftest::checks() };
    let checks = args.steps.select(checks, |check| format!("{}, {}", check.family(), check.name()))?;
    let device = context.device()?;
    let start = Instant::now();
    let mut rows = Vec::new();
    let tally = args.steps.run(device, &checks, |check| {
        let outcome = check.run(device);
        let status = match outcome {
            Outcome::Passed(_) => Status::Ok,
            _ if outcome.is_fault() => Status::Failed,
            _ => Status::Skipped,
        };
        let detail = outcome.to_string();
        rows.push(Row { family: check.family(), name: check.name(), outcome });
        Ok((status, detail))
    })?;
    let report = Report {
        bittile: env!("CARGO_PKG_VERSION"),
        gpu: device.info(),
        passed: tally.passed(),
        seconds: start.elapsed().as_secs_f64(),
        checks: rows,
    };
    context.report(&report, || describe(&report))?;
    tally.into_result()
}

fn describe(report: &Report) -> String {
    let rows = report.checks.iter().map(|row| [row.family.into(), row.name.into(), row.outcome.to_string()]);
    let count = |is: fn(&Outcome) -> bool| report.checks.iter().filter(|row| is(&row.outcome)).count();
    let (passed, failed) = (count(|outcome| matches!(outcome, Outcome::Passed(_))), count(Outcome::is_fault));
    let (refused, device) = (report.checks.len() - passed - failed, &report.gpu.spec);
    let checks = table(&["family", "check", "result"], rows);
    format!("{checks}\n{passed} passed, {failed} failed and {refused} refused on {device}")
}
