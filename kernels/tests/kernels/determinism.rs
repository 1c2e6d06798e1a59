//! Equal inputs give equal bits. In batch-invariant mode, so do equal rows.

use bittile_formats::Layer;
use bittile_kernels::gemm::Schedule;
use bittile_kernels::{Linear, LinearOptions};
use bittile_runtime::Tiling;
use bittile_tools::verify;

use crate::common::*;

const N: usize = 48;
const K: usize = 1152;

/// With f32 output, so that narrowing hides no difference.
fn layer(text: &str) -> Layer {
    with_bias(random_layer(with_f32_output(scheme(text)), [N, K], 1), 1)
}

/// The output bits of `row` at several positions among `m` rows.
fn among_others(linear: &Linear, layer: &Layer, row: &[f32], m: usize) -> Vec<Vec<u32>> {
    let (mut x, positions) = (verify::random_input(layer, m, m as u64), [0, m / 3, m - 1]);
    positions.iter().for_each(|at| x[at * K..][..K].copy_from_slice(row));
    let y = forward(linear, &x).unwrap();
    assert_matches_reference(layer, &x, &y);
    positions.iter().map(|at| bits(&y[at * N..][..N])).collect()
}

#[test]
fn partial_sums_add_up_in_the_order_of_k() {
    // In f32 these four sum to 1 from left to right, and to 0 or 2 in most other orders.
    let scheme = scheme("w=int8:channel,a=bf16,out=f32");
    let codes = vec![scheme.weights.code.nearest(1.0); 16 * 1024];
    let weights =
        bittile_formats::QuantizedMatrix::builder(scheme.weights, 16, 1024).codes(codes).scales(vec![1.0; 16]);
    let layer = Layer::new(scheme, weights.build().unwrap()).unwrap();
    let mut x = vec![0.0; 1024];
    [x[0], x[256], x[512], x[768]] = [2f32.powi(25), 1.0, -2f32.powi(25), 1.0];
    for tiling in [Tiling::new(8, 64, 128).split(4), Tiling::new(8, 64, 128).persistent(4)] {
        let linear = Linear::with_options(&device("a100"), &layer, LinearOptions::default().tiling(tiling)).unwrap();
        (0..100).for_each(|_| assert_eq!(forward(&linear, &x).unwrap(), [1.0; 16], "{tiling}"));
    }
    let tiling = Tiling::new(8, 64, 128).split(4).cluster([1, 1, 4]);
    let linear = Linear::with_options(&device("h100"), &layer, LinearOptions::default().tiling(tiling)).unwrap();
    (0..20).for_each(|_| assert_eq!(forward(&linear, &x).unwrap(), [1.0; 16]));
}

/// Under a negative scale, a row of zeros has partial sums of -0.
#[test]
fn a_cluster_gives_the_bits_of_slices_added_in_turn() {
    let scheme = scheme("w=int8:channel,a=bf16,out=f32");
    let codes = (0..N * K).map(|at| (at * 37 % 251) as u8).collect();
    let weights = bittile_formats::QuantizedMatrix::builder(scheme.weights, N, K).codes(codes).scales(vec![-0.375; N]);
    let layer = Layer::new(scheme, weights.build().unwrap()).unwrap();
    let x = [vec![0.0; K], verify::random_input(&layer, 19, 1)].concat();
    let (short, tall) = (Tiling::new(8, 64, 128).split(2), Tiling::new(16, 32, 128).split(2));
    let results = [short.split(1), short, short.cluster([1, 1, 2]), tall.cluster([2, 2, 2])].map(|tiling| {
        let options = LinearOptions::default().tiling(tiling).batch_invariant(true);
        bits(&forward(&Linear::with_options(&device("h100"), &layer, options).unwrap(), &x).unwrap())
    });
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn a_row_does_not_depend_on_its_batch() {
    assert!(Schedule::invariant_split(N as u32, K as u32) > 1);
    for (gpu, text) in [("a100", "W4A16"), ("h100", "w=int4:channel,a=bf16"), ("h100", "FP8_BLOCK")] {
        let layer = layer(text);
        let linear =
            Linear::with_options(&device(gpu), &layer, LinearOptions::default().batch_invariant(true)).unwrap();
        let row = verify::random_input(&layer, 1, 0);
        let results: Vec<_> =
            [1, 4, 16, 64, 257].into_iter().flat_map(|m| among_others(&linear, &layer, &row, m)).collect();
        assert!(results.iter().all(|result| *result == results[0]), "{gpu} {text}");
    }
}

#[test]
fn a_row_does_not_depend_on_the_tiling() {
    let slices = Schedule::invariant_split(N as u32, K as u32);
    let tilings = [
        Tiling::new(8, 64, 128).split(slices),
        Tiling::new(16, 128, 256).stages(2),
        Tiling::new(32, 64, 64).warps(8).split(slices),
        Tiling::new(64, 64, 128),
    ];
    for (gpu, text) in [("a100", "w=int4:g128:f32,a=f16"), ("h100", "W4A8"), ("rtx5090", "NVFP4")] {
        let (layer, mut results) = (layer(text), Vec::new());
        for tiling in tilings {
            let options = LinearOptions::default().tiling(tiling).batch_invariant(true);
            let linear = Linear::with_options(&device(gpu), &layer, options).unwrap();
            results.extend(among_others(&linear, &layer, &verify::random_input(&layer, 1, 0), 20));
        }
        assert!(results.iter().all(|result| *result == results[0]), "{gpu} {text}");
    }
}

#[test]
fn what_cannot_be_invariant_is_refused() {
    let (device, invariant) = (device("a100"), LinearOptions::default().batch_invariant(true));
    assert_refused(Linear::with_options(&device, &layer("w=int8:channel,a=int8:tensor"), invariant), "the whole batch");
    for (tiling, words) in
        [(Tiling::default().split(3), "split here is 1 or 2"), (Tiling::default().persistent(4), "according to M")]
    {
        assert_refused(
            Linear::with_options(&device, &layer("W4A16"), invariant.tiling(tiling)).unwrap().prepare(1..=1),
            words,
        );
    }
}
