//! New weights arrive at the old addresses, from the host or from the device, or not at all.

use bittile_formats::{DType, Format, HostTensor, Layer, QuantizedMatrix, StaticInput};
use bittile_kernels::{CheckpointLayout, CheckpointTensors, Linear};
use bittile_runtime::{Buffer, Device, Stream, Tensor};
use bittile_tools::verify;

use crate::common::*;
use crate::shapes::act_order_layer;

fn arrays(linear: &Linear) -> [Vec<u8>; 4] {
    linear.weights().read_arrays(&Stream::new(linear.device()).unwrap(), 0).unwrap()
}

#[test]
fn a_captured_graph_follows_each_reload_bit_for_bit() {
    let static_int8 =
        |seed| with_bias(random_layer(scheme("w=int8:channel,a=int8:tensor:static:zp"), [48, 256], seed), seed);
    let nvfp4 = |seed| random_layer(scheme("NVFP4"), [48, 256], seed);
    let act_order = |seed| with_bias(act_order_layer("w=int4:g64:zp,a=f16", seed), seed);
    for make in [&static_int8 as &dyn Fn(u64) -> Layer, &nvfp4, &act_order] {
        let (device, [a, b]) = (device("a100"), [make(1), make(2)]);
        let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &a).unwrap());
        let values = verify::random_input(&a, 3, 1);
        let x = Tensor::from_f32(&device, a.scheme.dtype, [3, 256], &values).unwrap();
        let mut out = Tensor::new(&device, a.scheme.out, [3, 48]).unwrap();
        linear.prepare_for(&x, &out).unwrap();
        let workspace = Buffer::new(&device, linear.workspace_bytes(3)).unwrap();
        let graph = stream.capture(|| linear.forward(&stream, &x, &mut out, &workspace)).unwrap();

        for layer in [&b, &a] {
            linear.reload(&stream, layer).unwrap();
            graph.replay().unwrap();
            let fresh = forward(&Linear::new(&device, layer).unwrap(), &values).unwrap();
            assert_eq!(bits(&out.to_f32(&stream).unwrap()), bits(&fresh), "{}", layer.scheme);
            assert_matches_reference(layer, &values, &fresh);
        }
    }
}

#[test]
fn a_refused_reload_leaves_the_old_layer() {
    let (device, own) = (device("a100"), scheme("w=int4:g64:zp,a=f16"));
    let layer = with_bias(random_layer(own, [48, 256], 1), 1);
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
    let (packed, biased) = (arrays(&linear), |layer| with_bias(layer, 2));
    let huge = QuantizedMatrix::builder(own.weights, 48, 256).codes(vec![1; 48 * 256]).zeros(vec![0; 48 * 4]);
    let attempts = [
        (biased(random_layer(scheme("w=int3:g64:zp,a=f16"), [48, 256], 2)), "the new one is w=int3"),
        (biased(random_layer(own, [48, 320], 2)), "the new one is 48 x 320"),
        (random_layer(own, [48, 256], 2), "has no bias"),
        (biased(act_order_layer("w=int4:g64:zp,a=f16", 2)), "act-order"),
        (biased(random_layer(own, [48, 320], 2).slice_cols(32..288).unwrap()), "cut differently"),
        (biased(Layer::new(own, huge.scales(vec![8192.0; 48 * 4]).build().unwrap()).unwrap()), "overflows f16"),
    ];
    for (new, words) in attempts {
        assert_refused(linear.reload(&stream, &new), words);
        assert!(arrays(&linear) == packed && linear.read_back(&stream).unwrap().bias == layer.bias, "{words}");
    }
}

#[test]
fn what_is_read_back_has_the_values_that_were_loaded() {
    for (index, case) in Case::all().iter().enumerate() {
        let (device, layer) = (device(GPUS[1 + index % 5]), case.layers().remove(0));
        let read = Linear::new(&device, &layer).unwrap().read_back(&Stream::new(&device).unwrap()).unwrap();
        assert!(read.weights.dequantize().unwrap() == layer.weights.dequantize().unwrap(), "{}", case.name);
        assert_eq!((&read.name, &read.bias, read.input), (&layer.name, &layer.bias, layer.input), "{}", case.name);
    }
}

