//! How a block chooses each token's experts, and weighs them.

use serde::{Deserialize, Serialize};

use super::{Norm, Parameter};
use crate::error::ensure;
use crate::{DType, HostTensor, Result};

/// What a router makes of each expert's logit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Score {
    /// The softmax over all experts.
    Softmax,
    /// The sigmoid.
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
}

/// A routing rule in its general form. With `s` the scores and `c = s + choice_bias`: rate each group of experts, keep
/// the best groups, and among their experts choose the top k by `c`. The weights are `s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scoring {
    /// The score function.
    pub score: Score,
    /// Runs of consecutive experts, all of one size.
    pub groups: usize,
    /// How many of them are kept.
    pub kept_groups: usize,
    /// A group's rate is the sum of this many of its largest `c`: 1 or 2.
    pub group_top: usize,
    /// Whether the chosen weights are divided by their sum plus 1e-20.
    pub renormalize: bool,
}

impl Scoring {
    /// A rule without groups.
    pub fn new(score: Score, renormalize: bool) -> Self {
        Scoring { score, groups: 1, kept_groups: 1, group_top: 2, renormalize }
    }
}

/// How a router turns logits into experts and weights. Ties go to the lower index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RouterKind {
    /// The softmax of all logits, then the top k. Qwen3-MoE and Mixtral.
    SoftmaxThenTopK {
        /// Whether the chosen weights are divided by their sum.
        renormalize: bool,
    },
    /// The top k logits, then their softmax. gpt-oss.
    TopKThenSoftmax,
    /// DeepSeek-V3. With `s = sigmoid(logits)` and `c = s + choice_bias`: rate each group by the sum of its two largest
    /// `c`, keep the best groups, and among their experts choose the top k by `c`. The weights are `s`.
    GroupedSigmoid {
        /// Runs of consecutive experts, all of one size.
        groups: usize,
        /// How many of them are kept.
        kept_groups: usize,
        /// Whether the chosen weights are divided by their sum plus 1e-20.
        renormalize: bool,
    },
    /// The caller brings the routing; see [`Router::external`].
    External,
    /// Any score function, with or without groups.
    Scored(Scoring),
    /// Phi-3.5-MoE: the top two logits. Each gets its softmax among the experts that are left and whose logit `l` is
    /// near its own: `(own - l) / max(|l|, own)` is at most twice [`Router::jitter`].
    SparseMixer,
}

impl RouterKind {
    /// The rule in its general form, unless it is SparseMixer or the caller's.
    pub fn scoring(self) -> Option<Scoring> {
        match self {
            Self::SoftmaxThenTopK { renormalize } => Some(Scoring::new(Score::Softmax, renormalize)),
            Self::TopKThenSoftmax => Some(Scoring::new(Score::Softmax, true)),
            Self::GroupedSigmoid { groups, kept_groups, renormalize } => {
                Some(Scoring { groups, kept_groups, ..Scoring::new(Score::Sigmoid, renormalize) })
            }
            Self::Scored(scoring) => Some(scoring),
            Self::External | Self::SparseMixer => None,
        }
    }
}

/// Chooses experts from `logits = norm(x) · weightᵀ × logit_scale + bias`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Router {
    /// The module's name in its checkpoint; empty for a router built in memory.
    pub name: String,
    /// E × H, in f32, f16 or bf16.
    pub weight: HostTensor,
    /// E values added to the logits.
    pub bias: Option<Vec<f32>>,
    /// E values that serve only to choose, under [`RouterKind::GroupedSigmoid`] or [`RouterKind::Scored`].
    pub choice_bias: Option<Vec<f32>>,
    /// The rule.
    pub kind: RouterKind,
    /// Experts for each token.
    pub top_k: usize,
    /// A last factor on every routing weight.
    pub scale: f32,
    /// E factors on the routing weights, one for each expert.
    pub expert_scales: Option<Parameter>,
    /// Normalises the router's input, and not the experts'.
    pub norm: Option<Norm>,
    /// A factor on the logits, before their bias.
    pub logit_scale: f32,
    /// The threshold of [`RouterKind::SparseMixer`].
    pub jitter: f32,
    /// The choice bias's name in its checkpoint, unless that is the router's `e_score_correction_bias`.
    pub choice_bias_name: Option<String>,
}

