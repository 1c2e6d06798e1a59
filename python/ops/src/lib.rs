//! Turns a crate's kernels into a Python module of torch ops. [`module!`] is all of its interface.
//!
//! The module carries its own bittile, so it needs only torch, and no other release can disagree with it about packing.
//! `register.py` knows torch, and passes on addresses and shapes. The rest knows nothing of it.

mod op;
mod parameters;
mod weights;

use pyo3::prelude::*;

#[doc(hidden)]
pub use {op::Op, pyo3};

/// Defines the Python module `name`, with one torch op for each of these kernels: `module!(my_ops: rmsnorm, relu_gemm)`.
///
/// `name` must be that of the crate's library, whose `crate-type` is `cdylib`. The kernels must be in scope.
#[macro_export]
macro_rules! module {
    ($name:ident: $($kernel:ident),+ $(,)?) => {
        mod python_module {
            use $crate::pyo3::prelude::*;

            #[pymodule]
            #[pyo3(crate = "::bittile_torch::pyo3")]
            fn $name(module: &Bound<'_, PyModule>) -> PyResult<()> {
                let ops = [$($crate::Op::new(stringify!($kernel), |given| super::$kernel::family_from(given))),+];
                $crate::fill(module, stringify!($name), ops.into())
            }
        }
    };
}

#[doc(hidden)]
pub fn fill(module: &Bound<'_, PyModule>, name: &str, ops: Vec<Op>) -> PyResult<()> {
    let code = std::ffi::CString::new(include_str!("register.py"))?;
    let glue = PyModule::from_code(
        module.py(),
        &code,
        c"bittile_torch/register.py",
        &std::ffi::CString::new(format!("_{name}_ops"))?,
    )?;
    let packers = (wrap_pyfunction!(weights::quantized, module)?, wrap_pyfunction!(weights::published, module)?);
    glue.call_method1("fill", (module, name, ops, packers)).map(drop)
}

fn refusal(error: impl ToString) -> PyErr {
    pyo3::exceptions::PyRuntimeError::new_err(error.to_string())
}
