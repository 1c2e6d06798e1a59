//! Finds the quantized layers among a checkpoint's tensors, and gives a format's reader checked access to those of
//! one layer, whether it has tensors of its own or is one expert of a stack.

use std::cell::RefCell;
use std::collections::BTreeSet;

use indexmap::IndexMap;
use safetensors::Dtype;

use super::Checkpoint;
use super::store::Store;
use crate::error::ensure;
use crate::matrix::storage::StoredScales;
use crate::tensor_file::RawTensor;
use crate::{DType, Error, Granularity, Result};

/// The tensors that hold a layer's codes, in one format or another.
const CODES: [&str; 4] = ["weight_packed", "qweight", "blocks", "weight"];
/// Tensors that only a quantized layer has.
const MARKERS: [&str; 10] = [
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
/// Tensors that cannot change a layer's result unless its scheme asks for them.
pub(super) const INERT: [&str; 13] = [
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
];

/// Whether a tensor of a quantized layer is part of its weight.
pub(super) fn is_weight_part(suffix: &str) -> bool {
    CODES.contains(&suffix) || MARKERS.contains(&suffix) || matches!(suffix, "scales" | "weight_shape")
}

/// Where a layer's tensors are.
#[derive(Clone, Debug)]
pub(super) struct Place {
    /// What their names start with, up to and including the separator.
    pub stem: String,
    /// The index on their leading axis, and its extent.
    expert: Option<(usize, usize)>,
    /// Which half, where each tensor of an expert is gate's and up's concatenated.
    half: Option<usize>,
}

impl Place {
    /// The rest of each tensor's name.
    pub fn suffixes<'a>(&'a self, store: &'a Store) -> impl Iterator<Item = &'a str> {
        store.names(&self.stem).map(|name| &name[self.stem.len()..]).filter(|suffix| !suffix.contains('.'))
    }
}

/// Every quantized layer by name, in the model's order. Tensors decide, since a config does not list its modules.
pub(super) fn discover(store: &Store, concatenated_gate_up: bool) -> Result<IndexMap<String, Place>> {
    let stems: BTreeSet<String> = store.names("").filter_map(|name| quantized_stem(store, name)).collect();
    let mut places = IndexMap::new();
    for stem in stems {
        let name = &stem[..stem.len() - 1];
        let codes = CODES.iter().find_map(|suffix| store.info(&format!("{stem}{suffix}")));
        let stack = name.rsplit_once('.').filter(|(parent, _)| parent.ends_with("experts"));
        let (Some((parent, projection)), Some(codes)) = (stack, codes.filter(|codes| codes.shape.len() > 2)) else {
            places.insert(name.to_owned(), Place { stem: stem.clone(), expert: None, half: None });
            continue;
        };
        let (count, limit) = (codes.shape[0], Checkpoint::MAX_EXPERTS);
        if count > limit || codes.shape.contains(&0) {
            return Err(Error::Limit(format!("{name} is {:?}; a stack holds 1 to {limit} experts", codes.shape)));
        }
        let split = concatenated_gate_up && projection == "gate_up_proj";
        let layers = if split { vec![("gate_proj", Some(0)), ("up_proj", Some(1))] } else { vec![(projection, None)] };
        for (expert, &(projection, half)) in (0..count).flat_map(|expert| layers.iter().map(move |l| (expert, l))) {
            let place = Place { stem: stem.clone(), expert: Some((expert, count)), half };
            places.insert(format!("{parent}.{expert}.{projection}"), place);
        }
    }
    places.sort_by_cached_key(|name, _| natural_order(name));
    Ok(places)
}

/// A key that puts `layers.2` before `layers.10`.
pub(super) fn natural_order(name: &str) -> Vec<(Option<u64>, String)> {
    name.split('.').map(|part| (part.parse().ok(), part.to_owned())).collect()
}

fn quantized_stem(store: &Store, name: &str) -> Option<String> {
    let (module, suffix) = name.rsplit_once('.')?;
    let info = store.info(name)?;
    let holds_codes = info.shape.len() >= 2 && info.dtype.bitsize() <= 8 && info.dtype != Dtype::BOOL;
    if MARKERS.contains(&suffix) || (suffix == "weight" && holds_codes) {
        return Some(format!("{module}."));
    }
    if !module.ends_with("experts") || !holds_codes {
        return None;
    }
    match name.strip_suffix("_blocks").or(name.strip_suffix("_scales")) {
        Some(stack) => Some(format!("{stack}_")),
        // Codes without a suffix are a layer too, so that they are refused and not passed over.
        None => suffix.ends_with("_proj").then(|| format!("{name}_")),
    }
}

/// The tensors of one layer.
pub(super) struct Module<'a> {
    pub name: &'a str,
    place: &'a Place,
    store: &'a Store,
    /// The name of the file that describes the quantization.
    pub config: &'a str,
    used: RefCell<Vec<String>>,
}

