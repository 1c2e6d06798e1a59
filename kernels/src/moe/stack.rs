//! One projection of several experts on a device: their packed weights, and a row of everything else for each.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bittile::lang::{MatrixSpec, WeightsSpec};
use bittile::{Device, DeviceInfo, DeviceWeights, Refusal, Result, Stream, Tensor};
use bittile_formats::{DType, HostTensor, Layer, QuantizedMatrix, Regularized, StaticInput, WeightScheme};

use super::arena::{contiguous, loose};
use crate::input::{needs_extremes, stored_values};
use crate::live::scrambled_input;
use crate::repack::{Destination, Origin};
use crate::{CheckpointTensors, Plan, invalid};

/// How layers of one scheme and shape are packed.
#[derive(Clone, Copy, Debug)]
pub(super) struct StackPlan {
    pub plan: Plan,
    pub weights: WeightsSpec,
    /// K, as the caller sees it.
    pub inputs: usize,
    /// Whether each expert has a map of columns.
    pub reorders: bool,
    bias: bool,
    packed: WeightScheme,
}

/// What layers must share to be stacked.
pub(super) fn kind_of(layer: &Layer) -> impl PartialEq + use<> {
    (layer.scheme, layer.weights.rows(), layer.weights.cols(), layer.bias.is_some())
}

impl StackPlan {
    /// The plan, and each layer as it will be packed. `layers` are at least one, all of one [kind](kind_of).
    pub fn new(gpu: &DeviceInfo, layers: &[&Layer], batch_invariant: bool) -> Result<(Self, Vec<Regularized>)> {
        let (first, inputs) = (layers[0], layers[0].weights.cols());
        let plan = Plan::for_layer(first.scheme, gpu, [first.weights.rows(), inputs])?;
        if batch_invariant && plan.input.as_ref().is_some_and(needs_extremes) {
            return Err(Refusal::BatchDependentScale.into());
        }
        let arranged = plan.arrange(&layers.iter().map(|layer| layer.weights.clone()).collect::<Vec<_>>())?;
        let weights = DeviceWeights::spec_of(&matrices(&arranged), plan.operand)?;
        let (reorders, packed) = (arranged[0].columns.is_some(), arranged[0].matrix.scheme());
        Ok((Self { plan, weights, inputs, reorders, bias: first.bias.is_some(), packed }, arranged))
    }

    pub fn outputs(&self) -> usize {
        self.weights.n as usize
    }

    /// N and K of one expert.
    pub fn shape(&self) -> [usize; 2] {
        [self.outputs(), self.inputs]
    }

    pub fn bias(&self) -> Option<MatrixSpec> {
        self.bias.then(|| contiguous(DType::F32, self.outputs()))
    }

    pub fn columns(&self) -> Option<MatrixSpec> {
        self.reorders.then(|| loose(DType::I32, self.weights.k as usize))
    }

    pub fn stored(&self) -> Option<MatrixSpec> {
        self.plan.input.map(|_| contiguous(DType::F32, 4))
    }

    /// Whether a kernel has to come before the GEMM.
    pub fn stages_input(&self) -> bool {
        self.reorders || self.plan.input.is_some()
    }
}

fn matrices(arranged: &[Regularized]) -> Vec<QuantizedMatrix> {
    arranged.iter().map(|regular| regular.matrix.clone()).collect()
}

#[derive(Debug)]
pub(super) struct Stack {
    pub plan: StackPlan,
    pub weights: DeviceWeights,
    pub bias: Option<Tensor>,
    pub columns: Option<Tensor>,
    pub stored: Option<Tensor>,
    pub names: Vec<String>,
    origins: Mutex<Vec<Origin>>,
}

/// A layer that has passed every check for one stack.
pub(super) struct Accepted<'a> {
    pub layer: &'a Layer,
    pub arranged: Regularized,
}

impl Stack {
    pub fn new(device: &Device, plan: StackPlan, layers: &[&Layer], arranged: &[Regularized]) -> Result<Self> {
        let shape = |spec: MatrixSpec| [layers.len(), spec.cols as usize];
        let floats = |spec, values: Vec<f32>| Tensor::from_f32(device, DType::F32, shape(spec), &values);
        let biases = || layers.iter().flat_map(|layer| layer.bias.iter().flatten()).copied().collect();
        let stored = || layers.iter().flat_map(|layer| stored_values(&layer.input)).collect();
        let columns = |spec| {
            let all: Vec<i32> = arranged.iter().flat_map(|regular| regular.columns.iter().flatten()).copied().collect();
            Tensor::from_host(device, &HostTensor::from_i32(&shape(spec), &all)?)
        };
        let origins = layers.iter().zip(arranged).map(|(layer, arranged)| Origin::new(&layer.weights, arranged));
        Ok(Self {
            weights: DeviceWeights::stack(device, &matrices(arranged), plan.plan.operand)?,
            bias: plan.bias().map(|spec| floats(spec, biases())).transpose()?,
            columns: plan.columns().map(columns).transpose()?,
            stored: plan.stored().map(|spec| floats(spec, stored())).transpose()?,
            names: layers.iter().map(|layer| layer.name.clone()).collect(),
            origins: Mutex::new(origins.collect()),
            plan,
        })
    }

