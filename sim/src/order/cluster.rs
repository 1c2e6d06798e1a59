//! The happens-before order of one cluster: how barriers, fences and strong accesses move clocks between its threads.

use rustc_hash::FxHashMap;

use super::clock::{Clock, Clusters, Fence, Phases};
use super::loads::{Loads, may_load_shared};
use crate::lanes::{ALL, At, Lanes, each};
use crate::program::{Instr, Ordering, Scope};
use crate::shape::Shape;

/// Who performs an access. All but the last belong to the thread that ran the instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Agent {
    Thread,
    CpAsync,
    /// `wgmma`, or `tcgen05.mma` and `tcgen05.cp`. No GPU has both.
    Mma,
    BulkRead,
    BulkWrite,
    /// The copies that complete through the cluster's mbarrier of this number.
    Mbarrier(usize),
}

const OWNED_AGENTS: usize = 5;

/// The entries of [`Phases`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Event {
    /// 1 once the block of this rank is known to have started.
    Start(usize),
    /// The time of a warp's last wait on an mbarrier, or access to another block.
    Warp(usize),
    /// The completed phases of an mbarrier.
    Mbarrier(usize),
    /// How far some accesses to tensor memory have got. Their checks give out the numbers.
    Tensor(usize),
}

/// Lanes of a warp that know the same. A warp that acts as one has a single view.
pub struct View {
    pub lanes: u32,
    pub clock: Clock,
}

/// What the strong writes to one address have released.
#[derive(Default)]
pub struct Released {
    to_gpu: Clusters,
    /// By cluster, and by rank where the write was for its block alone.
    to_near: FxHashMap<(u32, Option<usize>), Clusters>,
}

pub struct Order {
    pub cluster: u32,
    shape: Shape,
    /// The time of new accesses. It advances whenever a time is published.
    pub now: u32,
    pub views: Vec<Vec<View>>,
    /// For each agent of a thread, the time up to which that thread has waited for it.
    pub own: Vec<Lanes>,
    /// By warp.
    pub loads: Vec<Loads>,
}

impl Order {
    pub fn new(cluster: u32, shape: Shape) -> Order {
        let warps = shape.warps();
        let views = (0..warps).map(|_| vec![View { lanes: ALL, clock: Clock::default() }]).collect();
        let own = (0..OWNED_AGENTS * warps).map(|group| [if group < warps { u32::MAX } else { 0 }; 32]).collect();
        let mut order = Order { cluster, shape, now: 1, views, own, loads: vec![Loads::default(); warps] };
        for warp in 0..warps {
            order.note(At { warp, pc: 0, lanes: ALL }, Event::Start(shape.rank(warp)), 1);
        }
        order
    }

    pub fn event(&self, event: Event) -> usize {
        match event {
            Event::Start(rank) => rank,
            Event::Warp(warp) => self.shape.blocks + warp,
            Event::Mbarrier(index) => self.shape.blocks + self.views.len() + 2 * index,
            Event::Tensor(index) => self.shape.blocks + self.views.len() + 2 * index + 1,
        }
    }

    /// Makes these lanes know that an event has reached `value`.
    pub fn note(&mut self, at: At, event: Event, value: u32) {
        let entry = self.event(event);
        self.update(at, |clock| clock.local.phases.raise(entry, value));
    }

    pub fn group(&self, agent: Agent, warp: usize) -> usize {
        let warps = self.views.len();
        match agent {
            Agent::Thread => warp,
            Agent::CpAsync => warps + warp,
            Agent::Mma => 2 * warps + warp,
            Agent::BulkRead => 3 * warps + warp,
            Agent::BulkWrite => 4 * warps + warp,
            Agent::Mbarrier(index) => OWNED_AGENTS * warps + index,
        }
    }

    /// Returns the time of all accesses so far, and makes later ones later.
    pub fn tick(&mut self) -> u32 {
        self.now += 1;
        self.now - 1
    }

    /// Notes what an instruction that is about to run means for its warp's loads from shared memory.
    pub fn follow_loads(&mut self, warp: usize, instr: &Instr) {
        if may_load_shared(&instr.op) {
            self.tick();
        }
        self.loads[warp].follow(instr, self.now);
    }

    pub fn clocks(&self, at: At) -> impl Iterator<Item = &Clock> {
        self.views[at.warp].iter().filter(move |view| view.lanes & at.lanes != 0).map(|view| &view.clock)
    }

    /// Changes what the given lanes know, and no others.
    pub fn update(&mut self, at: At, mut change: impl FnMut(&mut Clock)) {
        let views = &mut self.views[at.warp];
        for index in 0..views.len() {
            let (inside, outside) = (views[index].lanes & at.lanes, views[index].lanes & !at.lanes);
            if inside != 0 && outside != 0 {
                views.push(View { lanes: outside, clock: views[index].clock.clone() });
                views[index].lanes = inside;
            }
            if inside != 0 {
                change(&mut views[index].clock);
            }
        }
    }

