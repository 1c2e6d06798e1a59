//! `bittile replay`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bittile_runtime::Device;
use bittile_tools::replay::{Case, Check, Report};

use crate::context::{Context, is_among};
use crate::output::table;

/// Run a recorded launch of a PTX kernel, and check its values and its ordering
///
/// Runs on a simulated GPU of the case's target unless --device says otherwise. Fails on a wrong value, or on a hazard
/// that the case does not list as a deviation.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile replay ptx-corpus/sm80_w4a16 --output buffers.safetensors")]
pub struct Args {
    /// A folder with kernel.ptx, launch.json and data.safetensors
    case_dir: PathBuf,
    /// Write the buffers, by name, to this safetensors file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Check values only
    #[arg(long)]
    no_hazards: bool,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let case = Case::read(&args.case_dir)?;
    args.output.iter().try_for_each(|path| context.expect_apart(path, |output| is_among(output, case.files())))?;
    let device = context.device_or(|| Device::from_spec(&case.simulated_device()?))?;
    device.set_hazard_checks(!args.no_hazards);
    let outcome = case.run(device)?;
    if let Some(path) = args.output {
        outcome.save(path)?;
    }
    let report = &outcome.report;
    context.report(report, || describe(report, device.is_simulated() && !args.no_hazards))?;
    if !report.passed {
        let mismatches = report.checks.iter().filter_map(|check| Some(format!("mismatch in {}", mismatch(check)?)));
        let hazards = report.hazards.iter().map(|hazard| format!("hazard: {hazard}"));
        bail!("{} failed:\n  {}", report.case, mismatches.chain(hazards).collect::<Vec<_>>().join("\n  "));
    }
    Ok(())
}

fn mismatch(check: &Check) -> Option<String> {
    let first = check.first_mismatch?;
    Some(format!("`{}`: element {} is {}, not {}", check.buffer, first.index, first.got, first.expected))
}

fn describe(report: &Report, hazards_checked: bool) -> String {
    let rows = report.checks.iter().map(|c| [c.buffer.clone(), c.elements.to_string(), c.mismatches.to_string()]);
    let mut lines = vec![table(&["buffer", "elements", "wrong"], rows)];
    if let Some(first) = report.deviations.first() {
        lines.push(format!("{} deviation(s) that the case lists, such as {first}", report.deviations.len()));
    }
    let verdict = if report.passed { "passed" } else { "FAILED" };
    let hazards = if hazards_checked { format!("{} hazard(s)", report.hazards.len()) } else { "values only".into() };
    lines.push(format!("{} {verdict} on {} ({hazards})", report.case, report.device));
    lines.join("\n")
}
