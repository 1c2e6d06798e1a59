//! An MoE block on a device.

use std::collections::HashMap;

use bittile_formats::{self as formats, InputScheme};
use bittile_kernels::moe::{ExpertId, Projection};
use bittile_kernels::{DeviceRouting, MoeOptions};
use pyo3::prelude::*;

use crate::blocks::{MoeBlock, Projections};
use crate::device::{Device, Queue};
use crate::linear::NewTensors;
use crate::weights::Layer;
use crate::{Result, refusal};

#[pyclass(frozen, module = "bittile._native")]
pub struct Moe(pub bittile_kernels::Moe, InputSchemes);

/// How each expert's gate, up and down quantize their inputs, by the router's index. The shared expert is `None`.
type InputSchemes = HashMap<Option<usize>, [Option<InputScheme>; 3]>;

fn input_schemes(block: &formats::MoeBlock) -> InputSchemes {
    let held = |(id, &index): (usize, &i32)| Some((Some(id), block.experts.get(usize::try_from(index).ok()?)?));
    let experts =
        block.expert_map.iter().enumerate().filter_map(held).chain(block.shared.iter().map(|own| (None, own)));
    experts.map(|(id, expert)| (id, [&expert.gate, &expert.up, &expert.down].map(|layer| layer.scheme.input))).collect()
}

#[pymethods]
impl Moe {
    #[new]
    fn new(py: Python<'_>, device: &Device, block: &MoeBlock, batch_invariant: bool) -> Result<Self> {
        let options = MoeOptions::default().batch_invariant(batch_invariant);
        Ok(Self(
            py.detach(|| bittile_kernels::Moe::with_options(&device.inner, &block.0, options))?,
            input_schemes(&block.0),
        ))
    }

    fn prepare(&self, py: Python<'_>, first: usize, last: usize) -> Result<()> {
        Ok(py.detach(|| self.0.prepare(first..=last))?)
    }

    fn forward(
        &self,
        queue: &Queue,
        x: &Bound<'_, PyAny>,
        routing: Option<[Bound<'_, PyAny>; 2]>,
        out: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let (input, mut output, stream) = (queue.input(x)?, queue.output(out)?, &queue.stream);
        let routing = match routing {
            Some([ids, weights]) => Some(DeviceRouting { ids: queue.input(&ids)?, weights: queue.input(&weights)? }),
            None => None,
        };
        if !queue.capturing {
            x.py().detach(|| self.0.prepare_for(&input, routing.as_ref(), &output))?;
        }
        queue.with_workspace(x, self.0.workspace_bytes(input.rows()), |workspace| match &routing {
            Some(routing) => self.0.forward_routed(stream, &input, routing, &mut output, workspace),
            None => self.0.forward(stream, &input, &mut output, workspace),
        })?;
        queue.deliver(&output, out)
    }

    fn route(
        &self,
        queue: &Queue,
        x: &Bound<'_, PyAny>,
        ids: &Bound<'_, PyAny>,
        weights: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let (input, mut routing) =
            (queue.input(x)?, DeviceRouting { ids: queue.output(ids)?, weights: queue.output(weights)? });
        if !queue.capturing {
            x.py().detach(|| self.0.prepare_for(&input, Some(&routing), &input))?;
        }
        let len = self.0.workspace_bytes(input.rows());
        queue.with_workspace(x, len, |workspace| self.0.route(&queue.stream, &input, &mut routing, workspace))?;
        queue.deliver(&routing.ids, ids)?;
        queue.deliver(&routing.weights, weights)
    }

    fn reload(&self, py: Python<'_>, queue: &Queue, block: &MoeBlock) -> Result<()> {
        Ok(py.detach(|| self.0.reload(&queue.stream, &block.0))?)
    }

    fn reload_expert(&self, py: Python<'_>, queue: &Queue, id: Option<usize>, layers: Projections) -> Result<()> {
        let expert = layers.expert()?;
        Ok(py.detach(|| self.0.reload_expert(&queue.stream, expert_id(id), &expert))?)
    }

    fn reload_tensors(
        &self,
        py: Python<'_>,
        queue: &Queue,
        id: Option<usize>,
        projection: &str,
        tensors: NewTensors<'_>,
    ) -> Result<()> {
        let projection = match projection {
            "gate" => Projection::Gate,
            "up" => Projection::Up,
            "down" => Projection::Down,
            _ => return Err(refusal(format!("unknown projection {projection:?}; use gate, up or down"))),
        };
        let schemes = self.1.get(&id).ok_or_else(|| {
            refusal(id.map_or("this block holds no quantized shared expert".into(), |id| {
                format!("this block holds no expert {id}")
            }))
        })?;
        let tensors = tensors.on(queue, schemes[projection as usize])?;
        Ok(py.detach(|| self.0.reload_from_device(&queue.stream, expert_id(id), projection, &tensors))?)
    }

    fn read_back(&self, py: Python<'_>, queue: &Queue, id: Option<usize>) -> Result<(Option<Layer>, Layer, Layer)> {
        let expert = py.detach(|| self.0.read_back(&queue.stream, expert_id(id)))?;
        Ok((expert.is_gated().then_some(Layer(expert.gate)), Layer(expert.up), Layer(expert.down)))
    }
}

fn expert_id(id: Option<usize>) -> ExpertId {
    id.map_or(ExpertId::Shared, ExpertId::Routed)
}
