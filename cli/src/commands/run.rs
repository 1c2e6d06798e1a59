//! `bittile run`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use bittile_formats::{Checkpoint, DType, HostTensor, TensorFile};
use bittile_runtime::DeviceSpec;
use serde::Serialize;

use crate::context::{Context, is_among};
use crate::layers::{Arithmetic, Axis, Sharding};
use crate::{moe, output};

/// Run one layer or MoE block of a checkpoint on an input from a file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile run Llama-3-8B-W4A16 --layer model.layers.0.mlp.up_proj \
                        --input x.safetensors --output y.safetensors")]
pub struct Args {
    /// The checkpoint's folder, or a file in it
    checkpoint: PathBuf,
    /// The name of the layer or block, as `inspect` lists it
    #[arg(long, value_name = "NAME")]
    layer: String,
    /// An M x K tensor of f32, f16 or bf16 in a safetensors file [default tensor: the only one, else `input`]
    #[arg(long, value_name = "FILE[:TENSOR]")]
    input: String,
    /// The safetensors file to write, with the tensor `output`, and for an MoE block `topk_ids` and `topk_weights`
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// A safetensors file whose `topk_ids` (i32) and `topk_weights` (f32) take the place of an MoE block's router
    #[arg(long, value_name = "FILE")]
    routing: Option<PathBuf>,
    #[command(flatten)]
    arithmetic: Arithmetic,
    #[command(flatten)]
    described: moe::Described,
    #[command(flatten)]
    sharding: Sharding,
}

#[derive(Serialize)]
struct Report<'a> {
    layer: &'a str,
    scheme: String,
    device: &'a DeviceSpec,
    output: String,
    shape: &'a [usize],
    dtype: String,
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.checkpoint)?;
    let (file, tensor) = split_input(&args.input);
    let inputs = args.routing.as_deref().into_iter().chain([file]);
    context.expect_apart(&args.output, |output| is_among(output, inputs) || checkpoint.owns_file(output))?;
    let run = if checkpoint.has_moe(&args.layer) { run_block } else { run_layer };
    let (scheme, tensors) = run(&args, context, &checkpoint, &|k, dtype| read_input(file, tensor, k, dtype))?;
    TensorFile::write(&args.output, &tensors.iter().map(|(name, tensor)| (*name, tensor)).collect::<Vec<_>>())?;

    let (y, device) = (&tensors[0].1, &context.device()?.info().spec);
    let (output, dtype) = (args.output.display().to_string(), y.dtype().to_string());
    let report = Report { layer: &args.layer, scheme, device, output, shape: y.shape(), dtype };
    context.report(&report, || {
        let Report { layer, scheme, device, output, shape, dtype } = &report;
        format!("{layer} ({scheme}) on {device}: wrote {shape:?} of {dtype} to {output}")
    })
}

/// Reads the input, given its width and the model's type.
type Input<'a> = &'a dyn Fn(usize, DType) -> Result<HostTensor>;
/// The scheme, and the tensors to write, `output` first.
type Results = (String, Vec<(&'static str, HostTensor)>);

fn run_layer(args: &Args, context: &Context, checkpoint: &Checkpoint, input: Input) -> Result<Results> {
    let layer = args.arithmetic.layer(checkpoint, &args.layer)?;
    ensure!(args.routing.is_none(), "--routing is for MoE blocks, and {} is a linear layer", layer.name);
    let parallel = args.sharding.along(args.sharding.split.unwrap_or(Axis::N))?;
    let x = input(layer.weights.cols(), layer.scheme.dtype)?;
    let rows = x.reshape(&[x.len() / layer.weights.cols(), layer.weights.cols()])?;
    let y = parallel
        .run(context.device()?, &layer, args.arithmetic.options(), &rows)
        .with_context(|| format!("layer {}", layer.name))?;
    let y = y.reshape(&[&x.shape()[..x.shape().len() - 1], &[layer.weights.rows()]].concat())?;
    Ok((layer.scheme.to_string(), vec![("output", y)]))
}

fn run_block(args: &Args, context: &Context, checkpoint: &Checkpoint, input: Input) -> Result<Results> {
    let block = args.described.block(checkpoint, &args.layer, args.arithmetic)?;
    let parallel = moe::cut(args.sharding.tp as usize, args.sharding.split.unwrap_or(Axis::N));
    let x = input(block.hidden(), block.experts[0].gate.scheme.dtype)?;
    let read = |path| moe::read_routing(path, &block, x.len() / block.hidden());
    let routing = args.routing.as_deref().map(read).transpose()?;
    let tensors = moe::run(context.device()?, &block, args.arithmetic.moe_options(), parallel, &x, routing.as_ref());
    Ok((moe::scheme_of(&block), tensors.with_context(|| format!("block {}", block.name))?))
}

/// Both a path and a tensor's name may hold colons, so the file is the longest prefix that exists.
fn split_input(text: &str) -> (&Path, Option<&str>) {
    let cuts = text.rmatch_indices(':').map(|(at, _)| (Path::new(&text[..at]), Some(&text[at + 1..])));
    let mut readings = [(Path::new(text), None)].into_iter().chain(cuts);
    readings.clone().find(|(path, _)| path.exists()).or_else(|| readings.nth(1)).unwrap_or((Path::new(text), None))
}

/// A tensor whose last axis is `k`, in `dtype`. Any axes before that count as rows.
fn read_input(path: &Path, name: Option<&str>, k: usize, dtype: DType) -> Result<HostTensor> {
    let (file, shown) = (TensorFile::open(path)?, path.display());
    let names = file.names();
    let name = match (name, &names[..]) {
        (Some(name), _) => name,
        (None, [only]) => only,
        (None, _) if names.iter().any(|name| name == "input") => "input",
        (None, []) => bail!("{shown} holds no tensors"),
        (None, [first, ..]) => bail!("{shown} holds {} tensors; name one, as in {shown}:{first}", names.len()),
    };
    let x = file.get(name)?;
    let (shape, stored) = (x.shape(), x.dtype());
    ensure!(
        matches!(stored, DType::F32 | DType::F16 | DType::Bf16),
        "{shown}: `{name}` is {stored}, not f32, f16 or bf16"
    );
    ensure!(shape.last() == Some(&k), "{shown}: `{name}` has the shape {shape:?}, but the layer takes M x {k}");
    let x = x.cast(dtype);
    if x.to_f32().iter().any(|value| !value.is_finite()) {
        output::note(format_args!("warning: {shown}: `{name}` has values that are not finite in {dtype}"));
    }
    Ok(x)
}
