//! The input stage by itself, for callers that share its result.

use bittile::lang::ActivationsSpec;
use bittile::tune::Helpers;
use bittile::{Buffer, Device, QuantizedTensor, Result, Stream, Tensor};
use bittile_formats::{DType, StaticInput};

use super::{BuiltStage, InputStage, SHARES_OF_TENSOR, StageInputs, stored_values};
use crate::call::arena::Arena;
use crate::{InputPlan, RowRange, invalid};

/// Quantizes activations on a device, to the bits that `InputScheme::quantize` gives on the host.
///
/// A [`Linear`](crate::Linear) does this by itself. Use a `Quantizer` to share one result among several layers.
#[derive(Clone, Debug)]
pub struct Quantizer {
    stage: BuiltStage,
    stored: Tensor,
}

impl Quantizer {
    /// The workspace that [`forward`](Self::forward) needs for a dynamic scale per tensor. Other schemes need none.
    pub const WORKSPACE_BYTES: usize = 2 * SHARES_OF_TENSOR * size_of::<f32>();

    /// Compiles a quantizer for inputs like `x`. It takes any number of rows, and is fastest near that of `x`.
    pub fn prepare(device: &Device, plan: InputPlan, stored: &StaticInput, x: &Tensor) -> Result<Self> {
        stored.validate(&plan.scheme)?;
        if !matches!(x.dtype(), DType::F32 | DType::F16 | DType::Bf16) {
            return Err(invalid(format!("the quantizer takes f32, f16 or bf16, not {}", x.dtype())));
        }
        // Only a value of 16 bits is sure to survive having its scale multiplied back in.
        if x.dtype() == DType::F32 && plan.group.is_some() && plan.layout.is_none() {
            return Err(invalid(format!("this plan stores {} values, so it cannot take f32 inputs", plan.values)));
        }
        if plan.values.bits() == 4 && !x.cols().is_multiple_of(2) {
            return Err(invalid(format!("{} values need an even number of columns, not {}", plan.values, x.cols())));
        }
        let stored = Tensor::from_f32(device, DType::F32, [1, 4], &stored_values(stored))?;
        let stage =
            InputStage { x: x.spec()?, plan: Some(plan), columns: None, rows: RowRange::of(x.rows()), by_slot: None };
        Ok(Self { stage: stage.build(&Helpers::alone(device))?, stored })
    }

    /// What the result is like; `QuantizedTensor::new` allocates one.
    pub fn spec(&self) -> ActivationsSpec {
        self.stage.out
    }

    /// Queues the quantization of `x` into `out`. It does not allocate, compile or wait.
    pub fn forward(&self, stream: &Stream, x: &Tensor, out: &mut QuantizedTensor, workspace: &Buffer) -> Result<()> {
        if x.rows() != out.values().rows() {
            let (given, room) = (x.rows(), out.values().rows());
            return Err(invalid(format!("the input has {given} rows, but the quantized output {room}")));
        }
        if x.rows() == 0 {
            return Ok(());
        }
        let extremes = self.stage.reserve_extremes(&mut Arena::default());
        let extremes = extremes.map(|region| region.view(workspace)).transpose()?;
        let given = StageInputs { x, stored: Some(&self.stored), columns: None, tiles: None, order: None };
        self.stage.launch_into(stream, given, extremes.as_ref(), out)
    }
}
