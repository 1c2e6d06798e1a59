//! MoE blocks by the names and config keys of each model family. The arithmetic is not in a checkpoint, so a family
//! that is not listed here is refused, never guessed.

use std::collections::HashSet;

use super::Checkpoint;
use super::layers::INERT;
use super::layers::is_empty;
use crate::error::ensure;
use crate::tensor_file::some_of;
use crate::{Activation, DType, Error, Expert, GateUp, HostTensor, MoeBlock, PlainExpert, Result, Router, RouterKind};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Qwen3,
    Mixtral,
    DeepSeek,
    GptOss,
}

/// What `config.json` says about every block.
struct Settings {
    family: Family,
    experts: usize,
    top_k: usize,
    kind: RouterKind,
    scale: f32,
    activation: Activation,
    has_shared: bool,
}

impl Checkpoint {
    /// The blocks that have quantized experts, such as `model.layers.3.mlp`, in the model's order.
    pub fn moe_names(&self) -> Vec<String> {
        self.layers.blocks.iter().cloned().collect()
    }

    /// One MoE block, with its router and all its experts. Their codes stay in the mapped files.
    pub fn moe(&self, name: &str) -> Result<MoeBlock> {
        self.read_moe(name, true)
    }

    /// As [`Checkpoint::moe`], without the shared expert, for a caller that adds that expert's output itself.
    pub fn routed_moe(&self, name: &str) -> Result<MoeBlock> {
        self.read_moe(name, false)
    }

    fn read_moe(&self, name: &str, with_shared: bool) -> Result<MoeBlock> {
        if !self.layers.blocks.contains(name) {
            let blocks = some_of(&self.moe_names());
            let error = Error::NotFound(format!("there is no quantized MoE block {name:?}; {blocks}"));
            return Err(error.in_file(&self.folder));
        }
        let in_config = |error: Error| match error {
            Error::InFile { .. } => error,
            _ => error.in_layer(name).in_file(&self.folder.join("config.json")),
        };
        let read = || {
            let settings = self.moe_settings()?;
            self.expect_known_layouts(name)?;
            let expert = |index| self.expert(&format!("{name}.experts.{index}"), settings.family);
            let experts = (0..settings.experts).map(expert).collect::<Result<_>>()?;
            let shared = (settings.has_shared && with_shared).then(|| format!("{name}.shared_experts"));
            let plain_shared = shared.as_ref().map(|name| self.plain_expert(name)).transpose()?.flatten();
            let shared = shared.filter(|_| plain_shared.is_none());
            let shared = shared.map(|name| self.expert(&name, settings.family)).transpose()?;
            self.check_members(name, &settings, shared.is_some())?;
            let block = MoeBlock::new(self.router(name, &settings)?, settings.activation, experts, shared)?;
            let block = MoeBlock { name: name.to_owned(), plain_shared, ..block };
            block.validate().map(|()| block)
        };
        read().map_err(in_config)
    }

