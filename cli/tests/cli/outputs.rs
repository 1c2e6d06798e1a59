//! Where commands write, and what they leave alone.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use bittile_test_driver::TestDriver;

use crate::common::{BITTILE, Scratch, bittile, data};

const EXPORT: [&str; 10] = ["cache", "export", "--scheme", "W4A16", "--shape", "64x128", "--m", "1", "--gpu", "a100"];

#[test]
fn an_output_is_written_through_a_symbolic_link() {
    let scratch = Scratch::new();
    let (link, target) = (scratch.path("link"), scratch.path("target"));
    symlink("target", &link).unwrap();
    // The link dangles at first, and then leads to the earlier output.
    for (emit, words) in [("ptx", ".entry"), ("llvm", "llvm.nvvm")] {
        bittile(&["compile", "--scheme", "W4A16", "--shape", "1x64x128", "--emit", emit, "--output", &link]).succeeds();
        assert!(Path::new(&link).is_symlink() && fs::read_to_string(&target).unwrap().contains(words));
    }
}

#[test]
fn an_output_never_replaces_a_bundle_in_use() {
    let (scratch, case) = (Scratch::new(), data("checkpoints/ct-w4-sym-g128"));
    let (bundle, layer) = (scratch.path("bundle"), "model.layers.3.mlp.down_proj");
    bittile(&[&EXPORT[..], &["--output", &bundle]].concat()).succeeds();
    let (before, input) = (fs::read(&bundle).unwrap(), format!("{case}/expected.safetensors:{layer}.input"));
    let run = ["run", &case, "--layer", layer, "--input", &input, "--output"];
    let compile = ["compile", "--scheme", "W4A16", "--shape", "1x64x128", "--gpu", "h100", "--output"];
    for command in [&run[..], &["tune", &case, "--m", "1", "--plot"], &compile, &["dequantize", &case, "--output"]] {
        bittile(&[command, &[&bundle, "--bundle", &bundle]].concat()).fails(1, "one of the inputs");
    }
    assert_eq!(fs::read(&bundle).unwrap(), before);

    for command in [&compile[..], &[&EXPORT[..], &["--gpu", "h100", "--output"]].concat()] {
        bittile(&[command, &[&scratch.path("out"), "--bundle", &scratch.path("absent")]].concat()).fails(1, "absent");
    }
}

#[test]
fn json_reports_take_paths_that_are_not_utf8() {
    let scratch = Scratch::new();
    let path = |name| Path::new(&scratch.path("")).join(OsStr::from_bytes(name));
    let json = |args: &[&str], last: &[&OsStr]| {
        let driver = TestDriver::absent();
        let mut command = driver.command(BITTILE);
        let done =
            command.env("BITTILE_CACHE_DIR", path(b"cach\xe9")).arg("--json").args(args).args(last).output().unwrap();
        assert!(done.status.success(), "{done:?}");
        serde_json::from_slice::<serde_json::Value>(&done.stdout).unwrap()
    };
    assert_eq!(json(&EXPORT, &["--output".as_ref(), path(b"mod\xe8le").as_ref()])["variants"], 1);
    assert_eq!(json(&["cache", "list"], &[])["entries"][0]["kind"], "kernel");
}
