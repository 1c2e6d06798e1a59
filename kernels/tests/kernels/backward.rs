//! The gradient for a linear layer's input.

use bittile::{Buffer, Stream, Tensor};
use bittile_formats::{DType, Layer, reference};
use bittile_kernels::{Linear, LinearOptions};

use crate::common::*;
use crate::rotations::{hadamard, rotated, shuffled, signed, stored};
use crate::shapes::act_order_layer;

fn gradient(layer: &Layer, rows: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(5);
    (0..rows * layer.weights.rows()).map(|_| layer.scheme.dtype.round(rng.f32() * 2.0 - 1.0)).collect()
}

/// Row `k` of the layer's matrix is what it makes of the `k`th unit vector, without its quantizer and its bias.
fn expected(layer: &Layer, dy: &[f32]) -> Vec<f64> {
    let (mut bare, [n, k]) = (layer.clone(), [layer.weights.rows(), layer.weights.cols()]);
    (bare.scheme.input, bare.bias, bare.input) = (None, None, Default::default());
    let identity = Vec::from_iter((0..k * k).map(|at| f32::from(at / k == at % k)));
    let matrix = reference::linear(&bare, &identity).unwrap();
    let dot = |dy: &[f32], row: &[f64]| dy.iter().zip(row).map(|(&a, b)| f64::from(a) * b).sum();
    dy.chunks(n).flat_map(|dy| matrix.chunks(n).map(move |row| dot(dy, row))).collect()
}

/// Why the gradient for `rows` rows is wrong, if it is. A weight and its scale are each rounded once.
fn fault(gpu: &str, layer: &Layer, rows: usize) -> Option<String> {
    let (device, dy) = (device(gpu), gradient(layer, rows));
    let run = || -> bittile::Result<Vec<f32>> {
        let stream = Stream::new(&device)?;
        let dy = Tensor::from_f32(&device, layer.scheme.dtype, [rows, layer.weights.rows()], &dy)?;
        Linear::new(&device, layer)?.run_backward(&stream, &dy)?.to_f32(&stream)
    };
    let limit = if layer.scheme.dtype == DType::Bf16 { 5e-3 } else { 7e-4 };
    match run().map(|dx| reference::relative_l2(&dx, &expected(layer, &dy))) {
        Ok(error) if error < limit => None,
        result => Some(format!("{gpu} {} M = {rows}: {result:?}", layer.scheme)),
    }
}

#[test]
fn every_scheme_has_a_gradient() {
    let schemes = [
        "W4A16",
        "w=int2:g16:zp,a=f16",
        "w=int3:g64:zp,a=bf16",
        "w=int5:channel,a=f16",
        "w=int6:g32,a=bf16",
        "w=int7:g128:zp,a=f16",
        "w=int8:g32:zp,a=bf16",
        "w=int8:channel,a=int8:token,dtype=f16",
        "w=int4:g128:zp,a=int8:token,dtype=bf16",
        "w=int3:g32,a=int8:token,dtype=f16",
        "w=int4:g64,a=int4:token,dtype=f16",
        "w=int4:g128,a=e4m3:token,dtype=f16",
        "w=e4m3:channel,a=f16",
        "w=e5m2:tensor,a=f16",
        "w=e3m2:g32:e8m0,a=bf16",
        "FP8_BLOCK",
        "MXFP8",
        "MXFP4",
        "w=e2m1:g32:e8m0,a=e4m3:token,dtype=bf16",
        "MXFP4A16",
        "NVFP4",
        "NVFP4A16",
        "w=nf4:g64,a=f16",
        "Q4_K",
        "Q6_K,a=bf16",
        "IQ4_XS",
    ];
    let mut faults = Vec::new();
    for (index, text) in schemes.into_iter().enumerate() {
        let layer = random_layer(scheme(text), [88, 320], 3);
        let able = GPUS.into_iter().cycle().skip(index).take(GPUS.len());
        let able = able.filter(|gpu| Linear::new(&device(gpu), &layer).is_ok());
        let able = Vec::from_iter(able.take(effort(2, GPUS.len())));
        assert!(able.len() >= 2, "{text}");
        for (turn, gpu) in able.into_iter().enumerate() {
            let rows = [3, 70].into_iter().cycle().skip(index / 2 + turn).take(effort(1, 2));
            faults.extend(rows.filter_map(|rows| fault(gpu, &layer, rows)));
        }
    }
    assert_no_faults(faults);
}

