//! Sorts slots by expert, and cuts each expert's rows into tiles.
//!
//! Both sorts are stable and use no atomic addition, so equal ids give equal tiles.

use bittile::lang::*;
use bittile::{Tiling, device_fn, quant_kernel};

use super::padded;
use super::slots::{RowTile, Slots, TILE_FIELDS};

/// The most slots that [`sort_few`] takes. A count of them fits 8 bits.
pub(crate) const FEW_SLOTS: i32 = 128;

/// The sizes of a sort that one block does alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Few {
    /// The most tokens: a power of two.
    pub tokens: i32,
    /// The rows of a tile, which are no fewer.
    pub height: i32,
    /// The first position of each stack of experts, and the one after its last. Each gets a table.
    pub stacks: Vec<[i32; 2]>,
    /// Whether different ids may have the same position.
    pub merges: bool,
}

/// Sorts up to [`FEW_SLOTS`] slots by comparing each with all others. `tiles` holds tables of equal length.
#[quant_kernel(id = "bittile_kernels::moe::kernels::sort::sort_few", grid = [ids.rows().min(1)])]
pub(crate) fn sort_few(
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    order: MatrixMut<i32>,
    tiles: MatrixMut<i32>,
    slots: Slots,
    few: Few,
) {
    sort_in_block(ids, map, [order, tiles], slots, &few);
}

/// As [`sort_in_block`], for the one token whose `top_k` different experts are in the first row of `chosen`. Each slot
/// is then a tile, so they stay in their order, and the warp that has chosen them writes the tables.
pub(super) fn list_slots(
    chosen: Tile<i32>,
    top_k: i32,
    map: Option<Matrix<i32>>,
    [order, tiles]: [MatrixMut<i32>; 2],
    slots: Slots,
    few: &Few,
) {
    let ([rows, lanes], length) = (chosen.shape(), tiles.rows() / few.stacks.len() as i32);
    let (slot, wide) = (Tile::col_indices(lanes), [rows, lanes * TILE_FIELDS]);
    let (position, field) = (slots.position_for(chosen, map, slot.lt(top_k)), Tile::col_indices(wide[1]) % TILE_FIELDS);
    order.store([0, 0], slot.t());
    for (stack, &[from, to]) in (0..).zip(&few.stacks) {
        let is_own = position.ge(from) & position.lt(to) & slot.lt(slots.per_token(top_k));
        let (count, so_far) = (one(is_own), one(is_own).cumsum(1));
        // The other slots write empty tiles after those.
        let index = is_own.select(so_far - 1, count.sum(1) + slot - so_far);
        let row = Tile::row_indices(rows).eq(0).select(index + 1, -1);
        let [expert, first, count] = [position - from, slot, count].map(|own| (own * count).repeat_to(wide));
        // Reshaped, each lane holds the fields of its own slot.
        let fields = field.eq(0).select(expert, field.eq(1).select(first, count)).reshape(wide);
        tiles.narrow(stack * length, length).store([row.repeat_to(wide), field], fields);
    }
}

/// The body of [`sort_few`].
pub(super) fn sort_in_block(
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    [order, tiles]: [MatrixMut<i32>; 2],
    slots: Slots,
    few: &Few,
) {
    let side = padded(few.tokens * slots.per_token(ids.width()));
    require(side <= FEW_SLOTS, format_args!("one block sorts at most {FEW_SLOTS} slots"));
    let (slot, other) = (Tile::row_indices(side), Tile::col_indices(side));
    let own = slots.position_of(ids, map, slot);
    let (less, same) = (own.t().lt(own), own.t().eq(own));
    let earlier = same & other.lt(slot);

    let counts = (one(less) + (one(earlier) << 8) + (one(same) << 16)).sum(1);
    let (first, within, count) = (counts & 0xff, (counts >> 8) & 0xff, counts >> 16);
    order.store((own.lt(slots.held).select(first + within, -1), 0), slot);

    let length = tiles.rows() / few.stacks.len() as i32;
    for (index, &[from, to]) in (0..).zip(&few.stacks) {
        let table = tiles.narrow(index * length, length);
        // The first slot of each tile writes it, and the others an empty one after those. Such a grid is never
        // persistent, so nothing reads their number.
        let leads = own.ge(from) & own.lt(to) & (within % few.height).eq(0);
        let counts = (one(leads.t() & (less | earlier)) + (one(leads.t() | other.lt(slot)) << 8)).sum(1);
        let tile = RowTile::nth(own - from, [first, count], within / few.height, few.height.into_tile());
        let [expert, first, rows, all] =
            [tile.expert, tile.first, tile.rows, tile.leads].map(|field| leads.select(field, 0));
        let index = leads.select(counts & 0xff, counts >> 8);
        RowTile { expert, first, rows, leads: all }.store(table, index, index.ge(0));
    }
}

