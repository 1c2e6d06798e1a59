//! Finds on the device what the host packer needs to know to fold MXFP4 scales.

use bittile::lang::*;
use bittile::{Tiling, quant_kernel};

use super::repack::PerGroup;

/// For each row, the least and the largest e8m0 scale of the groups that are not all zeros; 255 and 0 if there is none.
///
/// `codes` are bytes of two e2m1 each. `groups` names the checkpoint's group for each `size` of the `k` columns.
#[quant_kernel(grid = [out.rows().div_ceil(t.m)])]
pub(crate) fn scale_extremes(
    codes: Matrix<Any>,
    scales: Matrix<Any>,
    groups: Matrix<i32>,
    out: MatrixMut<i32>,
    place: PerGroup,
    size: i32,
    k: i32,
    t: Tiling,
) {
    let (row, shape) = (block_id(0) * t.m, [t.m, t.n]);
    let n = (row + Tile::row_indices(t.m)).repeat_to(shape);
    let (mut low, mut high) = (Tile::full(shape, 255), Tile::<i32>::zeros(shape));
    for first in range(0, codes.cols(), t.n).with_plain_loads() {
        let col = (first + Tile::col_indices(t.n)) * 2;
        let magnitudes =
            codes.load([row, first], shape).cast::<i32>() & (col + 1).lt(k).select(Tile::full([1, t.n], 0x77), 0x07);
        let group = groups.load((0, col / size), [1, t.n]).repeat_to(shape);
        let scale = place.load(scales, n, group).cast::<i32>();
        (low, high) = (magnitudes.gt(0).select(low.min(scale), low), magnitudes.gt(0).select(high.max(scale), high));
    }
    out.store((row, 0), low.min_along(1));
    out.store((row, 1), high.max_along(1));
}
