//! Operators, comparisons, functions of one float, and changes of shape.

use bittile::prelude::*;

use crate::common::*;

type Case<Element, Host> = (fn(Tile<Element>, Tile<Element>) -> Tile<Element>, fn(Host, Host) -> Host);

const INTEGER: [Case<i32, i32>; 14] = [
    (|a, b| a + b * 3 - 7, |a, b| a + b * 3 - 7),
    (|a, b| a / b, |a, b| a / b),
    (|a, b| a % b, |a, b| a % b),
    (|a, _| a / 8 + a % 8 * 1000, |a, _| a / 8 + a % 8 * 1000),
    (|a, _| a / 7 + a % 7 * 1000, |a, _| a / 7 + a % 7 * 1000),
    (|a, b| (a & b) + (a | b) * 3 + (a ^ b) * 5, |a, b| (a & b) + (a | b) * 3 + (a ^ b) * 5),
    (|a, b| (a << b) >> 12, |a, b| a.wrapping_shl(b as u32) >> 12),
    (|a, b| a >> b, |a, b| a.wrapping_shr(b as u32)),
    (|a, b| (a * 0x1234_5679 * b) >> 10, |a, b| a.wrapping_mul(0x1234_5679).wrapping_mul(b) >> 10),
    (|a, b| a.min(b) * 1000 + a.max(b), |a, b| a.min(b) * 1000 + a.max(b)),
    (|a, _| -a.clamp(-5, 90), |a, _| -a.clamp(-5, 90)),
    (|a, b| a.max(0).div_ceil(b.max(1)), |a, b| (a.max(0) + b.max(1) - 1) / b.max(1)),
    (|a, b| (a.lt(b) & !a.eq(3) | b.ge(30)).select(a, b), |a, b| if a < b && a != 3 || b >= 30 { a } else { b }),
    (|a, b| (a.le(b) & a.ne(b) | a.gt(99)).select(100 - a, 7), |a, b| if a < b || a > 99 { 100 - a } else { 7 }),
];

/// These are correctly rounded, or have no rounding.
const EXACT: [Case<f32, f32>; 11] = [
    (|a, b| a + b, |a, b| a + b),
    (|a, b| a * b, |a, b| a * b),
    (|a, b| a / b, |a, b| a / b),
    (|a, b| -(a - b).abs(), |a, b| -(a - b).abs()),
    (|a, _| a.sqrt(), |a, _| a.sqrt()),
    (|a, b| a.round() + b.floor(), |a, b| a.round_ties_even() + b.floor()),
    (|a, b| a.min(b), f32::min),
    (|a, b| a.max(b), f32::max),
    (|a, _| a.clamp(-1.0, 2.5), |a, _| a.clamp(-1.0, 2.5)),
    (|a, b| (a.ne(b) & !a.ge(b)).select(a, 9.0), |a, b| if a < b || a.is_nan() || b.is_nan() { a } else { 9.0 }),
    (|a, _| Tile::from_bits(a.to_bits() & 0x7FC0_0000), |a, _| f32::from_bits(a.to_bits() & 0x7FC0_0000)),
];

const APPROXIMATE: [Case<f32, f32>; 7] = [
    (|a, _| a.exp(), |a, _| a.exp()),
    (|a, _| a.ln(), |a, _| a.ln()),
    (|_, b| b.recip(), |_, b| b.recip()),
    (|a, _| sigmoid(a), |a, _| 1.0 / (1.0 + (-a).exp())),
    (|a, _| silu(a), |a, _| a / (1.0 + (-a).exp())),
    (|a, _| gelu(a), |a, _| a * normal_distribution(a)),
    (|a, _| gelu_tanh(a), |a, _| 0.5 * a * (1.0 + (0.797_884_6 * (a + 0.044_715 * a * a * a)).tanh())),
];

/// By the midpoint rule.
fn normal_distribution(x: f32) -> f32 {
    let step = f64::from(x) / 2000.0;
    let area: f64 = (0..2000).map(|i| (-0.5 * ((f64::from(i) + 0.5) * step).powi(2)).exp() * step).sum();
    (0.5 + area / std::f64::consts::TAU.sqrt()) as f32
}

