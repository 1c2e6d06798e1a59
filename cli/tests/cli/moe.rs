//! The commands on MoE blocks.

use bittile_formats::{DType, HostTensor, TensorFile, reference};
use bittile_test_driver::{Plant, TestDriver};
use serde_json::Value;

use crate::common::{BITTILE, Run, Scratch, bittile, bittile_with, data};

const CASE: &str = "checkpoints/gptoss-mxfp4";
const BLOCK: &str = "model.layers.26.mlp";

fn expected_file() -> String {
    data(&format!("{CASE}/expected.safetensors"))
}

fn expected(suffix: &str) -> HostTensor {
    TensorFile::open(expected_file()).unwrap().get(&format!("{BLOCK}.{suffix}")).unwrap()
}

/// Runs the block on its own input, and writes to `y` in `scratch`.
fn run(scratch: &Scratch, more: &[&str]) -> Run {
    let (input, output) = (format!("{}:{BLOCK}.moe_input", expected_file()), scratch.path("y"));
    bittile(&[&["run", &data(CASE), "--layer", BLOCK, "--input", &input, "--output", &output], more].concat())
}

fn results(scratch: &Scratch) -> [HostTensor; 3] {
    ["output", "topk_ids", "topk_weights"].map(|name| TensorFile::open(scratch.path("y")).unwrap().get(name).unwrap())
}

#[test]
fn run_writes_the_library_s_output_and_routing_however_the_block_is_cut() {
    let options: [&[&str]; 4] = [
        &["--device", "sim:h100"],
        &["--tp", "3", "--split", "expert"],
        &["--tp", "2", "--split", "k", "--out-type", "f32"],
        &["--batch-invariant"],
    ];
    for more in options {
        let scratch = Scratch::new();
        run(&scratch, more).succeeds();
        let [y, ids, weights] = results(&scratch);
        let dtype = if more.contains(&"f32") { DType::F32 } else { DType::Bf16 };
        assert_eq!((y.shape(), y.dtype(), weights.dtype()), (&[13, 160][..], dtype, DType::F32), "{more:?}");
        assert_eq!((ids.shape(), ids.bytes()), (&[13, 2][..], expected("topk_ids").bytes()), "{more:?}");
        assert!(reference::relative_l2(&weights.to_f32(), &expected("topk_weights").to_f32()) < 1e-5);
        assert!(reference::relative_l2(&y.to_f32(), &expected("moe_output").to_f32()) < 1.2e-2, "{more:?}");
    }
}

#[test]
fn a_given_routing_is_used_as_it_is() {
    let (scratch, mut ids) = (Scratch::new(), expected("topk_ids").to_i32().unwrap());
    ids[..2].copy_from_slice(&[-1, 4]);
    let doubled: Vec<f32> = expected("topk_weights").to_f32().iter().map(|weight| 2.0 * weight).collect();
    let ids = HostTensor::from_i32(&[13, 2], &ids).unwrap();
    let weights = HostTensor::from_f32(DType::F32, &[13, 2], &doubled).unwrap();
    TensorFile::write(scratch.path("routing"), &[("topk_ids", &ids), ("topk_weights", &weights)]).unwrap();
    let done = run(&scratch, &["--routing", &scratch.path("routing")]).succeeds();
    assert!(done.stderr.contains("ids such as 4 name none of 4 experts"), "{done:?}");

    let [y, used_ids, used_weights] = results(&scratch);
    assert_eq!([used_ids.bytes(), used_weights.bytes()], [ids.bytes(), weights.bytes()]);
    let wanted: Vec<f32> = expected("moe_output").to_f32()[160..].iter().map(|y| 2.0 * y).collect();
    assert!(y.to_f32()[..160] == [0.0; 160] && reference::relative_l2(&y.to_f32()[160..], &wanted) < 1.2e-2);
}

