//! Users' own kernels on `tcgen05`: sums that start from something, that are looked at in the loop, or that feed
//! another product.

use bittile::prelude::*;

use crate::common::*;

const TILE: [i32; 3] = [32, 128, 64];

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
enum Use {
    /// The sums start from 3.
    Offset,
    /// They are halved in each trip.
    Decaying,
    /// A second product takes each trip's sums, on `mma.sync`.
    Chained,
}

/// `a · bᵀ` over `depth` columns. With `transposed`, `b` lies K x N in memory.
#[quant_kernel(grid = [1])]
fn product(
    a: Matrix<f16>,
    b: Matrix<f16>,
    out: MatrixMut<f32>,
    depth: Scalar<i32>,
    transposed: bool,
    sums: Use,
    t: Tiling,
) {
    for row in range(0, out.rows(), t.m) {
        let mut sum = Tile::<f32>::zeros([t.m, t.n]) + 3.0;
        for k in range(0, depth, t.k) {
            let b = if transposed { b.load([k, 0.into_tile()], [t.k, t.n]) } else { b.load((0, k), [t.n, t.k]).t() };
            let a = a.load([row, k], [t.m, t.k]);
            sum = match sums {
                Use::Offset => dot(a, b, sum),
                Use::Decaying => dot(a, b, sum * 0.5),
                Use::Chained => {
                    let same = Tile::row_indices(t.n).eq(Tile::col_indices(t.n));
                    dot(
                        dot(a, b, Tile::<f32>::zeros([t.m, t.n])).cast::<f16>(),
                        same.select(Tile::<f32>::zeros([t.n, t.n]) + 1.0, 0.0).cast::<f16>(),
                        sum,
                    )
                }
            };
        }
        out.store((row, 0), sum);
    }
}

#[test]
fn sums_may_start_from_anything_and_be_used_in_any_way() {
    let (gpu, [m, n, step]) = (Gpu::open("sim:b200"), TILE.map(|side| side as usize));
    let (rows, k) = (3 * m - 5, 5 * step);
    let (left, right) = (small(1), small(2));
    for (sums, transposed) in [(Use::Offset, false), (Use::Offset, true), (Use::Decaying, false), (Use::Chained, false)]
    {
        let a = gpu.tensor(DType::F16, [rows, k], left);
        let b = match transposed {
            true => gpu.tensor(DType::F16, [k, n], |row, col| right(col, row)),
            false => gpu.tensor(DType::F16, [n, k], right),
        };
        let mut out = gpu.poisoned(DType::F32, [rows, n]);
        let tiling = Tiling::new(TILE[0], TILE[1], TILE[2]);
        let kernel = product::prepare_with(&gpu.device, tiling, &a, &b, &out, 0, transposed, sums).unwrap();
        let ptx = kernel.ptx();
        assert!(ptx.contains("tcgen05.mma") && ptx.contains("tcgen05.st") == transposed, "{sums:?}");
        assert_eq!(ptx.contains("mma.sync"), sums == Use::Chained);

        for depth in [0, step, k] {
            kernel.launch(&gpu.stream, &a, &b, &mut out, depth as i32).unwrap();
            let kept = if sums == Use::Decaying { 0.5 } else { 1.0 };
            gpu.expect(&out, |row, col| {
                let trip = |first: usize| (first..first + step).map(|i| left(row, i) * right(col, i)).sum::<f32>();
                (0..depth).step_by(step).fold(3.0, |sum, first| sum * kept + trip(first))
            });
        }
    }
}
