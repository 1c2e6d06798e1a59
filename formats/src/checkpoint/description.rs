//! Finds the description of a checkpoint's quantization, and the reader for it. A new format is one row of `READERS`.

use std::path::{Path, PathBuf};

use super::context::Context;
use super::format::Format;
use super::json::Object;
use super::limits::MAX_CONFIG_BYTES;
use super::paths::{SIDE_FILES, is_listed};
use super::reader::{Open, Reader};
use super::store::Store;
use super::{
    auto_round, awq, bitnet, bitsandbytes, compressed_tensors, fp8, gptq, mlx, modelopt, mxfp4, quark, torchao,
};
use crate::{Error, Result};

const READERS: &[(Format, Open)] = &[
    (Format::CompressedTensors, compressed_tensors::open),
    (Format::Gptq, gptq::open),
    (Format::Awq, awq::open),
    (Format::Fp8, fp8::open),
    (Format::Mxfp8, fp8::open_mx),
    (Format::Mxfp4, mxfp4::open),
    (Format::ModelOpt, modelopt::open),
    (Format::AutoRound, auto_round::open),
    (Format::Quark, quark::open),
    (Format::Bitsandbytes, bitsandbytes::open),
    (Format::Torchao, torchao::open),
    (Format::Mlx, mlx::open),
    (Format::BitNet, bitnet::open),
];

/// A checkpoint's description of its quantization.
pub(super) struct Description {
    pub format: Format,
    /// The file that holds it.
    pub path: PathBuf,
    config: Object,
    open: Open,
}

impl Description {
    /// Reads `config.json`'s own description, or failing that a file beside it. The text model's keys win over those of
    /// the whole model.
    pub fn find(folder: &Path, configs: [&Object; 2], store: &Store) -> Result<Option<Description>> {
        let main = folder.join("config.json");
        // A conversion to MLX may leave the original's description in place. Its own has a key of its own.
        let of_mlx = configs.iter().rev().find_map(|config| config.get::<Object>("quantization").ok().flatten());
        if let Some(config) = of_mlx.filter(|_| has_mlx_tensors(store)) {
            return Ok(Some(Description { format: Format::Mlx, path: main, config, open: mlx::open }));
        }
        let [text, whole] = configs.map(|config| {
            config
                .get_any::<Object>(&["quantization_config", "compression_config"])
                .map_err(|error| error.in_file(&main))
        });
        let own = [text?, whole?].into_iter().flatten().reduce(|text, whole| text.over(&whole));
        let side = SIDE_FILES.into_iter().map(|name| folder.join(name)).find(|path| is_listed(path));
        let (path, config) = match (own, side) {
            (Some(own), side) if own.is_set("quant_method") || side.is_none() => (main, own),
            (_, Some(side)) => (side.clone(), Object::read(&side, MAX_CONFIG_BYTES)?),
            (_, None) => return Ok(None),
        };
        let (format, open) = choose(&config, store).map_err(|error| error.in_file(&path))?;
        Ok(Some(Description { format, path, config, open }))
    }

    pub fn reader(&self, context: &Context) -> Result<Box<dyn Reader>> {
        (self.open)(&self.config, context).map_err(|error| error.in_file(&self.path))
    }
}

pub(super) fn choose(config: &Object, store: &Store) -> Result<(Format, Open)> {
    let method = match config.word(&["quant_method", "method"])? {
        // Engines add the algorithm, which the config repeats.
        Some(method) if method.starts_with("modelopt_") => Format::ModelOpt.to_string(),
        Some(method) if method == "intel/auto-round" => Format::AutoRound.to_string(),
        Some(method) if method == "deepseek_v4_fp8" => Format::Fp8.to_string(),
        Some(method) => method,
        None => infer(config, store)?.to_string(),
    };
    READERS.iter().copied().find(|(format, _)| format.to_string() == method.replace('_', "-")).ok_or_else(|| {
        let known = Vec::from_iter(READERS.iter().map(|(format, _)| format.to_string())).join(", ");
        Error::Unsupported(format!("the quant_method {method:?} (bittile reads {known})"))
    })
}

fn has_mlx_tensors(store: &Store) -> bool {
    store
        .names("")
        .any(|name| name.strip_suffix(".scales").is_some_and(|module| store.has(&format!("{module}.weight"))))
}

/// The format of a description that does not name it. AWQ and GPTQ share file names and keys, but only GPTQ's
/// `qweight` has as many columns as its `scales`. MLX has their keys too, and no `qweight`.
fn infer(config: &Object, store: &Store) -> Result<Format> {
    if config.is_set("quantization") || config.is_set("quant_algo") {
        return Ok(Format::ModelOpt);
    }
    if config.is_set("load_in_4bit") || config.is_set("load_in_8bit") {
        return Ok(Format::Bitsandbytes);
    }
    if config.get_any::<u32>(&["bits", "w_bit"])?.is_none() {
        return Err(Error::Invalid("the key \"quant_method\" is missing".into()));
    }
    if has_mlx_tensors(store) {
        return Ok(Format::Mlx);
    }
    let columns = |name: &str| store.info(name).and_then(|info| info.shape.last().copied());
    let is_awq = store.names("").find_map(|name| {
        let stem = name.strip_suffix("qweight")?;
        Some(columns(name)? != columns(&format!("{stem}scales"))?)
    });
    Ok(if is_awq.unwrap_or(config.is_set("w_bit")) { Format::Awq } else { Format::Gptq })
}
