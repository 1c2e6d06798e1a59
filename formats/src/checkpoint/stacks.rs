//! Stacks: tensors that hold one projection of all of a block's experts, on a leading axis. Whatever a tool calls them
//! and whichever way round it stores them, each expert becomes an ordinary N × K layer.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::format::Format;
use super::limits::MAX_EXPERTS;
use super::models::Models;
use super::store::Store;
use crate::{Error, Result};

/// What follows the name of a stack that is a module of its own, in the name of its codes.
const MODULE_ENDINGS: [&str; 6] = [".weight_packed", ".qweight", ".blocks", ".weight", "._weight_qdata", "_blocks"];
/// The same for a stack that is a parameter of the experts' module.
const PARAMETER_ENDINGS: [&str; 6] = ["_weight_packed", "_packed", "_qweight", "_weight", "_qdata", ""];
/// Endings that stand for `weight_` and themselves, since the stack's name takes the place of `weight`.
const WEIGHT_PARTS: [&str; 8] =
    ["packed", "scale", "scale_inv", "scale_2", "shape", "zero_point", "global_scale", "g_idx"];
/// The codes that may lie either way round. Other formats fix that themselves.
const TURNABLE: [&str; 3] = ["weight", "weight_packed", "_weight_qdata"];
/// Tensors that have one value for a matrix, and so two where gate and up were quantized apart.
const SCALARS: [&str; 4] = ["weight_scale_2", "weight_global_scale", "input_scale", "input_global_scale"];
/// How the `model_type` starts where the experts' parameters are K first.
const K_FIRST_FAMILIES: [&str; 6] = ["llama4", "gpt_oss", "qwen3_vl_moe", "aria", "ergo", "openai_privacy_filter"];

/// How a stack of gate and up is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fusion {
    /// As one layer for each expert.
    Whole,
    /// As two, since each tensor of an expert is gate's and up's concatenated.
    Halves,
    /// As two, whose biases alternate in the model's own `gate_up_proj_bias`.
    HalvesWithInterleavedBias,
}

#[derive(Debug)]
pub(super) struct Stack {
    /// What the names of its layers start with, before the expert's index.
    parent: String,
    /// What they end with, after it. Empty for a stack that is not of experts.
    projection: String,
    /// Its tensors, by the suffix that each has in an ordinary layer.
    pub tensors: BTreeMap<String, String>,
    /// The shape of its codes.
    shape: Vec<usize>,
    is_module: bool,
    pub fusion: Fusion,
    /// Whether each expert's matrices are stored transposed.
    pub k_first: bool,
    /// Whether it has the model's width on neither side of those matrices, as where codes are packed along N.
    pub is_misfit: bool,
}

/// The stacks of a checkpoint, by name.
pub(super) fn find(store: &Store, models: &Models, format: Format) -> Result<BTreeMap<String, Stack>> {
    let family = models.text.word(&["model_type"]).ok().flatten().unwrap_or_default();
    let mut stacks = BTreeMap::new();
    for (name, info) in store.infos().filter(|(_, info)| info.shape.len() > 2 && holds_codes(info.dtype)) {
        let Some((base, mut stack)) = Stack::of(name, info.dtype, &info.shape) else { continue };
        if info.shape[0] > MAX_EXPERTS || info.shape.contains(&0) {
            return Err(Error::Limit(format!("{base} is {:?}; a stack holds 1 to {MAX_EXPERTS} experts", info.shape)));
        }
        stack.gather(base, store, format, family == "gpt_oss");
        stacks.entry(base.to_owned()).or_insert(stack);
    }
    let is_usually_k_first = K_FIRST_FAMILIES.iter().any(|start| family.starts_with(start));
    let mut siblings: BTreeMap<String, Vec<&mut Stack>> = BTreeMap::new();
    for stack in stacks.values_mut().filter(|stack| stack.is_turnable()) {
        siblings.entry(stack.parent.clone()).or_default().push(stack);
    }
    for (parent, stacks) in &mut siblings {
        let widths = ["hidden_size", "moe_latent_size"].map(|key| models.of(parent).get::<usize>(key).ok().flatten());
        orient(stacks, &Vec::from_iter(widths.into_iter().flatten()), is_usually_k_first);
    }
    Ok(stacks)
}

fn holds_codes(dtype: Dtype) -> bool {
    !matches!(dtype, Dtype::BOOL | Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64)
}

/// Settles which way round the stacks of one block lie. Their shapes tell, unless all are square.
fn orient(stacks: &mut [&mut Stack], widths: &[usize], is_usually_k_first: bool) {
    let sides = |stack: &Stack| [stack.shape[1], stack.shape[2]];
    let down = stacks.iter().find(|stack| stack.is_down()).map(|stack| sides(stack));
    let up = stacks.iter().find(|stack| !stack.is_down()).map(|stack| sides(stack));
    // The model's width is down's N, and up's K, which packing can only shorten.
    let by_pair = down.zip(up).map(|(down, up)| [down[0] >= up[1], down[1] >= up[0]]);
    let by_width = match (down, up) {
        (Some(down), _) => Some(down.map(|side| widths.contains(&side))),
        (None, up) => up.map(|up| [up[1], up[0]].map(|side| widths.contains(&side))),
    };
    let only = |[n_first, k_first]: [bool; 2]| (n_first != k_first).then_some(k_first);
    for stack in stacks {
        // A module's weight is N first, so only a width on its other side and its pair together say otherwise.
        stack.k_first = match (stack.is_module, by_pair.and_then(only), by_width.and_then(only)) {
            (true, Some(false), _) => false,
            (true, _, width) => down.is_some() && width == Some(true),
            (false, pair, width) => pair.or(width.filter(|_| down.is_some())).unwrap_or(is_usually_k_first),
        };
        let has_width = |down: [usize; 2]| widths.is_empty() || widths.contains(&down[usize::from(stack.k_first)]);
        stack.is_misfit = !stack.is_module && !down.is_none_or(has_width);
    }
}

