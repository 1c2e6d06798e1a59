//! A router on a device. Its weight is held in the model's type, as several terms where one would round it.

use bittile::lang::MatrixSpec;
use bittile::{Device, Family, Result, Stream, Tensor, Tiling};
use bittile_formats::check::{Entry, Snapshot};
use bittile_formats::{DType, HostTensor, Router, RouterKind};

use super::sorter::Sort;
use crate::call::arena::{aligned, contiguous};
use crate::device::experts::routing_specs;
use crate::device::experts::{ORDER, TILES};
use crate::device::experts::{Rule, SLICE_UNIT, route};
use crate::invalid;
use crate::weights::live::Live;

/// Three 16-bit floats hold the 24 bits of an f32.
const TERMS: i32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RouterPlan {
    pub rule: Rule,
    experts: usize,
    hidden: usize,
    top_k: usize,
    dtype: DType,
    stored_type: DType,
    has_biases: [bool; 2],
}

impl RouterPlan {
    /// `None` if the caller routes.
    pub fn new(router: &Router, dtype: DType) -> Option<Self> {
        let (stored_type, has_biases) = (router.weight.dtype(), [router.bias.is_some(), router.choice_bias.is_some()]);
        let rule = Rule { kind: router.kind, scale: router.scale, terms: if stored_type == dtype { 1 } else { TERMS } };
        let (experts, hidden, top_k) = (router.experts(), router.hidden(), router.top_k);
        let plan = Self { rule, experts, hidden, top_k, dtype, stored_type, has_biases };
        (router.kind != RouterKind::External).then_some(plan)
    }

    pub fn logits(&self) -> MatrixSpec {
        aligned(DType::F32, self.experts)
    }

    /// With few tokens, many blocks share the weight, since fetching it is all that takes time.
    pub fn tiling(&self, tokens: usize, sort: &Sort, batch_invariant: bool) -> Tiling {
        // The partial logits should fit where the experts' outputs will be.
        let room = self.top_k * self.hidden / (2 * self.experts * self.rule.terms as usize);
        let slices = self.hidden.div_ceil(SLICE_UNIT as usize).min(room).clamp(1, 8) as i32;
        let [n, k] = [self.experts, self.hidden].map(|side| side.next_power_of_two() as i32);
        let tiling = match sort.few.as_ref().map(|few| few.height) {
            None if tokens > 256 => {
                Tiling::new(32, n.clamp(16, 128), 64).split(if batch_invariant { slices } else { 1 })
            }
            height => {
                Tiling::new(height.unwrap_or(8), n.clamp(16, 32), k.clamp(64, SLICE_UNIT)).stages(2).split(slices)
            }
        };
        tiling.warps(8).batch_invariant(batch_invariant)
    }

    /// The kernel that routes `x`, and also sorts if the slots are few.
    pub fn family(&self, x: MatrixSpec, sort: &Sort) -> Family {
        let (weight, vectors) = (contiguous(self.dtype, self.hidden), contiguous(DType::F32, self.experts));
        let ([ids, weights], few) = (routing_specs(self.top_k), sort.few.clone().map(|few| (sort.slots, few)));
        let [map, order, tiles] = [sort.map, Some(*ORDER), Some(*TILES)].map(|spec| spec.filter(|_| few.is_some()));
        route::family(x, weight, vectors, self.logits(), ids, weights, map, order, tiles, self.rule, few)
    }

    /// The terms of the weight, and each expert's factor, bias and choice bias.
    fn encode(&self, router: &Router) -> Result<[HostTensor; 2]> {
        let (mut rest, mut factors) = (router.weight.to_f32(), vec![1.0; self.experts]);
        let biases = [&router.bias, &router.choice_bias].map(|bias| bias.clone().unwrap_or(vec![0.0; self.experts]));
        if self.rule.terms > 1 && self.dtype == DType::F16 {
            // A power of two moves each row to the top of f16's narrow range.
            for (row, factor) in rest.chunks_mut(self.hidden).zip(&mut factors) {
                let largest = row.iter().fold(1e-20f32, |largest, value| largest.max(value.abs()));
                *factor = (largest.log2().ceil() - 15.0).exp2();
                row.iter_mut().for_each(|value| *value /= *factor);
            }
        }
        let mut terms = Vec::new();
        for _ in 0..self.rule.terms {
            for value in &mut rest {
                terms.push(self.dtype.round(*value));
                *value -= terms[terms.len() - 1];
            }
        }
        if !terms.iter().chain(biases.iter().flatten()).all(|value| value.is_finite()) {
            return Err(invalid("the router has a weight or a bias that is not finite"));
        }
        let [bias, choice_bias] = biases;
        Ok([
            HostTensor::from_f32(self.dtype, &[terms.len() / self.hidden, self.hidden], &terms)?,
            HostTensor::from_f32(DType::F32, &[3, self.experts], &[factors, bias, choice_bias].concat())?,
        ])
    }
}

