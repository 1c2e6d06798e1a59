//! Devices, layers and reference cases for the tests.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bittile_formats::{
    Checkpoint, DType, HostTensor, Layer, QuantizedMatrix, Scheme, StaticInput, TensorFile, reference,
};
use bittile_kernels::{Linear, LinearOptions};
use bittile_runtime::{Buffer, Cache, Device, Result, Stream, Tensor};
use bittile_test_ptxas::Cubin;
use bittile_tools::verify::{self, Accuracy};

pub const GPUS: [&str; 6] = ["t4", "a100", "rtx4090", "h100", "b200", "rtx5090"];

/// A simulated GPU whose kernels never meet the user's cache or tuning results.
pub fn device(gpu: &str) -> Device {
    static CACHE: LazyLock<Cache> = LazyLock::new(Cache::in_memory);
    let device = Device::open(&format!("sim:{gpu}")).unwrap();
    device.set_cache(CACHE.clone());
    device
}

/// `few`, or `many` if `BITTILE_EXHAUSTIVE` is set.
pub fn effort(few: usize, many: usize) -> usize {
    if std::env::var_os("BITTILE_EXHAUSTIVE").is_some() { many } else { few }
}

pub fn scheme(text: &str) -> Scheme {
    text.parse().unwrap()
}

pub fn with_types(mut scheme: Scheme, dtype: DType, out: DType) -> Scheme {
    (scheme.dtype, scheme.out) = (dtype, out);
    scheme
}

pub fn with_f32_output(scheme: Scheme) -> Scheme {
    with_types(scheme, scheme.dtype, DType::F32)
}

/// Random weights, with stored input scales that are not 1.
pub fn random_layer(scheme: Scheme, [n, k]: [usize; 2], seed: u64) -> Layer {
    let weights = QuantizedMatrix::random(scheme.weights, n, k, seed).unwrap();
    let zero = if scheme.input.is_some_and(|input| !input.symmetric && !input.dynamic) { -3 } else { 0 };
    let input = StaticInput { scale: 0.02 + seed as f32 % 7.0 / 512.0, zero, global: 1.3 + seed as f32 % 3.0 };
    Layer::new(scheme, weights).unwrap().with_input(scheme.input.map(|_| input).unwrap_or_default()).unwrap()
}

pub fn with_bias(layer: Layer, seed: u64) -> Layer {
    let mut rng = fastrand::Rng::with_seed(seed);
    let bias = (0..layer.weights.rows()).map(|_| DType::Bf16.round(rng.f32() - 0.5)).collect();
    layer.with_bias(bias).unwrap()
}

/// Runs `x` through `linear`, with the output and the workspace poisoned.
pub fn forward(linear: &Linear, x: &[f32]) -> Result<Vec<f32>> {
    let (device, scheme, [n, k]) = (linear.device(), linear.plan().arithmetic().scheme, linear.plan().shape());
    let (stream, m) = (Stream::new(device)?, x.len() / k);
    let x = Tensor::from_f32(device, scheme.dtype, [m, k], x)?;
    let mut out = Tensor::new(device, scheme.out, [m, n])?;
    linear.prepare_for(&x, &out)?;
    linear.forward(&stream, &x, &mut out, &Buffer::new(device, linear.workspace_bytes(m))?)?;
    out.to_f32(&stream)
}

/// Why `layer` is wrong on `m` random rows, if it is.
pub fn fault(gpu: &str, layer: &Layer, options: LinearOptions, m: usize) -> Option<String> {
    let (n, k) = (layer.weights.rows(), layer.weights.cols());
    let tiling = options.tiling.map(|tiling| format!(" {tiling}")).unwrap_or_default();
    let why = match verify::layer(&device(gpu), layer, options, m, 7) {
        Ok(accuracy) if accuracy.passed() => return None,
        Ok(accuracy) => format!("{accuracy:?}"),
        Err(error) => error.to_string(),
    };
    Some(format!("{gpu} {} {m}x{n}x{k}{tiling}: {why}", layer.scheme))
}

#[track_caller]
pub fn assert_no_faults(faults: impl IntoIterator<Item = String>) {
    let faults: Vec<String> = faults.into_iter().collect();
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}

#[track_caller]
pub fn assert_matches_reference(layer: &Layer, x: &[f32], actual: &[f32]) {
    let accuracy = Accuracy::of(&layer.scheme, actual, &reference::linear(layer, x).unwrap());
    assert!(accuracy.passed(), "{}: {accuracy:?}", layer.scheme);
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "expected `{words}` in: {message}");
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn upload(device: &Device, tensor: &HostTensor) -> Tensor {
    Tensor::from_host(device, tensor).unwrap()
}

/// A published checkpoint, with the outputs that its library gives.
pub struct Case {
    pub name: String,
    pub checkpoint: Checkpoint,
    pub expected: TensorFile,
}

/// The full set if `BITTILE_SHARED` names it, and else the few in the repository.
pub fn cases_folder() -> PathBuf {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data");
    std::env::var_os("BITTILE_SHARED").map_or(own, PathBuf::from).join("checkpoints")
}

impl Case {
    pub fn named(name: &str) -> Self {
        let folder = cases_folder().join(name);
        let expected = TensorFile::open(folder.join("expected.safetensors")).unwrap();
        Self { name: name.into(), checkpoint: Checkpoint::open(folder).unwrap(), expected }
    }

    pub fn all() -> Vec<Self> {
        let names = cases_folder().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| cases_folder().join(name).join("config.json").exists()).collect();
        names.sort();
        assert!(names.len() >= 16, "only {} cases", names.len());
        names.iter().map(|name| Self::named(name)).collect()
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.checkpoint.layer_names().iter().map(|name| self.checkpoint.layer(name).unwrap()).collect()
    }

    /// The layer's `input` or `output`.
    pub fn tensor(&self, layer: &Layer, suffix: &str) -> HostTensor {
        self.expected.get(&format!("{}.{suffix}", layer.name)).unwrap()
    }
}

/// Assembles `ptx` for its own target, and says what is wrong: an error, a spill or serialised `wgmma`.
pub fn assembly_fault(ptx: &str) -> Option<String> {
    match Cubin::assemble(ptx) {
        Ok(cubin) => (!cubin.faults().is_empty()).then_some(cubin.report),
        Err(complaint) => Some(complaint),
    }
}
