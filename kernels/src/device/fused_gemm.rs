//! The dense GEMM with what can follow it in the same kernel.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};
use bittile_formats::{Activation, DType};

use super::experts::activate;
use super::outlet::{Outlet, Place};
use crate::InputPlan;
use crate::gemm::{Schedule, Work, multiply};

/// Up to this height, a tile of the residual is small enough to be loaded before the loop, as the sums will lie.
const SHORT_TILE: i32 = 32;

/// `x · wᵀ + bias`, or with `up` the `activation` of that and `x · upᵀ + up_bias`, plus `added`. A tile has `t.n`
/// columns of both weights. `x_up` takes the place of `x` for `up`, where the two are quantized or ordered differently.
///
/// `next` are the lines of the weights that the next kernel reads.
#[quant_kernel(id = "bittile_kernels::linear::fused_gemm", grid = schedule(x, w, up, t).grid())]
#[allow(clippy::too_many_arguments)]
pub(crate) fn fused_gemm(
    x: Activations,
    x_up: Option<Activations>,
    w: Weights,
    up: Option<Weights>,
    bias: Option<Matrix<f32>>,
    up_bias: Option<Matrix<f32>>,
    added: Option<Matrix<Any>>,
    next: Option<Matrix<Any>>,
    partials: Option<MatrixMut<f32>>,
    activation: Option<Activation>,
    plain: Option<MatrixMut<Any>>,
    staged: Option<ActivationsMut>,
    extremes: Option<MatrixMut<f32>>,
    stored: Option<Matrix<f32>>,
    columns: Option<Matrix<i32>>,
    most_rows: Scalar<i32>,
    counters: Option<Counters>,
    plan: Option<InputPlan>,
    dtype: DType,
    t: Tiling,
) {
    let (schedule, scratch) = (schedule(x, w, up, t), partials.zip(counters));
    let outlet = Outlet { plain, staged, extremes, stored, columns, most_rows, counters, plan, dtype };
    schedule.for_each(|work| {
        // A tall tile has no registers for its residual until the loop ends, and should then not wait for memory.
        if let Some(added) = added.filter(|_| t.m > SHORT_TILE) {
            added.prefetch([work.row, work.col], [t.m, t.n]);
        }
        let biased = |work: Work, sum: Tile<f32>, bias: Option<Matrix<f32>>| {
            bias.map_or(sum, |bias| sum + bias.load((0, work.col), [1, sum.shape()[1]]))
        };
        let finish = |work, result| finish(result, work, added, outlet, w.spec().n as i32, t);
        let Some((up, activation)) = up.zip(activation) else {
            let sums = schedule.sum_over_k(&work, |columns| multiply(x, work.row, [(w, work.col)], columns, t));
            return schedule.finish(&work, sums, scratch, |work, [sum]| finish(work, biased(work, sum, bias)));
        };
        let [gate, up] = [w, up].map(|w| (w, work.col));
        let sums = schedule.sum_over_k(&work, |columns| match x_up {
            None => multiply(x, work.row, [gate, up], columns, t),
            Some(x_up) => [(x, gate), (x_up, up)].map(|(x, w)| multiply(x, work.row, [w], columns, t)[0]),
        });
        schedule.finish(&work, sums, scratch, |work, [gate, up]| {
            finish(work, activate(activation, biased(work, gate, bias), biased(work, up, up_bias)));
        });
    });
    if let Some(next) = next {
        let ([across, deep, _], lines) = (schedule.grid(), t.prefetch * 1024 / next.width());
        let block = (block_id(2) * deep + block_id(1)) * across + block_id(0);
        next.prefetch((block * lines, 0), [lines, next.width()]);
    }
}

/// Padding between reordered groups can give gate and up different K. Past its own, each is zero.
fn schedule(x: Activations, w: Weights, up: Option<Weights>, t: Tiling) -> Schedule {
    Schedule::new(x.rows(), up.filter(|up| up.spec().k > w.spec().k).unwrap_or(w).spec(), t)
}

#[device_fn]
fn finish(result: Tile<f32>, work: Work, added: Option<Matrix<Any>>, outlet: Outlet, outputs: i32, t: Tiling) {
    let shape @ [_, width] = result.shape();
    let result = added.map_or(result, |added| {
        // Narrowed first, a tall tile crosses shared memory in half the rounds, and leaves registers for the residual.
        // Short ones round alike, so that the height changes no bit.
        let result = result.cast_to(outlet.result_type());
        let result = if t.m > SHORT_TILE { result.reshape(shape) } else { result };
        result.cast::<f32>() + added.load([work.row, work.col], shape).cast::<f32>()
    });
    let at = Place { row: work.row, col: work.col, index: work.col / width, across: (outputs + width - 1) / width };
    if t.cluster_size() == 1 {
        outlet.write(result, at);
    } else if when(work.rows.gt(0) & work.col.lt(outputs)) {
        outlet.write(result, at);
    }
}
