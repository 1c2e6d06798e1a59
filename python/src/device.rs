//! Puts torch's tensors in front of a device. A GPU uses them where they lie, on the caller's stream. The simulator has
//! its own memory, so CPU tensors are copied in and out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use bittile_formats::DType;
use bittile_runtime::{Buffer, Stream, Tensor};
use pyo3::intern;
use pyo3::prelude::*;

use crate::tensors::{TorchType, address_of, bytes_of, new_empty, overwrite};
use crate::{Result, refusal};

static GRAPHS_TAKE_TURNS: AtomicBool = AtomicBool::new(false);

/// Promises that the graphs which this process captures on one stream never run at the same time.
#[pyfunction]
pub fn graphs_take_turns() {
    GRAPHS_TAKE_TURNS.store(true, Ordering::Relaxed);
}

#[pyclass(frozen, module = "bittile._native")]
pub struct Device {
    pub inner: bittile_runtime::Device,
    /// Each owns its split-K counters, so it is adopted once.
    streams: Mutex<HashMap<usize, Stream>>,
}

#[pymethods]
impl Device {
    #[new]
    fn new(name: &str) -> Result<Self> {
        Ok(Self { inner: bittile_runtime::Device::open(name)?, streams: Mutex::default() })
    }

    #[getter]
    fn name(&self) -> String {
        self.inner.to_string()
    }

    #[getter]
    fn is_simulated(&self) -> bool {
        self.inner.is_simulated()
    }

    fn queue(&self, handle: usize, capturing: bool) -> Result<Queue> {
        let stream = match self.streams.lock().unwrap_or_else(PoisonError::into_inner).entry(handle) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) if self.inner.is_simulated() => new.insert(Stream::new(&self.inner)?).clone(),
            // SAFETY: the handle is that of torch's current stream, and the result is only used while it is.
            Entry::Vacant(new) => new.insert(unsafe { Stream::adopt(&self.inner, handle as *mut _) }?).clone(),
        };
        if capturing && GRAPHS_TAKE_TURNS.load(Ordering::Relaxed) {
            stream.graphs_take_turns();
        }
        Ok(Queue { stream, capturing })
    }
}

/// torch's current stream, for the length of one call. The Python side has checked that the call's tensors are on
/// this device, and holds them until it returns; after that, torch's allocator orders their reuse on the stream.
#[pyclass(frozen, module = "bittile._native")]
pub struct Queue {
    pub stream: Stream,
    /// Whether torch is capturing a graph, which loading new code would break.
    pub capturing: bool,
}

impl Queue {
    /// A matrix that a kernel reads.
    pub fn input(&self, tensor: &Bound<'_, PyAny>) -> Result<Tensor> {
        let device = self.stream.device();
        if !device.is_simulated() {
            return self.adopt(tensor);
        }
        let TorchType(dtype) = tensor.getattr("dtype")?.extract()?;
        Ok(Tensor::from_bytes(device, dtype, tensor.getattr("shape")?.extract()?, &bytes_of(tensor)?)?)
    }

    /// A matrix that a kernel writes, to be passed to [`deliver`](Self::deliver) afterwards.
    pub fn output(&self, tensor: &Bound<'_, PyAny>) -> Result<Tensor> {
        let device = self.stream.device();
        if !device.is_simulated() {
            return self.adopt(tensor);
        }
        let TorchType(dtype) = tensor.getattr("dtype")?.extract()?;
        Ok(Tensor::new(device, dtype, tensor.getattr("shape")?.extract()?)?)
    }

    /// A contiguous tensor at `address` as a matrix, like [`input`](Self::input) or [`output`](Self::output).
    pub fn dense(&self, tensor: &Bound<'_, PyAny>, address: u64, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        let device = self.stream.device();
        if device.is_simulated() {
            return Ok(Tensor::from_bytes(device, dtype, shape, &bytes_of(tensor)?)?);
        }
        // SAFETY: the caller has read all this from the tensor; see the type's comment for its device and lifetime.
        Ok(unsafe { Tensor::adopt(device, address, dtype, shape, shape[1]) }?)
    }

    pub fn deliver(&self, result: &Tensor, tensor: &Bound<'_, PyAny>) -> Result<()> {
        if self.stream.device().is_simulated() { overwrite(tensor, &result.to_bytes(&self.stream)?) } else { Ok(()) }
    }

    /// Runs `launch` with a workspace. Unless one is `given`, on a GPU it comes from torch's allocator, so that it belongs
    /// to this stream, and to the graph that is being captured.
    pub fn with_workspace(
        &self,
        beside: &Bound<'_, PyAny>,
        given: Option<&Bound<'_, PyAny>>,
        len: usize,
        launch: impl FnOnce(&Buffer) -> bittile_runtime::Result<()> + Send,
    ) -> Result<()> {
        let (py, device) = (beside.py(), self.stream.device());
        if let Some(given) = given {
            let workspace = self.output(given)?;
            return Ok(py.detach(|| launch(workspace.buffer()))?);
        }
        if device.is_simulated() || len == 0 {
            let workspace = Buffer::new(device, len)?;
            return Ok(py.detach(|| launch(&workspace))?);
        }
        let held = new_empty(beside, (1, len).into_pyobject(py)?, Some(DType::U8))?;
        Ok(launch(self.dense(&held, address_of(&held)?, DType::U8, [1, len])?.buffer())?)
    }

    /// An array of weights that lies in `tensor`, at the `address` that was read from it.
    pub fn array(&self, tensor: &Bound<'_, PyAny>, address: u64, len: usize) -> Result<Buffer> {
        let device = self.stream.device();
        if device.is_simulated() {
            return Ok(Buffer::from_bytes(device, &bytes_of(tensor)?)?);
        }
        // SAFETY: the caller has checked the tensor's device and size. The result is used only during calls that are
        // given such a tensor at this address.
        Ok(unsafe { Buffer::adopt(device, address, len) })
    }

    fn adopt(&self, tensor: &Bound<'_, PyAny>) -> Result<Tensor> {
        let py = tensor.py();
        let TorchType(dtype) = tensor.getattr(intern!(py, "dtype"))?.extract()?;
        let (rows, cols) = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let (row_stride, step): (usize, usize) = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        if step != 1 && cols > 1 && rows > 0 {
            return Err(refusal(format!("the elements of a row must be adjacent, not {step} apart")));
        }
        let address = address_of(tensor)?;
        // torch leaves the stride of a single row arbitrary, and kernels are specialised on its alignment.
        let row_stride = if rows > 1 { row_stride } else { cols };
        // SAFETY: torch's own description of the tensor; see the type's comment for its device and lifetime.
        Ok(unsafe { Tensor::adopt(self.stream.device(), address, dtype, [rows, cols], row_stride) }?)
    }
}