impl Stack {
    /// The name of the stack whose codes are the tensor `codes`, and that stack without its tensors.
    fn of<'n>(codes: &'n str, dtype: Dtype, shape: &[usize]) -> Option<(&'n str, Stack)> {
        let ending = MODULE_ENDINGS.iter().chain(&PARAMETER_ENDINGS).find(|ending| codes.ends_with(*ending))?;
        let (base, is_module) = (&codes[..codes.len() - ending.len()], MODULE_ENDINGS.contains(ending));
        let (holder, own) = base.rsplit_once('.')?;
        let own = own.trim_start_matches('_');
        let is_projection = own.ends_with("_proj") || ["w1", "w2", "w3", "fc1", "fc2"].contains(&own);
        let (block, last) = holder.rsplit_once('.').unwrap_or(("", holder));
        let (parent, projection) = match (last, own) {
            _ if last.ends_with("experts") && (is_module || is_projection) => (holder.to_owned(), own),
            // Granite's and Step's stacks sit in the block itself, and MLX's in a module of another name.
            (_, "input_linear") => (format!("{holder}.experts"), "gate_up_proj"),
            (_, "output_linear") => (format!("{holder}.experts"), "down_proj"),
            ("moe", _) if is_projection => (format!("{holder}.experts"), own),
            ("switch_mlp", "fc1") => (format!("{block}.experts"), "up_proj"),
            ("switch_mlp", "fc2") => (format!("{block}.experts"), "down_proj"),
            ("switch_mlp", _) if is_projection => (format!("{block}.experts"), own),
            ("switch_glu", _) if is_projection && block.ends_with("experts") => (block.to_owned(), own),
            // MLX also stacks the heads of latent attention.
            _ if dtype == Dtype::U32 && *ending == ".weight" => (base.to_owned(), ""),
            _ => return None,
        };
        let stack = Stack {
            parent,
            projection: projection.to_owned(),
            tensors: BTreeMap::new(),
            shape: shape.to_vec(),
            is_module,
            fusion: Fusion::Whole,
            k_first: false,
            is_misfit: false,
        };
        Some((base, stack))
    }

    /// Finds the tensors that are named after `base`, and whether they hold gate and up apart.
    fn gather(&mut self, base: &str, store: &Store, format: Format, is_interleaved: bool) {
        let is_from_torchao = base.contains("._");
        for name in store.names(base) {
            let rest = &name[base.len()..];
            let suffix = match (rest.strip_prefix('.'), rest.strip_prefix('_').filter(|own| !own.contains('.'))) {
                (Some(own), _) => own.to_owned(),
                (_, Some(own)) if is_from_torchao => format!("_weight_{own}"),
                (_, Some(own)) if WEIGHT_PARTS.contains(&own) => format!("weight_{own}"),
                (_, Some(own)) => own.to_owned(),
                _ if rest.is_empty() => "weight".to_owned(),
                _ => continue,
            };
            self.tensors.entry(suffix).or_insert_with(|| name.to_owned());
        }
        if self.projection != "gate_up_proj" {
            return;
        }
        let has_two = |suffix: &str| {
            self.tensors
                .get(suffix)
                .and_then(|name| store.info(name))
                .is_some_and(|info| info.shape == [self.count(), 2])
        };
        // compressed-tensors concatenates gate and up when it stacks experts, and leaves the model's biases as they were.
        let is_repacked = format == Format::CompressedTensors
            && self.is_module
            && base.ends_with(".gate_up_proj")
            && !has_two("weight_shape");
        let outer_bias = self.tensors.get("bias").is_some_and(|name| name.ends_with("_bias"));
        if is_repacked && is_interleaved && outer_bias {
            self.fusion = Fusion::HalvesWithInterleavedBias;
        } else if is_repacked || !is_interleaved && (SCALARS.into_iter().any(has_two) || has_two("weight_scale")) {
            self.fusion = Fusion::Halves;
            // Nothing tells the order of such a bias, so it stays unused and refuses the layer.
            self.tensors.retain(|suffix, _| !(outer_bias && is_repacked && suffix == "bias"));
        }
    }

    /// How many experts it holds.
    pub fn count(&self) -> usize {
        self.shape[0]
    }

    fn is_down(&self) -> bool {
        ["down_proj", "w2", "fc2"].contains(&self.projection.as_str())
    }

    fn is_turnable(&self) -> bool {
        let is_mlx = self.tensors.contains_key("scales");
        self.shape.len() == 3 && !is_mlx && TURNABLE.iter().any(|suffix| self.tensors.contains_key(*suffix))
    }

    /// The name of each layer, with its expert and, where gate and up are apart, its half.
    pub fn layers(&self) -> impl Iterator<Item = (String, usize, Option<usize>)> {
        let parts = match self.fusion {
            Fusion::Whole => vec![(self.projection.as_str(), None)],
            _ => vec![("gate_proj", Some(0)), ("up_proj", Some(1))],
        };
        (0..self.count()).flat_map(move |expert| {
            parts.clone().into_iter().map(move |(projection, half)| {
                (format!("{}.{expert}.{projection}", self.parent).trim_end_matches('.').to_owned(), expert, half)
            })
        })
    }
}
