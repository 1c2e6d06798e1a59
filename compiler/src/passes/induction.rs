//! Computes a position that a loop advances by the same amount in each trip from the loop's index instead, so that the
//! loads which it positions can run ahead. It runs as tracing ends, since warnings depend on it.

use bittile_formats::DType;

use crate::ir::{Binary, Facts, Kernel, Op, Reindex, Type, Value};

pub(crate) fn run(kernel: &mut Kernel) {
    for owner in kernel.pinned(Kernel::ROOT) {
        let Op::For { bounds: [first, _, step], ref initial, body } = kernel[owner].op else { continue };
        for (index, start) in initial.clone().into_iter().enumerate() {
            let (carried, next) = (kernel[body].parameters[index + 1], kernel[body].yields[index]);
            let (op, amount) = match kernel[next].op {
                Op::Binary(op @ (Binary::Add | Binary::Sub), a, b) if a == carried => (op, b),
                Op::Binary(Binary::Add, a, b) if b == carried => (Binary::Add, a),
                _ => continue,
            };
            let (ty, site) = (kernel[carried].ty, kernel[carried].site);
            if ty.dtype != DType::I32 || kernel[amount].region == body || !positions_a_load(kernel, carried) {
                continue;
            }
            let done = kernel.pure(Op::Binary(Binary::Sub, kernel[body].parameters[0], first), Type::INDEX, site);
            let trips = kernel.pure(Op::Binary(Binary::DivUnsigned, done, step), Type::INDEX, site);
            let trips = kernel.pure(Op::Reindex(Reindex::Repeat, trips), ty, site);
            let distance = kernel.pure(Op::Binary(Binary::Mul, trips, amount), ty, site);
            kernel[body].parameters[index + 1] = kernel.relocate(carried);
            kernel[carried].op = Op::Binary(op, start, distance);
            // What was computed from it may now be known to be aligned.
            for value in (carried.0..kernel.nodes.len() as u32).map(Value) {
                let zeros = Facts::of(kernel, &kernel[value].op, kernel[value].ty).zeros;
                kernel[value].facts.zeros = kernel[value].facts.zeros.max(zeros);
            }
        }
    }
}

fn positions_a_load(kernel: &Kernel, value: Value) -> bool {
    let positions =
        kernel.nodes.iter().filter(|node| matches!(node.op, Op::Load(_))).flat_map(|node| node.op.operands());
    kernel.reach(positions, Op::is_pure).contains(&value)
}
