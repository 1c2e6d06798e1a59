//! The options that say how a checkpoint's layers are run, shared by the commands that run or describe them.

use anyhow::Result;
use bittile_formats::{Checkpoint, DType, Layer, Split};
use bittile_kernels::LinearOptions;
use bittile_tools::ranks::TensorParallel;
use indicatif::{ProgressBar, ProgressStyle};

#[derive(clap::Args, Clone, Copy)]
pub struct Arithmetic {
    /// Run the model in this type, f16 or bf16, instead of the checkpoint's
    #[arg(long, value_name = "TYPE", value_parser = |text: &str| one_of(text, &[DType::F16, DType::Bf16]))]
    dtype: Option<DType>,
    /// The type of the output: f16, bf16 or f32 [default: the model's]
    #[arg(long, value_name = "TYPE", value_parser = |text: &str| one_of(text, &[DType::F16, DType::Bf16, DType::F32]))]
    out_type: Option<DType>,
    /// Make each row's bits independent of the other rows
    #[arg(long)]
    pub batch_invariant: bool,
}

fn one_of(text: &str, allowed: &[DType]) -> Result<DType, String> {
    let names = || allowed.iter().map(DType::to_string).collect::<Vec<_>>().join(", ");
    text.parse().ok().filter(|dtype| allowed.contains(dtype)).ok_or_else(|| format!("use one of {}", names()))
}

impl Arithmetic {
    /// The model's type and the output's, where they would otherwise be `dtype` and `out`.
    pub fn types(&self, dtype: DType, out: DType) -> (DType, DType) {
        let follows_model = self.dtype.filter(|_| out == dtype);
        (self.dtype.unwrap_or(dtype), self.out_type.or(follows_model).unwrap_or(out))
    }

    /// The output type of a shard along K: f32, unless the engine sums partial results in another.
    pub fn partial_type(&self) -> DType {
        self.out_type.unwrap_or(DType::F32)
    }

    pub fn layer(&self, checkpoint: &Checkpoint, name: &str) -> bittile_formats::Result<Layer> {
        let layer = checkpoint.layer(name)?;
        let (dtype, out) = self.types(layer.scheme.dtype, layer.scheme.out);
        layer.with_types(dtype, out)
    }

    pub fn options(&self) -> LinearOptions {
        LinearOptions::default().batch_invariant(self.batch_invariant)
    }
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    /// Each rank computes some of the outputs
    N,
    /// Each rank takes some of the inputs, and the results are summed in f32
    K,
    /// Each rank holds some of the experts (MoE blocks only)
    Expert,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Sharding {
    /// Cut the layer across this many ranks, run them in turn, and combine the results
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub tp: u32,
    /// The axis of the cut [default: n for run, both n and k for verify]
    #[arg(long, value_name = "AXIS", ignore_case = true)]
    pub split: Option<Axis>,
}

impl Sharding {
    /// The cut of a linear layer along `axis`.
    pub fn along(&self, axis: Axis) -> Result<TensorParallel> {
        anyhow::ensure!(axis != Axis::Expert, "--split expert is for MoE blocks; cut a linear layer along n or k");
        Ok(TensorParallel::new(self.tp as usize, if axis == Axis::K { Split::K } else { Split::N }))
    }
}

/// The quantized layers whose names contain `filter`. That there are none is an error.
pub fn selected(checkpoint: &Checkpoint, filter: Option<&str>) -> Result<Vec<String>> {
    let (mut names, folder) = (checkpoint.layer_names(), checkpoint.folder().display());
    anyhow::ensure!(!names.is_empty(), "{folder} has no quantized layers");
    if let Some(text) = filter {
        names.retain(|name| name.contains(text));
        anyhow::ensure!(!names.is_empty(), "no quantized layer of {folder} has {text:?} in its name");
    }
    Ok(names)
}

/// A bar on standard error, drawn only on a terminal.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}").expect("the template is valid");
    ProgressBar::new(steps as u64).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}
