//! Checks what every pass must keep true: values are defined before their use, and types agree.
//!
//! The language refuses users' mistakes as it traces, so a failure here is a fault of the compiler.

use super::{Kernel, Op, Position, RegionId, Reindex, SCALAR, Type, Value};
use crate::error::Result;

impl Kernel {
    pub fn verify(&self) -> Result<()> {
        self.verify_region(Self::ROOT, &mut vec![false; self.nodes.len()])
    }

    fn verify_region(&self, region: RegionId, defined: &mut [bool]) -> Result<()> {
        self[region].parameters.iter().for_each(|&parameter| defined[usize::from(parameter)] = true);
        for &value in &self[region].body {
            self.verify_uses(self[value].op.operands(), region, defined)?;
            self.require(value, self[value].region == region && self.well_typed(value), "is ill-formed")?;
            self[value].op.regions().into_iter().try_for_each(|inner| self.verify_region(inner, defined))?;
            defined[usize::from(value)] = true;
        }
        self.verify_uses(self[region].yields.clone(), region, defined)
    }

    fn verify_uses(&self, uses: Vec<Value>, region: RegionId, defined: &[bool]) -> Result<()> {
        self.reach(uses, Op::is_pure).into_iter().try_for_each(|value| {
            self.require(value, self.encloses(self[value].region, region), "is used outside its region")?;
            match self[value].op {
                ref op if op.is_pure() => self.require(value, self.well_typed(value), "is ill-typed"),
                Op::Result(of, _) => self.require(value, defined[usize::from(of)], "is used too early"),
                _ => self.require(value, defined[usize::from(value)], "is used too early"),
            }
        })
    }

    fn require(&self, value: Value, holds: bool, otherwise: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(value, format!("internal compiler error: {value} {otherwise}"))) }
    }

    fn well_typed(&self, value: Value) -> bool {
        let ty = self[value].ty;
        let types = |values: &[Value]| values.iter().map(|&value| self[value].ty).collect::<Vec<_>>();
        let divides =
            |small: Value, large: Value| (0..2).all(|i| self.shape(large)[i].is_multiple_of(self.shape(small)[i]));
        let positions_fit = |at: [Position; 2], tile: Value| {
            at.iter().all(|position| match *position {
                Position::From(start) => self[start].ty == Type::INDEX,
                Position::Each(indices) => self.shape(indices) == self.shape(tile),
            })
        };
        match &self[value].op {
            Op::Binary(_, a, b) | Op::Select(_, a, b) => self[*a].ty == ty && self[*b].ty == ty,
            Op::Fma(terms) => terms.iter().all(|&term| self[term].ty == ty),
            Op::Compare(_, a, b) => self[*a].ty == self[*b].ty && self.shape(*a) == ty.shape,
            op if op.is_elementwise() => op.operands().iter().all(|&x| self.shape(x) == ty.shape),
            Op::Reindex(Reindex::Transpose, x) => self.shape(*x) == [ty.shape[1], ty.shape[0]],
            Op::Reindex(Reindex::Reshape, x) => self.shape(*x)[0] * self.shape(*x)[1] == ty.shape[0] * ty.shape[1],
            Op::Reindex(Reindex::Slice(at), x) => (0..2).all(|i| at[i] + ty.shape[i] <= self.shape(*x)[i]),
            Op::Reindex(Reindex::Cycle, x) => (0..2).all(|i| self.shape(*x)[i] <= ty.shape[i]),
            Op::Reindex(Reindex::Alternate { .. }, x) => divides(value, *x),
            Op::Take(x, places) => self.dtype(*x) == ty.dtype && self.shape(*places) == ty.shape,
            Op::Partner { of, like, .. } => self[*of].ty == ty && self[*like].ty == ty,
            Op::Reindex(_, x) => divides(*x, value),
            Op::Reduce(_, x) | Op::ClusterSum(_, x) => divides(value, *x),
            Op::Load(access) | Op::LoadPinned(access) => {
                self[access.view].dtype == ty.dtype && positions_fit(access.at, value)
            }
            Op::Store(access, x) | Op::Atomic(_, access, x) => {
                self[access.view].dtype == self.dtype(*x) && positions_fit(access.at, *x)
            }
            Op::Dot(dot) => {
                let ([m, k], [depth, n]) = (self.shape(dot.a), self.shape(dot.b));
                k == depth && ty.shape == [m, n] && self[dot.acc].ty == ty
            }
            Op::For { initial, body, .. } | Op::While { initial, body } => {
                types(initial) == types(&self[*body].yields) && types(initial) == types(&self[*body].parameters[1..])
            }
            Op::If(condition, [yes, no]) => {
                self.shape(*condition) == SCALAR && types(&self[*yes].yields) == types(&self[*no].yields)
            }
            _ => true,
        }
    }
}
