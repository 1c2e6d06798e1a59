//! Which bytes a bulk copy moves, and where they lie in global and in shared memory.

use std::ops::Range;

use super::Step;
use super::cluster::Cluster;
use super::staging::Staging;
use super::state::copies::Tile;
use crate::check::Access;
use crate::lanes::{At, first};
use crate::order::{Agent, LINE, Span};
use crate::program::{Address, Bulk, Extent, space_of};
use crate::ptx::Space;
use crate::swizzle::Swizzle;
use crate::tensor_map::PADDED_ROW;
use crate::{FaultKind, HazardKind, TensorMap};

/// The rows of the box at `origin` that lie inside the tensor, given how many elements it has in each dimension. The
/// box starts at byte `offset` of the tile.
fn rows_inside(map: &TensorMap, origin: &[i64], counts: &[u64], offset: usize) -> Vec<(u64, Range<usize>)> {
    let bytes = |elements: i64| elements * i64::from(map.element_bits()) / 8;
    let (from, to) = (origin[0].max(0), (origin[0] + counts[0] as i64).min(map.dims[0] as i64));
    let row = |index: u64| {
        let (mut address, mut rest) = (map.address.wrapping_add(bytes(from) as u64), index);
        for dim in 1..counts.len() {
            let position = origin[dim] + (rest % counts[dim] * u64::from(map.element_strides[dim])) as i64;
            let position = u64::try_from(position).ok().filter(|&position| position < map.dims[dim])?;
            address = address.wrapping_add(position.wrapping_mul(map.strides[dim - 1]));
            rest /= counts[dim];
        }
        let start = offset + bytes((index * counts[0]) as i64 + from - origin[0]) as usize;
        (from < to).then(|| (address, start..start + bytes(to - from) as usize))
    };
    (0..counts[1..].iter().product()).filter_map(row).collect()
}

