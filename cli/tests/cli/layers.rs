//! `run`, `verify`, `inspect`, `compile` and `selftest`.

use bittile_formats::{DType, HostTensor, TensorFile, reference};
use bittile_test_driver::{Plant, TestDriver};

use crate::common::{Run, Scratch, bittile, bittile_with, data};

const CASE: &str = "checkpoints/ct-w4-sym-g128";

/// The first quantized layer of a checkpoint.
fn first_layer(case: &str) -> String {
    bittile_formats::Checkpoint::open(data(case)).unwrap().layer_names().remove(0)
}

fn expected(case: &str, suffix: &str) -> HostTensor {
    let file = TensorFile::open(data(&format!("{case}/expected.safetensors"))).unwrap();
    file.get(&format!("{}.{suffix}", first_layer(case))).unwrap()
}

fn run(driver: &TestDriver, input: &str, output: &str, more: &[&str]) -> Run {
    let (checkpoint, layer) = (data(CASE), first_layer(CASE));
    bittile_with(
        driver,
        &[&["run", &checkpoint, "--layer", &layer, "--input", input, "--output", output], more].concat(),
    )
}

/// Runs the case's own input, checks the result against its library's, and returns it.
#[track_caller]
fn run_case(driver: &TestDriver, more: &[&str]) -> (Run, HostTensor) {
    let (scratch, file) = (Scratch::new(), data(&format!("{CASE}/expected.safetensors")));
    let done = run(driver, &format!("{file}:{}.input", first_layer(CASE)), &scratch.path("y"), more).succeeds();
    let (y, expected) = (TensorFile::open(scratch.path("y")).unwrap().get("output").unwrap(), expected(CASE, "output"));
    assert_eq!(y.shape(), expected.shape());
    assert!(reference::relative_l2(&y.to_f32(), &expected.to_f32()) < 4e-3);
    (done, y)
}

#[test]
fn run_falls_back_on_the_simulator_and_says_so() {
    let (done, y) = run_case(&TestDriver::absent(), &[]);
    assert_eq!((y.dtype(), done.stderr.lines().count()), (DType::Bf16, 1), "{done:?}");
    assert!(done.stderr.contains("sim:a100"));
}

#[test]
fn run_on_cuda_gives_the_simulator_s_bits() {
    for gpu in ["a100", "h100"] {
        let (done, on_cuda) = run_case(&TestDriver::new().gpu(gpu), &["--device", "cuda", "--json"]);
        assert_eq!(done.json()["device"], "cuda:0");
        assert_eq!(on_cuda, run_case(&TestDriver::absent(), &["--device", &format!("sim:{gpu}")]).1);
    }
}

#[test]
fn run_takes_types_shards_and_a_profile() {
    let run = |more: &[&str]| run_case(&TestDriver::absent(), more);
    assert_eq!(run(&["--out-type", "f32", "--batch-invariant"]).1.dtype(), DType::F32);
    assert_eq!(run(&["--device", "sim:t4", "--dtype", "f16"]).1.dtype(), DType::F16);
    assert_eq!(run(&["--tp", "3", "--split", "k"]).1.dtype(), DType::Bf16);
    let profile = run(&["--tp", "2", "--split", "n", "--profile", "--json"]).0.json()["profile"].clone();
    assert_eq!(profile.as_array().unwrap().len(), 2);
    assert!(profile[0]["counters"]["global_bytes_read"].as_u64().unwrap() > 32 * 384 / 2);
}

#[test]
fn run_takes_inputs_as_people_save_them() {
    let (scratch, driver, x) = (Scratch::new(), TestDriver::absent(), expected(CASE, "input"));
    let (input, output, k) = (scratch.path("a:b.safetensors"), scratch.path("y"), x.shape()[1]);
    let none = HostTensor::from_f32(DType::F16, &[0, k], &[]).unwrap();
    for (x, shape) in [(x.cast(DType::Bf16).reshape(&[1, 5, k]).unwrap(), vec![1, 5, 64]), (none, vec![0, 64])] {
        TensorFile::write(&input, &[("hidden", &x)]).unwrap();
        run(&driver, &input, &output, &[]).succeeds();
        assert_eq!(TensorFile::open(&output).unwrap().get("output").unwrap().shape(), shape);
    }
}

#[test]
fn run_names_what_is_wrong_and_writes_nothing() {
    let (scratch, driver) = (Scratch::new(), TestDriver::absent());
    let (input, output) = (scratch.path("x"), scratch.path("y"));
    let (narrow, ids) =
        (HostTensor::from_f32(DType::F32, &[1, 2], &[0.0; 2]).unwrap(), HostTensor::from_i32(&[1], &[1]).unwrap());
    TensorFile::write(&input, &[("narrow", &narrow), ("ids", &ids), ("good", &expected(CASE, "input"))]).unwrap();
    let attempt = |tensor: &str, more: &[&str]| run(&driver, &format!("{input}{tensor}"), &output, more);

    attempt("", &[]).fails(1, "holds 3 tensors; name one");
    attempt(":narrow", &[]).fails(1, "[1, 2], but the layer takes M x 384");
    attempt(":ids", &[]).fails(1, "is i32");
    attempt(":other", &[]).fails(1, "other");
    attempt(".missing:good", &[]).fails(1, "x.missing");
    attempt(":good", &["--device", "sim:t4"]).fails(1, "--dtype f16");
    attempt(":good", &["--tp", "2", "--split", "expert"]).fails(1, "MoE");
    attempt(":good", &["--tp", "0"]).fails(2, "--tp");
    attempt(":good", &["--dtype", "f32"]).fails(2, "f16, bf16");
    run(&driver, &format!("{input}:good"), &input, &[]).fails(1, "one of the inputs");
    bittile(&["run", &data(CASE), "--layer", "nope", "--input", &input, "--output", &output]).fails(1, "nope");
    assert!(!std::path::Path::new(&output).exists());
}