const SIDE: usize = 32;

/// Stacks each case's results for a column of `a` against a row of `b`.
fn apply<T: Number, H>(cases: &[Case<T, H>], a: Matrix<T>, b: Matrix<T>, out: MatrixMut<T>) {
    let shape = [SIDE as i32; 2];
    let (a, b) = (a.load([0, 0], [shape[0], 1]), b.load([0, 0], [1, shape[1]]));
    for (index, (case, _)) in (0..).zip(cases) {
        out.store([index * shape[0], 0], case(a, b).repeat_to(shape));
    }
}

#[quant_kernel(grid = [1])]
fn integers(a: Matrix<i32>, b: Matrix<i32>, out: MatrixMut<i32>) {
    apply(&INTEGER, a, b, out);
}

#[quant_kernel(grid = [1])]
fn floats(a: Matrix<f32>, b: Matrix<f32>, out: MatrixMut<f32>, exact: bool) {
    apply(if exact { &EXACT } else { &APPROXIMATE }, a, b, out);
}

#[test]
fn integer_operators() {
    let (a, b) = (|row: usize| (row as i32 - 12) * (row as i32 % 7 + 1), |col: usize| (col as i32 * 3 - 40) | 1);
    on_each_gpu(|gpu| {
        let left = gpu.tensor(DType::I32, [SIDE, 1], |row, _| a(row) as f32);
        let right = gpu.tensor(DType::I32, [1, SIDE], |_, col| b(col) as f32);
        let mut out = gpu.poisoned(DType::I32, [INTEGER.len() * SIDE, SIDE]);
        integers::prepare(&gpu.device, &left, &right, &out)
            .unwrap()
            .launch(&gpu.stream, &left, &right, &mut out)
            .unwrap();
        gpu.expect(&out, |row, col| INTEGER[row / SIDE].1(a(row % SIDE), b(col)) as f32);
    });
}

#[test]
fn float_operators_and_functions() {
    let a = |row: usize| {
        if row == 31 { f32::NAN } else { (row as f32 - 14.0) * if row.is_multiple_of(2) { 0.25 } else { 0.37 } }
    };
    let b = |col: usize| if col == 0 { f32::NAN } else { (col as f32 - 9.5) * 0.61 };
    on_each_gpu(|gpu| {
        let left = gpu.tensor(DType::F32, [SIDE, 1], |row, _| a(row));
        let right = gpu.tensor(DType::F32, [1, SIDE], |_, col| b(col));
        for (cases, exact) in [(&EXACT[..], true), (&APPROXIMATE, false)] {
            let mut out = gpu.poisoned(DType::F32, [cases.len() * SIDE, SIDE]);
            let kernel = floats::prepare(&gpu.device, &left, &right, &out, exact).unwrap();
            kernel.launch(&gpu.stream, &left, &right, &mut out).unwrap();
            gpu.expect_within(&out, if exact { 0.0 } else { 2e-6 }, |row, col| {
                cases[row / SIDE].1(a(row % SIDE), b(col))
            });
        }
    });
}

#[quant_kernel(grid = [1])]
fn narrow_arithmetic<T: Float>(a: Matrix<T>, b: Matrix<T>, out: MatrixMut<T>) {
    let (a, b) = (a.load([0, 0], [8, 64]), b.load([0, 0], [8, 64]));
    for (index, result) in (0..).zip([a + b, a - b, a * b, a / b, a.max(b), a.lt(b).select(-a, 0.5)]) {
        out.store([8 * index, 0], result);
    }
}

