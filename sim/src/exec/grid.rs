//! Runs the clusters of a launch on host threads. A cluster that waits for another is parked and keeps its place on the GPU,
//! so that a grid which needs more resident blocks than the GPU holds is reported as a deadlock.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::cluster::{Cluster, Status};
use super::counters::Counters;
use super::shuffled;
use crate::check::{Findings, SharedShadow};
use crate::context::Context;
use crate::memory::lock;
use crate::{Error, Report, Result};

/// Parked clusters are deadlocked after this many turns, over all of them, in which nothing changed.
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
    resident: u32,
    parked: Vec<Cluster<'a>>,
    /// That of the lowest cluster, with its index.
    fault: Option<(u32, Box<Error>)>,
    findings: Findings,
    counters: Counters,
    /// By cluster.
    printed: BTreeMap<u32, String>,
    waited_before_signal: bool,
}

pub fn run_grid<'a>(cx: &'a Context<'a>) -> Result<Outcome> {
    let clusters: u32 = cx.clusters().iter().product();
    let shared = Mutex::new(Grid::default());
    let next_cluster = || {
        let mut grid = lock(&shared);
        let has_room = grid.fault.is_none() && grid.resident < cx.placement.resident_clusters;
        has_room.then(|| claim_cluster(cx)).flatten().inspect(|_| grid.resident += 1)
    };
    let work = || {
        let mut shadow = SharedShadow::default();
        while let Some(index) = next_cluster() {
            let mut cluster = Cluster::new(cx, index, shadow);
            let status = cluster.run();
            // A finished cluster is dropped outside the lock.
            let finished = lock(&shared).settle(cluster, status);
            shadow = finished.map(|cluster| cluster.check.shared).unwrap_or_default();
        }
    };
    let helpers = if clusters == 1 { 0 } else { host_threads().min(clusters as usize) - 1 };
    loop {
        std::thread::scope(|scope| {
            (0..helpers).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        let mut grid = lock(&shared);
        grid.resume_parked();
        if grid.fault.is_some() || (grid.resident == 0 && *lock(&cx.started) == clusters) {
            return std::mem::take(&mut *grid).finish(cx);
        }
    }
}

/// The next cluster that has not started, for the caller to run or to cancel.
pub fn claim_cluster(cx: &Context) -> Option<u32> {
    let (clusters, mut started) = (cx.clusters().iter().product(), lock(&cx.started));
    (*started < clusters).then(|| {
        *started += 1;
        shuffled(*started - 1, clusters, cx.launch.seed)
    })
}

fn host_threads() -> usize {
    static COUNT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

impl<'a> Grid<'a> {
    /// Parks a stalled cluster, or takes the results of one that is over and hands it back.
    fn settle(&mut self, mut cluster: Cluster<'a>, status: super::Step<Status>) -> Option<Cluster<'a>> {
        match status {
            Ok(Status::Stalled) => {
                self.parked.push(cluster);
                return None;
            }
            Ok(Status::Finished) => self.waited_before_signal |= cluster.waited && !cluster.signalled_early,
            Err(_) if self.fault.as_ref().is_some_and(|earlier| earlier.0 < cluster.index) => {}
            Err(fault) => self.fault = Some((cluster.index, fault)),
        }
        self.resident -= 1;
        self.findings.merge(std::mem::take(&mut cluster.check.findings));
        if !cluster.printed.is_empty() {
            self.printed.insert(cluster.index, std::mem::take(&mut cluster.printed));
        }
        cluster.counters.iter().for_each(|counters| self.counters.add(counters));
        Some(cluster)
    }

    /// Gives the parked clusters turns until one of them is over.
    fn resume_parked(&mut self) {
        let (count, mut idle) = (self.parked.len(), 0);
        while self.fault.is_none() && count > 0 && self.parked.len() == count {
            let stuck = idle > IDLE_TURNS.max(IDLE_TURNS_EACH * count);
            for mut cluster in std::mem::take(&mut self.parked) {
                let before = cluster.progress;
                let status = if stuck { Err(cluster.deadlock()) } else { cluster.run() };
                idle = if cluster.progress == before { idle + 1 } else { 0 };
                self.settle(cluster, status);
            }
        }
    }

    fn finish(mut self, cx: &Context) -> Result<Outcome> {
        for address in lock(&cx.shadowed_pages).drain(..) {
            cx.memory.find(address, 1)?.pieces(address, 1).for_each(|mut piece| piece.page.shadow = None);
        }
        for cluster in self.parked {
            self.findings.merge(cluster.check.findings);
            self.printed.insert(cluster.index, cluster.printed);
        }
        let (found, text) = (self.findings.list(false), self.printed.into_values().collect());
        if let Some((_, mut fault)) = self.fault {
            if let Error::Fault { hazards, printed, .. } = &mut *fault {
                (*hazards, *printed) = (found, text);
            }
            return Err(*fault);
        }
        let profile = cx.launch.profile.then(|| self.counters.into_profile(cx.program));
        let report = Report { hazards: found, warnings: self.findings.list(true), profile, printed: text };
        Ok(Outcome { report, waited_before_signal: self.waited_before_signal })
    }
}
