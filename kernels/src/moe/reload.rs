//! Replaces a live block's weights at their old addresses, reads them back, and shows them to the weight checker.

use bittile::{Result, Stream};
use bittile_formats::check::Snapshot;
use bittile_formats::{Expert, GateUp, Layer, MoeBlock};

use super::Moe;
use super::pools::{member, take_input_alike};
use super::projection::{Held, Replacement, entries};
use super::tokens::{PreparationPlan, vectors};
use crate::weights::Stack;
use crate::weights::live::{Live, entries_of};
use crate::{CheckpointTensors, LiveLayers, invalid};

/// One expert of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExpertId {
    /// The one with this index at the router.
    Routed(usize),
    /// The one that every token passes through.
    Shared,
}

/// One layer of an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projection {
    /// The one that goes through the activation.
    Gate,
    /// The one that multiplies that.
    Up,
    /// The one back to the width of a token.
    Down,
}

/// Where an expert lies.
#[derive(Clone, Copy)]
struct Place<'a> {
    /// Any gate, up and down.
    stacks: &'a [Held],
    index: usize,
    /// Whether its up projection reads the input that is staged for its gate.
    shares_input: bool,
    stored_as: GateUp,
}

impl Moe {
    /// Takes the router and all experts of `block`, after the stream's earlier work, and waits for it.
    ///
    /// No device address changes, so prepared kernels and captured graphs stay valid. The schemes, the shapes and the
    /// experts that are held must be the same. A block that is refused leaves the old one as it was.
    pub fn reload(&self, stream: &Stream, block: &MoeBlock) -> Result<()> {
        block.validate()?;
        let (plan, plain) = (&self.plan, block.plain_shared.as_ref());
        let held = |&position: &i32| usize::try_from(position).map_or(-1, |at| plan.held.members[at] as i32);
        let same_experts = block.expert_map.iter().copied().eq(plan.map.iter().map(held))
            && block.shared.is_some() == (plan.has_shared && plan.plain.is_none())
            && plain.map(|expert| expert.inner()) == plan.plain.map(|plain| plain.inner)
            && block.hidden() == plan.hidden()
            && block.experts.len() + usize::from(block.shared.is_some()) == plan.held.members.len();
        if !same_experts || block.activation != plan.activation {
            return Err(invalid(
                "cannot reload in place: the new block holds other experts, or has another activation",
            ));
        }
        let new = (PreparationPlan::new(block), block.weights_input, block.latent.is_some());
        if new != (plan.preparation, plan.weights_input, plan.has_latent()) {
            return Err(invalid(
                "cannot reload in place: the new block differs in its norms, its shared expert's gate, its latent space \
                 or where it applies routing weights",
            ));
        }
        let router = self.router.as_ref().map(|router| router.accept(&block.router)).transpose()?;
        let accept = |(position, &index)| self.place_at(position).accept(member(block, index));
        let experts = plan.held.members.iter().enumerate().map(accept).collect::<Result<Vec<_>>>()?;
        let latent = block.latent.iter().flat_map(|latent| [&latent.to, &latent.from]);
        let latent = self.stacks[plan.held.latent()].iter().zip(latent).map(|(stack, layer)| stack.accept(layer));
        let latent = latent.collect::<Result<Vec<_>>>()?;

        self.router.iter().zip(&router).try_for_each(|(router, new)| router.write(stream, new))?;
        let plain = self.plain.iter().zip(plain.into_iter().flat_map(|expert| &expert.weights));
        let vectors = self.vectors.iter().flatten().zip(vectors(block).into_iter().flatten().map(|new| &new.values));
        plain.chain(vectors).try_for_each(|(tensor, new)| tensor.write(stream, new))?;
        latent.iter().try_for_each(|layer| layer.write(stream, 0))?;
        experts.iter().enumerate().try_for_each(|(position, layers)| self.place_at(position).write(stream, layers))
    }

