//! Finds the quantized layers among a checkpoint's tensors. Tensors decide, since a config does not list its modules.
//!
//! Every tensor that looks quantized ends up in a layer. One in no known layout makes a layer that cannot be read, so
//! that whatever goes through the layers meets it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::keys::Warnings;
use super::stacks::Stack;
use super::store::Store;
use crate::{Error, Result};

/// The parts of a weight that other layers may have too.
const WEIGHT_PARTS: [&str; 8] =
    ["weight", "blocks", "scale", "scales", "biases", "global_scale", "weight_shape", "weight_zero_point_2"];
/// Tensors that only a quantized layer has.
const MARKERS: [&str; 11] = [
    "_weight_qdata",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "qweight",
    "qzeros",
    "g_idx",
];
/// Words by which tools name a quantized weight's other parts, whatever comes before or after them.
const QUANTIZED_WORDS: [&str; 9] =
    ["weight_scale", "scale_inv", "weight_zero", "qweight", "qzeros", "qdata", "absmax", "quant_state", "SCB"];
/// Words by which a matrix of wide integers holds codes, and not positions or token ids.
const CODE_WORDS: [&str; 4] = ["weight", "proj", "packed", "codes"];
/// Tensors by which a module whose weight is not quantized still changes its input.
const INPUT_SCALES: [&str; 3] = ["input_scale", "input_global_scale", "pre_quant_scale"];
/// How the names of an expert's projections start, also where gate and up are one.
const PROJECTIONS: [&str; 6] = ["gate_", "up_", "down_", "w1", "w2", "w3"];

/// Tensors that cannot change a layer's result unless its scheme asks for them: scales and offsets of the KV cache, and
/// records of the calibration.
pub(super) const INERT: [&str; 21] = [
    "weight_shape",
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "kv_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "k_zero_point",
    "v_zero_point",
    "k_bias",
    "v_bias",
    "q_zero_point",
    "prob_scale",
    "input_quantizer._amax",
    "output_quantizer._amax",
    "weight_quantizer._amax",
    "_extra_state",
];

/// Whether a tensor of a quantized layer is part of its weight.
pub(super) fn is_weight_part(suffix: &str) -> bool {
    let is_nested = suffix.starts_with("weight.") || suffix.starts_with("_weight_") && !suffix.contains("_act_");
    WEIGHT_PARTS.contains(&suffix) || MARKERS.contains(&suffix) || is_nested
}

/// Where a layer's tensors are.
#[derive(Clone, Debug)]
pub(super) struct Place {
    /// What their names start with, up to and including the separator.
    pub stem: String,
    /// The index on their leading axis, and its extent.
    pub expert: Option<(usize, usize)>,
    /// Which half, where each tensor of an expert is gate's and up's concatenated.
    pub half: Option<usize>,
    /// The stack that holds them, if they are an expert's part of one.
    pub stack: Option<Arc<Stack>>,
    /// Whether the tensors are laid out as in some format that bittile reads.
    pub is_known: bool,
}

impl Place {
    /// The name of the module or of the stack.
    pub fn base(&self) -> &str {
        &self.stem[..self.stem.len() - 1]
    }

    /// The full name of the layer's tensor `suffix`.
    pub fn tensor(&self, suffix: &str) -> String {
        let stacked = self.stack.as_ref().and_then(|stack| stack.tensors.get(suffix));
        stacked.cloned().unwrap_or_else(|| format!("{}{suffix}", self.stem))
    }

    /// Every tensor that belongs to the layer: one of its own name, those below it, and those named after it. PEFT puts
    /// the layer itself below its name, beside the adapters.
    pub fn members<'a>(&'a self, store: &'a Store) -> impl Iterator<Item = &'a str> {
        let module = self.base().strip_suffix(".base_layer").unwrap_or(self.base());
        store.names(module).filter(|name| {
            let rest = &name[module.len()..];
            let is_named_after = rest.starts_with('_') && (!rest.contains('.') || rest.starts_with("_lora"));
            rest.is_empty() || rest.starts_with('.') || is_named_after
        })
    }

    /// The suffix under which a reader asks for one of the [members](Self::members), if it can.
    pub fn suffix<'n>(&'n self, member: &'n str) -> Option<&'n str> {
        match &self.stack {
            Some(stack) => stack.tensors.iter().find(|(_, name)| *name == member).map(|(suffix, _)| suffix.as_str()),
            None => member.strip_prefix(&self.stem),
        }
    }
}

