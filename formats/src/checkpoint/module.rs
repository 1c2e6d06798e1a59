//! Gives a format's reader checked access to the tensors of one layer, whether it has its own or is one expert of a
//! stack, and keeps count of those that were used.

use std::cell::RefCell;

use safetensors::Dtype;

use super::layers::{INERT, Place, is_empty};
use super::renames::{Names, Renames};
use super::stacks::Fusion;
use super::store::Store;
use crate::error::ensure;
use crate::matrix::storage::{Along, Packing, StoredCodes, StoredScales};
use crate::tensor_file::RawTensor;
use crate::{DType, Error, Granularity, Result};

/// The most layers that are fused into one, each with a scale of its own for its input or output.
const MOST_FUSED: usize = 4;

/// The names by which a config may refer to a layer: its own and, for an expert of a stack, the stack's.
pub(super) struct Aliases<'a> {
    own: Names<'a>,
    stack: Option<Names<'a>>,
}

impl<'a> Aliases<'a> {
    pub fn new(name: &'a str, place: Option<&'a Place>, renames: &Renames, store: &Store) -> Self {
        let stack = place.filter(|place| place.expert.is_some()).map(|place| renames.names(place.base(), store));
        Aliases { own: renames.names(name, store), stack }
    }

    /// The layer's name in the checkpoint.
    pub fn stored(&self) -> &str {
        &self.own[0]
    }

    /// The names under one naming, the layer's own first.
    pub fn under(&self, naming: usize) -> impl Iterator<Item = &str> {
        [Some(&self.own), self.stack.as_ref()].into_iter().flatten().map(move |names| names[naming].as_ref())
    }

    /// The first naming that gives the same names as `naming`.
    pub fn first_like(&self, naming: usize) -> usize {
        (0..naming).find(|&other| self.under(other).eq(self.under(naming))).unwrap_or(naming)
    }

    /// The namings that differ from all before them.
    pub fn namings(&self) -> impl Iterator<Item = usize> {
        (0..self.own.len()).filter(|&naming| self.first_like(naming) == naming)
    }

    /// The names under all namings.
    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.namings().flat_map(|naming| self.under(naming))
    }

    /// Those [namings](Self::namings) under which a pattern may exclude the layer. One that changes the last part is
    /// left out: a pattern for a router called `gate` was not written for the `w1` that is now a `gate_proj`.
    pub fn namings_for_exclusion(&self) -> impl Iterator<Item = usize> {
        let last = |naming: usize| self.own[naming].rsplit('.').next();
        self.namings().filter(move |&naming| last(naming) == last(0))
    }
}

/// Whether the layer makes keys or values.
pub(super) fn feeds_cache(layer: &str) -> bool {
    ["k_proj", "v_proj"].iter().any(|name| layer.ends_with(name))
}

/// The tensors of one layer.
#[derive(Clone)]
pub(super) struct Module<'a> {
    pub name: &'a str,
    place: &'a Place,
    pub store: &'a Store,
    renames: &'a Renames,
    /// The name of the file that describes the quantization.
    pub config: &'a str,
    used: RefCell<Vec<String>>,
}

impl<'a> Module<'a> {
    pub fn new(name: &'a str, place: &'a Place, store: &'a Store, renames: &'a Renames, config: &'a str) -> Self {
        Module { name, place, store, renames, config, used: RefCell::default() }
    }

