//! Layers apart from their memory, for a framework that owns all weights and hands them to each call.
//!
//! A layer's whole state is its [`Packing`] and its [arrays](Array). [`Module::absent`] plans and compiles from the
//! packing alone, and [`Module::moved`] gives a view of any arrays that shares those kernels.

mod conform;
mod outline;
mod packing;

use bittile::{Buffer, Device, Result, Stream, Tensor};
use bittile_formats::{FusedLayer, InputScheme, Layer, MoeBlock};
use outline::Outline;
pub use packing::Packing;

use crate::moe::{ExpertId, Projection};
use crate::weights::{Adjust, Mover, Stack};
pub use crate::weights::{Array, nowhere};
use crate::{
    CheckpointTensors, FusedLinear, GroupedLinear, Linear, LinearOptions, LiveLayers, Moe, MoeOptions, Storage, invalid,
};

/// Weights of any kind, on the host.
#[derive(Clone, Debug)]
#[expect(missing_docs, clippy::large_enum_variant, reason = "each holds its namesake, and few exist at a time")]
pub enum Host {
    Linear(Layer),
    Fused(FusedLayer),
    Grouped(Vec<Layer>),
    Moe(MoeBlock),
}

impl Host {
    fn layers_mut(&mut self) -> Vec<&mut Layer> {
        match self {
            Self::Linear(layer) => vec![layer],
            Self::Fused(fused) => {
                let up = fused.gating.as_mut().map(|gating| &mut gating.up);
                [Some(&mut fused.layer), up, fused.down.as_mut()].into_iter().flatten().collect()
            }
            Self::Grouped(layers) => layers.iter_mut().collect(),
            Self::Moe(block) => block.layers_mut().collect(),
        }
    }
}

/// A layer of any kind, on a device.
#[derive(Debug)]
#[expect(missing_docs, reason = "each holds its namesake")]
pub enum Module {
    Linear(Box<Linear>),
    Fused(Box<FusedLinear>),
    Grouped(Box<GroupedLinear>),
    Moe(Box<Moe>),
}

/// One matrix of a [`Module`].
#[derive(Clone, Copy, Debug)]
pub enum Matrix {
    /// A dense layer's projection or a grouped GEMM's expert, in order.
    At(usize),
    /// Of the expert that a block knows by this id.
    Of(ExpertId, Projection),
    /// Of the routed expert with this index among those that a block holds.
    Held(usize, Projection),
}

impl Module {
    /// Packs `host`. With `unfolded`, it takes a form that holds any scales, whatever those of `host` would allow.
    pub fn new(
        device: &Device,
        host: &Host,
        batch_invariant: bool,
        storage: Storage,
        unfolded: bool,
    ) -> Result<(Self, Packing)> {
        let (mut stacks, mut apart) = (Vec::new(), Vec::new());
        let module = Self::adjusted(device, host, batch_invariant, storage, &mut |mut plans, pairs| {
            plans.iter_mut().filter(|_| unfolded).for_each(|plan| plan.unfold());
            stacks.extend(plans.iter().map(|plan| plan.form()));
            apart.extend(pairs.iter().map(|pair| **pair));
            Ok(())
        })?;
        Ok((module, Packing { version: Packing::VERSION, outline: Outline::of(host), stacks, apart }))
    }

    /// A layer of this packing with no memory, and whether the device's kernels take that packing. If they do not, its
    /// views can only be [read](Self::read).
    pub fn absent(device: &Device, packing: &Packing, batch_invariant: bool) -> Result<(Self, bool)> {
        let (host, mut runs) = (packing.outline.placeholders()?, true);
        let module = Self::adjusted(device, &host, batch_invariant, Storage::Absent, &mut |plans, pairs| {
            if (plans.len(), pairs.len()) != (packing.stacks.len(), packing.apart.len()) {
                return Err(invalid("the packing is damaged: its stacks are not those of its layers"));
            }
            pairs.into_iter().zip(&packing.apart).for_each(|(pair, apart)| *pair = *apart);
            for (plan, form) in plans.into_iter().zip(&packing.stacks) {
                runs &= plan.take_form(form)?;
            }
            Ok(())
        })?;
        Ok((module.moved(false, &mut |array| Ok(nowhere(device, array.memory.len())))?, runs))
    }

