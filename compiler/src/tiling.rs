//! The numbers that make one variant of a kernel.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Diagnostic, Result};
use crate::named::Named;
use crate::pins::Pins;

/// The most blocks in a cluster that every GPU with clusters can place.
const LARGEST_CLUSTER: i32 = 8;

fn is_one_block(cluster: &[i32; 3]) -> bool {
    *cluster == [1; 3]
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// How a kernel cuts up its work. The body reads the sizes; the compiler reads the rest.
///
/// Sizes are `i32`, like every index in the language.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Written", into = "Written")]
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
    /// Whether a persistent grid does without stream-K. [`stream_k`](Self::stream_k) sets it.
    #[doc(hidden)]
    pub whole_tiles: bool,
    /// The blocks of a cluster along the three axes of the grid, which for a GEMM are M, N and K: at most 8 in all.
    /// They run at the same time, load the tiles that they share once, and can add up each other's sums.
    pub cluster: [i32; 3],
    /// Whether two teams of 4 `warps` take the trips of a block's loop over tiles in turn, so that one multiplies while
    /// the other stores. It needs a loader, and so sm_90 or later.
    pub ping_pong: bool,
    /// Pins the instruction family, the place of scales and the order of sums inside a block, so that an output's
    /// bits depend on none of `m`, `n`, `k`, `warps`, `stages` and `blocks`.
    pub batch_invariant: bool,
    /// Whether L2 gives up the weights that a loop copies before anything else, from sm_80 on. It suits weights that are
    /// read once.
    pub evict_first: bool,
    /// The KiB of the next kernel's weights that each block asks L2 for as it ends. The compiler does not read it.
    pub prefetch: i32,
    /// Choices that the compiler would otherwise make.
    #[doc(hidden)]
    pub pins: Pins,
    named: Named,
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
            whole_tiles: false,
            cluster: [1; 3],
            ping_pong: false,
            batch_invariant: false,
            evict_first: false,
            prefetch: 0,
            pins: Pins::default(),
            named: Named::default(),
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

    /// Sets the size of a persistent grid, with stream-K.
    #[must_use]
    pub fn persistent(self, persistent: i32) -> Self {
        Self { persistent, whole_tiles: false, ..self }
    }

    /// Says, after [`persistent`](Self::persistent), whether that grid shares out the K steps of its last wave. Without
    /// stream-K its blocks take whole tiles in turn, and need no partial sums.
    #[must_use]
    pub fn stream_k(self, stream_k: bool) -> Self {
        Self { whole_tiles: self.persistent > 0 && !stream_k, ..self }
    }

    /// Whether the grid is persistent, with stream-K. This is `stream_k` in JSON.
    pub fn has_stream_k(&self) -> bool {
        self.persistent > 0 && !self.whole_tiles
    }

    /// Sets the blocks of a cluster along M, N and K.
    #[must_use]
    pub fn cluster(self, cluster: [i32; 3]) -> Self {
        Self { cluster, ..self }
    }

    /// How many blocks a cluster has.
    pub fn cluster_size(&self) -> i32 {
        self.cluster.into_iter().fold(1, i32::saturating_mul)
    }

    /// Sets [`ping_pong`](Self#structfield.ping_pong).
    #[must_use]
    pub fn ping_pong(self, ping_pong: bool) -> Self {
        Self { ping_pong, ..self }
    }

    /// Turns batch invariance on or off.
    #[must_use]
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Sets [`evict_first`](Self#structfield.evict_first).
    #[must_use]
    pub fn evict_first(self, evict_first: bool) -> Self {
        Self { evict_first, ..self }
    }

    /// Sets [`prefetch`](Self#structfield.prefetch).
    #[must_use]
    pub fn prefetch(self, prefetch: i32) -> Self {
        Self { prefetch, ..self }
    }

    /// Sets a parameter that the kernel itself names in `tune(..)`.
    #[must_use]
    pub fn with_parameter(self, name: &str, value: i32) -> Self {
        Self { named: self.named.with(name, value), ..self }
    }

    /// The value that [`with_parameter`](Self::with_parameter) or the tuner has set.
    pub fn parameter(&self, name: &str) -> Option<i32> {
        self.parameters().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Each of those with its value, in the order of their names.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, i32)> + use<> {
        self.named.iter()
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
            ("prefetch", self.prefetch, 0..=1024),
            ("loaders", self.pins.loaders.map_or(0, i32::from), 0..=2),
        ];
        if let Some((name, value, range)) = limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            let (low, high) = range.into_inner();
            return Err(Diagnostic::new(format!("the tiling has {name} = {value}, outside {low} to {high}")));
        }
        if self.warps.count_ones() != 1 {
            return Err(Diagnostic::new(format!("the tiling has {} warps, which is no power of two", self.warps)));
        }
        if self.ping_pong && self.warps != 4 {
            return Err(Diagnostic::new(format!("ping-pong has two teams of 4 warps, not of {}", self.warps)));
        }
        if self.cluster.iter().any(|&side| side < 1) || self.cluster_size() > LARGEST_CLUSTER {
            let [m, n, k] = self.cluster;
            let message = format!("the tiling has a cluster of {m}x{n}x{k}, outside 1 to {LARGEST_CLUSTER} blocks");
            return Err(Diagnostic::new(message));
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
        if self.whole_tiles {
            f.write_str(" stream_k=false")?;
        }
        if !is_one_block(&self.cluster) {
            let [m, n, k] = self.cluster;
            write!(f, " cluster={m}x{n}x{k}")?;
        }
        if self.ping_pong {
            f.write_str(" ping_pong=true")?;
        }
        if self.evict_first {
            f.write_str(" evict_first=true")?;
        }
        if self.prefetch != 0 {
            write!(f, " prefetch={}", self.prefetch)?;
        }
        self.parameters().try_for_each(|(name, value)| write!(f, " {}={value}", name.escape_debug()))?;
        self.pins.fmt(f)?;
        if self.batch_invariant { f.write_str(" batch-invariant") } else { Ok(()) }
    }
}

