//! Packs weights from the host into torch's tensors, and answers what needs only a packing.

use std::cell::RefCell;
use std::collections::HashMap;

use bittile_formats::{self as formats, PlainExpert};
use bittile_kernels::detached::{Host, Module, Packing};
use bittile_kernels::moe::Projection;
use bittile_kernels::{Part, Storage};
use bittile_runtime::{Buffer, Error};
use pyo3::prelude::*;

use crate::blocks::MoeBlock;
use crate::device::Queue;
use crate::fused::FusedLayer;
use crate::tensors::{address_of, overwrite};
use crate::weights::Layer;
use crate::{Result, json, refusal};

#[derive(FromPyObject, IntoPyObject)]
pub enum HostWeights {
    Linear(Py<Layer>),
    Fused(Py<FusedLayer>),
    Moe(Py<MoeBlock>),
    Grouped(Vec<Py<Layer>>),
}

impl HostWeights {
    pub fn new(py: Python<'_>, host: Host) -> PyResult<Self> {
        let layer = |layer: formats::Layer| Py::new(py, Layer(layer));
        Ok(match host {
            Host::Linear(own) => Self::Linear(layer(own)?),
            Host::Fused(fused) => Self::Fused(Py::new(py, FusedLayer(fused))?),
            Host::Grouped(all) => Self::Grouped(all.into_iter().map(layer).collect::<PyResult<_>>()?),
            Host::Moe(block) => Self::Moe(Py::new(py, MoeBlock(block))?),
        })
    }

    /// The weight checker has to tell the layers of a module apart, so those without a name get one.
    pub fn host(&self) -> Host {
        match self {
            Self::Linear(layer) => Host::Linear(layer.get().0.clone()),
            Self::Moe(block) => Host::Moe(block.get().0.clone()),
            Self::Fused(fused) => {
                let mut named = fused.get().0.clone();
                if let Some(gating) = &mut named.gating {
                    let layers = [&mut named.layer, &mut gating.up].into_iter().chain(&mut named.down);
                    let unnamed = layers.zip(PlainExpert::PROJECTIONS).filter(|(layer, _)| layer.name.is_empty());
                    unnamed.for_each(|(layer, name)| layer.name = name.into());
                }
                Host::Fused(named)
            }
            Self::Grouped(all) => {
                let mut layers: Vec<formats::Layer> = all.iter().map(|layer| layer.get().0.clone()).collect();
                let unnamed = layers.iter_mut().enumerate().filter(|(_, layer)| layer.name.is_empty());
                unnamed.for_each(|(index, layer)| layer.name = index.to_string());
                Host::Grouped(layers)
            }
        }
    }
}

/// The packing as JSON, the names, and a flat tensor of bytes for each array.
type Packed = (String, Vec<String>, Vec<Py<PyAny>>);

/// `allocate` gives a tensor of that many bytes. With `blank`, codes and scales are left for a repack to write.
#[pyfunction]
pub fn pack(
    queue: &Queue,
    weights: HostWeights,
    batch_invariant: bool,
    allocate: &Bound<'_, PyAny>,
    blank: bool,
    unfolded: bool,
) -> Result<Packed> {
    let (py, stream, device, host) = (allocate.py(), &queue.stream, queue.stream.device(), weights.host());
    let (allocate, in_place) = (allocate.as_unbound(), !device.is_simulated());
    let new_tensor = |py: Python<'_>, bytes: usize| -> PyResult<(Py<PyAny>, u64)> {
        let tensor = allocate.call1(py, (bytes,))?;
        let address = address_of(tensor.bind(py))?;
        Ok((tensor, address))
    };
    // The packer writes on a stream of its own, to memory that torch may just have taken back on this one.
    py.detach(|| stream.synchronize())?;
    let (made, mut lent, raised) = py.detach(|| {
        let (lent, raised) = (RefCell::new(HashMap::new()), RefCell::new(None));
        let lend = |part: Part| -> bittile_runtime::Result<Buffer> {
            let made = Python::attach(|py| new_tensor(py, part.bytes));
            let (tensor, address) = made.map_err(|error| stop(&mut raised.borrow_mut(), error))?;
            lent.borrow_mut().insert(address, tensor);
            // SAFETY: the tensor is on this device, and `lent` holds it for as long as the module is used.
            Ok(unsafe { Buffer::adopt(device, address, part.bytes) })
        };
        let own = if in_place { Storage::Borrowed(&lend) } else { Storage::Owned };
        let made = Module::new(device, &host, batch_invariant, if blank { Storage::Unplaced } else { own }, unfolded);
        (made, lent.into_inner(), raised.into_inner())
    });
    raised.map_or(Ok(()), Err)?;
    let (mut module, packing) = made?;
    let names: Vec<String> = module.names_mut().into_iter().map(std::mem::take).collect();

    let arrays = module.arrays(|array| array.memory.clone())?;
    let mut tensors = Vec::new();
    for memory in &arrays {
        if let Some(tensor) = lent.remove(&memory.address()) {
            tensors.push(tensor);
            continue;
        }
        let (tensor, address) = new_tensor(py, memory.len())?;
        if memory.address() != 0 && in_place {
            queue.array(tensor.bind(py), address, memory.len())?.copy_from(stream, 0, memory, 0, memory.len())?;
        } else if memory.address() != 0 {
            overwrite(tensor.bind(py), &memory.to_vec(stream)?)?;
        }
        tensors.push(tensor);
    }
    py.detach(|| stream.synchronize())?;
    Ok((json(&packing)?, names, tensors))
}

/// Keeps what Python raised, such as torch's lack of memory, and gives an error that ends the work.
fn stop(raised: &mut Option<PyErr>, error: PyErr) -> Error {
    *raised = Some(error);
    Error::InvalidArgument { message: String::new() }
}

pub fn parse(text: &str) -> Result<Packing> {
    let damaged = |error: serde_json::Error| refusal(format!("the packing is damaged: {error}"));
    let fields: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
    if fields["version"] != Packing::VERSION {
        let (found, own) = (&fields["version"], Packing::VERSION);
        return Err(refusal(format!("the packing has version {found}, and this release of bittile reads {own}")));
    }
    serde_json::from_str(text).map_err(damaged)
}

#[pyfunction]
pub fn are_alike(first: &str, second: &str) -> Result<bool> {
    Ok(parse(first)?.is_like(&parse(second)?))
}

#[pyfunction]
pub fn outline(py: Python<'_>, packing: &str) -> Result<HostWeights> {
    Ok(HostWeights::new(py, parse(packing)?.placeholders()?)?)
}

/// The packing of one projection of a block.
#[pyfunction]
pub fn projection(packing: &str, name: &str) -> Result<String> {
    json(&parse(packing)?.projection(projection_named(name)?)?)
}

pub fn projection_named(name: &str) -> Result<Projection> {
    match name {
        "gate" => Ok(Projection::Gate),
        "up" => Ok(Projection::Up),
        "down" => Ok(Projection::Down),
        _ => Err(refusal(format!("unknown projection {name:?}; use gate, up or down"))),
    }
}