#[test]
fn arithmetic_in_16_bits_rounds_once() {
    on_each_gpu(|gpu| {
        for dtype in [DType::F16, DType::Bf16].into_iter().filter(|&dtype| gpu.has(dtype)) {
            let [a, b] =
                [0.7, 1.3].map(|rate| move |row, col| dtype.round(((row * 64 + col + 1) as f32 * rate).sin() * 5.0));
            let (left, right) = (gpu.tensor(dtype, [8, 64], a), gpu.tensor(dtype, [8, 64], b));
            let mut out = gpu.poisoned(dtype, [48, 64]);
            let kernel = narrow_arithmetic::prepare(&gpu.device, &left, &right, &out).unwrap();
            kernel.launch(&gpu.stream, &left, &right, &mut out).unwrap();
            gpu.expect(&out, |row, col| {
                let (a, b) = (a(row % 8, col), b(row % 8, col));
                dtype.round([a + b, a - b, a * b, a / b, a.max(b), if a < b { -a } else { 0.5 }][row / 8])
            });
        }
    });
}

#[quant_kernel(grid = [1])]
fn reshape(x: Matrix<f32>, out: MatrixMut<f32>) {
    let (square, corner) = (x.load([0, 0], [32, 32]), x.load([0, 0], [8, 16]));
    let indices = Tile::row_indices(32) * 100 + Tile::col_indices(32);
    let looked_up = (square.cast::<i32>() + 4).lookup(&[0.5, 1.5, 2.5, 3.5, 4.5, 5.5]);
    let results =
        [square + 10.0 * square.t(), corner.repeat_to([32, 32]), indices.cast(), looked_up, Tile::full([32, 32], 2.5)];
    (0..).zip(results).for_each(|(index, result)| out.store([32 * index, 0], result));
}

#[test]
fn transposes_repeats_indices_and_tables() {
    let value = small(3);
    on_each_gpu(|gpu| {
        let (x, mut out) = (gpu.tensor(DType::F32, [32, 32], value), gpu.poisoned(DType::F32, [160, 32]));
        reshape::prepare(&gpu.device, &x, &out).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
        gpu.expect(&out, |row, col| match (row / 32, row % 32) {
            (0, row) => value(row, col) + 10.0 * value(col, row),
            (1, row) => value(row / 4, col / 2),
            (2, row) => (row * 100 + col) as f32,
            (3, row) => Some(value(row, col) + 4.5).filter(|&entry| entry < 6.0).unwrap_or(0.0),
            _ => 2.5,
        });
    });
}

/// `code * scale - offset` and its reverse, with codes under `mask`, and scales of `T`.
#[quant_kernel(grid = [1])]
fn decode<T: Float>(codes: Matrix<i32>, scales: Matrix<T>, out: MatrixMut<f32>, mask: i32) {
    let scales = scales.load([0, 0], [1, 32]).cast::<f32>();
    let product = |col: i32| ((codes.load([0, col], [32, 1]) & mask) - 8).cast::<f32>().repeat_to([32, 32]) * scales;
    out.store([0, 0], product(0) - 1000.3);
    out.store([32, 0], 1000.3 - product(1));
}

#[test]
fn only_exact_products_are_fused_with_their_sums() {
    let (gpu, code) = (Gpu::open("sim:a100"), |row: usize| row as i32 * 2_053 + 7);
    let codes = gpu.tensor(DType::I32, [SIDE, 2], |row, _| code(row) as f32);
    for (dtype, mask, is_fused) in [(DType::F16, 0xfff, true), (DType::F16, 0xffff, false), (DType::F32, 15, false)] {
        let scale = |col: usize| dtype.round(0.37 * col as f32 + 0.11);
        let scales = gpu.tensor(dtype, [1, SIDE], |_, col| scale(col));
        let mut out = gpu.poisoned(DType::F32, [2 * SIDE, SIDE]);
        let kernel = decode::prepare(&gpu.device, &codes, &scales, &out, mask).unwrap();
        assert_eq!(kernel.ptx().contains("fma."), is_fused);
        kernel.launch(&gpu.stream, &codes, &scales, &mut out).unwrap();
        gpu.expect(&out, |row, col| {
            let product = ((code(row % SIDE) & mask) - 8) as f32 * scale(col);
            if row < SIDE { product - 1000.3 } else { 1000.3 - product }
        });
    }
}
