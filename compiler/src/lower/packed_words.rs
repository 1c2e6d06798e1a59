//! Gives lanes the packed words of their elements where a warp has only some columns of a unit, or wants them transposed.
//!
//! A run of 32 words is a matrix of 8 rows of N by 16 bytes, and both halves of a word are filled alike. So a transposed
//! `ldmatrix` gives words that the same table decodes, to the transposed fragment.
//!
//! All warps run the same code, but their columns may lie in different words and bits. Then each moves its own bits to
//! where the others have theirs.

use std::collections::BTreeSet;

use bittile_formats::{PackedLayout, Piece, Placement, Register};
use rustc_hash::FxHashMap;

use super::Lowerer;
use super::decode::Source;
use crate::error::Result;
use crate::ir::{Binary, Value};
use crate::layout::{Coord, LANE_BITS, Layout, SharedLayout, fragment_lanes, power_of_two_in, transposed_lanes};
use crate::thread::Reg;

const PANEL: u32 = PackedLayout::PANEL;
const UNIT: u32 = PackedLayout::UNIT;
/// A run of words, seen as 16-bit elements, has this many rows and columns.
const SIDE: u32 = 8;

/// One element's register of the table, with the words that its pieces count.
pub(super) struct Found {
    words: Vec<Reg>,
    register: Register,
    slot: u32,
}

impl Found {
    pub fn source(&self) -> Source<'_> {
        Source { words: &self.words, register: &self.register, slot: self.slot }
    }
}

/// Whether the lanes of `layout`, which is for a tile of packed weights, hold transposed fragments.
pub(super) fn is_transposed(layout: &Layout) -> bool {
    layout.threads[0][0] > 0
}

/// The words of a piece, as how far each kind of warp's lies after the first of them.
type Distances = Vec<u32>;

