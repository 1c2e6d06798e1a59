//! The GEMMs of weights that are not quantized. A stack of them has its experts' matrices below each other.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};
use bittile_formats::Activation;

use super::epilogue::{Inner, Outputs, Rows, activate, biased};
use super::range::{Ranged, of_rows, store_in_range};
use super::slots::RowTile;

/// The K loop, as [`multiply`](crate::gemm::multiply), for `w` and any `up`.
#[device_fn]
fn multiply<T: Float>(
    x: Matrix<T>,
    [rows, col]: [Tile<i32>; 2],
    w: Matrix<T>,
    up: Option<Matrix<T>>,
    t: Tiling,
) -> (Tile<f32>, Option<Tile<f32>>) {
    let mut sum = Tile::<f32>::zeros([t.m, t.n]);
    let mut up_sum = up.map(|_| sum);
    for k in range(0, x.cols(), t.k) {
        let add = |w: Matrix<T>, sum| dot(x.load([rows, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
        (sum, up_sum) = (add(w, sum), up.zip(up_sum).map(|(up, sum)| add(up, sum)));
    }
    (sum, up_sum)
}

/// `out = x · wᵀ` for weights that are not quantized, or with `up`, `activation(x · wᵀ, x · upᵀ)`.
///
/// With `counters`, it writes the [`gains`](super::range) of `out`. Without, they are those of `x`.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::gemm::plain_layer",
    grid = [x.rows().div_ceil(t.m), out.cols().div_ceil(t.n)],
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn plain_layer<T: Float>(
    x: Matrix<T>,
    w: Matrix<T>,
    up: Option<Matrix<T>>,
    out: MatrixMut<Any>,
    activation: Activation,
    gains: Option<MatrixMut<f32>>,
    counters: Option<Counters>,
    t: Tiling,
) {
    PlainLayer { w, up, out, activation, gains, counters }.run(x, [block_id(0), block_id(1)], t);
}

/// The parameters of [`plain_layer`].
#[derive(Clone, Copy)]
pub(super) struct PlainLayer<T: Float> {
    pub w: Matrix<T>,
    pub up: Option<Matrix<T>>,
    pub out: MatrixMut<Any>,
    pub activation: Activation,
    pub gains: Option<MatrixMut<f32>>,
    pub counters: Option<Counters>,
}

impl<T: Float> PlainLayer<T> {
    /// Computes the tile with these two indices.
    pub fn run(self, x: Matrix<T>, [down, across]: [Scalar<i32>; 2], t: Tiling) {
        let (row, col, out) = (down * t.m, across * t.n, self.out);
        let (sum, up_sum) = multiply(x, [row, col], self.w, self.up, t);
        let result = up_sum.map_or(sum, |up| activate(self.activation, sum, up));
        let gains = self.gains.map(|gains| gains.narrow(row, t.m));
        if let Some((gains, counters)) = gains.zip(self.counters) {
            store_in_range(result, col, Ranged { out: out.narrow(row, t.m), gains, counters, tile: down });
        } else {
            let result = gains.map_or(result, |gains| result * of_rows(*gains, t.m));
            out.store([row, col], result.cast_to(out.dtype()));
        }
    }
}

/// As [`gate_up`](super::gate_up). Where only one of gate and up is quantized, its outputs are `given`, in order. With
/// neither `gate` nor those, the experts are ungated.
#[quant_kernel(id = "bittile.moe.plain_gate_up", grid = [tiles.rows() - 1, out.cols().div_ceil(t.n)])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn plain_gate_up<T: Float>(
    x: Matrix<T>,
    gate: Option<Matrix<T>>,
    up: Option<Matrix<T>>,
    gate_bias: Option<Matrix<f32>>,
    up_bias: Option<Matrix<f32>>,
    given: Option<Matrix<f32>>,
    tiles: Matrix<i32>,
    order: Matrix<i32>,
    out: MatrixMut<Any>,
    gains: Option<MatrixMut<f32>>,
    counters: Option<Counters>,
    rows: Rows,
    activation: Activation,
    t: Tiling,
) {
    let (tile, col) = (RowTile::load(tiles, block_id(0)), block_id(1) * t.n);
    let [gate, up] = [gate, up].map(|w| w.map(|w| w.narrow(tile.expert * out.width(), out.width())));
    require(gate.or(up).is_some(), "gate or up has to be there");
    let Some(first) = gate.or(up) else { return };
    if when(tile.rows.gt(0)) {
        let (sum, second) = multiply(x, [rows.sources(tile, Some(order), t.m), col], first, gate.and(up), t);
        let given = given.map(|given| given.load([tile.first, col], [t.m, t.n]));
        let gate = gate.map(|_| biased(sum, gate_bias, tile, col)).or(given);
        let up = up.map(|_| biased(second.unwrap_or(sum), up_bias, tile, col)).or(given).unwrap_or(sum);
        let inner =
            gate.map_or_else(|| activate(activation, up, 1.0.into_tile()), |gate| activate(activation, gate, up));
        Inner { out, gains, counters, next: None }.store(inner, tile, [block_id(0), col]);
    }
}

/// As [`grouped_gemm`](super::grouped_gemm), without a total.
#[quant_kernel(id = "bittile.moe.plain_gemm", grid = [tiles.rows() - 1, out.cols().div_ceil(t.n)])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn plain_gemm<T: Float>(
    x: Matrix<T>,
    w: Matrix<T>,
    bias: Option<Matrix<f32>>,
    tiles: Matrix<i32>,
    order: Matrix<i32>,
    factors: Option<Matrix<f32>>,
    out: MatrixMut<Any>,
    gains: Option<Matrix<f32>>,
    shared: Option<Matrix<f32>>,
    gates: Option<Matrix<f32>>,
    rows: Rows,
    t: Tiling,
) {
    let (tile, col, order) = (RowTile::load(tiles, block_id(0)), block_id(1) * t.n, Some(order));
    if when(tile.rows.gt(0)) {
        let w = w.narrow(tile.expert * out.width(), out.width());
        let (sum, _) = multiply(x, [rows.sources(tile, order, t.m), col], w, None, t);
        let shared = shared.map(|shared| (shared, gates));
        Outputs { out, rows, order, bias, gains, factors, shared }.store(sum, tile, col);
    }
}
