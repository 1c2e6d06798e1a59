//! A module's tensors as a layer, for everything but launches.

use bittile_kernels::detached::{Matrix, Module, Packing};
use bittile_kernels::moe::ExpertId;
use bittile_runtime::Stream;
use pyo3::prelude::*;

use crate::blocks::Projections;
use crate::device::Queue;
use crate::packing::{HostWeights, projection_named};
use crate::sources::NewTensors;
use crate::tensors::overwrite;
use crate::weights::Layer;
use crate::{Result, refusal};

#[pyclass(frozen, module = "bittile._native")]
pub struct View {
    pub module: Module,
    pub packing: Packing,
    pub stream: Stream,
    pub tensors: Vec<Py<PyAny>>,
}

/// Which matrix: an index, any projection, and whether the index is a router's id. `None` is the shared expert.
#[derive(FromPyObject)]
struct Which(Option<usize>, Option<String>, bool);

#[pymethods]
impl View {
    /// The simulator has its own memory, so what was written there has yet to reach the tensors.
    fn deliver(&self, py: Python<'_>) -> Result<()> {
        if !self.stream.device().is_simulated() {
            return Ok(());
        }
        let arrays = self.module.arrays(|array| array.memory.clone())?;
        self.tensors.iter().zip(arrays).try_for_each(|(to, from)| overwrite(to.bind(py), &from.to_vec(&self.stream)?))
    }

    fn reload(&self, py: Python<'_>, weights: HostWeights) -> Result<()> {
        let host = weights.host();
        Ok(py.detach(|| self.module.reload(&self.stream, &host))?)
    }

    fn reload_expert(&self, py: Python<'_>, id: Option<usize>, layers: Projections) -> Result<()> {
        let (moe, expert) = (self.moe()?, layers.expert()?);
        Ok(py.detach(|| moe.reload_expert(&self.stream, expert_id(id), &expert))?)
    }

    fn repack(&self, py: Python<'_>, queue: &Queue, sources: Vec<(Which, NewTensors<'_>)>) -> Result<()> {
        let mut all = Vec::new();
        for (Which(index, projection, is_id), tensors) in sources {
            let matrix = match projection.as_deref().map(projection_named).transpose()? {
                Some(projection) if is_id => Matrix::Of(expert_id(index), projection),
                Some(projection) => Matrix::Held(index.unwrap_or_default(), projection),
                None => Matrix::At(index.unwrap_or_default()),
            };
            all.push((matrix, tensors.on(queue, self.module.input_scheme(matrix)?)?));
        }
        Ok(py.detach(|| self.module.repack(&self.stream, all))?)
    }

    fn write_map(&self, py: Python<'_>, map: Vec<i32>) -> Result<()> {
        Ok(py.detach(|| self.module.write_map(&self.stream, &map))?)
    }

    fn read(&self, py: Python<'_>) -> Result<HostWeights> {
        Ok(HostWeights::new(py, py.detach(|| self.module.read(&self.stream, &self.packing))?)?)
    }

    fn read_expert(&self, py: Python<'_>, id: Option<usize>) -> Result<(Option<Layer>, Layer, Layer)> {
        let moe = self.moe()?;
        let expert = py.detach(|| moe.read_back(&self.stream, expert_id(id)))?;
        Ok((expert.is_gated().then_some(Layer(expert.gate)), Layer(expert.up), Layer(expert.down)))
    }
}

impl View {
    fn moe(&self) -> Result<&bittile_kernels::Moe> {
        if let Module::Moe(moe) = &self.module { Ok(moe) } else { Err(refusal("only a block has such experts")) }
    }
}

fn expert_id(id: Option<usize>) -> ExpertId {
    id.map_or(ExpertId::Shared, ExpertId::Routed)
}
