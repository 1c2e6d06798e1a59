//! Asynchronous copies, and the instructions that edit a tensor map.

use super::memory::{REDUCTIONS, cache_policy, combine, reduction_type};
use super::operands::Decoder;
use super::types::*;
use crate::program::*;
use crate::ptx::Space;
use crate::tensor_map as map;

pub fn group_count(d: &mut Decoder) -> Result<u32, Refusal> {
    u32::try_from(d.immediate()?).map_err(|_| "the number of groups is out of range".into())
}

/// Everything that starts with `cp`.
pub fn copy(d: &mut Decoder) -> Result<Op, Refusal> {
    d.need("async")?;
    let bulk = d.has("bulk");
    let queue = if bulk { Queue::Bulk } else { Queue::CpAsync };
    if d.has("commit_group") {
        Ok(Op::Commit(queue))
    } else if d.has("wait_group") {
        Ok(Op::Wait(if bulk && d.has("read") { Queue::BulkRead } else { queue }, group_count(d)?))
    } else if bulk {
        bulk_copy(d)
    } else if d.has("wait_all") {
        Ok(Op::CpAsyncWaitAll)
    } else if d.has("mbarrier") {
        d.need("arrive")?;
        d.need("b64")?;
        let (increment, space) = (!d.has("noinc"), d.space());
        Ok(Op::Mbarrier(d.address(space)?, Mbarrier::ArriveAfterCopies { increment }))
    } else {
        small_copy(d)
    }
}

fn small_copy(d: &mut Decoder) -> Result<Op, Refusal> {
    let level = d.need("ca cg")?;
    d.need("shared shared::cta")?;
    d.need("global")?;
    d.has("L2::64B L2::128B L2::256B");
    let (to, from, size) = (d.address(Space::Shared)?, d.address(Space::Global)?, d.immediate()?);
    if !matches!((level, size), ("ca", 4 | 8) | (_, 16)) {
        return Err(format!("a .{level} copy cannot have {size} bytes"));
    }
    let (mut source_size, mut ignore_source) =
        (d.symbols.constant(size as u64)[0], Predicate { slot: ZERO, negated: false });
    if d.operands.len() > usize::from(d.modifiers.contains(&"L2::cache_hint")) {
        match d.next_register_bits() {
            Some(1) => ignore_source = d.predicate()?,
            _ => source_size = d.word()?,
        }
    }
    cache_policy(d)?;
    Ok(Op::CpAsync(CpAsync { to, from, size: size as u32, source_size, ignore_source }))
}

/// The global end of a bulk copy: a tensor map with its coordinates, or plain data.
struct GlobalEnd {
    /// 0 for plain data.
    rank: usize,
    four_rows: bool,
}

impl GlobalEnd {
    /// `rows` names the mode that moves four rows in this direction.
    fn read(d: &mut Decoder, rows: &str) -> Result<GlobalEnd, Refusal> {
        if !d.has("tensor") {
            return Ok(GlobalEnd { rank: 0, four_rows: false });
        }
        let four_rows = !d.has("tile") && d.has(rows);
        let rank = d.need(if four_rows { "2d" } else { "1d 2d 3d 4d 5d" })?;
        Ok(GlobalEnd { rank: usize::from(rank.as_bytes()[0] - b'0'), four_rows })
    }

    fn address(&self, d: &mut Decoder) -> Result<(Address, Vec<Slot>), Refusal> {
        let space = if self.rank == 0 { Space::Global } else { Space::Generic };
        d.address_with_coordinates(space, if self.four_rows { 5 } else { self.rank })
    }

    fn extent(&self, d: &mut Decoder, coordinates: Vec<Slot>) -> Result<Extent, Refusal> {
        match self.rank {
            0 => d.word().map(Extent::Bytes),
            _ if self.four_rows => Ok(Extent::Rows(coordinates)),
            _ => Ok(Extent::Tile(coordinates)),
        }
    }
}

fn bulk_copy(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.has("prefetch") {
        d.need("L2")?;
        d.need("global")?;
        let end = GlobalEnd::read(d, "tile::gather4")?;
        let (_, coordinates) = end.address(d)?;
        end.extent(d, coordinates)?;
        return cache_policy(d).map(|()| Op::Nothing);
    }
    let bulk = match (d.space(), d.space()) {
        (Space::Shared, Space::Global) => bulk_load(d)?,
        (Space::Global, Space::Shared) if !d.reaches_peers => bulk_store(d)?,
        (Space::Shared, Space::Shared) if d.reaches_peers => bulk_between_blocks(d)?,
        _ => return Err("there is no bulk copy between these state spaces".into()),
    };
    cache_policy(d)?;
    Ok(Op::Bulk(Box::new(bulk)))
}

