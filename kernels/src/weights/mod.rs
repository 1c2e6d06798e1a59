//! The weight store: one projection of one or more experts on a device. A linear layer is a stack of one.

mod by_values;
pub(crate) mod live;
mod plan;
mod reload;
mod repack;
mod storage;
mod transforms;

use std::sync::Mutex;

use bittile::{Device, DeviceWeights, Result, Stream, Tensor};
use bittile_formats::{DType, HostTensor, Layer, Regularized};
pub(crate) use plan::{StackPlan, kind_of};
pub(crate) use reload::Accepted;
use repack::Origin;
pub use repack::{CheckpointLayout, CheckpointTensors};
pub(crate) use storage::Allocator;
pub use storage::{Part, Storage};
use transforms::Transforms;
pub(crate) use transforms::{RotationPlan, TransformPlan};

use crate::input::stored_values;

/// Packed weights, and a row of everything else for each layer.
#[derive(Debug)]
pub(crate) struct Stack {
    pub plan: StackPlan,
    pub weights: DeviceWeights,
    pub bias: Option<Tensor>,
    /// The original column behind each packed one, if they were reordered.
    pub columns: Option<Tensor>,
    /// The static scales of the input. They lie on the device so that a reload reaches a captured graph.
    pub stored: Option<Tensor>,
    pub transforms: Transforms,
    pub names: Vec<String>,
    origins: Mutex<Vec<Origin>>,
}

impl Stack {
    /// `arranged` are the weights of `layers`, as `plan` packs them.
    pub fn new(
        allocator: &mut Allocator,
        plan: StackPlan,
        layers: &[&Layer],
        arranged: &[Regularized],
    ) -> Result<Self> {
        let stream = Stream::new(allocator.device)?;
        let mut buffer = |name, bytes| allocator.buffer(&layers[0].name, name, bytes);
        let weights = DeviceWeights::stack_in(&stream, &plan::matrices(arranged), plan.weights, &mut buffer)?;
        let shape = |count: usize| [layers.len(), count / layers.len()];
        let mut table = |name, rows: HostTensor| -> Result<Tensor> {
            let shape = shape(rows.len());
            let table = Tensor::from_buffer(buffer(name, rows.bytes().len())?, 0, rows.dtype(), shape, shape[1])?;
            table.upload(&stream, rows.bytes()).map(|()| table)
        };
        let floats = |values: Vec<f32>| HostTensor::from_f32(DType::F32, &[values.len()], &values);
        let biases = || floats(layers.iter().flat_map(|layer| layer.bias.iter().flatten()).copied().collect());
        let stored = || floats(layers.iter().flat_map(|layer| stored_values(&layer.input)).collect());
        let columns = || {
            let all: Vec<i32> = arranged.iter().flat_map(|regular| regular.columns.iter().flatten()).copied().collect();
            HostTensor::from_i32(&[all.len()], &all)
        };
        let origins = layers.iter().zip(arranged).map(|(layer, arranged)| Origin::new(&layer.weights, arranged));
        let stack = Self {
            weights,
            bias: plan.bias.then(|| table("bias", biases()?)).transpose()?,
            columns: plan.reorders.then(|| table("columns", columns()?)).transpose()?,
            stored: plan.plan.input.map(|_| table("input_scales", stored()?)).transpose()?,
            transforms: Transforms::new(&stream, allocator, plan.transforms, layers[0])?,
            names: layers.iter().map(|layer| layer.name.clone()).collect(),
            origins: Mutex::new(origins.collect()),
            plan,
        };
        allocator.stacks += 1;
        Ok(stack)
    }

    pub fn device(&self) -> &Device {
        self.weights.device()
    }
}
