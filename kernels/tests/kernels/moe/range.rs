//! Values that are not finite, and values past the range of f16.

use bittile_formats::{Activation, RouterKind};

use super::*;
use crate::not_finite::{ROWS, leak, spoiled_and_blanked};

/// Every token goes to the first two experts.
fn to_both(tokens: usize) -> Routing {
    Routing { top_k: 2, ids: [0, 1].repeat(tokens), weights: vec![0.5; 2 * tokens] }
}

#[test]
fn a_token_that_is_not_finite_spoils_its_row_alone() {
    let cases = [
        ("a100", "W4A16"),
        ("a100", "w=int8:channel,a=int8:token"),
        ("a100", "w=int8:channel,a=int8:tensor"),
        ("h100", "w=int8:channel,a=int8:tensor:static"),
        ("h100", "w=e4m3:channel,a=e4m3:tensor:static"),
        ("rtx5090", "MXFP4"),
        ("rtx5090", "NVFP4"),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, text)| {
        let block = block(text, [2, 64, 64], 2, 1);
        let moe = Moe::new(&device(gpu), &block).unwrap();
        let outputs =
            spoiled_and_blanked(&tokens(&block, ROWS, 1)).map(|x| run(&moe, &x, Some(&to_both(ROWS))).unwrap());
        Some(format!("{gpu} {text}: {}", leak(outputs)?))
    }));
}

fn uniform(like: &Layer, value: f32) -> Layer {
    let (n, k) = (like.weights.rows(), like.weights.cols());
    let mut layer = like.clone();
    layer.weights = QuantizedMatrix::quantize(like.scheme.weights, n, k, &vec![value; n * k]).unwrap();
    layer
}

#[test]
fn clamps_hide_no_infinity() {
    let mut block = with_layers(block("W4A16", [2, 128, 128], 2, 1), |layer, _, _| uniform(&layer, 0.125));
    block.activation = Activation::ClampedSwiglu { limit: 7.0, alpha: 1.702 };
    let (moe, inputs) = (Moe::new(&device("a100"), &block).unwrap(), spoiled_and_blanked(&tokens(&block, ROWS, 1)));
    assert_no_faults(leak(inputs.each_ref().map(|x| run(&moe, x, Some(&to_both(ROWS))).unwrap())));
    let narrow = |y: Vec<f64>| y.iter().map(|&y| y as f32).collect();
    assert_no_faults(leak(inputs.map(|x| narrow(reference::moe(&block, &x, &to_both(ROWS)).unwrap()))));
}

#[test]
fn every_router_gives_such_a_token_weights_that_are_not_finite() {
    let grouped = |renormalize| RouterKind::GroupedSigmoid { groups: 2, kept_groups: 1, renormalize };
    let softmax = |renormalize| RouterKind::SoftmaxThenTopK { renormalize };
    let kinds = [softmax(false), softmax(true), RouterKind::TopKThenSoftmax, grouped(false), grouped(true)];
    for kind in kinds {
        let mut block = block("W4A16", [8, 128, 128], 4, 2);
        block.router.kind = kind;
        let (device, inputs) = (device("a100"), spoiled_and_blanked(&tokens(&block, ROWS, 2)));
        let (moe, stream) = (Moe::new(&device, &block).unwrap(), Stream::new(&device).unwrap());
        moe.prepare(ROWS..=ROWS).unwrap();
        let workspace = Buffer::new(&device, moe.workspace_bytes(ROWS)).unwrap();
        let weights = |x: &Vec<f32>| {
            let x = Tensor::from_f32(&device, moe.plan().dtype(), [ROWS, 128], x).unwrap();
            let blank = Routing { top_k: 4, ids: vec![0; 4 * ROWS], weights: vec![0.0; 4 * ROWS] };
            let mut routing = DeviceRouting::from_host(&device, &blank).unwrap();
            moe.route(&stream, &x, &mut routing, &workspace).unwrap();
            routing.weights.to_f32(&stream).unwrap()
        };
        assert_eq!(leak(inputs.each_ref().map(weights)), None, "{kind:?}");
        assert_eq!(leak(inputs.map(|x| reference::route(&block.router, &x).unwrap().weights)), None, "{kind:?}");
    }
}
