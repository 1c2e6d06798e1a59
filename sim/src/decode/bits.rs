//! Moves, logic, shifts and bit fields.

use super::compute::{values, words};
use super::operands::{Decoder, Fit, alu};
use super::types::*;
use crate::lanes::truth;
use crate::program::{Op, Spread};
use crate::ptx::Operand;

/// `mov.b128`, whose operands are registers of 128 bits or pairs of 64.
fn mov_quad(d: &mut Decoder) -> Result<Op, Refusal> {
    let mut halves = |written| match (d.operands.first(), written) {
        (Some(Operand::Vector(_)), true) => d.results(2, B64, Fit::Exact),
        (Some(Operand::Vector(_)), false) => d.sources(2, B64, Fit::Exact),
        _ => d.quad(written).map(Vec::from),
    };
    let (results, sources) = (halves(true)?, halves(false)?);
    let copy = |(result, source)| alu(result, &[source], Spread::Bits(1), values(|[a]| a));
    Ok(Op::Sequence(results.into_iter().zip(sources).map(copy).collect()))
}

pub fn mov(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.has("b128") {
        return mov_quad(d);
    }
    let ty = d.ty("pred b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64")?;
    let part_of = |items: &[Operand]| match items.len() as u32 {
        count @ (1 | 2 | 4) if ty.kind == Kind::Bits && ty.bits >= 8 * count => Ok(Type::untyped(ty.bits / count)),
        count => Err(format!("a .{} cannot be split in {count}", ty.name)),
    };
    match d.operands {
        [_, Operand::Name("%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo", 0)] => {
            let result = d.result(ty)?;
            d.operand()?;
            Ok(Op::Clock(result))
        }
        [Operand::Vector(items), _] => {
            let part = part_of(items)?;
            let (results, source) = (d.results(items.len(), part, Fit::Exact)?, d.source(ty)?);
            let extract = |(i, result)| {
                let (shift, mask) = (i * part.bits, low_bits(part.bits));
                alu(result, &[source], Spread::Bits(1), values(move |[a]| a >> shift & mask))
            };
            Ok(Op::Sequence((0..).zip(results).map(extract).collect()))
        }
        [_, Operand::Vector(items)] => {
            let part = part_of(items)?;
            let (result, sources) = (d.result(ty)?, d.sources(items.len(), part, Fit::Exact)?);
            let (bits, mask) = (part.bits, low_bits(part.bits));
            let join =
                move |parts: [u64; 4]| parts.iter().rev().fold(0u64, |all, x| all.unbounded_shl(bits) | x & mask);
            Ok(Op::Alu(alu(result, &sources, Spread::Bits(4), values(join))))
        }
        _ => {
            let (result, source) = (d.result(ty)?, d.source(ty)?);
            d.copy = (ty.bits == 32).then_some((result[0], source[0]));
            Ok(Op::Alu(alu(result, &[source], Spread::Bits(1), Box::new(|x, out| *out = [*x[0], *x[4]]))))
        }
    }
}

pub fn logic(d: &mut Decoder) -> Result<Op, Refusal> {
    let ty = d.ty(if d.opcode == "cnot" { "b16 b32 b64" } else { "pred b16 b32 b64" })?;
    let (arity, compute) = match (d.opcode, ty.bits) {
        ("cnot", _) => return d.alu(ty, &[ty], Spread::Whole, values(move |[a]| (ty.integer(a) == 0).into())),
        ("and", 64) => (2, values(|[a, b]| a & b)),
        ("or", 64) => (2, values(|[a, b]| a | b)),
        ("xor", 64) => (2, values(|[a, b]| a ^ b)),
        (_, 64) => (1, values(|[a]| !a)),
        ("and", _) => (2, words!(|[a, b]| a & b)),
        ("or", _) => (2, words!(|[a, b]| a | b)),
        ("xor", _) => (2, words!(|[a, b]| a ^ b)),
        _ => (1, words!(|[a]| !a)),
    };
    d.alu(ty, &[ty; 2][..arity], Spread::Bits(2), compute)
}

