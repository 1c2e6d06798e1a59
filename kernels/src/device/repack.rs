//! The kernels that turn a checkpoint's tensors into packed arrays. They follow the host packer's placement table,
//! and give its bytes.

use bittile::lang::*;
use bittile::{Tiling, quant_kernel};
use bittile_formats::{DType, Encoding, Integers, PackedLayout, Placement};
use serde::Serialize;

use super::repack_blocks::{read_integers, unpaired};

const PANEL: i32 = PackedLayout::PANEL as i32;
const UNIT: i32 = PackedLayout::UNIT as i32;

/// How a checkpoint stores small integers that are indexed by a row of N and a column (or group) of K.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Stored {
    pub bits: i32,
    /// Whether neighbours in the bit stream differ in N, not in K.
    pub along_n: bool,
    /// Whether a stream runs down a column of the tensor, not along a row.
    pub down: bool,
    pub packing: Packing,
}

/// How the values of one line lie in its words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum Packing {
    /// End to end.
    Dense,
    /// The same, after GPTQ has subtracted one.
    LessOne,
    /// The same, with the even ones of each eight first, as in AWQ.
    Interleaved,
    /// As many as fit each word whole.
    Padded,
    /// Each 32 as planes of 4, 2 and 1 bits, the lowest first.
    Planar,
    /// Scattered over blocks, among their scales.
    Blocks(Integers),
}

impl Stored {
    /// The unsigned values at `n` and `k`. A tensor of i8 holds one signed value per byte.
    fn read(self, tensor: Matrix<Any>, n: Tile<i32>, k: Tile<i32>) -> Tile<i32> {
        let (shape, bits) = (n.shape(), self.bits);
        let (line, index) = if self.along_n { (k, n) } else { (n, k) };
        let load = |at| tensor.load(if self.down { [at, line] } else { [line, at] }, shape).cast::<i32>();
        if tensor.dtype() == DType::I8 {
            return load(index) + (1 << (bits - 1));
        }
        let (width, mask, less_one) = (tensor.dtype().bits() as i32, (1 << bits) - 1, self.packing == Packing::LessOne);
        let index = match self.packing {
            Packing::Padded => return (load(index / (width / bits)) >> (index % (width / bits) * bits)) & mask,
            Packing::Planar if bits < 8 => {
                let plane = |size: i32| {
                    let (below, at) = (bits & -(2 * size), (index & 31) * size);
                    ((load((index >> 5) * bits + below + (at >> 5)) >> (at & 31)) & ((1 << size) - 1)) << below
                };
                let sizes = [4, 2, 1].into_iter().filter(|size| bits & size != 0);
                return sizes.fold(Tile::zeros(shape), |value, size| value | plane(size));
            }
            Packing::Blocks(kind) => return read_integers(kind, tensor, n, k),
            Packing::Interleaved => (index & !7) | ((index & 7) >> 1) | ((index & 1) << 2),
            Packing::Dense | Packing::LessOne | Packing::Planar => index,
        };
        let (element, shift) = ((index * bits) >> width.trailing_zeros() as i32, (index * bits) & (width - 1));
        if width % bits == 0 {
            // GPTQ subtracts from the whole word, so that a zero borrows from its neighbour.
            let ones = if less_one { (u32::MAX / mask as u32) as i32 } else { 0 };
            return ((load(element) + ones) >> shift) & mask;
        }
        let taken = (width - shift).min(bits);
        let low = (load(element) >> shift) & ((Tile::full(shape, 1) << taken) - 1);
        ((low | (load(element + 1) << taken)) + i32::from(less_one)) & mask
    }
}

/// Where a checkpoint keeps the value that belongs to a row of N and a group.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct PerGroup {
    /// N.
    pub rows: i32,
    /// How many rows share one.
    pub block: i32,
    /// Whether the tensor is groups x N.
    pub transposed: bool,
}

impl PerGroup {
    /// Rows past N give zero bits.
    pub(super) fn load(self, tensor: Matrix<Any>, n: Tile<i32>, group: Tile<i32>) -> Tile<Any> {
        let row = n.lt(self.rows).select(n / self.block, -1);
        tensor.load(if self.transposed { [group, row] } else { [row, group] }, n.shape())
    }
}

/// Packs the codes of `t.n` rows and one unit of K. `zeros` are the packed zero points, which padding must equal.
#[quant_kernel(grid = [out.rows(), (w.n as i32 + t.n - 1) / t.n])]
pub(crate) fn repack_codes(
    source: Matrix<Any>,
    columns: Option<Matrix<i32>>,
    zeros: Option<Matrix<u8>>,
    out: MatrixMut<i32>,
    storage: Stored,
    w: WeightsSpec,
    t: Tiling,
) {
    let (table, unit, shape) = (w.layout.placement(), block_id(0), [1, 2 * t.n]);
    let (lane, panel) =
        (Tile::col_indices(shape[1]) & 31, block_id(1) * (t.n / PANEL) + (Tile::col_indices(shape[1]) >> 5));
    let code_at = |register: u32, slot: u32| {
        let (row, col) = table.position(0, register, slot);
        let n = panel * PANEL + (lane >> 2) + row as i32;
        let k = unit * UNIT + (lane & 3) * table.slots() as i32 + col as i32;
        let padding = zeros.map_or(i32::from(w.layout.code.nearest(0.0)).into_tile(), |zeros| {
            let group = w.layout.groups.map_or(0.into_tile(), |groups| (k / groups.size as i32).min(zeros.rows() - 1));
            zeros.load([group, panel * PANEL + (lane >> 2) * 2 + row as i32 / 8], shape).cast()
        });
        let original = columns.map_or(k, |columns| columns.load((0, k), shape));
        let live = n.lt(w.n as i32) & k.lt(w.k as i32) & original.ge(0);
        live.select(storage.read(source, n, original), padding)
    };

    let mut words = vec![Tile::zeros(shape); table.bits as usize];
    for (index, register) in (0..).zip(&table.registers) {
        let in_slot = |slot| field(&table, code_at(index, slot)) << (register.offset + slot * table.slot) as i32;
        let value = (1..table.slots()).fold(in_slot(0), |value, slot| value | in_slot(slot));
        for piece in &register.pieces {
            words[piece.word as usize] |= match piece.shift {
                right @ 0.. => (value >> right) & (piece.mask >> right) as i32,
                left => (value & piece.mask as i32) << -left,
            };
        }
    }
    for (word, bits) in (0..).zip(words) {
        out.store([unit, (panel * table.bits as i32 + word) * 32 + lane], bits);
    }
}

