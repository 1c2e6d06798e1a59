//! 32 rows of an operand, decoded to f32, and the inner loop over two of them. Like that of `mma.sync`, it has an
//! explicit AVX2 form that gives the same bits.

use crate::exec::operands::decode;
use crate::lanes::{Lanes, tabulate};
use crate::program::Element;

pub type Floats = [f32; 32];

#[derive(Clone, Default)]
pub struct Slab {
    /// By k. Decoding may write a few more.
    pub values: Vec<Floats>,
    /// The rows that have an uninitialised bit.
    pub spoiled: u32,
}

impl Slab {
    /// Takes `count` words of each row.
    pub fn load(&mut self, element: Element, count: usize, words: impl Fn(usize) -> Lanes) {
        let per_word = 32 / element.bits() as usize;
        self.values.resize(count * per_word + 8, [0.0; 32]);
        for index in 0..count {
            let planes = self.values[index * per_word..].first_chunk_mut().expect("eight more were made room for");
            decode(planes, &words(index), element);
        }
    }
}

/// The products of every row of `a` with rows `2 * pair` and `2 * pair + 1` of `b`.
#[inline(always)]
pub fn product(a: &[Floats], b: &[Floats], pair: usize) -> [Floats; 2] {
    #[cfg(target_arch = "x86_64")]
    if crate::lanes::has_avx2() {
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(a, b, pair) };
    }
    portable(a, b, pair)
}

fn portable(a: &[Floats], b: &[Floats], pair: usize) -> [Floats; 2] {
    let mut sums = [[0.0; 32]; 2];
    for (a, b) in a.iter().zip(b) {
        for (sum, &b) in sums.iter_mut().zip(&b.as_chunks::<2>().0[pair]) {
            *sum = tabulate(|lane| a[lane].mul_add(b, sum[lane]));
        }
    }
    sums
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline]
fn with_avx2(a: &[Floats], b: &[Floats], pair: usize) -> [Floats; 2] {
    use std::arch::x86_64::*;
    let mut sums = [[_mm256_setzero_ps(); 4]; 2];
    for (a, b) in a.iter().zip(b) {
        // SAFETY: both types are 32 plain f32 in the same order.
        let rows = unsafe { std::mem::transmute::<Floats, [__m256; 4]>(*a) };
        let [even, odd] = b.as_chunks::<2>().0[pair];
        for part in 0..4 {
            sums[0][part] = _mm256_fmadd_ps(rows[part], _mm256_set1_ps(even), sums[0][part]);
            sums[1][part] = _mm256_fmadd_ps(rows[part], _mm256_set1_ps(odd), sums[1][part]);
        }
    }
    // SAFETY: as above.
    unsafe { std::mem::transmute::<[[__m256; 4]; 2], [Floats; 2]>(sums) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_the_same_bits() {
        let a: [Floats; 16] = std::array::from_fn(|k| tabulate(|i| ((3 * i + k) as f32).sin()));
        let b: [Floats; 16] = std::array::from_fn(|k| tabulate(|i| ((5 * i + k) as f32).cos()));
        for pair in [0, 7, 15] {
            assert_eq!(product(&a, &b, pair), portable(&a, &b, pair));
        }
    }
}
