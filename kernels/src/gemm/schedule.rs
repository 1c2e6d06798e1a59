//! Shares a GEMM's tiles, and the K steps of each, among blocks.
//!
//! | Tiling | Each block takes |
//! |---|---|
//! | plain | one tile |
//! | `split` | one of that many slices of K, of one tile |
//! | `persistent` | a whole tile of every full wave, then an even share of the K steps of the rest (stream-K) |
//! | `persistent` without `stream_k` | a whole tile of every wave |
//!
//! With a `cluster`, all that goes for groups of tiles and for clusters. Each block takes its own tile of the group, so
//! those along M load the same weights, and those along N the same activations. A tile past the edge is all masked.
//! Those along K have slices of one tile. They add them up in their shared memory, and each goes on with one strip.
//!
//! Any other blocks that share a tile store f32 partial sums, and whichever arrives last adds them in the order of K.
//! So no block waits for another, and the bits of the result do not depend on which one that is.

use bittile::lang::*;
use bittile::{Tiling, device_fn};

use super::TileOrder;

/// Batch-invariant slices are multiples of this many columns, so that they do not move with `t.k`.
const INVARIANT_UNIT: i32 = 256;
/// Stream-K gives a block no less than this fraction of a tile: the last one to arrive reads every part by itself.
const MOST_PARTS: i32 = 8;

/// The memory through which blocks add up shared tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scratch {
    /// Rows and columns of the f32 matrix of partial sums. Its earlier contents do not matter.
    pub partials: [usize; 2],
    /// How many counters are used.
    pub counters: usize,
}

/// The work of one kernel launch, as each block sees it.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    order: TileOrder,
    rows: Scalar<i32>,
    w: WeightsSpec,
    t: Tiling,
}

/// One output tile, and the part of K that this block sums for it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Work {
    /// The tile's first row.
    pub row: Scalar<i32>,
    /// Its first column.
    pub col: Scalar<i32>,
    /// How many of its rows hold anything. Only their partial sums are stored.
    pub rows: Scalar<i32>,
    columns: [Scalar<i32>; 2],
    share: Option<Share>,
}

/// How the blocks of one tile find each other. Their slots among the partial sums follow the order of K.
#[derive(Clone, Copy, Debug)]
struct Share {
    counter: Scalar<i32>,
    blocks: Scalar<i32>,
    first_slot: Scalar<i32>,
    slot: Scalar<i32>,
}

impl Schedule {
    /// The schedule of `rows` rows of activations times `w`. Its blocks are those of [`grid`](Self::grid).
    #[track_caller]
    pub fn new(rows: Scalar<i32>, w: WeightsSpec, t: Tiling) -> Self {
        require(!t.has_stream_k() || t.split == 1, "a persistent grid splits K by itself: leave `split` at 1");
        require(t.persistent == 0 || t.split == 1, "a persistent grid takes whole tiles: leave `split` at 1");
        require(t.persistent % t.cluster_size() == 0, "a persistent grid is a whole number of clusters");
        require(t.split % t.cluster[2] == 0, "`split` is a multiple of the cluster's blocks along K");
        if t.batch_invariant {
            let slices = Self::invariant_split(w.n, w.k);
            require([1, t.split].contains(&t.cluster[2]), "a batch-invariant cluster has all slices of K, or one");
            require(!t.has_stream_k(), "stream-K cuts K according to M, so it is not batch-invariant");
            require(t.k <= INVARIANT_UNIT, format_args!("batch-invariant tiles have k of at most {INVARIANT_UNIT}"));
            require([1, slices].contains(&t.split), format_args!("the batch-invariant split here is 1 or {slices}"));
        }
        Self { order: TileOrder::new(rows, w, t), rows, w, t }
    }

    /// The slices of K in which a batch-invariant kernel sums, enough to fill a GPU from a single row of tiles.
    ///
    /// With this `split`, a block takes one of them. With a `split` of 1 it takes all in turn, with the same result.
    pub fn invariant_split(n: u32, k: u32) -> i32 {
        (256 / n.div_ceil(128).max(1)).min(k / (2 * INVARIANT_UNIT as u32)).clamp(1, 8) as i32
    }

