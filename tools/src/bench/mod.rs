//! Times layers against what the same GPU copies and multiplies in the same run. The simulator gives counts instead.
//!
//! A sample is one replay of a graph of several launches, between two events and after a read that empties L2. Each
//! launch has its own copy of the weights, so it meets them cold, as it does inside a model.

mod limits;
mod stopwatch;

use crate::verify::random_input;
use bittile::tune::Expected;
use bittile::{Buffer, Device, LaunchProfile, Result, Stream, Tensor, Tiling};
use bittile_formats::{DType, Layer, reference};
use bittile_kernels::{Linear, LinearOptions};
use limits::{Copier, Multiplier};
use serde::Serialize;
pub(crate) use stopwatch::Stopwatch;
pub use stopwatch::Timing;

use bittile_kernels::tuning::{DISTINCT_ROWS, repeated_rows};

use crate::invalid;

/// Launches in a graph. Starting one and reading two events takes about as long as a small kernel does.
pub(crate) const LAUNCHES: usize = 8;
/// Steps of the loop that measures the tensor rate: a few tenths of a millisecond on the fastest GPUs.
const TENSOR_STEPS: i32 = 512;
/// The most multiply-adds of a simulated call, which then takes minutes.
const SIMULATED_PRODUCTS: f64 = (1u64 << 36) as f64;

/// A layer's speed, beside the GPU's limits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Speed {
    /// The time of a call, with the kernels that quantize or gather its input.
    pub microseconds: Timing,
    /// The call's [`bytes`](Measurement::bytes) over the median.
    pub gb_per_second: f64,
    /// Its [`flops`](Measurement::flops) over the median.
    pub tflops: f64,
    /// The fraction of the copy bandwidth that it reaches.
    pub of_copy_bandwidth: f64,
    /// The fraction of its operand type's tensor rate that it reaches.
    pub of_tensor_rate: f64,
}

/// What one call of a layer came to. Its output agreed with the f64 reference.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The layer's scheme, spelled out.
    pub scheme: String,
    /// M, N and K.
    pub shape: [usize; 3],
    /// The type that the tensor cores multiply.
    pub operand: DType,
    /// The GEMM's tiling: the tuned one, or else the cost model's.
    pub tile: Option<Tiling>,
    /// The bytes of its weights, input and output, each counted once.
    pub bytes: f64,
    /// Twice its multiply-adds.
    pub flops: f64,
    /// On a GPU, its speed.
    #[serde(flatten)]
    pub speed: Option<Speed>,
    /// On the simulator, the counts of its launches.
    #[serde(skip)]
    pub launches: Vec<LaunchProfile>,
}

/// The best that a GPU did in this run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes read and written by a kernel that only copies, in GB/s.
    pub copy_gb_per_second: f64,
    /// A rate for each operand type that a layer has used.
    pub tensor: Vec<TensorRate>,
}

/// The speed of a main loop that decodes nothing, and whose operands stay in L2 and in registers.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorRate {
    /// The type multiplied.
    pub operand: DType,
    /// Twice the multiply-adds, in 10^12 per second.
    pub tflops: f64,
}

/// Measures layers on one device.
#[derive(Debug)]
pub struct Benchmark {
    stream: Stream,
    /// The simulator has neither.
    gpu: Option<(Stopwatch, Limits)>,
}

impl Benchmark {
    /// On a GPU, measures the copy bandwidth. Each time is the median of `samples`.
    pub fn new(device: &Device, samples: usize) -> Result<Self> {
        if samples == 0 {
            return Err(invalid("a time needs at least one sample"));
        }
        let stream = Stream::new(device)?;
        if device.is_simulated() {
            device.start_profile()?;
            return Ok(Self { stream, gpu: None });
        }
        let watch = Stopwatch::new(&stream, samples)?;
        let mut copy_gb_per_second = 0.0f64;
        for mut copier in Copier::candidates(device, watch.flush.bytes())? {
            let time = watch.time(LAUNCHES, |_| copier.launch(&stream))?;
            copy_gb_per_second = copy_gb_per_second.max(copier.bytes() / time.median / 1e3);
        }
        Ok(Self { stream, gpu: Some((watch, Limits { copy_gb_per_second, tensor: Vec::new() })) })
    }

    /// The limits measured so far. The simulator has none.
    pub fn limits(&self) -> Option<&Limits> {
        self.gpu.as_ref().map(|(_, limits)| limits)
    }

