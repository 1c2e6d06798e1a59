//! Tells which of a checkpoint's files holds each tensor.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::TensorInfo;

use super::paths::{Index, Weights};
use crate::error::ensure;
use crate::{Error, Result, TensorFile};

/// All tensors of a checkpoint.
#[derive(Debug)]
pub(super) struct Store {
    index: Option<PathBuf>,
    files: Vec<TensorFile>,
    file_of: BTreeMap<String, usize>,
}

impl Store {
    pub fn open(folder: &Path, weights: Weights) -> Result<Store> {
        let file = match weights {
            Weights::Shards(index) => return Store::from_index(folder, index),
            Weights::File(path) => TensorFile::open(path)?,
        };
        let file_of = file.names().into_iter().map(|name| (name, 0)).collect();
        Ok(Store { index: None, files: vec![file], file_of })
    }

    /// The parts of a model, each of which has its own tensors.
    pub fn of_parts(files: Vec<TensorFile>) -> Result<Store> {
        let mut file_of = BTreeMap::new();
        for (at, file) in files.iter().enumerate() {
            for name in file.names() {
                ensure!(file_of.insert(name.clone(), at).is_none(), "two parts have the tensor {name}");
            }
        }
        Ok(Store { index: None, files, file_of })
    }

    fn from_index(folder: &Path, Index { path: index, weight_map }: Index) -> Result<Store> {
        let mut shards = BTreeMap::new();
        let mut store = Store { index: Some(index.clone()), files: Vec::new(), file_of: BTreeMap::new() };
        for (tensor, shard) in weight_map {
            if !shards.contains_key(&shard) {
                let path = shard_path(folder, &shard, &tensor).map_err(|error| error.in_file(&index))?;
                shards.insert(shard.clone(), store.files.len());
                store.files.push(TensorFile::open(path)?);
            }
            if store.files[shards[&shard]].info(&tensor).is_none() {
                return Err(Error::Invalid(format!("the shard {shard} lacks the tensor {tensor}")).in_file(&index));
            }
            store.file_of.insert(tensor, shards[&shard]);
        }
        // Loaders read whole shards, so a bias or a g_idx that the index forgot still counts.
        for (at, file) in store.files.iter().enumerate() {
            for name in file.names() {
                store.file_of.entry(name).or_insert(at);
            }
        }
        Ok(store)
    }

    /// The files that were read, the index too.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(TensorFile::path).chain(self.index.as_deref())
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.file_of.contains_key(tensor)
    }

    /// Whether some tensor belongs to the module `name`.
    pub fn has_module(&self, name: &str) -> bool {
        self.names(&format!("{name}.")).next().is_some()
    }

    /// Every tensor, sorted by name.
    pub fn infos(&self) -> impl Iterator<Item = (&str, &TensorInfo)> {
        self.file_of.iter().filter_map(|(name, &at)| Some((name.as_str(), self.files[at].info(name)?)))
    }

    pub fn file(&self, tensor: &str) -> Option<&TensorFile> {
        self.file_of.get(tensor).map(|&at| &self.files[at])
    }

    pub fn info(&self, tensor: &str) -> Option<&TensorInfo> {
        self.file(tensor)?.info(tensor)
    }

    /// An entry of the metadata of any of the files.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.files.iter().find_map(|file| file.note(key))
    }

    /// The names that start with `prefix`, sorted.
    pub fn names<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let from = self.file_of.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.map(|(name, _)| name.as_str()).take_while(move |name| name.starts_with(prefix))
    }
}

fn shard_path(folder: &Path, shard: &str, tensor: &str) -> Result<PathBuf> {
    let inside = Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, "the shard {shard:?} of {tensor} is outside the checkpoint's folder");
    let path = folder.join(shard);
    ensure!(path.exists(), "the shard {shard}, which holds {tensor}, is missing");
    Ok(path)
}
