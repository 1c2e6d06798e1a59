//! Values that are not finite, and values past the range of f16.

use bittile_formats::{Activation, RouterKind};
use bittile_kernels::MoeOptions;
use bittile_runtime::Tiling;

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

#[test]
fn slots_beyond_f16_cancel_at_any_number_of_tokens() {
    let mut block = with_layers(block("W4A16", [2, 128, 128], 2, 1), |layer, _, _| uniform(&layer, 0.125));
    block.experts[1] = block.experts[0].clone();
    let moe = Moe::new(&device("a100"), &block).unwrap();
    for count in [1, 256, 257] {
        let routing = |weights: [f32; 2]| Routing { weights: weights.repeat(count), ..to_both(count) };
        let x = vec![1.0; count * 128];
        assert!(reference::moe(&block, &x, &routing([40.0, 0.0])).unwrap()[0] > 1e5);
        assert_eq!(run(&moe, &x, Some(&routing([40.0, -40.0]))).unwrap(), vec![0.0; count * 128], "{count} tokens");
    }
}

/// Tokens of which every third is so large that some inner activations pass f16, and weights that undo that.
fn overflowing(block: &MoeBlock, count: usize) -> (Vec<f32>, Routing) {
    let (mut x, mut routing) = (tokens(block, count, 3), to_both(count));
    let (hidden, expert) = (block.hidden(), &block.experts[0]);
    let largest_inner = |x: &[f32]| {
        let [gate, up] = [&expert.gate, &expert.up].map(|layer| reference::linear(layer, x).unwrap());
        gate.iter().zip(up).map(|(&gate, up)| reference::activate(block.activation, gate, up).abs()).fold(0.0, f64::max)
    };
    for token in (0..count).step_by(3) {
        let row = &mut x[token * hidden..][..hidden];
        while largest_inner(row) < 3e5 {
            row.iter_mut().for_each(|value| *value *= 2.0);
        }
        routing.weights[2 * token..][..2].fill(1e-5);
    }
    (x, routing)
}

#[test]
fn inner_activations_may_exceed_f16() {
    let plain = |text| block(text, [2, 128, 328], 2, 4);
    let reordered =
        with_layers(block("w=int4:g32,a=f16", [2, 128, 192], 2, 4), |layer, seed, _| act_order(layer, seed));
    let cases = [
        ("t4", plain("W4A16"), 4),
        ("a100", plain("W4A16"), 1),
        ("h100", plain("W4A16"), 16),
        ("h100", plain("W4A16"), 150),
        ("a100", reordered, 20),
        ("a100", plain("w=int8:channel,a=int8:token,dtype=f16"), 4),
        ("h100", plain("w=e4m3:channel,a=e4m3:token,dtype=f16"), 40),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, block, count)| {
        let (x, routing) = overflowing(&block, count);
        fault(&Moe::new(&device(gpu), &block).unwrap(), &block, &x, &routing)
    }));
}

#[test]
fn those_of_a_shared_expert_that_is_not_quantized_may_too() {
    let mut block = with_plain_shared(block("W4A16", [2, 128, 128], 2, 5), 72, 5);
    let down = &mut block.plain_shared.as_mut().unwrap().weights[2];
    let small: Vec<f32> = down.to_f32().iter().map(|weight| weight / 1024.0).collect();
    *down = HostTensor::from_f32(down.dtype(), &[128, 72], &small).unwrap();
    let moe = Moe::new(&device("a100"), &block).unwrap();
    for count in [2, 40] {
        let x: Vec<f32> = tokens(&block, count, 5).iter().map(|value| value * 512.0).collect();
        assert_computes(&moe, &block, &x, &Routing { ids: vec![-1; 2 * count], ..to_both(count) });
    }
}

#[test]
fn a_row_beyond_f16_has_the_same_bits_in_any_batch_and_tiling() {
    let block = block("W4A16", [2, 128, 256], 2, 6);
    let (x, routing) = overflowing(&block, 40);
    let first = |count: usize, options: MoeOptions| {
        let moe = Moe::with_options(&device("a100"), &block, options.batch_invariant(true)).unwrap();
        let routing = Routing { weights: routing.weights[..2 * count].to_vec(), ..to_both(count) };
        run(&moe, &x[..count * 128], Some(&routing)).unwrap()[..2 * 128].to_vec()
    };
    let tiling = |n| Tiling::new(16, n, 64).warps(2).stages(2);
    let alone = first(2, MoeOptions::default());
    assert!(alone.iter().all(|value| value.is_finite()));
    for n in [32, 128] {
        assert_eq!(bits(&first(40, MoeOptions::default().tilings(tiling(n), tiling(64)))), bits(&alone), "{n}");
    }
}
