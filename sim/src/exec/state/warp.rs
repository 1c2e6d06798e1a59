//! A warp, and the paths that its lanes are on.

use rustc_hash::FxHashMap;

use super::barriers::ClusterStage;
use super::copies::{BulkStore, Groups, PendingCopy};
use super::warpgroups::RegisterWatch;
use crate::exec::registers::Registers;
use crate::lanes::At;
use crate::program::Instr;

/// Where the lanes that ran an instruction go.
pub enum Flow {
    Next,
    Jump(u32),
    /// They have been sent on their ways.
    Scattered,
    Exit,
    /// To the next instruction, once others have had a turn.
    Yield,
    /// These lanes try again next turn, and the rest go on.
    Retry(u32),
    /// They wait here for more lanes.
    Gather,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Ready,
    /// Ready in the warp's next turn.
    Polling,
    Gathering,
}

#[derive(Clone, Copy)]
pub struct Path {
    pub pc: u32,
    pub lanes: u32,
    pub state: State,
}

#[derive(Default)]
pub struct Warp {
    pub registers: Registers,
    /// The lanes that exist and have not exited.
    pub live: u32,
    pub paths: Vec<Path>,
    /// The barrier instruction at which the whole warp waits.
    pub barrier: Option<u32>,
    pub cluster_barrier: ClusterStage,
    /// The lanes that have written memory since the warp was last at a barrier.
    pub wrote: u32,
    /// Whether its next failing wait on an mbarrier returns false instead of blocking.
    pub times_out: bool,
    /// For each strong read and set of lanes, a hash of what it read last.
    pub polls: FxHashMap<(u32, u32), u64>,
    /// Indexed by [`Queue`](crate::program::Queue).
    pub groups: [Groups; 4],
    pub copies: Vec<PendingCopy>,
    pub bulk_stores: Vec<BulkStore>,
    /// The time of each `wgmma` that it has issued.
    pub products: Vec<u32>,
    pub watch: RegisterWatch,
}

impl Warp {
    pub fn new(registers: Registers, live: u32) -> Warp {
        let mut warp = Warp { registers, live, ..Warp::default() };
        warp.resume(0, live);
        warp
    }

    pub fn resume(&mut self, pc: u32, lanes: u32) {
        self.park(pc, lanes, State::Ready);
    }

    pub fn park(&mut self, pc: u32, lanes: u32, state: State) {
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            _ if lanes == 0 => {}
            Some(path) => *path = Path { pc, lanes: path.lanes | lanes, state: path.state.min(state) },
            None => self.paths.push(Path { pc, lanes, state }),
        }
    }

    pub fn wake(&mut self, state: State) {
        self.paths.iter_mut().filter(|path| path.state == state).for_each(|path| path.state = State::Ready);
    }

    pub fn take(&mut self, state: State, code: &[Instr]) -> Option<Path> {
        let candidates = (0..self.paths.len()).filter(|&index| self.paths[index].state == state);
        let index = candidates.min_by_key(|&index| code[self.paths[index].pc as usize].rank)?;
        Some(self.paths.swap_remove(index))
    }

    /// Moves the gathering paths among `lanes` past their instructions.
    pub fn step_over(&mut self, lanes: u32) {
        for path in std::mem::take(&mut self.paths) {
            match path.lanes & lanes {
                0 => self.park(path.pc, path.lanes, path.state),
                _ => self.resume(path.pc + 1, path.lanes),
            }
        }
    }

    /// Where its lanes are.
    pub fn places(&self, warp: usize) -> impl Iterator<Item = At> {
        self.paths.iter().map(move |path| At { warp, pc: self.barrier.unwrap_or(path.pc), lanes: path.lanes })
    }
}
