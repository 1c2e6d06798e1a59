//! The kernels that take scales, offsets and multipliers out of blocks such as GGUF's. They follow the host reader's
//! table of bits, and give the host packer's bytes.

use bittile::lang::*;
use bittile::{Tiling, quant_kernel};
use bittile_formats::{BlockFloat, BlockFormat, Integers, PackedLayout};
use serde::Serialize;

const PANEL: i32 = PackedLayout::PANEL as i32;

/// Integer `index` of row `n`, whose blocks are the bytes of a row of `source`. Rows past its end give the inverted bits.
pub(super) fn read_integers(kind: Integers, source: Matrix<Any>, n: Tile<i32>, index: Tile<i32>) -> Tile<i32> {
    let (shape, count) = (n.shape(), kind.count as i32);
    let (start, index) = ((index >> count.ilog2() as i32) * kind.block_bytes as i32, index & (count - 1));
    kind.bits.iter().fold(Tile::full(shape, i32::from(kind.inverted)), |value, bits| {
        let [first, count, width, run, per_byte, to] =
            [bits.first, bits.count, bits.width, bits.run, bits.per_byte, bits.to].map(|field| field as i32);
        let own = index - first;
        let runs = own >> run.ilog2() as i32;
        let byte = bits.from[0] as i32 + (runs >> per_byte.ilog2() as i32) * run + (own & (run - 1));
        let shift = bits.from[1] as i32 + (runs & (per_byte - 1)) * width;
        let taken = (source.load([n, start + byte], shape).cast::<i32>() >> shift) & ((1 << width) - 1);
        value ^ (own.ge(0) & own.lt(count)).select(taken << to, 0)
    })
}

/// The scale or offset of `block` in row `n`. `source` has the scales' type, or for e8m0 bytes.
fn read_float(
    format: BlockFormat,
    float: BlockFloat,
    source: Matrix<Any>,
    n: Tile<i32>,
    block: Tile<i32>,
) -> Tile<f32> {
    let size = source.dtype().bits() as i32 / 8;
    let at = block * (format.codes.block_bytes as i32 / size) + float.at as i32 / size;
    let stored = source.load([n, at], n.shape()).cast::<f32>();
    if float.negated { stored * -1.0 } else { stored }
}

/// The row of N whose values lie in paired column `col`.
pub(super) fn unpaired(col: Tile<i32>) -> Tile<i32> {
    (col & -PANEL) + ((col & (PANEL - 1)) >> 1) + (col & 1) * 8
}

/// Packs one float of each row, or two side by side, for each `step` columns of K.
#[quant_kernel(grid = [out.rows(), out.cols().div_ceil(t.n)])]
pub(crate) fn repack_block_floats(
    source: Matrix<Any>,
    out: MatrixMut<Any>,
    format: BlockFormat,
    floats: (BlockFloat, Option<BlockFloat>),
    step: i32,
    t: Tiling,
) {
    let (row, first) = (block_id(0), block_id(1) * t.n);
    let (col, block) = (first + Tile::col_indices(t.n), (row * step / format.codes.count as i32).repeat_to([1, t.n]));
    let n = unpaired(col >> i32::from(floats.1.is_some()));
    let read = |float| read_float(format, float, source, n, block);
    let values = floats.1.map_or(read(floats.0), |second| (col & 1).gt(0).select(read(second), read(floats.0)));
    out.store([row, first], n.lt(source.rows()).select(values, 0.0).cast_to(out.dtype()));
}

/// Packs the multipliers, as bytes.
#[quant_kernel(grid = [out.rows(), out.cols().div_ceil(t.n)])]
pub(crate) fn repack_block_multipliers(
    source: Matrix<Any>,
    out: MatrixMut<u8>,
    format: BlockFormat,
    layout: PackedLayout,
    t: Tiling,
) {
    let (row, first, bits) = (block_id(0), block_id(1) * t.n, layout.multiplier_bits() as i32);
    let sizes = [layout.groups.map(|groups| groups.size), format.scheme.granularity.cols()];
    let [packed, stored] = sizes.map(|size| size.unwrap_or(1) as i32);
    let (col, group) = (first + Tile::col_indices(t.n), (row * packed / stored).repeat_to([1, t.n]));
    let wide = i32::from(layout.offsets && bits == 8);
    let n = unpaired(col >> wide);
    let kinds = [Some(format.scale), format.offset].into_iter().filter_map(|float| float?.multipliers);
    let both = (0..).zip(kinds).fold(Tile::zeros([1, t.n]), |both, (term, kind)| {
        both | (read_integers(kind, source, n, group) << (term * bits))
    });
    out.store([row, first], n.lt(source.rows()).select((both >> ((col & wide) * 8)) & 0xFF, 0).cast());
}

/// What a row's blocks may hold: a scale and an offset that, each times its `reach`, add up to at most `largest`.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Bound {
    /// The blocks in a row.
    pub blocks: i32,
    pub reach: [f32; 2],
    pub largest: f32,
}

/// Adds the number of blocks that are out of `bound` to the one element of `count`.
#[quant_kernel(grid = [source.rows().div_ceil(t.m), (bound.blocks + t.n - 1) / t.n])]
pub(crate) fn count_block_faults(
    source: Matrix<Any>,
    count: MatrixMut<i32>,
    format: BlockFormat,
    bound: Bound,
    t: Tiling,
) {
    let shape = [t.m, t.n];
    let n = (block_id(0) * t.m + Tile::row_indices(t.m)).repeat_to(shape);
    let block = (block_id(1) * t.n + Tile::col_indices(t.n)).repeat_to(shape);
    let floats = [Some(format.scale), format.offset].into_iter().flatten().zip(bound.reach);
    let worst = floats.fold(Tile::zeros(shape), |worst: Tile<f32>, (float, reach)| {
        worst + read_float(format, float, source, n, block).abs() * reach
    });
    let faults = worst.le(bound.largest).select(Tile::zeros(shape), 1).sum(1).sum(0);
    if when(faults.gt(0)) {
        count.atomic_add([0, 0], faults);
    }
}
