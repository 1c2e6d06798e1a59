//! The archive's scripts, rehearsed with this build of the command and the test driver.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bittile_test_driver::{Plant, TestDriver};

use crate::common::*;

/// The unpacked archive, in a folder with a space in its name.
struct Archive(Scratch);

impl Archive {
    fn new() -> Self {
        let archive = Self(Scratch::new());
        let stage = format!("{}/../scripts/stage.sh", env!("CARGO_MANIFEST_DIR"));
        assert!(Command::new(stage).arg(archive.path("")).status().unwrap().success());
        symlink(BITTILE, archive.path("bittile")).unwrap();
        archive
    }

    fn path(&self, name: &str) -> String {
        self.0.path(&format!("an archive/{name}"))
    }

    /// A host with no Python.
    fn command(&self, driver: &TestDriver, script: &str, options: &[&str]) -> Command {
        let mut command = driver.command(self.path(script));
        command.args(options).args(["cuda", &self.path("out")]).stdout(Stdio::null());
        command.env("PYTHON", "false").env("TMPDIR", self.0.path("")).env("CUDA_HOME", self.path("cuda"));
        command
    }

    /// The exit status, and the summary in the report.
    fn run(&self, driver: &TestDriver, script: &str, options: &[&str]) -> (Option<i32>, String) {
        let status = self.command(driver, script, options).status().unwrap();
        let mut files: Vec<_> = fs::read_dir(self.path("out")).unwrap().map(|file| file.unwrap().file_name()).collect();
        files.sort();
        assert_eq!(files, ["report.tar.gz", "summary.txt"]);
        (status.code(), self.reported("summary.txt"))
    }

    /// Empty if there is no such file yet.
    fn reported(&self, file: &str) -> String {
        let tar = Command::new("tar").args(["-xOf", &self.path("out/report.tar.gz"), &format!("./{file}")]).output();
        String::from_utf8(tar.unwrap().stdout).unwrap()
    }
}

/// The lines that start with `word` and hold `text`.
fn count(summary: &str, word: &str, text: &str) -> usize {
    summary.lines().filter(|line| line.starts_with(word) && line.contains(text)).count()
}

fn hopper() -> TestDriver {
    TestDriver::new().gpu("h100")
}

#[test]
fn the_check_runs_checkpoints_on_tensor_cores_each_schedule_and_the_whole_corpus() {
    let options = ["--steps", "checkpoint,stress,corpus,formats,torch", "--patience", "100", "--seconds", "2000"];
    let (status, summary) = Archive::new().run(&hopper().ignore_hazards(), "hardware-check.sh", &options);
    assert_eq!(status, Some(0), "{summary}");
    assert_eq!((count(&summary, "uses", " wgmma."), count(&summary, "ok", "ct-w4-sym-g128")), (1, 1), "{summary}");
    assert_eq!(count(&summary, "ok", "  stress "), 21, "{summary}");
    // Of the corpus, only Blackwell's nine cases are left out.
    assert!(count(&summary, "ok", "  sm") >= 27 && count(&summary, "skipped", "  sm") == 9, "{summary}");
    assert_eq!(count(&summary, "skipped", "torch"), 1, "{summary}");
}

#[test]
fn a_hang_and_a_fault_each_cost_one_check() {
    let driver = hopper().plant("gather_columns", Plant::Hang).plant("quantize", Plant::Fault);
    let archive = Archive::new();
    let (status, summary) = archive.run(&driver, "hardware-check.sh", &["--steps", "selftest", "--only", " 9x1"]);
    assert_eq!((status, count(&summary, "begin", "selftest")), (Some(1), 4), "{summary}");
    assert_eq!(count(&summary, "FAILED", "1/4 column gather, w=int4:g100,a=f16 9x128x500: hung"), 1, "{summary}");
    assert_eq!((count(&summary, "FAILED", " 2/4 "), count(&summary, "ok", " 3/4 ")), (1, 1), "{summary}");
    assert!(summary.contains("2 passed, 3 failed, 0 skipped"), "{summary}");
    assert!(archive.reported("selftest.stderr").contains("go on with --from 3"));
}

