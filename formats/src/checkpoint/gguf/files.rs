//! From the path that a user names to the GGUF file that it means, and to the other parts of a split one.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::container::{Container, MAGIC};
use crate::checkpoint::paths::{SIDE_FILES, listing};
use crate::error::ensure;
use crate::{Error, Result};

/// Words in the names of GGUF files that go with a model, and are not one.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix"];

/// The GGUF file that `given` means, if it means one: itself, or the only model in its `folder`. Safetensors with a
/// config come first.
pub(in crate::checkpoint) fn find(folder: &Path, given: &Path) -> Result<Option<PathBuf>> {
    if !given.is_dir() && (is_named_gguf(&given.to_string_lossy()) || starts_as_gguf(given)) {
        return Ok(Some(given.to_owned()));
    }
    if !given.is_dir() && !given.ends_with("config.json") {
        return Ok(None);
    }
    // A folder that cannot be listed may still have files of the usual names.
    let mut names = listing(folder).unwrap_or_default();
    let is_config = |name: &String| name == "config.json" || SIDE_FILES.contains(&name.as_str());
    if names.iter().any(is_config) && names.iter().any(|name| name.ends_with(".safetensors")) {
        return Ok(None);
    }
    names.retain(|name| is_named_gguf(name));
    let is_model = |name: &String| !COMPANIONS.iter().any(|word| name.to_ascii_lowercase().contains(word));
    if names.iter().any(is_model) {
        names.retain(is_model);
    }
    let mut stems = BTreeSet::new();
    names.retain(|name| Split::of(name).is_none_or(|split| stems.insert((split.stem.to_owned(), split.count))));
    let choices = names.join(", ");
    match &names[..] {
        [] => Ok(None),
        [only] => Ok(Some(folder.join(only))),
        _ => Err(Error::Invalid(format!("give the path of the GGUF file to read: {choices}")).in_file(folder)),
    }
}

fn is_named_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}

/// Ollama's files have no ending.
fn starts_as_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC
}

/// A name of the form `STEM-00002-of-00003.gguf`.
struct Split<'a> {
    stem: &'a str,
    count: u16,
}

impl<'a> Split<'a> {
    fn of(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        number.parse::<u16>().ok().and(Some(Split { stem, count: count.parse().ok()? }))
    }

    fn part(&self, index: u16) -> String {
        format!("{}-{:05}-of-{:05}.gguf", self.stem, index + 1, self.count)
    }
}

/// The file at `path`, or all parts in their order if it is one of several. The first has the model's keys.
pub(super) fn open_parts(path: &Path) -> Result<Vec<Container>> {
    let named = Container::open(path)?;
    let count: u16 = named.keys.get("split.count").map_err(|error| error.in_file(path))?.unwrap_or(1);
    if count <= 1 {
        return Ok(vec![named]);
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some(split) = Split::of(&name).filter(|split| split.count == count) else {
        let usual = Split { stem: "NAME", count }.part(0);
        return Err(
            Error::Invalid(format!("this is one of {count} parts, which need names like {usual}")).in_file(path)
        );
    };
    let open = |index: u16| {
        let own = path.with_file_name(split.part(index));
        if !own.exists() {
            return Err(Error::NotFound(format!("the part {} is missing", split.part(index))).in_file(path));
        }
        let part = Container::open(&own)?;
        let check = || {
            let stated: [u16; 2] = [part.keys.require("split.no")?, part.keys.require("split.count")?];
            ensure!(stated == [index, count], "it says that it is part {} of {}", u32::from(stated[0]) + 1, stated[1]);
            Ok(())
        };
        check().map_err(|error| error.in_file(&own)).map(|()| part)
    };
    let parts = (0..count).map(open).collect::<Result<Vec<_>>>()?;
    let check = || {
        let held: usize = parts.iter().map(|part| part.tensors.names().len()).sum();
        let stated = parts[0].keys.get("split.tensors.count")?.unwrap_or(held);
        ensure!(held == stated, "its {count} parts have {held} tensors, and should have {stated}");
        Ok(())
    };
    check().map_err(|error| error.in_file(path)).map(|()| parts)
}
