//! Loads, stores, atomics and address conversions.

use super::compute::values;
use super::float::{Style, extreme};
use super::operands::{Decoder, Fit};
use super::types::*;
use crate::lanes::truth;
use crate::number::{F32, F64, sum_to_odd};
use crate::program::*;
use crate::ptx::Space;
use crate::shape::{in_block, rank_of};

const CACHE_HINTS: &str = "ca cg cs lu cv wb wt L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last \
    L1::no_allocate L2::evict_normal L2::evict_first L2::evict_last L2::64B L2::128B L2::256B";

/// Reads the cache policy that ends the operands, which changes no value.
pub fn cache_policy(d: &mut Decoder) -> Result<(), Refusal> {
    if d.has("L2::cache_hint") {
        d.source(B64)?;
    }
    Ok(())
}

fn vector_len(d: &mut Decoder) -> usize {
    d.any("v2 v4 v8").map_or(1, |word| usize::from(word.as_bytes()[1] - b'0'))
}

pub fn ordering(semantics: &str, scope: Scope) -> Ordering {
    let both = matches!(semantics, "acq_rel" | "sc");
    Ordering { scope, acquire: both || semantics == "acquire", release: both || semantics == "release" }
}

pub fn transfer(d: &mut Decoder) -> Result<Op, Refusal> {
    let store = d.opcode == "st";
    let ordering = match d.any(if store { "weak volatile relaxed release" } else { "weak volatile relaxed acquire" }) {
        None | Some("weak") => Ordering::default(),
        Some("volatile") => ordering("relaxed", Scope::Gpu),
        Some(semantics) => ordering(semantics, d.scope().ok_or("expected a scope such as .gpu")?),
    };
    let (space, count) = (d.space(), vector_len(d));
    let non_coherent = d.opcode == "ldu" || (!store && space == Space::Global && d.has("nc"));
    while d.has("mmio") || d.has(CACHE_HINTS) {}
    let quad = count == 1 && d.has("b128");
    let ty = if quad { B64 } else { d.ty("b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64")? };
    let width = ty.bits as usize / 8;
    if width * count > if matches!(space, Space::Global | Space::Generic) { 32 } else { 16 } {
        return Err("the vector is too long".into());
    }
    let (address, values) = if store {
        (d.address(space)?, if quad { d.quad(false)?.into() } else { d.sources(count, ty, Fit::OrWider)? })
    } else {
        let results = if quad { d.quad(true)?.into() } else { d.results(count, ty, Fit::OrWider)? };
        (d.address(space)?, results)
    };
    if store && matches!(address.space, Space::Param | Space::Const) {
        return Err("this state space is read-only".into());
    }
    cache_policy(d)?;
    let transfer = Transfer { address, values, width, signed: ty.signed(), ordering, non_coherent };
    Ok(if store { Op::Store(transfer) } else { Op::Load(transfer) })
}

/// `st.bulk`.
pub fn zero(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("bulk")?;
    d.has("weak");
    let space = if d.has("shared::cta") { Space::Shared } else { Space::Generic };
    let address = d.address(space)?;
    let size = if d.next_register_bits() == Some(64) { d.source(B64)?[0] } else { d.word()? };
    match d.immediate()? {
        0 => Ok(Op::Zero(address, size)),
        value => Err(format!("only 0 can be stored, not {value}")),
    }
}

/// The operation of an atomic or a reduction, if the type has it.
pub fn combine(operation: &str, ty: Type, flush: bool) -> Option<Combine> {
    if let Some(format) = ty.format() {
        let style = Style { flush: flush && format == F32, ..Style::PLAIN };
        let op: fn(f64, f64) -> f64 = match operation {
            "add" if format == F64 => |a, b| a + b,
            "add" => sum_to_odd,
            "min" => |a, b| extreme(a, b, false, false),
            "max" => |a, b| extreme(a, b, true, false),
            _ => return None,
        };
        let element =
            move |[a, b]: [u64; 2]| style.encode(format, op(style.decode(format, a), style.decode(format, b)));
        return Some(Box::new(move |a, b, _| ty.map([a, b], element)));
    }
    let op: fn(i128, i128, i128) -> i128 = match operation {
        "and" => |a, b, _| a & b,
        "or" => |a, b, _| a | b,
        "xor" => |a, b, _| a ^ b,
        "add" => |a, b, _| a + b,
        "min" => |a, b, _| a.min(b),
        "max" => |a, b, _| a.max(b),
        "inc" => |a, b, _| if a >= b { 0 } else { a + 1 },
        "dec" => |a, b, _| if a == 0 || a > b { b } else { a - 1 },
        "exch" => |_, b, _| b,
        "cas" => |a, b, c| if a == b { c } else { a },
        _ => return None,
    };
    Some(Box::new(move |a, b, c| op(ty.integer(a), ty.integer(b), ty.integer(c)) as u64))
}

