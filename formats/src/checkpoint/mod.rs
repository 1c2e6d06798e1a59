//! Published checkpoints, read in place. Opening one reads its configs and headers; a layer's bytes are touched only
//! when its codes are.

mod auto_round;
mod awq;
mod bitnet;
mod bitsandbytes;
mod compressed_tensors;
mod context;
mod declared;
mod description;
mod entries;
mod format;
mod fp8;
mod gguf;
mod gptq;
mod json;
mod keys;
mod layers;
mod limits;
mod mlx;
mod modelopt;
mod models;
mod module;
mod moe;
mod mxfp4;
mod paths;
mod patterns;
mod quark;
mod reader;
mod renames;
mod stacks;
mod store;
mod torchao;
mod weights;
mod writers;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use context::Context;
pub use declared::DeclaredLayer;
use description::Description;
pub use format::Format;
use json::Object;
use keys::Warnings;
use layers::Layers;
use models::Models;
use module::Module;
pub use moe::MoeDescription;
use reader::{Quantized, Reader};
use renames::Renames;
use store::Store;

use crate::error::ensure;
use crate::tensor_file::{destination, some_of, write_streamed};
use crate::{DType, Error, HostTensor, Layer, Result, Scheme};

/// A model's folder of config and safetensors files, or its GGUF file.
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
    /// The path that the user named.
    given: PathBuf,
    folder: PathBuf,
    models: Models,
    dtype: DType,
    quantization: Option<Quantization>,
    store: Store,
    layers: Layers,
    renames: Renames,
    warnings: Vec<String>,
    gguf: Option<gguf::Header>,
}

#[derive(Debug)]
struct Quantization {
    format: Format,
    /// The name of the file that describes it.
    file: String,
    reader: Box<dyn Reader>,
}

impl Checkpoint {
    /// The largest config file that is read, in bytes.
    pub const MAX_CONFIG_BYTES: u64 = limits::MAX_CONFIG_BYTES;
    /// The largest index of shards that is read, in bytes.
    pub const MAX_INDEX_BYTES: u64 = limits::MAX_INDEX_BYTES;
    /// The most experts in one block.
    pub const MAX_EXPERTS: usize = limits::MAX_EXPERTS;

    /// Opens the checkpoint at `path`: its folder, a file in it, or a Hugging Face cache entry or snapshot. A weight
    /// file that is named is the one that is read, and a shard means all of its index. A part of a GGUF model means all
    /// its parts.
    ///
    /// What the config asks for and bittile lacks is refused here. A fault in one layer is reported by
    /// [`Checkpoint::layer`], so that the others stay usable. Any [warnings](Checkpoint::warnings) are logged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let given = path.as_ref().to_owned();
        let folder = paths::folder_of(&given)?;
        if let Some(file) = gguf::find(&folder, &given)? {
            return Self::open_gguf(given, folder, &file);
        }
        let config = folder.join("config.json");
        let in_config = |error: Error| error.in_file(&config);
        let has_config = paths::is_listed(&config);
        let whole = if has_config { Object::read(&config, Self::MAX_CONFIG_BYTES)? } else { Object::default() };
        let models = Models::new(&whole).map_err(in_config)?;
        let model = &models.text;
        let warnings = Warnings::default();
        let store = Store::open(&folder, paths::weights(&folder, &given, &warnings)?)?;
        let description = Description::find(&folder, [model, &whole], &store)?;
        let format = description.as_ref().map_or(Format::Unquantized, |found| found.format);
        let dtype = model_type(model, format).map_err(in_config)?;

