//! A checkpoint's tensors on a device, and the placeholders that are planned in their stead.

use bittile_formats::{self as formats, DType, InputScheme, QuantizedMatrix, Scheme, StaticInput};
use bittile_kernels::{CheckpointLayout, CheckpointTensors};
use pyo3::prelude::*;

use crate::device::Queue;
use crate::tensors::{Host, TorchType};
use crate::weights::{Layer, scheme_for};
use crate::{Result, refusal};

/// The arguments of a reload from the device.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct NewTensors<'py> {
    layout: String,
    codes: Bound<'py, PyAny>,
    scales: Option<Bound<'py, PyAny>>,
    zeros: Option<Bound<'py, PyAny>>,
    offsets: Option<Bound<'py, PyAny>>,
    global_scale: Option<Bound<'py, PyAny>>,
    bias: Option<Bound<'py, PyAny>>,
    input_scale: Option<f32>,
    input_zero_point: Option<i32>,
    input_global_scale: Option<f32>,
}

impl NewTensors<'_> {
    /// `input` is how the layer quantizes its input.
    pub fn on(&self, queue: &Queue, input: Option<InputScheme>) -> Result<CheckpointTensors> {
        let optional =
            |tensor: &Option<Bound<'_, PyAny>>| tensor.as_ref().map(|tensor| queue.input(tensor)).transpose();
        let (layout, codes) = (layout_named(&self.layout)?, queue.input(&self.codes)?);
        let mut tensors = match (layout == CheckpointLayout::Gguf, optional(&self.scales)?) {
            (true, None) => CheckpointTensors::gguf(codes),
            (true, Some(_)) => return Err(refusal("GGUF's blocks hold their own scales; leave out `scales`")),
            (false, Some(scales)) => CheckpointTensors::new(layout, codes, scales),
            (false, None) => return Err(refusal(format!("the layout {:?} needs `scales`", self.layout))),
        };
        tensors.offsets = optional(&self.offsets)?;
        tensors.zeros = optional(&self.zeros)?;
        tensors.global_scale = optional(&self.global_scale)?;
        tensors.bias = optional(&self.bias)?;
        tensors.input = self.stored_input(input)?;
        Ok(tensors)
    }

    /// Refuses a value that the scheme does not store, and the lack of one that it does: the old one would stay.
    fn stored_input(&self, input: Option<InputScheme>) -> Result<Option<StaticInput>> {
        let stores = |test: fn(InputScheme) -> bool| input.is_some_and(test);
        let arguments = [
            ("input_scale", self.input_scale.is_some(), stores(|input| !input.dynamic)),
            ("input_zero_point", self.input_zero_point.is_some(), stores(|input| !input.dynamic && !input.symmetric)),
            (
                "input_global_scale",
                self.input_global_scale.is_some(),
                stores(|input| input.rounding.has_global_scale()),
            ),
        ];
        for (name, given, stored) in arguments {
            if given != stored {
                let fault = if stored { "one; give the new value, or the old one again" } else { "none" };
                return Err(refusal(format!("`{name}`: this layer stores {fault}")));
            }
        }
        let unused = StaticInput::default();
        Ok(arguments.iter().any(|&(_, given, _)| given).then(|| StaticInput {
            scale: self.input_scale.unwrap_or(unused.scale),
            zero: self.input_zero_point.unwrap_or(unused.zero),
            global: self.input_global_scale.unwrap_or(unused.global),
        }))
    }
}

fn layout_named(name: &str) -> Result<CheckpointLayout> {
    const LAYOUTS: [(&str, CheckpointLayout); 9] = [
        ("compressed-tensors", CheckpointLayout::CompressedTensors),
        ("compressed-tensors-padded", CheckpointLayout::CompressedTensorsPadded),
        ("modelopt", CheckpointLayout::ModelOpt),
        ("gptq", CheckpointLayout::Gptq),
        ("gptq_v2", CheckpointLayout::GptqV2),
        ("gptq_p", CheckpointLayout::GptqPlanar),
        ("awq", CheckpointLayout::Awq),
        ("mlx", CheckpointLayout::CompressedTensors),
        ("gguf", CheckpointLayout::Gguf),
    ];
    let known = || LAYOUTS.map(|(name, _)| name).join(", ");
    let found = LAYOUTS.iter().find(|(known, _)| *known == name);
    found.map(|&(_, layout)| layout).ok_or_else(|| refusal(format!("unknown layout {name:?}; use one of {}", known())))
}