    fn adjusted(device: &Device, host: &Host, batch_invariant: bool, storage: Storage, adjust: Adjust) -> Result<Self> {
        let options = LinearOptions::default().batch_invariant(batch_invariant);
        Ok(match host {
            Host::Linear(layer) => Self::Linear(Linear::adjusted(device, layer, options, storage, adjust)?.into()),
            Host::Fused(fused) => Self::Fused(FusedLinear::adjusted(device, fused, options, storage, adjust)?.into()),
            Host::Grouped(all) => Self::Grouped(GroupedLinear::adjusted(device, all, options, storage, adjust)?.into()),
            Host::Moe(block) => {
                let options = MoeOptions::default().batch_invariant(batch_invariant);
                Self::Moe(Moe::adjusted(device, block, options, storage, adjust)?.into())
            }
        })
    }

    /// The layer in what `place` gives for each array, always in the same order. Nothing is copied, and the two share
    /// their kernels. Launches start early only if it is `settled`: no work queued ahead of one may write the arrays.
    pub fn moved(&self, settled: bool, place: &mut dyn FnMut(Array) -> Result<Buffer>) -> Result<Self> {
        let mover = &mut Mover { place, settled };
        Ok(match self {
            Self::Linear(linear) => Self::Linear(linear.moved(mover)?.into()),
            Self::Fused(fused) => Self::Fused(fused.moved(mover)?.into()),
            Self::Grouped(grouped) => Self::Grouped(grouped.moved(mover)?.into()),
            Self::Moe(moe) => Self::Moe(moe.moved(mover)?.into()),
        })
    }

