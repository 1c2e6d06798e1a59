//! The referee: layers computed in f64 from exactly dequantized weights. It shares no code with any kernel.

mod fused;
mod moe;

use rayon::prelude::*;

pub use fused::fused;
pub use moe::{activate, expert, moe, route, router_logits};

use crate::error::ensure;
use crate::{Layer, QuantizedMatrix, Result, in_pool};

/// `x · Wᵀ` for a row-major M × K input, as M × N. Only a few rows of the weight are decoded at a time.
pub fn matmul(x: &[f64], weights: &QuantizedMatrix) -> Result<Vec<f64>> {
    let (n, k) = (weights.rows(), weights.cols());
    ensure!(x.len().is_multiple_of(k), "an input of {} values is not whole rows of K = {k}", x.len());
    let band = |band| {
        let weights: Vec<f64> = weights.dequantize_rows(weights.band_rows(band))?.into_iter().map(f64::from).collect();
        Ok(x.chunks(k).flat_map(|x| weights.chunks(k).map(|row| dot(x, row))).collect())
    };
    let bands: Vec<Vec<f64>> =
        in_pool(|| (0..n.div_ceil(weights.band())).into_par_iter().map(band).collect::<Result<_>>())?;
    let m = x.len() / k;
    Ok((0..m)
        .flat_map(|row| bands.iter().flat_map(move |band| &band[row * band.len() / m..][..band.len() / m]))
        .copied()
        .collect())
}

/// The layer's output for a row-major M × K input, as M × N: the input quantized as the scheme says, the product,
/// and the bias. `x` is taken as it is, so round it to the model's type first.
///
/// An input that is multiplied by factors or rotated, and then quantized, is rounded to that type after each step.
pub fn linear(layer: &Layer, x: &[f32]) -> Result<Vec<f64>> {
    linear_f64(layer, &x.iter().copied().map(f64::from).collect::<Vec<_>>())
}

fn linear_f64(layer: &Layer, x: &[f64]) -> Result<Vec<f64>> {
    layer.validate()?;
    let k = layer.weights.cols();
    ensure!(x.len().is_multiple_of(k), "an input of {} values is not whole rows of K = {k}", x.len());
    let mut x = x.to_vec();
    if let Some(factors) = &layer.input_factors {
        x = passed_on(layer, x.iter().zip(factors.iter().cycle()).map(|(x, &factor)| x * f64::from(factor)).collect());
    }
    if let Some(rotation) = &layer.input_rotation {
        x = passed_on(layer, rotation.apply(&x));
    }
    let mut y = match layer.scheme.input {
        None => matmul(&x, &layer.weights)?,
        Some(scheme) => {
            let x: Vec<f32> = x.iter().map(|&x| x as f32).collect();
            let x = scheme.quantize(&x, layer.weights.cols(), &layer.input)?.dequantize();
            matmul(&x.into_iter().map(f64::from).collect::<Vec<_>>(), &layer.weights)?
        }
    };
    if let Some(bias) = &layer.bias {
        y.iter_mut().zip(bias.iter().cycle()).for_each(|(y, &bias)| *y += f64::from(bias));
    }
    Ok(if let Some(rotation) = &layer.output_rotation { rotation.apply(&y) } else { y })
}

/// `x` on its way to `layer`: in the model's type if that quantizes it, since a code can depend on the last bit.
fn passed_on(layer: &Layer, mut x: Vec<f64>) -> Vec<f64> {
    if layer.scheme.input.is_some() {
        x.iter_mut().for_each(|x| *x = layer.scheme.dtype.round(*x as f32).into());
    }
    x
}

/// `‖actual - expected‖ / ‖expected‖`. Infinite if the lengths differ or a value is not finite, so that it never
/// passes a tolerance; 0 if the two are equal, even when both are zero.
pub fn relative_l2<A: Copy + Into<f64>, B: Copy + Into<f64>>(actual: &[A], expected: &[B]) -> f64 {
    let pairs = actual.iter().zip(expected).map(|(&a, &e)| (a.into(), e.into()));
    let (error, norm) =
        pairs.fold((0.0, 0.0), |(error, norm), (a, e): (f64, f64)| (error + (a - e) * (a - e), norm + e * e));
    match error {
        _ if actual.len() != expected.len() || !error.is_finite() => f64::INFINITY,
        0.0 => 0.0,
        _ => (error / norm).sqrt(),
    }
}

/// Eight running sums, so that the additions do not wait for each other.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|i| sums[i] += a[i] * b[i]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}
