//! The schedule IR: who does what, in which order, and where data waits in between.
//!
//! It lies between the tile IR, which says what is computed, and per-thread code. Tile values appear only as names, so
//! a pass needs nothing but the schedule, and can be tested with text in and text out. `build` writes the plainest
//! order; the `passes` make it fast; `verify` checks the protocols of rings and tokens after each.

mod build;
mod op;
#[cfg(test)]
mod parse;
mod passes;
mod print;
mod tensor;
mod verify;

use std::fmt;
use std::ops::{Index, IndexMut};

pub(crate) use self::op::{Body, Op, Origin, Threads};
pub(crate) use self::tensor::{TensorDot, TensorOp};
use crate::error::{Diagnostic, Result};
use crate::ir::{Kernel, Value};
use crate::layout::{Extent, Parts};
use crate::pins::{Engine, MmaKind};
use crate::plan::memory::mbarrier_bytes;
use crate::plan::{Plan, Role};

/// One variant of a kernel, with its work in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Schedule {
    /// Whether the kernel may start before the previous one ends.
    pub starts_early: bool,
    /// Whether the computing role is two teams of a warpgroup each.
    pub has_teams: bool,
    /// The registers of a computing thread that nothing needs during the main loop.
    pub spare_registers: u32,
    /// The shared memory that a block may have.
    pub shared_limit: u32,
    pub roles: Vec<Role>,
    pub rings: Vec<Ring>,
    pub buffers: Vec<Buffer>,
    pub dots: Vec<Dot>,
    pub sums: Vec<Sum>,
    pub body: Body,
}

/// Where a buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// Sizes are words per thread, and the assembler allocates.
    Registers,
    /// Sizes are bytes.
    Shared,
    /// Shared memory that the other blocks of a cluster reach, at the same offset in each.
    Cluster,
    /// Sizes are columns.
    Tensor,
}

/// Room for one tile. In a ring there is that room in each slot.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Buffer {
    pub space: Space,
    pub extent: Extent,
    pub ring: Option<RingId>,
    /// From the start of its slot, or of its space if it is in no ring. `allocate` sets it.
    pub offset: Option<u32>,
    pub source: Option<Source>,
    /// What it holds, for readers.
    pub label: String,
}

/// The load that a copy brings into a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub load: Value,
    pub engine: Engine,
    pub role: RoleId,
    /// Whether it may be read before the previous kernel has ended.
    pub early: bool,
    /// For indices: by how many times the ring's depth its copies run ahead of the others.
    pub lead: u32,
    /// Whether a tile that turns out not to be aligned passes through registers instead.
    pub is_tested: bool,
    /// If blocks share the copy: the ranks of those that share it with the cluster's first, a bit for each.
    pub multicast: Option<u32>,
}

/// Slots that are filled and read in turn, one for each trip of a loop.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ring {
    /// The loop.
    pub owner: Value,
    pub slots: u32,
    /// The role that fills it by other means than copies. Such a ring need not turn with the trips.
    pub filled_by: Option<RoleId>,
    /// `allocate` sets it.
    pub memory: Option<RingMemory>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RingMemory {
    pub start: u32,
    /// From one slot to the next.
    pub stride: u32,
    /// Where its mbarriers start in shared memory, if it has any.
    pub mbarriers: Option<u32>,
}

/// How the threads that use a ring learn that a slot is full, or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// All of them fill it and read it. Each waits for its own copies, and then all meet at a barrier.
    Barrier,
    /// Each slot has two mbarriers. Such a ring lives as long as the kernel, and one run of its loop goes on where
    /// the last one stopped, so the next output tile is fetched during the epilogue of this one.
    Mbarriers,
}

/// One dot, as tensor-core instructions.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Dot {
    pub value: Value,
    pub kind: MmaKind,
    /// The columns of K that one instruction takes, and that one warp takes in all.
    pub step: u32,
    pub depth: u32,
    /// Every how many columns the sums are promoted, if they are.
    pub run: Option<u32>,
    /// The parts that take turns in each run, if there are any.
    pub parts: Option<Parts>,
    /// How many steps' operands fit the registers at once.
    pub in_flight: u32,
    /// Whether it starts only after the sums of an earlier dot, so that its operands are not needed soon.
    pub follows: bool,
    /// Whether the left side has zero points, which need the sums of the weights.
    pub zero_points: bool,
    pub accumulator: BufferId,
    /// The operand that the instruction reads from memory by itself.
    pub direct: Option<BufferId>,
    pub tensor: Option<TensorDot>,
    /// What is read into registers: once at the start, for each step, and for each run.
    pub inputs: Vec<BufferId>,
    pub operands: Vec<BufferId>,
    pub scales: Vec<BufferId>,
}

