//! The steps of a dot: what all tensor-core instructions share. Each kind issues its own in a file of its own.

mod block_scales;
mod promote;
mod sync;
mod wgmma;
mod zero_points;

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use self::block_scales::Selected;
use self::promote::RunScales;
use super::Lowerer;
use super::fields::{whole, words};
use crate::error::Result;
use crate::ir::{self, Dot};
use crate::layout::{MmaPlan, Part};
use crate::pins::MmaKind;
use crate::schedule::{BufferId, DotId, Token};
use crate::thread::Reg;

/// The registers of one instruction step.
#[derive(Clone)]
struct Operands {
    /// Four per panel.
    weights: Vec<Reg>,
    /// Two per block of tokens; none for `wgmma`.
    tokens: Vec<Reg>,
    /// For a block-scaled MMA: one per block, and one per panel.
    scales: [Vec<Selected>; 2],
}

/// What is known of a dot before it runs.
#[derive(Clone, Copy)]
pub(super) struct Form<'k> {
    pub dot: &'k Dot,
    pub plan: &'k MmaPlan,
    /// The hardware's A and B types.
    pub operands: [DType; 2],
    sum_type: DType,
}

/// The registers of a dot between its beginning and its end.
#[derive(Default)]
pub(super) struct Multiplying {
    accumulator: Vec<Reg>,
    /// What the instructions of this run have added up. The first of a run that is promoted starts from nothing.
    run: Option<Vec<Reg>>,
    part: u32,
    /// The sums of the last part that was promoted. Only by naming them again does the next keep the assembler from
    /// starting it early, in a second set of registers.
    scratch: Vec<Reg>,
    /// By the part, and the step's first column.
    fetched: FxHashMap<(u32, u32), Operands>,
    scales: RunScales,
    /// Each output's sum of weights over this run, where the tokens have zero points.
    weight_sums: Option<Vec<Reg>>,
    /// The same over all runs, with their scales, where the zero points come off after the loop.
    weight_totals: Vec<Reg>,
    /// The latest group of asynchronous MMAs.
    committed: Option<Token>,
}

impl<'k> Lowerer<'k> {
    pub(super) fn form(&self, id: DotId) -> Form<'k> {
        let (kernel, value) = (self.kernel, self.schedule[id].value);
        let ir::Op::Dot(dot) = &kernel[value].op else { unreachable!("it is a dot") };
        let operands = [dot.b, dot.a].map(|operand| kernel.dtype(operand));
        Form { dot, plan: &self.plan.dots[&value], operands, sum_type: kernel.dtype(value) }
    }

    fn multiplying(&mut self, id: DotId) -> &mut Multiplying {
        self.dots.entry(id).or_default()
    }

    pub(super) fn part(&mut self, id: DotId) -> Part {
        self.form(id).plan.part(self.multiplying(id).part)
    }

    pub(super) fn turn_to_part(&mut self, id: DotId, part: u32) {
        self.multiplying(id).part = part;
    }

    pub(super) fn begin_dot(&mut self, id: DotId) -> Result<()> {
        let Form { dot, plan, .. } = self.form(id);
        let settled = self.plan.settled.get(&self.schedule[id].value);
        if let Some((&sum, home)) = settled.and_then(|sum| Some((sum, self.plan.homes.get(sum)?))) {
            self.pull(sum, home)?;
        }
        let accumulator = words(&self.pull(dot.acc, &plan.sums())?);
        let run = self.schedule[id].run.is_none().then(|| accumulator.clone());
        let region = |id: DotId| self.kernel[self.schedule[id].value].region;
        let before = id.0.checked_sub(1).map(DotId).filter(|&before| region(before) == region(id));
        let scratch = before.filter(|_| plan.parts.is_some()).map(|before| self.multiplying(before).scratch.clone());
        let scratch = scratch.unwrap_or_default();
        self.dots.insert(id, Multiplying { accumulator, run, scratch, ..Multiplying::default() });
        self.begin_weight_totals(id)?;

        // An operand that has a home of its own goes through shared memory once, and not once per step.
        let steps: Vec<u32> = (0..plan.depth()).step_by(plan.step() as usize).collect();
        if self.plan.homes.contains_key(&dot.a) {
            self.pull(dot.a, &plan.tokens(&steps))?;
        }
        if self.plan.homes.contains_key(&dot.b) {
            let registers = steps.iter().flat_map(|&k| plan.weights(k).registers).collect();
            self.pull(dot.b, &plan.weights(0).with_registers(registers))?;
        }
        Ok(())
    }

    pub(super) fn end_dot(&mut self, id: DotId) {
        self.end_weight_totals(id);
        let Multiplying { accumulator, run, scratch, .. } = std::mem::take(self.multiplying(id));
        self.multiplying(id).scratch = scratch;
        self.bind(self.schedule[id].value, &self.form(id).plan.sums(), &whole(run.unwrap_or(accumulator)));
    }

    pub(super) fn fetch(&mut self, id: DotId, k: u32, preloaded: Option<BufferId>) -> Result<()> {
        let (form, part) = (self.form(id), self.part(id));
        let operands = match preloaded {
            Some(buffer) => self.fetch_from(buffer, |this| this.operands(form, &part, k)),
            None => self.operands(form, &part, k),
        }?;
        let state = self.multiplying(id);
        state.fetched.insert((state.part, k), operands);
        Ok(())
    }

    pub(super) fn issue(&mut self, id: DotId, k: u32) {
        let form = self.form(id);
        let state = self.multiplying(id);
        let operands =
            state.fetched.remove(&(state.part, k)).expect("a verified schedule fetches a step before it issues it");
        let run = state.run.take();
        let run = match form.plan.kind {
            MmaKind::Sync => self.mma_sync_step(form, &operands, run),
            MmaKind::Wgmma => self.wgmma_step(id, &operands, k, run),
            MmaKind::Tcgen05 => unreachable!("it has been handed over"),
        };
        self.set_run(id, run);
    }

    /// What the instructions of this run have added up.
    pub(super) fn set_run(&mut self, id: DotId, sums: Vec<Reg>) {
        self.multiplying(id).run = Some(sums);
    }

    fn operands(&mut self, form: Form, part: &Part, k: u32) -> Result<Operands> {
        let Form { dot, plan, operands: [operand, _], .. } = form;
        let weights = self.pull(dot.b, &part.of_panels(&plan.weights(k)))?;
        let mut tokens = Vec::new();
        if plan.kind == MmaKind::Sync {
            // With a single block of tokens, two steps fill one `ldmatrix`.
            let pair = k / (2 * plan.step()) * 2 * plan.step();
            if plan.token_blocks().len() == 1 && pair + plan.step() < plan.depth() {
                self.pull(dot.a, &plan.tokens(&[pair, pair + plan.step()]))?;
            }
            tokens = self.pull(dot.a, &plan.tokens(&[k]))?;
        }
        let scales = self.block_scales(form, k)?;
        Ok(Operands {
            weights: self.b.pack(&weights, operand.bits()),
            tokens: self.b.pack(&tokens, operand.bits()),
            scales,
        })
    }
}
