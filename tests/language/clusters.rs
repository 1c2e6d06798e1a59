//! Clusters in a user's kernels: what the compiler proves them to share, and what it must not.

use bittile::prelude::*;

use crate::common::*;

/// What tells the two blocks of a cluster apart, besides their columns of the output.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Differ {
    InNothing,
    InRows,
    /// In rows, by way of a table in memory.
    InLoadedRows,
    InTrips,
    InBranch,
}

/// `out = x · wᵀ` on two blocks side by side, of which the second may start further down, stop sooner or do nothing.
#[quant_kernel(grid = [1, 2])]
fn pair(x: Matrix<f16>, w: Matrix<f16>, table: Matrix<i32>, out: MatrixMut<f32>, differ: Differ, t: Tiling) {
    let only = |own: Differ| if differ == own { block_id(1) } else { 0.into_tile() };
    let row = only(Differ::InRows) + table.get((only(Differ::InLoadedRows), 0));
    let (col, mut sum) = (block_id(1) * t.n, Tile::zeros([t.m, t.n]));
    if when(only(Differ::InBranch).eq(0)) {
        for k in range(0, x.cols() - only(Differ::InTrips) * t.k, t.k) {
            sum = dot(x.load([row, k], [t.m, t.k]), w.load([col, k], [t.n, t.k]).t(), sum);
        }
    }
    out.store((0, col), sum);
}

#[test]
fn a_tile_is_multicast_only_if_its_blocks_load_it_alike() {
    let gpu = Gpu::open("sim:h100");
    let (x, w) = (gpu.tensor(DType::F16, [33, 320], small(1)), gpu.tensor(DType::F16, [128, 320], small(2)));
    let table = gpu.tensor(DType::I32, [2, 1], |row, _| row as f32);
    let tiling = Tiling::new(32, 64, 64).cluster([1, 2, 1]);
    for (differ, first_row, depth) in [
        (Differ::InNothing, 0, 320),
        (Differ::InRows, 1, 320),
        (Differ::InLoadedRows, 1, 320),
        (Differ::InTrips, 0, 256),
        (Differ::InBranch, 0, 0),
    ] {
        let mut out = gpu.poisoned(DType::F32, [32, 128]);
        let kernel = pair::prepare_with(&gpu.device, tiling, &x, &w, &table, &out, differ).unwrap();
        let shares = kernel.summary().instructions.contains(&"tma.multicast".into());
        assert_eq!(shares, differ == Differ::InNothing, "{differ:?}");
        kernel.launch(&gpu.stream, &x, &w, &table, &mut out).unwrap();
        gpu.expect(&out, |row, col| {
            let (first_row, depth) = if col < 64 { (0, 320) } else { (first_row, depth) };
            (0..depth).map(|k| small(1)(first_row + row, k) * small(2)(col, k)).sum()
        });
    }
}
