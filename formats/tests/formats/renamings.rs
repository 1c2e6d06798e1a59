//! Configs name modules as transformers does in memory, which is not always as the files do.

use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused};

/// Two MXFP4 layers with the given names. `group_0` quantizes inputs and `group_1` does not, which no tensor shows.
fn draft(model_type: &str, [first, second]: [&str; 2], targets: [Value; 2]) -> Draft {
    let mut draft = Draft::of("../field-checkpoints/llmc-gemma3-renamed-targets");
    let rename = |(name, tensor): (String, HostTensor)| {
        let layer = if name.contains("down_proj") { first } else { second };
        (format!("{layer}.{}", name.rsplit('.').next().unwrap()), tensor)
    };
    draft.tensors = std::mem::take(&mut draft.tensors).into_iter().map(rename).collect();
    draft.config = json!({"model_type": model_type, "quantization_config": draft.config["quantization_config"]});
    let [with_inputs, without] = targets;
    draft.set("config_groups.group_0.targets", with_inputs).set("config_groups.group_1.targets", without)
}

fn quantizes_inputs(draft: &Draft, layers: [&str; 2]) -> Result<[bool; 2]> {
    let checkpoint = draft.open()?;
    let [first, second] = layers.map(|name| checkpoint.layer(name).map(|layer| layer.scheme.input.is_some()));
    Ok([first?, second?])
}

const LLAVA: [&str; 2] = ["language_model.model.layers.0.mlp.down_proj", "language_model.model.layers.1.mlp.down_proj"];
const MIXTRAL: [&str; 2] = ["model.layers.0.block_sparse_moe.experts.0.w2", "model.layers.0.self_attn.q_proj"];

#[test]
fn a_target_selects_its_layer_under_any_of_its_names() {
    let flat = ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"];
    let nested = ["model.language_model.layers.0.mlp.down_proj", "model.language_model.layers.1.mlp.down_proj"];
    for (model_type, layers, target) in [
        ("llava", LLAVA, LLAVA[0]),
        ("llava", LLAVA, nested[0]),
        ("llava", LLAVA, r"re:model\.language_model\.layers\.0\."),
        ("llava", LLAVA, r"re:language_model\.model\.layers\.0\."),
        ("llava", LLAVA, r"re:(?!model\.language_model\.layers\.1\.).*_proj"),
        ("llava", nested, LLAVA[0]),
        ("qwen2_5_vl", flat, r"re:.*language_model.*\.0\."),
        ("qwen3_5", nested, r"re:model\.layers\.0\."),
        ("mixtral", MIXTRAL, r"re:.*mlp\.experts"),
        ("mixtral", MIXTRAL, "re:.*down_proj"),
        ("mixtral", MIXTRAL, "model.layers.0.mlp.experts.0.down_proj"),
        ("nemotron_h", ["backbone.layers.0.mixer.in_proj", "backbone.layers.1.mixer.in_proj"], r"re:model\.layers\.0"),
        ("deepseek_v4", ["layers.0.attn.wq_a", "layers.0.attn.wo_b"], "model.layers.0.self_attn.q_a_proj"),
    ] {
        let draft = draft(model_type, layers, [json!(["Linear"]), json!([target])]);
        assert_eq!(quantizes_inputs(&draft, layers).unwrap(), [false, true], "{target}");
        assert_eq!(draft.open().unwrap().warnings(), [""; 0], "{target}");
    }
}

#[test]
fn patterns_for_the_stored_names_keep_their_meaning() {
    let draft = draft("mixtral", MIXTRAL, [json!(["re:.*_proj"]), json!(["re:.*w[123]"])]);
    let draft = draft.set("ignore", json!(["re:.*down"]));
    assert_eq!(quantizes_inputs(&draft, MIXTRAL).unwrap(), [false, true]);
}

#[test]
fn a_renaming_that_is_not_known_is_refused_or_warned_of() {
    let with = |target: &str| draft("later", LLAVA, [json!(["Linear"]), json!([target])]);
    let checkpoint = with("core.text.blocks.0.mlp.down_proj").open().unwrap();
    assert_refused(checkpoint.layer(LLAVA[0]), &["group_0 or to group_1"]);
    assert!(checkpoint.layer(LLAVA[1]).is_ok());
    assert!(with("core.text.blocks.0.mlp.fc2").open().unwrap().warnings()[0].contains("mlp.fc2"));
    for target in [r"re:core\.text", "FeedForwardLinear"] {
        assert!(with(target).open().unwrap().warnings()[0].contains("group_1"));
    }
    let beside_a_live_one =
        |dead: &str| draft("later", LLAVA, [json!(["Linear"]), json!([dead, r"re:.*\.1\.mlp"])]).open().unwrap();
    assert!(beside_a_live_one(r"re:core\.text.*down_proj").warnings()[0].contains("core"));
    assert_eq!(beside_a_live_one("re:.*gate_up_proj").warnings(), [""; 0]);
}

#[test]
fn exclusions_and_overrides_follow_the_renamings() {
    let ignoring = |entry: &str| draft("llava", LLAVA, [json!(["Linear"]), json!([])]).set("ignore", json!([entry]));
    for entry in ["model.language_model.layers.0.mlp.down_proj", r"re:model\.language_model"] {
        assert_refused(quantizes_inputs(&ignoring(entry), LLAVA), &["ignore"]);
    }
    assert!(quantizes_inputs(&ignoring(r"re:(?!model\.language_model)"), LLAVA).is_ok());

    let wrapped = |name: &str| {
        let mut draft = Draft::of(name);
        let wrap = |(name, tensor)| (format!("language_model.{name}"), tensor);
        draft.tensors = std::mem::take(&mut draft.tensors).into_iter().map(wrap).collect();
        draft.layer.insert_str(0, "language_model.");
        draft
    };
    assert_refused(
        wrapped("modelopt-nvfp4").set("ignore", json!(["model.language_model*"])).dequantize(),
        &["excludes"],
    );
    let gptq = "gptq-w2-asym-g16-borrow";
    let overridden = wrapped(gptq).set("bits", json!(4)).set("dynamic", json!({"+:model.language_model": {"bits": 2}}));
    assert!(overridden.dequantize().unwrap() == Draft::of(gptq).dequantize().unwrap());
}
