//! Where a GPU has `cvt` for e2m1, weights are packed for it.

use bittile::{RowRange, Stream, Tiling};
use bittile_formats::{Layer, QuantizedMatrix};
use bittile_kernels::{Linear, LinearOptions};

use crate::common::*;

/// An input of unit vectors gives the weights themselves. Each code meets scales from one end of their type to the other.
#[test]
fn every_code_and_scale_converts_exactly() {
    let [n, k] = [136, 96];
    let units: Vec<f32> = (0..k * k).map(|at| f32::from(at / k == at % k)).collect();
    for (text, scale_codes) in [
        ("MXFP4A16", 0..253),
        ("NVFP4A16", 0..127),
        ("w=e2m1:g16:e4m3,a=f16", 0..127),
        ("w=e2m1:g32:e8m0,a=f16", 0..253),
    ] {
        let mut scheme = with_f32_output(scheme(text));
        scheme.weights.global_scale = false;
        let (weights, groups) = (scheme.weights, k / scheme.weights.granularity.cols().unwrap() as usize);
        let codes = (0..n * k).map(|at| ((at + at / k) % 16) as u8).collect();
        let scales = scale_codes.cycle().take(n * groups).map(|code| weights.scale_type.decode(code)).collect();
        let matrix = QuantizedMatrix::builder(weights, n, k).codes(codes).scales(scales).build().unwrap();
        let (exact, layer) = (matrix.dequantize().unwrap(), Layer::new(scheme, matrix).unwrap());
        for (gpu, tiling) in [
            ("rtx5090", Tiling::new(8, 64, 128)),
            ("rtx5090", Tiling::new(48, 64, 64)),
            ("b200", Tiling::new(96, 128, 64)),
        ] {
            let device = device(gpu);
            let linear = Linear::with_options(&device, &layer, LinearOptions::default().tiling(tiling)).unwrap();
            let out = forward(&linear, &units).unwrap();
            let wrong = (0..n * k).find(|at| out[at % k * n + at / k] != exact[*at]);
            assert_eq!(wrong, None, "{text} on {gpu} with {tiling}");
            let read = linear.read_back(&Stream::new(&device).unwrap()).unwrap();
            assert!(read.weights.dequantize().unwrap() == exact, "{text} on {gpu}");
        }
    }
}

#[test]
fn only_gpus_that_have_the_instruction_get_it() {
    for (gpu, converts) in [("h100", false), ("b200", true), ("rtx5090", true)] {
        let linear = Linear::new(&device(gpu), &random_layer(scheme("NVFP4A16"), [64, 256], 0)).unwrap();
        let ptx = linear.plan().untuned(RowRange::of(1)).unwrap().1.schedule().unwrap().ptx().unwrap().text;
        assert_eq!([linear.plan().weights().layout.nibbles, ptx.contains("f16x2.e2m1x2")], [converts; 2], "{gpu}");
    }
}
