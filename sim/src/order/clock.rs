//! Vector clocks: what a thread is known to be ordered after.
//!
//! Whatever accesses memory is an agent: a thread, the asynchronous work of one kind that a thread issued, or the
//! copies that complete through one mbarrier. Agents come in groups of 32, one for each lane. An access has its agent's
//! time, and happens before every thread whose clock has reached that time for that agent.

use std::sync::Arc;

use crate::lanes::{Lanes, tabulate, vectorized};

/// A time for each agent of a cluster, by group. Missing groups are at 0, which is before every access.
#[derive(Clone, Default)]
pub struct Times(Vec<Lanes>);

impl Times {
    #[inline]
    pub fn group(&self, group: usize) -> &Lanes {
        self.0.get(group).unwrap_or(&[0; 32])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Advances the agents of `lanes` in one group.
    pub fn raise(&mut self, group: usize, lanes: u32, times: &Lanes) {
        if self.0.len() <= group {
            self.0.resize(group + 1, [0; 32]);
        }
        let old = &mut self.0[group];
        *old = tabulate(|lane| old[lane].max(if lanes & (1 << lane) != 0 { times[lane] } else { 0 }));
    }

    pub fn join(&mut self, other: &Times) {
        let known = self.0.len().min(other.0.len());
        let (ours, theirs) = (self.0.as_flattened_mut(), other.0.as_flattened());
        vectorized(
            #[inline(always)]
            || ours.iter_mut().zip(theirs).for_each(|(ours, &theirs)| *ours = theirs.max(*ours)),
        );
        self.0.extend(&other.0[known..]);
    }

    /// Keeps only what `other` has too.
    pub fn meet(&mut self, other: &Times) {
        self.0.truncate(other.0.len());
        self.0
            .as_flattened_mut()
            .iter_mut()
            .zip(other.0.as_flattened())
            .for_each(|(ours, &theirs)| *ours = theirs.min(*ours));
    }
}

/// What is known to have happened, apart from what it did to memory. This travels even with arrivals that publish no
/// memory. [`Order::event`](super::Order::event) numbers the entries.
#[derive(Clone, Default)]
pub struct Phases(Vec<u32>);

impl Phases {
    pub fn get(&self, index: usize) -> u32 {
        self.0.get(index).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, index: usize, value: u32) {
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = self.0[index].max(value);
    }

    pub fn join(&mut self, other: &Phases) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }
}

/// The kinds of fence that a clock remembers.
#[derive(Clone, Copy)]
pub enum Fence {
    SharedProxy,
    GlobalProxy,
    Block,
    Gpu,
}

/// What is known of one cluster.
#[derive(Clone, Default)]
pub struct Knowledge {
    pub seen: Times,
    /// For each kind of [`Fence`], the accesses known to be followed by one.
    pub fenced: [Times; 4],
    pub phases: Phases,
    /// Whether a `griddepcontrol.wait` is in the past.
    pub waited: bool,
}

impl Knowledge {
    pub fn join(&mut self, other: &Knowledge) {
        self.seen.join(&other.seen);
        for (ours, theirs) in self.fenced.iter_mut().zip(&other.fenced).filter(|pair| !pair.1.is_empty()) {
            ours.join(theirs);
        }
        self.phases.join(&other.phases);
        self.waited |= other.waited;
    }
}

/// What is known of any number of clusters, sorted by cluster. Copies share their contents.
#[derive(Clone, Default)]
pub struct Clusters(Option<Arc<Vec<Entry>>>);

type Entry = (u32, Arc<Knowledge>);

impl Clusters {
    pub fn of(cluster: u32, knowledge: Knowledge) -> Clusters {
        Clusters(Some(Arc::new(vec![(cluster, Arc::new(knowledge))])))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn get(&self, cluster: u32) -> Option<&Knowledge> {
        let entries = self.0.as_ref()?;
        entries.binary_search_by_key(&cluster, |entry| entry.0).ok().map(|index| &*entries[index].1)
    }

    pub fn only(&self, cluster: u32) -> Clusters {
        self.get(cluster).map(|knowledge| Clusters::of(cluster, knowledge.clone())).unwrap_or_default()
    }

    pub fn any_waited(&self) -> bool {
        self.0.iter().any(|entries| entries.iter().any(|entry| entry.1.waited))
    }

    pub fn join(&mut self, other: &Clusters) {
        let Some(theirs) = &other.0 else { return };
        let ours = self.0.get_or_insert_with(|| theirs.clone());
        if Arc::ptr_eq(ours, theirs) {
            return;
        }
        let ours = Arc::make_mut(ours);
        for (cluster, knowledge) in theirs.iter() {
            match ours.binary_search_by_key(cluster, |entry| entry.0) {
                Ok(index) if Arc::ptr_eq(&ours[index].1, knowledge) => {}
                Ok(index) => Arc::make_mut(&mut ours[index].1).join(knowledge),
                Err(index) => ours.insert(index, (*cluster, knowledge.clone())),
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct Clock {
    pub local: Knowledge,
    pub remote: Clusters,
    /// What relaxed reads have seen, and the next fence will acquire.
    pub observed: Clusters,
}

impl Clock {
    pub fn join(&mut self, other: &Clock) {
        self.local.join(&other.local);
        self.remote.join(&other.remote);
        self.observed.join(&other.observed);
    }

    /// Acquires `news` in a thread of `cluster`.
    pub fn learn(&mut self, cluster: u32, news: &Clusters) {
        if let Some(own) = news.get(cluster) {
            self.local.join(own);
        }
        self.local.waited |= news.any_waited();
        self.remote.join(news);
    }

    /// The form in which a thread of `cluster` releases this clock through memory.
    pub fn into_news(mut self, cluster: u32) -> Clusters {
        self.remote.join(&Clusters::of(cluster, self.local));
        self.remote
    }
}
