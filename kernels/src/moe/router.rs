//! A router on a device. Its weight is held in the model's type, as several terms where one would round it.

use bittile::lang::MatrixSpec;
use bittile::{Device, Family, Result, Stream, Tensor, Tiling};
use bittile_formats::check::Snapshot;
use bittile_formats::{DType, HostTensor, Norm, Parameter, Router, RouterKind};

use super::plain::{PlainPlan, entry, split_name};
use super::projection::noise;
use super::sorter::Sort;
use super::tokens::PreparationSpecs;
use crate::call::arena::{aligned, contiguous};
use crate::device::experts::{CHOOSING_WARPS, Extras, ORDER, Rule, SLICE_UNIT, TILES, route, routing_specs};
use crate::invalid;
use crate::weights::Mover;
use crate::weights::live::Live;

/// The columns that a block takes in one step, where a few tokens give every step or two a block of their own.
const LONG_STEP: usize = 512;
/// The most partial logits that the last block then adds up.
const MOST_PARTS: usize = 24;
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
    /// The types of the experts' scales and of the norm's weight.
    vector_types: [Option<DType>; 2],
}

impl RouterPlan {
    /// `None` if the caller routes.
    pub fn new(router: &Router, dtype: DType) -> Option<Self> {
        let (stored_type, has_biases) = (router.weight.dtype(), [router.bias.is_some(), router.choice_bias.is_some()]);
        let extras = Extras {
            logit_scale: Some(router.logit_scale).filter(|&scale| scale != 1.0),
            jitter: if router.kind == RouterKind::SparseMixer { router.jitter } else { 0.0 },
            choice_bias: has_biases[1] && matches!(router.kind, RouterKind::Scored(_)),
            expert_scales: router.expert_scales.is_some(),
        };
        // A norm's weight is multiplied into the router's, which then needs f32's bits.
        let terms = if stored_type == dtype && router.norm.is_none() { 1 } else { TERMS };
        let rule = Rule { kind: router.kind, scale: router.scale, terms, extras };
        let vector_types = vectors(router).map(|vector| vector.map(|vector| vector.values.dtype()));
        let (experts, hidden, top_k) = (router.experts(), router.hidden(), router.top_k);
        let plan = Self { rule, experts, hidden, top_k, dtype, stored_type, has_biases, vector_types };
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
        let (steps, most_slices) = (self.hidden.div_ceil(LONG_STEP), room.min(MOST_PARTS / self.rule.terms as usize));
        let [n, k] = [self.experts, self.hidden].map(|side| side.next_power_of_two() as i32);
        let tiling = match sort.few.as_ref().map(|few| few.height) {
            None if tokens > 256 => {
                Tiling::new(32, n.clamp(16, 128), 64).split(if batch_invariant { slices } else { 1 })
            }
            Some(height) if !batch_invariant && self.hidden > LONG_STEP && steps <= 2 * most_slices => {
                Tiling::new(height, 16, LONG_STEP as i32)
                    .stages(2)
                    .split(steps.div_ceil(steps.div_ceil(most_slices)) as i32)
            }
            height => {
                Tiling::new(height.unwrap_or(8), n.clamp(16, 32), k.clamp(64, SLICE_UNIT)).stages(2).split(slices)
            }
        };
        tiling.warps(CHOOSING_WARPS).batch_invariant(batch_invariant)
    }

    /// The kernel that routes and prepares `x`, and also sorts if the slots are few. It may start a `shared` expert.
    pub fn family(
        &self,
        x: MatrixSpec,
        sort: &Sort,
        preparation: PreparationSpecs,
        shared: Option<PlainPlan>,
    ) -> Family {
        let PreparationSpecs {
            norm,
            gate,
            stored,
            last_stored,
            normed,
            factors,
            quantized,
            second_stored,
            second,
            duties,
        } = preparation;
        let (weight, vectors) = (contiguous(self.dtype, self.hidden), contiguous(DType::F32, self.experts));
        let ([ids, weights], few) = (routing_specs(self.top_k), sort.few.clone().map(|few| (sort.slots, few)));
        let [map, order, tiles] = [sort.map, Some(*ORDER), Some(*TILES)].map(|spec| spec.filter(|_| few.is_some()));
        route::family(
            x,
            weight,
            vectors,
            self.logits(),
            ids,
            weights,
            map,
            order,
            tiles,
            self.rule,
            few,
            norm,
            gate,
            stored,
            last_stored,
            normed,
            factors,
            quantized,
            second_stored,
            second,
            duties,
            shared.map(|_| weight),
            shared.map(|_| weight),
            shared.map(|shared| aligned(self.dtype, shared.inner)),
            shared.and_then(|shared| shared.gains),
            shared.map(|shared| shared.activation),
        )
    }

