//! What an engine asks before it has any weights.

use bittile_formats::{DType, DeclaredLayer};
use bittile_kernels::{LinearOptions, LinearPlan};
use pyo3::prelude::*;

use crate::Result;
use crate::device::Device;
use crate::tensors::TorchType;
use crate::weights::{scheme_for, types};

/// The scheme and the layout, unless the layer is not quantized.
#[pyfunction]
pub fn scheme_from_config(config: &str, name: &str, dtype: Option<TorchType>) -> Result<Option<(String, String)>> {
    let declared = DeclaredLayer::in_config(config, name, dtype.map(|dtype| dtype.0))?;
    Ok(declared.map(|own| (own.scheme.to_string(), own.layout.to_owned())))
}

#[pyfunction]
pub fn why_unsupported(
    device: &Device,
    scheme: &str,
    shape: [usize; 2],
    dtype: Option<TorchType>,
    batch_invariant: bool,
) -> Result<Option<String>> {
    let mut scheme = scheme_for(scheme, dtype.map_or(DType::F32, |dtype| dtype.0))?;
    (scheme.dtype, scheme.out) = types(scheme, dtype, None);
    let options = LinearOptions::default().batch_invariant(batch_invariant);
    Ok(LinearPlan::for_shape(device.inner.info(), scheme, shape, options).err().map(|error| error.to_string()))
}
