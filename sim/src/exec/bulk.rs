//! Bulk copies, plain and through a tensor map. Each reads its source when issued, and lands as late as it may.

use super::Step;
use super::block::Block;
use super::staging::{Io, Staging};
use super::state::copies::{BulkLoad, BulkStore, Tile};
use crate::bytes::from_le;
use crate::check::Access;
use crate::lanes::{ALL, At, Lanes, each, first};
use crate::memory::lock;
use crate::order::{Agent, LINE, Span};
use crate::program::{Address, Bulk, Combine, Extent, Op, SHARED_START, Scope, space_of};
use crate::ptx::Space;
use crate::{FaultKind, HazardKind, TensorMap};

/// Permutes the 16-byte units of shared memory. A `width` of 16 changes nothing.
#[inline]
pub fn swizzle(address: u32, width: u32) -> u32 {
    address ^ (address >> 7 & (width / 16 - 1)) << 4
}

/// The rows of the box at `origin` that lie inside the tensor, given how many elements it has in each dimension.
fn rows_inside(map: &TensorMap, origin: &[i64], counts: &[u64]) -> Vec<(u64, std::ops::Range<usize>)> {
    let width = i64::from(map.element_bytes());
    let (from, to) = (origin[0].max(0), (origin[0] + counts[0] as i64).min(map.dims[0] as i64));
    let row = |index: u64| {
        let (mut address, mut rest) = (map.address.wrapping_add((from * width) as u64), index);
        for dim in 1..counts.len() {
            let position = origin[dim] + (rest % counts[dim] * u64::from(map.element_strides[dim])) as i64;
            let position = u64::try_from(position).ok().filter(|&position| position < map.dims[dim])?;
            address = address.wrapping_add(position.wrapping_mul(map.strides[dim - 1]));
            rest /= counts[dim];
        }
        let start = ((index * counts[0]) as i64 + from - origin[0]) * width;
        (from < to).then(|| (address, start as usize..(start + (to - from) * width) as usize))
    };
    (0..counts[1..].iter().product()).filter_map(row).collect()
}

impl<'a> Block<'a> {
    pub fn bulk_copy(&mut self, at: At, bulk: &Bulk) -> Step {
        let (shared, global) = (self.addresses(at, &bulk.shared), self.addresses(at, &bulk.global));
        let mbarriers = bulk.mbarrier.map(|address| self.addresses(at, &address));
        for lane in each(at.lanes) {
            let at = at.lane(lane);
            if let Some(mask) =
                bulk.multicast.map(|slot| self.control(at, slot)[lane] & 0xffff).filter(|&mask| mask != 1)
            {
                return self.illegal(at, format!("the multicast mask is {mask:#x}, in a cluster of one block"));
            }
            let tile = match &bulk.extent {
                Extent::Bytes(size) => {
                    let size = self.control(at, *size)[lane];
                    self.plain_tile(at, shared[lane], global[lane], size as usize)?
                }
                Extent::Tile(slots) => {
                    let origin: Vec<i64> =
                        slots.iter().map(|&slot| (self.control(at, slot)[lane] as i32).into()).collect();
                    self.tensor_tile(at, shared[lane], global[lane], &origin, mbarriers.is_none())?
                }
            };
            self.warps[at.warp].wrote |= at.lanes;
            match mbarriers {
                Some(addresses) => self.start_load(at, tile, addresses[lane])?,
                None => self.start_store(at, tile, bulk)?,
            }
        }
        Ok(())
    }

    fn empty_tile(&self, at: At, shared: u64, size: usize, swizzle_bytes: u32) -> Step<Tile> {
        self.shared_offset(at, Span::joint(shared, size, at.lanes))?;
        let lines: Vec<u32> =
            (0..size as u32).step_by(LINE).map(|offset| swizzle(shared as u32 + offset, swizzle_bytes)).collect();
        self.check_lines(at, &lines)?;
        Ok(Tile { data: vec![0; size], undefined: vec![0; size], lines, rows: Vec::new(), data_type: 0 })
    }

    /// Checks that the 16 bytes at each address are in shared memory.
    pub fn check_lines(&self, at: At, lines: &[u32]) -> Step {
        let ends = [lines.iter().min(), lines.iter().max()].into_iter().flatten();
        ends.into_iter()
            .try_for_each(|&line| self.shared_offset(at, Span::joint(line.into(), LINE, at.lanes)).map(drop))
    }

