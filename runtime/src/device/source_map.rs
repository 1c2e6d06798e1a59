//! Which source line each line of PTX came from. Kept beside the PTX, so that moving code changes no cache key.

use std::collections::BTreeMap;

/// A table from PTX lines to source locations, used in the simulator's reports.
///
/// Collect it from `(ptx_line, location)` pairs. Lines count from 1, and a location such as `src/gemm.rs:42` holds
/// until the next pair's line. An empty location stands for "unknown".
#[derive(Clone, Debug, Default)]
pub struct SourceMap(BTreeMap<u32, String>);

impl SourceMap {
    /// The source location of a line of PTX.
    pub fn locate(&self, ptx_line: u32) -> Option<&str> {
        self.0.range(..=ptx_line).next_back().map(|(_, location)| location.as_str()).filter(|text| !text.is_empty())
    }
}

impl FromIterator<(u32, String)> for SourceMap {
    fn from_iter<I: IntoIterator<Item = (u32, String)>>(lines: I) -> Self {
        Self(lines.into_iter().collect())
    }
}
