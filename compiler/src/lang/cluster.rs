//! What a body can ask of its block's cluster. [`Tiling::cluster`](crate::Tiling) gives the cluster's shape.

use bittile_formats::DType;

use super::tracer::{size, with};
use super::{Scalar, Tile};
use crate::ir::{Op, SCALAR, Type};

/// The blocks of a cluster along `axis`.
#[track_caller]
pub(super) fn cluster_side(axis: u32) -> i32 {
    with(|t| {
        let side = t.kernel.tiling.cluster.get(axis as usize).copied();
        if side.is_none() {
            t.fail(format!("a grid has axes 0, 1 and 2, not {axis}"), "");
        }
        side.unwrap_or(1)
    })
}

/// The position of this block's cluster among the grid's clusters, along `axis`.
///
/// Unlike [`block_id`](super::block_id), it is known to be the same in all blocks of the cluster, and so they share
/// the tiles whose positions come from it.
#[track_caller]
pub fn cluster_id(axis: u32) -> Scalar<i32> {
    cluster_side(axis);
    Tile::build(|t| t.pure(Op::ClusterId(axis.min(2)), DType::I32, SCALAR))
}

/// This block's position in its cluster along `axis`.
#[track_caller]
pub fn block_in_cluster(axis: u32) -> Scalar<i32> {
    let op = if cluster_side(axis) == 1 { Op::Constant(0) } else { Op::BlockInCluster(axis) };
    Tile::build(|t| t.pure(op, DType::I32, SCALAR))
}

/// Adds up `tile` over the cluster's blocks along `axis`, and gives each block one strip of the sum.
///
/// `strip` is the tile's shape with one side divided by the number of those blocks. The block at
/// [`block_in_cluster(axis)`](block_in_cluster) gets the strip of that number, and adds its parts in the order of the
/// blocks. All must come here equally often, which the compiler checks.
#[track_caller]
pub fn cluster_sum(tile: Tile<f32>, axis: u32, strip: [i32; 2]) -> Tile<f32> {
    let blocks = cluster_side(axis) as u32;
    Tile::build(|t| {
        let (whole, shape @ [rows, cols]) = (t.kernel.shape(tile.value), t.shape(strip));
        if ![[rows * blocks, cols], [rows, cols * blocks]].contains(&whole) {
            let message = format!("a {} tile is not {blocks} strips of {}", size(whole), size(shape));
            t.fail(message, "divide one side by the cluster's blocks along the axis");
        }
        let ty = Type { dtype: DType::F32, shape };
        if blocks == 1 { tile.value } else { t.pinned(Op::ClusterSum(axis, tile.value), ty) }
    })
}
