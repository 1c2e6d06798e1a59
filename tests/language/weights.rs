//! Weights on a device: packing, stacks, reloads and reading back.

use bittile::prelude::*;

use crate::common::*;

const SCHEME: &str = "w=int5:g32:zp,a=f16";

fn values(gpu: &Gpu, w: &DeviceWeights, expert: usize) -> Vec<f32> {
    w.read_back(&gpu.stream, expert, &[]).unwrap().dequantize().unwrap()
}

#[test]
fn a_stack_reloads_in_place_whole_or_by_expert() {
    let gpu = Gpu::open("sim:a100");
    let [a, b, c, d] = [1, 2, 3, 4].map(|seed| random_weights(SCHEME, 40, 200, seed));
    let w = DeviceWeights::stack(&gpu.device, &[a.clone(), b.clone(), c.clone()], DType::F16).unwrap();
    assert_eq!((w.spec().experts, gpu.device.memory_in_use()), (3, w.bytes()));
    let expect = |matrices: [&QuantizedMatrix; 3]| {
        (0..3).for_each(|expert| assert_eq!(values(&gpu, &w, expert), matrices[expert].dequantize().unwrap()));
    };
    expect([&a, &b, &c]);
    w.reload_expert(&gpu.stream, 1, &d).unwrap();
    expect([&a, &d, &c]);
    w.reload(&gpu.stream, &[c.clone(), a.clone(), b.clone()]).unwrap();
    expect([&c, &a, &b]);
    assert_eq!(gpu.device.memory_in_use(), w.bytes());
}

#[test]
fn a_kernel_reads_the_expert_that_it_names() {
    let experts = [1, 2, 3].map(|seed| random_weights(SCHEME, 40, 200, seed));
    on_each_gpu(|gpu| {
        let w = DeviceWeights::stack(&gpu.device, &experts, DType::F16).unwrap();
        let x = gpu.tensor(DType::F16, [8, 200], |row, col| f32::from(col == row * 28)).into();
        let mut out = gpu.poisoned(DType::F32, [8, 40]);
        let kernel = product::prepare(&gpu.device, &x, &w, &out, 0).unwrap();
        for (index, expert) in [(0, 0), (1, 1), (2, 2), (-1, 0), (3, 2)] {
            kernel.launch(&gpu.stream, &x, &w, &mut out, index).unwrap();
            let weights = experts[expert].dequantize().unwrap();
            gpu.expect_within(&out, 2e-4, |row, col| weights[col * 200 + row * 28]);
        }
    });
}

#[test]
fn the_last_expert_of_a_stack_past_two_to_the_32_bytes_is_right() {
    let (last, matrix) = ((1 << 18) - 1, random_weights(SCHEME, 64, 512, 1));
    on_each_gpu(|gpu| {
        let mut spec = DeviceWeights::spec_of(std::slice::from_ref(&matrix), DType::F16).unwrap();
        spec.experts = last + 1;
        // The simulator backs only the pages that are touched.
        let w = DeviceWeights::allocate(&gpu.device, spec).unwrap();
        assert!(w.buffers()[0].as_ref().unwrap().len() > 1 << 32);
        w.reload_expert(&gpu.stream, last as usize, &matrix).unwrap();
        let x = gpu.tensor(DType::F16, [8, 512], |row, col| f32::from(col == row * 73)).into();
        let (mut out, weights) = (gpu.poisoned(DType::F32, [8, 64]), matrix.dequantize().unwrap());
        let kernel = product::prepare(&gpu.device, &x, &w, &out, 0).unwrap();
        kernel.launch(&gpu.stream, &x, &w, &mut out, last as i32).unwrap();
        gpu.expect_within(&out, 2e-4, |row, col| weights[col * 512 + row * 73]);
    });
}

#[test]
fn a_refused_reload_leaves_the_old_weights() {
    let gpu = Gpu::open("sim:h100");
    let scheme = "w=e4m3:channel,a=f16";
    let [old, new] = [1, 2].map(|seed| random_weights(scheme, 32, 64, seed));
    let w = DeviceWeights::stack(&gpu.device, &[old.clone(), old.clone()], DType::F16).unwrap();
    let with_nan = QuantizedMatrix::builder(old.scheme(), 32, 64)
        .codes(vec![0x7F; 32 * 64])
        .scales(vec![1.0; 32])
        .build()
        .unwrap();
    refused(w.reload(&gpu.stream, &[new.clone(), with_nan]), &["NaN"]);
    refused(w.reload(&gpu.stream, std::slice::from_ref(&new)), &["2 matrices, not 1"]);
    refused(w.reload_expert(&gpu.stream, 2, &new), &["no expert 2"]);
    refused(w.reload_expert(&gpu.stream, 0, &random_weights(scheme, 32, 128, 1)), &["32 x 128", "32 x 64"]);
    refused(w.reload_expert(&gpu.stream, 0, &random_weights(SCHEME, 32, 64, 1)), &["cannot be packed"]);
    (0..2).for_each(|expert| assert_eq!(values(&gpu, &w, expert), old.dequantize().unwrap()));
}

#[test]
fn scales_are_repeated_where_that_is_enough_and_act_order_is_refused() {
    let gpu = Gpu::open("sim:a100");
    let shard = random_weights("W4A16", 16, 384, 1).slice_cols(192..384).unwrap();
    assert_eq!(
        values(&gpu, &DeviceWeights::new(&gpu.device, &shard, DType::F16).unwrap(), 0),
        shard.dequantize().unwrap()
    );

    let builder = QuantizedMatrix::builder(shard.scheme(), 1, 256).codes(vec![0; 256]).scales(vec![1.0, 2.0]);
    let shuffled = builder.group_index((0..256).map(|col| col % 2).collect()).build().unwrap();
    refused(DeviceWeights::new(&gpu.device, &shuffled, DType::F16), &["column map", "act-order", "`Linear`"]);
    refused(DeviceWeights::stack(&gpu.device, &[], DType::F16), &["at least one"]);
}
