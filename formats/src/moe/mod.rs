//! A mixture-of-experts block on the host, and its cuts for tensor and expert parallelism.
//!
//! `y = Σ weight_e × down_e(activation(gate_e x, up_e x)) + shared(x)`, over the experts that the router chooses.

mod expert;
mod router;

pub use expert::{Activation, Expert, GateUp, PlainExpert};
pub use router::{Router, RouterKind, Score, Scoring};

use crate::error::ensure;
use crate::{DType, Error, HostTensor, Layer, Rank, Result};

/// A vector of a block, such as a norm's weight.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// The tensor's name in its checkpoint, by which the weight checker knows it.
    pub name: String,
    /// In f32, f16 or bf16.
    pub values: HostTensor,
}

impl Parameter {
    /// A vector with its name.
    pub fn new(name: impl Into<String>, values: HostTensor) -> Self {
        Parameter { name: name.into(), values }
    }

    fn validate(&self, role: &str, len: usize) -> Result<()> {
        let Parameter { name, values } = self;
        let is_float = matches!(values.dtype(), DType::F32 | DType::F16 | DType::Bf16);
        let is_vector = values.len() == len && values.shape().contains(&len);
        ensure!(is_float && is_vector, "{role} {name} is {values:?}, not {len} values of f32, f16 or bf16");
        ensure!(values.to_f32().iter().all(|value| value.is_finite()), "{role} {name} has a value that is not finite");
        Ok(())
    }
}

/// An RMSNorm inside a block: `x / sqrt(mean(x²) + epsilon) × weight`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Norm {
    /// H values.
    pub weight: Parameter,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl Norm {
    /// A norm with this weight.
    pub fn new(weight: Parameter, epsilon: f32) -> Self {
        Norm { weight, epsilon }
    }

    fn validate(&self, hidden: usize) -> Result<()> {
        ensure!((0.0..f32::INFINITY).contains(&self.epsilon), "a norm's epsilon cannot be {}", self.epsilon);
        self.weight.validate("the norm's weight", hidden)
    }
}

/// The projections around routed experts that work in a space of L columns. The router and the shared expert take
/// the token itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Latent {
    /// L × H, before the experts.
    pub to: Layer,
    /// H × L, after their weighted sum.
    pub from: Layer,
}

impl Latent {
    /// The two projections.
    pub fn new(to: Layer, from: Layer) -> Self {
        Latent { to, from }
    }

    fn validate(&self, hidden: usize) -> Result<()> {
        let width = self.to.weights.rows();
        for (layer, n, k) in [(&self.to, width, hidden), (&self.from, hidden, width)] {
            layer.validate()?;
            let (name, rows, cols) = (&layer.name, layer.weights.rows(), layer.weights.cols());
            ensure!((rows, cols) == (n, k), "the latent projection {name} is {rows} x {cols}, not {n} x {k}");
        }
        Ok(())
    }

    /// For every rank but the first, so that the ranks' sum has the last bias once.
    fn without_bias(&self) -> Self {
        Latent { to: self.to.clone(), from: Layer { bias: None, ..self.from.clone() } }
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
    /// H values `g`, by which the shared expert's output is multiplied by `sigmoid(g · x)`.
    pub shared_gate: Option<Parameter>,
    /// Whether a routing weight multiplies its expert's input, and not its output.
    pub weights_input: bool,
    /// Normalises the input of everything but the router and the shared expert's gate.
    pub input_norm: Option<Norm>,
    /// Set if the routed experts work in a latent space.
    pub latent: Option<Latent>,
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
        let block = MoeBlock { expert_map, shared, ..Self::unchecked(router, activation, experts) };
        block.validate().map(|()| block)
    }

    /// A block whose routed experts, all of which it holds, work in a latent space.
    pub fn with_latent(router: Router, activation: Activation, experts: Vec<Expert>, latent: Latent) -> Result<Self> {
        let block = MoeBlock { latent: Some(latent), ..Self::unchecked(router, activation, experts) };
        block.validate().map(|()| block)
    }

