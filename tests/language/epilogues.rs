//! A user's own epilogue: its loads come before the products, and TMA may make its stores.

use bittile::planning::StoreEngine;
use bittile::prelude::*;

use crate::common::*;

/// Row `r` of the product, times the factor of its slot, goes to row `slots[r]`. Odd blocks add a bias.
#[quant_kernel(grid = [x.rows().div_ceil(t.m)])]
fn scatter(x: Matrix<f16>, w: Matrix<f16>, slots: Matrix<i32>, factors: Matrix<f32>, out: MatrixMut<f32>, t: Tiling) {
    let (row, mut sum) = (block_id(0) * t.m, Tile::<f32>::zeros([t.m, t.n]));
    for k in range(0, x.cols(), t.k) {
        sum = dot(x.load([row, k], [t.m, t.k]), w.load((0, k), [t.n, t.k]).t(), sum);
    }
    let is_inside = (row + Tile::row_indices(t.m)).lt(x.rows());
    let slot = is_inside.select(slots.load((row, 0), [t.m, 1]), -1);
    let scaled = sum * factors.load((slot, 0), [t.m, 1]);
    if when((block_id(0) & 1).eq(1)) {
        out.store((slot, 0), scaled + w.load([0, 0], [t.n, 1]).t().cast::<f32>());
    } else {
        out.store((slot, 0), scaled);
    }
}

#[test]
fn gathered_and_conditional_loads_come_before_the_last_product() {
    on_each_gpu(|gpu| {
        let (rows, height) = (101, 56);
        let (x, w) = (gpu.tensor(DType::F16, [rows, 128], small(1)), gpu.tensor(DType::F16, [64, 128], small(2)));
        let slots = gpu.tensor(DType::I32, [rows, 1], |row, _| (rows - 1 - row) as f32);
        let factors = gpu.tensor(DType::F32, [rows, 1], |slot, _| slot as f32 + 1.0);
        let (mut out, tiling) = (gpu.poisoned(DType::F32, [rows, 64]), Tiling::new(height, 64, 64));
        let kernel = scatter::prepare_with(&gpu.device, tiling, &x, &w, &slots, &factors, &out).unwrap();
        kernel.launch(&gpu.stream, &x, &w, &slots, &factors, &mut out).unwrap();
        gpu.expect(&out, |slot, col| {
            let row = rows - 1 - slot;
            let sum: f32 = (0..128).map(|k| small(1)(row, k) * small(2)(col, k)).sum();
            sum * (slot as f32 + 1.0) + if row >= height as usize { small(2)(col, 0) } else { 0.0 }
        });
        let end = &kernel.ptx()[kernel.ptx().rfind("mma").unwrap()..];
        assert!(!end[..end.rfind("st.global").unwrap()].contains("ld.global"), "{end}");
    });
}

/// Writes the same tile three times, with a layout change through the same scratch space in between.
#[quant_kernel(grid = [1])]
fn overwrite(x: Matrix<f32>, out: MatrixMut<f32>, row: Scalar<i32>) {
    for round in range(0, 3, 1) {
        let tile = x.load([0, 0], [16, 64]);
        out.store((row.max(0), 0), tile + tile.sum_runs(0, 16) * round.cast::<f32>());
    }
}

#[test]
fn tma_stores_keep_their_order_and_stay_inside_their_view() {
    let (gpu, mut tiling) = (Gpu::open("sim:h100"), Tiling::default());
    tiling.pins.store = Some(StoreEngine::Tma);
    let x = gpu.tensor(DType::F32, [16, 64], small(1));
    for (rows, top) in [(20, 0), (20, 13), (20, 20), (20, i32::MAX - 3), (0, 0)] {
        let wide = gpu.tensor(DType::F32, [24, 72], |_, _| 77.0);
        let mut out = wide.slice_rows(2..2 + rows).unwrap().slice_cols(4..44).unwrap();
        let kernel = overwrite::prepare_with(&gpu.device, tiling, &x, &out, 0).unwrap();
        kernel.launch(&gpu.stream, &x, &mut out, top).unwrap();
        gpu.expect(&wide, |row, col| match (row as i64 - 2 - i64::from(top), col.wrapping_sub(4)) {
            (own @ 0..16, col @ 0..40) if row < 2 + rows => {
                small(1)(own as usize, col) + 2.0 * (0..16).map(|row| small(1)(row, col)).sum::<f32>()
            }
            _ => 77.0,
        });
    }
}
