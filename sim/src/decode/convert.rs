//! `cvt` in all its forms.

use super::compute::{values, words};
use super::float::{Style, rounding};
use super::operands::{Decoder, Fit, alu};
use super::types::*;
use crate::number::*;
use crate::program::{Compute, Op, Spread};

pub fn convert(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.has("pack") {
        return pack(d);
    }
    let mut number_type = || {
        let ty = d.find(Type::named).filter(|ty| !matches!(ty.kind, Kind::Bits | Kind::Predicate));
        ty.ok_or("expected the types of the result and of the source")
    };
    let (to, from) = (number_type()?, number_type()?);
    let is_integer = |ty: Type| matches!(ty.kind, Kind::Signed | Kind::Unsigned);
    let from_pair = to.count == 2 && from.name == "f32";
    if (to.count != from.count && !from_pair) || (to.count == 2 && (is_integer(to) || is_integer(from))) {
        return Err(format!("there is no conversion from .{} to .{}", from.name, to.name));
    }
    let rounds = d.modifiers.iter().any(|&word| rounding(word).is_some() || word == "rna");
    let to_integer = d.find(|word| rounding(word.strip_suffix('i')?));
    let mut style = Style { finite: d.has("satfinite"), ..Style::read(d) };
    if d.has("rna") {
        style.rounding = Rounding::NearestAway;
    }
    let (spread, compute) = match (is_integer(to), is_integer(from)) {
        (true, true) if style.saturate => (Spread::Whole, values(move |[a]| to.clamp(from.integer(a)) as u64)),
        (true, true) => (Spread::Bits(1), values(move |[a]| to.integer(from.integer(a) as u64) as u64)),
        (true, false) => {
            let rounding = to_integer.ok_or("expected an integer rounding such as .rni")?;
            (Spread::Whole, float_to_integer(to, from, style, rounding))
        }
        (false, from_integer) if !rounds && (from_integer || names_rounding(to, from)) => {
            return Err("expected a rounding such as .rn".into());
        }
        (false, true) => (Spread::Whole, integer_to_float(to, from, style)),
        (false, false) if to.element_bits() <= 8 && to.kind != Kind::Exponent && !style.finite => {
            return Err("expected .satfinite".into());
        }
        (false, false) => (float_spread(to, from), float_to_float(to, from, style, to_integer)),
    };
    let result = d.results(1, to, Fit::OrWider)?[0];
    let mut sources = d.sources(1, from, Fit::OrWider)?;
    if from_pair {
        // The first source goes to the upper half.
        sources.insert(0, d.source(from)?);
    }
    Ok(Op::Alu(alu(result, &sources, spread, compute)))
}

/// Whether a conversion between floats must name a rounding. Those from 8 bits or fewer do, although they are exact.
fn names_rounding(to: Type, from: Type) -> bool {
    to.element_bits() < from.element_bits() || to.name == "tf32" || from.element_bits() <= 8
}

fn float_spread(to: Type, from: Type) -> Spread {
    match to.count {
        2 => Spread::Elements { from_bits: from.element_bits(), to_bits: to.element_bits() },
        _ => Spread::Whole,
    }
}

/// In `cvt`, `.ftz` concerns f32 alone.
fn style_for(ty: Type, style: Style) -> Style {
    Style { flush: style.flush && ty.name == "f32", ..style }
}

fn decode(ty: Type, style: Style, code: u64) -> f64 {
    match ty.format() {
        Some(TF32) => TF32.decode(code >> 13),
        Some(format) => style_for(ty, style).decode(format, code),
        None => decode_ue8m0(code as u8),
    }
}

fn encode(ty: Type, style: Style, x: f64) -> u64 {
    match ty.format() {
        Some(TF32) => style.encode(TF32, x) << 13,
        Some(format) => style_for(ty, style).encode(format, x),
        None => encode_ue8m0(x, style.rounding == Rounding::Up, style.finite),
    }
}

fn float_to_integer(to: Type, from: Type, style: Style, rounding: Rounding) -> Compute {
    let for_nan = if to.bits == 64 || from.bits == 64 { to.integer(1 << (to.bits - 1)) } else { 0 };
    values(move |[a]| {
        let x = decode(from, style, a);
        (if x.is_nan() { for_nan } else { to.clamp(rounding.apply(x) as i128) }) as u64
    })
}

fn integer_to_float(to: Type, from: Type, style: Style) -> Compute {
    if (to.name, from.name) == ("f32", "s32") && style == Style::PLAIN {
        return words!(|[a]| (a as i32 as f32).to_bits());
    }
    values(move |[a]| {
        let exact = from.integer(a);
        let near = exact as f64;
        let error = (exact - near as i128) as f64;
        let x = if to.bits < 64 { sum_to_odd(near, error) } else { style.rounding.adjust(near, error) };
        encode(to, style, x)
    })
}

fn float_to_float(to: Type, from: Type, style: Style, to_integer: Option<Rounding>) -> Compute {
    let of = f32::from_bits;
    if style == Style::PLAIN && to_integer.is_none() {
        match (to.name, from.name) {
            ("f32", "f16") => return words!(|[a]| f32_bits(Binary16::widen(a))),
            ("f32", "bf16") => return words!(|[a]| a << 16),
            ("f16" | "f16x2", "f32") => return words!(|[a, b]| Binary16::narrow(of(a)) | Binary16::narrow(of(b)) << 16),
            ("bf16" | "bf16x2", "f32") => return words!(|[a, b]| Brain16::narrow(of(a)) | Brain16::narrow(of(b)) << 16),
            _ => {}
        }
    }
    let one = move |code| {
        let x = decode(from, style, code);
        encode(to, style, to_integer.map_or(x, |rounding| rounding.apply(x)))
    };
    values(move |[a, b]| match (to.count, from.count) {
        (1, _) => one(a),
        (_, 1) => one(a) | one(b) << to.element_bits(),
        _ => one(a) | one(a >> from.element_bits()) << to.element_bits(),
    })
}

/// `cvt.pack.sat`: two saturated integers, below the low bits of a third operand.
fn pack(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("sat")?;
    let name = d.need("u16 s16 u8 s8 u4 s4 u2 s2")?;
    let from = d.ty("s32")?;
    let kind = if name.starts_with('s') { Kind::Signed } else { Kind::Unsigned };
    let to = Type { kind, bits: name[1..].parse().expect("the choices end in a width"), ..from };
    let arity = if to.bits == 16 { 2 } else { d.need("b32").map(|_| 3)? };
    let one = move |x| to.clamp(from.integer(x)) as u64 & low_bits(to.bits);
    d.alu(B32, &[B32; 3][..arity], Spread::Whole, values(move |[a, b, c]| (c << to.bits | one(a)) << to.bits | one(b)))
}
