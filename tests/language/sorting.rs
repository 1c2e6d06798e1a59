//! `argmax`, `sort` and `top_k`, against a stable sort on the host.

use bittile::prelude::*;

use crate::common::*;

/// Along axis 0 it works on the transpose. Each row of `sorted` is ascending, descending, and then the top `k`.
#[quant_kernel(grid = [1])]
fn ordered<T: Number>(x: Matrix<T>, sorted: MatrixMut<T>, indices: MatrixMut<i32>, rows: i32, axis: usize, k: i32) {
    fn turned<T: Element>(tile: Tile<T>, axis: usize) -> Tile<T> {
        if axis == 0 { tile.t() } else { tile }
    }
    let tile = turned(x.load([0, 0], [rows, x.width()]), axis);
    let (best, places) = tile.top_k(axis, k);
    for (nth, values) in (0..).zip([tile.sort(axis), tile.sort_descending(axis), best]) {
        sorted.store([0, nth * x.width()], turned(values, axis));
    }
    for (col, found) in (0..).zip([tile.argmax(axis), tile.argmin(axis), places]) {
        indices.store([0, col], turned(found, axis));
    }
}

#[test]
fn ties_keep_their_order_and_nan_comes_last() {
    let gpus = ["sim:t4", "sim:a100", "sim:h100", "sim:b200"].map(Gpu::open);
    let cases = [
        (DType::F32, [1, 512], 1, 50),
        (DType::Bf16, [4, 64], 1, 64),
        (DType::I32, [2, 256], 0, 1),
        (DType::F16, [3, 100], 1, 7),
        (DType::F32, [64, 8], 0, 3),
        (DType::F32, [2, 1], 1, 1),
    ];
    for (gpu, (dtype, [rows, cols], axis, k)) in gpus.iter().cycle().zip(cases) {
        let values = table([rows, cols], |row, col| match (small(1)(row, col), small(2)(row, col)) {
            _ if dtype.is_float() && row == 1 => f32::NAN,
            (4.0, kind @ ..0.0) if dtype.is_float() => [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][-kind as usize % 3],
            (high, low) => high * 9.0 + low,
        });
        let x = gpu.upload(dtype, [rows, cols], &values);
        let (mut sorted, mut indices) =
            (gpu.poisoned(dtype, [rows, 2 * cols + k]), gpu.poisoned(DType::I32, [rows, 2 + k]));
        let kernel = ordered::prepare(&gpu.device, &x, &sorted, &indices, rows as i32, axis, k as i32).unwrap();
        kernel.launch(&gpu.stream, &x, &mut sorted, &mut indices).unwrap();
        if k == 50 {
            assembles(&kernel);
        }
        let order = |row: &[f32], sign: f32| {
            let mut order = Vec::from_iter(0..cols);
            order.sort_by_key(|&col| (row[col].is_nan(), (row[col] * sign) as i32));
            order
        };
        let orders = Vec::from_iter(values.chunks(cols).map(|row| [order(row, 1.0), order(row, -1.0)]));
        gpu.expect(&sorted, |row, col| values[row * cols + orders[row][usize::from(col >= cols)][col % cols]]);
        gpu.expect(&indices, |row, col| orders[row][usize::from(col != 1)][col.saturating_sub(2)] as f32);
    }
}

#[test]
fn k_and_the_axis_are_checked() {
    let gpu = Gpu::open("sim:a100");
    let (x, indices) = (gpu.poisoned(DType::F32, [1, 8]), gpu.poisoned(DType::I32, [1, 8]));
    let prepare = |axis, k| ordered::prepare(&gpu.device, &x, &x, &indices, 1, axis, k);
    refused_here(prepare(1, 9), &["top 9 of 8"]);
    refused_here(prepare(1, 0), &["top 0 of 8"]);
    refused_here(prepare(2, 1), &["axes 0 and 1, not 2"]);
}
