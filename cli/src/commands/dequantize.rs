//! `bittile dequantize`.

use std::path::PathBuf;

use anyhow::Result;
use bittile_formats::Checkpoint;
use serde::Serialize;

use crate::context::Context;

/// Write each quantized layer as `<layer>.weight`, in f32, N x K
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile dequantize ./Llama-3-8B-W4A16 --output weights.safetensors")]
pub struct Args {
    /// The checkpoint's folder
    checkpoint: PathBuf,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(Serialize)]
struct Report {
    output: String,
    layers: Vec<String>,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.checkpoint)?;
    context.expect_apart(&args.output, |_| false)?;
    checkpoint.dequantize_to(&args.output)?;
    let report = Report { output: args.output.display().to_string(), layers: checkpoint.layer_names() };
    context.report(&report, || format!("wrote {} layer(s) to {}", report.layers.len(), report.output))
}
