//! The operations of the schedule IR.

use super::{BufferId, DotId, RingId, RoleId, Schedule, TensorOp, Token};
use crate::ir::Value;
use crate::thread::Section;

pub(crate) type Body = Vec<Op>;

/// The trip of a loop that a distance is counted from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    First,
    Current,
}

/// Some of the threads that have come this far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Threads {
    /// The one of this number.
    Numbered(u32),
    /// One of the role, always the same.
    Elected,
    /// Those of the block that has this rank in its cluster.
    OfRank(u32),
}

/// Where an operation has `reads`, those are the buffers that its operands are made from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    /// A store, a reduction or another operation of the tile IR, which `name` calls by its kind.
    Run {
        name: String,
        value: Value,
        reads: Vec<BufferId>,
    },
    /// Gives what a loop carries its first values.
    Carry {
        of: Value,
        reads: Vec<BufferId>,
    },
    /// `entry` runs once, before the first trip but after whatever has been hoisted out of `body`.
    For {
        of: Value,
        entry: Body,
        body: Body,
    },
    If {
        of: Value,
        reads: Vec<BufferId>,
        branches: [Body; 2],
    },
    /// Ends a loop's trip, or that side of a branch, with the values that it carries on.
    Yield {
        of: Value,
        side: usize,
        reads: Vec<BufferId>,
    },
    /// Moves the loads and divisions after the last loop of products to before it, while they fit the spare registers.
    HoistLoads,

    /// Each role runs its own body.
    Roles(Vec<Body>),
    Only(Threads, Body),

    /// The team whose turn it is runs the first body, and the other team the second.
    ByTurn([Body; 2]),
    NextTurn,
    /// Waits until the other team has given it the section.
    Take(Section),
    Give(Section),
    /// Goes on to the ring's next slot, as the other team reads this one.
    StepOver(RingId),

    /// One run of a ring's loop, with what goes before. What its trips have in common is hoisted to here.
    Using(RingId, Body),
    /// Runs as if the ring's loop were that many trips further, if it gets that far.
    Ahead {
        ring: RingId,
        trips: u32,
        from: Origin,
        body: Body,
    },
    /// Runs in the trips whose slots have been filled before.
    AfterFirstRound(RingId, Body),
    /// Says which slots are filled and read next: for a ring with mbarriers the first, and else the last and the first.
    Rewind(RingId),

    /// Waits until the next slot is empty, to copy into it. A numbered slot is known to be empty.
    Acquire(RingId, Option<u32>),
    /// Starts the copy of a buffer's source: into the acquired slot, or into registers.
    Copy(BufferId),
    /// Ends a copy through registers, in the acquired slot.
    Store {
        from: BufferId,
        to: BufferId,
    },
    /// The acquired slot is full once the copies so far have ended.
    Commit(RingId),
    /// Waits until the next slot is full.
    Wait(RingId),
    /// Loads from the slot that was waited for what the next trip's first fetches need.
    Preload(RingId, BufferId),
    /// From here on, the ring's buffers are those of the slot that was waited for.
    Open(RingId),
    Release(RingId),

    /// A whole dot. `slice_k` turns it into the operations below.
    Multiply(DotId),
    /// Takes the accumulator, and any operand that has to move between threads.
    Begin(DotId),
    /// The dot's operations from here on concern this part of it.
    Part(DotId, u32),
    /// Loads and decodes the operands of the step at column `k`, unless the loads are in `preloaded` already.
    Fetch {
        dot: DotId,
        k: u32,
        preloaded: Option<BufferId>,
    },
    /// Loads the scales of the run at this column.
    FetchScales(DotId, u32),
    /// Adds up the weights of the step at this column.
    SumWeights(DotId, u32),
    /// Issues the instructions of the step at this column.
    Mma(DotId, u32),
    /// Makes one group of the asynchronous MMAs since the last.
    CommitMmas(DotId, Token),
    /// Waits for that group, and all before it.
    WaitMmas(DotId, Token),
    /// Converts and scales the sums of a run, and adds them to the accumulator.
    Promote(DotId),
    /// The accumulator becomes the dot's value.
    End(DotId),
    /// Work on tensor memory. `hand_over` turns a dot on `tcgen05` into it.
    Tensor(TensorOp),

    /// How many arrivals fill a slot, and how many empty it.
    InitMbarriers {
        ring: RingId,
        full: u32,
        empty: u32,
    },
    /// Sets up the mbarriers of a sum across the cluster.
    InitSum(Value),
    PrefetchTensorMaps,
    /// Arrives at the acquired slot, which is full only after that many bytes from TMA.
    Expect(RingId, u32),
    /// For the threads of the role, or outside `Roles` for the whole block.
    Barrier,
    /// For all threads of the cluster. It publishes the set-up of mbarriers, and nothing else.
    ClusterBarrier,
    /// Waits until every slot has been released for the last time.
    Drain(RingId),
    SyncWarp,
    /// Orders ordinary accesses to shared memory with those of TMA and `wgmma`.
    ProxyFence,
    /// Waits for all of the thread's `cp.async`.
    DrainCopies,
    /// Waits until the previous kernel has ended.
    WaitForPrevious,
}

