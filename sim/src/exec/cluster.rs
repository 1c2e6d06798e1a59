//! One cluster of blocks: its state, the turns that its warps take, and the dispatch of an instruction to its family.

use rustc_hash::FxHashMap;

use super::counters::Counters;
use super::operands::Operands;
use super::registers::Registers;
use super::state::barriers::{Barriers, MbarrierState};
use super::state::tensor_memory::TensorMemory;
use super::state::warp::{Flow, Warp};
use super::state::warpgroups::Warpgroups;
use super::tcgen05::Slab;
use super::{Step, shuffled};
use crate::bytes::Bytes;
use crate::check::{Checker, SharedShadow};
use crate::context::{Context, coordinates};
use crate::lanes::{ALL, At, Lanes, groups, tabulate, truth};
use crate::order::{Fence, Released};
use crate::program::{Instr, Op, Predicate, Preset, Queue, RANK_SHIFT, Slot};
use crate::{Error, FaultKind, HazardKind};

/// How often in a row waits on mbarriers may time out, with nothing changing, before that is a deadlock.
const TIMEOUTS: u32 = 1024;
/// A warp that runs this many instructions in one turn is working, not spinning.
const BUSY_TURN: u64 = 200;

pub enum Status {
    Finished,
    /// It spins on memory that only another cluster can change.
    Stalled,
}

pub struct Cluster<'a> {
    pub cx: &'a Context<'a>,
    pub index: u32,
    /// Those of all its blocks, as [`Shape`](crate::shape::Shape) numbers them. So is the shared memory.
    pub warps: Vec<Warp>,
    pub shared: Bytes,
    /// One for each thread, if the kernel has any.
    pub local: Vec<Bytes>,
    pub barriers: Barriers,
    pub mbarriers: Vec<MbarrierState>,
    pub warpgroups: Warpgroups,
    /// By shared address.
    pub released: FxHashMap<u64, Released>,
    /// By rank.
    pub tensor_memory: Vec<TensorMemory>,
    /// Room for the operands of a product.
    pub operands: Box<Operands>,
    pub slabs: Vec<Slab>,
    pub check: Checker<'a>,
    pub counters: Option<Counters>,
    pub printed: String,
    pub executed: u64,
    /// Counts the events that could end some thread's spinning.
    pub progress: u64,
    /// Where a thread, in this round, read what it read there last time.
    pub spinning: Option<At>,
    /// Whether a thread ran `griddepcontrol.wait`, and whether one signalled with no wait before.
    pub waited: bool,
    pub signalled_early: bool,
}

impl<'a> Cluster<'a> {
    pub fn new(cx: &'a Context<'a>, index: u32, shadow: SharedShadow) -> Self {
        let (program, threads) = (cx.program, cx.launch.block.iter().product::<u32>());
        let warp = |warp: usize| {
            let live = threads.saturating_sub(32 * (warp % cx.shape.warps_per_block) as u32).min(32);
            if live == 0 {
                return Warp::default();
            }
            let mut registers = Registers::new(program.slots);
            for &(slot, preset) in &program.presets {
                registers.set(slot, &preset_value(cx, index, warp, preset), ALL);
            }
            Warp::new(registers, ALL >> (32 - live))
        };
        let warps: Vec<_> = (0..cx.shape.warps()).map(warp).collect();
        let with_local = if program.local_bytes == 0 { 0 } else { 32 * warps.len() };
        Cluster {
            cx,
            index,
            shared: Bytes::uninitialized(cx.shape.all_shared_bytes()),
            local: (0..with_local).map(|_| Bytes::uninitialized(program.local_bytes as usize)).collect(),
            barriers: Barriers::new(cx.shape.blocks),
            mbarriers: Vec::new(),
            warpgroups: Warpgroups::new(cx.shape, cx.launch_registers),
            released: FxHashMap::default(),
            tensor_memory: (0..cx.shape.blocks).map(|_| TensorMemory::default()).collect(),
            operands: Box::default(),
            slabs: Vec::new(),
            check: Checker::new(cx, index, shadow),
            counters: cx.launch.profile.then(|| Counters::new(program.code.len())),
            warps,
            printed: String::new(),
            executed: 0,
            progress: 0,
            spinning: None,
            waited: false,
            signalled_early: false,
        }
    }

