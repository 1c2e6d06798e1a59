//! What all blocks of a launch share.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::memory::{Launches, Memory};
use crate::order::Released;
use crate::program::Program;
use crate::{Gpu, Launch, Site, Thread};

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
    pub released: Mutex<FxHashMap<u64, Released>>,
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

    pub fn thread(&self, block: u32, thread: u32) -> Thread {
        Thread { block: coordinates(block, self.launch.grid), thread }
    }

    pub fn site(&self, pc: u32, block: u32, thread: u32) -> Site {
        Site { line: self.program.code[pc as usize].line, thread: Some(self.thread(block, thread)) }
    }
}

pub fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}
