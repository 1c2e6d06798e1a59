//! Moves scales that do not change along K out of the loop, onto the finished sum. Leaves no `Dot::outer` behind.
//!
//! Integer products without group scales then add up in i32 all the way.

use bittile_formats::DType;

use crate::ir::{Binary, Dot, Kernel, Op, Type, Value};

pub(super) fn run(kernel: &mut Kernel) {
    for value in kernel.pinned(Kernel::ROOT) {
        let Op::Dot(dot) = kernel[value].op else { continue };
        let Some(outer) = dot.outer else { continue };
        let invariant = kernel[outer].region != kernel[value].region;
        match kernel.running_sum(&kernel.use_counts(), value).filter(|_| invariant) {
            Some((owner, index)) => scale_after_loop(kernel, value, dot, owner, index),
            None => scale_at_once(kernel, value, dot),
        }
    }
}

fn scale_after_loop(kernel: &mut Kernel, value: Value, dot: Dot, owner: Value, index: usize) {
    let unscaled_integers = !kernel.dtype(dot.b).is_float() && dot.factors() == [dot.a, dot.b];
    let dtype = if unscaled_integers && dot.sum_fits { DType::I32 } else { DType::F32 };
    let ty = Type { dtype, shape: kernel.shape(value) };
    let zero = kernel.pure(Op::Constant(0), ty, kernel[value].site);
    let Op::For { initial, .. } = &mut kernel[owner].op else { unreachable!("a running sum belongs to a loop") };
    let start = std::mem::replace(&mut initial[index], zero);
    kernel[value].op = Op::Dot(Dot { outer: None, ..dot });
    (kernel[value].ty, kernel[dot.acc].ty) = (ty, ty);

    let result = kernel.nodes.iter().position(|node| node.op == Op::Result(owner, index));
    let result = Value(result.expect("a loop has a result for each carried value") as u32);
    let sum = kernel.relocate(result);
    kernel[sum].ty = ty;
    redefine(kernel, result, start, sum, dot.outer);
}

fn scale_at_once(kernel: &mut Kernel, value: Value, dot: Dot) {
    let zero = kernel.pure(Op::Constant(0), kernel[value].ty, kernel[value].site);
    let sum = kernel.relocate(value);
    kernel[sum].op = Op::Dot(Dot { acc: zero, outer: None, ..dot });
    redefine(kernel, value, dot.acc, sum, dot.outer);
}

/// Makes `value` mean `start + sum * outer`.
fn redefine(kernel: &mut Kernel, value: Value, start: Value, sum: Value, outer: Option<Value>) {
    let (ty, site) = (kernel[value].ty, kernel[value].site);
    let scaled = Op::Binary(Binary::Mul, kernel.pure(Op::Cast(sum), ty, site), outer.expect("only scaled dots move"));
    kernel[value].op = match kernel[start].op {
        Op::Constant(0) => scaled,
        _ => Op::Binary(Binary::Add, start, kernel.pure(scaled, ty, site)),
    };
}
