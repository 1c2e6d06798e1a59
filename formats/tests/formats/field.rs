//! Checkpoints in the layouts of published models and tools. Each is read right, or refused by name.

use std::path::Path;

use bittile_formats::reference::{linear, moe, relative_l2, route};
use bittile_formats::*;

use crate::support::{case, expected, values};

/// Each case, and what its first refusal names, if it has one.
const CASES: [(&str, Option<&str>); 30] = [
    ("autoround-mixed", Some("auto-round")),
    ("bitnet-auto", Some("bitnet")),
    ("bnb-nf4-nested", Some("bitsandbytes")),
    ("fp8-scales-per-shard", Some("fused_qkv")),
    ("gguf-q4km-types", Some("model.gguf")),
    ("gguf-qwen3moe-mxfp4", Some("model.gguf")),
    ("llmc-gemma3-renamed-targets", None),
    ("llmc-gptoss-repacked", None),
    ("llmc-spinquant-offline", None),
    ("llmc-spinquant-r4", None),
    ("mlx-affine-w4", Some("MLX")),
    ("modelopt-fp8-affine-kv", None),
    ("modelopt-mxfp8", Some("MXFP8")),
    ("moe-deepseek-v4-fp4", Some("expert_dtype")),
    ("moe-gemma4-nvfp4", Some("model_type \"gemma4")),
    ("moe-glm4.5-fp8", Some("model_type \"glm4_moe")),
    ("moe-granite4-fp8", Some("input_linear")),
    ("moe-llama4-modelopt-fp8", Some("down_proj_weight_scale")),
    ("moe-minimax-m2-fp8", Some("model_type \"minimax_m2")),
    ("moe-minimax-m3-mxfp8", Some("mxfp8")),
    ("moe-nemotron-modelopt-mixed", Some("MIXED_PRECISION")),
    ("moe-phi3.5-w4", Some("model_type \"phimoe")),
    ("moe-qwen3-plain-expert", Some("experts.1.gate_proj is not quantized")),
    ("moe-qwen3-vl-fp8-stacked", Some("down_proj_scale_inv")),
    ("moe-qwen3.5-w4", Some("model_type \"qwen3_5_moe")),
    ("moe-qwen3.6-packed-suffixes", Some("down_proj_packed")),
    ("quark-awq-int4-signed", None),
    ("quark-awq-uint4-order", None),
    ("quark-mxfp4", Some("quark")),
    ("torchao-fp8", Some("torchao")),
];

/// Checks whatever can be read against the expected values, and gives the refusals.
fn refusals(folder: &Path) -> Vec<Error> {
    let checkpoint = match Checkpoint::open(folder) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return vec![error],
    };
    assert_eq!(checkpoint.warnings(), [""; 0], "{folder:?}");
    let (expected, layers, mut refusals) = (expected(folder), checkpoint.layer_names(), Vec::new());
    for name in &layers {
        match checkpoint.layer(name) {
            Ok(layer) => assert_right(&layer, &expected),
            Err(error) => refusals.push(error),
        }
    }
    for weight in expected.names().into_iter().filter(|_| refusals.is_empty()) {
        let is_left_out = |layer: &str| !layers.iter().any(|own| own == layer) && checkpoint.tensor(&weight).is_err();
        assert!(!weight.strip_suffix(".weight").is_some_and(is_left_out), "{folder:?} leaves out {weight}");
    }
    for name in checkpoint.moe_names() {
        match checkpoint.moe(&name) {
            Ok(block) => {
                let x = values(&expected, &name, "moe_input");
                let y = moe(&block, &x, &route(&block.router, &x).unwrap()).unwrap();
                assert!(relative_l2(&y, &values(&expected, &name, "moe_output")) < 1e-6, "{folder:?}");
            }
            Err(error) => refusals.push(error),
        }
    }
    refusals
}

fn assert_right(layer: &Layer, expected: &TensorFile) {
    let wanted = |suffix| values(expected, &layer.name, suffix);
    let label = format!("{:?} {}", expected.path(), layer.name);
    assert!(layer.weights.dequantize().unwrap() == wanted("weight"), "{label}");
    let (mut x, mut plain) = (wanted("input"), layer.clone());
    if let Some(input) = plain.scheme.input.take() {
        let own = input.quantize(&x, layer.weights.cols(), &layer.input).unwrap().dequantize();
        let rounded = wanted("input_dequantized");
        // Some cases divide by a scale where DeepGEMM multiplies by its reciprocal, which may settle a tie the other way.
        let is_tie = |at: usize| (own[at] + rounded[at] - 2.0 * x[at]).abs() <= 1e-6 * x[at].abs();
        assert!((0..x.len()).all(|at| own[at] == rounded[at] || is_tie(at)), "{label}");
        x = rounded;
    }
    assert!(relative_l2(&linear(&plain, &x).unwrap(), &wanted("output")) < 1e-6, "{label}");
}

#[test]
fn every_case_is_right_or_refused_by_name() {
    let shared = std::env::var_os("BITTILE_SHARED").map(|shared| Path::new(&shared).join("field-checkpoints"));
    let root = shared.clone().unwrap_or(case("../field-checkpoints"));
    let present: Vec<_> = CASES.into_iter().filter(|(name, _)| root.join(name).exists()).collect();
    assert!(present.len() >= if shared.is_some() { CASES.len() } else { 7 });
    for (name, cause) in present {
        let first = refusals(&root.join(name)).first().map(Error::to_string);
        // The path has the case's name, which would often pass for the cause.
        let message = first.map(|message| message.replace(root.join(name).to_str().unwrap(), ""));
        let is_as_expected = match (&message, cause) {
            (Some(message), Some(cause)) => message.contains(cause),
            (message, cause) => message.is_none() && cause.is_none(),
        };
        assert!(is_as_expected, "{name}: expected {cause:?}, got {message:?}");
    }
}
