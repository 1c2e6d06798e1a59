//! `mma.sync` and `wgmma`.

use super::copy::group_count;
use super::operands::{Decoder, Fit};
use super::types::*;
use crate::number::*;
use crate::program::*;

const INPUTS: &str = "f16 bf16 tf32 f64 e4m3 e5m2 e3m2 e2m3 e2m1 s8 u8 s4 u4 b1";

fn shape(word: &str) -> Option<[u32; 3]> {
    let (m, rest) = word.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse::<u16>().ok()?.into(), n.parse::<u16>().ok()?.into(), k.parse::<u16>().ok()?.into()])
}

/// `padded` gives each element a byte, as `kind::f8f6f4` does.
fn element(name: &str, padded: bool) -> Element {
    let float = |format, bits, shift| Element::Float { format, bits, shift };
    match name {
        "f16" => float(F16, 16, 0),
        "bf16" => float(BF16, 16, 0),
        "tf32" => float(TF32, 32, 13),
        "f64" => float(F64, 64, 0),
        "e4m3" => float(E4M3, 8, 0),
        "e5m2" => float(E5M2, 8, 0),
        "e3m2" => float(E3M2, 8, 0),
        "e2m3" => float(E2M3, 8, 0),
        "e2m1" if padded => float(E2M1, 8, 2),
        "e2m1" => float(E2M1, 4, 0),
        _ => Element::Integer { bits: u32::from(name.as_bytes()[1] - b'0'), signed: name.starts_with('s') },
    }
}

/// Reads the types of A and B, which must belong together and suit the accumulator named `sum`.
fn elements(d: &mut Decoder, sum: &str, padded: bool) -> Result<[Element; 2], Refusal> {
    let names = [d.need(INPUTS)?, d.need(INPUTS)?];
    let [a, b] = names.map(|name| element(name, padded));
    let suits = |element| match element {
        Element::Integer { .. } => sum == "s32",
        Element::Float { format: F64, .. } => sum == "f64",
        Element::Float { format, bits, .. } => sum == "f32" || (sum == "f16" && (format == F16 || bits == 8)),
    };
    if suits(a) && suits(b) && a.bits() == b.bits() && (a == b || a.bits() <= 8) {
        return Ok([a, b]);
    }
    Err(format!("there is no product of .{} and .{} into .{sum}", names[0], names[1]))
}

/// The accumulator of this name, the type of its registers, and how many of them hold `values` values.
fn accumulator(name: &str, saturate: bool, values: u32) -> (Accumulator, Type, usize) {
    let values = values as usize;
    match name {
        "f16" => (Accumulator::F16, B32, values / 2),
        "f32" => (Accumulator::F32, B32, values),
        "f64" => (Accumulator::F64, B64, values),
        _ => (Accumulator::S32 { saturate }, B32, values),
    }
}

pub fn mma(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.has("sp sp::ordered_metadata") {
        return Err("sparse products are not simulated".into());
    }
    for word in ["sync", "aligned", "row", "col"] {
        d.need(word)?;
    }
    d.meeting = Meeting::Whole;
    let [m, n, k] = d.find(shape).ok_or("expected a shape such as .m16n8k16")?;
    let kind = d.any("kind::f8f6f4 kind::mxf8f6f4 kind::mxf4 kind::mxf4nvf4");
    let (sum, saturate) = (d.need("f16 f32 f64 s32")?, d.has("satfinite"));
    let elements = elements(d, sum, kind.is_some_and(|kind| kind.ends_with("f8f6f4")))?;
    let addend = d.need(if matches!(sum, "f16" | "f32") { "f16 f32" } else { sum })?;
    let bits = elements[0].bits();
    let xor = bits == 1 && d.need("popc").and_then(|_| d.need("xor and"))? == "xor";
    let narrow = |element| matches!(element, Element::Float { format, .. } if format.bits() < 8);
    let known = match (m, n, k * bits) {
        (8, 8, 256) | (16, 8, 256 | 512 | 1024) if bits == 64 => true,
        (16, 8, 256) if kind.is_some() => matches!(sum, "f16" | "f32") && bits <= 8,
        _ if kind.is_some() || bits == 64 || elements.into_iter().any(narrow) => false,
        (8, 8, 128) => sum == "s32",
        (m, n, row_bits) => (m, n) == (16, 8) && matches!(row_bits, 128 | 256),
    };
    if !known {
        return Err(format!("the shape m{m}n{n}k{k} is unknown or not simulated for these types"));
    }
    let ((to, ty, d_len), (from, _, c_len)) = (accumulator(sum, saturate, m / 4), accumulator(addend, false, m / 4));
    let b_len = (k * bits / 4 / ty.bits) as usize;
    let results = d.results(d_len, ty, Fit::Exact)?;
    let (a, b) = (d.sources(b_len * m as usize / 8, ty, Fit::Exact)?, d.sources(b_len, ty, Fit::Exact)?);
    let c = (from, d.sources(c_len, ty, Fit::Exact)?);
    let scales = kind.filter(|kind| kind.starts_with("kind::mx")).map(|kind| block_scales(d, kind)).transpose()?;
    if scales.is_some() && (sum, addend) != ("f32", "f32") {
        return Err("a block-scaled product accumulates in .f32".into());
    }
    Ok(Op::Mma(Box::new(Mma { rows: m as usize, elements, xor, a, b, c, d: (to, results), scales })))
}

