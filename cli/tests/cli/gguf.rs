//! Every command that takes a checkpoint, on GGUF files.

use std::fs;

use bittile_formats::{TensorFile, reference};
use bittile_test_driver::TestDriver;

use crate::common::*;

const TYPES: &str = "gguf/types.gguf";
const MOE: &str = "gguf/qwen3moe.gguf";

#[test]
fn inspect_lists_every_type_and_names_the_one_that_is_refused() {
    let report = bittile(&["inspect", &data(TYPES), "--device", "sim:h100", "--json"]).fails(1, "type IQ2_XS").json();
    let runs = report["layers"].as_array().unwrap().iter().filter(|layer| layer["operand"] == "f16");
    assert_eq!((runs.count(), &report["format"]), (13, &"gguf".into()));
}

#[test]
fn layers_verify_whole_and_sharded_and_a_file_that_is_cut_short_is_named() {
    let (path, scratch) = (data(TYPES), Scratch::new());
    bittile(&["verify", &path, "--layer", "Q4_K", "--tp", "2", "--device", "sim:h100"]).succeeds();
    bittile(&["verify", &path, "--layer", "Q6_K", "--m", "300", "--dtype", "bf16", "--device", "sim:b200"]).succeeds();
    fs::write(scratch.path("part.gguf"), &fs::read(path).unwrap()[..5000]).unwrap();
    bittile(&["verify", &scratch.path("part.gguf")]).fails(1, "the file is truncated");
}

#[test]
fn a_block_gives_the_output_of_transformers_however_it_is_cut() {
    let (stored, scratch) = (data("gguf/qwen3moe.safetensors"), Scratch::new());
    let (input, output) = (format!("{stored}:blk.0.moe_input"), scratch.path("y"));
    let expected = |part| TensorFile::open(&stored).unwrap().get(&format!("blk.0.{part}")).unwrap();
    for cut in [&["--device", "sim:b200"][..], &["--tp", "3", "--split", "expert"], &["--tp", "2", "--split", "k"]] {
        bittile(&[&["run", &data(MOE), "--layer", "blk.0", "--input", &input, "--output", &output], cut].concat())
            .succeeds();
        let [y, ids] = ["output", "topk_ids"].map(|name| TensorFile::open(&output).unwrap().get(name).unwrap());
        assert_eq!(ids.bytes(), expected("topk_ids").bytes(), "{cut:?}");
        assert!(reference::relative_l2(&y.to_f32(), &expected("moe_output").to_f32()) < 1.2e-2, "{cut:?}");
    }
}

#[test]
fn what_is_tuned_and_bundled_runs_without_compiling() {
    let (tuned, empty, path) = (Scratch::new(), Scratch::new(), data(MOE));
    let run = |cache: &Scratch, args: &[&str]| {
        let mut command = TestDriver::absent().command(BITTILE);
        command.env("BITTILE_CACHE_DIR", cache.path("cache")).args(args);
        let output = command.args([&path, "--m", "2", "--device", "sim:a100"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let bundle = tuned.path("model.bundle");
    run(&tuned, &["tune", "--budget", "0"]);
    run(&tuned, &["cache", "export", "--output", &bundle]);
    run(&empty, &["verify", "--bundle", &bundle, "--no-compile"]);
}

#[test]
fn the_checker_finds_one_flipped_bit_and_dequantize_writes_every_expert() {
    let (path, scratch) = (data(MOE), Scratch::new());
    let (copy, mut bytes) = (scratch.path("copy.gguf"), fs::read(&path).unwrap());
    fs::write(&copy, &bytes).unwrap();
    bittile(&["check", "compare", &path, &copy]).succeeds();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&copy, &bytes).unwrap();
    bittile(&["check", "compare", &path, &copy]).fails(1, "blk.0.experts.5.down_proj");
    bittile(&["dequantize", &path, "--output", &scratch.path("out")]).succeeds();
    assert_eq!(TensorFile::open(scratch.path("out")).unwrap().names().len(), 6 * 3);
}
