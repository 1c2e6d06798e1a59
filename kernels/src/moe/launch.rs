//! The kernels of one kind of call to a block, and the order in which they run.

use bittile::lang::MatrixSpec;
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Result, Stream, Tensor, Variant};

use super::plan::{BlockCall, DOWN, GATE_UP};
use super::sorter::{Sorted, Sorter, Table};
use super::{DeviceRouting, Moe};
use crate::call::arena::{Arena, Region, aligned};
use crate::device::experts::routing_specs;
use crate::invalid;
use crate::product::{BuiltProduct, Extent, Operands, ProductSearch};

#[derive(Clone, Debug)]
pub(super) struct BlockKernels {
    call: BlockCall,
    /// Whether the router also sorts, and the two products of a pool share a table.
    few: bool,
    router: Option<Variant>,
    sorter: Sorter,
    tables: Vec<Table>,
    /// The two launches of a shared expert that is not quantized.
    plain: Vec<Variant>,
    /// Gate and up, and down, of each pool.
    products: Vec<[BuiltProduct; 2]>,
    sum: Option<Variant>,
}

/// One product of a block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Which {
    pub pool: usize,
    /// `GATE_UP` or `DOWN`.
    pub half: usize,
}

impl Which {
    /// Those of that many pools, in the order in which they run.
    pub fn all(pools: usize) -> impl Iterator<Item = Self> {
        (0..pools).flat_map(|pool| [GATE_UP, DOWN].map(|half| Self { pool, half }))
    }
}

/// The workspace of one call.
pub(super) struct Regions {
    routing: [Region; 2],
    sorted: Sorted,
    outputs: Region,
    logits: Option<Region>,
    /// Where the pools' inner activations and their gains start, one over the other, and after them each product's scratch.
    inner: Arena,
    scratch: Arena,
    pub bytes: usize,
}

/// One call's arguments, which have been checked.
pub(super) struct Launcher<'a> {
    pub moe: &'a Moe,
    pub kernels: &'a BlockKernels,
    pub stream: &'a Stream,
    pub x: &'a Tensor,
    pub workspace: &'a Buffer,
    pub regions: Regions,
}

impl Moe {
    /// Compiles a call's kernels, with the products that `searches` give.
    pub(super) fn build(&self, call: BlockCall, searches: &[[ProductSearch; 2]]) -> Result<BlockKernels> {
        let (device, plan) = (self.device(), &self.plan);
        let sort = plan.sort(&call);
        let helpers = Helpers::new(device, searches.as_flattened())?;
        let mut products = Vec::new();
        let mut tables = Vec::new();
        for (pool, [gate_up, down]) in plan.pools.iter().zip(searches) {
            let both = [gate_up.build(device, &helpers)?, down.build(device, &helpers)?];
            let with_own_table = if sort.few.is_some() { &both[..1] } else { &both };
            let table =
                |product: &BuiltProduct| Table { positions: pool.positions.clone(), height: product.tiling().m };
            tables.extend(with_own_table.iter().map(table));
            products.push(both);
        }
        let build = |variant| helpers.build(variant);
        Ok(BlockKernels {
            call,
            few: sort.few.is_some(),
            router: plan.router_variant(&call).map(build).transpose()?,
            sorter: sort.build(device, &helpers, &tables)?,
            plain: plan.plain_variants(&call).into_iter().map(build).collect::<Result<_>>()?,
            sum: plan.sum_variant(&call).map(build).transpose()?,
            tables,
            products,
        })
    }
}

impl BlockKernels {
    /// The index of a product's table, and the most tiles in it.
    fn table_of(&self, moe: &Moe, which: Which, tokens: usize) -> (usize, usize) {
        let index = if self.few { which.pool } else { 2 * which.pool + which.half };
        let table = &self.tables[index];
        (index, table.most_tiles(tokens * moe.plan.slots_among(&table.positions, self.call.top_k)))
    }

    /// The inner activations of a pool, and their gains.
    fn inner_of(&self, pool: usize) -> (MatrixSpec, Option<MatrixSpec>) {
        let gate_up = &self.products[pool][GATE_UP].product;
        (gate_up.out, gate_up.grouped.and_then(|grouped| grouped.gains))
    }

    pub fn regions(&self, moe: &Moe, tokens: usize) -> Regions {
        let (plan, mut arena) = (&moe.plan, Arena::default());
        let slots = tokens * plan.slots.per_token(self.call.top_k as i32) as usize;
        let tiles = |which| self.table_of(moe, which, tokens).1;
        let all = || Which::all(self.products.len());
        let routing = routing_specs(self.call.top_k).map(|spec| arena.matrix(spec, tokens));
        let sorted = self.sorter.reserve(&mut arena, slots, all().map(tiles).max().unwrap_or(0));

        // The logits are dead before the first expert runs, so everything that follows lies over them.
        let mut routing_end = arena;
        let parts = self.router.as_ref().zip(plan.router).map(|(kernel, router)| (kernel.tiling().split, router));
        let logits = parts
            .map(|(split, router)| routing_end.matrix(router.logits(), tokens * (split * router.rule.terms) as usize));
        let outputs = arena.matrix(plan.outputs(&self.call), slots);
        let inner = arena;
        let of_pools =
            (0..self.products.len()).map(|pool| self.inner_of(pool)).map(|(spec, gains)| (spec, gains, slots));
        let of_plain = plan.plain.map(|plain| (aligned(plan.dtype(), plain.inner), plain.gains, tokens));
        for (spec, gains, rows) in of_pools.chain(of_plain) {
            let mut own = inner;
            reserve_inner(&mut own, spec, gains, rows);
            arena.cover(own);
        }
        let scratch = arena;
        for which in all() {
            let mut own = scratch;
            let inputs = if which.half == GATE_UP { tokens } else { slots };
            self.products[which.pool][which.half]
                .reserve(&mut own, Extent { inputs, slots, tiles: Some(tiles(which)) });
            arena.cover(own);
        }
        arena.cover(routing_end);
        Regions { routing, sorted, outputs, logits, inner, scratch, bytes: arena.end }
    }
}

