//! Replaces a live layer's weights at their old addresses, and reads them back.

use std::sync::{MutexGuard, PoisonError};

use bittile::{Result, Stream, Tensor};
use bittile_formats::check::Snapshot;
use bittile_formats::{DType, HostTensor, Layer, QuantizedMatrix, Regularized, StaticInput};

use super::Linear;
use crate::input::stored_values;
use crate::live::{Live, entries_of, scrambled_input};
use crate::repack::{Destination, Origin};
use crate::{CheckpointTensors, invalid};

impl Linear {
    /// Takes the weights, bias and input scales of `layer`, after the stream's earlier work, and waits for it.
    ///
    /// No device address changes, so prepared kernels and captured graphs stay valid. The scheme and the shape must
    /// be the same. A layer that is refused leaves the old one as it was.
    pub fn reload(&self, stream: &Stream, layer: &Layer) -> Result<()> {
        let arranged = self.arranged_like_this(layer)?;
        let mut origin = self.origin();
        // This is the last step that can refuse, and it does so before it writes.
        self.weights.reload(stream, std::slice::from_ref(&self.in_own_scale_type(&arranged.matrix)?))?;
        if let Some(map) = &self.columns {
            let identity =
                || (0..map.cols() as i32).map(|col| if col < layer.weights.cols() as i32 { col } else { -1 });
            let columns = arranged.columns.clone().unwrap_or_else(|| identity().collect());
            map.upload(stream, HostTensor::from_i32(&map.shape(), &columns)?.bytes())?;
        }
        upload(stream, self.bias.as_ref(), layer.bias.as_deref().unwrap_or_default())?;
        upload(stream, self.stored.as_ref(), &stored_values(&layer.input))?;
        *origin = Origin::new(&layer.weights, &arranged);
        Ok(())
    }

    /// As [`reload`](Self::reload), for tensors that are already on the device. Kernels check and pack them there.
    ///
    /// Each column stays in its group: new act-order indices have to come through [`reload`](Self::reload).
    pub fn reload_from_device(&self, stream: &Stream, tensors: &CheckpointTensors) -> Result<()> {
        let (plan, columns, bias) = (self.plan.arithmetic(), self.columns.as_ref(), self.bias.as_ref());
        if let Some(input) = &tensors.input {
            input.validate(&plan.scheme.input.ok_or_else(|| invalid("this layer does not quantize its input"))?)?;
        }
        let destination = Destination { plan, weights: &self.weights, expert: 0, columns, bias };
        destination.repack(stream, &mut self.origin(), tensors)?;
        tensors.input.iter().try_for_each(|input| upload(stream, self.stored.as_ref(), &stored_values(input)))
    }

    /// The layer as the kernels see it, unpacked from the device. Its weights have the values that were loaded,
    /// though their scales may be repeated or in a wider type.
    pub fn read_back(&self, stream: &Stream) -> Result<Layer> {
        let origin = self.origin();
        let mut weights = self.weights.read_back(stream, 0, &origin.globals)?;
        if let Some(map) = &self.columns {
            let columns = HostTensor::new(DType::I32, &map.shape(), map.to_bytes(stream)?)?.to_i32()?;
            weights = weights.restore_columns(&columns)?;
        }
        let mut layer = self.read_all_but_weights(stream)?;
        (layer.scheme.weights, layer.weights) = (weights.scheme(), weights);
        Ok(layer)
    }

