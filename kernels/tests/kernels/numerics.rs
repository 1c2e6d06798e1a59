//! Values at the ends of each type's range, and encodings that are easy to confuse.

use bittile::Tiling;
use bittile_formats::{GlobalScale, Layer, QuantizedMatrix, Scheme};
use bittile_kernels::Linear;
use bittile_tools::verify;

use crate::common::*;

fn uniform(scheme: Scheme, [n, k]: [usize; 2], value: f32, scale: f32, global: Option<GlobalScale>) -> Layer {
    let scales = vec![scale; scheme.weights.granularity.scale_shape(n, k).iter().product()];
    let builder = QuantizedMatrix::builder(scheme.weights, n, k).codes(vec![scheme.weights.code.nearest(value); n * k]);
    Layer::new(scheme, builder.scales(scales).global_scales(Vec::from_iter(global)).build().unwrap()).unwrap()
}

fn run(gpu: &str, layer: &Layer, x: &[f32]) -> Vec<f32> {
    forward(&Linear::new(&device(gpu), layer).unwrap(), x).unwrap()
}

#[test]
fn the_global_scale_is_applied_before_narrowing() {
    let global = Some(GlobalScale::Multiply(1.0 / 1024.0));
    let weight_only = uniform(scheme("w=e2m1:g16:e4m3:global,a=f16"), [32, 256], 6.0, 448.0, global);
    let quantized = uniform(scheme("w=e2m1:g16:e4m3:global,a=e2m1:g16:nvfp4,dtype=f16"), [32, 256], 6.0, 448.0, global);
    let quantized = quantized.with_input(bittile_formats::StaticInput { global: 6.0, ..Default::default() }).unwrap();
    for (gpu, layer, m) in
        [("t4", &weight_only, 1), ("h100", &weight_only, 64), ("a100", &quantized, 1), ("rtx5090", &quantized, 1)]
    {
        assert_eq!(run(gpu, layer, &vec![1.0; m * 256]), vec![672.0; m * 32], "{gpu}");
    }
}

#[test]
fn a_scaled_weight_may_exceed_f16() {
    let layer = uniform(scheme("w=int8:g32,a=f16"), [16, 64], -128.0, 1024.0, None);
    assert_eq!(run("a100", &layer, &[1.0 / 4096.0; 64]), [-2048.0; 16]);
    let layer = uniform(scheme("w=e5m2:g32:f16,a=f16"), [16, 64], 57344.0, 4.0, None);
    assert_eq!(run("a100", &layer, &[1.0 / 4096.0; 64]), [3584.0; 16]);
    let layer = uniform(scheme("w=e4m3:g32:e4m3,a=f16"), [16, 64], 448.0, 448.0, None);
    assert_eq!(run("a100", &layer, &[1.0 / 4096.0; 64]), [3136.0; 16]);
}

#[test]
fn an_f16_model_loses_no_bits_where_its_weights_need_bf16() {
    let layer = uniform(scheme("w=e5m1:g64:bf16,a=int8:tensor:static,dtype=f16,out=f32"), [16, 64], 1.5, 255.0, None);
    assert_eq!(run("a100", &layer, &[1.0; 64 * 64]), [64.0 * 1.5 * 255.0; 64 * 16]);
}

#[test]
fn the_largest_and_the_smallest_e8m0_scales_are_exact() {
    for (gpu, text) in [("a100", "MXFP4A16"), ("a100", "MXFP8A16")] {
        for exponent in [-127, -126, 120] {
            let scheme = with_f32_output(scheme(text));
            let layer = uniform(scheme, [16, 64], 2.0, (f64::from(exponent).exp2()) as f32, None);
            let x = f64::from(-exponent.clamp(-100, 100)).exp2();
            let expected = (128.0 * x * f64::from(exponent).exp2()) as f32;
            assert_eq!(run(gpu, &layer, &[x as f32; 64]), [expected; 16], "{text} 2^{exponent}");
        }
    }
}

#[test]
fn zero_activations_give_exactly_the_bias() {
    let inputs = [
        ("a100", "W8A8"),
        ("a100", "w=int8:channel,a=int8:token:zp"),
        ("a100", "w=int8:channel,a=int8:token:vllm"),
        ("a100", "w=int8:channel,a=int8:token:zp:vllm"),
        ("a100", "w=int4:g128,a=int4:g128"),
        ("h100", "FP8_DYNAMIC"),
        ("h100", "FP8_BLOCK"),
        ("rtx4090", "w=e4m3:b128x128:f32,a=e4m3:g128:deepgemm"),
        ("rtx5090", "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0"),
        ("rtx5090", "MXFP8"),
        ("rtx5090", "MXFP4"),
        ("a100", "MXFP4"),
        ("rtx5090", "NVFP4"),
        ("a100", "w=e2m1:g16:e4m3:global,a=e2m1:g16:modelopt"),
    ];
    for (gpu, text) in inputs {
        let layer = with_bias(random_layer(with_f32_output(scheme(text)), [32, 256], 1), 1);
        let mut x = verify::random_input(&layer, 4, 1);
        x[2 * 256..3 * 256 + 128].fill(0.0);
        let y = run(gpu, &layer, &x);
        assert_eq!(&y[64..96], layer.bias.as_deref().unwrap(), "{gpu} {text}");
        assert_matches_reference(&layer, &x, &y);
    }
}

