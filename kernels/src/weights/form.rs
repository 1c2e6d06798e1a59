//! The part of a stack's plan that its GPU and its values decided, which saved weights therefore have to name.

use bittile::Result;
use bittile_formats::{DType, PackedLayout, QuantizedMatrix, Rotation, WeightScheme};
use serde::{Deserialize, Serialize};

use super::{StackPlan, TransformPlan};
use crate::device::rotate::term_type;
use crate::invalid;

/// Sees, and may change, what a layer has planned before it gets memory: each quantized stack, and for each pair of
/// gate and up whether they take their inputs apart.
pub(crate) type Adjust<'a> = &'a mut dyn FnMut(Vec<&mut StackPlan>, Vec<&mut bool>) -> Result<()>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StackForm {
    layout: PackedLayout,
    /// The packed columns.
    k: u32,
    packed: WeightScheme,
    reorders: bool,
    /// Factors and rotations, with the type in which the GPU multiplies by a rotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    transforms: Option<(TransformPlan, DType)>,
}

impl StackPlan {
    pub fn form(&self) -> StackForm {
        let transforms = (self.transforms != TransformPlan::default()).then(|| (self.transforms, self.terms()));
        StackForm {
            layout: self.weights.layout,
            k: self.weights.k,
            packed: self.packed,
            reorders: self.reorders,
            transforms,
        }
    }

    /// Gives the plan of placeholders a saved form. Says whether this GPU's kernels take it; it can be read back anyway.
    pub fn take_form(&mut self, form: &StackForm) -> Result<bool> {
        let StackForm { layout, k, packed, reorders, transforms } = *form;
        if !self.could_have(form) {
            return Err(invalid(format!("the packing is damaged: {} weights do not pack so", self.plan.scheme)));
        }
        let scale_types = [Some(*self), self.other_form()].map(|own| own.map(|own| own.packed.scale_type));
        let runs = (layout.operand, layout.nibbles) == (self.plan.operand, self.plan.nibbles)
            && (!layout.folded || self.plan.packs_by_values)
            && layout.groups.is_none_or(|groups| groups.size >= self.plan.smallest_group())
            && (scale_types.contains(&Some(packed.scale_type)) || packed.scale_type == DType::F32 && self.may_widen())
            && transforms.is_none_or(|(_, terms)| terms == self.terms());
        (self.weights.layout, self.weights.k, self.packed, self.reorders) = (layout, k, packed, reorders);
        self.transforms = transforms.map(|(plan, _)| plan).unwrap_or_default();
        Ok(runs)
    }

    /// Takes the form that holds any scales, where the placeholders' own might not.
    pub fn unfold(&mut self) {
        if let Some(general) = self.other_form().filter(|_| self.weights.layout.folded) {
            *self = general;
        }
    }

    fn may_widen(&self) -> bool {
        self.plan.largest_scale().is_some()
    }

    fn terms(&self) -> DType {
        term_type(self.plan.target)
    }

    fn could_have(&self, &StackForm { layout, k, packed, reorders, transforms }: &StackForm) -> bool {
        let parts = |own: PackedLayout| (own.code, own.zero_points, own.offsets, own.groups.is_some());
        let rotations = transforms.into_iter().flat_map(|(plan, _)| plan.rotations).flatten();
        let mut sizes = rotations.map(|rotation| rotation.sides[0] as usize * rotation.sides[1] as usize);
        parts(layout) == parts(self.weights.layout)
            && layout.check().is_ok()
            && packed.validate().is_ok()
            && layout.groups.is_none_or(|groups| groups.size >= 16 && groups.size.is_power_of_two())
            && (self.inputs..=if reorders { QuantizedMatrix::MAX_EXTENT } else { self.inputs }).contains(&(k as usize))
            && sizes.all(|size| (1..=Rotation::MAX_SIZE).contains(&size))
    }
}
