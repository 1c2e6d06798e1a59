//! A mixture-of-experts block on the host, and its cuts for tensor and expert parallelism.
//!
//! `y = Σ weight_e × down_e(activation(gate_e x, up_e x)) + shared(x)`, over the experts that the router chooses.

use serde::Serialize;

use crate::error::ensure;
use crate::{DType, Error, HostTensor, Layer, QuantizedMatrix, Rank, Result, Split};

/// How a router turns logits into experts and weights. Ties go to the lower index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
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
}

/// Chooses experts from `logits = x · weightᵀ + bias`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Router {
    /// The module's name in its checkpoint; empty for a router built in memory.
    pub name: String,
    /// E × H, in f32, f16 or bf16.
    pub weight: HostTensor,
    /// E values added to the logits.
    pub bias: Option<Vec<f32>>,
    /// E values that serve only to choose, under [`RouterKind::GroupedSigmoid`].
    pub choice_bias: Option<Vec<f32>>,
    /// The rule.
    pub kind: RouterKind,
    /// Experts for each token.
    pub top_k: usize,
    /// A last factor on every routing weight.
    pub scale: f32,
}

impl Router {
    /// A router with no biases and a scale of 1.
    pub fn new(weight: HostTensor, kind: RouterKind, top_k: usize) -> Self {
        Router { name: String::new(), weight, bias: None, choice_bias: None, kind, top_k, scale: 1.0 }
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
        let mut eligible = experts;
        if let RouterKind::GroupedSigmoid { groups, kept_groups, .. } = self.kind {
            ensure!(
                groups > 0 && experts.is_multiple_of(groups),
                "{experts} experts do not make {groups} equal groups"
            );
            ensure!((1..=groups).contains(&kept_groups), "{kept_groups} of {groups} groups cannot be kept");
            eligible = experts / groups * kept_groups;
        } else {
            ensure!(self.choice_bias.is_none(), "only a sigmoid router has a choice bias");
        }
        ensure!((1..=eligible).contains(&top_k), "{top_k} of {eligible} experts cannot be chosen");
        Ok(())
    }
}

/// What joins the gate and up projections.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub enum Activation {
    /// `gate × sigmoid(gate) × up`.
    Silu,
    /// `gelu(gate) × up`, with the error function.
    Gelu,
    /// `gelu(gate) × up`, with the tanh approximation.
    GeluTanh,
    /// gpt-oss: with `a = min(gate, limit)` and `u = clamp(up, -limit, limit)`, `(u + 1) × a × sigmoid(alpha × a)`.
    ClampedSwiglu {
        /// 7 in gpt-oss.
        limit: f32,
        /// 1.702 in gpt-oss.
        alpha: f32,
    },
}

/// How a checkpoint stores the gate and up projections of an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GateUp {
    /// As two layers.
    Apart,
    /// As one `gate_up_proj`, with the gate's rows first.
    Stacked,
    /// As one `gate_up_proj`, whose even rows are the gate's.
    Interleaved,
}

impl GateUp {
    /// The name of the one layer that holds the gate projection named `gate`.
    #[doc(hidden)]
    pub fn fused_name(gate: &str) -> String {
        format!("{}gate_up_proj", gate.strip_suffix("gate_proj").unwrap_or(gate))
    }
}

/// One gated MLP. Gate and up are always apart here, however the checkpoint stores them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expert {
    /// I × H.
    pub gate: Layer,
    /// I × H.
    pub up: Layer,
    /// H × I. Its bias is added before the routing weight.
    pub down: Layer,
    /// The form under which the weight checker knows `gate` and `up`.
    pub stored_as: GateUp,
}

impl Expert {
    /// An expert of layers whose shapes fit each other.
    pub fn new(gate: Layer, up: Layer, down: Layer) -> Result<Self> {
        let expert = Expert { gate, up, down, stored_as: GateUp::Apart };
        expert.validate(expert.gate.weights.cols())?;
        Ok(expert)
    }

    /// I, the width between the projections.
    pub fn inner(&self) -> usize {
        self.gate.weights.rows()
    }

    /// Gate and up as one `gate_up_proj`, if that is how they are stored. It undoes what the reader did.
    #[doc(hidden)]
    pub fn stored_gate_up(&self) -> Result<Option<Layer>> {
        if self.stored_as == GateUp::Apart {
            return Ok(None);
        }
        self.validate(self.gate.weights.cols())?;
        let mut both = Layer::fuse(&[self.gate.clone(), self.up.clone()])?;
        both.name = GateUp::fused_name(&self.gate.name);
        if self.stored_as == GateUp::Interleaved {
            let rows = || (0..self.inner()).flat_map(|row| [row, self.inner() + row]);
            let parts = rows().map(|row| both.weights.slice_rows(row..row + 1)).collect::<Result<Vec<_>>>()?;
            both.weights = QuantizedMatrix::fuse(&parts)?;
            both.bias = both.bias.map(|bias| rows().map(|row| bias[row]).collect());
        }
        Ok(Some(both))
    }

