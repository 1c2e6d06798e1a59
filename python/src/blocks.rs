//! MoE blocks on the host.

use bittile_formats::{
    self as formats, Activation, Expert, Latent, Norm, Parameter, Rank, Router, RouterKind, Scheme, Score, Scoring,
};
use pyo3::prelude::*;

use crate::tensors::{Host, TorchType};
use crate::weights::{Checkpoint, Layer, types};
use crate::{Result, refusal};

/// The gate, up and down projections. An ungated expert has no gate.
#[derive(FromPyObject)]
pub struct Projections(Option<Layer>, Layer, Layer);

impl Projections {
    pub fn expert(self) -> Result<Expert> {
        Ok(match self {
            Self(Some(gate), up, down) => Expert::new(gate.0, up.0, down.0),
            Self(None, up, down) => Expert::ungated(up.0, down.0),
        }?)
    }
}

#[pyclass(frozen, module = "bittile")]
pub struct MoeBlock(pub formats::MoeBlock);

#[pymethods]
impl MoeBlock {
    #[new]
    #[pyo3(signature = (
        experts, top_k, *, router=None, rule="softmax_topk", renormalize=true, router_bias=None, choice_bias=None,
        groups=1, kept_groups=1, routing_scale=1.0, activation="silu", limit=None, alpha=None, shared=None,
        expert_map=None, name=String::new(), group_top=2, jitter=0.01, logit_scale=1.0, expert_scales=None,
        router_norm=None, input_norm=None, epsilon=1e-6, shared_gate=None, weights_input=false, latent=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python's keyword arguments")]
    fn new(
        experts: Vec<Projections>,
        top_k: usize,
        router: Option<Host>,
        rule: &str,
        renormalize: bool,
        router_bias: Option<Host>,
        choice_bias: Option<Host>,
        groups: usize,
        kept_groups: usize,
        routing_scale: f32,
        activation: &str,
        limit: Option<f32>,
        alpha: Option<f32>,
        shared: Option<Projections>,
        expert_map: Option<Vec<i32>>,
        name: String,
        group_top: usize,
        jitter: f32,
        logit_scale: f32,
        expert_scales: Option<Host>,
        router_norm: Option<Host>,
        input_norm: Option<Host>,
        epsilon: f32,
        shared_gate: Option<Host>,
        weights_input: bool,
        latent: Option<(Layer, Layer)>,
    ) -> Result<Self> {
        let (is_grouped, is_biased) = ((groups, kept_groups) != (1, 1), choice_bias.is_some());
        let scored = |score| {
            let mut scoring = Scoring::new(score, renormalize);
            (scoring.groups, scoring.kept_groups, scoring.group_top) = (groups, kept_groups, group_top);
            RouterKind::Scored(scoring)
        };
        let kind = match rule {
            "sigmoid" if group_top == 2 => RouterKind::GroupedSigmoid { groups, kept_groups, renormalize },
            "sigmoid" => scored(Score::Sigmoid),
            "sqrt_softplus" => scored(Score::SqrtSoftplus),
            "softmax_topk" if is_grouped || is_biased => scored(Score::Softmax),
            "softmax_topk" => RouterKind::SoftmaxThenTopK { renormalize },
            "topk_softmax" | "sparse_mixer" if is_grouped => {
                return Err(refusal(format!("{rule} has no groups of experts")));
            }
            "topk_softmax" => RouterKind::TopKThenSoftmax,
            "sparse_mixer" => RouterKind::SparseMixer,
            _ => {
                let rules = "softmax_topk, topk_softmax, sigmoid, sqrt_softplus or sparse_mixer";
                return Err(refusal(format!("unknown rule {rule:?}; use {rules}")));
            }
        };
        let activation = activation_named(activation, limit, alpha)?;
        let experts = experts.into_iter().map(Projections::expert).collect::<Result<Vec<_>>>()?;
        let first = experts.first().ok_or_else(|| refusal("a block needs at least one expert"))?;
        let latent = latent.map(|(to, from)| Latent::new(to.0, from.0));
        let hidden = latent.as_ref().map_or(&first.gate, |latent| &latent.to).weights.cols();
        let expert_map = expert_map.unwrap_or_else(|| (0..experts.len() as i32).collect());
        let mut router = match router {
            Some(Host(weight)) => Router::new(weight, kind, top_k),
            None if routing_scale != 1.0 || expert_scales.is_some() => {
                return Err(refusal("without a router, weights are used as they are given"));
            }
            None => Router::external(expert_map.len(), hidden, top_k)?,
        };
        let values = |bias: Option<Host>| bias.map(|bias| bias.0.to_f32());
        (router.bias, router.choice_bias, router.scale) = (values(router_bias), values(choice_bias), routing_scale);
        let stem = if name.is_empty() { String::new() } else { format!("{name}.") };
        let vector =
            |values: Option<Host>, part: &str| values.map(|own| Parameter::new(format!("{stem}{part}"), own.0));
        let norm = |weight, part: &str| vector(weight, part).map(|weight| Norm::new(weight, epsilon));
        (router.expert_scales, router.norm) =
            (vector(expert_scales, "gate.per_expert_scale"), norm(router_norm, "gate.scale"));
        (router.jitter, router.logit_scale) = (jitter, logit_scale);

        let mut block = formats::MoeBlock::unchecked(router, activation, experts);
        (block.name, block.expert_map, block.latent, block.weights_input) = (name, expert_map, latent, weights_input);
        block.shared = shared.map(Projections::expert).transpose()?;
        block.shared_gate = vector(shared_gate, "shared_expert_gate.weight");
        block.input_norm = norm(input_norm, "norm.weight");
        block.validate()?;
        name_parts(&mut block, &stem);
        Ok(Self(block))
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn hidden_size(&self) -> usize {
        self.0.hidden()
    }

    #[getter]
    fn num_experts(&self) -> usize {
        self.0.expert_map.len()
    }

    #[getter]
    fn top_k(&self) -> usize {
        self.0.router.top_k
    }

    #[getter]
    fn expert_map(&self) -> Vec<i32> {
        self.0.expert_map.clone()
    }

    #[getter]
    fn dtype(&self) -> TorchType {
        TorchType(self.scheme().dtype)
    }

    #[getter]
    fn out_dtype(&self) -> TorchType {
        TorchType(self.scheme().out)
    }

    #[pyo3(signature = (dtype=None, out_dtype=None))]
    fn with_types(&self, dtype: Option<TorchType>, out_dtype: Option<TorchType>) -> Result<Self> {
        let (dtype, out) = types(self.scheme(), dtype, out_dtype);
        Ok(Self(self.0.clone().with_types(dtype, out)?))
    }

    fn shard(&self, split: &str, rank: usize, world_size: usize) -> Result<Self> {
        let rank = Rank { index: rank, count: world_size };
        match split {
            "expert" => Ok(Self(self.0.shard_experts(rank)?)),
            "inner" => Ok(Self(self.0.shard_inner(rank)?)),
            _ => Err(refusal(format!("the split must be \"expert\" or \"inner\", not {split:?}"))),
        }
    }

    fn __repr__(&self) -> String {
        let (held, all, name) = (self.0.experts.len(), self.num_experts(), &self.0.name);
        format!("MoeBlock({name:?}, {held} of {all} experts, top {}, {})", self.top_k(), self.scheme())
    }
}

impl MoeBlock {
    fn scheme(&self) -> Scheme {
        self.0.experts[0].down.scheme
    }
}

/// The routed experts of a block, without the steps that a model takes around them.
#[pyfunction]
pub fn routed_experts(checkpoint: &Checkpoint, name: &str, description: &str) -> Result<MoeBlock> {
    let whole = checkpoint.0.read_moe(name, Some(&description.parse()?), false)?;
    let router = Router::external(whole.experts.len(), whole.experts[0].down.weights.rows(), whole.router.top_k)?;
    let mut block = formats::MoeBlock::unchecked(router, whole.activation, whole.experts);
    block.name = whole.name;
    block.validate()?;
    Ok(MoeBlock(block))
}

/// Gives the router and each unnamed layer the name that transformers would, for the weight checker.
fn name_parts(block: &mut formats::MoeBlock, stem: &str) {
    let name_layers = |expert: &mut Expert, module: &str| {
        for (layer, role) in [(&mut expert.gate, "gate"), (&mut expert.up, "up"), (&mut expert.down, "down")] {
            if layer.name.is_empty() {
                layer.name = format!("{stem}{module}.{role}_proj");
            }
        }
    };
    for (id, held) in block.expert_map.iter().enumerate().filter(|(_, held)| **held >= 0) {
        name_layers(&mut block.experts[*held as usize], &format!("experts.{id}"));
    }
    block.shared.iter_mut().for_each(|expert| name_layers(expert, "shared_experts"));
    let latent = block.latent.iter_mut().flat_map(|latent| [(&mut latent.to, "fc1"), (&mut latent.from, "fc2")]);
    for (layer, role) in latent.filter(|(layer, _)| layer.name.is_empty()) {
        layer.name = format!("{stem}{role}_latent_proj");
    }
    block.router.name = format!("{stem}gate");
}

pub fn activation_named(name: &str, limit: Option<f32>, alpha: Option<f32>) -> Result<Activation> {
    Ok(match name {
        "clamped_swiglu" => Activation::ClampedSwiglu { limit: limit.unwrap_or(7.0), alpha: alpha.unwrap_or(1.702) },
        "clamped_silu" if alpha.is_none() => Activation::ClampedSilu { limit: limit.unwrap_or(10.0) },
        _ if limit.or(alpha).is_some() => {
            return Err(refusal("only clamped_swiglu has a limit and an alpha, and clamped_silu a limit"));
        }
        "relu2" => Activation::Relu2,
        "silu" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_tanh" => Activation::GeluTanh,
        other => {
            return Err(refusal(format!(
                "unknown activation {other:?}; use silu, gelu, gelu_tanh, relu2, clamped_silu or clamped_swiglu"
            )));
        }
    })
}