#[test]
fn a_routing_or_a_cut_that_does_not_fit_is_named_and_nothing_is_written() {
    let (scratch, zeros) = (Scratch::new(), |dtype, shape: [usize; 2]| {
        HostTensor::from_f32(dtype, &shape, &vec![0.0; shape[0] * shape[1]]).unwrap()
    });
    let routing = scratch.path("routing");
    let attempt = |ids: HostTensor, weights: HostTensor| {
        TensorFile::write(&routing, &[("topk_ids", &ids), ("topk_weights", &weights)]).unwrap();
        run(&scratch, &["--routing", &routing])
    };
    attempt(zeros(DType::F32, [13, 2]), zeros(DType::F32, [13, 2])).fails(1, "not i32");
    attempt(zeros(DType::I32, [13, 2]), zeros(DType::F32, [13, 1])).fails(1, "`topk_weights` has [13, 1]");
    attempt(zeros(DType::I32, [12, 2]), zeros(DType::F32, [12, 2])).fails(1, "not 13 x top-k");
    attempt(zeros(DType::I32, [13, 0]), zeros(DType::F32, [13, 0])).fails(1, "not 13 x top-k");
    run(&scratch, &["--routing", &data(&format!("{CASE}/model.safetensors"))]).fails(1, "topk_ids");
    run(&scratch, &["--tp", "5", "--split", "expert"]).fails(1, "1 to 4 ranks work");
    let (layer, input) = (format!("{BLOCK}.experts.0.gate_up_proj"), format!("{}:{BLOCK}.moe_input", expected_file()));
    let call = |layer: &str, output: &str| {
        bittile(&["run", &data(CASE), "--layer", layer, "--input", &input, "--routing", &routing, "--output", output])
    };
    call(&layer, &scratch.path("y")).fails(1, "--routing is for MoE blocks");
    call(BLOCK, &routing).fails(1, "is one of the inputs");
    assert!(!std::path::Path::new(&scratch.path("y")).exists());
}

#[test]
fn no_tokens_give_empty_tensors() {
    let (scratch, x) = (Scratch::new(), HostTensor::from_f32(DType::F32, &[0, 160], &[]).unwrap());
    TensorFile::write(scratch.path("x"), &[("x", &x)]).unwrap();
    bittile(&["run", &data(CASE), "--layer", BLOCK, "--input", &scratch.path("x"), "--output", &scratch.path("y")])
        .succeeds();
    assert_eq!(results(&scratch).map(|tensor| tensor.shape().to_vec()), [[0, 160], [0, 2], [0, 2]]);
}

#[test]
fn verify_and_inspect_list_the_block_beside_its_layers() {
    let report = bittile(&["verify", &data(CASE), "--json"]).succeeds().json();
    let rows = report["layers"].as_array().unwrap();
    assert_eq!((rows.len(), &rows[8]["name"]), (9, &BLOCK.into()));
    assert!((1e-4..1.2e-2).contains(&rows[8]["relative_l2"].as_f64().unwrap()));
    let cut = bittile(&["verify", &data(CASE), "--tp", "2", "--split", "expert", "--json"]).succeeds().json();
    assert_eq!((cut["layers"].as_array().unwrap().len(), &cut["layers"][0]["split"]), (1, &"expert".into()));

    let block = &bittile(&["inspect", &data(CASE), "--device", "sim:h100", "--json"]).succeeds().json()["blocks"][0];
    assert_eq!([&block["experts"], &block["top_k"], &block["hidden"], &block["inner"]], [4, 2, 160, 64]);
    assert_eq!([0, 1].map(|call| block["calls"][call]["launches"].as_array().unwrap().len()), [3, 6]);
    let text = bittile(&["inspect", &data(CASE), "--device", "sim:t4"]).succeeds().stdout;
    assert!(text.lines().any(|line| line.contains("2 of 4") && line.contains("--dtype f16")), "{text}");
}

#[test]
fn verify_tune_and_selftest_notice_a_kernel_that_does_nothing() {
    let driver = TestDriver::new().memory(64 << 20).ignore_hazards().plant("bittile_gate_up", Plant::Skip);
    bittile_with(&driver, &["verify", &data(CASE), "--split", "expert"]).fails(1, BLOCK);
    let tune = bittile_with(&driver, &["tune", &data(CASE), "--m", "20", "--candidates", "1"]);
    tune.fails(1, "no candidate passed");
    bittile_with(&driver, &["selftest", "--only", "MXFP4A16, 5 tokens"]).fails(1, "1 of 1 checks failed");
}

