//! A counting sort, for many slots. Each block has a run of them, so every slot is read twice in all.
//!
//! Only counts are added atomically, and a slot's place follows from them alone, so equal ids give equal tiles.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};

use super::padded;
use super::slots::Slots;
use super::sort::{one, write_tables};

/// How many runs the slots are cut into.
pub(crate) const RUNS: i32 = 128;
/// The slots that are compared with each other at once.
const STEP: i32 = 128;

/// The first slot of this block's run, and the one after its last.
fn own_run(ids: Matrix<i32>, slots: Slots) -> [Scalar<i32>; 2] {
    let all = ids.rows() * slots.per_token(ids.width());
    let length = all.div_ceil(RUNS * STEP) * STEP;
    [0, 1].map(|end| ((block_id(0) + end) * length).min(all))
}

/// Gives each run a row of `counts`, with the number of its slots at each position.
#[quant_kernel(id = "bittile.moe.count_slots", grid = [ids.rows().min(1) * RUNS])]
pub(crate) fn count_slots(ids: Matrix<i32>, map: Option<Matrix<i32>>, counts: MatrixMut<i32>, slots: Slots, t: Tiling) {
    let ([start, end], own) = (own_run(ids, slots), counts.narrow(block_id(0), 1));
    own.store([0, 0], Tile::zeros([1, padded(counts.width())]));
    for first in range(start, end, t.n).with_plain_loads() {
        let slot = first + Tile::col_indices(t.n);
        let position = slot.lt(end).select(slots.position_of(ids, map, slot), -1);
        own.atomic_add([Tile::zeros([1, t.n]), position], Tile::full([1, t.n], 1));
    }
}

/// Writes the `order` from those counts, and in one more block a table of tiles for each row of `tables`. `next` is
/// scratch as large as `counts`.
#[quant_kernel(id = "bittile.moe.place_slots", grid = [ids.rows().min(1) * (RUNS + 1)])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn place_slots(
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    tables: Matrix<i32>,
    counts: Matrix<i32>,
    next: MatrixMut<i32>,
    order: MatrixMut<i32>,
    tiles: MatrixMut<i32>,
    slots: Slots,
) {
    let ([start, end], block) = (own_run(ids, slots), block_id(0));
    if when(start.lt(end) | block.eq(RUNS)) {
        let before = column_sums(counts.narrow(0, block));
        let all = before + column_sums(counts.narrow(block, RUNS));
        let first = all.cumsum(1) - all;
        if when(block.eq(RUNS)) {
            write_tables([first.t(), all.t()], tables, tiles);
        } else {
            let next = next.narrow(block, 1);
            next.store([0, 0], first + before);
            for from in range(start, end, STEP).with_plain_loads() {
                let (slot, zero) = (from + Tile::row_indices(STEP), Tile::zeros([STEP, 1]));
                let position = slots.position_of(ids, map, slot);
                let earlier = position.t().eq(position) & Tile::col_indices(STEP).lt(Tile::row_indices(STEP));
                let place = one(earlier).sum(1) + next.load([zero, position], [STEP, 1]);
                order.store((position.lt(slots.held).select(place, -1), 0), slot);
                next.atomic_add([zero, position], Tile::full([STEP, 1], 1));
            }
        }
    }
}

#[device_fn]
fn column_sums(counts: Matrix<i32>) -> Tile<i32> {
    // Many loads are in flight together, since each takes a trip to L2.
    const LOADS: i32 = 16;
    let shape = [(1024 / padded(counts.width())).clamp(1, 8), padded(counts.width())];
    let mut sums = Tile::<i32>::zeros(shape);
    for row in range(0, counts.rows(), LOADS * shape[0]).with_plain_loads() {
        sums = (0..LOADS).fold(sums, |sums, nth| sums + counts.load((row + nth * shape[0], 0), shape));
    }
    sums.sum(0)
}
