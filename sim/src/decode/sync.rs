//! Barriers, fences, mbarriers and the instructions that pass values between lanes.

use super::compute::values;
use super::float::extreme;
use super::memory::{combine, ordering};
use super::operands::Decoder;
use super::types::*;
use crate::number::{F32, Rounding};
use crate::program::*;
use crate::ptx::{Operand, Space};

pub fn barrier(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.opcode == "bar" && d.has("warp") {
        d.need("sync")?;
        let members = d.word()?;
        d.meeting = Meeting::Members(members);
        return Ok(Op::WarpSync(members));
    }
    d.meeting = Meeting::Live;
    let aligned = d.opcode == "bar" || d.has("aligned");
    if d.opcode == "barrier" && d.has("cluster") {
        let arrives = d.need("arrive wait")? == "arrive";
        let release = d.any(if arrives { "release relaxed" } else { "acquire" }) != Some("relaxed");
        return Ok(if arrives { Op::ClusterArrive { release } } else { Op::ClusterWait });
    }
    d.has("cta");
    let form = d.need("sync arrive red")?;
    let mut reduction = None;
    if form == "red" {
        let (vote, ty) = match d.need("popc and or")? {
            "popc" => (Vote::Count, d.ty("u32")?),
            "and" => (Vote::All, d.ty("pred")?),
            _ => (Vote::Any, d.ty("pred")?),
        };
        reduction = Some((vote, d.result(ty)?[0]));
    }
    if let Some(Operand::Integer(id @ 16..)) = d.operands.first() {
        return Err(format!("there is no barrier {id}; a block has 0 to 15"));
    }
    let id = d.word()?;
    let counted = form == "arrive" || d.operands.len() > usize::from(form == "red");
    let threads = if counted { Some(d.word()?) } else { None };
    let reduction = reduction.map(|(vote, result)| d.predicate().map(|input| (vote, result, input))).transpose()?;
    Ok(Op::Barrier(Barrier { id, threads, waits: form != "arrive", aligned, reduction }))
}

pub fn fence(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.has("proxy") {
        return proxy_fence(d);
    } else if d.opcode == "membar" {
        let scope = if d.need("cta gl sys")? == "cta" { Scope::Block } else { Scope::Gpu };
        return Ok(Op::Fence(ordering("sc", scope)));
    }
    let only_inits = d.has("mbarrier_init");
    let semantics = match d.any("sync_restrict::shared::cta sync_restrict::shared::cluster") {
        Some(_) => d.need("acquire release")?,
        None if only_inits => d.need("release")?,
        None => d.any("sc acq_rel acquire release").unwrap_or("acq_rel"),
    };
    let scope = d.scope().ok_or("expected a scope such as .gpu")?;
    Ok(if only_inits { Op::MbarrierInitFence } else { Op::Fence(ordering(semantics, scope)) })
}

fn proxy_fence(d: &mut Decoder) -> Result<Op, Refusal> {
    match d.need("async async::generic alias tensormap::generic")? {
        "async::generic" => {
            d.need("acquire release")?;
            d.need("sync_restrict::shared::cta sync_restrict::shared::cluster")?;
            d.need("cluster")?;
            return Ok(Op::ProxyFence { shared: true, global: false });
        }
        "async" => {
            let space = d.space();
            return Ok(Op::ProxyFence { shared: space != Space::Global, global: space != Space::Shared });
        }
        "alias" => {}
        _ => {
            d.scope().ok_or("expected a scope such as .gpu")?;
            if d.need("acquire release")? == "acquire" {
                d.address(Space::Generic)?;
                d.immediate()?;
            }
        }
    }
    Ok(Op::Nothing)
}

pub fn mbarrier(d: &mut Decoder) -> Result<Op, Refusal> {
    let action = d.need("init inval arrive arrive_drop expect_tx complete_tx test_wait try_wait pending_count")?;
    let semantics = d.any("release acquire relaxed");
    if semantics.is_some() != d.scope().is_some() {
        return Err("an ordering such as .release and a scope such as .cta come together".into());
    }
    let ordered = semantics != Some("relaxed");
    d.need("b64")?;
    let space = if d.has("shared shared::cta shared::cluster") { Space::Shared } else { Space::Generic };
    if d.reaches_peers && matches!(action, "init" | "inval" | "test_wait" | "try_wait") {
        return Err("this reaches only the block's own mbarriers, so it takes no .shared::cluster".into());
    }
    Ok(match action {
        "init" => Op::Mbarrier(d.address(space)?, Mbarrier::Init { count: d.word()? }),
        "pending_count" => d.alu(B32, &[B64], Spread::Whole, values(|[state]| state >> 32))?,
        "inval" => Op::Mbarrier(d.address(space)?, Mbarrier::Invalidate),
        "expect_tx" | "complete_tx" => {
            Op::Mbarrier(d.address(space)?, Mbarrier::Bytes { bytes: d.word()?, complete: action == "complete_tx" })
        }
        "arrive" | "arrive_drop" => {
            let (state, address) = (d.result(B64)?, d.address(space)?);
            if d.reaches_peers && state[0] != SINK {
                return Err("an arrival through .shared::cluster gives no state, so its result must be `_`".into());
            }
            let bytes = if d.has("expect_tx") { d.word()? } else { ZERO };
            let count = if d.more() { d.word()? } else { d.symbols.constant(1)[0] };
            let (drop, may_complete) = (action == "arrive_drop", !d.has("noComplete"));
            Op::Mbarrier(address, Mbarrier::Arrive { state, count, bytes, drop, may_complete, release: ordered })
        }
        _ => {
            let (result, address) = (d.result(PRED)?[0], d.address(space)?);
            let parity = if d.has("parity") { d.word()? } else { d.source(B64)?[0] };
            if action == "try_wait" && d.more() {
                d.word()?;
            }
            Op::Mbarrier(address, Mbarrier::Wait { result, parity, acquire: ordered })
        }
    })
}