impl Router {
    /// A router with no biases and a scale of 1.
    pub fn new(weight: HostTensor, kind: RouterKind, top_k: usize) -> Self {
        Router {
            name: String::new(),
            weight,
            bias: None,
            choice_bias: None,
            kind,
            top_k,
            scale: 1.0,
            expert_scales: None,
            norm: None,
            logit_scale: 1.0,
            jitter: 0.0,
            choice_bias_name: None,
        }
    }

    /// Stands in for a router that the caller runs. It only gives the block its sizes, and refuses to route.
    pub fn external(experts: usize, hidden: usize, top_k: usize) -> Result<Self> {
        let len = experts.saturating_mul(hidden);
        ensure!(len <= 1 << 30, "a router of {experts} x {hidden} is past the limit of 2^30 weights");
        let weight = HostTensor::new(DType::Bf16, &[experts, hidden], vec![0; 2 * len])?;
        let router = Router::new(weight, RouterKind::External, top_k);
        router.validate()?;
        Ok(router)
    }

    /// E, the number of experts on all ranks.
    pub fn experts(&self) -> usize {
        self.weight.shape().first().copied().unwrap_or(0)
    }

    /// H, the width of a token.
    pub fn hidden(&self) -> usize {
        self.weight.shape().get(1).copied().unwrap_or(0)
    }

    /// Refuses a router whose fields do not go together.
    pub fn validate(&self) -> Result<()> {
        let (weight, experts, top_k) = (&self.weight, self.experts(), self.top_k);
        let is_plain = matches!(weight.dtype(), DType::F32 | DType::F16 | DType::Bf16);
        ensure!(is_plain && weight.shape().len() == 2 && !weight.is_empty(), "a router's weight cannot be {weight:?}");
        for bias in self.bias.iter().chain(&self.choice_bias) {
            ensure!(bias.len() == experts, "a router bias has {} values for {experts} experts", bias.len());
        }
        ensure!(self.scale.is_finite(), "the routing scale is {}", self.scale);
        ensure!(self.logit_scale.is_finite(), "the scale of the logits is {}", self.logit_scale);
        self.expert_scales.iter().try_for_each(|scales| scales.validate("the router's expert scales", experts))?;
        self.norm.iter().try_for_each(|norm| norm.validate(self.hidden()))?;
        let takes_bias = matches!(self.kind, RouterKind::GroupedSigmoid { .. } | RouterKind::Scored(_));
        ensure!(takes_bias || self.choice_bias.is_none(), "only a sigmoid router has a choice bias, or a scored one");
        let mut eligible = experts;
        if let Some(Scoring { groups, kept_groups, group_top, .. }) = self.kind.scoring() {
            ensure!(
                groups > 0 && experts.is_multiple_of(groups),
                "{experts} experts do not make {groups} equal groups"
            );
            ensure!((1..=groups).contains(&kept_groups), "{kept_groups} of {groups} groups cannot be kept");
            ensure!((1..=2).contains(&group_top), "a group is rated by its best 1 or 2 experts, not {group_top}");
            eligible = experts / groups * kept_groups;
        }
        if self.kind == RouterKind::SparseMixer {
            ensure!(top_k == 2, "SparseMixer chooses 2 experts, not {top_k}");
            ensure!((0.0..f32::INFINITY).contains(&self.jitter), "SparseMixer's jitter cannot be {}", self.jitter);
        }
        ensure!((1..=eligible).contains(&top_k), "{top_k} of {eligible} experts cannot be chosen");
        Ok(())
    }
}