    /// Makes every refusal that a reload of `layer` could meet.
    pub fn accept<'a>(&self, layer: &'a Layer) -> Result<Accepted<'a>> {
        self.arrange(layer).map(|arranged| Accepted { layer, arranged }).map_err(|error| {
            let name = if layer.name.is_empty() { "the layer" } else { &layer.name };
            invalid(format!("cannot reload {name} in place: {error}"))
        })
    }

    fn arrange(&self, layer: &Layer) -> Result<Regularized> {
        layer.validate()?;
        let StackPlan { plan, weights: spec, inputs, reorders, bias, packed } = self.plan;
        let (old, new) = ([self.plan.outputs(), inputs], [layer.weights.rows(), layer.weights.cols()]);
        if (layer.scheme.weights, layer.scheme.input) != (plan.scheme.weights, plan.scheme.input) {
            return Err(invalid(format!("it is {}, but the old one is {}", layer.scheme, plan.scheme)));
        }
        if new != old {
            return Err(invalid(format!("it is {} x {}, but the old one is {} x {}", new[0], new[1], old[0], old[1])));
        }
        if layer.bias.is_some() != bias {
            return Err(invalid(format!("it has {} bias, unlike the old one", if bias { "no" } else { "a" })));
        }
        let widened = packed.scale_type != layer.scheme.weights.scale_type;
        let matrix = if widened { layer.weights.with_f32_scales() } else { layer.weights.clone() };
        let alone = plan.arrange(std::slice::from_ref(&matrix))?.remove(0);
        if !widened && alone.matrix.scheme().scale_type != packed.scale_type {
            let own = packed.scale_type;
            return Err(invalid(format!("a new scale times the largest code overflows {own}; load the block anew")));
        }
        let arranged = match spec.layout.groups {
            Some(groups) => matrix.regularize_as(groups.size, spec.k as usize, reorders)?,
            None => alone,
        };
        spec.layout.check_values(&arranged.matrix)?;
        Ok(arranged)
    }

    pub fn reload(&self, stream: &Stream, expert: usize, Accepted { layer, arranged }: &Accepted) -> Result<()> {
        let mut origins = self.origins();
        self.weights.reload_expert(stream, expert, &arranged.matrix)?;
        if let Some((row, columns)) = row_of(&self.columns, expert)?.zip(arranged.columns.as_ref()) {
            row.upload(stream, HostTensor::from_i32(&row.shape(), columns)?.bytes())?;
        }
        upload(stream, &self.bias, expert, layer.bias.as_deref().unwrap_or_default())?;
        self.store_input(stream, expert, &layer.input)?;
        origins[expert] = Origin::new(&layer.weights, arranged);
        Ok(())
    }

    pub fn reload_from_device(&self, stream: &Stream, expert: usize, tensors: &CheckpointTensors) -> Result<()> {
        let (plan, columns, bias) = (&self.plan.plan, row_of(&self.columns, expert)?, row_of(&self.bias, expert)?);
        if let Some(input) = &tensors.input {
            input.validate(&plan.scheme.input.ok_or_else(|| invalid("this layer does not quantize its input"))?)?;
        }
        let destination =
            Destination { plan, weights: &self.weights, expert, columns: columns.as_ref(), bias: bias.as_ref() };
        destination.repack(stream, &mut self.origins()[expert], tensors)?;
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
        Ok(layer)
    }

    /// One expert's layer as the device holds it. Unless `with_weights`, its weights are a placeholder.
    pub fn read(&self, stream: &Stream, expert: usize, with_weights: bool) -> Result<Layer> {
        let (mut layer, origins) = (self.outline(expert)?, self.origins());
        layer.bias = row_of(&self.bias, expert)?.map(|bias| bias.to_f32(stream)).transpose()?;
        if let Some(stored) = row_of(&self.stored, expert)? {
            let stored = stored.to_f32(stream)?;
            layer.input = StaticInput { scale: stored[0], zero: stored[1] as i32, global: stored[2] };
        }
        if with_weights {
            layer.weights = self.weights.read_back(stream, expert, &origins[expert].globals)?;
            if let Some(columns) = row_of(&self.columns, expert)? {
                layer.weights = layer.weights.restore_columns(&columns.to_host(stream)?.to_i32()?)?;
            }
            layer.scheme.weights = layer.weights.scheme();
        }
        Ok(layer)
    }

    /// Overwrites the parts of one expert that `chosen` picks by their suffix. The input's scales follow `seed` alone.
    pub fn scramble(&self, stream: &Stream, expert: usize, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        let (mut rng, spec) = (fastrand::Rng::with_seed(seed), self.plan.weights);
        if let Some(scheme) = self.plan.plan.scheme.input {
            let input = scrambled_input(scheme, self.read(stream, expert, false)?.input, chosen, &mut rng);
            self.store_input(stream, expert, &input)?;
        }
        if chosen("bias") {
            upload(stream, &self.bias, expert, &(0..spec.n).map(|_| rng.f32() - 0.5).collect::<Vec<_>>())?;
        }
        if chosen("weight") {
            let noise = QuantizedMatrix::random(self.plan.packed, spec.n as usize, spec.k as usize, seed)?;
            self.weights.reload_expert(stream, expert, &noise)?;
        }
        Ok(())
    }

    /// Holding them also keeps two reloads, or a reload and a reading, from interleaving.
    fn origins(&self) -> MutexGuard<'_, Vec<Origin>> {
        self.origins.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn row_of(table: &Option<Tensor>, expert: usize) -> Result<Option<Tensor>> {
    table.as_ref().map(|table| table.slice_rows(expert..=expert)).transpose()
}

fn upload(stream: &Stream, table: &Option<Tensor>, expert: usize, values: &[f32]) -> Result<()> {
    let Some(row) = row_of(table, expert)? else { return Ok(()) };
    row.upload(stream, HostTensor::from_f32(DType::F32, &row.shape(), values)?.bytes())
}
