//! Decides how a scheme runs on a GPU. Planning is total: every pair gives a [`Plan`] or a [`Refusal`].
//!
//! The checkpoint decides the arithmetic. The plan decides only which tensor-core type carries it, and where the
//! GPU lacks a type it widens exactly.

mod clusters;
mod first_release;
mod input;
mod ping_pong;
mod recorded;
pub(crate) mod tilings;

pub use bittile::RowRange;
use bittile::{DeviceInfo, Error, Refusal, Result, Target};
use bittile_formats::{Code, DType, InputGranularity, InputScheme, QuantizedMatrix, Regularized, Scheme};
pub use input::InputPlan;
use serde::Serialize;

/// How one scheme runs on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The arithmetic.
    pub scheme: Scheme,
    /// The GPU's architecture.
    pub target: Target,
    /// The tensor-core type that the weights decode to. It fixes how they are packed.
    pub operand: DType,
    /// Whether the MMA instruction itself applies the scales of both sides.
    pub block_scaled: bool,
    /// The form in which the quantizer hands its result to the GEMM, if inputs are quantized.
    pub input: Option<InputPlan>,
    /// Whether the weights take a faster form where the values of their scales allow it.
    #[serde(skip)]
    pub(crate) packs_by_values: bool,
    /// Whether e2m1 weights are packed for the conversion instruction.
    #[serde(skip)]
    pub(crate) nibbles: bool,
}

impl Plan {
    /// Plans `scheme` for `gpu`. Whatever cannot run is an [`Error::Refused`].
    ///
    /// A layer that a loaded bundle holds has the bundle's plan instead, which may be an earlier release's.
    pub fn new(scheme: Scheme, gpu: &DeviceInfo) -> Result<Self> {
        Self::for_width(scheme, gpu, 1 << 30)
    }

    /// As [`Plan::new`] for inputs of `k` columns. An input group that covers a whole row is planned as the row, and
    /// 4-bit inputs are widened where a row would end inside a byte.
    pub(crate) fn for_width(scheme: Scheme, gpu: &DeviceInfo, k: usize) -> Result<Self> {
        scheme.validate()?;
        let target = gpu.target()?;
        if !target.multiplies(DType::Bf16) && [scheme.dtype, scheme.out].contains(&DType::Bf16) {
            return Err(Refusal::NoBf16 { target }.into());
        }
        let Some(input) = scheme.input else {
            let (code, dtype) = (scheme.weights.code, scheme.dtype);
            if !holds(target, &scheme, dtype) {
                return Err(Refusal::CodeOutOfRange { code, dtype }.into());
            }
            return Ok(Self {
                scheme,
                target,
                operand: dtype,
                block_scaled: false,
                input: None,
                packs_by_values: false,
                nibbles: converts(target, &scheme, dtype),
            });
        };
        let group = match input.granularity {
            InputGranularity::Group(size) if (size as usize) < k => Some(size),
            _ => None,
        };
        let native = native_operand(target, &scheme, input, group, k);
        let wide = [scheme.dtype, DType::Bf16].into_iter().find(|&operand| holds(target, &scheme, operand));
        let operand =
            native.or(wide).ok_or(Refusal::CodeOutOfRange { code: scheme.weights.code, dtype: DType::F16 })?;
        let block_scaled = scales_in_mma(target, &scheme, input, group, operand);
        let input = Some(InputPlan::for_operand(input, group, operand, gpu)?);
        let packs_by_values = gains_by_values(target, &scheme, group, operand);
        let nibbles = converts(target, &scheme, operand);
        Ok(Self { scheme, target, operand, block_scaled, input, packs_by_values, nibbles })
    }

    /// Gives `matrices`, one layer's or the experts of a stack, the groups and the scale type that the kernels take.
    /// No weight changes its value. A result with a column map needs its input gathered.
    pub(crate) fn arrange(&self, matrices: &[QuantizedMatrix]) -> Result<Vec<Regularized>> {
        let widened: Vec<QuantizedMatrix>;
        let matrices = if self.needs_f32_scales(matrices)? {
            widened = matrices.iter().map(QuantizedMatrix::with_f32_scales).collect();
            &widened
        } else {
            matrices
        };
        let arranged = QuantizedMatrix::regularize_alike(matrices, self.smallest_group())?;
        if self.input.is_some_and(|input| input.group.is_some()) && arranged.iter().any(|m| m.columns.is_some()) {
            return Err(Error::from(Refusal::ReorderedInputGroups));
        }
        Ok(arranged)
    }

    /// The fewest columns that the kernels take between two scales.
    pub(crate) fn smallest_group(&self) -> u32 {
        if self.block_scaled { 16 } else { step(self.operand) }
    }

