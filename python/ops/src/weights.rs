//! `Weights` as one run of bytes, with a text that says how they are packed.

use std::path::PathBuf;

use bittile_formats::{Checkpoint, PackedLayout, QuantizedMatrix, Scheme};
use bittile_runtime::lang::WeightsSpec;
use bittile_runtime::{Buffer, Device, DeviceWeights, Result, Stream};
use pyo3::prelude::*;

use crate::refusal;

/// Each array starts at a multiple of this, as in an allocation of its own.
const ALIGN: usize = 256;

/// The bytes, and the packing.
type Packed = (Vec<u8>, String);

/// `values` are the f32 of a stack of matrices.
#[pyfunction]
pub fn quantized(py: Python<'_>, scheme: &str, values: &[u8], n: usize, k: usize, operand: &str) -> PyResult<Packed> {
    let scheme = scheme.parse::<Scheme>().map_err(refusal)?.weights;
    let values = Vec::from_iter(values.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)));
    py.detach(|| {
        let experts =
            values.chunks((n * k).max(1)).map(|own| QuantizedMatrix::quantize(scheme, n, k, own).map_err(refusal));
        pack(&experts.collect::<PyResult<Vec<_>>>()?, operand)
    })
}

#[pyfunction]
pub fn published(py: Python<'_>, folder: PathBuf, name: &str, operand: &str) -> PyResult<Packed> {
    py.detach(|| {
        let layer = Checkpoint::open(folder).and_then(|own| own.layer(name)).map_err(refusal)?;
        layer.expect_untransformed("a kernel's weights").map_err(refusal)?;
        pack(&[layer.weights], operand)
    })
}

/// Every device takes the same packing, so the simulator's memory serves as the host's.
fn pack(experts: &[QuantizedMatrix], operand: &str) -> PyResult<Packed> {
    let device = Device::open("sim:a100").map_err(refusal)?;
    let weights = DeviceWeights::stack(&device, experts, operand.parse().map_err(refusal)?).map_err(refusal)?;
    let (stream, mut bytes) = (Stream::new(&device).map_err(refusal)?, Vec::new());
    for array in weights.buffers().iter().flatten() {
        bytes.resize(bytes.len().next_multiple_of(ALIGN), 0);
        bytes.extend(array.to_vec(&stream).map_err(refusal)?);
    }
    Ok((bytes, format!("{} {}", PackedLayout::VERSION, serde_json::to_string(&weights.spec()).map_err(refusal)?)))
}

/// The weights in `len` bytes, of which `piece` gives any start and length.
pub fn within(
    device: &Device,
    packing: &str,
    len: usize,
    piece: impl Fn(usize, usize) -> Result<Buffer>,
) -> PyResult<DeviceWeights> {
    let own = packing.strip_prefix(&format!("{} ", PackedLayout::VERSION));
    let spec = own.and_then(|text| serde_json::from_str::<WeightsSpec>(text).ok());
    let spec =
        spec.ok_or_else(|| refusal(format!("this module cannot read weights that are packed as {packing:?}")))?;
    let mut end = 0usize;
    let weights = DeviceWeights::in_buffers(device, spec, |_, bytes| {
        let start = end.next_multiple_of(ALIGN);
        end = start.saturating_add(bytes);
        piece(start.min(len), end.min(len) - start.min(len))
    });
    if end != len {
        return Err(refusal(format!("these {len} bytes are not weights that are packed as {packing:?}")));
    }
    weights.map_err(refusal)
}
