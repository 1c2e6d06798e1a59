//! Rows that lie more than 2^31 elements into their tensor. The simulator backs only the pages that are touched.

use bittile_formats::DType;
use bittile_kernels::{GroupedLinear, Grouping};
use bittile_runtime::Device;
use bittile_tools::verify::tolerance;

use super::*;

/// An input that holds `values`, and an output of `out_cols` beside it, whose last quarter of rows lies that far in.
fn far_apart(device: &Device, values: &[f32], [cols, out_cols]: [usize; 2]) -> (Tensor, Tensor) {
    let rows = values.len() / cols;
    let stride = (1usize << 31).div_ceil(rows * 3 / 4).next_multiple_of(64);
    let (wide, stream) = (Tensor::new(device, DType::F16, [rows, stride]).unwrap(), Stream::new(device).unwrap());
    let (x, out) = (wide.slice_cols(..cols).unwrap(), wide.slice_cols(cols..cols + out_cols).unwrap());
    x.upload(&stream, HostTensor::from_f32(DType::F16, &[rows, cols], values).unwrap().bytes()).unwrap();
    stream.synchronize().unwrap();
    (x, out)
}

#[test]
fn a_block_routes_gathers_and_sums_them() {
    let small = |text| block(text, [3, 128, 64], 2, 1);
    let cases = [
        ("a100", 12, small("w=int4:g32,a=f16")),
        ("h100", 70, with_plain_shared(small("w=int4:g32,a=f16"), 32, 1)),
        ("a100", 40, small("w=int8:channel,a=int8:tensor,dtype=f16")),
    ];
    for (gpu, count, block) in cases {
        let (device, values) = (device(gpu), tokens(&block, count, 2));
        let (stream, moe) = (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap());
        let (x, mut out) = far_apart(&device, &values, [128; 2]);
        moe.prepare_for(&x, None, &out).unwrap();
        moe.forward(&stream, &x, &mut out, &Buffer::new(&device, moe.workspace_bytes(count)).unwrap()).unwrap();
        let expected = reference::moe(&block, &values, &reference::route(&block.router, &values).unwrap()).unwrap();
        let error = reference::relative_l2(&out.to_f32(&stream).unwrap(), &expected);
        assert!(error <= moe::tolerance(&block), "{gpu}, M = {count}: {error}");
    }
}

/// A block's own slots cannot be spread out, but `Indexed` scatters with the same kernel.
#[test]
fn every_grouping_reads_and_writes_them() {
    let (device, [n, k], each) = (device("h100"), [64, 128], 80);
    let experts = [1, 2].map(|seed| random_layer(scheme("W4A16"), [n, k], seed));
    let (stream, grouped) = (Stream::new(&device).unwrap(), GroupedLinear::new(&device, &experts).unwrap());
    let values = random_input(&experts[0], 2 * each, 3);
    let expected = [0, 1].map(|e| reference::linear(&experts[e], &values[e * each * k..][..each * k]).unwrap());

    let integers = |rows, all: &[i32]| upload(&device, &HostTensor::from_i32(&[rows, all.len() / rows], all).unwrap());
    let ids = &integers(each, &[[0; 80], [1; 80]].concat());
    let (offsets, counts) = (&integers(1, &[0, 80, 160]), &integers(1, &[80, 80]));
    let masked = Grouping::Masked { counts, expected_rows: 2 * each };
    for grouping in [Grouping::Indexed { ids, weights: None }, Grouping::Contiguous { offsets }, masked] {
        let (x, mut out) = far_apart(&device, &values, [k, n]);
        grouped.prepare_for(&x, grouping, &out).unwrap();
        let workspace = Buffer::new(&device, grouped.workspace_bytes(2 * each)).unwrap();
        grouped.forward(&stream, &x, grouping, &mut out, &workspace).unwrap();
        let error = reference::relative_l2(&out.to_f32(&stream).unwrap(), &expected.concat());
        assert!(error <= tolerance(&experts[0].scheme), "{grouping:?}: {error}");
    }
}
