//! Checkpoints and linear layers on the host.

use std::collections::HashSet;
use std::path::PathBuf;

use bittile_formats::check::WeightSource;
use bittile_formats::{self as formats, Code, DType, GlobalScale, HostTensor, QuantizedMatrix, Rank, Scheme, Split};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::blocks::MoeBlock;
use crate::tensors::{Host, TorchType};
use crate::{Result, json, refusal};

#[pyclass(frozen, module = "bittile")]
pub struct Checkpoint(pub formats::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(path: PathBuf) -> Result<Self> {
        Ok(Self(formats::Checkpoint::open(path)?))
    }

    #[getter]
    fn dtype(&self) -> TorchType {
        TorchType(self.0.dtype())
    }

    fn layer_names(&self) -> Vec<String> {
        self.0.layer_names()
    }

    fn layer(&self, name: &str) -> Result<Layer> {
        Ok(Layer(self.0.layer(name)?))
    }

    fn moe_names(&self) -> Vec<String> {
        self.0.moe_names()
    }

    #[pyo3(signature = (name, *, shared=true, description=None))]
    fn moe(&self, name: &str, shared: bool, description: Option<Bound<'_, PyDict>>) -> Result<MoeBlock> {
        let as_json = |fields: Bound<'_, PyDict>| -> PyResult<String> {
            fields.py().import("json")?.call_method1("dumps", (&fields,))?.extract()
        };
        let json = description.map(as_json).transpose()?;
        let description = json.map(|json| json.parse::<formats::MoeDescription>()).transpose()?;
        Ok(MoeBlock(self.0.read_moe(name, description.as_ref(), shared)?))
    }

    fn tensor_names(&self) -> Vec<String> {
        self.0.tensor_names()
    }

    fn tensor(&self, name: &str) -> Result<Host> {
        Ok(Host(self.0.tensor(name)?))
    }

    fn gguf_value<'py>(&self, py: Python<'py>, key: &str) -> Result<Bound<'py, PyAny>> {
        let value: Option<serde_json::Value> = self.0.gguf_value(key)?;
        Ok(py.import("json")?.call_method1("loads", (json(&value)?,))?)
    }

    fn __repr__(&self) -> String {
        format!("Checkpoint({:?})", self.0.folder())
    }
}

/// The stored tensors that belong to no quantized layer.
#[pyfunction]
pub fn plain_tensor_names(checkpoint: &Checkpoint) -> Vec<String> {
    let layers = HashSet::<String>::from_iter(checkpoint.0.layer_names());
    let is_plain = |name: &String| name.rsplit_once('.').is_none_or(|(module, _)| !layers.contains(module));
    checkpoint.0.names().into_iter().filter(is_plain).collect()
}

/// The weights that are not quantized, and are rotated at run time.
#[pyfunction]
pub fn rotated_plain_names(checkpoint: &Checkpoint) -> Vec<String> {
    checkpoint.0.rotated_plain_names()
}

#[pyclass(frozen, from_py_object, module = "bittile")]
#[derive(Clone)]
pub struct Layer(pub formats::Layer);

#[pymethods]
impl Layer {
    #[staticmethod]
    #[pyo3(signature = (scheme, weight, *, bias=None, name=String::new()))]
    fn quantize(py: Python<'_>, scheme: &str, weight: Host, bias: Option<Host>, name: String) -> Result<Self> {
        let (scheme, [n, k]) = (scheme_for(scheme, weight.0.dtype())?, weight.matrix_shape("weight")?);
        if !weight.0.dtype().is_float() {
            return Err(refusal(format!("the weight is {}; give codes to `from_tensors`", weight.0.dtype())));
        }
        let weights = py.detach(|| QuantizedMatrix::quantize(scheme.weights, n, k, &weight.0.to_f32()))?;
        Self::assemble(scheme, weights, bias, name)
    }

