//! Prepares inputs that each expert takes in its own way: with its own scales, or its own order of columns.

use bittile::lang::*;
use bittile::{Tiling, quant_kernel};
use bittile_formats::InputScheme;

use super::slots::{RowTile, slots_at};
use crate::InputPlan;
use crate::device::input::{extremes_of_rows, quantize_rows};

/// The blocks that share the rows of a tile.
const BLOCKS_PER_TILE: i32 = 8;

/// Copies the rows of each tile from `x` to their places in `out`, through its expert's `columns` and as `plan` says.
///
/// With an `order`, `gather` slots share a row of `x`. `stored` and `columns` have a row for each expert, and
/// `extremes` two. `t.split` blocks share the columns of a row.
#[quant_kernel(
    id = "bittile_kernels::moe::kernels::stage::stage_rows",
    grid = [tiles.rows() - 1, t.split, BLOCKS_PER_TILE],
)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn stage_rows(
    x: Matrix<Any>,
    tiles: Matrix<i32>,
    order: Option<Matrix<i32>>,
    stored: Option<Matrix<f32>>,
    columns: Option<Matrix<i32>>,
    extremes: Option<Matrix<f32>>,
    out: ActivationsMut,
    gather: i32,
    plan: Option<InputPlan>,
    t: Tiling,
) {
    let tile = RowTile::load(tiles, block_id(0));
    let columns = columns.map(|columns| columns.narrow(tile.expert, 1));
    for from in range(block_id(2) * t.m, tile.rows, BLOCKS_PER_TILE * t.m).with_plain_loads() {
        let places = tile.places(from, t.m);
        let sources = order.map_or(places, |order| slots_at(order, places, gather));
        if let Some((plan, stored)) = plan.zip(stored) {
            let extremes = extremes.map(|extremes| extremes.narrow(2 * tile.expert, 2));
            quantize_rows(x, [sources, places], stored.narrow(tile.expert, 1), columns, extremes, out, plan, t);
        } else {
            let col = block_id(1) * t.k;
            let picked = columns.map_or(col, |columns| columns.load((0, col), [1, t.k]));
            out.store_values([places, col], x.load([sources, picked], [t.m, t.k]));
        }
    }
}

/// Writes the least and the greatest input of each expert that has rows to its two rows of `out`, one share per column.
#[quant_kernel(id = "bittile_kernels::moe::kernels::stage::extremes_of_experts", grid = [tiles.rows() - 1, out.cols()])]
pub(crate) fn extremes_of_experts(
    x: Matrix<Any>,
    tiles: Matrix<i32>,
    order: Option<Matrix<i32>>,
    out: MatrixMut<f32>,
    gather: i32,
    scheme: InputScheme,
) {
    let tile = RowTile::load(tiles, block_id(0));
    if when(tile.leads.gt(0)) {
        let (mut low, mut high) = (Tile::full([1, 1], f32::INFINITY), Tile::full([1, 1], f32::NEG_INFINITY));
        for place in range(tile.first + block_id(1), tile.first + tile.leads, out.cols()) {
            let row = order.map_or(place, |order| slots_at(order, place, gather));
            let part = extremes_of_rows(x, row, 1, scheme).of_finite_runs();
            (low, high) = (low.min(part.low), high.max(part.high));
        }
        out.store([2 * tile.expert, block_id(1)], low);
        out.store([2 * tile.expert + 1, block_id(1)], high);
    }
}
