//! Runs a fused layer on seeded random input, and measures it against the f64 reference.

use bittile::{Buffer, Result, Stream, Tensor};
use bittile_formats::{Activation, FusedLayer, Layer, QuantizedMatrix, Residual, RmsNorm, Scheme, reference};
use bittile_kernels::FusedLinear;

use super::{Accuracy, random_input};

/// Inner activations that differ in their last bit may get other codes.
const REQUANTIZED: f64 = 5e-2;

/// A seeded MLP with random weights, SiLU and a norm.
pub(crate) fn random_mlp(scheme: Scheme, [hidden, inner]: [usize; 2], residual: Residual) -> Result<FusedLayer> {
    let layer = |n, k, seed| Layer::new(scheme, QuantizedMatrix::random(scheme.weights, n, k, seed)?);
    let (gate, up, down) = (layer(inner, hidden, 1)?, layer(inner, hidden, 2)?, layer(hidden, inner, 3)?);
    let norm = RmsNorm::new((0..hidden).map(|col| 0.5 + (col % 9) as f32 / 8.0).collect(), 1e-5);
    Ok(FusedLayer::mlp(gate, up, down, Activation::Silu)?.with_norm(norm)?.with_residual(residual)?)
}

/// The relative L2 error that rounding explains. Each projection and the norm round by themselves.
pub fn tolerance(fused: &FusedLayer) -> f64 {
    if fused.down.as_ref().is_some_and(|down| down.scheme.input.is_some()) {
        return REQUANTIZED;
    }
    let steps = fused.layers().count() + usize::from(fused.norm.is_some());
    fused.layers().map(|layer| super::tolerance(&layer.scheme)).fold(0.0, f64::max) * (steps as f64).sqrt()
}

/// `rows` rows of input, and of the residual if there is one.
pub fn random_inputs(fused: &FusedLayer, rows: usize, seed: u64) -> [Vec<f32>; 2] {
    let width =
        if fused.residual == Residual::None { 0 } else { fused.shape()[usize::from(fused.residual.is_before())] };
    let others = random_input(&fused.layer, rows * width.div_ceil(fused.shape()[1]), !seed);
    [random_input(&fused.layer, rows, seed), others[..rows * width].to_vec()]
}

/// Runs `linear`, which computes `fused`, into a poisoned output and workspace. Gives the output and the new residual.
pub fn run(linear: &FusedLinear, fused: &FusedLayer, [x, residual]: &[Vec<f32>; 2]) -> Result<[Vec<f32>; 2]> {
    let (device, scheme, [n, k]) = (linear.device(), fused.last().scheme, fused.shape());
    let (stream, rows) = (Stream::new(device)?, x.len() / k);
    let upload = |values: &[f32]| Tensor::from_f32(device, scheme.dtype, [rows, values.len() / rows], values);
    let (x, mut residual) = (upload(x)?, (!residual.is_empty()).then(|| upload(residual)).transpose()?);
    let mut out = Tensor::new(device, scheme.out, [rows, n])?;
    linear.prepare_for(&x, residual.as_ref(), &out)?;
    let workspace = Buffer::new(device, linear.workspace_bytes(rows))?;
    [out.buffer(), &workspace].into_iter().try_for_each(|buffer| buffer.poison(&stream))?;
    linear.forward(&stream, &x, residual.as_mut(), &mut out, &workspace)?;
    Ok([out.to_f32(&stream)?, residual.map_or(Ok(Vec::new()), |residual| residual.to_f32(&stream))?])
}

/// How close `linear` is to `fused` on `rows` random rows. The new residual has to be exact.
pub fn live(linear: &FusedLinear, fused: &FusedLayer, rows: usize, seed: u64) -> Result<Accuracy> {
    let inputs = random_inputs(fused, rows, seed);
    let ([out, residual], [x, mut expected_residual]) = (run(linear, fused, &inputs)?, inputs);
    let error = reference::relative_l2(&out, &reference::fused(fused, &x, &mut expected_residual)?);
    let relative_l2 = if residual == expected_residual { error } else { f64::INFINITY };
    Ok(Accuracy { relative_l2, tolerance: tolerance(fused) })
}