#[test]
fn the_experts_of_an_unknown_model_are_layers_until_it_is_described() {
    let scratch = Scratch::copy_of(data(CASE));
    let config = std::fs::read_to_string(scratch.path("config.json")).unwrap();
    std::fs::write(scratch.path("config.json"), config.replace("gpt_oss", "new_moe")).unwrap();
    let (model, file) = (scratch.path(""), scratch.path("moe.json"));
    let done = bittile(&["inspect", &model, "--json"]).succeeds();
    assert!(done.stderr.contains("new_moe") && done.json()["layers"].as_array().unwrap().len() == 8, "{done:?}");

    let fields =
        r#"{"router": "router", "score": "topk_softmax", "activation": "clamped_swiglu", "interleaved": true}"#;
    std::fs::write(&file, fields).unwrap();
    let (input, output) = (format!("{}:{BLOCK}.moe_input", expected_file()), scratch.path("y"));
    bittile(&["run", &model, "--layer", BLOCK, "--input", &input, "--output", &output, "--moe", &file]).succeeds();
    assert!(reference::relative_l2(&results(&scratch)[0].to_f32(), &expected("moe_output").to_f32()) < 1.2e-2);
    let report = bittile(&["inspect", &model, "--json", "--moe", r#"{"like": "gpt_oss"}"#]).succeeds().json();
    assert_eq!(report["blocks"][0]["router"], "TopKThenSoftmax");
    let external = r#"{"like": "gpt_oss", "score": "external"}"#;
    bittile(&["verify", &model, "--split", "expert", "--moe", external]).succeeds();

    bittile(&["inspect", &model, "--moe", r#"{"scores": "sigmoid"}"#]).fails(2, "scores");
    bittile(&["inspect", &model, "--moe", "gpt_oss"]).fails(2, "no JSON object, nor a file");
    bittile(&["inspect", &model, "--moe", r#"{"router": "chooser"}"#]).fails(1, "chooser");
}

#[test]
fn a_block_with_a_matrix_that_is_not_quantized_is_verified_and_bundled() {
    let (scratch, block) =
        (Scratch::copy_of(data("checkpoints/ct-moe-mixtral-w5")), "model.layers.17.block_sparse_moe");
    let (file, layer) = (TensorFile::open(scratch.path("model.safetensors")).unwrap(), format!("{block}.experts.0.w1"));
    let kept = file.names().into_iter().filter(|name| !name.starts_with(&layer));
    let mut tensors: Vec<_> = kept.map(|name| (file.get(&name).unwrap(), name)).collect();
    tensors.push((HostTensor::from_f32(DType::Bf16, &[64, 96], &[0.5; 64 * 96]).unwrap(), format!("{layer}.weight")));
    let tensors: Vec<_> = tensors.iter().map(|(tensor, name)| (name.as_str(), tensor)).collect();
    TensorFile::write(scratch.path("model.safetensors"), &tensors).unwrap();

    let nemotron = data("field-checkpoints/moe-nemotron-modelopt-mixed");
    for (model, bundle) in [(scratch.path(""), scratch.path("one")), (nemotron, scratch.path("other"))] {
        let report = bittile(&["inspect", &model, "--json"]).succeeds().json();
        assert!(report["blocks"][0]["calls"][0]["launches"].is_array(), "{report:#}");
        bittile(&["cache", "export", &model, "--m", "16", "--gpu", "a100", "--output", &bundle]).succeeds();
        bittile(&["verify", &model, "--m", "16", "--split", "expert", "--bundle", &bundle, "--no-compile"]).succeeds();
    }
}

#[test]
fn a_block_is_tuned_on_a_gpu_and_a_bundle_holds_all_that_it_launches() {
    let scratch = Scratch::new();
    let json = |driver: &TestDriver, cache: &str, args: &[&str]| {
        let mut command = driver.command(BITTILE);
        let output = command.env("BITTILE_CACHE_DIR", scratch.path(cache)).arg("--json").args(args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let (gpu, case, bundle) = (TestDriver::new().memory(64 << 20), data(CASE), scratch.path("bundle"));
    for (driver, basis) in [(&gpu, "measured"), (&TestDriver::absent(), "modelled")] {
        let report = json(driver, "maker", &["tune", &case, "--m", "20", "--candidates", "2"]);
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), 2, "gate and up, and down");
        let trials = results.iter().flat_map(|result| result["trials"].as_array().unwrap());
        assert_eq!(trials.filter(|trial| trial["verdict"] == basis).count(), 4, "{report:#}");
    }
    let export = json(&gpu, "maker", &["cache", "export", &case, "--m", "20", "--gpu", "a100", "--output", &bundle]);
    assert_eq!(export["measured_choices"], 2);

    json(&gpu, "server", &["verify", &case, "--m", "17,24", "--bundle", &bundle]);
    let entries = json(&gpu, "server", &["cache", "list"]);
    assert!(entries["entries"].as_array().unwrap().iter().all(|entry| entry["kind"] == "cubin"), "{entries:#}");
}
