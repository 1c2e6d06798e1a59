//! Layers whose input or output is rotated, or whose input has factors.

use std::path::Path;

use bittile::tune::{Search, Tuner};
use bittile::{Bundle, Cache, Device, QuantizedTensor, Stream, Tensor};
use bittile_formats::check::{self, Options, Snapshot};
use bittile_formats::{
    Activation, Checkpoint, DType, FusedLayer, Layer, Residual, RmsNorm, Rotation, TensorFile, reference,
};
use bittile_kernels::{GroupedLinear, Linear, LinearOptions, LinearTuning, LiveLayers, RowRange};
use bittile_tools::verify;

use crate::common::*;

pub fn hadamard(size: usize) -> Option<Rotation> {
    Some(Rotation::hadamard(size).unwrap())
}

/// A matrix of random values.
pub fn stored(size: usize) -> Option<Rotation> {
    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..size * size).map(|_| (rng.f32() - 0.5) * (12.0 / size as f32).sqrt()).collect();
    Some(Rotation::from_matrix(size, &values).unwrap())
}

/// Random signs ⊗ Sylvester's matrix, with random signs on its rows and columns, as a random Hadamard matrix is built.
pub fn signed(outer: usize, inner: usize, seed: u64) -> Option<Rotation> {
    let (mut rng, size) = (fastrand::Rng::with_seed(seed), outer * inner);
    let [mixes, rows, cols] = [outer * outer, size, size].map(|count| Vec::from_iter((0..count).map(|_| rng.u32(..2))));
    let flips = |row: usize, col: usize| {
        mixes[row / inner * outer + col / inner] + rows[row] + cols[col] + (row & col & (inner - 1)).count_ones()
    };
    let entry = |at: usize| (1.0 - 2.0 * (flips(at / size, at % size) % 2) as f32) / (size as f32).sqrt();
    Some(Rotation::from_matrix(size, &Vec::from_iter((0..size * size).map(entry))).unwrap())
}

pub fn shuffled(rotation: Option<Rotation>) -> Option<Rotation> {
    let mut order: Vec<usize> = (0..rotation.as_ref()?.size()).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut order);
    Some(rotation?.permuted(&order).unwrap())
}

pub fn rotated(text: &str, shape: [usize; 2], input: Option<Rotation>, output: Option<Rotation>) -> Layer {
    with_bias(random_layer(scheme(text), shape, 1), 1).with_rotations(input, output).unwrap()
}

/// Checks the layer against the reference, and counts its launches.
#[track_caller]
fn launches(gpu: &str, layer: &Layer, rows: usize) -> usize {
    let (device, rotations) = (device(gpu), [&layer.input_rotation, &layer.output_rotation]);
    let (linear, case) = (Linear::new(&device, layer).unwrap(), format!("{gpu} {} {rotations:?}", layer.scheme));
    device.start_profile().unwrap();
    let accuracy = verify::live(&linear, layer, rows, 1).unwrap_or_else(|error| panic!("{case}: {error}"));
    assert!(accuracy.passed(), "{case}: {accuracy:?}");
    device.take_profile().len()
}

#[test]
fn spinquant_layers_give_their_librarys_outputs() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/field-checkpoints/llmc-spinquant-r4");
    let (checkpoint, expected) =
        (Checkpoint::open(&folder).unwrap(), TensorFile::open(folder.join("expected.safetensors")).unwrap());
    let layer = checkpoint.layer("model.layers.0.mlp.down_proj").unwrap();
    let [x, y] = ["input", "output"].map(|suffix| expected.get(&format!("{}.{suffix}", layer.name)).unwrap());
    for gpu in ["a100", "h100", "b200"] {
        let linear = Linear::new(&device(gpu), &layer).unwrap();
        assert!(reference::relative_l2(&forward(&linear, &x.to_f32()).unwrap(), &y.to_f64()) < 4e-3, "{gpu}");
        let stream = Stream::new(linear.device()).unwrap();
        let mut live = LiveLayers::new(&stream);
        live.add(&linear).unwrap();
        assert!(check::compare(&checkpoint, &live, &Options::default().skip("q_proj")).success);
    }
}

#[test]
fn every_kind_of_rotation_is_one_launch_with_the_quantizer() {
    let texts =
        ["W4A16", "w=int4:g32,a=int4:token,dtype=bf16", "NVFP4", "w=int4:g100,a=int8:tensor:zp,dtype=f16", "MXFP8"];
    let kinds = [
        (hadamard(16), 208),
        (hadamard(128), 4224),
        (hadamard(256), 512),
        (hadamard(1024), 2048),
        (stored(64), 192),
        (stored(20), 280),
        (signed(3, 32, 1), 192),
        (signed(36, 16, 1), 576),
        (signed(36, 16, 1), 1152),
        (shuffled(signed(40, 16, 1)), 1280),
    ];
    let gpus = ["a100", "h100", "b200", "rtx5090"];
    for (index, (rotation, k)) in kinds.into_iter().enumerate() {
        for (turn, text) in texts.into_iter().enumerate().cycle().skip(index).take(effort(1, texts.len())) {
            assert_eq!(
                launches(gpus[(index + turn) % 4], &rotated(text, [32, k], rotation.clone(), None), 3),
                2,
                "{text} {k}"
            );
        }
        let text = if index % 2 == 0 { "W4A16" } else { "w=int8:channel,a=bf16" };
        let gpu = if index % 4 == 0 { "t4" } else { gpus[index % 3] };
        assert_eq!(launches(gpu, &rotated(text, [k, 64], None, rotation), 2), 2);
    }
}