/// A layer's tensors exactly as its file holds them, or `None` where it holds whole stacks.
fn stored_tensors(device: &Device, case: &Case, layer: &Layer) -> Option<CheckpointTensors> {
    let find =
        |names: &[&str]| names.iter().find_map(|name| case.checkpoint.tensor(&format!("{}.{name}", layer.name)).ok());
    let get = |names: &[&str]| find(names).map(|tensor| upload(device, &tensor));
    let layout = match case.checkpoint.format() {
        _ if case.name.contains("gptoss") => return None,
        _ if case.name.contains("padded") => CheckpointLayout::CompressedTensorsPadded,
        _ if case.name.contains("planar") => CheckpointLayout::GptqPlanar,
        Format::Gptq if case.name.contains("v2") => CheckpointLayout::GptqV2,
        Format::Gptq => CheckpointLayout::Gptq,
        Format::Awq => CheckpointLayout::Awq,
        Format::ModelOpt => CheckpointLayout::ModelOpt,
        _ => CheckpointLayout::CompressedTensors,
    };
    let codes = get(&["qweight", "weight_packed", "weight"]).unwrap();
    let mut tensors =
        CheckpointTensors::new(layout, codes, get(&["scales", "weight_scale", "weight_scale_inv"]).unwrap());
    tensors.zeros = get(&["qzeros", "weight_zero_point"]).filter(|_| layer.scheme.weights.zero_point);
    (tensors.global_scale, tensors.bias) = (get(&["weight_global_scale", "weight_scale_2"]), get(&["bias"]));
    Some(tensors)
}

#[test]
fn the_repack_kernels_give_the_host_packer_s_bytes() {
    let (mut faults, mut ran) = (Vec::new(), 0);
    for (index, case) in Case::all().iter().enumerate() {
        let layer = case.layers().remove(0);
        let device = device(if layer.scheme.input.is_some() { ["rtx5090", "a100"][index % 2] } else { "a100" });
        let Some(tensors) = stored_tensors(&device, case, &layer) else { continue };
        let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
        let (expected, mut zeroed) = (arrays(&linear), layer.clone());
        zeroed.bias.iter_mut().for_each(|bias| bias.fill(0.0));
        linear.reload(&stream, &zeroed).unwrap();
        linear.weights().buffers().iter().flatten().for_each(|buffer| buffer.poison(&stream).unwrap());

        match linear.reload_from_device(&stream, &tensors).and_then(|()| linear.read_back(&stream)) {
            Ok(_) if arrays(&linear) != expected => faults.push(format!("{}: the bytes differ", case.name)),
            Ok(read) => {
                assert!(
                    read.bias == layer.bias
                        && read.weights.dequantize().unwrap() == layer.weights.dequantize().unwrap()
                );
                ran += 1;
            }
            Err(error) => faults.push(format!("{}: {error}", case.name)),
        }
    }
    assert_no_faults(faults);
    assert!(ran >= 14, "only {ran} cases ran");
}

