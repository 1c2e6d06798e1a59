//! The description of an MoE block in a GGUF file. Its tensors say which parts it has and the header has its settings.
//! What the header leaves to llama.cpp's code is a row here, and an architecture without one is refused.

use serde_json::{Value, json};

use super::Header;
use crate::checkpoint::moe::{Unread, of_layer};
use crate::checkpoint::store::Store;
use crate::{Error, MoeDescription, Result};

/// Architectures, and how their blocks differ from a softmax router that does not normalize, with SwiGLU experts.
const ARCHITECTURES: [(&[&str], &str); 12] = [
    (&["qwen2moe", "olmoe", "deepseek", "bailingmoe", "jamba"], "{}"),
    (&["deepseek2", "deepseek32", "mistral4", "bailingmoe2", "dots1", "exaone-moe"], "{}"),
    (
        &["llama", "qwen3moe", "qwen3vlmoe", "qwen3next", "qwen35moe", "granitemoe", "granitehybrid", "hunyuan-moe"],
        r#"{"normalize": true}"#,
    ),
    (&["glm4moe", "glm-dsa"], r#"{"score": "sigmoid"}"#),
    (&["minimax-m2", "mimo2"], r#"{"score": "sigmoid", "normalize": true}"#),
    (&["minimax-m3"], r#"{"score": "sigmoid", "normalize": true, "activation": "clamped_swiglu"}"#),
    (&["deepseek4"], r#"{"score": "sqrt_softplus", "normalize": true}"#),
    (&["nemotron_h_moe"], r#"{"score": "sigmoid", "gated": false, "activation": "relu2"}"#),
    (&["llama4"], r#"{"score": "sigmoid", "weights_input": true}"#),
    (&["phimoe"], r#"{"score": "sparse_mixer"}"#),
    (
        &["gpt-oss"],
        r#"{"score": "topk_softmax", "normalize": true, "router_bias": true, "activation": "clamped_swiglu"}"#,
    ),
    (
        &["gemma4"],
        r#"{"normalize": true, "activation": "gelu_tanh", "router_norm": "ffn_gate_inp.scale", "scale_logits": true,
            "expert_scales": "ffn_down_exps.scale", "input_norm": "pre_ffw_norm_2.weight"}"#,
    ),
];

/// The field that each key after the architecture's name states.
const KEYS: [(&str, &str); 7] = [
    ("experts", "expert_count"),
    ("top_k", "expert_used_count"),
    ("groups", "expert_group_count"),
    ("kept_groups", "expert_group_used_count"),
    ("scale", "expert_weights_scale"),
    ("normalize", "expert_weights_norm"),
    ("epsilon", "attention.layer_norm_rms_epsilon"),
];

const GATING: &str = "expert_gating_func";
/// Each layer's limit. Other architectures than DeepSeek-V4 mostly clamp after the SiLU, which no description states.
const CLAMP: &str = "swiglu_clamp_exp";

fn row(architecture: &str) -> Option<Value> {
    let (_, fields) = ARCHITECTURES.iter().find(|(names, _)| names.contains(&architecture))?;
    Some(serde_json::from_str(fields).expect("a row is JSON"))
}

/// Whether the architecture's routers have a scale for each expert.
pub(super) fn scales_routing(architecture: &str) -> bool {
    row(architecture).is_some_and(|row| row.get("expert_scales").is_some())
}

impl Header {
    /// How `block` computes, with the user's own description on top.
    pub fn describe(&self, store: &Store, block: &str, given: Option<&MoeDescription>) -> Result<MoeDescription> {
        let architecture = &self.architecture;
        let get = |key: &str| self.keys.get::<Value>(&format!("{architecture}.{key}"));
        let refuse = |what: String| Err(Error::Unsupported(format!("{what} without a description")));
        let own = row(architecture).filter(|_| !given.is_some_and(MoeDescription::names_family));
        let has_row = own.is_some();
        let states = |field| given.is_some_and(|given| given.get(field).is_some());
        let Some(mut fields) = own.or(given.map(|_| json!({}))) else {
            return refuse(format!("routing the MoE blocks of the architecture {architecture:?}"));
        };
        let reads_clamp = architecture == "deepseek4";
        if reads_clamp && !states("limit") {
            let limit = of_layer(self.keys.require(&format!("{architecture}.{CLAMP}"))?, block);
            fields["limit"] = if limit.as_f64() == Some(0.0) { Value::Null } else { limit };
        }
        for (field, key) in KEYS {
            // llama.cpp takes 0 for a setting that is not there.
            match get(key)?.filter(|value| value.as_f64() != Some(0.0)) {
                Some(value) => fields[field] = value,
                None if ["experts", "top_k"].contains(&field) && given.is_none() => {
                    return Err(Error::Invalid(format!("the key \"{architecture}.{key}\" is missing")));
                }
                None => {}
            }
        }
        let has = |tensor: &str| store.has(&format!("{block}.{tensor}"));
        let names_row = given.and_then(|given| given.get("like")).is_some_and(Value::is_string);
        let refuse_score = |what: String| Err(Error::Unsupported(format!("{what}, without a description's score,")));
        match get(GATING)?.map(|function| (function.as_u64(), function)) {
            Some((Some(1), _)) if fields["score"] == "topk_softmax" => {}
            Some((Some(known @ 1..=4), _)) => {
                fields["score"] = ["softmax", "sigmoid", "topk_softmax", "sqrt_softplus"][known as usize - 1].into();
            }
            // Such a block is a sigmoid's in every published model, but nothing says so.
            None | Some((Some(0), _))
                if !states("score") && !names_row && fields["score"].is_null() && has("exp_probs_b.bias") =>
            {
                return refuse_score(format!("a choice bias with no {architecture}.{GATING}"));
            }
            Some((number, function)) if number != Some(0) && !states("score") => {
                return refuse_score(format!("the {architecture}.{GATING} {function}"));
            }
            _ => {}
        }
        // DeepSeek-V2 rates a group by its best expert.
        if architecture == "deepseek2" && !has("exp_probs_b.bias") {
            fields["group_top"] = 1.into();
        }
        let parts = [
            ("choice_bias", "exp_probs_b.bias", json!("exp_probs_b.bias")),
            ("shared", "ffn_down_shexp.weight", json!("ffn_*_shexp")),
            ("shared_gate", "ffn_gate_inp_shexp.weight", json!("ffn_gate_inp_shexp")),
            ("latent", "ffn_latent_down.weight", json!(["ffn_latent_down", "ffn_latent_up"])),
        ];
        parts.into_iter().filter(|(_, tensor, _)| has(tensor)).for_each(|(field, _, names)| fields[field] = names);
        (fields["router"], fields["whole_layer"], fields["interleaved"]) =
            ("ffn_gate_inp".into(), true.into(), false.into());
        let own: MoeDescription = fields.to_string().parse()?;
        let whole = given.map_or(own.clone(), |given| given.over(own));

        let limit = whole.get("limit").and_then(Value::as_f64).unwrap_or(0.0) as f32;
        let shared_limit = whole.get("shared").is_some_and(Value::is_string).then_some(limit);
        let unread = Unread { block, given: given.map(MoeDescription::fields), has_row, shared_limit };
        let is_read = |key| key == GATING || reads_clamp && key == CLAMP || KEYS.iter().any(|&(_, own)| own == key);
        let prefix = format!("{architecture}.");
        for (name, key) in self.keys.names().filter_map(|name| Some((name, name.strip_prefix(&prefix)?))) {
            if !is_read(key) {
                unread.check(name, key, || get(key))?;
            }
        }
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_a_description_and_is_in_the_manual() {
        let manual = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/gguf.md"));
        for (names, fields) in ARCHITECTURES {
            fields.parse::<MoeDescription>().unwrap();
            names.iter().for_each(|name| assert!(manual.contains(&format!("`{name}`")), "{name}"));
        }
    }
}
