//! Runs the blocks of a launch on host threads. A block that waits for another is parked and keeps its place on the GPU,
//! so that a grid which needs more resident blocks than the GPU holds is reported as a deadlock.

use std::sync::Mutex;

use super::block::{Block, Status};
use super::counters::Counters;
use super::shuffled;
use crate::check::{Findings, SharedShadow};
use crate::context::Context;
use crate::memory::lock;
use crate::{Error, Report, Result};

/// Parked blocks are deadlocked after this many turns, over all of them, in which nothing changed.
const IDLE_TURNS: usize = 1 << 15;
/// However many they are, each gets this many.
const IDLE_TURNS_EACH: usize = 32;

pub struct Outcome {
    pub report: Report,
    /// Whether the next kernel cannot start before the one before this has finished.
    pub waited_before_signal: bool,
}

#[derive(Default)]
struct Grid<'a> {
    started: u32,
    resident: u32,
    parked: Vec<Block<'a>>,
    /// That of the lowest block, with its index.
    fault: Option<(u32, Box<Error>)>,
    findings: Findings,
    counters: Counters,
    waited_before_signal: bool,
}

pub fn run_grid<'a>(cx: &'a Context<'a>, max_resident: u32) -> Result<Outcome> {
    let blocks: u32 = cx.launch.grid.iter().product();
    let shared = Mutex::new(Grid::default());
    let next_block = || {
        let mut grid = lock(&shared);
        (grid.fault.is_none() && grid.started < blocks && grid.resident < max_resident).then(|| {
            grid.resident += 1;
            grid.started += 1;
            shuffled(grid.started - 1, blocks, cx.launch.seed)
        })
    };
    let work = || {
        let mut shadow = SharedShadow::default();
        while let Some(index) = next_block() {
            let mut block = Block::new(cx, index, shadow);
            let status = block.run();
            // A finished block is dropped outside the lock.
            let finished = lock(&shared).settle(block, status);
            shadow = finished.map(|block| block.check.shared).unwrap_or_default();
        }
    };
    let helpers = if blocks == 1 { 0 } else { host_threads().min(blocks as usize) - 1 };
    loop {
        std::thread::scope(|scope| {
            (0..helpers).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        let mut grid = lock(&shared);
        grid.resume_parked();
        if grid.fault.is_some() || (grid.resident == 0 && grid.started == blocks) {
            return std::mem::take(&mut *grid).finish(cx);
        }
    }
}

fn host_threads() -> usize {
    static COUNT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

impl<'a> Grid<'a> {
    /// Parks a stalled block, or takes the results of one that is over and hands it back.
    fn settle(&mut self, mut block: Block<'a>, status: super::Step<Status>) -> Option<Block<'a>> {
        match status {
            Ok(Status::Stalled) => {
                self.parked.push(block);
                return None;
            }
            Ok(Status::Finished) => self.waited_before_signal |= block.waited && !block.signalled_early,
            Err(_) if self.fault.as_ref().is_some_and(|earlier| earlier.0 < block.index) => {}
            Err(fault) => self.fault = Some((block.index, fault)),
        }
        self.resident -= 1;
        self.findings.merge(std::mem::take(&mut block.check.findings));
        block.counters.iter().for_each(|counters| self.counters.add(counters));
        Some(block)
    }

    /// Gives the parked blocks turns until one of them is over.
    fn resume_parked(&mut self) {
        let (count, mut idle) = (self.parked.len(), 0);
        while self.fault.is_none() && count > 0 && self.parked.len() == count {
            let stuck = idle > IDLE_TURNS.max(IDLE_TURNS_EACH * count);
            for mut block in std::mem::take(&mut self.parked) {
                let before = block.progress;
                let status = if stuck { Err(block.deadlock()) } else { block.run() };
                idle = if block.progress == before { idle + 1 } else { 0 };
                self.settle(block, status);
            }
        }
    }

    fn finish(mut self, cx: &Context) -> Result<Outcome> {
        for address in lock(&cx.shadowed_pages).drain(..) {
            cx.memory.find(address, 1)?.pieces(address, 1).for_each(|mut piece| piece.page.shadow = None);
        }
        self.parked.into_iter().for_each(|block| self.findings.merge(block.check.findings));
        let found = self.findings.list(false);
        if let Some((_, mut fault)) = self.fault {
            if let Error::Fault { hazards, .. } = &mut *fault {
                *hazards = found;
            }
            return Err(*fault);
        }
        let profile = cx.launch.profile.then(|| self.counters.into_profile(cx.program));
        let report = Report { hazards: found, warnings: self.findings.list(true), profile };
        Ok(Outcome { report, waited_before_signal: self.waited_before_signal })
    }
}