    fn plain_tile(&self, at: At, shared: u64, global: u64, size: usize) -> Step<Tile> {
        self.check_aligned(at, Space::Shared, shared, 16)?;
        self.check_aligned(at, Space::Global, global, 16)?;
        if !size.is_multiple_of(16) {
            return Err(self.fault(at, FaultKind::Misaligned, format!("the size {size} is not a multiple of 16")));
        }
        let rows = Vec::from_iter((size > 0).then_some((global, 0..size)));
        Ok(Tile { rows, ..self.empty_tile(at, shared, size, 16)? })
    }

    fn tensor_map(&mut self, at: At, address: u64) -> Step<TensorMap> {
        let (space, mut staging) = (space_of(address), Staging::<128>::new());
        self.check_aligned(at, Space::Generic, address, 64)?;
        let span = Span::joint(if space == Space::Global { address } else { address & 0xffff_ffff }, 128, at.lanes);
        self.access_span(&Access::read(at, Agent::Thread), space, span, staging.io(false, 0..128))?;
        match TensorMap::decode(&staging.data) {
            Ok(map) if !matches!(space, Space::Shared | Space::Local) => Ok(map),
            Ok(_) => self.illegal(at, format!("a tensor map cannot be used from {space} memory")),
            Err(why) => self.illegal(at, format!("there is no tensor map at {address:#x}; {why}")),
        }
    }

    /// The warp copies a map that any of its lanes has edited, for any of them to use.
    pub fn copy_tensor_map(&mut self, at: At, to: &Address, from: &Address) -> Step {
        let (lane, mut staging) = (first(at.lanes), Staging::<128>::new());
        self.check.order.sync_lanes(at);
        for (address, write) in [(from, false), (to, true)] {
            let span = Span::joint(self.addresses(at, address)[lane], 128, 1 << lane);
            self.check_aligned(at, address.space, span.address, 128)?;
            let access = Access { write, ..Access::read(at.lane(lane), Agent::Thread) };
            self.access_span(&access, address.space, span, staging.io(write, 0..128))?;
        }
        self.check.order.sync_lanes(at);
        Ok(())
    }

    fn tensor_tile(&mut self, at: At, shared: u64, map: u64, origin: &[i64], store: bool) -> Step<Tile> {
        let map = self.tensor_map(at, map)?;
        let (width, swizzle_bytes) = (map.element_bytes() as usize, map.swizzle_bytes());
        if origin.len() != map.dims.len() {
            return self
                .illegal(at, format!("{} coordinates for a tensor map of rank {}", origin.len(), map.dims.len()));
        } else if store && origin.iter().any(|&position| position < 0) {
            return self.illegal(at, format!("a tensor store cannot start at the negative coordinates {origin:?}"));
        } else if origin[0] * width as i64 % 16 != 0 {
            let message =
                format!("the box starts at element {} of a row, which is not a multiple of 16 bytes", origin[0]);
            return Err(self.fault(at, FaultKind::Misaligned, message));
        }
        self.check_aligned(at, Space::Shared, shared, 128)?;
        if !shared.is_multiple_of((8 * swizzle_bytes).into()) {
            let detail =
                format!("the tile is at {shared:#x}, but its swizzle repeats every {} bytes", 8 * swizzle_bytes);
            self.check.warn(HazardKind::SwizzleMisaligned, at, &detail);
        }
        let count =
            |dim: usize| u64::from(map.box_dims[dim].div_ceil(if dim == 0 { 1 } else { map.element_strides[dim] }));
        let counts: Vec<u64> = (0..origin.len()).map(count).collect();
        let mut tile = self.empty_tile(at, shared, counts.iter().product::<u64>() as usize * width, swizzle_bytes)?;
        if map.oob_fill == 1 {
            // Repeated, these 16 bits are a NaN in every float type.
            tile.data.chunks_exact_mut(2).for_each(|pair| pair.copy_from_slice(&0x7ff7u16.to_le_bytes()));
        }
        Ok(Tile { rows: rows_inside(&map, origin, &counts), data_type: map.data_type as usize, ..tile })
    }

    fn start_load(&mut self, at: At, mut tile: Tile, mbarrier: u64) -> Step {
        let index = self.find_mbarrier(at, mbarrier)?;
        let agent = Agent::Mbarrier(index);
        for (address, range) in tile.rows.iter().cloned() {
            let span = Span::joint(address, range.len(), at.lanes);
            let io = Io::Read(&mut tile.data[range.clone()], &mut tile.undefined[range]);
            self.access_span(&Access::read(at, agent), Space::Global, span, io)?;
        }
        self.check.shared_lines(&Access::write(at, agent), &tile.lines);
        if self.touch_mbarrier(at, index, agent) {
            self.put_in_flight(at, index, Some(BulkLoad(tile)));
        }
        Ok(())
    }

