//! How one `Dot` is spread over warps and cut into instructions.
//!
//! The hardware computes the transposed product: the right side (weights) is its A operand, 16 columns of N per
//! warp and instruction, and the left side (tokens) its B operand, 8 rows of M at a time. `mma.sync` and `wgmma`
//! then share every register layout.

use super::{Coord, LANE_BITS, Layout, Order, Parts, WARP_LANES, power_of_two_in};
use crate::pins::MmaKind;

/// What one warp's instruction covers of the product: a *block* of rows of M, and a *panel* of columns of N.
pub(crate) const MMA_ROWS: u32 = 8;
pub(crate) const MMA_COLUMNS: u32 = 16;

const M: usize = 0;
const N: usize = 1;
const K: usize = 2;

/// A step along M, N and K.
type Step = [u32; 3];

const NOWHERE: Step = [0; 3];

fn along(axis: usize, distance: u32) -> Step {
    let mut step = NOWHERE;
    step[axis] = distance;
    step
}

/// The lane bases of an A or B fragment, as (row, k), with `per_word` elements in a register.
pub(crate) fn fragment_lanes(per_word: u32) -> [Coord; 5] {
    [[0, per_word], [0, 2 * per_word], [1, 0], [2, 0], [4, 0]]
}

/// The same after each matrix of 8 rows of 16 bytes has been transposed, 16 bits at a time. A register then has half of
/// its elements from each of two rows.
pub(crate) fn transposed_lanes(per_word: u32) -> [Coord; 5] {
    [[2, 0], [4, 0], [0, per_word / 2], [0, per_word], [0, 2 * per_word]]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// Instructions add straight to the accumulator.
    None,
    /// Each run of this many columns of K sums from zero, and is then converted, scaled and added.
    PerRun(u32),
    /// The instruction applies one scale per this many columns.
    InMma(u32),
}

#[derive(Clone, Debug)]
pub(crate) struct MmaPlan {
    pub kind: MmaKind,
    pub scaling: Scaling,
    /// Whether the instruction applies the weights' scales although runs are promoted, for the tokens' alone.
    pub scales_weights: bool,
    /// How each run is cut up, if it is.
    pub parts: Option<Parts>,
    /// The product's M, N and K.
    pub size: [u32; 3],
    /// Warps along M, N and K. Any others repeat the work.
    pub warps: [u32; 3],
    pub warp_bits: u32,
    /// Operand elements in a register.
    pub per_word: u32,
    /// Of M, N and K. Only the layouts have the tiles' own coordinates; all else here counts as the instructions do.
    pub orders: [Order; 3],
    /// Whether its sums take over the registers of an earlier dot's.
    pub is_sequel: bool,
    /// Whether it is among dots of which one's sums are another's operand.
    pub is_linked: bool,
}

impl MmaPlan {
    /// Columns of K per instruction.
    pub fn step(&self) -> u32 {
        8 * self.per_word
    }

    /// The columns that share a scale which the instruction applies, if it applies any.
    pub fn group_in_mma(&self) -> Option<u32> {
        if let Scaling::InMma(group) = self.scaling { Some(group) } else { self.scales_weights.then(|| self.step()) }
    }

    /// Columns of K per warp.
    pub fn depth(&self) -> u32 {
        self.size[K] / self.warps[K]
    }

    /// The first row of each block of 8 tokens of warp 0.
    pub fn token_blocks(&self) -> Vec<u32> {
        (0..self.size[M]).step_by((MMA_ROWS * self.warps[M]) as usize).collect()
    }

    /// The first column of each panel of 16 outputs of warp 0.
    pub fn panels(&self) -> Vec<u32> {
        let of_warps: u32 = self.warp_columns().sum();
        (0..self.size[N]).step_by(MMA_COLUMNS as usize).filter(|column| column & of_warps == 0).collect()
    }

    /// What each bit of a warp's number adds to its columns of N.
    pub fn warp_columns(&self) -> impl Iterator<Item = u32> {
        let column = |bit| if self.kind == MmaKind::Tcgen05 { WARP_LANES[bit as usize] } else { MMA_COLUMNS << bit };
        // A band of tensor memory holds a narrower tile several times over.
        (0..self.warps[N].ilog2()).map(column).map(|column| if column < self.size[N] { column } else { 0 })
    }

    /// A thread's registers for the tokens of one step.
    pub fn token_words(&self) -> u32 {
        2 * self.size[M] / (MMA_ROWS * self.warps[M])
    }

    /// A thread's registers for the weights of one step.
    pub fn weight_words(&self) -> u32 {
        4 * self.size[N] / (MMA_COLUMNS << self.warp_columns().filter(|&column| column > 0).count())
    }

    /// A thread's registers for the accumulator.
    pub fn sum_words(&self) -> u32 {
        self.weight_words() * self.token_words() / 2
    }

    /// The accumulator, M x N: by panel, then by block of tokens, four registers each.
    pub fn sums(&self) -> Layout {
        let blocks = self.token_blocks();
        let corners = self.panels().into_iter().flat_map(|n| blocks.iter().map(move |&m| [m, n]));
        let registers = corners.flat_map(|[m, n]| [[m, n], [m + 1, n], [m, n + 8], [m + 1, n + 8]]).collect();
        let first_k_bit = LANE_BITS as u32 + (self.warps[M] * self.warps[N]).ilog2();
        Layout { partial: (self.warps[K] - 1) << first_k_bit, ..self.layout(Self::sum_lanes(), [M, N], registers) }
    }

