//! What is remembered of the accesses to tensor memory.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::lanes::At;
use crate::order::Phases;

/// Some lanes of some columns.
#[derive(Clone)]
pub struct Region {
    pub lanes: u128,
    pub columns: Range<usize>,
}

impl Region {
    pub fn all_lanes(columns: Range<usize>) -> Region {
        Region { lanes: u128::MAX, columns }
    }

    pub(super) fn overlaps(&self, other: &Region) -> bool {
        self.lanes & other.lanes != 0
            && self.columns.start < other.columns.end
            && other.columns.start < self.columns.end
    }

    /// What is left without `other`, which overlaps it.
    fn without(&self, other: &Region) -> impl Iterator<Item = Region> + use<> {
        let (lanes, Range { start, end }) = (self.lanes & other.lanes, self.columns.clone());
        let parts =
            [(self.lanes & !lanes, start..end), (lanes, start..other.columns.start), (lanes, other.columns.end..end)];
        let parts = parts.into_iter().filter(|(lanes, columns)| *lanes != 0 && !columns.is_empty());
        parts.map(|(lanes, columns)| Region { lanes, columns })
    }
}

/// What an instruction does with tensor memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Load,
    Store,
    Copy {
        four_rows: bool,
    },
    Shift,
    /// The D of an MMA: its address, M and N.
    Accumulator([u32; 3]),
    MatrixA,
    Scales,
    Free,
}

impl Usage {
    pub(super) fn writes(self) -> bool {
        !matches!(self, Usage::Load | Usage::MatrixA | Usage::Scales)
    }

    pub(super) fn is_mma(self) -> bool {
        matches!(self, Usage::Accumulator(_) | Usage::MatrixA | Usage::Scales)
    }

    /// Whether the ISA runs this before `later` with no wait between them.
    pub(super) fn is_pipelined_with(self, later: Usage) -> bool {
        match (self, later) {
            (Usage::Accumulator(ours), Usage::Accumulator(theirs)) => ours == theirs,
            (Usage::Shift, Usage::Copy { four_rows }) => four_rows,
            (Usage::Copy { .. } | Usage::Shift, _) => later.is_mma(),
            (_, Usage::Shift) => self.is_mma(),
            _ => false,
        }
    }
}

/// How far some accesses are known to have got. The value of each is a time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Progress {
    /// A warp's last `wait::ld`.
    Loaded(usize),
    /// A warp's last `wait::st`.
    Stored(usize),
    /// A warp's last `fence::before_thread_sync`.
    Fenced(usize),
    /// A thread's last MMA, copy or shift.
    Issued(u32),
    /// A thread's last commit that has arrived.
    Committed(u32),
}

pub(super) struct Record {
    pub at: At,
    pub time: u32,
    pub usage: Usage,
    pub region: Region,
}

#[derive(Default)]
pub(super) struct TensorShadow {
    /// By rank, the accesses that a later one may still conflict with.
    pub records: FxHashMap<usize, Vec<Record>>,
    pub events: FxHashMap<Progress, usize>,
    /// By warp: some lanes, and what they knew at their last `fence::after_thread_sync`.
    pub fenced: FxHashMap<usize, Vec<(u32, Phases)>>,
    /// By thread, the time of its last MMA.
    pub last_mma: FxHashMap<u32, u32>,
}

/// Takes a region out of the chosen records.
pub(super) fn erase(records: &mut Vec<Record>, region: &Region, chosen: impl Fn(&Record) -> bool) {
    let mut remains = Vec::new();
    records.retain(|record| {
        let is_hit = record.region.overlaps(region) && chosen(record);
        if is_hit {
            remains.extend(record.region.without(region).map(|region| Record { region, ..*record }));
        }
        !is_hit
    });
    records.append(&mut remains);
}