    fn without_values(&self) -> Result<Layer> {
        let (scheme, [n, k]) = (self.plan.arithmetic().scheme, self.plan.shape());
        let mut layer = Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?)?;
        (layer.name, layer.bias) = (self.name.clone(), self.bias.as_ref().map(|_| vec![0.0; n]));
        Ok(layer)
    }

    fn read_all_but_weights(&self, stream: &Stream) -> Result<Layer> {
        let mut layer = self.without_values()?;
        layer.bias = self.bias.as_ref().map(|bias| bias.to_f32(stream)).transpose()?;
        if let Some(stored) = &self.stored {
            let stored = stored.to_f32(stream)?;
            layer.input = StaticInput { scale: stored[0], zero: stored[1] as i32, global: stored[2] };
        }
        Ok(layer)
    }

    /// Holding it also keeps two reloads, or a reload and a reading, from interleaving.
    fn origin(&self) -> MutexGuard<'_, Origin> {
        self.origin.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn arranged_like_this(&self, layer: &Layer) -> Result<Regularized> {
        layer.validate()?;
        let (plan, [n, k]) = (self.plan.arithmetic(), self.plan.shape());
        let (rows, cols) = (layer.weights.rows(), layer.weights.cols());
        let refuse = |what: String| Err(invalid(format!("cannot reload in place: {what}")));
        // The types of the input and the output are the caller's choice, and no part of the weights.
        if (layer.scheme.weights, layer.scheme.input) != (plan.scheme.weights, plan.scheme.input) {
            return refuse(format!("the layer is {}, but the new one is {}", plan.scheme, layer.scheme));
        }
        if [rows, cols] != [n, k] {
            return refuse(format!("the layer is {n} x {k}, but the new one is {rows} x {cols}"));
        }
        if layer.bias.is_some() != self.bias.is_some() {
            return refuse(format!(
                "the new layer has {} bias, unlike the old",
                if self.bias.is_some() { "no" } else { "a" }
            ));
        }
        let arranged = plan.arrange(std::slice::from_ref(&layer.weights))?.remove(0);
        if arranged.columns.is_some() && self.columns.is_none() {
            return refuse("the new weights reorder their columns (act-order), and the old ones did not".into());
        }
        let group = |matrix: &QuantizedMatrix| matrix.scheme().granularity.cols();
        let own = self.weights.spec();
        if (arranged.matrix.cols(), group(&arranged.matrix)) != (own.k as usize, own.layout.groups.map(|g| g.size)) {
            return refuse("the new weights' groups are cut differently, and do not fit the old packing".into());
        }
        Ok(arranged)
    }

    /// Scales that were widened for the old weights stay wide. The other way round there is no room.
    fn in_own_scale_type(&self, matrix: &QuantizedMatrix) -> Result<QuantizedMatrix> {
        match self.weights.spec().layout.groups.map(|groups| groups.dtype) {
            Some(DType::F32) => Ok(matrix.with_f32_scales()),
            Some(own) if own != matrix.scheme().scale_type => Err(invalid(format!(
                "cannot reload in place: a new scale times the largest code overflows {own}; load the layer anew"
            ))),
            _ => Ok(matrix.clone()),
        }
    }
}

impl Live for &Linear {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn outline(&self) -> Result<Snapshot> {
        Ok(entries_of(&self.without_values()?))
    }

    fn read(&self, stream: &Stream, with_weights: bool) -> Result<Snapshot> {
        Ok(entries_of(&if with_weights { self.read_back(stream) } else { self.read_all_but_weights(stream) }?))
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        let (spec, mut rng, _origin) = (self.weights.spec(), fastrand::Rng::with_seed(seed), self.origin());
        if chosen("weight") {
            self.weights
                .reload(stream, &[QuantizedMatrix::random(self.packed, spec.n as usize, spec.k as usize, seed)?])?;
        }
        if chosen("bias") {
            upload(stream, self.bias.as_ref(), &(0..spec.n).map(|_| rng.f32() - 0.5).collect::<Vec<_>>())?;
        }
        let Some(scheme) = self.plan.arithmetic().scheme.input else { return Ok(()) };
        let input = scrambled_input(scheme, self.read_all_but_weights(stream)?.input, chosen, &mut rng);
        upload(stream, self.stored.as_ref(), &stored_values(&input))
    }
}

fn upload(stream: &Stream, row: Option<&Tensor>, values: &[f32]) -> Result<()> {
    row.map_or(Ok(()), |row| row.upload(stream, HostTensor::from_f32(DType::F32, &row.shape(), values)?.bytes()))
}
