//! Ping-pong in a user's kernels: trips keep their order, or the kernel is refused.

use bittile::prelude::*;

use crate::common::*;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Also {
    Nothing,
    StoresFirst,
    StoresAfterAll,
    Carries,
    MovesAnOperand,
}

/// Each trip doubles `out` and adds the product of its rows of `x`, over as many columns as `depths` says.
#[quant_kernel(grid = [1])]
fn horner(x: Matrix<f16>, w: Matrix<f16>, depths: Matrix<i32>, out: MatrixMut<f32>, also: Also, t: Tiling) {
    let shape = [t.m, t.n];
    let trip = |tile: Scalar<i32>| one_tile(x, w, out, [tile, depths.get((tile, 0))], also, t);
    if also == Also::Carries {
        let mut total = Tile::<f32>::zeros(shape);
        for tile in range(0, depths.rows(), 1) {
            trip(tile);
            total += 1.0;
        }
        return out.store((0, 0), total);
    }
    for tile in range(0, depths.rows(), 1) {
        trip(tile);
    }
    if also == Also::StoresAfterAll {
        out.store((0, 0), Tile::zeros(shape));
    }
}

#[device_fn]
fn one_tile(x: Matrix<f16>, w: Matrix<f16>, out: MatrixMut<f32>, at: [Scalar<i32>; 2], also: Also, t: Tiling) {
    let ([tile, depth], shape) = (at, [t.m, t.n]);
    if also == Also::StoresFirst {
        out.store((0, 0), Tile::zeros(shape));
    }
    if when(depth.ge(0)) {
        let moved = |a, b| dot(a, b, Tile::<f32>::zeros(shape)).cast::<f16>().reshape([t.n, t.m]).t();
        let mut sum = Tile::zeros(shape);
        for k in range(0, depth, t.k) {
            let (a, b) = (x.load([tile * t.m, k], [t.m, t.k]), w.load((0, k), [t.n, t.k]).t());
            let a = if also == Also::MovesAnOperand { moved(a, b) } else { a };
            sum = dot(a, b, sum);
        }
        out.store((0, 0), out.load((0, 0), shape) * 2.0 + sum);
    }
}

#[test]
fn trips_of_any_length_store_in_their_order() {
    let (gpu, depths) = (Gpu::open("sim:h100"), [256, 64, -1, 0, 192, 256, -1, -1, 128]);
    let (x, w) = (gpu.tensor(DType::F16, [32 * 9, 256], small(1)), gpu.tensor(DType::F16, [64, 256], small(2)));
    let tiling = Tiling::new(32, 64, 64).ping_pong(true);
    for trips in [1, 8, 9] {
        let table = gpu.tensor(DType::I32, [trips, 1], |row, _| depths[row] as f32);
        let mut out = gpu.tensor(DType::F32, [32, 64], small(3));
        let kernel = horner::prepare_with(&gpu.device, tiling, &x, &w, &table, &out, Also::Nothing).unwrap();
        kernel.launch(&gpu.stream, &x, &w, &table, &mut out).unwrap();
        gpu.expect(&out, |row, col| {
            (0..trips).filter(|&tile| depths[tile] >= 0).fold(small(3)(row, col), |before, tile| {
                let products = (0..depths[tile] as usize).map(|k| small(1)(32 * tile + row, k) * small(2)(col, k));
                2.0 * before + products.sum::<f32>()
            })
        });
    }
}

#[test]
fn work_that_the_teams_could_not_keep_in_order_is_refused() {
    let gpu = Gpu::open("sim:h100");
    let (x, table) = (gpu.poisoned(DType::F16, [64, 256]), gpu.poisoned(DType::I32, [2, 1]));
    let (out, tiling) = (gpu.poisoned(DType::F32, [32, 64]), Tiling::new(32, 64, 64).ping_pong(true));
    for (also, cause) in [
        (Also::StoresFirst, "cannot do this before a tile's last product"),
        (Also::StoresAfterAll, "no work outside the loop over tiles"),
        (Also::Carries, "cannot carry values"),
        (Also::MovesAnOperand, "no scratch space"),
    ] {
        refused(horner::prepare_with(&gpu.device, tiling, &x, &x, &table, &out, also), &["ping_pong.rs", cause]);
    }
}
