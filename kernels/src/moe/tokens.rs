//! The norm and the shared expert's gate that a block may apply to each token, and the kernel that applies them.

use bittile::expansion::Spelled;
use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::{Device, Family, Result, Tiling};
use bittile_formats::{DType, MoeBlock, Parameter};

use super::plain::PlainTensor;
use super::staging::Staged;
use crate::call::arena::{aligned, contiguous, loose};
use crate::device::experts::{Duties, TOKEN_FACTORS, prepare_tokens};

/// The types of a block's vectors, and its norms' epsilons.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct PreparationPlan {
    norm: Option<DType>,
    gate: Option<DType>,
    duties: Duties,
}

/// The parameters that a kernel takes to prepare tokens. All are `None` if there is nothing to do.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PreparationSpecs {
    pub norm: Option<MatrixSpec>,
    pub gate: Option<MatrixSpec>,
    pub stored: Option<MatrixSpec>,
    pub last_stored: Option<MatrixSpec>,
    pub normed: Option<MatrixSpec>,
    pub factors: Option<MatrixSpec>,
    pub quantized: Option<ActivationsSpec>,
    pub second_stored: Option<MatrixSpec>,
    pub second: Option<ActivationsSpec>,
    pub duties: Option<Duties>,
}

/// The norm's weight and the gate.
pub(super) fn vectors(block: &MoeBlock) -> [Option<&Parameter>; 2] {
    [block.input_norm.as_ref().map(|norm| &norm.weight), block.shared_gate.as_ref()]
}

/// A vector in the other 16-bit type is widened, since sm_75 has no bf16.
fn held_type(block: &MoeBlock, vector: &Parameter) -> DType {
    Some(vector.values.dtype()).filter(|&own| own == block.experts[0].up.scheme.dtype).unwrap_or(DType::F32)
}

impl PreparationPlan {
    pub fn new(block: &MoeBlock) -> Self {
        let [norm, gate] = vectors(block).map(|vector| vector.map(|vector| held_type(block, vector)));
        let [input_norm, router_norm] =
            [&block.input_norm, &block.router.norm].map(|norm| Some(norm.as_ref()?.epsilon));
        Self { norm, gate, duties: Duties { input_norm, router_norm, ..Duties::default() } }
    }

    pub fn has_norm(&self) -> bool {
        self.norm.is_some()
    }

    /// The tokens' factors, if the shared expert has a gate.
    pub fn gates(&self) -> Option<MatrixSpec> {
        self.gate.map(|_| loose(DType::F32, TOKEN_FACTORS))
    }

    /// For the tokens `x`, which may also be `staged`, in up to two forms. Only a kernel that `routes` needs the router's norm.
    pub fn specs(&self, x: MatrixSpec, [staged, second]: [Option<Staged>; 2], routes: bool) -> PreparationSpecs {
        let (quantize, copies) = (staged.map(|staged| staged.plan), staged.and_then(|staged| staged.copies));
        let second = second.map(|second| second.plan);
        let duties =
            Duties { quantize, copies, second, router_norm: self.duties.router_norm.filter(|_| routes), ..self.duties };
        let [norm, gate] = [self.norm, self.gate].map(|dtype| dtype.map(|dtype| contiguous(dtype, x.cols as usize)));
        PreparationSpecs {
            norm,
            gate,
            stored: quantize.map(|_| aligned(DType::F32, 4)),
            last_stored: staged.and_then(|staged| staged.last).map(|_| aligned(DType::F32, 4)),
            normed: norm.map(|_| aligned(x.dtype, x.cols as usize)),
            factors: (gate.is_some() || duties.router_norm.is_some()).then(|| loose(DType::F32, TOKEN_FACTORS)),
            quantized: quantize.map(|plan| plan.spec(x.cols)),
            second_stored: second.map(|_| aligned(DType::F32, 4)),
            second: second.map(|plan| plan.spec(x.cols)),
            duties: (gate.is_some() || duties != Duties::default()).then_some(duties),
        }
    }

    /// Its part of stored keys.
    pub fn text(&self) -> Option<String> {
        let Self { norm, gate, duties } = self;
        (*self != Self::default()).then(|| format!(" tokens={}{}{}", norm.spelled(), gate.spelled(), duties.spelled()))
    }
}

impl PreparationSpecs {
    /// The kernel that does it without a router.
    pub fn variant(self, x: MatrixSpec, batch_invariant: bool) -> Option<(Family, Tiling)> {
        let Self { norm, gate, stored, last_stored, normed, factors, quantized, second_stored, second, duties } = self;
        let family = prepare_tokens::family(
            x,
            norm,
            gate,
            stored,
            last_stored,
            normed,
            factors,
            quantized,
            second_stored,
            second,
            duties?,
        );
        Some((family, Tiling::default().warps(8).batch_invariant(batch_invariant)))
    }
}

/// Uploads [`vectors`].
pub(super) fn upload(device: &Device, block: &MoeBlock) -> Result<[Option<PlainTensor>; 2]> {
    let upload = |vector: &Parameter| {
        let row = vector.values.cast(held_type(block, vector)).reshape(&[1, vector.values.len()])?;
        PlainTensor::new(device, vector.name.clone(), &row, vector.values.shape(), vector.values.dtype())
    };
    let [norm, gate] = vectors(block).map(|vector| vector.map(upload).transpose());
    Ok([norm?, gate?])
}
