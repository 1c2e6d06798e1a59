//! Floating-point arithmetic. Every result is correctly rounded, those of `.approx` instructions too.

use super::compute::{values, words};
use super::operands::Decoder;
use super::types::*;
use crate::number::*;
use crate::program::{Compute, Op, Spread};

/// The modifiers that act on the way into and out of an operation.
#[derive(Clone, Copy, PartialEq)]
pub struct Style {
    pub rounding: Rounding,
    pub flush: bool,
    pub saturate: bool,
    pub relu: bool,
    pub finite: bool,
}

impl Style {
    pub const PLAIN: Style =
        Style { rounding: Rounding::NearestEven, flush: false, saturate: false, relu: false, finite: false };

    pub fn read(d: &mut Decoder) -> Style {
        let rounding = d.find(rounding).unwrap_or(Rounding::NearestEven);
        Style { rounding, flush: d.has("ftz"), saturate: d.has("sat"), relu: d.has("relu"), finite: false }
    }

    pub fn decode(self, format: Format, code: u64) -> f64 {
        format.decode(if self.flush { format.flush(code) } else { code })
    }

    pub fn encode(self, format: Format, mut x: f64) -> u64 {
        if self.saturate {
            x = if x > 0.0 { x.min(1.0) } else { 0.0 };
        } else if self.relu && x <= 0.0 {
            x = 0.0;
        }
        let code = format.encode(x, self.rounding, self.finite);
        if self.flush { format.flush(code) } else { code }
    }
}

pub fn rounding(name: &str) -> Option<Rounding> {
    match name {
        "rn" => Some(Rounding::NearestEven),
        "rz" => Some(Rounding::Zero),
        "rm" => Some(Rounding::Down),
        "rp" => Some(Rounding::Up),
        _ => None,
    }
}

/// Refuses an instruction that names no rounding, where PTX gives it no default.
fn need_rounding(d: &Decoder, alternatives: &str) -> Result<(), Refusal> {
    let named = d.modifiers.iter().any(|word| rounding(word).is_some());
    if named { Ok(()) } else { Err(format!("expected a rounding such as .rn{alternatives}")) }
}

/// Reads the type and the style, and refuses the directed roundings that cannot be had.
fn typed(d: &mut Decoder, choices: &str) -> Result<(Type, Format, Style), Refusal> {
    if matches!(d.opcode, "min" | "max" | "neg" | "abs")
        && let Some(word) = ["rn", "rz", "rm", "rp", "sat"].into_iter().find(|word| d.has(word))
    {
        return Err(format!("{} takes no .{word}", d.opcode));
    }
    let (style, ty) = (Style::read(d), d.ty(choices)?);
    let format = ty.format().expect("the choices are float types");
    let directed = format == F32 || (format == F64 && matches!(d.opcode, "add" | "sub" | "mul" | "div"));
    if !directed && style.rounding != Rounding::NearestEven {
        return Err(format!("only .rn is simulated for .{}", ty.name));
    }
    Ok((ty, format, style))
}

fn spread(ty: Type) -> Spread {
    if ty.element_bits() == 16 { Spread::Halves } else { Spread::Whole }
}

fn elementwise(
    ty: Type,
    format: Format,
    style: Style,
    op: impl Fn([f64; 3]) -> f64 + Send + Sync + 'static,
) -> Compute {
    values(move |codes| ty.map(codes, |codes| style.encode(format, op(codes.map(|code| style.decode(format, code))))))
}

#[inline(always)]
fn both_halves<H: Half>(a: u32, b: u32, c: u32, op: impl Fn(f32, f32, f32) -> f32) -> u32 {
    let low = H::narrow(op(H::widen(a), H::widen(b), H::widen(c)));
    low | H::narrow(op(H::widen(a >> 16), H::widen(b >> 16), H::widen(c >> 16))) << 16
}

