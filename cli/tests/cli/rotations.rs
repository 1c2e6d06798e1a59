//! A SpinQuant checkpoint, whose down projection rotates its input at run time, through each command.

use std::fs;

use bittile_formats::{TensorFile, reference};
use bittile_test_driver::TestDriver;
use serde_json::json;

use crate::common::*;

const CASE: &str = "field-checkpoints/llmc-spinquant-r4";
const DOWN: &str = "model.layers.0.mlp.down_proj";

#[test]
fn a_rotated_layer_is_listed_tuned_and_run_from_a_bundle() {
    let (case, scratch) = (data(CASE), Scratch::new());
    let layers = &bittile(&["inspect", &case, "--json"]).succeeds().json()["layers"];
    let rotations = [0, 1].map(|at| json!([layers[at]["input_rotation"], layers[at]["refused"]]));
    assert_eq!(rotations, [json!([64, null]), json!([null, null])]);

    let mut tune = TestDriver::absent().command(BITTILE);
    tune.env("BITTILE_CACHE_DIR", scratch.path("cache"));
    let tuned = tune.args(["--json", "tune", &case, "--m", "8", "--candidates", "1"]).output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&tuned.stdout).unwrap();
    // The two layers differ in nothing but the rotation.
    assert!(tuned.status.success() && report["results"].as_array().unwrap().len() == 2, "{tuned:?}");

    let (bundle, output) = (scratch.path("bundle"), scratch.path("y.safetensors"));
    let expected = TensorFile::open(format!("{case}/expected.safetensors")).unwrap();
    let expected = expected.get(&format!("{DOWN}.output")).unwrap();
    let rows = format!("8,{}", expected.shape()[0]);
    bittile(&["cache", "export", &case, "--m", &rows, "--gpu", "b200", "--output", &bundle]).succeeds();
    let served = ["--device", "sim:b200", "--bundle", &bundle, "--no-compile"];
    bittile(&[&["verify", &case], &served[..]].concat()).succeeds();
    let input = format!("{case}/expected.safetensors:{DOWN}.input");
    bittile(&[&["run", &case, "--layer", DOWN, "--input", &input, "--output", &output], &served[..]].concat())
        .succeeds();
    let y = TensorFile::open(output).unwrap().get("output").unwrap();
    assert!(reference::relative_l2(&y.to_f32(), &expected.to_f64()) < 4e-3);
}

#[test]
fn a_rotated_layer_is_sharded_and_its_rotation_compared() {
    let case = data(CASE);
    bittile(&["verify", &case, "--layer", DOWN, "--tp", "2", "--split", "n", "--device", "sim:h100"]).succeeds();

    let unscaled = Scratch::copy_of(&case);
    let mut config: serde_json::Value =
        serde_json::from_slice(&fs::read(unscaled.path("config.json")).unwrap()).unwrap();
    config["quantization_config"]["transform_config"]["config_groups"]["R4"]["type"] = "random-matrix".into();
    fs::write(unscaled.path("config.json"), config.to_string()).unwrap();
    let compared = bittile(&["check", "compare", &case, &unscaled.path(""), "--json"]);
    assert_eq!(
        (compared.status, &compared.json()["failures"][0]["name"]),
        (Some(1), &json!(format!("{DOWN}.input_rotation")))
    );
}
