//! Settings of each tool that no library-written case has: each is read by its formula, or refused by name.

use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, case};

fn field(name: &str) -> Draft {
    Draft::of(&format!("../field-checkpoints/{name}"))
}

fn draft(quantization: Value) -> Draft {
    Draft::new(json!({"quantization_config": quantization}), "model.fc")
}

fn layer(draft: &Draft) -> Result<Layer> {
    draft.open()?.layer(&draft.layer)
}

#[test]
fn what_bittile_lacks_is_refused_by_name() {
    for (name, path, value, word) in [
        ("autoround-mxfp4", "data_type", json!("mx_int"), "mx_int"),
        ("autoround-mxfp4", "act_data_type", json!("mx_fp4_rceil_v2"), "mx_fp4_rceil_v2"),
        ("autoround-mxfp4", "packing_format", json!("auto_round:fake"), "auto_round:fake"),
        ("autoround-w3-pattern-w6", "packing_format", json!("auto_round:auto_awq"), "auto_awq"),
        ("autoround-w3-pattern-w6", "act_bits", json!(8), "act_bits"),
        ("autoround-w3-pattern-w6", "rotation_config", json!({"block_size": 32}), "rotation_config"),
        ("bitnet-bitlinear", "use_rms_norm", json!(true), "use_rms_norm"),
        ("bitnet-bitlinear", "quantization_mode", json!("online"), "online"),
        ("bnb-fp4", "load_in_8bit", json!(true), "LLM.int8()"),
        ("modelopt-int4-awq", "quant_algo", json!("mxfp4"), "MXFP4"),
        ("quark-uint4", "algo_config", json!([{"name": "rotation", "r4": true}]), "r4"),
        ("quark-uint4", "export.weight_format", json!("fake_quantized"), "fake_quantized"),
        ("quark-uint4", "global_quant_config.weight.ch_axis", json!(0), "ch_axis 0"),
        ("quark-uint4", "global_quant_config.weight.zero_point_type", json!("float32"), "zero_point_type"),
        ("quark-uint4", "global_quant_config.input_tensors", json!({"dtype": "fp6_e2m3"}), "fp6_e2m3"),
        ("quark-uint4", "global_quant_config.output_tensors", json!({"dtype": "int8"}), "output_tensors"),
    ] {
        assert_refused(layer(&field(name).set(path, value)), &[word, "not supported"]);
    }
    assert_refused(field("bitnet-bitlinear").edit("weight", |bytes| bytes[0] = 3).dequantize(), &["not -1, 0 or 1"]);
    assert_refused(field("bnb-fp4").edit("weight.quant_map", |bytes| bytes[11] = 0).dequantize(), &["quant_map"]);
    assert_refused(field("torchao-int3-asymmetric").dequantize(), &["metadata"]);
    let other_version = field("autoround-w3-pattern-w6").set("packing_format", json!("auto_round"));
    assert_refused(other_version.dequantize(), &["every zero point"]);
}

#[test]
fn a_scale_that_multiplies_bitnet_s_output_multiplies_its_bias() {
    let read = |class: &str| {
        let draft =
            draft(json!({"quant_method": "bitnet", "linear_class": class})).put("weight", DType::U8, &[1, 1], &[146.0]);
        let layer =
            layer(&draft.put("weight_scale", DType::F32, &[1], &[4.0]).put("bias", DType::F32, &[4], &[1.0; 4]))
                .unwrap();
        (layer.weights.dequantize().unwrap(), layer.bias.unwrap()[0])
    };
    assert_eq!(read("autobitlinear"), (vec![4.0, -4.0, 0.0, 4.0], 4.0));
    assert_eq!(read("bitlinear"), (vec![0.25, -0.25, 0.0, 0.25], 1.0));
}