/// `Placement::field`, on a tile.
fn field(table: &Placement, code: Tile<i32>) -> Tile<i32> {
    let (top, to_top) = (1 << (table.bits - 1), (table.slot - table.bits) as i32);
    match table.encoding {
        Encoding::Unsigned => code,
        Encoding::Signed => (code ^ top) << to_top,
        Encoding::Float { magnitude_at } => ((code & top) << to_top) | ((code & (top - 1)) << magnitude_at as i32),
    }
}

/// Packs group scales, or zero points if `storage` is given. `groups` names the checkpoint's group for each row of `out`.
///
/// Scales are folded if there are `bases`, one for each row of N. From f32 to bytes, they are powers of two.
#[quant_kernel(grid = [out.rows(), out.cols().div_ceil(t.n)])]
#[allow(clippy::too_many_arguments)]
pub(crate) fn repack_groups(
    source: Matrix<Any>,
    groups: Matrix<i32>,
    out: MatrixMut<Any>,
    place: PerGroup,
    storage: Option<Stored>,
    per_panel: bool,
    bases: Option<Matrix<i32>>,
    t: Tiling,
) {
    let (row, first) = (block_id(0), block_id(1) * t.n);
    let (col, group) = (first + Tile::col_indices(t.n), groups.get((0, row)).repeat_to([1, t.n]));
    let n = if per_panel { col * PANEL } else { unpaired(col) };
    let values = match storage {
        Some(storage) => n.lt(place.rows).select(storage.read(source, n / place.block, group), 0).cast_to(out.dtype()),
        None => {
            let (scales, (low, high)) = (place.load(source, n, group), PackedLayout::FOLDED_SCALES.into_inner());
            let bytes = match bases {
                Some(bases) => {
                    let folded = (scales.cast::<i32>() - bases.load((0, n), [1, t.n])).clamp(low, high);
                    Some(n.lt(place.rows).select(folded, 0))
                }
                None => (source.dtype().bits() > out.dtype().bits()).then(|| scales.cast::<f32>().to_bits() >> 23),
            };
            bytes.map_or_else(|| scales.cast_to(out.dtype()), |bytes| bytes.cast_to(out.dtype()))
        }
    };
    out.store([row, first], values);
}

/// Writes one f32 per row of N: the value in `source`, or 1, with the global scale applied.
#[quant_kernel(grid = [out.cols().div_ceil(t.n)])]
pub(crate) fn repack_rows(
    source: Option<Matrix<Any>>,
    globals: Option<Matrix<f32>>,
    out: MatrixMut<f32>,
    place: PerGroup,
    exponents: bool,
    divides: bool,
    t: Tiling,
) {
    let (first, shape) = (block_id(0) * t.n, [1, t.n]);
    let n = first + Tile::col_indices(t.n);
    let mut values = source.map_or(Tile::full(shape, 1.0), |source| {
        let stored = place.load(source, n, Tile::zeros(shape));
        if exponents { Tile::from_bits((stored.cast::<i32>() << 23).max(1 << 22)) } else { stored.cast() }
    });
    if let Some(globals) = globals {
        let global = globals.load([n.min(globals.rows() - 1), Tile::zeros(shape)], shape);
        values = if divides { values / global } else { values * global };
    }
    out.store((0, first), n.lt(place.rows).select(values, 0.0));
}

/// The values that a tensor may hold.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Allowed {
    pub low: f32,
    pub high: f32,
    /// Whether the tensor is the bytes of 8-bit floats, whose sign does not count.
    pub without_sign: bool,
    pub powers_of_two: bool,
}

/// Adds the number of elements of `values` that are not `allowed` to the one element of `count`.
#[quant_kernel(grid = [values.rows().div_ceil(t.m), values.cols().div_ceil(t.n)])]
pub(crate) fn count_faults(values: Matrix<Any>, count: MatrixMut<i32>, allowed: Allowed, t: Tiling) {
    let (row, col) = (block_id(0) * t.m, block_id(1) * t.n);
    let stored = values.load([row, col], [t.m, t.n]);
    let value = if allowed.without_sign { (stored.cast::<i32>() & 0x7F).cast::<f32>() } else { stored.cast() };
    let inside = (row + Tile::row_indices(t.m)).lt(values.rows()) & (col + Tile::col_indices(t.n)).lt(values.cols());
    let mut is_allowed = value.ge(allowed.low) & value.le(allowed.high);
    if allowed.powers_of_two {
        // The smallest e8m0 is a subnormal f32.
        is_allowed &= (value.to_bits() & 0x7F_FFFF).eq(0) | value.eq(allowed.low);
    }
    let faulty = inside & !is_allowed;
    let faults = faulty.select(Tile::full([t.m, t.n], 1), 0).sum(1).sum(0);
    if when(faults.gt(0)) {
        count.atomic_add([0, 0], faults);
    }
}
