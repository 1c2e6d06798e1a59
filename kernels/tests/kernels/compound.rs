//! Weights with offsets or two levels of scale, through the shipped layers.

use bittile_formats::{BlockFormat, DType, HostTensor, Layer, QuantizedMatrix, Rank, Scheme, Split};
use bittile_kernels::{CheckpointLayout, CheckpointTensors, Linear, LinearOptions, LinearPlan, RowRange};
use bittile_runtime::{Device, Stream, Tensor};

use crate::common::*;

/// GGUF's types, with the bytes that each takes for 256 weights.
const GGUF: [(&str, usize); 12] = [
    ("Q4_0", 144),
    ("Q4_1", 160),
    ("Q5_0", 176),
    ("Q5_1", 192),
    ("Q8_0", 272),
    ("Q2_K", 84),
    ("Q3_K", 110),
    ("Q4_K", 144),
    ("Q5_K", 176),
    ("Q6_K", 210),
    ("IQ4_NL", 144),
    ("IQ4_XS", 136),
];

const OTHERS: [&str; 7] = [
    "w=int4:g64:offset,a=bf16",
    "w=int8:g32:offset,a=bf16",
    "w=int3:g128:offset:f32,a=bf16",
    "w=int6:g48:offset:bf16,a=f16",
    "w=int4:g32:offset:i5x64:f16,a=bf16",
    "Q4_K,a=int8:token,out=f16",
    "Q6_K,a=e4m3:g128,out=bf16",
];

#[test]
fn every_kind_gives_the_references_result() {
    let in_both_types = GGUF.iter().flat_map(|(name, _)| [name.to_string(), format!("{name},a=bf16")]);
    let schemes = in_both_types.chain(OTHERS.map(String::from)).map(|text| scheme(&text));
    let cases = (0..).zip(schemes).flat_map(|(seed, scheme)| {
        (0..effort(1, 12)).filter_map(move |round| {
            let gpu = GPUS[(seed / 2 + seed + round) % GPUS.len()];
            let scheme = if gpu == "t4" { with_types(scheme, DType::F16, DType::F16) } else { scheme };
            let (m, k) = ([5, 40][(seed / 2 + round / 6) % 2], [512, 328, 768][seed % 3]);
            fault(gpu, &random_layer(scheme, [72, k], seed as u64), LinearOptions::default(), m)
        })
    });
    assert_no_faults(cases);
}

#[test]
fn the_device_holds_at_most_a_tenth_more_than_the_file() {
    for (name, bytes) in GGUF {
        let linear = Linear::new(&device("a100"), &random_layer(scheme(name), [64, 256], 0)).unwrap();
        assert!(10 * linear.weights().bytes() <= 11 * 64 * bytes, "{name}: {}", linear.weights().bytes());
    }
}

#[test]
fn shards_that_start_anywhere_run_reload_and_read_back() {
    let device = device("h100");
    let stream = Stream::new(&device).unwrap();
    for (name, count) in [("Q4_K", 4), ("Q6_K", 5), ("Q5_1", 7)] {
        let shard =
            |seed| random_layer(scheme(name), [40, 768], seed).shard(Split::K, Rank { index: 1, count }).unwrap();
        let (linear, new) = (Linear::new(&device, &shard(1)).unwrap(), shard(2));
        linear.reload(&stream, &new).unwrap();
        let held = linear.read_back(&stream).unwrap();
        assert_eq!(held.weights.dequantize().unwrap(), new.weights.dequantize().unwrap(), "{name}");
        assert!(bittile_tools::verify::live(&linear, &new, 3, 0).unwrap().passed(), "{name}");
    }
}

/// Blocks of random bytes, whose f16 values are small, finite and of either sign.
fn random_blocks(scheme: Scheme, [n, k]: [usize; 2], seed: u64) -> HostTensor {
    let (format, mut rng) = (BlockFormat::of_gguf(scheme.weights).unwrap(), fastrand::Rng::with_seed(seed));
    let size = format.codes.block_bytes as usize;
    let mut bytes = vec![0; n * k / format.codes.count as usize * size];
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(size) {
        for float in [Some(format.scale), format.offset].into_iter().flatten() {
            let last = &mut block[float.at as usize + scheme.weights.scale_type.bytes_for(1) - 1];
            *last = if scheme.weights.scale_type == DType::E8m0 { 120 + *last % 4 } else { *last & 0x8F };
        }
    }
    HostTensor::new(DType::U8, &[n, bytes.len() / n], bytes).unwrap()
}

