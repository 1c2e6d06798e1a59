//! What all kernels agree on: which expert a slot belongs to, and the table of tiles.

use bittile::lang::*;

/// How ids become *positions*, which number the experts that a device holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slots {
    /// The ids from 0 up to this are the router's.
    pub experts: i32,
    /// How many positions there are. A slot that adds nothing has this one.
    pub held: i32,
    /// The position of the shared expert.
    pub shared: Option<i32>,
}

impl Slots {
    pub fn per_token(self, top_k: i32) -> i32 {
        top_k + i32::from(self.shared.is_some())
    }

    /// The position of slot `index` of each `token`. `map` is a row with the position of each id, or -1.
    pub fn position(self, ids: Matrix<i32>, map: Option<Matrix<i32>>, [token, index]: [Tile<i32>; 2]) -> Tile<i32> {
        let position = self.position_for(ids.load([token, index], token.shape()), map, index.lt(ids.width()));
        token.lt(ids.rows()).select(position, self.held)
    }

    /// The position of each `id` where a slot `is_routed`, and else the shared expert's.
    pub fn position_for(self, id: Tile<i32>, map: Option<Matrix<i32>>, is_routed: Tile<bool>) -> Tile<i32> {
        let position = map.map_or(id, |map| map.load([Tile::zeros(id.shape()), id], id.shape()));
        let routed = (id.ge(0) & id.lt(self.experts) & position.ge(0)).select(position, self.held);
        self.shared.map_or(routed, |shared| is_routed.select(routed, shared))
    }

    /// As [`position`](Self::position), for slots that are numbered through all tokens.
    pub fn position_of(self, ids: Matrix<i32>, map: Option<Matrix<i32>>, slot: Tile<i32>) -> Tile<i32> {
        let per_token = self.per_token(ids.width());
        self.position(ids, map, [slot / per_token, slot % per_token])
    }
}

/// The width of a table of tiles. Its first row starts with their number, and every other row is a [`RowTile`].
pub(crate) const TILE_FIELDS: i32 = 4;

/// Some consecutive rows of one expert. The table's unused entries have no rows.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowTile {
    /// The expert's index in its stack.
    pub expert: Tile<i32>,
    pub first: Tile<i32>,
    pub rows: Tile<i32>,
    /// All rows of the expert if this is its first tile, and else 0.
    pub leads: Tile<i32>,
}

impl RowTile {
    /// Tile `index` of those of `height` rows that cover `count` rows from `first` on.
    pub fn nth(expert: Tile<i32>, [first, count]: [Tile<i32>; 2], index: Tile<i32>, height: Scalar<i32>) -> Self {
        let before = index * height;
        Self { expert, first: first + before, rows: (count - before).min(height), leads: index.eq(0).select(count, 0) }
    }

    pub fn load(tiles: Matrix<i32>, index: Scalar<i32>) -> Self {
        let [expert, first, rows, leads] = [0, 1, 2, 3].map(|field| tiles.get((index + 1, field)));
        Self { expert, first, rows, leads }
    }

    /// Writes a column of tiles, each at its `index` where it is `wanted`.
    pub fn store(self, tiles: MatrixMut<i32>, index: Tile<i32>, wanted: Tile<bool>) {
        let field = Tile::col_indices(TILE_FIELDS);
        let [low, high] = [field.eq(0).select(self.expert, self.first), field.eq(2).select(self.rows, self.leads)];
        tiles.store((wanted.select(index + 1, -1), 0), field.lt(2).select(low, high));
    }

    /// The places in the order of `height` rows from row `from` of the tile on, and -1 past its end.
    pub fn places(self, from: impl IntoTile<i32>, height: i32) -> Tile<i32> {
        let row = Tile::row_indices(height) + from;
        row.lt(self.rows).select(self.first + row, -1)
    }
}

/// The slot at each of `places` divided by `divisor`, which is its token if that is the slots per token. -1 stays.
pub(super) fn slots_at(order: Matrix<i32>, places: Tile<i32>, divisor: i32) -> Tile<i32> {
    places.ge(0).select(order.load((places, 0), places.shape()).max(0) / divisor, -1)
}