    /// A block of these alone, which has yet to pass [`MoeBlock::validate`].
    #[doc(hidden)]
    pub fn unchecked(router: Router, activation: Activation, experts: Vec<Expert>) -> Self {
        MoeBlock {
            name: String::new(),
            router,
            activation,
            expert_map: (0..experts.len() as i32).collect(),
            experts,
            shared: None,
            plain_shared: None,
            shared_gate: None,
            weights_input: false,
            input_norm: None,
            latent: None,
        }
    }

    /// Every layer that runs: the experts', the shared one's, and the latent projections.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        let latent = self.latent.iter().flat_map(|latent| [&latent.to, &latent.from]);
        self.experts.iter().chain(&self.shared).flat_map(Expert::layers).chain(latent)
    }

    /// As [`MoeBlock::layers`], with the gates of ungated experts.
    #[doc(hidden)]
    pub fn layers_mut(&mut self) -> impl Iterator<Item = &mut Layer> {
        let latent = self.latent.iter_mut().flat_map(|latent| [&mut latent.to, &mut latent.from]);
        let experts = self.experts.iter_mut().chain(&mut self.shared);
        experts.flat_map(|expert| [&mut expert.gate, &mut expert.up, &mut expert.down]).chain(latent)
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
        self.activation.validate(self.experts.iter().chain(&self.shared).any(|expert| !expert.is_gated()))?;
        ensure!(self.shared.is_none() || self.plain_shared.is_none(), "a block has one shared expert at most");
        self.plain_shared.iter().try_for_each(|expert| expert.validate(self.hidden()))?;
        let inner = self.experts[0].inner();
        ensure!(self.experts.iter().all(|expert| expert.inner() == inner), "the routed experts differ in inner width");
        let has_shared = self.shared.is_some() || self.plain_shared.is_some();
        ensure!(has_shared || self.shared_gate.is_none(), "the block has a shared expert's gate, but no such expert");
        self.shared_gate.iter().try_for_each(|gate| gate.validate("the shared expert's gate", self.hidden()))?;
        self.input_norm.iter().try_for_each(|norm| norm.validate(self.hidden()))?;
        self.latent.iter().try_for_each(|latent| latent.validate(self.hidden()))?;
        let width = self.latent.as_ref().map_or(self.hidden(), |latent| latent.to.weights.rows());
        self.experts.iter().try_for_each(|expert| expert.validate(width))?;
        self.shared.iter().try_for_each(|expert| expert.validate(self.hidden()))
    }

    /// The block with another model type and output type in every layer.
    pub fn with_types(mut self, dtype: DType, out: DType) -> Result<Self> {
        self.layers_mut().for_each(|layer| (layer.scheme.dtype, layer.scheme.out) = (dtype, out));
        self.validate()?;
        Ok(self)
    }

    /// Only the experts with the router's indices `ids`, in that order: no shared expert, and no bias after a
    /// latent space.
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
            shared_gate: None,
            input_norm: self.input_norm.clone(),
            latent: self.latent.as_ref().map(Latent::without_bias),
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
            (shard.shared_gate, shard.latent) = (self.shared_gate.clone(), self.latent.clone());
        }
        Ok(shard)
    }

    /// Tensor parallelism: one rank's share of every expert's inner width. The ranks' outputs sum to the block's.
    pub fn shard_inner(&self, rank: Rank) -> Result<Self> {
        let experts = self.experts.iter().map(|expert| expert.shard(rank)).collect::<Result<_>>()?;
        let shared = self.shared.as_ref().map(|expert| expert.shard(rank)).transpose()?;
        let plain_shared = self.plain_shared.as_ref().map(|expert| expert.shard(rank)).transpose()?;
        let latent = self.latent.as_ref().map(|own| if rank.index == 0 { own.clone() } else { own.without_bias() });
        Ok(MoeBlock { experts, shared, plain_shared, latent, ..self.clone() })
    }
}

/// The experts and weights of each token, both M × `top_k`, row-major.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    /// Slots for each token.
    pub top_k: usize,
    /// The router's index of each expert, best first. One that is out of range, such as -1, adds nothing.
    pub ids: Vec<i32>,
    /// The factor on each expert's output, or on its input where the block says so.
    pub weights: Vec<f32>,
}