impl Cluster<'_> {
    /// The tile that one thread's copy moves, with no data yet. `other` is the address of the data or of the map.
    pub fn tile(&mut self, at: At, bulk: &Bulk, shared: u64, other: u64) -> Step<Tile> {
        let lane = first(at.lanes);
        let slots = match &bulk.extent {
            Extent::Tile(slots) | Extent::Rows(slots) => slots,
            Extent::Bytes(size) => {
                let size = self.control(at, *size)[lane];
                self.check_aligned(at, bulk.other.space, other, 16)?;
                return self.plain_tile(at, shared, other, size as usize);
            }
        };
        let coordinates: Vec<i64> = slots.iter().map(|&slot| (self.control(at, slot)[lane] as i32).into()).collect();
        let map = self.tensor_map(at, other)?;
        let origins = match bulk.extent {
            Extent::Rows(_) if map.box_dims.get(1) != Some(&1) => {
                return self.illegal(at, format!("four rows move through a box one row high, not {:?}", map.box_dims));
            }
            Extent::Rows(_) => coordinates[1..].iter().map(|&row| vec![coordinates[0], row]).collect(),
            _ => vec![coordinates],
        };
        origins.iter().try_for_each(|origin| self.check_origin(at, &map, origin, bulk.mbarrier.is_none()))?;
        self.tensor_tile(at, shared, &map, &origins)
    }

    /// `size` bytes, of which each `unit` go to one line.
    fn empty_tile(&self, at: At, shared: u64, size: usize, unit: usize, swizzle: Swizzle) -> Step<Tile> {
        let room = size / unit * LINE;
        self.shared_offset(at, Span::joint(shared, room, at.lanes))?;
        let lines: Vec<u32> =
            (0..room as u32).step_by(LINE).map(|offset| swizzle.apply(shared as u32 + offset)).collect();
        self.check_lines(at, &lines)?;
        Ok(Tile { data: vec![0; size], undefined: vec![0; size], lines, unit, rows: Vec::new(), data_type: 0 })
    }

    /// Checks that the 16 bytes at each address are in shared memory.
    pub fn check_lines(&self, at: At, lines: &[u32]) -> Step {
        let ends = [lines.iter().min(), lines.iter().max()].into_iter().flatten();
        ends.into_iter()
            .try_for_each(|&line| self.shared_offset(at, Span::joint(line.into(), LINE, at.lanes)).map(drop))
    }

    fn plain_tile(&self, at: At, shared: u64, other: u64, size: usize) -> Step<Tile> {
        self.check_aligned(at, Space::Shared, shared, 16)?;
        if !size.is_multiple_of(16) {
            return Err(self.fault(at, FaultKind::Misaligned, format!("the size {size} is not a multiple of 16")));
        }
        let rows = Vec::from_iter((size > 0).then_some((other, 0..size)));
        Ok(Tile { rows, ..self.empty_tile(at, shared, size, LINE, Swizzle::NONE)? })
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

    fn check_origin(&self, at: At, map: &TensorMap, origin: &[i64], store: bool) -> Step {
        let (rank, start) = (map.dims.len(), origin[0]);
        let misaligned = |step: &str| {
            let message = format!("the box starts at element {start} of a row, which is not a multiple of {step}");
            Err(self.fault(at, FaultKind::Misaligned, message))
        };
        if origin.len() != rank {
            self.illegal(at, format!("{} coordinates for a tensor map of rank {rank}", origin.len()))
        } else if store && origin.iter().any(|&position| position < 0) {
            self.illegal(at, format!("a tensor store cannot start at the negative coordinates {origin:?}"))
        } else if self.cx.gpu.sm() < 100 && (map.element_bits() < 8 || map.swizzle_mode() == Swizzle::WIDE_UNITS) {
            self.illegal(at, format!("this tensor map's type or swizzle does not exist on {}", self.cx.gpu.name))
        } else if store && map.is_padded() {
            self.illegal(at, "padded values can only be loaded".into())
        } else if map.is_padded() && start % i64::from(PADDED_ROW) != 0 {
            misaligned(&format!("{PADDED_ROW} padded values"))
        } else if start * i64::from(map.element_bits()) % 128 != 0 {
            misaligned("16 bytes")
        } else {
            Ok(())
        }
    }

    /// The boxes at `origins`, one after another.
    fn tensor_tile(&mut self, at: At, shared: u64, map: &TensorMap, origins: &[Vec<i64>]) -> Step<Tile> {
        let (bits, swizzle) = (map.element_bits() as usize, map.swizzle_mode());
        self.check_aligned(at, Space::Shared, shared, 128)?;
        // Groups of four rows lie side by side within one pattern.
        if origins.len() == 1 && !shared.is_multiple_of(swizzle.period().into()) {
            let detail =
                format!("the tile is at {shared:#x}, but its swizzle repeats every {} bytes", swizzle.period());
            self.check.warn(HazardKind::SwizzleMisaligned, at, &detail);
        }
        let count =
            |dim: usize| u64::from(map.box_dims[dim].div_ceil(if dim == 0 { 1 } else { map.element_strides[dim] }));
        let counts: Vec<u64> = (0..map.dims.len()).map(count).collect();
        let box_bytes = counts.iter().product::<u64>() as usize * bits / 8;
        let unit = if map.is_padded() { LINE * bits / 8 } else { LINE };
        let mut tile = self.empty_tile(at, shared, origins.len() * box_bytes, unit, swizzle)?;
        if map.oob_fill == 1 {
            // Repeated, these 16 bits are a NaN in every float type.
            tile.data.chunks_exact_mut(2).for_each(|pair| pair.copy_from_slice(&0x7ff7u16.to_le_bytes()));
        }
        let rows = origins.iter().enumerate().flat_map(|(i, origin)| rows_inside(map, origin, &counts, i * box_bytes));
        Ok(Tile { rows: rows.collect(), data_type: map.data_type as usize, ..tile })
    }
}
