//! No tensor and no config key is passed over in silence.

use bittile_formats::check::{self, Options, WeightSource};
use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, cases};

const CT: &str = "ct-w4-sym-g128";
const GPTQ: &str = "gptq-w2-asym-g16-borrow";
const AWQ: &str = "awq-w4-g64";
const FP8: &str = "fp8-block-ue8m0-ragged";
const QUARK: &str = "../field-checkpoints/quark-awq-int4-signed";
const REPACKED: &str = "../field-checkpoints/llmc-gptoss-repacked";

fn with_tensor(mut draft: Draft, name: &str, dtype: DType, shape: &[usize]) -> Draft {
    let tensor = HostTensor::from_f32(dtype, shape, &vec![1.0; shape.iter().product()]).unwrap();
    draft.tensors.insert(name.replace("LAYER", &draft.layer), tensor);
    draft
}

fn read_all(checkpoint: &Checkpoint) -> Result<Vec<Layer>> {
    checkpoint.layer_names().iter().map(|name| checkpoint.layer(name)).collect()
}

#[test]
fn the_reference_cases_load_without_a_warning() {
    for case in cases() {
        assert_eq!(Checkpoint::open(&case).unwrap().warnings(), [""; 0], "{case:?}");
    }
}

#[test]
fn a_tensor_that_may_matter_is_named_by_whatever_goes_through_the_layers() {
    for (name, dtype, shape) in [
        ("LAYER.lora_A.weight", DType::Bf16, &[2, 8][..]),
        ("LAYER_lora_A.weight", DType::Bf16, &[2, 8]),
        ("LAYER.input_scale", DType::F32, &[8]),
        ("LAYER.output_scale", DType::F32, &[8]),
        ("mlp.experts.gate_up_proj_packed", DType::U8, &[64]),
        ("LAYER.R4_input.weight", DType::F32, &[8, 8]),
        ("LAYER.input_quantizer._pre_quant_scale", DType::F32, &[8]),
        ("LAYER_bias", DType::F32, &[8]),
        ("LAYER", DType::Bf16, &[8, 8]),
        ("mlp.experts.w13_weight", DType::E4m3, &[2, 8, 8]),
        ("mlp.experts.w2_codes", DType::I32, &[2, 8, 8]),
        ("mlp.experts.down_proj.packed", DType::I32, &[2, 8, 8]),
        ("mlp.experts.down_proj_weight_scale", DType::F32, &[2]),
        ("mlp.mixer.up_proj_blocks", DType::U8, &[2, 8, 1, 16]),
        ("attn.in_proj_weight", DType::I8, &[8, 8]),
        ("attn.o_proj._weight_data", DType::E4m3, &[8, 8]),
        ("attn.o_proj.weight.absmax", DType::F32, &[8]),
        ("attn.o_proj.W_q", DType::U8, &[8, 8]),
        ("attn.o_proj.B", DType::I32, &[8, 8]),
        ("embed_tokens.weight", DType::I32, &[8, 8]),
        ("codes", DType::I8, &[8, 8]),
    ] {
        let draft = with_tensor(Draft::of(CT), name, dtype, shape);
        let (checkpoint, word) = (draft.open().unwrap(), name.trim_start_matches("LAYER").trim_start_matches('.'));
        assert_refused(read_all(&checkpoint), &[word, "not supported"]);
        assert_refused(checkpoint.dequantize_to(draft.path("out.safetensors")), &[word]);
        assert_refused(check::checksum(&[(Default::default(), &checkpoint)], &Options::default()), &[word]);
        assert!(checkpoint.layer("model.layers.3.self_attn.q_proj").is_ok(), "{name}");
    }
}

#[test]
fn masks_indices_and_records_are_no_layers() {
    let mut draft = Draft::of(CT);
    for (name, dtype, shape) in [
        ("h.0.attn.bias", DType::U8, &[1, 1, 4, 4][..]),
        ("embeddings.position_ids", DType::I32, &[1, 8]),
        ("ffn.gate.tid2eid", DType::I32, &[8, 2]),
        ("tokenizer_json", DType::U8, &[64]),
        ("mlp.act.scales", DType::F16, &[8]),
        ("LAYER_norm.weight", DType::Bf16, &[8]),
        ("self_attn.k_zero_point", DType::I8, &[8, 1, 1]),
        ("LAYER.input_scale", DType::F32, &[1]),
        ("LAYER.k_bias", DType::Bf16, &[1, 2, 1, 4]),
        ("LAYER.weight_quantizer._amax", DType::F32, &[]),
        ("LAYER.placeholder", DType::F32, &[0]),
    ] {
        draft = with_tensor(draft, name, dtype, shape);
    }
    let checkpoint = draft.open().unwrap();
    assert_eq!((read_all(&checkpoint).unwrap().len(), checkpoint.warnings().len()), (2, 0));
    assert!(checkpoint.names().iter().all(|name| checkpoint.entry(name).is_ok()));
}

