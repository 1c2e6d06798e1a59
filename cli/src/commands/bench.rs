//! `bittile bench`.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use bittile_formats::{Checkpoint, Layer, QuantizedMatrix, Scheme};
use bittile_runtime::{DeviceInfo, LaunchProfile};
use bittile_tools::bench::{Benchmark, Limits, Measurement};
use serde::Serialize;

use crate::context::Context;
use crate::layers::{self, Arithmetic};
use crate::outline;
use crate::output::table;
use crate::parse;

/// Time layers against the GPU's copy bandwidth and tensor rate. The simulator gives counts, and no times
#[derive(clap::Args)]
#[command(after_help = "Example:\n  bittile bench --scheme W4A16 --scheme FP8_BLOCK --shape 8192x8192 --m 1,16\n  \
    bittile bench Llama-3-8B-W4A16 --json")]
pub struct Args {
    /// A checkpoint; one layer of each scheme and shape is taken
    #[arg(conflicts_with_all = ["scheme", "shape"])]
    checkpoint: Option<PathBuf>,
    /// A preset, or a scheme such as w=int4:g128,a=f16; may repeat
    #[arg(long, default_value = "W4A16")]
    scheme: Vec<Scheme>,
    /// The outputs and inputs of a layer; may repeat [default: 8192x8192, and 1024x1024 on the simulator]
    #[arg(long, value_name = "NxK", value_parser = parse::shape::<2>)]
    shape: Vec<[usize; 2]>,
    /// The rows of input [default: 1,16,64,256,1024,4096, and 1,16 on the simulator]
    #[arg(long, value_delimiter = ',', value_name = "M,..", value_parser = clap::value_parser!(u32).range(1..=1 << 30))]
    m: Vec<u32>,
    /// Graph replays behind each time
    #[arg(long, value_name = "COUNT", default_value_t = 25, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    samples: u16,
    #[command(flatten)]
    arithmetic: Arithmetic,
}

#[derive(Serialize)]
struct Report<'a> {
    gpu: &'a DeviceInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<&'a Limits>,
    results: Vec<Row>,
    failures: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    call: Measurement,
    #[serde(skip_serializing_if = "Option::is_none")]
    counts: Option<Counts>,
}

/// Sums over the simulated launches of one call.
#[derive(Default, Serialize)]
struct Counts {
    launches: u64,
    warp_instructions: u64,
    mma_instructions: u64,
    global_bytes_read: u64,
    global_bytes_written: u64,
    bank_conflicts: u64,
}

impl Counts {
    fn plus(mut self, launch: &LaunchProfile) -> Self {
        self.launches += 1;
        #[cfg(not(feature = "sim"))]
        let _ = launch;
        #[cfg(feature = "sim")]
        {
            self.warp_instructions += launch.counters.warp_instructions;
            self.mma_instructions += launch.counters.instructions.get("mma").unwrap_or(&0);
            self.global_bytes_read += launch.counters.global_bytes_read;
            self.global_bytes_written += launch.counters.global_bytes_written;
            self.bank_conflicts += launch.counters.bank_conflicts;
        }
        self
    }
}

pub fn run(mut args: Args, context: &Context) -> Result<()> {
    let device = context.device()?;
    let (shape, rows): (_, &[u32]) =
        if device.is_simulated() { ([1024; 2], &[1, 16]) } else { ([8192; 2], &[1, 16, 64, 256, 1024, 4096]) };
    let rows: Vec<usize> = if args.m.is_empty() { rows } else { &args.m }.iter().map(|&m| m as usize).collect();
    if args.shape.is_empty() {
        args.shape.push(shape);
    }
    let mut benchmark = Benchmark::new(device, args.samples.into())?;
    let layers = args.layers(&benchmark, &rows)?;

    let (mut results, mut failures) = (Vec::new(), Vec::new());
    let bar = layers::progress(layers.len());
    for layer in bar.wrap_iter(layers.iter()) {
        match benchmark.linear(layer, args.arithmetic.options(), &rows) {
            Ok(calls) => results.extend(calls),
            Err(error) => {
                failures.push(format!("{} {}x{}: {error}", layer.scheme, layer.weights.rows(), layer.weights.cols()))
            }
        }
    }
    bar.finish_and_clear();

    context.add_profile(results.iter().flat_map(|call| call.launches.clone()));
    let counts = |call: &Measurement| call.launches.iter().fold(Counts::default(), Counts::plus);
    let row = |call: Measurement| Row { counts: call.speed.is_none().then(|| counts(&call)), call };
    let results = results.into_iter().map(row).collect();
    let report = Report { gpu: device.info(), limits: benchmark.limits(), results, failures };
    context.report(&report, || report.limits.map_or_else(|| report.counts(), |limits| report.times(limits)))?;
    if !report.failures.is_empty() {
        bail!("{} of {} layers failed:\n{}", report.failures.len(), layers.len(), report.failures.join("\n"));
    }
    Ok(())
}

