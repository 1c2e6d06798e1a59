//! `bittile timings` with the test driver's planted times, and `bittile fit`.

use std::fs;

use bittile_test_driver::{Plant, TestDriver};
use serde_json::Value;

use crate::common::*;

const FENCES: &str = "proxy fences: W4A16 64x";
const DEPENDENT: &str = "dependent launch: W4A16 1x6144";

fn timings(driver: &TestDriver, file: &str, only: &str) -> Run {
    bittile_with(driver, &["timings", "--output", file, "--only", only])
}

fn lines(file: &str) -> Vec<Value> {
    fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn only_the_arm_without_fences_runs_edited_code_and_none_of_it_is_stored() {
    let driver = TestDriver::new().gpu("h100").ignore_hazards().plant("// removed: fence", Plant::Microseconds(7.0));
    let scratch = Scratch::new();
    let (file, cache) = (scratch.path("timings.jsonl"), scratch.path("cache"));
    let mut command = driver.command(BITTILE);
    let output =
        command.args(["timings", "--output", &file, "--only", FENCES]).env("BITTILE_CACHE_DIR", &cache).output();
    assert!(output.as_ref().unwrap().stdout.starts_with(b"REHEARSAL"), "{output:?}");
    let [header, on, off] = &lines(&file)[..] else { panic!("{output:?}") };
    assert_eq!((&header["version"], &header["basis"]), (&1.into(), &"rehearsal".into()));
    let times = [on, off].map(|row| row["microseconds"]["median"].as_f64().unwrap().round());
    assert_eq!((times, &on["tile"]), ([10.0, 7.0], &off["tile"]));
    assert!(!fs::exists(cache).unwrap());
}

#[test]
fn an_edit_that_changes_the_answer_gets_no_time() {
    let driver = TestDriver::new().gpu("h100").ignore_hazards().plant("// removed: fence", Plant::Skip);
    let scratch = Scratch::new();
    timings(&driver, &scratch.path("file"), FENCES).fails(1, "off FAILED: the answer is wrong");
    let off = &lines(&scratch.path("file"))[2];
    assert!(off["status"] == "failed" && off.get("microseconds").is_none(), "{off}");
}

#[test]
fn dependent_launch_is_turned_off_where_there_is_one() {
    let scratch = Scratch::new();
    for (gpu, status) in [("h100", "ok"), ("a100", "skipped")] {
        timings(&TestDriver::new().gpu(gpu), &scratch.path(gpu), DEPENDENT).succeeds();
        assert_eq!(lines(&scratch.path(gpu))[2]["status"], status);
    }
}

#[test]
fn each_hint_to_l2_is_in_the_kernels_of_the_arms_that_name_it() {
    for (instruction, hinted) in
        [("createpolicy", [false, true, false, true]), ("prefetch.global", [false, false, true, true])]
    {
        let (driver, scratch) =
            (TestDriver::new().gpu("h100").plant(instruction, Plant::Microseconds(7.0)), Scratch::new());
        timings(&driver, &scratch.path("file"), "hints to L2: W4A16 MLP 3584x8192, 1 tokens").succeeds();
        let rows = lines(&scratch.path("file"));
        let times = Vec::from_iter(rows[1..].iter().map(|row| row["microseconds"]["median"].as_f64().unwrap().round()));
        assert_eq!(times, hinted.map(|is_hinted| if is_hinted { 24.0 } else { 30.0 }), "{instruction}");
    }
}

#[test]
fn a_file_is_added_to_only_if_it_holds_timings_of_the_same_gpu() {
    let scratch = Scratch::new();
    let file = scratch.path("file");
    let sample = fs::read_to_string(data("timings-1.jsonl")).unwrap();
    for (text, refusal) in [("my notes\n", "line 1"), (&sample, "holds timings of NVIDIA H100")] {
        fs::write(&file, text).unwrap();
        timings(&TestDriver::new(), &file, DEPENDENT).fails(1, refusal);
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
    // As a killed process leaves it.
    fs::write(&file, &sample[..sample.len() - 20]).unwrap();
    timings(&TestDriver::new().gpu("h100"), &file, DEPENDENT).succeeds();
    bittile(&["fit", &file]).succeeds();
    bittile(&["timings", "--output", &file]).fails(1, "measures no time");
}

/// The sample was written by the first version of the format, through the test driver. Never write it again.
#[test]
fn the_frozen_sample_is_fitted() {
    let sample = data("timings-1.jsonl");
    let fit = bittile(&["fit", &sample, "--json"]).succeeds().json();
    assert!(
        fit["timings"].as_u64().unwrap() >= 20 && fit["error_after"].as_f64() < fit["error_before"].as_f64(),
        "{fit}"
    );
    assert!(bittile(&["fit", &sample]).succeeds().stdout.starts_with("REHEARSAL"));
}

#[test]
fn what_cannot_be_fitted_is_refused_with_its_cause() {
    let scratch = Scratch::new();
    let sample = fs::read_to_string(data("timings-1.jsonl")).unwrap();
    for (text, cause) in [
        (String::new(), "holds no timings"),
        (sample.replace("\"version\":1", "\"version\":2"), "it has version 2"),
        (sample.lines().next().unwrap().into(), "a fit needs 20 timings"),
        (sample.replace("\"warps\":4", "\"warps\":0"), "cannot have taken"),
    ] {
        fs::write(scratch.path("file"), text).unwrap();
        bittile(&["fit", &scratch.path("file")]).fails(1, cause);
    }
}
