//! The inner loop of every matrix product. Compilers do not vectorise it reliably, so it has an explicit AVX2 form,
//! which adds in the same order and gives the same bits.

use std::ops::Range;

use crate::lanes::tabulate;

/// Indexed by column, then row.
pub type Sums = [[f32; 16]; 8];

/// Sums `a[plane][16 * w + m] * b[plane][8 * n + w]` over the given `w`, below 8, and the planes.
pub fn product(a: &[[f32; 128]], b: &[[f32; 64]], words: Range<usize>) -> Sums {
    #[cfg(target_arch = "x86_64")]
    if crate::lanes::has_avx2() {
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(a, b, words) };
    }
    portable(a, b, words)
}

fn portable(a: &[[f32; 128]], b: &[[f32; 64]], words: Range<usize>) -> Sums {
    let mut sums = [[0.0; 16]; 8];
    for w in words {
        for (a, b) in a.iter().zip(b) {
            for (n, column) in sums.iter_mut().enumerate() {
                *column = tabulate(|m| a[16 * w + m].mul_add(b[8 * n + w], column[m]));
            }
        }
    }
    sums
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn with_avx2(a: &[[f32; 128]], b: &[[f32; 64]], words: Range<usize>) -> Sums {
    use std::arch::x86_64::*;
    let mut sums = [[_mm256_setzero_ps(); 2]; 8];
    // Eight rows of all columns fit in the vector registers.
    for half in 0..2 {
        let mut columns = [_mm256_setzero_ps(); 8];
        for w in words.start..words.end.min(8) {
            for (a, b) in a.iter().zip(b) {
                // SAFETY: the slice has the eight values that are loaded.
                let rows = unsafe { _mm256_loadu_ps(a[16 * w + 8 * half..][..8].as_ptr()) };
                for (n, column) in columns.iter_mut().enumerate() {
                    *column = _mm256_fmadd_ps(rows, _mm256_set1_ps(b[8 * n + w]), *column);
                }
            }
        }
        sums.iter_mut().zip(columns).for_each(|(sum, column)| sum[half] = column);
    }
    // SAFETY: both types are 128 plain f32 in the same order.
    unsafe { std::mem::transmute::<[[__m256; 2]; 8], Sums>(sums) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_the_same_bits() {
        let a: [[f32; 128]; 2] = std::array::from_fn(|plane| tabulate(|i| ((3 * i + plane) as f32).sin()));
        let b: [[f32; 64]; 2] = std::array::from_fn(|plane| tabulate(|i| ((5 * i + plane) as f32).cos()));
        for words in [0..8, 0..4, 6..8] {
            assert_eq!(product(&a, &b, words.clone()), portable(&a, &b, words));
        }
    }
}
