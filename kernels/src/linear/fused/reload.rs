//! Replaces a live fused layer's weights at their old addresses, reads them back, and shows them to the weight checker.

use bittile::{Result, Stream};
use bittile_formats::{FusedLayer, RmsNorm};

use super::FusedLinear;
use super::plan::share_input;
use crate::{CheckpointTensors, LiveLayers, invalid};

impl FusedLinear {
    /// Takes the projections and the norm of `fused`, as [`Linear::reload`](crate::Linear::reload) does. It must have
    /// the same parts. A layer that is refused leaves the old one as it was.
    pub fn reload(&self, stream: &Stream, fused: &FusedLayer) -> Result<()> {
        fused.validate()?;
        let plan = &self.plan;
        let differences = [
            (fused.layers().count() != self.stacks.len(), "number of projections"),
            (fused.gating.as_ref().map(|own| own.activation) != plan.up.map(|up| up.activation), "activation"),
            (fused.norm.is_some() != plan.norm, "use of a norm"),
            (fused.residual != plan.residual, "residual"),
        ];
        if let Some((_, what)) = differences.into_iter().find(|&(differs, _)| differs) {
            return Err(invalid(format!("cannot reload in place: the new layer differs in its {what}")));
        }
        let accepted = self.stacks.iter().zip(fused.layers()).map(|(stack, layer)| stack.accept(layer));
        let accepted: Vec<_> = accepted.collect::<Result<_>>()?;
        self.expect_shared_input(|| share_input([0, 1].map(|at| (accepted[at].layer, &accepted[at].arranged))))?;

        self.stacks.iter().zip(&accepted).try_for_each(|(stack, layer)| stack.reload(stream, 0, layer))?;
        fused.norm.iter().try_for_each(|norm| self.reload_norm(stream, norm))
    }

    /// Takes only a new norm, which [`reload_from_device`](Self::reload_from_device) leaves as it is.
    pub fn reload_norm(&self, stream: &Stream, norm: &RmsNorm) -> Result<()> {
        self.norm.as_ref().ok_or_else(|| invalid("the layer has no norm to reload"))?.reload(stream, norm)
    }

    /// As [`Linear::reload_from_device`](crate::Linear::reload_from_device), with the tensors of each projection in the
    /// order gate, up, down. If one is refused, those before it have been replaced.
    pub fn reload_from_device(&self, stream: &Stream, tensors: &[CheckpointTensors]) -> Result<()> {
        let (given, wanted) = (tensors.len(), self.stacks.len());
        if given != wanted {
            return Err(invalid(format!("the layer has {wanted} projections, but there are tensors for {given}")));
        }
        self.expect_shared_input(|| tensors[0].input == tensors[1].input)?;
        self.stacks.iter().zip(tensors).try_for_each(|(stack, tensors)| stack.reload_from_device(stream, 0, tensors))
    }

    fn expect_shared_input(&self, is_shared: impl FnOnce() -> bool) -> Result<()> {
        if self.plan.up.is_none_or(|up| up.apart) || is_shared() {
            return Ok(());
        }
        Err(invalid(
            "cannot reload in place: the new gate and up differ in input scales or in act-order, and the old ones did \
             not; load the layer anew",
        ))
    }

    /// The layer as the kernels see it, unpacked from the device.
    pub fn read_back(&self, stream: &Stream) -> Result<FusedLayer> {
        let read = |index: usize| self.stacks[index].read(stream, 0, true);
        let mut fused = match (self.plan.up, self.stacks.len()) {
            (None, _) => FusedLayer::new(read(0)?),
            (Some(up), 2) => FusedLayer::gated(read(0)?, read(1)?, up.activation),
            (Some(up), _) => FusedLayer::mlp(read(0)?, read(1)?, read(2)?, up.activation),
        }?;
        fused.norm = self.norm.as_ref().map(|norm| norm.read_back(stream)).transpose()?;
        Ok(fused.with_residual(self.plan.residual)?)
    }
}

impl<'a> LiveLayers<'a> {
    /// Adds the projections and the norm of a fused layer. Their names must be their own.
    pub fn add_fused(&mut self, fused: &'a FusedLinear) -> Result<()> {
        fused.stacks.iter().try_for_each(|stack| self.add_stack(stack))?;
        fused.norm.iter().try_for_each(|norm| self.push(Box::new(norm)))
    }
}
