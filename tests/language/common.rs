//! Simulated GPUs with hazard checks on, seeded data, and a few kernels that several modules use.

use std::fmt::Debug;

use bittile::prelude::*;
use bittile::{Bundle, Cache, Variant};
use bittile_test_ptxas::Cubin;

pub struct Gpu {
    pub device: Device,
    pub stream: Stream,
}

/// Runs `test` once for each way of copying and multiplying: plain loads, `cp.async`, and TMA with `wgmma`.
pub fn on_each_gpu(test: impl Fn(&Gpu)) {
    for name in ["sim:t4", "sim:a100", "sim:h100"] {
        eprintln!("on {name}");
        test(&Gpu::open(name));
    }
}

impl Gpu {
    /// Opens a device with an empty cache of its own.
    pub fn open(name: &str) -> Self {
        Self::with_cache(name, Cache::in_memory())
    }

    pub fn with_cache(name: &str, cache: Cache) -> Self {
        let device = Device::open(name).unwrap();
        device.set_cache(cache);
        Self { stream: Stream::new(&device).unwrap(), device }
    }

    /// Opens a device that has `bundle`, and compiles nothing.
    pub fn serving(name: &str, bundle: Bundle) -> Self {
        let gpu = Self::open(name);
        gpu.device.cache().add_bundle(bundle);
        gpu.device.cache().forbid_compiling();
        gpu
    }

    pub fn has(&self, dtype: DType) -> bool {
        dtype != DType::Bf16 || self.device.info().sm() >= 80
    }

    pub fn upload(&self, dtype: DType, shape: [usize; 2], values: &[f32]) -> Tensor {
        Tensor::from_f32(&self.device, dtype, shape, values).unwrap()
    }

    /// A tensor of `value(row, col)`.
    pub fn tensor(&self, dtype: DType, shape: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Tensor {
        self.upload(dtype, shape, &table(shape, value))
    }

    /// An i32 tensor with these bits.
    pub fn words(&self, shape: [usize; 2], words: impl IntoIterator<Item = u32>) -> Tensor {
        let bytes = Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes));
        Tensor::from_bytes(&self.device, DType::I32, shape, &bytes).unwrap()
    }

    pub fn read_words(&self, tensor: &Tensor) -> Vec<u32> {
        let bytes = tensor.to_bytes(&self.stream).unwrap();
        bytes.chunks(4).map(|word| u32::from_le_bytes(word.try_into().unwrap())).collect()
    }

    pub fn poisoned(&self, dtype: DType, shape: [usize; 2]) -> Tensor {
        let tensor = Tensor::new(&self.device, dtype, shape).unwrap();
        tensor.buffer().poison(&self.stream).unwrap();
        tensor
    }

    pub fn read(&self, tensor: &Tensor) -> Vec<f32> {
        tensor.to_f32(&self.stream).unwrap()
    }

    /// Asserts that every element is exactly `value(row, col)`.
    #[track_caller]
    pub fn expect(&self, tensor: &Tensor, value: impl Fn(usize, usize) -> f32) {
        self.expect_within(tensor, 0.0, value);
    }

    /// As `expect`, up to `tolerance` times the larger of 1 and the value.
    #[track_caller]
    pub fn expect_within(&self, tensor: &Tensor, tolerance: f32, value: impl Fn(usize, usize) -> f32) {
        for (at, actual) in self.read(tensor).into_iter().enumerate() {
            let (row, col) = (at / tensor.cols(), at % tensor.cols());
            let expected = value(row, col);
            let close = expected.is_finite() && (actual - expected).abs() <= tolerance * expected.abs().max(1.0);
            let same = actual == expected || actual.is_nan() && expected.is_nan();
            assert!(close || same, "on {}, ({row}, {col}) is {actual:?}, not {expected:?}", self.device);
        }
    }
}

pub fn table([rows, cols]: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..rows * cols).map(|at| value(at / cols, at % cols)).collect()
}

/// A seeded integer from -4 to 4, so that sums and products are exact in every type.
pub fn small(seed: u64) -> impl Fn(usize, usize) -> f32 + Copy {
    move |row, col| fastrand::Rng::with_seed(seed << 48 ^ (row as u64) << 24 ^ col as u64).i32(-4..=4) as f32
}

pub fn random_weights(scheme: &str, n: usize, k: usize, seed: u64) -> QuantizedMatrix {
    QuantizedMatrix::random(scheme.parse::<Scheme>().unwrap().weights, n, k, seed).unwrap()
}

/// What follows the first line of a bundle's file.
pub fn json_of(bundle: &str) -> serde_json::Value {
    let bytes = std::fs::read(bundle).unwrap();
    serde_json::from_reader(flate2::read::GzDecoder::new(&bytes["bittile bundle 1\n".len()..])).unwrap()
}

/// Asserts that `result` is an error whose message has all of `words`.
#[track_caller]
pub fn refused<T: Debug>(result: bittile::Result<T>, words: &[&str]) -> String {
    let message = result.expect_err("expected a refusal").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
    message
}

/// Asserts that `result` is a refusal with `words`, at a line of the caller's file.
#[track_caller]
pub fn refused_here<T: Debug>(result: bittile::Result<T>, words: &[&str]) {
    let message = refused(result, words);
    assert!(message.starts_with(std::panic::Location::caller().file()), "{message}");
}

/// Asserts that `ptxas` takes the kernel, and spills nothing.
#[track_caller]
pub fn assembles(kernel: &Variant) {
    assert_eq!(Cubin::assemble(kernel.ptx()).unwrap().faults(), [""; 0]);
}

/// `out = x * factor + bias`.
#[quant_kernel(tune(m = [4, 8], n = [64]), grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)])]
pub fn affine<T: Float>(x: Matrix<T>, bias: Option<Matrix<T>>, out: MatrixMut<T>, factor: Scalar<f32>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let scaled = x.load([row, col], [t.m, t.n]) * factor.cast::<T>();
    out.store([row, col], bias.map_or(scaled, |bias| scaled + bias.load((0, col), [1, t.n])));
}

/// `out = x · wᵀ`.
#[quant_kernel(
    tune(m = [8, 64], n = [64, 128], k = [64, 128], stages = [3, 4]),
    grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
pub fn product(x: Activations, w: Weights, out: MatrixMut<f32>, expert: Scalar<i32>, t: Tiling) {
    let (row, col, w) = (block_id(0) * t.m, block_id(1) * t.n, w.expert(expert));
    let mut sum = Tile::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        sum = dot_scaled(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
    }
    out.store([row, col], sum);
}

/// Prepares and runs `affine`, checks its answer, and gives the kernel.
pub fn run_affine(gpu: &Gpu) -> affine::Kernel {
    let (x, mut out) = (gpu.tensor(DType::F32, [5, 72], small(1)), gpu.poisoned(DType::F32, [5, 72]));
    let kernel = affine::prepare(&gpu.device, &x, None, &out, 2.0).unwrap();
    kernel.launch(&gpu.stream, &x, None, &mut out, 2.0).unwrap();
    gpu.expect(&out, |row, col| 2.0 * small(1)(row, col));
    kernel
}