    pub fn aliases(&self) -> Aliases<'a> {
        Aliases::new(self.name, Some(self.place), self.renames, self.store)
    }

    /// The first of `suffixes` that the layer has, or else the first.
    pub fn spelling<'s>(&self, suffixes: &[&'s str]) -> &'s str {
        suffixes.iter().find(|suffix| self.store.has(&self.place.tensor(suffix))).unwrap_or(&suffixes[0])
    }

    /// The type of a tensor, if the layer has it.
    pub fn dtype(&self, suffix: &str) -> Option<Dtype> {
        self.store.info(&self.place.tensor(suffix)).map(|info| info.dtype)
    }

    /// The name of the stack that holds the layer, if one does.
    pub fn stack(&self) -> Option<&str> {
        self.place.expert.map(|_| self.place.base())
    }

    /// Whether the layer's matrices are stored transposed. [`Module::codes`] and [`Module::scales`] read those in place,
    /// and the other methods give a copy that is N first.
    pub fn is_k_first(&self) -> bool {
        self.place.stack.as_ref().is_some_and(|stack| stack.k_first)
    }

    /// The layer's part of a tensor, the way round that it is stored.
    fn stored(&self, suffix: &str) -> Result<Option<RawTensor>> {
        let name = self.place.tensor(suffix);
        let found = self.store.file(&name).and_then(|file| Some((file, file.info(&name)?)));
        let Some((file, info)) = found else { return Ok(None) };
        self.used.borrow_mut().push(suffix.to_owned());
        let Some((expert, count)) = self.place.expert else { return Ok(file.raw(&name)) };
        let is_vector = info.shape.len() == 1 && matches!(suffix, "weight_shape" | "pre_quant_scale");
        let is_shared = is_vector || info.shape.first().is_none_or(|&extent| extent == 1 && count > 1);
        ensure!(is_shared || info.shape[0] == count, "{name} is {:?}, not a stack of {count} experts", info.shape);
        let index = if is_shared { (info.shape.len() > 1).then_some(0) } else { Some(expert) };
        let tensor = file.window(&name, index);
        let (Some(mut tensor), Some(half)) = (tensor.clone(), self.place.half) else { return Ok(tensor) };
        if suffix == "pre_quant_scale" && is_shared || tensor.shape.iter().all(|&extent| extent == 1) {
            return Ok(Some(tensor));
        }
        let axis = usize::from(self.is_k_first() && tensor.shape.len() == 2);
        let even = !tensor.data.is_empty() && tensor.shape[axis].is_multiple_of(2);
        ensure!(even, "{name} is {:?}, which is not gate's and up's tensors concatenated", info.shape);
        let (row_bytes, len) = ((tensor.data.len() / tensor.shape[0]).max(1), tensor.data.len() / 2);
        let alternate = |run: usize| tensor.data.chunks(run).skip(half).step_by(2).flatten().copied().collect();
        let fusion = self.place.stack.as_ref().map(|stack| stack.fusion);
        tensor.data = match suffix {
            "bias" if fusion == Some(Fusion::HalvesWithInterleavedBias) => alternate(row_bytes),
            _ if axis == 1 => alternate(row_bytes.div_ceil(2)),
            _ => tensor.data.slice(half * len..(half + 1) * len),
        };
        tensor.shape[axis] /= 2;
        Ok(Some(tensor))
    }

    pub fn optional(&self, suffix: &str) -> Result<Option<RawTensor>> {
        let Some(tensor) = self.stored(suffix)? else { return Ok(None) };
        let (true, &[rows, cols]) = (self.is_k_first(), &tensor.shape[..]) else { return Ok(Some(tensor)) };
        let size = tensor.dtype.bitsize() / 8;
        ensure!(size > 0, "{suffix} is {} and K first, which is not supported", tensor.dtype);
        let element = |at: usize| &tensor.data[(at % rows * cols + at / rows) * size..][..size];
        let data = (0..rows * cols).flat_map(element).copied().collect();
        Ok(Some(RawTensor { dtype: tensor.dtype, shape: vec![cols, rows], data }))
    }

    pub fn required(&self, suffix: &str) -> Result<RawTensor> {
        self.optional(suffix)?.ok_or_else(|| self.lacks(suffix))
    }

    fn lacks(&self, suffix: &str) -> Error {
        let has = self.place.members(self.store).map(|name| self.shown(name)).collect::<Vec<_>>().join(", ");
        Error::Invalid(format!("{} implies a tensor {suffix}, but the layer has only: {has}", self.config))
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

    /// Codes of `bits` bits in a matrix of `dtype` whose rows run along K, with N and the number of codes that fit in a
    /// row.
    pub fn codes(&self, suffix: &str, dtype: Dtype, bits: u32, packing: Packing) -> Result<(StoredCodes, [usize; 2])> {
        let tensor = self.stored(suffix)?.ok_or_else(|| self.lacks(suffix))?;
        let (rows, cols) = match tensor.shape[..] {
            [rows, cols] if rows > 0 && cols > 0 && tensor.dtype == dtype => (rows, cols),
            _ => return Err(self.contradiction(suffix, &tensor, format_args!("a matrix of {dtype}"))),
        };
        let (n, items) = if self.is_k_first() { (cols, rows) } else { (rows, cols) };
        let row_bits = items * dtype.bitsize();
        let is_bytewise = matches!(packing, Packing::Unsigned | Packing::Signed);
        let codes = match (self.is_k_first(), dtype.bitsize()) {
            (false, _) if row_bits.is_multiple_of(8) => {
                StoredCodes::in_rows(tensor.data, bits, packing, Along::K, row_bits / 8)
            }
            (true, 8) if is_bytewise => StoredCodes::in_rows(tensor.data, bits, packing, Along::N, n),
            (true, 8) => StoredCodes::in_byte_columns(tensor.data, bits, packing, Along::K, n),
            (true, 32) => StoredCodes::in_columns(tensor.data, bits, packing, Along::K, n),
            _ => return Err(self.contradiction(suffix, &tensor, "rows of whole bytes along K")),
        };
        Ok((codes, [n, row_bits / if is_bytewise { 8 } else { bits as usize }]))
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
        let tensor = self.stored(suffix)?.ok_or_else(|| self.lacks(suffix))?;
        let shape = if self.is_k_first() { [shape[1], shape[0]] } else { shape };
        let dtype = match tensor.known_dtype() {
            Some(DType::U8) if bytes_are_e8m0 => Some(DType::E8m0),
            dtype => {
                dtype.filter(|dtype| matches!(dtype, DType::F32 | DType::F16 | DType::Bf16 | DType::E4m3 | DType::E8m0))
            }
        };
        match dtype {
            Some(dtype) if same_shape(&tensor.shape, &shape) => {
                let scales = StoredScales::row_major(tensor.data, dtype, shape[1]);
                Ok(if self.is_k_first() { scales.transposed() } else { scales })
            }
            _ => Err(self.contradiction(suffix, &tensor, format_args!("floating-point scales {shape:?}"))),
        }
    }

    /// Whether the layer's part of a tensor has this shape, axes of length 1 aside.
    pub fn has_shape(&self, suffix: &str, shape: [usize; 2]) -> bool {
        let shape = if self.is_k_first() { [shape[1], shape[0]] } else { shape };
        self.stored(suffix).ok().flatten().is_some_and(|tensor| same_shape(&tensor.shape, &shape))
    }

    /// The `len` values of a vector.
    pub fn vector(&self, suffix: &str, len: usize) -> Result<Vec<f32>> {
        let tensor = self.required(suffix)?;
        if !same_shape(&tensor.shape, &[len]) {
            return Err(self.contradiction(suffix, &tensor, format_args!("the shape [{len}]")));
        }
        if tensor.known_dtype().is_some_and(|dtype| !dtype.is_float()) && !suffix.ends_with("zero_point") {
            return Err(self.contradiction(suffix, &tensor, "floating-point values"));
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

    /// Whether a tensor is missing, or all its bits are 0.
    pub fn is_zero(&self, suffix: &str) -> Result<bool> {
        Ok(self.stored(suffix)?.is_none_or(|tensor| tensor.data.iter().all(|&byte| byte == 0)))
    }

    /// Refuses a zero point other than 0 where the config says that there is none.
    pub fn expect_symmetric(&self, suffix: &str) -> Result<()> {
        ensure!(self.is_zero(suffix)?, "the layer has a {suffix}, but {} says that it is symmetric", self.config);
        Ok(())
    }

    /// The factors of an input of `cols` columns, if the layer has them.
    pub fn factors(&self, suffix: &str, cols: usize) -> Result<Option<Vec<f32>>> {
        self.optional(suffix)?.map(|_| self.vector(suffix, cols)).transpose()
    }

    /// The bias of a layer with `rows` outputs, if it has one.
    pub fn bias(&self, rows: usize) -> Result<Option<Vec<f32>>> {
        self.optional("bias")?.map(|_| self.vector("bias", rows)).transpose()
    }

    /// Refuses a layer in a layout that no reader knows.
    pub fn expect_known(&self) -> Result<()> {
        let describe = |name| self.store.info(name).map(|info| format!("{name} ({} {:?})", info.dtype, info.shape));
        let tensors = || self.place.members(self.store).filter_map(describe).collect::<Vec<_>>().join(", ");
        ensure!(self.place.is_known, "it looks quantized, but its layout is not supported: {}", tensors());
        let is_misfit = self.place.stack.as_ref().is_some_and(|stack| stack.is_misfit);
        ensure!(!is_misfit, "its stack is neither N first nor K first for the model's hidden_size: {}", tensors());
        Ok(())
    }

    /// Refuses a tensor that the reader passed over, since it may change the arithmetic.
    pub fn expect_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        let is_known = |suffix: &str| used.iter().any(|used| used == suffix) || self.is_inert(suffix);
        let is_unused = |name: &&str| !self.place.suffix(name).is_some_and(is_known) && !is_empty(self.store, name);
        self.place.members(self.store).find(is_unused).map_or(Ok(()), |name| Err(self.has_no_part(name)))
    }

    /// A scale for each channel of the input or output is no record: it smooths them. Those of keys and values are the
    /// KV cache's.
    fn is_inert(&self, suffix: &str) -> bool {
        let may_smooth =
            matches!(suffix, "input_scale" | "activation_scale") || suffix == "output_scale" && !feeds_cache(self.name);
        let most = MOST_FUSED * self.place.expert.map_or(1, |(_, count)| count);
        let values = || self.store.info(&self.place.tensor(suffix)).map_or(0, |info| info.shape.iter().product());
        INERT.contains(&suffix) && (!may_smooth || values() <= most)
    }

    /// The error for a tensor that the layer's scheme does not account for.
    pub fn has_no_part(&self, tensor: &str) -> Error {
        let config = self.config;
        Error::Invalid(format!(
            "the tensor {tensor} is not supported: it has no part in the scheme that {config} gives"
        ))
    }

    /// A member's name, as short as it can be told by.
    fn shown<'n>(&self, member: &'n str) -> &'n str {
        member.strip_prefix(&self.place.stem).unwrap_or(member)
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
