//! Reductions, runs and running sums, along both axes.

use bittile::prelude::*;

use crate::common::*;

/// Writes sums, then maxima, then minima. A `run` of 0 takes the whole axis.
#[quant_kernel(grid = [1])]
fn reduce<T: Number>(x: Matrix<T>, out: MatrixMut<T>, axis: usize, run: i32, t: Tiling) {
    let x = x.load([0, 0], [t.m, t.n]);
    let results = match run {
        0 => [x.sum(axis), x.max_along(axis), x.min_along(axis)],
        _ => [x.sum_runs(axis, run), x.max_runs(axis, run), x.min_runs(axis, run)],
    };
    (0..).zip(results).for_each(|(index, result)| out.store([index * result.shape()[0], 0], result));
}

fn check_reduction(gpu: &Gpu, dtype: DType, shape: [usize; 2], warps: i32, axis: usize, run: usize) {
    eprintln!("{dtype} {shape:?}, {warps} warps, axis {axis}, runs of {run}");
    // The offset makes extremes differ from run to run.
    let value = |row, col| small(1)(row, col) * 3.0 + small(2)(row / 4, col / 8) * 5.0 + small(3)(0, row + col);
    let (length, mut reduced) = (if run == 0 { shape[axis] } else { run }, shape);
    reduced[axis] /= length;
    let (x, mut out) = (gpu.tensor(dtype, shape, value), gpu.poisoned(dtype, [3 * reduced[0], reduced[1]]));
    let tiling = Tiling::new(shape[0] as i32, shape[1] as i32, 1).warps(warps);
    let kernel = reduce::prepare_with(&gpu.device, tiling, &x, &out, axis, run as i32).unwrap();
    kernel.launch(&gpu.stream, &x, &mut out).unwrap();
    gpu.expect(&out, |row, col| {
        let (combine, row) = ([|a, b| a + b, f32::max, f32::min][row / reduced[0]], row % reduced[0]);
        let elements =
            (0..length).map(|i| if axis == 0 { value(row * length + i, col) } else { value(row, col * length + i) });
        dtype.round(elements.reduce(combine).unwrap())
    });
}

#[test]
fn whole_axes() {
    on_each_gpu(|gpu| {
        let cases = [
            (DType::F32, [16, 64], 4),
            (DType::F16, [4, 1024], 8),
            (DType::I32, [128, 2], 2),
            (DType::I32, [4, 128], 4),
            (DType::F32, [40, 24], 1),
        ];
        for (dtype, shape, warps) in cases {
            (0..2).for_each(|axis| check_reduction(gpu, dtype, shape, warps, axis, 0));
        }
    });
}

#[test]
fn runs() {
    on_each_gpu(|gpu| {
        for (dtype, shape, run) in [(DType::F32, [32, 64], 2), (DType::F16, [32, 128], 16), (DType::I32, [96, 96], 32)]
        {
            (0..2).for_each(|axis| check_reduction(gpu, dtype, shape, 4, axis, run));
        }
        check_reduction(gpu, DType::F32, [2, 2048], 4, 1, 512);
    });
}

#[test]
fn extremes_pass_over_nan() {
    let gpu = Gpu::open("sim:a100");
    let x = gpu.tensor(DType::F32, [1, 256], |_, col| if col % 3 == 0 { f32::NAN } else { col as f32 });
    let mut out = gpu.poisoned(DType::F32, [3, 1]);
    let kernel = reduce::prepare_with(&gpu.device, Tiling::new(1, 256, 1), &x, &out, 1, 0).unwrap();
    kernel.launch(&gpu.stream, &x, &mut out).unwrap();
    gpu.expect(&out, |row, _| [f32::NAN, 254.0, 1.0][row]);
}

#[quant_kernel(grid = [1])]
fn running_sum<T: Number>(x: Matrix<T>, out: MatrixMut<T>, axis: usize, t: Tiling) {
    out.store([0, 0], x.load([0, 0], [t.m, t.n]).cumsum(axis));
}

#[test]
fn running_sums() {
    on_each_gpu(|gpu| {
        for (dtype, shape @ [rows, cols]) in [(DType::I32, [1, 1024]), (DType::F32, [64, 16]), (DType::I32, [256, 1])] {
            for axis in 0..2 {
                let (x, mut out) = (gpu.tensor(dtype, shape, small(4)), gpu.poisoned(dtype, shape));
                let kernel =
                    running_sum::prepare_with(&gpu.device, Tiling::new(rows as i32, cols as i32, 1), &x, &out, axis);
                kernel.unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
                gpu.expect(&out, |row, col| match axis {
                    0 => (0..=row).map(|row| small(4)(row, col)).sum(),
                    _ => (0..=col).map(|col| small(4)(row, col)).sum(),
                });
            }
        }
    });
}
