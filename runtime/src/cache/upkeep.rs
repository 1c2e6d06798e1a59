//! Lists and prunes a cache's files. Only names that the cache itself writes are ever touched.

use std::fs::{self, DirEntry};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::store::{EXTENSION, PARTIAL_PREFIX, read_verified};
use super::{Cache, EntryKind, Key};
use crate::{Error, Result};

/// A half-written file that is this old belongs to no running process.
const ABANDONED: Duration = Duration::from_secs(3600);

/// One file of a cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// What it holds.
    pub kind: EntryKind,
    /// Where it is.
    pub path: PathBuf,
    /// Its size.
    pub bytes: u64,
    /// When it was last written or read.
    pub used: SystemTime,
    key: Key,
}

impl CacheEntry {
    /// What it is for, or `None` if it is damaged. This reads the file.
    pub fn describe(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Labelled {
            label: String,
        }

        let payload = self.payload()?;
        match self.kind {
            EntryKind::Cubin => Some("machine code".into()),
            EntryKind::Kernel | EntryKind::Tuning => Some(serde_json::from_slice::<Labelled>(&payload).ok()?.label),
        }
    }

    pub(super) fn payload(&self) -> Option<Vec<u8>> {
        read_verified(&self.path, &self.key)
    }

    fn new(kind: EntryKind, file: &DirEntry) -> Option<Self> {
        let key = Key::from_hex(file.file_name().to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?).ok()?;
        let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(Self { kind, path: file.path(), bytes: metadata.len(), used: metadata.modified().ok()?, key })
    }
}

impl Cache {
    /// The entries on disk, by kind and then from the least recently used.
    pub fn entries(&self) -> Result<Vec<CacheEntry>> {
        let mut entries = Vec::new();
        for kind in EntryKind::ALL {
            entries.extend(self.entries_of(kind)?);
        }
        entries.sort_by_key(|entry| (entry.kind, entry.used));
        Ok(entries)
    }

    /// Deletes entries until the rest take at most `max_bytes`, and gives those deleted.
    ///
    /// The least recently used go first, and tuning results last, because they need a GPU to make again.
    pub fn prune(&self, max_bytes: u64) -> Result<Vec<CacheEntry>> {
        let mut entries = self.entries()?;
        entries.sort_by_key(|entry| (entry.kind == EntryKind::Tuning, entry.used));
        let mut left: u64 = entries.iter().map(|entry| entry.bytes).sum();
        entries.retain(|entry| {
            let too_much = left > max_bytes;
            left -= entry.bytes;
            too_much
        });
        entries.iter().try_for_each(|entry| remove(entry.path.clone()))?;
        for kind in EntryKind::ALL {
            self.files(kind)?.into_iter().filter(is_abandoned).try_for_each(|file| remove(file.path()))?;
        }
        Ok(entries)
    }

    pub(super) fn entries_of(&self, kind: EntryKind) -> Result<Vec<CacheEntry>> {
        Ok(self.files(kind)?.iter().filter_map(|file| CacheEntry::new(kind, file)).collect())
    }

    fn files(&self, kind: EntryKind) -> Result<Vec<DirEntry>> {
        let Some(path) = self.0.store.as_ref().map(|store| store.folder(kind)) else { return Ok(Vec::new()) };
        match fs::read_dir(&path).and_then(Iterator::collect) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            files => files.map_err(|error| Error::File { path, message: error.to_string() }),
        }
    }
}

fn is_abandoned(file: &DirEntry) -> bool {
    let age = file.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
    file.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX) && age.is_some_and(|age| age > ABANDONED)
}

/// Another process may be pruning too.
fn remove(path: PathBuf) -> Result<()> {
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::File { path, message: error.to_string() }),
        _ => Ok(()),
    }
}
