//! Integer tiles that are known while compiling, because they depend on nothing but the column.

use bittile_formats::DType;

use super::{Binary, Compare, Kernel, Op, Reindex, SCALAR, Value};

/// Where a load's columns lie in a wider load of the same rows.
#[derive(Clone, Debug)]
pub(crate) struct Inside {
    pub wider: Value,
    /// A scalar that is added to every column, and the power of two that it is a multiple of.
    pub shift: Value,
    pub unit: u32,
    /// Its first column, and what each bit of a column's number adds.
    pub first: u32,
    pub steps: Vec<u32>,
}

impl Kernel {
    /// The load that is copied for `load`: that of its span, or itself.
    pub fn copied_for(&self, load: Value) -> Value {
        self.inside.get(&load).map_or(load, |inside| inside.wider)
    }

    /// Whether other loads are read from the copy of `load`.
    pub fn is_span(&self, load: Value) -> bool {
        self.inside.values().any(|inside| inside.wider == load)
    }

    /// Each column's value, if all rows are alike and nothing else decides it.
    pub fn by_column(&self, value: Value) -> Option<Vec<i32>> {
        let width = self.shape(value)[1] as usize;
        if self.dtype(value) != DType::I32 || self[value].region != Self::ROOT {
            return None;
        }
        let both = |a, b, apply: &dyn Fn(i32, i32) -> Option<i32>| {
            self.by_column(a)?.into_iter().zip(self.by_column(b)?).map(|(a, b)| apply(a, b)).collect()
        };
        match self[value].op {
            Op::Constant(bits) => Some(vec![bits as i32; width]),
            Op::Iota(1) => Some((0..width as i32).collect()),
            Op::Reindex(Reindex::Repeat, x) => {
                let own = self.by_column(x)?;
                Some((0..width).map(|col| own[col / (width / own.len())]).collect())
            }
            Op::Binary(op, a, b) => both(a, b, &|a, b| op.on_integers(a, b)),
            Op::Compare(op, a, b) => both(a, b, &|a, b| {
                Some(i32::from(match op {
                    Compare::Eq => a == b,
                    Compare::Ne => a != b,
                    Compare::Lt => a < b,
                    Compare::Le => a <= b,
                    Compare::Below => (a as u32) < b as u32,
                }))
            }),
            Op::Select(condition, yes, no) => {
                let (yes, no) = (self.by_column(yes)?, self.by_column(no)?);
                let choose = |(col, holds): (usize, i32)| if holds != 0 { yes[col] } else { no[col] };
                Some(self.by_column(condition)?.into_iter().enumerate().map(choose).collect())
            }
            _ => None,
        }
    }

    /// `value` as a sum of scalars, in the order of their numbers, and of something known for each of `width` columns.
    pub fn as_scalars_and_columns(&self, value: Value, width: usize) -> Option<(Vec<Value>, Vec<i32>)> {
        if let Some(known) = self.by_column(value) {
            return Some((Vec::new(), (0..width).map(|col| known[col / (width / known.len())]).collect()));
        }
        match self[value].op {
            Op::Reindex(Reindex::Repeat, x) => self.as_scalars_and_columns(x, width),
            Op::Binary(Binary::Add, a, b) => {
                let (a, b) = (self.as_scalars_and_columns(a, width)?, self.as_scalars_and_columns(b, width)?);
                let mut scalars = [a.0, b.0].concat();
                scalars.sort_unstable();
                Some((scalars, a.1.into_iter().zip(b.1).map(|(a, b)| a.checked_add(b)).collect::<Option<_>>()?))
            }
            _ => (self.shape(value) == SCALAR).then(|| (vec![value], vec![0; width])),
        }
    }
}
