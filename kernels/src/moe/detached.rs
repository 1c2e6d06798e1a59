//! What a block needs to live in a caller's memory: moving there, and taking its whole state from there.

use bittile::{Result, Stream};
use bittile_formats::{HostTensor, Latent, MoeBlock};

use super::Moe;
use super::projection::Held;
use crate::invalid;
use crate::weights::Mover;

impl Moe {
    pub(crate) fn moved(&self, mover: &mut Mover) -> Result<Self> {
        let of_pools = self.plan.held.pools.iter().enumerate().flat_map(|(index, pool)| {
            let number = if index == 0 { String::new() } else { index.to_string() };
            ["gate", "up", "down"][3 - pool.stacks.len()..].iter().map(move |role| format!("{role}{number}_"))
        });
        let prefixes = of_pools.chain(["to_latent_".into(), "from_latent_".into()]);
        let stacks = self.stacks.iter().zip(prefixes).map(|(stack, prefix)| stack.moved(mover, &prefix));
        let stacks = stacks.collect::<Result<_>>()?;
        let plain = self.plain.iter().zip(["shared_gate_proj", "shared_up_proj", "shared_down_proj"]);
        let plain = plain.map(|(tensor, name)| tensor.moved(mover, name)).collect::<Result<_>>()?;
        let mut vector =
            |index: usize, name| self.vectors[index].as_ref().map(|own| own.moved(mover, name)).transpose();
        Ok(Self {
            vectors: [vector(0, "input_norm")?, vector(1, "shared_expert_gate")?],
            router: self.router.as_ref().map(|router| router.moved(mover)).transpose()?,
            map: mover.optional("expert_map", 1, &self.map)?,
            name: self.name.clone(),
            device: self.device.clone(),
            plan: self.plan.clone(),
            stored_as: self.stored_as.clone(),
            prepared: self.prepared.shared(),
            stacks,
            plain,
        })
    }

    pub(crate) fn names_mut(&mut self) -> Vec<&mut String> {
        let tensors = self.plain.iter_mut().chain(self.vectors.iter_mut().flatten()).map(|tensor| &mut tensor.name);
        let router = self.router.iter_mut().flat_map(|router| router.names_mut());
        let layers = self.stacks.iter_mut().flat_map(Held::names_mut);
        [&mut self.name].into_iter().chain(router).chain(tensors).chain(layers).collect()
    }

    /// Takes the expert map that its memory holds, for everything but launches.
    pub(crate) fn read_map(&mut self, stream: &Stream) -> Result<()> {
        let Some(map) = &self.map else { return Ok(()) };
        let is_held = |position: i32| (0..self.plan.held.members.len() as i32).contains(&position);
        let positions = map.to_host(stream)?.to_i32()?;
        self.plan.map = positions.into_iter().map(|position| if is_held(position) { position } else { -1 }).collect();
        Ok(())
    }

    /// Overwrites the expert map, which is like [`MoeBlock::expert_map`].
    pub(crate) fn write_map(&self, stream: &Stream, map: &[i32]) -> Result<()> {
        let Some(table) = &self.map else {
            return Err(invalid("this block holds every expert in order, so its kernels read no expert map"));
        };
        if map.len() != self.plan.experts() {
            return Err(invalid(format!(
                "the expert map has {} entries for {} experts",
                map.len(),
                self.plan.experts()
            )));
        }
        let position = |&index: &i32| if index == -1 { Ok(-1) } else { self.held(index as isize).map(|at| at as i32) };
        let positions = map.iter().map(position).collect::<Result<Vec<_>>>()?;
        table.upload(stream, HostTensor::from_i32(&table.shape(), &positions)?.bytes())
    }

    /// The position of the routed expert that has this `index` among those that the block holds.
    pub(crate) fn held(&self, index: isize) -> Result<usize> {
        let members = &self.plan.held.members;
        let routed = members.len() - usize::from(self.plan.has_shared && self.plain.is_empty());
        let position = members.iter().position(|&member| member < routed && member as isize == index);
        position
            .ok_or_else(|| invalid(format!("this block holds {routed} routed experts, and {index} is none of them")))
    }

    /// Gives a block of this outline the values that the device holds.
    pub(crate) fn read_into(&self, stream: &Stream, block: &mut MoeBlock) -> Result<()> {
        let members = &self.plan.held.members;
        for (position, &member) in members.iter().enumerate() {
            let expert = block.experts.get_mut(member).or(block.shared.as_mut());
            *expert.expect("the outline has these experts") = self.read_at(stream, position)?;
        }
        let member = |&position: &i32| usize::try_from(position).map_or(-1, |at| members[at] as i32);
        block.expert_map = self.plan.map.iter().map(member).collect();
        if let [to, from] = &self.stacks[self.plan.held.latent()] {
            block.latent = Some(Latent::new(to.read(stream, 0, true)?, from.read(stream, 0, true)?));
        }
        if let Some(router) = &self.router {
            let outline = std::mem::replace(&mut block.router, router.read(stream)?);
            block.router.norm.iter_mut().zip(outline.norm).for_each(|(norm, known)| norm.epsilon = known.epsilon);
        }
        let vectors = [block.input_norm.as_mut().map(|norm| &mut norm.weight), block.shared_gate.as_mut()];
        let vectors = vectors.into_iter().flatten().map(|vector| &mut vector.values);
        let values = vectors.chain(block.plain_shared.iter_mut().flat_map(|expert| &mut expert.weights));
        for (values, tensor) in values.zip(self.vectors.iter().flatten().chain(&self.plain)) {
            *values = tensor.values(stream)?;
        }
        Ok(())
    }
}
