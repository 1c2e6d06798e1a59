//! MoE blocks by the names and config keys of each model family. The arithmetic is not in a checkpoint, so a family
//! that is not listed here is refused, never guessed.

use indexmap::IndexSet;

use super::Checkpoint;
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
        let blocks: IndexSet<&str> =
            self.layers.keys().filter_map(|name| Some(name.split_once(".experts.")?.0)).collect();
        blocks.into_iter().map(str::to_owned).collect()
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
        let blocks = self.moe_names();
        if !blocks.iter().any(|block| block == name) {
            let error = Error::NotFound(format!("there is no quantized MoE block {name:?}; {}", some_of(&blocks)));
            return Err(error.in_file(&self.folder));
        }
        let in_config = |error: Error| match error {
            Error::InFile { .. } => error,
            _ => error.in_layer(name).in_file(&self.folder.join("config.json")),
        };
        let read = || {
            let settings = self.moe_settings()?;
            self.check_members(name, &settings)?;
            let expert = |index| self.expert(&format!("{name}.experts.{index}"), settings.family);
            let experts = (0..settings.experts).map(expert).collect::<Result<_>>()?;
            let shared = (settings.has_shared && with_shared).then(|| format!("{name}.shared_experts"));
            let plain_shared = shared.as_ref().map(|name| self.plain_expert(name)).transpose()?.flatten();
            let shared = shared.filter(|_| plain_shared.is_none());
            let shared = shared.map(|name| self.expert(&name, settings.family)).transpose()?;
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
            _ if family == Family::GptOss => {
                Activation::ClampedSwiglu { limit: model.get("swiglu_limit")?.unwrap_or(7.0), alpha: 1.702 }
            }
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

    /// Refuses a tensor of the block that the family's arithmetic would pass over.
    fn check_members(&self, block: &str, settings: &Settings) -> Result<()> {
        let prefix = format!("{block}.");
        for tensor in self.store.names(&prefix) {
            let mut path = tensor[prefix.len()..].split('.');
            let known = match (path.next().unwrap_or(""), path.next().unwrap_or("")) {
                ("experts", index) => index.parse().map_or(true, |index: usize| index < settings.experts),
                ("shared_experts", _) => settings.has_shared,
                ("gate", "e_score_correction_bias") => settings.family == Family::DeepSeek,
                (member, _) => member == router_name(settings.family),
            };
            ensure!(known, "the tensor {tensor} has no part in the block that the config describes");
        }
        Ok(())
    }

    fn router(&self, block: &str, settings: &Settings) -> Result<Router> {
        let name = format!("{block}.{}", router_name(settings.family));
        let vector = |suffix| self.tensor(&format!("{name}.{suffix}")).map(|tensor| tensor.to_f32());
        let weight = if self.layers.contains_key(&name) {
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
        let has_bias = settings.family == Family::GptOss || self.has_tensor(&format!("{name}.bias"));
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

    fn expert(&self, name: &str, family: Family) -> Result<Expert> {
        let has = |projection: &str| self.layers.contains_key(&format!("{name}.{projection}"));
        let layer = |projection: &str| self.layer(&format!("{name}.{projection}"));
        if has("w1") {
            return Expert::new(layer("w1")?, layer("w3")?, layer("w2")?);
        }
        if !has("gate_up_proj") {
            return Expert::new(layer("gate_proj")?, layer("up_proj")?, layer("down_proj")?);
        }
        let both = layer("gate_up_proj")?;
        let rows = both.weights.rows();
        ensure!(rows.is_multiple_of(2), "{} has {rows} rows, which are not as many for gate as for up", both.name);
        let (gate, up, stored_as) = match family {
            Family::GptOss => (both.step_rows(0..rows, 2)?, both.step_rows(1..rows, 2)?, GateUp::Interleaved),
            _ => (both.slice_rows(0..rows / 2)?, both.slice_rows(rows / 2..rows)?, GateUp::Stacked),
        };
        let named = |layer, projection| crate::Layer { name: format!("{name}.{projection}"), ..layer };
        Ok(Expert { stored_as, ..Expert::new(named(gate, "gate_proj"), named(up, "up_proj"), layer("down_proj")?)? })
    }
}

fn router_name(family: Family) -> &'static str {
    if family == Family::GptOss { "router" } else { "gate" }
}
