//! Tunes a kernel of your own, with the options and the output of `bittile tune`.
//!
//! Run it with `cargo run --example tune -- --m 8,64 --budget 30 --plot speed.svg`.

use bittile::formats::reference;
use bittile::prelude::*;
use bittile::tune::{Command, Expected, KernelTuning, Report, Tunable};
use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// `out = max(x · wᵀ, 0)`.
#[quant_kernel(
    tune(m = [8, 16, 64], n = [64, 128], k = [64, 128], warps = [4, 8], stages = [3, 4]),
    grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
pub fn relu_gemm(x: Matrix<f16>, w: Weights, out: MatrixMut<f16>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        sum = dot_scaled(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
    }
    out.store([row, col], sum.max(0.0).cast());
}

/// Tunes `relu_gemm` for int4 weights of 2048 x 2048.
#[derive(Parser)]
pub struct Args {
    /// cuda, cuda:N or sim:G
    #[arg(long)]
    device: Option<String>,
    /// The numbers of rows to tune for
    #[arg(long, value_delimiter = ',', default_value = "8,64")]
    m: Vec<usize>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tuner: Command,
}

/// One call on random data, with its right answer.
fn call(device: &Device, [m, n, k]: [usize; 3]) -> Result<KernelTuning> {
    let matrix = QuantizedMatrix::random("W4A16".parse::<Scheme>()?.weights, n, k, 1)?;
    let input: Vec<f32> = (0..m * k).map(|i| DType::F16.round((i as f32 * 0.7).sin())).collect();
    let products = reference::matmul(&input.iter().map(|&x| x.into()).collect::<Vec<_>>(), &matrix)?;

    let x = Tensor::from_f32(device, DType::F16, [m, k], &input)?;
    let w = DeviceWeights::new(device, &matrix, DType::F16)?;
    let out = Tensor::new(device, DType::F16, [m, n])?;
    let expected = Expected::new(products.into_iter().map(|sum| sum.max(0.0)), n)?;
    Ok(relu_gemm::tuning(device, &x, &w, &out)?.reference("out", expected)?)
}

/// From here on, `relu_gemm::prepare` gives the winners, in this process and in later ones.
pub fn tune(args: &Args) -> Result<Report> {
    let device = args.device.as_deref().map_or_else(Device::open_default, Device::open)?;
    let mut jobs: Vec<Box<dyn Tunable>> = Vec::new();
    for &m in &args.m {
        jobs.push(Box::new(call(&device, [m, 2048, 2048])?.reduced(call(&device, [m, 144, 512])?)));
    }
    Ok(args.tuner.run(&device, jobs)?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let report = tune(&args)?;
    println!("{}", if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() });
    Ok(())
}
