//! The device side of a mixture of experts.
//!
//! Each token has a *slot* for each expert that it goes to, and the shared expert's comes last. Sorting the slots by
//! expert gives their *order*, in which an expert's rows lie together with no padding. A table of *tiles* then cuts
//! each expert's rows into pieces that one block multiplies.

mod gemm;
mod range;
mod router;
mod slots;
mod sort;
mod stage;

use std::sync::LazyLock;

use bittile::lang::MatrixSpec;
use bittile_formats::DType;
pub(crate) use gemm::{Rows, activate, gate_up, grouped_gemm, plain_layer, sum_slots};
pub(crate) use router::{Rule, SLICE_UNIT, route};
pub(crate) use slots::Slots;
pub(crate) use sort::{FEW_SLOTS, Few, cut_into_tiles, sort_few, sort_many};
pub(crate) use stage::{extremes_of_experts, stage_rows};

use crate::call::arena::{aligned, loose};

/// The order of the slots, and a table of tiles.
pub(crate) static ORDER: LazyLock<MatrixSpec> = LazyLock::new(|| loose(DType::I32, 1));
pub(crate) static TILES: LazyLock<MatrixSpec> = LazyLock::new(|| aligned(DType::I32, slots::TILE_FIELDS as usize));

/// The gains of rows of `inner` activations.
pub(crate) fn gains_spec(inner: usize) -> MatrixSpec {
    loose(DType::F32, range::gain_columns(inner))
}

/// The specs of a routing's ids and weights.
pub(crate) fn routing_specs(top_k: usize) -> [MatrixSpec; 2] {
    [DType::I32, DType::F32].map(|dtype| loose(dtype, top_k))
}

/// The side of a tile that holds `count` elements.
fn padded(count: i32) -> i32 {
    count.cast_unsigned().next_power_of_two().cast_signed()
}
