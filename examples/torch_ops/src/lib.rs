//! Two kernels as torch ops. `pip install examples/torch_ops` builds them, and `model.py` uses them.

use bittile::prelude::*;

bittile_torch::module!(torch_ops: embed, relu_gemm);

/// Looks each token up in `table`, and with `normalise` scales its row to a root mean square of 1.
#[quant_kernel(grid = [tokens.cols(), tokens.rows()])]
fn embed<T: Float>(tokens: Matrix<i64>, table: Matrix<T>, out: MatrixMut<T>, normalise: bool, eps: Scalar<f32>) {
    let (position, sequence, width) = (block_id(0), block_id(1), table.width());
    let token = tokens.get([sequence, position]).cast::<i32>();
    let mut row = table.load((token, 0), [1, width]).cast::<f32>();
    if normalise {
        row *= ((row * row).sum(1) / width as f32 + eps).rsqrt();
    }
    out.store((sequence * tokens.cols() + position, 0), row.cast());
}

/// `out = max(x · wᵀ + bias, 0)`.
#[quant_kernel(
    tune(m = [16, 64], n = [64, 128], k = [128]),
    grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
fn relu_gemm<T: Float>(x: Matrix<T>, w: Weights, bias: Option<Matrix<T>>, out: MatrixMut<T>, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        sum = dot_scaled(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
    }
    if let Some(bias) = bias {
        sum += bias.load((0, col), [1, t.n]).cast::<f32>();
    }
    out.store([row, col], sum.max(0.0).cast());
}
