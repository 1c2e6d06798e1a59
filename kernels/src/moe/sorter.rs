//! Launches the sort of a call's slots, and says where its results lie.

use std::ops::Range;
use std::sync::LazyLock;

use bittile::lang::MatrixSpec;
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Device, Family, Result, Stream, Tensor, Tiling, Variant};
use bittile_formats::{DType, HostTensor};

use super::rules::TokenRules;
use crate::call::arena::{Arena, Region, loose};
use crate::device::experts::routing_specs;
use crate::device::experts::{FEW_SLOTS, Few, ORDER, Slots, TILES, sort_few, sort_many};

pub(super) static TABLES: LazyLock<MatrixSpec> = LazyLock::new(|| loose(DType::I32, 3));
static SPANS: LazyLock<MatrixSpec> = LazyLock::new(|| loose(DType::I32, 2));

/// One table of tiles.
#[derive(Clone, Debug)]
pub(super) struct Table {
    pub positions: Range<usize>,
    pub height: i32,
}

impl Table {
    /// The most tiles that `rows` rows can make, however they fall on the experts.
    pub fn most_tiles(&self, rows: usize) -> usize {
        crate::product::most_tiles(rows, self.positions.len(), self.height as usize)
    }

    /// The rows that the kernels take as `tables`.
    pub fn upload(device: &Device, tables: &[Self]) -> Result<Tensor> {
        let fields = |table: &Self| [table.positions.start as i32, table.positions.end as i32, table.height];
        let values: Vec<i32> = tables.iter().flat_map(fields).collect();
        Tensor::from_host(device, &HostTensor::from_i32(&[tables.len(), 3], &values)?)
    }
}

/// Everything that a sort is specialised on.
#[derive(Clone, Debug)]
pub(super) struct Sort {
    pub slots: Slots,
    pub top_k: usize,
    pub map: Option<MatrixSpec>,
    /// Set if one block does it.
    pub few: Option<Few>,
    tokens: usize,
}

impl Sort {
    /// The sort of up to about `tokens` tokens among `stacks` of positions. `forced` are tilings that the caller has set.
    pub fn new(
        rules: &TokenRules,
        slots: Slots,
        [tokens, top_k]: [usize; 2],
        mapped: bool,
        stacks: &[Range<usize>],
        forced: &[Tiling],
    ) -> Self {
        let fits = |&height: &i32| {
            let suits = |t: &Tiling| t.m == height && t.persistent == 0;
            tokens as i32 * slots.per_token(top_k as i32) <= FEW_SLOTS && stacks.len() <= 4 && forced.iter().all(suits)
        };
        let stacks = stacks.iter().map(|stack| [stack.start as i32, stack.end as i32]).collect();
        let few = rules.height_for_few(tokens).filter(fits).map(|height| Few { tokens: tokens as i32, height, stacks });
        Self { slots, top_k, map: mapped.then(|| loose(DType::I32, slots.experts as usize)), few, tokens }
    }

    pub fn per_token(&self) -> usize {
        self.slots.per_token(self.top_k as i32) as usize
    }

    pub fn variant(&self) -> (Family, Tiling) {
        let [ids, _] = routing_specs(self.top_k);
        if let Some(few) = &self.few {
            return (
                sort_few::family(ids, self.map, *ORDER, *TILES, self.slots, few.clone()),
                Tiling::default().warps(8),
            );
        }
        let at_once = if self.tokens * self.per_token() <= 1024 { 1024 } else { 4096 };
        let family = sort_many::family(ids, self.map, *TABLES, *ORDER, *SPANS, *TILES, self.slots);
        (family, Tiling::new(1, at_once, 1).warps(8))
    }

    pub fn build(&self, device: &Device, helpers: &Helpers, tables: &[Table]) -> Result<Sorter> {
        let described = self.few.is_none().then(|| Table::upload(device, tables)).transpose()?;
        Ok(Sorter {
            kernel: helpers.build(self.variant())?,
            described,
            tables: tables.len(),
            held: self.slots.held as usize,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Sorter {
    kernel: Variant,
    described: Option<Tensor>,
    tables: usize,
    held: usize,
}

/// Where a sort's results lie in the workspace.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sorted {
    pub order: Region,
    pub tiles: Region,
    spans: Region,
    length: usize,
}

impl Sorted {
    /// Table `index` of all `tiles`, with room for `most` tiles.
    pub fn table(&self, tiles: &Tensor, index: usize, most: usize) -> Result<Tensor> {
        tiles.slice_rows(index * self.length..=index * self.length + most)
    }
}

impl Sorter {
    /// Room for `slots` slots, which make at most `most_tiles` tiles in any table.
    pub fn reserve(&self, arena: &mut Arena, slots: usize, most_tiles: usize) -> Sorted {
        let (order, spans, length) = (arena.matrix(*ORDER, slots), arena.matrix(*SPANS, self.held), most_tiles + 1);
        Sorted { order, spans, tiles: arena.matrix(*TILES, self.tables * length), length }
    }

    pub fn launch(
        &self,
        stream: &Stream,
        ids: &Tensor,
        map: Option<&Tensor>,
        to: Sorted,
        workspace: &Buffer,
    ) -> Result<()> {
        let views = [to.order.view(workspace)?, to.spans.view(workspace)?, to.tiles.view(workspace)?];
        let [order, spans, tiles] = views.each_ref().map(Argument::from);
        match &self.described {
            None => self.kernel.launch(stream, &[ids.into(), map.into(), order, tiles]),
            Some(tables) => self.kernel.launch(stream, &[ids.into(), map.into(), tables.into(), order, spans, tiles]),
        }
    }
}