#[test]
fn an_input_scale_beside_a_plain_weight_gets_a_warning() {
    let draft = with_tensor(Draft::of(CT), "lm_head.weight", DType::Bf16, &[8, 8]);
    let checkpoint = with_tensor(draft, "lm_head.input_scale", DType::F32, &[1]).open().unwrap();
    assert!(checkpoint.warnings()[0].contains("lm_head.input_scale"));
}

#[test]
fn biases_beside_experts_are_used_only_where_their_order_is_known() {
    let checkpoint = Draft::of(REPACKED).open().unwrap();
    assert!(checkpoint.names().contains(&"model.layers.0.mlp.experts.1.up_proj.bias".to_owned()));

    let mut draft = Draft::of(REPACKED);
    draft.config["model_type"] = json!("qwen3_moe");
    assert_refused(draft.open().unwrap().layer("model.layers.0.mlp.experts.0.up_proj"), &["gate_up_proj_bias"]);

    let name = "model.layers.17.block_sparse_moe.experts.down_proj_bias";
    assert_refused(with_tensor(Draft::of("ct-moe-mixtral-w5"), name, DType::F32, &[4, 96]).dequantize(), &[name]);
}

#[test]
fn keys_that_change_the_arithmetic_are_refused() {
    for (name, path, value) in [
        (CT, "fp8_dtype_flavor", json!("float8_e4m3fnuz")),
        (CT, "config_groups.group_0.weights.sub_block_structure", json!([1, 8])),
        (GPTQ, "activation", json!({"method": "fp8"})),
        (GPTQ, "act_bits", json!(8)),
        (GPTQ, "data_type", json!("mx_fp")),
        (GPTQ, "rotation_config", json!({"block_size": 32})),
        (AWQ, "rotation", json!("hadamard")),
        (AWQ, "pack_method", json!("spiral")),
        (AWQ, "extra_config", json!({"lm_head": {"bits": 8}})),
        (FP8, "fmt", json!("float8_e4m3fnuz")),
        (FP8, "weight_scale_semantics", json!("inverse")),
        (FP8, "act_bits", json!(16)),
        (FP8, "act_data_type", json!("int")),
        (FP8, "act_dynamic", json!(false)),
        (FP8, "act_group_size", json!(32)),
        (AWQ, "checkpoint_format", json!("marlin")),
        (AWQ, "extra_config", json!({"lm_head": {"bits": 4, "act_bits": 8}})),
        ("modelopt-nvfp4", "has_zero_point", json!(true)),
    ] {
        assert_refused(Draft::of(name).set(path, value).open(), &[path.rsplit('.').next().unwrap(), "not supported"]);
    }
}

#[test]
fn harmless_keys_are_silent_and_unknown_ones_get_a_warning() {
    let auto_round = json!({
        "autoround_version": "0.16.1", "provider": "auto-round", "data_type": "int", "iters": 1000, "act_bits": 16,
        "extra_config": {"mlp.gate": {"bits": 16, "data_type": "fp"}, "lm_head": {"data_type": "int", "act_dynamic": true}},
    });
    for (name, keys) in [
        (GPTQ, auto_round.clone()),
        (GPTQ, json!({"damp_percent": 0.1, "exllama_config": {"version": 1}, "model_file_base_name": "model"})),
        (GPTQ, json!({"extra_config": {"lm_head": {"bits": 8}}, "dynamic": {"+:lm_head": {"bits": 8}}})),
        ("modelopt-nvfp4", json!({"lora_rank": 0})),
        (AWQ, auto_round),
        (AWQ, json!({"backend": "autoawq", "do_fuse": false, "a_later_key": null})),
        (FP8, json!({"fmt": "float8_e4m3fn", "act_per_tensor": false, "kv_cache_scheme": "static"})),
    ] {
        let add = |draft: Draft, (key, value): (&String, &Value)| draft.set(key, value.clone());
        let draft = keys.as_object().unwrap().iter().fold(Draft::of(name), add);
        assert_eq!(draft.open().unwrap().warnings(), [""; 0]);
        assert!(draft.dequantize().unwrap() == Draft::of(name).dequantize().unwrap());
    }
    let top = [CT, GPTQ, AWQ, FP8, "modelopt-nvfp4", "gptoss-mxfp4"].map(|name| (name, "twist"));
    let nested = [
        (CT, "config_groups.group_0.twist"),
        (CT, "config_groups.group_0.weights.twist"),
        ("ct-w4a4-int", "config_groups.group_0.input_activations.twist"),
        ("modelopt-nvfp4", "quantization.twist"),
        (QUARK, "export.twist"),
    ];
    for (name, path) in top.into_iter().chain(nested) {
        let checkpoint = Draft::of(name).set(path, json!(false)).open().unwrap();
        assert!(matches!(checkpoint.warnings(), [only] if only.contains("\"twist\"")), "{name} {path}");
        read_all(&checkpoint).unwrap();
    }
}