    /// Whether several blocks may add up one tile, through partial sums in global memory.
    pub(crate) fn shares_tiles(t: Tiling) -> bool {
        t.split > t.cluster[2] || t.has_stream_k()
    }

    /// What a launch with an output of `rows` x `n` needs, if its blocks share tiles.
    pub fn scratch(rows: usize, n: usize, t: Tiling) -> Option<Scratch> {
        let tiles = |length: usize, side: i32, blocks: i32| {
            length.div_ceil(side as usize).next_multiple_of(blocks.max(1) as usize)
        };
        let (counters, slots_each) = match (t.persistent as usize, t.split as usize) {
            _ if !Self::shares_tiles(t) => return None,
            (0, split) => {
                let strips = t.cluster[2].max(1) as usize;
                (tiles(rows, t.m, t.cluster[0]) * tiles(n, t.n, t.cluster[1]) * strips, split / strips)
            }
            (blocks, _) => (blocks, 2),
        };
        Some(Scratch { partials: [counters * slots_each * t.m as usize, t.n as usize], counters })
    }

    /// The first axis of a grid without clusters. Its second is `t.split`.
    #[track_caller]
    pub fn blocks(&self) -> Scalar<i32> {
        require(self.t.cluster_size() == 1, "with clusters, write `grid = schedule.grid()`");
        self.grid()[0]
    }

    /// The blocks along each axis.
    pub fn grid(&self) -> [Scalar<i32>; 3] {
        let t = self.t;
        let clusters = match persistent_clusters(t) {
            0 => self.order.tiles(),
            clusters if t.has_stream_k() => self.rows.min(1) * clusters,
            clusters => self.order.tiles().min(clusters),
        };
        let [y, z] = if split_axis(t) == 1 { [t.split, 1] } else { [t.cluster[1], t.split] };
        [clusters * t.cluster[0], y.into_tile(), z.into_tile()]
    }

    /// Runs `body` for each piece of this block's work. Without a persistent grid that is one, and there is no loop.
    pub fn for_each(&self, body: impl Fn(Work)) {
        if self.t.has_stream_k() {
            return stream_k(*self, &body);
        }
        if self.t.persistent > 0 {
            return tiles_in_turn(*self, &body);
        }
        let (tile, split) = (cluster_id(0), self.t.split);
        let slice = if split > 1 { block_id(split_axis(self.t)) } else { 0.into_tile() };
        let counter = tile * self.t.cluster_size() + member(self.t);
        let clusters = (split / self.t.cluster[2]).max(1);
        let first_slot = counter * clusters;
        let slot = first_slot + slice / self.t.cluster[2];
        let share = Share { counter, blocks: clusters.into_tile(), first_slot, slot };
        body(self.work(tile, self.slice(slice, split), (clusters > 1).then_some(share)));
    }

    /// Gives `multiply` the columns of K that `work` covers, and returns its sums.
    pub fn sum_over_k<const W: usize>(
        &self,
        work: &Work,
        multiply: impl Fn([Scalar<i32>; 2]) -> [Tile<f32>; W],
    ) -> [Tile<f32>; W] {
        match Self::invariant_split(self.w.n, self.w.k) {
            slices @ 2.. if self.t.batch_invariant && self.t.split == 1 => slices_in_turn(*self, slices, &multiply),
            _ => multiply(work.columns),
        }
    }

    /// Runs `epilogue` on the tile's sums over all of K, in exactly one of the blocks that work on it. The partial sums
    /// lie side by side, so they take `W` times the columns that [`scratch`](Self::scratch) gives.
    #[track_caller]
    pub fn when_complete<const W: usize>(
        &self,
        work: &Work,
        sums: [Tile<f32>; W],
        scratch: Option<(MatrixMut<f32>, Counters)>,
        epilogue: impl Fn([Tile<f32>; W]),
    ) {
        require(self.t.cluster[2] == 1, "with a cluster along K, each block has only a strip: use `Schedule::finish`");
        self.finish(work, sums, scratch, |_, sums| epilogue(sums));
    }

