//! Turns scheduled tile IR into per-thread code.
//!
//! Pinned nodes are lowered in order. Each *pulls* its operands in the layout that it wants, which may cover only a
//! part of the tile; that is how K is sliced into instruction steps. Pulling a floating node makes just the elements
//! asked for. Pulling a value out of its home layout sends it through shared memory.

mod cast;
mod control;
mod decode;
mod dot;
mod elementwise;
mod exchange;
mod fields;
mod global;
mod launch;
mod pull;
mod reduce;
mod ring;
mod ring_async;
mod ring_barriers;
mod ring_producer;
mod shared;

use rustc_hash::FxHashMap;

use self::fields::Field;
use self::pull::Held;
use self::ring::RingState;
use crate::error::{Diagnostic, Result};
use crate::ir::{self, Binary, Compare, Kernel, RegionId, Value};
use crate::launch::{Launch, Parameter};
use crate::layout::{LANE_BITS, Layout};
use crate::passes::{PRODUCERS, Schedule};
use crate::thread::{Block, Builder, Op, Program, Reg, Statement, load_before_loop, sync};

/// The most registers that hold the epilogue's loads during the main loop.
const EARLY_LOAD_REGISTERS: u32 = 24;

struct Lowerer<'k> {
    kernel: &'k Kernel,
    schedule: &'k Schedule,
    b: Builder,
    /// The thread's number among those that run this code, and how many bits it has.
    thread: Reg,
    thread_bits: usize,
    /// What pinned nodes and loop parameters hold.
    bound: FxHashMap<Value, Held>,
    /// What has been pulled, per open scope.
    pulled: Vec<FxHashMap<Value, Vec<Held>>>,
    rings: Vec<RingState>,
    parameters: Vec<Parameter>,
    /// Shared memory is a stack: rings while their loops run, and scratch space on top.
    shared_in_use: u32,
    shared_peak: u32,
    /// Whether loads from a ring now belong to the first instruction step of an iteration.
    in_first_step: bool,
}

pub(crate) fn lower(kernel: &Kernel, schedule: &Schedule) -> Result<(Program, Launch)> {
    let mut b = Builder::new();
    let thread = b.pure(Op::ThreadId, &[]);
    let consumers = 32 * kernel.tiling.warps as u32;
    let mut lowerer = Lowerer {
        kernel,
        schedule,
        b,
        thread,
        thread_bits: consumers.ilog2() as usize,
        bound: FxHashMap::default(),
        pulled: vec![FxHashMap::default()],
        rings: Vec::new(),
        parameters: Vec::new(),
        shared_in_use: 0,
        shared_peak: 0,
        in_first_step: false,
    };
    lowerer.rings = schedule.rings.iter().map(|_| RingState::new(&mut lowerer.b)).collect();
    if schedule.is_specialised() {
        lowerer.specialised_kernel()?;
    } else {
        lowerer.region(Kernel::ROOT)?;
    }

    let dependent_launch = kernel.target.architecture().hopper;
    let barrier = lowerer.barrier();
    let Lowerer { b, parameters, shared_peak, .. } = lowerer;
    let mut program = b.finish();
    sync::place_barriers(&mut program.body, barrier);
    if dependent_launch && !schedule.is_specialised() {
        sync::place_dependency_wait(&mut program.body, true);
    }
    let [x, y, z] = [0, 1, 2].map(|axis| launch::formula(kernel, kernel.grid[axis]));
    let launch = Launch {
        entry: kernel.name.clone(),
        grid: [x?, y?, z?],
        threads: consumers + if schedule.is_specialised() { PRODUCERS } else { 0 },
        shared_bytes: shared_peak,
        words: kernel.words,
        parameters,
        dependent_launch,
    };
    Ok((program, launch))
}

impl Lowerer<'_> {
    fn region(&mut self, region: RegionId) -> Result<()> {
        let kernel = self.kernel;
        for &value in &kernel[region].body {
            self.b.origin = value.0;
            match kernel[value].op {
                ir::Op::LoadPinned(access) => self.load_pinned(value, &access)?,
                ir::Op::Store(access, tile) => self.store(value, &access, tile)?,
                ir::Op::AtomicAdd(access, tile) => self.atomic_add(value, &access, tile)?,
                ir::Op::Arrive(access, blocks) => self.arrive(value, &access, blocks)?,
                ir::Op::Reduce(op, tile) => self.reduce(value, op, tile)?,
                ir::Op::Scan(axis, tile) => self.scan(value, axis, tile)?,
                ir::Op::Dot(dot) => self.dot(value, &dot)?,
                ir::Op::For { .. } => self.for_loop(value)?,
                ir::Op::If(condition, branches) => self.branch(value, condition, branches)?,
                ir::Op::RingFill(ring, _) => self.ring_fill(ring)?,
                ir::Op::RingWait(ring) => self.ring_wait(ring),
                ir::Op::RingRelease(wait) => self.ring_release(wait)?,
                _ => return Err(kernel.error(value, format!("internal compiler error: {value} is pinned"))),
            }
        }
        // Inside another ring's loop, statements keep their places, by which its slot is released.
        let has_ring = self.schedule.rings.iter().any(|ring| kernel[ring.owner].region == region);
        if has_ring && self.b.hoist_to.is_none() {
            let registers = self.schedule.registers;
            let spare = registers.consumer.saturating_sub(registers.with_margin()).min(EARLY_LOAD_REGISTERS);
            load_before_loop(self.b.block(self.b.depth()), spare);
        }
        Ok(())
    }

    /// The barrier for all threads that compute.
    fn barrier(&self) -> Op {
        Op::Barrier(self.schedule.is_specialised().then_some(32 * self.kernel.tiling.warps as u32))
    }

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
        self.b.with(Binary::And, self.thread, (1 << LANE_BITS) - 1)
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
