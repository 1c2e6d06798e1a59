//! Published checkpoints, read in place. Opening one reads its configs and headers; a layer's bytes are touched only
//! when its codes are.

mod awq;
mod compressed_tensors;
mod entries;
mod format;
mod fp8;
mod gptq;
mod json;
mod modelopt;
mod module;
mod moe;
mod mxfp4;
mod patterns;
mod store;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

pub use format::Format;
use format::{Quantization, Quantized};
use json::Object;
use module::{Module, Place};
use store::Store;

use crate::error::ensure;
use crate::tensor_file::{some_of, write_streamed};
use crate::{DType, Error, HostTensor, Layer, Result, Scheme};

/// A model's folder of config and safetensors files.
///
/// ```no_run
/// let checkpoint = bittile_formats::Checkpoint::open("Llama-3-8B-W4A16")?;
/// for name in checkpoint.layer_names() {
///     println!("{name}: {}", checkpoint.layer(&name)?.scheme);
/// }
/// # Ok::<(), bittile_formats::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    /// `config.json`, with the keys of a multimodal model's `text_config` on top.
    model: Object,
    dtype: DType,
    quantization: Option<Quantization>,
    store: Store,
    layers: IndexMap<String, Place>,
}

impl Checkpoint {
    /// The largest config file that is read, in bytes.
    pub const MAX_CONFIG_BYTES: u64 = 16 << 20;
    /// The largest index of shards that is read, in bytes.
    pub const MAX_INDEX_BYTES: u64 = 128 << 20;
    /// The most experts in one block.
    pub const MAX_EXPERTS: usize = 1 << 16;

