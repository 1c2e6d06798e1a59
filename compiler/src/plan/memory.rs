//! What a ring takes of shared memory.

use std::cmp::Reverse;

use crate::Target;
use crate::gpus::RESERVED_SHARED_BYTES;
use crate::layout::Extent;

/// The size of an mbarrier.
pub(crate) const MBARRIER_BYTES: u32 = 8;

/// The offset of each tile in a slot, and the distance between slots. The strictest alignment goes first.
pub(crate) fn pack_slot(tiles: &[Extent]) -> (Vec<u32>, u32) {
    let mut order: Vec<usize> = (0..tiles.len()).collect();
    order.sort_by_key(|&tile| Reverse(tiles[tile].align));
    let mut offsets = vec![0; tiles.len()];
    let mut end: u32 = 0;
    for tile in order {
        offsets[tile] = end.next_multiple_of(tiles[tile].align);
        end = offsets[tile] + tiles[tile].size;
    }
    (offsets, end.next_multiple_of(tiles.iter().map(|tile| tile.align).max().unwrap_or(1)))
}

/// Each slot has two mbarriers: one says that it is full, and one that it is empty.
pub(crate) fn mbarrier_bytes(slots: u32) -> u32 {
    2 * slots * MBARRIER_BYTES
}

/// Whether a multiprocessor holds that many blocks of `bytes` each.
pub(super) fn fits(target: Target, bytes: u32, blocks: u32) -> bool {
    let per_sm = target.architecture().shared_kib_per_sm * 1024;
    bytes <= target.shared_bytes_per_block() && blocks * (bytes + RESERVED_SHARED_BYTES) <= per_sm
}
