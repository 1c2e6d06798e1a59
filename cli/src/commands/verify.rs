//! `bittile verify`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bittile_formats::{Checkpoint, MoeBlock};
use bittile_runtime::{Device, DeviceSpec};
use bittile_tools::ranks::MoeParallel;
use bittile_tools::ranks::MoeSplit;
use bittile_tools::verify::{self, Accuracy};
use serde::Serialize;

use crate::context::Context;
use crate::layers::{Arithmetic, Axis, Sharding, progress, selected};
use crate::moe;
use crate::output::table;

/// Run every quantized layer and MoE block on random input, and compare with an f64 reference
///
/// Fails if a layer cannot run, or if its relative L2 error is above what rounding explains.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile verify Llama-3-8B-W4A16 --layer layers.0. --m 1,256")]
pub struct Args {
    /// The checkpoint's folder, or a file in it
    checkpoint: PathBuf,
    /// Only the layers and blocks whose names contain this
    #[arg(long, value_name = "TEXT")]
    layer: Option<String>,
    /// The numbers of input rows to try
    #[arg(long, value_name = "ROWS", value_delimiter = ',', default_value = "8")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=65536))]
    m: Vec<u32>,
    /// The seed of the input
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    arithmetic: Arithmetic,
    #[command(flatten)]
    described: moe::Described,
    #[command(flatten)]
    sharding: Sharding,
}

#[derive(Serialize)]
struct Report<'a> {
    device: &'a DeviceSpec,
    passed: bool,
    layers: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    scheme: Option<String>,
    /// M, N and K.
    shape: Option<[usize; 3]>,
    ranks: usize,
    split: Option<String>,
    passed: bool,
    #[serde(flatten)]
    accuracy: Option<Accuracy>,
    error: Option<String>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.checkpoint)?;
    let mut names = selected(&checkpoint, args.layer.as_deref())?;
    let blocks: Vec<_> = moe::selected(&checkpoint, args.layer.as_deref(), args.arithmetic, &args.described).collect();
    let both = if args.sharding.tp > 1 { vec![Axis::N, Axis::K] } else { vec![Axis::N] };
    let mut axes = args.sharding.split.map_or(both, |axis| vec![axis]);
    if axes == [Axis::Expert] && !blocks.is_empty() {
        // Such a cut leaves every layer whole.
        (names, axes) = (Vec::new(), Vec::new());
    }
    let cuts = axes.into_iter().map(|axis| args.sharding.along(axis)).collect::<Result<Vec<_>>>()?;
    let (device, bar, mut rows) = (context.device()?, progress(names.len() + blocks.len()), Vec::new());

    for name in names.iter().inspect(|_| bar.inc(1)) {
        bar.set_message(name.clone());
        let layer = args.arithmetic.layer(&checkpoint, name).map_err(|error| error.to_string());
        for (cut, m) in cuts.iter().flat_map(|&cut| args.m.iter().map(move |&m| (cut, m as usize))) {
            let measure = |layer| verify::sharded(device, layer, args.arithmetic.options(), cut, m, args.seed);
            let result =
                layer.as_ref().map_err(String::clone).and_then(|layer| measure(layer).map_err(|e| e.to_string()));
            rows.push(Row {
                name: name.clone(),
                scheme: layer.as_ref().ok().map(|layer| layer.scheme.to_string()),
                shape: layer.as_ref().ok().map(|layer| [m, layer.weights.rows(), layer.weights.cols()]),
                ranks: cut.ranks,
                split: (cut.ranks > 1).then(|| cut.split.to_string().to_lowercase()),
                passed: result.as_ref().is_ok_and(Accuracy::passed),
                accuracy: result.as_ref().ok().copied(),
                error: result.err(),
            });
        }
    }

    for (name, block) in blocks.into_iter().inspect(|_| bar.inc(1)) {
        bar.set_message(name.clone());
        rows.extend(block_rows(&args, device, &name, block.map_err(|error| error.to_string())));
    }
    bar.finish_and_clear();

    let report = Report { device: &device.info().spec, passed: rows.iter().all(|row| row.passed), layers: rows };
    context.report(&report, || describe(&report))?;
    let failures: Vec<String> = report.layers.iter().filter_map(failure).collect();
    ensure!(report.passed, "{} of {} checks failed:\n  {}", failures.len(), report.layers.len(), failures.join("\n  "));
    Ok(())
}

/// A block's checks. Its N and K are both H.
fn block_rows(args: &Args, device: &Device, name: &str, block: Result<MoeBlock, String>) -> Vec<Row> {
    let axes = args.sharding.split.map_or(vec![Axis::N, Axis::Expert], |axis| vec![axis]);
    let mut cuts = moe::cuts(args.sharding.tp as usize, &axes);
    if args.sharding.split.is_none() && block.as_ref().is_ok_and(|block| block.experts.len() < cuts[0].ranks) {
        cuts.truncate(1);
    }
    let row = |(cut, m): (MoeParallel, usize)| {
        let measure = |block| verify::moe::verify(device, block, args.arithmetic.moe_options(), cut, m, args.seed);
        let result = block.as_ref().map_err(String::clone).and_then(|block| measure(block).map_err(|e| e.to_string()));
        Row {
            name: name.to_owned(),
            scheme: block.as_ref().ok().map(moe::scheme_of),
            shape: block.as_ref().ok().map(|block| [m, block.hidden(), block.hidden()]),
            ranks: cut.ranks,
            split: (cut.ranks > 1).then(|| if cut.split == MoeSplit::Experts { "expert" } else { "inner" }.into()),
            passed: result.as_ref().is_ok_and(Accuracy::passed),
            accuracy: result.as_ref().ok().copied(),
            error: result.err(),
        }
    };
    cuts.into_iter().flat_map(|cut| args.m.iter().map(move |&m| (cut, m as usize))).map(row).collect()
}

fn failure(row: &Row) -> Option<String> {
    let wrong = row.accuracy.filter(|accuracy| !accuracy.passed());
    let wrong = wrong.map(|found| format!("the error {:.2e} is above {:.0e}", found.relative_l2, found.tolerance));
    Some(format!("{}: {}", row.name.escape_debug(), wrong.or(row.error.clone())?))
}

fn describe(report: &Report) -> String {
    let line = |row: &Row| {
        let shape = row.shape.map_or(String::new(), |[m, n, k]| format!("{m}x{n}x{k}"));
        let cut = row.split.as_ref().map_or(String::new(), |axis| format!(" in {} along {axis}", row.ranks));
        let figures = |found: Accuracy| [format!("{:.2e}", found.relative_l2), format!("{:.0e}", found.tolerance)];
        let [error, limit] = row.accuracy.map(figures).unwrap_or_default();
        let verdict = if row.passed { "ok" } else { "FAILED" };
        [
            row.name.escape_debug().to_string(),
            row.scheme.clone().unwrap_or_default(),
            shape + &cut,
            error,
            limit,
            verdict.into(),
        ]
    };
    let header = ["layer", "scheme", "MxNxK", "relative L2 error", "limit", "result"];
    let (passed, all) = (report.layers.iter().filter(|row| row.passed).count(), report.layers.len());
    format!("{}\n{passed} of {all} passed on {}", table(&header, report.layers.iter().map(line)), report.device)
}
