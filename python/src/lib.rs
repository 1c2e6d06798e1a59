//! The native half of the `bittile` Python package: argument conversion only. `bittile/_native.pyi` documents it.

mod blocks;
mod check;
mod device;
mod fused;
mod kernels;
mod packing;
mod planning;
mod sources;
mod tensors;
mod tune;
mod view;
mod weights;

use pyo3::prelude::*;

pyo3::create_exception!(
    bittile,
    Error,
    pyo3::exceptions::PyRuntimeError,
    "A refusal or a failure that names its cause."
);

/// Lets `?` turn the errors of Python and of bittile alike into exceptions.
struct Failure(PyErr);

type Result<T> = std::result::Result<T, Failure>;

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<bittile_runtime::Error> for Failure {
    fn from(error: bittile_runtime::Error) -> Self {
        refusal(error)
    }
}

impl From<bittile_formats::Error> for Failure {
    fn from(error: bittile_formats::Error) -> Self {
        refusal(error)
    }
}

fn refusal(message: impl ToString) -> Failure {
    Failure(Error::new_err(message.to_string()))
}

/// Reports cross into Python in the form that the command prints under `--json`.
fn json(report: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(report).map_err(refusal)
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        Error,
        blocks::{MoeBlock, routed_experts},
        check::{Model, Snapshot, checksum, compare},
        device::{Device, Queue, graphs_take_turns},
        fused::FusedLayer,
        kernels::Kernels,
        packing::{are_alike, outline, pack, projection},
        planning::{scheme_from_config, why_unsupported},
        sources::{placeholder, transform_alike, transforms_of, with_transforms_of},
        tune::{runnable_blocks, tune},
        view::View,
        weights::{Checkpoint, Layer, plain_tensor_names, rotated_plain_names},
    };

    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| bittile_cli::main(args))
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        bittile_cli::init_logging();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
