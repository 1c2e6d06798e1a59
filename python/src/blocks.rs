//! MoE blocks on the host.

use bittile_formats::{self as formats, Activation, Expert, Rank, Router, RouterKind, Scheme};
use pyo3::prelude::*;

use crate::tensors::{Host, TorchType};
use crate::weights::{Layer, types};
use crate::{Result, refusal};

/// The gate, up and down projections.
#[derive(FromPyObject)]
pub struct Projections(Layer, Layer, Layer);

impl Projections {
    pub fn expert(self) -> Result<Expert> {
        Ok(Expert::new(self.0.0, self.1.0, self.2.0)?)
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
        expert_map=None, name=String::new(),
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
    ) -> Result<Self> {
        let kind = match rule {
            "sigmoid" => RouterKind::GroupedSigmoid { groups, kept_groups, renormalize },
            _ if (groups, kept_groups) != (1, 1) => return Err(refusal("only the sigmoid rule has groups of experts")),
            "softmax_topk" => RouterKind::SoftmaxThenTopK { renormalize },
            "topk_softmax" => RouterKind::TopKThenSoftmax,
            _ => return Err(refusal(format!("unknown rule {rule:?}; use softmax_topk, topk_softmax or sigmoid"))),
        };
        let activation = activation_named(activation, limit, alpha)?;
        let experts = experts.into_iter().map(Projections::expert).collect::<Result<Vec<_>>>()?;
        let hidden = experts.first().ok_or_else(|| refusal("a block needs at least one expert"))?.gate.weights.cols();
        let expert_map = expert_map.unwrap_or_else(|| (0..experts.len() as i32).collect());
        let mut router = match router {
            Some(Host(weight)) => Router::new(weight, kind, top_k),
            None if routing_scale != 1.0 => {
                return Err(refusal("without a router, weights are used as they are given"));
            }
            None => Router::external(expert_map.len(), hidden, top_k)?,
        };
        let values = |bias: Option<Host>| bias.map(|bias| bias.0.to_f32());
        (router.bias, router.choice_bias, router.scale) = (values(router_bias), values(choice_bias), routing_scale);
        let shared = shared.map(Projections::expert).transpose()?;
        let mut block = formats::MoeBlock::with_map(router, activation, experts, expert_map, shared)?;
        block.name = name;
        name_parts(&mut block);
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

/// Gives the router and each unnamed layer the name that transformers would, for the weight checker.
fn name_parts(block: &mut formats::MoeBlock) {
    let stem = if block.name.is_empty() { String::new() } else { format!("{}.", block.name) };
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
    block.router.name = format!("{stem}gate");
}

pub fn activation_named(name: &str, limit: Option<f32>, alpha: Option<f32>) -> Result<Activation> {
    Ok(match name {
        "clamped_swiglu" => Activation::ClampedSwiglu { limit: limit.unwrap_or(7.0), alpha: alpha.unwrap_or(1.702) },
        _ if limit.or(alpha).is_some() => return Err(refusal("only clamped_swiglu has a limit and an alpha")),
        "silu" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_tanh" => Activation::GeluTanh,
        other => {
            return Err(refusal(format!("unknown activation {other:?}; use silu, gelu, gelu_tanh or clamped_swiglu")));
        }
    })
}
