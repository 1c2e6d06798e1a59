//! torch's element types, and copies between its tensors and host tensors. Nothing here links against torch.

use bittile_formats::{DType, HostTensor};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::{Result, refusal};

const NAMES: [(DType, &str); 9] = [
    (DType::F16, "float16"),
    (DType::Bf16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::I32, "int32"),
    (DType::I8, "int8"),
    (DType::U8, "uint8"),
    (DType::E4m3, "float8_e4m3fn"),
    (DType::E5m2, "float8_e5m2"),
    (DType::E8m0, "float8_e8m0fnu"),
];

/// A `torch.dtype`.
#[derive(Clone, Copy)]
pub struct TorchType(pub DType);

impl FromPyObject<'_, '_> for TorchType {
    type Error = PyErr;

    fn extract(dtype: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Some(at) = objects(dtype.py())?.iter().position(|own| own.as_ptr() == dtype.as_ptr()) {
            return Ok(Self(NAMES[at].0));
        }
        let text = dtype.repr()?.to_string();
        if !text.starts_with("torch.") {
            return Err(PyTypeError::new_err(format!("expected a torch.dtype, not {text}")));
        }
        Err(refusal(format!("{text} is not supported")).into())
    }
}

impl<'py> IntoPyObject<'py> for TorchType {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let at = NAMES.iter().position(|(dtype, _)| *dtype == self.0);
        Ok(objects(py)?[at.ok_or_else(|| refusal(format!("torch has no {} tensors", self.0)))?].bind(py).clone())
    }
}

/// torch's one object for each of [`NAMES`]. Every call of a layer asks for some.
fn objects(py: Python<'_>) -> PyResult<&[Py<PyAny>]> {
    static OBJECTS: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let object = |&(_, name): &(DType, &str)| Ok(py.import("torch")?.getattr(name)?.unbind());
    Ok(OBJECTS.get_or_try_init(py, || NAMES.iter().map(object).collect::<PyResult<Vec<_>>>())?)
}

pub fn address_of(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

/// A tensor on the device of `beside`, and by default of its type.
pub fn new_empty<'py>(
    beside: &Bound<'py, PyAny>,
    shape: Bound<'py, PyTuple>,
    dtype: Option<DType>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = beside.py();
    let options = dtype.map(|dtype| [(intern!(py, "dtype"), TorchType(dtype))].into_py_dict(py)).transpose()?;
    beside.call_method(intern!(py, "new_empty"), (shape,), options.as_ref())
}

/// A host copy of a `torch.Tensor` from any device. As in checkpoints, 64-bit elements are narrowed to 32 bits.
pub struct Host(pub HostTensor);

impl Host {
    /// Refuses a tensor that is not a matrix.
    pub fn matrix_shape(&self, what: &str) -> Result<[usize; 2]> {
        let shape = self.0.shape();
        shape.try_into().map_err(|_| refusal(format!("the {what} must have two dimensions, not the shape {shape:?}")))
    }
}

impl FromPyObject<'_, '_> for Host {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !tensor.is_instance(&tensor.py().import("torch")?.getattr("Tensor")?)? {
            return Err(PyTypeError::new_err(format!("expected a torch.Tensor, not {}", tensor.get_type().name()?)));
        }
        let tensor = match tensor.getattr("dtype")?.to_string().as_str() {
            "torch.float64" => tensor.call_method0("float")?,
            "torch.int64" => {
                let narrow = tensor.call_method0("int")?;
                if !narrow.call_method0("long")?.call_method1("equal", (tensor,))?.is_truthy()? {
                    return Err(refusal("a value of an int64 tensor does not fit in 32 bits").into());
                }
                narrow
            }
            _ => tensor.to_owned(),
        };
        let TorchType(dtype) = tensor.getattr("dtype")?.extract()?;
        let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
        Ok(Self(HostTensor::new(dtype, &shape, bytes_of(&tensor)?).map_err(refusal)?))
    }
}

impl<'py> IntoPyObject<'py> for Host {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let options = [("dtype", TorchType(self.0.dtype()))].into_py_dict(py)?;
        options.set_item("device", "cpu")?;
        let tensor = py.import("torch")?.call_method("empty", (self.0.shape(),), Some(&options))?;
        overwrite(&tensor, self.0.bytes())?;
        Ok(tensor)
    }
}

/// The elements of a tensor of any type, in row-major order.
pub fn bytes_of(tensor: &Bound<'_, PyAny>) -> Result<Vec<u8>> {
    let dense =
        tensor.call_method0("detach")?.call_method0("cpu")?.call_method0("resolve_neg")?.call_method0("contiguous")?;
    // SAFETY: `dense` keeps the memory alive until the copy is made.
    Ok(unsafe { &*memory_of(&dense)? }.to_vec())
}

/// Replaces the elements of a contiguous CPU tensor.
pub fn overwrite(tensor: &Bound<'_, PyAny>, bytes: &[u8]) -> Result<()> {
    // SAFETY: `tensor` keeps the memory alive, and no Rust reference to it outlives this call.
    unsafe { &mut *memory_of(tensor)? }.copy_from_slice(bytes);
    Ok(())
}

fn memory_of(tensor: &Bound<'_, PyAny>) -> Result<*mut [u8]> {
    let (address, len): (usize, usize) =
        (tensor.call_method0("data_ptr")?.extract()?, tensor.getattr("nbytes")?.extract()?);
    if len == 0 {
        return Ok(&mut []);
    }
    if address == 0 || !tensor.getattr("is_cpu")?.is_truthy()? || !tensor.call_method0("is_contiguous")?.is_truthy()? {
        return Err(refusal(format!("a {} has no plain memory to copy", tensor.get_type().name()?)));
    }
    Ok(std::ptr::slice_from_raw_parts_mut(address as *mut u8, len))
}
