//! Turns a schedule into per-thread code, one operation after the other. It decides no order.
//!
//! Each operation *pulls* its operands in the layout that it wants, which may cover only a part of the tile; that is how
//! an instruction step gets its slice of K. Pulling a floating node makes just the elements asked for. Pulling a value
//! out of its home layout sends it through shared memory.

mod cast;
mod cluster;
mod cluster_sum;
mod codebook;
mod control;
mod copy;
mod debugging;
mod decode;
mod elementwise;
mod exchange;
mod fields;
mod folded;
mod global;
mod launch;
mod mbarriers;
mod mma;
mod packed_words;
mod permute;
mod pull;
mod reduce;
mod ring;
mod roles;
mod shared;
mod spans;
mod teams;
mod tensor;
mod tma_store;
mod transposing;
mod trips;
mod vectors;
mod walk;

use std::rc::Rc;

use rustc_hash::FxHashMap;

use self::control::Carried;
use self::copy::InRegisters;
use self::fields::Field;
use self::mma::Multiplying;
use self::pull::Held;
use self::ring::RingState;
use crate::error::{Diagnostic, Result};
use crate::ir::{Binary, Compare, Kernel, Value};
use crate::launch::{Launch, Parameter};
use crate::layout::{LANES, Layout};
use crate::plan::Plan;
use crate::schedule::{BufferId, DotId, RoleId, Schedule};
use crate::thread::{Block, Builder, Op, Program, Reg, Statement, Variable, sync};

struct Lowerer<'k> {
    kernel: &'k Kernel,
    plan: &'k Plan,
    schedule: &'k Schedule,
    b: Builder,
    /// The role whose code this is; none before the roles part, or if there is only one.
    role: Option<RoleId>,
    /// The thread's number. Roles start on a multiple of their size, so its low bits count within the role.
    thread: Reg,
    /// What pinned nodes and loop parameters hold.
    bound: FxHashMap<Value, Held>,
    /// What has been pulled, per open scope.
    pulled: Vec<FxHashMap<Value, Vec<Held>>>,
    /// The variables of each loop and branch.
    carried: FxHashMap<Value, Rc<[Carried<'k>]>>,
    rings: Vec<RingState>,
    in_registers: FxHashMap<BufferId, InRegisters>,
    dots: FxHashMap<DotId, Multiplying>,
    /// The copy whose position is being computed.
    copying: Option<BufferId>,
    /// Whether that is for a later trip of its loop than the one that is running, and not for one of the first.
    is_in_trip: bool,
    /// The parity of the next round of each sum across the cluster.
    sum_rounds: Vec<Variable>,
    /// Whether it is the turn of the thread's team, if there are teams.
    turn: Option<Variable>,
    parameters: Vec<Parameter>,
    /// The address of the block's tensor memory, once this role has read it.
    tensor_base: Option<Reg>,
    /// Where scratch space starts, above the rings that are in use, and the most that anything has reached.
    scratch_start: u32,
    shared_peak: u32,
}

pub(crate) fn lower(kernel: &Kernel, plan: &Plan, schedule: &Schedule) -> Result<(Program, Launch)> {
    let mut b = Builder::new();
    let mut lowerer = Lowerer {
        kernel,
        plan,
        schedule,
        role: None,
        thread: b.pure(Op::ThreadId, &[]),
        bound: FxHashMap::default(),
        pulled: vec![FxHashMap::default()],
        carried: FxHashMap::default(),
        rings: schedule.ring_ids().map(|ring| RingState::new(&mut b, schedule.signal(ring))).collect(),
        in_registers: FxHashMap::default(),
        dots: FxHashMap::default(),
        sum_rounds: schedule.sums.iter().map(|_| cluster_sum::first_round(&mut b)).collect(),
        copying: None,
        is_in_trip: false,
        turn: None,
        parameters: Vec::new(),
        tensor_base: None,
        scratch_start: 0,
        shared_peak: 0,
        b,
    };
    lowerer.body(&schedule.body)?;

    let barrier = lowerer.barrier_of(RoleId::COMPUTE);
    let shared_bytes = lowerer.shared_peak.max(lowerer.least_shared_bytes());
    let Lowerer { b, parameters, .. } = lowerer;
    let mut program = b.finish();
    crate::thread::await_stores(&mut program.body);
    sync::place_barriers(&mut program.body, barrier);
    if schedule.starts_early && schedule.roles.len() == 1 {
        sync::place_dependency_wait(&mut program.body, true);
    }
    let [x, y, z] = [0, 1, 2].map(|axis| launch::formula(kernel, kernel.grid[axis]));
    let launch = Launch {
        entry: kernel.name.clone(),
        grid: [x?, y?, z?],
        threads: schedule.roles.iter().map(|role| role.threads()).sum(),
        shared_bytes,
        words: kernel.words,
        parameters,
        dependent_launch: schedule.starts_early,
        cluster: (kernel.tiling.cluster_size() > 1).then(|| kernel.tiling.cluster.map(|side| side as u32)),
    };
    Ok((program, launch))
}

impl Lowerer<'_> {
    fn scope(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<Block> {
        self.b.open();
        self.pulled.push(FxHashMap::default());
        body(self)?;
        self.pulled.pop();
        Ok(self.b.close())
    }

    fn only_if(&mut self, condition: Reg, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let block = self.scope(body)?;
        self.b.push(Statement::If(condition, [block, Vec::new()]));
        Ok(())
    }

    /// Whether this thread is the first of those whose numbers differ only in `bits`.
    fn is_first_along(&mut self, bits: u32) -> Reg {
        let masked = self.b.with(Binary::And, self.thread, bits);
        self.b.compare_with(Compare::Eq, masked, 0)
    }

    fn lane(&mut self) -> Reg {
        self.b.with(Binary::And, self.thread, LANES - 1)
    }

    /// The sum of the `bases` whose bit is set in the thread's number.
    fn thread_sum(&mut self, bases: &[u32]) -> Reg {
        let (mut sum, mut bit) = (self.b.constant(0), 0);
        for run in bases.chunk_by(|&a, &b| b == a.wrapping_mul(2)) {
            if run[0] != 0 {
                let shifted = self.b.shift(self.thread, -bit);
                let digit = self.b.with(Binary::And, shifted, (1 << run.len()) - 1);
                let term = self.b.with(Binary::Mul, digit, run[0]);
                sum = self.b.integer(Binary::Add, sum, term);
            }
            bit += run.len() as i32;
        }
        sum
    }

    /// What this thread adds to the coordinates of its registers along `axis`.
    fn thread_offset(&mut self, layout: &Layout, axis: usize) -> Reg {
        self.thread_sum(&layout.threads.iter().map(|basis| basis[axis]).collect::<Vec<_>>())
    }

    fn parameter_index(&mut self, parameter: Parameter) -> u32 {
        let known = self.parameters.iter().position(|known| *known == parameter);
        known.unwrap_or_else(|| {
            self.parameters.push(parameter);
            self.parameters.len() - 1
        }) as u32
    }

    fn parameter(&mut self, parameter: Parameter) -> Reg {
        let index = self.parameter_index(parameter);
        self.b.pure(Op::Parameter(index), &[])
    }

    /// An error at the operation being lowered.
    fn error(&self, message: impl Into<String>) -> Diagnostic {
        self.kernel.error(Value(self.b.origin), message)
    }
}
