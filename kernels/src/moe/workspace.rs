//! Where the matrices of one call to a block lie in its workspace.

use bittile::lang::ActivationsSpec;
use bittile::{Buffer, QuantizedTensor, Result};
use bittile_formats::DType;

use super::Moe;
use super::launch::{BlockKernels, BuiltPass};
use super::pools::Place;
use super::sorter::Sorted;
use super::staging::Staged;
use crate::call::arena::{Arena, Region, aligned};
use crate::device::experts::routing_specs;
use crate::product::Extent;

/// Quantized activations in a workspace.
#[derive(Clone, Copy)]
pub(super) struct QuantizedRegion {
    offset: usize,
    spec: ActivationsSpec,
    rows: usize,
}

impl QuantizedRegion {
    fn new(arena: &mut Arena, spec: ActivationsSpec, rows: usize) -> Self {
        Self { offset: arena.activations(spec, rows), spec, rows }
    }

    pub fn view(self, workspace: &Buffer) -> Result<QuantizedTensor> {
        QuantizedTensor::in_buffer(workspace, self.offset, self.spec, self.rows)
    }
}

/// What the passes of one pool hand on to each other.
#[derive(Clone, Copy)]
pub(super) struct PoolRegions {
    pub inner: Region,
    pub gains: Option<Region>,
    pub half: Option<Region>,
    pub quantized: Option<QuantizedRegion>,
}

pub(super) struct Regions {
    pub routing: [Region; 2],
    pub sorted: Sorted,
    /// The tokens behind the norm, their factors, and their quantized forms.
    pub normed: Option<Region>,
    pub factors: Option<Region>,
    pub quantized: [Option<QuantizedRegion>; 2],
    pub logits: Option<Region>,
    pub outputs: Region,
    /// Each slot's input times its weight, as it is or quantized.
    pub weighed: Option<Region>,
    pub staged_slots: Option<QuantizedRegion>,
    /// With a latent space: the tokens in it, the sum of their slots, and the shared expert's output.
    pub latent: Option<[Region; 3]>,
    /// Where the pools' regions start, one over the other, and after them each product's scratch.
    pub inner: Arena,
    pub scratch: Arena,
    pub bytes: usize,
}

impl BlockKernels {
    pub fn regions(&self, moe: &Moe, tokens: usize) -> Regions {
        let (plan, mut arena) = (&moe.plan, Arena::default());
        let slots = tokens * plan.slots.per_token(self.call.top_k as i32) as usize;
        let tiles = |pass| self.table_of(moe, pass, tokens).1;
        let routing = routing_specs(self.call.top_k).map(|spec| arena.matrix(spec, tokens));
        let sorted = self.sorter.reserve(&mut arena, slots, (0..self.passes.len()).map(tiles).max().unwrap_or(0));
        let prepared = &self.preparations[usize::from(self.router.is_some())];
        let [normed, factors] = [prepared.normed, prepared.factors].map(|spec| Some(arena.matrix(spec?, tokens)));
        let mut staged = |staged: Option<Staged>, cols: usize, rows: usize| {
            staged.map(|own| QuantizedRegion::new(&mut arena, own.plan.spec(cols as u32), rows * own.rows_per_token()))
        };
        let quantized = self.staged_tokens.map(|form| staged(form, plan.hidden(), tokens));
        let staged_slots = staged(self.staged_slots, plan.width, slots);

        // The logits are dead before the first expert runs, so everything that follows lies over them.
        let mut routing_end = arena;
        let parts = self.router.as_ref().zip(plan.router).map(|(kernel, router)| (kernel.tiling().split, router));
        let logits = parts
            .map(|(split, router)| routing_end.matrix(router.logits(), tokens * (split * router.rule.terms) as usize));
        let outputs = arena.matrix(plan.outputs(&self.call), slots);
        let narrow = aligned(plan.dtype(), plan.width);
        let weighed = (plan.weights_input && staged_slots.is_none()).then(|| arena.matrix(narrow, slots));
        let latent = plan.has_latent().then(|| [narrow, narrow, aligned(DType::F32, plan.hidden())]);
        let latent = latent.map(|specs| specs.map(|spec| arena.matrix(spec, tokens)));

        if self.shared_with_router {
            arena.cover(routing_end);
        }
        let inner = arena;
        for pool in (0..plan.held.pools.len()).map(Some).chain(plan.plain.map(|_| None)) {
            let mut own = inner;
            self.reserve_pool(moe, &mut own, pool, tokens);
            arena.cover(own);
        }
        let scratch = arena;
        for (index, (pass, built)) in plan.passes.iter().zip(&self.passes).enumerate() {
            let BuiltPass::Packed(product) = built else { continue };
            let mut own = scratch;
            let inputs = if matches!(pass.from, Place::Inner | Place::Weighed) { slots } else { tokens };
            product.reserve(&mut own, Extent { inputs, slots, tiles: Some(tiles(index)) });
            arena.cover(own);
        }
        arena.cover(routing_end);
        let bytes = arena.end;
        Regions {
            routing,
            sorted,
            normed,
            factors,
            quantized,
            logits,
            outputs,
            weighed,
            staged_slots,
            latent,
            inner,
            scratch,
            bytes,
        }
    }

    /// For a pool, or with none for the shared expert that is not quantized.
    pub fn reserve_pool(&self, moe: &Moe, arena: &mut Arena, pool: Option<usize>, tokens: usize) -> PoolRegions {
        let plan = &moe.plan;
        let writer =
            |place| plan.passes.iter().position(|pass| pool.is_some() && (pass.pool, pass.to) == (pool, place));
        let Some(index) = writer(Place::Inner) else {
            let (inner, gains) = plan.plain.map_or((0, None), |plain| (plain.inner, plain.gains));
            let inner = arena.matrix(aligned(plan.dtype(), inner), tokens);
            return PoolRegions {
                inner,
                gains: gains.map(|spec| arena.matrix(spec, tokens)),
                half: None,
                quantized: None,
            };
        };
        let (pass, slots) = (&plan.passes[index], tokens * plan.slots.per_token(self.call.top_k as i32) as usize);
        let spec = |place| plan.spec(place, pass, &self.call);
        let next = self.passes[index].next_input().map(|next| next.spec(spec(Place::Inner).cols));
        PoolRegions {
            inner: arena.matrix(spec(Place::Inner), slots),
            gains: plan.gains(pass).map(|spec| arena.matrix(spec, slots)),
            half: writer(Place::Half).map(|_| arena.matrix(spec(Place::Half), slots)),
            quantized: next.map(|spec| QuantizedRegion::new(arena, spec, slots)),
        }
    }
}
