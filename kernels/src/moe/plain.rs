//! A shared expert that its checkpoint leaves unquantized. Its slot is sorted like any other, but lies in no table of
//! tiles: two dense launches fill it.

use bittile::lang::MatrixSpec;
use bittile::{Device, Family, Result, Stream, Target, Tensor, Tiling};
use bittile_formats::check::{Entry, Snapshot};
use bittile_formats::{Activation, DType, HostTensor, PlainExpert};

use crate::call::arena::{aligned, contiguous};
use crate::device::experts::plain_layer;
use crate::weights::live::Live;

#[derive(Clone, Copy, Debug)]
pub(super) struct PlainPlan {
    pub inner: usize,
    pub activation: Activation,
    pub target: Target,
    /// Of the inner activations, if they have any.
    pub gains: Option<MatrixSpec>,
}

impl PlainPlan {
    /// Gate and up from `x`, then down to `out`. Few tokens get narrow tiles, so that many blocks fetch the weights.
    pub fn variants(&self, tokens: usize, [x, out]: [MatrixSpec; 2], batch_invariant: bool) -> [(Family, Tiling); 2] {
        let (hidden, inner) = (x.cols as usize, aligned(x.dtype, self.inner));
        let (wide, narrow) = (contiguous(x.dtype, hidden), contiguous(x.dtype, self.inner));
        let tiling = match tokens {
            ..=16 => Tiling::new(tokens.max(8) as i32, 16, 256),
            17..=256 => Tiling::new(32, 32, 128),
            _ => Tiling::new(128, 64, 64),
        };
        let stages = if self.target.multiplies(DType::Bf16) { 3 } else { 2 };
        let tiling = tiling.stages(stages).batch_invariant(batch_invariant);
        [
            (
                plain_layer::family(x, wide, Some(wide), inner, self.activation, self.gains, self.gains.is_some()),
                tiling,
            ),
            (plain_layer::family(inner, narrow, None, out, self.activation, self.gains, false), tiling),
        ]
    }
}

/// One projection, in the model's type.
#[derive(Debug)]
pub(super) struct PlainLayer {
    name: String,
    pub weight: Tensor,
}

impl PlainLayer {
    /// Gate, up and down.
    pub fn all(device: &Device, expert: &PlainExpert, dtype: DType) -> Result<Vec<Self>> {
        let layer = |(role, weight): (&str, &HostTensor)| {
            Ok(Self {
                name: format!("{}.{role}", expert.name),
                weight: Tensor::from_host(device, &weight.cast(dtype))?,
            })
        };
        PlainExpert::PROJECTIONS.into_iter().zip(&expert.weights).map(layer).collect()
    }

    pub fn write(&self, stream: &Stream, weight: &HostTensor) -> Result<()> {
        self.weight.upload(stream, weight.cast(self.weight.dtype()).bytes())
    }

    fn entries(&self, weight: HostTensor) -> Snapshot {
        let mut entries = Snapshot::default();
        entries.insert(format!("{}.weight", self.name), Entry::Plain(weight));
        entries
    }
}

impl Live for &PlainLayer {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn outline(&self) -> Result<Snapshot> {
        Ok(self.entries(HostTensor::from_i32(&[0], &[])?))
    }

    fn read(&self, stream: &Stream, _with_weights: bool) -> Result<Snapshot> {
        Ok(self.entries(self.weight.to_host(stream)?))
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        if !chosen("weight") {
            return Ok(());
        }
        let (shape, mut rng) = (self.weight.shape(), fastrand::Rng::with_seed(seed));
        let noise: Vec<f32> = (0..shape[0] * shape[1]).map(|_| rng.f32() - 0.5).collect();
        self.write(stream, &HostTensor::from_f32(DType::F32, &shape, &noise)?)
    }
}