#[test]
fn blocks_start_again_at_each_shard_even_where_their_count_hides_it() {
    let mut draft = draft(json!({"quant_method": "fp8", "weight_block_size": [4, 4]}));
    draft.layer = "model.qkv_proj".into();
    let mut draft =
        draft.put("weight", DType::E4m3, &[6, 1], &[1.0; 6]).put("weight_scale_inv", DType::F32, &[2, 1], &[1.0, 2.0]);
    assert_eq!(draft.dequantize().unwrap(), [1.0, 1.0, 1.0, 1.0, 2.0, 2.0]);
    (draft.config["attention_projection_layout"], draft.config["num_key_value_heads"]) = (json!("fused_qkv"), json!(2));
    assert_eq!(draft.dequantize().unwrap(), [1.0, 1.0, 1.0, 2.0, 2.0, 2.0]);
}

#[test]
fn inputs_of_fp8_blocks_round_as_deepgemm_s_unless_the_model_is_narrower_than_its_block() {
    for (width, rounding) in [(64, Rounding::Standard), (128, Rounding::DeepGemm)] {
        let draft = draft(json!({"quant_method": "fp8", "weight_block_size": [128, 128]}));
        let mut draft =
            draft.put("weight", DType::E4m3, &[1, 1], &[1.0]).put("weight_scale_inv", DType::F32, &[1, 1], &[1.0]);
        draft.config["hidden_size"] = json!(width);
        assert_eq!(layer(&draft).unwrap().scheme.input.unwrap().rounding, rounding);
    }
}

#[test]
fn fp4_under_fp8_needs_the_config_to_say_so() {
    let with = |key: &str, value: &str| {
        let draft = draft(json!({"quant_method": "fp8", "weight_block_size": [128, 128], key: value}));
        draft
            .put("weight", DType::U8, &[1, 16], &[f32::from(0xA7u8); 16])
            .put("weight_scale", DType::U8, &[1, 1], &[128.0])
            .dequantize()
    };
    assert_eq!(with("expert_dtype", "fp4").unwrap(), [12.0, -2.0].repeat(16));
    assert_eq!(with("store_dtype", "mxfp4").unwrap(), [12.0, -2.0].repeat(16));
    assert_refused(with("fmt", "e4m3"), &["F8_E4M3"]);
}

/// DeepSeek-V4's names: one layer in fp8 blocks, and an expert of a draft model in MXFP4.
fn deepseek_v4(method: &str) -> Draft {
    let quantization = json!({"quant_method": method, "weight_block_size": [32, 32], "scale_fmt": "ue8m0"});
    let draft =
        Draft::new(json!({"model_type": "deepseek_v4", "quantization_config": quantization}), "layers.0.attn.wkv");
    let mut draft = draft.put("weight", DType::E4m3, &[1, 32], &[3.0; 32]).put("scale", DType::U8, &[1, 1], &[128.0]);
    draft.layer = "mtp.0.ffn.experts.0.w1".into();
    draft.put("weight", DType::U8, &[1, 16], &[f32::from(0xA7u8); 16]).put("scale", DType::U8, &[1, 1], &[128.0])
}

#[test]
fn deepseek_v4_s_experts_are_fp4_unless_its_config_says_otherwise() {
    let mut draft = deepseek_v4("fp8");
    assert_eq!(draft.dequantize().unwrap(), [12.0, -2.0].repeat(16));
    draft.config["expert_dtype"] = json!("fp8");
    assert_refused(draft.dequantize(), &["F8_E4M3"]);
    assert_refused(deepseek_v4("fp8").set("expert_dtype", json!("fp8")).dequantize(), &["F8_E4M3"]);
}