/// The bits of `set` where `choice` has ones, and those of `clear` elsewhere.
#[inline(always)]
pub fn choose(choice: u32, set: u32, clear: u32) -> u32 {
    clear ^ (choice & (set ^ clear))
}

/// `lop3`.
pub fn lookup(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("b32")?;
    let combine = d.any("and or");
    let (result, a, b, c) = (d.result_pair(B32)?, d.source(B32)?, d.source(B32)?, d.source(B32)?);
    let table = u8::try_from(d.immediate()?).map_err(|_| "the lookup table is not 0 to 255")?;
    let rows: [u32; 8] = std::array::from_fn(|row| truth(table >> row & 1 != 0));
    let Some(combine) = combine else {
        return Ok(Op::Alu(alu(result, &[a, b, c], Spread::Bits(3), words!(|[a, b, c]| look_up(&rows, a, b, c)))));
    };
    let both = combine == "and";
    let compute = values(move |[a, b, c, q]| {
        let value = look_up(&rows, a as u32, b as u32, c as u32);
        u64::from(value) | u64::from(truth(if both { value != 0 && q != 0 } else { value != 0 || q != 0 })) << 32
    });
    Ok(Op::Alu(alu(result, &[a, b, c, d.source(PRED)?], Spread::Whole, compute)))
}

#[inline(always)]
fn look_up(rows: &[u32; 8], a: u32, b: u32, c: u32) -> u32 {
    let high = choose(b, choose(c, rows[7], rows[6]), choose(c, rows[5], rows[4]));
    choose(a, high, choose(b, choose(c, rows[3], rows[2]), choose(c, rows[1], rows[0])))
}

pub fn shift(d: &mut Decoder) -> Result<Op, Refusal> {
    let ty = d.ty(if d.opcode == "shl" { "b16 b32 b64" } else { "b16 b32 b64 u16 u32 u64 s16 s32 s64" })?;
    let unused = 32u32.saturating_sub(ty.bits);
    let compute = match (d.opcode, ty.bits, ty.signed()) {
        ("shl", 64, _) => values(|[a, b]| a.unbounded_shl(b as u32)),
        ("shl", ..) => words!(|[a, b]| a.unbounded_shl(b)),
        (_, 64, true) => values(|[a, b]| (a as i64 >> b.min(63)) as u64),
        (_, 64, false) => values(|[a, b]| a.unbounded_shr(b as u32)),
        (.., true) => words!(|[a, b]| ((a << unused) as i32 >> unused >> b.min(31)) as u32),
        (.., false) => words!(|[a, b]| (a << unused >> unused).unbounded_shr(b)),
    };
    d.alu(ty, &[ty, B32], Spread::Bits(1), compute)
}

pub fn funnel_shift(d: &mut Decoder) -> Result<Op, Refusal> {
    let (left, clamp) = (d.need("l r")? == "l", d.need("clamp wrap")? == "clamp");
    d.need("b32")?;
    let compute = words!(|[low, high, amount]| {
        let amount = if clamp { amount.min(32) } else { amount & 31 };
        let right = if left { 32 - amount } else { amount };
        low.unbounded_shr(right) | high.unbounded_shl(32 - right)
    });
    d.alu(B32, &[B32; 3], Spread::Bits(2), compute)
}

#[inline(always)]
fn permute_bytes(a: u32, b: u32, selectors: u32) -> u32 {
    let mut result = 0;
    for i in 0..4 {
        let selector = selectors >> (4 * i);
        let byte = (if selector & 4 == 0 { a } else { b }) >> (8 * (selector & 3));
        let byte = if selector & 8 == 0 { byte } else { truth(byte & 0x80 != 0) };
        result |= (byte & 0xff) << (8 * i);
    }
    result
}

