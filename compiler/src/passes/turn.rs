//! Turns dots round: `a · b` becomes the transpose of `bᵀ · aᵀ`. A transpose moves no data, so this only decides which
//! side the hardware takes from registers, and in which layout the sums come out.

use crate::ir::{Dot, Kernel, Op, Reindex, Type, Value};
use crate::plan::ways;

/// Turns those that are cheaper so.
pub(super) fn dots(kernel: &mut Kernel) {
    for value in ways::to_turn(kernel) {
        let Op::Dot(dot) = kernel[value].op else { unreachable!("only dots are turned") };
        let [a, b, acc] = [dot.b, dot.a, dot.acc].map(|operand| transpose(kernel, operand));
        let turned = define_as_transpose(kernel, value);
        kernel[turned].op = Op::Dot(Dot { a, b, acc, ..dot });
    }
    running_sums(kernel);
}

/// Has each loop carry a dot's sums the way round that the dot makes them, so that they are still its running sum.
pub(super) fn running_sums(kernel: &mut Kernel) {
    let pinned = kernel.pinned(Kernel::ROOT);
    for &owner in &pinned {
        let Op::For { body, ref initial, .. } = kernel[owner].op else { continue };
        for (index, start) in initial.clone().into_iter().enumerate() {
            let (sums, is_turned) = kernel.untransposed(kernel[body].yields[index]);
            if !matches!(kernel[sums].op, Op::Dot(_)) {
                continue;
            }
            kernel[body].yields[index] = sums;
            if is_turned {
                let result = kernel.nodes.iter().position(|node| node.op == Op::Result(owner, index));
                define_as_transpose(kernel, Value(result.expect("a loop has a result for each carried value") as u32));
                let parameter = kernel[body].parameters[index + 1];
                kernel[body].parameters[index + 1] = define_as_transpose(kernel, parameter);
                let start = transpose(kernel, start);
                let Op::For { initial, .. } = &mut kernel[owner].op else { unreachable!("matched above") };
                initial[index] = start;
            }
        }
    }
    for value in pinned {
        if let Op::Dot(dot) = kernel[value].op
            && let (acc, false) = kernel.untransposed(dot.acc)
        {
            kernel[value].op = Op::Dot(Dot { acc, ..dot });
        }
    }
}

fn transposed(Type { dtype, shape: [rows, cols] }: Type) -> Type {
    Type { dtype, shape: [cols, rows] }
}

fn transpose(kernel: &mut Kernel, value: Value) -> Value {
    kernel.pure(Op::Reindex(Reindex::Transpose, value), transposed(kernel[value].ty), kernel[value].site)
}

/// Moves the operation of `value` to a node of the transposed shape, which it gives. Its users see no change.
fn define_as_transpose(kernel: &mut Kernel, value: Value) -> Value {
    let turned = kernel.relocate(value);
    kernel[turned].ty = transposed(kernel[value].ty);
    kernel[value].op = Op::Reindex(Reindex::Transpose, turned);
    turned
}
