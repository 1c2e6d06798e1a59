//! The rules by which the number of tokens decides which kernels experts run. Bundles record them.

use std::ops::RangeInclusive;

use bittile::lang::MatrixSpec;
use bittile::tune::PlanRecord;
use bittile::{DeviceInfo, Result};
use bittile_formats::DType;
use serde::{Deserialize, Serialize};

use crate::weights::StackPlan;
use crate::{invalid, keys};

/// A field that is added later defaults to what bundles without it did, and is not written then.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TokenRules {
    /// The rising numbers of tokens that kernels are made for. Each serves those down to the one before, and the last
    /// any number above too. Unlike a dense layer's, the work grows from one token to two.
    steps: Vec<usize>,
    /// Up to this many tokens, a tile holds all that an expert can get, so its weights are read once.
    few: usize,
    /// Up to this many tokens the experts' outputs are kept in f32, which costs little while they stay in L2.
    wide: usize,
    /// Whether they are at any number if the result is f16, where one could overflow though their sum does not. Few
    /// calls depend on this, so it has a record of its own, which only those write.
    #[serde(skip)]
    wide_for_f16: bool,
    /// Whether inner activations may exceed the range of an f16 model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wide_inner: bool,
    /// Whether inputs are quantized in the kernel that produces them, where that can be done.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fused_quantizers: bool,
    /// Up to this many bytes, tokens are quantized for every expert while the router chooses, and not for the chosen ones
    /// afterwards. Writing them costs well under a launch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied_bytes: Option<usize>,
    /// The most inner activations of a tile that its last block quantizes alone. More take it longer than a launch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantized_last: Option<usize>,
    /// Whether the router's launch may also hold gate and up of a shared expert that is not quantized.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared_with_router: bool,
    /// With more slots than this, the sort is a counting sort.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counting_sort: Option<usize>,
}

impl TokenRules {
    pub fn today(dtype: DType) -> Self {
        let steps = (0..=12).map(|power| 1 << power).collect();
        Self {
            steps,
            few: 16,
            wide: 256,
            wide_for_f16: true,
            wide_inner: dtype == DType::F16,
            fused_quantizers: true,
            copied_bytes: Some(2 << 20),
            quantized_last: Some(1 << 14),
            shared_with_router: true,
            counting_sort: Some(4096),
        }
    }

    /// Frozen: the bundles of release 0.1 do not record theirs.
    fn of_first_release() -> Self {
        let steps = vec![1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096];
        Self {
            steps,
            few: 16,
            wide: 256,
            wide_for_f16: false,
            wide_inner: false,
            fused_quantizers: false,
            copied_bytes: None,
            quantized_last: None,
            shared_with_router: false,
            counting_sort: None,
        }
    }

    /// The rules of experts whose first projection is `stack`: a loaded bundle's if there are any, and else today's.
    pub fn new(gpu: &DeviceInfo, stack: &StackPlan) -> Result<Self> {
        let (scheme, shape) = (stack.plan.scheme, stack.shape());
        let unrecorded = if stack.plan.is_from_first_release(gpu, shape) {
            Self::of_first_release()
        } else {
            Self::today(scheme.dtype)
        };
        let wide_for_f16 = gpu.recorded_plan(&keys::f16_rule(scheme, shape))?.unwrap_or(unrecorded.wide_for_f16);
        let name = keys::token_rules(scheme, shape);
        let rules = gpu.recorded_plan(&name)?.unwrap_or(unrecorded);
        if rules.steps.is_empty() || !rules.steps.is_sorted() {
            return Err(invalid(format!("a bundle's plan for {name} is damaged; export it again")));
        }
        Ok(Self { wide_for_f16, ..rules })
    }

    /// What a bundle keeps of them, for any call.
    pub fn record(&self, stack: &StackPlan) -> PlanRecord {
        let is_new = *self != Self { wide_for_f16: self.wide_for_f16, ..Self::of_first_release() };
        record(stack, &keys::token_rules(stack.plan.scheme, stack.shape()), self, is_new)
    }

    /// What it also keeps for a call to a block, with this many tokens and this type of result.
    pub fn record_outputs(&self, stack: &StackPlan, tokens: usize, result: DType) -> Option<PlanRecord> {
        let name = keys::f16_rule(stack.plan.scheme, stack.shape());
        (result == DType::F16 && tokens > self.wide)
            .then(|| record(stack, &name, &self.wide_for_f16, self.wide_for_f16))
    }

    /// The step whose kernels `tokens` get.
    pub fn typical(&self, tokens: usize) -> usize {
        self.steps[self.index(tokens)]
    }

    /// The steps that some number of `tokens` gets.
    pub fn steps_for(&self, tokens: &RangeInclusive<usize>) -> &[usize] {
        if tokens.is_empty() { &[] } else { &self.steps[self.index(*tokens.start())..=self.index(*tokens.end())] }
    }

    /// All numbers of tokens that get the same kernels as `tokens`.
    pub fn served(&self, tokens: usize) -> RangeInclusive<usize> {
        let index = self.index(tokens);
        let first = index.checked_sub(1).map_or(1, |before| self.steps[before] + 1);
        first..=if index + 1 == self.steps.len() { MatrixSpec::LARGEST_EXTENT as usize } else { self.steps[index] }
    }

    /// The one height of tiles for `tokens` tokens, if they are few.
    pub fn height_for_few(&self, tokens: usize) -> Option<i32> {
        (tokens <= self.few).then(|| tokens.next_multiple_of(8) as i32)
    }

    pub fn has_wide_outputs(&self, tokens: usize, result: DType) -> bool {
        tokens <= self.wide || self.wide_for_f16 && result == DType::F16
    }

    fn index(&self, tokens: usize) -> usize {
        self.steps.partition_point(|&step| step < tokens).min(self.steps.len() - 1)
    }
}

/// `is_new` says that release 0.1 had another rule.
fn record(stack: &StackPlan, name: &str, rule: &impl Serialize, is_new: bool) -> PlanRecord {
    let (plan, n) = (stack.plan, stack.weights.n);
    let record = PlanRecord::new(plan.target, name, rule);
    if is_new { record.displacing(plan.target, plan.scheme.weights.code, plan.operand, n) } else { record }
}