    /// The terms of the weight, and each expert's factor, bias, choice bias and scale.
    fn encode(&self, router: &Router) -> Result<[HostTensor; 2]> {
        let (mut rest, mut factors) = (router.weight.to_f32(), vec![1.0; self.experts]);
        let biases = [&router.bias, &router.choice_bias].map(|bias| bias.clone().unwrap_or(vec![0.0; self.experts]));
        if let Some(norm) = router.norm.as_ref().map(|norm| norm.weight.values.to_f32()) {
            rest.iter_mut().zip(norm.iter().cycle()).for_each(|(value, weight)| *value *= weight);
        }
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
        let scales = router.expert_scales.as_ref().map(|scales| scales.values.to_f32());
        let vectors = [factors, bias, choice_bias, scales.unwrap_or_default()].concat();
        Ok([
            HostTensor::from_f32(self.dtype, &[terms.len() / self.hidden, self.hidden], &terms)?,
            HostTensor::from_f32(DType::F32, &[vectors.len() / self.experts, self.experts], &vectors)?,
        ])
    }
}

/// The experts' scales and the norm's weight.
fn vectors(router: &Router) -> [Option<&Parameter>; 2] {
    [router.expert_scales.as_ref(), router.norm.as_ref().map(|norm| &norm.weight)]
}

/// A router's tensors, in the order in which the checker gets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Bias,
    ChoiceBias,
    ExpertScales,
    Norm,
    Weight,
}

#[derive(Debug)]
pub(super) struct DeviceRouter {
    names: Vec<(Part, String)>,
    plan: RouterPlan,
    /// The terms, the vectors, and with a norm the two factors of the terms, as they are stored.
    tensors: Vec<Tensor>,
}

impl DeviceRouter {
    pub fn new(device: &Device, plan: RouterPlan, router: &Router) -> Result<Self> {
        let own = |suffix: &str| format!("{}.{suffix}", router.name);
        let choice_bias = || router.choice_bias_name.clone().unwrap_or_else(|| own("e_score_correction_bias"));
        let [scales, norm] = vectors(router).map(|vector| vector.map(|vector| vector.name.clone()));
        let names = [
            (Part::Bias, router.bias.as_ref().map(|_| own("bias"))),
            (Part::ChoiceBias, router.choice_bias.as_ref().map(|_| choice_bias())),
            (Part::ExpertScales, scales),
            (Part::Norm, norm),
            (Part::Weight, Some(own("weight"))),
        ];
        let names = names.into_iter().filter_map(|(part, name)| Some((part, name?))).collect();
        let mut this = Self { names, plan, tensors: Vec::new() };
        this.tensors =
            this.accept(router)?.iter().map(|host| Tensor::from_host(device, host)).collect::<Result<_>>()?;
        Ok(this)
    }

    pub fn moved(&self, mover: &mut Mover) -> Result<Self> {
        let names = ["router_terms", "router_vectors", "router_weight", "router_norm"];
        let tensors = self.tensors.iter().zip(names).map(|(tensor, name)| mover.tensor(name, 1, tensor));
        Ok(Self { names: self.names.clone(), plan: self.plan, tensors: tensors.collect::<Result<_>>()? })
    }

