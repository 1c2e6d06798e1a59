//! Runs a decoded kernel. [`grid`] schedules blocks on host threads, [`block`] schedules a block's warps, [`warp`] its
//! diverged lanes; each other file adds one family of instructions to [`block::Block`].

mod access;
mod atomic;
mod barrier;
mod block;
mod bulk;
mod collective;
mod counters;
mod cp_async;
mod grid;
mod mbarrier;
mod mma;
mod product;
mod registers;
mod transfer;
mod warp;
mod warpgroup;
mod wgmma;

use std::sync::Mutex;

use rustc_hash::FxHashMap;

pub use grid::run_grid;

use crate::check::Released;
use crate::lanes::first;
use crate::memory::{Launches, Memory};
use crate::program::Program;
use crate::{Error, Gpu, Launch, Site, Thread};

/// Boxed, because every instruction returns one.
type Step<T = ()> = Result<T, Box<Error>>;

/// Some lanes of a warp, at an instruction.
#[derive(Clone, Copy, Default)]
pub struct At {
    pub warp: usize,
    pub pc: u32,
    pub lanes: u32,
}

impl At {
    pub fn only(self, lanes: u32) -> At {
        At { lanes, ..self }
    }

    pub fn lane(self, lane: usize) -> At {
        self.only(1 << lane)
    }

    /// The first of its threads.
    pub fn thread(self) -> u32 {
        (32 * self.warp + first(self.lanes)) as u32
    }
}

/// What all blocks of a launch share.
pub struct Context<'a> {
    pub gpu: Gpu,
    pub program: &'a Program,
    pub launch: &'a Launch,
    pub params: &'a [u8],
    pub memory: &'a Memory,
    pub launches: Launches,
    pub launch_registers: Option<u32>,
    /// An address in each page that was given a shadow.
    pub shadowed_pages: Mutex<Vec<u64>>,
    /// By global address. Holding this lock is also what makes an atomic indivisible.
    released: Mutex<FxHashMap<u64, Released>>,
}

impl<'a> Context<'a> {
    pub fn new(
        gpu: Gpu,
        program: &'a Program,
        launch: &'a Launch,
        params: &'a [u8],
        memory: &'a Memory,
        launches: Launches,
    ) -> Self {
        Context {
            gpu,
            program,
            launch,
            params,
            memory,
            launches,
            launch_registers: program.launch_registers(),
            shadowed_pages: Mutex::default(),
            released: Mutex::default(),
        }
    }

    fn thread(&self, block: u32, thread: u32) -> Thread {
        Thread { block: coordinates(block, self.launch.grid), thread }
    }

    pub fn site(&self, pc: u32, block: u32, thread: u32) -> Site {
        Site { line: self.program.code[pc as usize].line, thread: Some(self.thread(block, thread)) }
    }
}

fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}

/// The `index`th of a permutation of `0..count` that `seed` chooses. Seed 0 gives the identity.
fn shuffled(index: u32, count: u32, seed: u64) -> u32 {
    // Multiplying by a prime above `count` permutes the residues.
    const PRIMES: [u64; 4] = [4_294_967_311, 6_000_000_001, 8_589_934_609, 10_000_000_019];
    if seed == 0 {
        return index;
    }
    let (mixed, count) = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24, u64::from(count));
    let position = (u64::from(index) * (PRIMES[mixed as usize % 4] % count) + mixed / 8 % count) % count;
    (if mixed & 4 == 0 { position } else { count - 1 - position }) as u32
}
