//! Finds a checkpoint's folder and weight files, and tells which file holds each tensor.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::TensorInfo;

use super::Checkpoint;
use super::json::Object;
use crate::error::ensure;
use crate::{Error, Result, TensorFile};

/// All tensors of a checkpoint.
#[derive(Debug)]
pub(super) struct Store {
    files: Vec<TensorFile>,
    file_of: BTreeMap<String, usize>,
}

/// The folder that `path` means. Links are not resolved: a hub snapshot's files point into a folder of blobs.
pub(super) fn folder_of(path: &Path) -> Result<PathBuf> {
    if !path.metadata().map_err(|error| Error::from(error).in_file(path))?.is_dir() {
        return Ok(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_owned());
    }
    let main = path.join("refs/main");
    if path.join("snapshots").is_dir() && main.metadata().is_ok_and(|main| main.is_file() && main.len() < 256) {
        return Ok(path.join("snapshots").join(std::fs::read_to_string(main)?.trim()));
    }
    Ok(path.to_owned())
}

/// Whether the folder lists `path`. A broken link counts, so that opening it reports the fault.
pub(super) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

impl Store {
    /// Opens the weights in `folder`. `given` is the path that the user named, which breaks a tie.
    pub fn open(folder: &Path, given: &Path) -> Result<Store> {
        let path = weights_path(folder, given)?;
        if path.extension().is_some_and(|extension| extension == "json") {
            return Store::from_index(folder, &path);
        }
        let file = TensorFile::open(path)?;
        Ok(Store { file_of: file.names().into_iter().map(|name| (name, 0)).collect(), files: vec![file] })
    }

    fn from_index(folder: &Path, index: &Path) -> Result<Store> {
        let weight_map = Object::read(index, Checkpoint::MAX_INDEX_BYTES)?.require(&["weight_map"]);
        let weight_map: BTreeMap<String, String> = weight_map.map_err(|error| error.in_file(index))?;
        let mut shards = BTreeMap::new();
        let mut store = Store { files: Vec::new(), file_of: BTreeMap::new() };
        for (tensor, shard) in weight_map {
            if !shards.contains_key(&shard) {
                let path = shard_path(folder, &shard, &tensor).map_err(|error| error.in_file(index))?;
                shards.insert(shard.clone(), store.files.len());
                store.files.push(TensorFile::open(path)?);
            }
            if store.files[shards[&shard]].info(&tensor).is_none() {
                return Err(Error::Invalid(format!("the shard {shard} lacks the tensor {tensor}")).in_file(index));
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

    pub fn files(&self) -> &[TensorFile] {
        &self.files
    }

    pub fn file(&self, tensor: &str) -> Option<&TensorFile> {
        self.file_of.get(tensor).map(|&at| &self.files[at])
    }

    pub fn info(&self, tensor: &str) -> Option<&TensorInfo> {
        self.file(tensor)?.info(tensor)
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

/// The one weight file, or the index of the shards.
fn weights_path(folder: &Path, given: &Path) -> Result<PathBuf> {
    // Quantizers often copy the original model's index along, so a single file wins, as in transformers.
    let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name));
    if let Some(path) = usual.into_iter().find(|path| is_listed(path)) {
        return Ok(path);
    }
    let choose = || {
        let entries = folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = entries.collect::<Result<Vec<String>>>()?;
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        let ending =
            |suffix: &str| -> Vec<&str> { names.iter().map(String::as_str).filter(|n| n.ends_with(suffix)).collect() };
        let (indexes, files) = (ending(".safetensors.index.json"), ending(".safetensors"));
        if let Some(shard) = files.iter().find(|name| name.contains("-of-0") && !name.contains("-of-00001.")) {
            ensure!(!indexes.is_empty(), "{shard} is a shard, but model.safetensors.index.json is missing");
        }
        let candidates = if indexes.is_empty() { files } else { indexes };
        let named = candidates.iter().find(|name| given.file_name().is_some_and(|given| given == **name));
        match (named, &candidates[..]) {
            (Some(name), _) | (None, [name]) => Ok(folder.join(name)),
            (None, []) => Err(match [".bin", ".pt", ".gguf"].iter().flat_map(|suffix| ending(suffix)).next() {
                Some(other) => Error::Unsupported(format!("reading weights from {other}, and not from safetensors,")),
                None => Error::NotFound("there is no model.safetensors or model.safetensors.index.json".into()),
            }),
            (None, _) => Err(Error::Invalid(format!(
                "there is no model.safetensors; give the path of the one to read: {}",
                candidates.join(", ")
            ))),
        }
    };
    choose().map_err(|error| error.in_file(folder))
}
