//! A linear layer on a device.

use bittile_formats::{InputScheme, StaticInput};
use bittile_kernels::{CheckpointLayout, CheckpointTensors, LinearOptions};
use pyo3::prelude::*;

use crate::device::{Device, Queue};
use crate::weights::Layer;
use crate::{Result, refusal};

#[pyclass(frozen, module = "bittile._native")]
pub struct Linear(pub bittile_kernels::Linear);

#[pymethods]
impl Linear {
    #[new]
    fn new(py: Python<'_>, device: &Device, layer: &Layer, batch_invariant: bool) -> Result<Self> {
        let options = LinearOptions::default().batch_invariant(batch_invariant);
        Ok(Self(py.detach(|| bittile_kernels::Linear::with_options(&device.inner, &layer.0, options))?))
    }

    fn prepare(&self, py: Python<'_>, first: usize, last: usize) -> Result<()> {
        Ok(py.detach(|| self.0.prepare(first..=last))?)
    }

    fn forward(&self, queue: &Queue, x: &Bound<'_, PyAny>, out: &Bound<'_, PyAny>) -> Result<()> {
        let (input, mut output) = (queue.input(x)?, queue.output(out)?);
        if !queue.capturing {
            x.py().detach(|| self.0.prepare_for(&input, &output))?;
        }
        let len = self.0.workspace_bytes(input.rows());
        queue.with_workspace(x, len, |workspace| self.0.forward(&queue.stream, &input, &mut output, workspace))?;
        queue.deliver(&output, out)
    }

    fn reload(&self, py: Python<'_>, queue: &Queue, layer: &Layer) -> Result<()> {
        Ok(py.detach(|| self.0.reload(&queue.stream, &layer.0))?)
    }

    fn reload_tensors(&self, py: Python<'_>, queue: &Queue, tensors: NewTensors<'_>) -> Result<()> {
        let tensors = tensors.on(queue, self.0.plan().arithmetic().scheme.input)?;
        Ok(py.detach(|| self.0.reload_from_device(&queue.stream, &tensors))?)
    }

    fn read_back(&self, py: Python<'_>, queue: &Queue) -> Result<Layer> {
        Ok(Layer(py.detach(|| self.0.read_back(&queue.stream))?))
    }
}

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
