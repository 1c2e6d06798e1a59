//! Everything that starts with `tcgen05`.

use super::operands::{Decoder, Fit};
use super::sync::lane_reduction;
use super::types::*;
use crate::program::*;
use crate::ptx::{Operand, Space};

pub fn tcgen05(d: &mut Decoder) -> Result<Op, Refusal> {
    let action = d.need(
        "alloc dealloc relinquish_alloc_permit ld st wait::ld wait::st fence::before_thread_sync \
         fence::after_thread_sync commit cp shift mma",
    )?;
    if matches!(action, "alloc" | "dealloc" | "relinquish_alloc_permit" | "commit" | "cp" | "shift" | "mma") {
        let paired = d.need("cta_group::1 cta_group::2")? == "cta_group::2";
        if *d.symbols.program.paired.get_or_insert(paired) != paired {
            return Err("the kernel's tcgen05 instructions differ in their .cta_group".into());
        }
    }
    if matches!(action, "alloc" | "dealloc" | "relinquish_alloc_permit" | "ld" | "st" | "wait::ld" | "wait::st") {
        d.need("sync")?;
        d.need("aligned")?;
        d.meeting = Meeting::Whole;
    }
    let op = match action {
        "alloc" => {
            d.need("b32")?;
            let space = if d.has("shared::cta") { Space::Shared } else { Space::Generic };
            Tcgen05::Allocate { result: d.address(space)?, columns: d.word()? }
        }
        "dealloc" => {
            d.need("b32")?;
            Tcgen05::Free { address: d.word()?, columns: d.word()? }
        }
        "relinquish_alloc_permit" => Tcgen05::Relinquish,
        "ld" => Tcgen05::Load(transfer(d, true)?),
        "st" => Tcgen05::Store(transfer(d, false)?),
        "wait::ld" => Tcgen05::WaitLoads,
        "wait::st" => Tcgen05::WaitStores,
        "fence::before_thread_sync" => Tcgen05::FenceBefore,
        "fence::after_thread_sync" => Tcgen05::FenceAfter,
        "commit" => commit(d)?,
        "cp" => Tcgen05::Copy(copy(d)?),
        "shift" => d.need("down").and_then(|_| address(d)).map(Tcgen05::Shift)?,
        _ => Tcgen05::Mma(mma(d)?),
    };
    Ok(Op::Tcgen05(Box::new(op)))
}

/// The largest request for tensor memory that is a constant, or a register that a constant is moved to.
pub fn largest_allocation(code: &[Instr], presets: &[(Slot, Preset)]) -> u32 {
    let constant = |slot| {
        presets.iter().find_map(|preset| match *preset {
            (known, Preset::Constant(value)) if known == slot => Some(value),
            _ => None,
        })
    };
    let moved = |slot| code.iter().find_map(|instr| constant(instr.copy.filter(|copy| copy.0 == slot)?.1));
    let request = |instr: &Instr| {
        let Op::Tcgen05(op) = &instr.op else { return None };
        let Tcgen05::Allocate { columns, .. } = **op else { return None };
        constant(columns).or_else(|| moved(columns))
    };
    code.iter().filter_map(request).max().unwrap_or(0)
}

fn address(d: &mut Decoder) -> Result<TensorAddress, Refusal> {
    let Address { base, offset, .. } = d.address(Space::Shared)?;
    Ok(TensorAddress { base: base[0], offset: offset as u32 })
}

fn low_words(regs: Vec<Reg>) -> Vec<Slot> {
    regs.into_iter().map(|reg| reg[0]).collect()
}