/// The quantized layers and MoE blocks of a checkpoint, in the model's order.
#[derive(Debug, Default)]
pub(super) struct Layers {
    pub places: IndexMap<String, Place>,
    pub blocks: IndexSet<String>,
    /// For a block, a tensor that is named after its experts' projections and belongs to none of its layers.
    strays: HashMap<String, String>,
}

impl Layers {
    pub fn discover(store: &Store, mut stacks: BTreeMap<String, Stack>, warnings: &Warnings) -> Result<Layers> {
        let mut places = IndexMap::new();
        for (stem, is_known) in stems(store, &stacks) {
            let whole = Place { stem, expert: None, half: None, stack: None, is_known };
            for (name, place) in unstack(stacks.remove(whole.base()), whole) {
                if let Some(other) = places.get(&name).map(Place::base).filter(|other| *other != place.base()) {
                    return Err(Error::Invalid(format!("both {other} and {} hold the layer {name}", place.base())));
                }
                places.insert(name, place);
            }
        }
        places.sort_by_cached_key(|name, _| natural_order(name));
        let blocks: IndexSet<&str> = places.keys().filter_map(|name| block_of(name)).collect();
        let blocks = blocks.into_iter().map(str::to_owned).collect();
        let mut layers = Layers { places, blocks, strays: HashMap::new() };
        layers.strays = layers.find_strays(store);
        layers.warn_of_input_scales(store, warnings);
        Ok(layers)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    /// A tensor that seems to be meant for the layer among others, such as all experts' biases in one.
    pub fn stray(&self, layer: &str) -> Option<&str> {
        self.strays.get(block_of(layer)?).map(String::as_str)
    }

    fn find_strays(&self, store: &Store) -> HashMap<String, String> {
        let stacks: IndexSet<&str> =
            self.places.values().filter(|place| place.expert.is_some() || !place.is_known).map(Place::base).collect();
        let stray = |block: &String| {
            let prefix = format!("{block}.experts.");
            let is_projection = |name: &&str| PROJECTIONS.iter().any(|start| name[prefix.len()..].starts_with(start));
            let named: Vec<&str> = store.names(&prefix).filter(is_projection).collect();
            // An unquantized stack keeps the tensors that are named after it.
            let is_plain = |base: &str| {
                let weight = store.info(base).or_else(|| store.info(&format!("{base}.weight")));
                base.ends_with("_proj") && weight.is_some_and(|weight| weight.shape.len() == 3)
            };
            let is_owned = |name: &str| {
                let mut bases = name.match_indices(['.', '_']).map(|(at, _)| &name[..at]).chain([name]);
                is_empty(store, name)
                    || bases.any(|base| stacks.contains(base) || self.contains(base) || is_plain(base))
            };
            Some((block.clone(), named.into_iter().find(|name| !is_owned(name))?.to_owned()))
        };
        self.blocks.iter().filter_map(stray).collect()
    }

    fn warn_of_input_scales(&self, store: &Store, warnings: &Warnings) {
        let is_unapplied = |name: &&str| {
            name.rsplit_once('.').is_some_and(|(module, suffix)| {
                INPUT_SCALES.contains(&suffix)
                    && store.info(&format!("{module}.weight")).is_some_and(|weight| weight.shape.len() == 2)
                    && !self.contains(module)
            })
        };
        if let Some(name) = store.names("").find(is_unapplied) {
            warnings.add(format!("{name} is not applied, nor any other input scale of a weight that is not quantized"));
        }
    }
}

/// Whether a tensor has no elements, and so changes nothing.
pub(super) fn is_empty(store: &Store, name: &str) -> bool {
    store.info(name).is_some_and(|info| info.shape.contains(&0))
}

fn block_of(layer: &str) -> Option<&str> {
    Some(layer.split_once(".experts.")?.0)
}

/// A key that puts `layers.2` before `layers.10`.
pub(super) fn natural_order(name: &str) -> Vec<u8> {
    let mut key = Vec::with_capacity(2 * name.len());
    for part in name.split('.') {
        let number = part.parse::<u64>().ok();
        key.push(number.is_some().into());
        key.extend(number.iter().flat_map(|number| number.to_be_bytes()));
        key.extend(part.bytes().chain([0]));
    }
    key
}

/// The stem of each layer or stack, and whether its layout is known.
fn stems(store: &Store, stacks: &BTreeMap<String, Stack>) -> BTreeMap<String, bool> {
    let (mut stems, mut unknown) = (BTreeMap::new(), Vec::new());
    for (name, info) in store.infos() {
        match known_stem(name, info, store) {
            Some(stem) => drop(stems.insert(stem, true)),
            None if looks_quantized(name, info, store) => unknown.push(name),
            None => {}
        }
    }
    for base in stacks.keys() {
        stems.remove(&format!("{base}_"));
        stems.insert(format!("{base}."), true);
    }
    for name in unknown {
        // A layer that was found already refuses its own members.
        let last_dot = name.rfind('.').unwrap_or(0);
        let ends = name.match_indices(['.', '_']).filter(|&(at, separator)| separator == "." || at > last_dot);
        let mut bases = ends.map(|(at, _)| &name[..at]).chain([name]);
        if !bases.any(|base| ['.', '_'].iter().any(|separator| stems.contains_key(&format!("{base}{separator}")))) {
            stems.insert(format!("{}.", module_of(name)), false);
        }
    }
    stems
}

fn known_stem(name: &str, info: &TensorInfo, store: &Store) -> Option<String> {
    // bitsandbytes may keep its codes in a tensor of any type.
    if let Some((module, _)) = name.split_once(".weight.quant_state.bitsandbytes__") {
        return Some(format!("{module}."));
    }
    let (module, suffix) = name.rsplit_once('.')?;
    let holds_bytes = info.shape.len() >= 2 && info.dtype.bitsize() <= 8 && info.dtype != Dtype::BOOL;
    let is_mlx = || info.dtype == Dtype::U32 && store.has(&format!("{module}.scales"));
    if MARKERS.contains(&suffix) || (suffix == "weight" && (holds_bytes || is_mlx())) {
        return Some(format!("{module}."));
    }
    let stack = name.strip_suffix("_blocks").or(name.strip_suffix("_scales"))?;
    (module.ends_with("experts") && holds_bytes).then(|| format!("{stack}_"))
}

/// Whether a tensor's name or type is that of a quantized weight's part, and not that of a mask or a table of indices.
fn looks_quantized(name: &str, info: &TensorInfo, store: &Store) -> bool {
    let (module, suffix) = name.rsplit_once('.').unwrap_or(("", name));
    let is_in_layer = || {
        let is_scale = |suffix: &str| suffix.starts_with(".scale") || suffix == ".s";
        let has_scales = || store.names(&format!("{module}.")).any(|other| is_scale(&other[module.len()..]));
        module.ends_with("_proj") || name.contains("experts.") || has_scales()
    };
    let is_matrix = info.shape.len() >= 2;
    let has_code_word = || CODE_WORDS.iter().any(|word| suffix.contains(word));
    let holds_codes = match info.dtype {
        Dtype::BOOL | Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 => false,
        dtype if dtype.bitsize() <= 8 => !suffix.contains("mask") && (has_code_word() || is_matrix && suffix != "bias"),
        _ => is_matrix && (has_code_word() || is_in_layer()),
    };
    let is_named = QUANTIZED_WORDS.iter().any(|word| suffix.contains(word)) || name.contains(".quant_state.");
    !info.shape.contains(&0) && !INERT.contains(&suffix) && (holds_codes || is_named)
}

/// The module or stack that a tensor in an unknown layout seems to belong to.
fn module_of(name: &str) -> &str {
    let Some((module, suffix)) = name.rsplit_once('.') else { return name };
    if suffix.trim_start_matches('_').starts_with("weight") {
        return module;
    }
    suffix.find("_proj").map_or(name, |at| &name[..module.len() + 1 + at + "_proj".len()])
}

/// The layers at `whole`: itself, or if it is a stack those of each expert.
fn unstack(stack: Option<Stack>, whole: Place) -> Vec<(String, Place)> {
    let Some(stack) = stack.map(Arc::new) else { return vec![(whole.base().to_owned(), whole)] };
    let place = |expert, half| Place {
        expert: Some((expert, stack.count())),
        half,
        stack: Some(stack.clone()),
        ..whole.clone()
    };
    stack.layers().map(|(name, expert, half)| (name, place(expert, half))).collect()
}
