//! Gated layers and MLPs with their norm and residual.

use bittile::tune::{Search, Tunable, Tuner};
use bittile::{Buffer, Bundle, Cache, Device, Stream, Tensor, Tiling};
use bittile_formats::check::{self, Options, Snapshot};
use bittile_formats::{Activation, DType, FusedLayer, HostTensor, Layer, Rank, Residual, RmsNorm, Split, reference};
use bittile_kernels::{FusedLinear, FusedTuning, Linear, LinearOptions, LiveLayers, RowRange};
use bittile_tools::verify::fused::{live, random_inputs, run, tolerance};

use crate::common::*;

const GPUS: [&str; 3] = ["a100", "h100", "b200"];
const W8A8: &str = "w=int8:channel,a=int8:token:zp,dtype=f16";
const PER_TENSOR: &str = "w=int8:channel,a=int8:tensor:zp,dtype=f16";
/// Each way in which the next input is staged.
const SCHEMES: [&str; 9] = [
    "W4A16",
    "FP8_BLOCK",
    W8A8,
    "NVFP4",
    PER_TENSOR,
    "w=int4:g100,a=bf16",
    "w=e4m3:tensor,a=e4m3:tensor:static,dtype=bf16",
    "w=int4:g100,a=int8:tensor:static,dtype=f16",
    "MXFP8",
];

fn norm(cols: usize, seed: u64) -> RmsNorm {
    let mut rng = fastrand::Rng::with_seed(seed);
    RmsNorm::new((0..cols).map(|_| 0.5 + rng.f32()).collect(), 0.01 * seed as f32)
}

/// Gate and up store the same input scales.
fn projections(text: &str, [hidden, inner]: [usize; 2], seed: u64) -> [Layer; 3] {
    let layer = |name: &str, shape, seed| {
        let mut layer = with_bias(random_layer(scheme(text), shape, seed), seed);
        layer.name = name.into();
        layer
    };
    let gate = layer("gate", [inner, hidden], seed);
    let up = layer("up", [inner, hidden], seed + 1).with_input(gate.input).unwrap();
    [gate, up, layer("down", [hidden, inner], seed + 2)]
}

fn mlp(text: &str, sides: [usize; 2], seed: u64) -> FusedLayer {
    let [gate, up, down] = projections(text, sides, seed);
    let mlp = FusedLayer::mlp(gate, up, down, Activation::Silu).unwrap();
    mlp.with_norm(norm(sides[0], seed)).unwrap().with_residual(Residual::Around).unwrap()
}

/// Checks the layer against the reference, and gives the kernels that it has launched.
#[track_caller]
pub fn check(gpu: &str, fused: &FusedLayer, options: LinearOptions, rows: usize) -> Vec<String> {
    let (device, case) = (device(gpu), format!("{gpu} {} M = {rows} {:?}", fused.layer.scheme, options.tiling));
    let linear = FusedLinear::with_options(&device, fused, options).unwrap();
    device.start_profile().unwrap();
    let accuracy = live(&linear, fused, rows, 3).unwrap_or_else(|error| panic!("{case}: {error}"));
    assert!(accuracy.passed(), "{case}: {accuracy:?}");
    device.take_profile().into_iter().map(|launch| launch.kernel.replace("bittile_", "")).collect()
}

#[test]
fn an_mlp_with_its_norm_and_residual_decodes_in_three_launches() {
    for (index, text) in SCHEMES.into_iter().enumerate() {
        for gpu in GPUS.iter().chain(&["rtx5090"]).cycle().skip(index).take(effort(1, 4)) {
            let launches = check(gpu, &mlp(text, [200, 328], 1), LinearOptions::default(), 3);
            assert_eq!(launches, ["scale_rows", "fused_gemm", "fused_gemm"], "{gpu} {text}");
        }
    }
}