    /// As [`when_complete`](Self::when_complete), for any cluster. `epilogue` runs once for each strip of the tile, and
    /// gets the strip's place with its sums. Without a cluster along K, that is the whole tile.
    #[track_caller]
    pub fn finish<const W: usize>(
        &self,
        work: &Work,
        sums: [Tile<f32>; W],
        scratch: Option<(MatrixMut<f32>, Counters)>,
        epilogue: impl Fn(Work, [Tile<f32>; W]),
    ) {
        let (work, sums) = if self.t.cluster[2] > 1 { self.own_strip(*work, sums) } else { (*work, sums) };
        let epilogue = |sums| epilogue(work, sums);
        let Some(share) = work.share else { return epilogue(sums) };
        let width = W as i32 * self.t.n;
        let fits = scratch.is_some_and(|(partials, _)| partials.width() == width);
        require(fits, format_args!("this tiling needs counters, and partial sums of {width} columns"));
        if let Some((partials, counters)) = scratch {
            share_or_finish(share, sums, &|slot| partials.narrow(slot * self.t.m, work.rows), counters, &epilogue);
        }
    }

    /// The shape of the sums that [`finish`](Self::finish) gives to an epilogue.
    pub(crate) fn strip(t: Tiling) -> [i32; 2] {
        // A thread holds sums of every eighth row, so strips of whole eights need not move between threads.
        let blocks = t.cluster[2].max(1);
        if t.m % 8 == 0 && t.m / 8 % blocks == 0 { [t.m / blocks, t.n] } else { [t.m, t.n / blocks] }
    }

    #[track_caller]
    fn own_strip<const W: usize>(&self, work: Work, sums: [Tile<f32>; W]) -> (Work, [Tile<f32>; W]) {
        let (strip @ [height, width], own) = (Self::strip(self.t), block_in_cluster(2));
        let work = if height < self.t.m {
            Work { row: work.row + own * height, rows: (work.rows - own * height).min(height), ..work }
        } else {
            Work { col: work.col + own * width, ..work }
        };
        // The other ways to add slices start from zero, and so never give -0.
        let from_zero = |sum| if self.t.batch_invariant { Tile::zeros(strip) + sum } else { sum };
        (work, sums.map(|sum| from_zero(cluster_sum(sum, 2, strip))))
    }

    fn work(&self, tile: Scalar<i32>, columns: [Scalar<i32>; 2], share: Option<Share>) -> Work {
        let [row, col] = self.order.corner(tile);
        Work { row, col, rows: (self.rows - row).min(self.t.m), columns, share }
    }

    /// The columns of one of `slices` slices of K, which are as even as whole steps allow.
    fn slice(&self, index: Scalar<i32>, slices: i32) -> [Scalar<i32>; 2] {
        let (k, unit) = (self.w.k as i32, if self.t.batch_invariant { INVARIANT_UNIT } else { self.t.k });
        let units = (k + unit - 1) / unit;
        [index * units / slices * unit, ((index + 1) * units / slices * unit).min(k)]
    }
}

/// A cluster lies across the grid's second axis, which leaves the third for slices of K.
fn split_axis(t: Tiling) -> u32 {
    if t.cluster_size() > 1 { 2 } else { 1 }
}

fn persistent_clusters(t: Tiling) -> i32 {
    t.persistent / t.cluster_size()
}

/// The block's number in its cluster.
fn member(t: Tiling) -> Scalar<i32> {
    (block_in_cluster(2) * t.cluster[1] + block_in_cluster(1)) * t.cluster[0] + block_in_cluster(0)
}

/// A loader goes on to the next tile while the other warps store this one.
#[device_fn]
fn tiles_in_turn(schedule: Schedule, body: &dyn Fn(Work)) {
    let all_of_k = schedule.slice(0.into_tile(), 1);
    for tile in range(cluster_id(0), schedule.order.tiles(), persistent_clusters(schedule.t)) {
        body(schedule.work(tile, all_of_k, None));
    }
}