/// A sum across the blocks of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sum {
    pub value: Value,
    pub blocks: u32,
    /// Where its two mbarriers start. `allocate` sets it.
    pub mbarriers: Option<u32>,
    /// Whether its strips may land on the rings, and not only above them.
    pub over_rings: bool,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $id:ident $prefix:literal $(in $field:ident: $item:ty)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub(crate) struct $id(pub u32);

        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{}", $prefix, self.0)
            }
        }

        $(impl Index<$id> for Schedule {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$field[id.0 as usize]
            }
        }

        impl IndexMut<$id> for Schedule {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.$field[id.0 as usize]
            }
        })?
    )*};
}

ids! {
    RoleId "role" in roles: Role;
    RingId "ring" in rings: Ring;
    BufferId "buf" in buffers: Buffer;
    DotId "dot" in dots: Dot;
    /// A group of asynchronous MMAs. Groups end in the order of their numbers.
    Token "token";
}

impl RoleId {
    /// The role that runs the tile IR's own operations.
    pub const COMPUTE: Self = Self(0);
}

/// A refusal of a pass, which knows values but not their source lines.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub value: Option<Value>,
    pub diagnostic: Diagnostic,
}

impl Schedule {
    /// Fails if the rings do not fit.
    pub fn of(kernel: &Kernel, plan: &Plan) -> Result<Self> {
        let mut schedule = build::run(kernel, plan);
        passes::run(&mut schedule).map_err(|Refusal { value, diagnostic }| Diagnostic {
            location: value.map(|value| kernel[value].site),
            ..diagnostic
        })?;
        Ok(schedule)
    }

    pub fn ring_ids(&self) -> impl Iterator<Item = RingId> + use<> {
        (0..self.rings.len() as u32).map(RingId)
    }

    pub fn buffer_ids(&self) -> impl Iterator<Item = BufferId> + use<> {
        (0..self.buffers.len() as u32).map(BufferId)
    }

    pub fn add_buffer(&mut self, buffer: Buffer) -> BufferId {
        self.buffers.push(buffer);
        BufferId(self.buffers.len() as u32 - 1)
    }

    pub fn buffers_of(&self, ring: RingId) -> impl Iterator<Item = BufferId> {
        self.buffer_ids().filter(move |&buffer| self[buffer].ring == Some(ring))
    }

    /// The buffer of a ring that `load` is copied to.
    pub fn buffer_of(&self, load: Value) -> Option<BufferId> {
        self.buffer_with_lead(load, 0)
    }

    pub fn buffer_with_lead(&self, load: Value, lead: u32) -> Option<BufferId> {
        let is_copy = |buffer: &Buffer| {
            buffer.ring.is_some() && buffer.source.is_some_and(|source| (source.load, source.lead) == (load, lead))
        };
        self.buffer_ids().find(|&buffer| is_copy(&self[buffer]))
    }

    /// The ring from which `buffer` is preloaded.
    pub fn preloaded_from(&self, buffer: BufferId) -> RingId {
        let preloads = |ring: &RingId| self.body.iter().any(|op| op.any(&|op| *op == Op::Preload(*ring, buffer)));
        self.ring_ids().find(preloads).expect("registers that a fetch reads have been preloaded")
    }

    /// The copies that fill a slot of `ring`.
    pub fn sources(&self, ring: RingId) -> impl Iterator<Item = Source> {
        self.buffers_of(ring).filter_map(|buffer| self[buffer].source)
    }

    pub fn is_by_tma(&self, buffer: BufferId) -> bool {
        self[buffer].source.is_some_and(|source| source.engine == Engine::Tma)
    }

    /// Whether `role` copies into `ring` with `engine`.
    pub fn copies_with(&self, role: RoleId, ring: RingId, engine: Engine) -> bool {
        let may_use = |source: Source| source.engine == engine || source.is_tested && engine == Engine::Plain;
        self.sources(ring).any(|source| source.role == role && may_use(source))
    }

    /// Where the mbarriers end. The address of tensor memory is kept there.
    pub fn mbarriers_end(&self) -> u32 {
        let rings = self.ring_ids().filter(|&ring| self.signal(ring) == Signal::Mbarriers);
        rings.map(|ring| mbarrier_bytes(self[ring].slots)).chain(self.sums.iter().map(|_| mbarrier_bytes(1))).sum()
    }

    pub fn signal(&self, ring: RingId) -> Signal {
        let is_local = self.buffers_of(ring).all(|buffer| self[buffer].space == Space::Shared);
        let by_readers =
            self.sources(ring).all(|source| source.role == RoleId::COMPUTE && source.engine != Engine::Tma);
        if is_local && by_readers && self[ring].filled_by.is_none() { Signal::Barrier } else { Signal::Mbarriers }
    }
}

impl Buffer {
    /// `words` of each thread's registers; 0 where only the lowering can tell.
    pub fn registers(words: u32, label: impl Into<String>) -> Self {
        let extent = Extent { size: words, align: 1 };
        Self { space: Space::Registers, extent, ring: None, offset: None, source: None, label: label.into() }
    }
}