    #[staticmethod]
    #[pyo3(signature = (
        scheme, codes, scales, *, zeros=None, offsets=None, in_features=None, group_index=None, global_scale=None, bias=None,
        name=String::new(),
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python's keyword arguments")]
    fn from_tensors(
        scheme: &str,
        codes: Host,
        scales: Host,
        zeros: Option<Host>,
        offsets: Option<Host>,
        in_features: Option<usize>,
        group_index: Option<Host>,
        global_scale: Option<Host>,
        bias: Option<Host>,
        name: String,
    ) -> Result<Self> {
        let (scheme, [n, stored]) = (scheme_for(scheme, scales.0.dtype())?, codes.matrix_shape("codes")?);
        let (weights, k) = (scheme.weights, in_features.unwrap_or(stored));
        if weights.multipliers.is_some() {
            return Err(refusal(format!("{weights} has two levels of scale; give its blocks to `from_gguf`")));
        }
        let mut builder = QuantizedMatrix::builder(weights, n, k);
        builder = match codes.0.dtype() {
            DType::U8 | DType::I32 if k != stored => builder.packed_codes(&codes.0),
            DType::I32 => return Err(refusal("int32 codes are packed, so `in_features` must say how many a row has")),
            _ => builder.codes(unsigned("codes", weights.code, &codes.0)?),
        };

        let per_group = weights.granularity.scale_shape(n, k);
        expect_shape("scales", &scales.0, per_group)?;
        builder = builder.scales(match scales.0.dtype() {
            DType::U8 if weights.scale_type == DType::E8m0 => {
                scales.0.bytes().iter().map(|&byte| DType::E8m0.decode(byte.into())).collect()
            }
            dtype if dtype.is_float() => scales.0.to_f32(),
            dtype => return Err(refusal(format!("the scales are {dtype}, but must be {}", weights.scale_type))),
        });
        if let Some(Host(zeros)) = zeros {
            expect_shape("zero points", &zeros, per_group)?;
            builder = builder.zeros(unsigned("zero points", weights.code, &zeros)?);
        }
        if let Some(Host(offsets)) = offsets {
            expect_shape("offsets", &offsets, per_group)?;
            builder = builder.offsets(offsets.to_f32());
        }
        if let Some(Host(groups)) = group_index {
            builder = builder.group_index(groups.to_i32()?);
        }
        if let Some(Host(global)) = global_scale {
            builder = builder.global_scales(global.to_f32().into_iter().map(GlobalScale::Multiply).collect());
        }
        Self::assemble(scheme, builder.build()?, bias, name)
    }

    #[staticmethod]
    #[pyo3(signature = (scheme, blocks, *, bias=None, name=String::new()))]
    fn from_gguf(scheme: &str, blocks: Host, bias: Option<Host>, name: String) -> Result<Self> {
        let scheme: Scheme = scheme.parse()?;
        Self::assemble(scheme, QuantizedMatrix::from_gguf(scheme.weights, &blocks.0)?, bias, name)
    }

    #[staticmethod]
    #[pyo3(signature = (weight, *, dtype=None, bias=None, name=String::new()))]
    fn unquantized(weight: Host, dtype: Option<TorchType>, bias: Option<Host>, name: String) -> Result<Self> {
        let layer = formats::Layer::unquantized(&weight.0, dtype.map_or(weight.0.dtype(), |dtype| dtype.0))?;
        Self::assemble(layer.scheme, layer.weights, bias, name)
    }

