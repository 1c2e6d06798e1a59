//! Bundles whose maker had other rules than today's: another planner, other helper tilings, other ranges of M.
//!
//! Each test edits a bundle into what such a release would have written, and runs layers from it with no compiler.

use bittile::formats::{HostTensor, MoeBlock};
use bittile::kernels::moe::{self, MoeParallel, MoeTuning};
use bittile::kernels::{LinearTuning, verify};
use bittile::prelude::*;
use bittile::tune::Search;
use bittile::{Bundle, LinearOptions, MoeOptions, RowRange};
use serde_json::{Value, json};

use crate::common::*;

const GPU: &str = "sim:rtx4090";

fn layer() -> Layer {
    let scheme = "w=e4m3:channel,a=e4m3:token,out=bf16";
    Layer::new(scheme.parse().unwrap(), random_weights(scheme, 32, 256, 1)).unwrap()
}

fn block() -> MoeBlock {
    moe::random_block("W4A16".parse().unwrap(), [4, 128, 128], 2, 1).unwrap()
}

fn export(maker: &Gpu, jobs: &[impl Search]) -> Bundle {
    let (mut bundle, searches) = (Bundle::new(), Vec::from_iter(jobs.iter().map(|job| job as &dyn Search)));
    bundle.add(&maker.device.cache(), maker.device.info(), &searches).unwrap();
    bundle
}

fn export_layer(maker: &Gpu, rows: usize) -> Bundle {
    let jobs = LinearTuning::new(maker.device.info(), &layer(), LinearOptions::default(), [RowRange::of(rows)]);
    export(maker, &jobs.unwrap())
}

fn export_block(maker: &Gpu, tokens: usize) -> Bundle {
    export(
        maker,
        &MoeTuning::new(maker.device.info(), &block(), MoeOptions::default(), [RowRange::of(tokens)]).unwrap(),
    )
}

/// Passes each entry of one of the bundle's tables through `edit`, with its key.
fn edited(bundle: &Bundle, table: &str, edit: impl Fn(&str, &mut Value)) -> Bundle {
    let mut json = serde_json::to_value(bundle).unwrap();
    json["contents"][table].as_object_mut().unwrap().iter_mut().for_each(|(key, entry)| edit(key, entry));
    serde_json::from_value(json).unwrap()
}

/// A GPU that compiles, and follows the plans of `bundle`.
fn following(bundle: Bundle) -> Gpu {
    let gpu = Gpu::open(GPU);
    gpu.device.cache().follow_plans(bundle);
    gpu
}

fn run_layer(gpu: &Gpu, rows: usize) -> bittile::Result<Linear> {
    let (layer, x) = (layer(), verify::random_input(&layer(), rows, 1));
    let linear = Linear::new(&gpu.device, &layer)?;
    let input = Tensor::from_host(&gpu.device, &HostTensor::from_f32(layer.scheme.dtype, &[rows, 256], &x)?)?;
    let y = gpu.read(&linear.run(&gpu.stream, &input)?);
    let error = bittile::formats::reference::relative_l2(&y, &bittile::formats::reference::linear(&layer, &x)?);
    assert!(error <= verify::tolerance(&layer.scheme), "{error}");
    Ok(linear)
}

fn run_block(gpu: &Gpu, tokens: usize) {
    let accuracy = moe::verify(&gpu.device, &block(), MoeOptions::default(), MoeParallel::default(), tokens, 1);
    assert!(accuracy.unwrap().passed());
}

/// The bundle of a planner that widens fp8 where today's multiplies it natively.
fn widening_bundle() -> Bundle {
    let widen = |_: &str, plan: &mut Value| {
        plan["operand"] = "bf16".into();
        plan["input"]["values"] = "bf16".into();
    };
    export_layer(&following(edited(&export_layer(&Gpu::open(GPU), 8), "plans", widen)), 8)
}

#[test]
fn a_layer_is_planned_as_its_bundle_says() {
    let operand = |gpu: &Gpu| run_layer(gpu, 8).unwrap().plan().arithmetic().operand;
    assert_eq!(operand(&Gpu::open(GPU)), DType::E4m3);
    assert_eq!(operand(&Gpu::serving(GPU, widening_bundle())), DType::Bf16);
}

