//! Everything of a layer or a block but its values and names. Saved states hold these types as JSON, so a field may be
//! added with a default, and none may change.

use bittile::Result;
use bittile_formats::{
    Activation, DType, Expert, FusedLayer, GateUp, HostTensor, Latent, Layer, MoeBlock, Norm, Parameter, PlainExpert,
    QuantizedMatrix, Residual, RmsNorm, Router, RouterKind, Scheme,
};
use serde::{Deserialize, Serialize};

use super::Host;
use crate::invalid;
use crate::moe::MAX_EXPERTS;

/// The most elements of a tensor that is not quantized, so that a damaged outline cannot exhaust the host's memory.
const MAX_PLAIN: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(super) enum Outline {
    Linear(LayerOutline),
    Fused { layers: Vec<LayerOutline>, activation: Option<Activation>, norm: bool, residual: Residual },
    Grouped { layer: LayerOutline, experts: usize },
    Moe(Box<BlockOutline>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LayerOutline {
    scheme: Scheme,
    shape: [usize; 2],
    bias: bool,
    pub quantized: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BlockOutline {
    router: RouterOutline,
    activation: Activation,
    /// Runs of equal experts, each with its length.
    pub experts: Vec<(ExpertOutline, usize)>,
    /// The map that kernels are planned for, unless the block holds every expert in order. Its memory has the one in force.
    pub expert_map: Option<Vec<i32>>,
    pub shared: Option<ExpertOutline>,
    /// The inner width of a shared expert that is not quantized.
    plain_shared: Option<usize>,
    shared_gate: Option<Plain>,
    weights_input: bool,
    input_norm: Option<(Plain, f32)>,
    latent: Option<[LayerOutline; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ExpertOutline {
    /// Gate, up and down.
    pub layers: [LayerOutline; 3],
    pub stored_as: GateUp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RouterOutline {
    kind: RouterKind,
    top_k: usize,
    weight: Plain,
    bias: bool,
    choice_bias: bool,
    scale: f32,
    logit_scale: f32,
    jitter: f32,
    expert_scales: Option<Plain>,
    norm: Option<(Plain, f32)>,
}

/// The type and the shape of a tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Plain(DType, Vec<usize>);

impl Outline {
    /// Of weights that have been validated.
    pub fn of(host: &Host) -> Self {
        match host {
            Host::Linear(layer) => Self::Linear(LayerOutline::of(layer)),
            Host::Fused(fused) => Self::Fused {
                layers: fused.layers().map(LayerOutline::of).collect(),
                activation: fused.gating.as_ref().map(|gating| finite(gating.activation)),
                norm: fused.norm.is_some(),
                residual: fused.residual,
            },
            Host::Grouped(layers) => Self::Grouped { layer: LayerOutline::of(&layers[0]), experts: layers.len() },
            Host::Moe(block) => Self::Moe(Box::new(BlockOutline::of(block))),
        }
    }

    /// Weights of this outline, with no particular values.
    pub fn placeholders(&self) -> Result<Host> {
        Ok(match self {
            Self::Linear(layer) => Host::Linear(layer.placeholder()?),
            Self::Fused { layers, activation, norm, residual } => {
                let mut fused = match (&layers[..], *activation) {
                    ([layer], None) => FusedLayer::new(layer.placeholder()?)?,
                    ([gate, up] | [gate, up, _], Some(activation)) => {
                        FusedLayer::gated(gate.placeholder()?, up.placeholder()?, activation)?
                    }
                    _ => return Err(invalid("the packing is damaged: its projections make no fused layer")),
                };
                fused.down = layers.get(2).map(LayerOutline::placeholder).transpose()?;
                fused.norm = norm.then(|| RmsNorm::new(vec![1.0; layers[0].shape[1]], 0.0));
                Host::Fused(fused.with_residual(*residual)?)
            }
            Self::Grouped { layer, experts } => Host::Grouped(vec![layer.placeholder()?; within_limit(*experts)?]),
            Self::Moe(block) => Host::Moe(block.placeholder()?),
        })
    }
}

impl LayerOutline {
    fn of(layer: &Layer) -> Self {
        let shape = [layer.weights.rows(), layer.weights.cols()];
        Self { scheme: layer.scheme, shape, bias: layer.bias.is_some(), quantized: layer.is_quantized() }
    }

    fn placeholder(&self) -> Result<Layer> {
        let Self { scheme, shape: [n, k], bias, quantized } = *self;
        let mut layer = match quantized {
            true => Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k)?)?,
            false => Layer::unquantized(&Plain(scheme.weights.scale_type, vec![n, k]).zeros()?, scheme.dtype)?,
        };
        (layer.scheme, layer.bias) = (scheme, bias.then(|| vec![0.0; n]));
        Ok(layer)
    }
}

impl BlockOutline {
    fn of(block: &MoeBlock) -> Self {
        let (router, vector) = (&block.router, |vector: &Parameter| Plain::of(&vector.values));
        let norm = |norm: &Norm| (vector(&norm.weight), norm.epsilon);
        let experts: Vec<ExpertOutline> = block.experts.iter().map(ExpertOutline::of).collect();
        let is_in_order = block.expert_map.iter().copied().eq(0..experts.len() as i32);
        Self {
            router: RouterOutline {
                kind: router.kind,
                top_k: router.top_k,
                weight: Plain::of(&router.weight),
                bias: router.bias.is_some(),
                choice_bias: router.choice_bias.is_some(),
                scale: router.scale,
                logit_scale: router.logit_scale,
                jitter: router.jitter,
                expert_scales: router.expert_scales.as_ref().map(vector),
                norm: router.norm.as_ref().map(norm),
            },
            activation: finite(block.activation),
            experts: experts.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())).collect(),
            expert_map: (!is_in_order).then(|| block.expert_map.clone()),
            shared: block.shared.as_ref().map(ExpertOutline::of),
            plain_shared: block.plain_shared.as_ref().map(PlainExpert::inner),
            shared_gate: block.shared_gate.as_ref().map(vector),
            weights_input: block.weights_input,
            input_norm: block.input_norm.as_ref().map(norm),
            latent: block.latent.as_ref().map(|latent| [&latent.to, &latent.from].map(LayerOutline::of)),
        }
    }

    fn placeholder(&self) -> Result<MoeBlock> {
        let vector = |own: &Option<Plain>| own.as_ref().map(Plain::parameter).transpose();
        let norm = |own: &Option<(Plain, f32)>| {
            own.as_ref().map(|(weight, epsilon)| weight.parameter().map(|own| Norm::new(own, *epsilon))).transpose()
        };
        let own = &self.router;
        let mut router = Router::new(own.weight.zeros()?, own.kind, own.top_k);
        let (count, hidden) = (within_limit(router.experts())?, router.hidden());
        [router.bias, router.choice_bias] = [own.bias, own.choice_bias].map(|has| has.then(|| vec![0.0; count]));
        (router.scale, router.logit_scale, router.jitter) = (own.scale, own.logit_scale, own.jitter);
        (router.expert_scales, router.norm) = (vector(&own.expert_scales)?, norm(&own.norm)?);

        let mut experts = Vec::new();
        for (expert, count) in &self.experts {
            experts.resize(within_limit(experts.len().saturating_add(*count))?, expert.placeholder()?);
        }
        let mut block = MoeBlock::unchecked(router, self.activation, experts);
        if let Some(map) = &self.expert_map {
            block.expert_map.clone_from(map);
        }
        block.shared = self.shared.as_ref().map(ExpertOutline::placeholder).transpose()?;
        if let Some(inner) = self.plain_shared {
            let [wide, narrow] = [[inner, hidden], [hidden, inner]].map(|shape| Plain(DType::F16, shape.into()));
            block.plain_shared = Some(PlainExpert::new("", [wide.zeros()?, wide.zeros()?, narrow.zeros()?])?);
        }
        if let Some([to, from]) = &self.latent {
            block.latent = Some(Latent::new(to.placeholder()?, from.placeholder()?));
        }
        (block.shared_gate, block.input_norm) = (vector(&self.shared_gate)?, norm(&self.input_norm)?);
        block.weights_input = self.weights_input;
        Ok(block)
    }
}

impl ExpertOutline {
    fn of(expert: &Expert) -> Self {
        Self { layers: [&expert.gate, &expert.up, &expert.down].map(LayerOutline::of), stored_as: expert.stored_as }
    }

    fn placeholder(&self) -> Result<Expert> {
        let [gate, up, down] = self.layers.each_ref().map(LayerOutline::placeholder);
        let mut expert = Expert::new(gate?, up?, down?)?;
        expert.stored_as = self.stored_as;
        Ok(expert)
    }
}

impl Plain {
    fn of(tensor: &HostTensor) -> Self {
        Self(tensor.dtype(), tensor.shape().to_vec())
    }

    fn zeros(&self) -> Result<HostTensor> {
        let len = self.1.iter().fold(1usize, |len, &extent| len.saturating_mul(extent));
        if len > MAX_PLAIN {
            return Err(invalid(format!("a tensor of {:?} is past the limit of {MAX_PLAIN} elements", self.1)));
        }
        Ok(HostTensor::new(self.0, &self.1, vec![0; self.0.bytes_for(len)])?)
    }

    fn parameter(&self) -> Result<Parameter> {
        Ok(Parameter::new("", self.zeros()?))
    }
}

fn within_limit(experts: usize) -> Result<usize> {
    if experts <= MAX_EXPERTS { Ok(experts) } else { Err(invalid(format!("{experts} experts are past the limit"))) }
}

/// JSON has no infinity.
fn finite(mut activation: Activation) -> Activation {
    if let Activation::ClampedSwiglu { limit, .. } | Activation::ClampedSilu { limit } = &mut activation {
        *limit = limit.min(f32::MAX);
    }
    activation
}
