//! Orders a dot's M, N and K so that each operand reaches its registers by `ldmatrix`, or is there already.
//!
//! `ldmatrix` gives a lane 32 bits of a row, or transposed, 16 bits of two rows. Of elements under 16 bits that is more
//! neighbours than an instruction's fragment has, so the neighbours go to other registers of the same lane.

use crate::ir::{Factor, Kernel, Op};
use crate::layout::{MMA_ROWS, MmaPlan, Order};

/// Bits of the instruction's M and N that the lanes count.
const LANE_BITS: u32 = 3;

/// For the left side and the right one, of which those that are `staged` come from a ring.
pub(super) fn choose(kernel: &Kernel, plan: &MmaPlan, sides: [Factor; 2], staged: [bool; 2]) -> [Order; 3] {
    let is_direct = |side: usize| plan.kind.is_asynchronous() && staged[side] && sides[side].work == 0;
    // `wgmma` has its right side in registers all the same, and `tcgen05` a packed one.
    let is_read_by_lanes = |side: usize| match side {
        0 => !is_direct(0),
        _ => !is_direct(1) || !super::tensor::reads_as_it_lies(kernel, plan, sides[1]),
    };
    let stored_bits = |side: usize| match kernel[sides[side].source?].op {
        Op::Codes(packing, _) | Op::Decode(packing, ..) => Some(packing.operand.bits()),
        Op::Load(access) if staged[side] => Some(kernel[access.view].dtype.bits()),
        _ => None,
    };
    let is_packed = |side: usize| sides[side].is_packed(kernel);

    let warps = [(plan.warps[0] - 1) * MMA_ROWS, plan.warp_columns().sum()];
    let [m, n] = [0, 1].map(|side| match stored_bits(side).filter(|_| !sides[side].is_k_major) {
        Some(bits) if (bits < 16 || is_packed(side)) && is_read_by_lanes(side) => {
            across(plan.size[side], warps[side], 16 / bits)
        }
        _ => Order::default(),
    });

    let operand_bits = 32 / plan.per_word;
    let wish = |side: usize| match (sides[side].source.map(|tile| &kernel[tile].op), stored_bits(side)) {
        _ if !is_read_by_lanes(side) || is_packed(side) => Some(Order::default()),
        // Rows in another order meet bank conflicts, which only a narrow tile can afford.
        (_, Some(..16)) if !sides[side].is_k_major => None,
        (_, Some(bits)) if bits < operand_bits && operand_bits == 16 => Some(along(bits, plan.depth())),
        (_, Some(_)) => Some(Order::default()),
        (None | Some(Op::Load(_)), None) => None,
        (Some(_), None) => Some(if operand_bits == 8 { Order::of_bits(AS_SUMS_LIE) } else { Order::default() }),
    };
    let k = match [0, 1].map(wish) {
        [Some(left), Some(right)] if left != right => Order::default(),
        [left, right] => left.or(right).unwrap_or_default(),
    };
    [m, n, k]
}

/// In an 8-bit fragment a lane has four neighbours along K. Of sums it has two, and then two that are 8 further on.
const AS_SUMS_LIE: [u32; 4] = [0, 2, 3, 1];

/// For an axis of `size` along the rows of an operand that is read transposed, `together` elements at a time. `warps`
/// are its bits that the warps count. Each warp gets neighbours, which share packed words and scales.
fn across(size: u32, warps: u32, together: u32) -> Order {
    let mut rest: Vec<u32> = (LANE_BITS..size.trailing_zeros()).collect();
    rest.sort_by_key(|bit| warps >> bit & 1);
    match rest.split_at_checked(together.ilog2() as usize) {
        Some((near, far)) => Order::of_bits(near.iter().copied().chain(0..LANE_BITS).chain(far.iter().copied())),
        None => Order::default(),
    }
}

/// For K along the rows of an operand of `bits` that is widened to 16. A word's elements go to one lane. The two of a
/// register come from the same place in its halves, so that one mask takes both.
fn along(bits: u32, depth: u32) -> Order {
    match bits {
        8 => Order::of_bits([0, 3, 1, 2]),
        4 if depth.is_multiple_of(32) => Order::of_bits([3, 4, 0, 1, 2]),
        _ => Order::default(),
    }
}
