//! One projection of some experts on a device, whether it is quantized or not.

use bittile::lang::MatrixSpec;
use bittile::{Buffer, DeviceInfo, Result, Stream, Tensor};
use bittile_formats::check::{Entry, Snapshot};
use bittile_formats::{DType, HostTensor, Layer, Regularized};

use crate::call::arena::contiguous;
use crate::invalid;
use crate::weights::live::entries_of;
use crate::weights::{Accepted, Allocator, Mover, Stack, StackPlan, nowhere};

/// The layers of one stack, and how each is packed if they are quantized.
pub(super) type Contents<'a> = (Vec<&'a Layer>, Vec<Regularized>);

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a block has a few, and they are copied")]
pub(super) enum HeldPlan {
    Packed(StackPlan),
    Plain(PlainShape),
}

/// What unquantized layers must share to be stacked. They are held in the model's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PlainShape {
    pub n: usize,
    pub k: usize,
    dtype: DType,
    has_bias: bool,
}

impl PlainShape {
    fn of(layer: &Layer, dtype: DType) -> Result<Self> {
        layer.validate()?;
        layer.expect_untransformed("a mixture of experts")?;
        if layer.scheme.input.is_some() {
            return Err(invalid(format!("{} is not quantized, so its input cannot be", layer.name)));
        }
        Ok(Self { n: layer.weights.rows(), k: layer.weights.cols(), dtype, has_bias: layer.bias.is_some() })
    }

    /// The specs of the weights and the biases.
    pub fn specs(self) -> (MatrixSpec, Option<MatrixSpec>) {
        (contiguous(self.dtype, self.k), self.has_bias.then(|| contiguous(DType::F32, self.n)))
    }
}

impl HeldPlan {
    /// `layers` are at least one, all of one kind.
    pub fn new<'a>(gpu: &DeviceInfo, layers: Vec<&'a Layer>, batch_invariant: bool) -> Result<(Self, Contents<'a>)> {
        if layers[0].is_quantized() {
            let (plan, arranged) = StackPlan::new(gpu, &layers, batch_invariant)?;
            return Ok((Self::Packed(plan), (layers, arranged)));
        }
        let shapes =
            layers.iter().map(|layer| PlainShape::of(layer, layer.scheme.dtype)).collect::<Result<Vec<_>>>()?;
        Ok((Self::Plain(shapes[0]), (layers, Vec::new())))
    }

    pub fn packed(&self) -> Option<StackPlan> {
        if let Self::Packed(plan) = self { Some(*plan) } else { None }
    }

    pub fn packed_mut(&mut self) -> Option<&mut StackPlan> {
        if let Self::Packed(plan) = self { Some(plan) } else { None }
    }

    pub fn plain(&self) -> Option<PlainShape> {
        if let Self::Plain(shape) = self { Some(*shape) } else { None }
    }

    /// N and K of one expert.
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Packed(plan) => plan.shape(),
            Self::Plain(shape) => [shape.n, shape.k],
        }
    }
}

/// Unquantized layers, below each other.
#[derive(Debug)]
pub(super) struct PlainStack {
    shape: PlainShape,
    pub weights: Tensor,
    pub bias: Option<Tensor>,
    names: Vec<String>,
}

impl PlainStack {
    fn new(allocator: &Allocator, shape: PlainShape, layers: &[&Layer]) -> Result<Self> {
        let (device, rows) = (allocator.device, layers.len() * shape.n);
        let bytes = shape.dtype.bytes_for(rows * shape.k);
        let memory = if allocator.is_absent() { nowhere(device, bytes) } else { Buffer::new(device, bytes)? };
        let stack = Self {
            weights: Tensor::from_buffer(memory, 0, shape.dtype, [rows, shape.k], shape.k)?,
            bias: shape.has_bias.then(|| Tensor::new(device, DType::F32, [layers.len(), shape.n])).transpose()?,
            names: layers.iter().map(|layer| layer.name.clone()).collect(),
            shape,
        };
        if !allocator.is_absent() {
            let stream = Stream::new(device)?;
            layers.iter().enumerate().try_for_each(|(expert, layer)| stack.write(&stream, expert, layer))?;
        }
        Ok(stack)
    }

    fn rows_of(&self, expert: usize) -> Result<(Tensor, Option<Tensor>)> {
        let bias = self.bias.as_ref().map(|bias| bias.slice_rows(expert..=expert)).transpose()?;
        Ok((self.weights.slice_rows(expert * self.shape.n..(expert + 1) * self.shape.n)?, bias))
    }

    fn write(&self, stream: &Stream, expert: usize, layer: &Layer) -> Result<()> {
        let (weights, bias) = self.rows_of(expert)?;
        weights.upload(stream, layer.weights_as(self.shape.dtype)?.bytes())?;
        let Some((row, values)) = bias.zip(layer.bias.as_ref()) else { return Ok(()) };
        row.upload(stream, HostTensor::from_f32(DType::F32, &[values.len()], values)?.bytes())
    }

    fn layer(&self, expert: usize, weights: &HostTensor, bias: Option<Vec<f32>>) -> Result<Layer> {
        let mut layer = Layer::unquantized(weights, self.shape.dtype)?;
        (layer.name, layer.bias) = (self.names[expert].clone(), bias);
        Ok(layer)
    }