    /// Refuses a call of M, N and K that this device cannot finish, before anything is made for it.
    pub fn check_size(&self, shape: [usize; 3]) -> Result<()> {
        let (device, [m, n, k]) = (self.stream.device(), shape.map(|side| side as f64));
        let reason = if shape.contains(&0) {
            "is empty".to_owned()
        } else if device.is_simulated() && m.max(8.0) * n.max(64.0) * k.max(64.0) > SIMULATED_PRODUCTS {
            "is too large to simulate: the limit is 2^36 multiply-adds, in tiles of at least 8x64x64".to_owned()
        } else if n * k + 2.0 * m * (n + k) > device.info().memory_bytes as f64 / 2.0 {
            format!("is too large for {device}: the limit is half of its memory, at a byte for each weight")
        } else {
            return Ok(());
        };
        Err(invalid(format!("{m}x{n}x{k} {reason}")))
    }

    /// Runs `layer` on random input of each of `rows`. A wrong answer is an error, and gets no time.
    pub fn linear(&mut self, layer: &Layer, options: LinearOptions, rows: &[usize]) -> Result<Vec<Measurement>> {
        let (device, n, k) = (self.stream.device(), layer.weights.rows(), layer.weights.cols());
        rows.iter().try_for_each(|&m| self.check_size([m, n, k]))?;
        let room = device.info().memory_bytes as usize / 4 / (n * k);
        let copies = if device.is_simulated() { 1 } else { room.clamp(1, LAUNCHES) };
        let copies: Vec<_> =
            (0..copies).map(|_| Linear::with_options(device, layer, options)).collect::<Result<_>>()?;
        rows.iter().map(|&m| self.call(layer, &copies, m)).collect()
    }

    fn call(&mut self, layer: &Layer, copies: &[Linear], m: usize) -> Result<Measurement> {
        let (stream, first, scheme) = (&self.stream, &copies[0], layer.scheme);
        let (device, [n, k], operand) = (stream.device(), first.plan().shape(), first.plan().arithmetic().operand);
        let rows = random_input(layer, m.min(DISTINCT_ROWS), 0);
        let expected = Expected::new(reference::linear(layer, &rows)?, n)?;
        let x = repeated_rows(device, scheme.dtype, [m, k], &rows)?;
        let mut out = Tensor::new(device, scheme.out, [m, n])?;
        copies.iter().try_for_each(|linear| linear.prepare_for(&x, &out))?;
        let workspace = Buffer::new(device, copies.iter().map(|linear| linear.workspace_bytes(m)).max().unwrap_or(0))?;
        [out.buffer(), &workspace].into_iter().try_for_each(|buffer| buffer.poison(stream))?;

        let (size, mut speed) = (first.plan().size(m), None);
        let mut forward = |copy: usize| copies[copy].forward(stream, &x, &mut out, &workspace);
        if let Some((watch, limits)) = &mut self.gpu {
            let tensor_rate = limits.tensor_rate(watch, operand)?;
            let microseconds = watch.time(copies.len(), forward)?;
            let (gb_per_second, tflops) =
                (size.bytes / microseconds.median / 1e3, size.flops / microseconds.median / 1e6);
            let (of_copy_bandwidth, of_tensor_rate) = (gb_per_second / limits.copy_gb_per_second, tflops / tensor_rate);
            speed = Some(Speed { microseconds, gb_per_second, tflops, of_copy_bandwidth, of_tensor_rate });
        } else {
            device.take_profile();
            forward(0)?;
        }
        if let Some(mismatch) = expected.mismatch(stream, &out)? {
            return Err(invalid(format!("the answer at M = {m} is wrong: {mismatch}")));
        }
        Ok(Measurement {
            scheme: scheme.to_string(),
            shape: [m, n, k],
            operand,
            tile: first.tiling(m),
            bytes: size.bytes,
            flops: size.flops,
            speed,
            launches: device.take_profile(),
        })
    }
}

impl Limits {
    /// Measures it when it is first asked for.
    fn tensor_rate(&mut self, watch: &Stopwatch, operand: DType) -> Result<f64> {
        if let Some(rate) = self.tensor.iter().find(|rate| rate.operand == operand) {
            return Ok(rate.tflops);
        }
        let (device, mut tflops) = (watch.stream.device(), 0.0f64);
        // Two for each multiprocessor make whole waves whether one or both fit.
        for mut multiplier in
            Multiplier::candidates(device, operand, 2 * device.info().sm_count as usize, TENSOR_STEPS)?
        {
            let time = watch.time(1, |_| multiplier.launch(&watch.stream))?;
            tflops = tflops.max(multiplier.flops() / time.median / 1e6);
        }
        self.tensor.push(TensorRate { operand, tflops });
        Ok(tflops)
    }
}
