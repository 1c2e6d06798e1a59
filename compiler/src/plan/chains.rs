//! Finds the dots that take over the registers of an earlier one's sums.

use crate::ir::{Binary, Kernel, Op, Value};

/// How a dot follows the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sequel {
    /// It adds to the same accumulator, which may have been scaled in between.
    Accumulates,
    /// Both are terms of one sum. This is that sum so far, which is computed first.
    IsAddedTo(Value),
}

pub(super) fn sequel(kernel: &Kernel, live: &[Value], value: Value) -> Option<Sequel> {
    let Op::Dot(dot) = kernel[value].op else { return None };
    let body = &kernel[kernel[value].region].body;
    let (earlier, later) = body.split_at(body.iter().position(|&own| own == value)?);
    let size = |tile: Value| kernel.shape(tile)[0] * kernel.shape(tile)[1];
    let made_from = |tile: Value| kernel.reach([tile], Op::is_pure);
    let has_sums = |cone: &[Value]| {
        let is_like = |&own: &Value| matches!(kernel[own].op, Op::Dot(_)) && size(own) == size(value);
        cone.iter().any(|own| earlier.contains(own) && is_like(own))
    };
    let sums_in = |tile: Value| kernel.reach([tile], |op| op.is_elementwise() || op.is_transpose());
    if has_sums(&sums_in(dot.acc)) {
        return Some(Sequel::Accumulates);
    }
    let is_ready = |tile: Value| {
        let is_late = |own: Value| later.contains(if let Op::Result(of, _) = &kernel[own].op { of } else { &own });
        !made_from(tile).into_iter().any(is_late)
    };
    let is_sum = |tile: Value| matches!(kernel[tile].op, Op::Binary(Binary::Add, ..));
    live.iter().filter(|&&sum| is_sum(sum) && size(sum) == size(value)).find_map(|&sum| {
        let [left, right] = kernel[sum].op.operands()[..] else { return None };
        let fits = |&(before, term): &(Value, Value)| {
            is_sum(before) && sums_in(term).contains(&value) && has_sums(&sums_in(before)) && is_ready(before)
        };
        [(left, right), (right, left)].into_iter().find(fits).map(|(before, _)| Sequel::IsAddedTo(before))
    })
}
