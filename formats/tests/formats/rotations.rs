//! Rotations at run time: their matrices, and how compressed-tensors describes and stores them.

use bittile_formats::check::WeightSource;
use bittile_formats::reference::{linear, relative_l2};
use bittile_formats::*;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, noise, random, scheme};

const CASE: &str = "../field-checkpoints/llmc-spinquant-r4";
const DOWN: &str = "model.layers.0.mlp.down_proj";
const QUERY: &str = "model.layers.0.self_attn.q_proj";
/// The side of both layers.
const WIDTH: usize = 128;

fn tabulate(size: usize, entry: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..size * size).map(|at| entry(at / size, at % size)).collect()
}

fn sylvester(row: usize, col: usize) -> f32 {
    1.0 - 2.0 * ((row & col).count_ones() % 2) as f32
}

/// Any matrix of signs ⊗ Sylvester's, with random signs on its rows.
fn signed_product(outer: usize, inner: usize) -> Vec<f32> {
    let (mixes, signs) = (noise(outer * outer, 1), noise(outer * inner, 2));
    let mix = |row: usize, col: usize| mixes[row / inner * outer + col / inner].signum();
    tabulate(outer * inner, |row, col| signs[row].signum() * mix(row, col) * sylvester(row % inner, col % inner))
}

/// The case with `scheme` as its only one, and these tensors in place of the stored rotation.
fn draft(scheme: Value, tensors: &[(&str, &str, HostTensor)]) -> Draft {
    let file = TensorFile::open(crate::support::case(CASE).join("model.safetensors")).unwrap();
    let config = std::fs::read(crate::support::case(CASE).join("config.json")).unwrap();
    let mut draft = Draft::new(serde_json::from_slice(&config).unwrap(), DOWN);
    let kept = file.names().into_iter().filter(|name| !name.contains("R4"));
    draft.tensors.extend(kept.map(|name| (name.clone(), file.get(&name).unwrap())));
    draft.tensors.extend(tensors.iter().map(|(layer, part, tensor)| (format!("{layer}.{part}"), tensor.clone())));
    draft.set("transform_config", json!({"config_groups": {"u": scheme}}))
}

fn square(size: usize, values: &[f32]) -> HostTensor {
    HostTensor::from_f32(DType::F32, &[size, size], values).unwrap()
}

#[track_caller]
fn assert_matrix(rotation: &Option<Rotation>, expected: &[f32]) {
    let expected: Vec<f64> = expected.iter().copied().map(f64::from).collect();
    assert!(relative_l2(&rotation.as_ref().unwrap().to_matrix(), &expected) < 2e-7);
}

#[test]
fn a_factored_matrix_keeps_its_entries_when_transposed_and_permuted() {
    let (size, values) = (20 * 32, signed_product(20, 32));
    let rotation = Rotation::from_matrix(size, &values).unwrap();
    assert!(rotation.parts().sides[0] > 1);
    assert_eq!(rotation.to_matrix(), values);
    let mut order: Vec<usize> = (0..size).collect();
    fastrand::Rng::with_seed(3).shuffle(&mut order);
    let changed = rotation.permuted(&order).unwrap().transposed();
    assert_eq!(changed.to_matrix(), tabulate(size, |row, col| values[order[col] * size + order[row]]));
    assert_refused(Rotation::hadamard(96), &["power of two"]);
    assert_refused(Rotation::hadamard(1 << 20), &["limit"]);
}

#[test]
fn a_tied_matrix_is_permuted_and_inverted_as_each_use_says() {
    let (values, root) = (signed_product(2, 16), 32f32.sqrt());
    let order: Vec<i32> = (0..32).map(|at| (at * 5 + 3) % 32).collect();
    let apply = json!([
        {"targets": "Linear", "location": "input", "ignore": ["re:.*q_proj"]},
        {"targets": ["re:.*q_proj"], "location": "output", "inverse": true},
    ]);
    let scheme = json!({"type": "random-hadamard", "randomize": true, "head_dim": 32, "apply": apply});
    let stored = [
        (DOWN, "u_input.weight", square(32, &values)),
        (DOWN, "u_input.perm", HostTensor::from_i32(&[32], &order).unwrap()),
    ];
    let draft = draft(scheme, &stored);
    let checkpoint = draft.open().unwrap();
    let [down, query] = [DOWN, QUERY].map(|name| checkpoint.layer(name).unwrap());
    let entry = |row: usize, col: usize| values[order[row] as usize * 32 + order[col] as usize] / root;
    assert_matrix(&down.input_rotation, &tabulate(32, entry));
    assert_matrix(&query.output_rotation, &tabulate(32, |row, col| entry(col, row)));
    assert!(down.output_rotation.is_none() && query.input_rotation.is_none());
    assert!(checkpoint.names().contains(&format!("{QUERY}.output_rotation")));

    checkpoint.dequantize_to(draft.path("out.safetensors")).unwrap();
    let written = TensorFile::open(draft.path("out.safetensors")).unwrap();
    assert_matrix(&down.input_rotation, &written.get(&format!("{DOWN}.input_rotation")).unwrap().to_f32());
}

#[test]
fn a_matrix_that_is_not_stored_is_made_only_where_it_is_determined() {
    let scheme = |kind| json!({"type": kind, "apply": [{"targets": ["re:.*down_proj"], "location": "input"}]});
    let layer = |kind, tensors: &[_]| draft(scheme(kind), tensors).open()?.layer(DOWN);
    let hadamard = tabulate(WIDTH, |row, col| sylvester(row, col) / (WIDTH as f32).sqrt());
    assert_matrix(&layer("hadamard", &[]).unwrap().input_rotation, &hadamard);
    assert_refused(layer("random-hadamard", &[]), &["u_input.weight", DOWN]);

    let values = noise(WIDTH * WIDTH, 4);
    let stored = |layer| [(layer, "u_input.weight", square(WIDTH, &values))];
    assert_matrix(&layer("random-matrix", &stored(DOWN)).unwrap().input_rotation, &values);
    assert_refused(layer("random-matrix", &stored(QUERY)), &["rotates no layer"]);
}

#[test]
fn shards_keep_whole_blocks_or_are_refused() {
    let rotation = || Rotation::hadamard(64).ok();
    let layer = Layer::new(scheme("w=int4:g32,a=f16"), random("int4:g32", 128, 128, 5)).unwrap();
    let layer = layer.with_bias(noise(128, 6)).unwrap().with_rotations(rotation(), rotation()).unwrap();
    let x = noise(128, 7);
    let part = |index: usize| linear(&layer.shard(Split::K, Rank { index, count: 2 }).unwrap(), &x[index * 64..][..64]);
    let sum: Vec<f32> = part(0).unwrap().iter().zip(part(1).unwrap()).map(|(a, b)| (a + b) as f32).collect();
    assert!(relative_l2(&sum, &linear(&layer, &x).unwrap()) < 1e-6);
    for split in [Split::N, Split::K] {
        assert_refused(layer.shard(split, Rank { index: 0, count: 4 }), &["block of 64", "rotation"]);
    }
    let plain = layer.clone().with_rotations(None, None).unwrap();
    assert_refused(Layer::fuse(&[layer, plain]), &["rotations differ"]);
}
