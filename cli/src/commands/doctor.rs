//! `bittile doctor`.

use anyhow::Result;
use bittile_runtime::{Device, DeviceInfo, DeviceSpec};
use serde::Serialize;

use crate::context::Context;
use crate::output::table;

/// Show what is installed and usable
///
/// Fails if the device that other commands would use cannot be opened.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile doctor --device cuda --json")]
pub struct Args {}

#[derive(Serialize)]
struct Report<'a> {
    bittile: &'static str,
    /// Whether LLVM is built in.
    jit: bool,
    /// The device that other commands would use.
    selected: Option<&'a DeviceInfo>,
    gpus: Vec<DeviceInfo>,
    /// Why the driver or a GPU cannot be used.
    problems: Vec<String>,
    simulated_gpus: Vec<&'static str>,
}

pub fn run(Args {}: Args, context: &Context) -> Result<()> {
    let selected = context.device();
    let mut report = Report {
        bittile: env!("CARGO_PKG_VERSION"),
        jit: cfg!(feature = "jit"),
        selected: selected.as_ref().ok().map(|device| device.info()),
        gpus: Vec::new(),
        problems: Vec::new(),
        simulated_gpus: DeviceSpec::simulated_gpus(),
    };
    let count = Device::gpu_count().inspect_err(|error| report.problems.push(error.to_string()));
    for spec in (0..count.unwrap_or(0)).map(DeviceSpec::Cuda) {
        match Device::from_spec(&spec) {
            Ok(gpu) => report.gpus.push(gpu.info().clone()),
            Err(error) => report.problems.push(format!("{spec}: {error}")),
        }
    }
    context.report(&report, || describe(&report))?;
    selected.map(drop)
}

fn describe(report: &Report) -> String {
    let row = |name: &str, value: String| [name.to_owned(), value];
    let compiler = if report.jit { "built in" } else { "not in this build (the `jit` feature is off)" };
    let simulator = match report.simulated_gpus.as_slice() {
        [] => "not in this build (the `sim` feature is off)".into(),
        gpus => format!("{}, sm_75 to sm_121", gpus.join(", ")),
    };
    let mut rows =
        vec![row("bittile", report.bittile.into()), row("compiler", compiler.into()), row("simulator", simulator)];
    if let Some(DeviceInfo { driver_version: Some(cuda), max_ptx_version, .. }) = report.gpus.first() {
        rows.push(row("driver", format!("CUDA {cuda}, PTX up to {max_ptx_version}")));
    }
    rows.extend(report.gpus.iter().map(|gpu| [gpu.spec.to_string(), summary(gpu)]));
    rows.extend(report.problems.iter().map(|problem| row("problem", problem.clone())));
    rows.push(row(
        "selected",
        report.selected.map_or("none".into(), |info| format!("{} ({})", info.spec, summary(info))),
    ));
    table(&[], rows)
}

fn summary(info: &DeviceInfo) -> String {
    let (memory_gib, shared_kib) = (info.memory_bytes as f64 / f64::from(1 << 30), info.shared_bytes_per_block >> 10);
    let DeviceInfo { name, sm_count, .. } = info;
    format!("{name}, sm_{}, {sm_count} SMs, {memory_gib:.0} GiB, {shared_kib} KiB of shared memory a block", info.sm())
}