    #[staticmethod]
    fn fuse(layers: Vec<Layer>) -> Result<Self> {
        Ok(Self(formats::Layer::fuse(&layers.into_iter().map(|layer| layer.0).collect::<Vec<_>>())?))
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn scheme(&self) -> String {
        self.0.scheme.to_string()
    }

    #[getter]
    fn in_features(&self) -> usize {
        self.0.weights.cols()
    }

    #[getter]
    fn out_features(&self) -> usize {
        self.0.weights.rows()
    }

    #[getter]
    fn dtype(&self) -> TorchType {
        TorchType(self.0.scheme.dtype)
    }

    #[getter]
    fn out_dtype(&self) -> TorchType {
        TorchType(self.0.scheme.out)
    }

    #[getter]
    fn bias(&self) -> Result<Option<Host>> {
        let bias = self.0.bias.as_ref().map(|all| HostTensor::from_f32(DType::F32, &[all.len()], all));
        Ok(bias.transpose()?.map(Host))
    }

    #[getter]
    fn input_factors(&self) -> Result<Option<Host>> {
        let factors = self.0.input_factors.as_ref().map(|all| HostTensor::from_f32(DType::F32, &[all.len()], all));
        Ok(factors.transpose()?.map(Host))
    }

    #[getter]
    fn input_rotation(&self) -> Result<Option<Host>> {
        self.0.input_rotation.as_ref().map(matrix_of).transpose()
    }

    #[getter]
    fn output_rotation(&self) -> Result<Option<Host>> {
        self.0.output_rotation.as_ref().map(matrix_of).transpose()
    }

    #[pyo3(signature = (dtype=None, out_dtype=None))]
    fn with_types(&self, dtype: Option<TorchType>, out_dtype: Option<TorchType>) -> Result<Self> {
        let (dtype, out) = types(self.0.scheme, dtype, out_dtype);
        Ok(Self(self.0.clone().with_types(dtype, out)?))
    }

    #[pyo3(signature = (*, scale=1.0, zero_point=0, global_scale=1.0))]
    fn with_input(&self, scale: f32, zero_point: i32, global_scale: f32) -> Result<Self> {
        Ok(Self(self.0.clone().with_input(formats::StaticInput { scale, zero: zero_point, global: global_scale })?))
    }

    fn shard(&self, split: &str, rank: usize, world_size: usize) -> Result<Self> {
        Ok(Self(self.0.shard(axis(split)?, Rank { index: rank, count: world_size })?))
    }

    fn shard_range(&self, split: &str, rank: usize, world_size: usize) -> Result<(usize, usize)> {
        let range = self.0.shard_range(axis(split)?, Rank { index: rank, count: world_size })?;
        Ok((range.start, range.end))
    }

    fn slice(&self, split: &str, start: usize, end: usize) -> Result<Self> {
        Ok(Self(if axis(split)? == Split::N { self.0.slice_rows(start..end) } else { self.0.slice_cols(start..end) }?))
    }

    fn dequantize(&self, py: Python<'_>) -> Result<Host> {
        self.0.warn_of_transforms();
        let (weights, shape) = (&self.0.weights, [self.out_features(), self.in_features()]);
        Ok(Host(py.detach(|| HostTensor::from_f32(DType::F32, &shape, &weights.dequantize()?))?))
    }

    fn __repr__(&self) -> String {
        format!("Layer({:?}, {} x {}, {})", self.0.name, self.out_features(), self.in_features(), self.0.scheme)
    }
}

impl Layer {
    fn assemble(scheme: Scheme, weights: QuantizedMatrix, bias: Option<Host>, name: String) -> Result<Self> {
        bias.iter().try_for_each(|bias| expect_shape("bias values", &bias.0, [1, weights.rows()]))?;
        let mut layer = formats::Layer::new(scheme, weights)?;
        (layer.name, layer.bias) = (name, bias.map(|bias| bias.0.to_f32()));
        layer.validate()?;
        Ok(Self(layer))
    }
}

fn matrix_of(rotation: &formats::Rotation) -> Result<Host> {
    Ok(Host(HostTensor::from_f32(DType::F32, &[rotation.size(); 2], &rotation.to_matrix())?))
}

/// The model's type and the output's. An output in the model's type follows a change of that type.
pub fn types(scheme: Scheme, dtype: Option<TorchType>, out: Option<TorchType>) -> (DType, DType) {
    let follows = dtype.filter(|_| scheme.out == scheme.dtype);
    (dtype.map_or(scheme.dtype, |dtype| dtype.0), out.or(follows).map_or(scheme.out, |out| out.0))
}

/// A preset does not say which 16-bit type it means, so it takes that of the tensors it is given.
pub fn scheme_for(text: &str, given: DType) -> Result<Scheme> {
    let mut scheme: Scheme = text.parse()?;
    if !text.contains('=') && matches!(given, DType::F16 | DType::Bf16) {
        if scheme.weights.scale_type == scheme.dtype && scheme.weights.multipliers.is_none() {
            scheme.weights.scale_type = given;
        }
        (scheme.dtype, scheme.out) = (given, given);
    }
    Ok(scheme)
}

pub fn axis(split: &str) -> Result<Split> {
    match split {
        "n" | "N" => Ok(Split::N),
        "k" | "K" => Ok(Split::K),
        _ => Err(refusal(format!("the split must be \"n\" or \"k\", not {split:?}"))),
    }
}

/// One unsigned code for each element.
fn unsigned(what: &str, code: Code, tensor: &HostTensor) -> Result<Vec<u8>> {
    match (tensor.dtype(), code) {
        (DType::U8, _) | (DType::E4m3, Code::E4M3) | (DType::E5m2, Code::E5M2) => Ok(tensor.bytes().to_vec()),
        (DType::I8, Code::Int { .. }) => {
            let half = 1 << (code.bits() - 1);
            let shift = |&byte: &u8| match i32::from(byte as i8) {
                value if (-half..half).contains(&value) => Ok((value + half) as u8),
                value => Err(refusal(format!("the {what} include {value}, which is not an {code} value"))),
            };
            tensor.bytes().iter().map(shift).collect()
        }
        (dtype, _) => Err(refusal(format!("{code} {what} cannot come in a tensor of {dtype}"))),
    }
}

/// Axes of one element may be left out. A transposed tensor has the right length, so the length would not do.
fn expect_shape(what: &str, tensor: &HostTensor, wanted: [usize; 2]) -> Result<()> {
    let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&extent| extent != 1).collect::<Vec<_>>();
    if squeezed(tensor.shape()) == squeezed(&wanted) {
        return Ok(());
    }
    Err(refusal(format!("the {what} have the shape {:?}, but the scheme needs {wanted:?}", tensor.shape())))
}
