//! Checkpoints as people really have them: other config forms, other folder layouts, whole models.

use std::fs;

use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, case};

const GROUP: &str = "config_groups.group_0";

fn first_weight(path: impl AsRef<std::path::Path>) -> Vec<f32> {
    let checkpoint = Checkpoint::open(path).unwrap();
    checkpoint.layer(&checkpoint.layer_names()[0]).unwrap().weights.dequantize().unwrap()
}

#[test]
fn a_side_file_stands_in_for_the_quantization_config() {
    let modelopt = json!({"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}});
    for (name, file, side) in [
        ("gptq-w2-asym-g16-borrow", "quantize_config.json", json!({"bits": 2, "group_size": 16, "sym": false})),
        (
            "awq-w4-g64",
            "quant_config.json",
            json!({"w_bit": 4, "q_group_size": 64, "zero_point": true, "version": "GEMM"}),
        ),
        ("awq-w4-g64", "quantize_config.json", json!({"bits": 4, "group_size": 64})),
        ("modelopt-nvfp4", "hf_quant_config.json", modelopt),
    ] {
        let mut draft = Draft::of(name);
        draft.config["quantization_config"] = Value::Null;
        assert_refused(draft.open(), &["config.json", "no quantization_config", &draft.layer]);
        fs::write(draft.path(file), side.to_string()).unwrap();
        assert!(draft.dequantize().unwrap() == first_weight(case(name)), "{name}");
    }
}

fn gptq(format: &str, stored_zeros: u32) -> Draft {
    let config = json!({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 8, "checkpoint_format": format}});
    let mut draft = Draft::new(config, "mlp.up_proj").put("scales", DType::F16, &[1, 8], &[0.5; 8]);
    draft.tensors.insert("mlp.up_proj.qweight".into(), HostTensor::new(DType::I32, &[1, 8], vec![0x99; 32]).unwrap());
    draft.tensors.insert("mlp.up_proj.qzeros".into(), HostTensor::from_i32(&[1, 1], &[stored_zeros as i32]).unwrap());
    draft
}

#[test]
fn gptq_v1_stores_the_zero_point_less_one() {
    assert_eq!(gptq("gptq", 0x7777_7777).dequantize().unwrap(), [0.5; 64]);
    assert_eq!(gptq("gptq_v2", 0x8888_8888).dequantize().unwrap(), [0.5; 64]);
    assert_refused(gptq("gptq", 0x8888_8888).dequantize(), &["mlp.up_proj", "gptq_v2"]);
    assert_eq!(gptq("gptq", 0x7777_7776).dequantize().unwrap()[7..9], [1.0, 0.5]);
}

#[test]
fn gptq_overrides_apply_in_the_order_of_the_file() {
    let with = |dynamic: &str| {
        let draft = gptq("gptq", 0x7777_7777).set("bits", json!(8)).set("dynamic", json!("HERE"));
        draft.save();
        fs::write(draft.path("config.json"), draft.config.to_string().replace("\"HERE\"", dynamic)).unwrap();
        Checkpoint::open(draft.path(""))?.layer(&draft.layer)?.weights.dequantize()
    };
    assert_eq!(with(r#"{"-:up": {}, "m.*up_": {"bits": 4}, "+:.*": {"bits": 2}}"#).unwrap(), [0.5; 64]);
    assert_refused(with(r#"{"-:mlp\\.": {}}"#), &["excludes it"]);
    assert_refused(with("{}"), &["qzeros", "config.json"]);
}

#[test]
fn names_outrank_patterns_and_patterns_outrank_classes() {
    let bits = |three: Value, four: Value, ignore: Value| {
        let draft = Draft::of("ct-w3-asym-g32");
        let mut other = draft.config["quantization_config"]["config_groups"]["group_0"].clone();
        (other["weights"]["num_bits"], other["targets"]) = (json!(4), four);
        let draft = draft.set("config_groups.a", other).set(&format!("{GROUP}.targets"), three);
        let draft = draft.set("format", json!("mixed-precision")).set("ignore", ignore);
        draft.open()?.layer(&draft.layer).map(|layer| layer.scheme.weights.code.bits())
    };
    let name = Draft::of("ct-w3-asym-g32").layer;
    let parent = name.rsplit_once('.').unwrap().0;
    assert_eq!(bits(json!([name]), json!(["re:.*", "Linear"]), json!([parent])).unwrap(), 3);
    assert_eq!(bits(json!([r"re:(?!lm_head).*_proj\Z"]), json!(["Linear"]), json!(["re:layers"])).unwrap(), 3);
    assert_eq!(bits(json!(["re:.*"]), json!(["re:model"]), json!([])).unwrap(), 3);
    assert_refused(bits(json!(["Linear"]), json!(["re:model"]), json!([])), &[&name, "4 bits"]);
    assert_refused(bits(json!(["Linear"]), json!([]), json!(["re:model"])), &[&name, "ignore"]);
    assert_refused(bits(json!(["re:proj"]), json!([]), json!([])), &[&name, "no group"]);
}

#[test]
fn the_release_decides_the_packing_only_where_the_width_cannot() {
    let last = |version: Value| {
        let draft =
            Draft::of("ct-w3-asym-g32").set(&format!("{GROUP}.weights.symmetric"), json!(true)).set("version", version);
        let draft = draft.without("weight_zero_point").put("weight_shape", DType::I32, &[2], &[1.0, 11.0]);
        let draft = draft.put("weight_packed", DType::I32, &[1, 2], &[0.0, 1.0]).put(
            "weight_scale",
            DType::Bf16,
            &[1, 1],
            &[1.0],
        );
        draft.dequantize().unwrap()[10]
    };
    assert_eq!(
        [json!("0.18.0"), json!("0.17.1.a2026"), json!("0.9.3"), Value::Null].map(last),
        [0.0, -3.0, -3.0, -3.0]
    );
}

#[test]
fn a_whole_model_keeps_its_plain_tensors_plain() {
    let mut draft = Draft::of("ct-w4-sym-g128").set("kv_cache_scheme", json!({"num_bits": 8, "type": "float"}));
    draft = draft.set("sparsity_config", json!({"format": "dense"})).put("k_scale", DType::Bf16, &[1], &[1.0]);
    for (name, shape) in
        [("model.embed_tokens.weight", &[2, 4][..]), ("model.norm.weight", &[8]), ("lm_head.weight", &[2, 4])]
    {
        draft.tensors.insert(name.into(), HostTensor::from_f32(DType::Bf16, shape, &[1.0; 8]).unwrap());
    }
    draft.config = json!({"model_type": "llava", "text_config": draft.config});
    let checkpoint = draft.open().unwrap();
    assert_eq!(checkpoint.layer_names(), ["model.layers.3.mlp.down_proj", "model.layers.3.self_attn.q_proj"]);
    assert_eq!(checkpoint.layer(&draft.layer).unwrap().scheme.to_string(), "w=int4:g128,a=bf16");
    assert_refused(checkpoint.layer("lm_head"), &["lm_head is not quantized"]);
    assert_refused(checkpoint.layer("q_proj"), &["model.layers.3.self_attn.q_proj"]);
}

#[test]
fn configs_from_python_and_windows_are_read() {
    let draft = Draft::of("ct-w6-sym-g32-f16");
    draft.save();
    let text = format!("{{\"limit\": [0.0, Infinity], \"note\": \"a, NaN\",\r\n{}", &draft.config.to_string()[1..]);
    let utf16 = format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{FEFF}{text}").into_bytes(), utf16] {
        fs::write(draft.path("config.json"), bytes).unwrap();
        assert_eq!(Checkpoint::open(draft.path("config.json")).unwrap().dtype(), DType::F16);
    }
}

#[cfg(unix)]
#[test]
fn a_hub_cache_of_links_opens_from_any_of_its_paths() {
    let (source, root) = (case("ct-w3-asym-g32"), tempfile::tempdir().unwrap());
    let at = |path: &str| root.path().join(path);
    ["blobs", "refs", "snapshots/abc"].iter().for_each(|folder| fs::create_dir_all(at(folder)).unwrap());
    fs::write(at("refs/main"), "abc").unwrap();
    for (blob, file) in ["config.json", "model.safetensors"].iter().enumerate() {
        fs::copy(source.join(file), at(&format!("blobs/{blob}"))).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), at("snapshots/abc").join(file)).unwrap();
    }
    for path in ["", "snapshots/abc", "snapshots/abc/model.safetensors"] {
        assert!(first_weight(at(path)) == first_weight(&source));
    }
}

#[test]
fn shards_are_found_through_the_index() {
    let draft = Draft::of("ct-w3-asym-g32");
    let (folder, mut map) = (draft.save(), json!({}));
    for (shard, (name, tensor)) in draft.tensors.iter().enumerate() {
        let file = format!("model-0000{shard}-of-00004.safetensors");
        TensorFile::write(draft.path(&file), &[(name, tensor)]).unwrap();
        map[name] = json!(file);
    }
    fs::remove_file(draft.path("model.safetensors")).unwrap();
    assert_refused(Checkpoint::open(folder), &["model.safetensors.index.json is missing"]);
    fs::write(draft.path("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    assert!(first_weight(folder) == first_weight(case("ct-w3-asym-g32")));
    fs::remove_file(draft.path("model-00002-of-00004.safetensors")).unwrap();
    assert_refused(Checkpoint::open(folder), &["model-00002-of-00004.safetensors", "missing", &draft.layer]);
    let outside = json!({"weight_map": {"x": "../other.safetensors"}});
    fs::write(draft.path("model.safetensors.index.json"), outside.to_string()).unwrap();
    assert_refused(Checkpoint::open(folder), &["outside"]);
}

#[test]
fn fp8_without_blocks_has_one_scale() {
    let config = json!({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}});
    let draft = Draft::new(config, "fc").put("weight", DType::E4m3, &[1, 2], &[3.0, -448.0]);
    let draft = draft.put("weight_scale", DType::F32, &[], &[0.5]).put("input_scale", DType::F32, &[], &[0.25]);
    let layer = draft.open().unwrap().layer("fc").unwrap();
    assert_eq!(reference::linear(&layer, &[1000.0, 1.0]).unwrap(), [112.0 * 1.5 - 224.0]);
}