impl Args {
    fn layers(&self, benchmark: &Benchmark, rows: &[usize]) -> Result<Vec<Layer>> {
        let mut all = Vec::new();
        if let Some(path) = &self.checkpoint {
            let (checkpoint, mut seen) = (Checkpoint::open(path)?, HashSet::new());
            for name in layers::selected(&checkpoint, None)? {
                let layer = self.arithmetic.layer(&checkpoint, &name)?;
                let shape = [layer.weights.rows(), layer.weights.cols()];
                if seen.insert((layer.scheme.to_string(), shape, outline::of_transforms(&layer))) {
                    all.push(layer);
                }
            }
            return Ok(all);
        }
        for &[n, k] in &self.shape {
            rows.iter().try_for_each(|&m| benchmark.check_size([m, n, k]))?;
            for &scheme in &self.scheme {
                let (dtype, out) = self.arithmetic.types(scheme.dtype, scheme.out);
                let layer = Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, 0)?)?;
                all.push(layer.with_types(dtype, out).with_context(|| scheme.to_string())?);
            }
        }
        Ok(all)
    }
}

impl Report<'_> {
    fn times(&self, limits: &Limits) -> String {
        let rows = self.results.iter().filter_map(|Row { call, .. }| {
            let ([scheme, shape, tile], speed) = (labels(call), call.speed?);
            Some([
                scheme,
                shape,
                format!("{:.1}", speed.microseconds.median),
                format!("{:.1}%", 100.0 * speed.microseconds.spread),
                format!("{:.0}", speed.gb_per_second),
                format!("{:.0}%", 100.0 * speed.of_copy_bandwidth),
                format!("{:.1}", speed.tflops),
                format!("{:.0}%", 100.0 * speed.of_tensor_rate),
                tile,
            ])
        });
        let header = ["scheme", "MxNxK", "µs", "spread", "GB/s", "of copy", "TFLOP/s", "of tensor", "tiling"];
        let rates = limits.tensor.iter().map(|rate| format!(", {} {:.1} TFLOP/s", rate.operand, rate.tflops));
        let (name, copy, rates) = (&self.gpu.name, limits.copy_gb_per_second, rates.collect::<String>());
        format!("{name}, measured in this run: copy {copy:.0} GB/s{rates}\n{}", table(&header, rows))
    }

    fn counts(&self) -> String {
        let rows = self.results.iter().filter_map(|Row { call, counts }| {
            let ([scheme, shape, tile], counts, [_, n, k]) = (labels(call), counts.as_ref()?, call.shape);
            Some([
                scheme,
                shape,
                counts.warp_instructions.to_string(),
                format!("{:.1}", 1024.0 * counts.warp_instructions as f64 / (n * k) as f64),
                counts.mma_instructions.to_string(),
                (counts.global_bytes_read + counts.global_bytes_written).to_string(),
                format!("{:.0}", call.bytes),
                counts.bank_conflicts.to_string(),
                tile,
            ])
        });
        let header =
            ["scheme", "MxNxK", "PTX instr.", "per 1024 weights", "MMAs", "bytes", "needed", "conflicts", "tiling"];
        format!("{}: simulated counts; nothing was timed\n{}", self.gpu.spec, table(&header, rows))
    }
}

fn labels(call: &Measurement) -> [String; 3] {
    let [m, n, k] = call.shape;
    [call.scheme.clone(), format!("{m}x{n}x{k}"), call.tile.map(|tile| tile.to_string()).unwrap_or_default()]
}