#[test]
fn more_rows_take_at_most_one_more_launch() {
    for (index, text) in SCHEMES.into_iter().enumerate().take(effort(5, 9)) {
        for gpu in GPUS.iter().chain(&["rtx5090"]).cycle().skip(index + 1).take(effort(1, 4)) {
            let launches = check(gpu, &mlp(text, [128, 264], 2), LinearOptions::default(), 70);
            assert!(launches.len() <= if text == "W4A16" { 3 } else { 4 }, "{gpu} {text}: {launches:?}");
        }
    }
}

#[test]
fn every_schedule_hands_on_each_tile_once() {
    let (short, tall) = (Tiling::new(8, 32, 64).stages(2), Tiling::new(32, 64, 128).stages(2));
    let hinted = |t: Tiling| t.evict_first(true).prefetch(2);
    for (gpu, text, rows, tiling) in [
        ("t4", PER_TENSOR, 11, hinted(short.split(2))),
        ("a100", W8A8, 11, hinted(short.persistent(3))),
        ("h100", W8A8, 40, hinted(tall.cluster([2, 2, 1]))),
        ("h100", PER_TENSOR, 40, tall.split(2).cluster([1, 1, 2])),
        ("b200", W8A8, 11, hinted(short.split(2).cluster([1, 1, 2]))),
        ("h100", PER_TENSOR, 40, tall.persistent(2).stream_k(false)),
    ] {
        assert_eq!(check(gpu, &mlp(text, [256, 160], 3), LinearOptions::default().tiling(tiling), rows).len(), 3);
    }
}

#[test]
fn the_parts_work_alone_and_with_gates_unlike_their_up() {
    let [gate, up, down] = projections("w=e4m3:tensor,a=e4m3:tensor:static,dtype=f16", [130, 70], 4);
    let other_scale = up.clone().with_input(down.input).unwrap();
    let other_scheme = random_layer(scheme("w=int4:g100,a=f16"), [70, 130], 5);
    let gated = |up, activation| FusedLayer::gated(gate.clone(), up, activation).unwrap();
    let clamped = Activation::ClampedSwiglu { limit: 1.0, alpha: 1.702 };
    let single = FusedLayer::new(other_scheme.clone().with_types(DType::F16, DType::F32).unwrap()).unwrap();
    let normed = |fused: FusedLayer| fused.with_norm(norm(130, 1)).unwrap();
    for (gpu, fused, launches) in [
        ("h100", gated(up, Activation::GeluTanh).with_residual(Residual::After).unwrap(), 2),
        ("a100", normed(gated(other_scale, clamped)), 4),
        ("b200", gated(other_scheme, Activation::Gelu), 3),
        ("t4", normed(single).with_residual(Residual::Before).unwrap(), 2),
    ] {
        assert_eq!(check(gpu, &fused, LinearOptions::default(), 5).len(), launches, "{gpu}");
    }
}

/// The fused kernels quantize with the bits of the separate one, whichever block does it.
#[test]
fn a_batch_invariant_mlp_has_the_bits_of_its_parts_at_any_m() {
    let (device, options) = (device("h100"), LinearOptions::default().batch_invariant(true));
    for text in [W8A8, "NVFP4"] {
        let whole = mlp(text, [128, 272], 5).with_residual(Residual::Before).unwrap();
        let mut gated = whole.clone();
        let down = Linear::with_options(&device, &gated.down.take().unwrap(), options).unwrap();
        let [mlp, first] = [&whole, &gated].map(|fused| FusedLinear::with_options(&device, fused, options).unwrap());
        let inputs = random_inputs(&whole, 66, 1);
        let few = inputs.each_ref().map(|values| values[..2 * 128].to_vec());
        let expected = bits(&forward(&down, &run(&first, &gated, &few).unwrap()[0]).unwrap());
        for inputs in [&few, &inputs] {
            assert_eq!(bits(&run(&mlp, &whole, inputs).unwrap()[0][..expected.len()]), expected, "{text}");
        }
    }
}

