//! Joins the two blocks of a cluster along N into a *pair*, whose MMAs are one instruction.
//!
//! Each block keeps its own weights and sums, but only half of the tokens: both tensor cores read both halves. That
//! halves what the tokens cost of shared memory, which a multicast does not.

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use super::StagedLoop;
use super::sharing::same_along;
use super::tensor::TensorDot;
use crate::Tiling;
use crate::ir::{Kernel, Op, Value};
use crate::layout::SharedLayout;

/// Whether a pair has an instruction for that many rows.
pub(super) fn exists(tiling: Tiling, rows: u32, operand: DType) -> bool {
    tiling.cluster == [1, 2, 1] && rows.is_multiple_of(if operand == DType::I8 { 32 } else { 16 })
}

/// Halves the tokens' tiles if all of `dots` can run in pairs, and says whether they can. A kernel has no other MMAs
/// on `tcgen05` beside those of pairs.
pub(super) fn join(
    kernel: &Kernel,
    uses: &[u32],
    loops: &mut [StagedLoop],
    dots: &FxHashMap<Value, TensorDot>,
) -> bool {
    let operands = |value: &Value| if let Op::Dot(dot) = kernel[*value].op { Some((*value, dot)) } else { None };
    let all: Vec<_> = dots.keys().filter_map(operands).collect();
    let readers = |load: Value| all.iter().filter(|(_, dot)| dot.a == load).count() as u32;
    let can_join = all.iter().all(|&(value, dot)| {
        let tile = loops.iter().flat_map(|staged| &staged.tiles).find(|tile| tile.load == dot.a);
        exists(kernel.tiling, kernel.shape(value)[0], kernel.dtype(dot.b))
            && tile.is_some_and(|tile| tile.multicast.is_some())
            && uses[usize::from(dot.a)] == readers(dot.a)
            && same_along(kernel, kernel[value].region, dot.a_scales.as_slice())[1]
    });
    for staged in loops.iter_mut().filter(|staged| can_join && dots.values().any(|dot| dot.owner == staged.owner)) {
        for tile in &mut staged.tiles {
            tile.multicast = None;
            if readers(tile.load) > 0 {
                let [rows, cols] = tile.layout.shape;
                (tile.layout, tile.is_half) = (SharedLayout { shape: [rows / 2, cols], ..tile.layout }, true);
            }
        }
    }
    can_join
}
