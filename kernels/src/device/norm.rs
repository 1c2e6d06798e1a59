//! What multiplies each element of an input before a GEMM: an RMSNorm, with its residual, and a factor for each column.

use bittile::lang::*;
use bittile::quant_kernel;
use bittile_formats::DType;

use super::outlet::{Outlet, Place};
use crate::InputPlan;

/// Adds `x` to `residual` in place, normalizes the sum with `weight` and `epsilon`, and multiplies it by `factors`. Each
/// step may be left out. A block takes `width` columns of one row, which for a norm are all.
#[quant_kernel(id = "bittile_kernels::input::scale_rows", grid = [x.rows(), x.cols().div_ceil(width)])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn scale_rows(
    x: Matrix<Any>,
    residual: Option<MatrixMut<Any>>,
    weight: Option<Matrix<f32>>,
    epsilon: Option<Matrix<f32>>,
    factors: Option<Matrix<f32>>,
    width: i32,
    plain: Option<MatrixMut<Any>>,
    staged: Option<ActivationsMut>,
    extremes: Option<MatrixMut<f32>>,
    stored: Option<Matrix<f32>>,
    columns: Option<Matrix<i32>>,
    most_rows: Scalar<i32>,
    counters: Option<Counters>,
    plan: Option<InputPlan>,
    dtype: DType,
) {
    let (shape, across) = ([1, width], (x.width() + width - 1) / width);
    let (row, index) = (block_id(0), if across == 1 { 0.into_tile() } else { block_id(1) });
    let col = index * width;
    let mut values = x.load([row, col], shape).cast::<f32>();
    if let Some(residual) = residual {
        let sum = (values + residual.load([row, col], shape).cast::<f32>()).cast_to(dtype);
        residual.store([row, col], sum);
        values = sum.cast();
    }
    if let Some((weight, epsilon)) = weight.zip(epsilon) {
        require(across == 1, "a norm needs its whole row");
        let mean_square = (values * values).sum(1) / x.width() as f32;
        values = values * (1.0 / (mean_square + epsilon.get([0, 0])).sqrt()) * weight.load((0, col), shape);
    }
    if let Some(factors) = factors {
        values = values.cast_to(dtype).cast::<f32>() * factors.load((0, col), shape);
    }
    let outlet = Outlet { plain, staged, extremes, stored, columns, most_rows, counters, plan, dtype };
    outlet.write(values, Place { row, col, index, across });
}
