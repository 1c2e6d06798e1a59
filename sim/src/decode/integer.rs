//! Integer arithmetic.

use super::compute::{values, words};
use super::operands::{Decoder, alu};
use super::types::*;
use crate::program::{Compute, Op, SINK, Spread, ZERO};

/// An operation on the exact values of each packed element.
fn exact(ty: Type, op: fn([i128; 3]) -> i128) -> Compute {
    values(move |operands| ty.map(operands, |elements| op(elements.map(|x| ty.integer(x))) as u64))
}

pub fn arithmetic(d: &mut Decoder) -> Result<Op, Refusal> {
    let ty = d.ty(match d.opcode {
        "add" | "min" | "max" => "u16 u32 u64 s16 s32 s64 u16x2 s16x2",
        "neg" | "abs" => "s16 s32 s64",
        _ => INTEGERS,
    })?;
    let saturate = matches!(d.opcode, "add" | "sub") && ty.name == "s32" && d.has("sat");
    let relu = matches!(d.opcode, "min" | "max") && ty.signed() && d.has("relu");
    let whole = if ty.count == 2 { Spread::Halves } else { Spread::Whole };
    let (arity, spread, compute) = match (d.opcode, ty.name) {
        ("add", _) if saturate => (2, whole, words!(|[a, b]| (a as i32).saturating_add(b as i32) as u32)),
        ("sub", _) if saturate => (2, whole, words!(|[a, b]| (a as i32).saturating_sub(b as i32) as u32)),
        ("add", "u16x2" | "s16x2") => (2, whole, exact(ty, |[a, b, _]| a + b)),
        ("add", "u64" | "s64") => (2, Spread::Upwards, values(|[a, b]| a.wrapping_add(b))),
        ("add", _) => (2, Spread::Upwards, words!(|[a, b]| a.wrapping_add(b))),
        ("sub", "u64" | "s64") => (2, Spread::Upwards, values(|[a, b]| a.wrapping_sub(b))),
        ("sub", _) => (2, Spread::Upwards, words!(|[a, b]| a.wrapping_sub(b))),
        ("neg", _) => (1, Spread::Upwards, values(|[a]| a.wrapping_neg())),
        ("min", _) if relu => (2, whole, exact(ty, |[a, b, _]| a.min(b).max(0))),
        ("max", _) if relu => (2, whole, exact(ty, |[a, b, _]| a.max(b).max(0))),
        ("min", "s32") => (2, whole, words!(|[a, b]| (a as i32).min(b as i32) as u32)),
        ("max", "s32") => (2, whole, words!(|[a, b]| (a as i32).max(b as i32) as u32)),
        ("min", "u32") => (2, whole, words!(|[a, b]| a.min(b))),
        ("min", _) => (2, whole, exact(ty, |[a, b, _]| a.min(b))),
        ("max", _) => (2, whole, exact(ty, |[a, b, _]| a.max(b))),
        ("abs", _) => (1, whole, exact(ty, |[a, ..]| a.abs())),
        // Division by zero does not trap; its result is unspecified.
        ("div", _) => (2, whole, exact(ty, |[a, b, _]| a.checked_div(b).unwrap_or(-1))),
        ("rem", _) => (2, whole, exact(ty, |[a, b, _]| a.checked_rem(b).unwrap_or(-1))),
        _ => (3, whole, exact(ty, |[a, b, c]| (a - b).abs() + c)),
    };
    d.alu(ty, &[ty; 3][..arity], spread, compute)
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64
}

