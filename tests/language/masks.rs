//! Gathers and diagonals, masks and fill values, hints of alignment, and atomic extremes.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(grid = [1])]
fn looked_up(table: Matrix<f32>, out: MatrixMut<f32>, form: u8) {
    let (down, along) = (Tile::row_indices(4), Tile::col_indices(1024));
    match form {
        0 => out.store([0, 0], table.gather((1, down))),
        1 => out.scatter((down, 0), table.gather((1, down))),
        2 => out.store([0, 0], table.load((1 + down, down), [4, 1])),
        3 => out.store([0, 0], table.load((1, down), [4, 1])),
        _ => out.store([0, 0], table.load((along % 4, 0), [1, 1024]).t()),
    }
}

#[test]
fn a_gather_stays_in_its_row_and_a_diagonal_warns() {
    let gpu = Gpu::open("sim:a100");
    let x = gpu.tensor(DType::F32, [3, 4], |row, col| (10 * row + col) as f32);
    let (row, diagonal) = ([10.0, 11.0, 12.0, 13.0], [10.0, 21.0, 0.0, 0.0]);
    for (form, expected) in (0..).zip([row, row, diagonal, diagonal, [0.0, 11.0, 22.0, 0.0]]) {
        let mut out = gpu.poisoned(DType::F32, [4, 1]);
        looked_up::prepare(&gpu.device, &x, &out, form).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
        assert_eq!(gpu.read(&out), expected, "{form}");
        let target = gpu.device.info().target().unwrap();
        let traced = looked_up::trace(target, Tiling::default(), x.spec().unwrap(), out.spec().unwrap(), form).unwrap();
        assert_eq!(traced.warnings().len(), usize::from(form >= 3), "{form}");
        for warning in traced.warnings().iter().map(ToString::to_string) {
            assert!(warning.starts_with(file!()) && warning.contains("diagonal") && warning.contains("`gather`"));
        }
    }
}

#[quant_kernel(grid = [1])]
fn per_element(x: Matrix<f16>, out: MatrixMut<f16>) {
    let rows = (Tile::row_indices(8) + Tile::col_indices(128)) % 8;
    out.store((rows, 0), x.load((7 - rows, 0), [8, 128]));
}

#[test]
fn rows_that_vary_along_a_vector_split_it() {
    let gpu = Gpu::open("sim:a100");
    let (x, mut out) = (gpu.tensor(DType::F16, [8, 128], small(1)), gpu.poisoned(DType::F16, [8, 128]));
    per_element::prepare(&gpu.device, &x, &out).unwrap().launch(&gpu.stream, &x, &mut out).unwrap();
    gpu.expect(&out, |row, col| small(1)(7 - row, col));
}

/// Two blocks take turns along the columns of `both`, so a mask that let more through would be a race.
#[quant_kernel(grid = [2])]
fn masked(x: Matrix<f16>, filled: MatrixMut<f16>, both: MatrixMut<f16>) {
    let (block, shape) = (block_id(0), [8, 64]);
    let is_own = (Tile::col_indices(64) % 2).eq(block);
    let outside = x.load_or([-1, 0], shape, f32::NEG_INFINITY);
    filled.store_masked([0, 0], outside, Tile::row_indices(8).lt(4).select(block, 1 - block).eq(0));
    let sum =
        both.load_masked([0, 0], shape, is_own, 100.0) + x.load_masked([0, 0], shape, Tile::row_indices(8).ne(2), 9.0);
    both.store_masked([0, 0], sum, is_own);
}

#[test]
fn masks_and_fill_values() {
    on_each_gpu(|gpu| {
        let (x, mut filled) = (gpu.tensor(DType::F16, [5, 40], small(1)), gpu.poisoned(DType::F16, [8, 64]));
        let mut both = gpu.tensor(DType::F16, [8, 64], small(2));
        let kernel = masked::prepare(&gpu.device, &x, &filled, &both).unwrap();
        kernel.launch(&gpu.stream, &x, &mut filled, &mut both).unwrap();
        assembles(&kernel);
        let x = |row: usize, col| (row < 5 && col < 40).then(|| small(1)(row, col));
        gpu.expect(&filled, |row, col| x(row.wrapping_sub(1), col).unwrap_or(f32::NEG_INFINITY));
        gpu.expect(&both, |row, col| small(2)(row, col) + x(row, col).filter(|_| row != 2).unwrap_or(9.0));
    });
}

#[quant_kernel(grid = [1])]
fn hinted(x: Matrix<f16>, offsets: Matrix<i32>, out: MatrixMut<f32>) {
    let (first, mut sum) = (offsets.get([0, 0]).multiple_of(24), Tile::<f32>::zeros([64, 64]));
    for k in range(0, 128, 64) {
        sum = dot(x.load((0, first + k), [64, 64]), x.load((0, k), [64, 64]).t(), sum);
    }
    out.store([0, 0], sum);
}

#[test]
fn a_hint_keeps_asynchronous_copies_and_a_false_one_stops_the_kernel() {
    for (name, engine) in [("sim:a100", "cp.async"), ("sim:h100", "tma")] {
        let (gpu, values) = (Gpu::open(name), table([64, 256], small(1)));
        let (x, mut out) = (gpu.upload(DType::F16, [64, 256], &values), gpu.poisoned(DType::F32, [64, 64]));
        let [true_one, false_one] = [48, 16].map(|offset| gpu.words([1, 1], [offset]));
        let kernel = hinted::prepare(&gpu.device, &x, &true_one, &out).unwrap();
        assert_eq!(kernel.summary().instructions[1..], [engine]);
        assembles(&kernel);
        kernel.launch(&gpu.stream, &x, &true_one, &mut out).unwrap();
        gpu.expect(&out, |row, col| (0..128).map(|k| values[row * 256 + 48 + k] * values[col * 256 + k]).sum());
        let launched = kernel.launch(&gpu.stream, &x, &false_one, &mut out).and_then(|()| gpu.stream.synchronize());
        refused(launched, &["trap", file!()]);
    }
}

#[quant_kernel(grid = [x.rows()])]
fn extremes<T: Number>(x: Matrix<T>, most: MatrixMut<T>, least: MatrixMut<T>) {
    let row = x.load((block_id(0), 0), [1, 256]);
    most.atomic_max([0, 0], row);
    least.atomic_min([0, 0], row);
}

#[test]
fn atomic_extremes_of_either_sign() {
    on_each_gpu(|gpu| {
        for dtype in [DType::F32, DType::I32] {
            let value = |row, col| match small(1)(row, col) {
                4.0 if dtype.is_float() => f32::NAN.copysign(small(2)(row, col)),
                value => value + small(2)(0, col),
            };
            let x = gpu.tensor(dtype, [3, 200], value);
            let [mut most, mut least] = [-99.0, 99.0].map(|start| gpu.tensor(dtype, [1, 200], |_, _| start));
            let kernel = extremes::prepare(&gpu.device, &x, &most, &least).unwrap();
            kernel.launch(&gpu.stream, &x, &mut most, &mut least).unwrap();
            assembles(&kernel);
            gpu.expect(&most, |_, col| (0..3).map(|row| value(row, col)).fold(-99.0, f32::max));
            gpu.expect(&least, |_, col| (0..3).map(|row| value(row, col)).fold(99.0, f32::min));
        }
        let x = gpu.poisoned(DType::F16, [1, 8]);
        refused_here(extremes::prepare(&gpu.device, &x, &x, &x), &["atomic maxima", "not f16"]);
    });
}
