//! `bittile inspect`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bittile_formats::{Checkpoint, Layer};
use bittile_kernels::{LinearPlan, RowRange};
use bittile_runtime::{DeviceSpec, Tiling};
use serde::Serialize;

use crate::context::Context;
use crate::layers::{Arithmetic, selected};
use crate::moe::{self, Summary};
use crate::output::table;

/// Decoding and prefill, which may get different instructions.
const FEW_AND_MANY: [usize; 2] = [1, 4096];

/// List the shape and scheme of each quantized layer and MoE block, and its instructions on the device or why it has none
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile inspect Llama-3-8B-W4A16 --device sim:h100")]
pub struct Args {
    /// The checkpoint's folder, or a file in it
    checkpoint: PathBuf,
    /// Only the layers and blocks whose names contain this
    #[arg(long, value_name = "TEXT")]
    layer: Option<String>,
    #[command(flatten)]
    arithmetic: Arithmetic,
}

#[derive(Serialize)]
struct Report<'a> {
    format: String,
    device: &'a DeviceSpec,
    layers: Vec<Row>,
    blocks: Vec<Summary>,
}

#[derive(Default, Serialize)]
struct Row {
    name: String,
    /// N and K.
    shape: Option<[usize; 2]>,
    scheme: Option<String>,
    bias: bool,
    /// The tensor cores' type.
    operand: Option<String>,
    gathers_columns: bool,
    kernels: Vec<Kernel>,
    /// Why the device cannot run it.
    refused: Option<String>,
    /// Why it cannot be read.
    error: Option<String>,
}

#[derive(Clone, Serialize)]
struct Kernel {
    m: usize,
    tile: Tiling,
    instructions: Vec<String>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.checkpoint)?;
    let names = selected(&checkpoint, args.layer.as_deref())?;
    let gpu = context.device()?.info();
    // Most layers of a model repeat a few plans.
    let mut known = HashMap::new();
    let mut describe_layer = |layer: &Layer, row: &mut Row| -> bittile_runtime::Result<()> {
        (row.shape, row.bias) = (Some([layer.weights.rows(), layer.weights.cols()]), layer.bias.is_some());
        row.scheme = Some(layer.scheme.to_string());
        let plan = LinearPlan::new(gpu, layer, args.arithmetic.options())?;
        (row.operand, row.gathers_columns) = (Some(plan.arithmetic().operand.to_string()), plan.gathers_columns());
        let found = known.entry((layer.scheme, plan.weights(), row.bias));
        match found.or_insert_with(|| kernels(&plan).map_err(|error| error.to_string())) {
            Ok(kernels) => row.kernels.clone_from(kernels),
            Err(reason) => row.refused = Some(reason.clone()),
        }
        Ok(())
    };
    let row = |name: String| {
        let (layer, mut row) = (args.arithmetic.layer(&checkpoint, &name), Row { name, ..Row::default() });
        match layer.map(|layer| describe_layer(&layer, &mut row)) {
            Ok(Ok(())) => {}
            Ok(Err(refusal)) => row.refused = Some(refusal.to_string()),
            Err(error) => row.error = Some(error.to_string()),
        }
        row
    };
    let layers = names.into_iter().map(row).collect();
    let summary = |(name, block)| Summary::new(name, block, gpu, args.arithmetic.moe_options(), &FEW_AND_MANY);
    let blocks = moe::selected(&checkpoint, args.layer.as_deref(), args.arithmetic).map(summary).collect();
    let report = Report { format: checkpoint.format().to_string(), device: &gpu.spec, layers, blocks };
    context.report(&report, || describe(&report))?;
    let errors = report.layers.iter().map(|row| &row.error).chain(report.blocks.iter().map(|block| &block.error));
    let errors: Vec<&str> = errors.filter_map(Option::as_deref).collect();
    ensure!(errors.is_empty(), "{} layer(s) cannot be read:\n  {}", errors.len(), errors.join("\n  "));
    Ok(())
}

fn kernels(plan: &LinearPlan) -> bittile_runtime::Result<Vec<Kernel>> {
    let kernel = |m| {
        let (tile, traced) = plan.untuned(RowRange::of(m))?;
        Ok(Kernel { m, tile, instructions: traced.schedule()?.summary().instructions.clone() })
    };
    FEW_AND_MANY.into_iter().map(kernel).collect()
}

fn describe(report: &Report) -> String {
    let line = |row: &Row| {
        let shape = row.shape.map_or(String::new(), |[n, k]| format!("{n}x{k}"));
        [row.name.escape_debug().to_string(), shape, row.scheme.clone().unwrap_or_default(), instructions(row)]
    };
    let layers = table(&["layer", "NxK", "scheme", "instructions"], report.layers.iter().map(line));
    let (runs, all) = (report.layers.iter().filter(|row| !row.kernels.is_empty()).count(), report.layers.len());
    let blocks = Summary::table(&report.blocks);
    format!("{blocks}{layers}\n{}: {runs} of {all} quantized layers run on {}", report.format, report.device)
}

fn instructions(row: &Row) -> String {
    let gather = if row.gathers_columns { "; input columns gathered" } else { "" };
    let list = |kernel: &Kernel| kernel.instructions.join(" ");
    match &row.kernels[..] {
        [few, many] if few.instructions == many.instructions => format!("{}{gather}", list(few)),
        [few, many] => format!("few rows: {}; many: {}{gather}", list(few), list(many)),
        _ => format!("none: {}", row.refused.as_deref().unwrap_or("the layer cannot be read")),
    }
}