pub fn grid_dependency(d: &mut Decoder) -> Result<Op, Refusal> {
    Ok(if d.need("wait launch_dependents")? == "wait" { Op::GridWait } else { Op::GridSignal })
}

pub fn set_max_registers(d: &mut Decoder) -> Result<Op, Refusal> {
    for word in ["sync", "aligned", "u32"] {
        d.need(word)?;
    }
    d.meeting = Meeting::Whole;
    match (d.need("inc dec")?, d.immediate()?) {
        (way, count @ 24..=256) if count % 8 == 0 => {
            Ok(Op::SetMaxRegisters { count: count as u32, increase: way == "inc" })
        }
        (_, count) => Err(format!("the count is {count}, not a multiple of 8 from 24 to 256")),
    }
}

pub fn collective(d: &mut Decoder) -> Result<Op, Refusal> {
    let mut members = ZERO;
    if d.opcode != "activemask" {
        d.need("sync")?;
    }
    let (results, source, kind) = match d.opcode {
        "shfl" => {
            d.need("b32")?;
            let mode = match d.need("up down bfly idx")? {
                "up" => Shuffle::Up,
                "down" => Shuffle::Down,
                "bfly" => Shuffle::Butterfly,
                _ => Shuffle::Index,
            };
            (d.result_pair(B32)?, d.source(B32)?, CollectiveKind::Shuffle { mode, lane: d.word()?, clamp: d.word()? })
        }
        "vote" => {
            let (mode, ty) = match d.need("all any uni ballot")? {
                "all" => (Vote::All, d.ty("pred")?),
                "any" => (Vote::Any, d.ty("pred")?),
                "uni" => (Vote::Uniform, d.ty("pred")?),
                _ => (Vote::Ballot, d.ty("b32")?),
            };
            let (result, input) = (d.result(ty)?, d.predicate()?);
            (result, [input.slot, ZERO], CollectiveKind::Vote { mode, negated: input.negated })
        }
        "redux" => (
            d.result(B32)?,
            d.source(B32)?,
            CollectiveKind::Reduce(lane_reduction(d, "add min max and or xor", "b32 u32 s32 f32")?),
        ),
        "match" => {
            let (all, ty) = (d.need("any all")? == "all", d.ty("b32 b64")?);
            (d.result_pair(B32)?, d.source(ty)?, CollectiveKind::Match { all })
        }
        "elect" => (d.result_pair(B32)?, [ZERO; 2], CollectiveKind::Elect),
        "activemask" => (d.ty("b32").and_then(|ty| d.result(ty))?, [ZERO; 2], CollectiveKind::ActiveMask),
        _ => {
            for word in ["aligned", "m8n8", "trans", "b16"] {
                d.need(word)?;
            }
            d.meeting = Meeting::Whole;
            (d.result(B32)?, d.source(B32)?, CollectiveKind::Transpose)
        }
    };
    if !matches!(kind, CollectiveKind::ActiveMask | CollectiveKind::Transpose) {
        members = d.word()?;
        d.meeting = Meeting::Members(members);
    }
    Ok(Op::Collective(Collective { kind, results, source, members }))
}

pub fn lane_reduction(d: &mut Decoder, operations: &str, types: &str) -> Result<Combine, Refusal> {
    let (operation, ty) = (d.need(operations)?, d.ty(types)?);
    if ty.format().is_none() {
        return combine(operation, ty, false).ok_or_else(|| "the type lacks this operation".into());
    } else if !matches!(operation, "min" | "max") {
        return Err("the type lacks this operation".into());
    }
    let (larger, keep_nan, mask) = (operation == "max", d.has("NaN"), if d.has("abs") { F32.sign() - 1 } else { !0 });
    Ok(Box::new(move |a, b, _| {
        F32.encode(extreme(F32.decode(a & mask), F32.decode(b & mask), larger, keep_nan), Rounding::Zero, false)
    }))
}
