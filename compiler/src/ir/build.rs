//! Adds nodes to a kernel, folding constants and sharing equal pure nodes on the way.

use bittile_formats::DType;

use super::{Binary, Facts, Kernel, Node, Op, Region, RegionId, Reindex, Type, Value};
use crate::error::Site;

impl Kernel {
    /// A pure node, or an existing value that equals it.
    pub fn pure(&mut self, op: Op, ty: Type, site: Site) -> Value {
        if let Some(simpler) = self.fold(&op, ty, site) {
            return simpler;
        }
        if let Some(&known) = self.shared.get(&(op.clone(), ty)) {
            return known;
        }
        let regions = op.operands().into_iter().map(|operand| self[operand].region);
        let region = regions.max_by_key(|&region| self[region].depth).unwrap_or(Self::ROOT);
        let value = self.node(op.clone(), ty, region, site);
        self.shared.insert((op, ty), value);
        value
    }

    /// A node of its own in `region`, not yet in that region's body.
    pub fn node(&mut self, op: Op, ty: Type, region: RegionId, site: Site) -> Value {
        let facts = Facts::of(self, &op, ty);
        self.nodes.push(Node { op, ty, region, facts, site });
        Value(self.nodes.len() as u32 - 1)
    }

    /// Gives the operation of `value` a new number, so that the old one, with all its users, can mean something else.
    pub fn relocate(&mut self, value: Value) -> Value {
        let node = self[value].clone();
        self.shared.remove(&(node.op.clone(), node.ty));
        let moved = self.node(node.op, node.ty, node.region, node.site);
        self[node.region].body.iter_mut().filter(|pinned| **pinned == value).for_each(|pinned| *pinned = moved);
        moved
    }

    /// Keeps later nodes from being shared with the present ones, whose meaning a pass is about to change.
    pub fn stop_sharing(&mut self) {
        self.shared.clear();
    }

    pub fn region(&mut self, parent: RegionId) -> RegionId {
        self.regions.push(Region { parent: Some(parent), depth: self[parent].depth + 1, ..Region::default() });
        RegionId(self.regions.len() as u32 - 1)
    }

    fn fold(&mut self, op: &Op, ty: Type, site: Site) -> Option<Value> {
        let simpler = match *op {
            Op::Binary(op, a, b) if ty.dtype == DType::I32 => return self.fold_integers(op, a, b, site),
            Op::Select(condition, a, b) => return self.integer(condition).map(|truth| if truth != 0 { a } else { b }),
            Op::Cast(x) | Op::Bitcast(x) | Op::Reindex(Reindex::Repeat, x) if self[x].ty == ty => return Some(x),
            // Every narrower type passes through f32 unchanged.
            Op::Cast(x) => match self[x].op {
                Op::Cast(source) if self.dtype(x) == DType::F32 && self.dtype(source).bits() < 32 => Op::Cast(source),
                _ => return None,
            },
            Op::Reindex(how, x) => match (how, &self[x].op) {
                (_, &Op::Constant(bits)) => Op::Constant(bits),
                (Reindex::Transpose, &Op::Reindex(Reindex::Transpose, source)) => return Some(source),
                _ => return None,
            },
            Op::Iota(axis) if ty.shape[axis] == 1 => Op::Constant(0),
            _ => return None,
        };
        Some(self.pure(simpler, ty, site))
    }

    fn fold_integers(&mut self, op: Binary, a: Value, b: Value, site: Site) -> Option<Value> {
        let (ty, left, right) = (self[a].ty, self[a].facts, self[b].facts);
        let mut with = |op, operand: i32| {
            let operand = self.pure(Op::Constant(operand as u32), ty, site);
            Some(self.pure(Op::Binary(op, a, operand), ty, site))
        };
        let power_of_two = right.low == right.high && right.low > 0 && right.low.count_ones() == 1;
        let exact = |facts: Facts| (facts.low == facts.high).then_some(facts.low as i32);
        let constant = match (op, exact(left), exact(right)) {
            (_, Some(a), Some(b)) => op.on_integers(a, b)?,
            (Binary::Mul | Binary::And, Some(0), _) | (Binary::Mul | Binary::And, _, Some(0)) => 0,
            (Binary::Add | Binary::Sub | Binary::Shl | Binary::Shr, _, Some(0)) => return Some(a),
            (Binary::Mul | Binary::Div, _, Some(1)) => return Some(a),
            (Binary::Add, Some(0), _) | (Binary::Mul, Some(1), _) => return Some(b),
            (Binary::Div, _, Some(divisor))
                if power_of_two && (left.low >= 0 || left.is_multiple_of(divisor as u32)) =>
            {
                return with(Binary::Shr, divisor.trailing_zeros() as i32);
            }
            (Binary::Rem, _, Some(divisor)) if power_of_two && left.low >= 0 => return with(Binary::And, divisor - 1),
            (Binary::Min, ..) if left.high <= right.low => return Some(a),
            (Binary::Max, ..) if left.low >= right.high => return Some(a),
            _ => return None,
        };
        Some(self.pure(Op::Constant(constant as u32), ty, site))
    }
}

impl Binary {
    /// What the device computes; `None` where that is undefined.
    pub(crate) fn on_integers(self, a: i32, b: i32) -> Option<i32> {
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b)?,
            Self::DivUnsigned => (a as u32).checked_div(b as u32)? as i32,
            Self::Rem => a.checked_rem(b)?,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Shl => a.wrapping_shl(b as u32),
            Self::Shr => a.wrapping_shr(b as u32),
            Self::ShrUnsigned => (a as u32).wrapping_shr(b as u32) as i32,
        })
    }
}
