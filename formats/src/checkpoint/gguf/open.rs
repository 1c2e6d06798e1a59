//! Opens GGUF files as a checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::container::Container;
use super::{Header, Types, discover, files, moe};
use crate::checkpoint::json::Object;
use crate::checkpoint::models::Models;
use crate::checkpoint::renames::Renames;
use crate::checkpoint::store::Store;
use crate::checkpoint::{Checkpoint, Format, Quantization};
use crate::{DType, Error, Result};

/// The version of the blocks, which has been 2 since before GGUF.
const BLOCK_VERSION: u32 = 2;

impl Checkpoint {
    /// A value from the header of a GGUF file, such as `general.architecture` or `tokenizer.ggml.tokens`. It is `None`
    /// if the key is missing, and for any other format.
    pub fn gguf_value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(header) = &self.gguf else { return Ok(None) };
        header.keys.get(key).map_err(|error| error.in_file(&header.path))
    }

    pub(in crate::checkpoint) fn open_gguf(given: PathBuf, folder: PathBuf, path: &Path) -> Result<Self> {
        let (mut keys, mut tensors, mut quantized) = (None, Vec::new(), BTreeMap::new());
        for Container { keys: own, tensors: file, quantized: types } in files::open_parts(path)? {
            keys.get_or_insert(own);
            tensors.push(file);
            quantized.extend(types);
        }
        let (keys, path) = (keys.expect("a model has at least one part"), tensors[0].path().to_owned());
        let open = || {
            let version = keys.get("general.quantization_version")?.unwrap_or(BLOCK_VERSION);
            if version != BLOCK_VERSION && !quantized.is_empty() {
                return Err(Error::Unsupported(format!("the general.quantization_version {version}")));
            }
            let architecture: String = keys.get("general.architecture")?.unwrap_or_default();
            let width: Option<u64> = keys.get(&format!("{architecture}.embedding_length")).unwrap_or_default();
            let model: Object = serde_json::from_str(&serde_json::json!({ "hidden_size": width }).to_string())
                .expect("it is a JSON object");
            let store = Store::of_parts(tensors)?;
            let (layers, types) = discover(&store, &quantized)?;
            let reader = Box::new(Types { types, scales_routing: moe::scales_routing(&architecture) });
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Ok(Checkpoint {
                given,
                folder,
                renames: Renames::new(&model, &model),
                models: Models::new(&model)?,
                dtype: model_type(&architecture),
                quantization: Some(Quantization { format: Format::Gguf, file, reader }),
                store,
                layers,
                warnings: Vec::new(),
                gguf: Some(Header { path: path.clone(), keys, architecture }),
            })
        };
        open().map_err(|error| error.in_file(&path))
    }
}

/// A file does not record it. f16 holds the blocks' scales exactly, but these families' activations outgrow it.
fn model_type(architecture: &str) -> DType {
    if architecture == "gpt-oss" || architecture.starts_with("gemma") { DType::Bf16 } else { DType::F16 }
}