#[test]
fn a_narrow_row_far_from_zero_keeps_its_huge_zero_point() {
    let layer = random_layer(scheme("w=int8:channel,a=int8:token:zp:vllm,dtype=f16,out=f32"), [32, 4096], 2);
    let x: Vec<f32> = (0..4096).map(|i| 2048.0 + 2.0 * (i % 2) as f32).collect();
    assert_matches_reference(&layer, &x, &run("a100", &layer, &x));
}

#[test]
fn a_zero_point_times_a_sum_of_weights_may_exceed_32_bits() {
    let layer = uniform(scheme("w=int8:channel,a=int8:token:zp:vllm,dtype=f16,out=f32"), [16, 512], 127.0, 1.0, None);
    let x: Vec<f32> = (0..512).map(|i| 2048.0 + 2.0 * (i % 2) as f32).collect();
    for gpu in ["a100", "h100"] {
        assert_matches_reference(&layer, &x, &run(gpu, &layer, &x));
    }
}

#[test]
fn fused_parts_keep_their_own_global_scales() {
    let scheme = scheme("w=e2m1:g16:e4m3:global,a=bf16,out=f32");
    let part = |global| uniform(scheme, [24, 64], 1.5, 2.0, Some(global));
    let parts = [part(GlobalScale::Multiply(0.5)), part(GlobalScale::Multiply(0.05)), part(GlobalScale::Divide(4.0))];
    let apart: Vec<f32> = parts.iter().flat_map(|part| run("a100", part, &[1.0; 64])).collect();
    assert_eq!([apart[0], apart[24], apart[48]], [96.0, 192.0 * 0.05, 48.0]);
    assert_eq!(run("a100", &Layer::fuse(&parts).unwrap(), &[1.0; 64]), apart);
}

#[test]
fn both_packings_of_three_bits_give_the_same_bits() {
    let outputs = ["ct-w3-asym-g32", "ct-padded-w3-asym-g32"].map(|name| {
        let layer = Case::named(name).layers().remove(0);
        bits(&run("a100", &layer, &verify::random_input(&layer, 5, 3)))
    });
    assert_eq!(outputs[0], outputs[1]);
}

#[test]
fn a_row_of_nan_stays_in_its_row() {
    for (gpu, text, m) in [("a100", "W4A16", 5), ("h100", "W4A16", 70), ("h100", "FP8_BLOCK", 5)] {
        let layer = random_layer(scheme(text), [32, 200], 4);
        let mut x = verify::random_input(&layer, m, 4);
        x[..200].fill(f32::NAN);
        let y = run(gpu, &layer, &x);
        assert!(y[..32].iter().all(|value| value.is_nan()), "{gpu} {text}");
        assert_matches_reference(&layer, &x[200..], &y[32..]);
    }
}

#[test]
fn the_zero_points_of_whole_rows_come_off_after_the_loop() {
    let mut faults = Vec::new();
    for (gpu, text, tiling, run) in [
        ("t4", "w=int8:channel,a=int8:token:zp,dtype=f16", Tiling::new(64, 64, 64).warps(4).stages(2), None),
        ("a100", "w=int8:channel,a=int8:token:zp:vllm", Tiling::new(8, 32, 256).warps(4).split(2), None),
        ("a100", "w=int4:channel,a=int4:tensor:static:zp", Tiling::new(16, 64, 128).warps(4).persistent(3), None),
        ("a100", "w=int4:g64,a=int8:token:zp", Tiling::new(16, 32, 256).warps(4), Some("64")),
        ("h100", "w=int8:channel,a=int8:tensor:static:zp", Tiling::new(32, 128, 128).warps(4), None),
        ("h100", "w=int4:g128,a=int8:token:zp", Tiling::new(32, 64, 256).warps(4), Some("128")),
    ] {
        let layer = random_layer(with_f32_output(scheme(text)), [72, 640], 3);
        let options = bittile_kernels::LinearOptions::default().tiling(tiling);
        faults.extend(fault(gpu, &layer, options, 19));
        let plan = bittile_kernels::LinearPlan::new(device(gpu).info(), &layer, options).unwrap();
        let traced = plan.gemm(tiling).trace(plan.arithmetic().target, tiling).unwrap();
        let scheduled = traced.schedule().unwrap();
        let schedule = scheduled.schedule_ir();
        let mut dot = schedule.lines().find(|line| line.starts_with("dot0:")).unwrap().split(' ');
        assert_eq!(dot.find(|word| *word == "run").and(dot.next()), run, "{gpu} {text}");
        assert!(!scheduled.to_string().contains("a_zeros"), "{gpu} {text}");
    }
    assert_no_faults(faults);
}

/// A copy runs on into the next expert, whose weights must not be added up.
#[test]
fn zero_points_meet_no_weight_past_k() {
    for (gpu, text) in [("h100", "w=int8:channel,a=int8:token:zp"), ("b200", "w=int4:g32:zp,a=int8:token:zp")] {
        let block = verify::moe::random_block(scheme(text), [3, 192, 40], 2, 0).unwrap();
        let accuracy = verify::moe::verify(&device(gpu), &block, Default::default(), Default::default(), 40, 0);
        assert!(accuracy.as_ref().is_ok_and(|accuracy| accuracy.passed()), "{gpu}: {accuracy:?}");
        assert_no_faults(fault(gpu, &random_layer(scheme(text), [72, 136], 3), Default::default(), 33));
    }
}