#[test]
fn bit_planes_of_every_width_are_read_low_plane_first() {
    for (bits, planes) in [(3, &[2, 1][..]), (6, &[4, 2]), (7, &[4, 2, 1]), (4, &[4]), (8, &[8])] {
        let (device, layer) = (device("a100"), random_layer(scheme(&format!("w=int{bits}:g32,a=f16")), [32, 64], 1));
        let (codes, mut words) = (layer.weights.codes(0..32).unwrap(), vec![0; 2 * bits * 32]);
        for (at, &code) in codes.iter().enumerate() {
            let (row, col, mut below) = (at / 64, at % 64, 0);
            for size in planes {
                let (bit, field) = (col % 32 * size, i32::from(code) >> below & ((1 << size) - 1));
                words[(col / 32 * bits + below + bit / 32) * 32 + row] |= field << (bit % 32);
                below += size;
            }
        }
        let scales = layer.weights.scales(0..32).unwrap();
        let scales: Vec<f32> = (0..64).map(|at| scales[at % 32 * 2 + at / 32]).collect();
        let tensors = CheckpointTensors::new(
            CheckpointLayout::GptqPlanar,
            upload(&device, &HostTensor::from_i32(&[2 * bits, 32], &words).unwrap()),
            Tensor::from_f32(&device, DType::F16, [2, 32], &scales).unwrap(),
        );
        let linear = Linear::new(&device, &random_layer(layer.scheme, [32, 64], 2)).unwrap();
        linear.reload_from_device(&Stream::new(&device).unwrap(), &tensors).unwrap();
        assert!(arrays(&linear) == arrays(&Linear::new(&device, &layer).unwrap()), "{bits} bits");
    }
}

#[test]
fn gptq_s_two_kinds_of_zero_point_decode_alike() {
    let (device, layer) = (device("a100"), random_layer(scheme("w=int4:g64:zp,a=f16"), [32, 64], 1));
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
    let words = |shape: [usize; 2], word: u32| {
        upload(&device, &HostTensor::from_i32(&shape, &vec![word as i32; shape[0] * shape[1]]).unwrap())
    };
    for (layout, zero) in [(CheckpointLayout::Gptq, 0x7777_7777), (CheckpointLayout::GptqV2, 0x8888_8888)] {
        let scales = Tensor::from_f32(&device, DType::F16, [1, 32], &[0.5; 32]).unwrap();
        let mut tensors = CheckpointTensors::new(layout, words([8, 32], 0x9999_9999), scales);
        tensors.zeros = Some(words([1, 4], zero));
        linear.reload(&stream, &layer).unwrap();
        linear.reload_from_device(&stream, &tensors).unwrap();
        assert_eq!(forward(&linear, &[1.0; 64]).unwrap(), [64.0 * 0.5; 32]);
    }
}

#[test]
fn bad_tensors_on_the_device_leave_the_old_layer() {
    let (device, layer) =
        (device("h100"), random_layer(scheme("w=e4m3:channel:f32,a=e4m3:tensor:static"), [20, 100], 1));
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
    let tensors = |code: u8, scale: f32, k: usize| {
        let (mut codes, mut scales) = (vec![0x38; 20 * k], [0.25; 20]);
        (codes[20 * k - 1], scales[19]) = (code, scale);
        let codes = Tensor::from_bytes(&device, DType::E4m3, [20, k], &codes).unwrap();
        let scales = Tensor::from_f32(&device, DType::F32, [20, 1], &scales).unwrap();
        CheckpointTensors::new(CheckpointLayout::CompressedTensors, codes, scales)
    };
    let changed = |change: &dyn Fn(&mut CheckpointTensors)| {
        let mut good = tensors(0x38, 0.25, 100);
        change(&mut good);
        good
    };
    let attempts = [
        (tensors(0xFF, 0.25, 100), "1 of the new codes are not finite"),
        (tensors(0x38, f32::NAN, 100), "1 of the new scales are not finite"),
        (tensors(0x38, 0.25, 96), "20 x 96 of e4m3, but must be 20 x 100"),
        (changed(&|good| good.zeros = Some(good.scales.clone())), "zero points, which the layer lacks"),
        (changed(&|good| good.layout = CheckpointLayout::Awq), "does not hold e4m3"),
        (changed(&|good| good.input = Some(StaticInput { scale: 0.0, ..Default::default() })), "must be positive"),
    ];
    let packed = arrays(&linear);
    for (tensors, words) in attempts {
        assert_refused(linear.reload_from_device(&stream, &tensors), words);
        assert!(arrays(&linear) == packed, "{words}");
    }
    linear.reload_from_device(&stream, &changed(&|good| good.input = Some(StaticInput::default()))).unwrap();
    assert_eq!(forward(&linear, &[2.0; 100]).unwrap(), [50.0; 20]);
}