/// Sorts slots `t.n` at a time, which suits up to about that many. Each block collects those of one expert, and notes
/// their first place and their number in its row of `spans`. The last block writes a table of tiles for each row of
/// `tables`.
#[quant_kernel(id = "bittile_kernels::moe::kernels::sort::sort_many", grid = [ids.rows().min(1) * slots.held])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn sort_many(
    ids: Matrix<i32>,
    map: Option<Matrix<i32>>,
    tables: Matrix<i32>,
    order: MatrixMut<i32>,
    spans: MatrixMut<i32>,
    tiles: MatrixMut<i32>,
    counters: Counters,
    slots: Slots,
    t: Tiling,
) {
    let (expert, all) = (block_id(0), ids.rows() * slots.per_token(ids.width()));
    let head = slots.position_of(ids, map, Tile::col_indices(t.n));
    let (mut before, mut own) = (one(head.lt(expert)), one(head.eq(expert)));
    for start in range(t.n, all, t.n).with_plain_loads() {
        let position = slots.position_of(ids, map, start + Tile::col_indices(t.n));
        (before, own) = (before + one(position.lt(expert)), own + one(position.eq(expert)));
    }
    let (first, count) = (before.sum(1), own.sum(1));
    spans.store((expert, 0), Tile::col_indices(2).eq(0).select(first, count));

    // The tables need only the counts, so one block writes them while the others place their slots.
    if when(counters.arrive(0, slots.held)) {
        let shape = [padded(slots.held), 1];
        write_tables([0, 1].map(|field| spans.load([0, field], shape)), tables, tiles);
    }
    let place = |position: Tile<i32>, start: Scalar<i32>, next: Scalar<i32>| {
        let is_own = position.eq(expert);
        let places = is_own.select(next + one(is_own).cumsum(1) - 1, -1);
        order.store([places, Tile::zeros([1, t.n])], start + Tile::col_indices(t.n));
    };
    if when(count.gt(0)) {
        place(head, 0.into_tile(), first);
        let (mut next, mut last) = (first, head);
        for start in range(t.n, all, t.n).with_plain_loads() {
            next += one(last.eq(expert)).sum(1);
            last = slots.position_of(ids, map, start + Tile::col_indices(t.n));
            place(last, start, next);
        }
    }
}

/// Writes the tiles of `rows` rows that are in order already. `bounds` is a row of counts if `masked`, each of an equal
/// share of the rows, and else of offsets. Whatever it holds, tiles lie within the rows.
#[quant_kernel(id = "bittile_kernels::moe::kernels::sort::cut_into_tiles", grid = [1])]
pub(crate) fn cut_into_tiles(
    bounds: Matrix<i32>,
    tables: Matrix<i32>,
    tiles: MatrixMut<i32>,
    rows: Scalar<i32>,
    masked: bool,
) {
    let experts = bounds.width() - i32::from(!masked);
    let side = padded(experts);
    let [own, next] = [0, 1].map(|col| bounds.load([0, col], [1, side]).t().clamp(0, rows));
    let span = if masked {
        let capacity = rows / experts;
        [Tile::row_indices(side) * capacity, own.min(capacity)]
    } else {
        // Offsets that go backwards would make experts overlap, so each starts where the one before it ends.
        let count = (next - own).max(0);
        let first = (bounds.get([0, 0]).clamp(0, rows) + count.cumsum(0) - count).clamp(0, rows);
        [first, count.min(rows - first)]
    };
    write_tables(span, tables, tiles);
}

pub(super) fn one(holds: Tile<bool>) -> Tile<i32> {
    holds.select(1.into_tile(), 0)
}

/// `first` and `count` are columns with the rows of each position. A row of `tables` has the first position of a stack,
/// the one after its last, and the height of its tiles.
#[device_fn]
pub(super) fn write_tables([first, count]: [Tile<i32>; 2], tables: Matrix<i32>, tiles: MatrixMut<i32>) {
    const CLEARED_AT_ONCE: i32 = 256;
    let (position, length) = (Tile::row_indices(count.shape()[0]), tiles.rows() / tables.rows().max(1));
    for index in range(0, tables.rows(), 1) {
        let [from, to, height] = [0, 1, 2].map(|field| tables.get((index, field)));
        let table = tiles.narrow(index * length, length);
        let needed = (position.ge(from) & position.lt(to)).select(count.div_ceil(height.max(1)), 0);
        let (start, used) = (needed.cumsum(0) - needed, needed.sum(0).min(length - 1));
        table.store([0, 0], used);
        for nth in range(0, needed.max_along(0), 1) {
            RowTile::nth(position - from, [first, count], nth, height).store(table, start + nth, nth.lt(needed));
        }
        for unused in range(used + 1, length, CLEARED_AT_ONCE).with_plain_loads() {
            table.store((unused, 0), Tile::zeros([CLEARED_AT_ONCE, TILE_FIELDS]));
        }
    }
}
