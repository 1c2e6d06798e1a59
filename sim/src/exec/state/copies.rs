//! Asynchronous work that has been issued and has yet to land.

use crate::bytes::Bytes;
use crate::exec::staging::{Addresses, Staging};
use crate::lanes::{At, Lanes, each};
use crate::order::LINE;
use crate::shape::{Shape, in_block};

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
#[derive(Clone)]
pub struct Tile {
    pub data: Vec<u8>,
    pub undefined: Vec<u8>,
    /// The shared address of each `unit` bytes.
    pub lines: Vec<u32>,
    /// 16, or fewer where the rest of each line is padding.
    pub unit: usize,
    /// The parts inside the tensor: a global address, and a range of the data.
    pub rows: Vec<(u64, std::ops::Range<usize>)>,
    /// The tensor map's data type, or 0.
    pub data_type: usize,
}

pub struct BulkStore {
    pub at: At,
    pub time: u32,
    pub tile: Tile,
}

impl Tile {
    /// Its lines in the block of `rank`.
    pub fn lines_in(&self, rank: usize) -> impl Iterator<Item = u32> {
        self.lines.iter().map(move |&line| in_block(line.into(), rank) as u32)
    }

    /// Writes it to the block of `rank`. Padding holds nothing that may be used.
    pub fn land(&self, shared: &mut Bytes, shape: &Shape, rank: usize) {
        let parts = self.data.chunks_exact(self.unit).zip(self.undefined.chunks_exact(self.unit));
        for (line, (data, undefined)) in self.lines_in(rank).zip(parts) {
            let index = shape.shared_index(line);
            shared.write(index, data, Some(undefined));
            if self.unit < LINE {
                shared.fill(index + self.unit, LINE - self.unit, None);
            }
        }
    }
}