impl Lowerer<'_> {
    /// `packed` is a staged load.
    pub(super) fn find_words(&mut self, table: &Placement, packed: Value, layout: &Layout) -> Result<Vec<Found>> {
        let (per_word, is_transposed) = (table.slots(), is_transposed(layout));
        let index = |[n, k]: Coord| 2 * (k % UNIT / (4 * per_word)) + n % PANEL / 8;
        let warps = (LANE_BITS..).zip(&layout.threads[LANE_BITS..]).map(|(bit, &basis)| (bit, index(basis)));
        let (bits, steps): (Vec<usize>, Vec<u32>) = warps.filter(|&(_, step)| step > 0).unzip();
        // Each element's register in each kind of warp, counted by those bits.
        let kinds = |at: Coord| -> Vec<&Register> {
            let all = steps
                .iter()
                .fold(vec![index(at)], |all, step| [all.clone(), all.iter().map(|i| i + step).collect()].concat());
            all.into_iter().map(|index| &table.registers[index as usize]).collect()
        };
        let width = self.kernel.shape(packed)[1] / 32;
        let first_run = |[n, k]: Coord| k / UNIT * width + n / PANEL * table.bits;
        let place = |at: Coord, pieces: &[Piece]| {
            let first = pieces.iter().map(|piece| piece.word).min().unwrap_or(0);
            (Distances::from_iter(pieces.iter().map(|piece| piece.word - first)), first_run(at) + first)
        };

        let mut wanted: Vec<(Distances, Vec<u32>)> = Vec::new();
        for &at in &layout.registers {
            for (distances, run) in pieces_of(&kinds(at)).iter().map(|pieces| place(at, pieces)) {
                match wanted.iter_mut().find(|(known, _)| *known == distances) {
                    Some((_, runs)) => runs.extend((!runs.contains(&run)).then_some(run)),
                    None => wanted.push((distances, vec![run])),
                }
            }
        }
        let lanes = if is_transposed { transposed_lanes(2) } else { fragment_lanes(2) };
        let warps = layout.threads[LANE_BITS..].iter().map(|&basis| [SIDE * first_run(basis), 0]);
        let threads: Vec<Coord> = lanes.into_iter().chain(warps).collect();
        let halves = SharedLayout { shape: [self.kernel.shape(packed)[0] * width * SIDE, SIDE], bits: 16, swizzle: 0 };
        // Warps may differ in which slots of a half they take.
        let slots = layout.map(|[_, k]| [0, k % (per_word / 2) * table.slot]);
        let slots = self.thread_offset(&slots, 1);
        let mut loaded = FxHashMap::default();
        let of_warps = layout.threads[LANE_BITS..].iter().fold(width / table.bits, |bits, [n, _]| bits | (n / PANEL));
        for (distances, mut runs) in wanted {
            // The next steps want the same runs of the next panels, which fill the instruction.
            let panels = power_of_two_in(of_warps).min((4 / runs.len() as u32).next_power_of_two());
            if is_transposed {
                let first = |run: u32| run - run % width / table.bits % panels * table.bits;
                let all = runs.iter().flat_map(|&run| (0..panels).map(move |panel| first(run) + panel * table.bits));
                runs = BTreeSet::from_iter(all).into_iter().collect();
            }
            let second = if is_transposed { [1, 0] } else { [0, 1] };
            let registers = runs.iter().flat_map(|run| [[SIDE * run, 0], [SIDE * run + second[0], second[1]]]);
            let of_runs = Layout { registers: registers.collect(), threads: threads.clone(), partial: 0 };
            let further = self.by_warp(&bits, distances.iter().map(|words| 128 * words));
            for (run, pair) in runs.into_iter().zip(self.staged_at(packed, &halves, &of_runs, further)?.chunks(2)) {
                loaded.insert((distances.clone(), run), self.b.integer(Binary::ShrUnsigned, pair[0].word, slots));
            }
        }

        let found = |&at @ [n, k]: &Coord| {
            let kinds = kinds(at);
            let words = pieces_of(&kinds).iter().map(|pieces| loaded[&place(at, pieces)]).collect();
            let (words, register) = self.alike_in_all_warps(&bits, &kinds, words);
            Found { words, register, slot: k % per_word + if is_transposed { n % 2 * per_word / 2 } else { 0 } }
        };
        Ok(layout.registers.iter().map(found).collect())
    }

    /// One register that stands for all `kinds`, and its words. `words` has one for each of their pieces.
    fn alike_in_all_warps(&mut self, bits: &[usize], kinds: &[&Register], words: Vec<Reg>) -> (Vec<Reg>, Register) {
        let renumbered = |register: &Register| Register {
            pieces: (0..).zip(&register.pieces).map(|(word, &piece)| Piece { word, ..piece }).collect(),
            offset: register.offset,
        };
        if kinds.iter().all(|register| register.pieces.len() == 1) {
            let start = |register: &Register| register.offset as i32 - register.pieces[0].shift;
            let lowest = kinds.iter().min_by_key(|register| start(register)).expect("there is a kind of warp");
            let distance = self.by_warp(bits, kinds.iter().map(|register| (start(register) - start(lowest)) as u32));
            return (vec![self.b.integer(Binary::ShrUnsigned, words[0], distance)], renumbered(lowest));
        }
        let first = renumbered(kinds[0]);
        if kinds.iter().all(|register| renumbered(register) == first) {
            return (words, first);
        }
        let (pieces, mut shifted) = (pieces_of(kinds), Vec::new());
        for (pieces, word) in pieces.iter().zip(words) {
            let [left, right] =
                [1, -1].map(|sign| self.by_warp(bits, pieces.iter().map(|piece| (sign * piece.shift).max(0) as u32)));
            let word = self.b.integer(Binary::Shl, word, left);
            shifted.push(self.b.integer(Binary::ShrUnsigned, word, right));
        }
        let in_place = |(word, mask): (u32, u32)| Piece { word, shift: 0, mask };
        if pieces.iter().all(|pieces| pieces.iter().all(|piece| piece.mask == pieces[0].mask)) {
            let pieces = (0..).zip(pieces.iter().map(|pieces| pieces[0].mask)).map(in_place).collect();
            return (shifted, Register { pieces, offset: 0 });
        }
        let mut joined = self.b.constant(0);
        for (pieces, word) in pieces.iter().zip(shifted) {
            let mask = self.by_warp(bits, pieces.iter().map(|piece| piece.mask));
            let own = self.b.integer(Binary::And, word, mask);
            joined = self.b.integer(Binary::Or, joined, own);
        }
        let mask = pieces.iter().fold(0, |mask, pieces| mask | pieces[0].mask);
        (vec![joined], Register { pieces: vec![in_place((0, mask))], offset: 0 })
    }

    /// The one of `values` that these `bits` of the thread's number count up to.
    fn by_warp(&mut self, bits: &[usize], values: impl Iterator<Item = u32>) -> Reg {
        let mut values: Vec<Reg> = values.map(|value| self.b.constant(value)).collect();
        for &bit in bits {
            let is_clear = self.is_first_along(1 << bit);
            values = values.chunks(2).map(|pair| self.b.select(is_clear, pair[0], pair[1])).collect();
        }
        values[0]
    }
}

/// The first piece of each of `kinds`, then the second, and so on, moved to an offset of 0. Empty ones fill the gaps.
fn pieces_of(kinds: &[&Register]) -> Vec<Vec<Piece>> {
    let piece = |register: &Register, nth: usize| match register.pieces.get(nth) {
        Some(&Piece { word, shift, mask }) => {
            Piece { word, shift: shift - register.offset as i32, mask: mask >> register.offset }
        }
        None => Piece { mask: 0, ..kinds.iter().find_map(|other| other.pieces.get(nth)).copied().expect("one has it") },
    };
    let most = kinds.iter().map(|register| register.pieces.len()).max().unwrap_or(0);
    (0..most).map(|nth| kinds.iter().map(|register| piece(register, nth)).collect()).collect()
}
