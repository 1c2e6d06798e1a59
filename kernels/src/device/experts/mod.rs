//! The device side of a mixture of experts.
//!
//! Each token has a *slot* for each expert that it goes to, and the shared expert's comes last. Sorting the slots by
//! expert gives their *order*, in which an expert's rows lie together with no padding. A table of *tiles* then cuts
//! each expert's rows into pieces that one block multiplies.

mod choice;
mod counting;
mod epilogue;
mod gemm;
mod plain;
mod range;
mod router;
mod slots;
mod sort;
mod stage;
mod tokens;

use std::sync::LazyLock;

use bittile::lang::MatrixSpec;
use bittile_formats::DType;
pub(crate) use choice::CHOOSING_WARPS;
pub(crate) use counting::{RUNS, count_slots, place_slots};
pub(crate) use epilogue::{QUANTIZED_AT_ONCE, Rows, activate};
pub(crate) use gemm::{gate_up, grouped_gemm, sum_slots};
pub(crate) use plain::{plain_gate_up, plain_gemm, plain_layer};
pub(crate) use router::{Extras, Rule, SLICE_UNIT, route};
pub(crate) use slots::Slots;
pub(crate) use sort::{FEW_SLOTS, Few, cut_into_tiles, sort_few, sort_many};
pub(crate) use stage::{extremes_of_experts, stage_rows};
pub(crate) use tokens::{
    Copies, Duties, TOKEN_FACTORS, WIDEST_TOKEN, prepare_tokens, weigh_and_quantize, weigh_inputs,
};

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