/// Reloads a layer that held `old` from `tensors`, and compares its arrays with what the host packs of `new`.
#[track_caller]
fn assert_repacks(gpu: &str, old: &Layer, new: &Layer, tensors: impl Fn(&Device) -> CheckpointTensors) {
    let device = device(gpu);
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, old).unwrap());
    linear.reload(&stream, new).unwrap();
    let expected = linear.weights().read_arrays(&stream, 0).unwrap();
    linear.weights().buffers().iter().flatten().for_each(|buffer| buffer.poison(&stream).unwrap());
    linear.reload_from_device(&stream, &tensors(&device)).unwrap();
    assert!(linear.weights().read_arrays(&stream, 0).unwrap() == expected, "{}", new.scheme);
}

#[test]
fn blocks_on_the_device_give_the_host_packer_s_bytes() {
    // Blackwell packs e2m1 in its own way.
    let cases = GGUF.iter().map(|(name, _)| ("a100", *name)).chain([("a100", "MXFP4A16"), ("b200", "MXFP4A16")]);
    for (seed, (gpu, scheme)) in (0..).zip(cases.map(|(gpu, name)| (gpu, scheme(name)))) {
        let k = if scheme.weights.multipliers.is_some() { 512 } else { 96 };
        let blocks = random_blocks(scheme, [19, k], seed);
        let new = Layer::new(scheme, QuantizedMatrix::from_gguf(scheme.weights, &blocks).unwrap()).unwrap();
        // A layer that was cut inside a span or a group stores their scales more often.
        let first = [0, 16, 128][seed as usize % 3];
        let old = random_layer(scheme, [19, 2 * k + 256], seed).slice_cols(first..first + k).unwrap();
        assert_repacks(gpu, &old, &new, |device| CheckpointTensors::gguf(upload(device, &blocks)));
    }
}

#[test]
fn offsets_on_the_device_give_the_host_packer_s_bytes() {
    let [old, new] = [1, 2].map(|seed| random_layer(scheme("w=int3:g64:offset,a=bf16"), [19, 192], seed));
    assert_repacks("a100", &old, &new, |device| {
        let floats = |values: Vec<f32>| Tensor::from_f32(device, DType::Bf16, [19, 3], &values).unwrap();
        let (codes, scales) =
            (upload(device, &new.weights.packed_codes().unwrap()), new.weights.scales(0..19).unwrap());
        let mut tensors = CheckpointTensors::new(CheckpointLayout::CompressedTensors, codes, floats(scales));
        tensors.offsets = new.weights.offsets(0..19).unwrap().map(floats);
        tensors
    });
}

#[test]
fn refused_blocks_leave_the_old_weights() {
    let (device, layer) = (device("a100"), random_layer(scheme("Q4_K"), [16, 256], 0));
    let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
    let reload =
        |blocks: &HostTensor| linear.reload_from_device(&stream, &CheckpointTensors::gguf(upload(&device, blocks)));
    assert_refused(reload(&random_blocks(scheme("Q5_K"), [16, 256], 0)), "must be 16 x 144");
    for (at, high_byte) in [(1, 0x7E), (3, 0x70)] {
        let mut bytes = random_blocks(layer.scheme, [16, 256], 0).bytes().to_vec();
        bytes[15 * 144 + at] = high_byte;
        assert_refused(reload(&HostTensor::new(DType::U8, &[16, 144], bytes).unwrap()), "1 of the new blocks");
    }
    assert_eq!(linear.read_back(&stream).unwrap().weights.dequantize().unwrap(), layer.weights.dequantize().unwrap());
}

/// A real layer's default tiling, which decodes into tensor memory, runs on a small one.
#[test]
fn many_rows_take_tcgen05() {
    let names = GGUF.iter().map(|(name, _)| *name).chain(["MXFP4A16"]);
    let cases = (0..).zip(names).filter_map(|(seed, name)| {
        let scheme = scheme(&format!("{name},a={}", ["f16", "bf16"][seed as usize % 3 / 2]));
        let plan = LinearPlan::for_shape(device("b200").info(), scheme, [4096; 2], Default::default()).unwrap();
        let (tiling, traced) = plan.untuned(RowRange::of(300)).unwrap();
        let schedule = traced.schedule().unwrap();
        assert!(schedule.summary().instructions.iter().any(|own| own.contains("tcgen05")), "{name} {tiling}");
        fault("b200", &random_layer(scheme, [136, 512], seed), LinearOptions::default().tiling(tiling), 300)
    });
    assert_no_faults(cases);
}
