//! Rotations that are applied at run time, to a layer's input or output.
//!
//! A Hadamard matrix of thousands of rows is larger than the weights that it serves, so it is kept as the Kronecker
//! product that it was built from.

use std::fmt;
use std::sync::Arc;

use rayon::prelude::*;

use crate::error::ensure;
use crate::{Error, Result, in_pool};

/// Up to this size a matrix is multiplied whole. It is also the largest outer factor.
const SMALL: usize = 512;
/// The sides of an inner factor. The least fills a tensor-core instruction.
const INNERS: [usize; 4] = [16, 32, 64, 128];

/// A square matrix R by which each block of [`size`](Self::size) consecutive columns is multiplied: `x · R`. It need
/// not be orthogonal. Cloning is cheap.
#[derive(Clone, PartialEq)]
pub struct Rotation(Arc<RotationParts>);

/// `x · R` is `x` moved to `places`, times `before`, times `outer ⊗ inner`, times `after` and `scale`, and moved back.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq)]
pub struct RotationParts {
    /// The side of `outer` and of `inner`.
    pub sides: [usize; 2],
    /// Row-major, of 1 and -1. Without factors, it is the single value 1.
    pub outer: Vec<f32>,
    /// Row-major, with magnitudes under 2. With factors, it is of 1 and -1.
    pub inner: Vec<f32>,
    pub scale: f32,
    /// Signs, which only go with factors.
    pub before: Option<Vec<f32>>,
    pub after: Option<Vec<f32>>,
    /// The column of `x` at each place, which only goes with factors.
    pub places: Option<Vec<i32>>,
}

impl Rotation {
    /// The largest size. A matrix that is no Hadamard matrix may have a quarter of it.
    pub const MAX_SIZE: usize = SMALL * INNERS[3];

    /// Sylvester's Hadamard matrix divided by the root of `size`, which is a power of two.
    pub fn hadamard(size: usize) -> Result<Self> {
        ensure!(size.is_power_of_two(), "Sylvester's Hadamard matrices have a power of two of rows, not {size}");
        Self::from_fn(size, (size as f64).sqrt().recip(), &sylvester)
    }

    /// The row-major matrix `values`, of `size` x `size`.
    pub fn from_matrix(size: usize, values: &[f32]) -> Result<Self> {
        ensure!(size.checked_mul(size) == Some(values.len()), "{} values are not {size} x {size}", values.len());
        Self::from_fn(size, 1.0, &|row, col| values[row * size + col])
    }

    /// The matrix with `entry` times `scale` at each row and column.
    pub(crate) fn from_fn(size: usize, scale: f64, entry: &Entries) -> Result<Self> {
        ensure!(size > 0, "a rotation has at least one row");
        expect_at_most(size, Self::MAX_SIZE)?;
        let mut inners = INNERS.to_vec();
        inners.retain(|&inner| size > SMALL && size.is_multiple_of(inner) && size / inner <= SMALL);
        // The inner factor meets f32 values, which take three products.
        inners.sort_by_key(|&inner| size / inner + 3 * inner);
        let parts = inners.into_iter().find_map(|inner| factored(size, inner, entry));
        let parts = parts.map_or_else(|| whole(size, entry), Ok)?;
        let scale = (scale * f64::from(parts.scale)) as f32;
        Ok(Self::from_parts(RotationParts { scale, ..parts }))
    }

    #[doc(hidden)]
    pub fn from_parts(parts: RotationParts) -> Self {
        Self(Arc::new(parts))
    }

    #[doc(hidden)]
    pub fn parts(&self) -> &RotationParts {
        &self.0
    }

    /// How many columns are rotated together.
    pub fn size(&self) -> usize {
        self.0.sides[0] * self.0.sides[1]
    }

    /// One row of R.
    pub(crate) fn row(&self, row: usize) -> Vec<f32> {
        let unit: Vec<f64> = (0..self.size()).map(|col| f64::from(col == row)).collect();
        self.apply_to_block(&unit).into_iter().map(|value| value as f32).collect()
    }

    /// R, row-major.
    pub fn to_matrix(&self) -> Vec<f32> {
        in_pool(|| (0..self.size()).into_par_iter().flat_map_iter(|row| self.row(row)).collect())
    }

    /// The transpose of R.
    #[must_use]
    pub fn transposed(&self) -> Self {
        let RotationParts { sides, outer, inner, before, after, .. } = self.parts();
        let flip = |matrix: &[f32], side: usize| tabulate(side, |row, col| matrix[col * side + row]);
        Self::from_parts(RotationParts {
            outer: flip(outer, sides[0]),
            inner: flip(inner, sides[1]),
            before: after.clone(),
            after: before.clone(),
            places: self.0.places.clone(),
            ..*self.0
        })
    }

    /// The matrix that has `R[order[i]][order[j]]` in row i and column j.
    pub fn permuted(&self, order: &[usize]) -> Result<Self> {
        let size = self.size();
        let mut columns = vec![-1; size];
        (0..).zip(order).filter(|(_, at)| **at < size).for_each(|(column, &at)| columns[at] = column);
        ensure!(order.len() == size && !columns.contains(&-1), "the order is no permutation of {size} rows");
        let mut parts = self.parts().clone();
        if parts.sides[0] == 1 {
            parts.inner = tabulate(size, |row, col| self.0.inner[order[row] * size + order[col]]);
        } else if let Some(places) = &mut parts.places {
            places.iter_mut().for_each(|place| *place = columns[*place as usize]);
        } else {
            parts.places = Some(columns);
        }
        Ok(Self::from_parts(parts))
    }

