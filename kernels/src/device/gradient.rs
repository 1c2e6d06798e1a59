//! The product that takes a layer's gradient from its output to its input.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};

use crate::gemm::Schedule;

/// The weights whose forward GEMM has the tiles of this one.
fn exchanged(w: WeightsSpec) -> WeightsSpec {
    WeightsSpec::new(w.layout, w.k, w.n, w.experts)
}

/// `dx = dy · w`, times the single row of `factors`. Column `k` goes to `columns[k]`, and nowhere for -1.
#[quant_kernel(id = "bittile.linear.input_gradient", grid = Schedule::new(dy.rows(), exchanged(w.spec()), t).grid())]
#[allow(clippy::too_many_arguments)]
pub(crate) fn input_gradient(
    dy: Matrix<Any>,
    w: Weights,
    columns: Option<Matrix<i32>>,
    factors: Option<Matrix<f32>>,
    dx: MatrixMut<Any>,
    partials: Option<MatrixMut<f32>>,
    counters: Option<Counters>,
    t: Tiling,
) {
    let schedule = Schedule::new(dy.rows(), exchanged(w.spec()), t);
    schedule.for_each(|work| {
        let sums = schedule.sum_over_k(&work, |rows| [multiply(dy, w, [work.row, work.col], rows, t)]);
        schedule.finish(&work, sums, partials.zip(counters), |work, [sum]| {
            let width = sum.shape()[1];
            let col = columns.map_or(work.col, |columns| {
                let is_there = (work.col + Tile::col_indices(width)).lt(columns.cols());
                is_there.select(columns.load((0, work.col), [1, width]), -1)
            });
            store_with_factors(dx, [work.row, col], sum, factors);
        });
    });
}

#[device_fn]
fn multiply(
    dy: Matrix<Any>,
    w: Weights,
    [row, col]: [Scalar<i32>; 2],
    [start, end]: [Scalar<i32>; 2],
    t: Tiling,
) -> Tile<f32> {
    let mut sum = Tile::zeros([t.m, t.n]);
    for n in range(start, end, t.k) {
        sum = dot_scaled(dy.load([row, n], [t.m, t.k]), w.load([n, col], [t.k, t.n]), sum);
    }
    sum
}

/// `col` is the first column, or a row of all of them.
pub(super) fn store_with_factors(
    out: MatrixMut<Any>,
    [row, col]: [Tile<i32>; 2],
    values: Tile<f32>,
    factors: Option<Matrix<f32>>,
) {
    let values = factors.map_or(values, |factors| values * factors.load((0, col), [1, values.shape()[1]]));
    out.store([row, col], values.cast_to(out.dtype()));
}
