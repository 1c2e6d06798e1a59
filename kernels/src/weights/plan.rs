//! How a stack of layers is packed, which needs no device.

use bittile::lang::WeightsSpec;
use bittile::tune::PlanRecord;
use bittile::{DeviceInfo, DeviceWeights, Refusal, Result};
use bittile_formats::{Layer, QuantizedMatrix, Regularized, WeightScheme};

use super::TransformPlan;
use crate::{InputPlan, Plan};

/// How layers of one scheme and shape are packed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StackPlan {
    pub plan: Plan,
    pub weights: WeightsSpec,
    /// K, as the caller sees it.
    pub inputs: usize,
    /// Whether each expert has a map of columns.
    pub reorders: bool,
    /// Only a linear layer has any.
    pub transforms: TransformPlan,
    pub(super) bias: bool,
    /// The scheme of the weights as they are packed, with their regular groups.
    pub(super) packed: WeightScheme,
    /// Whether the rows of each panel share their group scales.
    panels_share_scales: bool,
}

/// What layers must share to be stacked.
pub(crate) fn kind_of(layer: &Layer) -> impl PartialEq + use<> {
    (layer.scheme, layer.weights.rows(), layer.weights.cols(), layer.bias.is_some())
}

impl StackPlan {
    /// The plan, and each layer as it will be packed. `layers` are at least one, all of one [kind](kind_of).
    pub fn new(gpu: &DeviceInfo, layers: &[&Layer], batch_invariant: bool) -> Result<(Self, Vec<Regularized>)> {
        layers.iter().try_for_each(|layer| layer.expect_untransformed("a mixture of experts"))?;
        let (first, inputs) = (layers[0], layers[0].weights.cols());
        let plan = Plan::for_layer(first.scheme, gpu, [first.weights.rows(), inputs])?;
        if batch_invariant && plan.input.as_ref().is_some_and(InputPlan::needs_extremes) {
            return Err(Refusal::BatchDependentScale.into());
        }
        let mut arranged = plan.arrange(&layers.iter().map(|layer| layer.weights.clone()).collect::<Vec<_>>())?;
        let mut weights = DeviceWeights::spec_of(&matrices(&arranged), plan.operand)?;
        weights.layout.nibbles = plan.nibbles;
        let (reorders, packed) = (arranged[0].columns.is_some(), arranged[0].matrix.scheme());
        let transforms = TransformPlan::default();
        let (bias, panels_share_scales) =
            (first.bias.is_some(), weights.layout.groups.is_some_and(|own| own.per_panel));
        let for_any_values = Self { plan, weights, inputs, reorders, transforms, bias, packed, panels_share_scales };
        Ok((for_any_values.with_scales_placed().by_values(&mut arranged), arranged))
    }

    /// A tile's block scales for `tcgen05` are stored for each row: a byte for each panel would be too few for TMA.
    pub(super) fn with_scales_placed(mut self) -> Self {
        let Plan { target, operand, .. } = self.plan;
        let takes_bytes = target.architecture().tensor_memory && operand.is_float() && operand.bits() <= 8;
        if let Some(groups) = &mut self.weights.layout.groups {
            groups.per_panel = self.panels_share_scales && !(takes_bytes && groups.dtype.bits() == 8);
        }
        self
    }

    pub fn outputs(&self) -> usize {
        self.weights.n as usize
    }

    /// N and K of one expert.
    pub fn shape(&self) -> [usize; 2] {
        [self.outputs(), self.inputs]
    }

    pub fn has_bias(&self) -> bool {
        self.bias
    }

    /// What a bundle keeps of it.
    pub fn record(&self) -> PlanRecord {
        self.plan.record(self.shape())
    }

    /// Whether a kernel has to come before the GEMM.
    pub fn stages_input(&self) -> bool {
        self.reorders || self.plan.input.is_some()
    }
}

pub(super) fn matrices(arranged: &[Regularized]) -> Vec<QuantizedMatrix> {
    arranged.iter().map(|regular| regular.matrix.clone()).collect()
}
