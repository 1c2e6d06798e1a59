//! Assertions, and tiles as lines of text.

use bittile_formats::DType;

use super::Lowerer;
use super::fields::words;
use crate::error::Result;
use crate::ir::{Binary, Compare, Message, SCALAR, Value};
use crate::layout::{LANE_BITS, Layout, power_of_two_in};
use crate::plan::LONGEST_LINE;
use crate::thread::{Op, Statement};

impl Lowerer<'_> {
    pub(super) fn assert(&mut self, value: Value, holds: Value, message: Option<&Message>) -> Result<()> {
        let layout = &self.plan.operands[&value];
        let each = words(&self.pull(holds, layout)?);
        let all = each.into_iter().reduce(|a, b| self.b.integer(Binary::And, a, b)).expect("a tile has elements");
        let Some(Message { text, site }) = message else {
            self.b.effect(Op::Assert, &[all]);
            return Ok(());
        };
        let texts = [text.as_str(), site.file(), &self.kernel.name].map(|text| self.b.text(text.into()));
        let fails = self.b.compare_with(Compare::Eq, all, 0);
        self.only_if(fails, |this| {
            this.once(layout, |this| {
                this.emit(Op::Fail { texts, line: site.line() });
                Ok(())
            })
        })
    }

    /// Each thread prints its own lines.
    pub(super) fn print(
        &mut self,
        value: Value,
        Message { text, site }: &Message,
        conversion: &str,
        tile: Value,
        block: [Value; 3],
    ) -> Result<()> {
        let (ty, layout) = (self.kernel[tile].ty, &self.plan.operands[&value]);
        let cols = ty.shape[1];
        let length = if cols > LONGEST_LINE { power_of_two_in(cols).min(LONGEST_LINE) } else { cols } as usize;
        let (place, axes) = match ty.shape {
            SCALAR => ("", 0),
            _ if cols > LONGEST_LINE => ("[%d, %d..]", 2),
            _ => ("[%d]", 1),
        };
        let [file, label] = [site.file(), text].map(|text| text.replace('%', "%%"));
        let values = vec![conversion; length].join(" ");
        let format = self.b.text(format!("{file}:{}: block (%d, %d, %d): {label}{place} = {values}\n", site.line()));
        let op = Op::Print { format, floats: if ty.dtype == DType::F32 { length as u32 } else { 0 } };

        let block = block.into_iter().map(|axis| self.scalar(axis)).collect::<Result<Vec<_>>>()?;
        let (elements, corner) =
            (words(&self.pull(tile, layout)?), [0, 1].map(|axis| self.thread_offset(layout, axis)));
        for (coords, elements) in layout.registers.chunks(length).zip(elements.chunks(length)) {
            let at = Vec::from_iter((0..axes).map(|axis| self.b.with(Binary::Add, corner[axis], coords[0][axis])));
            self.warp_by_warp(layout, |this| {
                this.b.effect(op, &[&block, &at, elements].concat());
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Runs `body` in the threads that hold no copies, with the warps in turn, so that lines keep their order.
    fn warp_by_warp(&mut self, layout: &Layout, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let last_bit = layout.threads.iter().rposition(|&basis| basis != [0, 0]).unwrap_or(0);
        let warps = 1 << (last_bit + 1).saturating_sub(LANE_BITS);
        let (bounds, shifted) =
            ([0, warps, 1].map(|bound| self.b.constant(bound)), self.b.shift(self.thread, -(LANE_BITS as i32)));
        let warp = self.b.with(Binary::And, shifted, warps - 1);
        let mut index = warp;
        let body = self.scope(|this| {
            index = this.b.register();
            let has_turn = this.b.compare(Compare::Eq, warp, index);
            this.only_if(has_turn, |this| this.once(layout, body))?;
            this.emit(this.barrier());
            Ok(())
        })?;
        self.b.push(Statement::For { index, bounds, limit: None, body });
        Ok(())
    }
}