impl Op {
    /// The bodies inside it, in the order in which they run.
    pub fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::For { entry, body, .. } => vec![entry, body],
            Self::If { branches, .. } | Self::ByTurn(branches) => branches.iter().collect(),
            Self::Roles(bodies) => bodies.iter().collect(),
            Self::Only(_, body) | Self::Using(_, body) | Self::AfterFirstRound(_, body) => vec![body],
            Self::Ahead { body, .. } => vec![body],
            _ => vec![],
        }
    }

    pub fn bodies_mut(&mut self) -> Vec<&mut Body> {
        match self {
            Self::For { entry, body, .. } => vec![entry, body],
            Self::If { branches, .. } | Self::ByTurn(branches) => branches.iter_mut().collect(),
            Self::Roles(bodies) => bodies.iter_mut().collect(),
            Self::Only(_, body) | Self::Using(_, body) | Self::AfterFirstRound(_, body) => vec![body],
            Self::Ahead { body, .. } => vec![body],
            _ => vec![],
        }
    }

    /// Whether `test` holds for it, or for any operation inside it.
    pub fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.bodies().into_iter().flatten().any(|op| op.any(test))
    }
}

impl Schedule {
    /// The buffers of rings that `op` itself reads, or that must stay as they are until it has ended.
    pub fn reads(&self, op: &Op) -> Vec<BufferId> {
        match *op {
            Op::Run { ref reads, .. } | Op::Carry { ref reads, .. } => reads.clone(),
            Op::If { ref reads, .. } | Op::Yield { ref reads, .. } => reads.clone(),
            Op::Multiply(dot) => {
                let dot = &self[dot];
                [&dot.inputs, &dot.operands, &dot.scales, dot.direct.as_slice()].concat()
            }
            Op::Tensor(op) => self.tensor_reads(op),
            Op::Begin(dot) => self[dot].inputs.clone(),
            Op::Fetch { dot, .. } => self[dot].operands.clone(),
            Op::FetchScales(dot, _) => self[dot].scales.clone(),
            // A part's scales are loaded as they are used.
            Op::Promote(dot) if self[dot].parts.is_some() => self[dot].scales.clone(),
            Op::Mma(dot, _) | Op::WaitMmas(dot, _) => self[dot].direct.into_iter().collect(),
            _ => vec![],
        }
    }

    pub fn reads_ring(&self, op: &Op, ring: RingId) -> bool {
        self.reads(op).into_iter().any(|buffer| self[buffer].ring == Some(ring))
    }

    /// Runs `edit` on the body of each role, which is the whole body if the roles have not been told apart.
    pub fn edit_roles(&mut self, mut edit: impl FnMut(&mut Self, RoleId, &mut Body)) {
        let mut body = std::mem::take(&mut self.body);
        match body.last_mut() {
            Some(Op::Roles(bodies)) => (0..).map(RoleId).zip(bodies).for_each(|(role, body)| edit(self, role, body)),
            _ => edit(self, RoleId::COMPUTE, &mut body),
        }
        self.body = body;
    }
}

/// Runs `edit` on `body` and on every body inside it, the innermost first.
pub(super) fn edit_bodies(body: &mut Body, edit: &mut impl FnMut(&mut Body)) {
    body.iter_mut().flat_map(Op::bodies_mut).for_each(|inner| edit_bodies(inner, edit));
    edit(body);
}