#[test]
fn many_rows_are_rotated_and_quantized_as_few_are() {
    let per_token = "w=int8:channel,a=int8:token,dtype=bf16";
    assert_eq!(launches("h100", &rotated(per_token, [64, 2048], hadamard(1024), hadamard(64)), 20), 3);
    assert_eq!(launches("a100", &rotated(per_token, [32, 512], hadamard(256), None), 70), 3);
    assert_eq!(launches("b200", &rotated("FP8_BLOCK", [32, 512], hadamard(256), None), 70), 2);
}

#[test]
fn factors_come_before_the_rotation_and_the_quantizer() {
    for (text, rotation, expected) in [("W4A16", None, 2), ("NVFP4", None, 2), ("NVFP4", hadamard(32), 3)] {
        let mut layer = rotated(text, [32, 288], rotation, None);
        layer.input_factors = Some((0..288).map(|col| 0.3 + (col % 11) as f32 / 7.0).collect());
        assert_eq!(launches("b200", &layer, 3), expected);
    }
}

#[test]
fn fused_layers_keep_the_rotations_of_their_projections() {
    let text = "w=int8:channel,a=int8:token,dtype=f16";
    let gate = rotated(text, [192, 128], hadamard(128), None);
    let down = rotated(text, [128, 192], hadamard(64), hadamard(32));
    let fused = FusedLayer::mlp(gate.clone(), gate, down, Activation::Silu).unwrap();
    let fused = fused.with_norm(RmsNorm::new(vec![1.5; 128], 1e-6)).unwrap().with_residual(Residual::Around).unwrap();
    let launches = crate::fused::check("h100", &fused, LinearOptions::default(), 3);
    assert_eq!(launches, ["scale_rows", "rotate_segments", "fused_gemm", "rotate_segments", "gemm", "rotate_segments"]);
}

#[test]
fn rotations_are_reloaded_and_checked_and_never_dropped() {
    let text = "w=int8:channel,a=int8:token,dtype=f16";
    let [old, new] = [1, 2].map(|seed| rotated(text, [64, 576], shuffled(signed(36, 16, seed)), stored(32)));
    let device = device("a100");
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &old).unwrap());
    let (mut live, mut wanted) = (LiveLayers::new(&stream), Snapshot::default());
    live.add(&linear).unwrap();
    wanted.insert_layer(&new);
    let failures =
        || Vec::from_iter(check::compare(&wanted, &live, &Options::default()).failures.into_iter().map(|f| f.name));
    assert_eq!(failures(), [".input_rotation"]);
    live.scramble(&Options::default().skip("weight").skip("bias"), 1).unwrap();
    assert_eq!(failures(), [".input_rotation", ".output_rotation"]);
    linear.reload(&stream, &new).unwrap();
    assert!(failures().is_empty() && verify::live(&linear, &new, 2, 1).unwrap().passed());

    let plain = new.clone().with_rotations(None, None).unwrap();
    assert_refused(linear.reload(&stream, &plain), "rotations");
    assert_refused(Linear::new(&device, &plain).unwrap().reload(&stream, &new), "rotations");
    assert_refused(GroupedLinear::new(&device, &[plain, new]), "input_rotation");
    let x = QuantizedTensor::new(&device, linear.plan().arithmetic().input.unwrap().spec(576), 2).unwrap();
    assert_refused(linear.prepare_quantized(&x, &Tensor::new(&device, DType::F16, [2, 64]).unwrap()), "rotates");
}

#[test]
fn a_tuned_rotated_layer_runs_from_a_bundle_beside_its_plain_twin() {
    let [maker, server] = [(); 2].map(|()| Device::open("sim:a100").unwrap());
    [&maker, &server].into_iter().for_each(|device| device.set_cache(Cache::in_memory()));
    let layers = [None, hadamard(64)].map(|rotation| rotated("W4A16", [64, 128], rotation.clone(), rotation));
    let jobs = layers.each_ref().map(|layer| {
        LinearTuning::new(maker.info(), layer, LinearOptions::default(), [RowRange::of(1)]).unwrap().remove(0)
    });
    assert!(Tuner::new(&maker).candidates(1).tune(jobs[1].clone()).unwrap().results[0].winner.is_some());
    let mut bundle = Bundle::new();
    bundle.add(&maker.cache(), maker.info(), &jobs.each_ref().map(|job| job as &dyn Search)).unwrap();
    server.cache().add_bundle(bundle);
    server.cache().forbid_compiling();
    for layer in &layers {
        assert!(verify::layer(&server, layer, LinearOptions::default(), 2, 1).unwrap().passed());
    }
}
