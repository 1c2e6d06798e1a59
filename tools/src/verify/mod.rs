//! Runs a layer on seeded random input, and measures it against the f64 reference.

pub mod fused;
pub mod moe;

use bittile::{Buffer, Device, Result, Stream, Tensor};
use bittile_formats::{DType, HostTensor, Layer, Scheme, reference};
use serde::Serialize;

pub use bittile_kernels::tuning::random_input;
use bittile_kernels::{Linear, LinearOptions};

use crate::ranks::TensorParallel;

/// How far an output is from the reference.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The L2 norm of the error over that of the reference. Infinite if any output is not finite.
    pub relative_l2: f64,
    /// The largest that passes.
    pub tolerance: f64,
}

impl Accuracy {
    /// Compares the output of a layer with this scheme.
    pub fn of(scheme: &Scheme, actual: &[f32], expected: &[f64]) -> Self {
        Self { relative_l2: reference::relative_l2(actual, expected), tolerance: tolerance(scheme) }
    }

    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.relative_l2 <= self.tolerance
    }
}

/// The relative L2 error that rounding explains: of scaled weights and outputs to 16 bits, and of fp8 sums.
pub fn tolerance(scheme: &Scheme) -> f64 {
    let fp8 = scheme.input.is_some_and(|input| input.dtype.is_float());
    if fp8 || [scheme.dtype, scheme.out].contains(&DType::Bf16) { 4e-3 } else { 1e-3 }
}

/// Loads `layer` and runs `rows` random rows, into a poisoned output and workspace.
pub fn layer(device: &Device, layer: &Layer, options: LinearOptions, rows: usize, seed: u64) -> Result<Accuracy> {
    live(&Linear::with_options(device, layer, options)?, layer, rows, seed)
}

/// As [`layer`], for a `linear` that is already loaded and should compute `layer`.
pub fn live(linear: &Linear, layer: &Layer, rows: usize, seed: u64) -> Result<Accuracy> {
    let (device, scheme, [n, k]) = (linear.device(), linear.plan().arithmetic().scheme, linear.plan().shape());
    let (stream, values) = (Stream::new(device)?, random_input(layer, rows, seed));
    let x = Tensor::from_f32(device, scheme.dtype, [rows, k], &values)?;
    let mut out = Tensor::new(device, scheme.out, [rows, n])?;
    linear.prepare_for(&x, &out)?;
    let workspace = Buffer::new(device, linear.workspace_bytes(rows))?;
    [out.buffer(), &workspace].into_iter().try_for_each(|buffer| buffer.poison(&stream))?;
    linear.forward(&stream, &x, &mut out, &workspace)?;
    Ok(Accuracy::of(&scheme, &out.to_f32(&stream)?, &reference::linear(layer, &values)?))
}

/// As [`layer`], with the layer cut across ranks.
pub fn sharded(
    device: &Device,
    layer: &Layer,
    options: LinearOptions,
    parallel: TensorParallel,
    rows: usize,
    seed: u64,
) -> Result<Accuracy> {
    if parallel.ranks == 1 {
        return self::layer(device, layer, options, rows, seed);
    }
    let values = random_input(layer, rows, seed);
    let x = HostTensor::from_f32(layer.scheme.dtype, &[rows, layer.weights.cols()], &values)?;
    let y = parallel.run(device, layer, options, &x)?;
    Ok(Accuracy::of(&layer.scheme, &y.to_f32(), &parallel.reference(layer, &values)?))
}
