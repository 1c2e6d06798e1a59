//! Damaged, contradictory and unsupported checkpoints get an error that names the cause, never a panic or a guess.

use std::fs;

use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, case};

const WEIGHTS: &str = "config_groups.group_0.weights";

#[test]
fn arithmetic_that_is_not_implemented_is_refused_by_name() {
    for (name, path, value, word) in [
        ("ct-w3-asym-g32", "quant_method", json!("hqq"), "hqq"),
        ("ct-w3-asym-g32", "sparsity_config", json!({"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("ct-w3-asym-g32", "transform_config", json!({"fused": true}), "transform_config"),
        ("ct-w3-asym-g32", "moe_sparsity_config", json!({"method": "prune"}), "moe_sparsity_config"),
        ("ct-w3-asym-g32", "config_groups.group_0.format", json!("marlin-24"), "marlin-24"),
        ("ct-w3-asym-g32", "config_groups.group_0.weights.type", json!("codebook"), "codebook"),
        ("ct-w3-asym-g32", "config_groups.group_0.output_activations", json!({"num_bits": 8}), "output_activations"),
        ("gptq-w2-asym-g16-borrow", "pack_dtype", json!("int16"), "int16"),
        ("awq-w4-g64", "version", json!("gemv"), "gemv"),
        ("fp8-block-ue8m0-ragged", "expert_dtype", json!("fp6"), "fp6"),
        ("modelopt-nvfp4", "quant_algo", json!("NVFP4_SVD"), "NVFP4_SVD"),
    ] {
        let error = Draft::of(name).set(path, value).open().unwrap_err();
        assert!(matches!(error.cause(), Error::Unsupported(_)), "{error}");
        assert_refused(Err::<(), _>(error), &[word, "config.json"]);
    }
}

#[test]
fn a_config_that_contradicts_its_tensors_names_the_file_and_the_layer() {
    let ct = || Draft::of("ct-w3-asym-g32");
    let weights = |key: &str, value: Value| ct().set(&format!("{WEIGHTS}.{key}"), value);
    let set_first = |value: i32| move |bytes: &mut [u8]| bytes[..4].copy_from_slice(&value.to_le_bytes());
    for (draft, word) in [
        (weights("num_bits", json!(4)), "weight_packed"),
        (weights("group_size", json!(96)), "weight_scale"),
        (weights("group_size", json!(33)), "group size 33"),
        (weights("symmetric", json!(true)), "symmetric"),
        (weights("actorder", json!("group")), "weight_g_idx"),
        (ct().without("weight_zero_point"), "weight_zero_point"),
        (ct().without("weight_packed"), "weight_packed"),
        (ct().edit("weight_shape", set_first(-72)), "weight_shape"),
        (ct().put("bias", DType::F32, &[1], &[0.0]), "bias"),
        (ct().put("pre_quant_scale", DType::F32, &[1], &[2.0]), "pre_quant_scale"),
        (Draft::of("ct-w3-asym-g64-actorder").edit("weight_g_idx", set_first(4)), "g_idx[0] = 4"),
        (Draft::of("gptq-w2-asym-g16-borrow").edit("g_idx", set_first(-1)), "g_idx[0] = -1"),
        (Draft::of("gptq-w2-asym-g16-borrow").set("bits", json!(4)), "qweight"),
        (Draft::of("awq-w4-g64").set("group_size", json!(32)), "scales"),
        (Draft::of("fp8-block-ue8m0-ragged").set("weight_block_size", json!([64, 64])), "weight_scale_inv"),
        (Draft::of("modelopt-nvfp4").set("quant_algo", json!("FP8")), "F8_E4M3"),
        (Draft::of("modelopt-nvfp4").set("ignore", json!(["model.*"])), "excludes"),
        (Draft::of("ct-w8a8-static-asym").edit("input_scale", |bytes| bytes.fill(0)), "positive"),
    ] {
        assert_refused(draft.open().unwrap().layer(&draft.layer), &[word, "model.safetensors", &draft.layer]);
    }
}

#[test]
fn a_failed_dequantization_loses_nothing() {
    let draft = Draft::of("ct-w8a8-static-asym").set(&format!("{WEIGHTS}.num_bits"), json!(4));
    let (checkpoint, output) = (draft.open().unwrap(), draft.path("out.safetensors"));
    fs::write(&output, "old").unwrap();
    assert_refused(checkpoint.dequantize_to(&output), &["4 bits", &draft.layer]);
    assert_eq!(fs::read(&output).unwrap(), b"old");
    assert_refused(checkpoint.dequantize_to(draft.path("model.safetensors")), &["part of the checkpoint"]);
}

#[test]
fn damaged_and_oversized_files_are_named() {
    let whole = fs::read(case("ct-w3-asym-g32").join("model.safetensors")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    let huge_header = [&(1u64 << 40).to_le_bytes()[..], b"{}"].concat();
    let huge_config = vec![b' '; Checkpoint::MAX_CONFIG_BYTES as usize + 1];
    let deep = format!("{{\"quantization_config\": {}", "[".repeat(100_000));
    for (file, bytes, word) in [
        ("model.safetensors", &whole[..whole.len() - 1], "truncated"),
        ("model.safetensors", &whole[..40], "truncated"),
        ("model.safetensors", &[], "truncated"),
        ("model.safetensors", pointer, "Git LFS"),
        ("model.safetensors", &huge_header, "limit"),
        ("model.safetensors", b"<!DOCTYPE html><html>", "not a safetensors file"),
        ("config.json", pointer, "Git LFS"),
        ("config.json", b"{\"dtype\": ", "JSON"),
        ("config.json", deep.as_bytes(), "JSON"),
        ("config.json", &huge_config, "limit"),
    ] {
        let draft = Draft::of("ct-w3-asym-g32");
        let folder = draft.save();
        fs::write(draft.path(file), bytes).unwrap();
        assert_refused(Checkpoint::open(folder), &[file, word]);
    }
    assert_refused(Checkpoint::open(case("absent")), &["absent"]);
}

fn leaves(value: &Value, path: String, out: &mut Vec<String>) {
    match value {
        Value::Object(object) => object.iter().for_each(|(key, value)| leaves(value, format!("{path}/{key}"), out)),
        _ => out.push(path),
    }
}

#[test]
fn no_edit_of_a_config_or_a_shape_panics() {
    let odd = [
        json!(0),
        json!(-1),
        json!(1),
        json!(7),
        json!(u32::MAX),
        json!(1e30),
        json!("x"),
        json!([0, 1]),
        json!(true),
        Value::Null,
    ];
    let names = [
        "ct-padded-w3-asym-g32",
        "ct-w3-asym-g64-actorder",
        "ct-w8a8-static-asym",
        "ct-mxfp4-a4",
        "gptq-planar-w5-asym-g64",
    ];
    let names = names.into_iter().chain(["awq-w4-g64", "fp8-block-ue8m0-ragged", "modelopt-nvfp4", "gptoss-mxfp4"]);
    let (mut rng, mut outcomes) = (fastrand::Rng::with_seed(9), [0, 0]);
    for name in names.flat_map(|name| [name; 60]) {
        let (mut draft, mut paths) = (Draft::of(name), Vec::new());
        leaves(&draft.config, String::new(), &mut paths);
        if rng.bool() {
            *draft.config.pointer_mut(rng.choice(&paths).unwrap()).unwrap() = rng.choice(&odd).unwrap().clone();
        } else {
            let tensor = rng.choice(draft.tensors.values_mut()).unwrap();
            let (dtype, mut shape) =
                (rng.choice([tensor.dtype(), DType::I32, DType::U8]).unwrap(), tensor.shape().to_vec());
            shape.resize(rng.choice([shape.len(), shape.len(), 0, 1, 3]).unwrap(), 1);
            shape
                .iter_mut()
                .for_each(|extent| *extent = rng.choice([*extent, *extent, *extent / 2, *extent + 1, 0]).unwrap());
            *tensor = HostTensor::new(dtype, &shape, vec![1; dtype.bytes_for(shape.iter().product())]).unwrap();
        }
        let load = || -> Result<()> {
            let checkpoint = draft.open()?;
            checkpoint.moe_names().iter().try_for_each(|name| checkpoint.moe(name).map(drop))?;
            let weights = checkpoint.layer(&draft.layer)?.weights.regularize(16)?.matrix;
            PackedLayout::for_matrix(&weights, DType::F16)?.check_values(&weights)
        };
        outcomes[usize::from(load().is_ok())] += 1;
    }
    assert!(outcomes[0] > 200 && outcomes[1] > 50, "{outcomes:?}");
}
