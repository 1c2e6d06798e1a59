//! MoE blocks: read from checkpoints, routed, computed and cut.

use bittile_formats::reference::{activate, moe, relative_l2, route, router_logits};
use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, case, cases, expected, values};

#[test]
fn blocks_route_and_compute_as_transformers_does_whole_and_sharded() {
    let mut blocks = 0;
    for case in cases() {
        let (checkpoint, expected) = (Checkpoint::open(&case).unwrap(), expected(&case));
        for name in checkpoint.moe_names() {
            let (block, x) = (checkpoint.moe(&name).unwrap(), values(&expected, &name, "moe_input"));
            let close = |actual: &[f64], suffix| relative_l2(actual, &values(&expected, &name, suffix)) < 1e-6;
            let routing = route(&block.router, &x).unwrap();
            assert!(close(&router_logits(&block.router, &x).unwrap(), "router_logits"), "{case:?}");
            assert_eq!(routing.ids, expected.get(&format!("{name}.topk_ids")).unwrap().to_i32().unwrap(), "{case:?}");
            assert!(relative_l2(&routing.weights, &values(&expected, &name, "topk_weights")) < 1e-6, "{case:?}");
            assert!(close(&moe(&block, &x, &routing).unwrap(), "moe_output"), "{case:?}");
            for shard in [MoeBlock::shard_experts, MoeBlock::shard_inner] {
                let parts =
                    (0..3).map(|index| moe(&shard(&block, Rank { index, count: 3 }).unwrap(), &x, &routing).unwrap());
                let sum = parts.reduce(|a, b| a.iter().zip(b).map(|(a, b)| a + b).collect()).unwrap();
                assert!(close(&sum, "moe_output"), "{case:?}");
            }
            blocks += 1;
        }
    }
    assert!(blocks >= 2);
}

#[test]
fn a_slot_without_an_expert_adds_nothing() {
    let checkpoint = Checkpoint::open(case("gptoss-mxfp4")).unwrap();
    let block = checkpoint.moe(&checkpoint.moe_names()[0]).unwrap();
    let run = |block: &MoeBlock, ids: [i32; 2]| {
        moe(block, &vec![0.5; block.hidden()], &Routing { top_k: 2, ids: ids.into(), weights: vec![1.0; 2] }).unwrap()
    };
    assert_eq!(run(&block, [-1, 99]), vec![0.0; block.hidden()]);
    assert_eq!(run(&block.select_experts(&[3, 0]).unwrap(), [3, 1]), run(&block, [3, -1]));
    assert_refused(block.select_experts(&[1, 1]), &["twice"]);
}

#[test]
fn the_choice_bias_chooses_but_does_not_weigh() {
    let weight = HostTensor::from_f32(DType::F32, &[4, 1], &[3.0, -9.0, 0.0, 0.0]).unwrap();
    let mut router =
        Router::new(weight, RouterKind::GroupedSigmoid { groups: 2, kept_groups: 1, renormalize: false }, 2);
    (router.choice_bias, router.scale) = (Some(vec![0.0, 0.0, 0.0, 0.1]), 3.0);
    assert_eq!(route(&router, &[1.0]).unwrap(), Routing { top_k: 2, ids: vec![3, 2], weights: vec![1.5, 1.5] });
}

#[test]
fn gelu_has_its_published_values() {
    assert!((activate(Activation::Gelu, 1.0, 2.0) - 2.0 * 0.841_344_746).abs() < 1e-8);
    assert!((activate(Activation::GeluTanh, 1.0, 2.0) - 2.0 * 0.841_191_991).abs() < 1e-8);
}

#[test]
fn stacked_experts_with_fused_gate_and_up_read_as_separate_ones() {
    let mut draft = Draft::of("ct-moe-mixtral-w5");
    let original = Checkpoint::open(case("ct-moe-mixtral-w5")).unwrap();
    let name = &original.moe_names()[0];
    for (stack, members) in [("gate_up_proj", &["w1", "w3"][..]), ("down_proj", &["w2"])] {
        for suffix in ["weight_packed", "weight_scale", "weight_shape"] {
            let names =
                (0..4).flat_map(|e| members.iter().map(move |member| format!("{name}.experts.{e}.{member}.{suffix}")));
            let parts: Vec<HostTensor> = names.map(|name| draft.tensors.remove(&name).unwrap()).collect();
            let mut shape = [&[4], parts[0].shape()].concat();
            shape[1] *= members.len();
            let bytes = parts.iter().flat_map(HostTensor::bytes).copied().collect();
            draft.tensors.insert(
                format!("{name}.experts.{stack}.{suffix}"),
                HostTensor::new(parts[0].dtype(), &shape, bytes).unwrap(),
            );
        }
    }
    let weights = |checkpoint: &Checkpoint| -> Vec<Vec<f32>> {
        let experts = checkpoint.moe(name).unwrap().experts.into_iter();
        experts.flat_map(|e| [e.gate, e.up, e.down]).map(|layer| layer.weights.dequantize().unwrap()).collect()
    };
    assert!(weights(&draft.open().unwrap()) == weights(&original));
}