pub const REDUCTIONS: &str = "and or xor add inc dec min max";

pub fn reduction_type(d: &mut Decoder, operation: &str) -> Result<Type, Refusal> {
    let ty = d.ty(match operation {
        "and" | "or" | "xor" | "exch" => "b32 b64",
        "cas" => "b16 b32 b64",
        "inc" | "dec" => "u32",
        "add" => "u32 s32 u64 f16 f16x2 bf16 bf16x2 f32 f64",
        _ => "u32 s32 u64 s64 f16 f16x2 bf16 bf16x2",
    })?;
    if ty.format().is_some() && ty.element_bits() == 16 {
        d.need("noftz")?;
    }
    Ok(ty)
}

pub fn atomic(d: &mut Decoder) -> Result<Op, Refusal> {
    let returns = d.opcode == "atom";
    let semantics = d.any(if returns { "relaxed acquire release acq_rel" } else { "relaxed release" });
    let ordering = ordering(semantics.unwrap_or("relaxed"), d.scope().unwrap_or(Scope::Gpu));
    let (space, count) = (d.space(), vector_len(d));
    let operation = d.need(if returns { "and or xor add inc dec min max exch cas" } else { REDUCTIONS })?;
    let ty = reduction_type(d, operation)?;
    let width = ty.bits as usize / 8;
    if width * count > 16 || !matches!(space, Space::Global | Space::Shared | Space::Generic) {
        return Err("there is no atomic of this size or in this state space".into());
    }
    let results = if returns { d.results(count, ty, Fit::Exact)? } else { Vec::new() };
    let (address, values) = (d.address(space)?, d.sources(count, ty, Fit::Exact)?);
    let second = if operation == "cas" { d.source(ty)? } else { [ZERO; 2] };
    cache_policy(d)?;
    // An f32 addition flushes subnormals in global memory, but not in shared memory.
    let combine = combine(operation, ty, space != Space::Shared).ok_or("the type lacks this operation")?;
    let transfer = Transfer { address, values, width, signed: false, ordering, non_coherent: false };
    Ok(Op::Atomic(Box::new(Atomic { transfer, second, results, combine, exchange: operation == "exch" })))
}

/// `st.async` and `red.async`, in their forms for shared memory.
pub fn store_async(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("async")?;
    d.need("mbarrier::complete_tx::bytes")?;
    let space = if d.has("shared::cluster") { Space::Shared } else { Space::Generic };
    let (ty, count, reduction) = if d.opcode == "st" {
        d.has("weak cluster");
        (d.ty("b32 b64 u32 u64 s32 s64 f32 f64")?, vector_len(d), None)
    } else {
        d.need("relaxed")?;
        d.need("cluster")?;
        let operation = d.need(REDUCTIONS)?;
        let ty = d.ty(match operation {
            "and" | "or" | "xor" => "b32",
            "inc" | "dec" => "u32",
            "add" => "u32 s32 u64 s64",
            _ => "u32 s32",
        })?;
        (ty, 1, combine(operation, ty, false))
    };
    let width = ty.bits as usize / 8;
    if width * count > 16 {
        return Err("the vector is too long".into());
    }
    let (address, values) = (d.address(space)?, d.sources(count, ty, Fit::Exact)?);
    let ordering = ordering("relaxed", if reduction.is_some() { Scope::Cluster } else { Scope::Weak });
    let transfer = Transfer { address, values, width, signed: false, ordering, non_coherent: false };
    Ok(Op::StoreAsync(Box::new(StoreAsync { transfer, mbarrier: d.address(space)?, reduction })))
}