    fn validate(&self, hidden: usize) -> Result<()> {
        let inner = self.inner();
        let roles =
            [("gate", &self.gate, inner, hidden), ("up", &self.up, inner, hidden), ("down", &self.down, hidden, inner)];
        for (role, layer, n, k) in roles {
            layer.validate()?;
            let (name, rows, cols) = (&layer.name, layer.weights.rows(), layer.weights.cols());
            ensure!((rows, cols) == (n, k), "the {role} projection {name} is {rows} x {cols}, not {n} x {k}");
        }
        Ok(())
    }

    /// One rank's share of the inner width. The ranks' outputs sum to the expert's.
    pub fn shard(&self, rank: Rank) -> Result<Expert> {
        let inner = self.down.shard_range(Split::K, rank)?;
        let (gate, up) = (self.gate.slice_rows(inner.clone())?, self.up.slice_rows(inner.clone())?);
        Ok(Expert { gate, up, down: self.down.slice_cols(inner)?, stored_as: self.stored_as })
    }
}

/// A gated MLP that is not quantized and has no biases. It runs with its weights rounded to the model's type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlainExpert {
    /// The module's name in its checkpoint.
    pub name: String,
    /// Gate and up, I × H, then down, H × I. Each is f32, f16 or bf16.
    pub weights: [HostTensor; 3],
}

impl PlainExpert {
    /// What checkpoints call the three.
    #[doc(hidden)]
    pub const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

    /// An expert of gate, up and down weights whose shapes fit each other.
    pub fn new(name: impl Into<String>, weights: [HostTensor; 3]) -> Result<Self> {
        let expert = PlainExpert { name: name.into(), weights };
        expert.validate(expert.weights[0].shape().get(1).copied().unwrap_or(0))?;
        Ok(expert)
    }

    /// I, the width between the projections.
    pub fn inner(&self) -> usize {
        self.weights[0].shape().first().copied().unwrap_or(0)
    }

    fn validate(&self, hidden: usize) -> Result<()> {
        let (name, inner) = (&self.name, self.inner());
        let shapes = [[inner, hidden], [inner, hidden], [hidden, inner]];
        for ((role, weight), [n, k]) in Self::PROJECTIONS.into_iter().zip(&self.weights).zip(shapes) {
            let is_float = matches!(weight.dtype(), DType::F32 | DType::F16 | DType::Bf16);
            let fits = is_float && weight.shape() == [n, k] && !weight.is_empty();
            ensure!(fits, "{name}.{role} is {weight:?}, not {n} x {k} of f32, f16 or bf16");
        }
        Ok(())
    }

    /// As [`Expert::shard`].
    pub fn shard(&self, rank: Rank) -> Result<Self> {
        self.validate(self.weights[2].shape().first().copied().unwrap_or(0))?;
        let (inner, own) = (self.inner(), rank.share(self.inner())?);
        // Each of `runs` runs has as many bytes for each inner column.
        let cut = |weight: &HostTensor, runs: usize, shape: [usize; 2]| {
            let unit = weight.bytes().len() / runs / inner;
            let kept = weight.bytes().chunks(unit * inner).flat_map(|run| &run[own.start * unit..own.end * unit]);
            HostTensor::new(weight.dtype(), &shape, kept.copied().collect())
        };
        let ([gate, up, down], hidden) = (&self.weights, self.weights[2].shape()[0]);
        let [gate, up] = [gate, up].map(|weight| cut(weight, 1, [own.len(), hidden]));
        Self::new(&self.name, [gate?, up?, cut(down, hidden, [hidden, own.len()])?])
    }
}

/// A router with its experts, or with those that one rank holds. Cloning is cheap.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MoeBlock {
    /// The module's name in its checkpoint; empty for a block built in memory.
    pub name: String,
    /// Chooses among the experts of all ranks.
    pub router: Router,
    /// The activation of every expert, the shared one too.
    pub activation: Activation,
    /// The routed experts held here. They have one shape, but each layer has its own scheme.
    pub experts: Vec<Expert>,
    /// For each of the router's experts, its index in `experts`, or -1 if another rank holds it.
    pub expert_map: Vec<i32>,
    /// An expert that every token passes through, with no routing weight.
    pub shared: Option<Expert>,
    /// That expert instead, if it is not quantized.
    pub plain_shared: Option<PlainExpert>,
}

