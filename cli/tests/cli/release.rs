//! The commands, options and JSON keys of the release, as `tests/release` lists them, are still honoured.

use std::collections::BTreeSet;

use bittile_test_driver::{Plant, TestDriver};
use serde_json::Value;

use crate::common::*;

const WRONG_USAGE: Option<i32> = Some(2);

/// The lines of a list, after its comment.
fn listed(file: &str) -> String {
    std::fs::read_to_string(data(&format!("../release/{file}"))).unwrap().split_once('\n').unwrap().1.to_owned()
}

/// Runs a line that starts with `bittile`, in `folder`.
fn run(driver: &TestDriver, folder: &Scratch, line: &str) -> Run {
    let mut command = driver.command(BITTILE);
    command.args(line.split(' ').skip(1)).current_dir(folder.path("")).env("BITTILE_CACHE_DIR", folder.path("cache"));
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[test]
fn every_option_is_accepted() {
    let (driver, folder) = (TestDriver::absent(), Scratch::new());
    for line in listed("options.txt").lines() {
        let (command, options) = line.split_once(" | ").unwrap();
        for option in options.split(' ') {
            run(&driver, &folder, &format!("{command} {option} --help")).succeeds();
        }
        assert_eq!(run(&driver, &folder, &format!("{command} --unheard-of --help")).status, WRONG_USAGE);
    }
}

/// They name files that are not there, or sizes that take a GPU. Without either, each stops once it is understood.
#[test]
fn every_documented_line_is_understood() {
    let (driver, folder) = (TestDriver::absent(), Scratch::new());
    for line in listed("documented.txt").lines() {
        let device = if line.contains("--device") { "" } else { " --device cuda" };
        let run = run(&driver, &folder, &format!("{line}{device}"));
        assert!(matches!(run.status, Some(0 | 1)), "{line}: {run:#?}");
    }
}

/// Adds `PATH TYPE` for the value and all inside it. Each also counts as `null`, which stands for any type.
fn describe(value: &Value, path: &str, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(members) => {
            members.iter().for_each(|(key, member)| describe(member, &format!("{path}.{key}"), found));
            "object"
        }
        Value::Array(items) => {
            items.iter().for_each(|item| describe(item, &format!("{path}[]"), found));
            "array"
        }
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    };
    found.extend([format!("{path} {kind}"), format!("{path} null")]);
}

#[test]
fn every_report_keeps_its_status_and_its_keys() {
    // Little memory keeps the flushes of L2 short. The loop that measures the tensor rate is too long to simulate.
    let gpu = TestDriver::new().gpu("t4").memory(8 << 20).ignore_hazards().plant("multiply_only", Plant::Skip);
    let (absent, folder) = (TestDriver::absent(), Scratch::new());
    std::os::unix::fs::symlink(data(".."), folder.path("tests")).unwrap();
    for section in listed("reports.txt").trim().split("\n\n") {
        let (line, expected) = section.split_once('\n').unwrap();
        let run = run(if line.contains("--device cuda") { &gpu } else { &absent }, &folder, &format!("{line} --json"));
        let mut found = BTreeSet::from([format!("status {}", run.status.unwrap())]);
        describe(&serde_json::from_str(&run.stdout).unwrap_or_default(), "", &mut found);
        let lost: Vec<&str> = expected.lines().filter(|&key| !found.contains(key)).collect();
        assert!(lost.is_empty(), "`{line}` no longer gives {lost:#?}\n{}", run.stderr);
    }
}