    pub fn names_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.names.iter_mut().map(|(_, name)| name)
    }

    /// The kernel's `weight` and `vectors`.
    pub fn arguments(&self) -> [&Tensor; 2] {
        [&self.tensors[0], &self.tensors[1]]
    }

    /// What [`write`](Self::write) takes, unless `router` cannot replace this one.
    pub fn accept(&self, router: &Router) -> Result<Vec<HostTensor>> {
        router.validate()?;
        if RouterPlan::new(router, self.plan.dtype) != Some(self.plan) {
            return Err(invalid("cannot reload in place: the new router differs in its rule, shape, type or biases"));
        }
        let mut tensors = self.plan.encode(router)?.to_vec();
        if let Some(norm) = &router.norm {
            tensors.extend([router.weight.clone(), norm.weight.values.reshape(&[1, router.hidden()])?]);
        }
        Ok(tensors)
    }

    pub fn write(&self, stream: &Stream, new: &[HostTensor]) -> Result<()> {
        self.tensors.iter().zip(new).try_for_each(|(tensor, new)| tensor.upload(stream, new.bytes()))
    }

    /// Its tensors, for the weight checker.
    pub fn parts(&self) -> impl Iterator<Item = impl Live> {
        self.names.iter().map(move |(part, name)| LivePart { router: self, part: *part, name })
    }

    /// The router that the device holds, without its names and its norm's epsilon.
    pub fn read(&self, stream: &Stream) -> Result<Router> {
        let RouterPlan { rule, experts, hidden, top_k, stored_type, has_biases, vector_types, .. } = self.plan;
        let held = self.tensors.iter().map(|tensor| tensor.to_host(stream)).collect::<Result<Vec<_>>>()?;
        let (terms, vectors) = (held[0].to_f32(), held[1].to_f32());
        let value = |at: usize| {
            let sum = terms[at..].iter().step_by(experts * hidden).map(|&term| f64::from(term)).sum::<f64>();
            // A sum would lose the sign of a zero.
            (if sum == 0.0 { terms[at] } else { sum as f32 }) * vectors[at / hidden]
        };
        let values: Vec<f32> = (0..experts * hidden).map(value).collect();
        let mut router = Router::new(HostTensor::from_f32(stored_type, &[experts, hidden], &values)?, rule.kind, top_k);
        let row = |index: usize| &vectors[index * experts..][..experts];
        [router.bias, router.choice_bias] = [0, 1].map(|which| has_biases[which].then(|| row(1 + which).to_vec()));
        if let Some(dtype) = vector_types[0] {
            router.expert_scales = Some(Parameter::new("", HostTensor::from_f32(dtype, &[experts], row(3))?));
        }
        if let [terms, _, weight, norm] = &held[..] {
            router.weight = weight.clone();
            router.norm = Some(Norm::new(Parameter::new("", norm.reshape(&[hidden])?), 0.0));
            if self.plan.encode(&router)?[0].bytes() != terms.bytes() {
                return Err(invalid("the router's weight is no longer the product of its own and its norm's"));
            }
        }
        (router.scale, router.jitter) = (rule.scale, rule.extras.jitter);
        router.logit_scale = rule.extras.logit_scale.unwrap_or(1.0);
        Ok(router)
    }
}

struct LivePart<'a> {
    router: &'a DeviceRouter,
    part: Part,
    name: &'a str,
}

impl LivePart<'_> {
    /// The part's values in `router`, which `change` may replace.
    fn visit(&self, router: &mut Router, change: impl FnOnce(&mut HostTensor) -> Result<()>) -> Result<()> {
        let bias = match self.part {
            Part::Weight => return change(&mut router.weight),
            Part::ExpertScales => return router.expert_scales.as_mut().map_or(Ok(()), |own| change(&mut own.values)),
            Part::Norm => return router.norm.as_mut().map_or(Ok(()), |norm| change(&mut norm.weight.values)),
            Part::Bias => router.bias.get_or_insert_default(),
            Part::ChoiceBias => router.choice_bias.get_or_insert_default(),
        };
        let mut values = HostTensor::from_f32(DType::F32, &[bias.len()], bias)?;
        change(&mut values).map(|()| *bias = values.to_f32())
    }
}

impl Live for LivePart<'_> {
    fn name(&self) -> String {
        split_name(self.name).0.to_owned()
    }

    fn outline(&self) -> Result<Snapshot> {
        Ok(entry(self.name, HostTensor::from_i32(&[0], &[])?))
    }

    fn read(&self, stream: &Stream, _with_weights: bool) -> Result<Snapshot> {
        let mut entries = Snapshot::default();
        self.visit(&mut self.router.read(stream)?, |values| {
            entries = entry(self.name, values.clone());
            Ok(())
        })?;
        Ok(entries)
    }

    fn scramble(&self, stream: &Stream, chosen: &dyn Fn(&str) -> bool, seed: u64) -> Result<()> {
        if !chosen(split_name(self.name).1) {
            return Ok(());
        }
        let mut router = self.router.read(stream)?;
        self.visit(&mut router, |values| {
            *values = HostTensor::from_f32(values.dtype(), values.shape(), &noise(values.len(), seed))?;
            Ok(())
        })?;
        self.router.write(stream, &self.router.accept(&router)?)
    }
}
