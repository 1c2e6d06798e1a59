//! From the path that a user names to the checkpoint's folder and weight files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::json::Object;
use super::keys::Warnings;
use super::limits::MAX_INDEX_BYTES;
use crate::error::ensure;
use crate::{Error, Result};

pub(super) const USUAL_FILE: &str = "model.safetensors";
pub(super) const USUAL_INDEX: &str = "model.safetensors.index.json";
/// The files that stand in for `config.json`'s own description, by precedence.
pub(super) const SIDE_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];
/// The endings of weight files that are neither safetensors nor GGUF.
const OTHER_WEIGHTS: [&str; 5] = [".bin", ".pt", ".pth", ".ckpt", ".onnx"];
/// A hub's ref file holds one commit hash.
const MAX_REF_BYTES: u64 = 256;

/// Where the tensors are.
pub(super) enum Weights {
    File(PathBuf),
    Shards(Index),
}

/// An index of shards.
pub(super) struct Index {
    pub path: PathBuf,
    /// The shard of each tensor.
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(path: PathBuf) -> Result<Index> {
        let weight_map = Object::read(&path, MAX_INDEX_BYTES)?.require(&["weight_map"]);
        Ok(Index { weight_map: weight_map.map_err(|error| error.in_file(&path))?, path })
    }

    fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(|shard| shard.trim_start_matches("./")).collect()
    }
}

/// Whether the folder lists `path`. A broken link counts, so that opening it reports the fault.
pub(super) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The folder that `path` means. Links are not resolved: a hub snapshot's files point into a folder of blobs.
pub(super) fn folder_of(path: &Path) -> Result<PathBuf> {
    if !path.metadata().map_err(|error| Error::from(error).in_file(path))?.is_dir() {
        return Ok(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_owned());
    }
    let (snapshots, main) = (path.join("snapshots"), path.join("refs/main"));
    if !snapshots.is_dir() {
        return Ok(path.to_owned());
    }
    if main.metadata().is_ok_and(|main| main.is_file() && main.len() < MAX_REF_BYTES) {
        return Ok(snapshots.join(std::fs::read_to_string(main)?.trim()));
    }
    if is_listed(&path.join("config.json")) {
        return Ok(path.to_owned());
    }
    // A download by commit hash writes no ref.
    let mut names = listing(&snapshots)?;
    names.retain(|name| snapshots.join(name).is_dir());
    let error = match &names[..] {
        [only] => return Ok(snapshots.join(only)),
        [] => Error::NotFound("the cache entry has no snapshot".into()),
        _ => Error::Invalid(format!("there is no refs/main; give the path of one snapshot: {}", names.join(", "))),
    };
    Err(error.in_file(&snapshots))
}