fn reserve_inner(
    arena: &mut Arena,
    spec: MatrixSpec,
    gains: Option<MatrixSpec>,
    rows: usize,
) -> (Region, Option<Region>) {
    (arena.matrix(spec, rows), gains.map(|gains| arena.matrix(gains, rows)))
}

impl Launcher<'_> {
    /// The workspace's room for inner activations and their gains.
    fn inner(&self, spec: MatrixSpec, gains: Option<MatrixSpec>, rows: usize) -> Result<(Tensor, Option<Tensor>)> {
        let mut arena = self.regions.inner;
        let (values, gains) = reserve_inner(&mut arena, spec, gains, rows);
        Ok((values.view(self.workspace)?, gains.map(|gains| gains.view(self.workspace)).transpose()?))
    }

    /// The workspace's own room for a routing.
    pub fn own_routing(&self) -> Result<DeviceRouting> {
        let [ids, weights] = self.regions.routing.map(|region| region.view(self.workspace));
        Ok(DeviceRouting { ids: ids?, weights: weights? })
    }

    /// Writes `routing`, and says whether it is sorted too.
    pub fn route(&self, routing: &DeviceRouting) -> Result<bool> {
        let Self { moe, kernels, workspace, regions, .. } = self;
        let (Some(kernel), Some(router), Some(logits)) = (&kernels.router, &moe.router, regions.logits) else {
            return Err(invalid("this block has no router of its own; give it a routing with `forward_routed`"));
        };
        let [logits, order, tiles] =
            [logits, regions.sorted.order, regions.sorted.tiles].map(|part| part.view(workspace));
        let (logits, order, tiles) = (logits?, order?, tiles?);
        let [x, weight, vectors, logits, ids, weights] =
            [self.x, &router.weight, &router.vectors, &logits, &routing.ids, &routing.weights].map(Argument::from);
        let [map, order, tiles] =
            [moe.map.as_ref(), Some(&order), Some(&tiles)].map(|tensor| tensor.filter(|_| kernels.few).into());
        kernel.launch(self.stream, &[x, weight, vectors, logits, ids, weights, map, order, tiles])?;
        Ok(kernels.few)
    }

    /// Everything after the router.
    pub fn experts(&self, routing: &DeviceRouting, is_sorted: bool, out: &Tensor) -> Result<()> {
        let Self { moe, kernels, stream, workspace, regions, .. } = self;
        if !is_sorted {
            kernels.sorter.launch(stream, &routing.ids, moe.map.as_ref(), regions.sorted, workspace)?;
        }
        self.plain_expert()?;
        Which::all(kernels.products.len()).try_for_each(|which| self.product(which, routing, out))?;
        let Some(sum) = &kernels.sum else { return Ok(()) };
        let outputs = regions.outputs.view(workspace)?;
        sum.launch(stream, &[(&outputs).into(), (&routing.ids).into(), moe.map.as_ref().into(), out.into()])
    }

    fn plain_expert(&self) -> Result<()> {
        let &Self { moe, kernels, stream, x, workspace, ref regions } = self;
        let ([first, second], [gate, up, down]) = (&kernels.plain[..], &moe.plain[..]) else { return Ok(()) };
        let gains = moe.plan.plain.and_then(|plain| plain.gains);
        let (inner, gains) = self.inner(aligned(x.dtype(), gate.weight.rows()), gains, x.rows())?;
        let (all, top_k) = (regions.outputs.view(workspace)?, kernels.call.top_k);
        let (offset, stride) = (all.byte_offset() + top_k * all.row_stride_bytes(), (top_k + 1) * all.row_stride());
        let last_slots = Tensor::from_buffer(workspace.clone(), offset, all.dtype(), x.shape(), stride)?;
        first.launch(
            stream,
            &[Some(x), Some(&gate.weight), Some(&up.weight), Some(&inner), gains.as_ref()].map(Argument::from),
        )?;
        second.launch(
            stream,
            &[Some(&inner), Some(&down.weight), None, Some(&last_slots), gains.as_ref()].map(Argument::from),
        )
    }

    pub fn product(&self, which: Which, routing: &DeviceRouting, out: &Tensor) -> Result<()> {
        let Self { moe, kernels, workspace, regions, .. } = self;
        let outputs = regions.outputs.view(workspace)?;
        let order = regions.sorted.order.view(workspace)?;
        let (spec, gains) = kernels.inner_of(which.pool);
        let (inner, gains) = self.inner(spec, gains, order.rows())?;
        let (table, most) = kernels.table_of(moe, which, self.x.rows());
        let (gate_up, down) = moe.stacks[which.pool].split_at(2);
        let (stacks, x, to) = if which.half == GATE_UP { (gate_up, self.x, &inner) } else { (down, &inner, &outputs) };
        let operands = Operands {
            stacks,
            x: &x.into(),
            out: to,
            tiles: Some(&regions.sorted.table(&regions.sorted.tiles.view(workspace)?, table, most)?),
            order: Some(&order),
            factors: Some(&routing.weights),
            total: [Some(&routing.ids), moe.map.as_ref(), Some(out)],
            gains: gains.as_ref(),
        };
        kernels.products[which.pool][which.half].launch(self.stream, &operands, workspace, regions.scratch)
    }
}