    fn start_store(&mut self, at: At, mut tile: Tile, bulk: &Bulk) -> Step {
        if bulk.reduction.is_some() && self.reduction(at, &tile).is_none() {
            return self.illegal(at, "the tensor's data type does not have this reduction".into());
        }
        self.check.shared_lines(&Access::read(at, Agent::BulkRead), &tile.lines);
        let parts = tile.data.chunks_exact_mut(LINE).zip(tile.undefined.chunks_exact_mut(LINE));
        for (address, (data, undefined)) in tile.lines.iter().zip(parts) {
            self.shared.read((address - SHARED_START) as usize, data, undefined);
        }
        let scope = if bulk.reduction.is_some() { Scope::Gpu } else { Scope::Weak };
        for (address, range) in tile.rows.iter().cloned() {
            let span = Span::joint(address, range.len(), at.lanes);
            self.access_span(&Access { scope, ..Access::write(at, Agent::BulkWrite) }, Space::Global, span, Io::Claim)?;
            self.check_output(at, span, &tile.undefined[range]);
        }
        self.warps[at.warp].bulk_stores.push(BulkStore { at, time: self.check.order.now, tile });
        Ok(())
    }

    fn reduction(&self, at: At, tile: &Tile) -> Option<&'a (usize, Combine)> {
        let Op::Bulk(bulk) = &self.instr(at.pc).op else { return None };
        bulk.reduction.as_ref()?.get(tile.data_type)?.as_ref()
    }

    /// Writes each lane's stores, up to its entry of `times`, to global memory.
    pub fn land_bulk_stores(&mut self, at: At, times: &Lanes) {
        let is_due =
            |store: &mut BulkStore| store.at.lanes & at.lanes != 0 && store.time <= times[first(store.at.lanes)];
        let (cx, due) = (self.cx, Vec::from_iter(self.warps[at.warp].bulk_stores.extract_if(.., is_due)));
        for BulkStore { at, mut tile, .. } in due {
            let reduction = self.reduction(at, &tile);
            let _indivisible = reduction.map(|_| lock(&cx.released));
            for (address, range) in tile.rows.iter().cloned() {
                let pieces =
                    cx.memory.nearest(address).into_iter().flat_map(|found| found.pieces(address, range.len()));
                for mut piece in pieces {
                    let data = &mut tile.data[range.clone()][piece.range.clone()];
                    if let Some((width, combine)) = reduction {
                        let (mut old, mut undefined) = (vec![0; data.len()], vec![0; data.len()]);
                        piece.page.bytes.read(piece.offset, &mut old, &mut undefined);
                        self.check_output(
                            at,
                            Span::joint(address + piece.range.start as u64, old.len(), at.lanes),
                            &undefined,
                        );
                        for (new, old) in data.chunks_exact_mut(*width).zip(old.chunks_exact(*width)) {
                            new.copy_from_slice(&combine(from_le(old), from_le(new), 0).to_le_bytes()[..*width]);
                        }
                    }
                    piece.page.write_by_kernel(piece.offset, data, cx.launches);
                }
            }
            self.progress += 1;
        }
    }

    /// At the end of the block: its shared memory goes to another, so no copy may still be using it.
    pub fn finish_bulk_copies(&mut self) {
        let in_flight = self.mbarriers.iter().flat_map(|mbarrier| &mbarrier.in_flight);
        let mut abandoned: Vec<At> = in_flight.filter(|work| work.load.is_some()).map(|work| work.at).collect();
        for warp in 0..self.warps.len() {
            let read = &self.check.order.own[self.check.order.group(Agent::BulkRead, warp)];
            let unread = self.warps[warp].bulk_stores.iter().filter(|store| store.time > read[first(store.at.lanes)]);
            abandoned.extend(unread.map(|store| store.at));
            self.land_bulk_stores(At { warp, pc: 0, lanes: ALL }, &[u32::MAX; 32]);
        }
        for at in abandoned {
            self.check.report(HazardKind::BulkCopyNotAwaited, at, None, "the block exits with no wait for this copy");
        }
    }
}
