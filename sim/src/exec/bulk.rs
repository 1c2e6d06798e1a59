//! Bulk copies, plain and through a tensor map. Each reads its source when issued, and lands as late as it may.

use std::sync::Arc;

use super::Step;
use super::cluster::Cluster;
use super::staging::Io;
use super::state::barriers::Work;
use super::state::copies::{BulkStore, Tile};
use crate::HazardKind;
use crate::bytes::from_le;
use crate::check::Access;
use crate::lanes::{ALL, At, Lanes, each, first};
use crate::memory::lock;
use crate::order::{Agent, LINE, Span};
use crate::program::{Bulk, Combine, Op, Scope, Slot};
use crate::ptx::Space;
use crate::shape::{in_block, rank_of};

impl<'a> Cluster<'a> {
    pub fn bulk_copy(&mut self, at: At, bulk: &Bulk) -> Step {
        let (shared, other) = (self.addresses(at, &bulk.shared), self.addresses(at, &bulk.other));
        let mbarriers = bulk.mbarrier.map(|address| self.addresses(at, &address));
        for lane in each(at.lanes) {
            let at = at.lane(lane);
            let tile = self.tile(at, bulk, shared[lane], other[lane])?;
            self.warps[at.warp].wrote |= at.lanes;
            match mbarriers {
                Some(addresses) => {
                    let receivers = self.receivers(at, bulk, rank_of(shared[lane]), addresses[lane])?;
                    self.start_load(at, tile, bulk, &receivers)?;
                }
                None => self.start_store(at, tile, bulk)?,
            }
        }
        Ok(())
    }

    /// The blocks that one thread's multicast mask names, a bit for each rank.
    pub fn multicast_mask(&mut self, at: At, slot: Slot) -> Step<u32> {
        let (mask, blocks) = (self.control(at, slot)[first(at.lanes)] & 0xffff, self.cx.shape.blocks);
        if mask == 0 || mask >> blocks != 0 {
            return self.illegal(at, format!("the multicast mask is {mask:#x}, in a cluster of {blocks}"));
        }
        Ok(mask)
    }

    /// The rank of each block that a load goes to, with the number of the mbarrier that is credited for it.
    fn receivers(&mut self, at: At, bulk: &Bulk, addressed: usize, mbarrier: u64) -> Step<Vec<(usize, usize)>> {
        // The bits of a rank that the mbarrier's address decides.
        let chosen = usize::from(bulk.paired);
        let mask = match bulk.multicast {
            Some(slot) => self.multicast_mask(at, slot)?,
            None if rank_of(mbarrier) | chosen == addressed | chosen => 1 << addressed,
            None => {
                let signalled = rank_of(mbarrier);
                return self
                    .illegal(at, format!("the data goes to rank {addressed}, but its mbarrier is in {signalled}"));
            }
        };
        let receiver = |rank: usize| {
            let signalled = rank & !chosen | rank_of(mbarrier) & chosen;
            self.check.check_started(at, rank);
            self.check.check_started(at, signalled);
            Ok((rank, self.find_mbarrier(at, in_block(mbarrier, signalled))?))
        };
        each(mask).map(receiver).collect()
    }

    /// The source is read once, however many blocks receive it.
    fn start_load(&mut self, at: At, mut tile: Tile, bulk: &Bulk, receivers: &[(usize, usize)]) -> Step {
        let own = receivers.iter().find(|receiver| receiver.0 == self.cx.shape.rank(at.warp));
        let reader = Access::read(at, Agent::Mbarrier(own.unwrap_or(&receivers[0]).1));
        let space = if bulk.other.space == Space::Shared { Space::Shared } else { Space::Global };
        for (address, range) in tile.rows.iter().cloned() {
            let span = Span::joint(address, range.len(), at.lanes);
            let io = Io::Read(&mut tile.data[range.clone()], &mut tile.undefined[range]);
            self.access_span(&reader, space, span, io)?;
        }
        self.send_tile(at, tile, bulk.reduction.is_some(), receivers);
        Ok(())
    }

    /// Puts a tile in flight to each of the blocks, with the number of the mbarrier that is credited for it.
    pub fn send_tile(&mut self, at: At, tile: Tile, reduces: bool, receivers: &[(usize, usize)]) {
        let scope = if reduces { Scope::Cluster } else { Scope::Weak };
        let tile = Arc::new(tile);
        for &(rank, index) in receivers {
            let agent = Agent::Mbarrier(index);
            self.check
                .shared_lines(&Access { scope, ..Access::write(at, agent) }, &Vec::from_iter(tile.lines_in(rank)));
            if self.touch_mbarrier(at, index, agent) {
                self.put_in_flight(at, index, Work::Load(tile.clone(), rank));
            }
        }
    }

    /// Writes the tile of the copy at `at` to the block of `rank`.
    pub fn land_load(&mut self, at: At, mut tile: Arc<Tile>, rank: usize) {
        if let Some((width, combine)) = self.reduction(at, &tile) {
            let Tile { data, undefined, lines, .. } = Arc::make_mut(&mut tile);
            let start = lines.first().map_or(0, |&line| self.cx.shape.shared_index(line));
            let elements = data.chunks_exact_mut(*width).zip(undefined.chunks_exact_mut(*width));
            for (offset, (data, undefined)) in (start..).step_by(*width).zip(elements) {
                self.combine_with_shared(offset, combine, data, undefined);
            }
        }
        tile.land(&mut self.shared, &self.cx.shape, rank);
    }

    fn start_store(&mut self, at: At, mut tile: Tile, bulk: &Bulk) -> Step {
        if bulk.reduction.is_some() && self.reduction(at, &tile).is_none() {
            return self.illegal(at, "the tensor's data type does not have this reduction".into());
        }
        self.check.shared_lines(&Access::read(at, Agent::BulkRead), &tile.lines);
        let parts = tile.data.chunks_exact_mut(LINE).zip(tile.undefined.chunks_exact_mut(LINE));
        for (&address, (data, undefined)) in tile.lines.iter().zip(parts) {
            self.shared.read(self.cx.shape.shared_index(address), data, undefined);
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

    /// At the end of the cluster: its shared memory goes to another, so no copy may still be using it.
    pub fn finish_bulk_copies(&mut self) {
        let in_flight = self.mbarriers.iter().flat_map(|mbarrier| &mbarrier.in_flight);
        let mut abandoned: Vec<At> = in_flight
            .filter(|flight| !matches!(flight.work, Work::Arrival | Work::Commit(..)))
            .map(|flight| flight.at)
            .collect();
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
