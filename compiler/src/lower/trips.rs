//! Which trips a loop makes, and code that runs for another trip than the current one.

use super::Lowerer;
use super::fields::whole;
use crate::error::Result;
use crate::ir::{Binary, Compare, Op, Value};
use crate::schedule::{Body, Origin};
use crate::thread::{self, Reg};

impl Lowerer<'_> {
    /// The start, end and step of a loop.
    pub(super) fn bounds(&mut self, of: Value) -> Result<[Reg; 3]> {
        let Op::For { bounds, .. } = self.kernel[of].op else { unreachable!("only loops have bounds") };
        Ok([self.scalar(bounds[0])?, self.scalar(bounds[1])?, self.scalar(bounds[2])?])
    }

    /// Whether the index of the loop `of` could wrap if it ran `trips` steps further than the loop does.
    fn may_wrap(&self, of: Value, trips: u32) -> bool {
        let Op::For { bounds, .. } = self.kernel[of].op else { unreachable!("only loops have bounds") };
        let [start, end, step] = bounds.map(|bound| self.kernel[bound].facts.high);
        start.max(end - 1) + step * i64::from(trips) > i32::MAX.into()
    }

    /// What an index must be below for the loop `of` to go on for `trips` more, where adding them could wrap.
    pub(super) fn limit_before(&mut self, of: Value, trips: u32) -> Result<Option<Reg>> {
        if !self.may_wrap(of, trips) {
            return Ok(None);
        }
        let [_, end, step] = self.bounds(of)?;
        let lowest = self.b.with(Binary::Add, step, i32::MIN as u32);
        Ok(Some((0..trips).fold(end, |limit, _| {
            let raised = self.b.integer(Binary::Max, limit, lowest);
            self.b.integer(Binary::Sub, raised, step)
        })))
    }

    /// The index of the loop `of` after its first `trips`, or `i32::MAX` if that is less.
    fn index_after(&mut self, of: Value, trips: u32) -> Result<Reg> {
        let [start, _, step] = self.bounds(of)?;
        if !self.may_wrap(of, trips) {
            let distance = self.b.with(Binary::Mul, step, trips);
            return Ok(self.b.integer(Binary::Add, start, distance));
        }
        let most = self.b.constant(i32::MAX as u32);
        let highest = self.b.integer(Binary::Sub, most, step);
        Ok((0..trips).fold(start, |index, _| {
            let lowered = self.b.integer(Binary::Min, index, highest);
            self.b.integer(Binary::Add, lowered, step)
        }))
    }

    pub(super) fn index_of(&self, owner: Value) -> Value {
        self.kernel[self.kernel[owner].op.regions()[0]].parameters[0]
    }

    /// Runs `body` as if the loop `of` were `trips` further than `from`, if it gets that far.
    pub(super) fn ahead(&mut self, of: Value, from: Origin, trips: u32, body: &Body) -> Result<()> {
        let [start, end, step] = self.bounds(of)?;
        let index = self.index_of(of);
        let was_in_trip = std::mem::replace(&mut self.is_in_trip, from == Origin::Current);
        let from = match from {
            Origin::First => start,
            Origin::Current => self.scalar(index)?,
        };
        let distance = self.b.with(Binary::Mul, step, trips);
        let later = self.b.integer(Binary::Add, from, distance);
        let exists = match self.limit_before(of, trips)? {
            Some(limit) => self.b.compare(Compare::Lt, from, limit),
            None => self.b.compare(Compare::Lt, later, end),
        };
        let pulled = std::mem::take(&mut self.pulled);
        let bound = self.bound.remove(&index);
        self.only_if(exists, |this| {
            // Masks were dropped on the strength of the index being in range, so no load may leave this branch.
            let later = this.b.effect(thread::Op::Pin, &[later]);
            this.bind(index, &this.scalar_layout(), &whole(later));
            this.body(body)
        })?;
        (self.pulled, self.is_in_trip) = (pulled, was_in_trip);
        self.bound.extend(bound.map(|held| (index, held)));
        Ok(())
    }

    /// Runs `body` in all trips of the loop `of` but its first `trips`.
    pub(super) fn after_trips(&mut self, of: Value, trips: u32, body: &Body) -> Result<()> {
        let first = self.index_after(of, trips)?;
        let index = self.scalar(self.index_of(of))?;
        let is_later = self.b.compare(Compare::Le, first, index);
        self.only_if(is_later, |this| this.body(body))
    }
}
