//! Comparisons and selections.

use std::cmp::Ordering;

use super::bits::choose;
use super::compute::{values, words};
use super::operands::{Decoder, alu};
use super::types::*;
use crate::lanes::truth;
use crate::number::{F32, Rounding};
use crate::program::{Op, SINK, Spread, ZERO};

const COMPARED: &str = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64";

/// Whether a comparison holds for less, equal, greater and unordered operands.
pub fn outcomes(name: &str) -> Option<[bool; 4]> {
    let (ordered, unordered) = name.strip_suffix('u').map_or((name, false), |ordered| (ordered, true));
    let [less, equal, greater] = match ordered {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "gt" | "hi" => [false, false, true],
        "ge" | "hs" => [false, true, true],
        "num" => [true; 3],
        "nan" => return Some([false, false, false, true]),
        _ => return None,
    };
    Some([less, equal, greater, unordered])
}

fn order(ty: Type, flush: bool, a: u64, b: u64) -> Option<Ordering> {
    let Some(format) = ty.format() else { return Some(ty.integer(a).cmp(&ty.integer(b))) };
    let [a, b] = [a, b].map(|code| format.decode(if flush { format.flush(code) } else { code }));
    a.partial_cmp(&b)
}

/// `setp` and `set`.
pub fn set(d: &mut Decoder) -> Result<Op, Refusal> {
    let outcomes = d.find(outcomes).ok_or("expected a comparison such as .eq")?;
    let (combine, flush) = (d.any("and or xor"), d.has("ftz"));
    let to = if d.opcode == "set" { d.ty("u16 s16 u32 s32 f16 f16x2 bf16 bf16x2 f32")? } else { PRED };
    let ty = d.ty(COMPARED)?;
    let (result, a, b) = (d.result_pair(to)?, d.source(ty)?, d.source(ty)?);
    if to == PRED && result[1] == SINK && combine.is_none() && ty.bits == 32 && ty.format().is_none() {
        let ([less, equal, greater, _], flip) = (outcomes.map(truth), u32::from(ty.signed()) << 31);
        let compute = words!(|[a, b]| choose(truth(a == b), equal, choose(truth(a ^ flip < b ^ flip), less, greater)));
        return Ok(Op::Alu(alu(result, &[a, b], Spread::Whole, compute)));
    }
    let extra = combine.map(|_| d.predicate()).transpose()?;
    let combine: fn(bool, bool) -> bool = match combine {
        Some("and") => |a, b| a & b,
        Some("xor") => |a, b| a ^ b,
        _ => |a, b| a | b,
    };
    let true_value = to.format().map_or(u64::MAX, |format| format.encode(1.0, Rounding::Zero, false));
    let compute = values(move |[a, b, c]| {
        let c = extra.is_some_and(|extra| (c != 0) != extra.negated);
        let holds = |a, b| outcomes[order(ty, flush, a, b).map_or(3, |order| (order as i8 + 1) as usize)];
        // The second result is that of the upper halves, or else the opposite of the first.
        let both = [holds(a, b), if ty.count == 2 { holds(a >> 16, b >> 16) } else { !holds(a, b) }];
        let [first, second] = both.map(|holds| if combine(holds, c) { true_value } else { 0 });
        let shift = if to != PRED && ty.count == 2 { 16 } else { 32 };
        first & low_bits(shift) | second << shift
    });
    Ok(Op::Alu(alu(result, &[a, b, [extra.map_or(ZERO, |extra| extra.slot), ZERO]], Spread::Whole, compute)))
}

/// `selp` and `slct`.
pub fn select(d: &mut Decoder) -> Result<Op, Refusal> {
    let ty = d.ty(SCALARS)?;
    if d.opcode == "slct" {
        let (flush, chooser) = (d.has("ftz"), d.ty("s32 f32")?);
        let compute =
            values(move |[a, b, c]| if order(chooser, flush, c, 0).is_some_and(Ordering::is_ge) { a } else { b });
        return d.alu(ty, &[ty, ty, chooser], Spread::Bits(2), compute);
    }
    let (result, a, b, choice) = (d.result(ty)?, d.source(ty)?, d.source(ty)?, d.predicate()?);
    let [a, b] = if choice.negated { [b, a] } else { [a, b] };
    let compute = match ty.bits {
        64 => values(|[a, b, c]| if c != 0 { a } else { b }),
        _ => words!(|[a, b, c]| choose(c, a, b)),
    };
    Ok(Op::Alu(alu(result, &[a, b, [choice.slot, ZERO]], Spread::Bits(2), compute)))
}

/// `testp`.
pub fn test(d: &mut Decoder) -> Result<Op, Refusal> {
    use std::num::FpCategory::*;
    let accepted: &[_] = match d.need("finite infinite number notanumber normal subnormal")? {
        "finite" => &[Zero, Subnormal, Normal],
        "infinite" => &[Infinite],
        "number" => &[Zero, Subnormal, Normal, Infinite],
        "notanumber" => &[Nan],
        "normal" => &[Zero, Normal],
        _ => &[Subnormal],
    };
    let ty = d.ty("f32 f64")?;
    let single = ty.format() == Some(F32);
    let classify = move |a| if single { f32::from_bits(a as u32).classify() } else { f64::from_bits(a).classify() };
    d.alu(PRED, &[ty], Spread::Whole, values(move |[a]| truth(accepted.contains(&classify(a))).into()))
}
