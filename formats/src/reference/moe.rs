//! Routing and MoE blocks in f64.

use super::{dot, linear_f64};
use crate::error::ensure;
use crate::{
    Activation, Expert, Layer, MoeBlock, Norm, PlainExpert, Result, Router, RouterKind, Routing, Score, Scoring,
};

/// The router's logits for a row-major M × H input, as M × E.
pub fn router_logits(router: &Router, x: &[f32]) -> Result<Vec<f64>> {
    router.validate()?;
    ensure!(router.kind != RouterKind::External, "this block has no router of its own");
    let hidden = router.hidden();
    ensure!(x.len().is_multiple_of(hidden), "an input of {} values is not whole rows of H = {hidden}", x.len());
    let (weight, x) = (router.weight.to_f64(), normalized(router.norm.as_ref(), x));
    let scale = f64::from(router.logit_scale);
    let bias = |expert: usize| router.bias.as_ref().map_or(0.0, |bias| f64::from(bias[expert]));
    Ok(x.chunks(hidden)
        .flat_map(|x| weight.chunks(hidden).enumerate().map(move |(e, row)| dot(x, row) * scale + bias(e)))
        .collect())
}

/// The experts and weights that the router gives each row of `x`.
pub fn route(router: &Router, x: &[f32]) -> Result<Routing> {
    let mut routing = Routing { top_k: router.top_k, ids: Vec::new(), weights: Vec::new() };
    let scales = router.expert_scales.as_ref().map(|scales| scales.values.to_f64());
    let scale = |id: usize| f64::from(router.scale) * scales.as_ref().map_or(1.0, |scales| scales[id]);
    for logits in router_logits(router, x)?.chunks(router.experts()) {
        let (ids, weights) = match router.kind.scoring() {
            Some(scoring) => choose(router, scoring, logits),
            None => sparse_mixer(logits, router.jitter.into()),
        };
        routing.weights.extend(ids.iter().zip(weights).map(|(&id, weight)| (weight * scale(id)) as f32));
        routing.ids.extend(ids.into_iter().map(|id| id as i32));
    }
    Ok(routing)
}

fn normalized(norm: Option<&Norm>, x: &[f32]) -> Vec<f64> {
    let mut x: Vec<f64> = x.iter().copied().map(f64::from).collect();
    let Some(norm) = norm else { return x };
    let weight = norm.weight.values.to_f64();
    for row in x.chunks_mut(weight.len()) {
        let size = (dot(row, row) / row.len() as f64 + f64::from(norm.epsilon)).sqrt();
        row.iter_mut().zip(&weight).for_each(|(x, weight)| *x = *x / size * weight);
    }
    x
}

fn choose(router: &Router, scoring: Scoring, logits: &[f64]) -> (Vec<usize>, Vec<f64>) {
    let Scoring { score, groups, kept_groups, group_top, renormalize } = scoring;
    let largest = logits[best(logits, 0..logits.len(), 1)[0]];
    let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    let of_logit = |&logit: &f64| match score {
        Score::Softmax => (logit - largest).exp() / total,
        Score::Sigmoid => sigmoid(logit),
        Score::SqrtSoftplus => (logit.max(0.0) + (-logit.abs()).exp().ln_1p()).sqrt(),
    };
    let scores: Vec<f64> = logits.iter().map(of_logit).collect();
    let bias = |expert: usize| router.choice_bias.as_ref().map_or(0.0, |bias| f64::from(bias[expert]));
    let biased: Vec<f64> = scores.iter().enumerate().map(|(expert, score)| score + bias(expert)).collect();

    let size = logits.len() / groups;
    let rate = |group: &[f64]| best(group, 0..size, group_top).into_iter().map(|at| group[at]).sum();
    let kept = best(&biased.chunks(size).map(rate).collect::<Vec<f64>>(), 0..groups, kept_groups);
    // Every score rises with its logit, which still tells experts apart where the scores have saturated.
    let is_biased = router.choice_bias.is_some() || matches!(router.kind, RouterKind::GroupedSigmoid { .. });
    let merits = if is_biased { &biased } else { logits };
    let ids = best(merits, (0..logits.len()).filter(|expert| kept.contains(&(expert / size))), router.top_k);

    let weights: Vec<f64> = ids.iter().map(|&id| if logits[id].is_finite() { scores[id] } else { f64::NAN }).collect();
    let divisor = if renormalize { weights.iter().sum::<f64>() + 1e-20 } else { 1.0 };
    (ids, weights.into_iter().map(|weight| weight / divisor).collect())
}