/// `ldmatrix` and `stmatrix`.
pub fn matrices(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("sync")?;
    d.need("aligned")?;
    d.meeting = Meeting::Whole;
    let loads = d.opcode == "ldmatrix";
    let shape = d.need(if loads { "m8n8 m8n16 m16n16" } else { "m8n8 m16n8" })?;
    let (transposed, ty) = (d.has("trans"), d.need("b16 b8 b8x16")?);
    let layout = match (shape, transposed, ty) {
        ("m8n8", false, "b16") | ("m8n16", false, "b8x16") => MatrixLayout::Rows,
        ("m8n8", true, "b16") => MatrixLayout::HalfColumns,
        ("m16n16", true, "b8" | "b8x16") | ("m16n8", true, "b8") => MatrixLayout::ByteColumns,
        _ => return Err("the shape, .trans and the type do not go together".into()),
    };
    let packed_bits = (ty == "b8x16").then(|| d.need("b4x16_p64 b6x16_p32")).transpose()?;
    let packed_bits = packed_bits.map(|name| u32::from(name.as_bytes()[1] - b'0'));
    let count = match shape {
        "m16n16" => 2 * (d.need("x1 x2")?.as_bytes()[1] - b'0'),
        _ => d.need("x1 x2 x4")?.as_bytes()[1] - b'0',
    };
    let space = if d.has("shared shared::cta") { Space::Shared } else { Space::Generic };
    let (address, regs) = if loads {
        let results = d.results(count.into(), B32, Fit::Exact)?;
        (d.address(space)?, results)
    } else {
        (d.address(space)?, d.sources(count.into(), B32, Fit::Exact)?)
    };
    let matrices = Matrices { address, values: regs.iter().map(|reg| reg[0]).collect(), layout, packed_bits };
    Ok(if loads { Op::LoadMatrix(matrices) } else { Op::StoreMatrix(matrices) })
}

/// `cvta`, `isspacep`, `mapa` and `getctarank`.
pub fn address(d: &mut Decoder) -> Result<Op, Refusal> {
    let (to_space, space) = (d.opcode == "cvta" && d.has("to"), d.space());
    if space == Space::Generic && matches!(d.opcode, "cvta" | "isspacep") {
        return Err("expected a state space".into());
    } else if d.opcode == "isspacep" {
        return d.alu(PRED, &[B64], Spread::Whole, values(move |[a]| truth(space_of(a) == space).into()));
    }
    let (ty, start) = (d.ty(if d.opcode == "cvta" { "u64" } else { "u32 u64" })?, window(space));
    match d.opcode {
        "getctarank" => d.alu(B32, &[ty], Spread::Whole, values(|[a]| rank_of(a) as u64)),
        "mapa" => d.alu(ty, &[ty, B32], Spread::Whole, values(|[a, rank]| in_block(a, rank.min(0xff) as usize))),
        _ if to_space => d.alu(ty, &[ty], Spread::Upwards, values(move |[a]| a.wrapping_sub(start))),
        _ => d.alu(ty, &[ty], Spread::Upwards, values(move |[a]| a.wrapping_add(start))),
    }
}

/// Instructions that only advise the caches.
pub fn hint(d: &mut Decoder) -> Result<Op, Refusal> {
    let space = d.space();
    let priorities = "L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged";
    let converts = d.opcode == "createpolicy" && d.has("cvt");
    let required: &[&str] = match d.opcode {
        "createpolicy" if converts => &["L2", "b64"],
        "createpolicy" => &["fractional range", priorities, "b64"],
        "prefetch" => &["L1 L2 L2::evict_last L2::evict_normal tensormap"],
        "prefetchu" => &["L1"],
        "applypriority" => &["L2::evict_normal"],
        _ => &["L2"],
    };
    for choices in required {
        d.need(choices)?;
    }
    d.has(priorities);
    let op = match d.opcode {
        "createpolicy" => d.alu(B64, &[], Spread::Whole, values(|[]| 0))?,
        _ => d.address(space).map(|_| Op::Nothing)?,
    };
    d.operands = &[];
    Ok(op)
}
