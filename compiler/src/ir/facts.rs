//! What is known of an integer before the kernel runs. It proves accesses aligned, and edge masks needless.

use bittile_formats::DType;

use super::{Binary, Kernel, Op, Type};

/// Holds for every element of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Facts {
    pub low: i64,
    pub high: i64,
    /// The value is a multiple of two to this power.
    pub zeros: u32,
}

impl Facts {
    pub const UNKNOWN: Self = Self { low: i32::MIN as i64, high: i32::MAX as i64, zeros: 0 };

    /// A range that leaves 32 bits wraps, and then says nothing.
    pub fn new(low: i64, high: i64, zeros: u32) -> Self {
        let zeros = zeros.min(31);
        if low < Self::UNKNOWN.low || high > Self::UNKNOWN.high {
            return Self { zeros, ..Self::UNKNOWN };
        }
        Self { low, high: high >> zeros << zeros, zeros }
    }

    pub fn is_multiple_of(&self, power_of_two: u32) -> bool {
        self.zeros >= power_of_two.trailing_zeros()
    }

    /// Of the index of a loop.
    pub fn of_index([start, end, step]: [Self; 3]) -> Self {
        Self::new(start.low, (end.high - 1).max(start.low), start.zeros.min(step.zeros))
    }

    pub fn of(kernel: &Kernel, op: &Op, ty: Type) -> Self {
        if ty.dtype != DType::I32 {
            return Self::UNKNOWN;
        }
        let facts = |value| kernel.nodes[usize::from(value)].facts;
        match *op {
            Op::Constant(bits) => Self::new((bits as i32).into(), (bits as i32).into(), bits.trailing_zeros()),
            Op::Iota(axis) => Self::new(0, i64::from(ty.shape[axis]) - 1, 0),
            Op::ClusterId(axis) => {
                let blocks = kernel.grid.get(axis as usize).map_or(Self::UNKNOWN, |&blocks| facts(blocks));
                let clusters = blocks.high / i64::from(kernel.tiling.cluster[axis as usize]);
                Self::new(0, (clusters - 1).max(0), 0)
            }
            Op::BlockInCluster(axis) => Self::new(0, i64::from(kernel.tiling.cluster[axis as usize]) - 1, 0),
            Op::Compare(..) => Self::new(0, 1, 0),
            Op::Reindex(_, x) => facts(x),
            Op::Select(_, a, b) => {
                let (a, b) = (facts(a), facts(b));
                Self::new(a.low.min(b.low), a.high.max(b.high), a.zeros.min(b.zeros))
            }
            Op::Binary(op, a, b) => facts(a).combine(op, facts(b)),
            _ => Self::UNKNOWN,
        }
    }

    fn combine(self, op: Binary, other: Self) -> Self {
        let (a, b, common) = (self, other, self.zeros.min(other.zeros));
        let corners = |apply: fn(i64, i64) -> i64, zeros| {
            let mut all = [apply(a.low, b.low), apply(a.low, b.high), apply(a.high, b.low), apply(a.high, b.high)];
            all.sort_unstable();
            Self::new(all[0], all[3], zeros)
        };
        let valid_shift = b.low >= 0 && b.high < 32;
        match op {
            Binary::Add => corners(|a, b| a + b, common),
            Binary::Sub => corners(|a, b| a - b, common),
            Binary::Min => corners(i64::min, common),
            Binary::Max => corners(i64::max, common),
            Binary::Mul => corners(|a, b| a * b, a.zeros + b.zeros),
            Binary::Div if b.low > 0 => corners(|a, b| a / b, 0),
            Binary::Rem if a.low >= 0 && b.low > 0 => Self::new(0, a.high.min(b.high - 1), common),
            Binary::And if b.low >= 0 => Self::new(0, b.high, a.zeros.max(b.zeros)),
            Binary::Shl if valid_shift => corners(|a, b| a << b, a.zeros + b.low as u32),
            Binary::Shr if valid_shift => corners(|a, b| a >> b, a.zeros.saturating_sub(b.high as u32)),
            _ => Self::UNKNOWN,
        }
    }
}

impl From<super::Value> for usize {
    fn from(value: super::Value) -> usize {
        value.0 as usize
    }
}
