//! The few ranges of M that share a compiled kernel.

use std::fmt;
use std::ops::RangeInclusive;

use bittile_compiler::lang::MatrixSpec;
use serde::{Deserialize, Serialize};

const LAST_ROWS: [usize; 10] = [8, 16, 32, 64, 128, 256, 512, 1024, 2048, MatrixSpec::LARGEST_EXTENT as usize];

/// A range of M, the number of rows of activations. The ranges cover every M that a kernel can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RowRange(usize);

impl RowRange {
    /// Every range, in order.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..LAST_ROWS.len()).map(Self)
    }

    /// The range that `rows` belongs to.
    pub fn of(rows: usize) -> Self {
        Self(LAST_ROWS.partition_point(|&last| last < rows).min(LAST_ROWS.len() - 1))
    }

    /// The values of M in it.
    pub fn rows(self) -> RangeInclusive<usize> {
        self.0.checked_sub(1).map_or(1, |before| LAST_ROWS[before] + 1)..=LAST_ROWS[self.0]
    }

    /// Whether this is the last range, which takes whatever the others do not.
    pub fn is_open(self) -> bool {
        self.0 == LAST_ROWS.len() - 1
    }

    /// The M for which its tiling is chosen.
    pub fn typical(self) -> usize {
        if self.is_open() { 4096 } else { LAST_ROWS[self.0] }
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
