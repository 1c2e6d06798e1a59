//! The dense GEMM of every scheme, and the pieces of it that other kernels share.

mod order;
mod schedule;

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};
pub use order::TileOrder;
pub use schedule::{Schedule, Scratch, Work};

/// `out = x · wᵀ + bias`, summed in f32 and narrowed once. `bias` has one row.
///
/// `partials` and `counters` are needed where [`Schedule::scratch`] says so.
#[quant_kernel(id = "bittile_kernels::gemm::gemm", grid = Schedule::new(x.rows(), w.spec(), t).grid())]
pub fn gemm(
    x: Activations,
    w: Weights,
    bias: Option<Matrix<f32>>,
    out: MatrixMut<Any>,
    partials: Option<MatrixMut<f32>>,
    counters: Option<Counters>,
    t: Tiling,
) {
    let (k, WeightsSpec { n, k: depth, .. }) = (x.spec().values.cols, w.spec());
    require(k == depth, format_args!("the input has {k} columns, but the weights have {depth}"));
    require(out.width() == n as i32, format_args!("the output has {} columns, but the weights give {n}", out.width()));

    let schedule = Schedule::new(x.rows(), w.spec(), t);
    schedule.for_each(|work| {
        let sums = schedule.sum_over_k(&work, |columns| multiply(x, work.row, [(w, work.col)], columns, t));
        schedule.finish(&work, sums, partials.zip(counters), |work, [sum]| {
            let sum = bias.map_or(sum, |bias| sum + bias.load((0, work.col), [1, sum.shape()[1]]));
            out.store([work.row, work.col], sum.cast_to(out.dtype()));
        });
    });
}

/// The K loop: `t.m` rows of `x` times `t.n` rows of each of `weights`, over the columns from `start` to `end`.
///
/// `rows` is the first row, or a column of `t.m` rows to gather. Each weight comes with its own first row. `start` is
/// a multiple of `t.k`, and so is `end` unless it is K.
#[device_fn]
pub fn multiply<const W: usize>(
    x: Activations,
    rows: Tile<i32>,
    weights: [(Weights, Scalar<i32>); W],
    [start, end]: [Scalar<i32>; 2],
    t: Tiling,
) -> [Tile<f32>; W] {
    let mut sums = [Tile::zeros([t.m, t.n]); W];
    for k in range(start, end, t.k) {
        let a = x.load([rows, k], [t.m, t.k]);
        sums = std::array::from_fn(|i| {
            let (w, row) = weights[i];
            dot_scaled(a, w.load([row, k], [t.n, t.k]).t(), sums[i])
        });
    }
    sums
}
