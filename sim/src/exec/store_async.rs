//! `st.async` and `red.async`. The data is in place at once, and counts as in flight until its mbarrier is waited on.

use super::Step;
use super::cluster::Cluster;
use super::staging::{Io, Staging};
use super::state::barriers::Work;
use super::transfer::pack;
use crate::bytes::{any_set, from_le};
use crate::check::Access;
use crate::lanes::{At, each, groups};
use crate::order::{Agent, Span};
use crate::program::{Combine, StoreAsync};
use crate::ptx::Space;
use crate::shape::rank_of;

impl Cluster<'_> {
    pub fn store_async(&mut self, at: At, store: &StoreAsync) -> Step {
        let StoreAsync { transfer, mbarrier, reduction } = store;
        let addresses = self.shared_addresses(at, &transfer.address)?;
        let mbarriers = self.shared_addresses(at, mbarrier)?;
        let size = transfer.width * transfer.values.len();
        let mut staging = pack(&self.warps[at.warp].registers, &transfer.values, transfer.width);
        for (mbarrier, lanes) in groups(at.lanes, |lane| mbarriers[lane]) {
            let at = at.only(lanes);
            let index = self.find_mbarrier(at, mbarrier)?;
            let access = Access { async_proxy: false, ..Access::read(at, Agent::Mbarrier(index)) };
            self.check.check_started(at, rank_of(mbarrier));
            for lane in each(lanes) {
                let (address, range) = (addresses[lane], lane * size..(lane + 1) * size);
                if rank_of(address) != rank_of(mbarrier) {
                    return self.illegal(at.lane(lane), "the data and its mbarrier are in different blocks".into());
                }
                self.check_aligned(at.lane(lane), Space::Shared, address, size)?;
                let span = Span::joint(address, size, 1 << lane);
                let (data, undefined) = (&mut staging.data[range.clone()], &mut staging.undefined[range]);
                if let Some(combine) = reduction {
                    self.combine_with_shared(self.shared_offset(at, span)?, combine, data, undefined);
                }
                let write = Access { at: at.lane(lane), write: true, scope: transfer.ordering.scope, ..access };
                self.access_span(&write, Space::Shared, span, Io::Write(data, undefined))?;
            }
            if self.touch_mbarrier_as(&access, index) {
                // Unlike a bulk copy's, this signal releases.
                self.check.order.release(at, &mut self.mbarriers[index].arrived);
                self.put_in_flight(at, index, Work::Stored(size * lanes.count_ones() as usize));
            }
        }
        Ok(())
    }

    /// Replaces one element by its combination with that at `offset` in shared memory.
    pub fn combine_with_shared(&self, offset: usize, combine: &Combine, data: &mut [u8], undefined: &mut [u8]) {
        let (mut old, width) = (Staging::<8>::new(), data.len());
        self.shared.read(offset, &mut old.data[..width], &mut old.undefined[..width]);
        data.copy_from_slice(&combine(from_le(&old.data), from_le(data), 0).to_le_bytes()[..width]);
        if any_set(&old.undefined) || any_set(undefined) {
            undefined.fill(0xff);
        }
    }
}
