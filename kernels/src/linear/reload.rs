//! Replaces a live layer's weights at their old addresses, reads them back, and shows them to the weight checker.

use bittile::{Result, Stream};
use bittile_formats::Layer;
use bittile_formats::check::Snapshot;

use super::Linear;
use crate::weights::Stack;
use crate::weights::live::{Live, entries_of};
use crate::{CheckpointTensors, LiveLayers};

impl Linear {
    /// Takes the weights, bias and input scales of `layer`, after the stream's earlier work, and waits for it.
    ///
    /// No device address changes, so prepared kernels and captured graphs stay valid. The scheme and the shape must
    /// be the same. A layer that is refused leaves the old one as it was.
    pub fn reload(&self, stream: &Stream, layer: &Layer) -> Result<()> {
        self.stack.reload(stream, 0, &self.stack.accept(layer)?)
    }

    /// As [`reload`](Self::reload), for tensors that are already on the device. Kernels check and pack them there.
    ///
    /// Each column stays in its group: new act-order indices have to come through [`reload`](Self::reload).
    pub fn reload_from_device(&self, stream: &Stream, tensors: &CheckpointTensors) -> Result<()> {
        self.stack.reload_from_device(stream, 0, tensors)
    }

    /// The layer as the kernels see it, unpacked from the device. Its weights have the values that were loaded,
    /// though their scales may be repeated or in a wider type.
    pub fn read_back(&self, stream: &Stream) -> Result<Layer> {
        self.stack.read(stream, 0, true)
    }
}

/// One layer of a stack.
struct Projection<'a>(&'a Stack, usize);

impl Live for Projection<'_> {
    fn name(&self) -> String {
        self.0.names[self.1].clone()
    }

    fn outline(&self) -> Result<Snapshot> {
        Ok(entries_of(&self.0.outline(self.1)?))
    }

    fn read(&self, stream: &Stream, with_weights: bool) -> Result<Snapshot> {
        Ok(entries_of(&self.0.read(stream, self.1, with_weights)?))
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        self.0.scramble(stream, self.1, chosen, seed)
    }
}

impl<'a> LiveLayers<'a> {
    /// Adds a layer. Its name must be its own.
    pub fn add(&mut self, linear: &'a Linear) -> Result<()> {
        self.add_stack(&linear.stack)
    }

    pub(crate) fn add_stack(&mut self, stack: &'a Stack) -> Result<()> {
        (0..stack.names.len()).try_for_each(|expert| self.push(Box::new(Projection(stack, expert))))
    }
}