/// f32 has over twice the precision of these formats, so rounding a sum or a product twice does no harm.
fn half_arithmetic<H: Half>(opcode: &str) -> Compute {
    match opcode {
        "add" => words!(|[a, b]| both_halves::<H>(a, b, 0, |a, b, _| a + b)),
        "sub" => words!(|[a, b]| both_halves::<H>(a, b, 0, |a, b, _| a - b)),
        "mul" => words!(|[a, b]| both_halves::<H>(a, b, 0, |a, b, _| a * b)),
        _ => words!(|[a, b, c]| both_halves::<H>(a, b, c, fma_to_odd)),
    }
}

fn single_arithmetic(opcode: &str) -> Compute {
    let of = f32::from_bits;
    match opcode {
        "add" => words!(|[a, b]| f32_bits(of(a) + of(b))),
        "sub" => words!(|[a, b]| f32_bits(of(a) - of(b))),
        "mul" => words!(|[a, b]| f32_bits(of(a) * of(b))),
        "div" => words!(|[a, b]| f32_bits(of(a) / of(b))),
        _ => words!(|[a, b, c]| f32_bits(of(a).mul_add(of(b), of(c)))),
    }
}

pub fn arithmetic(d: &mut Decoder) -> Result<Op, Refusal> {
    let opcode = d.opcode;
    let inexact = if opcode == "div" && d.modifiers.contains(&"f32") { d.any("approx full") } else { None };
    let approximate = inexact == Some("approx");
    match opcode {
        "div" if inexact.is_none() => need_rounding(d, ", or for .f32 .approx or .full")?,
        "fma" | "mad" => need_rounding(d, "")?,
        _ => {}
    }
    let (ty, format, style) =
        typed(d, if opcode == "div" { "f32 f64" } else { "f16 f16x2 bf16 bf16x2 f32 f32x2 f64" })?;
    let arity = if matches!(opcode, "fma" | "mad") { 3 } else { 2 };
    let sum = move |a: f64, b: f64| match (format, style.rounding) {
        // Rounding down makes an exact zero negative.
        (F64, Rounding::Down) => -Rounding::Up.adjust(-a - b, sum_error(-a, -b, -a - b)),
        (F64, rounding) => rounding.adjust(a + b, sum_error(a, b, a + b)),
        (_, Rounding::Down) => -sum_to_odd(-a, -b),
        _ => sum_to_odd(a, b),
    };
    // In the forms of mixed precision, all sources but the last are 16 bits wide.
    if ty.name == "f32" && matches!(opcode, "add" | "sub" | "fma") && d.is_float() {
        let narrow = d.ty("f16 bf16")?;
        let widen = move |code| narrow.format().map_or(0.0, |format| format.decode(code & 0xffff));
        let sign = if opcode == "sub" { -1.0 } else { 1.0 };
        let compute = values(move |[a, b, c]| {
            let (term, last) = if arity == 3 { (widen(a) * widen(b), c) } else { (widen(a), b) };
            style.encode(F32, sum(term, sign * F32.decode(last)))
        });
        return d.alu(ty, &[narrow, narrow, ty][3 - arity..], Spread::Whole, compute);
    }
    let directed = move |near: f64, error: f64| if format == F64 { style.rounding.adjust(near, error) } else { near };
    let compute = match (opcode, ty.name) {
        // `div.approx` multiplies by a reciprocal, which underflows for the largest divisors.
        _ if approximate => {
            elementwise(
                ty,
                format,
                style,
                |[a, b, _]| if b.abs() > 2f64.powi(126) { a * 0f64.copysign(b) } else { a / b },
            )
        }
        (_, "f32") if style == Style::PLAIN => single_arithmetic(opcode),
        (_, "f16" | "f16x2") if style == Style::PLAIN => half_arithmetic::<Binary16>(opcode),
        (_, "bf16" | "bf16x2") if style == Style::PLAIN => half_arithmetic::<Brain16>(opcode),
        ("add", _) => elementwise(ty, format, style, move |[a, b, _]| sum(a, b)),
        ("sub", _) => elementwise(ty, format, style, move |[a, b, _]| sum(a, -b)),
        ("mul", _) => elementwise(ty, format, style, move |[a, b, _]| directed(a * b, a.mul_add(b, -(a * b)))),
        ("div", _) => {
            elementwise(ty, format, style, move |[a, b, _]| directed(a / b, (a / b).mul_add(-b, a) * b.signum()))
        }
        (_, "f64") => elementwise(ty, format, style, |[a, b, c]| a.mul_add(b, c)),
        _ => elementwise(ty, format, style, move |[a, b, c]| sum(a * b, c)),
    };
    d.alu(ty, &[ty; 3][..arity], spread(ty), compute)
}

