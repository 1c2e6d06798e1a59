//! Deals a block's experts to pools, and lists the passes that run them.

use std::ops::Range;

use bittile::{DeviceInfo, Result};
use bittile_formats::{Expert, Layer, MoeBlock, Regularized};

use super::projection::{Contents, HeldPlan};
use crate::weights::kind_of;

/// Experts of one scheme and shape, which share launches. Most blocks are a single pool, the shared expert included.
#[derive(Clone, Debug)]
pub(super) struct Pool {
    pub positions: Range<usize>,
    /// Its gate if it has one, up and down, among the block's stacks.
    pub stacks: Range<usize>,
    /// Whether gate and up each need an input of their own.
    pub apart: bool,
}

/// A matrix that passes read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// The block's input, behind any norm.
    Tokens,
    /// The tokens in the latent space.
    Latent,
    /// One of those two for each slot, times its weight.
    Weighed,
    /// Gate's or up's outputs in order, where only that one is quantized.
    Half,
    /// The inner activations, in order.
    Inner,
    /// The output of each slot.
    Slots,
    /// With a latent space: the sum of each token's slots, the shared expert's output, and the block's.
    Sum,
    Shared,
    Output,
}

/// One GEMM over a table of tiles.
#[derive(Clone, Debug)]
pub(super) struct Pass {
    /// The pool, unless it is a latent projection.
    pub pool: Option<usize>,
    pub positions: Range<usize>,
    /// One stack, or gate's and up's.
    pub stacks: Range<usize>,
    pub from: Place,
    pub to: Place,
}

/// One of the block's routed experts, or after those the shared one.
pub(super) fn member(block: &MoeBlock, index: usize) -> &Expert {
    block.experts.get(index).or(block.shared.as_ref()).expect("members are numbered from the block's experts")
}

/// Whether one staged input serves both layers.
pub(super) fn take_input_alike([gate, up]: [(&Layer, &Regularized); 2]) -> bool {
    (gate.0.scheme.input.is_none() || gate.0.input == up.0.input) && gate.1.columns == up.1.columns
}

/// How a block's layers lie on a device.
#[derive(Clone, Debug)]
pub(super) struct Pools {
    pub pools: Vec<Pool>,
    /// Those of each pool, and then any latent projections.
    pub stacks: Vec<HeldPlan>,
    /// The expert at each position, as an index for [`member`].
    pub members: Vec<usize>,
}

impl Pools {
    /// Also gives what each stack holds.
    pub fn new<'a>(gpu: &DeviceInfo, block: &'a MoeBlock, batch_invariant: bool) -> Result<(Self, Vec<Contents<'a>>)> {
        let kind = |index: usize| {
            let layers = member(block, index).layers().map(|layer| (kind_of(layer), layer.is_quantized()));
            // The shared expert works outside a latent space.
            (layers.collect::<Vec<_>>(), block.latent.is_some() && index == block.experts.len())
        };
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for index in 0..block.experts.len() + usize::from(block.shared.is_some()) {
            match groups.iter_mut().find(|group| kind(group[0]) == kind(index)) {
                Some(group) => group.push(index),
                None => groups.push(vec![index]),
            }
        }
        let (mut pools, mut stacks) = (Vec::<Pool>::new(), Vec::<(HeldPlan, Contents)>::new());
        for group in &groups {
            let (first, position) = (stacks.len(), pools.last().map_or(0, |pool| pool.positions.end));
            for which in 0..member(block, group[0]).layers().count() {
                let layers = group.iter().filter_map(|&index| member(block, index).layers().nth(which));
                stacks.push(HeldPlan::new(gpu, layers.collect(), batch_invariant)?);
            }
            let apart = match &stacks[first..] {
                [(HeldPlan::Packed(gate), gates), (HeldPlan::Packed(up), ups), _] => {
                    let alike =
                        |at: usize| take_input_alike([gates, ups].map(|(layers, packed)| (layers[at], &packed[at])));
                    gate.plan.input != up.plan.input || !(0..group.len()).all(alike)
                }
                _ => true,
            };
            pools.push(Pool { positions: position..position + group.len(), stacks: first..stacks.len(), apart });
        }
        for layer in block.latent.iter().flat_map(|latent| [&latent.to, &latent.from]) {
            stacks.push(HeldPlan::new(gpu, vec![layer], batch_invariant)?);
        }
        let (stacks, contents) = stacks.into_iter().unzip();
        Ok((Self { pools, stacks, members: groups.concat() }, contents))
    }

    /// The stacks of the latent projections, which are two or none.
    pub fn latent(&self) -> Range<usize> {
        self.pools.last().map_or(0, |pool| pool.stacks.end)..self.stacks.len()
    }

    /// The passes in the order in which they run. Latent projections take the slots at the position `shared`, which
    /// every token has.
    pub fn passes(&self, shared: Option<usize>, weights_input: bool) -> Vec<Pass> {
        let latent = shared.filter(|_| !self.latent().is_empty());
        let is_shared = |pool: &Pool| Some(pool.positions.start) == shared;
        // Only a quantized down projection can also sum the slots, so one of those comes last.
        let mut order: Vec<_> = self.pools.iter().enumerate().collect();
        order.sort_by_key(|(_, pool)| {
            (latent.is_some() && is_shared(pool), self.stacks[pool.stacks.end - 1].packed().is_some())
        });

        let mut passes = Vec::new();
        for (index, pool) in order {
            let pass =
                |stacks, from, to| Pass { pool: Some(index), positions: pool.positions.clone(), stacks, from, to };
            let (from, to) = match (is_shared(pool), latent) {
                (true, Some(_)) => (Place::Tokens, Place::Shared),
                (false, _) if weights_input => (Place::Weighed, Place::Slots),
                (_, Some(_)) => (Place::Latent, Place::Slots),
                (_, None) => (Place::Tokens, Place::Slots),
            };
            let (first, down) = (pool.stacks.start, pool.stacks.end - 1);
            let (packed, plain): (Vec<_>, Vec<_>) = (first..down).partition(|&at| self.stacks[at].packed().is_some());
            match (&packed[..], &plain[..]) {
                (&[packed], &[plain]) => {
                    passes.extend([
                        pass(packed..packed + 1, from, Place::Half),
                        pass(plain..plain + 1, from, Place::Inner),
                    ]);
                }
                _ => passes.push(pass(first..down, from, Place::Inner)),
            }
            passes.push(pass(down..down + 1, Place::Inner, to));
        }
        if let Some(position) = latent {
            let pass = |at: usize, from, to| Pass {
                pool: None,
                positions: position..position + 1,
                stacks: at..at + 1,
                from,
                to,
            };
            passes.insert(0, pass(self.latent().start, Place::Tokens, Place::Latent));
            passes.push(pass(self.latent().start + 1, Place::Sum, Place::Output));
        }
        passes
    }
}
