//! Checks the arguments of a call against a layer, and reduces them to what its kernels are specialised on.

use std::fmt;

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::{QuantizedTensor, Result, Tensor};
use bittile_formats::{DType, InputGranularity, ScaleLayout};

use super::LinearPlan;
use crate::{RowRange, invalid};

/// What one call's kernels are specialised on, besides the layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub rows: RowRange,
    /// The input as the caller passes it.
    pub x: ActivationsSpec,
    /// Whether the caller has quantized it.
    pub quantized: bool,
    pub out: MatrixSpec,
}

impl Call {
    /// Whether kernels for this call also run `other`, which may be better aligned.
    pub fn covers(&self, other: &Call) -> bool {
        let mut relaxed = *other;
        relaxed.x.values.align = other.x.values.align.min(self.x.values.align);
        relaxed.out.align = other.out.align.min(self.out.align);
        relaxed == *self
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (x, out) = (self.x.values, self.out);
        write!(f, "M of {}, {} input aligned to {} bytes", self.rows, x.dtype, x.align)?;
        self.x.groups.iter().try_for_each(|groups| write!(f, " with {} scales", layout_name(groups.layout)))?;
        write!(f, " and {} output aligned to {} bytes", out.dtype, out.align)
    }
}

fn layout_name(layout: ScaleLayout) -> &'static str {
    match layout {
        ScaleLayout::RowMajor => "row-major",
        ScaleLayout::ColumnMajor => "column-major",
        ScaleLayout::PackedUe8m0 => "packed ue8m0",
    }
}

impl LinearPlan {
    /// The call that these arguments make, or `None` if they have no rows.
    pub(super) fn call(&self, x: &QuantizedTensor, quantized: bool, out: &Tensor) -> Result<Option<Call>> {
        let ([n, k], [m, cols], dtype) = (self.shape(), x.values().shape(), self.arithmetic().scheme.dtype);
        if cols != k {
            return Err(invalid(format!("the input has {cols} columns, but the layer takes {k}")));
        }
        if out.shape() != [m, n] {
            return Err(invalid(format!("the output must be {m} x {n}, not {} x {}", out.rows(), out.cols())));
        }
        if !matches!(out.dtype(), DType::F16 | DType::Bf16 | DType::F32) {
            return Err(invalid(format!("the output must be f16, bf16 or f32, not {}", out.dtype())));
        }
        if quantized {
            self.check_quantized(x.spec()?)?;
        } else if x.values().dtype() != dtype {
            return Err(invalid(format!("the input is {}, but the model's type is {dtype}", x.values().dtype())));
        }
        if m == 0 {
            return Ok(None);
        }
        Ok(Some(Call { rows: RowRange::of(m), x: x.spec()?, quantized, out: out.spec()? }))
    }

    /// Refuses an input that is not in the scheme's own form, nor in the one that the quantizer would give it.
    pub(crate) fn check_quantized(&self, x: ActivationsSpec) -> Result<()> {
        let plan = self.arithmetic();
        let Some(input) = plan.input else {
            return Err(invalid(format!("{} takes its input unquantized; use `forward`", plan.scheme)));
        };
        if self.gathers_columns() {
            return Err(invalid(
                "this layer reorders its input's columns, so it must quantize them itself; use `forward`",
            ));
        }
        let (scheme, mut own) = (input.scheme, input.spec(x.values.cols));
        own.values.align = x.values.align;
        if x == own {
            return Ok(());
        }
        let refuse = |what: String| Err(invalid(format!("the layer takes inputs quantized as {scheme}, {what}")));
        if x.values.dtype != scheme.dtype {
            return refuse(format!("but these values are {}", x.values.dtype));
        }
        if x.values.dtype.bits() == 4 && !x.values.cols.is_multiple_of(2) {
            return refuse(format!("but rows of {} such values end inside a byte; use `forward`", x.values.cols));
        }
        if x.zero_points == scheme.symmetric {
            return refuse(format!("but these have {}zero points", if x.zero_points { "" } else { "no " }));
        }
        match (scheme.granularity, x.groups) {
            (InputGranularity::Group(size), Some(groups)) if size == groups.size => {
                let (wanted, layout) = (scheme.rounding.scale_type(), layout_name(groups.layout));
                if plan.operand == DType::E2m1 && groups.dtype != wanted {
                    return refuse(format!(
                        "and its fp4 instructions need {wanted} scales, not {layout} {}",
                        groups.dtype
                    ));
                }
                if scheme.rounding.has_global_scale() && !x.row_scales {
                    return refuse("but these have no row scales to hold the global scale".into());
                }
                Ok(())
            }
            (_, Some(groups)) => refuse(format!("but these have a scale per group of {}", groups.size)),
            (InputGranularity::Group(_), None) => refuse("but these have no group scales".into()),
            (_, None) if x.row_scales => Ok(()),
            (_, None) => refuse("but these have no row scales".into()),
        }
    }
}
