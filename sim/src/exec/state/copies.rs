//! Asynchronous work that has been issued and has yet to land.

use crate::bytes::Bytes;
use crate::exec::staging::{Addresses, Staging};
use crate::lanes::{At, Lanes, each};
use crate::order::LINE;
use crate::program::SHARED_START;

/// A warp's unfinished commit groups, oldest first, each with the lanes that committed it and its time.
#[derive(Default)]
pub struct Groups(pub Vec<(u32, u32)>);

impl Groups {
    /// Finishes all but the newest `pending` groups of each lane. Returns the time of the last it finished, or 0.
    pub fn finish(&mut self, lanes: u32, pending: u32) -> Lanes {
        let (mut newer, mut times) = ([0; 32], [0; 32]);
        for (members, time) in self.0.iter_mut().rev() {
            for lane in each(*members & lanes) {
                newer[lane] += 1;
                if newer[lane] > pending {
                    times[lane] = times[lane].max(*time);
                    *members &= !(1 << lane);
                }
            }
        }
        self.0.retain(|group| group.0 != 0);
        times
    }
}

pub struct PendingCopy {
    pub time: u32,
    pub lanes: u32,
    pub size: usize,
    pub to: Addresses,
    pub staging: Staging<512>,
}

/// The bytes of one copy in dense order, and where they lie on either side.
pub struct Tile {
    pub data: Vec<u8>,
    pub undefined: Vec<u8>,
    /// The shared address of each 16 bytes.
    pub lines: Vec<u32>,
    /// The parts inside the tensor: a global address, and a range of the data.
    pub rows: Vec<(u64, std::ops::Range<usize>)>,
    /// The tensor map's data type, or 0.
    pub data_type: usize,
}

pub struct BulkLoad(pub Tile);

pub struct BulkStore {
    pub at: At,
    pub time: u32,
    pub tile: Tile,
}

impl BulkLoad {
    /// Writes the tile, and returns its size.
    pub fn land(self, shared: &mut Bytes) -> usize {
        let Tile { data, undefined, lines, .. } = self.0;
        for ((address, data), undefined) in lines.iter().zip(data.chunks_exact(LINE)).zip(undefined.chunks_exact(LINE))
        {
            shared.write((address - SHARED_START) as usize, data, Some(undefined));
        }
        data.len()
    }
}
