//! The cache's files. Any number of processes may share them, and every failure is only a miss.
//!
//! An entry is `v1/<kind>/<key>.entry`: a magic line, a BLAKE3 hash of its key and payload, and the payload. It is
//! written beside its place and renamed into it. There are no locks, and no `fsync`: the hash catches what a crash
//! tears.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

const VERSION: &str = "v1";
const MAGIC: &[u8] = b"bittile cache 1\n";
pub(super) const EXTENSION: &str = "entry";
pub(super) const PARTIAL_PREFIX: &str = ".bittile-partial-";

pub(crate) type Key = blake3::Hash;

/// The hash of some parts, which cannot run into each other.
pub(crate) fn key(parts: &[&str]) -> Key {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize()
}

/// What an entry of the cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum EntryKind {
    /// A variant's PTX, and how to launch it.
    Kernel,
    /// What one driver assembled from that PTX.
    Cubin,
    /// The trials of one problem on one GPU model.
    Tuning,
}

impl EntryKind {
    pub(super) const ALL: [Self; 3] = [Self::Kernel, Self::Cubin, Self::Tuning];

    /// Its name in lower case, which is also its folder's.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Cubin => "cubin",
            Self::Tuning => "tuning",
        }
    }
}

#[derive(Debug)]
pub(super) struct Store {
    pub directory: PathBuf,
    warning: Once,
}

impl Store {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, warning: Once::new() }
    }

    pub fn folder(&self, kind: EntryKind) -> PathBuf {
        self.directory.join(VERSION).join(kind.name())
    }

    fn path(&self, kind: EntryKind, key: &Key) -> PathBuf {
        self.folder(kind).join(format!("{key}.{EXTENSION}"))
    }

    /// The payload, if it is intact. The entry then counts as recently used.
    pub fn read(&self, kind: EntryKind, key: &Key) -> Option<Vec<u8>> {
        let path = self.path(kind, key);
        let payload = read_verified(&path, key)?;
        // This fails in a read-only cache, which nobody prunes.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(payload)
    }

    pub fn write(&self, kind: EntryKind, key: &Key, payload: &[u8]) {
        let parts = [MAGIC, &blake3::keyed_hash(key.as_bytes(), payload).as_bytes()[..], payload].concat();
        if let Err(error) = write_atomically(&self.folder(kind), &self.path(kind, key), &parts) {
            let directory = self.directory.display();
            self.warning
                .call_once(|| log::warn!("cannot write the cache in {directory} ({error}); working from memory"));
        }
    }
}

pub(super) fn read_verified(path: &Path, key: &Key) -> Option<Vec<u8>> {
    // Reading a pipe that has an entry's name would never end.
    let bytes = path.is_file().then(|| fs::read(path).ok())??;
    let (hash, payload) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    (blake3::keyed_hash(key.as_bytes(), payload) == *hash).then(|| payload.to_vec())
}

/// Leaves either all of `bytes` at `path`, or what was there.
fn write_atomically(folder: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // `File::create_new` follows the umask, so that other users of a shared cache can read the entry.
    let mut partial = tempfile::Builder::new().prefix(PARTIAL_PREFIX).make_in(folder, |path| File::create_new(path))?;
    partial.write_all(bytes)?;
    partial.persist(path).map(drop).map_err(|error| error.error)
}
