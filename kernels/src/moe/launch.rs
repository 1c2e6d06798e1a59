//! The kernels of one kind of call to a block, and the order in which they run.

use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Result, Stream, Tensor, Tiling, Variant};

use bittile::lang::MatrixSpec;

use super::arena::{Arena, Region, aligned};
use super::plan::Call;
use super::product::{BuiltProduct, Extent, Operands, routing_specs};
use super::sorter::{Sorted, Sorter, Table};
use super::{DeviceRouting, Moe};
use crate::invalid;

#[derive(Clone, Debug)]
pub(super) struct Prepared {
    pub call: Call,
    /// Whether the router also sorts, and the two products of a bank share a table.
    few: bool,
    router: Option<Variant>,
    sorter: Sorter,
    tables: Vec<Table>,
    /// The two launches of a shared expert that is not quantized.
    plain: Vec<Variant>,
    pub products: Vec<BuiltProduct>,
    sum: Option<Variant>,
}

/// The workspace of one call.
pub(super) struct Layout {
    routing: [Region; 2],
    sorted: Sorted,
    outputs: Region,
    logits: Option<Region>,
    /// Where the banks' inner activations and their gains start, one over the other, and after them each product's scratch.
    inner: Arena,
    scratch: Arena,
    pub bytes: usize,
}

/// One call's arguments, which have been checked.
pub(super) struct Run<'a> {
    pub moe: &'a Moe,
    pub prepared: &'a Prepared,
    pub stream: &'a Stream,
    pub x: &'a Tensor,
    pub workspace: &'a Buffer,
    pub layout: Layout,
}