impl<'a> Module<'a> {
    pub fn new(name: &'a str, place: &'a Place, store: &'a Store, config: &'a str) -> Self {
        Module { name, place, store, config, used: RefCell::default() }
    }

    /// The names by which a config may refer to the layer: its own, and its stack's.
    pub fn names(&self) -> [&'a str; 2] {
        [self.name, &self.place.stem[..self.place.stem.len() - 1]]
    }

    /// The first of `suffixes` that the layer has, or else the first.
    pub fn spelling<'s>(&self, suffixes: &[&'s str]) -> &'s str {
        let present = |suffix: &&&str| self.store.info(&format!("{}{suffix}", self.place.stem)).is_some();
        suffixes.iter().find(present).unwrap_or(&suffixes[0])
    }

    pub fn optional(&self, suffix: &str) -> Result<Option<RawTensor>> {
        let name = format!("{}{suffix}", self.place.stem);
        let (Some(file), Some(info)) = (self.store.file(&name), self.store.info(&name)) else { return Ok(None) };
        self.used.borrow_mut().push(suffix.to_owned());
        if let Some((_, count)) = self.place.expert {
            ensure!(info.shape.first() == Some(&count), "{name} is {:?}, not a stack of {count} experts", info.shape);
        }
        let tensor = file.window(&name, self.place.expert.map(|(expert, _)| expert));
        let (Some(mut tensor), Some(half)) = (tensor.clone(), self.place.half) else { return Ok(tensor) };
        let even = tensor.shape.first().is_some_and(|rows| rows.is_multiple_of(2));
        ensure!(even, "{name} is {:?}, which is not gate's and up's tensors concatenated", info.shape);
        tensor.shape[0] /= 2;
        let len = tensor.data.len() / 2;
        tensor.data = tensor.data.slice(half * len..(half + 1) * len);
        Ok(Some(tensor))
    }

    pub fn required(&self, suffix: &str) -> Result<RawTensor> {
        self.optional(suffix)?.ok_or_else(|| {
            let has = self.place.suffixes(self.store).collect::<Vec<_>>().join(", ");
            Error::Invalid(format!("{} implies a tensor {suffix}, but the layer has only: {has}", self.config))
        })
    }

    /// The error for a tensor that is not what the config implies.
    pub fn contradiction(&self, suffix: &str, tensor: &RawTensor, expected: impl std::fmt::Display) -> Error {
        let (dtype, shape) = (tensor.dtype, &tensor.shape);
        Error::Invalid(format!("{suffix} is {dtype} {shape:?}, but {} implies {expected}", self.config))
    }

    /// A non-empty two-dimensional tensor of `dtype`, and its shape.
    pub fn matrix(&self, suffix: &str, dtype: Dtype) -> Result<(RawTensor, [usize; 2])> {
        let tensor = self.required(suffix)?;
        match tensor.shape[..] {
            [rows, cols] if rows > 0 && cols > 0 && tensor.dtype == dtype => Ok((tensor, [rows, cols])),
            _ => Err(self.contradiction(suffix, &tensor, format_args!("a matrix of {dtype}"))),
        }
    }

    /// A tensor of exactly this type and, axes of length 1 aside, this shape.
    pub fn shaped(&self, suffix: &str, dtype: Dtype, shape: &[usize]) -> Result<RawTensor> {
        let tensor = self.required(suffix)?;
        if tensor.dtype != dtype || !same_shape(&tensor.shape, shape) {
            return Err(self.contradiction(suffix, &tensor, format_args!("{dtype} {shape:?}")));
        }
        Ok(tensor)
    }

    /// Row-major scales of `shape`, in the type that the file gives them. `U8` is E8M0 where `bytes_are_e8m0`.
    pub fn scales(&self, suffix: &str, shape: [usize; 2], bytes_are_e8m0: bool) -> Result<StoredScales> {
        let tensor = self.required(suffix)?;
        let dtype = match tensor.known_dtype() {
            Some(DType::U8) if bytes_are_e8m0 => Some(DType::E8m0),
            dtype => {
                dtype.filter(|dtype| matches!(dtype, DType::F32 | DType::F16 | DType::Bf16 | DType::E4m3 | DType::E8m0))
            }
        };
        match dtype {
            Some(dtype) if same_shape(&tensor.shape, &shape) => {
                Ok(StoredScales::row_major(tensor.data, dtype, shape[1]))
            }
            _ => Err(self.contradiction(suffix, &tensor, format_args!("floating-point scales {shape:?}"))),
        }
    }

    /// The `len` values of a vector.
    pub fn vector(&self, suffix: &str, len: usize) -> Result<Vec<f32>> {
        let tensor = self.required(suffix)?;
        if !same_shape(&tensor.shape, &[len]) {
            return Err(self.contradiction(suffix, &tensor, format_args!("the shape [{len}]")));
        }
        Ok(tensor.to_host()?.to_f32())
    }

    pub fn scalar(&self, suffix: &str) -> Result<f32> {
        Ok(self.vector(suffix, 1)?[0])
    }

    /// The values of an integer tensor, if the layer has it.
    pub fn integers(&self, suffix: &str) -> Result<Option<Vec<i32>>> {
        let read = |tensor: RawTensor| tensor.to_host().and_then(|tensor| tensor.to_i32());
        self.optional(suffix)?.map(read).transpose().map_err(|error| Error::Invalid(format!("{suffix}: {error}")))
    }

    /// Refuses a zero point other than 0 where the config says that there is none.
    pub fn expect_symmetric(&self, suffix: &str) -> Result<()> {
        let all_zero = self.optional(suffix)?.is_none_or(|tensor| tensor.data.iter().all(|&byte| byte == 0));
        ensure!(all_zero, "the layer has a {suffix}, but {} says that it is symmetric", self.config);
        Ok(())
    }

    /// Refuses a tensor that the reader passed over, since it may change the arithmetic.
    pub fn expect_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        let unused = |suffix: &&str| !used.iter().any(|used| used == suffix) && !INERT.contains(suffix);
        match self.place.suffixes(self.store).find(unused) {
            Some(suffix) => Err(Error::Invalid(format!(
                "the tensor {suffix} is not supported: it has no part in the scheme that {} gives",
                self.config
            ))),
            None => Ok(()),
        }
    }
}

fn same_shape(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|&&extent| extent != 1).eq(b.iter().filter(|&&extent| extent != 1))
}

/// The granularity of a `group_size` key, where -1 means whole rows.
pub(super) fn grouping(group_size: i64) -> Result<Granularity> {
    match u32::try_from(group_size) {
        Ok(size @ 1..) => Ok(Granularity::Group(size)),
        _ if group_size == -1 => Ok(Granularity::Channel),
        _ => Err(Error::Invalid(format!("a group size of {group_size} is neither positive nor -1"))),
    }
}
