//! Turns packed arrays back into a matrix, so that weights read from a device can be compared by value.

use rayon::prelude::*;

use super::shuffle::{PANEL, Shuffle, UNIT};
use super::{PackedLayout, paired};
use crate::error::ensure;
use crate::matrix::Source;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::{DType, GlobalScale, Granularity, HostTensor, QuantizedMatrix, Result, WeightScheme, in_pool};

impl PackedLayout {
    /// The `n` × `k` matrix that `arrays` hold: the inverse of [`PackedLayout::pack`]. Arrays that the layout lacks
    /// are empty.
    ///
    /// A device holds only the reciprocal of a global scale that divides. Pass the packed matrix's
    /// [`QuantizedMatrix::global_scales`] as `globals` (or nothing), and each row whose multiplier is still that
    /// reciprocal gets its divisor back, so that it dequantizes to the same bits as before.
    #[doc(hidden)]
    pub fn unpack(&self, n: usize, k: usize, arrays: [&[u8]; 4], globals: &[GlobalScale]) -> Result<QuantizedMatrix> {
        self.check()?;
        QuantizedMatrix::check_shape(n, k)?;
        let shapes = self.arrays(n, k);
        for (index, (bytes, shape)) in arrays.iter().zip(shapes).enumerate() {
            let expected = shape.map_or(0, |shape| shape.bytes());
            ensure!(bytes.len() == expected, "packed array {index} has {} bytes, not {expected}", bytes.len());
        }
        let [codes, group_scales, zeros, row_scales] = arrays;
        let bits = self.code.bits();
        let group_count = self.groups.map_or(1, |groups| k.div_ceil(groups.size as usize));
        let mut row_scales: Vec<f32> =
            row_scales.as_chunks().0.iter().take(n).map(|x| f32::from_le_bytes(*x)).collect();

        let unsigned = |bytes: Vec<u8>, len| StoredCodes::in_rows(bytes.into(), bits, Packing::Unsigned, Along::K, len);
        let codes = unsigned(self.unpack_codes(n, k, codes), k.next_multiple_of(UNIT));
        if let Some(groups) = self.groups.filter(|_| self.is_compound()) {
            return self.unpack_compound([n, k], groups, codes, [group_scales, zeros]);
        }

        let (granularity, scales, globals) = match self.groups {
            Some(groups) => {
                let column = if groups.per_panel { |row| row / PANEL } else { paired };
                let mut scales = by_row(group_scales, groups.dtype.bytes_for(1), n, group_count, column);
                if self.folded {
                    super::folded::unfold_scales(&mut scales, &std::mem::take(&mut row_scales));
                }
                let scales = StoredScales::row_major(scales.into(), groups.dtype, group_count);
                (Granularity::Group(groups.size), scales, restore_divisors(&row_scales, globals))
            }
            None => {
                let scales = if self.row_scales { row_scales } else { vec![1.0; n] };
                let scales = HostTensor::from_f32(DType::F32, &[n], &scales)?.shared_bytes();
                (Granularity::Channel, StoredScales::row_major(scales, DType::F32, 1), Vec::new())
            }
        };
        ensure!(
            zeros.iter().all(|&zero| u32::from(zero) >> bits == 0),
            "a packed zero point does not fit in {bits} bits"
        );
        let zeros = self.zero_points.then(|| unsigned(by_row(zeros, 1, n, group_count, paired), group_count));
        let scheme = WeightScheme {
            zero_point: self.zero_points,
            global_scale: !globals.is_empty(),
            ..WeightScheme::new(self.code, granularity, scales.dtype)
        };
        QuantizedMatrix::new(scheme, [n, k], Source { codes, scales, zeros, globals }, None)
    }

    /// One code per byte, in rows padded to whole units.
    fn unpack_codes(&self, n: usize, k: usize, packed: &[u8]) -> Vec<u8> {
        let shuffle = Shuffle::new(&self.placement());
        let (panels, stride, unit_bytes) = (n.div_ceil(PANEL), k.next_multiple_of(UNIT), shuffle.unit_bytes());
        let mut codes = vec![0; panels * PANEL * stride];
        in_pool(|| {
            codes.par_chunks_mut(PANEL * stride).enumerate().for_each(|(panel, codes)| {
                for unit in 0..stride / UNIT {
                    let packed = &packed[(unit * panels + panel) * unit_bytes..][..unit_bytes];
                    shuffle.unpack(packed, &mut codes[unit * UNIT..], stride);
                }
            })
        });
        codes
    }
}

/// A `[groups][column(row)]` array as `[rows][groups]`.
pub(super) fn by_row(array: &[u8], element: usize, rows: usize, groups: usize, column: fn(usize) -> usize) -> Vec<u8> {
    let of_row =
        |row| array.chunks(array.len() / groups).flat_map(move |group| &group[column(row) * element..][..element]);
    (0..rows).flat_map(of_row).copied().collect()
}

fn restore_divisors(multipliers: &[f32], known: &[GlobalScale]) -> Vec<GlobalScale> {
    let restore = |(row, &multiplier): (usize, &f32)| {
        let same = known.get(row).filter(|known| known.multiplier() == multiplier);
        same.copied().unwrap_or(GlobalScale::Multiply(multiplier))
    };
    multipliers.iter().enumerate().map(restore).collect()
}