#[device_fn]
fn stream_k(schedule: Schedule, body: &dyn Fn(Work)) {
    let Schedule { order, w, t, .. } = schedule;
    let (block, clusters) = (cluster_id(0), persistent_clusters(t).max(1));
    let steps = w.k.div_ceil(t.k as u32) as i32;
    let (waves, left_tiles) = (order.tiles() / clusters, order.tiles() % clusters);

    // The steps of the tiles that are left lie end to end. A share is no longer than a tile, so it touches at most two.
    let each = (left_tiles * steps).div_ceil(clusters).max((steps + MOST_PARTS - 1) / MOST_PARTS);
    let (from, to) = (block * each, ((block + 1) * each).min(left_tiles * steps));
    let pieces = from.lt(to).select((to - 1) / steps - from / steps + 1, 0);

    for item in range(0, waves + pieces, 1) {
        let (shared, left) = (item.ge(waves), from / steps + item - waves);
        let origin = left * steps;
        let tile = shared.select(waves * clusters + left, item * clusters + block);
        let first = shared.select(from - origin, 0).clamp(0, steps);
        let end = shared.select(to - origin, steps).clamp(0, steps);

        // Along K either the block or the tile changes from one piece to the next, so their sum names a slot.
        let (first_block, last_block) = (origin / each, (origin + steps - 1) / each);
        let blocks = shared.select(last_block - first_block + 1, 1);
        let [counter, slots] = [1, 2].map(|each| left + member(t) * (each * clusters));
        let share = Share { counter, blocks, first_slot: first_block + slots, slot: block + slots };
        body(schedule.work(tile.max(0), [first * t.k, (end * t.k).min(w.k as i32)], Some(share)));
    }
}

/// The additions of [`sum_in_order`], without leaving the block.
#[device_fn]
fn slices_in_turn<const W: usize>(
    schedule: Schedule,
    slices: i32,
    multiply: &dyn Fn([Scalar<i32>; 2]) -> [Tile<f32>; W],
) -> [Tile<f32>; W] {
    let mut totals = [Tile::zeros([schedule.t.m, schedule.t.n]); W];
    for index in range(0, slices, 1) {
        let sums = multiply(schedule.slice(index, slices));
        totals = std::array::from_fn(|i| totals[i] + sums[i]);
    }
    totals
}

/// Where the partial sum of a slot goes.
type Slots<'a> = &'a dyn Fn(Scalar<i32>) -> MatrixMut<f32>;

#[device_fn]
fn share_or_finish<const W: usize>(
    share: Share,
    sums: [Tile<f32>; W],
    slots: Slots,
    counters: Counters,
    epilogue: &dyn Fn([Tile<f32>; W]),
) {
    if share.blocks.constant().is_some() {
        return finish_if_last(share, sums, slots, counters, epilogue);
    }
    if when(share.blocks.eq(1)) {
        epilogue(sums);
    } else {
        finish_if_last(share, sums, slots, counters, epilogue);
    }
}

#[device_fn]
fn finish_if_last<const W: usize>(
    share: Share,
    sums: [Tile<f32>; W],
    slots: Slots,
    counters: Counters,
    epilogue: &dyn Fn([Tile<f32>; W]),
) {
    let shape = sums[0].shape();
    (0..).zip(sums).for_each(|(i, sum)| slots(share.slot).store([0, i * shape[1]], sum));
    if when(counters.arrive(share.counter, share.blocks)) {
        epilogue(std::array::from_fn(|i| sum_in_order(share, i as i32 * shape[1], shape, slots)));
    }
}

#[device_fn]
fn sum_in_order(share: Share, col: i32, shape: [i32; 2], slots: Slots) -> Tile<f32> {
    let mut total = Tile::zeros(shape);
    // Small tiles are unrolled, so that all their loads are in flight together.
    if let Some(blocks) = share.blocks.constant().filter(|blocks| blocks * shape[0] * shape[1] <= 1 << 14) {
        return (0..blocks).fold(total, |total, i| total + slots(share.first_slot + i).load([0, col], shape));
    }
    for i in range(0, share.blocks, 1).with_plain_loads() {
        total += slots(share.first_slot + i).load([0, col], shape);
    }
    total
}
