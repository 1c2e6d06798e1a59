//! `bittile compile`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use bittile_formats::{Scheme, replace_file};
use bittile_kernels::{LinearPlan, RowRange};
use bittile_runtime::{Cache, Device, DeviceSpec, Summary, Tiling};
use serde::Serialize;

use crate::context::Context;
use crate::layers::Arithmetic;
use crate::parse;

/// Write the code of the GEMM that `run` would launch untuned. It needs no GPU
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile compile --scheme w=int4:g128,a=f16 --shape 16x8192x8192 --gpu a100 \
                        --output gemm.ptx")]
pub struct Args {
    /// A preset such as W4A16, or a spelled-out scheme
    #[arg(long)]
    scheme: Scheme,
    /// Rows of input, outputs and inputs
    #[arg(long, value_name = "MxNxK", value_parser = parse::shape::<3>)]
    shape: [usize; 3],
    /// A model such as a100, h100 or b200 (`bittile doctor` lists them), or sm_75 to sm_121 [default: the device]
    #[arg(long, value_parser = parse::gpu)]
    gpu: Option<DeviceSpec>,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// What to write
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    emit: Emit,
    /// Use this tiling, written as the report prints it: "16x128x128 warps=4 stages=4 split=2"
    #[arg(long, value_name = "TILING", value_parser = tiling)]
    tile: Option<Tiling>,
    #[command(flatten)]
    arithmetic: Arithmetic,
}

#[derive(clap::ValueEnum, Clone, Copy, Default)]
enum Emit {
    /// PTX
    #[default]
    Ptx,
    /// Optimised LLVM IR
    Llvm,
    /// Tile IR after all passes
    Ir,
    /// Schedule IR after all passes: roles, rings, copies, MMAs and their order
    Schedule,
    /// Per-thread code, before LLVM
    Thread,
}

#[derive(Serialize)]
struct Report<'a> {
    entry: &'a str,
    scheme: String,
    target: String,
    #[serde(serialize_with = "in_full")]
    tile: Tiling,
    threads: u32,
    shared_bytes: u32,
    #[serde(flatten)]
    summary: &'a Summary,
    output: String,
}

/// With the fields that a stored tiling leaves out at their defaults.
fn in_full<S: serde::Serializer>(tiling: &Tiling, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Full {
        #[serde(flatten)]
        stored: Tiling,
        cluster: [i32; 3],
    }
    Full { stored: tiling.cluster([1; 3]), cluster: tiling.cluster }.serialize(serializer)
}

fn tiling(text: &str) -> Result<Tiling, String> {
    let mut words = text.split([' ', ',']).filter(|word| !word.is_empty());
    let [m, n, k] = parse::shape(words.next().unwrap_or_default())?.map(|side| side as i32);
    let mut stream_k = None;
    let t = words.try_fold(Tiling::new(m, n, k), |mut t, word| {
        match word.split_once('=') {
            Some(("stream_k", "true" | "1")) => stream_k = Some(true),
            Some(("stream_k", "false" | "0")) => stream_k = Some(false),
            Some(("evict_first", value @ ("true" | "false"))) => t.evict_first = value == "true",
            Some(("ping_pong", value @ ("true" | "false"))) => t.ping_pong = value == "true",
            Some(("mma", kind)) => t.pins.mma = Some(kind.parse()?),
            Some(("copy", engine)) => t.pins.copy = Some(engine.parse()?),
            Some(("store", engine)) => t.pins.store = Some(engine.parse()?),
            Some(("loaders", count)) => t.pins.loaders = Some(count.parse().map_err(|_| "loaders is 0, 1 or 2")?),
            Some(("cluster", shape)) => t.cluster = cluster(shape).ok_or("write a cluster as in cluster=2x1x1")?,
            _ => return sized(t, word),
        }
        Ok(t)
    })?;
    match stream_k {
        Some(true) if t.persistent == 0 => Err("stream_k=true needs a persistent grid: add persistent=N".into()),
        _ => Ok(t.stream_k(stream_k.unwrap_or(true))),
    }
}

fn cluster(text: &str) -> Option<[i32; 3]> {
    text.split('x').map(|side| side.parse().ok()).collect::<Option<Vec<i32>>>()?.try_into().ok()
}

fn sized(t: Tiling, word: &str) -> Result<Tiling, String> {
    match word.split_once('=').and_then(|(name, value)| Some((name, value.parse().ok()?))) {
        Some(("warps", value)) => Ok(t.warps(value)),
        Some(("stages", value)) => Ok(t.stages(value)),
        Some(("blocks", value)) => Ok(t.blocks(value)),
        Some(("split", value)) => Ok(t.split(value)),
        Some(("persistent", value)) => Ok(t.persistent(value)),
        None if word == "batch-invariant" => Ok(t.batch_invariant(true)),
        _ => Err(format!(
            "`{word}` is none of warps=N, stages=N, blocks=N, split=N, persistent=N, stream_k=true|false, \
             cluster=MxNxK, ping_pong=true|false, evict_first=true|false, mma=, copy=, store= and loaders="
        )),
    }
}

pub fn run(args: Args, context: &Context) -> Result<()> {
    let (mut scheme, [m, n, k]) = (args.scheme, args.shape);
    (scheme.dtype, scheme.out) = args.arithmetic.types(scheme.dtype, scheme.out);
    context.expect_apart(&args.output, |_| false)?;
    let device = match &args.gpu {
        Some(gpu) => {
            context.add_bundles(&Cache::global())?;
            &Device::from_spec(gpu)?
        }
        None => context.device()?,
    };
    let options = args.tile.into_iter().fold(args.arithmetic.options(), |options, tile| options.tiling(tile));
    let plan = LinearPlan::for_shape(device.info(), scheme, [n, k], options)?;
    let (tile, traced) = plan.untuned(RowRange::of(m))?;
    let scheduled = traced.schedule()?;
    let code = match args.emit {
        Emit::Ptx => scheduled.ptx()?.text,
        Emit::Llvm => scheduled.llvm_ir()?,
        Emit::Ir => scheduled.to_string(),
        Emit::Schedule => scheduled.schedule_ir(),
        Emit::Thread => scheduled.thread_code(),
    };
    let output = args.output.display().to_string();
    replace_file(&args.output, |mut file| file.write_all(code.as_bytes()))
        .with_context(|| format!("cannot write {output}"))?;

    let (launch, summary) = (scheduled.launch(), scheduled.summary());
    let (entry, threads, shared_bytes) = (&launch.entry, launch.threads, launch.shared_bytes);
    let (scheme, target) = (scheme.to_string(), plan.arithmetic().target.to_string());
    let report = Report { entry, scheme, target, tile, threads, shared_bytes, summary, output };
    context.report(&report, || {
        let (Report { scheme, target, output, .. }, instructions) = (&report, summary.instructions.join(" "));
        format!(
            "{entry} for {scheme} on {target}: wrote {output}\n\
             {tile}; {threads} threads, {shared_bytes} bytes of shared memory; {instructions}"
        )
    })
}