    /// Adds to `clock` everything that these lanes have done or know of.
    pub fn release(&mut self, at: At, clock: &mut Clock) {
        self.clocks(at).for_each(|known| clock.join(known));
        clock.local.seen.raise(at.warp, at.lanes, &[self.tick(); 32]);
        for group in (at.warp..self.own.len()).step_by(self.views.len()).skip(1) {
            if self.own[group] != [0; 32] {
                clock.local.seen.raise(group, at.lanes, &self.own[group]);
            }
        }
    }

    fn snapshot(&mut self, at: At) -> Clock {
        let mut clock = Clock::default();
        self.release(at, &mut clock);
        clock
    }

    /// What a relaxed signal from these lanes releases: that which a fence came after.
    pub fn fenced(&mut self, at: At, fence: Fence) -> Option<Clock> {
        if self.clocks(at).all(|clock| clock.local.fenced[fence as usize].is_empty()) {
            return None;
        }
        let mut clock = self.snapshot(at);
        clock.local.seen.meet(&clock.local.fenced[fence as usize]);
        Some(clock)
    }

    pub fn phases(&self, at: At) -> Phases {
        let mut phases = Phases::default();
        self.clocks(at).for_each(|clock| phases.join(&clock.local.phases));
        phases
    }

    /// Gives these lanes a clock that includes their own.
    pub fn adopt(&mut self, at: At, clock: Clock) {
        let views = &mut self.views[at.warp];
        views.retain_mut(|view| {
            view.lanes &= !at.lanes;
            view.lanes != 0
        });
        views.push(View { lanes: at.lanes, clock });
    }

    /// Orders these lanes of a warp after each other.
    pub fn sync_lanes(&mut self, at: At) {
        let clock = self.snapshot(at);
        self.adopt(at, clock);
    }

    /// Notes that each lane has waited for its asynchronous work up to its entry of `times`.
    pub fn complete(&mut self, at: At, agent: Agent, times: &Lanes) {
        let group = self.group(agent, at.warp);
        each(at.lanes).for_each(|lane| self.own[group][lane] = self.own[group][lane].max(times[lane]));
    }

    /// Notes a fence after all that these lanes have done or know of. They share the note although they did not
    /// synchronise, which is sound because it only ever counts together with `seen`.
    pub fn mark_fence(&mut self, at: At, fence: Fence) {
        let before = self.snapshot(at).local.seen;
        self.update(at, |clock| clock.local.fenced[fence as usize].join(&before));
    }

    pub fn fence(&mut self, at: At, ordering: Ordering) {
        let cluster = self.cluster;
        if ordering.acquire {
            self.update(at, |clock| {
                let news = if ordering.scope == Scope::Gpu {
                    std::mem::take(&mut clock.observed)
                } else {
                    clock.observed.only(cluster)
                };
                clock.learn(cluster, &news);
            });
        }
        if ordering.release {
            self.mark_fence(at, Fence::Block);
            if ordering.scope == Scope::Gpu {
                self.mark_fence(at, Fence::Gpu);
            }
        }
    }

    pub fn strong_read(&mut self, at: At, ordering: Ordering, released: &Released) {
        let cluster = self.cluster;
        let mut news =
            if ordering.scope == Scope::Gpu { released.to_gpu.clone() } else { released.to_gpu.only(cluster) };
        let near = [None, Some(self.shape.rank(at.warp))].map(|rank| released.to_near.get(&(cluster, rank)));
        near.into_iter().flatten().for_each(|more| news.join(more));
        if !news.is_empty() {
            self.update(
                at,
                |clock| if ordering.acquire { clock.learn(cluster, &news) } else { clock.observed.join(&news) },
            );
        }
    }

    pub fn strong_write(&mut self, at: At, ordering: Ordering, released: &mut Released) {
        let cluster = self.cluster;
        if ordering.scope == Scope::Gpu {
            let clock = if ordering.release { Some(self.snapshot(at)) } else { self.fenced(at, Fence::Gpu) };
            clock.into_iter().for_each(|clock| released.to_gpu.join(&clock.into_news(cluster)));
        }
        if ordering.scope != Scope::Gpu || !ordering.release {
            let rank = (ordering.scope == Scope::Block).then(|| self.shape.rank(at.warp));
            let clock = if ordering.release { Some(self.snapshot(at)) } else { self.fenced(at, Fence::Block) };
            clock
                .into_iter()
                .for_each(|clock| released.to_near.entry((cluster, rank)).or_default().join(&clock.into_news(cluster)));
        }
    }
}
