//! Reductions and running sums: within a thread, then between lanes by shuffles, then between warps.

use bittile_formats::DType;
use rustc_hash::FxHashMap;

use super::Lowerer;
use super::fields::{whole, words};
use super::pull::Held;
use crate::error::Result;
use crate::ir::{Binary, Type, Value};
use crate::layout::{Coord, LANE_BITS, Layout};
use crate::thread::{Op, Reg};

impl Lowerer<'_> {
    pub(super) fn reduce(&mut self, value: Value, op: Binary, tile: Value) -> Result<()> {
        let (ty, source, home) = (self.kernel[value].ty, &self.plan.operands[&value], &self.plan.homes[&value]);
        let coarse = source.coarsened(self.kernel.shape(tile), ty.shape);
        let mut own: FxHashMap<Coord, Reg> = FxHashMap::default();
        for (&coord, word) in coarse.registers.iter().zip(words(&self.pull(tile, source)?)) {
            own.entry(coord).and_modify(|sum| *sum = self.b.arithmetic(op, ty.dtype, *sum, word)).or_insert(word);
        }
        let mut results: Vec<Reg> = home.registers.iter().map(|coord| own[coord]).collect();

        let across = coarse.copies() & !source.copies();
        let whole_warp = across.trailing_ones() >= LANE_BITS as u32;
        let at_once = whole_warp && ty.dtype == DType::I32 && self.kernel.target.architecture().redux;
        if at_once {
            results.iter_mut().for_each(|result| *result = self.b.pure(Op::ReduceWarp(op), &[*result]));
        }
        for lanes in (0..LANE_BITS).map(|bit| 1 << bit).filter(|lanes| across & lanes != 0 && !at_once) {
            for result in &mut results {
                let other = self.b.pure(Op::ShuffleXor(lanes), &[*result]);
                *result = self.b.arithmetic(op, ty.dtype, *result, other);
            }
        }
        let (mut fields, partial) = (whole(results), across >> LANE_BITS << LANE_BITS);
        if partial != 0 {
            let parts = self.exchange(ty, &Held::new(&Layout { partial, ..home.clone() }, &fields), home)?;
            fields = self.combine(op, ty, parts);
        }
        self.bind(value, home, &fields);
        Ok(())
    }

    /// Doubles the length of finished runs, one bit of the coordinate at a time: the upper half of each new run adds
    /// the total of its lower half.
    pub(super) fn scan(&mut self, value: Value, axis: usize, tile: Value) -> Result<()> {
        let (ty, layout) = (self.kernel[value].ty, &self.plan.operands[&value]);
        let mut sums = words(&self.pull(tile, layout)?);
        let mut totals = sums.clone();
        for half in (0..ty.shape[axis].ilog2()).map(|bit| 1 << bit) {
            let bit = layout.threads.iter().position(|basis| basis[axis] == half);
            let [lower, upper] = self.halves(ty, &Held::new(layout, &whole(totals)), axis, half, bit)?;
            let is_lower = bit.map(|bit| self.is_first_along(1 << bit));
            for ((sum, &lower), coord) in sums.iter_mut().zip(&lower).zip(&layout.registers) {
                let is_lower = is_lower.unwrap_or_else(|| self.b.constant(u32::from(coord[axis] & half == 0)));
                let raised = self.b.arithmetic(Binary::Add, ty.dtype, lower, *sum);
                *sum = self.b.select(is_lower, *sum, raised);
            }
            totals =
                lower.into_iter().zip(upper).map(|(a, b)| self.b.arithmetic(Binary::Add, ty.dtype, a, b)).collect();
        }
        self.bind(value, layout, &whole(sums));
        Ok(())
    }

    /// For each register, the totals of the lower and the upper run of `half` elements around it. `bit` is the bit
    /// of the thread's number that tells them apart, if one does.
    fn halves(&mut self, ty: Type, totals: &Held, axis: usize, half: u32, bit: Option<usize>) -> Result<[Vec<Reg>; 2]> {
        let layout = &totals.layout;
        let own = words(&totals.at(&layout.registers));
        match bit {
            None => Ok([0, half].map(|side| {
                let mut registers = layout.registers.clone();
                registers.iter_mut().for_each(|coord| coord[axis] = coord[axis] & !half | side);
                words(&totals.at(&registers))
            })),
            Some(bit @ ..LANE_BITS) => {
                let is_lower = self.is_first_along(1 << bit);
                let others: Vec<Reg> = own.iter().map(|&own| self.b.pure(Op::ShuffleXor(1 << bit), &[own])).collect();
                let mut pick = |yes: &[Reg], no: &[Reg]| {
                    yes.iter().zip(no).map(|(&a, &b)| self.b.select(is_lower, a, b)).collect()
                };
                Ok([pick(&own, &others), pick(&others, &own)])
            }
            Some(bit) => {
                let mut shape = ty.shape;
                shape[axis] /= 2 * half;
                let runs = layout.coarsened(ty.shape, shape);
                let (distinct, by_run) = (runs.distinct(), Held::new(&runs, &whole(own)));
                let from =
                    Held::new(&Layout { partial: 1 << bit, ..distinct.clone() }, &by_run.at(&distinct.registers));
                let parts = self.exchange(Type { shape, ..ty }, &from, &distinct)?;
                Ok([0, 1].map(|part| words(&Held::new(&distinct, &parts[part]).at(&runs.registers))))
            }
        }
    }
}
