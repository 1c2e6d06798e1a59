//! Sides that are no powers of two, whose padding must never show.

use bittile::prelude::*;

use crate::common::*;

#[quant_kernel(grid = [x.rows()])]
fn normed(x: Matrix<bf16>, out: MatrixMut<bf16>, width: i32) {
    let row = x.load((block_id(0), 0), [1, width]).cast::<f32>();
    out.store((block_id(0), 0), (row * (row * row).sum(1).rsqrt()).cast());
}

#[test]
fn a_width_costs_about_what_the_next_power_of_two_does() {
    let gpu = Gpu::open("sim:h100");
    gpu.device.start_profile().unwrap();
    for (cols, warps) in [(2880, 8), (2880, 4), (5120, 8), (896, 4), (1001, 4)] {
        let x = gpu.tensor(DType::Bf16, [1, cols], small(1));
        let length = (0..cols).map(|col| small(1)(0, col).powi(2)).sum::<f32>().sqrt();
        let [own, next] = [cols, cols.next_power_of_two()].map(|width| {
            let (mut out, tiling) = (gpu.poisoned(DType::Bf16, [1, cols]), Tiling::default().warps(warps));
            let kernel = normed::prepare_with(&gpu.device, tiling, &x, &out, width as i32).unwrap();
            kernel.launch(&gpu.stream, &x, &mut out).unwrap();
            gpu.expect_within(&out, 1e-3, |_, col| small(1)(0, col) / length);
            gpu.device.take_profile().last().unwrap().counters.warp_instructions
        });
        assert!(own * 4 <= next * 5, "{cols} on {warps} warps takes {own} instructions, against {next}");
    }
}

/// Works inside larger matrices, so that padding would be real elements. The results stand below each other.
#[quant_kernel(grid = [1])]
fn everything<T: Number>(x: Matrix<T>, out: MatrixMut<T>, rows: i32, cols: i32, run: i32) {
    let (shape, mut below) = ([rows, cols], 0);
    let tile = x.load([0, 0], shape);
    let mut carried = Tile::<T>::zeros(shape);
    for trip in range(0, 3, 1) {
        if when(trip.ne(1)) {
            carried += tile;
        }
    }
    let backwards = cols - 1 - Tile::col_indices(cols);
    assert(backwards.ge(0), "padding is not looked at");
    let results = [
        carried,
        tile - tile.sum(1),
        tile - tile.t().max_along(0).t(),
        tile - tile.min_along(0),
        tile.max_runs(1, run).repeat_to(shape),
        tile.gather(backwards, 1),
        x.gather((Tile::row_indices(rows), backwards)),
        tile.argmin(1).cast::<T>().repeat_to(shape),
        tile.reshape([rows * cols / run, run]).sum(1).repeat_to([rows * cols / run, run]).reshape(shape),
        tile.slice([0, cols / 2], [rows, cols - cols / 2]).concat(tile.slice([0, 0], [rows, cols / 2]), 1),
    ];
    for result in results {
        out.store([below, 0], result);
        below += rows + 1;
    }
    out.store([0, 0], out.load([0, 0], shape) + tile);
}

#[test]
fn padding_stays_out_of_every_operation() {
    let gpus = ["sim:a100", "sim:h100", "sim:t4", "sim:b200"].map(Gpu::open);
    let cases = [(DType::F32, 1, 2880, 32), (DType::I32, 3, 360, 4), (DType::F32, 45, 24, 8), (DType::I32, 1, 331, 1)];
    for (gpu, (dtype, rows, cols, run)) in gpus.iter().zip(cases) {
        // All are negative, so that padding with zeros would show too.
        let value =
            |row, col| if row < rows && col < cols { small(1)(row, col) + small(2)(row, col) - 9.0 } else { -99.0 };
        let (values, width) = (table([rows, cols], value), 2 * cols);
        let x = gpu.tensor(dtype, [2 * rows, width], value);
        let mut out = gpu.tensor(dtype, [11 * (rows + 1), width], |_, _| 7.0);
        let kernel = everything::prepare(&gpu.device, &x, &out, rows as i32, cols as i32, run as i32).unwrap();
        kernel.launch(&gpu.stream, &x, &mut out).unwrap();
        gpu.expect(&out, |row, col| {
            let (result, row) = (row / (rows + 1), row % (rows + 1));
            if row == rows || col >= cols {
                return 7.0;
            }
            let own = &values[row * cols..][..cols];
            let (largest, around) = (|a: f32, b: &f32| a.max(*b), &own[col / run * run..][..run]);
            match result {
                0 => 3.0 * own[col],
                1 => own[col] - own.iter().sum::<f32>(),
                2 => own[col] - own.iter().fold(f32::MIN, largest),
                3 => own[col] - (0..rows).map(|row| values[row * cols + col]).fold(f32::MAX, f32::min),
                4 => around.iter().fold(f32::MIN, largest),
                5 | 6 => own[cols - 1 - col],
                7 => (0..cols).min_by_key(|&col| own[col] as i32).unwrap() as f32,
                8 => around.iter().sum(),
                9 => own[(col + cols / 2) % cols],
                _ => 7.0,
            }
        });
    }
}
