//! Dense layers with their norm and residual, on the host.

use bittile_formats::{self as formats, Rank, Residual, RmsNorm};
use pyo3::prelude::*;

use crate::blocks::activation_named;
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
