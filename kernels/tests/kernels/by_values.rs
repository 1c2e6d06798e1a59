//! Weights whose scales allow a faster form take it, with no value changed, and no later weights are misread.

use bittile::tune::Search;
use bittile::{Buffer, Bundle, Cache, Device, RowRange, Stream, Tensor, Tiling};
use bittile_formats::{DType, HostTensor, Layer, QuantizedMatrix};
use bittile_kernels::moe::ExpertId;
use bittile_kernels::{CheckpointLayout, CheckpointTensors, Linear, LinearOptions, LinearTuning, Moe, MoeOptions};
use bittile_tools::verify::{self, moe};

use crate::common::*;

const UE8M0_BLOCK: &str = "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0,out=bf16";
const SHAPE: [usize; 2] = [72, 352];

/// MXFP4 whose rows have scales that span `2^span`, each from another start, and a group of zeros far from those.
fn mxfp4([n, k]: [usize; 2], span: i32, seed: u64) -> Layer {
    let (scheme, mut rng) = (with_f32_output(scheme("MXFP4XFP8")), fastrand::Rng::with_seed(seed));
    let code = |at: usize| if at % k / 32 == 2 { 8 * rng.u8(..2) } else { rng.u8(..16) };
    let codes = (0..n * k).map(code).collect();
    let exponent = |at: usize| {
        let (row, group) = ((at / (k / 32)) as i32, at % (k / 32));
        let low = [-13, -127, -70, 40, -10][row as usize % 5] + row / 5;
        [low, low + span, 127 - 254 * (row % 2)].get(group).copied().unwrap_or_else(|| low + rng.i32(0..=span))
    };
    let scales = (0..n * k / 32).map(exponent).map(|exponent| DType::E8m0.decode((127 + exponent) as u32)).collect();
    Layer::new(scheme, QuantizedMatrix::builder(scheme.weights, n, k).codes(codes).scales(scales).build().unwrap())
        .unwrap()
}

fn powers_of_two(seed: u64) -> Layer {
    let (scheme, [n, k]) = (scheme(UE8M0_BLOCK), SHAPE);
    Layer::new(scheme, QuantizedMatrix::random_with_powers_of_two(scheme.weights, n, k, seed).unwrap()).unwrap()
}

/// A GPU, two layers that have the faster form there, and one that has not.
fn cases() -> [(&'static str, [Layer; 3]); 2] {
    [
        ("h100", [mxfp4(SHAPE, 3, 1), mxfp4(SHAPE, 26, 2), mxfp4(SHAPE, 27, 3)]),
        ("rtx5090", [powers_of_two(1), powers_of_two(2), random_layer(scheme(UE8M0_BLOCK), SHAPE, 3)]),
    ]
}

fn has_faster_form(linear: &Linear) -> bool {
    let layout = linear.plan().weights().layout;
    layout.folded || layout.groups.unwrap().dtype != linear.plan().arithmetic().scheme.weights.scale_type
}

fn on_device(device: &Device, layer: &Layer) -> CheckpointTensors {
    let (weights, [n, k]) = (&layer.weights, SHAPE);
    let codes = weights.codes(0..n).unwrap();
    let (bytes, scale_rows): (Vec<u8>, _) = match weights.scheme().code.bits() {
        4 => (codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(), n),
        _ => (codes, 1),
    };
    let scales = weights.scales(0..scale_rows).unwrap();
    let scales = HostTensor::from_f32(weights.scheme().scale_type, &[scale_rows, scales.len() / scale_rows], &scales);
    let codes = Tensor::from_bytes(device, DType::U8, [n, k * weights.scheme().code.bits() as usize / 8], &bytes);
    CheckpointTensors::new(CheckpointLayout::CompressedTensors, codes.unwrap(), upload(device, &scales.unwrap()))
}

/// An input of unit vectors gives the weights themselves.
#[test]
fn folding_changes_no_weight() {
    let [n, k] = [72, 160];
    let units: Vec<f32> = (0..k * k).map(|at| if at / k == at % k { 448.0 } else { 0.0 }).collect();
    for (gpu, span, tiling) in [
        ("h100", 26, Tiling::new(160, 64, 128)),
        ("h100", 27, Tiling::new(160, 64, 128)),
        ("rtx4090", 26, Tiling::new(32, 64, 256)),
    ] {
        let (device, layer) = (device(gpu), mxfp4([n, k], span, 1));
        let linear = Linear::with_options(&device, &layer, LinearOptions::default().tiling(tiling)).unwrap();
        assert_eq!(has_faster_form(&linear), span <= 26);
        let (weights, out) = (layer.weights.dequantize().unwrap(), forward(&linear, &units).unwrap());
        let wrong = (0..n * k).find(|at| out[at % k * n + at / k] != 448.0 * weights[*at]);
        assert_eq!(wrong, None, "{gpu}, 2^{span}");
        let read = linear.read_back(&Stream::new(&device).unwrap()).unwrap();
        assert!(read.scheme == layer.scheme && read.weights.dequantize().unwrap() == weights);
    }
}

#[test]
fn folded_sums_are_promoted_once_in_128_columns() {
    let linear = Linear::new(&device("h100"), &mxfp4([16, 1024], 3, 1)).unwrap();
    let schedule = linear.plan().untuned(RowRange::of(4096)).unwrap().1.schedule().unwrap().schedule_ir();
    assert!(schedule.contains(" run 128 "), "{schedule}");
}

#[test]
fn a_graph_follows_reloads_that_keep_the_form_and_others_are_refused() {
    for (gpu, [first, second, other]) in cases() {
        let device = device(gpu);
        let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &first).unwrap());
        let values = verify::random_input(&first, 3, 1);
        let x = Tensor::from_f32(&device, first.scheme.dtype, [3, SHAPE[1]], &values).unwrap();
        let mut out = Tensor::new(&device, first.scheme.out, [3, SHAPE[0]]).unwrap();
        linear.prepare_for(&x, &out).unwrap();
        let workspace = Buffer::new(&device, linear.workspace_bytes(3)).unwrap();
        let graph = stream.capture(|| linear.forward(&stream, &x, &mut out, &workspace)).unwrap();
        let arrays = |linear: &Linear| linear.weights().read_arrays(&stream, 0).unwrap();
        let assert_holds = |layer: &Layer| {
            graph.replay().unwrap();
            let fresh = Linear::new(&device, layer).unwrap();
            assert!(has_faster_form(&fresh) && arrays(&linear) == arrays(&fresh), "{gpu}");
            assert_eq!(bits(&out.to_f32(&stream).unwrap()), bits(&forward(&fresh, &values).unwrap()), "{gpu}");
            assert_matches_reference(layer, &values, &out.to_f32(&stream).unwrap());
        };

        linear.reload(&stream, &second).unwrap();
        assert_holds(&second);
        assert_refused(linear.reload(&stream, &other), "load it anew");
        assert_refused(linear.reload_from_device(&stream, &on_device(&device, &other)), "load it anew");
        assert_holds(&second);
        for layer in [&first, &second] {
            linear.reload_from_device(&stream, &on_device(&device, layer)).unwrap();
            assert_holds(layer);
        }

        let general = Linear::new(&device, &other).unwrap();
        assert!(!has_faster_form(&general));
        general.reload(&stream, &first).unwrap();
        assert_matches_reference(&first, &values, &forward(&general, &values).unwrap());
    }
}

