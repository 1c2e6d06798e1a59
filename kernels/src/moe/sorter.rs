//! Launches the sort of a call's slots, and says where its results lie.

use std::ops::Range;
use std::sync::LazyLock;

use bittile::lang::MatrixSpec;
use bittile::tune::Helpers;
use bittile::{Argument, Buffer, Device, Family, Result, Stream, Tensor, Tiling, Variant};
use bittile_formats::{DType, HostTensor};

use super::rules::TokenRules;
use crate::call::arena::{Arena, Region, aligned, loose};
use crate::device::experts::routing_specs;
use crate::device::experts::{
    FEW_SLOTS, Few, ORDER, RUNS, Slots, TILES, count_slots, place_slots, sort_few, sort_many,
};

pub(super) static TABLES: LazyLock<MatrixSpec> = LazyLock::new(|| loose(DType::I32, 3));
static SPANS: LazyLock<MatrixSpec> = LazyLock::new(|| loose(DType::I32, 2));

/// A run's count for each of `held` positions.
fn counts_spec(held: usize) -> MatrixSpec {
    aligned(DType::I32, held.next_multiple_of(4))
}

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
    /// Whether it is a counting sort.
    counts: bool,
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
        let few = rules.height_for_few(tokens).filter(fits).map(|height| Few {
            tokens: tokens as i32,
            height,
            stacks,
            merges: false,
        });
        let counts = rules.counting_sort.is_some_and(|most| tokens * slots.per_token(top_k as i32) as usize > most);
        Self { counts, slots, top_k, map: mapped.then(|| loose(DType::I32, slots.experts as usize)), few, tokens }
    }

    pub fn per_token(&self) -> usize {
        self.slots.per_token(self.top_k as i32) as usize
    }

    /// Its kernels, in order.
    pub fn variants(&self) -> Vec<(Family, Tiling)> {
        let ([ids, _], &Self { map, slots, .. }) = (routing_specs(self.top_k), self);
        let variants = if let Some(few) = &self.few {
            vec![(sort_few::family(ids, map, *ORDER, *TILES, slots, few.clone()), Tiling::default())]
        } else if self.counts {
            let counts = counts_spec(slots.held as usize);
            vec![
                (count_slots::family(ids, map, counts, slots), Tiling::new(1, 512, 1)),
                (place_slots::family(ids, map, *TABLES, counts, counts, *ORDER, *TILES, slots), Tiling::default()),
            ]
        } else {
            let at_once = if self.tokens * self.per_token() <= 1024 { 1024 } else { 4096 };
            vec![(sort_many::family(ids, map, *TABLES, *ORDER, *SPANS, *TILES, slots), Tiling::new(1, at_once, 1))]
        };
        variants.into_iter().map(|(family, tiling)| (family, tiling.warps(8))).collect()
    }

    pub fn build(&self, device: &Device, helpers: &Helpers, tables: &[Table]) -> Result<Sorter> {
        let described = self.few.is_none().then(|| Table::upload(device, tables)).transpose()?;
        Ok(Sorter {
            kernels: self.variants().into_iter().map(|variant| helpers.build(variant)).collect::<Result<_>>()?,
            described,
            tables: tables.len(),
            held: self.slots.held as usize,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Sorter {
    kernels: Vec<Variant>,
    described: Option<Tensor>,
    tables: usize,
    held: usize,
}

/// Where a sort's results lie in the workspace.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sorted {
    pub order: Region,
    pub tiles: Region,
    /// The experts' spans, or the runs' counts and next places.
    scratch: [Region; 2],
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
        let (order, length) = (arena.matrix(*ORDER, slots), most_tiles + 1);
        let scratch = match self.kernels.len() {
            1 => [arena.matrix(*SPANS, self.held); 2],
            _ => [(); 2].map(|()| arena.matrix(counts_spec(self.held), RUNS as usize)),
        };
        Sorted { order, scratch, tiles: arena.matrix(*TILES, self.tables * length), length }
    }

    pub fn launch(
        &self,
        stream: &Stream,
        ids: &Tensor,
        map: Option<&Tensor>,
        to: Sorted,
        workspace: &Buffer,
    ) -> Result<()> {
        let view = |region: Region| region.view(workspace);
        let views = [view(to.order)?, view(to.tiles)?, view(to.scratch[0])?, view(to.scratch[1])?];
        let ([order, tiles, first, second], ids, map) = (views.each_ref().map(Argument::from), ids.into(), map.into());
        match (&self.kernels[..], &self.described) {
            ([count, place], Some(tables)) => {
                count.launch(stream, &[ids, map, first])?;
                place.launch(stream, &[ids, map, tables.into(), first, second, order, tiles])
            }
            (kernels, Some(tables)) => kernels[0].launch(stream, &[ids, map, tables.into(), order, first, tiles]),
            (kernels, None) => kernels[0].launch(stream, &[ids, map, order, tiles]),
        }
    }
}
