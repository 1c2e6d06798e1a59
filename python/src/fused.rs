//! Dense layers with their norm and residual, on the host and on a device.

use bittile_formats::{self as formats, PlainExpert, Rank, Residual, RmsNorm};
use bittile_kernels::LinearOptions;
use pyo3::prelude::*;

use crate::blocks::activation_named;
use crate::device::{Device, Queue};
use crate::tensors::Host;
use crate::weights::{Layer, axis};
use crate::{Result, refusal};

const RESIDUALS: [(&str, Residual); 3] =
    [("before", Residual::Before), ("after", Residual::After), ("around", Residual::Around)];

#[pyclass(frozen, module = "bittile")]
pub struct FusedLayer(pub formats::FusedLayer);

#[pymethods]
impl FusedLayer {
    #[new]
    #[pyo3(signature = (
        layer, up=None, down=None, *, activation="silu", limit=None, alpha=None, norm=None, epsilon=1e-6,
        norm_name="", residual=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python's keyword arguments")]
    fn new(
        layer: Layer,
        up: Option<Layer>,
        down: Option<Layer>,
        activation: &str,
        limit: Option<f32>,
        alpha: Option<f32>,
        norm: Option<Host>,
        epsilon: f32,
        norm_name: &str,
        residual: Option<&str>,
    ) -> Result<Self> {
        let joined = activation_named(activation, limit, alpha)?;
        let mut fused = match up {
            Some(up) => formats::FusedLayer::gated(layer.0, up.0, joined)?,
            None if activation == "silu" => formats::FusedLayer::new(layer.0)?,
            None => return Err(refusal("an activation needs an up projection")),
        };
        fused.down = down.map(|down| down.0);
        fused.norm = norm.map(|weight| RmsNorm::new(weight.0.to_f32(), epsilon));
        fused.norm.iter_mut().for_each(|norm| norm.name = norm_name.into());
        let named = |name| {
            let found = RESIDUALS.into_iter().find(|&(known, _)| known == name).map(|(_, residual)| residual);
            found.ok_or_else(|| refusal(format!("unknown residual {name:?}; use before, after or around")))
        };
        Ok(Self(fused.with_residual(residual.map(named).transpose()?.unwrap_or_default())?))
    }

    #[getter]
    fn layers(&self) -> Vec<Layer> {
        self.0.layers().cloned().map(Layer).collect()
    }

    #[getter]
    fn residual(&self) -> Option<&'static str> {
        RESIDUALS.into_iter().find(|&(_, residual)| residual == self.0.residual).map(|(name, _)| name)
    }

    fn shard(&self, split: &str, rank: usize, world_size: usize) -> Result<Self> {
        Ok(Self(self.0.shard(axis(split)?, Rank { index: rank, count: world_size })?))
    }
}

#[pyclass(frozen, module = "bittile._native")]
pub struct FusedLinear(pub bittile_kernels::FusedLinear, Residual);

#[pymethods]
impl FusedLinear {
    #[new]
    fn new(
        py: Python<'_>,
        device: &Device,
        fused: &FusedLayer,
        batch_invariant: bool,
        next: Option<&FusedLinear>,
    ) -> Result<Self> {
        let options = LinearOptions::default().batch_invariant(batch_invariant);
        // The weight checker has to tell the projections apart.
        let mut named = fused.0.clone();
        if let Some(gating) = &mut named.gating {
            let layers = [&mut named.layer, &mut gating.up].into_iter().chain(&mut named.down);
            let unnamed = layers.zip(PlainExpert::PROJECTIONS).filter(|(layer, _)| layer.name.is_empty());
            unnamed.for_each(|(layer, name)| layer.name = name.into());
        }
        let mut linear = py.detach(|| bittile_kernels::FusedLinear::with_options(&device.inner, &named, options))?;
        next.into_iter().try_for_each(|next| linear.prefetch_next(next.0.weights()))?;
        Ok(Self(linear, fused.0.residual))
    }

    fn prepare(&self, py: Python<'_>, first: usize, last: usize) -> Result<()> {
        Ok(py.detach(|| self.0.prepare(first..=last))?)
    }

    fn forward(
        &self,
        queue: &Queue,
        x: &Bound<'_, PyAny>,
        residual: Option<&Bound<'_, PyAny>>,
        out: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let (input, mut output) = (queue.input(x)?, queue.output(out)?);
        let mut sums = residual.map(|residual| queue.input(residual)).transpose()?;
        if !queue.capturing {
            x.py().detach(|| self.0.prepare_for(&input, sums.as_ref(), &output))?;
        }
        queue.with_workspace(x, self.0.workspace_bytes(input.rows()), |workspace| {
            self.0.forward(&queue.stream, &input, sums.as_mut(), &mut output, workspace)
        })?;
        if let Some((sums, residual)) = sums.zip(residual).filter(|_| self.1.is_before()) {
            queue.deliver(&sums, residual)?;
        }
        queue.deliver(&output, out)
    }

    fn reload(&self, py: Python<'_>, queue: &Queue, fused: &FusedLayer) -> Result<()> {
        Ok(py.detach(|| self.0.reload(&queue.stream, &fused.0))?)
    }

    fn read_back(&self, py: Python<'_>, queue: &Queue) -> Result<FusedLayer> {
        Ok(FusedLayer(py.detach(|| self.0.read_back(&queue.stream))?))
    }
}