#[test]
fn short_and_tall_tiles_add_a_residual_as_a_separate_kernel_would() {
    let (device, layer) = (device("a100"), with_bias(random_layer(scheme("W4A16"), [128, 128], 1), 1));
    let fused = FusedLayer::new(layer.clone()).unwrap().with_residual(Residual::After).unwrap();
    let inputs = random_inputs(&fused, 40, 1);
    for height in [16, 64] {
        let options = LinearOptions::default().tiling(Tiling::new(height, 64, 64));
        let alone = forward(&Linear::with_options(&device, &layer, options).unwrap(), &inputs[0]).unwrap();
        let sums = Vec::from_iter(alone.iter().zip(&inputs[1]).map(|(y, residual)| y + residual));
        let expected = HostTensor::from_f32(layer.scheme.out, &[sums.len()], &sums).unwrap().to_f32();
        let [out, _] = run(&FusedLinear::with_options(&device, &fused, options).unwrap(), &fused, &inputs).unwrap();
        assert_eq!(bits(&out), bits(&expected), "{height}");
    }
}

#[test]
fn a_row_that_is_not_finite_spoils_only_itself() {
    for text in [W8A8, PER_TENSOR, "NVFP4"] {
        let fused = mlp(text, [200, 328], 1);
        let mut inputs = random_inputs(&fused, 3, 1);
        inputs[0][200 + 7] = f32::INFINITY;
        let [out, _] = run(&FusedLinear::new(&device("b200"), &fused).unwrap(), &fused, &inputs).unwrap();
        let finite: Vec<usize> = out.chunks(200).map(|row| row.iter().filter(|y| y.is_finite()).count()).collect();
        assert_eq!(finite, [200, 0, 200], "{text}");
    }
}

#[test]
fn a_graph_sees_a_reload_and_the_checker_what_it_missed() {
    let (device, [old, new]) = (device("b200"), [1, 6].map(|seed| mlp(W8A8, [200, 328], seed)));
    let (stream, linear) = (Stream::new(&device).unwrap(), FusedLinear::new(&device, &old).unwrap());
    let [values, mut sums] = random_inputs(&new, 3, 1);
    let [x, mut residual, mut out] =
        [&values, &sums, &values].map(|v| Tensor::from_f32(&device, DType::F16, [3, 200], v).unwrap());
    linear.prepare(1..=3).unwrap();
    let workspace = Buffer::new(&device, linear.workspace_bytes(3)).unwrap();
    let graph = stream.capture(|| linear.forward(&stream, &x, Some(&mut residual), &mut out, &workspace)).unwrap();

    let (mut layers, mut stored) = (LiveLayers::new(&stream), Snapshot::default());
    layers.add_fused(&linear).unwrap();
    stored.insert_fused(&new);
    layers.scramble(&Options::default(), 1).unwrap();
    assert_eq!(check::compare(&stored, &layers, &Options::default()).failures.len(), 7);
    linear.reload(&stream, &new).unwrap();
    assert!(check::compare(&stored, &layers, &Options::default()).success);
    linear.reload_norm(&stream, &norm(200, 1)).unwrap();
    let failures = check::compare(&stored, &layers, &Options::default()).failures;
    assert_eq!(Vec::from_iter(failures.iter().map(|failure| &failure.name[..])), ["gate.norm.weight"]);
    assert_refused(linear.reload_norm(&stream, &norm(100, 1)), "100 values for 200 inputs");
    linear.reload_norm(&stream, &norm(200, 6)).unwrap();
    assert_eq!(linear.read_back(&stream).unwrap().norm.unwrap().epsilon, norm(200, 6).epsilon);
    assert_refused(linear.reload(&stream, &new.clone().with_residual(Residual::After).unwrap()), "its residual");
    for _ in 0..2 {
        graph.replay().unwrap();
        let expected = reference::fused(&new, &values, &mut sums).unwrap();
        assert!(reference::relative_l2(&out.to_f32(&stream).unwrap(), &expected) < tolerance(&new));
    }

    let forward = |mut residual: Option<Tensor>, mut out: Tensor| {
        linear.forward(&stream, &x, residual.as_mut(), &mut out, &workspace)
    };
    assert_refused(forward(None, out.clone()), "none is given");
    assert_refused(forward(residual.slice_cols(..8).ok(), out.clone()), "must be 3 x 200");
    assert_refused(forward(Some(residual.clone()), residual.clone()), "overlaps");
    assert_refused(forward(Some(x.clone()), out.clone()), "overlaps");
    assert_eq!(residual.to_f32(&stream).unwrap(), sums);
}

