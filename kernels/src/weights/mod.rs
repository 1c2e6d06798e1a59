//! The weight store: one projection of one or more experts on a device. A linear layer is a stack of one.

mod by_values;
mod form;
pub(crate) mod live;
mod plan;
mod reload;
mod repack;
mod storage;
mod transforms;

use std::sync::Mutex;

use bittile::{Device, DeviceWeights, Result, Stream, Tensor};
use bittile_formats::{DType, Layer, Regularized};
pub(crate) use form::{Adjust, StackForm};
pub(crate) use plan::{StackPlan, kind_of};
pub(crate) use reload::Accepted;
use repack::Origin;
pub use repack::{CheckpointLayout, CheckpointTensors};
pub(crate) use storage::{Allocator, Mover};
pub use storage::{Array, Part, Storage, nowhere};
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
    /// Each [`Origin`]. They too lie on the device, so that a copy of a stack's memory is a copy of the stack.
    origins: Tensor,
    /// Keeps two reloads, or a reload and a reading, from interleaving.
    turn: Mutex<()>,
}

impl Stack {
    /// `arranged` are the weights of `layers`, as `plan` packs them.
    pub fn new(
        allocator: &mut Allocator,
        plan: StackPlan,
        layers: &[&Layer],
        arranged: &[Regularized],
    ) -> Result<Self> {
        let (device, name, packs) = (allocator.device, &layers[0].name, allocator.packs());
        let stream = Stream::new(device)?;
        let mut buffer = |part, bytes| allocator.buffer(name, part, bytes);
        let weights = match packs {
            true => DeviceWeights::stack_in(&stream, &plan::matrices(arranged), plan.weights, &mut buffer),
            false => DeviceWeights::in_buffers(device, plan.weights, |_, bytes| Ok(nowhere(device, bytes))),
        }?;
        let mut table = |part, dtype, cols: usize| -> Result<Tensor> {
            Tensor::from_buffer(buffer(part, 4 * layers.len() * cols)?, 0, dtype, [layers.len(), cols], cols)
        };
        let stored = stored_values(&layers[0].input).len();
        let stack = Self {
            weights,
            bias: plan.bias.then(|| table("bias", DType::F32, plan.outputs())).transpose()?,
            columns: plan.reorders.then(|| table("columns", DType::I32, plan.weights.k as usize)).transpose()?,
            stored: plan.plan.input.map(|_| table("input_scales", DType::F32, stored)).transpose()?,
            origins: table("origin", DType::I32, Origin::words(&plan))?,
            transforms: Transforms::new(allocator, plan.transforms, layers[0])?,
            names: layers.iter().map(|layer| layer.name.clone()).collect(),
            turn: Mutex::default(),
            plan,
        };
        allocator.stacks += 1;
        if !allocator.is_absent() {
            stack.write_tables(&stream, 0, layers, arranged)?;
        }
        Ok(stack)
    }

    /// The stack in other memory. The names of its arrays start with `prefix`.
    pub fn moved(&self, mover: &mut Mover, prefix: &str) -> Result<Self> {
        let (experts, name) = (self.names.len(), |part: &str| format!("{prefix}{part}"));
        Ok(Self {
            plan: self.plan,
            weights: self.weights.moved(mover.settled, |part, memory| mover.buffer(&name(part), experts, memory))?,
            bias: mover.optional(&name("bias"), experts, &self.bias)?,
            columns: mover.optional(&name("columns"), experts, &self.columns)?,
            stored: mover.optional(&name("input_scales"), experts, &self.stored)?,
            origins: mover.tensor(&name("origin"), experts, &self.origins)?,
            transforms: self.transforms.moved(mover, prefix)?,
            names: self.names.clone(),
            turn: Mutex::default(),
        })
    }

    pub fn device(&self) -> &Device {
        self.weights.device()
    }
}
