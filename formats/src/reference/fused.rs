//! Fused layers in f64.

use super::{activate, linear_f64, passed_on};
use crate::error::ensure;
use crate::{FusedLayer, Layer, Result, RmsNorm};

/// The output for a row-major M × K input, as M × N. A `residual` that comes before the layer gets the new one.
///
/// The new residual is rounded to the model's type, and so is whatever a projection goes on to quantize.
pub fn fused(fused: &FusedLayer, x: &[f32], residual: &mut [f32]) -> Result<Vec<f64>> {
    fused.validate()?;
    let ([n, k], dtype, mode) = (fused.shape(), fused.layer.scheme.dtype, fused.residual);
    ensure!(x.len().is_multiple_of(k), "an input of {} values is not whole rows of K = {k}", x.len());
    let width = if mode.is_before() { k } else { n * usize::from(mode.is_after()) };
    let (given, wanted) = (residual.len(), x.len() / k * width);
    ensure!(given == wanted, "the residual has {given} values, not {wanted}");
    if mode.is_before() {
        residual.iter_mut().zip(x).for_each(|(residual, x)| *residual = dtype.round(*residual + x));
    }

    let mut x: Vec<f64> = (if mode.is_before() { &*residual } else { x }).iter().copied().map(f64::from).collect();
    if let Some(norm) = &fused.norm {
        x.chunks_mut(k).for_each(|row| normalize(norm, row));
    }
    let project = |layer: &Layer, x: &[f64]| linear_f64(layer, &passed_on(layer, x.to_vec()));
    let mut y = project(&fused.layer, &x)?;
    if let Some(gating) = &fused.gating {
        y.iter_mut()
            .zip(project(&gating.up, &x)?)
            .for_each(|(gate, up)| *gate = activate(gating.activation, *gate, up));
    }
    if let Some(down) = &fused.down {
        y = project(down, &y)?;
    }
    if mode.is_after() {
        y.iter_mut().zip(residual).for_each(|(y, residual)| *y += f64::from(*residual));
    }
    Ok(y)
}

fn normalize(norm: &RmsNorm, row: &mut [f64]) {
    let mean_square = row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
    let size = (mean_square + f64::from(norm.epsilon)).sqrt();
    row.iter_mut().zip(&norm.weight).for_each(|(x, &weight)| *x = *x / size * f64::from(weight));
}
