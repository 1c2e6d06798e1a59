//! Elements as bit fields of words. Narrow elements stay packed until something needs them apart.

use crate::ir::Binary;
use crate::thread::{Builder, Op, Reg};

/// One element: a slot of a word. How wide a slot is follows from the tile's type; the other slots may hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Field {
    pub word: Reg,
    pub slot: u32,
}

impl Field {
    pub fn low(word: Reg) -> Self {
        Self { word, slot: 0 }
    }

    /// The first `count` elements of `bits` each in `words`.
    pub fn all(words: &[Reg], bits: u32, count: usize) -> Vec<Self> {
        words.iter().flat_map(|&word| (0..32 / bits).map(move |slot| Self { word, slot })).take(count).collect()
    }
}

/// The words of 32-bit elements.
pub(super) fn words(fields: &[Field]) -> Vec<Reg> {
    fields.iter().map(|field| field.word).collect()
}

/// Words as 32-bit elements.
pub(super) fn whole(words: impl IntoIterator<Item = Reg>) -> Vec<Field> {
    words.into_iter().map(Field::low).collect()
}

impl Builder {
    /// The element alone, extended with zeros.
    pub(super) fn extract(&mut self, field: Field, bits: u32) -> Reg {
        let low = self.shift(field.word, -((field.slot * bits) as i32));
        self.with(Binary::And, low, u32::MAX >> (32 - bits))
    }

    /// The element alone, extended with its sign.
    pub(super) fn extract_signed(&mut self, field: Field, bits: u32) -> Reg {
        let top = self.with(Binary::Shl, field.word, 32 - (field.slot + 1) * bits);
        self.with(Binary::Shr, top, 32 - bits)
    }

    /// The elements side by side, in as many words as they need. Slots past the last hold anything.
    pub(super) fn pack(&mut self, fields: &[Field], bits: u32) -> Vec<Reg> {
        fields.chunks(32 / bits as usize).map(|fields| self.pack_word(fields, bits)).collect()
    }

    fn pack_word(&mut self, fields: &[Field], bits: u32) -> Reg {
        let first = fields[0];
        if (first.slot..).zip(fields).all(|(slot, field)| *field == Field { slot, ..first }) {
            return self.shift(first.word, -((first.slot * bits) as i32));
        }
        match (bits, fields) {
            (16, [a, b]) => self.pure(Op::Halves([a.slot as u8, b.slot as u8]), &[a.word, b.word]),
            (8, [a, b]) => self.pure(Op::Permute((a.slot | (4 + b.slot) << 4) as u16), &[a.word, b.word]),
            (8, _) if fields.iter().all(|field| field.word == first.word) => {
                let selector = fields.iter().rfold(0, |selector, field| selector << 4 | field.slot as u16);
                self.pure(Op::Permute(selector), &[first.word; 2])
            }
            (8, _) => {
                let halves = [&fields[..2], &fields[2..]].map(|half| self.pack_word(half, bits));
                self.pure(Op::Halves([0, 0]), &halves)
            }
            _ => (0..).zip(fields).fold(self.constant(0), |word, (slot, &field)| {
                let alone = self.extract(field, bits);
                let placed = self.with(Binary::Shl, alone, slot * bits);
                self.integer(Binary::Or, word, placed)
            }),
        }
    }

    /// `(word & mask) | other` in one instruction, which the assembler does not find when two are constants.
    pub(super) fn mask_or(&mut self, word: Reg, mask: u32, other: Reg) -> Reg {
        if self.value_of(other) == Some(0) {
            return self.with(Binary::And, word, mask);
        }
        let mask = self.constant(mask);
        self.pure(Op::Logic(0xea), &[word, mask, other])
    }
}
