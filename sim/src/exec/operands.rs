//! The operands of a 16 x 8 product, decoded to f32.

use std::ops::Range;

use super::product::{Sums, product};
use crate::lanes::{tabulate, vectorized};
use crate::number::*;
use crate::program::Element;

/// Word `w` of row `m` is at `16 * w + m`.
pub type RowWords = [u32; 128];

/// Word `w` of column `n` is at `8 * n + w`.
pub type ColumnWords = [u32; 64];

/// Decoded operands: plane `j` holds element `j` of every word.
pub struct Operands {
    a: [[f32; 128]; 8],
    b: [[f32; 64]; 8],
    a_words: RowWords,
}

impl Default for Operands {
    fn default() -> Self {
        Operands { a: [[0.0; 128]; 8], b: [[0.0; 64]; 8], a_words: [0; 128] }
    }
}

#[inline(always)]
fn fill_planes<const N: usize>(planes: &mut [[f32; N]; 8], words: &[u32; N], bits: u32, value: impl Fn(u32) -> f32) {
    for (plane, shift) in planes.iter_mut().zip((0..32).step_by(bits as usize)) {
        for (slot, word) in plane.iter_mut().zip(words) {
            *slot = value(word >> shift);
        }
    }
}

pub fn decode<const N: usize>(planes: &mut [[f32; N]; 8], words: &[u32; N], element: Element) {
    let (bits, unused) = (element.bits(), 32 - element.bits());
    vectorized(
        #[inline(always)]
        || match element {
            Element::Float { format: F16, .. } => fill_planes(planes, words, 16, Binary16::widen),
            Element::Float { format: BF16, .. } => fill_planes(planes, words, 16, Brain16::widen),
            Element::Float { format: TF32, .. } => {
                fill_planes(planes, words, 32, |code| f32::from_bits(code >> 13 << 13))
            }
            Element::Float { format, shift, .. } => fill_planes(
                planes,
                words,
                bits,
                #[inline(always)]
                |code| format.decode_small(code >> shift),
            ),
            Element::Integer { signed: true, .. } => {
                fill_planes(planes, words, bits, |code| ((code << unused) as i32 >> unused) as f32)
            }
            Element::Integer { .. } => {
                fill_planes(planes, words, bits, |code| (code << unused >> unused) as i32 as f32)
            }
        },
    );
}

impl Operands {
    pub fn load_rows(&mut self, words: &RowWords, element: Element) {
        match element.bits() {
            1 => self.a_words = *words,
            _ => decode(&mut self.a, words, element),
        }
    }

    /// The products of the loaded rows and these columns, over a range of their words.
    pub fn multiply(&mut self, columns: &ColumnWords, element: Element, words: Range<usize>, xor: bool) -> Sums {
        if element.bits() == 1 {
            let ones = |a: u32, b: u32| if xor { a ^ b } else { a & b }.count_ones();
            let sum = |n, m| words.clone().map(|w| ones(self.a_words[16 * w + m], columns[8 * n + w])).sum::<u32>();
            return tabulate(|n| tabulate(|m| sum(n, m) as f32));
        }
        decode(&mut self.b, columns, element);
        let planes = 32 / element.bits() as usize;
        product(&self.a[..planes], &self.b[..planes], words)
    }
}
