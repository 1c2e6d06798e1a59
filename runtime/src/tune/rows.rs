//! The ranges of M that share a compiled kernel.

use std::fmt;
use std::ops::RangeInclusive;

use bittile_compiler::lang::MatrixSpec;
use serde::{Deserialize, Serialize};

const MOST_ROWS: usize = MatrixSpec::LARGEST_EXTENT as usize;
/// Up to each of these numbers of rows, ranges end at the multiples of the second number. A tiling is chosen for the
/// end of its range, which up to 512 is at most 7% above any multiple of 8 in it.
const STEPS: [(usize, usize); 6] = [(192, 8), (384, 16), (512, 32), (1024, 1024), (2048, 2048), (MOST_ROWS, MOST_ROWS)];
/// Where the first and the last but one of the coarse ranges end.
const COARSE_ENDS: [usize; 2] = [8, 2048];

/// A range of M, the number of rows of activations. The ranges cover every M that a kernel can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RowRange {
    first: usize,
    last: usize,
}

impl RowRange {
    /// Every range, in order.
    pub fn all() -> impl Iterator<Item = Self> {
        std::iter::successors(Some(Self::of(1)), |range| (!range.is_open()).then(|| Self::of(range.last + 1)))
    }

    /// The range that `rows` belongs to.
    pub fn of(rows: usize) -> Self {
        let rows = rows.clamp(1, MOST_ROWS);
        let index = STEPS.partition_point(|&(end, _)| end < rows);
        let start = index.checked_sub(1).map_or(0, |before| STEPS[before].0);
        let step = STEPS[index].1;
        let last = rows.next_multiple_of(step);
        Self { first: start.max(last - step) + 1, last }
    }

    /// The range from one power of two to the next that holds this one. A linear layer's kernel for any part of it
    /// runs all of it, and other kernels have one tiling for the whole.
    #[doc(hidden)]
    #[must_use]
    pub fn coarse(self) -> Self {
        let [smallest, largest] = COARSE_ENDS;
        if self.last <= smallest || self.last >= largest {
            return self;
        }
        let last = self.last.next_power_of_two();
        Self { first: last / 2 + 1, last }
    }

    /// How badly a kernel for up to `last` rows stands in for this range's own, unless it cannot: 0 if it is that
    /// one. Spare rows cost less than a further row of tiles, so any taller kernel comes before a shorter one.
    #[doc(hidden)]
    pub fn distance_to(self, last: usize) -> Option<usize> {
        let coarse = self.coarse();
        let distance = || if last >= self.last { last - self.last } else { coarse.last - last };
        coarse.rows().contains(&last).then(distance)
    }

    /// The values of M in it.
    pub fn rows(self) -> RangeInclusive<usize> {
        self.first..=self.last
    }

    /// Whether this is the last range, which takes whatever the others do not.
    pub fn is_open(self) -> bool {
        self.last == MOST_ROWS
    }

    /// The M for which its tiling is chosen.
    pub fn typical(self) -> usize {
        if self.is_open() { 4096 } else { self.last }
    }
}

impl fmt::Display for RowRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = self.rows().into_inner();
        if self.is_open() { write!(f, "{first} and up") } else { write!(f, "{first} to {last}") }
    }
}

/// A range of M as files store it. It need not be one of today's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Span {
    pub first: usize,
    pub last: usize,
}

impl Span {
    /// Whether a tiling for this range does for `other`. What limits a tiling is the largest M, never the smallest.
    pub fn serves(self, other: Self) -> bool {
        (self.first..=self.last).contains(&other.last)
    }

    pub fn width(self) -> usize {
        self.last.saturating_sub(self.first)
    }
}

impl From<RangeInclusive<usize>> for Span {
    fn from(rows: RangeInclusive<usize>) -> Self {
        Self { first: *rows.start(), last: *rows.end() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranges_cover_every_m_once_and_lie_inside_those_of_earlier_releases() {
        let mut next = 1;
        for range in RowRange::all() {
            assert_eq!([RowRange::of(next), RowRange::of(range.last)], [range; 2]);
            assert_eq!(range.first, std::mem::replace(&mut next, range.last + 1));
            assert!(range.coarse().rows().contains(&range.first), "{range}");
        }
        assert_eq!((next - 1, RowRange::of(usize::MAX).last), (MOST_ROWS, MOST_ROWS));
        let mut ends: Vec<usize> = RowRange::all().map(|range| range.coarse().last).collect();
        ends.dedup();
        assert_eq!(ends, [8, 16, 32, 64, 128, 256, 512, 1024, 2048, MOST_ROWS]);
    }
}