/// The names in a folder that are not hidden, sorted.
pub(super) fn listing(folder: &Path) -> Result<Vec<String>> {
    let list = || -> Result<Vec<String>> {
        folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    };
    let mut names = list().map_err(|error| error.in_file(folder))?;
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

/// The weights that `given` means. A weight file or an index stands for itself, a shard for its index, and any other
/// path for the weights of `folder`.
pub(super) fn weights(folder: &Path, given: &Path, warnings: &Warnings) -> Result<Weights> {
    let name = given.file_name().filter(|_| !given.is_dir()).unwrap_or_default().to_string_lossy();
    if name.ends_with(".index.json") {
        return Index::read(given.to_owned()).map(Weights::Shards);
    }
    if name == USUAL_FILE {
        return weights_of_folder(folder, warnings);
    }
    if name.contains(".safetensors") || starts_as_safetensors(given) {
        return named_file(folder, given, &name);
    }
    if OTHER_WEIGHTS.iter().any(|ending| name.ends_with(ending)) {
        return Err(not_safetensors(&name).in_file(folder));
    }
    if !name.is_empty() && name != "config.json" && !SIDE_FILES.contains(&&*name) {
        warnings.add(format!("{name} is not read: it stands for the folder's own config.json and weights"));
    }
    weights_of_folder(folder, warnings)
}

/// Whether a file opens with the length of a header of under 4 GiB, and then with that header's brace.
fn starts_as_safetensors(path: &Path) -> bool {
    let mut start = [0; 9];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.ends_with(b"\0\0\0\0{")
}

fn named_file(folder: &Path, given: &Path, name: &str) -> Result<Weights> {
    let mut indexes = listing(folder)?;
    indexes.retain(|name| name.ends_with(".safetensors.index.json"));
    indexes.sort_by_key(|name| name != USUAL_INDEX);
    for index in indexes {
        let index = Index::read(folder.join(index))?;
        if index.shards().contains(name) {
            return Ok(Weights::Shards(index));
        }
    }
    if is_shard(name) {
        let error = Error::Invalid(format!("{name} is a shard, but {USUAL_INDEX} is missing or does not list it"));
        return Err(error.in_file(folder));
    }
    Ok(Weights::File(given.to_owned()))
}

/// Quantizers often copy the original model's index along, so [`USUAL_FILE`] wins, as in transformers, unless it is one
/// of the index's shards.
fn beside_usual_file(folder: &Path, warnings: &Warnings) -> Result<Weights> {
    let (alone, path) = (Weights::File(folder.join(USUAL_FILE)), folder.join(USUAL_INDEX));
    if !is_listed(&path) {
        return Ok(alone);
    }
    let has_others = listing(folder)?.iter().any(|name| name.ends_with(".safetensors") && name != USUAL_FILE);
    let mut index = match Index::read(path) {
        Err(_) if !has_others => return Ok(alone),
        index => index?,
    };
    if index.shards().len() == 1 || !index.shards().contains(USUAL_FILE) {
        return Ok(alone);
    }
    // They also drop whole modules, such as a head for speculation. Part of a module is a loss that the store reports.
    let is_present = |shard: &String| is_listed(&folder.join(shard));
    let module = |tensor: &String| tensor.rsplit_once('.').map(|(module, _)| module.to_owned());
    let present = index.weight_map.iter().filter(|(_, shard)| is_present(shard));
    let modules: BTreeSet<_> = present.map(|(tensor, _)| module(tensor)).collect();
    index.weight_map.retain(|tensor, shard| {
        let is_kept = modules.contains(&module(tensor));
        if !is_kept {
            warnings.add(format!("the shard {shard} is missing, so its modules are left out"));
        }
        is_kept
    });
    Ok(if index.shards().len() > 1 { Weights::Shards(index) } else { alone })
}

fn weights_of_folder(folder: &Path, warnings: &Warnings) -> Result<Weights> {
    if is_listed(&folder.join(USUAL_FILE)) {
        return beside_usual_file(folder, warnings);
    }
    let index = folder.join(USUAL_INDEX);
    let path = if is_listed(&index) {
        index
    } else {
        folder.join(only_candidate(&listing(folder)?).map_err(|error| error.in_file(folder))?)
    };
    let is_index = path.extension().is_some_and(|extension| extension == "json");
    if is_index { Index::read(path).map(Weights::Shards) } else { Ok(Weights::File(path)) }
}

/// The only index among `names`, or else the only weight file.
fn only_candidate(names: &[String]) -> Result<&str> {
    let ending =
        |suffix: &str| -> Vec<&str> { names.iter().map(String::as_str).filter(|n| n.ends_with(suffix)).collect() };
    let (indexes, files) = (ending(".safetensors.index.json"), ending(".safetensors"));
    if let Some(shard) = files.iter().find(|name| is_shard(name)) {
        ensure!(!indexes.is_empty(), "{shard} is a shard, but {USUAL_INDEX} is missing");
    }
    let candidates = if indexes.is_empty() { files } else { indexes };
    match candidates[..] {
        [name] => Ok(name),
        [] => Err(match OTHER_WEIGHTS.into_iter().flat_map(ending).next() {
            Some(other) => not_safetensors(other),
            None => Error::NotFound(format!("there is no {USUAL_FILE} or {USUAL_INDEX}")),
        }),
        _ => Err(Error::Invalid(format!(
            "there is no {USUAL_FILE}; give the path of the one to read: {}",
            candidates.join(", ")
        ))),
    }
}

fn is_shard(name: &str) -> bool {
    name.contains("-of-0") && !name.contains("-of-00001.")
}

fn not_safetensors(name: &str) -> Error {
    Error::Unsupported(format!("reading weights from {name}, and not from safetensors or GGUF,"))
}