#[test]
fn a_block_whose_arithmetic_is_unknown_is_refused() {
    let block = "model.layers.17.block_sparse_moe";
    let with = |key: &str, value| {
        let mut draft = Draft::of("ct-moe-mixtral-w5");
        draft.config[key] = value;
        draft.open()?.moe(block)
    };
    assert_refused(with("model_type", json!("dbrx")), &["dbrx", block, "config.json"]);
    assert_refused(with("hidden_act", json!("mish")), &["mish"]);
    assert_refused(with("num_local_experts", json!(3)), &["experts.3"]);
    assert_refused(with("num_local_experts", json!(1u64 << 50)), &["experts.4"]);
    assert_refused(with("num_experts_per_tok", json!(5)), &["5 of 4"]);
}

#[test]
fn the_clamped_activation_follows_the_config_and_keeps_nan() {
    let mut draft = Draft::of("gptoss-mxfp4");
    let read = |draft: &Draft| draft.open().unwrap().moe("model.layers.26.mlp").unwrap().activation;
    assert_eq!(read(&draft), Activation::ClampedSwiglu { limit: 7.0, alpha: 1.702 });
    (draft.config["swiglu_limit"], draft.config["swiglu_alpha"]) = (json!(3), json!(1.25));
    let activation = read(&draft);
    assert_eq!(activation, Activation::ClampedSwiglu { limit: 3.0, alpha: 1.25 });
    assert!(activate(activation, f64::NAN, 1.0).is_nan() && activate(activation, 1.0, f64::NAN).is_nan());
}

#[test]
fn nothing_that_a_block_holds_is_passed_over() {
    let block = "model.layers.17.block_sparse_moe";
    for extra in ["experts.gate_up_proj_bias", "experts.1.w4.weight", "experts.1.w2.lora.weight", "gate.scale"] {
        let mut draft = Draft::of("ct-moe-mixtral-w5");
        draft.tensors.insert(format!("{block}.{extra}"), HostTensor::from_f32(DType::F32, &[1], &[1.0]).unwrap());
        assert_refused(draft.open().unwrap().moe(block), &[extra, "has no part"]);
    }

    let (mut draft, block) = (Draft::of("gptoss-mxfp4"), "model.layers.26.mlp");
    draft.config["num_local_experts"] = json!(3);
    for (part, shape) in [("weight", &[3, 160][..]), ("bias", &[3])] {
        let zeros = HostTensor::from_f32(DType::F32, shape, &vec![0.0; shape.iter().product()]).unwrap();
        draft.tensors.insert(format!("{block}.router.{part}"), zeros);
    }
    assert_refused(draft.open().unwrap().moe(block), &["experts.3.", "has no part"]);
}

#[test]
fn a_shared_expert_may_be_left_unquantized() {
    let (mut draft, block) = (Draft::of("ct-moe-mixtral-w5"), "model.layers.17.block_sparse_moe");
    for (key, value) in [("n_group", 1), ("topk_group", 1), ("routed_scaling_factor", 1), ("n_shared_experts", 2)] {
        draft.config[key] = json!(value);
    }
    draft.config["model_type"] = json!("kimi_k2");
    let mut put = |name: &str, shape: &[usize], value: f32| {
        let tensor = HostTensor::from_f32(DType::Bf16, shape, &vec![value; shape.iter().product()]).unwrap();
        draft.tensors.insert(format!("{block}.{name}"), tensor);
    };
    put("gate.e_score_correction_bias", &[4], 0.0);
    put("shared_experts.gate_proj.weight", &[128, 96], 0.5);
    put("shared_experts.up_proj.weight", &[128, 96], 0.25);
    put("shared_experts.down_proj.weight", &[96, 128], 0.125);
    let read = draft.open().unwrap().moe(block).unwrap();
    let y = moe(&read, &[1.0; 96], &Routing { top_k: 1, ids: vec![-1], weights: vec![1.0] }).unwrap();
    assert!(relative_l2(&y, &[48.0 * 24.0 * 16.0; 96]) < 1e-12);
    assert!(draft.open().unwrap().routed_moe(block).unwrap().plain_shared.is_none());

    draft.tensors.insert(
        format!("{block}.shared_experts.up_proj.bias"),
        HostTensor::from_f32(DType::F32, &[128], &[24.0; 128]).unwrap(),
    );
    let read = draft.open().unwrap().moe(block).unwrap();
    let y = moe(&read, &[1.0; 96], &Routing { top_k: 1, ids: vec![-1], weights: vec![1.0] }).unwrap();
    assert!(relative_l2(&y, &[48.0 * 48.0 * 16.0; 96]) < 1e-12);
}

const MIXTRAL_BLOCK: &str = "model.layers.17.block_sparse_moe";

