//! Replaces a layer of a stack at its old addresses, and reads it back.

use std::sync::{MutexGuard, PoisonError};

use bittile::{Result, Stream, Tensor};
use bittile_formats::{DType, HostTensor, Layer, QuantizedMatrix, Regularized, StaticInput};

use super::live::scrambled_input;
use super::repack::{Destination, Origin};
use super::{Stack, StackPlan, TransformPlan};
use crate::input::stored_values;
use crate::{CheckpointTensors, invalid};

/// A layer that has passed every check for one stack.
pub(crate) struct Accepted<'a> {
    pub layer: &'a Layer,
    pub arranged: Regularized,
}

impl Stack {
    /// Makes every refusal that a reload of `layer` could meet.
    pub fn accept<'a>(&self, layer: &'a Layer) -> Result<Accepted<'a>> {
        self.arrange(layer).map(|arranged| Accepted { layer, arranged }).map_err(|error| {
            let name = if layer.name.is_empty() { "the layer" } else { &layer.name };
            invalid(format!("cannot reload {name} in place: {error}"))
        })
    }

    fn arrange(&self, layer: &Layer) -> Result<Regularized> {
        layer.validate()?;
        let StackPlan { plan, weights: spec, inputs, reorders, transforms, bias, packed, .. } = self.plan;
        let (old, new) = ([self.plan.outputs(), inputs], [layer.weights.rows(), layer.weights.cols()]);
        if (layer.scheme.weights, layer.scheme.input) != (plan.scheme.weights, plan.scheme.input) {
            return Err(invalid(format!("the layer is {}, but the new one is {}", plan.scheme, layer.scheme)));
        }
        if new != old {
            return Err(invalid(format!(
                "the layer is {} x {}, but the new one is {} x {}",
                old[0], old[1], new[0], new[1]
            )));
        }
        if layer.bias.is_some() != bias {
            return Err(invalid(format!(
                "the new layer has {} bias, unlike the old one",
                if bias { "no" } else { "a" }
            )));
        }
        if TransformPlan::new(layer, plan.scheme.dtype, plan.target) != transforms {
            return Err(invalid(
                "the new layer's rotations or input factors are of another size or kind; load it anew",
            ));
        }
        let widened = packed.scale_type.bits() > layer.scheme.weights.scale_type.bits();
        let matrix =
            if widened { layer.weights.with_f32_scales() } else { self.plan.narrowed(layer.weights.clone())? };
        let alone = plan.arrange(std::slice::from_ref(&matrix))?.remove(0);
        if !widened && alone.matrix.scheme().scale_type != packed.scale_type {
            let own = packed.scale_type;
            return Err(invalid(format!("a new scale times the largest code overflows {own}; load it anew")));
        }
        let arranged = match spec.layout.groups {
            Some(groups) => matrix.regularize_as(groups.size, spec.k as usize, reorders)?,
            None => alone,
        };
        spec.layout.check_values(&arranged.matrix)?;
        Ok(arranged)
    }

    pub fn reload(&self, stream: &Stream, expert: usize, Accepted { layer, arranged }: &Accepted) -> Result<()> {
        let _turn = self.turn();
        self.weights.reload_expert(stream, expert, &arranged.matrix)?;
        self.write_tables(stream, expert, &[layer], std::slice::from_ref(arranged))
    }

    /// Writes all but the packed weights, of the experts from `first` on.
    pub(super) fn write_tables(
        &self,
        stream: &Stream,
        first: usize,
        layers: &[&Layer],
        arranged: &[Regularized],
    ) -> Result<()> {
        let write = |table: Option<&Tensor>, words: Vec<[u8; 4]>| {
            let Some(table) = table else { return Ok(()) };
            table.slice_rows(first..first + layers.len())?.upload(stream, words.as_flattened())
        };
        let columns = arranged.iter().flat_map(|own| own.columns.iter().flatten());
        write(self.columns.as_ref(), columns.map(|column| column.to_le_bytes()).collect())?;
        let biases = layers.iter().flat_map(|layer| layer.bias.iter().flatten());
        write(self.bias.as_ref(), biases.map(|bias| bias.to_le_bytes()).collect())?;
        let stored = layers.iter().flat_map(|layer| stored_values(&layer.input));
        write(self.stored.as_ref(), stored.map(f32::to_le_bytes).collect())?;
        let origins = layers.iter().zip(arranged).map(|(layer, arranged)| Origin::new(&layer.weights, arranged));
        write(Some(&self.origins), origins.flat_map(|origin| origin.to_words(&self.plan)).collect())?;
        self.transforms.write(stream, layers[0])
    }

    pub fn reload_from_device(&self, stream: &Stream, expert: usize, tensors: &CheckpointTensors) -> Result<()> {
        let (plan, columns, bias) = (&self.plan.plan, row_of(&self.columns, expert)?, row_of(&self.bias, expert)?);
        if let Some(input) = &tensors.input {
            input.validate(&plan.scheme.input.ok_or_else(|| invalid("this layer does not quantize its input"))?)?;
        }
        let destination =
            Destination { plan, weights: &self.weights, expert, columns: columns.as_ref(), bias: bias.as_ref() };
        let _turn = self.turn();
        let mut origin = self.origin(stream, expert)?;
        destination.repack(stream, &mut origin, tensors)?;
        if !origin.globals.is_empty() {
            self.origins.slice_rows(expert..=expert)?.upload(stream, origin.to_words(&self.plan).as_flattened())?;
        }
        tensors.input.iter().try_for_each(|input| self.store_input(stream, expert, input))
    }

    pub fn store_input(&self, stream: &Stream, expert: usize, input: &StaticInput) -> Result<()> {
        upload(stream, &self.stored, expert, &stored_values(input))
    }

    /// A layer with the parts of one expert's, and no values.
    pub fn outline(&self, expert: usize) -> Result<Layer> {
        let (scheme, n) = (self.plan.plan.scheme, self.plan.outputs());
        let mut layer = Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, self.plan.inputs)?)?;
        (layer.name, layer.bias) = (self.names[expert].clone(), self.plan.bias.then(|| vec![0.0; n]));
        self.transforms.outline(&mut layer)?;
        Ok(layer)
    }

    /// One expert's layer as the device holds it. Unless `with_weights`, its weights are a placeholder.
    pub fn read(&self, stream: &Stream, expert: usize, with_weights: bool) -> Result<Layer> {
        let (mut layer, _turn) = (self.outline(expert)?, self.turn());
        layer.bias = row_of(&self.bias, expert)?.map(|bias| bias.to_f32(stream)).transpose()?;
        if let Some(stored) = row_of(&self.stored, expert)? {
            let stored = stored.to_f32(stream)?;
            layer.input = StaticInput { scale: stored[0], zero: stored[1] as i32, global: stored[2] };
        }
        self.transforms.read(stream, &mut layer)?;
        if with_weights {
            layer.weights = self.weights.read_back(stream, expert, &self.origin(stream, expert)?.globals)?;
            if let Some(columns) = row_of(&self.columns, expert)? {
                layer.weights = layer.weights.restore_columns(&columns.to_host(stream)?.to_i32()?)?;
            }
            if self.plan.narrows_scales() {
                layer.weights = layer.weights.with_f32_scales();
            }
            layer.scheme.weights = layer.weights.scheme();
        }
        Ok(layer)
    }

    /// Overwrites the parts of one expert that `chosen` picks by their suffix. The input's scales follow `seed` alone.
    pub fn scramble(&self, stream: &Stream, expert: usize, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        let (mut rng, spec) = (fastrand::Rng::with_seed(seed), self.plan.weights);
        let old = self.read(stream, expert, false)?.input;
        let _turn = self.turn();
        if let Some(scheme) = self.plan.plan.scheme.input {
            let input = scrambled_input(scheme, old, chosen, &mut rng);
            self.store_input(stream, expert, &input)?;
        }
        self.transforms.scramble(stream, chosen, seed)?;
        if chosen("bias") {
            upload(stream, &self.bias, expert, &(0..spec.n).map(|_| rng.f32() - 0.5).collect::<Vec<_>>())?;
        }
        if chosen("weight") {
            let noise = QuantizedMatrix::random(self.plan.packed, spec.n as usize, spec.k as usize, seed)?;
            self.weights.reload_expert(stream, expert, &noise)?;
        }
        Ok(())
    }

    fn origin(&self, stream: &Stream, expert: usize) -> Result<Origin> {
        Ok(Origin::from_words(&self.plan, &self.origins.slice_rows(expert..=expert)?.to_host(stream)?.to_i32()?))
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn row_of(table: &Option<Tensor>, expert: usize) -> Result<Option<Tensor>> {
    table.as_ref().map(|table| table.slice_rows(expert..=expert)).transpose()
}

fn upload(stream: &Stream, table: &Option<Tensor>, expert: usize, values: &[f32]) -> Result<()> {
    let Some(row) = row_of(table, expert)? else { return Ok(()) };
    row.upload(stream, HostTensor::from_f32(DType::F32, &row.shape(), values)?.bytes())
}
