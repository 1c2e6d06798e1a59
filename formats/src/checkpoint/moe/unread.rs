//! Settings of a config or a GGUF header that bittile does not read, but that change a block or look as if they did. Each
//! refuses the block, unless the user's description states what it means or lists it under `ignore`.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Keys that are known to change a block, whatever its family.
const LIMITS: [&str; 2] = ["swiglu_limits", "swiglu_clamp_exp"];
const SHARED_LIMITS: [&str; 2] = ["swiglu_limits_shared", "swiglu_clamp_shexp"];
const CAPS: [&str; 2] = ["moe_router_logit_softcapping", "router_logit_softcapping"];
const OTHER_EXPERTS: [&str; 2] = ["zero_expert_num", "expert_group_scale"];

/// Words that make a key look as if it did.
const SUSPECT: &str = "moe expert experts router route routed routing gating scoring topk limited swiglu activation";
/// Words that clear it: it is about attention, training, an engine or the choice of layers, or the tensors show it.
const CLEARING: &str = "attention attn index indexer mamba aux loss coef coeff balance capacity dropout backend \
    implementation parallel overlap dtype fp32 layer layers size sizes dim dims length bias";
const HARMLESS: &str = "output_router_logits use_moe enable_moe_block use_grouped_mm use_grouped_topk moe_norm_min \
    n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts expert_shared_count";
/// With these in its name, a key says something even where it is false.
const SWITCHES: [&str; 3] = ["norm", "sigmoid", "softmax"];

/// What is known of one block.
pub(in crate::checkpoint) struct Unread<'a> {
    pub block: &'a str,
    /// The fields of the user's description.
    pub given: Option<&'a Map<String, Value>>,
    /// Whether its own family's row is in force. That was checked against the model's code, which reads no other key.
    pub has_row: bool,
    /// The limit that its shared expert would get, or 0. `None` if it has no such expert.
    pub shared_limit: Option<f32>,
}

impl Unread<'_> {
    /// Refuses `name`, which is `key` with any prefix, unless it changes nothing or the description settles it.
    pub fn check(&self, name: &str, key: &str, value: impl FnOnce() -> Result<Option<Value>>) -> Result<()> {
        let given = |field: &str| self.given.and_then(|given| given.get(field));
        let has_word = |words: &str| key.split(['_', '.']).any(|own| words.split(' ').any(|word| word == own));
        let is_known = [LIMITS, SHARED_LIMITS, CAPS, OTHER_EXPERTS].as_flattened().contains(&key);
        let is_suspect = has_word(SUSPECT) && !has_word(CLEARING) && !HARMLESS.split(' ').any(|own| own == key);
        let ignored = given("ignore").and_then(Value::as_array);
        if !is_known && (self.has_row || !is_suspect) || ignored.is_some_and(|keys| keys.iter().any(|own| own == name))
        {
            return Ok(());
        }
        let value = of_layer(value()?.unwrap_or_default(), self.block);
        let is_settled = match key {
            _ if LIMITS.contains(&key) => is_off(&value) || given("limit").is_some(),
            _ if SHARED_LIMITS.contains(&key) => {
                let stated = if is_off(&value) { Some(0.0) } else { value.as_f64().map(|limit| limit as f32) };
                self.shared_limit.is_none_or(|limit| stated == Some(limit))
            }
            _ if CAPS.contains(&key) => is_off(&value) || given("score").is_some_and(|score| score == "external"),
            _ => is_off(&value) && !SWITCHES.iter().any(|word| key.contains(word)),
        };
        if is_settled {
            return Ok(());
        }
        let way_out = format!(r#"if the description covers it, add "ignore": ["{name}"]"#);
        Err(Error::Unsupported(format!("the MoE setting {name} of {value} ({way_out})")))
    }
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(values) => values.iter().all(is_off),
        _ => value.as_f64() == Some(0.0),
    }
}

/// The entry for `block` of a list that has one for each layer. Any other value stays as it is.
pub(in crate::checkpoint) fn of_layer(value: Value, block: &str) -> Value {
    let Some(list) = value.as_array() else { return value };
    // A draft model counts its layers from 0 again.
    let mut parts = block.split('.').take_while(|part| !part.starts_with("mtp"));
    let index = parts.find(|part| ["layers", "blk"].contains(part)).and_then(|_| parts.next()?.parse::<usize>().ok());
    let common = || list.first().filter(|first| list.iter().all(|other| other == *first));
    index.and_then(|index| list.get(index)).or_else(common).cloned().unwrap_or(value)
}
