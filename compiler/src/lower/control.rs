//! Loops and branches. What they carry lives in variables, packed as tightly as its type allows.

use super::fields::{whole, words};
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Binary, Op, RegionId, Value};
use crate::layout::Layout;
use crate::thread::{Reg, Statement, Variable};

/// A tile in variables.
struct Carried<'k> {
    layout: &'k Layout,
    bits: u32,
    variables: Vec<Variable>,
}

impl<'k> Lowerer<'k> {
    /// The nodes that stand for what `construct` ends with, in order.
    fn results_of(&self, construct: Value) -> Vec<Value> {
        let nodes = (0..).map(Value).zip(&self.kernel.nodes);
        let mut results: Vec<(usize, Value)> = nodes
            .filter_map(|(value, node)| match node.op {
                Op::Result(of, index) if of == construct => Some((index, value)),
                _ => None,
            })
            .collect();
        results.sort_unstable();
        results.into_iter().map(|(_, value)| value).collect()
    }

    fn carriers(&mut self, results: &[Value]) -> Vec<Carried<'k>> {
        let carrier = |result: &Value| {
            let (layout, bits) = (&self.schedule.homes[result], self.kernel.dtype(*result).bits());
            let variables =
                (0..(layout.registers.len() as u32 * bits).div_ceil(32)).map(|_| self.b.variable()).collect();
            Carried { layout, bits, variables }
        };
        results.iter().map(carrier).collect()
    }

    fn put(&mut self, carried: &Carried, fields: &[Field]) {
        for (&variable, word) in carried.variables.iter().zip(self.b.pack(fields, carried.bits)) {
            self.b.set(variable, word);
        }
    }

    fn put_all(&mut self, carriers: &[Carried], values: &[Value]) -> Result<()> {
        for (carried, &value) in carriers.iter().zip(values) {
            let fields = self.pull(value, carried.layout)?;
            self.put(carried, &fields);
        }
        Ok(())
    }

    fn take_all(&mut self, carriers: &[Carried], values: &[Value]) {
        for (carried, &value) in carriers.iter().zip(values) {
            let words: Vec<Reg> = carried.variables.iter().map(|&variable| self.b.get(variable)).collect();
            self.bind(value, carried.layout, &Field::all(&words, carried.bits, carried.layout.registers.len()));
        }
    }

    pub(super) fn for_loop(&mut self, value: Value) -> Result<()> {
        let Op::For { ref initial, body, .. } = self.kernel[value].op else { unreachable!("only loops come here") };
        let (results, region) = (self.results_of(value), &self.kernel[body]);
        let carriers = self.carriers(&results);
        for (carried, &start) in carriers.iter().zip(initial) {
            // Of partial sums, only the first starts from the initial value.
            let fields = self.pull(start, &Layout { partial: 0, ..carried.layout.clone() })?;
            let fields = match carried.layout.partial {
                0 => fields,
                partial => {
                    let (first, zero) = (self.is_first_along(partial), self.b.constant(0));
                    whole(words(&fields).into_iter().map(|word| self.b.select(first, word, zero)))
                }
            };
            self.put(carried, &fields);
        }
        self.with_ring_of(value, |this| {
            this.repeat(value, |this| {
                this.take_all(&carriers, &region.parameters[1..]);
                this.region(body)?;
                this.put_all(&carriers, &region.yields)
            })
        })?;
        self.take_all(&carriers, &results);
        Ok(())
    }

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
    pub(super) fn index_after(&mut self, of: Value, trips: u32) -> Result<Reg> {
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

    /// Runs `body` for each index of the loop `owner`.
    pub(super) fn repeat(&mut self, owner: Value, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (bounds, mut index) = (self.bounds(owner)?, Reg(0));
        // A step of 1 ends at the bound itself.
        let steps_by_one = self.b.value_of(bounds[2]) == Some(1);
        let limit = if steps_by_one { None } else { self.limit_before(owner, 1)? };
        let body = self.scope(|this| {
            index = this.b.register();
            this.bind(this.index_of(owner), &this.scalar_layout(), &whole([index]));
            body(this)
        })?;
        self.b.push(Statement::For { index, bounds, limit, body });
        Ok(())
    }

    pub(super) fn branch(&mut self, value: Value, condition: Value, branches: [RegionId; 2]) -> Result<()> {
        let results = self.results_of(value);
        let carriers = self.carriers(&results);
        self.either(condition, branches, |this, region| {
            this.region(region)?;
            this.put_all(&carriers, &this.kernel[region].yields)
        })?;
        self.take_all(&carriers, &results);
        Ok(())
    }

    pub(super) fn either(
        &mut self,
        condition: Value,
        [yes, no]: [RegionId; 2],
        lower: impl Fn(&mut Self, RegionId) -> Result<()>,
    ) -> Result<()> {
        let condition = self.scalar(condition)?;
        let blocks = [self.scope(|this| lower(this, yes))?, self.scope(|this| lower(this, no))?];
        self.b.push(Statement::If(condition, blocks));
        Ok(())
    }
}
