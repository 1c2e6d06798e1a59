//! Clusters in a user's kernels: what the compiler proves them to share, and what it must not.

use bittile::prelude::*;

use crate::common::*;

/// What tells the two blocks of a cluster apart, besides their columns of the output.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Difference {
    Nothing,
    Rows,
    /// Rows, by way of a table in memory.
    LoadedRows,
    Trips,
    Branch,
}

/// `out = x · wᵀ` on two blocks side by side, of which the second may start further down, stop sooner or do nothing.
#[quant_kernel(grid = [1, 2])]
fn pair(x: Matrix<f16>, w: Matrix<f16>, table: Matrix<i32>, out: MatrixMut<f32>, differ: Difference, t: Tiling) {
    let only = |own: Difference| if differ == own { block_id(1) } else { 0.into_tile() };
    let row = only(Difference::Rows) + table.get((only(Difference::LoadedRows), 0));
    let (col, mut sum) = (block_id(1) * t.n, Tile::zeros([t.m, t.n]));
    if when(only(Difference::Branch).eq(0)) {
        for k in range(0, x.cols() - only(Difference::Trips) * t.k, t.k) {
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
        (Difference::Nothing, 0, 320),
        (Difference::Rows, 1, 320),
        (Difference::LoadedRows, 1, 320),
        (Difference::Trips, 0, 256),
        (Difference::Branch, 0, 0),
    ] {
        let mut out = gpu.poisoned(DType::F32, [32, 128]);
        let kernel = pair::prepare_with(&gpu.device, tiling, &x, &w, &table, &out, differ).unwrap();
        let shares = kernel.summary().instructions.contains(&"tma.multicast".into());
        assert_eq!(shares, differ == Difference::Nothing, "{differ:?}");
        kernel.launch(&gpu.stream, &x, &w, &table, &mut out).unwrap();
        gpu.expect(&out, |row, col| {
            let (first_row, depth) = if col < 64 { (0, 320) } else { (first_row, depth) };
            (0..depth).map(|k| small(1)(first_row + row, k) * small(2)(col, k)).sum()
        });
    }
}

/// Adds up each cluster's tiles of `x`, which lie below each other, once for every `t.n` columns.
#[quant_kernel(grid = [2, t.cluster[1]])]
fn add_tiles(x: Matrix<f32>, out: MatrixMut<f32>, strip: [i32; 2], in_step: bool, t: Tiling) {
    let (own, first) = (block_in_cluster(1), block_id(0) * t.cluster[1]);
    let corner = [(own * strip[0]) % t.m, (own * strip[1]) % t.n];
    for col in range(if in_step { 0.into_tile() } else { own * t.n }, x.cols(), t.n) {
        let sum = cluster_sum(x.load([(first + own) * t.m, col], [t.m, t.n]), 1, strip);
        out.store([block_id(0) * t.m + corner[0], col + corner[1]], sum);
    }
}

#[test]
fn a_cluster_adds_in_the_order_of_its_blocks() {
    let gpu = Gpu::open("sim:h100");
    // Magnitudes so far apart that any other order rounds differently.
    let value = |row: usize, col: usize| small(1)(row, col) * 1.37f32.powf(8.0 * small(2)(row, col));
    for (cluster, [m, n], strip) in [
        ([1, 1, 1], [4, 32], [4, 32]),
        ([1, 2, 1], [2, 8], [1, 8]),
        ([2, 3, 1], [24, 64], [8, 64]),
        ([1, 8, 1], [3, 256], [3, 32]),
    ] {
        let (tiling, blocks, height) = (Tiling::new(m, n, 1).cluster(cluster), cluster[1] as usize, m as usize);
        let x = gpu.tensor(DType::F32, [2 * blocks * height, 3 * n as usize], value);
        let mut out = gpu.poisoned(DType::F32, [2 * height, 3 * n as usize]);
        let kernel = add_tiles::prepare_with(&gpu.device, tiling, &x, &out, strip, true).unwrap();
        kernel.launch(&gpu.stream, &x, &mut out).unwrap();
        gpu.expect(&out, |row, col| {
            (0..blocks).map(|block| value((row / height * blocks + block) * height + row % height, col)).sum()
        });
    }
}

#[test]
fn a_sum_that_could_hang_or_has_no_strips_is_refused() {
    let gpu = Gpu::open("sim:h100");
    let (x, out) = (gpu.poisoned(DType::F32, [32, 64]), gpu.poisoned(DType::F32, [16, 64]));
    let tiling = Tiling::new(8, 32, 1).cluster([1, 2, 1]);
    let prepare = |strip, in_step| add_tiles::prepare_with(&gpu.device, tiling, &x, &out, strip, in_step);
    refused(prepare([4, 32], false), &["clusters.rs", "may not all come to it equally often"]);
    refused(prepare([4, 16], true), &["clusters.rs", "a 8x32 tile is not 2 strips of 4x16"]);
}
