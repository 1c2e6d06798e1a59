//! Grids and loops near the end of `i32`, where a wrap would break what the compiler has proved about indices.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(grid = [rows * cols / (1 << 29)])]
fn mark_blocks(out: MatrixMut<i32>, rows: Scalar<i32>, cols: Scalar<i32>) {
    out.store((0, block_id(0)), block_id(0) + 1);
}

#[test]
fn a_grid_whose_formula_overflows_on_the_way_is_refused() {
    let gpu = Gpu::open("sim:a100");
    let mut out = gpu.tensor(DType::I32, [1, 4], |_, _| 0.0);
    let kernel = mark_blocks::prepare(&gpu.device, &out, 0, 0).unwrap();
    kernel.launch(&gpu.stream, &mut out, 1 << 15, 1 << 15).unwrap();
    refused(kernel.launch(&gpu.stream, &mut out, 1 << 16, 1 << 16), &["`mark_blocks`", "its grid", "overflows"]);
    gpu.expect(&out, |_, col| [1.0, 2.0, 0.0, 0.0][col]);
}

#[quant_kernel(grid = [1])]
fn count_trips(out: MatrixMut<i32>, start: Scalar<i32>, end: Scalar<i32>, step: Scalar<i32>) {
    let mut trips = 0.into_tile();
    for _ in range(start, end, step.max(1)) {
        trips += 1;
    }
    out.store([0, 0], trips);
}

#[test]
fn a_loop_ends_where_its_next_index_would_wrap() {
    let gpu = Gpu::open("sim:a100");
    let mut out = gpu.poisoned(DType::I32, [1, 1]);
    let kernel = count_trips::prepare(&gpu.device, &out, 0, 0, 0).unwrap();
    let (min, max) = (i32::MIN, i32::MAX);
    for (start, end, step) in
        [(max - 9, max, 4), (max - 8, max, 4), (min, max, max), (min, min + 3, 7), (0, max, 1 << 30), (max, max, 2)]
    {
        kernel.launch(&gpu.stream, &mut out, start, end, step).unwrap();
        gpu.expect(&out, |_, _| (start..end).step_by(step as usize).count() as f32);
    }
}

/// The product over as many steps of K as there are indices, wherever those lie.
#[quant_kernel(grid = [1])]
fn shifted(x: Matrix<Any>, w: Weights, out: MatrixMut<f32>, first: Scalar<i32>, end: Scalar<i32>, t: Tiling) {
    let (start, mut sum) = (first * t.k, Tile::zeros([t.m, t.n]));
    for index in range(start, end, t.k) {
        let k = index - start;
        sum = dot_scaled(x.load((0, k), [t.m, t.k]), w.load((0, k), [t.n, t.k]).t(), sum);
    }
    out.store([0, 0], sum);
}

#[test]
fn a_pipelined_loop_fetches_nothing_past_a_wrap() {
    on_each_gpu(|gpu| {
        let matrix = random_weights("W4A16", 64, 512, 1);
        let (w, weights) =
            (DeviceWeights::new(&gpu.device, &matrix, DType::F16).unwrap(), matrix.dequantize().unwrap());
        let (x, mut out) = (gpu.tensor(DType::F16, [32, 512], small(1)), gpu.poisoned(DType::F32, [32, 64]));
        let kernel = shifted::prepare_with(&gpu.device, Tiling::new(32, 64, 64).stages(4), &x, &w, &out, 0, 0).unwrap();
        for steps in [1, 2, 7] {
            kernel.launch(&gpu.stream, &x, &w, &mut out, (1 << 25) - steps, i32::MAX).unwrap();
            let sum = |row, col| (0..64 * steps as usize).map(|k| small(1)(row, k) * weights[col * 512 + k]).sum();
            gpu.expect_within(&out, 1e-2, sum);
        }
    });
}