pub fn permute(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("b32")?;
    // Each named mode is four ordinary selectors, of which the low two bits of the operand pick one.
    let selectors: Option<[u32; 4]> = d.find(|mode| match mode {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    let compute = match selectors {
        Some(table) => values(move |[a, b, c]| permute_bytes(a as u32, b as u32, table[c as usize & 3]).into()),
        None => words!(|[a, b, c]| permute_bytes(a, b, c)),
    };
    d.alu(B32, &[B32; 3], Spread::Bits(2), compute)
}

/// `bfe`, `bfi`, `bmsk` and `szext`.
pub fn field(d: &mut Decoder) -> Result<Op, Refusal> {
    let extract = |ty: Type, value: u64, position: u64, len: u32| match len {
        0 => 0,
        _ => Type { bits: len.min(64), ..ty }.integer((ty.integer(value) >> position.min(64)) as u64) as u64,
    };
    let limit = |clamp: bool, amount: u64| if clamp { amount.min(32) } else { amount & 31 } as u32;
    match d.opcode {
        "bfe" => {
            let ty = d.ty("u32 u64 s32 s64")?;
            let compute = match ty.name {
                "u32" => words!(|[a, at, len]| a.unbounded_shr(at & 0xff) & !u32::MAX.unbounded_shl(len & 0xff)),
                _ => values(move |[a, at, len]| extract(ty, a, at & 0xff, len as u32 & 0xff)),
            };
            d.alu(ty, &[ty, B32, B32], Spread::Bits(1), compute)
        }
        "bfi" => {
            let ty = d.ty("b32 b64")?;
            let compute = values(|[field, base, at, len]| {
                let mask = low_bits(len as u32 & 0xff).unbounded_shl(at as u32 & 0xff);
                base & !mask | field.unbounded_shl(at as u32 & 0xff) & mask
            });
            d.alu(ty, &[ty, ty, B32, B32], Spread::Bits(2), compute)
        }
        "bmsk" => {
            let (clamp, ty) = (d.need("clamp wrap")? == "clamp", d.ty("b32")?);
            d.alu(ty, &[ty; 2], Spread::Whole, values(move |[at, len]| low_bits(limit(clamp, len)) << limit(clamp, at)))
        }
        _ => {
            let (clamp, ty) = (d.need("clamp wrap")? == "clamp", d.ty("u32 s32")?);
            d.alu(ty, &[ty; 2], Spread::Bits(1), values(move |[a, len]| extract(ty, a, 0, limit(clamp, len))))
        }
    }
}

/// `popc`, `clz`, `brev` and `bfind`.
pub fn scan(d: &mut Decoder) -> Result<Op, Refusal> {
    let ty = d.ty(if d.opcode == "bfind" { "u32 u64 s32 s64" } else { "b32 b64" })?;
    let unused = 64 - ty.bits;
    let compute = match d.opcode {
        "brev" => return d.alu(ty, &[ty], Spread::Bits(1), values(move |[a]| a.reverse_bits() >> unused)),
        "popc" => values(|[a]| a.count_ones().into()),
        "clz" => values(move |[a]| (a.leading_zeros() - unused).into()),
        _ => {
            let as_shift = d.has("shiftamt");
            values(move |[a]| {
                let position = ty.integer(a).max(!ty.integer(a)).checked_ilog2();
                position.map_or(u32::MAX, |position| if as_shift { ty.bits - 1 - position } else { position }).into()
            })
        }
    };
    d.alu(B32, &[ty], Spread::Whole, compute)
}

/// `fns`: the position of the nth set bit from a base, upwards or downwards.
pub fn nth_set(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("b32")?;
    let compute = values(|[mask, base, offset]| {
        let (base, offset, is_set) = (base & 31, offset as i32, |position: &u64| mask >> position & 1 != 0);
        let found = match offset {
            0 => Some(base).filter(is_set),
            1.. => (base..32).filter(is_set).nth(offset as usize - 1),
            _ => (0..=base).rev().filter(is_set).nth(offset.unsigned_abs() as usize - 1),
        };
        found.unwrap_or(u64::MAX)
    });
    d.alu(B32, &[B32; 3], Spread::Whole, compute)
}
