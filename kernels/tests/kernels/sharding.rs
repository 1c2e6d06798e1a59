//! Shards of a layer, run apart and combined, give the whole layer's result.

use bittile_formats::{DType, HostTensor, Layer, Rank, Split, reference};
use bittile_kernels::{Linear, LinearOptions};
use bittile_tools::ranks::TensorParallel;
use bittile_tools::verify;

use crate::common::*;
use crate::shapes::act_order_layer;

fn run(layer: &Layer, ranks: usize, split: Split, x: &HostTensor) -> bittile_runtime::Result<Vec<f32>> {
    Ok(TensorParallel::new(ranks, split).run(&device("a100"), layer, LinearOptions::default(), x)?.to_f32())
}

fn input(layer: &Layer) -> HostTensor {
    HostTensor::from_f32(DType::F32, &[5, layer.weights.cols()], &verify::random_input(layer, 5, 1)).unwrap()
}

/// Each cut is a new shape and so a new kernel. `BITTILE_EXHAUSTIVE` runs all six cuts of every case; otherwise the
/// cases take them in turn.
#[test]
fn published_weight_only_layers_keep_their_outputs() {
    let cuts = [2, 3, 4].map(|ranks| [(ranks, Split::K), (ranks, Split::N)]).concat();
    let each = effort(1, cuts.len());
    let mut faults = Vec::new();
    for (index, case) in Case::all().iter().enumerate() {
        for layer in case.layers().iter().filter(|layer| layer.scheme.input.is_none()).take(each) {
            for &(ranks, split) in cuts.iter().cycle().skip(index).take(each) {
                let y = run(layer, ranks, split, &case.tensor(layer, "input"));
                match y.map(|y| reference::relative_l2(&y, &case.tensor(layer, "output").to_f32())) {
                    Ok(error) if error <= 4e-3 => {}
                    other => faults.push(format!("{} {} in {ranks} along {split}: {other:?}", case.name, layer.name)),
                }
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn a_cut_may_fall_inside_a_group_a_block_or_a_word() {
    let layers = [
        (with_bias(random_layer(scheme("W4A16"), [64, 384], 1), 1), 2, Split::K),
        (random_layer(scheme("w=int3:g128:zp,a=f16"), [64, 250], 2), 2, Split::K),
        (random_layer(scheme("w=e4m3:b128x128:f32,a=bf16"), [64, 768], 3), 4, Split::K),
        (random_layer(scheme("FP8_BLOCK"), [768, 256], 4), 4, Split::N),
        (random_layer(scheme("FP8_BLOCK"), [64, 768], 5), 4, Split::K),
        (act_order_layer("w=int4:g64:zp,a=f16", 6), 2, Split::K),
    ];
    for (layer, ranks, split) in layers {
        let x = input(&layer);
        assert_matches_reference(&layer, &x.to_f32(), &run(&layer, ranks, split, &x).unwrap());
    }
}

#[test]
fn an_engine_s_even_cut_may_fall_inside_a_block_of_both_sides() {
    let layer = random_layer(scheme("FP8_BLOCK"), [768, 768], 1);
    let parts = [layer.slice_cols(192..384).unwrap(), layer.slice_rows(192..384).unwrap()];
    for (gpu, m) in [("a100", 5), ("h100", 5), ("h100", 70)] {
        assert_no_faults(parts.iter().filter_map(|part| fault(gpu, part, LinearOptions::default(), m)));
    }
}

#[test]
fn each_rank_rounds_a_dynamic_input_by_its_own_columns() {
    for (text, ranks) in [("w=int4:g128,a=int4:token,out=f32", 2), ("FP8_BLOCK,out=f32", 3)] {
        let (layer, parallel) = (random_layer(scheme(text), [32, 256], 7), TensorParallel::new(ranks, Split::K));
        let x = input(&layer);
        let y = run(&layer, ranks, Split::K, &x).unwrap();
        assert!(reference::relative_l2(&y, &parallel.reference(&layer, &x.to_f32()).unwrap()) < 1e-5, "{text}");
        assert!(reference::relative_l2(&y, &reference::linear(&layer, &x.to_f32()).unwrap()) > 1e-3, "{text}");
    }
}

#[test]
fn fused_parts_are_cut_each_on_its_own() {
    let parts = [(1, 64), (2, 16), (3, 16)].map(|(seed, n)| random_layer(scheme("NVFP4A16"), [n, 128], seed));
    let shards = parts.each_ref().map(|part| part.shard(Split::N, Rank { index: 1, count: 2 }).unwrap());
    let x = verify::random_input(&parts[0], 1, 8);
    let y = forward(&Linear::new(&device("a100"), &Layer::fuse(&shards).unwrap()).unwrap(), &x).unwrap();
    let second_half = |part: &Layer| reference::linear(part, &x).unwrap().split_off(part.weights.rows() / 2);
    assert!(reference::relative_l2(&y, &parts.iter().flat_map(second_half).collect::<Vec<_>>()) < 4e-3);
}

#[test]
fn too_many_ranks_are_told_what_works() {
    let layer = random_layer(scheme("W4A16"), [3, 128], 9);
    assert_refused(run(&layer, 4, Split::N, &input(&layer)), "1 to 3 ranks work");
}
