//! The order in which output tiles are handed out, chosen so that blocks which run together share operands in L2.

use bittile::Tiling;
use bittile::lang::*;

/// About how many tiles a GPU works on at once.
const WAVE: u32 = 128;

/// Numbers the tiles of an output: band after band of columns, and row after row within a band.
///
/// A band's weights stay in L2 while the activations stream past them. With a cluster, what is numbered are groups
/// of tiles in its shape.
#[derive(Clone, Copy, Debug)]
pub struct TileOrder {
    down: Scalar<i32>,
    across: i32,
    band: i32,
    t: Tiling,
}

impl TileOrder {
    /// The tiles of `rows` rows of activations times the weights `w`.
    pub fn new(rows: Scalar<i32>, w: WeightsSpec, t: Tiling) -> Self {
        let [rows_each, cols_each] = group(t);
        let across = w.n.div_ceil(cols_each as u32);
        // A wave reads least when its weights and its activations are equally large.
        let (x_bits, w_bits) = (rows_each as u32 * w.layout.operand.bits(), cols_each as u32 * w.layout.code.bits());
        let ideal = (WAVE / (t.cluster[0] * t.cluster[1]) as u32 * x_bits / w_bits).isqrt().max(1);
        // Short tiles are for few rows. One band then loses nothing, and needs no division at run time.
        let bands = if t.m <= 32 { 1 } else { (across / ideal).max(1) };
        Self { down: rows.div_ceil(rows_each), across: across as i32, band: across.div_ceil(bands) as i32, t }
    }

    /// How many tiles there are.
    pub fn tiles(&self) -> Scalar<i32> {
        self.down * self.across
    }

    /// The first row and column of tile `index`, or of this block's tile in that group.
    pub fn corner(&self, index: Scalar<i32>) -> [Scalar<i32>; 2] {
        let (down, across) = if self.band == self.across {
            (index / self.across, index % self.across)
        } else {
            let per_band = (self.down * self.band).max(1);
            let (first, within) = (index / per_band * self.band, index % per_band);
            // Only the last band can be narrower, and a division by a constant is a product. Counting from that band's
            // start keeps LLVM from merging the two into one by a variable.
            let last = (self.across - 1) % self.band + 1;
            let in_last = (index - self.down * (self.across - last)).max(0);
            let in_band = |of: fn(Scalar<i32>, i32) -> Scalar<i32>| match last == self.band {
                true => of(within, last),
                false => first.lt(self.across - last).select(of(within, self.band), of(in_last, last)),
            };
            let (down, across) = (in_band(|place, width| place / width), in_band(|place, width| place % width));
            // The clamp changes nothing, but tells the compiler that the tile lies inside.
            (down, (first + across).clamp(0, self.across - 1))
        };
        let Tiling { m, n, cluster, .. } = self.t;
        let row = (down * cluster[0] + block_in_cluster(0)) * m;
        // TMA stores only tiles that are known not to start before the first row.
        [row.max(0), (across * cluster[1] + block_in_cluster(1)) * n]
    }
}

/// The rows and columns of a cluster's tiles.
fn group(t: Tiling) -> [i32; 2] {
    [t.m * t.cluster[0], t.n * t.cluster[1]]
}
