//! Edges, views, gathers, scatters, atomics and counters.

use bittile::prelude::*;

use crate::common::*;

#[test]
fn views_of_any_stride_and_alignment_leave_their_surroundings_alone() {
    on_each_gpu(|gpu| {
        for (dtype, first, cols, stride) in [(DType::F16, 8, 72, 96), (DType::F16, 1, 67, 71), (DType::F32, 2, 13, 18)]
        {
            let (wide_x, wide_out) =
                (gpu.tensor(dtype, [11, stride], small(1)), gpu.tensor(dtype, [11, stride], |_, _| 77.0));
            let view = |wide: &Tensor| wide.slice_rows(1..10).unwrap().slice_cols(first..first + cols).unwrap();
            let (x, bias, mut out) = (view(&wide_x), gpu.tensor(dtype, [1, cols], small(2)), view(&wide_out));
            let kernel = affine::prepare(&gpu.device, &x, Some(&bias), &out, 0.0).unwrap();
            kernel.launch(&gpu.stream, &x, Some(&bias), &mut out, 3.0).unwrap();
            gpu.expect(&wide_out, |row, col| match (1..10).contains(&row) && (first..first + cols).contains(&col) {
                true => 3.0 * small(1)(row, col) + small(2)(0, col - first),
                false => 77.0,
            });
        }
    });
}

#[quant_kernel(grid = [1])]
fn window(x: Matrix<Any>, out: MatrixMut<Any>, row: Scalar<i32>, col: Scalar<i32>) {
    out.store([0, 0], x.load([row, col], [8, 32]));
}

#[test]
fn loads_give_zero_past_every_edge() {
    on_each_gpu(|gpu| {
        for dtype in [DType::F32, DType::F16, DType::I8] {
            let (x, mut out) = (gpu.tensor(dtype, [10, 48], small(1)), gpu.poisoned(dtype, [8, 32]));
            let kernel = window::prepare(&gpu.device, &x, &out, 0, 0).unwrap();
            for (top, left) in [(0, 0), (-3, -5), (6, 31), (10, 0), (0, 48), (i32::MAX - 8, 3), (i32::MIN, 1 << 30)] {
                kernel.launch(&gpu.stream, &x, &mut out, top, left).unwrap();
                gpu.expect(&out, |row, col| match (top + row as i32, left + col as i32) {
                    (row @ 0..10, col @ 0..48) => small(1)(row as usize, col as usize),
                    _ => 0.0,
                });
            }
        }
    });
}

#[quant_kernel(grid = [indices.rows().div_ceil(8)])]
fn permute(
    x: Matrix<f16>,
    indices: Matrix<i32>,
    gathered: MatrixMut<f16>,
    scattered: MatrixMut<f16>,
    picked: MatrixMut<f16>,
) {
    let row = block_id(0) * 8;
    let rows = indices.load((row, 0), [8, 1]);
    gathered.store((row, 0), x.load((rows, 0), [8, 64]));
    scattered.store((rows, 0), x.load((row, 0), [8, 64]));
    picked.store((row, 0), x.load([rows, (Tile::col_indices(64) * 5 + rows) % 50], [8, 64]));
}

#[test]
fn gathers_and_scatters_skip_indices_outside() {
    let indices: [i32; 16] = [3, -1, 0, 15, 7, 16, 1, 2, 9, 1 << 30, 12, 11, -9, 4, 5, 8];
    let inside = |row: usize| usize::try_from(indices[row]).ok().filter(|&row| row < 16);
    on_each_gpu(|gpu| {
        let (x, map) =
            (gpu.tensor(DType::F16, [16, 48], small(1)), gpu.tensor(DType::I32, [16, 1], |row, _| indices[row] as f32));
        let [mut gathered, mut scattered, mut picked] = [0; 3].map(|_| gpu.tensor(DType::F16, [16, 48], |_, _| 77.0));
        let kernel = permute::prepare(&gpu.device, &x, &map, &gathered, &scattered, &picked).unwrap();
        kernel.launch(&gpu.stream, &x, &map, &mut gathered, &mut scattered, &mut picked).unwrap();
        gpu.expect(&gathered, |row, col| inside(row).map_or(0.0, |row| small(1)(row, col)));
        gpu.expect(&scattered, |row, col| {
            (0..16).find(|&from| inside(from) == Some(row)).map_or(77.0, |from| small(1)(from, col))
        });
        gpu.expect(&picked, |row, col| {
            let at = inside(row).map(|row| (row, (col * 5 + row) % 50)).filter(|&(_, col)| col < 48);
            at.map_or(0.0, |(row, col)| small(1)(row, col))
        });
    });
}

