//! The SIMD video instructions, which work on two halves or four bytes at once.

use super::compare::outcomes;
use super::compute::values;
use super::operands::{Decoder, Fit, alu};
use super::types::*;
use crate::program::{Op, Spread};
use crate::ptx::Operand;

/// The next operand without a suffix such as `.b3210`, and the suffix's digits from the right, or else `default`.
fn selected<'a>(d: &mut Decoder<'a, '_>, default: &[u32]) -> Result<(Operand<'a>, Vec<u32>), Refusal> {
    let operand = d.operand()?;
    let Some((name, suffix)) = (if let Operand::Name(name, 0) = operand { name.split_once('.') } else { None }) else {
        return Ok((operand.clone(), default.to_vec()));
    };
    let digits = suffix.strip_prefix(if default.len() == 4 { 'b' } else { 'h' });
    let digits = digits.and_then(|digits| digits.chars().rev().map(|c| c.to_digit(2 * default.len() as u32)).collect());
    Ok((Operand::Name(name, 0), digits.ok_or_else(|| format!("`.{suffix}` is not a selector"))?))
}

pub fn simd(d: &mut Decoder) -> Result<Op, Refusal> {
    let (name, count) = d.opcode.split_at(d.opcode.len() - 1);
    let count: u32 = if count == "4" { 4 } else { 2 };
    let bits = 32 / count;
    let mut element = || d.ty("u32 s32").map(|ty| Type { bits, ..ty });
    let to = if name == "vset" { Type::untyped(bits) } else { element()? };
    let (left, right) = (element()?, element()?);
    let holds = if name == "vset" { d.find(outcomes).ok_or("expected a comparison such as .eq")? } else { [false; 4] };
    let (saturate, sums) = (d.has("sat"), d.has("add"));
    let all: Vec<u32> = (0..2 * count).collect();
    let (low, high) = all.split_at(count as usize);
    let ((result, mask), (a, from_a), (b, from_b)) = (selected(d, low)?, selected(d, low)?, selected(d, high)?);
    if from_a.len() != low.len() || from_b.len() != low.len() {
        return Err(format!("a source's selector names {count} elements"));
    }
    let op: fn(i128, i128, [bool; 4]) -> i128 = match name {
        "vadd" => |a, b, _| a + b,
        "vsub" => |a, b, _| a - b,
        "vavrg" => |a, b, _| (a + b + i128::from(a + b >= 0)) >> 1,
        "vabsdiff" => |a, b, _| (a - b).abs(),
        "vmin" => |a, b, _| a.min(b),
        "vmax" => |a, b, _| a.max(b),
        _ => |a, b, holds| holds[(a.cmp(&b) as i8 + 1) as usize].into(),
    };
    let compute = values(move |[a, b, c]| {
        let both = a & low_bits(32) | b << 32;
        (0..count).filter(|i| mask.contains(i)).fold(c, |total, i| {
            let [a, b] =
                [(left, &from_a), (right, &from_b)].map(|(ty, at)| ty.integer(both >> (bits * at[i as usize])));
            let value = if saturate { to.clamp(op(a, b, holds)) } else { op(a, b, holds) } as u64;
            let field = low_bits(bits) << (bits * i);
            if sums { total.wrapping_add(value) } else { total & !field | value << (bits * i) & field }
        })
    });
    let result = d.result_of(&result, B32, Fit::Exact)?;
    let sources = [d.source_of(&a, B32, Fit::Exact)?, d.source_of(&b, B32, Fit::Exact)?, d.source(B32)?];
    Ok(Op::Alu(alu(result, &sources, Spread::Whole, compute)))
}
