//! One entry of the weight checker, read as a run of values whatever its storage.

use std::ops::Range;

use rayon::prelude::*;

use crate::{Code, HostTensor, QuantizedMatrix, Result, in_pool};

/// One named thing to check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Entry {
    /// A weight with its scales and zero points.
    Quantized(QuantizedMatrix),
    /// Any other tensor.
    Plain(HostTensor),
}

impl Entry {
    /// The shape of the values. A scalar counts as one value in a row, since formats disagree on its rank.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Entry::Quantized(matrix) => vec![matrix.rows(), matrix.cols()],
            Entry::Plain(tensor) if tensor.len() == 1 => vec![1],
            Entry::Plain(tensor) => tensor.shape().to_vec(),
        }
    }

    /// Random finite values that fit wherever this entry did: the same type, shape and groups. Plain floats are
    /// positive, so that a scale stays a valid one, and plain integers are small.
    pub fn scrambled(&self, seed: u64) -> Result<Entry> {
        match self {
            Entry::Quantized(matrix) => matrix.scrambled(seed).map(Entry::Quantized),
            Entry::Plain(tensor) => {
                let (mut rng, dtype) = (fastrand::Rng::with_seed(seed), tensor.dtype());
                let values = (0..tensor.len()).map(|_| dtype.encode(0.5 + 5.0 * rng.f32()));
                HostTensor::from_bits(dtype, tensor.shape(), values).map(Entry::Plain)
            }
        }
    }

    /// Maps the entry's elements in pieces, on all cores. The pieces depend only on the shape, and are whole rows of a
    /// matrix.
    pub(super) fn map_pieces<T: Send>(&self, map: impl Fn(Range<usize>) -> Result<T> + Sync) -> Result<Vec<T>> {
        const PIECE: usize = 1 << 17;
        let shape = self.shape();
        let len: usize = shape.iter().product();
        let step = match shape[..] {
            [_, cols] if cols > 0 => (PIECE / cols).max(1) * cols,
            _ => PIECE,
        };
        in_pool(|| {
            (0..len.div_ceil(step))
                .into_par_iter()
                .map(|piece| map(piece * step..len.min((piece + 1) * step)))
                .collect()
        })
    }

    /// The exact values of a piece.
    pub(super) fn values(&self, piece: Range<usize>) -> Result<Vec<f64>> {
        match self {
            Entry::Quantized(matrix) => Ok(widen(matrix.dequantize_rows(rows(matrix, piece))?)),
            Entry::Plain(tensor) => Ok(piece.map(|index| tensor.value_at(index)).collect()),
        }
    }

    /// The quantization step at each element of a piece: 0 for a plain tensor.
    pub(super) fn steps(&self, piece: Range<usize>) -> Result<Vec<f64>> {
        let Entry::Quantized(matrix) = self else { return Ok(vec![0.0; piece.len()]) };
        let spacing = spacings(matrix.scheme().code);
        Ok(widen(
            matrix.map_weights(rows(matrix, piece), |code, group| spacing[usize::from(code)] * group.scale.abs())?,
        ))
    }
}

fn rows(matrix: &QuantizedMatrix, piece: Range<usize>) -> Range<usize> {
    piece.start / matrix.cols()..piece.end / matrix.cols()
}

fn widen(values: Vec<f32>) -> Vec<f64> {
    values.into_iter().map(f64::from).collect()
}

/// For each code, the larger of the gaps to the neighbouring values.
fn spacings(code: Code) -> [f32; 256] {
    let values: [f32; 256] = std::array::from_fn(|index| code.value(index as u8));
    let mut sorted: Vec<f32> = values.into_iter().filter(|value| value.is_finite()).collect();
    sorted.sort_by(f32::total_cmp);
    sorted.dedup();
    values.map(|value| {
        let at = sorted.partition_point(|&other| other < value);
        let near = &sorted[at.saturating_sub(1)..sorted.len().min(at + 2)];
        near.windows(2).fold(0.0, |gap, pair| (pair[1] - pair[0]).max(gap))
    })
}
