//! Loops and branches. What they carry lives in variables, packed as tightly as its type allows.

use std::rc::Rc;

use super::fields::{whole, words};
use super::{Field, Lowerer};
use crate::error::Result;
use crate::ir::{Op, Value};
use crate::layout::Layout;
use crate::schedule::{Body, RoleId};
use crate::thread::{Reg, Statement, Variable};

/// A tile in variables.
pub(super) struct Carried<'k> {
    layout: &'k Layout,
    bits: u32,
    variables: Vec<Variable>,
}

impl<'k> Lowerer<'k> {
    /// The nodes that stand for what `construct` ends with, in order.
    pub(super) fn results_of(&self, construct: Value) -> Vec<Value> {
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

    fn declare_carriers(&mut self, construct: Value) -> Rc<[Carried<'k>]> {
        let results = self.results_of(construct);
        let carrier = |result: &Value| {
            let (layout, bits) = (&self.plan.homes[result], self.kernel.dtype(*result).bits());
            let words = (layout.registers.len() as u32 * bits).div_ceil(32);
            Carried { layout, bits, variables: (0..words).map(|_| self.b.variable()).collect() }
        };
        let carriers: Rc<[Carried]> = results.iter().map(carrier).collect();
        self.carried.insert(construct, carriers.clone());
        carriers
    }

    fn put(&mut self, carried: &Carried, fields: &[Field]) {
        for (&variable, word) in carried.variables.iter().zip(self.b.pack(fields, carried.bits)) {
            self.b.set(variable, word);
        }
    }

    /// Gives `values` what the variables of `construct` hold. A loader only follows it, and has none.
    fn take_all(&mut self, construct: Value, values: &[Value]) {
        if self.own_role() != RoleId::COMPUTE {
            return;
        }
        for (carried, &value) in self.carried[&construct].clone().iter().zip(values) {
            let words: Vec<Reg> = carried.variables.iter().map(|&variable| self.b.get(variable)).collect();
            self.bind(value, carried.layout, &Field::all(&words, carried.bits, carried.layout.registers.len()));
        }
    }

    pub(super) fn take_results(&mut self, of: Value) {
        self.take_all(of, &self.results_of(of));
    }

    /// The variables of what `of` carries at `index`.
    pub(super) fn carrier(&self, of: Value, index: usize) -> Vec<Variable> {
        self.carried[&of][index].variables.clone()
    }

    pub(super) fn start_carrying(&mut self, of: Value) -> Result<()> {
        let (Op::For { initial, .. } | Op::While { initial, .. }) = &self.kernel[of].op else {
            unreachable!("only loops start to carry")
        };
        for (carried, &start) in self.declare_carriers(of).iter().zip(initial) {
            // Of partial sums, only the first starts from the initial value.
            let mut fields = self.pull(start, &Layout { partial: 0, ..carried.layout.clone() })?;
            if carried.layout.partial != 0 {
                let is_first = self.is_first_along(carried.layout.partial);
                let zero = self.b.constant(0);
                fields = whole(words(&fields).into_iter().map(|word| self.b.select(is_first, word, zero)));
            }
            self.put(carried, &fields);
        }
        if matches!(self.kernel[of].op, Op::While { .. }) {
            return Ok(());
        }
        // They may come from a slot that is released before the loop.
        self.bounds(of).map(drop)
    }

    pub(super) fn carry_on(&mut self, of: Value, side: usize) -> Result<()> {
        let region = &self.kernel[self.kernel[of].op.regions()[side]];
        for (index, (carried, &value)) in self.carried[&of].clone().iter().zip(&region.yields).enumerate() {
            if self.plan.tensor.as_ref().is_some_and(|tensor| tensor.holds(of, index)) {
                continue;
            }
            let fields = self.pull(value, carried.layout)?;
            self.put(carried, &fields);
        }
        Ok(())
    }

    /// The entry is lowered last, since only the body can tell what it wants preloaded.
    pub(super) fn for_loop(&mut self, of: Value, entry: &Body, body: &Body) -> Result<()> {
        let parameters = &self.kernel[self.kernel[of].op.regions()[0]].parameters;
        if matches!(self.kernel[of].op, Op::While { .. }) {
            return self.while_loop(of, &parameters[1..], body);
        }
        let bounds = self.bounds(of)?;
        // A step of 1 ends at the bound itself.
        let steps_by_one = self.b.value_of(bounds[2]) == Some(1);
        let limit = if steps_by_one { None } else { self.limit_before(of, 1)? };
        let mut index = Reg(0);
        let body = self.scope(|this| {
            index = this.b.register();
            this.bind(parameters[0], &this.scalar_layout(), &whole([index]));
            this.take_all(of, &parameters[1..]);
            this.body(body)
        })?;
        self.body(entry)?;
        self.b.push(Statement::For { index, bounds, limit, body });
        self.take_results(of);
        Ok(())
    }

    /// Its index stays zero, and so is below a bound just when that is a condition that holds.
    fn while_loop(&mut self, of: Value, parameters: &[Value], body: &Body) -> Result<()> {
        let (condition, zero) = (self.carrier(of, 0)[0], self.b.constant(0));
        let (bounds, mut index, mut limit) = ([zero, self.b.get(condition), zero], Reg(0), None);
        let body = self.scope(|this| {
            index = this.b.register();
            this.take_all(of, parameters);
            this.body(body)?;
            limit = Some(this.b.get(condition));
            Ok(())
        })?;
        self.b.push(Statement::For { index, bounds, limit, body });
        self.take_results(of);
        Ok(())
    }

    pub(super) fn branch(&mut self, of: Value, [yes, no]: &[Body; 2]) -> Result<()> {
        let Op::If(condition, _) = self.kernel[of].op else { unreachable!("only branches have two sides") };
        if self.own_role() == RoleId::COMPUTE {
            self.declare_carriers(of);
        }
        let condition = self.scalar(condition)?;
        let blocks = [self.scope(|this| this.body(yes))?, self.scope(|this| this.body(no))?];
        self.b.push(Statement::If(condition, blocks));
        self.take_results(of);
        Ok(())
    }
}