    /// Opens the checkpoint at `path`: its folder, a file in it, or a Hugging Face cache entry or snapshot.
    ///
    /// What the config asks for and bittile lacks is refused here. A fault in one layer is reported by
    /// [`Checkpoint::layer`], so that the others stay usable.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let folder = store::folder_of(path.as_ref())?;
        let config = folder.join("config.json");
        let has_config = store::is_listed(&config);
        let model = if has_config { Object::read(&config, Self::MAX_CONFIG_BYTES)? } else { Object::default() };
        let text = model.get::<Object>("text_config").map_err(|error| error.in_file(&config))?;
        let model = text.unwrap_or_default().over(&model);
        let store = Store::open(&folder, path.as_ref())?;
        let quantization = Quantization::find(&folder, &model, &store)?;
        let format = quantization.as_ref().map_or(Format::Unquantized, |found| found.format);
        let dtype = model_type(&model, format).map_err(|error| error.in_file(&config))?;
        let layers =
            module::discover(&store, format == Format::CompressedTensors).map_err(|error| error.in_file(&folder))?;
        let checkpoint = Checkpoint { folder, model, dtype, quantization, store, layers };
        checkpoint.check_description(has_config)?;
        Ok(checkpoint)
    }

    /// Refuses quantized tensors that nothing describes, and layers described as quantized that are not.
    fn check_description(&self, has_config: bool) -> Result<()> {
        let Some(quantization) = &self.quantization else {
            let error = match self.layers.keys().next() {
                _ if !has_config => Error::NotFound("the file is missing".into()),
                Some(layer) => {
                    Error::Invalid("it is quantized, but there is no quantization_config".into()).in_layer(layer)
                }
                None => return Ok(()),
            };
            return Err(error.in_file(&self.folder.join("config.json")));
        };
        let is_plain = |name: &&str| !self.layers.contains_key(*name) && self.has_tensor(&format!("{name}.weight"));
        match quantization.reader.named_layers().into_iter().filter(is_plain).min() {
            Some(layer) => {
                let error = Error::Invalid("a group targets it, but its weight is not quantized".into());
                Err(error.in_layer(layer).in_file(&quantization.path))
            }
            None => Ok(()),
        }
    }

    /// The folder that holds the files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How the quantized layers are stored.
    pub fn format(&self) -> Format {
        self.quantization.as_ref().map_or(Format::Unquantized, |found| found.format)
    }

    /// The model's type. Where the config gives neither f16 nor bf16, it is f16 for GPTQ and AWQ, and otherwise bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The quantized linear layers, each expert's too, in the model's order.
    pub fn layer_names(&self) -> Vec<String> {
        self.layers.keys().cloned().collect()
    }

    /// One quantized layer, checked against the config. Its codes stay in the mapped file.
    pub fn layer(&self, name: &str) -> Result<Layer> {
        let name = name.strip_suffix(".weight").filter(|layer| self.layers.contains_key(*layer)).unwrap_or(name);
        self.with_module(name, |module, quantization| {
            let Quantized { weights, input, fixed } = quantization.reader.read(module)?;
            let bias = module.optional("bias")?.map(|_| module.vector("bias", weights.rows())).transpose()?;
            module.expect_all_used()?;
            let scheme = Scheme { weights: weights.scheme(), input, dtype: self.dtype, out: self.dtype };
            let layer = Layer { name: name.to_owned(), scheme, weights, bias, input: fixed };
            layer.validate()?;
            Ok(layer)
        })
    }

    /// Runs `read` on the tensors of a quantized layer, and adds the layer and its file to an error.
    fn with_module<T>(&self, name: &str, read: impl FnOnce(&Module, &Quantization) -> Result<T>) -> Result<T> {
        let (Some(place), Some(quantization)) = (self.layers.get(name), &self.quantization) else {
            return Err(self.no_such_layer(name));
        };
        let config = quantization.path.file_name().unwrap_or_default().to_string_lossy();
        read(&Module::new(name, place, &self.store, &config), quantization).map_err(|error| self.locate(error, name))
    }

    /// Adds a quantized layer's name, and the file that holds it, to an error.
    fn locate(&self, error: Error, layer: &str) -> Error {
        let first = self.layers.get(layer).and_then(|place| self.store.names(&place.stem).next());
        let file = first.and_then(|tensor| self.store.file(tensor));
        error.in_layer(layer).in_file(file.map_or(&self.folder, |file| file.path()))
    }

    fn no_such_layer(&self, name: &str) -> Error {
        let mut similar = self.layer_names();
        if similar.iter().any(|layer| layer.contains(name)) {
            similar.retain(|layer| layer.contains(name));
        }
        Error::NotFound(if self.has_tensor(&format!("{name}.weight")) {
            format!("the layer {name} is not quantized")
        } else {
            format!("there is no quantized layer {name:?}; {}", some_of(&similar))
        })
        .in_file(&self.folder)
    }

    fn has_tensor(&self, name: &str) -> bool {
        self.store.info(name).is_some()
    }

    /// The names of all stored tensors, sorted.
    pub fn tensor_names(&self) -> Vec<String> {
        self.store.names("").map(str::to_owned).collect()
    }

    /// A stored tensor as it is, such as an embedding or a norm's weight.
    pub fn tensor(&self, name: &str) -> Result<HostTensor> {
        match self.store.file(name) {
            Some(file) => file.get(name),
            None => Err(Error::NotFound(format!("there is no tensor {name:?}")).in_file(&self.folder)),
        }
    }

    /// Whether writing to `path` would replace one of the checkpoint's own files.
    #[doc(hidden)]
    pub fn owns_file(&self, path: impl AsRef<Path>) -> bool {
        let Ok(path) = path.as_ref().canonicalize() else { return false };
        let described = ["config.json", "model.safetensors.index.json"].map(|name| self.folder.join(name));
        let own = described.iter().chain(self.quantization.as_ref().map(|found| &found.path)).map(PathBuf::as_path);
        own.chain(self.store.files().iter().map(|file| file.path()))
            .any(|own| own.canonicalize().is_ok_and(|own| own == path))
    }

    /// Writes each quantized layer to a safetensors file as `<layer>.weight`, f32, N × K, a few rows at a time.
    /// The file appears whole or not at all.
    pub fn dequantize_to(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        ensure!(!self.owns_file(path), "{} is part of the checkpoint; write to another file", path.display());
        let describe = |name: &String| {
            let weights = self.layer(name)?.weights;
            Ok((format!("{name}.weight"), DType::F32, vec![weights.rows(), weights.cols()]))
        };
        write_streamed(path, self.layers.keys().map(describe).collect::<Result<_>>()?, |out| {
            for name in self.layers.keys() {
                let weights = self.layer(name)?.weights;
                let step = ((1 << 21) / weights.cols()).max(1);
                for first in (0..weights.rows()).step_by(step) {
                    let values = weights.dequantize_rows(first..weights.rows().min(first + step));
                    let values = values.map_err(|error| self.locate(error, name))?;
                    out.write_all(values.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened())?;
                }
            }
            Ok(())
        })
    }
}

fn model_type(model: &Object, format: Format) -> Result<DType> {
    let stated = model.word(&["dtype", "torch_dtype"])?.and_then(|name| name.trim_start_matches("torch.").parse().ok());
    Ok(match stated {
        Some(dtype @ (DType::F16 | DType::Bf16)) => dtype,
        _ if matches!(format, Format::Gptq | Format::Awq) => DType::F16,
        _ => DType::Bf16,
    })
}