impl MoeBlock {
    /// A block that holds all of the router's experts.
    pub fn new(router: Router, activation: Activation, experts: Vec<Expert>, shared: Option<Expert>) -> Result<Self> {
        let expert_map = (0..experts.len() as i32).collect();
        Self::with_map(router, activation, experts, expert_map, shared)
    }

    /// A block that holds the experts which [`expert_map`](Self#structfield.expert_map) names.
    pub fn with_map(
        router: Router,
        activation: Activation,
        experts: Vec<Expert>,
        expert_map: Vec<i32>,
        shared: Option<Expert>,
    ) -> Result<Self> {
        let block =
            MoeBlock { name: String::new(), router, activation, experts, expert_map, shared, plain_shared: None };
        block.validate()?;
        Ok(block)
    }

    /// H, the width of a token.
    pub fn hidden(&self) -> usize {
        self.router.hidden()
    }

    /// Refuses a block whose fields do not go together.
    pub fn validate(&self) -> Result<()> {
        self.router.validate()?;
        let (total, mapped, held) = (self.router.experts(), self.expert_map.len(), self.experts.len());
        ensure!(mapped == total, "the router has {total} experts, but the block has {mapped}");
        ensure!(held > 0, "a block holds at least one routed expert");
        ensure!(
            self.expert_map.iter().all(|&at| (-1..held as i32).contains(&at)),
            "the expert map points past {held} experts"
        );
        if let Activation::ClampedSwiglu { limit, alpha } = self.activation {
            ensure!(
                limit > 0.0 && alpha.is_finite(),
                "a clamped activation cannot have the limit {limit} and alpha {alpha}"
            );
        }
        ensure!(self.shared.is_none() || self.plain_shared.is_none(), "a block has one shared expert at most");
        self.plain_shared.iter().try_for_each(|expert| expert.validate(self.hidden()))?;
        let inner = self.experts[0].inner();
        ensure!(self.experts.iter().all(|expert| expert.inner() == inner), "the routed experts differ in inner width");
        self.experts.iter().chain(&self.shared).try_for_each(|expert| expert.validate(self.hidden()))
    }

    /// The block with another model type and output type in every layer.
    pub fn with_types(mut self, dtype: DType, out: DType) -> Result<Self> {
        for expert in self.experts.iter_mut().chain(&mut self.shared) {
            for layer in [&mut expert.gate, &mut expert.up, &mut expert.down] {
                (layer.scheme.dtype, layer.scheme.out) = (dtype, out);
            }
        }
        self.validate()?;
        Ok(self)
    }

    /// Only the experts with the router's indices `ids`, in that order, and no shared expert.
    pub fn select_experts(&self, ids: &[usize]) -> Result<Self> {
        self.validate()?;
        let (mut experts, mut expert_map) = (Vec::new(), vec![-1; self.expert_map.len()]);
        for &id in ids {
            let held = self.expert_map.get(id).copied().unwrap_or(-1);
            ensure!(held >= 0 && expert_map[id] < 0, "expert {id} is not in this block, or is selected twice");
            expert_map[id] = experts.len() as i32;
            experts.push(self.experts[held as usize].clone());
        }
        ensure!(!experts.is_empty(), "no expert is selected");
        Ok(MoeBlock {
            name: self.name.clone(),
            router: self.router.clone(),
            experts,
            expert_map,
            shared: None,
            plain_shared: None,
            ..*self
        })
    }

    /// Expert parallelism: one rank's run of experts. Rank 0 has the shared one, so the ranks' outputs sum to the
    /// block's.
    pub fn shard_experts(&self, rank: Rank) -> Result<Self> {
        let share = rank.share(self.router.experts());
        let ids: Vec<usize> = share.map_err(|error| Error::Invalid(format!("among the experts, {error}")))?.collect();
        let mut shard = self.select_experts(&ids)?;
        if rank.index == 0 {
            (shard.shared, shard.plain_shared) = (self.shared.clone(), self.plain_shared.clone());
        }
        Ok(shard)
    }

    /// Tensor parallelism: one rank's share of every expert's inner width. The ranks' outputs sum to the block's.
    pub fn shard_inner(&self, rank: Rank) -> Result<Self> {
        let experts = self.experts.iter().map(|expert| expert.shard(rank)).collect::<Result<_>>()?;
        let shared = self.shared.as_ref().map(|expert| expert.shard(rank)).transpose()?;
        let plain_shared = self.plain_shared.as_ref().map(|expert| expert.shard(rank)).transpose()?;
        Ok(MoeBlock { experts, shared, plain_shared, ..self.clone() })
    }
}

/// The experts and weights of each token, both M × `top_k`, row-major.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    /// Slots for each token.
    pub top_k: usize,
    /// The router's index of each expert, best first. One that is out of range, such as -1, adds nothing.
    pub ids: Vec<i32>,
    /// The factor on each expert's output.
    pub weights: Vec<f32>,
}