/// What planning needs to know of a checkpoint's tensors.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Sample {
    layout: String,
    codes: (TorchType, [usize; 2]),
    scales: Option<(TorchType, [usize; 2])>,
    /// Stands for all the scales.
    scale: f32,
    group_index: Option<Host>,
    bias: bool,
    input_scale: Option<f32>,
    input_zero_point: Option<i32>,
    input_global_scale: Option<f32>,
}

/// A layer with no values, which packs as those tensors will.
#[pyfunction]
pub fn placeholder(
    scheme: &str,
    sample: Sample,
    in_features: Option<usize>,
    dtype: Option<TorchType>,
) -> Result<Layer> {
    use CheckpointLayout::{Awq, CompressedTensorsPadded, Gguf, Gptq, GptqPlanar, GptqV2};
    let (layout, (TorchType(stored), [rows, cols])) = (layout_named(&sample.layout)?, sample.codes);
    let scale_type = sample.scales.map(|(TorchType(own), _)| if own == DType::U8 { DType::E8m0 } else { own });
    let mut scheme: Scheme = scheme_for(scheme, scale_type.unwrap_or(DType::F32))?;
    (scheme.dtype, scheme.out) = crate::weights::types(scheme, dtype, None);
    scheme.weights.scale_type = scale_type.unwrap_or(scheme.weights.scale_type);
    let (bits, width) = (scheme.weights.code.bits() as usize, stored.bits() as usize);
    let (n, k) = match layout {
        Gguf => (rows, in_features.ok_or_else(|| refusal("GGUF's blocks need `in_features`"))?),
        Awq => (8 * cols, rows),
        Gptq | GptqV2 | GptqPlanar => (cols, rows * width / bits),
        _ if stored == DType::I8 => (rows, cols),
        CompressedTensorsPadded if !width.is_multiple_of(bits) && in_features.is_none() => {
            return Err(refusal("padded words do not show how many codes a row has; give `in_features`"));
        }
        _ => (rows, cols * width / bits),
    };
    let list = sample.group_index.map(|Host(list)| list.to_i32()).transpose()?;
    let k = in_features.or(list.as_ref().map(Vec::len)).unwrap_or(k);
    let group_axis = usize::from(!matches!(layout, Awq | Gptq | GptqV2 | GptqPlanar));
    let listed = list.as_deref().map(|list| (list, sample.scales.map_or(1, |(_, shape)| shape[group_axis])));
    let weights = QuantizedMatrix::placeholder(scheme.weights, n, k)?.planned_like(sample.scale, listed)?;
    let mut layer = formats::Layer::new(scheme, weights)?;
    layer.bias = sample.bias.then(|| vec![0.0; n]);
    layer.input.scale = sample.input_scale.unwrap_or(layer.input.scale);
    layer.input.zero = sample.input_zero_point.unwrap_or(layer.input.zero);
    layer.input.global = sample.input_global_scale.unwrap_or(layer.input.global);
    Ok(Layer(layer))
}

/// `layer` with the rotations of `whole`, and with its input's factors from the column `first` on.
#[pyfunction]
pub fn with_transforms_of(layer: Layer, whole: &Layer, first: usize) -> Result<Layer> {
    let (Layer(mut layer), Layer(whole)) = (layer, whole);
    let own = |factors: &Vec<f32>| factors.iter().skip(first).take(layer.weights.cols()).copied().collect();
    layer.input_factors = whole.input_factors.as_ref().map(own);
    Ok(Layer(layer.with_rotations(whole.input_rotation.clone(), whole.output_rotation.clone())?))
}

/// Whether the two have the same rotations and factors.
#[pyfunction]
pub fn transform_alike(first: &Layer, second: &Layer) -> bool {
    let (Layer(a), Layer(b)) = (first, second);
    a.input_factors == b.input_factors && a.input_rotation == b.input_rotation && a.output_rotation == b.output_rotation
}

/// The sizes of the blocks in which a layer rotates its input and its output, and whether its input has factors.
#[pyfunction]
pub fn transforms_of(layer: &Layer) -> (Option<usize>, Option<usize>, bool) {
    let size = |rotation: &Option<formats::Rotation>| rotation.as_ref().map(formats::Rotation::size);
    (size(&layer.0.input_rotation), size(&layer.0.output_rotation), layer.0.input_factors.is_some())
}