        let renames = Renames::new(&whole, model);
        let layers =
            stacks::find(&store, &models, format).and_then(|stacks| Layers::discover(&store, stacks, &warnings));
        let layers = layers.map_err(|error| error.in_file(&folder))?;
        let context = Context {
            folder: Some(&folder),
            model,
            store: &store,
            layers: &layers,
            renames: &renames,
            warnings: &warnings,
        };
        let quantization = match (description, layers.places.keys().next()) {
            (Some(found), _) => {
                let file = found.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                Some(Quantization { format, file, reader: found.reader(&context)? })
            }
            (None, _) if !has_config => return Err(in_config(Error::NotFound("the file is missing".into()))),
            (None, Some(layer)) => {
                let error = Error::Invalid("it is quantized, but there is no quantization_config".into());
                return Err(in_config(error.in_layer(layer)));
            }
            (None, None) => None,
        };
        let warnings = warnings.into_list();
        warnings.iter().for_each(|warning| log_once(format!("warning: {}: {warning}", folder.display())));
        Ok(Checkpoint { given, folder, models, dtype, quantization, store, layers, renames, warnings, gguf: None })
    }

    /// What bittile could not account for, though the checkpoint loads: above all, keys of the quantization config
    /// that it does not know.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The folder that holds the files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How the quantized layers are stored.
    pub fn format(&self) -> Format {
        self.quantization.as_ref().map_or(Format::Unquantized, |found| found.format)
    }

    /// The model's type. Where the config gives neither f16 nor bf16, it is f16 for GPTQ, AWQ and most GGUF
    /// files, and otherwise bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The quantized linear layers, each expert's too, in the model's order. Tensors that look quantized in a layout
    /// that bittile does not know are listed too, as layers that [`Checkpoint::layer`] refuses.
    pub fn layer_names(&self) -> Vec<String> {
        self.layers.places.keys().cloned().collect()
    }

    /// One quantized layer, checked against the config. Its codes stay in the mapped file. Each of its tensors is used,
    /// is known to change nothing, or is named in the error.
    pub fn layer(&self, name: &str) -> Result<Layer> {
        let name = name.strip_suffix(".weight").filter(|layer| self.layers.contains(layer)).unwrap_or(name);
        self.with_module(name, |module, reader| {
            module.expect_known()?;
            if let Some(tensor) = self.layers.stray(name) {
                return Err(module.has_no_part(tensor));
            }
            let Quantized { weights, input, fixed, factors, bias_factor } = reader.read(module)?;
            let mut bias = module.bias(weights.rows())?;
            bias.iter_mut().flatten().for_each(|value| *value *= bias_factor);
            let widths = [weights.cols(), weights.rows()];
            let rotations = reader.transforms().map(|all| all.of_layer(module, widths)).transpose()?;
            module.expect_all_used()?;
            let scheme = Scheme { weights: weights.scheme(), input, dtype: self.dtype, out: self.dtype };
            let mut layer = Layer { name: name.to_owned(), bias, input: fixed, ..Layer::unchecked(scheme, weights) };
            layer.input_factors = factors;
            [layer.input_rotation, layer.output_rotation] = rotations.unwrap_or_default();
            layer.validate()?;
            Ok(layer)
        })
    }

    /// Runs `read` on the tensors of a quantized layer, and adds the layer and its file to an error.
    fn with_module<T>(&self, name: &str, read: impl FnOnce(&Module, &dyn Reader) -> Result<T>) -> Result<T> {
        let (Some(place), Some(quantization)) = (self.layers.places.get(name), &self.quantization) else {
            return Err(self.no_such_layer(name));
        };
        let module = Module::new(name, place, &self.store, &self.renames, &quantization.file);
        read(&module, &*quantization.reader).map_err(|error| self.locate(error, name))
    }

    /// Adds a quantized layer's name, and the file that holds it, to an error.
    fn locate(&self, error: Error, layer: &str) -> Error {
        let first = self.layers.places.get(layer).and_then(|place| place.members(&self.store).next());
        let file = first.and_then(|tensor| self.store.file(tensor));
        error.in_layer(layer).in_file(file.map_or(&self.folder, |file| file.path()))
    }

    fn no_such_layer(&self, name: &str) -> Error {
        let mut similar = self.layer_names();
        if similar.iter().any(|layer| layer.contains(name)) {
            similar.retain(|layer| layer.contains(name));
        }
        Error::NotFound(if self.store.has(&format!("{name}.weight")) {
            format!("the layer {name} is not quantized")
        } else {
            format!("there is no quantized layer {name:?}; {}", some_of(&similar))
        })
        .in_file(&self.folder)
    }

    /// The names of all stored tensors, sorted.
    pub fn tensor_names(&self) -> Vec<String> {
        self.store.names("").map(str::to_owned).collect()
    }

    fn transforms(&self) -> Option<&compressed_tensors::Transforms> {
        self.quantization.as_ref()?.reader.transforms()
    }

    /// A stored tensor as it is, such as an embedding or a norm's weight. A weight that is not quantized and needs a
    /// rotation at run time is refused.
    pub fn tensor(&self, name: &str) -> Result<HostTensor> {
        self.transforms().map_or(Ok(()), |all| all.check_plain(name).map_err(|error| error.in_file(&self.folder)))?;
        match self.store.file(name) {
            Some(file) => file.get(name),
            None => Err(Error::NotFound(format!("there is no tensor {name:?}")).in_file(&self.folder)),
        }
    }

    /// The weights that [`tensor`](Self::tensor) refuses for their rotations.
    #[doc(hidden)]
    pub fn rotated_plain_names(&self) -> Vec<String> {
        self.transforms().into_iter().flat_map(|all| all.plain()).cloned().collect()
    }

    /// Whether writing to `path` would replace one of the checkpoint's own files, or make one that is read instead.
    #[doc(hidden)]
    pub fn owns_file(&self, path: impl AsRef<Path>) -> bool {
        let path = destination(path.as_ref());
        let usual = ["config.json", paths::USUAL_FILE, paths::USUAL_INDEX].into_iter().chain(paths::SIDE_FILES);
        let read = self.store.paths().chain([self.given.as_path()]).map(Path::to_owned);
        usual.map(|name| self.folder.join(name)).chain(read).any(|own| destination(&own) == path)
    }

    /// Writes each quantized layer to a safetensors file as `<layer>.weight`, f32, N × K, a few rows at a time.
    /// What it does to its input or output follows, as `.pre_quant_scale` (K), `.input_rotation` and `.output_rotation`
    /// (square). The file appears whole or not at all. That there is no such layer is an error.
    pub fn dequantize_to(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        ensure!(!self.owns_file(path), "{} is part of the checkpoint; write to another file", path.display());
        if self.layers.places.is_empty() {
            return Err(Error::NotFound(format!("{} has no quantized layers", self.given.display())));
        }
        let (mut tensors, mut has_warned) = (Vec::new(), false);
        for name in self.layers.places.keys() {
            let layer = self.layer(name)?;
            has_warned = has_warned || layer.warn_of_transforms();
            let weight = ("weight", vec![layer.weights.rows(), layer.weights.cols()]);
            let factors = layer.input_factors.iter().map(|factors| (Layer::FACTORS, vec![factors.len()]));
            let rotations = layer.rotations().map(|(suffix, rotation)| (suffix, vec![rotation.size(); 2]));
            let parts = [weight].into_iter().chain(factors).chain(rotations);
            tensors.extend(parts.map(|(suffix, shape)| (format!("{name}.{suffix}"), DType::F32, shape)));
        }
        write_streamed(path, tensors, |out| {
            let mut write = |values: &[f32]| {
                out.write_all(values.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened())
            };
            for name in self.layers.places.keys() {
                let layer = self.layer(name)?;
                let weights = &layer.weights;
                let step = ((1 << 21) / weights.cols()).max(1);
                for first in (0..weights.rows()).step_by(step) {
                    let values = weights.dequantize_rows(first..weights.rows().min(first + step));
                    write(&values.map_err(|error| self.locate(error, name))?)?;
                }
                write(layer.input_factors.as_deref().unwrap_or_default())?;
                for (_, rotation) in layer.rotations() {
                    (0..rotation.size()).try_for_each(|row| write(&rotation.row(row)))?;
                }
            }
            Ok(())
        })
    }
}

/// One command may open a checkpoint several times, and should not repeat itself.
fn log_once(warning: String) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if LOGGED.lock().unwrap_or_else(PoisonError::into_inner).insert(warning.clone()) {
        log::warn!("{warning}");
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