/// `mul`, `mad` and their 24-bit forms. A missing addend reads as zero.
pub fn multiply(d: &mut Decoder) -> Result<Op, Refusal> {
    let short = d.opcode.ends_with("24");
    let part = d.need(if short { "lo hi" } else { "lo hi wide" })?;
    let ty = d.ty(match (short, part) {
        (true, _) => "u32 s32",
        (_, "wide") => "u16 u32 s16 s32",
        _ => INTEGERS,
    })?;
    let saturate = part == "hi" && ty.name == "s32" && d.has("sat");
    let compute = match (part, ty.name) {
        _ if short || saturate => {
            let factor = if short { Type { bits: 24, ..ty } } else { ty };
            let shift = if part == "lo" { 0 } else { 32 >> u32::from(short) };
            values(move |[a, b, c]| {
                let sum = ((factor.integer(a) * factor.integer(b)) >> shift) + ty.integer(c);
                (if saturate { ty.clamp(sum) } else { sum }) as u64
            })
        }
        ("lo", "u64" | "s64") => values(|[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ("lo", _) => words!(|[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ("hi", _) => values(move |[a, b, c]| high_product(ty, a, b).wrapping_add(c)),
        (_, "u32") => values(|[a, b, c]| (u64::from(a as u32) * u64::from(b as u32)).wrapping_add(c)),
        _ => values(move |[a, b, c]| (ty.integer(a) as u64).wrapping_mul(ty.integer(b) as u64).wrapping_add(c)),
    };
    let result = if part == "wide" { Type { kind: ty.kind, ..Type::untyped(2 * ty.bits) } } else { ty };
    let arity = if d.opcode.starts_with("mad") { 3 } else { 2 };
    d.alu(result, &[ty, ty, result][..arity], if part == "lo" { Spread::Upwards } else { Spread::Whole }, compute)
}

/// The extended-precision forms, which read or write the carry flag.
pub fn with_carry(d: &mut Decoder) -> Result<Op, Refusal> {
    let (opcode, carries_out) = (d.opcode, d.has("cc"));
    let (multiplies, subtracts) = (opcode.starts_with("mad"), opcode.starts_with("sub"));
    let high = multiplies && d.need("lo hi")? == "hi";
    let ty = d.ty("u32 s32 u64 s64")?;
    let (result, a, b) = (d.result(ty)?, d.source(ty)?, d.source(ty)?);
    let c = if multiplies { d.source(ty)? } else { [ZERO; 2] };
    let flag = d.symbols.carry;
    let sources = [a, b, c, [if opcode.ends_with('c') { flag } else { ZERO }, ZERO]];
    let total = move |[a, b, c, carry]: [u64; 4]| {
        let (a, b) = match multiplies {
            true => (if high { high_product(ty, a, b) } else { a.wrapping_mul(b) }, c),
            false => (a, b),
        };
        let [a, b, carry] = [a, b, carry].map(|x| i128::from(x & low_bits(ty.bits)));
        if subtracts { a - b - carry } else { a + b + carry }
    };
    let sum = alu(result, &sources, Spread::Whole, values(move |operands| total(operands) as u64));
    if !carries_out {
        return Ok(Op::Alu(sum));
    }
    // The result may overwrite a source, so the new flag is computed first and set last.
    let new_flag = d.symbols.new_slot();
    let carry = values(move |operands| (total(operands) >> ty.bits) as u64 & 1);
    let set_flag = alu([flag, SINK], &[[new_flag, ZERO]], Spread::Whole, values(|[a]| a));
    Ok(Op::Sequence(vec![alu([new_flag, SINK], &sources, Spread::Whole, carry), sum, set_flag]))
}

/// `dp4a` and `dp2a`.
pub fn dot(d: &mut Decoder) -> Result<Op, Refusal> {
    let terms = if d.opcode == "dp4a" { 4 } else { 2 };
    let skipped = if terms == 2 && d.need("lo hi")? == "hi" { 2 } else { 0 };
    let (left, right) = (Type { bits: 32 / terms, ..d.ty("u32 s32")? }, Type { bits: 8, ..d.ty("u32 s32")? });
    let compute = values(move |[a, b, c]| {
        let term = |i| left.integer(a >> (i * left.bits)) * right.integer(b >> (8 * (i + skipped)));
        c.wrapping_add((0..terms).map(term).sum::<i128>() as u64)
    });
    d.alu(B32, &[B32; 3], Spread::Whole, compute)
}
