//! f32 scales that are all powers of two, as checkpoints with `scale_fmt: ue8m0` store them.

use super::QuantizedMatrix;
use crate::{DType, WeightScheme};

impl QuantizedMatrix {
    /// The same weights with e8m0 as the type of their scales, if that holds every one of them. Blank scales stand for
    /// a checkpoint's, and so count as such.
    #[doc(hidden)]
    pub fn with_e8m0_scales(&self) -> Option<Self> {
        let scheme = WeightScheme { scale_type: DType::E8m0, ..self.scheme };
        let is_power = |&scale: &f32| DType::E8m0.round(scale) == scale;
        let are_powers = |band| self.scales(self.band_rows(band)).is_ok_and(|scales| scales.iter().all(is_power));
        let fits = || self.has_blank_scales() || (0..self.rows().div_ceil(self.band())).all(are_powers);
        (scheme.validate().is_ok() && fits()).then(|| Self { scheme, ..self.clone() })
    }

    /// Whether every scale is 1, as in weights that only stand in until a reload.
    #[doc(hidden)]
    pub fn has_unit_scales(&self) -> bool {
        let are_ones = |band| self.scales(self.band_rows(band)).is_ok_and(|scales| scales.iter().all(|&x| x == 1.0));
        (0..self.rows().div_ceil(self.band())).all(are_ones)
    }

    fn has_blank_scales(&self) -> bool {
        self.parts.iter().map(|part| &part.source.scales).all(|scales| {
            scales.row_stride == 0 && scales.group_stride == 0 && scales.bytes.iter().take(4).all(|&byte| byte == 0)
        })
    }

    /// [`random`](Self::random) weights for a scheme with f32 scales, which are powers of two.
    #[doc(hidden)]
    pub fn random_with_powers_of_two(scheme: WeightScheme, rows: usize, cols: usize, seed: u64) -> crate::Result<Self> {
        Ok(Self::random(WeightScheme { scale_type: DType::E8m0, ..scheme }, rows, cols, seed)?.with_f32_scales())
    }
}