#[test]
fn a_residual_may_be_the_input_and_lie_anywhere() {
    let (device, fused) = (device("a100"), mlp("W4A16", [128, 64], 1).with_residual(Residual::After).unwrap());
    let (stream, linear) = (Stream::new(&device).unwrap(), FusedLinear::new(&device, &fused).unwrap());
    let [mut values, _] = random_inputs(&fused, 2, 1);
    let expected = reference::fused(&fused, &values.clone(), &mut values).unwrap();
    let shifted: Vec<f32> = values.chunks(128).flat_map(|row| [&[0.0], row].concat()).collect();
    let x = Tensor::from_f32(&device, DType::F16, [2, 128], &values).unwrap();
    for mut residual in
        [x.clone(), Tensor::from_f32(&device, DType::F16, [2, 129], &shifted).unwrap().slice_cols(1..).unwrap()]
    {
        let out = linear.run(&stream, &x, Some(&mut residual)).unwrap().to_f32(&stream).unwrap();
        assert!(reference::relative_l2(&out, &expected) < tolerance(&fused));
    }
}

#[test]
fn the_shards_of_an_mlp_sum_to_it() {
    let (device, whole) = (device("a100"), mlp("W4A16", [128, 256], 7));
    let (inputs, mut sum) = (random_inputs(&whole, 2, 1), vec![0.0; 2 * 128]);
    let mut residual = inputs[1].clone();
    let expected = reference::fused(&whole, &inputs[0], &mut residual).unwrap();
    for index in 0..2 {
        let shard = whole.shard(Split::K, Rank { index, count: 2 }).unwrap();
        let [out, own] = run(&FusedLinear::new(&device, &shard).unwrap(), &shard, &inputs).unwrap();
        sum.iter_mut().zip(out).for_each(|(sum, part)| *sum += part);
        assert_eq!(own, residual);
    }
    assert!(reference::relative_l2(&sum, &expected) < tolerance(&whole));
}

#[test]
fn a_tuned_mlp_runs_from_its_bundle_without_a_compiler() {
    let [maker, server] = [(); 2].map(|()| Device::open("sim:a100").unwrap());
    [&maker, &server].into_iter().for_each(|device| device.set_cache(Cache::in_memory()));
    let fused = mlp(W8A8, [128, 2304], 8);
    let jobs = FusedTuning::new(maker.info(), &fused, LinearOptions::default(), [RowRange::of(8)]).unwrap();
    let refinements = jobs[0].refinements(jobs[0].candidates()[0]);
    assert_eq!(
        Vec::from_iter(refinements.iter().map(|t| (t.evict_first, t.prefetch > 0))),
        [(true, false), (false, true), (true, true)]
    );
    let boxed = jobs.iter().map(|job| Box::new(job.clone()) as Box<dyn Tunable>).collect();
    let report = Tuner::new(&maker).candidates(1).tune_all(boxed, |_| {}).unwrap();
    assert!(report.results.len() == 2 && report.results.iter().all(|outcome| outcome.winner.is_some()), "{report:?}");

    let mut bundle = Bundle::new();
    bundle.add(&maker.cache(), maker.info(), &Vec::from_iter(jobs.iter().map(|job| job as &dyn Search))).unwrap();
    server.cache().add_bundle(bundle);
    server.cache().forbid_compiling();
    let linear = FusedLinear::new(&server, &fused).unwrap();
    // The last block quantizes up to seven rows of this width.
    for rows in [7, 8] {
        server.start_profile().unwrap();
        assert!(live(&linear, &fused, rows, 1).unwrap().passed());
        assert_eq!(server.take_profile().len(), rows - 4);
    }
}
