//! Integer tiles that are known while compiling, because they depend on nothing but the column.

use std::iter::zip;

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use super::{Binary, Compare, Kernel, Op, Reindex, SCALAR, Value};

/// A sum of more scalars than this is not taken apart: one that uses its terms again may have billions.
const MOST_SCALARS: usize = 64;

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
        self.by_column_given(value, &mut FxHashMap::default())
    }

    /// Values are shared, so a formula may have far more paths than it has values that are `known`.
    fn by_column_given(&self, value: Value, known: &mut FxHashMap<Value, Vec<i32>>) -> Option<Vec<i32>> {
        let width = self.shape(value)[1] as usize;
        if self.dtype(value) != DType::I32 || self[value].region != Self::ROOT {
            return None;
        }
        if let Some(columns) = known.get(&value) {
            return Some(columns.clone());
        }
        let mut of = |value| self.by_column_given(value, known);
        let columns: Vec<i32> = match self[value].op {
            Op::Constant(bits) => vec![bits as i32; width],
            Op::Iota(1) => (0..width as i32).collect(),
            Op::Reindex(Reindex::Repeat, x) => {
                let own = of(x)?;
                (0..width).map(|col| own[col / (width / own.len())]).collect()
            }
            Op::Binary(op, a, b) => zip(of(a)?, of(b)?).map(|(a, b)| op.on_integers(a, b)).collect::<Option<_>>()?,
            Op::Compare(op, a, b) => {
                let holds = |(a, b): (i32, i32)| match op {
                    Compare::Eq => a == b,
                    Compare::Ne => a != b,
                    Compare::Lt => a < b,
                    Compare::Le => a <= b,
                    Compare::Below => (a as u32) < b as u32,
                };
                zip(of(a)?, of(b)?).map(holds).map(i32::from).collect()
            }
            Op::Select(condition, yes, no) => {
                let choose = |(holds, (yes, no))| if holds != 0 { yes } else { no };
                zip(of(condition)?, zip(of(yes)?, of(no)?)).map(choose).collect()
            }
            _ => return None,
        };
        known.insert(value, columns.clone());
        Some(columns)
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
                let mut scalars = Some([a.0, b.0].concat()).filter(|all| all.len() <= MOST_SCALARS)?;
                scalars.sort_unstable();
                Some((scalars, a.1.into_iter().zip(b.1).map(|(a, b)| a.checked_add(b)).collect::<Option<_>>()?))
            }
            _ => (self.shape(value) == SCALAR).then(|| (vec![value], vec![0; width])),
        }
    }
}