#[test]
fn forms_that_only_some_gpus_pack_have_one_too() {
    let cases = [
        ("h100", "w=e2m1:g32:e8m0,a=e4m3:token,dtype=f16"),
        ("b200", "MXFP4A16"),
        ("b200", "NVFP4"),
        ("rtx5090", "NVFP4A16,a=f16"),
        ("a100", "w=int4:g64,a=int4:token,dtype=f16"),
    ];
    assert_no_faults(
        cases.into_iter().filter_map(|(gpu, text)| fault(gpu, &random_layer(scheme(text), [80, 256], 3), 40)),
    );
}

#[test]
fn long_sums_are_split_and_odd_sides_are_masked() {
    let cases = [("a100", [2100, 130], 2), ("h100", [2048, 64], 33), ("b200", [37, 75], 130)];
    let fault = |(gpu, shape, rows)| fault(gpu, &random_layer(scheme("W4A16"), shape, 1), rows);
    assert_no_faults(cases.into_iter().filter_map(fault));
}

#[test]
fn it_passes_through_reordered_columns_factors_and_rotations() {
    let with_factors = |mut layer: Layer| {
        layer.input_factors = Some((0..layer.weights.cols()).map(|col| 0.3 + (col % 11) as f32 / 7.0).collect());
        layer
    };
    let text = "w=int4:g32,a=f16";
    let layers = [
        ("a100", with_factors(act_order_layer("w=int4:g64:zp,a=f16", 9))),
        ("h100", with_factors(rotated(text, [64, 192], stored(64), stored(32)))),
        ("t4", with_factors(rotated(text, [60, 280], stored(20), stored(30)))),
        ("b200", with_factors(rotated("NVFP4", [96, 640], shuffled(signed(40, 16, 1)), signed(3, 32, 1)))),
        ("a100", rotated("w=int8:channel,a=bf16", [256, 256], stored(256), hadamard(256))),
    ];
    assert_no_faults(layers.iter().filter_map(|(gpu, layer)| fault(gpu, layer, 5)));
}

#[test]
fn a_batch_invariant_layers_rows_do_not_depend_on_each_other() {
    let (device, layer) = (device("h100"), random_layer(scheme("W4A16"), [1024, 64], 1));
    let linear = Linear::with_options(&device, &layer, LinearOptions::default().batch_invariant(true)).unwrap();
    let stream = Stream::new(&device).unwrap();
    let first_row = |rows: usize| {
        let dy = Tensor::from_f32(&device, DType::F16, [rows, 1024], &gradient(&layer, rows)).unwrap();
        bits(&linear.run_backward(&stream, &dy).unwrap().to_f32(&stream).unwrap()[..64])
    };
    assert_eq!(first_row(1), first_row(100));
}

#[test]
fn wrong_arguments_are_refused() {
    let device = device("a100");
    let linear = Linear::new(&device, &random_layer(scheme("W4A16"), [32, 128], 1)).unwrap();
    let (stream, none) = (Stream::new(&device).unwrap(), Buffer::new(&device, 0).unwrap());
    let call = |dtype, dy, dx| {
        let (dy, mut dx) = (Tensor::zeros(&device, dtype, dy)?, Tensor::new(&device, DType::F32, dx)?);
        linear.backward(&stream, &dy, &mut dx, &none)
    };
    assert_refused(call(DType::F16, [2, 128], [2, 128]), "the layer has 32 outputs");
    assert_refused(call(DType::F32, [2, 32], [2, 128]), "the model's type is f16");
    assert_refused(call(DType::F16, [2, 32], [2, 32]), "must be 2 x 128");
    assert_refused(call(DType::F16, [2, 32], [2, 128]), "prepare");
    call(DType::F16, [0, 32], [0, 128]).unwrap();
}