/// The larger or smaller value, with -0 below +0. A single NaN loses unless `keep_nan`.
pub fn extreme(a: f64, b: f64, larger: bool, keep_nan: bool) -> f64 {
    match (a.is_nan(), b.is_nan()) {
        (false, false) if a.total_cmp(&b).is_gt() == larger => a,
        (false, false) => b,
        _ if keep_nan => f64::NAN,
        (true, _) => b,
        _ => a,
    }
}

pub fn min_max(d: &mut Decoder) -> Result<Op, Refusal> {
    let (larger, keep_nan, xor_sign, abs) = (d.opcode == "max", d.has("NaN"), d.has("xorsign"), d.has("abs"));
    let (ty, format, style) = typed(d, FLOATS)?;
    let arity = if ty.name == "f32" && d.operands.len() == 4 { 3 } else { 2 };
    if arity == 2 && xor_sign != abs {
        return Err(".xorsign and .abs come together".into());
    }
    let compute = elementwise(ty, format, style, move |x| {
        let candidates = x[..arity].iter().map(|&x| if abs { x.abs() } else { x });
        let best = candidates.reduce(|a, b| extreme(a, b, larger, keep_nan)).unwrap_or_default();
        if xor_sign && x[0].is_sign_negative() != x[1].is_sign_negative() { -best } else { best }
    });
    d.alu(ty, &[ty; 3][..arity], spread(ty), compute)
}

/// `abs`, `neg` and `copysign`.
pub fn sign(d: &mut Decoder) -> Result<Op, Refusal> {
    let (ty, format, style) = typed(d, FLOATS)?;
    let signs = ty.map([], |[]| format.sign());
    let input = move |a| if style.flush { ty.map([a], |[code]| format.flush(code)) } else { a };
    match d.opcode {
        "abs" => d.alu(ty, &[ty], spread(ty), values(move |[a]| input(a) & !signs)),
        "neg" => d.alu(ty, &[ty], spread(ty), values(move |[a]| input(a) ^ signs)),
        _ => d.alu(ty, &[ty; 2], Spread::Bits(2), values(move |[a, b]| a & signs | b & !signs)),
    }
}

/// The functions of one operand.
pub fn function(d: &mut Decoder) -> Result<Op, Refusal> {
    let approximate = d.has("approx");
    match d.opcode {
        _ if approximate => {}
        "rcp" | "sqrt" => need_rounding(d, ", or .approx")?,
        _ => return Err("expected .approx".into()),
    }
    let (types, function): (_, fn(f64) -> f64) = match d.opcode {
        "rcp" => ("f32 f64", f64::recip),
        "sqrt" => (if approximate { "f32" } else { "f32 f64" }, f64::sqrt),
        "rsqrt" => ("f32 f64", |x| x.sqrt().recip()),
        "sin" => ("f32", f64::sin),
        "cos" => ("f32", f64::cos),
        "lg2" => ("f32", f64::log2),
        "ex2" => ("f16 f16x2 bf16 bf16x2 f32", f64::exp2),
        _ => ("f16 f16x2 bf16 bf16x2 f32", f64::tanh),
    };
    let (ty, format, style) = typed(d, types)?;
    if approximate && !style.flush && matches!((d.opcode, ty.name), ("rcp", "f64") | ("ex2", "bf16" | "bf16x2")) {
        return Err("expected .ftz".into());
    }
    d.alu(ty, &[ty], spread(ty), elementwise(ty, format, style, move |[x, ..]| function(x)))
}
