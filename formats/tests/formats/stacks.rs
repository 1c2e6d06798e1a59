//! However a stack of experts is spelled and whichever way round it lies, it holds the same layers.

use bittile_formats::check::{self, Options};
use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused};

const BLOCK: &str = "model.layers.0.mlp";
const EXPERTS: usize = 3;

/// A format's config, and the suffix, type and shape of each tensor of an N × K layer.
type Layout = (Value, fn(usize, usize) -> Vec<(&'static str, DType, Vec<usize>)>);

fn layouts() -> [Layout; 3] {
    let int4 = json!({"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16}});
    [
        (json!({"quant_method": "fp8", "weight_block_size": [16, 32]}), |n, k| {
            vec![("weight", DType::E4m3, vec![n, k]), ("weight_scale_inv", DType::F32, vec![n / 16, k / 32])]
        }),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), |n, k| {
            let scalars = ["weight_scale_2", "input_scale"].map(|suffix| (suffix, DType::F32, vec![]));
            [&[("weight", DType::U8, vec![n, k / 2]), ("weight_scale", DType::E4m3, vec![n, k / 16])], &scalars[..]]
                .concat()
        }),
        (
            json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": int4}}),
            |n, k| {
                let shape = ("weight_shape", DType::I32, vec![2]);
                vec![
                    ("weight_packed", DType::I32, vec![n, k / 8]),
                    ("weight_scale", DType::Bf16, vec![n, k / 16]),
                    shape,
                ]
            },
        ),
    ]
}

/// A block whose experts have tensors of their own.
fn apart((quantization, parts): &Layout, projections: &[(&str, [usize; 2])]) -> Draft {
    let config = json!({"hidden_size": projections[0].1[1], "quantization_config": quantization});
    let (mut draft, mut rng) = (Draft::new(config, ""), fastrand::Rng::with_seed(1));
    for (expert, &(projection, [n, k])) in
        (0..EXPERTS).flat_map(|expert| projections.iter().map(move |own| (expert, own)))
    {
        for (suffix, dtype, shape) in parts(n, k) {
            let value = |_| match dtype {
                DType::I32 => rng.i32(..) as f32,
                _ => f32::from(rng.u8(1..)),
            };
            let values = (0..shape.iter().product()).map(value).collect();
            let values: Vec<f32> = if suffix == "weight_shape" { vec![n as f32, k as f32] } else { values };
            let tensor = HostTensor::from_f32(dtype, &shape, &values).unwrap();
            draft.tensors.insert(format!("{BLOCK}.experts.{expert}.{projection}.{suffix}"), tensor);
        }
    }
    draft
}

/// The same block in stacks, which `spell` names from a projection and a suffix.
fn stacked(apart: &Draft, spell: fn(&str, &str) -> String, k_first: bool) -> Draft {
    let mut draft = Draft::new(apart.config.clone(), "");
    for (name, first) in &apart.tensors {
        let Some((projection, suffix)) = name.split_once(".experts.0.").and_then(|(_, own)| own.split_once('.')) else {
            continue;
        };
        let (mut shape, mut bytes, size) = (first.shape().to_vec(), Vec::new(), first.dtype().bytes_for(1));
        let is_turned = k_first && shape.len() == 2;
        for expert in 0..EXPERTS {
            let own = apart.tensors[&name.replace(".experts.0.", &format!(".experts.{expert}."))].bytes();
            let from = |at: usize| if is_turned { at % shape[0] * shape[1] + at / shape[0] } else { at };
            bytes.extend((0..first.len()).flat_map(|at| &own[from(at) * size..][..size]));
        }
        if is_turned {
            shape.reverse();
        }
        shape.insert(0, EXPERTS);
        draft.tensors.insert(
            format!("{BLOCK}.{}", spell(projection, suffix)),
            HostTensor::new(first.dtype(), &shape, bytes).unwrap(),
        );
    }
    draft
}

fn as_parameter(projection: &str, suffix: &str) -> String {
    if suffix == "weight" { format!("experts.{projection}") } else { format!("experts.{projection}_{suffix}") }
}

#[track_caller]
fn assert_same(a: &Draft, b: &Draft) {
    let (a, b) = (a.open().unwrap(), b.open().unwrap());
    let comparison = check::compare(&a, &b, &Options::default());
    assert!(comparison.success, "{comparison} in {:?}", b.tensor_names());
    assert_eq!((a.moe_names(), a.layer_names()), (b.moe_names(), b.layer_names()));
    assert!(a.layer_names().iter().all(|name| a.layer(name).unwrap().input == b.layer(name).unwrap().input));
}

#[test]
fn every_spelling_holds_the_same_layers_either_way_round() {
    let spellings: [fn(&str, &str) -> String; 5] = [
        as_parameter,
        |projection, suffix| as_parameter(projection, suffix).replace("_weight_", "_"),
        |projection, suffix| format!("experts.{projection}.{suffix}"),
        |projection, suffix| format!("switch_mlp.{projection}.{suffix}"),
        |projection, suffix| {
            format!(
                "{}.{suffix}",
                projection.replace("gate_up_proj", "input_linear").replace("down_proj", "output_linear")
            )
        },
    ];
    // With these, one of the two stacks is square, or else its packed codes are.
    for (layout, [hidden, inner]) in
        layouts().iter().flat_map(|layout| [[64, 32], [32, 32], [32, 64]].map(|sizes| (layout, sizes)))
    {
        let fused = apart(layout, &[("gate_up_proj", [2 * inner, hidden]), ("down_proj", [hidden, inner])]);
        let ungated = apart(layout, &[("up_proj", [inner, hidden]), ("down_proj", [hidden, inner])]);
        for (at, spell) in spellings.into_iter().enumerate() {
            assert_same(&fused, &stacked(&fused, spell, false));
            if at < 2 {
                assert_same(&fused, &stacked(&fused, spell, true));
                assert_same(&ungated, &stacked(&ungated, spell, hidden != inner));
            }
        }
    }
}

#[test]
fn a_scale_is_of_all_experts_of_each_or_of_each_half() {
    let fused = apart(&layouts()[1], &[("gate_up_proj", [64, 64]), ("down_proj", [64, 32])]);
    let with_scales = |k_first, shape: &[usize], values: &[f32]| {
        let mut draft = stacked(&fused, as_parameter, k_first);
        let tensor = HostTensor::from_f32(DType::F32, shape, values).unwrap();
        draft.tensors.insert(format!("{BLOCK}.experts.gate_up_proj_weight_scale_2"), tensor);
        draft
    };
    let layer = |draft: &Draft, projection| draft.open().unwrap().layer(&format!("{BLOCK}.experts.2.{projection}"));
    for k_first in [false, true] {
        let weights = |draft: &Draft, projection| layer(draft, projection).unwrap().weights.dequantize().unwrap();
        let twice = weights(&with_scales(k_first, &[3], &[1.0, 1.0, 2.0]), "gate_up_proj");
        for shape in [&[][..], &[1], &[1, 1, 1]] {
            assert!(weights(&with_scales(k_first, shape, &[2.0]), "gate_up_proj") == twice);
        }
        let halves = with_scales(k_first, &[3, 2], &[1.0, 1.0, 1.0, 1.0, 2.0, 4.0]);
        assert!(weights(&halves, "gate_proj") == twice[..32 * 64]);
        assert!(weights(&halves, "up_proj").iter().zip(&twice[32 * 64..]).all(|(up, twice)| *up == 2.0 * twice));
        assert_refused(layer(&with_scales(k_first, &[2], &[1.0; 2]), "gate_up_proj"), &["not a stack of 3 experts"]);
    }
}

#[test]
fn a_stack_without_the_model_s_width_is_refused() {
    let mut draft =
        stacked(&apart(&layouts()[0], &[("gate_up_proj", [64, 64]), ("down_proj", [64, 32])]), as_parameter, false);
    draft.config["hidden_size"] = json!(96);
    assert_refused(draft.open().unwrap().layer(&format!("{BLOCK}.experts.0.down_proj")), &["hidden_size"]);
}
