//! Finds a model's folder, and reads the small files in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

/// `model` itself if that is a path, and else the Hugging Face model or GGUF file of that name, downloaded if need be.
pub fn locate(model: &Path) -> Result<PathBuf> {
    let is_word = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let text = model.to_string_lossy();
    let (is_name, failed) = (text.split('/').all(is_word), || format!("{text} is not here, and cannot be downloaded"));
    match text.splitn(3, '/').collect::<Vec<_>>()[..] {
        _ if model.exists() => Ok(model.into()),
        [owner, name] if is_name && !name.ends_with(".gguf") => {
            let wanted = ["*.safetensors", "*.index.json", "*config.json", "tokenizer.json", "*.jinja"];
            download(owner, name, &wanted, &["*/*", "consolidated*"]).with_context(failed)
        }
        [owner, name, file] if is_name && file.ends_with(".gguf") => {
            let parts = file.replace("-00001-of-", "-*-of-");
            Ok(download(owner, name, &[&parts], &[]).with_context(failed)?.join(file))
        }
        _ => bail!("{text} does not exist, and is no Hugging Face name like OWNER/MODEL or OWNER/MODEL/FILE.gguf"),
    }
}

#[cfg(feature = "hub")]
fn download(owner: &str, name: &str, wanted: &[&str], unwanted: &[&str]) -> Result<PathBuf> {
    let patterns = |all: &[&str]| all.iter().map(|&pattern| pattern.to_owned()).collect();
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let fetch = |local_files_only| {
        repository
            .snapshot_download()
            .allow_patterns(patterns(wanted))
            .ignore_patterns(patterns(unwanted))
            .local_files_only(local_files_only)
            .send()
    };
    eprintln!("generate: fetching {owner}/{name} from Hugging Face");
    // Without a network, an earlier download will do.
    Ok(fetch(false).or_else(|error| fetch(true).or(Err(error)))?)
}

#[cfg(not(feature = "hub"))]
fn download(_: &str, _: &str, _: &[&str], _: &[&str]) -> Result<PathBuf> {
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
