//! Tiles whose parts take turns with one set of scratch sums.

use bittile::tune::{Search, Tunable};
use bittile::{RowRange, Tiling};
use bittile_formats::{Activation, Expert, Layer, MoeBlock, QuantizedMatrix, Router};
use bittile_kernels::moe::MoeTuning;
use bittile_kernels::{Linear, LinearOptions, LinearPlan, MoeOptions};
use bittile_tools::verify::moe::{self, random_block};

use crate::common::*;

fn tile(m: i32, n: i32) -> Tiling {
    Tiling::new(m, n, 128).warps(8).stages(3)
}

#[test]
fn parts_give_the_bits_of_a_whole_tile() {
    let device = device("h100");
    let mut rng = fastrand::Rng::with_seed(1);
    for (text, tiling, parts) in [
        ("FP8_BLOCK", tile(256, 128), "1 by 2"),
        ("FP8_BLOCK", tile(128, 256), "2 by 1"),
        ("FP8_DYNAMIC", tile(200, 128), "1 by 2"),
        ("w=int4:g64,a=int8:g128,out=bf16", tile(208, 128), "1 by 2"),
    ] {
        let layer = random_layer(with_f32_output(scheme(text)), [tiling.n as usize - 48, 256], 3);
        let x: Vec<f32> = (0..(tiling.m - 3) * 256).map(|_| f32::from(rng.i8(..)) / 64.0).collect();
        let load = |tiling| Linear::with_options(&device, &layer, LinearOptions::default().tiling(tiling)).unwrap();
        let (in_parts, whole) = (load(tiling), load(tile(128, 128)));
        let traced = in_parts.plan().gemm(tiling).trace(in_parts.plan().arithmetic().target, tiling).unwrap();
        assert!(traced.schedule().unwrap().schedule_ir().contains(&format!("parts {parts}")), "{text} {tiling}");
        let out = forward(&in_parts, &x).unwrap();
        assert_matches_reference(&layer, &x, &out);
        assert!(bits(&out) == bits(&forward(&whole, &x).unwrap()), "{text} {tiling}");
    }
}

#[test]
fn gate_and_up_share_their_scratch_sums() {
    let block = random_block(scheme("FP8_BLOCK"), [2, 256, 128], 1, 0).unwrap();
    let options = MoeOptions::default().tilings(tile(128, 128), tile(128, 256));
    let accuracy = moe::verify(&device("h100"), &block, options, Default::default(), 200, 0).unwrap();
    assert!(accuracy.passed(), "{accuracy:?}");
}

#[test]
fn the_largest_tiles_are_defaults_and_neither_spill_nor_serialise() {
    let device = device("h100");
    let (gpu, target) = (device.info(), device.info().target().unwrap());
    let mut kernels = Vec::new();
    for (text, tiling) in [("FP8_BLOCK", tile(256, 128)), ("FP8_DYNAMIC", tile(128, 256).persistent(132))] {
        let plan = LinearPlan::for_shape(gpu, scheme(text), [7168, 16384], LinearOptions::default()).unwrap();
        let default = plan.candidates(RowRange::of(4096))[0];
        assert!(default.m * default.n > 128 * 192, "{text}: {default}");
        kernels.push((tiling, plan.gemm(tiling).trace(target, tiling).unwrap()));
    }
    let scheme = scheme("FP8_BLOCK");
    let layer = |n, k| Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k).unwrap()).unwrap();
    let expert = Expert::new(layer(2048, 7168), layer(2048, 7168), layer(7168, 2048)).unwrap();
    let block = MoeBlock::new(Router::external(32, 7168, 8).unwrap(), Activation::Silu, vec![expert; 32], None);
    let jobs = MoeTuning::new(gpu, &block.unwrap(), MoeOptions::default(), [RowRange::of(4096)]).unwrap();
    let gate_up = jobs.iter().find(|job| job.size().rows == 4096).unwrap();
    let tiling = gate_up.candidates()[0];
    assert!(2 * tiling.m * tiling.n > 128 * 192, "gate_up: {tiling}");
    kernels.push((tiling, gate_up.variants(tiling).remove(0).0.trace(target, tiling).unwrap()));
    assert_no_faults(kernels.into_iter().filter_map(|(tiling, traced)| {
        Some(format!("{tiling}: {}", assembly_fault(&traced.schedule().unwrap().ptx().unwrap().text)?))
    }));
}
