//! What an MoE block computes, as data. Tensors do not say that, so it comes from three layers: the family's row in
//! `families.json`, the settings in `config.json`, and on top the user's own description.
//!
//! A row names the model `types` that it is for, may be `like` another, and lists the settings that the family `reads`
//! from its config. A config that states any other setting differently is refused. A null must come from the config.

use std::str::FromStr;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::unread::{Unread, of_layer};
use crate::checkpoint::json::Object;
use crate::error::ensure;
use crate::{Activation, Error, Result, RouterKind, Score, Scoring};

type Fields = Map<String, Value>;

static FAMILIES: LazyLock<Vec<Fields>> =
    LazyLock::new(|| serde_json::from_str(include_str!("families.json")).expect("the table is a list of objects"));

/// The config keys that state each setting. Every family reads the first [`ALWAYS_READ`].
const KEYS: [(&str, &[&str]); 14] = [
    ("experts", &["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]),
    (
        "top_k",
        &[
            "num_experts_per_tok",
            "experts_per_token",
            "top_k_experts",
            "num_experts_per_token",
            "moe_k",
            "moe_top_k",
            "moe_topk",
        ],
    ),
    ("epsilon", &["rms_norm_eps"]),
    ("jitter", &["router_jitter_noise"]),
    ("activation", &["mlp_hidden_act", "hidden_activation", "hidden_act"]),
    (
        "score",
        &[
            "scoring_func",
            "score_func",
            "score_function",
            "router_score_func",
            "moe_router_score_func",
            "moe_router_activation_func",
            "moe_router_activation",
            "moe_router_use_sigmoid",
        ],
    ),
    ("groups", &["n_group", "num_expert_group", "num_expert_groups"]),
    ("kept_groups", &["topk_group", "num_limited_groups"]),
    ("group_top", &["topk_method"]),
    ("normalize", &["norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"]),
    (
        "scale",
        &[
            "routed_scaling_factor",
            "router_scaling_factor",
            "route_scale",
            "moe_router_scaling_factor",
            "moe_routed_scaling_factor",
        ],
    ),
    ("limit", &["swiglu_limit"]),
    ("alpha", &["swiglu_alpha"]),
    ("weights_input", &["moe_apply_router_weight_on_input"]),
];
const ALWAYS_READ: usize = 5;

/// Config keys of which a 0 says that there is no shared expert.
const SHARED_SIZES: [&str; 3] = ["n_shared_experts", "num_shared_experts", "shared_expert_intermediate_size"];

/// How a model's MoE blocks compute, for a family that bittile has no row for, or to overrule a row.
///
/// It is parsed from a JSON object, whose keys `docs/moe.md` lists. What it leaves out comes from the checkpoint's
/// config, or from the family that it is `like`.
///
/// ```
/// let json = r#"{"score": "sigmoid", "choice_bias": "expert_bias", "normalize": true, "shared": "shared_experts"}"#;
/// let description: bittile_formats::MoeDescription = json.parse()?; // For `Checkpoint::moe_as`.
/// # Ok::<(), bittile_formats::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct MoeDescription(Fields);

impl MoeDescription {
    /// This description, with what it leaves out taken from `base`.
    pub(in crate::checkpoint) fn over(&self, mut base: Self) -> Self {
        base.0.extend(self.0.clone());
        base
    }

    pub(in crate::checkpoint) fn fields(&self) -> &Fields {
        &self.0
    }

    /// What it says of one field.
    pub(in crate::checkpoint) fn get(&self, field: &str) -> Option<&Value> {
        self.0.get(field)
    }

    /// Whether it says which family it is like.
    pub(in crate::checkpoint) fn names_family(&self) -> bool {
        self.0.contains_key("like")
    }
}

impl FromStr for MoeDescription {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        let fields: Fields = serde_json::from_str(json)
            .map_err(|error| Error::Invalid(format!("an MoE description is a JSON object: {error}")))?;
        for (key, value) in &fields {
            let fault = match (key.as_str(), value) {
                ("like", Value::String(family)) => row(family).is_none().then(|| format!("no family is {family:?}")),
                ("like", Value::Null) => None,
                ("like", _) => Some("it is not a model type".into()),
                ("ignore", _) => Vec::<String>::deserialize(value).err().map(|error| error.to_string()),
                _ => Settings::deserialize(json!({ key: value })).err().map(|error| error.to_string()),
            };
            if let Some(fault) = fault {
                return Err(Error::Invalid(format!("the key {key:?} of the MoE description: {fault}")));
            }
        }
        Ok(Self(fields))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Rule {
    #[default]
    Softmax,
    TopkSoftmax,
    Sigmoid,
    #[serde(alias = "sqrtsoftplus")]
    SqrtSoftplus,
    SparseMixer,
    External,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Function {
    #[default]
    #[serde(alias = "swish")]
    Silu,
    Gelu,
    #[serde(alias = "gelu_new", alias = "gelu_pytorch_tanh")]
    GeluTanh,
    Relu2,
    #[serde(alias = "swigluoai")]
    ClampedSwiglu,
}

/// A description with every layer applied. Names are relative to the block, and `|` separates spellings.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Settings {
    pub experts: usize,
    pub top_k: usize,
    pub score: Rule,
    groups: usize,
    kept_groups: usize,
    group_top: Option<usize>,
    normalize: bool,
    pub scale: f32,
    pub jitter: f32,
    pub scale_logits: bool,
    pub weights_input: bool,
    pub gated: bool,
    activation: Function,
    limit: Option<f32>,
    alpha: Option<f32>,
    pub epsilon: f32,
    pub interleaved: bool,
    pub whole_layer: bool,
    pub router: String,
    pub router_bias: bool,
    pub choice_bias: Option<String>,
    pub expert_scales: Option<String>,
    pub router_norm: Option<String>,
    pub input_norm: Option<String>,
    pub shared: Option<String>,
    pub shared_gate: Option<String>,
    pub latent: Option<[String; 2]>,
}

/// The row for a model type, over those that it is like.
fn row(family: &str) -> Option<Fields> {
    let mut own = FAMILIES.iter().find(|row| has(row, "types", family))?.clone();
    let mut fields = own.remove("like").and_then(|like| row(like.as_str()?)).unwrap_or_default();
    fields.extend(own);
    Some(fields)
}

fn has(row: &Fields, list: &str, word: &str) -> bool {
    row.get(list).and_then(Value::as_array).is_some_and(|words| words.iter().any(|own| own == word))
}

impl Settings {
    pub fn of(model: &Object, block: &str, given: Option<&MoeDescription>) -> Result<Self> {
        let model_type = model.word(&["model_type"])?.unwrap_or_default();
        let mut own = given.map(|given| given.0.clone()).unwrap_or_default();
        own.remove("ignore");
        let family = own.remove("like").map_or_else(|| row(&model_type), |like| row(like.as_str()?));
        if family.is_none() && given.is_none() {
            let what = format!("routing the MoE blocks of the model_type {model_type:?} without a description");
            return Err(Error::Unsupported(what));
        }
        let refuse = |key: &str, value: &Value| Error::Unsupported(format!("the {key} {value} in {model_type:?}"));
        let has_row = family.is_some() && family == row(&model_type);

        let usual = json!({
            "experts": null, "top_k": null, "score": "softmax", "groups": 1, "kept_groups": 1, "group_top": 2,
            "normalize": false, "scale": 1, "jitter": 0.01, "gated": true, "activation": "silu", "epsilon": 1e-6,
            "router": "gate", "weights_input": false,
        });
        let mut fields = usual.as_object().cloned().unwrap_or_default();
        fields.extend(family.clone().unwrap_or_default());
        fields.retain(|key, _| !["types", "reads"].contains(&key.as_str()));
        if SHARED_SIZES.iter().any(|key| model.get::<usize>(key).is_ok_and(|size| size == Some(0))) {
            fields.retain(|key, _| !key.starts_with("shared"));
        }
        if !model.is_set("moe_latent_size") {
            fields.remove("latent");
        }
        fields.extend(own.clone());

        for (index, &(field, keys)) in KEYS.iter().enumerate().filter(|(_, (field, _))| !own.contains_key(*field)) {
            let ignored = given.and_then(|given| given.get("ignore")?.as_array());
            let keys_read = keys.iter().filter(|&&key| ignored.is_none_or(|all| all.iter().all(|own| own != key)));
            let found = keys_read.filter_map(|key| stated(model, block, field, key, &fields).transpose());
            // A family's code reads one spelling, and a model may have several activations.
            let found = found.take(if has_row || field == "activation" { 1 } else { usize::MAX });
            let mut found = found.collect::<Result<Vec<_>>>()?.into_iter();
            let Some((key, stated, Some(value))) = found.next() else {
                let is_missing = fields.get(field) == Some(&Value::Null) && field != "group_top";
                ensure!(!is_missing, "the key {:?} is missing", keys[0]);
                continue;
            };
            if let Some((other, ..)) = found.find(|(.., own)| own.as_ref().is_some_and(|own| !is_same(own, &value))) {
                return Err(Error::Invalid(format!("{key} and {other} disagree; give {field:?} in the description")));
            }
            let is_read = family.as_ref().is_none_or(|row| index < ALWAYS_READ || has(row, "reads", field));
            let is_same = fields.get(field).is_some_and(|own| is_same(own, &value));
            if !is_same && !is_read {
                return Err(refuse(key, &stated));
            }
            match Settings::deserialize(json!({ field: value })) {
                Ok(_) if is_same => {}
                Ok(_) => drop(fields.insert(field.into(), value)),
                Err(_) if stated.is_string() && ["score", "activation"].contains(&field) => {
                    return Err(refuse(key, &stated));
                }
                Err(error) => return Err(Error::Invalid(format!("the key {key:?}: {error}"))),
            }
        }
        let settings =
            Settings::deserialize(Value::Object(fields)).map_err(|error| Error::Invalid(error.to_string()))?;

        let shared_limit = settings.shared.as_ref().map(|_| settings.limit.unwrap_or(0.0));
        let unread = Unread { block, given: given.map(MoeDescription::fields), has_row, shared_limit };
        for key in model.keys().filter(|key| !KEYS.iter().any(|(_, keys)| keys.contains(key))) {
            unread.check(key, key, || model.get(key))?;
        }

        // These say whether the block has some part.
        let method = model.word(&["topk_method"])?.map(|method| method == "noaux_tc");
        let ungrouped =
            model.get::<bool>("use_grouped_topk").ok().flatten().filter(|&is_grouped| !is_grouped && !has_row);
        let parts = [
            ("groups", "use_grouped_topk", ungrouped, settings.groups != settings.kept_groups),
            ("choice_bias", "topk_method", method, settings.choice_bias.is_some()),
            ("choice_bias", "use_routing_bias", model.get("use_routing_bias")?, settings.choice_bias.is_some()),
            ("latent", "moe_latent_size", Some(model.is_set("moe_latent_size")), settings.latent.is_some()),
        ];
        match parts.iter().find(|(field, _, stated, has)| !own.contains_key(*field) && *stated == Some(!has)) {
            Some((_, key, ..)) => Err(refuse(key, &model.get(key)?.unwrap_or_default())),
            None => Ok(settings),
        }
    }

    /// The rule, in the narrowest form that states it.
    pub fn kind(&self) -> Result<RouterKind> {
        let &Settings { groups, kept_groups, normalize: renormalize, .. } = self;
        let is_simple = groups == kept_groups && self.choice_bias.is_none();
        let group_top = self.group_top.or((groups == kept_groups).then_some(2));
        let group_top = group_top.ok_or_else(|| Error::Invalid("the key \"topk_method\" is missing".into()))?;
        let scored = |score| RouterKind::Scored(Scoring { score, groups, kept_groups, group_top, renormalize });
        Ok(match self.score {
            Rule::Softmax if is_simple => RouterKind::SoftmaxThenTopK { renormalize },
            Rule::Sigmoid if self.choice_bias.is_some() && group_top == 2 => {
                RouterKind::GroupedSigmoid { groups, kept_groups, renormalize }
            }
            Rule::Softmax => scored(Score::Softmax),
            Rule::Sigmoid => scored(Score::Sigmoid),
            Rule::SqrtSoftplus => scored(Score::SqrtSoftplus),
            Rule::External => RouterKind::External,
            Rule::TopkSoftmax if is_simple => RouterKind::TopKThenSoftmax,
            Rule::SparseMixer if is_simple && !renormalize => RouterKind::SparseMixer,
            Rule::TopkSoftmax | Rule::SparseMixer => {
                let what = "groups or a choice_bias with topk_softmax or sparse_mixer, or normalize with the latter,";
                return Err(Error::Unsupported(what.into()));
            }
        })
    }

    pub fn activation(&self) -> Result<Activation> {
        Ok(match (self.activation, self.limit, self.alpha) {
            (Function::ClampedSwiglu, limit, alpha) => {
                Activation::ClampedSwiglu { limit: limit.unwrap_or(7.0), alpha: alpha.unwrap_or(1.702) }
            }
            (Function::Silu, Some(limit), None) => Activation::ClampedSilu { limit },
            (Function::Silu, None, None) => Activation::Silu,
            (Function::Gelu, None, None) => Activation::Gelu,
            (Function::GeluTanh, None, None) => Activation::GeluTanh,
            (Function::Relu2, None, None) => Activation::Relu2,
            (_, _, Some(_)) => return Err(Error::Unsupported("a swiglu_alpha with this hidden_act".into())),
            (_, Some(_), _) => return Err(Error::Unsupported("a swiglu_limit with this hidden_act".into())),
        })
    }
}

/// What `key` says of `field`, if it is there: the key, its value, and that value as a description has it, unless it
/// leaves the field as it is.
fn stated<'k>(
    model: &Object,
    block: &str,
    field: &str,
    key: &'k str,
    fields: &Fields,
) -> Result<Option<(&'k str, Value, Option<Value>)>> {
    let method = model.word(&["topk_method"])?;
    // Python takes a null flag for false.
    let null = || (field == "normalize" && model.is_null(key)).then_some(false.into());
    let Some(stated) = model.get::<Value>(key)?.or_else(null) else { return Ok(None) };
    let stated = of_layer(stated, block);
    let word = match stated.as_bool().filter(|_| key == "moe_router_use_sigmoid") {
        Some(is_sigmoid) => Some(if is_sigmoid { "sigmoid" } else { "softmax" }.into()),
        None => stated.as_str().map(str::to_ascii_lowercase),
    };
    let value = match (field, word.as_deref()) {
        ("groups" | "kept_groups", _) if method.as_deref() == Some("greedy") => 1.into(),
        ("group_top", Some("group_limited_greedy")) => 1.into(),
        ("group_top", Some("greedy" | "noaux_tc")) => return Ok(Some((key, stated, None))),
        ("group_top", _) => return Err(Error::Unsupported(format!("the topk_method {stated}"))),
        // Such families have their activation in their code, and often leave the usual word in the config.
        ("activation", Some("silu" | "swish")) if fields["activation"] == "clamped_swiglu" => {
            return Ok(Some((key, stated, None)));
        }
        ("score", Some("softmax")) if fields["score"] == "topk_softmax" => return Ok(Some((key, stated, None))),
        ("limit", _) if stated.as_f64() == Some(0.0) && !fields.contains_key("limit") => {
            return Ok(Some((key, stated, None)));
        }
        _ => word.map_or(stated.clone(), Value::from),
    };
    Ok(Some((key, stated, Some(value))))
}

fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.as_f64().is_some() && a.as_f64() == b.as_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_describes_a_block_and_is_in_the_manual() {
        let manual = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/moe.md"));
        for family in FAMILIES.iter().flat_map(|row| row["types"].as_array().unwrap()) {
            let mut config = json!({"model_type": family, "num_experts": 8, "num_experts_per_tok": 2});
            (config["n_group"], config["topk_group"], config["routed_scaling_factor"]) = (1.into(), 1.into(), 1.into());
            let settings = Settings::of(&serde_json::from_str(&config.to_string()).unwrap(), "mlp", None).unwrap();
            assert!(settings.kind().is_ok() && settings.activation().is_ok(), "{family}");
            let name = family.as_str().unwrap();
            assert!(
                [name, name.trim_end_matches("_text")].iter().any(|name| manual.contains(&format!("`{name}`"))),
                "{name}"
            );
        }
    }
}