#[quant_kernel(grid = [1])]
fn narrowed(x: Matrix<f32>, out: MatrixMut<f32>, start: Scalar<i32>, rows: Scalar<i32>) {
    let part = x.narrow(start, rows);
    out.narrow(2, 5).store([0, 0], part.load([0, 0], [8, 16]) + part.rows().cast::<f32>() * 100.0 + x.get([1, 2]));
}

#[test]
fn narrowed_matrices_end_where_they_say() {
    on_each_gpu(|gpu| {
        let (x, mut out) = (gpu.tensor(DType::F32, [9, 16], small(1)), gpu.tensor(DType::F32, [10, 16], |_, _| 77.0));
        let kernel = narrowed::prepare(&gpu.device, &x, &out, 0, 0).unwrap();
        for (start, rows, live) in [(1, 3, 3), (7, 4, 2), (9, 2, 0), (-1, 4, 0), (3, -2, 0), (0, i32::MAX, 9)] {
            kernel.launch(&gpu.stream, &x, &mut out, start, rows).unwrap();
            gpu.expect(&out, |row, col| {
                let loaded = if (2..2 + live).contains(&row) { small(1)(start as usize + row - 2, col) } else { 0.0 };
                if (2..7).contains(&row) { loaded + live as f32 * 100.0 + small(1)(1, 2) } else { 77.0 }
            });
        }
    });
}

#[quant_kernel(grid = [x.rows()])]
fn histogram(x: Matrix<i32>, counts: MatrixMut<i32>, sums: MatrixMut<f32>, blocks: MatrixMut<i32>) {
    let values = x.load((block_id(0), 0), [1, 32]);
    counts.atomic_add((0, values + 3), Tile::full([1, 32], 1));
    sums.atomic_add([0, 0], values.cast());
    blocks.atomic_add([0, 0], 1.into_tile());
}

#[test]
fn atomics_add_each_element_once() {
    on_each_gpu(|gpu| {
        let zeros = |dtype, cols| Tensor::zeros(&gpu.device, dtype, [1, cols]).unwrap();
        let x = gpu.tensor(DType::I32, [6, 32], small(1));
        let (mut counts, mut sums, mut blocks) = (zeros(DType::I32, 7), zeros(DType::F32, 30), zeros(DType::I32, 1));
        let kernel = histogram::prepare(&gpu.device, &x, &counts, &sums, &blocks).unwrap();
        kernel.launch(&gpu.stream, &x, &mut counts, &mut sums, &mut blocks).unwrap();
        gpu.expect(&counts, |_, bin| {
            table([6, 32], small(1)).iter().filter(|&&value| value + 3.0 == bin as f32).count() as f32
        });
        gpu.expect(&sums, |_, col| (0..6).map(|row| small(1)(row, col)).sum());
        gpu.expect(&blocks, |_, _| 6.0);
    });
}

#[quant_kernel(grid = [x.rows()])]
fn last_block_sums(x: Matrix<f32>, partials: MatrixMut<f32>, out: MatrixMut<f32>, counters: Counters) {
    partials.store((block_id(0), 0), x.load((block_id(0), 0), [1, 256]).sum(1));
    if when(counters.arrive(3, x.rows())) {
        out.store([0, 0], partials.load([0, 0], [16, 1]).sum(0));
    }
}

#[test]
fn the_last_block_sees_the_others_and_counters_reset() {
    on_each_gpu(|gpu| {
        for rows in [11, 1, 16] {
            let x = gpu.tensor(DType::F32, [rows, 200], small(1));
            let (mut partials, mut out) = (gpu.poisoned(DType::F32, [rows, 1]), gpu.poisoned(DType::F32, [1, 1]));
            let kernel = last_block_sums::prepare(&gpu.device, &x, &partials, &out).unwrap();
            kernel.launch(&gpu.stream, &x, &mut partials, &mut out).unwrap();
            gpu.expect(&out, |_, _| table([rows, 200], small(1)).iter().sum());
        }
    });
}

#[quant_kernel(grid = [1])]
fn shift_in_place(x: MatrixMut<f32>) {
    for _ in range(0, 3, 1) {
        x.store([0, 0], x.load([1, 1], [16, 64]) + 1.0);
    }
}

#[test]
fn a_block_sees_its_own_stores() {
    on_each_gpu(|gpu| {
        let mut x = gpu.tensor(DType::F32, [16, 64], small(1));
        shift_in_place::prepare(&gpu.device, &x).unwrap().launch(&gpu.stream, &mut x).unwrap();
        gpu.expect(&x, |row, col| match (16 - row).min(64 - col) {
            steps @ ..=3 => steps as f32,
            _ => small(1)(row + 3, col + 3) + 3.0,
        });
    });
}