impl Moe {
    /// Compiles a call's kernels. `forced` may give the tiling of a product by its index.
    pub(super) fn build(&self, call: Call, forced: impl Fn(usize) -> Option<Tiling>) -> Result<Prepared> {
        let (device, plan, sort) = (self.device(), &self.plan, self.plan.sort(&call));
        let (mut products, mut tables) = (Vec::new(), Vec::new());
        let searches = plan.searches(&call);
        let helpers = Helpers::new(device, &searches)?;
        for (index, search) in searches.iter().enumerate() {
            let built =
                search.product.build(&helpers, &self.stacks_of(index)[0], search.choose(device, forced(index))?)?;
            if sort.few.is_none() || index % 2 == 0 {
                tables.push(Table { positions: plan.banks[index / 2].positions.clone(), height: built.tiling().m });
            }
            products.push(built);
        }
        let build = |variant| helpers.build(variant);
        Ok(Prepared {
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

impl Prepared {
    /// The index of a product's table, and the most tiles in it.
    fn table_of(&self, moe: &Moe, product: usize, tokens: usize) -> (usize, usize) {
        let index = if self.few { product / 2 } else { product };
        let table = &self.tables[index];
        (index, table.most_tiles(tokens * moe.plan.slots_among(&table.positions, self.call.top_k)))
    }

    pub fn layout(&self, moe: &Moe, tokens: usize) -> Layout {
        let (plan, mut arena) = (&moe.plan, Arena::default());
        let slots = tokens * plan.slots.per_token(self.call.top_k as i32) as usize;
        let tiles = |product| self.table_of(moe, product, tokens).1;
        let routing = routing_specs(self.call.top_k).map(|spec| arena.matrix(spec, tokens));
        let sorted = self.sorter.reserve(&mut arena, slots, (0..self.products.len()).map(tiles).max().unwrap_or(0));

        // The logits are dead before the first expert runs, so everything that follows lies over them.
        let mut routing_end = arena;
        let parts = self.router.as_ref().zip(plan.router).map(|(kernel, router)| (kernel.tiling().split, router));
        let logits = parts
            .map(|(split, router)| routing_end.matrix(router.logits(), tokens * (split * router.rule.terms) as usize));
        let outputs = arena.matrix(plan.outputs(&self.call), slots);
        let inner = arena;
        let of_banks = self.products.iter().step_by(2).map(|built| (built.product.out, built.product.gains, slots));
        let of_plain = plan.plain.map(|plain| (aligned(plan.dtype(), plain.inner), plain.gains, tokens));
        for (spec, gains, rows) in of_banks.chain(of_plain) {
            let mut own = inner;
            reserve_inner(&mut own, spec, gains, rows);
            arena.cover(own);
        }
        let scratch = arena;
        for (index, built) in self.products.iter().enumerate() {
            let (mut own, inputs) = (scratch, if index % 2 == 0 { tokens } else { slots });
            built.reserve(&mut own, Extent { inputs, slots, tiles: tiles(index) });
            arena.cover(own);
        }
        arena.cover(routing_end);
        Layout { routing, sorted, outputs, logits, inner, scratch, bytes: arena.end }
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

impl Run<'_> {
    /// The workspace's room for inner activations and their gains.
    fn inner(&self, spec: MatrixSpec, gains: Option<MatrixSpec>, rows: usize) -> Result<(Tensor, Option<Tensor>)> {
        let mut arena = self.layout.inner;
        let (values, gains) = reserve_inner(&mut arena, spec, gains, rows);
        Ok((values.view(self.workspace)?, gains.map(|gains| gains.view(self.workspace)).transpose()?))
    }

    /// The workspace's own room for a routing.
    pub fn own_routing(&self) -> Result<DeviceRouting> {
        let [ids, weights] = self.layout.routing.map(|region| region.view(self.workspace));
        Ok(DeviceRouting { ids: ids?, weights: weights? })
    }

    /// Writes `routing`, and says whether it is sorted too.
    pub fn route(&self, routing: &DeviceRouting) -> Result<bool> {
        let Self { moe, prepared, workspace, layout, .. } = self;
        let (Some(kernel), Some(router), Some(logits)) = (&prepared.router, &moe.router, layout.logits) else {
            return Err(invalid("this block has no router of its own; give it a routing with `forward_routed`"));
        };
        let [logits, order, tiles] =
            [logits, layout.sorted.order, layout.sorted.tiles].map(|part| part.view(workspace));
        let (logits, order, tiles) = (logits?, order?, tiles?);
        let [x, weight, vectors, logits, ids, weights] =
            [self.x, &router.weight, &router.vectors, &logits, &routing.ids, &routing.weights].map(Argument::from);
        let [map, order, tiles] =
            [moe.map.as_ref(), Some(&order), Some(&tiles)].map(|tensor| tensor.filter(|_| prepared.few).into());
        kernel.launch(self.stream, &[x, weight, vectors, logits, ids, weights, map, order, tiles])?;
        Ok(prepared.few)
    }

    /// Everything after the router.
    pub fn experts(&self, routing: &DeviceRouting, is_sorted: bool, out: &Tensor) -> Result<()> {
        let Self { moe, prepared, stream, workspace, layout, .. } = self;
        if !is_sorted {
            prepared.sorter.launch(stream, &routing.ids, moe.map.as_ref(), layout.sorted, workspace)?;
        }
        self.plain_expert()?;
        (0..prepared.products.len()).try_for_each(|index| self.product(index, routing, out))?;
        let Some(sum) = &prepared.sum else { return Ok(()) };
        let outputs = layout.outputs.view(workspace)?;
        sum.launch(stream, &[(&outputs).into(), (&routing.ids).into(), moe.map.as_ref().into(), out.into()])
    }

    fn plain_expert(&self) -> Result<()> {
        let &Self { moe, prepared, stream, x, workspace, ref layout } = self;
        let ([first, second], [gate, up, down]) = (&prepared.plain[..], &moe.plain[..]) else { return Ok(()) };
        let gains = moe.plan.plain.and_then(|plain| plain.gains);
        let (inner, gains) = self.inner(aligned(x.dtype(), gate.weight.rows()), gains, x.rows())?;
        let (all, top_k) = (layout.outputs.view(workspace)?, prepared.call.top_k);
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

    pub fn product(&self, index: usize, routing: &DeviceRouting, out: &Tensor) -> Result<()> {
        let Self { moe, prepared, workspace, layout, .. } = self;
        let (outputs, order) = (layout.outputs.view(workspace)?, layout.sorted.order.view(workspace)?);
        let gate_up = &prepared.products[index - index % 2].product;
        let (inner, gains) = self.inner(gate_up.out, gate_up.gains, order.rows())?;
        let (table, most) = prepared.table_of(moe, index, self.x.rows());
        let (x, to) = if index.is_multiple_of(2) { (self.x, &inner) } else { (&inner, &outputs) };
        let operands = Operands {
            stacks: moe.stacks_of(index),
            x: &x.into(),
            tiles: &layout.sorted.table(&layout.sorted.tiles.view(workspace)?, table, most)?,
            order: Some(&order),
            factors: Some(&routing.weights),
            out: to,
            total: [Some(&routing.ids), moe.map.as_ref(), Some(out)],
            gains: gains.as_ref(),
        };
        prepared.products[index].launch(self.stream, &operands, workspace, layout.scratch)
    }
}
