//! Plans sums across a cluster, which cut a tile into a strip for each block.

use super::sharing::same_along;
use crate::Tiling;
use crate::error::Result;
use crate::ir::{Kernel, LARGEST_TILE, Op, Shape, Value};
use crate::layout::{Layout, SharedLayout};

/// Blocks wait for each other in a sum, so all must come to it.
pub(super) fn check(kernel: &Kernel) -> Result<()> {
    let may_hang = |&value: &Value| match kernel[value].op {
        Op::ClusterSum(axis, _) => !same_along(kernel, kernel[value].region, &[])[axis as usize],
        _ => false,
    };
    kernel.pinned(Kernel::ROOT).into_iter().find(may_hang).map_or(Ok(()), |value| {
        let error = kernel.error(value, "the blocks of this sum may not all come to it equally often");
        Err(error.help("compute the loops and branches around it from `cluster_id`, arguments and read-only loads"))
    })
}

/// A tile of `shape` with every strip laid out like the first: the registers of one strip after the other.
pub(super) fn repeated(first: &Layout, shape: Shape, strip: Shape) -> Layout {
    let starts = |side: usize| (0..shape[side]).step_by(strip[side] as usize);
    let corners = starts(0).flat_map(|row| starts(1).map(move |col| [row, col]));
    let moved = |[down, across]: [u32; 2]| first.registers.iter().map(move |[row, col]| [row + down, col + across]);
    first.with_registers(corners.flat_map(moved).collect())
}

/// The first strip of `whole`, if all are alike, so that a thread's registers can go to its twins as they are.
pub(super) fn first_of(whole: &Layout, shape: Shape, strip: Shape) -> Option<Layout> {
    let span = [0, 1].map(|side| whole.threads.iter().map(|basis| basis[side]).sum::<u32>());
    let is_inside = |coord: &[u32; 2]| (0..2).all(|side| coord[side] + span[side] < strip[side]);
    let first = whole.with_registers(whole.registers.iter().copied().filter(is_inside).collect());
    (repeated(&first, shape, strip).sorted() == whole.sorted()).then_some(first)
}

/// A GEMM's shared memory, given that of its mbarriers and its ring. The strips of its peers along K land on the ring.
pub(super) fn with_inbox(tiling: Tiling, [mbarriers, ring]: [u32; 2]) -> u32 {
    let [m, n, blocks] = [tiling.m, tiling.n, tiling.cluster[2]].map(|size| size as u32);
    let inbox =
        (m.saturating_mul(n).min(LARGEST_TILE) * 4 / blocks * (blocks - 1)).next_multiple_of(SharedLayout::ALIGN);
    if blocks > 1 { SharedLayout::ALIGN + ring.max(inbox) } else { mbarriers + ring }
}
