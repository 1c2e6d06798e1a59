//! The numbers that make one variant of a kernel.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Diagnostic, Result};
use crate::pins::Pins;

/// How a kernel cuts up its work. The body reads the sizes; the compiler reads the rest.
///
/// Sizes are `i32`, like every index in the language.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tiling {
    /// Rows of activations per block.
    pub m: i32,
    /// Output columns per block.
    pub n: i32,
    /// Columns of K per loop iteration.
    pub k: i32,
    /// Warps that compute: a power of two up to 32. A loader warpgroup comes on top.
    pub warps: i32,
    /// Slots of the ring in shared memory through which a `dot` loop's loads pass: 2 to 16.
    pub stages: i32,
    /// Blocks that should fit one multiprocessor, which caps the registers of each.
    pub blocks: i32,
    /// Into how many parts the body cuts K across blocks. The compiler does not read it.
    pub split: i32,
    /// The size of a persistent grid, or 0 for a block per tile. The compiler does not read it.
    pub persistent: i32,
    /// Pins the instruction family, the place of scales and the order of sums inside a block, so that an output's
    /// bits depend on none of `m`, `n`, `k`, `warps`, `stages` and `blocks`.
    pub batch_invariant: bool,
    /// Choices that the compiler would otherwise make.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Pins::is_empty")]
    pub pins: Pins,
}

impl Default for Tiling {
    fn default() -> Self {
        Self {
            m: 16,
            n: 128,
            k: 128,
            warps: 4,
            stages: 3,
            blocks: 1,
            split: 1,
            persistent: 0,
            batch_invariant: false,
            pins: Pins::default(),
        }
    }
}

impl Tiling {
    /// Tiles of `m` x `n` x `k`, with defaults for the rest.
    pub fn new(m: i32, n: i32, k: i32) -> Self {
        Self { m, n, k, ..Self::default() }
    }

    /// Sets the number of computing warps.
    #[must_use]
    pub fn warps(self, warps: i32) -> Self {
        Self { warps, ..self }
    }

    /// Sets the depth of the ring.
    #[must_use]
    pub fn stages(self, stages: i32) -> Self {
        Self { stages, ..self }
    }

    /// Sets the blocks per multiprocessor.
    #[must_use]
    pub fn blocks(self, blocks: i32) -> Self {
        Self { blocks, ..self }
    }

    /// Sets the split of K.
    #[must_use]
    pub fn split(self, split: i32) -> Self {
        Self { split, ..self }
    }

    /// Sets the size of a persistent grid.
    #[must_use]
    pub fn persistent(self, persistent: i32) -> Self {
        Self { persistent, ..self }
    }

    /// Turns batch invariance on or off.
    #[must_use]
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let limits = [
            ("m", self.m, 1..=65536),
            ("n", self.n, 1..=65536),
            ("k", self.k, 1..=65536),
            ("warps", self.warps, 1..=32),
            ("stages", self.stages, 2..=16),
            ("blocks", self.blocks, 1..=16),
            ("split", self.split, 1..=1024),
            ("persistent", self.persistent, 0..=65536),
            ("loaders", self.pins.loaders.map_or(0, i32::from), 0..=2),
        ];
        if let Some((name, value, range)) = limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            let (low, high) = range.into_inner();
            return Err(Diagnostic::new(format!("the tiling has {name} = {value}, outside {low} to {high}")));
        }
        if self.warps.count_ones() != 1 {
            return Err(Diagnostic::new(format!("the tiling has {} warps, which is no power of two", self.warps)));
        }
        Ok(())
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{} warps={} stages={}", self.m, self.n, self.k, self.warps, self.stages)?;
        let optional = [("blocks", self.blocks, 1), ("split", self.split, 1), ("persistent", self.persistent, 0)];
        for (name, value, _) in optional.into_iter().filter(|(_, value, default)| value != default) {
            write!(f, " {name}={value}")?;
        }
        self.pins.fmt(f)?;
        if self.batch_invariant { f.write_str(" batch-invariant") } else { Ok(()) }
    }
}
