//! What a checkpoint holds reaches the user through every command.

use std::fs;

use crate::common::*;

#[test]
fn tensors_in_an_unknown_layout_fail_every_command_by_name() {
    let (checkpoint, scratch) =
        (Scratch::copy_of(data("field-checkpoints/moe-qwen3.6-packed-suffixes")), Scratch::new());
    let mut bytes = fs::read(checkpoint.path("model.safetensors")).unwrap();
    let at = bytes.windows(16).position(|name| name == b"down_proj_packed").unwrap();
    bytes[at..at + 16].copy_from_slice(b"down_proj_pocket");
    fs::write(checkpoint.path("model.safetensors"), bytes).unwrap();
    for command in [
        &["inspect"][..],
        &["verify", "--layer", "mlp.experts"],
        &["dequantize", "--output", &scratch.path("out.safetensors")],
        &["check", "checksum"],
    ] {
        bittile(&[command, &[&checkpoint.path("")]].concat()).fails(1, "down_proj_pocket");
    }
}

#[test]
fn an_unknown_key_gets_one_warning() {
    let scratch = Scratch::copy_of(data("checkpoints/awq-w4-g64"));
    let config = fs::read_to_string(scratch.path("config.json")).unwrap();
    fs::write(scratch.path("config.json"), config.replace("\"bits\"", "\"twist\": 1, \"bits\"")).unwrap();
    let run = bittile(&["check", "compare", &scratch.path(""), &scratch.path("")]).succeeds();
    assert_eq!(run.stderr.matches("unknown key \"twist\"").count(), 1, "{run:#?}");
}

#[test]
fn two_weight_files_of_one_folder_are_told_apart() {
    let scratch = Scratch::copy_of(data("checkpoints/awq-w4-g64"));
    let (old, new) = (scratch.path("model.safetensors"), scratch.path("model-step200.safetensors"));
    let mut bytes = fs::read(&old).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&new, &bytes).unwrap();
    bittile(&["check", "compare", &old, &new]).fails(1, "differ");
    bittile(&["dequantize", &new, "--output", &new]).fails(1, "part of the checkpoint");
    assert!(fs::read(&new).unwrap() == bytes);
}