fn transfer(d: &mut Decoder, loads: bool) -> Result<TensorTransfer, Refusal> {
    let reduces = loads && d.has("red");
    let name = d.need(if reduces { "32x32b 16x32bx2" } else { "32x32b 16x64b 16x128b 16x256b 16x32bx2" })?;
    let (shape, each) = match name {
        "32x32b" => (Some(TransferShape::Lanes32), 1),
        "16x64b" => (Some(TransferShape::Lanes16Bits64), 1),
        "16x128b" => (Some(TransferShape::Lanes16Bits128), 2),
        "16x256b" => (Some(TransferShape::Lanes16Bits256), 4),
        _ => (None, 1),
    };
    let repeats: usize = d.need("x1 x2 x4 x8 x16 x32 x64 x128")?[1..].parse().expect("the choices end in a count");
    let count = each * repeats;
    if count > 128 || (reduces && count == 1) {
        return Err(format!("the shape .{name} does not come as .x{repeats}"));
    }
    let packed = !reduces && d.has(if loads { "pack::16b" } else { "unpack::16b" });
    let combine =
        if reduces { Some(lane_reduction(d, "min max", "u32 s32 f32")?) } else { d.need("b32").map(|_| None)? };
    let results = if loads { Some(d.results(count, B32, Fit::Exact)?) } else { None };
    let reduction = combine.map(|combine| d.result(B32).map(|result| (result[0], combine))).transpose()?;
    let address = address(d)?;
    let shape = match shape {
        Some(shape) => shape,
        None => TransferShape::Lanes16Twice(d.immediate()? as u32),
    };
    let values = low_words(results.map_or_else(|| d.sources(count, B32, Fit::Exact), Ok)?);
    Ok(TensorTransfer { address, shape, values, packed, reduction })
}

fn commit(d: &mut Decoder) -> Result<Tcgen05, Refusal> {
    d.need("mbarrier::arrive::one")?;
    d.need("b64")?;
    let space = if d.has("shared::cluster") { Space::Shared } else { Space::Generic };
    // Where no state space is named, compilers still pass a shared address of 32 bits.
    let is_narrow = matches!(d.operands.first(), Some(Operand::Address(base, _))
        if matches!(**base, Operand::Name(name, _) if d.symbols.register(name).is_some_and(|reg| reg.1.bits == 32)));
    let mbarrier = Address { reaches_peers: true, ..d.address(if is_narrow { Space::Shared } else { space })? };
    let multicast = if d.has("multicast::cluster") { Some(d.source(B16)?[0]) } else { None };
    Ok(Tcgen05::Commit { mbarrier, multicast })
}

fn copy(d: &mut Decoder) -> Result<TensorCopy, Refusal> {
    let (rows, lines) = match d.need("128x256b 128x128b 64x128b 32x128b 4x256b")? {
        "128x256b" => (CopyRows::All, 2),
        "128x128b" => (CopyRows::All, 1),
        "64x128b" if d.need("warpx2::02_13 warpx2::01_23")? == "warpx2::02_13" => (CopyRows::Alternating, 1),
        "64x128b" => (CopyRows::Neighbouring, 1),
        "32x128b" => (d.need("warpx4").map(|_| CopyRows::Broadcast)?, 1),
        _ => (CopyRows::Four, 2),
    };
    let source_format = if d.has("b8x16") { Some(d.need("b4x16_p64 b6x16_p32")?) } else { None };
    let packed_bits = source_format.map(|name| u32::from(name.as_bytes()[1] - b'0'));
    Ok(TensorCopy { to: address(d)?, descriptor: d.source(B64)?, rows, lines, packed_bits })
}

