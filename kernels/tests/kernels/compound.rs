//! Weights with offsets or two levels of scale, through the shipped layers.

use bittile_formats::{DType, Rank, Split};
use bittile_kernels::{Linear, LinearOptions};
use bittile_runtime::Stream;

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