    /// Gives each warp a turn, round after round, until all have exited or none gets anywhere.
    pub fn run(&mut self) -> Step<Status> {
        let (count, mut timeouts) = (self.warps.len() as u32, 0);
        loop {
            let (executed, progress) = (self.executed, self.progress);
            let seed = if self.cx.launch.seed == 0 {
                0
            } else {
                self.cx.launch.seed ^ executed << 20 ^ u64::from(self.index) << 8
            };
            self.spinning = None;
            for turn in 0..count {
                let start = self.executed;
                self.run_warp(shuffled(turn, count, seed) as usize)?;
                self.progress += u64::from(self.executed - start >= BUSY_TURN);
            }
            if self.warps.iter().all(|warp| warp.live == 0) {
                self.finish_bulk_copies();
                self.check_warpgroups_finished();
                self.check_tensor_memory_freed();
                self.check.check_exits();
                return Ok(Status::Finished);
            } else if self.progress != progress {
                timeouts = 0;
            } else if self.spinning.is_some() {
                return Ok(Status::Stalled);
            } else if self.executed == executed {
                timeouts += 1;
                if timeouts > TIMEOUTS {
                    return Err(self.deadlock());
                }
                self.warps.iter_mut().for_each(|warp| warp.times_out = true);
            }
        }
    }

    /// The fault of a cluster in which nothing can advance, with where each warp is.
    pub fn deadlock(&self) -> Box<Error> {
        let places: Vec<At> = self.warps.iter().enumerate().flat_map(|(index, warp)| warp.places(index)).collect();
        let mut message = String::from("deadlock: no thread can advance");
        let shape = self.cx.shape;
        for run in places.chunk_by(|a, b| a.pc == b.pc && shape.rank(a.warp) == shape.rank(b.warp)) {
            let instr = self.instr(run[0].pc);
            let [from, to] = [run[0], run[run.len() - 1]].map(|at| at.warp % shape.warps_per_block);
            let of = if shape.blocks == 1 { String::new() } else { format!(" of rank {}", shape.rank(run[0].warp)) };
            let who = if from == to { format!("warp {from}{of} is") } else { format!("warps {from} to {to}{of} are") };
            message += &format!("; {who} at `{}` on line {}{}", instr.mnemonic, instr.line, self.describe_wait(run[0]));
        }
        let polling = places.iter().copied().find(|at| matches!(self.instr(at.pc).op, Op::Mbarrier(..)));
        self.fault(
            self.spinning.or(polling).or(places.first().copied()).unwrap_or_default(),
            FaultKind::Deadlock,
            message,
        )
    }

    #[cold]
    pub fn fault(&self, at: At, kind: FaultKind, message: String) -> Box<Error> {
        let (line, thread) = (self.instr(at.pc).line, self.cx.thread(self.index, at.thread()));
        Box::new(Error::Fault { kind, line, thread, message, hazards: Vec::new(), printed: String::new() })
    }

    pub fn illegal<T>(&self, at: At, message: String) -> Step<T> {
        Err(self.fault(at, FaultKind::IllegalOperand, message))
    }