fn sparse_mixer(logits: &[f64], jitter: f64) -> (Vec<usize>, Vec<f64>) {
    let ids = best(logits, 0..logits.len(), 2);
    let weight = |nth: usize| {
        let own = logits[ids[nth]];
        let is_far = |logit: f64| (own - logit) / logit.abs().max(own) > 2.0 * jitter;
        let rivals = (0..logits.len()).filter(|&expert| !ids[..nth].contains(&expert) && !is_far(logits[expert]));
        1.0 / rivals.map(|expert| (logits[expert] - own).exp()).sum::<f64>()
    };
    let weights = vec![weight(0), weight(1)];
    (ids, weights)
}

/// Up to `count` of `candidates` with the largest scores, best first; the earlier wins a tie.
fn best(scores: &[f64], candidates: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = candidates.collect();
    // Adding zero makes -0.0 tie with 0.0.
    order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    order.truncate(count);
    order
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The activation of one gate and one up value.
pub fn activate(activation: Activation, gate: f64, up: f64) -> f64 {
    use std::f64::consts::{FRAC_2_PI, SQRT_2};
    let clamp = |x: f64, low: f32, high: f32| if x.is_finite() { x.min(high.into()).max(low.into()) } else { f64::NAN };
    match activation {
        Activation::Relu2 => clamp(gate, 0.0, f32::INFINITY).powi(2) * up,
        Activation::ClampedSilu { limit } => {
            activate(Activation::Silu, clamp(gate, f32::NEG_INFINITY, limit), clamp(up, -limit, limit))
        }
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Gelu => 0.5 * gate * (1.0 + libm::erf(gate / SQRT_2)) * up,
        Activation::GeluTanh => 0.5 * gate * (1.0 + (FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3))).tanh()) * up,
        Activation::ClampedSwiglu { limit, alpha } => {
            let (gate, up) = (clamp(gate, f32::NEG_INFINITY, limit), clamp(up, -limit, limit));
            (up + 1.0) * gate * sigmoid(f64::from(alpha) * gate)
        }
    }
}

/// The block's output for a row-major M × H input and the given routing, as M × H. Experts that the block does not
/// hold add nothing.
///
/// Where a layer quantizes its input, that input is first rounded to the model's type, as it is when it passes between
/// two layers, unless it would overflow. A dynamic scale per tensor covers the rows that one expert gets.
pub fn moe(block: &MoeBlock, x: &[f32], routing: &Routing) -> Result<Vec<f64>> {
    block.validate()?;
    let (hidden, slots) = (block.hidden(), routing.ids.len());
    ensure!(x.len().is_multiple_of(hidden), "an input of {} values is not whole rows of H = {hidden}", x.len());
    let tokens = x.len() / hidden;
    let fits = tokens.checked_mul(routing.top_k) == Some(slots) && routing.weights.len() == slots;
    ensure!(fits, "the routing does not have {} ids and weights for each of {tokens} tokens", routing.top_k);

    let (given, x) = (normalized(None, x), normalized(block.input_norm.as_ref(), x));
    let mut y = match (&block.shared, &block.plain_shared) {
        (Some(shared), _) => mlp(shared, block.activation, &x)?,
        (None, Some(plain)) => plain_mlp(plain, block, &x),
        (None, None) => vec![0.0; x.len()],
    };
    if let Some(gate) = block.shared_gate.as_ref().map(|gate| gate.values.to_f64()) {
        for (y, open) in y.chunks_mut(hidden).zip(given.chunks(hidden).map(|x| sigmoid(dot(x, &gate)))) {
            y.iter_mut().for_each(|y| *y *= open);
        }
    }
    let routed = match &block.latent {
        Some(latent) => project(&latent.from, &routed(block, &project(&latent.to, &x)?, routing)?)?,
        None => routed(block, &x, routing)?,
    };
    Ok(y.into_iter().zip(routed).map(|(shared, routed)| shared + routed).collect())
}

