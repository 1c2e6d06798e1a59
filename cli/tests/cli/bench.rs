//! `bittile bench`: counts on the simulator, and the test driver's planted times on a GPU.

use bittile_test_driver::{Plant, TestDriver};
use serde_json::{Value, json};

use crate::common::*;

const SMALL: [&str; 7] = ["bench", "--shape", "128x256", "--m", "1,16", "--samples", "2"];

/// A T4 of 8 MiB, so that the copy is 256 KiB each way. The tensor loop is too long to simulate.
fn gpu() -> TestDriver {
    let plants = [("copy_rows", 4.0), ("sweep_rows", 900.0), ("multiply_only", 2000.0), ("gemm", 5.0)];
    let driver = TestDriver::new().gpu("t4").memory(8 << 20).ignore_hazards().plant("multiply_only", Plant::Skip);
    plants.into_iter().fold(driver, |driver, (kernel, time)| driver.plant(kernel, Plant::Microseconds(time)))
}

#[track_caller]
fn assert_near(actual: &Value, expected: f64) {
    assert!((actual.as_f64().unwrap() / expected - 1.0).abs() < 1e-5, "{actual} is not {expected}");
}

#[test]
fn times_are_per_launch_and_stand_against_limits_of_the_same_run() {
    let driver = gpu();
    let report = bittile_with(&driver, &[&SMALL[..], &["--json"]].concat()).succeeds().json();
    let (limits, row) = (&report["limits"], &report["results"][1]);
    let copy = 2.0 * 262_144.0 / 4e3;
    assert_near(&limits["copy_gb_per_second"], copy);
    // Two blocks on each of 40 multiprocessors, and 512 steps of the largest tile.
    let tensor = 2.0 * 80.0 * 512.0 * (128.0 * 256.0 * 64.0) / 2000e6;
    assert_eq!(limits["tensor"][0]["operand"], "f16");
    assert_near(&limits["tensor"][0]["tflops"], tensor);

    let (bytes, flops) = (128.0 * (128.0 + 2.0 * 2.0) + 16.0 * 2.0 * (128.0 + 256.0), 2.0 * 16.0 * 128.0 * 256.0);
    assert_eq!((&row["shape"], &row["microseconds"]["samples"]), (&json!([16, 128, 256]), &json!(2)));
    assert_near(&row["microseconds"]["median"], 5.0);
    assert_near(&row["of_copy_bandwidth"], bytes / 5e3 / copy);
    assert_near(&row["of_tensor_rate"], flops / 5e6 / tensor);
    assert!(row.get("counts").is_none());
}

#[test]
fn the_table_names_the_limits_and_a_wrong_answer_gets_no_time() {
    let driver = gpu().plant("quantize", Plant::Skip);
    let run =
        bittile_with(&driver, &[&SMALL[..], &["--scheme", "W4A16", "--scheme", "W8A8", "--dtype", "f16"]].concat())
            .fails(1, "1 of 2 layers failed:\nw=int8:channel");
    assert!(run.stderr.contains("the answer at M = 1 is wrong"), "{run:#?}");
    assert!(run.stdout.contains("measured in this run: copy 131 GB/s, f16 "), "{run:#?}");
    assert!(run.stdout.contains("16x128x256  5.0") && !run.stdout.contains("w=int8"), "{run:#?}");
}

#[test]
fn the_simulator_gives_counts_and_no_times() {
    let args = [&SMALL[..], &["--scheme", "W4A16", "--scheme", "W8A8"]].concat();
    let report = bittile(&[&args[..], &["--json", "--profile"]].concat()).succeeds().json();
    let results = report["results"].as_array().unwrap();
    let launches: Vec<_> = results.iter().map(|row| row["counts"]["launches"].as_u64().unwrap()).collect();
    assert_eq!((launches, report["profile"].as_array().unwrap().len()), (vec![1, 1, 2, 2], 6));
    // An instruction multiplies 16 x 16 weights by 8 rows.
    assert_eq!(results[1]["counts"]["mma_instructions"], 128 * 256 / 256 * 2);
    assert!(report.get("limits").is_none() && results.iter().all(|row| row.get("microseconds").is_none()));

    let text = bittile(&args).succeeds().stdout;
    assert!(text.starts_with("sim:a100: simulated counts") && !text.contains("µs") && !text.contains("/s"), "{text}");
}

#[test]
fn a_checkpoint_gives_one_row_for_each_scheme_and_shape() {
    let checkpoint = data("checkpoints/ct-w4-sym-g128");
    let layers = bittile(&["inspect", &checkpoint, "--json"]).succeeds().json();
    let mut shapes: Vec<_> =
        layers["layers"].as_array().unwrap().iter().map(|layer| layer["shape"].to_string()).collect();
    shapes.sort();
    shapes.dedup();
    let report = bittile(&["bench", &checkpoint, "--m", "3", "--json"]).succeeds().json();
    assert_eq!(report["results"].as_array().unwrap().len(), shapes.len());
}

#[test]
fn what_cannot_finish_is_refused_at_once() {
    bittile(&["bench", "--shape", "8192x8192", "--m", "4096"]).fails(1, "4096x8192x8192 is too large to simulate");
    bittile(&["bench", "--shape", "1x1", "--m", "1073741824"]).fails(1, "too large");
    bittile_with(&gpu(), &["bench", "--shape", "65536x65536", "--samples", "1"]).fails(1, "half of its memory");
    bittile(&["bench", "--shape", "0x8"]).fails(2, "4096x14336");
    bittile(&["bench", "--samples", "0"]).fails(2, "--samples");
}
