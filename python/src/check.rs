//! The weight checker, for torch modules that mix live layers with plain tensors.

use std::collections::BTreeMap;

use bittile_formats::check::{self, ChecksumReport, Entry, Options, ParallelismInfo, WeightSource};
use bittile_formats::{DType, HostTensor, Rank};
use bittile_kernels::LiveLayers;
use pyo3::prelude::*;

use crate::tensors::{Host, TorchType, bytes_of};
use crate::view::View;
use crate::weights::Checkpoint;
use crate::{Result, json, refusal};

/// What goes in front of the names of a live layer's entries, and that layer.
#[derive(FromPyObject)]
struct Part(String, Py<View>);

impl Part {
    fn live(&self) -> Result<LiveLayers<'_>> {
        let view = self.1.get();
        Ok(view.module.live(&view.stream)?)
    }
}

enum Place {
    /// The index of a part, and the name that the part knows the entry by.
    Live(usize, String),
    Plain(Py<PyAny>),
}

/// Everything of one `torch.nn.Module` that is checked.
#[pyclass(frozen, module = "bittile._native")]
pub struct Model {
    parts: Vec<Part>,
    entries: BTreeMap<String, Place>,
}

#[pymethods]
impl Model {
    #[new]
    fn new(parts: Vec<Part>, tensors: Vec<(String, Py<PyAny>)>) -> Result<Self> {
        let mut entries: BTreeMap<_, _> =
            tensors.into_iter().map(|(name, tensor)| (name, Place::Plain(tensor))).collect();
        for (index, part) in parts.iter().enumerate() {
            for own in part.live()?.names() {
                let name = format!("{}.{}", part.0, own.trim_start_matches('.')).trim_start_matches('.').to_owned();
                if entries.insert(name.clone(), Place::Live(index, own)).is_some() {
                    return Err(refusal(format!("two entries are named {name:?}; check their modules one at a time")));
                }
            }
        }
        Ok(Self { parts, entries })
    }

    /// Scrambles the live layers. Gives the plain tensors that the caller has to scramble, and the warnings.
    fn scramble(&self, py: Python<'_>, skip: Vec<String>, seed: u64) -> Result<(Vec<Py<PyAny>>, Vec<String>)> {
        let options = options(skip, false);
        let (mut spared, mut plain) = (vec![Options::default(); self.parts.len()], Vec::new());
        for (name, place) in &self.entries {
            match (place, options.skips(name)) {
                (Place::Live(index, own), true) => spared[*index].skip.push(own.clone()),
                (Place::Plain(tensor), false) => plain.push(tensor.clone_ref(py)),
                _ => {}
            }
        }
        for (index, (part, spared)) in (0..).zip(self.parts.iter().zip(&spared)) {
            py.detach(|| Result::Ok(part.live()?.scramble(spared, seed.wrapping_add(index))?))?;
        }
        Ok((plain, options.unmatched_skips(&Vec::from_iter(self.entries.keys().cloned()))))
    }
}

/// A model, with each of its parts ready to be read.
struct Opened<'a>(&'a Model, Vec<LiveLayers<'a>>);

impl WeightSource for Opened<'_> {
    fn names(&self) -> Vec<String> {
        self.0.entries.keys().cloned().collect()
    }

    fn entry(&self, name: &str) -> bittile_formats::Result<Entry> {
        let read = || match self.0.entries.get(name).ok_or_else(|| refusal("there is no such entry"))? {
            Place::Live(index, own) => Ok(self.1[*index].entry(own)?),
            Place::Plain(tensor) => Python::attach(|py| plain(tensor.bind(py))),
        };
        read().map_err(|failure| bittile_formats::Error::Invalid(format!("cannot read {name:?}: {}", failure.0)))
    }
}

/// As in a checkpoint, a tensor of a type that bittile lacks is checked byte by byte.
fn plain(tensor: &Bound<'_, PyAny>) -> Result<Entry> {
    if tensor.getattr("dtype")?.extract::<TorchType>().is_ok() {
        return Ok(Entry::Plain(tensor.extract::<Host>()?.0));
    }
    let bytes = bytes_of(tensor)?;
    Ok(Entry::Plain(HostTensor::new(DType::U8, &[bytes.len()], bytes)?))
}

#[pyclass(frozen, module = "bittile.check")]
pub struct Snapshot(check::Snapshot);

#[pymethods]
impl Snapshot {
    #[new]
    fn new(py: Python<'_>, source: Source) -> Result<Self> {
        py.detach(|| source.with(|source| Ok(Self(check::Snapshot::of(source)?))))
    }
}

#[derive(FromPyObject)]
pub enum Source {
    Model(Py<Model>),
    Checkpoint(Py<Checkpoint>),
    Snapshot(Py<Snapshot>),
}

impl Source {
    fn with<T>(&self, work: impl FnOnce(&dyn WeightSource) -> Result<T>) -> Result<T> {
        match self {
            Self::Model(model) => {
                let model = model.get();
                work(&Opened(model, model.parts.iter().map(Part::live).collect::<Result<_>>()?))
            }
            Self::Checkpoint(checkpoint) => work(&checkpoint.get().0),
            Self::Snapshot(snapshot) => work(&snapshot.get().0),
        }
    }
}

fn options(skip: Vec<String>, allow_quant_error: bool) -> Options {
    let mut options = Options::default();
    (options.skip, options.allow_quant_error) = (skip, allow_quant_error);
    options
}

/// The report as JSON and as text.
#[pyfunction]
pub fn compare(
    py: Python<'_>,
    first: Source,
    second: Source,
    skip: Vec<String>,
    allow_quant_error: bool,
) -> Result<(String, String)> {
    let options = options(skip, allow_quant_error);
    let report = py.detach(|| first.with(|first| second.with(|second| Ok(check::compare(first, second, &options)))))?;
    Ok((json(&report)?, report.to_string()))
}

#[pyfunction]
pub fn checksum(py: Python<'_>, source: Source, skip: Vec<String>, rank: usize, world_size: usize) -> Result<String> {
    if rank >= world_size {
        return Err(refusal(format!("there is no rank {rank} among {world_size}")));
    }
    let info = ParallelismInfo::tensor_parallel("target", Rank { index: rank, count: world_size });
    let sums = py.detach(|| source.with(|source| Ok(check::checksum(&[(info, source)], &options(skip, false))?)))?;
    json(&ChecksumReport::new(vec![sums]))
}
