use bittile_formats::TensorFile;

use crate::common::*;

const CHECKPOINT: &str = "checkpoints/ct-w4-sym-g128";

#[test]
fn writes_the_weights_that_the_formats_own_library_decodes() {
    let scratch = Scratch::new();
    let output = scratch.path("weights.safetensors");
    let report = bittile(&["dequantize", &data(CHECKPOINT), "--output", &output, "--json"]).succeeds().json();
    let name = format!("{}.weight", report["layers"][0].as_str().unwrap());
    let expected = TensorFile::open(data(&format!("{CHECKPOINT}/expected.safetensors"))).unwrap().get(&name).unwrap();
    let written = TensorFile::open(output).unwrap().get(&name).unwrap();
    assert_eq!((written.shape(), written.to_f32()), (expected.shape(), expected.to_f32()));
}

#[test]
fn a_failure_names_its_path_and_keeps_the_old_output() {
    let scratch = Scratch::new();
    let (output, missing) = (scratch.path("weights.safetensors"), scratch.path("no/such"));
    std::fs::write(&output, "old").unwrap();
    bittile(&["dequantize", &missing, "--output", &output]).fails(1, "no/such");
    assert_eq!(std::fs::read(&output).unwrap(), b"old");
    bittile(&["dequantize", &data(CHECKPOINT), "--output", &missing]).fails(1, "no/such");
}

#[test]
fn finding_nothing_to_write_is_a_failure() {
    let scratch = Scratch::copy_of(data(CHECKPOINT));
    let output = scratch.path("weights.safetensors");
    bittile(&["dequantize", &scratch.path("expected.safetensors"), "--output", &output])
        .fails(1, "no quantized layers");
    assert!(!std::path::Path::new(&output).exists());
}
