//! Proves what the blocks of a cluster have in common, and shares out the tiles that they all load.
//!
//! Only `BlockInCluster` tells a cluster's blocks apart. So a value is the same along an axis if it is made, by pure
//! operations, from anything but that axis' `BlockInCluster` and from the indices of loops that are in step.

use crate::ir::{Kernel, Op, RegionId, Shape, Value};
use crate::layout::SharedLayout;

/// Which of a cluster's three axes something holds along. An axis with one block is never among them.
pub(crate) type Axes = [bool; 3];

/// A tile that reaches several blocks from one trip to L2. Each of them copies a part, to all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Multicast {
    /// The axes along which those blocks lie. The parts go to them in the order of their ranks.
    pub axes: Axes,
    /// The side of the tile that is cut, and the shape of a part.
    pub cut: usize,
    pub part: Shape,
}

/// The axes along which blocks run `region` equally often, and find the same `values` there each time.
pub(crate) fn same_along(kernel: &Kernel, region: RegionId, values: &[Value]) -> Axes {
    let (mut needed, mut indices) = (values.to_vec(), Vec::new());
    let is_around = |&construct: &Value| kernel[construct].op.regions().iter().any(|&own| kernel.encloses(own, region));
    for construct in kernel.pinned(Kernel::ROOT).into_iter().filter(is_around) {
        match kernel[construct].op {
            Op::For { bounds, body, .. } => {
                needed.extend(bounds);
                indices.push(kernel[body].parameters[0]);
            }
            Op::While { .. } => return [false; 3],
            ref branch => needed.extend(branch.operands()),
        }
    }
    let mut axes = kernel.tiling.cluster.map(|side| side > 1);
    for value in kernel.reach(needed, Op::is_pure) {
        match kernel[value].op {
            Op::BlockInCluster(axis) => axes[axis as usize] = false,
            ref op if op.is_pure() || indices.contains(&value) => {}
            _ => return [false; 3],
        }
    }
    axes
}

/// The ranks of the blocks that lie along `axes` from the first, which is one of them: a bit for each.
pub(crate) fn ranks_along(cluster: [i32; 3], axes: Axes) -> u32 {
    let [m, n, k] = cluster;
    let is_along =
        |rank: &i32| [rank % m, rank / m % n, rank / (m * n)].into_iter().zip(axes).all(|(at, on)| on || at == 0);
    (0..m * n * k).filter(is_along).map(|rank| 1 << rank).sum()
}

impl Multicast {
    /// For a tile that is the same along `axes`, and whose TMA box has rows of `box_row` elements.
    ///
    /// `None` unless every block gets an equal part. One that sent nothing could be lapped by the others.
    pub(super) fn of(cluster: [i32; 3], axes: Axes, layout: &SharedLayout, box_row: u32) -> Option<Self> {
        let blocks = ranks_along(cluster, axes).count_ones();
        let [rows, cols] = layout.shape;
        let cut = usize::from(rows == 1);
        let mut part = layout.shape;
        part[cut] /= blocks;
        let second = if cut == 0 { [part[0], 0] } else { [0, part[1]] };
        let is_even = blocks > 1 && layout.shape[cut].is_multiple_of(blocks);
        let is_aligned = layout.linear(second).is_multiple_of(layout.extent().align);
        let is_boxed = box_row == cols || part[1].is_multiple_of(box_row);
        (is_even && is_aligned && is_boxed).then_some(Self { axes, cut, part })
    }
}
