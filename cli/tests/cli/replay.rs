use std::fs;

use bittile_test_driver::{Plant, TestDriver};
use safetensors::SafeTensors;

use crate::common::*;

fn case(name: &str) -> String {
    data(&format!("ptx-corpus/{name}"))
}

#[test]
fn writes_the_buffers_by_name_on_a_gpu_of_the_cases_target() {
    let (scratch, case) = (Scratch::new(), case("sm90_tma_wgmma"));
    let output = scratch.path("out.safetensors");
    let run = bittile(&["replay", &case, "--output", &output]).succeeds();
    assert!(run.stdout.contains("passed on sim:h100") && run.stderr.is_empty(), "{run:#?}");

    let files = [output, format!("{case}/data.safetensors")].map(|path| fs::read(path).unwrap());
    let [written, given] = [&files[0], &files[1]].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    assert_eq!(written.len(), 3);
    assert_eq!(written.tensor("a").unwrap(), given.tensor("a").unwrap());
    assert_eq!(written.tensor("c").unwrap(), given.tensor("expected.c").unwrap());
}

#[test]
fn an_unlisted_hazard_fails_unless_only_values_are_checked() {
    let copy = Scratch::copy_of(case("sm90_wgmma_s8"));
    let launch = fs::read_to_string(copy.path("launch.json")).unwrap();
    fs::write(copy.path("launch.json"), launch.replace(r#""cp_async_without_proxy_fence""#, "")).unwrap();
    let run = bittile(&["replay", &copy.path(""), "--json"]).fails(1, "cp_async_without_proxy_fence at PTX line");
    assert_eq!(run.json()["passed"], false);
    bittile(&["replay", &copy.path(""), "--no-hazards"]).succeeds();
}

#[test]
fn profile_adds_the_counts() {
    let report = bittile(&["replay", &case("sm80_w4a16"), "--profile", "--json"]).succeeds().json();
    assert!(report["profile"][0]["counters"]["instructions"]["mma"].as_u64() > Some(0), "{report}");
    assert!(bittile(&["replay", &case("sm80_w4a16"), "--profile"]).succeeds().stdout.contains("bank conflicts"));
}

#[test]
fn runs_on_a_gpu_and_reports_what_goes_wrong_there() {
    let args = ["replay", &case("sm80_w4a16"), "--device", "cuda"];
    assert!(bittile_with(&TestDriver::new(), &args).succeeds().stdout.contains("passed on cuda:0"));
    bittile_with(&TestDriver::new().plant("", Plant::Skip), &args).fails(1, "mismatch");
    bittile_with(&TestDriver::new().plant("", Plant::Fault), &args).fails(1, "CUDA_ERROR_LAUNCH_FAILED");
    bittile_with(&TestDriver::new().memory(1024), &args).fails(1, "out of device memory");
    bittile_with(&TestDriver::new().version(12, 2), &args).fails(1, "up to PTX 8.2");
    bittile_with(&TestDriver::new().gpu("t4"), &args).fails(1, "sm_80");
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let copy = Scratch::copy_of(case("sm80_w4a16"));
    let replay = || bittile(&["replay", &copy.path("")]);
    fs::write(copy.path("data.safetensors"), "damaged").unwrap();
    replay().fails(1, "data.safetensors: not a valid");
    fs::write(copy.path("launch.json"), "{\n\"case\": ,\n}").unwrap();
    replay().fails(1, "launch.json: expected value at line 2");
    fs::remove_file(copy.path("launch.json")).unwrap();
    replay().fails(1, "launch.json: No such file");
}

#[test]
fn the_output_never_replaces_the_case() {
    let copy = Scratch::copy_of(case("sm80_w4a16"));
    for name in ["data.safetensors", "kernel.ptx", "./launch.json"] {
        bittile(&["replay", &copy.path(""), "--output", &copy.path(name)]).fails(1, "one of the inputs");
    }
    bittile(&["replay", &copy.path(""), "--output", &copy.path("out.safetensors")]).succeeds();
}