#[test]
fn symmetric_awq_is_signed_only_where_config_and_zero_points_agree() {
    let signed = Draft::of(QUARK).dequantize().unwrap();
    let anonymous = |draft: Draft| draft.set("pack_method", Value::Null).set("export", Value::Null);
    let unsigned = || {
        let flip = |bytes: &mut [u8]| bytes.iter_mut().for_each(|byte| *byte ^= 0x88);
        Draft::of(QUARK).edit("qweight", flip).edit("qzeros", flip)
    };
    assert!(unsigned().dequantize().unwrap() == signed && anonymous(unsigned()).dequantize().unwrap() == signed);
    assert_refused(anonymous(Draft::of(QUARK)).dequantize(), &["zero_point", "signed"]);
}

#[test]
fn fp8_with_a_null_activation_scheme_quantizes_only_weights() {
    let config = json!({"quantization_config": {"quant_method": "fp8", "activation_scheme": null}});
    let draft = Draft::new(config, "fc").put("weight", DType::E4m3, &[1, 1], &[3.0]);
    let checkpoint = draft.put("weight_scale", DType::F32, &[], &[0.5]).open().unwrap();
    assert_eq!(checkpoint.layer("fc").unwrap().scheme.input, None);
}

#[test]
fn gptq_takes_from_its_side_file_what_the_config_dropped() {
    let with_side = |draft: Draft, side: Value| {
        std::fs::write(draft.path("quantize_config.json"), side.to_string()).unwrap();
        draft.dequantize()
    };
    let v2 = || Draft::of(GPTQ).set("checkpoint_format", json!("gptq_v2")).set("format", Value::Null);
    let dropped = v2().set("checkpoint_format", Value::Null);
    assert!(with_side(dropped, json!({"checkpoint_format": "gptq_v2"})).unwrap() == v2().dequantize().unwrap());
    assert_refused(with_side(v2(), json!({"checkpoint_format": "gptq"})), &["quantize_config.json says"]);
    assert_refused(with_side(v2(), json!({"rotation": "hadamard"})), &["rotation"]);
}

#[test]
fn side_files_and_outer_configs_are_accounted_for_too() {
    for (name, file, side, word) in [
        (AWQ, "quantize_config.json", json!({"rotation": "hadamard"}), "rotation"),
        ("modelopt-nvfp4", "hf_quant_config.json", json!({"quantization": {"lora_rank": 8}}), "lora_rank"),
        ("modelopt-nvfp4", "hf_quant_config.json", json!({"quantization": {"quant_algo": "FP8"}}), "json says"),
    ] {
        let draft = Draft::of(name);
        std::fs::write(draft.path(file), side.to_string()).unwrap();
        assert_refused(draft.dequantize(), &[word]);
    }
    let mut draft = Draft::of(CT);
    draft.config["text_config"] = json!({"quantization_config": draft.config["quantization_config"]});
    assert_refused(draft.set("transform_config", json!({"fused": true})).open(), &["transform"]);
}

#[test]
fn model_opts_groups_must_agree_with_its_algorithm() {
    for inputs in [Value::Null, json!({"type": "int"}), json!({"num_bits": 8}), json!({"symmetric": false})] {
        let draft = Draft::of("modelopt-nvfp4").set("config_groups.group_0.input_activations", inputs);
        assert_refused(draft.dequantize(), &["quant_algo", "input_activations"]);
    }
    let offset = Draft::of("modelopt-nvfp4").put("input_zero_point", DType::F32, &[], &[7.0]);
    assert_refused(offset.dequantize(), &["input_zero_point"]);
}

#[test]
fn adapters_beside_a_wrapped_layer_and_codes_beside_a_scale_are_refused() {
    let mut draft = Draft::of(AWQ);
    let (layer, wrapped) = (draft.layer.clone(), format!("{}.base_layer", draft.layer));
    draft.tensors =
        draft.tensors.iter().map(|(name, tensor)| (name.replace(&layer, &wrapped), tensor.clone())).collect();
    assert!(draft.open().unwrap().layer(&wrapped).is_ok());
    let adapted = with_tensor(draft, "LAYER.lora_A.default.weight", DType::F16, &[2, 8]);
    assert_refused(adapted.open().unwrap().layer(&wrapped), &["lora_A"]);

    let marlin = with_tensor(with_tensor(Draft::of(CT), "c_attn.B", DType::I32, &[8, 8]), "c_attn.s", DType::F16, &[8]);
    assert_refused(read_all(&marlin.open().unwrap()), &["c_attn.B"]);
}

#[test]
fn an_integer_is_no_scale_or_bias() {
    let draft = || Draft::of("ct-w8a8-static-asym");
    assert_refused(draft().put("input_scale", DType::U8, &[1], &[121.0]).dequantize(), &["input_scale", "floating"]);
    assert_refused(draft().put("bias", DType::I8, &[64], &[1.0; 64]).dequantize(), &["bias", "floating"]);
}