/// The weighted sum of the routed experts, for rows as wide as they take them.
fn routed(block: &MoeBlock, x: &[f64], routing: &Routing) -> Result<Vec<f64>> {
    let (width, mut y) = (block.experts[0].up.weights.cols(), vec![0.0; x.len()]);
    let held = |slot: usize| usize::try_from(routing.ids[slot]).ok().and_then(|id| block.expert_map.get(id).copied());
    let row = |slot: usize| slot / routing.top_k * width..(slot / routing.top_k + 1) * width;
    let factor = |slot: usize, on_input: bool| match on_input == block.weights_input {
        true => f64::from(routing.weights[slot]),
        false => 1.0,
    };
    for (index, expert) in (0..).zip(&block.experts) {
        let own: Vec<usize> = (0..routing.ids.len()).filter(|&slot| held(slot) == Some(index)).collect();
        if own.is_empty() {
            continue;
        }
        let rows: Vec<f64> =
            own.iter().flat_map(|&slot| x[row(slot)].iter().map(move |x| x * factor(slot, true))).collect();
        for (&slot, out) in own.iter().zip(mlp(expert, block.activation, &rows)?.chunks(width)) {
            y[row(slot)].iter_mut().zip(out).for_each(|(y, out)| *y += factor(slot, false) * out);
        }
    }
    Ok(y)
}

/// One expert's output for a row-major M × H input, as M × H.
pub fn expert(expert: &Expert, activation: Activation, x: &[f32]) -> Result<Vec<f64>> {
    mlp(expert, activation, &x.iter().copied().map(f64::from).collect::<Vec<_>>())
}

fn plain_mlp(expert: &PlainExpert, block: &MoeBlock, x: &[f64]) -> Vec<f64> {
    let layer = |which: usize, x: &[f64]| -> Vec<f64> {
        let weight = &expert.weights[which];
        let (k, weight) = (weight.shape()[1], weight.cast(block.experts[0].gate.scheme.dtype).to_f64());
        x.chunks(k).flat_map(|x| weight.chunks(k).map(|row| dot(x, row))).collect()
    };
    let inner = layer(0, x).into_iter().zip(layer(1, x)).map(|(gate, up)| activate(block.activation, gate, up));
    layer(2, &inner.collect::<Vec<_>>())
}

fn mlp(expert: &Expert, activation: Activation, x: &[f64]) -> Result<Vec<f64>> {
    let up = project(&expert.up, x)?;
    let inner: Vec<f64> = match expert.is_gated() {
        true => {
            project(&expert.gate, x)?.into_iter().zip(up).map(|(gate, up)| activate(activation, gate, up)).collect()
        }
        false => up.into_iter().map(|up| activate(activation, up, 1.0)).collect(),
    };
    project(&expert.down, &inner)
}

fn project(layer: &Layer, x: &[f64]) -> Result<Vec<f64>> {
    let dtype = layer.scheme.dtype;
    if !layer.is_quantized() {
        let Layer { scheme, weights, .. } = Layer::unquantized(&layer.weights_as(dtype)?, dtype)?;
        return linear_f64(&Layer { scheme, weights, ..layer.clone() }, x);
    }
    let rounded = |x: f64| Some(f64::from(dtype.round(x as f32))).filter(|rounded| rounded.is_finite());
    let pass = |&x: &f64| if layer.scheme.input.is_some() { rounded(x).unwrap_or(x) } else { x };
    linear_f64(layer, &x.iter().map(pass).collect::<Vec<_>>())
}
