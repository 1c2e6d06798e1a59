//! `clusterlaunchcontrol.try_cancel`: a running cluster takes over the work of one that has not started.

use super::Step;
use super::cluster::Cluster;
use super::state::copies::Tile;
use crate::lanes::{ALL, At, each};
use crate::order::{LINE, Span};
use crate::program::Address;
use crate::ptx::Space;
use crate::shape::in_block;

impl Cluster<'_> {
    pub fn try_cancel(&mut self, at: At, response: &Address, mbarrier: &Address, multicast: bool) -> Step {
        let (responses, mbarriers) = (self.shared_addresses(at, response)?, self.shared_addresses(at, mbarrier)?);
        let own = self.cx.shape.rank(at.warp);
        for lane in each(at.lanes) {
            let (at, address) = (at.lane(lane), responses[lane]);
            self.check_aligned(at, Space::Shared, address, LINE)?;
            self.shared_offset(at, Span::joint(address, LINE, at.lanes))?;
            let mut receivers = Vec::new();
            for rank in if multicast { 0..self.cx.shape.blocks } else { own..own + 1 } {
                self.check.check_started(at, rank);
                receivers.push((rank, self.find_mbarrier(at, in_block(mbarriers[lane], rank))?));
            }
            let cancelled = super::grid::claim_cluster(self.cx).map(|cluster| self.cx.block_id(cluster, 0));
            let words = cancelled.map_or([ALL, ALL, ALL, 0], |[x, y, z]| [x, y, z, ALL]);
            let (data, lines) = (words.map(u32::to_le_bytes).concat(), vec![address as u32]);
            let tile = Tile { data, undefined: vec![0; LINE], lines, unit: LINE, rows: Vec::new(), data_type: 0 };
            self.send_tile(at, tile, false, &receivers);
        }
        Ok(())
    }
}
