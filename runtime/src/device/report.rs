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
    /// The same by line of the kernel's source, with the most instructions first.
    pub source_lines: Vec<SourceCounts>,
}

/// The table of [`source_lines`](Self::source_lines).
impl fmt::Display for LaunchProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "instructions  bank conflicts  global bytes  sector efficiency  line of {}", self.kernel)?;
        for line in &self.source_lines {
            let SourceCounts { location, instructions, bank_conflicts, global_bytes, .. } = line;
            let efficiency = line.sector_efficiency().map_or("-".into(), |share| format!("{:.1}%", 100.0 * share));
            let location = location.as_deref().unwrap_or("unknown");
            write!(f, "\n{instructions:12}  {bank_conflicts:14}  {global_bytes:12}  {efficiency:>17}  {location}")?;
        }
        Ok(())
    }
}

/// What one line of a kernel's source cost in a simulated launch.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SourceCounts {
    /// The file and the line, if the kernel has a [`SourceMap`](super::SourceMap).
    pub location: Option<String>,
    /// PTX instructions, counted once for each warp that reached them.
    pub instructions: u64,
    /// Extra passes over the shared-memory banks.
    pub bank_conflicts: u64,
    /// Bytes of global memory that it read or wrote.
    pub global_bytes: u64,
    /// The 32-byte sectors that it touched.
    pub global_sectors: u64,
}

impl SourceCounts {
    /// The share of those sectors that was asked for, if there are any.
    pub fn sector_efficiency(&self) -> Option<f64> {
        (self.global_sectors > 0).then(|| self.global_bytes as f64 / (32 * self.global_sectors) as f64)
    }
}