    fn moe_settings(&self) -> Result<Settings> {
        let model = &self.model;
        let family = match model.word(&["model_type"])?.unwrap_or_default().as_str() {
            "qwen3_moe" => Family::Qwen3,
            "mixtral" => Family::Mixtral,
            "deepseek_v3" | "deepseek_v32" | "kimi_k2" => Family::DeepSeek,
            "gpt_oss" => Family::GptOss,
            other => return Err(Error::Unsupported(format!("routing the MoE blocks of the model_type {other:?}"))),
        };
        let kind = match family {
            Family::Qwen3 => RouterKind::SoftmaxThenTopK { renormalize: model.get("norm_topk_prob")?.unwrap_or(false) },
            Family::Mixtral => RouterKind::SoftmaxThenTopK { renormalize: true },
            Family::GptOss => RouterKind::TopKThenSoftmax,
            Family::DeepSeek => {
                for (key, known) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
                    if let Some(other) = model.word(&[key])?.filter(|word| word != known) {
                        return Err(Error::Unsupported(format!("the {key} {other:?}")));
                    }
                }
                RouterKind::GroupedSigmoid {
                    groups: model.require(&["n_group"])?,
                    kept_groups: model.require(&["topk_group"])?,
                    renormalize: model.get("norm_topk_prob")?.unwrap_or(true),
                }
            }
        };
        let activation = match model.word(&["hidden_act"])?.as_deref() {
            _ if family == Family::GptOss => Activation::ClampedSwiglu {
                limit: model.get("swiglu_limit")?.unwrap_or(7.0),
                alpha: model.get("swiglu_alpha")?.unwrap_or(1.702),
            },
            None | Some("silu" | "swish") => Activation::Silu,
            Some("gelu") => Activation::Gelu,
            Some("gelu_new" | "gelu_pytorch_tanh") => Activation::GeluTanh,
            Some(other) => return Err(Error::Unsupported(format!("the hidden_act {other:?}"))),
        };
        let is_deepseek = family == Family::DeepSeek;
        Ok(Settings {
            family,
            experts: model.require(&["num_experts", "num_local_experts", "n_routed_experts"])?,
            top_k: model.require(&["num_experts_per_tok", "experts_per_token"])?,
            kind,
            scale: if is_deepseek { model.require(&["routed_scaling_factor"])? } else { 1.0 },
            activation,
            has_shared: is_deepseek && model.get::<usize>("n_shared_experts")?.unwrap_or(1) > 0,
        })
    }

    /// Gives the error of a stack that was not taken apart into experts, which would else just seem to be missing.
    fn expect_known_layouts(&self, block: &str) -> Result<()> {
        let stacks = ["gate_up_proj", "gate_proj", "down_proj"].map(|stack| format!("{block}.experts.{stack}"));
        stacks.iter().filter(|stack| self.layers.contains(stack)).try_for_each(|stack| self.layer(stack).map(drop))
    }

    /// Refuses a layer or a tensor of the block that the family's arithmetic would pass over. The routed experts have
    /// been read, and `with_shared` says whether a quantized shared one has.
    fn check_members(&self, block: &str, settings: &Settings, with_shared: bool) -> Result<()> {
        let (prefix, router) = (format!("{block}."), router_name(settings.family));
        let routed = (0..settings.experts).map(|index| format!("{block}.experts.{index}"));
        let experts = routed.chain(with_shared.then(|| format!("{block}.shared_experts")));
        let mut read = HashSet::new();
        for layer in experts.flat_map(|expert| self.projections(&expert)) {
            let place = &self.layers.places[&layer];
            let (held, wanted) = (place.expert.map_or(0, |(_, count)| count), settings.experts);
            ensure!(held <= wanted, "{block}.experts.{wanted}.* has no part in the block that the config describes");
            read.extend(place.members(&self.store));
        }
        for name in self.store.names(&prefix).filter(|name| !read.contains(name) && !is_empty(&self.store, name)) {
            let known = match name[prefix.len()..].split_once('.').unwrap_or((&name[prefix.len()..], "")) {
                ("shared_experts", _) if !with_shared => settings.has_shared,
                ("gate", "e_score_correction_bias") => settings.family == Family::DeepSeek,
                (member, part) if ["weight", "bias"].contains(&part) || INERT.contains(&part) => member == router,
                (member, _) => member == router && self.layers.contains(&format!("{prefix}{router}")),
            };
            ensure!(known, "{name} has no part in the block that the config describes");
        }
        Ok(())
    }

    fn router(&self, block: &str, settings: &Settings) -> Result<Router> {
        let name = format!("{block}.{}", router_name(settings.family));
        let vector = |suffix| self.tensor(&format!("{name}.{suffix}")).map(|tensor| tensor.to_f32());
        let weight = if self.layers.contains(&name) {
            let layer = self.layer(&name)?;
            if layer.scheme.input.is_some() {
                return Err(Error::Unsupported("a router with quantized inputs".into()));
            }
            HostTensor::from_f32(
                DType::F32,
                &[layer.weights.rows(), layer.weights.cols()],
                &layer.weights.dequantize()?,
            )?
        } else {
            self.tensor(&format!("{name}.weight"))?
        };
        let has_bias = settings.family == Family::GptOss || self.store.has(&format!("{name}.bias"));
        let choice_bias = (settings.family == Family::DeepSeek).then(|| vector("e_score_correction_bias"));
        Ok(Router {
            bias: has_bias.then(|| vector("bias")).transpose()?,
            choice_bias: choice_bias.transpose()?,
            scale: settings.scale,
            name: name.clone(),
            ..Router::new(weight, settings.kind, settings.top_k)
        })
    }

    /// The expert `name`, if it is three unquantized weights and nothing else.
    fn plain_expert(&self, name: &str) -> Result<Option<PlainExpert>> {
        let tensors = PlainExpert::PROJECTIONS.map(|projection| format!("{name}.{projection}.weight"));
        if self.store.names(&format!("{name}.")).any(|tensor| !tensors.iter().any(|own| own == tensor)) {
            return Ok(None);
        }
        let [gate, up, down] = tensors.map(|tensor| self.tensor(&tensor));
        PlainExpert::new(name, [gate?, up?, down?]).map(Some)
    }

    /// The layers of the expert `name`: gate, up and down, or the first two as one.
    fn projections(&self, name: &str) -> Vec<String> {
        let forms: [&[&str]; 2] = [&["w1", "w3", "w2"], &["gate_up_proj", "down_proj"]];
        let is_stored = |projection| {
            let layer = format!("{name}.{projection}");
            self.layers.contains(&layer) || self.store.has(&format!("{layer}.weight"))
        };
        let form = forms.into_iter().find(|form| is_stored(form[0])).unwrap_or(&PlainExpert::PROJECTIONS);
        form.iter().map(|projection| format!("{name}.{projection}")).collect()
    }

    fn expert(&self, name: &str, family: Family) -> Result<Expert> {
        let layer = |layer: &String| {
            if !self.layers.contains(layer) && self.store.has(&format!("{layer}.weight")) {
                return Err(Error::Unsupported(format!("{layer} is not quantized, and a block with such an expert")));
            }
            self.layer(layer)
        };
        let names = self.projections(name);
        if let [gate, up, down] = &names[..] {
            return Expert::new(layer(gate)?, layer(up)?, layer(down)?);
        }
        let (both, down) = (layer(&names[0])?, layer(&names[1])?);
        let rows = both.weights.rows();
        ensure!(rows.is_multiple_of(2), "{} has {rows} rows, which are not as many for gate as for up", both.name);
        let (gate, up, stored_as) = match family {
            Family::GptOss => (both.step_rows(0..rows, 2)?, both.step_rows(1..rows, 2)?, GateUp::Interleaved),
            _ => (both.slice_rows(0..rows / 2)?, both.slice_rows(rows / 2..rows)?, GateUp::Stacked),
        };
        let named = |layer, projection| crate::Layer { name: format!("{name}.{projection}"), ..layer };
        Ok(Expert { stored_as, ..Expert::new(named(gate, "gate_proj"), named(up, "up_proj"), down)? })
    }
}

fn router_name(family: Family) -> &'static str {
    if family == Family::GptOss { "router" } else { "gate" }
}
