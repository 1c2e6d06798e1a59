use bittile_test_driver::TestDriver;

use crate::common::*;

#[test]
fn without_a_gpu_one_line_says_that_the_simulator_is_used() {
    let run = bittile(&["doctor"]).succeeds();
    assert!(run.stdout.contains("no NVIDIA driver") && run.stdout.contains("sim:a100"), "{run:#?}");
    assert!(run.stderr.lines().count() == 1 && run.stderr.contains("sim:a100"), "{run:#?}");
    assert_eq!(bittile(&["doctor", "--device", "sim:t4"]).succeeds().stderr, "");
}

#[test]
fn lists_the_gpus_and_selects_the_first() {
    let driver = TestDriver::new().gpu("h100").gpus(2).version(12, 8);
    let report = bittile_with(&driver, &["--json", "doctor"]).succeeds().json();
    assert_eq!((&report["selected"]["device"], &report["gpus"][1]["device"]), (&"cuda:0".into(), &"cuda:1".into()));
    assert_eq!(report["selected"]["compute_capability"], "9.0");
    assert_eq!(report["selected"]["max_ptx_version"], "8.7");
    assert_eq!(report["version"], 1);
}

#[test]
fn fails_when_the_device_asked_for_is_unusable() {
    let args = ["doctor", "--device", "cuda:1"];
    bittile(&args).fails(1, "no NVIDIA driver");
    bittile_with(&TestDriver::new(), &args).fails(1, "there is no cuda:1");
    bittile_with(&TestDriver::new().version(11, 4), &args).fails(1, "CUDA 11.4");
    bittile_with(&TestDriver::new().without("cuInit"), &args).fails(1, "no `cuInit`");
}
