//! Routing and MoE blocks in f64.

use super::{dot, linear_f64};
use crate::error::ensure;
use crate::{Activation, Expert, MoeBlock, PlainExpert, Result, Router, RouterKind, Routing};

/// The router's logits for a row-major M × H input, as M × E.
pub fn router_logits(router: &Router, x: &[f32]) -> Result<Vec<f64>> {
    router.validate()?;
    ensure!(router.kind != RouterKind::External, "this block has no router of its own");
    let hidden = router.hidden();
    ensure!(x.len().is_multiple_of(hidden), "an input of {} values is not whole rows of H = {hidden}", x.len());
    let (weight, x): (_, Vec<f64>) = (router.weight.to_f64(), x.iter().copied().map(f64::from).collect());
    let bias = |expert: usize| router.bias.as_ref().map_or(0.0, |bias| f64::from(bias[expert]));
    Ok(x.chunks(hidden)
        .flat_map(|x| weight.chunks(hidden).enumerate().map(move |(e, row)| dot(x, row) + bias(e)))
        .collect())
}

/// The experts and weights that the router gives each row of `x`.
pub fn route(router: &Router, x: &[f32]) -> Result<Routing> {
    let mut routing = Routing { top_k: router.top_k, ids: Vec::new(), weights: Vec::new() };
    for logits in router_logits(router, x)?.chunks(router.experts()) {
        let (ids, weights) = choose(router, logits);
        routing.ids.extend(ids.into_iter().map(|id| id as i32));
        routing.weights.extend(weights.into_iter().map(|weight| (weight * f64::from(router.scale)) as f32));
    }
    Ok(routing)
}

fn choose(router: &Router, logits: &[f64]) -> (Vec<usize>, Vec<f64>) {
    let (ids, scores, divisor): (_, Vec<f64>, _) = match router.kind {
        RouterKind::SoftmaxThenTopK { .. } | RouterKind::TopKThenSoftmax | RouterKind::External => {
            let ids = best(logits, 0..logits.len(), router.top_k);
            let scores: Vec<f64> = logits.iter().map(|logit| (logit - logits[ids[0]]).exp()).collect();
            let over_all = router.kind == RouterKind::SoftmaxThenTopK { renormalize: false };
            let divisor = if over_all { scores.iter().sum() } else { ids.iter().map(|&id| scores[id]).sum() };
            (ids, scores, divisor)
        }
        RouterKind::GroupedSigmoid { groups, kept_groups, renormalize } => {
            let scores: Vec<f64> = logits.iter().map(|&logit| sigmoid(logit)).collect();
            let bias = |expert: usize| router.choice_bias.as_ref().map_or(0.0, |bias| f64::from(bias[expert]));
            let biased: Vec<f64> = scores.iter().enumerate().map(|(expert, score)| score + bias(expert)).collect();
            let size = logits.len() / groups;
            let rate = |group: &[f64]| best(group, 0..size, 2).into_iter().map(|at| group[at]).sum();
            let kept = best(&biased.chunks(size).map(rate).collect::<Vec<f64>>(), 0..groups, kept_groups);
            let ids = best(&biased, (0..logits.len()).filter(|expert| kept.contains(&(expert / size))), router.top_k);
            let scores: Vec<f64> = scores
                .iter()
                .zip(logits)
                .map(|(&score, logit)| if logit.is_finite() { score } else { f64::NAN })
                .collect();
            let divisor = if renormalize { ids.iter().map(|&id| scores[id]).sum::<f64>() + 1e-20 } else { 1.0 };
            (ids, scores, divisor)
        }
    };
    let weights = ids.iter().map(|&id| scores[id] / divisor).collect();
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
    match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Gelu => 0.5 * gate * (1.0 + libm::erf(gate / SQRT_2)) * up,
        Activation::GeluTanh => 0.5 * gate * (1.0 + (FRAC_2_PI.sqrt() * (gate + 0.044715 * gate.powi(3))).tanh()) * up,
        Activation::ClampedSwiglu { limit, alpha } => {
            let clamp =
                |x: f64, low: f32, high: f32| if x.is_finite() { x.min(high.into()).max(low.into()) } else { f64::NAN };
            let (gate, up) = (clamp(gate, f32::NEG_INFINITY, limit), clamp(up, -limit, limit));
            (up + 1.0) * gate * sigmoid(f64::from(alpha) * gate)
        }
    }
}

/// The block's output for a row-major M × H input and the given routing, as M × H. Experts that the block does not
/// hold add nothing.
///
/// Where the down projection quantizes its input, that input is first rounded to the model's type, as it is when it
/// passes between two layers, unless it would overflow. A dynamic scale per tensor covers the rows that one expert gets.
pub fn moe(block: &MoeBlock, x: &[f32], routing: &Routing) -> Result<Vec<f64>> {
    block.validate()?;
    let (hidden, slots) = (block.hidden(), routing.ids.len());
    ensure!(x.len().is_multiple_of(hidden), "an input of {} values is not whole rows of H = {hidden}", x.len());
    let tokens = x.len() / hidden;
    let fits = tokens.checked_mul(routing.top_k) == Some(slots) && routing.weights.len() == slots;
    ensure!(fits, "the routing does not have {} ids and weights for each of {tokens} tokens", routing.top_k);

    let x: Vec<f64> = x.iter().copied().map(f64::from).collect();
    let mut y = match (&block.shared, &block.plain_shared) {
        (Some(shared), _) => mlp(shared, block.activation, &x)?,
        (None, Some(plain)) => plain_mlp(plain, block, &x),
        (None, None) => vec![0.0; x.len()],
    };
    let held = |slot: usize| usize::try_from(routing.ids[slot]).ok().and_then(|id| block.expert_map.get(id).copied());
    for (index, expert) in (0..).zip(&block.experts) {
        let own: Vec<usize> = (0..slots).filter(|&slot| held(slot) == Some(index)).collect();
        if own.is_empty() {
            continue;
        }
        let row = |slot: usize| slot / routing.top_k * hidden..(slot / routing.top_k + 1) * hidden;
        let rows: Vec<f64> = own.iter().flat_map(|&slot| &x[row(slot)]).copied().collect();
        for (&slot, out) in own.iter().zip(mlp(expert, block.activation, &rows)?.chunks(hidden)) {
            y[row(slot)].iter_mut().zip(out).for_each(|(y, out)| *y += f64::from(routing.weights[slot]) * out);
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
    let (gate, up, scheme) = (linear_f64(&expert.gate, x)?, linear_f64(&expert.up, x)?, expert.down.scheme);
    let rounded = |h: f64| Some(f64::from(scheme.dtype.round(h as f32))).filter(|rounded| rounded.is_finite());
    let pass = |h: f64| if scheme.input.is_some() { rounded(h).unwrap_or(h) } else { h };
    let inner: Vec<f64> = gate.into_iter().zip(up).map(|(gate, up)| pass(activate(activation, gate, up))).collect();
    linear_f64(&expert.down, &inner)
}