    /// What `each` makes of every array, in the order of [`moved`](Self::moved).
    pub fn arrays<T>(&self, each: impl Fn(Array) -> T) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.moved(false, &mut |array| {
            all.push(each(array));
            Ok(array.memory.clone())
        })?;
        Ok(all)
    }

    /// Every name that the weight checker or a reading back gives.
    pub fn names_mut(&mut self) -> Vec<&mut String> {
        match self {
            Self::Linear(linear) => linear.stack.names.iter_mut().collect(),
            Self::Fused(fused) => fused.names_mut(),
            Self::Grouped(grouped) => grouped.stack.names.iter_mut().collect(),
            Self::Moe(moe) => moe.names_mut(),
        }
    }

    /// As [`FusedLinear::prefetch_next`], from the codes of the next layer as rows of 128 bytes.
    pub fn prefetch(&mut self, lines: Tensor) {
        if let Self::Fused(fused) = self {
            *fused.lines.last_mut().expect("a layer has a product") = lines;
        }
    }

    /// Makes a block know its experts by the map that its memory holds. Such a view is not for launches.
    pub fn read_map(&mut self, stream: &Stream) -> Result<()> {
        if let Self::Moe(moe) = self { moe.read_map(stream) } else { Ok(()) }
    }

    /// Overwrites a block's expert map.
    pub fn write_map(&self, stream: &Stream, map: &[i32]) -> Result<()> {
        if let Self::Moe(moe) = self { moe.write_map(stream, map) } else { Err(other_kind()) }
    }

    /// Takes new weights at the old addresses. A refusal changes nothing.
    pub fn reload(&self, stream: &Stream, host: &Host) -> Result<()> {
        match (self, host) {
            (Self::Linear(linear), Host::Linear(layer)) => linear.reload(stream, layer),
            (Self::Fused(linear), Host::Fused(fused)) => linear.reload(stream, fused),
            (Self::Moe(moe), Host::Moe(block)) => moe.reload(stream, block),
            (Self::Grouped(grouped), Host::Grouped(layers)) => {
                let (stack, given) = (&grouped.stack, layers.len());
                if given != stack.names.len() {
                    return Err(invalid(format!("the stack has {} experts, not {given}", stack.names.len())));
                }
                let accepted = layers.iter().map(|layer| stack.accept(layer)).collect::<Result<Vec<_>>>()?;
                accepted.iter().enumerate().try_for_each(|(expert, layer)| stack.reload(stream, expert, layer))
            }
            _ => Err(other_kind()),
        }
    }

    /// How `matrix` quantizes its input.
    pub fn input_scheme(&self, matrix: Matrix) -> Result<Option<InputScheme>> {
        Ok(self.stack(matrix)?.0.plan.plan.scheme.input)
    }

    /// Packs tensors that are on the device. If one matrix is refused, those before it have been replaced.
    pub fn repack(&self, stream: &Stream, sources: Vec<(Matrix, CheckpointTensors)>) -> Result<()> {
        if let Self::Fused(fused) = self {
            return fused.reload_from_device(stream, &Vec::from_iter(sources.into_iter().map(|(_, tensors)| tensors)));
        }
        sources.iter().try_for_each(|(matrix, tensors)| match (self, *matrix, self.stack(*matrix)?) {
            (Self::Moe(moe), Matrix::Of(_, projection) | Matrix::Held(_, projection), (_, position)) => {
                moe.repack(stream, position, projection, tensors)
            }
            (_, _, (stack, expert)) => stack.reload_from_device(stream, expert, tensors),
        })
    }

    /// The stack of `matrix`, and its expert's position in the layer or the block.
    fn stack(&self, matrix: Matrix) -> Result<(&Stack, usize)> {
        let (moe, position, projection) = match (self, matrix) {
            (Self::Linear(linear), Matrix::At(0)) => return Ok((&linear.stack, 0)),
            (Self::Fused(fused), Matrix::At(at)) if at < fused.stacks.len() => return Ok((&fused.stacks[at], 0)),
            (Self::Grouped(grouped), Matrix::At(at)) if at < grouped.shape()[0] => return Ok((&grouped.stack, at)),
            (Self::Moe(moe), Matrix::Of(id, projection)) => (moe, moe.position(id)?, projection),
            (Self::Moe(moe), Matrix::Held(index, projection)) => (moe, moe.held(index as isize)?, projection),
            _ => return Err(invalid("there are tensors for more matrices than the layer has")),
        };
        Ok((moe.packed(position, projection)?, position))
    }

    /// All its weights, unpacked. Where it can be done they have the schemes of `packing`, which is its own.
    pub fn read(&self, stream: &Stream, packing: &Packing) -> Result<Host> {
        let mut host = packing.outline.placeholders()?;
        let schemes: Vec<_> = host.layers_mut().iter().map(|layer| layer.scheme.weights).collect();
        match (self, &mut host) {
            (Self::Linear(linear), Host::Linear(layer)) => *layer = linear.read_back(stream)?,
            (Self::Fused(linear), Host::Fused(fused)) => *fused = linear.read_back(stream)?,
            (Self::Moe(moe), Host::Moe(block)) => moe.read_into(stream, block)?,
            (Self::Grouped(grouped), Host::Grouped(layers)) => {
                for (expert, layer) in layers.iter_mut().enumerate() {
                    *layer = grouped.stack.read(stream, expert, true)?;
                }
            }
            _ => return Err(other_kind()),
        }
        host.layers_mut().into_iter().zip(schemes).for_each(|(layer, scheme)| conform::conform(layer, scheme));
        Ok(host)
    }

    /// Its entries, for the weight checker.
    pub fn live<'a>(&'a self, stream: &'a Stream) -> Result<LiveLayers<'a>> {
        let mut live = LiveLayers::new(stream);
        match self {
            Self::Linear(linear) => live.add(linear),
            Self::Fused(fused) => live.add_fused(fused),
            Self::Grouped(grouped) => live.add_stack(&grouped.stack),
            Self::Moe(moe) => live.add_moe(moe),
        }?;
        Ok(live)
    }
}

fn other_kind() -> bittile::Error {
    invalid("these weights are of another kind of layer")
}
