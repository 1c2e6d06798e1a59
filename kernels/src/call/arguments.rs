//! Checks the tensors of a call against a layer.

use bittile::lang::{ActivationsSpec, MatrixSpec};
use bittile::{Buffer, QuantizedTensor, Result, Stream, Tensor};
use bittile_formats::{DType, InputGranularity, ScaleLayout};

use crate::invalid;
use crate::weights::StackPlan;

impl StackPlan {
    /// Refuses an input that these weights cannot take. `taker` says whose they are, as in "the layer takes".
    pub fn check_input(&self, taker: &str, x: &QuantizedTensor, quantized: bool) -> Result<()> {
        let (values, dtype) = (x.values(), self.plan.scheme.dtype);
        if values.cols() != self.inputs {
            return Err(invalid(format!("the input has {} columns, but {taker} {}", values.cols(), self.inputs)));
        }
        if quantized {
            return self.check_quantized(x.spec()?);
        }
        if values.dtype() != dtype {
            return Err(invalid(format!("the input is {}, but the model's type is {dtype}", values.dtype())));
        }
        Ok(())
    }

    /// Refuses an input that is not in the scheme's own form, nor in the one that the quantizer would give it.
    fn check_quantized(&self, x: ActivationsSpec) -> Result<()> {
        let plan = self.plan;
        let Some(input) = plan.input else {
            return Err(invalid(format!("{} takes its input unquantized; use `forward`", plan.scheme)));
        };
        if self.transforms.changes_input() {
            return Err(invalid("this layer rotates or scales its input before it quantizes it; use `forward`"));
        }
        if self.reorders {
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

pub(crate) fn check_output(out: &Tensor, [rows, cols]: [usize; 2]) -> Result<()> {
    if out.shape() != [rows, cols] {
        return Err(invalid(format!("the output must be {rows} x {cols}, not {} x {}", out.rows(), out.cols())));
    }
    match out.dtype() {
        DType::F16 | DType::Bf16 | DType::F32 => Ok(()),
        other => Err(invalid(format!("the output must be f16, bf16 or f32, not {other}"))),
    }
}

pub(crate) fn check_counters(needed: usize) -> Result<()> {
    let most = Stream::COUNTERS;
    if needed > most {
        return Err(invalid(format!(
            "the call has too many tiles: they need {needed} counters, and a stream has {most}; pass fewer rows"
        )));
    }
    Ok(())
}

/// No single launch sees both the workspace and all of the caller's tensors, so their overlap is checked here.
pub(crate) fn check_workspace<const N: usize>(workspace: &Buffer, needed: usize, tensors: [&Tensor; N]) -> Result<()> {
    if needed == 0 {
        return Ok(());
    }
    if workspace.len() < needed {
        return Err(invalid(format!("the workspace has {} bytes, and this call needs {needed}", workspace.len())));
    }
    if !workspace.address().is_multiple_of(16) {
        return Err(invalid("the workspace must start on a multiple of 16 bytes"));
    }
    let overlaps = |tensor: &Tensor| {
        let end = tensor.address() + ((tensor.rows() - 1) * tensor.row_stride_bytes() + tensor.row_bytes()) as u64;
        tensor.address() < workspace.address() + needed as u64 && workspace.address() < end
    };
    if tensors.into_iter().any(overlaps) {
        Err(invalid("the workspace overlaps the input or the output"))
    } else {
        Ok(())
    }
}

/// The types and alignments of a call, for the error that it is not prepared.
pub(crate) fn describe_ends(x: ActivationsSpec, out: MatrixSpec) -> String {
    let scales = x.groups.map(|groups| format!(" with {} scales", layout_name(groups.layout))).unwrap_or_default();
    let input = format!("{} input aligned to {} bytes{scales}", x.values.dtype, x.values.align);
    format!("{input} and {} output aligned to {} bytes", out.dtype, out.align)
}

fn layout_name(layout: ScaleLayout) -> &'static str {
    match layout {
        ScaleLayout::RowMajor => "row-major",
        ScaleLayout::ColumnMajor => "column-major",
        ScaleLayout::PackedUe8m0 => "packed ue8m0",
    }
}
