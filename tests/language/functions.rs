//! Approximate functions against f64, and tf32 products.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(grid = [1])]
fn functions(x: Matrix<f32>, out: MatrixMut<f32>) {
    let x = x.load([0, 0], [1, 256]);
    let results = [x.sin(), x.cos(), x.tanh(), x.exp2(), x.log2(), x.rsqrt()];
    (0..).zip(results).for_each(|(row, result)| out.store([row, 0], result));
}

#[test]
fn functions_hold_from_tiny_to_huge_arguments() {
    let host: [fn(f64) -> f64; 6] = [f64::sin, f64::cos, f64::tanh, f64::exp2, f64::log2, |x| x.sqrt().recip()];
    let input = |col: usize| match col {
        0..4 => [0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN][col],
        _ => 1.135f32.powi(col as i32 - 125) * [1.0, -1.0][col % 2],
    };
    on_each_gpu(|gpu| {
        let (x, mut out) = (gpu.tensor(DType::F32, [1, 256], |_, col| input(col)), gpu.poisoned(DType::F32, [6, 256]));
        let kernel = functions::prepare(&gpu.device, &x, &out).unwrap();
        kernel.launch(&gpu.stream, &x, &mut out).unwrap();
        assembles(&kernel);
        gpu.expect_within(&out, 1e-6, |row, col| host[row](input(col).into()) as f32);
        for (col, tanh) in gpu.read(&out)[512..768].iter().enumerate().skip(4) {
            assert!((tanh / input(col).tanh() - 1.0).abs() < 2e-6, "tanh({})", input(col));
        }
    });
}

#[quant_kernel(tune(m = [16, 64], n = [64], k = [32]), grid = [out.rows().div_ceil(t.m), out.cols().div_ceil(t.n)])]
fn tf32(x: Matrix<f32>, w: Matrix<f32>, out: MatrixMut<f32>, is_k_by_n: bool, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let mut sum = Tile::zeros([t.m, t.n]);
    for k in range(0, x.cols(), t.k) {
        let b = if is_k_by_n { w.load([k, col], [t.k, t.n]) } else { w.load([col, k], [t.n, t.k]).t() };
        sum = dot_tf32(x.load([row, k], [t.m, t.k]), b, sum);
    }
    out.store([row, col], sum);
}

#[test]
fn tf32_products_round_to_nearest_and_keep_the_range_of_f32() {
    // Cutting the mantissa short would take these below their integers.
    let x = |row, k| small(1)(row, k) * (1.0 - 2f32.powi(-13)) * 2f32.powi(40);
    let (a, b) = (table([72, 72], small(1)), table([72, 72], small(2)));
    for name in ["sim:t4", "sim:a100", "sim:h100", "sim:b200"] {
        let gpu = Gpu::open(name);
        let (x, w) = (gpu.tensor(DType::F32, [72, 72], x), gpu.upload(DType::F32, [72, 72], &b));
        for is_k_by_n in [false, true] {
            let mut out = gpu.poisoned(DType::F32, [72, 72]);
            let kernel = match is_k_by_n {
                true => tf32::prepare(&gpu.device, &x, &w, &out, true),
                false => tf32::prepare_with(&gpu.device, Tiling::new(64, 128, 32), &x, &w, &out, false),
            };
            if name == "sim:t4" {
                refused_here(kernel, &["no tensor-core instruction"]);
                continue;
            }
            let kernel = kernel.unwrap();
            kernel.launch(&gpu.stream, &x, &w, &mut out).unwrap();
            assert_eq!(kernel.summary().instructions, ["mma.m16n8k8.tf32", "cp.async"]);
            assembles(&kernel);
            let term = |row: usize, col: usize, k: usize| {
                a[row * 72 + k] * b[if is_k_by_n { k * 72 + col } else { col * 72 + k }]
            };
            gpu.expect(&out, |row, col| (0..72).map(|k: usize| term(row, col, k)).sum::<f32>() * 2f32.powi(40));
        }
    }
}