    /// This rotation and then `next`, as one matrix.
    pub(crate) fn then(&self, next: &Self) -> Result<Self> {
        let size = (1..).map(|blocks| blocks * self.size()).find(|size| size.is_multiple_of(next.size()));
        let size = size.expect("the product of the sizes is a multiple of both");
        expect_at_most(size, Self::MAX_SIZE / 4)?;
        let row = |row: usize| {
            let unit: Vec<f64> = (0..size).map(|col| f64::from(col == row)).collect();
            next.apply(&self.apply(&unit)).into_iter().map(|value| value as f32)
        };
        Self::from_matrix(size, &in_pool(|| (0..size).into_par_iter().flat_map_iter(row).collect::<Vec<_>>()))
    }

    /// Whole blocks of `x`, rotated in f64.
    pub(crate) fn apply(&self, x: &[f64]) -> Vec<f64> {
        in_pool(|| x.par_chunks(self.size()).flat_map_iter(|block| self.apply_to_block(block)).collect())
    }

    fn apply_to_block(&self, x: &[f64]) -> Vec<f64> {
        let RotationParts { sides: [_, width], outer, inner, scale, before, after, places } = self.parts();
        let place = |at: usize| places.as_ref().map_or(at, |places| places[at] as usize);
        let sign = |signs: &Option<Vec<f32>>, at: usize| signs.as_ref().map_or(1.0, |signs| f64::from(signs[at]));
        let mut rotated = vec![0.0; x.len()];
        for (segment, mixes) in outer.chunks(x.len() / width).enumerate() {
            let mut product = vec![0.0; *width];
            for (at, row) in (segment * width..).zip(inner.chunks(*width)) {
                add_multiple(&mut product, x[place(at)] * sign(before, at), row);
            }
            if product.iter().any(|&value| value != 0.0) {
                rotated.chunks_mut(*width).zip(mixes).for_each(|(sums, &mix)| add_multiple(sums, mix.into(), &product));
            }
        }
        let mut y = vec![0.0; x.len()];
        (0..x.len()).for_each(|at| y[place(at)] = rotated[at] * sign(after, at) * f64::from(*scale));
        y
    }

    /// All that it is made of in one run, for the weight checker.
    pub(crate) fn flattened(&self) -> Vec<f32> {
        let RotationParts { sides: _, outer, inner, scale, before, after, places } = self.parts();
        let signs = before.iter().chain(after).flatten();
        let places = places.iter().flatten().map(|&place| place as f32);
        [scale].into_iter().chain(outer).chain(inner).chain(signs).copied().chain(places).collect()
    }
}

impl fmt::Debug for Rotation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rotation({})", self.size())
    }
}

/// Gives the entry at a row and a column.
type Entries<'a> = dyn Fn(usize, usize) -> f32 + Sync + 'a;

fn expect_at_most(size: usize, limit: usize) -> Result<()> {
    if size > limit {
        return Err(Error::Limit(format!("a rotation of {size} columns is past the limit of {limit}")));
    }
    Ok(())
}

fn sylvester(row: usize, col: usize) -> f32 {
    if (row & col).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
}

fn tabulate(side: usize, entry: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..side * side).map(|at| entry(at / side, at % side)).collect()
}

fn add_multiple<T: Copy + Into<f64>>(sums: &mut [f64], factor: f64, values: &[T]) {
    if factor != 0.0 {
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += factor * value.into());
    }
}

/// The parts, if the matrix is some matrix of signs ⊗ Sylvester's of side `inner`, but for signs of rows and columns.
fn factored(size: usize, inner: usize, entry: &Entries) -> Option<RotationParts> {
    let scale = Some(entry(0, 0).abs()).filter(|scale| scale.is_normal())?;
    let sign = |row, col| entry(row, col).signum();
    let before: Vec<f32> = (0..size).map(|row| sign(row, 0) * sign(row - row % inner, 0)).collect();
    let after: Vec<f32> = (0..size).map(|col| sign(0, col) * sign(0, col - col % inner)).collect();
    let side = size / inner;
    let outer = tabulate(side, |row, col| sign(row * inner, col * inner));
    let inner_factor = tabulate(inner, sylvester);
    let matches = |row: usize| {
        let (mixes, within) = (&outer[row / inner * side..][..side], &inner_factor[row % inner * inner..][..inner]);
        let expected = mixes.iter().flat_map(|mix| within.iter().map(move |value| mix * value));
        expected
            .zip(&after)
            .enumerate()
            .all(|(col, (value, after))| entry(row, col) == scale * before[row] * value * after)
    };
    in_pool(|| (0..size).into_par_iter().all(matches)).then_some(())?;
    let [before, after] = [before, after].map(|signs| signs.contains(&-1.0).then_some(signs));
    Some(RotationParts { sides: [side, inner], outer, inner: inner_factor, scale, before, after, places: None })
}

/// The matrix as it is, scaled so that 16-bit terms can hold its entries.
fn whole(size: usize, entry: &Entries) -> Result<RotationParts> {
    expect_at_most(size, Rotation::MAX_SIZE / 4)?;
    let mut inner = tabulate(size, entry);
    ensure!(inner.iter().all(|value| value.is_finite()), "a rotation's matrix has a value that is not finite");
    let largest = inner.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    let is_signs = inner.iter().all(|value| value.abs() == largest);
    let power_of_two = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits());
    let scale = if is_signs { largest } else { power_of_two };
    inner.iter_mut().for_each(|value| *value /= scale);
    Ok(RotationParts { sides: [1, size], outer: vec![1.0], inner, scale, before: None, after: None, places: None })
}
