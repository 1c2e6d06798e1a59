//! Forms that only weights with certain scales can take. A load picks one where that changes no weight of the stack.
//!
//! | Scales | Form | Gain |
//! |---|---|---|
//! | MXFP4's, within 2^26 of each other in each row | Folded into the decoded fp8 | The sums need no scale for each 32 columns |
//! | f32, all powers of two | Stored as e8m0 | A block-scaled MMA can take them |
//!
//! Prepared kernels and captured graphs rely on the form, so a reload refuses weights that it does not hold.

use bittile::Result;
use bittile_formats::{DType, PackedLayout, QuantizedMatrix, Regularized};

use super::StackPlan;
use crate::invalid;

impl StackPlan {
    /// The plan of the same layers in the form that their values allow. `arranged` then holds them as they are packed.
    pub(super) fn by_values(self, arranged: &mut [Regularized]) -> Self {
        let Some(special) = self.other_form() else { return self };
        if special.weights.layout.folded {
            return if arranged.iter().all(|own| PackedLayout::can_fold(&own.matrix)) { special } else { self };
        }
        let narrowed: Option<Vec<_>> = arranged.iter().map(|own| own.matrix.with_e8m0_scales()).collect();
        // Dummy weights say nothing of those that will replace them.
        let is_dummy = || arranged.iter().all(|own| own.matrix.has_unit_scales());
        let Some(narrowed) = narrowed.filter(|_| !is_dummy()) else { return self };
        arranged.iter_mut().zip(narrowed).for_each(|(own, matrix)| own.matrix = matrix);
        special
    }

    /// The plan that layers of this scheme and shape get if their scales are of the other kind.
    pub fn other_form(mut self) -> Option<Self> {
        if !self.plan.packs_by_values {
            return None;
        }
        let layout = &mut self.weights.layout;
        if self.plan.scheme.weights.scale_type == DType::F32 {
            self.packed.scale_type = if self.packed.scale_type == DType::F32 { DType::E8m0 } else { DType::F32 };
            layout.groups.as_mut()?.dtype = self.packed.scale_type;
        } else if layout.folded {
            *layout = layout.unfolded();
        } else {
            *layout = layout.folding().filter(|_| !self.reorders)?;
        }
        Some(self.with_scales_placed())
    }

    /// Whether f32 scales are stored as e8m0.
    pub(super) fn narrows_scales(&self) -> bool {
        (self.plan.scheme.weights.scale_type, self.packed.scale_type) == (DType::F32, DType::E8m0)
    }

    /// `matrix` with the scale type that is stored, where that is narrower than the scheme's.
    pub(super) fn narrowed(&self, matrix: QuantizedMatrix) -> Result<QuantizedMatrix> {
        if self.narrows_scales() { matrix.with_e8m0_scales().ok_or_else(no_powers_of_two) } else { Ok(matrix) }
    }
}

pub(super) fn no_powers_of_two() -> bittile::Error {
    invalid("the layer was packed for scales that are powers of two, and the new ones are not; load it anew")
}
