//! Trying a bundle, adding to one, and the files that the first release stored.

use std::fs;
use std::process::{Child, Stdio};

use bittile_test_driver::TestDriver;
use serde_json::Value;

use crate::common::*;

const ACT_ORDER: &str = "checkpoints/ct-w3-asym-g64-actorder";

fn frozen(name: &str) -> String {
    data(&format!("release-0.1/{name}"))
}

/// Runs with the cache in `scratch`.
fn run(scratch: &Scratch, driver: &TestDriver, args: &[&str]) -> Run {
    let output = driver.command(BITTILE).env("BITTILE_CACHE_DIR", scratch.path("")).args(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn verify(scratch: &Scratch, checkpoint: &str, gpu: &str, bundle: &str, options: &[&str]) -> Run {
    let common = ["verify", &data(checkpoint), "--device", &format!("sim:{gpu}"), "--bundle", bundle];
    run(scratch, &TestDriver::absent(), &[&common, options].concat())
}

#[test]
fn a_bundle_for_another_gpu_or_model_gets_a_warning_or_an_error() {
    let (scratch, bundle) = (Scratch::new(), frozen("measured.bundle"));
    assert_eq!(verify(&scratch, ACT_ORDER, "h100", &bundle, &["--no-compile"]).succeeds().stderr, "");
    for (checkpoint, gpu) in [(ACT_ORDER, "a100"), ("checkpoints/awq-w4-g64", "h100")] {
        for _cold_and_warm in 0..2 {
            let warned = verify(&scratch, checkpoint, gpu, &bundle, &[]).succeeds();
            assert_eq!(warned.stderr.matches("the bundle lacks gemm").count(), 1, "{warned:#?}");
        }
        verify(&scratch, checkpoint, gpu, &bundle, &["--no-compile"]).fails(1, "bittile cache export");
    }
}

/// The first release's quantizer turns an infinity into a finite code.
#[test]
fn bundled_code_that_was_corrected_since_runs_with_a_warning() {
    let options = ["--no-compile", "--m", "8"];
    let run = verify(&Scratch::new(), "checkpoints/ct-w4a4-int", "a100", &frozen("a100.bundle"), &options);
    assert_eq!(run.succeeds().stderr.matches("the bundle has older code for").count(), 1);
}

#[test]
fn exports_that_append_at_once_are_all_kept() {
    let (scratch, driver, gpus) = (Scratch::new(), TestDriver::absent(), ["a100", "rtx4090", "h100", "b200"]);
    let bundle = scratch.path("model.bundle");
    let start = |gpu| {
        let mut command = driver.command(BITTILE);
        command.args(["cache", "export", &data(ACT_ORDER), "--m", "8", "--gpu", gpu, "--append", "--output", &bundle]);
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let succeeds = |mut child: Child| child.wait().unwrap().success();
    assert_eq!(gpus.map(start).map(succeeds), [true; 4]);
    for gpu in gpus {
        verify(&scratch, ACT_ORDER, gpu, &bundle, &["--no-compile"]).succeeds();
    }
}

#[test]
fn appending_to_a_bundle_of_the_first_release_loses_nothing() {
    let (scratch, fp8) = (Scratch::new(), "checkpoints/fp8-block-ue8m0-ragged");
    let bundle = scratch.path("model.bundle");
    let append = |checkpoint, gpu, m| {
        let args = ["cache", "export", &data(checkpoint), "--m", m, "--gpu", gpu, "--append", "--output", &bundle];
        run(&scratch, &TestDriver::absent(), &[&args[..], &["--json"]].concat()).succeeds().json()
    };
    fs::copy(frozen("b200.bundle"), &bundle).unwrap();
    assert_eq!(append(fp8, "b200", "32")["modelled_choices"], 19 + 1);
    verify(&scratch, fp8, "b200", &bundle, &["--no-compile", "--m", "8,32,300"]).succeeds();
    verify(&scratch, "release-0.1/checkpoints/moe-fp8-block", "b200", &bundle, &["--no-compile", "--m", "2"])
        .succeeds();

    fs::copy(frozen("measured.bundle"), &bundle).unwrap();
    assert_eq!(append(ACT_ORDER, "h100", "8")["measured_choices"], 1);
}

/// A cache that holds the first release's tuning results.
fn tuned_cache() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir_all(scratch.path("v1/tuning")).unwrap();
    for file in fs::read_dir(frozen("cache/v1/tuning")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), scratch.path(&format!("v1/tuning/{}", file.file_name().display()))).unwrap();
    }
    scratch
}

/// The planted times made blocks of 256 threads win, where the model picks 128.
#[test]
fn the_winners_that_the_first_release_measured_still_run() {
    let (scratch, driver) = (tuned_cache(), TestDriver::new().gpu("h100"));
    for (checkpoint, m, gemms) in [(ACT_ORDER, "8", 1), ("checkpoints/ct-moe-mixtral-w5", "2", 2)] {
        let cache = |args: &[&str]| run(&scratch, &driver, &[&["cache", "--json"], args].concat()).succeeds().json();
        let is_winner = |entry: &&Value| {
            let label = entry["label"].as_str().unwrap();
            ["gemm int3", "gate_up", "grouped_gemm"].iter().any(|name| label.starts_with(name))
                && label.contains("warps=8")
        };
        let winners = || cache(&["list"])["entries"].as_array().unwrap().iter().filter(is_winner).count();
        let before = winners();
        run(&scratch, &driver, &["verify", &data(checkpoint), "--m", m]).succeeds();
        assert_eq!(winners() - before, gemms, "{checkpoint}");
    }
}

#[test]
fn the_tuner_still_has_every_trial_of_the_first_release() {
    let scratch = tuned_cache();
    let cases = [
        ("h100", "cuda", ACT_ORDER, "8", "measured"),
        ("h100", "cuda", "checkpoints/ct-moe-mixtral-w5", "2", "measured"),
        ("a100", "sim:a100", "checkpoints/ct-w8a8-static-asym", "8", "modelled"),
        ("a100", "sim:a100", "checkpoints/ct-moe-mixtral-w5", "2", "modelled"),
    ];
    for (gpu, device, checkpoint, m, basis) in cases {
        let args = ["tune", &data(checkpoint), "--device", device, "--m", m, "--budget", "0", "--json"];
        let report = run(&scratch, &TestDriver::new().gpu(gpu).memory(64 << 20), &args).succeeds().json();
        for result in report["results"].as_array().unwrap() {
            let passed = result["trials"].as_array().unwrap().iter().filter(|trial| trial["verdict"] == basis);
            assert!(passed.count() >= 2, "{result:#}");
        }
    }
}
