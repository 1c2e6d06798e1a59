//! Moves bytes between a warp and memory, checking alignment, bounds and hazards on the way.

use super::Step;
use super::cluster::Cluster;
use super::staging::{Addresses, Io, Staging, spans};
use crate::bytes::any_set;
use crate::check::Access;
use crate::lanes::{At, each, first, groups, tabulate};
use crate::order::{Agent, Span};
use crate::program::{Address, SHARED_START, space_of};
use crate::ptx::Space;
use crate::shape::{in_block, rank_of};
use crate::{FaultKind, HazardKind};

impl Cluster<'_> {
    /// Each lane's address, in the state space that the instruction names.
    pub fn addresses(&mut self, at: At, address: &Address) -> Addresses {
        let [low, high] = address.base.map(|slot| self.control(at, slot));
        let mask = if matches!(address.space, Space::Global | Space::Generic) { u64::MAX } else { u32::MAX.into() };
        let addresses =
            tabulate(|lane| (u64::from(low[lane]) | u64::from(high[lane]) << 32).wrapping_add(address.offset) & mask);
        if self.cx.shape.blocks > 1 && address.space == Space::Shared && !address.reaches_peers {
            self.check_own_block(at, &addresses);
        }
        addresses
    }

    /// Reports shared addresses that lie in another block.
    pub fn check_own_block(&mut self, at: At, addresses: &Addresses) {
        let own = self.cx.shape.rank(at.warp);
        if let Some(lane) = each(at.lanes).find(|&lane| rank_of(addresses[lane]) != own) {
            let rank = rank_of(addresses[lane]);
            let detail = format!("this reaches only the block's own shared memory, but the address is in rank {rank}");
            self.check.report(HazardKind::AddressOfPeer, at.lane(lane), None, &detail);
        }
    }

    /// Each lane's address in shared memory, where a generic address must point too.
    pub fn shared_addresses(&mut self, at: At, address: &Address) -> Step<Addresses> {
        let addresses = self.addresses(at, address);
        if address.space == Space::Generic {
            // Some compilers pass a shared address, widened, where no state space is named.
            let elsewhere = |&lane: &usize| space_of(addresses[lane]) != Space::Shared && addresses[lane] >> 32 != 0;
            if let Some(lane) = each(at.lanes).find(elsewhere) {
                let message = format!("the address {:#x} is not in shared memory", addresses[lane]);
                return Err(self.fault(at.lane(lane), FaultKind::OutOfBounds, message));
            }
        }
        Ok(tabulate(|lane| addresses[lane] & 0xffff_ffff))
    }

    pub fn check_aligned(&self, at: At, space: Space, address: u64, align: usize) -> Step {
        if address.is_multiple_of(align as u64) {
            return Ok(());
        }
        Err(self.fault(
            at,
            FaultKind::Misaligned,
            format!("the {space} address {address:#x} is not a multiple of {align}"),
        ))
    }

    /// The offset of a span in a memory of `size` bytes whose addresses begin at `start`.
    fn offset_in(&self, at: At, space: Space, span: Span, start: u64, size: usize) -> Step<usize> {
        let end = start + size as u64;
        if span.address >= start && span.address.saturating_add(span.len as u64) <= end {
            return Ok((span.address - start) as usize);
        }
        Err(self.out_of_bounds(at, space, span, Some(start..end)))
    }

    /// Where a span starts in the cluster's shared memory.
    pub fn shared_offset(&self, at: At, span: Span) -> Step<usize> {
        let shape = &self.cx.shape;
        let start = in_block(SHARED_START.into(), rank_of(span.address).min(shape.blocks - 1));
        self.offset_in(at, Space::Shared, span, start, shape.shared_bytes)?;
        Ok(shape.shared_index(span.address as u32))
    }

    #[cold]
    fn out_of_bounds(
        &self,
        at: At,
        space: Space,
        span: Span,
        valid: Option<std::ops::Range<u64>>,
    ) -> Box<crate::Error> {
        let len = if span.stride == 0 { span.len } else { span.stride };
        let inside =
            valid.as_ref().filter(|valid| valid.contains(&span.address)).map_or(0, |valid| valid.end - span.address);
        let skipped = inside as usize / len * len;
        let mut message =
            format!("{len} bytes at {space} address {:#x} are out of bounds", span.address + skipped as u64);
        if let Some(valid) = valid {
            message +=
                &format!("; the nearest memory is the {} bytes from {:#x}", valid.end - valid.start, valid.start);
        }
        self.fault(at.only(span.lanes_at(skipped)), FaultKind::OutOfBounds, message)
    }

    /// Reads or writes `size` bytes for each lane of `access`.
    pub fn access_lanes<const N: usize>(
        &mut self,
        access: &Access,
        space: Space,
        addresses: &Addresses,
        size: usize,
        staging: &mut Staging<N>,
    ) -> Step {
        let at = access.at;
        if space == Space::Generic {
            for (space, lanes) in groups(at.lanes, |lane| space_of(addresses[lane])) {
                let addresses =
                    if space == Space::Global { *addresses } else { addresses.map(|address| address & 0xffff_ffff) };
                self.access_lanes(&Access { at: at.only(lanes), ..*access }, space, &addresses, size, staging)?;
            }
            return Ok(());
        }
        if let (Space::Shared, Some(counters)) = (space, &mut self.counters) {
            counters.count_banks(at, addresses, size);
        }
        for span in spans(at.lanes, addresses, size) {
            let start = first(span.lanes) * size;
            self.check_aligned(at.only(span.lanes), space, span.address, size)?;
            self.access_span(access, space, span, staging.io(access.write, start..start + span.len))?;
        }
        Ok(())
    }

    /// Accesses one range, in any state space but the generic one.
    pub fn access_span(&mut self, access: &Access, space: Space, span: Span, io: Io) -> Step {
        if access.write && space != Space::Local {
            self.warps[access.at.warp].wrote |= access.at.lanes;
        }
        match space {
            Space::Shared => self.access_shared(access, span, io),
            Space::Local => self.access_local(access.at, span, io),
            Space::Param => self.read_constant(access.at, space, self.cx.params, span, io),
            Space::Const => self.read_constant(access.at, space, &self.cx.program.constants, span, io),
            // The module's global variables lie with its constants.
            _ if space_of(span.address) == Space::Const => {
                self.access_span(access, Space::Const, Span { address: span.address & 0xffff_ffff, ..span }, io)
            }
            _ => self.access_global(access, span, io),
        }
    }

    fn access_shared(&mut self, access: &Access, span: Span, io: Io) -> Step {
        let offset = self.shared_offset(access.at, span)?;
        if access.agent == Agent::Thread {
            self.check.visit(access.at, rank_of(span.address));
        }
        let unchanged =
            |at, len| matches!(io, Io::Write(data, _) if self.shared.holds(offset + at, &data[at..at + len]));
        self.check.shared(access, span, unchanged);
        match io {
            Io::Read(data, undefined) => self.shared.read(offset, data, undefined),
            Io::Write(data, undefined) => self.shared.write(offset, data, Some(undefined)),
            Io::Claim => {}
        }
        Ok(())
    }

    fn access_local(&mut self, at: At, span: Span, mut io: Io) -> Step {
        let offset = self.offset_in(at, Space::Local, span, 0, self.cx.program.local_bytes as usize)?;
        let step = if span.stride == 0 { span.len } else { span.stride };
        for start in (0..span.len).step_by(step) {
            let (memory, range) =
                (&mut self.local[at.only(span.lanes_at(start)).thread() as usize], start..start + step);
            match &mut io {
                Io::Read(data, undefined) => {
                    memory.read(offset + start, &mut data[range.clone()], &mut undefined[range])
                }
                Io::Write(data, undefined) => {
                    memory.write(offset + start, &data[range.clone()], Some(&undefined[range]))
                }
                Io::Claim => {}
            }
        }
        Ok(())
    }

    fn read_constant(&self, at: At, space: Space, memory: &[u8], span: Span, io: Io) -> Step {
        let offset = self.offset_in(at, space, span, 0, memory.len())?;
        let Io::Read(data, undefined) = io else {
            return self.illegal(at.only(span.lanes), "parameters and module variables are read-only here".into());
        };
        data.copy_from_slice(&memory[offset..][..span.len]);
        undefined.fill(0);
        Ok(())
    }

    fn access_global(&mut self, access: &Access, span: Span, mut io: Io) -> Step {
        let (cx, at) = (self.cx, access.at);
        let Ok(allocation) = cx.memory.find(span.address, span.len as u64) else {
            let nearest = cx.memory.nearest(span.address).map(|nearest| nearest.start..nearest.start + nearest.size);
            return Err(self.out_of_bounds(at, Space::Global, span, nearest));
        };
        if let Some(counters) = &mut self.counters {
            counters.touch_global(allocation.start, access.write, span);
        }
        if let Io::Write(_, undefined) = io {
            self.check_output(at, span, undefined);
        }
        for mut piece in allocation.pieces(span.address, span.len) {
            let range = piece.range.clone();
            let stored = if let Io::Write(data, _) = io { Some(&data[range.clone()]) } else { None };
            self.check.global(access, &mut piece, span.part(&range), stored);
            if let Some(data) = stored {
                self.progress += u64::from(!piece.page.bytes.holds(piece.offset, data));
                piece.page.write_by_kernel(piece.offset, data, cx.launches);
            } else if let Io::Read(data, undefined) = &mut io {
                piece.page.bytes.read(piece.offset, &mut data[range.clone()], &mut undefined[range]);
            }
        }
        Ok(())
    }

    /// Reports uninitialised bits among those written to a span of global memory.
    pub fn check_output(&mut self, at: At, span: Span, undefined: &[u8]) {
        if any_set(undefined) {
            let offset = undefined.iter().position(|&bits| bits != 0).unwrap_or(0);
            let detail = format!("uninitialised data is written to global address {:#x}", span.address + offset as u64);
            self.check.report(HazardKind::UninitializedOutput, at.only(span.lanes_at(offset)), None, &detail);
        }
    }
}
