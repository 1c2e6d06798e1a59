//! An input that is not finite gives a row that is not finite, and changes no other row.

use bittile_formats::{DType, Layer, reference};
use bittile_kernels::Linear;
use bittile_tools::verify;

use crate::common::*;
use crate::quantizer::input_schemes;

/// Three bad rows, between two that are not.
pub const ROWS: usize = 5;

/// `x` with one bad value in each of its middle rows, and `x` with zeros in those rows.
pub fn spoiled_and_blanked(x: &[f32]) -> [Vec<f32>; 2] {
    let (mut spoiled, mut blanked) = (x.to_vec(), x.to_vec());
    let k = x.len() / ROWS;
    for (row, col, value) in [(1, 0, f32::INFINITY), (2, k / 2 + 3, f32::NAN), (3, k - 1, f32::NEG_INFINITY)] {
        spoiled[row * k + col] = value;
        blanked[row * k..][..k].fill(0.0);
    }
    [spoiled, blanked]
}

/// What is wrong with the outputs for the two inputs of [`spoiled_and_blanked`].
pub fn leak([spoiled, blanked]: [Vec<f32>; 2]) -> Option<String> {
    let n = spoiled.len() / ROWS;
    spoiled.chunks(n).zip(blanked.chunks(n)).enumerate().find_map(|(row, (actual, without))| {
        let is_right = match row {
            1..=3 => actual.iter().all(|value| !value.is_finite()),
            _ => actual == without && actual.iter().all(|value| value.is_finite()),
        };
        (!is_right).then(|| format!("row {row} starts with {:?}", &actual[..4]))
    })
}

fn fault(gpu: &str, layer: &Layer) -> Option<String> {
    let inputs = spoiled_and_blanked(&verify::random_input(layer, ROWS, 1));
    let linear = Linear::new(&device(gpu), layer).unwrap_or_else(|error| panic!("{gpu} {}: {error}", layer.scheme));
    let on_device = leak(inputs.each_ref().map(|x| forward(&linear, x).unwrap()));
    let on_host = leak(inputs.map(|x| reference::linear(layer, &x).unwrap().iter().map(|&y| y as f32).collect()));
    let why = on_device.or(on_host.map(|why| format!("in the reference, {why}")))?;
    Some(format!("{gpu} {}: {why}", layer.scheme))
}

#[test]
fn with_every_input_scheme() {
    assert_no_faults(input_schemes(32).into_iter().enumerate().filter_map(|(index, input)| {
        let weights = if input.dtype.is_float() { "w=e4m3:channel,a=f16" } else { "w=int4:channel,a=f16" };
        let mut scheme = with_types(scheme(weights), DType::F16, DType::F32);
        scheme.input = Some(input);
        let gpu = if input.symmetric { GPUS[index % GPUS.len()] } else { "a100" };
        fault(gpu, &random_layer(scheme, [16, 256], 1))
    }));
}

#[test]
fn in_every_form_that_scales_take() {
    let block_scaled =
        ["MXFP8", "MXFP4", "NVFP4"].map(|text| ["a100", "h100", "b200", "rtx5090"].map(|gpu| (gpu, text)));
    let others = [("t4", "W4A16"), ("h100", "FP8_BLOCK"), ("b200", "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0")];
    let cases = block_scaled.into_iter().flatten().chain(others);
    assert_no_faults(cases.filter_map(|(gpu, text)| fault(gpu, &random_layer(scheme(text), [16, 256], 2))));
}

#[test]
fn where_several_blocks_share_a_row_with_a_static_scale() {
    let inputs = ["w=int8:channel,a=int8:tensor:static", "w=e4m3:channel,a=e4m3:tensor:static"];
    assert_no_faults(inputs.into_iter().filter_map(|text| fault("h100", &random_layer(scheme(text), [16, 4200], 3))));
}
