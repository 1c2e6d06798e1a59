//! Replaying cases: verdicts, and errors that name their line.

use std::fs;

use bittile_runtime::{Device, Result};
use bittile_tools::replay::{Case, Report};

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
        (r#""value": 100"#, r#""value": "100""#, "not a number", 5),
        (r#""size": 128"#, r#""size": 64"#, "parameter 0 has 128 bytes, not 64", 5),
        (r#""entry":"#, r#""cluster": [7, 1, 1], "entry":"#, "a cluster of [7, 1, 1]", 0),
        (r#""dynamic_shared_bytes""#, r#""shared_bytes""#, "unknown field `shared_bytes`", 0),
        (r#""value": 100"#, r#""value": 100, "sign": 1"#, "unknown field `sign`", 0),
        (r#""kind": "null""#, r#""kind": "null", "value": 1"#, "takes no value", 5),
        (r#""tensorRank": 2"#, r#""tensorRank": 2, "pitch": 1"#, "unknown field `pitch`", 0),
        (r#""bytes": 59200"#, r#""bytes": 59200, "offset": 2"#, "unknown field `offset`", 0),
        (r#""atol""#, r#""ulps": 1, "atol""#, "unknown field `ulps`", 0),
    ];
    for (from, to, words, slack) in mistakes {
        let (result, line) = edited("sm90_tma_wgmma", "launch.json", from, to);
        let message = result.unwrap_err().to_string();
        assert!(message.contains("launch.json") && message.contains(words), "{message}");
        let reported = message.rsplit_once("at line ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        assert!(reported.is_some_and(|reported| line.abs_diff(reported) <= slack), "not near line {line}: {message}");
    }
}

/// Replays a kernel that stores its scalar parameter, of the PTX type `declared`, and gives the word stored: of 64 bits, the high one.
fn with_scalar(declared: &str, keys: &str, [grid, block]: [[u32; 3]; 2]) -> Result<u32> {
    let folder = tempfile::tempdir().unwrap();
    let (load, offset) = match &declared[1..] {
        "16" => ("u16", 0),
        "32" => ("b32", 0),
        _ => ("b32", 4),
    };
    let ptx = format!(
        ".version 7.0 .target sm_80 .address_size 64 .entry echo(.param .u64 out, .param .{declared} x) {{
            .reg .b64 %out; .reg .b32 %x; ld.param.u64 %out, [out]; ld.param.{load} %x, [x+{offset}];
            st.global.b32 [%out], %x; }}"
    );
    let launch = format!(
        r#"{{"case": "echo", "entry": "echo", "target": "sm_80", "grid": {grid:?}, "block": {block:?},
            "params": [{{"kind": "buffer", "buffer": "lock"}}, {{"kind": "scalar", {keys}}}],
            "buffers": {{"lock": {{"element": "i32", "shape": [1], "bytes": 4}}}},
            "checks": [{{"buffer": "lock", "expected": "expected.lock", "atol": 0, "rtol": 0}}]}}"#
    );
    fs::write(folder.path().join("kernel.ptx"), ptx).unwrap();
    fs::write(folder.path().join("launch.json"), launch).unwrap();
    fs::copy(corpus().join("sm80_lock_reset/data.safetensors"), folder.path().join("data.safetensors")).unwrap();
    let report = Case::read(folder.path())?.run(&Device::open("sim:a100")?)?.report;
    Ok(report.checks[0].first_mismatch.map_or(0, |stored| stored.got as i32 as u32))
}

const ONE_THREAD: [[u32; 3]; 2] = [[1; 3]; 2];

#[test]
fn scalars_of_every_type_reach_the_kernel() {
    for (declared, keys, bits) in [
        ("f32", r#""size": 4, "value": -1.5"#, 0xbfc0_0000),
        ("b32", r#""value": 2.0"#, 0x4000_0000),
        ("f32", r#""value": 2"#, 0x4000_0000),
        ("f32", r#""value": 1065353216"#, 0x3f80_0000),
        ("f32", r#""value": 16777216, "element": "f32""#, 0x4b80_0000),
        ("f32", r#""value": "-inf""#, 0xff80_0000),
        ("f64", r#""value": 0.5"#, 0x3fe0_0000),
        ("b16", r#""value": 1, "element": "f16""#, 0x3c00),
        ("u16", r#""value": 1.0, "element": "bf16""#, 0x3f80),
        ("s16", r#""value": -2"#, 0xfffe),
        ("u32", r#""value": true"#, 1),
        ("u64", r#""value": 18446744073709551615"#, u32::MAX),
    ] {
        assert_eq!(with_scalar(declared, keys, ONE_THREAD).unwrap(), bits, "{declared}: {keys}");
    }
    assert_refused(with_scalar("u32", r#""value": 1.5"#, ONE_THREAD), "takes a .u32");
    assert_refused(with_scalar("b16", r#""value": 1.5"#, ONE_THREAD), "needs an `element`");
    assert_refused(with_scalar("f32", r#""value": 1e39"#, ONE_THREAD), "not a float of 4 bytes");
    assert_refused(with_scalar("b32", r#""value": 1, "element": "f16""#, ONE_THREAD), "not a float of 4 bytes");
}

#[test]
fn an_empty_grid_or_block_is_refused() {
    for empty in [[0, 1, 1], [1, 0, 1], [1, 1, 0]] {
        assert_refused(with_scalar("u32", r#""value": 0"#, [empty, [1; 3]]), &format!("the grid {empty:?} is empty"));
        assert_refused(with_scalar("u32", r#""value": 0"#, [[1; 3], empty]), &format!("the block {empty:?} is empty"));
    }
}

#[test]
fn a_division_without_a_rounding_is_refused() {
    let (result, line) = edited("sm80_softmax", "kernel.ptx", "div.full.f32", "div.f32");
    assert_refused(result, &format!("PTX line {line}: in `div.f32`, expected a rounding"));
}

#[test]
fn malformed_ptx_names_its_file_and_line() {
    let (result, line) = edited("sm80_w4a16", "kernel.ptx", "mma.sync", "mmb.sync");
    assert_refused(result, &format!("kernel.ptx: PTX line {line}"));
}
