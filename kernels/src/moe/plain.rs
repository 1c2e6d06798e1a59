//! A shared expert that its checkpoint leaves unquantized. Its slot is sorted like any other, but lies in no table of
//! tiles: two dense launches fill it. Also here: any tensor that a device holds as it is.

use bittile::lang::MatrixSpec;
use bittile::{Device, Family, Result, Stream, Target, Tensor, Tiling};
use bittile_formats::check::{Entry, Snapshot};
use bittile_formats::{Activation, DType, HostTensor, PlainExpert};

use super::projection::fill_with_noise;
use crate::call::arena::{aligned, contiguous};
use crate::device::experts::plain_layer;
use crate::weights::Mover;
use crate::weights::live::Live;

#[derive(Clone, Copy, Debug)]
pub(super) struct PlainPlan {
    pub inner: usize,
    pub activation: Activation,
    pub target: Target,
    /// Of the inner activations, if they have any.
    pub gains: Option<MatrixSpec>,
}

/// For unquantized weights and this many rows. Few get narrow tiles, so that many blocks fetch the weights.
pub(super) fn tiling(rows: usize, target: Target, batch_invariant: bool) -> Tiling {
    let tiling = match rows {
        ..=16 => Tiling::new(rows.max(1).next_multiple_of(8) as i32, 16, 256),
        17..=256 => Tiling::new(32, 32, 128),
        _ => Tiling::new(128, 64, 64),
    };
    tiling.stages(if target.multiplies(DType::Bf16) { 3 } else { 2 }).batch_invariant(batch_invariant)
}

impl PlainPlan {
    /// Gate and up from `x`, then down to `out`.
    pub fn variants(&self, tokens: usize, [x, out]: [MatrixSpec; 2], batch_invariant: bool) -> [(Family, Tiling); 2] {
        let (hidden, inner) = (x.cols as usize, aligned(x.dtype, self.inner));
        let (wide, narrow) = (contiguous(x.dtype, hidden), contiguous(x.dtype, self.inner));
        let tiling = tiling(tokens, self.target, batch_invariant);
        [
            (
                plain_layer::family(x, wide, Some(wide), inner, self.activation, self.gains, self.gains.is_some()),
                tiling,
            ),
            (plain_layer::family(inner, narrow, None, out, self.activation, self.gains, false), tiling),
        ]
    }
}

/// Gate, up and down, in the model's type.
pub(super) fn upload(device: &Device, expert: &PlainExpert, dtype: DType) -> Result<Vec<PlainTensor>> {
    let layer = |(role, weight): (&str, &HostTensor)| {
        PlainTensor::new(device, format!("{}.{role}.weight", expert.name), &weight.cast(dtype), weight.shape(), dtype)
    };
    PlainExpert::PROJECTIONS.into_iter().zip(&expert.weights).map(layer).collect()
}

/// A tensor's name as the weight checker takes it: its module, and the rest.
pub(super) fn split_name(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or((name, "weight"))
}

/// The one entry `name`.
pub(super) fn entry(name: &str, values: HostTensor) -> Snapshot {
    let (mut entries, (module, suffix)) = (Snapshot::default(), split_name(name));
    entries.insert(format!("{module}.{suffix}"), Entry::Plain(values));
    entries
}

#[derive(Debug)]
pub(super) struct PlainTensor {
    pub name: String,
    pub tensor: Tensor,
    /// The shape and the type in which the checker sees it, unless its values do not fit that type.
    shape: Vec<usize>,
    dtype: DType,
}

impl PlainTensor {
    pub fn new(device: &Device, name: String, matrix: &HostTensor, shape: &[usize], dtype: DType) -> Result<Self> {
        Ok(Self { name, tensor: Tensor::from_host(device, matrix)?, shape: shape.to_vec(), dtype })
    }

    pub fn moved(&self, mover: &mut Mover, name: &str) -> Result<Self> {
        let tensor = mover.tensor(name, 1, &self.tensor)?;
        Ok(Self { name: self.name.clone(), tensor, shape: self.shape.clone(), dtype: self.dtype })
    }

    pub fn values(&self, stream: &Stream) -> Result<HostTensor> {
        let held = self.tensor.to_host(stream)?.reshape(&self.shape)?;
        let narrowed = held.cast(self.dtype);
        Ok(if narrowed.cast(held.dtype()).bytes() == held.bytes() { narrowed } else { held })
    }

    pub fn write(&self, stream: &Stream, values: &HostTensor) -> Result<()> {
        self.tensor.upload(stream, values.cast(self.tensor.dtype()).bytes())
    }
}

impl Live for &PlainTensor {
    fn name(&self) -> String {
        split_name(&self.name).0.to_owned()
    }

    fn outline(&self) -> Result<Snapshot> {
        Ok(entry(&self.name, HostTensor::from_i32(&[0], &[])?))
    }

    fn read(&self, stream: &Stream, _with_weights: bool) -> Result<Snapshot> {
        Ok(entry(&self.name, self.values(stream)?))
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        if chosen(split_name(&self.name).1) { fill_with_noise(stream, &self.tensor, seed) } else { Ok(()) }
    }
}
