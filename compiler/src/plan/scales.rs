//! Where each scale of a product is applied.
//!
//! | Scale | Goes | Done by |
//! |---|---|---|
//! | Per tensor, channel or token | On the finished sum | `passes::sink_scales` |
//! | Per group, if [`Scales::go_on_weights`] | On the decoded weights | `lang::dot` |
//! | With offsets or multipliers | On the decoded weights | `lang::compound` |
//! | Per group, where the MMA takes scales | Into the MMA | `lower::mma`, for [`Scaling::InMma`] |
//! | Any other per group | On the group's sum, in f32 | `lower::mma`, for [`Scaling::PerRun`] |

use bittile_formats::{Code, DType, PackedLayout};

use crate::Target;
use crate::error::{Diagnostic, Result};
use crate::ir::{Kernel, Value};
use crate::layout::{MmaPlan, Scaling, power_of_two_in};
use crate::pins::MmaKind;

/// The longest sum of 8-bit products that cannot overflow 32 bits.
pub(crate) const LONGEST_INTEGER_SUM: u32 = 65536;
/// The columns that share a scale in the MX formats.
const MX_GROUP: u32 = 32;
/// With more rows, a second set of accumulators costs more than any multiplies that it saves.
const MOST_ROWS_SCALED_AS_SUMS: u32 = 32;

/// One value for every `size` columns of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub size: u32,
    pub dtype: DType,
}

impl Group {
    /// Of a tile of `scales` that covers `k` columns along `axis`.
    pub fn of(kernel: &Kernel, scales: Value, axis: usize, k: u32) -> Self {
        Self { size: k / kernel.shape(scales)[axis], dtype: kernel.dtype(scales) }
    }
}

/// What changes along K in one product, besides its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scales {
    /// The type that the tensor cores multiply.
    pub operand: DType,
    pub tokens: Option<Group>,
    pub token_zeros: Option<Group>,
    pub weights: Option<Group>,
}

impl Scales {
    /// Whether the weights' scales multiply the decoded weights of type `code`, in a tile of `rows` rows.
    pub fn go_on_weights(&self, code: Option<Code>, rows: u32, batch_invariant: bool) -> bool {
        let (Some(group), None, 16) = (self.weights, self.tokens, self.operand.bits()) else { return false };
        let stays_in_range = match (group.dtype, self.operand) {
            (DType::E4m3 | DType::E8m0, DType::Bf16) => true,
            (DType::E4m3, DType::F16) => {
                matches!(code, Some(Code::Int { bits: ..=4 } | Code::Float { exponent: ..=2, .. }))
            }
            (scale, operand) => scale == operand,
        };
        // A thread's instructions for one panel and group. On the sums, two of them convert the scales.
        let on_weights = group.size / 4;
        let on_sums = rows / 2 + 2;
        stays_in_range && (batch_invariant || rows > MOST_ROWS_SCALED_AS_SUMS || on_weights <= on_sums)
    }

    /// Says how the instructions of `plan` apply these scales, and add up into an accumulator of type `sums`.
    pub fn place(&self, target: Target, plan: &mut MmaPlan, sums: DType, batch_invariant: bool) -> Result<()> {
        // Where `tcgen05` cannot take the tokens' scales, it can still take the weights', and make the runs longer.
        let of_weights = Self { tokens: None, ..*self };
        plan.scales_weights = plan.kind == MmaKind::Tcgen05
            && self.operand.bits() == 8
            && self.of_tcgen05(target).is_none()
            && of_weights.of_tcgen05(target).is_some()
            && self.weights.zip(self.tokens).is_some_and(|(weights, tokens)| weights.size < tokens.size);
        let rest = Self { weights: self.weights.filter(|_| !plan.scales_weights), ..*self };
        plan.scaling = rest.scaling(target, plan, sums, batch_invariant)?;
        Ok(())
    }

    fn scaling(&self, target: Target, plan: &MmaPlan, sums: DType, batch_invariant: bool) -> Result<Scaling> {
        let operand = self.operand;
        if let Some(group) = self.of_tcgen05(target).filter(|_| plan.kind == MmaKind::Tcgen05) {
            return Ok(Scaling::InMma(group));
        }
        if let (Some(group), None) = (self.tokens, self.token_zeros)
            && target.architecture().block_scales
            && self.weights == Some(group)
            && target.scales_in_mma(operand, group.dtype, group.size)
        {
            return Ok(Scaling::InMma(group.size));
        }
        if operand == DType::E2m1 {
            let help = "give both sides e8m0 scales per 32 or e4m3 scales per 16, or pack the weights for 16 bits";
            return Err(Diagnostic::new("e2m1 is multiplied only with block scales").help(help));
        }
        let groups = [self.tokens, self.weights, self.token_zeros].map(|group| Some(group?.size));
        let promotion = target.promotion_interval(operand).map(|run| run.min(power_of_two_in(plan.depth())));
        let conversion = (operand.is_float() != sums.is_float()).then_some(plan.depth());
        let Some(run) = groups.into_iter().chain([promotion, conversion]).flatten().min() else {
            return Ok(Scaling::None);
        };
        if run < plan.step() {
            let message =
                format!("groups of {run} are shorter than the {} columns of one {operand} instruction", plan.step());
            return Err(Diagnostic::new(message).help("use 16-bit operands"));
        }
        let run = if batch_invariant { PackedLayout::UNIT.min(power_of_two_in(run)) } else { run };
        Ok(Scaling::PerRun(run.min(plan.depth())))
    }

    /// The group of the block-scaled kind that takes these scales. e8m0 on one side alone is met by ones.
    fn of_tcgen05(&self, target: Target) -> Option<u32> {
        let first = self.tokens.or(self.weights)?;
        let fits =
            |group: Group| group.dtype == first.dtype && target.scales_in_mma(self.operand, group.dtype, group.size);
        let is_whole = |side: Option<Group>| side.map_or(first.dtype == DType::E8m0, fits);
        [self.tokens, self.weights].into_iter().all(is_whole).then_some(first.size.min(MX_GROUP))
    }
}

/// GeForce cards run plain fp8 at half the rate of the block-scaled form, so where there is one it gets scales of 1.
pub(crate) fn takes_unit_scales(target: Target, operand: DType) -> bool {
    target.architecture().block_scales && operand.bits() == 8 && target.scales_in_mma(operand, DType::E8m0, MX_GROUP)
}
