//! Replaces a live block's weights at their old addresses, reads them back, and shows them to the weight checker.

use bittile::{Result, Stream};
use bittile_formats::check::Snapshot;
use bittile_formats::{Expert, GateUp, Layer, MoeBlock};

use super::Moe;
use super::plan::{member, projections, take_input_alike};
use crate::weights::live::{Live, entries_of};
use crate::weights::{Accepted, Stack};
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
    stacks: &'a [Stack; 3],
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
        let held = |&position: &i32| usize::try_from(position).map_or(-1, |at| plan.members[at] as i32);
        let same_experts = block.expert_map.iter().copied().eq(plan.map.iter().map(held))
            && block.shared.is_some() == (plan.slots.shared.is_some() && plan.plain.is_none())
            && plain.map(|expert| expert.inner()) == plan.plain.map(|plain| plain.inner)
            && block.hidden() == plan.hidden()
            && block.experts.len() + usize::from(block.shared.is_some()) == plan.members.len();
        if !same_experts || block.activation != plan.pools[0].gated.activation {
            return Err(invalid(
                "cannot reload in place: the new block holds other experts, or has another activation",
            ));
        }
        let router = self.router.as_ref().map(|router| router.accept(&block.router)).transpose()?;
        let accept = |(position, &index)| self.place_at(position).accept(member(block, index));
        let experts = plan.members.iter().enumerate().map(accept).collect::<Result<Vec<_>>>()?;

        self.router.iter().zip(&router).try_for_each(|(router, new)| router.write(stream, new))?;
        let mut plain = self.plain.iter().zip(plain.into_iter().flat_map(|expert| &expert.weights));
        plain.try_for_each(|(layer, weight)| layer.write(stream, weight))?;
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
        let place = self.place(id)?;
        let ([gate, up, _], index) = (place.stacks, place.index);
        let shared = tensors.input.filter(|_| place.shares_input);
        if projection == Projection::Up && shared.is_some() && shared != Some(gate.read(stream, index, false)?.input) {
            return Err(invalid(
                "gate and up share their input scales here; reload the gate first, with the same ones",
            ));
        }
        place.stacks[projection as usize].reload_from_device(stream, index, tensors)?;
        shared.iter().filter(|_| projection == Projection::Gate).try_for_each(|new| up.store_input(stream, index, new))
    }

    /// One expert as the kernels see it, unpacked from the device. Its weights have the values that were loaded,
    /// though their scales may be repeated or in a wider type.
    pub fn read_back(&self, stream: &Stream, id: ExpertId) -> Result<Expert> {
        let place = self.place(id)?;
        place.expert(|stack| stack.read(stream, place.index, true))
    }

    fn place(&self, id: ExpertId) -> Result<Place<'_>> {
        let (position, name) = match id {
            ExpertId::Routed(id) => (self.plan.map.get(id).copied().filter(|&at| at >= 0), format!("expert {id}")),
            ExpertId::Shared => {
                (self.plan.slots.shared.filter(|_| self.plain.is_empty()), "quantized shared expert".into())
            }
        };
        Ok(self.place_at(position.ok_or_else(|| invalid(format!("this block holds no {name}")))? as usize))
    }

    fn place_at(&self, position: usize) -> Place<'_> {
        let at = self.plan.pools.partition_point(|pool| pool.positions.end <= position);
        let (pool, stored_as) = (&self.plan.pools[at], self.stored_as[position]);
        let index = position - pool.positions.start;
        Place { stacks: &self.stacks[at], index, shares_input: !pool.gated.apart, stored_as }
    }
}

impl Place<'_> {
    fn accept<'a>(self, expert: &'a Expert) -> Result<[Accepted<'a>; 3]> {
        let [gate, up, down] = [0, 1, 2].map(|which| self.stacks[which].accept(projections(expert)[which]));
        let layers = [gate?, up?, down?];
        if self.shares_input && !take_input_alike([0, 1].map(|which| (layers[which].layer, &layers[which].arranged))) {
            return Err(invalid(
                "cannot reload in place: the new gate and up differ in input scales or in act-order, and the old ones \
                 did not; load the block anew",
            ));
        }
        Ok(layers)
    }

    fn write(self, stream: &Stream, layers: &[Accepted; 3]) -> Result<()> {
        self.stacks.iter().zip(layers).try_for_each(|(stack, layer)| stack.reload(stream, self.index, layer))
    }

    fn expert(self, layer: impl Fn(&Stack) -> Result<Layer>) -> Result<Expert> {
        let [gate, up, down] = self.stacks.each_ref().map(layer);
        let mut expert = Expert::new(gate?, up?, down?)?;
        expert.stored_as = self.stored_as;
        Ok(expert)
    }
}

/// What a checkpoint stores as one layer: one projection, or gate and up together.
struct Stored<'a> {
    place: Place<'a>,
    stacks: &'a [Stack],
}

impl Stored<'_> {
    /// The layer as it is stored, from what `of` gives for each stack.
    fn layer(&self, of: impl Fn(&Stack) -> Result<Layer>) -> Result<Layer> {
        let [_, _] = self.stacks else { return of(&self.stacks[0]) };
        let down = &self.place.stacks[2];
        let of = |stack: &Stack| if std::ptr::eq(stack, down) { down.outline(self.place.index) } else { of(stack) };
        Ok(self.place.expert(of)?.stored_gate_up()?.expect("only a fused expert is shown as one layer"))
    }
}

impl Live for Stored<'_> {
    fn name(&self) -> String {
        let name = &self.stacks[0].names[self.place.index];
        if self.stacks.len() == 1 { name.clone() } else { GateUp::fused_name(name) }
    }

    fn outline(&self) -> Result<Snapshot> {
        let mut layer = self.stacks[0].outline(self.place.index)?;
        layer.name = self.name();
        Ok(entries_of(&layer))
    }

    fn read(&self, stream: &Stream, with_weights: bool) -> Result<Snapshot> {
        Ok(entries_of(&self.layer(|stack| stack.read(stream, self.place.index, with_weights))?))
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        self.stacks.iter().try_for_each(|stack| stack.scramble(stream, self.place.index, chosen, seed))
    }
}

impl<'a> LiveLayers<'a> {
    /// Adds a block's router and the layers of all its experts. Each must have a name of its own.
    pub fn add_moe(&mut self, moe: &'a Moe) -> Result<()> {
        moe.router.iter().try_for_each(|router| self.push(Box::new(router)))?;
        moe.plain.iter().try_for_each(|layer| self.push(Box::new(layer)))?;
        for place in (0..moe.plan.members.len()).map(|position| moe.place_at(position)) {
            let together = if place.stored_as == GateUp::Apart { 1 } else { 2 };
            place.stacks.chunks(together).try_for_each(|stacks| self.push(Box::new(Stored { place, stacks })))?;
        }
        Ok(())
    }
}