    pub fn instr(&self, pc: u32) -> &'a Instr {
        &self.cx.program.code[pc as usize]
    }

    /// An operand that steers the instruction, and so must be initialised.
    pub fn control(&mut self, at: At, slot: Slot) -> Lanes {
        let registers = &self.warps[at.warp].registers;
        let undefined = registers.undefined(slot) & at.lanes;
        if undefined != 0 {
            let detail = "an address, a predicate or another controlling operand is uninitialised";
            self.check.report(HazardKind::UninitializedControl, at.only(undefined), None, detail);
        }
        *registers.get(slot)
    }

    /// The lanes of `at` in which a controlling predicate holds.
    pub fn condition(&mut self, at: At, predicate: Predicate) -> u32 {
        self.control(at, predicate.slot);
        self.warps[at.warp].registers.truth(predicate) & at.lanes
    }

    /// Runs an instruction in the lanes of `at`, which have passed its guard and have met as it needs.
    pub fn execute(&mut self, at: At, instr: &'a Instr) -> Step<Flow> {
        match &instr.op {
            Op::Nothing => {}
            Op::Alu(alu) => self.warps[at.warp].registers.run(alu, at.lanes),
            Op::Sequence(steps) => steps.iter().for_each(|alu| self.warps[at.warp].registers.run(alu, at.lanes)),
            Op::Clock(result) => self.warps[at.warp].registers.set_wide(*result, &[self.executed; 32], at.lanes),
            Op::Branch(target) => return Ok(Flow::Jump(*target)),
            Op::BranchIndexed(index, targets) => return self.branch_indexed(at, *index, targets),
            Op::Exit => return Ok(Flow::Exit),
            Op::Trap => return Err(self.fault(at, FaultKind::Trap, "the kernel trapped".into())),
            &Op::Print { format, values } => self.print(at, format, values)?,
            &Op::Fail { message, file, line } => self.fail(at, message, file, line)?,
            Op::Load(load) => return self.load(at, load),
            Op::Store(store) => self.store(at, store)?,
            Op::Atomic(atomic) => return self.atomic(at, atomic),
            Op::LoadMatrix(matrices) => self.load_matrices(at, matrices)?,
            Op::StoreMatrix(matrices) => self.store_matrices(at, matrices)?,
            Op::Collective(collective) => self.collective(at, collective),
            Op::WarpSync(members) => {
                let members = self.control(at, *members);
                groups(at.lanes, |lane| members[lane])
                    .for_each(|(_, lanes)| self.check.order.sync_lanes(at.only(lanes)));
            }
            Op::Barrier(barrier) => self.barrier(at, barrier)?,
            Op::ClusterArrive { release } => self.cluster_arrive(at, *release),
            Op::ClusterWait => return Ok(self.cluster_wait(at)),
            Op::Fence(ordering) => self.check.order.fence(at, *ordering),
            Op::MbarrierInitFence => self.check.order.mark_fence(at, Fence::Block),
            Op::ProxyFence { shared, global } => {
                let fences = [shared.then_some(Fence::SharedProxy), global.then_some(Fence::GlobalProxy)];
                fences.into_iter().flatten().for_each(|fence| self.check.order.mark_fence(at, fence));
            }
            Op::Mbarrier(address, action) => return self.mbarrier(at, address, action),
            Op::CpAsync(copy) => self.cp_async(at, copy)?,
            Op::Bulk(bulk) => self.bulk_copy(at, bulk)?,
            Op::StoreAsync(store) => self.store_async(at, store)?,
            Op::CopyTensorMap { to, from } => self.copy_tensor_map(at, to, from)?,
            Op::Commit(queue) => self.commit(at, *queue),
            Op::Wait(queue, pending) => self.wait(at, *queue, *pending),
            Op::CpAsyncWaitAll => {
                self.commit(at, Queue::CpAsync);
                self.wait(at, Queue::CpAsync, 0);
            }
            Op::Mma(mma) => self.mma(at, mma)?,
            Op::Wgmma(wgmma) => self.wgmma(at, wgmma)?,
            Op::WgmmaFence => self.warps[at.warp].watch.fence(),
            Op::Tcgen05(op) => return self.tcgen05(at, op),
            Op::TryCancel { response, mbarrier, multicast } => self.try_cancel(at, response, mbarrier, *multicast)?,
            Op::Zero(address, size) => self.zero(at, address, *size)?,
            Op::SetMaxRegisters { count, increase } => return Ok(self.set_max_registers(at, *count, *increase)),
            Op::GridWait => {
                self.waited = true;
                self.check.order.update(at, |clock| clock.local.waited = true);
            }
            Op::GridSignal => self.signalled_early |= self.check.order.clocks(at).any(|clock| !clock.local.waited),
        }
        Ok(Flow::Next)
    }

    fn branch_indexed(&mut self, at: At, index: Slot, targets: &[u32]) -> Step<Flow> {
        let indices = self.control(at, index);
        for (index, lanes) in groups(at.lanes, |lane| indices[lane]) {
            let Some(&target) = targets.get(index as usize) else {
                return self.illegal(at.only(lanes), format!("index {index} into {} branch targets", targets.len()));
            };
            self.warps[at.warp].resume(target, lanes);
        }
        Ok(Flow::Scattered)
    }
}

fn preset_value(cx: &Context, cluster: u32, warp: usize, preset: Preset) -> Lanes {
    let (launch, shape) = (cx.launch, cx.shape);
    let rank = shape.rank(warp) as u32;
    let warp = (warp % shape.warps_per_block) as u32;
    let uniform = match preset {
        Preset::ThreadId(axis) => return tabulate(|lane| coordinates(32 * warp + lane as u32, launch.block)[axis]),
        Preset::Lane => return tabulate(|lane| lane as u32),
        Preset::LaneMask(parts) => {
            let masks = |lane: usize| [(1 << lane) - 1, 1 << lane, ALL << lane << 1];
            return tabulate(|lane| (0..3).filter(|&part| parts[part]).map(|part| masks(lane)[part]).sum());
        }
        Preset::Constant(value) => value,
        Preset::BlockSize(axis) => launch.block[axis],
        Preset::BlockId(axis) => cx.block_id(cluster, rank as usize)[axis],
        Preset::ClusterId(axis) => coordinates(cluster, cx.clusters())[axis],
        Preset::ClusterCount(axis) => cx.clusters()[axis],
        Preset::ClusterSize(axis) => shape.cluster[axis],
        Preset::BlockInCluster(axis) => coordinates(rank, shape.cluster)[axis],
        Preset::Rank => rank,
        Preset::RankCount => shape.blocks as u32,
        Preset::IsExplicitCluster => truth(cx.placement.cluster.is_some()),
        Preset::SharedAddress(address) => address.wrapping_add(rank << RANK_SHIFT),
        Preset::GridSize(axis) => launch.grid[axis],
        Preset::Warp => warp,
        Preset::Sm => (cluster * shape.blocks as u32 + rank) % cx.gpu.sm_count,
        Preset::SmCount => cx.gpu.sm_count,
        Preset::DynamicSharedBytes => launch.dynamic_shared_bytes,
        Preset::TotalSharedBytes => cx.program.static_shared_bytes + launch.dynamic_shared_bytes,
    };
    [uniform; 32]
}
