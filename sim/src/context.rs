//! What all blocks of a launch share.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::launch::Placement;
use crate::memory::{Launches, Memory};
use crate::order::Released;
use crate::program::{Program, SHARED_START};
use crate::shape::Shape;
use crate::{Gpu, Launch, Site, Thread};

pub struct Context<'a> {
    pub gpu: Gpu,
    pub program: &'a Program,
    pub launch: &'a Launch,
    pub placement: Placement,
    pub shape: Shape,
    pub params: &'a [u8],
    pub memory: &'a Memory,
    pub launches: Launches,
    pub launch_registers: Option<u32>,
    /// The clusters that have started, or have been cancelled.
    pub started: Mutex<u32>,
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
        placement: Placement,
        params: &'a [u8],
        memory: &'a Memory,
        launches: Launches,
    ) -> Self {
        let shared_bytes = program.dynamic_shared_start - SHARED_START + launch.dynamic_shared_bytes;
        let cluster = placement.cluster.unwrap_or([1; 3]);
        Context {
            gpu,
            program,
            launch,
            placement,
            shape: Shape::new(cluster, launch.block.iter().product(), shared_bytes as usize),
            params,
            memory,
            launches,
            launch_registers: program.launch_registers(),
            started: Mutex::default(),
            shadowed_pages: Mutex::default(),
            released: Mutex::default(),
        }
    }

    /// Clusters along x, y and z.
    pub fn clusters(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.launch.grid[axis] / self.shape.cluster[axis])
    }

    /// `%ctaid` of a cluster's block.
    pub fn block_id(&self, cluster: u32, rank: usize) -> [u32; 3] {
        let outer = coordinates(cluster, self.clusters());
        let inner = coordinates(rank as u32, self.shape.cluster);
        std::array::from_fn(|axis| outer[axis] * self.shape.cluster[axis] + inner[axis])
    }

    /// `thread` counts through the cluster.
    pub fn thread(&self, cluster: u32, thread: u32) -> Thread {
        let per_block = 32 * self.shape.warps_per_block as u32;
        Thread { block: self.block_id(cluster, (thread / per_block) as usize), thread: thread % per_block }
    }

    pub fn site(&self, pc: u32, cluster: u32, thread: u32) -> Site {
        Site { line: self.program.code[pc as usize].line, thread: Some(self.thread(cluster, thread)) }
    }
}

pub fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / x / y]
}
