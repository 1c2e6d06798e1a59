//! What the operands of a dot are made from, and how dots follow each other.

use super::{Dot, Kernel, Op, Reindex, Value};

/// One side of a dot, followed back to the tile whose layout is dearest to change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Factor {
    /// That tile: in registers already, packed, or a load.
    pub source: Option<Value>,
    /// Whether the product's K runs along its rows, as in the M x K left side.
    pub is_k_major: bool,
    /// The operations on each element between the two.
    pub work: u32,
}

impl Factor {
    pub fn is_packed(&self, kernel: &Kernel) -> bool {
        self.source.is_some_and(|tile| matches!(kernel[tile].op, Op::Codes(..) | Op::Decode(..)))
    }
}

impl Kernel {
    /// `value` without the transposes around it, and whether they turn it.
    pub fn untransposed(&self, mut value: Value) -> (Value, bool) {
        let mut is_turned = false;
        while let Op::Reindex(Reindex::Transpose, inner) = self[value].op {
            (value, is_turned) = (inner, !is_turned);
        }
        (value, is_turned)
    }

    /// The left side and the right one.
    pub fn factors(&self, dot: &Dot) -> [Factor; 2] {
        [(dot.a, true), (dot.b, false)].map(|(operand, is_k_major)| {
            let (mut seen, mut sources, mut work) = (Vec::new(), Vec::new(), 0);
            let mut pending = vec![(operand, is_k_major)];
            while let Some((value, is_k_major)) = pending.pop() {
                if seen.contains(&value) {
                    continue;
                }
                seen.push(value);
                let (op, bits) = (&self[value].op, self.dtype(value).bits());
                match *op {
                    Op::Reindex(Reindex::Transpose, inner) => pending.push((inner, !is_k_major)),
                    Op::Codes(..) | Op::Decode(..) => sources.push((1, bits, value, is_k_major)),
                    Op::Load(_) => sources.push((2, bits, value, is_k_major)),
                    _ if op.is_elementwise() => {
                        work += 1;
                        pending.extend(op.operands().into_iter().map(|operand| (operand, is_k_major)));
                    }
                    _ if !op.is_pure() => sources.push((0, bits, value, is_k_major)),
                    _ => {}
                }
            }
            let first = sources.into_iter().min();
            Factor { source: first.map(|first| first.2), is_k_major: first.is_none_or(|first| first.3), work }
        })
    }

    /// The dots of a region that hand one accumulator on, `dot` among them, while nothing else sees it.
    pub fn chain(&self, uses: &[u32], dot: Value) -> Vec<Value> {
        let mut chains: Vec<Vec<Value>> = Vec::new();
        for &value in &self[self[dot].region].body {
            let Op::Dot(Dot { acc, .. }) = self[value].op else { continue };
            match chains.iter_mut().find(|chain| chain.last() == Some(&acc) && uses[usize::from(acc)] == 1) {
                Some(chain) => chain.push(value),
                None => chains.push(vec![value]),
            }
        }
        chains.into_iter().find(|chain| chain.contains(&dot)).unwrap_or_default()
    }

    /// The loop that a `chain` accumulates over and its place among the carried values, if nothing else sees the
    /// running sum.
    pub fn running_sum(&self, uses: &[u32], chain: &[Value]) -> Option<(Value, usize)> {
        let (first, last) = (*chain.first()?, *chain.last()?);
        let (Op::Dot(Dot { acc, .. }), Op::Dot(Dot { b_sums, .. })) = (&self[first].op, &self[last].op) else {
            return None;
        };
        let region = self[last].region;
        let index = self[region].yields.iter().position(|&yielded| yielded == last)?;
        let private = uses[usize::from(last)] == 1 + u32::from(b_sums.is_some()) && uses[usize::from(*acc)] == 1;
        let is_owner = |&value: &Value| matches!(self[value].op, Op::For { body, .. } if body == region);
        let owner = self[self[region].parent?].body.iter().copied().find(is_owner)?;
        (private && self[region].parameters[index + 1] == *acc).then_some((owner, index))
    }
}
