//! Layers in the layouts of published models and tools run as their own libraries compute them, and can be cut,
//! checked and reloaded like any other.

use std::path::{Path, PathBuf};

use bittile_formats::check::{self, Options, Snapshot, WeightSource};
use bittile_formats::reference::{self, relative_l2};
use bittile_formats::{Checkpoint, Layer, Split, TensorFile};
use bittile_kernels::{Linear, LinearOptions, LiveLayers};
use bittile_runtime::Stream;
use bittile_tools::ranks::TensorParallel;

use crate::common::*;

const TOLERANCE: f64 = 4e-3;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The cases in the repository, and the full set if `BITTILE_SHARED` names it.
fn cases() -> Vec<Case> {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data");
    let roots = [own].into_iter().chain(std::env::var_os("BITTILE_SHARED").map(PathBuf::from));
    let folders = roots.flat_map(|root| root.join("field-checkpoints").read_dir().unwrap());
    let mut folders =
        Vec::from_iter(folders.map(Result::unwrap).filter(|entry| entry.path().join("expected.safetensors").exists()));
    folders.sort_by_key(|entry| entry.file_name());
    folders.dedup_by_key(|entry| entry.file_name());
    assert!(folders.len() >= 18, "only {} cases", folders.len());
    let open = |entry: std::fs::DirEntry| Case {
        name: entry.file_name().into_string().unwrap(),
        checkpoint: Checkpoint::open(entry.path()).unwrap(),
        expected: TensorFile::open(entry.path().join("expected.safetensors")).unwrap(),
    };
    folders.into_iter().map(open).collect()
}

/// The library's output. Its cases leave a smoothed input in f32 until it is quantized, which a model in 16 bits does not.
fn expected_output(case: &Case, layer: &Layer) -> Vec<f64> {
    if layer.input_factors.is_some() && layer.scheme.input.is_some() {
        return reference::linear(layer, &case.tensor(layer, "input").to_f32()).unwrap();
    }
    case.tensor(layer, "output").to_f64()
}

fn expect_output(y: &[f32], case: &Case, layer: &Layer) -> Outcome {
    let error = relative_l2(y, &expected_output(case, layer));
    if error <= TOLERANCE { Ok(()) } else { Err(format!("the output is off by {error:.2e}").into()) }
}

fn run_layer(gpu: &str, case: &Case, layer: &Layer) -> Outcome {
    let y = forward(&Linear::new(&device(gpu), layer)?, &case.tensor(layer, "input").to_f32())?;
    expect_output(&y, case, layer)
}

/// Without the full set, each GPU takes every third case.
fn runs_every_case(gpu: &str, turn: usize) {
    let step = if std::env::var_os("BITTILE_SHARED").is_some() { 1 } else { effort(3, 1) };
    let mut faults = Vec::new();
    for case in cases().iter().skip(turn % step).step_by(step) {
        for layer in case.layers() {
            let outcome = run_layer(gpu, case, &layer);
            faults.extend(outcome.err().map(|error| format!("{} {}: {error}", case.name, layer.name)));
        }
    }
    assert_no_faults(faults);
}

#[test]
fn a100() {
    runs_every_case("a100", 0);
}

#[test]
fn h100() {
    runs_every_case("h100", 1);
}

#[test]
fn b200() {
    runs_every_case("b200", 2);
}

/// The live layer equals the checkpoint's entries, does not once it is scrambled, and does again after a reload.
fn check_and_reload(gpu: &str, case: &Case, layer: &Layer) -> Outcome {
    let device = device(gpu);
    let (stream, linear) = (Stream::new(&device)?, Linear::new(&device, layer)?);
    let (mut live, mut stored, options) = (LiveLayers::new(&stream), Snapshot::default(), Options::default());
    live.add(&linear)?;
    let listed = case.checkpoint.names();
    for name in live.names().into_iter().filter(|name| listed.contains(name)) {
        stored.insert(&name, case.checkpoint.entry(&name)?);
    }
    let loaded = check::compare(&stored, &live, &options);
    live.scramble(&options, 1)?;
    let scrambled = check::compare(&stored, &live, &options);
    linear.reload(&stream, layer)?;
    match [&loaded, &scrambled, &check::compare(&stored, &live, &options)].map(|comparison| comparison.success) {
        [true, false, true] => Ok(()),
        other => Err(format!("the checks gave {other:?}: {loaded}").into()),
    }
}

#[test]
fn every_format_is_checked_and_reloaded() {
    let mut faults = Vec::new();
    for (case, gpu) in cases().iter().zip(["a100", "h100", "b200"].iter().cycle()) {
        for layer in case.layers().iter().take(2) {
            faults.extend(
                check_and_reload(gpu, case, layer).err().map(|error| format!("{} on {gpu}: {error}", case.name)),
            );
        }
    }
    assert_no_faults(faults);
}

/// A cut along K changes the scale of an input that is quantized by rows, so only other layers take those.
#[test]
fn every_format_is_sharded() {
    let mut faults = Vec::new();
    for (index, case) in cases().iter().enumerate() {
        let layer = case.layers().remove(0);
        let cuts_k = layer.scheme.input.is_none() && layer.input_rotation.is_none();
        for split in [Split::K, Split::N].into_iter().cycle().skip(index).take(effort(1, 2)) {
            let parallel = TensorParallel::new(2, if cuts_k { split } else { Split::N });
            let run = || -> Outcome {
                let y =
                    parallel.run(&device("a100"), &layer, LinearOptions::default(), &case.tensor(&layer, "input"))?;
                expect_output(&y.to_f32(), case, &layer)
            };
            faults.extend(run().err().map(|error| format!("{} in {parallel:?}: {error}", case.name)));
        }
    }
    assert_no_faults(faults);
}
