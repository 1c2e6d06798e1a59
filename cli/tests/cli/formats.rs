//! Each tool's format goes through the commands that take a checkpoint.

use bittile_test_driver::TestDriver;

use crate::common::*;

fn goes_through_every_command(case: &str, gpu: &str) {
    let (checkpoint, device) = (data(&format!("field-checkpoints/{case}")), format!("sim:{gpu}"));
    let (scratch, driver) = (Scratch::new(), TestDriver::absent());
    let run = |cache: &str, command: &[&str], options: &[&str]| {
        let mut program = driver.command(BITTILE);
        program.env("BITTILE_CACHE_DIR", scratch.path(cache)).args(command).args([&checkpoint, "--json"]).args(options);
        Run::of(program.output().unwrap()).succeeds()
    };
    let layers = run("build", &["inspect"], &["--device", &device]).json()["layers"].as_array().unwrap().clone();
    assert!(!layers.is_empty() && layers.iter().all(|layer| layer["refused"].is_null()), "{layers:#?}");

    let tuned = run("build", &["tune"], &["--device", &device, "--m", "8", "--candidates", "1"]).json();
    assert_eq!(tuned["results"][0]["winner"]["basis"], "modelled", "{tuned:#}");

    let bundle = scratch.path("model.bundle");
    run("build", &["cache", "export"], &["--gpu", gpu, "--m", "8", "--output", &bundle]);
    assert_eq!(run("serve", &["verify"], &["--device", &device, "--bundle", &bundle, "--no-compile"]).stderr, "");
}

#[test]
fn auto_round() {
    goes_through_every_command("autoround-mxfp4", "b200");
}

#[test]
fn bitnet() {
    goes_through_every_command("bitnet-bitlinear", "a100");
}

#[test]
fn bitsandbytes() {
    goes_through_every_command("bnb-nf4-nested-bf16", "h100");
}

#[test]
fn mlx() {
    goes_through_every_command("mlx-nvfp4-and-w3", "a100");
}

#[test]
fn modelopt() {
    goes_through_every_command("modelopt-int4-awq", "h100");
}

#[test]
fn quark() {
    goes_through_every_command("quark-uint4", "b200");
}

#[test]
fn torchao() {
    goes_through_every_command("torchao-mxfp8-swizzled", "h100");
}
