//! Transposes matrices of 8 x 16 bytes within a warp, in its registers.

use super::pull::Held;
use super::{Field, Lowerer};
use crate::layout::{Coord, LANE_BITS, Layout, fragment_lanes, transposed_lanes};
use crate::thread::Op;

/// The version of PTX that has `movmatrix`.
const FIRST_PTX: u32 = 78;

impl Lowerer<'_> {
    /// The elements of `to`, if it differs from `from` only by that.
    pub(super) fn transposed_in_warps(&mut self, from: &Held, to: &Layout, bits: u32) -> Option<Vec<Field>> {
        let (per_word, own) = (32 / bits, &from.layout);
        let fits = bits <= 16
            && self.kernel.target.architecture().ptx >= FIRST_PTX
            && own.partial == to.partial
            && own.threads[LANE_BITS..] == to.threads[LANE_BITS..]
            && own.threads[..LANE_BITS] == fragment_lanes(per_word)
            && to.threads[..LANE_BITS] == transposed_lanes(per_word);
        let word_of =
            |&[row, col]: &Coord| Vec::from_iter((0..per_word).map(|i| [row & !1, col / per_word * per_word + i]));
        let words: Vec<Vec<Coord>> = to.registers.iter().filter(|_| fits).map(word_of).collect();
        if !fits || !words.iter().all(|word| from.has(word)) {
            return None;
        }
        let element = |(word, &[row, col]): (&Vec<Coord>, &Coord)| {
            let packed = self.b.pack(&from.at(word), bits);
            Field { word: self.b.pure(Op::TransposeMatrix, &packed), slot: row % 2 * per_word / 2 + col % per_word }
        };
        Some(words.iter().zip(&to.registers).map(element).collect())
    }
}
