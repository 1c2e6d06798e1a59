//! `bittile tune`.

use anyhow::{Result, ensure};
use bittile_tools::tune::Command;

use crate::context::Context;
use crate::workload::Workload;

/// Find the fastest correct kernel for each layer and range of M, and keep it in the cache
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile tune Llama-3-8B-W4A16 --budget 60\n  \
    bittile tune --scheme W4A16 --shape 8192x8192 --m 1,16,256 --plot speed.svg")]
pub struct Args {
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    tuner: Command,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    args.tuner.plot.iter().try_for_each(|plot| context.expect_apart(plot, |file| args.workload.owns_file(file)))?;
    let device = context.device()?;
    let report = args.tuner.run(device, args.workload.jobs(device.info(), true)?)?;
    context.report(&report, || report.to_string())?;
    let hopeless = report.results.iter().filter(|outcome| outcome.finished && outcome.winner.is_none()).count();
    ensure!(hopeless == 0, "no candidate passed for {hopeless} of {} problems", report.results.len());
    Ok(())
}