fn mma(d: &mut Decoder) -> Result<TensorMma, Refusal> {
    if d.has("sp") {
        return Err("sparse products are not simulated".into());
    }
    let (stationary, paired) = (d.has("ws"), d.symbols.program.paired == Some(true));
    let kind = match d.need("kind::f16 kind::tf32 kind::f8f6f4 kind::i8 kind::mxf8f6f4 kind::mxf4 kind::mxf4nvf4")? {
        "kind::f16" => MmaKind::F16,
        "kind::tf32" => MmaKind::Tf32,
        "kind::f8f6f4" => MmaKind::F8F6F4,
        "kind::i8" => MmaKind::I8,
        "kind::mxf8f6f4" => MmaKind::MxF8F6F4,
        "kind::mxf4" => MmaKind::MxF4,
        _ => MmaKind::MxF4NvF4,
    };
    let block = scale_block(d, kind)?;
    if stationary && (paired || block.is_some()) {
        return Err(".ws takes neither .cta_group::2 nor block scales".into());
    }
    let (collector, result) = (collector(d, stationary)?, address(d)?);
    let a = match d.operands.first() {
        Some(Operand::Address(..)) => MatrixA::Tensor(address(d)?),
        _ => MatrixA::Shared(d.source(B64)?),
    };
    let plain = !stationary && block.is_none();
    let shifts_a = plain && matches!(a, MatrixA::Tensor(_)) && !collector.keeps && d.has("ashift");
    let (b, instruction) = (d.source(B64)?, d.word()?);
    let disabled_lanes = match d.operands.first() {
        Some(Operand::Vector(_)) if plain => low_words(d.sources(if paired { 8 } else { 4 }, B32, Fit::Exact)?),
        _ => Vec::new(),
    };
    let scales = match block {
        Some(block) => Some(TensorScales { addresses: [address(d)?, address(d)?], block }),
        None => None,
    };
    let keep_d = d.predicate()?;
    let weight_stationary = if stationary && d.more() { Some(d.source(B64)?) } else { stationary.then_some([ZERO; 2]) };
    let scales_d = plain && matches!(kind, MmaKind::F16 | MmaKind::Tf32) && d.more();
    let d_exponent = match if scales_d { d.immediate()? } else { 0 } {
        _ if scales_d && d.symbols.program.target.starts_with("sm_110") => return Err("sm_110 cannot scale D".into()),
        exponent @ 0..16 => exponent as u32,
        other => return Err(format!("the scale of D is {other}, not 0 to 15")),
    };
    Ok(TensorMma {
        kind,
        d: result,
        a,
        b,
        instruction,
        disabled_lanes,
        scales,
        keep_d,
        d_exponent,
        weight_stationary,
        shifts_a,
        collector,
    })
}

/// The values that share a scale, in the kinds that have scales.
fn scale_block(d: &mut Decoder, kind: MmaKind) -> Result<Option<usize>, Refusal> {
    if !matches!(kind, MmaKind::MxF8F6F4 | MmaKind::MxF4 | MmaKind::MxF4NvF4) {
        return Ok(None);
    }
    d.need("block_scale")?;
    match (kind, d.any("scale_vec::1X scale_vec::2X scale_vec::4X block16 block32")) {
        (MmaKind::MxF8F6F4, None | Some("scale_vec::1X" | "block32"))
        | (MmaKind::MxF4, None)
        | (MmaKind::MxF4 | MmaKind::MxF4NvF4, Some("scale_vec::2X" | "block32")) => Ok(Some(32)),
        (MmaKind::MxF4NvF4, Some("scale_vec::4X" | "block16")) => Ok(Some(16)),
        _ => Err("the kind and the size of the scale vector do not go together".into()),
    }
}

fn collector(d: &mut Decoder, stationary: bool) -> Result<Collector, Refusal> {
    let buffers: &[&str] = if stationary { &["b0", "b1", "b2", "b3"] } else { &["a"] };
    let named = d.find(|word| word.strip_prefix("collector::")?.split_once("::"));
    let (name, action) = named.unwrap_or((buffers[0], "discard"));
    match (buffers.iter().position(|&buffer| buffer == name), action) {
        (Some(index), "fill" | "use" | "lastuse" | "discard") => Ok(Collector {
            buffer: index as u8 + u8::from(stationary),
            needs_fill: action.ends_with("use"),
            keeps: matches!(action, "fill" | "use"),
        }),
        _ => Err(format!("there is no .collector::{name}::{action} here")),
    }
}