    fn read(&self, stream: &Stream, expert: usize) -> Result<Layer> {
        let (weights, bias) = self.rows_of(expert)?;
        self.layer(expert, &weights.to_host(stream)?, bias.map(|bias| bias.to_f32(stream)).transpose()?)
    }

    fn outline(&self, expert: usize) -> Result<Layer> {
        let PlainShape { n, k, dtype, has_bias } = self.shape;
        self.layer(expert, &HostTensor::new(dtype, &[n, k], vec![0; 2 * n * k])?, has_bias.then(|| vec![0.0; n]))
    }

    fn scramble(&self, stream: &Stream, expert: usize, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        let (weights, bias) = self.rows_of(expert)?;
        let parts = [("weight", Some(weights)), ("bias", bias)].into_iter().filter(|(suffix, _)| chosen(suffix));
        parts.filter_map(|(_, part)| part).try_for_each(|part| fill_with_noise(stream, &part, seed))
    }
}

pub(super) fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

pub(super) fn fill_with_noise(stream: &Stream, tensor: &Tensor, seed: u64) -> Result<()> {
    let values = noise(tensor.rows() * tensor.cols(), seed);
    tensor.upload(stream, HostTensor::from_f32(tensor.dtype(), &tensor.shape(), &values)?.bytes())
}

#[derive(Debug)]
pub(super) enum Held {
    Packed(Box<Stack>),
    Plain(Box<PlainStack>),
}

/// A layer that has passed every check for its place.
pub(super) enum Replacement<'a> {
    Packed(&'a Stack, Accepted<'a>),
    Plain(&'a PlainStack, &'a Layer),
}

impl Replacement<'_> {
    pub fn write(&self, stream: &Stream, expert: usize) -> Result<()> {
        match self {
            Self::Packed(stack, layer) => stack.reload(stream, expert, layer),
            Self::Plain(stack, layer) => stack.write(stream, expert, layer),
        }
    }
}

impl Held {
    pub fn new(allocator: &mut Allocator, plan: HeldPlan, (layers, arranged): &Contents) -> Result<Self> {
        Ok(match plan {
            HeldPlan::Packed(plan) => Self::Packed(Box::new(Stack::new(allocator, plan, layers, arranged)?)),
            HeldPlan::Plain(shape) => Self::Plain(Box::new(PlainStack::new(allocator, shape, layers)?)),
        })
    }

    pub fn moved(&self, mover: &mut Mover, prefix: &str) -> Result<Self> {
        Ok(match self {
            Self::Packed(stack) => Self::Packed(Box::new(stack.moved(mover, prefix)?)),
            Self::Plain(stack) => Self::Plain(Box::new(PlainStack {
                shape: stack.shape,
                weights: mover.tensor(&format!("{prefix}values"), stack.names.len(), &stack.weights)?,
                bias: mover.optional(&format!("{prefix}bias"), stack.names.len(), &stack.bias)?,
                names: stack.names.clone(),
            })),
        })
    }

    pub fn names_mut(&mut self) -> &mut [String] {
        match self {
            Self::Packed(stack) => &mut stack.names,
            Self::Plain(stack) => &mut stack.names,
        }
    }

    pub fn packed(&self) -> Option<&Stack> {
        if let Self::Packed(stack) = self { Some(stack) } else { None }
    }

    pub fn plain(&self) -> Option<&PlainStack> {
        if let Self::Plain(stack) = self { Some(stack) } else { None }
    }

    pub fn name(&self, expert: usize) -> &str {
        match self {
            Self::Packed(stack) => &stack.names[expert],
            Self::Plain(stack) => &stack.names[expert],
        }
    }

    pub fn accept<'a>(&'a self, layer: &'a Layer) -> Result<Replacement<'a>> {
        let fault = match (self, layer.is_quantized()) {
            (Self::Packed(stack), true) => return Ok(Replacement::Packed(stack, stack.accept(layer)?)),
            (Self::Plain(stack), false) if PlainShape::of(layer, stack.shape.dtype)? == stack.shape => {
                return Ok(Replacement::Plain(stack, layer));
            }
            (Self::Plain(_), false) => "it differs from the old one in its shape or bias",
            (Self::Plain(_), true) => "it is quantized, unlike the old one",
            (Self::Packed(_), false) => "it is not quantized, unlike the old one",
        };
        Err(invalid(format!("cannot reload {} in place: {fault}", layer.name)))
    }

    pub fn outline(&self, expert: usize) -> Result<Layer> {
        match self {
            Self::Packed(stack) => stack.outline(expert),
            Self::Plain(stack) => stack.outline(expert),
        }
    }

    pub fn read(&self, stream: &Stream, expert: usize, with_weights: bool) -> Result<Layer> {
        match self {
            Self::Packed(stack) => stack.read(stream, expert, with_weights),
            Self::Plain(stack) => stack.read(stream, expert),
        }
    }

    pub fn scramble(&self, stream: &Stream, expert: usize, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        match self {
            Self::Packed(stack) => stack.scramble(stream, expert, chosen, seed),
            Self::Plain(stack) => stack.scramble(stream, expert, chosen, seed),
        }
    }
}

/// What the weight checker sees of a layer, quantized or not.
pub(super) fn entries(layer: &Layer) -> Result<Snapshot> {
    let mut entries = entries_of(layer);
    if !layer.is_quantized() {
        entries.insert(format!("{}.weight", layer.name), Entry::Plain(layer.weights_as(layer.scheme.dtype)?));
    }
    Ok(entries)
}