    /// The bases of [`sums`](Self::sums).
    pub fn sum_threads(&self) -> Vec<Coord> {
        self.layout(Self::sum_lanes(), [M, N], Vec::new()).threads
    }

    /// The left side, M x K, for the steps that start at `columns`: by step, then by block, two registers each.
    pub fn tokens(&self, columns: &[u32]) -> Layout {
        let blocks = self.token_blocks();
        let corners = columns.iter().flat_map(|&k| blocks.iter().map(move |&m| [m, k]));
        let words = corners.flat_map(|[m, k]| [[m, k], [m, k + 4 * self.per_word]]);
        self.layout(self.operand_lanes(M), [M, K], self.elements(words))
    }

    /// The right side, K x N, for the step that starts at column `k`: by panel, four registers each.
    pub fn weights(&self, k: u32) -> Layout {
        let far = k + 4 * self.per_word;
        let words = self.panels().into_iter().flat_map(|n| [[n, k], [n + 8, k], [n, far], [n + 8, far]]);
        self.layout(self.operand_lanes(N), [N, K], self.elements(words)).map(|[n, k]| [k, n])
    }

    /// Column `k` of an M x K tile, for the rows of this thread's sums: two per block of tokens.
    pub fn per_token(&self, k: u32) -> Layout {
        let registers = self.token_blocks().into_iter().flat_map(|m| [[m, k], [m + 1, k]]).collect();
        self.layout(Self::sum_lanes(), [M, K], registers)
    }

    /// Row `k` of a K x N tile, for the columns of this thread's sums: two per panel.
    pub fn per_output(&self, k: u32) -> Layout {
        self.layout(Self::sum_lanes(), [K, N], self.panels().into_iter().flat_map(|n| [[k, n], [k, n + 8]]).collect())
    }

    /// What a block-scaled MMA at column `k` takes of the M x K and the K x N scales, a word at a time, and how many
    /// blocks or panels the lanes of one word serve: as many as lie in different banks of shared memory.
    pub fn block_scales(&self, k: u32, group: u32) -> [(Layout, u32); 2] {
        let groups = || (k..k + self.step()).step_by(group as usize);
        let (blocks, panels) = (self.token_blocks(), self.panels());
        let per_word = [(blocks.len(), 4 / self.warps[M]), (panels.len(), (8 / self.warps[N]).min(2))];
        let [of_blocks, of_panels] = per_word.map(|(count, most)| power_of_two_in(count as u32).min(most.max(1)));
        let next =
            |axis, side: u32, nth, served| along(axis, if nth < served { nth * side * self.warps[axis] } else { 0 });
        let lanes = |[first, second]: [Step; 2], axis| [first, second, along(axis, 1), along(axis, 2), along(axis, 4)];

        let tokens = blocks.into_iter().step_by(of_blocks as usize).flat_map(|m| groups().map(move |k| [m, k]));
        let outputs = panels.into_iter().step_by(of_panels as usize).flat_map(|n| groups().map(move |k| [k, n]));
        let token_lanes = lanes([1, 2].map(|nth| next(M, MMA_ROWS, nth, of_blocks)), M);
        let output_lanes = lanes([along(N, 8), next(N, MMA_COLUMNS, 1, of_panels)], N);
        [
            (self.layout(token_lanes, [M, K], tokens.collect()), of_blocks),
            (self.layout(output_lanes, [K, N], outputs.collect()), of_panels),
        ]
    }

    fn sum_lanes() -> [Step; 5] {
        [along(M, 2), along(M, 4), along(N, 1), along(N, 2), along(N, 4)]
    }

    fn operand_lanes(&self, axis: usize) -> [Step; 5] {
        fragment_lanes(self.per_word).map(|[row, k]| if row > 0 { along(axis, row) } else { along(K, k) })
    }

    fn elements(&self, words: impl Iterator<Item = Coord>) -> Vec<Coord> {
        words.flat_map(|[row, k]| (k..k + self.per_word).map(move |k| [row, k])).collect()
    }

    /// Warps count along N first, so that the four of a warpgroup cover the 64 rows of a `wgmma`.
    fn layout(&self, lanes: [Step; 5], axes: [usize; 2], registers: Vec<Coord>) -> Layout {
        let spread =
            |(axis, first): (usize, u32)| (0..self.warps[axis].ilog2()).map(move |bit| along(axis, first << bit));
        let others = [(M, MMA_ROWS), (K, self.depth())].into_iter().flat_map(spread);
        let warps = self.warp_columns().map(|column| along(N, column)).chain(others);
        let steps = lanes.into_iter().chain(warps.chain(std::iter::repeat(NOWHERE)).take(self.warp_bits as usize));
        let layout = Layout { registers, threads: steps.map(|step| axes.map(|axis| step[axis])).collect(), partial: 0 };
        layout.map(|place| [0, 1].map(|side| self.orders[axes[side]].of(place[side])))
    }
}