/// A tiling in JSON. A persistent grid that does not mention stream-K has it.
#[derive(Serialize, Deserialize)]
#[serde(default, rename = "Tiling")]
struct Written {
    m: i32,
    n: i32,
    k: i32,
    warps: i32,
    stages: i32,
    blocks: i32,
    split: i32,
    persistent: i32,
    stream_k: bool,
    #[serde(skip_serializing_if = "is_one_block")]
    cluster: [i32; 3],
    #[serde(skip_serializing_if = "is_default")]
    ping_pong: bool,
    batch_invariant: bool,
    #[serde(skip_serializing_if = "is_default")]
    evict_first: bool,
    #[serde(skip_serializing_if = "is_default")]
    prefetch: i32,
    #[serde(skip_serializing_if = "Pins::is_empty")]
    pins: Pins,
    #[serde(skip_serializing_if = "is_default")]
    parameters: Named,
}

impl Default for Written {
    fn default() -> Self {
        Self { stream_k: true, ..Tiling::default().into() }
    }
}

impl From<Tiling> for Written {
    fn from(t: Tiling) -> Self {
        let Tiling { m, n, k, warps, stages, blocks, split, persistent, cluster, batch_invariant, pins, .. } = t;
        Self {
            m,
            n,
            k,
            warps,
            stages,
            blocks,
            split,
            persistent,
            stream_k: t.has_stream_k(),
            cluster,
            batch_invariant,
            ping_pong: t.ping_pong,
            evict_first: t.evict_first,
            prefetch: t.prefetch,
            parameters: t.named,
            pins,
        }
    }
}

impl From<Written> for Tiling {
    fn from(written: Written) -> Self {
        let Written { m, n, k, warps, stages, blocks, split, persistent, cluster, batch_invariant, pins, .. } = written;
        let rest = Self { named: written.parameters, ..Self::default() };
        Self { m, n, k, warps, stages, blocks, split, persistent, cluster, batch_invariant, pins, ..rest }
            .stream_k(written.stream_k)
            .ping_pong(written.ping_pong)
            .evict_first(written.evict_first)
            .prefetch(written.prefetch)
    }
}
