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

pub(crate) use gemm::{Rows, gate_up, grouped_gemm, plain_layer, sum_slots};
pub(super) use range::gain_columns;
pub(crate) use router::{Rule, SLICE_UNIT, route};
pub(crate) use slots::{Slots, TILE_FIELDS};
pub(crate) use sort::{FEW_SLOTS, Few, cut_into_tiles, sort_few, sort_many};
pub(super) use stage::{extremes_of_experts, stage_rows};

/// The side of a tile that holds `count` elements.
fn padded(count: i32) -> i32 {
    count.cast_unsigned().next_power_of_two().cast_signed()
}
