//! Finds a model's folder, and reads the small files in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

/// `model` itself if that is a path, and else the folder of the Hugging Face model of that name, downloaded if need be.
pub fn locate(model: &Path) -> Result<PathBuf> {
    let is_word = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let text = model.to_string_lossy();
    match text.split_once('/') {
        _ if model.exists() => Ok(model.into()),
        Some((owner, name)) if is_word(owner) && is_word(name) => {
            download(owner, name).with_context(|| format!("{text} is no folder here, and cannot be downloaded"))
        }
        _ => bail!("{text} does not exist, and is no Hugging Face name of the form OWNER/MODEL"),
    }
}

#[cfg(feature = "hub")]
fn download(owner: &str, name: &str) -> Result<PathBuf> {
    let patterns = |all: &[&str]| all.iter().map(|&pattern| pattern.to_owned()).collect();
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let fetch = |local_files_only| {
        repository
            .snapshot_download()
            .allow_patterns(patterns(&["*.safetensors", "*.index.json", "*config.json", "tokenizer.json", "*.jinja"]))
            .ignore_patterns(patterns(&["*/*", "consolidated*"]))
            .local_files_only(local_files_only)
            .send()
    };
    eprintln!("generate: fetching {owner}/{name} from Hugging Face");
    // Without a network, an earlier download will do.
    Ok(fetch(false).or_else(|error| fetch(true).or(Err(error)))?)
}

#[cfg(not(feature = "hub"))]
fn download(_: &str, _: &str) -> Result<PathBuf> {
    bail!("this build lacks the `hub` feature")
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_str(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// As [`read_json`], for a file that not every model has.
pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