    /// As [`reload`](Self::reload), for one expert.
    pub fn reload_expert(&self, stream: &Stream, id: ExpertId, expert: &Expert) -> Result<()> {
        let place = self.place(id)?;
        place.write(stream, &place.accept(expert)?)
    }

    /// As [`reload`](Self::reload), for one layer whose tensors are already on the device. Kernels check and pack
    /// them there. Each column stays in its group: new act-order indices have to come through the host.
    ///
    /// Where gate and up were loaded with equal input scales, they share them: new ones come with the gate.
    pub fn reload_from_device(
        &self,
        stream: &Stream,
        id: ExpertId,
        projection: Projection,
        tensors: &CheckpointTensors,
    ) -> Result<()> {
        self.repack(stream, self.position(id)?, projection, tensors)
    }

    pub(crate) fn repack(
        &self,
        stream: &Stream,
        position: usize,
        projection: Projection,
        tensors: &CheckpointTensors,
    ) -> Result<()> {
        let (place, stack) = (self.place_at(position), self.packed(position, projection)?);
        let (index, packed) = (place.index, |which| self.packed(position, which).ok());
        let shared =
            tensors.input.zip(packed(Projection::Gate).zip(packed(Projection::Up))).filter(|_| place.shares_input);
        if let Some((new, (gate, _))) = shared.filter(|_| projection == Projection::Up)
            && new != gate.read(stream, index, false)?.input
        {
            return Err(invalid(
                "gate and up share their input scales here; reload the gate first, with the same ones",
            ));
        }
        stack.reload_from_device(stream, index, tensors)?;
        let follows = shared.filter(|_| projection == Projection::Gate);
        follows.map_or(Ok(()), |(new, (_, up))| up.store_input(stream, index, &new))
    }

    /// One expert as the kernels see it, unpacked from the device. Its weights have the values that were loaded,
    /// though their scales may be repeated or in a wider type.
    pub fn read_back(&self, stream: &Stream, id: ExpertId) -> Result<Expert> {
        self.read_at(stream, self.position(id)?)
    }

    pub(super) fn read_at(&self, stream: &Stream, position: usize) -> Result<Expert> {
        let place = self.place_at(position);
        place.expert(|stack| stack.read(stream, place.index, true))
    }

    pub(crate) fn packed(&self, position: usize, projection: Projection) -> Result<&Stack> {
        let stacks = self.place_at(position).stacks;
        let stack = (projection as usize + stacks.len()).checked_sub(3).and_then(|at| stacks[at].packed());
        stack.ok_or_else(|| {
            invalid(format!("this expert has no quantized {projection:?} projection; use `reload_expert`"))
        })
    }

    fn place(&self, id: ExpertId) -> Result<Place<'_>> {
        Ok(self.place_at(self.position(id)?))
    }

    pub(crate) fn position(&self, id: ExpertId) -> Result<usize> {
        let (position, name) = match id {
            ExpertId::Routed(id) => (self.plan.map.get(id).copied().filter(|&at| at >= 0), format!("expert {id}")),
            ExpertId::Shared => (
                self.plan.slots.shared.filter(|_| self.plan.has_shared && self.plain.is_empty()),
                "quantized shared expert".into(),
            ),
        };
        Ok(position.ok_or_else(|| invalid(format!("this block holds no {name}")))? as usize)
    }

    fn place_at(&self, position: usize) -> Place<'_> {
        let at = self.plan.held.pools.partition_point(|pool| pool.positions.end <= position);
        let (pool, stored_as) = (&self.plan.held.pools[at], self.stored_as[position]);
        let index = position - pool.positions.start;
        Place { stacks: &self.stacks[pool.stacks.clone()], index, shares_input: !pool.apart, stored_as }
    }
}