#[test]
fn appending_keeps_the_plan_of_the_file_or_is_refused() {
    let (folder, old) = (tempfile::tempdir().unwrap(), widening_bundle());
    let path = folder.path().join("model.bundle");
    old.save(&path).unwrap();
    refused(export_layer(&Gpu::open(GPU), 40).append_to(&path), &["another plan", "32x256"]);
    export_layer(&following(old), 40).append_to(&path).unwrap();
    let server = Gpu::serving(GPU, Bundle::open(&path).unwrap());
    for rows in [8, 40] {
        run_layer(&server, rows).unwrap();
    }
}

#[test]
fn a_plan_or_a_launch_that_this_release_cannot_follow_is_refused() {
    let bundle = export_layer(&Gpu::open(GPU), 8);
    let with = |field: &'static str| edited(&bundle, "plans", |_, plan| plan[field] = 99.into());
    refused(run_layer(&Gpu::serving(GPU, with("packing")), 8), &["weight layout 99"]);
    refused(run_layer(&Gpu::serving(GPU, with("rotation")), 8), &["rotation", "update bittile"]);

    let mut json = serde_json::to_value(&bundle).unwrap();
    let variants = json["contents"]["variants"].as_object_mut().unwrap();
    variants.values_mut().for_each(|entries| entries[0]["compiled"]["launch"]["cluster"] = 2.into());
    assert!(serde_json::from_value::<Bundle>(json).is_err());
}

#[test]
fn fields_that_a_file_lacks_take_their_defaults() {
    let bundle = edited(&export_layer(&Gpu::open(GPU), 8), "variants", |_, entries| {
        entries[0]["compiled"]["summary"] = json!({});
        entries[0]["tiling"].as_object_mut().unwrap().remove("batch_invariant").unwrap();
    });
    run_layer(&Gpu::serving(GPU, bundle), 8).unwrap();
}

#[test]
fn a_choice_serves_the_finer_ranges_inside_its_own() {
    let maker = Gpu::open(GPU);
    let chosen = run_layer(&maker, 128).unwrap().tiling(128);
    let widen = |_: &str, choices: &mut Value| choices[0]["rows"]["first"] = 1.into();
    let server = Gpu::serving(GPU, edited(&export_layer(&maker, 128), "choices", widen));
    for rows in [3, 20] {
        assert_ne!(run_layer(&maker, rows).unwrap().tiling(rows), chosen);
        assert_eq!(run_layer(&server, rows).unwrap().tiling(rows), chosen);
    }
}

#[test]
fn experts_get_the_steps_of_tokens_and_the_thresholds_of_their_bundle() {
    let other = |key: &str, plan: &mut Value| {
        if key.starts_with("experts") {
            *plan = json!({"steps": [12, 48, 4096], "few": 12, "wide": 12});
        }
    };
    let maker = following(edited(&export_block(&Gpu::open(GPU), 16), "plans", other));
    let server = Gpu::serving(GPU, export_block(&maker, 16));
    for tokens in [1, 12, 13, 48] {
        run_block(&server, tokens);
    }
}

/// A search whose helper kernels have other tilings than today's rules give them.
struct Retuned(MoeTuning);

impl Search for Retuned {
    fn problem(&self) -> bittile::Result<bittile::tune::Problem> {
        self.0.problem()
    }

    fn candidates(&self) -> Vec<Tiling> {
        self.0.candidates()
    }

    fn variants(&self, tiling: Tiling) -> Vec<(bittile::Family, Tiling)> {
        let mut variants = self.0.variants(tiling);
        variants[1..].iter_mut().for_each(|(_, tiling)| tiling.warps /= 2);
        variants
    }
}

#[test]
fn helper_kernels_get_the_tilings_of_their_bundle() {
    let maker = Gpu::open(GPU);
    let jobs = MoeTuning::new(maker.device.info(), &block(), MoeOptions::default(), [RowRange::of(40)]).unwrap();
    let bundle = export(&maker, &Vec::from_iter(jobs.into_iter().map(Retuned)));
    // Format 1 holds the variants, but does not say which goes with which choice.
    let unrecorded = edited(&bundle, "choices", |_, choices| choices[0]["helpers"] = json!({}));
    for bundle in [bundle, unrecorded] {
        run_block(&Gpu::serving(GPU, bundle), 40);
    }
}