#[test]
fn the_run_ends_on_time_and_names_what_it_did_not_reach() {
    let options = ["--steps", "checkpoint,selftest", "--seconds", "15", "--patience", "500"];
    let (status, summary) = Archive::new().run(&hopper().plant("gemm", Plant::Hang), "hardware-check.sh", &options);
    assert_eq!(
        (status, count(&summary, "FAILED", "selftest, from check 1 on: out of time")),
        (Some(1), 1),
        "{summary}"
    );
}

#[test]
fn a_run_that_is_killed_leaves_a_report_that_names_the_check_it_was_in() {
    for signal in ["TERM", "KILL"] {
        let archive = Archive::new();
        let driver = hopper().plant("gemm", Plant::Hang);
        let options = ["--steps", "selftest", "--seconds", "100"];
        let mut script = archive.command(&driver, "hardware-check.sh", &options).stderr(Stdio::null()).spawn().unwrap();
        let started = Instant::now();
        while !archive.reported("summary.txt").contains("selftest 1/") {
            assert!(started.elapsed() < Duration::from_secs(100), "the first check never began");
            thread::sleep(Duration::from_millis(100));
        }
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{signal} {}", script.id())]).status().unwrap().success()
        );
        assert!(!script.wait().unwrap().success());
        let summary = archive.reported("summary.txt");
        assert_eq!(count(&summary, "begin", "selftest 1/"), 1, "{summary}");
        assert_eq!(summary.contains("stopped by a signal"), signal == "TERM", "{summary}");
    }
}

#[test]
fn what_a_sanitizer_finds_fails_the_run_although_every_answer_is_right() {
    let archive = Archive::new();
    let sanitizer = archive.path("cuda/bin/compute-sanitizer");
    fs::create_dir_all(archive.path("cuda/bin")).unwrap();
    fs::write(&sanitizer, "#!/bin/sh\ntool=$2; shift 4; \"$@\" && [ $tool != racecheck ]\n").unwrap();
    fs::set_permissions(&sanitizer, fs::Permissions::from_mode(0o755)).unwrap();
    let (status, summary) = archive.run(&hopper(), "hardware-check.sh", &["--steps", "sanitizer", "--only", "ragged"]);
    assert_eq!((status, count(&summary, "ok", "ragged")), (Some(1), 3), "{summary}");
    assert_eq!((count(&summary, "FAILED", ""), count(&summary, "FAILED", "racecheck")), (1, 1), "{summary}");
}

#[test]
fn timings_go_on_after_a_fault_in_one_file() {
    let archive = Archive::new();
    let options = ["--steps", "choices,peers", "--only", "dependent launch: FP8_BLOCK 1"];
    let (status, summary) = archive.run(&hopper().plant("quantize", Plant::Fault), "timings.sh", &options);
    assert_eq!((status, count(&summary, "FAILED", "choices")), (Some(1), 4), "{summary}");
    assert_eq!(count(&summary, "skipped", "peers"), 1, "{summary}");
    let timings = archive.reported("timings.jsonl");
    assert_eq!(
        (count(&timings, "{\"version\":1", ""), count(&timings, "{", "\"arm\":\"default\"")),
        (4, 4),
        "{timings}"
    );
}

#[test]
fn wrong_usage_is_refused_before_anything_runs() {
    let archive = Archive::new();
    for options in [&["--seconds", "ten"][..], &["--steps", "selftests"], &["--fast"], &["cuda:1"]] {
        let output = archive.command(&hopper(), "hardware-check.sh", options).output().unwrap();
        assert!(output.status.code() == Some(2) && !fs::exists(archive.path("out")).unwrap(), "{output:?}");
    }
}

#[test]
fn stress_fails_a_schedule_whose_answer_is_wrong() {
    let driver = hopper().ignore_hazards().plant("gemm", Plant::Skip);
    bittile_with(&driver, &["selftest", "--stress", "--only", "stream-K"]).fails(1, "2 of 2 checks failed");
}
