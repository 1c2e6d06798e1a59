//! What the simulator finds out about a launch.

use std::fmt;

use serde::Serialize;

/// A broken ordering rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Hazard {
    /// The rule's stable name, such as `shared_race`.
    pub kind: &'static str,
    /// The PTX line at which it was found, from 1.
    pub ptx_line: u32,
    /// The source line of that instruction, if the kernel has a [`SourceMap`](super::SourceMap).
    pub location: Option<String>,
    /// The source line of the instruction that it conflicts with.
    pub other_location: Option<String>,
    /// The rule, the PTX lines and the threads, in words.
    pub message: String,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = &self.location {
            write!(f, "{location}: ")?;
        }
        f.write_str(&self.message)?;
        self.other_location.as_ref().map_or(Ok(()), |other| write!(f, ", from {other}"))
    }
}

/// The counts of one simulated launch. None of them is a time.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LaunchProfile {
    /// The kernel's name.
    pub kernel: String,
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// Instructions, memory traffic and bank conflicts.
    #[cfg(feature = "sim")]
    pub counters: crate::LaunchCounters,
}
