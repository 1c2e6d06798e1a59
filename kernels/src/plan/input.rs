//! The form in which quantized activations pass from the quantizer to the GEMM.

use bittile::lang::{ActivationsSpec, InputGroups, MatrixSpec};
use bittile::{DeviceInfo, Refusal, Result};
use bittile_formats::{DType, InputGranularity, InputScheme, Rounding, ScaleLayout};
use serde::Serialize;

use crate::invalid;

/// A block of the quantizer holds four groups at once.
const LARGEST_GROUP: u32 = 2048;

/// How the result of one input scheme is stored. Every form holds the very same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct InputPlan {
    /// The rounding.
    pub scheme: InputScheme,
    /// The type of the stored values: the scheme's own, or a wider one that holds each code less its zero point.
    pub values: DType,
    /// Columns that share a scale, if not the whole row.
    pub group: Option<u32>,
    /// How group scales are stored. `None` with groups means that they are multiplied into the values, exactly.
    pub layout: Option<ScaleLayout>,
    /// Whether those scales are e4m3 bytes, as [`InputGroups::packs_e4m3`] describes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub packs_e4m3: bool,
}

impl InputPlan {
    /// Codes of the scheme's own type, and any group scales in `layout`.
    pub fn native(scheme: InputScheme, layout: ScaleLayout) -> Result<Self> {
        scheme.validate()?;
        let group = if let InputGranularity::Group(size) = scheme.granularity { Some(checked(size)?) } else { None };
        if group.is_some() && layout == ScaleLayout::PackedUe8m0 && scheme.rounding.scale_type() != DType::E8m0 {
            let message =
                format!("the packed ue8m0 layout holds only powers of two, and the scales of {scheme} are not");
            return Err(invalid(message));
        }
        Ok(Self { scheme, values: scheme.dtype, group, layout: group.map(|_| layout), packs_e4m3: false })
    }

    pub(super) fn for_operand(
        scheme: InputScheme,
        group: Option<u32>,
        operand: DType,
        gpu: &DeviceInfo,
    ) -> Result<Self> {
        let group = group.map(checked).transpose()?;
        // The two fp8 types multiply each other.
        let values = if operand.is_float() && operand.bits() == 8 { scheme.dtype } else { operand };
        if values != scheme.dtype && scheme.rounding == Rounding::Vllm && !scheme.symmetric {
            return Err(Refusal::UnboundedZeroPoint.into());
        }
        let scale_type = scheme.rounding.scale_type();
        // An fp4 code times an e4m3 scale has 6 significant bits. A code times a power of two is the input with fewer
        // bits, though in f16 it could round up to infinity. Either saves the GEMM a second set of accumulators.
        let folds =
            matches!((scale_type, values), (DType::E4m3, DType::F16 | DType::Bf16) | (DType::E8m0, DType::Bf16));
        let packed = scale_type == DType::E8m0 && gpu.target()?.architecture().packs_e8m0;
        let layout = if packed { ScaleLayout::PackedUe8m0 } else { ScaleLayout::ColumnMajor };
        let packs_e4m3 = group.is_some() && (scale_type, values) == (DType::E4m3, DType::E2m1);
        Ok(Self { scheme, values, group, layout: group.filter(|_| !folds).map(|_| layout), packs_e4m3 })
    }

    /// Whether a scale depends on more than one row, so that a kernel has to find the extremes first.
    pub(crate) fn needs_extremes(&self) -> bool {
        self.scheme.dynamic && self.scheme.granularity == InputGranularity::Tensor
    }

    /// Whether a layer's stored scales matter, so that layers cannot share a quantized input.
    pub(crate) fn reads_stored_scales(&self) -> bool {
        !self.scheme.dynamic || self.scheme.rounding.has_global_scale()
    }

    /// What the quantizer writes for inputs of `k` columns, and the GEMM is specialised on.
    pub fn spec(&self, k: u32) -> ActivationsSpec {
        let rounding = self.scheme.rounding;
        let groups = self.group.zip(self.layout).map(|(size, layout)| {
            let mut groups = InputGroups::new(size, layout, rounding.scale_type());
            groups.packs_e4m3 = self.packs_e4m3;
            groups
        });
        let row_scales = self.group.is_none() || rounding.has_global_scale();
        let zero_points = !self.scheme.symmetric && self.values == self.scheme.dtype;
        ActivationsSpec::new(MatrixSpec::new(self.values, k, 16), groups, row_scales, zero_points)
    }
}

fn checked(size: u32) -> Result<u32, Refusal> {
    let fits = size.is_power_of_two() && (16..=LARGEST_GROUP).contains(&size);
    if fits { Ok(size) } else { Err(Refusal::InputGroup { size, largest: LARGEST_GROUP }) }
}
