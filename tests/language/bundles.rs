//! Bundles of users' kernels, and bundle files that are not what they should be.

use std::fs;

use bittile::prelude::*;
use bittile::tune::Basis;
use bittile::{Bundle, Cache};

use crate::common::*;

fn affine_bundle() -> Bundle {
    let (gpu, mut bundle) = (Gpu::open("sim:h100"), Bundle::new());
    let x = gpu.poisoned(DType::F32, [5, 72]);
    let job = affine::tuning(&gpu.device, &x, None, &x, 1.0).unwrap();
    bundle.add(&gpu.device.cache(), gpu.device.info(), &[&job, &job]).unwrap();
    bundle
}

#[test]
fn a_bundle_serves_every_model_of_its_architecture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    affine_bundle().save(file.path()).unwrap();
    let bundle = Bundle::open(file.path()).unwrap();
    assert_eq!(
        (bundle.variant_count(), bundle.choice_count(Basis::Modelled), bundle.choice_count(Basis::Measured)),
        (1, 1, 0)
    );
    for (device, compiled) in [("sim:h100", 0), ("sim:h200", 0), ("sim:a100", 1)] {
        let cache = Cache::in_memory();
        cache.add_bundle(bundle.clone());
        run_affine(&Gpu::with_cache(device, cache.clone()));
        assert_eq!(cache.counts().compiled, compiled, "{device}");
    }
}

#[test]
fn a_file_that_is_no_intact_bundle_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.bundle");
    refused(Bundle::open(&path), &["model.bundle", "No such file"]);
    affine_bundle().save(&path).unwrap();
    let intact = fs::read(&path).unwrap();
    let changed = |at: usize, bits: u8| [&intact[..at], &[intact[at] ^ bits], &intact[at + 1..]].concat();
    let cases = [
        (Vec::new(), "not a bittile bundle"),
        (changed(15, 3), "format \"2\""),
        (changed(intact.len() / 2, 1), "damaged"),
        (intact[..intact.len() - 3].to_vec(), "damaged"),
    ];
    for (bytes, words) in cases {
        fs::write(&path, bytes).unwrap();
        refused(Bundle::open(&path), &["model.bundle", words]);
    }
    refused(Bundle::new().save(folder.path().join("missing/model.bundle")), &["missing/model.bundle"]);
}

#[quant_kernel(grid = [1])]
fn fill(out: MatrixMut<f32>, value: Option<Option<f32>>, words: Vec<String>) {
    out.store([0, 0], value.flatten().unwrap_or(words.len() as f32).into_tile());
}

/// A build with no compiler has only the key to find a variant by.
#[test]
fn different_trace_time_values_have_different_entries() {
    let (gpu, mut bundle) = (Gpu::open("sim:a100"), Bundle::new());
    let floats = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::from_bits(0x7FC0_0001), 0.0, -0.0];
    let values = floats.map(|value| Some(Some(value))).into_iter().chain([Some(None), None]);
    let lists = [&["a", "b"][..], &["a,1'b"], &[""]].map(|words| words.iter().map(|&word| word.into()).collect());
    let cases: Vec<_> = values.map(|value| (value, Vec::new())).chain(lists.map(|words| (None, words))).collect();
    for (value, words) in cases.iter().chain(&cases).cloned() {
        let family = fill::family(MatrixSpec::new(DType::F32, 1, 4), value, words);
        bundle.add_variant(&gpu.device.cache(), gpu.device.info(), &family, Tiling::default()).unwrap();
    }
    assert_eq!(bundle.variant_count(), cases.len());
}
