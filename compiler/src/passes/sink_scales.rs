//! Moves scales that do not change along K out of the loop, onto the finished sum. Leaves no `Dot::outer` behind.
//!
//! The zero points of whole rows go with them: the loop then only adds up each column's weights. Integer products
//! without group scales add up in i32 all the way.

use bittile_formats::DType;

use crate::ir::{Binary, Dot, Kernel, Op, Reindex, Type, Value};

pub(super) fn run(kernel: &mut Kernel) {
    for value in kernel.pinned(Kernel::ROOT) {
        let Op::Dot(dot) = kernel[value].op else { continue };
        let Some(outer) = dot.outer else { continue };
        let invariant = kernel[outer].region != kernel[value].region;
        let uses = kernel.use_counts();
        let chain = kernel.chain(&uses, value);
        let is_alike =
            |&own: &Value| matches!(kernel[own].op, Op::Dot(own) if own.outer == dot.outer && own.a_zeros.is_none());
        match kernel
            .running_sum(&uses, &chain)
            .filter(|_| invariant && (chain.len() == 1 || chain.iter().all(is_alike)))
        {
            Some((owner, index)) => scale_after_loop(kernel, &chain, dot, owner, index),
            None => scale_at_once(kernel, value, dot),
        }
    }
}

/// `dot` is the first of `chain`.
fn scale_after_loop(kernel: &mut Kernel, chain: &[Value], mut dot: Dot, owner: Value, index: usize) {
    let value = chain[0];
    let is_of_rows = |zeros: &mut Value| kernel[*zeros].region != kernel[value].region && kernel.shape(*zeros)[1] == 1;
    let zeros = dot.a_zeros.take_if(|zeros| dot.a_scales.is_none() && is_of_rows(zeros));
    let unscaled_integers = !kernel.dtype(dot.b).is_float() && dot.factors() == [dot.a, dot.b];
    let dtype = if unscaled_integers && dot.sum_fits && chain.len() == 1 { DType::I32 } else { DType::F32 };
    let ty = Type { dtype, shape: kernel.shape(value) };
    let zero = kernel.pure(Op::Constant(0), ty, kernel[value].site);
    let Op::For { initial, .. } = &mut kernel[owner].op else { unreachable!("a running sum belongs to a loop") };
    let start = std::mem::replace(&mut initial[index], zero);
    (kernel[value].ty, kernel[dot.acc].ty) = (ty, ty);

    let result = kernel.nodes.iter().position(|node| node.op == Op::Result(owner, index));
    let result = Value(result.expect("a loop has a result for each carried value") as u32);
    let mut sum = kernel.relocate(result);
    kernel[sum].ty = ty;
    if let Some(zeros) = zeros {
        let [running, finished] = carry_weight_sums(kernel, value, owner);
        dot.b_sums = Some(running);
        sum = less_zero_points(kernel, sum, zeros, finished);
    }
    kernel[value].op = Op::Dot(Dot { outer: None, ..dot });
    for &later in &chain[1..] {
        if let Op::Dot(later) = &mut kernel[later].op {
            later.outer = None;
        }
    }
    redefine(kernel, result, start, sum, dot.outer);
}

/// Has the loop carry the sums of `dot`'s weights. Gives them as a trip starts with them, and after the loop.
fn carry_weight_sums(kernel: &mut Kernel, dot: Value, owner: Value) -> [Value; 2] {
    let (body, site) = (kernel[dot].region, kernel[dot].site);
    let ty = Type { shape: [1, kernel.shape(dot)[1]], ..kernel[dot].ty };
    let zero = kernel.pure(Op::Constant(0), ty, site);
    let [running, yielded] = [Op::Parameter, Op::Result(dot, 0)].map(|op| kernel.node(op, ty, body, site));
    let finished = kernel.node(Op::Result(owner, kernel[body].yields.len()), ty, kernel[owner].region, site);
    let Op::For { initial, .. } = &mut kernel[owner].op else { unreachable!("a running sum belongs to a loop") };
    initial.push(zero);
    kernel[body].parameters.push(running);
    kernel[body].yields.push(yielded);
    [running, finished]
}

/// `sums - zeros * weights` in f32, for any zero points. From integer sums, which it may cancel, the part within an
/// int8's range is taken off exactly. The rest could overflow an integer.
fn less_zero_points(kernel: &mut Kernel, sums: Value, zeros: Value, weights: Value) -> Value {
    let (site, Type { dtype, shape }) = (kernel[sums].site, kernel[sums].ty);
    let [of_rows, of_columns] = [zeros, weights].map(|value| kernel.shape(value));
    let mut node = |op, dtype, shape| kernel.pure(op, Type { dtype, shape }, site);
    let mut near = node(Op::Constant(0), DType::I32, of_rows);
    let mut sums = sums;
    if dtype == DType::I32 {
        near = zeros;
        for (op, bound) in [(Binary::Max, i8::MIN), (Binary::Min, i8::MAX)] {
            let bound = node(Op::Constant(i32::from(bound) as u32), dtype, of_rows);
            near = node(Op::Binary(op, near, bound), dtype, of_rows);
        }
        let factors = [near, weights].map(|factor| node(Op::Reindex(Reindex::Repeat, factor), dtype, shape));
        let excess = node(Op::Binary(Binary::Mul, factors[0], factors[1]), dtype, shape);
        let exact = node(Op::Binary(Binary::Sub, sums, excess), dtype, shape);
        sums = node(Op::Cast(exact), DType::F32, shape);
    }
    let [near, zeros] = [near, zeros].map(|integers| node(Op::Cast(integers), DType::F32, of_rows));
    let far = node(Op::Binary(Binary::Sub, near, zeros), DType::F32, of_rows);
    let weights = node(Op::Cast(weights), DType::F32, of_columns);
    let [far, weights] = [far, weights].map(|factor| node(Op::Reindex(Reindex::Repeat, factor), DType::F32, shape));
    node(Op::Fma([far, weights, sums]), DType::F32, shape)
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