#[derive(Debug)]
pub(super) struct DeviceRouter {
    name: String,
    plan: RouterPlan,
    pub weight: Tensor,
    pub vectors: Tensor,
}

impl DeviceRouter {
    pub fn new(device: &Device, plan: RouterPlan, router: &Router) -> Result<Self> {
        let [weight, vectors] = plan.encode(router)?.map(|host| Tensor::from_host(device, &host));
        Ok(Self { name: router.name.clone(), plan, weight: weight?, vectors: vectors? })
    }

    /// What [`write`](Self::write) takes, unless `router` cannot replace this one.
    pub fn accept(&self, router: &Router) -> Result<[HostTensor; 2]> {
        router.validate()?;
        if RouterPlan::new(router, self.plan.dtype) != Some(self.plan) {
            return Err(invalid("cannot reload in place: the new router differs in its rule, shape, type or biases"));
        }
        self.plan.encode(router)
    }

    pub fn write(&self, stream: &Stream, [weight, vectors]: &[HostTensor; 2]) -> Result<()> {
        self.weight.upload(stream, weight.bytes())?;
        self.vectors.upload(stream, vectors.bytes())
    }

    fn read_router(&self, stream: &Stream) -> Result<Router> {
        let RouterPlan { rule, experts, hidden, top_k, stored_type, has_biases, .. } = self.plan;
        let (terms, vectors) = (self.weight.to_f32(stream)?, self.vectors.to_f32(stream)?);
        let value = |at: usize| {
            let sum = terms[at..].iter().step_by(experts * hidden).map(|&term| f64::from(term)).sum::<f64>();
            // A sum would lose the sign of a zero.
            (if sum == 0.0 { terms[at] } else { sum as f32 }) * vectors[at / hidden]
        };
        let values: Vec<f32> = (0..experts * hidden).map(value).collect();
        let mut router = Router::new(HostTensor::from_f32(stored_type, &[experts, hidden], &values)?, rule.kind, top_k);
        [router.bias, router.choice_bias] =
            [0, 1].map(|which| has_biases[which].then(|| vectors[(1 + which) * experts..][..experts].to_vec()));
        router.scale = rule.scale;
        Ok(router)
    }

    fn entries(&self, weight: HostTensor, biases: [Option<Vec<f32>>; 2]) -> Result<Snapshot> {
        let mut entries = Snapshot::default();
        entries.insert(format!("{}.weight", self.name), Entry::Plain(weight));
        for (suffix, bias) in BIASES.into_iter().zip(biases).filter_map(|(suffix, bias)| Some((suffix, bias?))) {
            let bias = HostTensor::from_f32(DType::F32, &[bias.len()], &bias)?;
            entries.insert(format!("{}.{suffix}", self.name), Entry::Plain(bias));
        }
        Ok(entries)
    }
}

/// What checkpoints call the bias and the choice bias.
const BIASES: [&str; 2] = ["bias", "e_score_correction_bias"];

impl Live for &DeviceRouter {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn outline(&self) -> Result<Snapshot> {
        self.entries(HostTensor::from_i32(&[0], &[])?, self.plan.has_biases.map(|has| has.then(Vec::new)))
    }

    fn read(&self, stream: &Stream, _with_weights: bool) -> Result<Snapshot> {
        let router = self.read_router(stream)?;
        self.entries(router.weight, [router.bias, router.choice_bias])
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        let (mut router, mut rng) = (self.read_router(stream)?, fastrand::Rng::with_seed(seed));
        let mut noise = |len: usize| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>();
        if chosen("weight") {
            let old = &router.weight;
            router.weight = HostTensor::from_f32(old.dtype(), old.shape(), &noise(old.len()))?;
        }
        for (suffix, bias) in BIASES.into_iter().zip([&mut router.bias, &mut router.choice_bias]) {
            bias.iter_mut().filter(|_| chosen(suffix)).for_each(|bias| *bias = noise(bias.len()));
        }
        self.write(stream, &self.plan.encode(&router)?)
    }
}