    /// 16-bit scales multiply the decoded weights, where a product could overflow f16, or lose bits of an f16 model in
    /// bf16. f32 scales go on the sums instead.
    fn needs_f32_scales(&self, matrices: &[QuantizedMatrix]) -> Result<bool> {
        let weights = self.scheme.weights;
        let Some(limit) = self.largest_scale() else {
            let in_bf16 = weights.granularity.cols().is_some() && weights.scale_type == DType::Bf16;
            let too_coarse = self.operand == DType::Bf16 && self.scheme.dtype == DType::F16;
            return Ok(in_bf16 && (too_coarse || !self.target.multiplies(DType::Bf16)));
        };
        for matrix in matrices {
            for first in (0..matrix.rows()).step_by(1024) {
                let scales = matrix.scales(first..matrix.rows().min(first + 1024))?;
                if scales.iter().any(|scale| scale.abs() > limit) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The largest group scale that can stay in f16, where that is its type and the operand's.
    pub(crate) fn largest_scale(&self) -> Option<f32> {
        let weights = self.scheme.weights;
        let largest_code = match weights.code {
            Code::Int { bits } if weights.zero_point => ((1 << bits) - 1) as f32,
            code => code.max_magnitude(),
        };
        let in_f16 = self.operand == DType::F16 && weights.scale_type == DType::F16;
        // Compound weights are never scaled as sums, so the packer refuses those that could overflow.
        (in_f16 && weights.granularity.cols().is_some() && !weights.is_compound())
            .then(|| DType::F16.max_value() / largest_code)
    }
}

/// The columns of K that one MMA instruction takes.
fn step(operand: DType) -> u32 {
    256 / operand.bits()
}

/// Whether the weights decode to `operand`.
fn holds(target: Target, scheme: &Scheme, operand: DType) -> bool {
    let code = scheme.weights.code;
    // Entries far below the largest may lose bits as subnormals, but the largest must keep them all.
    let table_fits = !matches!(code, Code::Codebook(_))
        || operand != DType::F16
        || (1.0 / 1024.0..=DType::F16.max_value()).contains(&code.max_magnitude());
    let is_wide_enough = !scheme.weights.is_compound() || operand.bits() == 16;
    table_fits && is_wide_enough && target.decodes(code, scheme.weights.zero_point, operand)
}

/// The narrowest type of under 16 bits in which this GPU can multiply the quantized input by the weights.
fn native_operand(target: Target, scheme: &Scheme, input: InputScheme, group: Option<u32>, k: usize) -> Option<DType> {
    let choices: &[DType] = match input.dtype {
        DType::I4 => &[DType::I4, DType::I8],
        DType::I8 => &[DType::I8],
        DType::E4m3 | DType::E5m2 => &[DType::E4m3, DType::E5m2],
        _ => &[DType::E2m1],
    };
    // A scale can change only between instructions. Groups that are no multiple of 16 are padded in any case.
    let whole_steps =
        |operand, size: u32| size.is_multiple_of(step(operand)) || !size.is_multiple_of(16) && size > step(operand);
    let groups = [group, scheme.weights.granularity.cols()];
    let possible = |operand: &DType| holds(target, scheme, *operand) && (operand.bits() > 4 || k.is_multiple_of(2));
    choices.iter().copied().filter(possible).find(|&operand| {
        scales_in_mma(target, scheme, input, group, operand)
            || operand != DType::E2m1 && groups.into_iter().flatten().all(|size| whole_steps(operand, size))
    })
}

/// Whether an instruction takes the weights to `operand`.
fn converts(target: Target, scheme: &Scheme, operand: DType) -> bool {
    let is_fp4 = scheme.weights.code == Code::E2M1 && !scheme.weights.is_compound();
    is_fp4 && operand.bits() == 16 && target.architecture().converts_fp4()
}

/// Whether one of the forms of `weights::by_values` would pay.
fn gains_by_values(target: Target, scheme: &Scheme, group: Option<u32>, operand: DType) -> bool {
    let (weights, Some(size)) = (scheme.weights, scheme.weights.granularity.cols()) else { return false };
    let has_e8m0_inputs = group.is_some() && scheme.input.is_some_and(|x| x.rounding.scale_type() == DType::E8m0);
    match (weights.code, weights.scale_type, operand) {
        (Code::E2M1, DType::E8m0, DType::E4m3) => {
            target.promotion_interval(operand).is_some_and(|run| group.unwrap_or(run).min(run) > size)
        }
        (_, DType::F32, DType::E4m3 | DType::E5m2) => has_e8m0_inputs && target.architecture().packs_e8m0,
        _ => false,
    }
}

fn scales_in_mma(target: Target, scheme: &Scheme, input: InputScheme, group: Option<u32>, operand: DType) -> bool {
    let (weights, scale_type) = (scheme.weights, input.rounding.scale_type());
    let matching = group == weights.granularity.cols() && scale_type == weights.scale_type;
    matching && group.is_some_and(|size| target.scales_in_mma(operand, scale_type, size))
}
