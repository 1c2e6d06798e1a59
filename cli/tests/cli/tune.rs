//! `tune` and `cache`: resuming, crowded and broken caches, and bundles.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use bittile_formats::TensorFile;
use bittile_test_driver::{Plant, TestDriver};
use serde_json::Value;

use crate::common::*;

const LAYER: [&str; 6] = ["--scheme", "W4A16", "--shape", "128x256", "--m", "1"];

/// A machine with a cache of its own.
struct Host {
    driver: TestDriver,
    scratch: Scratch,
}

impl Host {
    fn new(driver: TestDriver) -> Self {
        Self { driver, scratch: Scratch::new() }
    }

    /// Its GPU has little memory, which keeps the flushes of L2 short.
    fn with_gpu(configure: impl FnOnce(TestDriver) -> TestDriver) -> Self {
        Self::new(configure(TestDriver::new().memory(64 << 20)))
    }

    fn program(&self, program: &str) -> Command {
        let mut command = self.driver.command(program);
        command.env("BITTILE_CACHE_DIR", self.scratch.path("cache")).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn command(&self, args: &[&[&str]]) -> Command {
        let mut command = self.program(BITTILE);
        command.args(args.concat());
        command
    }

    fn run(&self, args: &[&[&str]]) -> Run {
        finished(self.command(args).output().unwrap())
    }

    #[track_caller]
    fn json(&self, args: &[&[&str]]) -> Value {
        self.run(&[&["--json"], &args.concat()]).succeeds().json()
    }

    fn entries(&self, kind: &str) -> usize {
        let list = self.json(&[&["cache", "list"]]);
        list["entries"].as_array().unwrap().iter().filter(|entry| entry["kind"] == kind).count()
    }
}

fn finished(output: Output) -> Run {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn trials(report: &Value) -> &[Value] {
    report["results"][0]["trials"].as_array().unwrap()
}

#[test]
fn the_simulator_checks_and_models_and_a_second_run_compiles_nothing() {
    let host = Host::new(TestDriver::absent());
    let args = ["tune", "--scheme", "W8A8", "--shape", "4096x1024", "--m", "1,3,100", "--candidates", "1"];
    let first = host.json(&[&args]);
    assert_eq!((&first["basis"], &first["cached"]), (&"modelled".into(), &0.into()));
    let results = first["results"].as_array().unwrap();
    assert_eq!(results.iter().map(|result| result["m"].as_u64().unwrap()).collect::<Vec<_>>(), [8, 104]);
    assert!(results.iter().all(|result| result["winner"]["basis"] == "modelled"), "{first:#}");
    let wider = Host::new(TestDriver::absent()).json(&[&["tune", "--candidates", "4"], &LAYER]);
    assert_eq!(wider["results"][0]["winner"]["tiling"], wider["results"][0]["default"], "{wider:#}");

    let second = host.json(&[&args]);
    assert!(first["compiled"] != 0 && second["compiled"] == 0 && second["cached"] != 0, "{second:#}");
    let plot = host.scratch.path("speed.svg");
    let text = host.run(&[&args, &["--plot", &plot]]).succeeds().stdout;
    assert!(["4096x1024", "GB/s", "TFLOP/s", "gain", "modelled"].iter().all(|word| text.contains(word)), "{text}");
    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("modelled TFLOP/s") && svg.contains("<polyline"));
    assert!(host.run(&[&["cache", "list"]]).succeeds().stdout.contains("modelled"));
}

#[test]
fn equal_layers_are_tuned_once() {
    let report = Host::new(TestDriver::absent()).json(&[&["tune", "--shape", "128x256", "--candidates", "1"], &LAYER]);
    assert_eq!((report["results"].as_array().unwrap().len(), &report["results"][0]["uses"]), (1, &2.into()));
}

#[test]
fn layers_that_an_engine_fuses_are_tuned_as_one() {
    let (host, checkpoint) = (Host::new(TestDriver::absent()), Scratch::copy_of(data("checkpoints/ct-w4-sym-g128")));
    let original = TensorFile::open(checkpoint.path("model.safetensors")).unwrap();
    let mut tensors = Vec::new();
    for name in original.names().into_iter().filter(|name| name.contains("q_proj")) {
        tensors.extend(["q_proj", "k_proj"].map(|part| (name.replace("q_proj", part), original.get(&name).unwrap())));
    }
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    TensorFile::write(checkpoint.path("model.safetensors"), &tensors).unwrap();

    let tune = |names| host.run(&[&["tune", &checkpoint.path(""), "--m", "1", "--tp", "2", "--fuse", names]]);
    let text = tune("q_proj+k_proj").succeeds().stdout;
    assert!(text.contains("a=bf16 128x512 (x2)") && text.contains("out=f32 256x256 (x2)"), "{text}");
    tune("q_proj+v_proj").fails(1, "no quantized \"v_proj\"");
    tune("proj+k_proj").fails(1, "nothing to fuse");
}

#[test]
fn a_planted_winner_is_found_and_exported_and_a_faster_wrong_one_is_not() {
    let honest = Host::with_gpu(|driver| driver).json(&[&["tune", "--candidates", "8"], &LAYER]);
    let default = &honest["results"][0]["default"];
    // A launch shows its tile's width in its grid, and its warps in its block.
    let pattern = |t: &Value| {
        let [n, split, warps] = ["n", "split", "warps"].map(|field| t[field].as_u64().unwrap());
        format!("grid={}x{split}x1 block={}x", 128u64.div_ceil(n), 32 * warps)
    };
    let mut patterns: Vec<String> = trials(&honest).iter().map(|trial| pattern(&trial["tiling"])).collect();
    patterns.retain(|other| *other != pattern(default));
    patterns.sort();
    patterns.dedup();
    let host = Host::with_gpu(|driver| {
        let driver = driver.plant(&patterns[0], Plant::Microseconds(4.0));
        driver.plant(&patterns[1], Plant::Microseconds(1.0)).plant(&patterns[1], Plant::Skip)
    });
    let report = host.json(&[&["tune", "--candidates", "8"], &LAYER]);
    let winner = &report["results"][0]["winner"];
    assert_eq!((pattern(&winner["tiling"]), &winner["basis"]), (patterns[0].clone(), &"measured".into()));
    assert!((winner["gain"].as_f64().unwrap() - 2.5).abs() < 0.01 && report["results"][0]["model_agreement"].is_f64());
    for trial in trials(&report) {
        assert_eq!(trial["verdict"] == "wrong", pattern(&trial["tiling"]) == patterns[1], "{trial}");
    }
    let bundle = host.scratch.path("layer.bundle");
    let export = host.json(&[&["cache", "export", "--gpu", "a100", "--output", &bundle], &LAYER]);
    assert_eq!([&export["measured_choices"], &export["modelled_choices"], &export["compiled"]], [1, 1, 0]);
}

#[test]
fn a_candidate_that_faults_is_skipped_by_the_next_run() {
    let host = Host::with_gpu(|driver| driver.plant("block=256x", Plant::Fault));
    let tune = || host.run(&[&["tune", "--json", "--candidates", "8"], &LAYER]);
    tune().fails(1, "tune again");
    let report = (0..8).map(|_| tune()).find(|run| run.status == Some(0)).unwrap().json();
    assert!(trials(&report).iter().all(|trial| (trial["verdict"] == "faulted") == (trial["tiling"]["warps"] == 8)));
}

#[test]
fn a_killed_tuner_resumes() {
    let host = Host::with_gpu(|driver| driver);
    let mut tuner = host.command(&[&["tune", "--candidates", "1000"], &LAYER]).spawn().unwrap();
    while host.entries("tuning") == 0 {
        assert!(tuner.try_wait().unwrap().is_none(), "the tuner ended before it saved anything");
        std::thread::sleep(Duration::from_millis(20));
    }
    tuner.kill().unwrap();
    assert_eq!(tuner.wait().unwrap().code(), None);

    let saved = host.json(&[&["tune", "--budget", "0", "--candidates", "1000"], &LAYER]);
    assert!(saved["finished"] == false && !trials(&saved).is_empty() && saved["compiled"] == 0, "{saved:#}");
    let count = trials(&saved).len();
    // The first run adds the winner's refinement. The second adds a candidate, which the killed one may have compiled.
    for candidates in [count, count + 1] {
        let resumed = host.json(&[&["tune", "--candidates", &candidates.to_string()], &LAYER]);
        assert_eq!(&trials(&resumed)[..count], trials(&saved));
        assert!(resumed["finished"] == true && resumed["compiled"].as_u64() <= Some(1), "{resumed:#}");
    }
}

#[test]
fn sixteen_processes_share_an_empty_cache() {
    let host = Host::new(TestDriver::absent());
    let args: &[&[&str]] = &[&["tune", "--candidates", "1"], &LAYER];
    let ranks: Vec<_> = (0..16).map(|_| host.command(args).spawn().unwrap()).collect();
    ranks.into_iter().for_each(|rank| _ = finished(rank.wait_with_output().unwrap()).succeeds());
    assert_eq!((host.entries("kernel"), host.entries("tuning")), (1, 1));
    assert_eq!(host.json(args)["compiled"], 0);
}

#[test]
fn a_full_disk_warns_once_and_loses_nothing() {
    let host = Host::new(TestDriver::absent());
    // Writes past the first 512 bytes of a file fail, as they would with no space left.
    let cramped = |args: &[&[&str]]| {
        let script = "trap '' XFSZ; ulimit -f 1; exec \"$@\"";
        finished(host.program("sh").args(["-c", script, "sh", BITTILE]).args(args.concat()).output().unwrap())
    };
    let run = cramped(&[&["tune"], &LAYER]).succeeds();
    assert_eq!(run.stderr.matches("working from memory").count(), 1, "{run:?}");
    assert_eq!(std::fs::read_dir(host.scratch.path("cache/v1/kernel")).unwrap().count(), 0);

    let bundle = host.scratch.path("layer.bundle");
    std::fs::write(&bundle, "the earlier bundle").unwrap();
    cramped(&[&["cache", "export", "--output", &bundle], &LAYER]).fails(1, "layer.bundle");
    assert_eq!(std::fs::read_to_string(bundle).unwrap(), "the earlier bundle");
}

#[test]
fn a_home_that_cannot_be_written_is_no_obstacle() {
    let host = Host::new(TestDriver::absent());
    let mut command = host.command(&[&["tune", "--candidates", "1"], &LAYER]);
    command.env_remove("BITTILE_CACHE_DIR").env_remove("XDG_CACHE_HOME").env("HOME", "/dev/null");
    assert!(finished(command.output().unwrap()).succeeds().stderr.contains("working from memory"));
}

#[test]
fn a_bundle_spares_another_machine_all_compiling() {
    let (maker, server) = (Host::new(TestDriver::absent()), Host::with_gpu(|driver| driver.gpu("h100")));
    let (checkpoint, bundle) = (data("checkpoints/ct-w8a8-static-asym"), maker.scratch.path("model.bundle"));
    let export =
        |more: &[&str]| maker.json(&[&["cache", "export", &checkpoint, "--m", "8", "--output", &bundle], more]);
    let one = export(&["--gpu", "h100"])["variants"].as_u64().unwrap();
    assert!(export(&["--gpu", "t4", "--dtype", "f16", "--append"])["variants"].as_u64().unwrap() > one);
    server.run(&[&["verify", &checkpoint, "--bundle", &bundle]]).succeeds();
    assert_eq!(server.entries("kernel"), 0);
    server.run(&[&["verify", &checkpoint, "--bundle", BITTILE]]).fails(1, "not a bittile bundle");
}

#[test]
fn a_bundle_for_several_ranks_holds_what_their_shards_run() {
    let (maker, server) = (Host::new(TestDriver::absent()), Host::new(TestDriver::absent()));
    let (checkpoint, bundle) = (data("checkpoints/ct-w4-sym-channel-ragged"), maker.scratch.path("model.bundle"));
    maker.json(&[&["cache", "export", &checkpoint, "--m", "8", "--tp", "2", "--output", &bundle]]);
    let listed = maker.run(&[&["cache", "list"]]).succeeds().stdout;
    assert!(listed.contains("gemm int4 33x261 sm_80") && listed.contains("gemm int4 65x130 sm_80"), "{listed}");
    server.run(&[&["verify", &checkpoint, "--tp", "2", "--bundle", &bundle]]).succeeds();
    assert_eq!(server.entries("kernel"), 0);
}

#[test]
fn pruning_keeps_tuning_results_longest() {
    let host = Host::new(TestDriver::absent());
    assert_eq!(host.json(&[&["cache", "prune"]])["removed"], 0);
    host.json(&[&["tune"], &LAYER]);
    assert_eq!(host.json(&[&["cache", "prune"]])["removed"], 0);
    host.json(&[&["cache", "prune", "--max-size", "4KB"]]);
    assert_eq!((host.entries("kernel"), host.entries("tuning")), (0, 1));
    assert_eq!(host.json(&[&["cache", "prune", "--max-size", "0"]])["kept"], 0);
}

#[test]
fn wrong_usage_and_refusals() {
    let host = Host::new(TestDriver::absent());
    host.run(&[&["tune"]]).fails(2, "CHECKPOINT");
    host.run(&[&["tune", "--scheme", "W4A16"]]).fails(2, "--shape");
    host.run(&[&["tune", "--scheme", "W4A16", "--shape", "16x0"]]).fails(2, "2 sizes");
    host.run(&[&["tune", "--budget", "nan"], &LAYER]).fails(2, "seconds");
    host.run(&[&["tune", "--scheme", "W4A16", "--shape", "9999999x9999999"]]).fails(2, "limit of 2^33");
    host.run(&[&["tune", "--device", "sim:t4", "--dtype", "bf16"], &LAYER]).fails(1, "no bf16");
    host.run(&[&["cache", "export", "--gpu", "v100", "--output", "x"], &LAYER]).fails(2, "h100");
    let model = Scratch::copy_of(data("checkpoints/ct-w4-sym-g128"));
    let (folder, weights) = (model.path(""), model.path("model.safetensors"));
    host.run(&[&["cache", "export", &folder, "--output", &weights]]).fails(1, "one of the inputs");
    host.run(&[&["tune", &folder, "--plot", &weights]]).fails(1, "one of the inputs");
    host.run(&[&["cache", "prune", "--max-size", "lots"]]).fails(2, "--max-size");
}

#[test]
fn the_simulator_makes_only_the_corner_of_a_shape_that_it_checks() {
    // These weights would take 8 GB.
    let limited =
        "ulimit -v 4000000; exec \"$0\" tune --scheme FP8_BLOCK --shape 262144x32768 --m 1 --device sim:a100 --json";
    let (driver, cache) = (TestDriver::absent(), Scratch::new());
    let mut command = driver.command("sh");
    command.args(["-c", limited, BITTILE]).env("BITTILE_CACHE_DIR", cache.path("")).env("RAYON_NUM_THREADS", "2");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["results"][0]["winner"].is_object(), "{report}");
}

#[test]
fn a_shape_is_checked_on_random_weights() {
    // The refusal quotes the right value, which a placeholder's weights would make zero.
    let driver = TestDriver::new().ignore_hazards().plant("quantize", Plant::Skip);
    let cache = Scratch::new();
    let args = ["tune", "--scheme", "W8A8", "--shape", "64x256", "--m", "1", "--candidates", "1", "--json"];
    let output = driver.command(BITTILE).args(args).env("BITTILE_CACHE_DIR", cache.path("")).output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let reason = report["results"][0]["trials"][0]["reason"].as_str().unwrap();
    let expected: f64 = reason.rsplit(' ').next().unwrap().parse().unwrap();
    assert_ne!(expected, 0.0, "{reason}");
}
