//! The weight checker on live layers: it sees what the kernels see.

use bittile_formats::Layer;
use bittile_formats::check::{self, Options, ParallelismInfo, Snapshot, WeightSource};
use bittile_kernels::{Linear, LiveLayers};
use bittile_runtime::Stream;

use crate::common::*;

fn load(gpu: &str, layers: &[Layer]) -> (Stream, Vec<Linear>) {
    let device = device(gpu);
    (Stream::new(&device).unwrap(), layers.iter().map(|layer| Linear::new(&device, layer).unwrap()).collect())
}

fn live<'a>(stream: &'a Stream, linears: &'a [Linear]) -> LiveLayers<'a> {
    let mut live = LiveLayers::new(stream);
    linears.iter().for_each(|linear| live.add(linear).unwrap());
    live
}

fn hash(source: &dyn WeightSource, options: &Options) -> String {
    check::checksum(&[(ParallelismInfo::default(), source)], options).unwrap().per_gpu_checksum
}

fn failures(a: &dyn WeightSource, b: &dyn WeightSource, options: &Options) -> Vec<String> {
    check::compare(a, b, options).failures.into_iter().map(|failure| failure.name).collect()
}

#[test]
fn live_layers_equal_their_checkpoint_on_every_gpu() {
    for case in Case::all() {
        let mut stored = Snapshot::default();
        case.layers().iter().for_each(|layer| stored.insert_layer(layer));
        for gpu in ["a100", "h100", "rtx5090"] {
            let (stream, linears) = load(gpu, &case.layers());
            let (live, options) = (live(&stream, &linears), Options::default());
            assert_eq!(failures(&stored, &live, &options), [""; 0], "{} on {gpu}", case.name);
            assert_eq!(hash(&stored, &options), hash(&live, &options), "{} on {gpu}", case.name);
        }
    }
}

#[test]
fn one_flipped_bit_on_the_device_is_found_unless_its_layer_is_skipped() {
    let case = Case::named("ct-w3-asym-g32");
    let (stream, linears) = load("a100", &case.layers());
    let (live, name) = (live(&stream, &linears), linears[0].name());
    let (all, skipping) = (Options::default(), Options::default().skip(name));
    assert_eq!(failures(&Case::named("ct-padded-w3-asym-g32").checkpoint, &live, &all), [""; 0]);
    let (before, hashes) = (Snapshot::of(&live).unwrap(), [hash(&live, &all), hash(&live, &skipping)]);

    let buffers: Vec<_> = linears[0].weights().buffers().iter().flatten().collect();
    assert_eq!(buffers.len(), 3, "codes, scales and zero points");
    for buffer in buffers {
        let original = buffer.to_vec(&stream).unwrap()[20];
        buffer.upload(&stream, 20, &[original ^ 1]).unwrap();
        assert_eq!(failures(&before, &live, &all), [format!("{name}.weight")]);
        assert_eq!(failures(&before, &live, &skipping), [""; 0]);
        assert!(hash(&live, &all) != hashes[0] && hash(&live, &skipping) == hashes[1]);
        buffer.upload(&stream, 20, &[original]).unwrap();
    }
}

#[test]
fn scrambling_shows_what_an_update_missed() {
    let names =
        ["ct-w8a8-static-asym", "modelopt-nvfp4", "ct-w3-asym-g64-actorder", "fp8-block-ue8m0-ragged", "awq-w4-g64"];
    let mut layers = names.map(|name| Case::named(name).layers().remove(0));
    layers.iter_mut().zip(names).for_each(|(layer, name)| layer.name = name.into());
    let (stream, linears) = load("a100", &layers);
    let (live, options) = (live(&stream, &linears), Options::default().skip("awq").skip("nowhere"));
    let before = Snapshot::of(&live).unwrap();

    let warnings = live.scramble(&options, 1).unwrap();
    assert!(warnings.len() == 1 && warnings[0].contains("nowhere"), "{warnings:?}");
    let mut unskipped = before.names();
    unskipped.retain(|name| !name.contains("awq"));
    assert_eq!(failures(&before, &live, &Options::default()), unskipped);
    assert_eq!(unskipped.len(), 8);

    linears.iter().zip(&layers).skip(1).for_each(|(linear, layer)| linear.reload(&stream, layer).unwrap());
    unskipped.retain(|name| name.starts_with(names[0]));
    assert_eq!(failures(&before, &live, &options), unskipped);
    linears[0].reload(&stream, &layers[0]).unwrap();
    assert!(check::compare(&before, &live, &options).success);
}

#[test]
fn two_layers_cannot_share_a_name() {
    let (stream, linears) = load("a100", &[1, 2].map(|seed| random_layer(scheme("W4A16"), [16, 128], seed)));
    assert_refused(live(&stream, &linears[..1]).add(&linears[1]), "two live layers are named");
}