#[test]
fn nvfp4_experts_load_beside_the_layers_that_stayed_in_fp8() {
    let with = |method, [codes, global, input]: [&str; 3], scale: f32| {
        let mut draft = deepseek_v4(method).set("moe_quant_algo", json!("NVFP4")).set("group_size", json!(16));
        draft.layer = "layers.0.ffn.experts.0.w1".into();
        let draft = draft.put(codes, DType::U8, &[1, 16], &[f32::from(0xA7u8); 16]);
        let draft = draft.put("weight_scale", DType::E4m3, &[1, 2], &[1.0, 2.0]);
        draft.put(global, DType::F32, &[], &[scale]).put(input, DType::F32, &[], &[3.0])
    };
    let modelopt = |method| with(method, ["weight", "weight_scale_2", "input_scale"], 0.25);
    let listed = |name: &str| {
        let draft = modelopt("fp8").set("quant_algo", json!("MIXED_PRECISION"));
        let draft = draft.set("ignore", json!(["*.attn.*", "mtp.*"]));
        draft.set("quantized_layers", json!({name: {"quant_algo": "NVFP4", "group_size": 16}}))
    };
    let packed = with("mxfp8", ["weight_packed", "weight_global_scale", "input_global_scale"], 4.0);
    let beside = modelopt("fp8").set("moe_quant_algo", Value::Null);
    std::fs::write(beside.path("hf_quant_config.json"), r#"{"quantization": {"moe_quant_algo": "NVFP4"}}"#).unwrap();
    for (draft, rounding) in [
        (listed("layers.0.ffn.experts"), Rounding::ModelOptNvfp4),
        (modelopt("mxfp8"), Rounding::ModelOptNvfp4),
        (beside, Rounding::ModelOptNvfp4),
        (packed.set("moe_quant_format", json!("nvfp4-pack-quantized")), Rounding::Nvfp4),
    ] {
        let (checkpoint, expert) = (draft.open().unwrap(), layer(&draft).unwrap());
        let weights = |name| checkpoint.layer(name).unwrap().weights.dequantize().unwrap();
        assert_eq!(expert.weights.dequantize().unwrap(), [[1.5, -0.25].repeat(8), [3.0, -0.5].repeat(8)].concat());
        assert_eq!((expert.scheme.input.unwrap().rounding, expert.input.global), (rounding, 3.0));
        assert_eq!(weights("layers.0.attn.wkv"), [6.0; 32]);
        assert_eq!(weights("mtp.0.ffn.experts.0.w1"), [12.0, -2.0].repeat(16));
        assert_eq!(checkpoint.warnings(), [""; 0]);
    }
    assert_refused(layer(&listed("layers.1.ffn.experts")), &["weight_scale"]);
    assert_refused(layer(&modelopt("fp8").set("moe_quant_algo", json!("INT4"))), &["moe_quant_algo", "INT4"]);
    assert_refused(layer(&modelopt("fp8").set("moe_quant_format", json!("other"))), &["moe_quant_format"]);
}

#[test]
fn mixed_precision_gives_each_layer_its_listed_algorithm() {
    let with = |name: &str| {
        let layers = json!({"model.fc2": {"quant_algo": "FP8"}, name: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}});
        let draft =
            draft(json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}));
        layer(&draft.put("weight", DType::E4m3, &[2, 1], &[1.0; 2]).put("weight_scale", DType::F32, &[2], &[2.0, 3.0]))
    };
    for name in ["model.fc", "model.fc.\0modelopt_name_sentinel", "model.*"] {
        assert_eq!(with(name).unwrap().scheme.to_string(), "w=e4m3:channel:f32,a=e4m3:token,out=bf16");
    }
    assert_refused(with("model.f"), &["quantized_layers"]);
}

#[test]
fn settings_that_name_no_layer_of_mlx_get_a_warning() {
    let (folder, source) = (tempfile::tempdir().unwrap(), case("../field-checkpoints/mlx-affine-w4"));
    std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let config = std::fs::read_to_string(source.join("config.json")).unwrap();
    std::fs::write(folder.path().join("config.json"), config.replace("down_proj", "fc2")).unwrap();
    assert!(matches!(Checkpoint::open(folder.path()).unwrap().warnings(), [only] if only.contains("mlp.fc2")));
}

#[test]
fn a_layer_of_mlx_whose_width_shows_other_bits_than_the_default_is_refused() {
    let (folder, source) = (tempfile::tempdir().unwrap(), case("../field-checkpoints/mlx-affine-w4"));
    std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let config = std::fs::read_to_string(source.join("config.json")).unwrap();
    let read = |width: u32| {
        let config = config.replacen('{', &format!("{{\"hidden_size\": {width},"), 1);
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        Checkpoint::open(folder.path()).and_then(|checkpoint| checkpoint.layer("model.layers.0.self_attn.q_proj"))
    };
    assert_eq!(read(192).unwrap().weights.cols(), 192);
    assert!(read(96).unwrap_err().to_string().contains("it has 192 inputs, and the model 96"));
}
