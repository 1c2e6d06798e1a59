//! Bundles of users' kernels, and bundle files that are not what they should be.

use std::fs;
use std::sync::atomic::{AtomicI32, Ordering};

use bittile::prelude::*;
use bittile::tune::{Basis, Tuner};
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
        (changed(15, 1), "format \"3\""),
        ([&intact[..16], b"\r", &intact[16..]].concat(), "damaged (its line ends"),
        (intact[..16].to_vec(), "damaged"),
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

#[test]
fn with_compiling_forbidden_only_the_bundle_serves() {
    run_affine(&Gpu::serving("sim:h100", affine_bundle()));
    let gpu = Gpu::open("sim:a100");
    let _compiled_before = run_affine(&gpu);
    gpu.device.cache().add_bundle(affine_bundle());
    gpu.device.cache().forbid_compiling();
    let x = gpu.poisoned(DType::F32, [5, 72]);
    refused(affine::prepare(&gpu.device, &x, None, &x, 1.0), &["affine", "sm_80", "bittile cache export"]);
}

/// Defines `$name`, which gives the family and a tuning job of a kernel that stores `$value` and is called `store`.
macro_rules! namesake {
    ($name:ident, $value:expr, $out:ident $(, id = $id:tt)?) => {
        fn $name(gpu: &Gpu) -> (bittile::Family, bittile::tune::KernelTuning) {
            #[quant_kernel($(id = $id,)? grid = [1])]
            fn store($out: MatrixMut<i32>) {
                $out.store([0, 0], i32::into_tile($value));
            }
            let out = gpu.poisoned(DType::I32, [1, 1]);
            (store::family(out.spec().unwrap()), store::tuning(&gpu.device, &out).unwrap())
        }
    };
}

static EDITED: AtomicI32 = AtomicI32::new(3);

namesake!(one, 1, out);
namesake!(two, 2, out);
namesake!(edited, EDITED.load(Ordering::Relaxed), out);
namesake!(two_with_an_id, 2, out, id = "two");
namesake!(one_moved, 1, renamed, id = "language::bundles::store");

fn bundle_of(gpu: &Gpu, families: &[&bittile::Family]) -> bittile::Result<Bundle> {
    let (cache, mut bundle) = (gpu.device.cache(), Bundle::new());
    families.iter().try_for_each(|family| bundle.add_variant(&cache, gpu.device.info(), family, Tiling::default()))?;
    Ok(bundle)
}

fn stored_by(gpu: &Gpu, family: &bittile::Family) -> bittile::Result<f32> {
    let out = gpu.poisoned(DType::I32, [1, 1]);
    family.build(&gpu.device, Tiling::default())?.launch(&gpu.stream, &[(&out).into()])?;
    Ok(gpu.read(&out)[0])
}

#[test]
fn two_kernels_of_one_name_are_told_apart_or_refused() {
    let maker = Gpu::open("sim:a100");
    let [(one, tune_one), (two, tune_two), (named, _)] = [one, two, two_with_an_id].map(|kernel| kernel(&maker));
    assert_eq!([&one, &two].map(|family| stored_by(&maker, family).unwrap()), [1.0, 2.0]);
    refused(bundle_of(&maker, &[&one, &two]), &["language::bundles::store", "bundles.rs", "id ="]);
    Tuner::new(&maker.device).tune(tune_one).unwrap();
    refused(Tuner::new(&maker.device).tune(tune_two), &["language::bundles::store", "id ="]);

    let server = Gpu::serving("sim:a100", bundle_of(&maker, &[&one, &named]).unwrap());
    refused(stored_by(&server, &two), &["another has its name"]);
    assert_eq!([&one, &named].map(|family| stored_by(&server, family).unwrap()), [1.0, 2.0]);
    refused(stored_by(&server, &one_moved(&maker).0), &["both have the id"]);
}

#[test]
fn an_id_finds_a_kernel_that_has_moved_and_renamed_its_parameters() {
    let maker = Gpu::open("sim:a100");
    let server = Gpu::serving("sim:a100", bundle_of(&maker, &[&one(&maker).0]).unwrap());
    assert_eq!(stored_by(&server, &one_moved(&maker).0).unwrap(), 1.0);
}

#[test]
fn a_kernel_that_was_edited_does_not_run_its_old_code() {
    let maker = Gpu::open("sim:a100");
    let (family, _) = edited(&maker);
    let server = Gpu::serving("sim:a100", bundle_of(&maker, &[&family]).unwrap());
    assert_eq!(stored_by(&server, &family).unwrap(), 3.0);
    EDITED.store(4, Ordering::Relaxed);
    refused(stored_by(&server, &family), &["edited", "export the bundle again"]);
}
