//! GGUF, llama.cpp's format: one file or a few parts, with the model's settings and tokenizer inside.
//!
//! A layer has its tensor's name, less `.weight`. An expert's is `blk.0.experts.3.gate_proj`, as in other formats.

mod container;
mod files;
mod moe;
mod open;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use container::{Keys, type_of};
pub(super) use files::find;

use super::layers::{Layers, Place, natural_order};
use super::limits::MAX_EXPERTS;
use super::module::Module;
use super::reader::{Quantized, Reader};
use super::store::Store;
use crate::error::ensure;
use crate::ggml::{self, Kind};
use crate::{Error, Result};

/// What a GGUF checkpoint has in place of a config.
#[derive(Debug)]
pub(super) struct Header {
    /// The file that holds it.
    pub path: PathBuf,
    keys: Keys,
    architecture: String,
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