fn bulk_load(d: &mut Decoder) -> Result<Bulk, Refusal> {
    d.need("mbarrier::complete_tx::bytes")?;
    let end = GlobalEnd::read(d, "tile::gather4")?;
    let paired = end.rank > 0 && d.any("cta_group::1 cta_group::2") == Some("cta_group::2");
    let shared = d.address(Space::Shared)?;
    let (other, coordinates) = end.address(d)?;
    let extent = end.extent(d, coordinates)?;
    let mbarrier = Some(Address { reaches_peers: d.reaches_peers || paired, ..d.address(Space::Shared)? });
    let multicast = if d.reaches_peers && d.has("multicast::cluster") { Some(d.source(B16)?[0]) } else { None };
    Ok(Bulk { shared, other, extent, mbarrier, paired, multicast, reduction: None })
}

fn bulk_store(d: &mut Decoder) -> Result<Bulk, Refusal> {
    d.need("bulk_group")?;
    let end = GlobalEnd::read(d, "tile::scatter4")?;
    let reduction = if d.has("reduce") { Some(bulk_reduction(d, end.rank > 0)?) } else { None };
    let (other, coordinates) = end.address(d)?;
    let shared = d.address(Space::Shared)?;
    let extent = end.extent(d, coordinates)?;
    Ok(Bulk { shared, other, extent, mbarrier: None, paired: false, multicast: None, reduction })
}

fn bulk_between_blocks(d: &mut Decoder) -> Result<Bulk, Refusal> {
    d.need("mbarrier::complete_tx::bytes")?;
    if d.is_float() {
        return Err("a reduction into shared memory takes only integers".into());
    }
    let reduction = if d.has("reduce") { Some(bulk_reduction(d, false)?) } else { None };
    let shared = d.address(Space::Shared)?;
    let other = Address { reaches_peers: false, ..d.address(Space::Shared)? };
    let extent = Extent::Bytes(d.word()?);
    let mbarrier = Some(d.address(Space::Shared)?);
    Ok(Bulk { shared, other, extent, mbarrier, paired: false, multicast: None, reduction })
}

fn bulk_reduction(d: &mut Decoder, tensor: bool) -> Result<Reduction, Refusal> {
    let operation = d.need(REDUCTIONS)?;
    let types = match tensor {
        true => ["", "", "u32", "s32", "u64", "s64", "f16", "f32", "", "bf16", "f32"].map(Type::named).to_vec(),
        false => vec![Some(reduction_type(d, operation)?)],
    };
    Ok(types.into_iter().map(|ty| Some((ty?.bits as usize / 8, combine(operation, ty?, true)?))).collect())
}

/// `tensormap.replace` is a store to one field of the simulator's own form of the map.
pub fn tensor_map(d: &mut Decoder) -> Result<Op, Refusal> {
    if d.need("replace cp_fenceproxy")? == "cp_fenceproxy" {
        return copy_tensor_map(d);
    }
    d.need("tile")?;
    d.need("b1024")?;
    let (space, ty) = (d.space(), d.ty("b32 b64")?);
    let name = d.need(
        "global_address rank box_dim global_dim global_stride element_stride elemtype interleave_layout swizzle_mode \
         fill_mode",
    )?;
    let field = match name {
        "global_address" => map::ADDRESS,
        "rank" => map::RANK_LESS_ONE,
        "box_dim" => map::BOX_DIMS,
        "global_dim" => map::DIMS,
        "global_stride" => map::STRIDES,
        "element_stride" => map::ELEMENT_STRIDES,
        "elemtype" => map::DATA_TYPE,
        "interleave_layout" => map::INTERLEAVE,
        "swizzle_mode" => map::SWIZZLE,
        _ => map::OOB_FILL,
    };
    let mut address = d.address(space)?;
    let index = if field.count > 1 { d.immediate()? as usize } else { 0 };
    if index >= field.count || (ty.bits == 64) != (field.width == 8) {
        return Err(format!("there is no .{name} number {index} of type .{}", ty.name));
    }
    address.offset = address.offset.wrapping_add(field.at(index).start as u64);
    let value = match name {
        // The instruction numbers these three types differently from the driver.
        "elemtype" => {
            let data_type = match d.immediate()? {
                8 => 10,
                wide @ (9 | 10) => wide - 1,
                other => other,
            };
            d.symbols.constant(data_type as u64)
        }
        _ => d.source(ty)?,
    };
    let (values, width, ordering) = (vec![value], field.width, Ordering::default());
    Ok(Op::Store(Transfer { address, values, width, signed: false, ordering, non_coherent: false }))
}

fn copy_tensor_map(d: &mut Decoder) -> Result<Op, Refusal> {
    for word in ["global", "shared::cta", "tensormap::generic", "release", "cta cluster gpu sys", "sync", "aligned"] {
        d.need(word)?;
    }
    d.meeting = Meeting::Whole;
    match (d.address(Space::Global)?, d.address(Space::Shared)?, d.immediate()?) {
        (to, from, 128) => Ok(Op::CopyTensorMap { to, from }),
        (.., size) => Err(format!("a tensor map has 128 bytes, not {size}")),
    }
}