impl<'a> Place<'a> {
    fn accept(self, expert: &'a Expert) -> Result<Vec<Replacement<'a>>> {
        if expert.layers().count() != self.stacks.len() {
            return Err(invalid("cannot reload in place: only one of the old expert and the new one has a gate"));
        }
        let layers = self.stacks.iter().zip(expert.layers()).map(|(stack, layer)| stack.accept(layer));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        if let [Replacement::Packed(_, gate), Replacement::Packed(_, up), _] = &layers[..]
            && self.shares_input
            && !take_input_alike([gate, up].map(|own| (own.layer, &own.arranged)))
        {
            return Err(invalid(
                "cannot reload in place: the new gate and up differ in input scales or in act-order, and the old ones \
                 did not; load the block anew",
            ));
        }
        Ok(layers)
    }

    fn write(self, stream: &Stream, layers: &[Replacement]) -> Result<()> {
        layers.iter().try_for_each(|layer| layer.write(stream, self.index))
    }

    fn expert(self, layer: impl Fn(&Held) -> Result<Layer>) -> Result<Expert> {
        let mut expert = match self.stacks {
            [gate, up, down] => Expert::new(layer(gate)?, layer(up)?, layer(down)?)?,
            ungated => Expert::ungated(layer(&ungated[0])?, layer(&ungated[1])?)?,
        };
        expert.stored_as = self.stored_as;
        Ok(expert)
    }
}

/// What a checkpoint stores as one layer: one projection, or the gate and up of a `place` together.
struct Stored<'a> {
    place: Option<Place<'a>>,
    stacks: &'a [Held],
    index: usize,
}

impl Stored<'_> {
    /// The layer as it is stored, from what `of` gives for each stack.
    fn layer(&self, of: impl Fn(&Held) -> Result<Layer>) -> Result<Layer> {
        let (Some(place), [_, _]) = (self.place, self.stacks) else { return of(&self.stacks[0]) };
        let down = &place.stacks[2];
        let of = |stack: &Held| if std::ptr::eq(stack, down) { down.outline(self.index) } else { of(stack) };
        Ok(place.expert(of)?.stored_gate_up()?.expect("only a fused expert is shown as one layer"))
    }
}

impl Live for Stored<'_> {
    fn name(&self) -> String {
        let name = self.stacks[0].name(self.index);
        if self.stacks.len() == 1 { name.to_owned() } else { GateUp::fused_name(name) }
    }

    fn outline(&self) -> Result<Snapshot> {
        let mut layer = self.stacks[0].outline(self.index)?;
        layer.name = self.name();
        Ok(entries_of(&layer))
    }

    fn read(&self, stream: &Stream, with_weights: bool) -> Result<Snapshot> {
        entries(&self.layer(|stack| stack.read(stream, self.index, with_weights))?)
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        self.stacks.iter().try_for_each(|stack| stack.scramble(stream, self.index, chosen, seed))
    }
}

impl<'a> LiveLayers<'a> {
    /// Adds a block's router, its vectors and all its layers. Each must have a name of its own.
    pub fn add_moe(&mut self, moe: &'a Moe) -> Result<()> {
        moe.router.iter().flat_map(|router| router.parts()).try_for_each(|part| self.push(Box::new(part)))?;
        moe.plain.iter().chain(moe.vectors.iter().flatten()).try_for_each(|tensor| self.push(Box::new(tensor)))?;
        for place in (0..moe.plan.held.members.len()).map(|position| moe.place_at(position)) {
            let together = if matches!(place.stored_as, GateUp::Apart | GateUp::Ungated) { 1 } else { 2 };
            let stored = |stacks| Stored { place: Some(place), stacks, index: place.index };
            place.stacks.chunks(together).try_for_each(|stacks| self.push(Box::new(stored(stacks))))?;
        }
        let mut latent = moe.stacks[moe.plan.held.latent()].chunks(1);
        latent.try_for_each(|stacks| self.push(Box::new(Stored { place: None, stacks, index: 0 })))
    }
}
