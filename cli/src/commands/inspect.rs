//! `bittile inspect`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bittile_formats::{Checkpoint, Layer, MoeBlock, Rotation};
use bittile_kernels::{LinearOptions, LinearPlan, RowRange};
use bittile_runtime::{DeviceInfo, DeviceSpec, Tiling};
use serde::Serialize;

use crate::context::Context;
use crate::layers::{Arithmetic, selected};
use crate::moe::{self, Summary};
use crate::outline;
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
    #[command(flatten)]
    described: moe::Described,
}

#[derive(Serialize)]
struct Report<'a> {
    format: String,
    device: &'a DeviceSpec,
    layers: Vec<Row>,
    blocks: Vec<Summary>,
}

#[derive(Clone, Default, Serialize)]
struct Row {
    name: String,
    /// N and K.
    shape: Option<[usize; 2]>,
    scheme: Option<String>,
    bias: bool,
    /// The tensor cores' type.
    operand: Option<String>,
    gathers_columns: bool,
    /// Whether factors multiply its input, and the sizes of the blocks in which its input and its output are rotated.
    input_factors: bool,
    input_rotation: Option<usize>,
    output_rotation: Option<usize>,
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
    let mut known = HashMap::new();
    let row = |name: String| match args.arithmetic.layer(&checkpoint, &name) {
        Ok(layer) => {
            let describe = || Row::new(&outline::blank_layer(layer.clone()), gpu, args.arithmetic.options());
            Row { name, ..known.entry(outline::of_layer(&layer)).or_insert_with(describe).clone() }
        }
        Err(error) => Row { name, error: Some(error.to_string()), ..Row::default() },
    };
    let layers = names.into_iter().map(row).collect();
    let mut known = HashMap::new();
    let summary = |(name, block): (String, bittile_formats::Result<MoeBlock>)| match block {
        Ok(block) => {
            let kind = known.entry(outline::of_block(&block));
            let describe =
                || Summary::new(&outline::blank_block(block), gpu, args.arithmetic.moe_options(), &FEW_AND_MANY);
            Summary { name, ..kind.or_insert_with(describe).clone() }
        }
        Err(error) => Summary { name, error: Some(error.to_string()), ..Summary::default() },
    };
    let blocks =
        moe::selected(&checkpoint, args.layer.as_deref(), args.arithmetic, &args.described).map(summary).collect();
    let report = Report { format: checkpoint.format().to_string(), device: &gpu.spec, layers, blocks };
    context.report(&report, || describe(&report))?;
    let errors = report.layers.iter().map(|row| &row.error).chain(report.blocks.iter().map(|block| &block.error));
    let errors: Vec<&str> = errors.filter_map(Option::as_deref).collect();
    ensure!(errors.is_empty(), "{} layer(s) cannot be read:\n  {}", errors.len(), errors.join("\n  "));
    Ok(())
}

impl Row {
    /// All but the name.
    fn new(layer: &Layer, gpu: &DeviceInfo, options: LinearOptions) -> Row {
        let mut row = Row {
            shape: Some([layer.weights.rows(), layer.weights.cols()]),
            scheme: Some(layer.scheme.to_string()),
            bias: layer.bias.is_some(),
            input_factors: layer.input_factors.is_some(),
            input_rotation: layer.input_rotation.as_ref().map(Rotation::size),
            output_rotation: layer.output_rotation.as_ref().map(Rotation::size),
            ..Row::default()
        };
        let planned = LinearPlan::new(gpu, layer, options).and_then(|plan| {
            row.operand = Some(plan.arithmetic().operand.to_string());
            row.gathers_columns = plan.gathers_columns();
            kernels(&plan)
        });
        match planned {
            Ok(kernels) => Row { kernels, ..row },
            Err(refusal) => Row { refused: Some(refusal.to_string()), ..row },
        }
    }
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
    let rotated = |side, size: Option<usize>| size.map(|size| format!("; {side} rotated in blocks of {size}"));
    let steps = [
        row.input_factors.then(|| "; input scaled".into()),
        rotated("input", row.input_rotation),
        row.gathers_columns.then(|| "; input columns gathered".into()),
        rotated("output", row.output_rotation),
    ];
    let steps: String = steps.into_iter().flatten().collect();
    let list = |kernel: &Kernel| kernel.instructions.join(" ");
    match &row.kernels[..] {
        [few, many] if few.instructions == many.instructions => format!("{}{steps}", list(few)),
        [few, many] => format!("few rows: {}; many: {}{steps}", list(few), list(many)),
        _ => format!("none: {}", row.refused.as_deref().unwrap_or("the layer cannot be read")),
    }
}
