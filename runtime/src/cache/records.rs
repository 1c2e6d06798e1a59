//! The cache's tuning results, those of earlier releases included.

use std::collections::HashMap;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{Cache, EntryKind, Key, Owners, format1};
use crate::kernel::Identity;
use crate::tune::{Basis, Problem, Record};
use crate::{DeviceInfo, Result, Tiling};

#[derive(Default)]
pub(super) struct Records {
    saved: Mutex<HashMap<Key, Record>>,
    /// What the files held when first needed, by subject. Those of another format, or of other ranges of M, have names
    /// that cannot be computed.
    found: OnceLock<HashMap<String, Vec<Record>>>,
    tuned: Mutex<Owners>,
    /// The cost model's picks so far. A model repeats a few shapes in every block, and each is ranked once.
    defaults: Mutex<HashMap<(Identity, Key), Tiling>>,
}

impl Cache {
    /// Adds to `record` the trials that this process and others have saved. Its own come first.
    pub(crate) fn record(&self, mut record: Record) -> Record {
        let key = record.key();
        let in_memory = self.0.records.saved.lock().get(&key).cloned();
        let earlier = self.found(&record.problem).iter().filter(|found| found.key() == key).cloned();
        for saved in in_memory.into_iter().chain(self.read_json(EntryKind::Tuning, &key)).chain(earlier) {
            record.absorb(saved);
        }
        record
    }

    /// The record of `problem`. If that has no winner, it takes those of the narrowest other range that serves it.
    pub(crate) fn known(&self, gpu: &DeviceInfo, problem: &Problem, basis: Basis) -> Record {
        let mut record = self.record(Record::empty(gpu, problem, basis));
        if record.ranking().is_empty() {
            let same_model = |found: &&Record| (&found.gpu, found.multiprocessors) == (&gpu.name, gpu.sm_count);
            let usable = |found: &&Record| found.basis == basis && found.serves(problem) && !found.ranking().is_empty();
            let others = self.found(&problem.subject).iter().filter(same_model).filter(usable);
            if let Some(other) = others.min_by_key(|found| found.rows.width()) {
                record.absorb(self.record(Record { trials: Vec::new(), ..other.clone() }));
            }
        }
        record
    }

    pub(crate) fn earlier_default(&self, gpu: &DeviceInfo, problem: &Problem) -> Option<Tiling> {
        self.0.records.defaults.lock().get(&default_key(gpu, problem)).copied()
    }

    pub(crate) fn remember_default(&self, gpu: &DeviceInfo, problem: &Problem, tiling: Tiling) {
        self.0.records.defaults.lock().insert(default_key(gpu, problem), tiling);
    }

    /// Two processes that save at the same instant can lose a trial, which is then only tried again.
    pub(crate) fn save_record(&self, record: &Record) {
        let record = self.record(record.clone());
        self.write_json(EntryKind::Tuning, &record.key(), &record);
        self.0.records.saved.lock().insert(record.key(), record);
    }

    /// Refuses to tune `problem` where its results would overwrite another kernel's.
    pub(crate) fn claim_tuning(&self, problem: &Problem) -> Result<()> {
        self.0.records.tuned.lock().claim(&problem.subject, problem.kernel)
    }

    pub(super) fn all_records(&self) -> Vec<Record> {
        let mut all = self.stored_records();
        all.extend(self.0.records.saved.lock().values().cloned());
        all
    }

    fn stored_records(&self) -> Vec<Record> {
        let files = self.entries_of(EntryKind::Tuning).unwrap_or_default();
        let records = files.iter().filter_map(|entry| serde_json::from_slice::<Record>(&entry.payload()?).ok());
        let current = |record: Record| match record.format {
            1 => format1::record(record),
            format => (format == Record::FORMAT).then_some(record),
        };
        records.filter_map(current).collect()
    }

    fn found(&self, subject: &str) -> &[Record] {
        let by_subject = self.0.records.found.get_or_init(|| {
            let mut by_subject = HashMap::<_, Vec<_>>::new();
            for record in self.stored_records() {
                by_subject.entry(record.problem.clone()).or_default().push(record);
            }
            by_subject
        });
        by_subject.get(subject).map_or(&[], Vec::as_slice)
    }
}

fn default_key(gpu: &DeviceInfo, problem: &Problem) -> (Identity, Key) {
    (problem.kernel, Record::empty(gpu, problem, Basis::Modelled).key())
}