fn block_scales(d: &mut Decoder, kind: &str) -> Result<BlockScales, Refusal> {
    d.need("block_scale")?;
    let (vector, ty) = (d.any("scale_vec::1X scale_vec::2X scale_vec::4X"), d.need("ue8m0 ue4m3")?);
    let runs = match (kind, vector, ty) {
        ("kind::mxf8f6f4", None | Some("scale_vec::1X"), "ue8m0") => 1,
        ("kind::mxf4", None, "ue8m0") | ("kind::mxf4" | "kind::mxf4nvf4", Some("scale_vec::2X"), "ue8m0") => 2,
        ("kind::mxf4nvf4", Some("scale_vec::4X"), _) => 4,
        _ => return Err("the kind, the scale vector and the scale type do not go together".into()),
    };
    let mut operand = || -> Result<_, Refusal> {
        let (scales, selectors) = (d.word()?, d.sources(2, B16, Fit::OrWider)?);
        Ok([scales, selectors[0][0], selectors[1][0]])
    };
    Ok(BlockScales { runs, ue4m3: ty == "ue4m3", operands: [operand()?, operand()?] })
}

fn warpgroup_wide(d: &mut Decoder) -> Result<(), Refusal> {
    d.meeting = Meeting::Whole;
    d.need("sync").and_then(|_| d.need("aligned")).map(drop)
}

pub fn wgmma_sync(d: &mut Decoder) -> Result<Op, Refusal> {
    warpgroup_wide(d)?;
    Ok(match d.need("fence commit_group wait_group")? {
        "fence" => Op::WgmmaFence,
        "commit_group" => Op::Commit(Queue::Wgmma),
        _ => Op::Wait(Queue::Wgmma, group_count(d)?),
    })
}

pub fn wgmma(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("mma_async")?;
    warpgroup_wide(d)?;
    let [m, n, k] = d.find(shape).ok_or("expected a shape such as .m64n8k16")?;
    let (sum, saturate) = (d.need("f16 f32 s32")?, d.has("satfinite"));
    let elements = elements(d, sum, false)?;
    let bits = elements[0].bits();
    if bits == 1 {
        d.need("and").and_then(|_| d.need("popc"))?;
    }
    let step = if sum == "s32" && n > 32 { 16 } else { 8 };
    let narrow = |element| matches!(element, Element::Float { format, .. } if format.bits() < 8);
    if m != 64
        || k * bits != 256
        || !(8..=256).contains(&n)
        || n % step != 0
        || bits == 4
        || elements.into_iter().any(narrow)
    {
        return Err(format!("the shape m{m}n{n}k{k} is unknown or not simulated for these types"));
    }
    let (accumulator, ty, len) = accumulator(sum, saturate, n / 2);
    let results = d.results(len, ty, Fit::Exact)?;
    let in_registers = matches!(d.operands.first(), Some(crate::ptx::Operand::Vector(_)));
    let (a_registers, a) =
        if in_registers { (d.sources(4, B32, Fit::Exact)?, [ZERO; 2]) } else { (Vec::new(), d.source(B64)?) };
    let (descriptors, keep_d) = ([a, d.source(B64)?], d.predicate()?);
    let mut flag = |present: bool, off: i64, on: i64| match if present { d.immediate()? } else { off } {
        value if value == off || value == on => Ok(value == on),
        value => Err(format!("expected {off} or {on}, found {value}")),
    };
    let negate = flag(sum != "s32", 1, -1)? != flag(sum != "s32", 1, -1)?;
    let transposed = [flag(bits == 16 && !in_registers, 0, 1)?, flag(bits == 16, 0, 1)?];
    let columns = n as usize;
    let wgmma =
        Wgmma { columns, elements, accumulator, d: results, a_registers, descriptors, keep_d, negate, transposed };
    Ok(Op::Wgmma(Box::new(wgmma)))
}
