//! Replaying cases: verdicts, and errors that name their line.

use std::fs;

use bittile_runtime::replay::{Case, Report};
use bittile_runtime::{Device, Result};

use crate::common::*;

/// Replays a corpus case with the first `from` in one of its files changed to `to`. Also gives the changed line.
fn edited(case: &str, file: &str, from: &str, to: &str) -> (Result<Report>, usize) {
    let folder = tempfile::tempdir().unwrap();
    for name in ["kernel.ptx", "launch.json", "data.safetensors"] {
        fs::write(folder.path().join(name), fs::read(corpus().join(case).join(name)).unwrap()).unwrap();
    }
    let text = fs::read_to_string(folder.path().join(file)).unwrap();
    let line = 1 + text[..text.find(from).unwrap()].matches('\n').count();
    fs::write(folder.path().join(file), text.replacen(from, to, 1)).unwrap();
    let run = |case: Case| Ok(case.run(&Device::from_spec(&case.simulated_device()?)?)?.report);
    (Case::read(folder.path()).and_then(run), line)
}

#[test]
fn a_deviation_passes_only_while_it_is_listed() {
    let kind = "cp_async_without_proxy_fence";
    let listed = edited("sm90_wgmma_s8", "launch.json", kind, kind).0.unwrap();
    assert!(listed.passed && listed.deviations[0].kind == kind, "{listed:?}");
    let unlisted = edited("sm90_wgmma_s8", "launch.json", kind, "another").0.unwrap();
    assert!(!unlisted.passed && unlisted.hazards[0].kind == kind, "{unlisted:?}");
    assert_eq!(unlisted.checks[0].mismatches, 0);
}

#[test]
fn wrong_values_fail() {
    let report = edited("sm80_w4a16", "kernel.ptx", "%ctaid.x", "0").0.unwrap();
    assert!(!report.passed && report.checks[0].mismatches > 0, "{report:?}");
}

#[test]
fn mistakes_in_the_launch_file_name_their_line() {
    // The last number is how many lines the report may be from the edit, which can be inside a longer object.
    let mistakes = [
        (r#""entry":"#, r#""entry""#, "expected `:`", 0),
        (r#""entry": ""#, r#""entry": "no_"#, "no kernel `no_", 0),
        (r#""sm_90a""#, r#""sm_1a""#, "no GPU that runs sm_1a", 0),
        ("49208", "-1", "expected u32", 0),
        (r#""kind": "scalar""#, r#""kind": "scaler""#, "unknown variant `scaler`", 0),
        (r#""value": 100"#, r#""value": 4294967296"#, "not an integer of 4 bytes", 5),
        (r#""size": 4"#, r#""size": 8"#, "parameter 1 has 4 bytes, not 8", 5),
        (r#""size": 4"#, r#""size": 99999999999"#, "1 to 8 bytes", 5),
        (r#""buffer": "a""#, r#""buffer": "z""#, "no buffer `z`", 5),
        (r#""tensorRank": 2"#, r#""tensorRank": 9"#, "need 9 entries", 10),
        (r#""element": "f16""#, r#""element": "f32""#, "do not make a tensor", 2),
        (r#""bytes": 59200"#, r#""bytes": 2"#, "59200 bytes in data.safetensors, not 2", 8),
        ("expected.c", "expected.z", "no tensor `expected.z`", 3),
    ];
    for (from, to, words, slack) in mistakes {
        let (result, line) = edited("sm90_tma_wgmma", "launch.json", from, to);
        let message = result.unwrap_err().to_string();
        assert!(message.contains("launch.json") && message.contains(words), "{message}");
        let reported = message.rsplit_once("at line ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        assert!(reported.is_some_and(|reported| line.abs_diff(reported) <= slack), "not near line {line}: {message}");
    }
}

#[test]
fn malformed_ptx_names_its_file_and_line() {
    let (result, line) = edited("sm80_w4a16", "kernel.ptx", "mma.sync", "mmb.sync");
    assert_refused(result, &format!("kernel.ptx: PTX line {line}"));
}
