//! GGUF, llama.cpp's format: one file or a few parts, with the model's settings and tokenizer inside.
//!
//! A layer has its tensor's name, less `.weight`. An expert's is `blk.0.experts.3.gate_proj`, as in other formats.

mod container;
mod files;
mod moe;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use container::{Container, Keys, type_of};
pub(super) use files::find;
use serde::de::DeserializeOwned;

use super::json::Object;
use super::layers::{Layers, Place, natural_order};
use super::limits::MAX_EXPERTS;
use super::models::Models;
use super::module::Module;
use super::reader::{Quantized, Reader};
use super::renames::Renames;
use super::store::Store;
use super::{Checkpoint, Format, Quantization};
use crate::error::ensure;
use crate::ggml::{self, Kind};
use crate::{DType, Error, Result};

/// The version of the blocks, which has been 2 since before GGUF.
const BLOCK_VERSION: u32 = 2;

/// What a GGUF checkpoint has in place of a config.
#[derive(Debug)]
pub(super) struct Header {
    /// The file that holds it.
    pub path: PathBuf,
    keys: Keys,
    architecture: String,
}

impl Checkpoint {
    /// A value from the header of a GGUF file, such as `general.architecture` or `tokenizer.ggml.tokens`. It is `None`
    /// if the key is missing, and for any other format.
    pub fn gguf_value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(header) = &self.gguf else { return Ok(None) };
        header.keys.get(key).map_err(|error| error.in_file(&header.path))
    }

    pub(super) fn open_gguf(given: PathBuf, folder: PathBuf, path: &Path) -> Result<Self> {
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

/// The layers among the `quantized` tensors, and the number of each one's type.
fn discover(store: &Store, quantized: &BTreeMap<String, u32>) -> Result<(Layers, HashMap<String, u32>)> {
    let (mut layers, mut types) = (Layers::default(), HashMap::new());
    for (tensor, &kind) in quantized {
        let (module, is_known) = tensor.strip_suffix(".weight").map_or((&tensor[..], false), |module| (module, true));
        let whole = Place { stem: format!("{module}."), expert: None, half: None, stack: None, is_known };
        let shape = store.info(tensor).map_or(&[][..], |info| &info.shape);
        let experts = Experts::named(module).filter(|_| is_known && !shape.contains(&0));
        let places = match (&experts, shape) {
            (Some(own @ Experts { only: Some(index), .. }), _) => vec![(own.layer(*index), whole)],
            (Some(own), &[count, _, _]) => {
                if count > MAX_EXPERTS {
                    return Err(Error::Limit(format!("{tensor} has {count} experts, past the limit of {MAX_EXPERTS}")));
                }
                (0..count)
                    .map(|index| (own.layer(index), Place { expert: Some((index, count)), ..whole.clone() }))
                    .collect()
            }
            _ => vec![(module.to_owned(), whole)],
        };
        layers.blocks.extend(experts.map(|experts| experts.block.to_owned()));
        for (name, place) in places {
            ensure!(types.insert(name.clone(), kind).is_none(), "two tensors hold the layer {name}");
            layers.places.insert(name, place);
        }
    }
    layers.places.sort_by_cached_key(|name, _| natural_order(name));
    layers.blocks.sort_by_cached_key(|name| natural_order(name));
    Ok((layers, types))
}

/// One projection of a block's routed experts.
struct Experts<'a> {
    block: &'a str,
    projection: &'a str,
    /// Files from before 2024 have a tensor for each expert, and no stack.
    only: Option<usize>,
}

impl<'a> Experts<'a> {
    /// Of `blk.0.ffn_gate_exps`, or `blk.0.ffn_gate.3`.
    fn named(module: &'a str) -> Option<Self> {
        let (block, rest) = module.rsplit_once(".ffn_")?;
        let (projection, only) = match rest.split_once('.') {
            Some((projection, index)) => (projection, Some(index.parse().ok()?)),
            None => (rest.strip_suffix("_exps")?, None),
        };
        ["gate", "up", "gate_up", "down"].contains(&projection).then_some(Experts { block, projection, only })
    }

    fn layer(&self, index: usize) -> String {
        format!("{}.experts.{index}.{}_proj", self.block, self.projection)
    }
}

#[derive(Debug)]
struct Types {
    /// By layer.
    types: HashMap<String, u32>,
    /// Whether the `scale` of a stack of down projections is the router's, and no part of theirs.
    scales_routing: bool,
}

impl Reader for Types {
    fn read(&self, module: &Module) -> Result<Quantized> {
        let number = self.types[module.name];
        let format = match type_of(number) {
            Some((_, Kind::Blocks(format))) => format,
            other => {
                let name = other.map_or(format!("number {number}"), |(name, _)| name.to_owned());
                return Err(Error::Unsupported(format!("the GGUF type {name} (bittile reads {})", ggml::supported())));
            }
        };
        if self.scales_routing && module.stack().is_some_and(|stack| stack.ends_with("ffn_down_exps")) {
            module.optional("scale")?;
        }
        // Any further axes, such as the heads of latent attention, count as rows.
        let blocks = module.required("weight")?;
        let (&row_bytes, outer) = blocks.shape.split_last().unwrap_or((&0, &[]));
        Ok(format.matrix(blocks.data, [outer.iter().product(), row_bytes])?.into())
    }
}
