//! Codebook indices to 16-bit operands. The table is held as planes of bytes, and `prmt` looks four indices up at once.
//! A shuffle would take one each, and compete with the loads from shared memory.

use bittile_formats::{Codebook, DType};

use super::decode::Source;
use crate::ir::Binary;
use crate::thread::{Builder, Op, Reg};

/// In f16, 1024 plus a byte has this above that byte.
const RAISED: u32 = 0x6400_6400;

/// What picks four bytes of a plane.
#[derive(Clone, Copy)]
struct Selectors {
    /// The index within a half of the table.
    within: Reg,
    /// Which half.
    half: Reg,
}

impl Builder {
    /// The register of `source`, with each entry rounded to `operand`.
    pub(super) fn looked_up(&mut self, table: Codebook, operand: DType, source: &Source) -> Reg {
        // A register takes the same nibble of both halves of a word, so two neighbours lie in the same two bytes.
        let piece = source.register.pieces[0];
        let (pair, which) = (piece.shift / -8, (piece.shift / -4 % 2) as u16);
        let selectors = self.selectors(source.words[piece.word as usize], pair);
        let values = table.values();
        let is_byte = |value: &f32| value.fract() == 0.0 && (-128.0..128.0).contains(value);
        if operand == DType::F16 && values.iter().all(is_byte) {
            let (bytes, raised) =
                (self.plane(values.map(|value| (value + 128.0) as u8), selectors), self.constant(RAISED));
            let (sum, base) = (self.pure(Op::Permute(0x5250 + 0x0101 * which), &[bytes, raised]), RAISED + 0x0080_0080);
            let base = self.constant(base);
            return self.arithmetic(Binary::Sub, operand, sum, base);
        }
        let planes = [0, 8].map(|low| self.plane(values.map(|value| (operand.encode(value) >> low) as u8), selectors));
        self.pure(Op::Permute(0x6240 + 0x1111 * which), &planes)
    }

    /// For the four indices in bytes `pair` and `pair + 2` of `word`.
    fn selectors(&mut self, word: Reg, pair: i32) -> Selectors {
        let indices = self.pure(Op::Permute(0x3120), &[word, word]);
        let (within, tops) = (self.with(Binary::And, indices, 0x7777_7777), self.shift(indices, -1));
        let in_place = self.constant(0x3210_3210);
        let half = self.mask_or(tops, 0x4444_4444, in_place);
        Selectors { within: self.shift(within, -16 * pair), half: self.shift(half, -16 * pair) }
    }

    fn plane(&mut self, bytes: [u8; 16], Selectors { within, half }: Selectors) -> Reg {
        let words: Vec<Reg> = bytes.as_chunks().0.iter().map(|&four| self.constant(u32::from_le_bytes(four))).collect();
        let [low, high] = [0, 2].map(|first| self.pure(Op::PermuteBy, &[words[first], words[first + 1], within]));
        self.pure(Op::PermuteBy, &[low, high, half])
    }
}