#[test]
fn verify_reports_each_layer_and_each_cut() {
    let report = bittile(&["verify", &data(CASE), "--json"]).succeeds().json();
    let errors: Vec<f64> =
        report["layers"].as_array().unwrap().iter().map(|row| row["relative_l2"].as_f64().unwrap()).collect();
    assert!(errors.len() == 2 && errors.iter().all(|error| (1e-4..4e-3).contains(error)), "{report}");
    let text = bittile(&["verify", &data("checkpoints/ct-w3-asym-g64-actorder"), "--tp", "2"]).succeeds().stdout;
    assert!(text.contains("in 2 along n") && text.contains("in 2 along k") && text.contains("2 of 2 passed"), "{text}");
}

#[test]
fn verify_and_selftest_fail_when_a_kernel_is_wrong_or_refused() {
    let driver = TestDriver::new().plant("gemm", Plant::Skip);
    bittile_with(&driver, &["verify", &data(CASE)]).fails(1, "2 of 2 checks failed");
    let report = bittile_with(&driver, &["selftest", "--only", "ragged", "--json"]).fails(1, "WRONG").json();
    assert_eq!((&report["passed"], &report["checks"][0]["status"]), (&false.into(), &"wrong".into()));
    bittile(&["verify", &data(CASE), "--device", "sim:t4"]).fails(1, "--dtype f16");
}

#[test]
fn selftest_passes_through_the_driver() {
    let report = bittile_with(&TestDriver::new().gpu("h100"), &["selftest", "--json"]).succeeds().json();
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.len() >= 50 && checks.iter().all(|check| check["status"] == "passed"), "{report}");
    let text = bittile(&["selftest", "--device", "sim:t4", "--only", "MXFP8"]).succeeds().stdout;
    assert!(text.contains("0 failed and 2 refused"), "{text}");
}

#[test]
fn inspect_gives_instructions_or_the_reason_for_none() {
    let inspect =
        |case: &str, device| bittile(&["inspect", &data(case), "--device", device, "--json"]).succeeds().json();
    let layer = inspect(CASE, "sim:h100")["layers"][0].clone();
    assert_eq!((&layer["shape"], &layer["scheme"]), (&serde_json::json!([64, 384]), &"w=int4:g128,a=bf16".into()));
    assert!(layer["kernels"][1]["instructions"].to_string().contains("wgmma"), "{layer}");
    assert!(inspect(CASE, "sim:t4")["layers"][0]["refused"].to_string().contains("--dtype f16"));
    let operands =
        ["sim:rtx5090", "sim:a100"].map(|gpu| inspect("checkpoints/ct-mxfp4-a4", gpu)["layers"][0]["operand"].clone());
    assert_eq!(operands, ["e2m1", "bf16"]);
    assert!(bittile(&["inspect", &data(CASE)]).succeeds().stdout.contains("mma"));
}

#[test]
fn compile_writes_the_untuned_gemm() {
    let scratch = Scratch::new();
    let compile = |scheme, shape, more: &[&str]| {
        bittile(
            &[
                &["compile", "--scheme", scheme, "--shape", shape, "--gpu", "a100", "--output", &scratch.path("k")],
                more,
            ]
            .concat(),
        )
    };
    let written = || std::fs::read_to_string(scratch.path("k")).unwrap();
    let done = compile("w4a16", "16x8192x8192", &["--json"]).succeeds();
    let (report, tile) = (done.json(), done.json()["tile"].clone());
    assert_eq!([&tile["m"], &tile["n"], &tile["k"]], [16, 128, 128]);
    assert!(done.stderr.is_empty() && written().contains(&format!(".entry {}(", report["entry"].as_str().unwrap())));
    compile("w=int3:g64:zp,a=bf16", "1x64x256", &["--emit", "llvm"]).succeeds();
    assert!(written().contains("llvm.nvvm"));
    compile("W8A8", "1x64x256", &["--emit", "ir", "--tile", "8x32x128 warps=1 stages=2"]).succeeds();
    assert!(written().contains("dot") && written().contains("8x32x128"));

    compile("w=int9:g128,a=f16", "1x64x256", &[]).fails(2, "1 to 8 bits");
    compile("W4A16", "1x64", &[]).fails(2, "3 sizes");
    compile("W4A16", "1x99999999x64", &[]).fails(1, "limit");
    compile("W8A16", "1x512x512", &["--tile", "64x256x256 warps=8 stages=8"]).fails(1, "shared memory");
}

#[test]
fn compile_always_reports_a_tiles_cluster_and_stream_k() {
    let scratch = Scratch::new();
    let output = scratch.path("k");
    for (tile, cluster, stream_k) in [
        ("64x64x64", [1, 1, 1], false),
        ("64x64x64 persistent=4", [1, 1, 1], true),
        ("64x64x64 persistent=4 stream_k=false cluster=1x2x1", [1, 2, 1], false),
    ] {
        let layer = ["--scheme", "W4A16", "--shape", "64x256x256", "--gpu", "h100", "--tile", tile];
        let arguments = [&["compile", "--json", "--emit", "ir", "--output", &output], &layer[..]].concat();
        let tile = &bittile(&arguments).succeeds().json()["tile"];
        assert_eq!((&tile["cluster"], &tile["stream_k"]), (&cluster.to_vec().into(), &stream_k.into()));
    }
}