#[test]
fn a_bundle_serves_weights_of_either_kind() {
    for (gpu, [first, _, other]) in cases() {
        let (maker, mut bundle) = (device(gpu), Bundle::new());
        let jobs = LinearTuning::new(maker.info(), &first, LinearOptions::default(), [RowRange::of(3)]).unwrap();
        bundle.add(&maker.cache(), maker.info(), &[&jobs[0] as &dyn Search]).unwrap();
        let user = Device::open(&format!("sim:{gpu}")).unwrap();
        user.set_cache(Cache::in_memory());
        user.cache().add_bundle(bundle);
        user.cache().forbid_compiling();
        for (layer, is_faster) in [(first, true), (other, false)] {
            let (linear, x) = (Linear::new(&user, &layer).unwrap(), verify::random_input(&layer, 3, 1));
            assert_eq!(has_faster_form(&linear), is_faster, "{gpu}");
            assert_matches_reference(&layer, &x, &forward(&linear, &x).unwrap());
        }
    }
}

/// K ends inside a tile, so a copy runs on into the next expert.
#[test]
fn one_expert_decides_for_its_own_stack() {
    let (device, mut block) = (device("h100"), moe::random_block(scheme("MXFP4XFP8"), [3, 160, 96], 2, 0).unwrap());
    let up = &mut block.experts[1].up;
    let mut scales = up.weights.scales(0..96).unwrap();
    scales[7] = 2f32.powi(-60);
    let codes = up.weights.codes(0..96).unwrap();
    up.weights = QuantizedMatrix::builder(up.scheme.weights, 96, 160).codes(codes).scales(scales).build().unwrap();
    let accuracy = moe::verify(&device, &block, MoeOptions::default(), Default::default(), 9, 0).unwrap();
    assert!(accuracy.passed(), "{accuracy:?}");

    let (stream, live) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
    let mut swapped = block.experts[1].clone();
    live.reload_expert(&stream, ExpertId::Routed(0), &swapped).unwrap();
    std::mem::swap(&mut swapped.gate, &mut swapped.up);
    assert_refused(live.reload_expert(&stream, ExpertId::Routed(0), &swapped), "the scales of row 1 differ by 2^5");
}

#[test]
fn blocks_on_the_device_are_not_read_as_rows_of_codes() {
    let (device, [n, k]) = (device("h100"), SHAPE);
    let linear = Linear::new(&device, &mxfp4(SHAPE, 3, 1)).unwrap();
    let blocks = CheckpointTensors::gguf(Tensor::zeros(&device, DType::U8, [n, k / 32 * 17]).unwrap());
    assert_refused(linear.reload_from_device(&Stream::new(&device).unwrap(), &blocks), "reload them from there");
}

#[test]
fn dummy_weights_leave_room_for_any_scales() {
    let (device, scheme, [n, k]) = (device("rtx5090"), scheme(UE8M0_BLOCK), SHAPE);
    let ones = QuantizedMatrix::builder(scheme.weights, n, k).codes(vec![0; n * k]).scales(vec![1.0; 3]);
    let linear = Linear::new(&device, &Layer::new(scheme, ones.build().unwrap()).unwrap()).unwrap();
    let real = random_layer(scheme, SHAPE, 3);
    linear.reload(&Stream::new(&device).unwrap(), &real).unwrap();
    assert!(verify::live(&linear, &real, 3, 0).unwrap().passed());
}