/// Mixtral's block under a model type that has no row, with further `keys` in its config.
fn described(keys: &Value, description: Value) -> Result<MoeBlock> {
    let mut draft = Draft::of("ct-moe-mixtral-w5");
    draft.config["model_type"] = json!("novel");
    draft.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    draft.open()?.moe_as(MIXTRAL_BLOCK, &description.to_string().parse()?)
}

#[test]
fn a_description_passes_over_no_setting_that_it_does_not_settle() {
    let limits = |at: usize| Vec::from_iter((0..20).map(|layer| if layer == at { 7.0 } else { 0.0 }));
    for (key, value) in [
        ("swiglu_limits", json!(limits(17))),
        ("zero_expert_num", json!(2)),
        ("moe_router_logit_softcapping", json!(30.0)),
        ("router_logit_softcapping", json!(30.0)),
        ("router_temperature", json!(2)),
        ("shared_expert_combination_strategy", json!("average")),
        ("moe_normalize_weights", json!(false)),
    ] {
        let keys = json!({ key: value });
        assert_refused(described(&keys, json!({"normalize": true})), &[key, "ignore"]);
        assert_refused(described(&keys, json!({"like": "mixtral"})), &[key]);
        assert_eq!(described(&keys, json!({"ignore": [key]})).unwrap().activation, Activation::Silu);
    }
    assert_refused(described(&json!({"model_type": "mixtral", "zero_expert_num": 2}), json!({})), &["zero_expert_num"]);
    let clamped = described(&json!({"swiglu_limits": limits(17)}), json!({"limit": 7})).unwrap();
    assert_eq!(clamped.activation, Activation::ClampedSilu { limit: 7.0 });
    let shared = json!({"swiglu_limits_shared": [16]});
    assert_refused(described(&shared, json!({"limit": 7, "shared": "shared_experts"})), &["swiglu_limits_shared"]);

    let harmless = json!({
        "swiglu_limits": limits(16), "moe_router_logit_softcapping": 0.0, "router_aux_loss_coef": 0.01,
        "moe_layer_freq": 1, "moe_intermediate_size": 64, "output_router_logits": true, "index_topk": 512,
    });
    assert_eq!(described(&harmless, json!({})).unwrap().activation, Activation::Silu);
    assert_refused(described(&json!({}), json!({"ignore": "all"})), &["ignore"]);
}

#[test]
fn every_spelling_of_a_setting_is_read() {
    let router = |keys: Value| described(&keys, json!({})).unwrap().router;
    let sigmoid = described(&json!({}), json!({"score": "sigmoid"})).unwrap().router.kind;
    for key in ["moe_router_activation_func", "moe_router_activation", "moe_router_score_func"] {
        assert_eq!(router(json!({key: "sigmoid"})).kind, sigmoid, "{key}");
    }
    assert_eq!(router(json!({"moe_router_use_sigmoid": true})).kind, sigmoid);
    for key in ["route_norm", "norm_expert_weight"] {
        let kind = router(json!({key: true, "moe_router_use_sigmoid": false})).kind;
        assert_eq!(kind, RouterKind::SoftmaxThenTopK { renormalize: true }, "{key}");
    }
    assert_eq!(router(json!({"moe_router_scaling_factor": 3.0})).scale, 3.0);
    for (key, value) in [("moe_top_k", json!(3)), ("moe_topk", json!(3)), ("moe_topk", json!(vec![3; 20]))] {
        assert_eq!(router(json!({"num_experts_per_tok": null, key: value})).top_k, 3, "{key}");
    }
    let both = json!({"num_experts_per_tok": 2, "moe_top_k": 3});
    assert_refused(described(&both, json!({})), &["num_experts_per_tok and moe_top_k disagree"]);
    assert_eq!(described(&both, json!({"top_k": 1})).unwrap().router.top_k, 1);
    assert_refused(described(&json!({"route_norm": false}), json!({"like": "mixtral"})), &["route_norm"]);
}

#[test]
fn a_nested_config_describes_its_own_model_s_blocks() {
    let mut draft = Draft::of("ct-moe-mixtral-w5");
    let text = draft.config.clone();
    for key in ["llm_config", "language_config"] {
        draft.config = json!({"model_type": "wrapper", key: text});
        assert_eq!(draft.open().unwrap().moe(MIXTRAL_BLOCK).unwrap().router.top_k, 2, "{key}");
    }

    let of =
        |part: &str| Vec::from_iter(draft.tensors.iter().map(|(name, own)| (format!("{part}.{name}"), own.clone())));
    draft.tensors = [of("thinker"), of("talker")].concat().into_iter().collect();
    draft.config = json!({"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": text}});
    let top_k = |draft: &Draft, part| Ok(draft.open()?.moe(&format!("{part}.{MIXTRAL_BLOCK}"))?.router.top_k);
    assert_refused(top_k(&draft, "talker"), &["\"qwen3_omni_moe\" without a description"]);
    draft.config["talker_config"] = json!({"text_config": text});
    draft.config["talker_config"]["text_config"]["num_experts_per_tok"] = json!(3);
    assert_eq!(["thinker", "talker"].map(|part| top_k(&draft, part).unwrap()), [2, 3]);
}
