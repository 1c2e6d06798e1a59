//! What a launch checks, and what it never does.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bittile::formats::ScaleLayout;
use bittile::prelude::*;
use bittile_test_driver::{TestDriver, calls};

use crate::common::*;

#[test]
fn arguments_unlike_the_prepared_ones_are_refused_by_name() {
    let (gpu, other) = (Gpu::open("sim:a100"), Gpu::open("sim:a100"));
    let half = |gpu: &Gpu, shape| gpu.tensor(DType::F16, shape, small(1));
    let (x, mut out) = (half(&gpu, [4, 64]), gpu.tensor(DType::F16, [4, 64], |_, _| 77.0));
    let kernel = affine::prepare(&gpu.device, &x, None, &out, 1.0).unwrap();
    let mut launch = |x: &Tensor, bias: Option<&Tensor>| kernel.launch(&gpu.stream, x, bias, &mut out, 1.0);
    refused(launch(&gpu.tensor(DType::Bf16, [4, 64], small(1)), None), &["`affine`", "`x` holds bf16", "f16"]);
    refused(launch(&half(&gpu, [4, 72]), None), &["`x` has 72 columns", "64"]);
    refused(launch(&half(&gpu, [4, 72]).slice_cols(1..65).unwrap(), None), &["`x` starts at", "multiples of 16"]);
    refused(launch(&half(&gpu, [4, 68]).slice_cols(..64).unwrap(), None), &["`x`", "stride of 136"]);
    refused(launch(&half(&other, [4, 64]), None), &["`x` is on another device"]);
    refused(launch(&x, Some(&x)), &["`bias` is given"]);
    for (shape, stride) in [([(1 << 30) + 1, 64], 64), ([2, 64], 1 << 30)] {
        // SAFETY: the launch is refused before anything reads the memory.
        let huge = unsafe { Tensor::adopt(&gpu.device, 1 << 50, DType::F16, shape, stride) }.unwrap();
        refused(launch(&huge, None), &["`x` has", "limit", "1073741824"]);
    }
    refused(kernel.launch(&other.stream, &x, None, &mut out, 1.0), &["another device"]);
    gpu.expect(&out, |_, _| 77.0);
}

#[test]
fn rows_and_strides_may_change_between_launches() {
    let gpu = Gpu::open("sim:h100");
    let kernel = run_affine(&gpu);
    // One row has no stride to be misaligned.
    for (rows, stride) in [(0, 72), (1, 75), (33, 80)] {
        let x = gpu.tensor(DType::F32, [rows, stride], small(1)).slice_cols(..72).unwrap();
        let mut out = gpu.poisoned(DType::F32, [rows, 72]);
        kernel.launch(&gpu.stream, &x, None, &mut out, -1.0).unwrap();
        gpu.expect(&out, |row, col| -small(1)(row, col));
    }
    assert_eq!(gpu.device.cache().counts().compiled, 1);
}

#[test]
fn an_output_is_refused_exactly_when_it_overlaps_an_input() {
    let gpu = Gpu::open("sim:a100");
    let whole = gpu.tensor(DType::F32, [6, 12], small(1));
    let view = |[row, col]: [usize; 2]| whole.slice_rows(row..row + 3).unwrap().slice_cols(col..col + 4).unwrap();
    let kernel = affine::prepare(&gpu.device, &view([0, 1]), None, &view([0, 1]), 1.0).unwrap();
    let corners: Vec<[usize; 2]> = (0..4).flat_map(|row| [0, 1, 4, 5, 8].map(|col| [row, col])).collect();
    for (&a, &b) in corners.iter().flat_map(|a| corners.iter().map(move |b| (a, b))) {
        let launched = kernel.launch(&gpu.stream, &view(a), None, &mut view(b), 1.0);
        if a[0].abs_diff(b[0]) < 3 && a[1].abs_diff(b[1]) < 4 {
            refused(launched, &["`out`", "overlaps `x`"]);
        } else {
            launched.unwrap();
        }
    }
}

#[test]
fn scales_cannot_be_misread() {
    let gpu = Gpu::open("sim:a100");
    let values = QuantizedTensor::from(gpu.tensor(DType::I8, [4, 256], small(1)));
    let ones = |shape| gpu.tensor(DType::F32, shape, |_, _| 1.0);
    let with = |scales, layout| values.clone().with_group_scales(scales, InputGroups::new(64, layout, DType::F32));
    refused(with(ones([4, 3]), ScaleLayout::RowMajor), &["row-major scales", "4 x 4 of f32", "not 4 x 3"]);
    refused(with(ones([4, 4]), ScaleLayout::PackedUe8m0), &["packed scales", "1 x 4 of"]);
    refused(with(ones([4, 5]), ScaleLayout::ColumnMajor), &["column-major scales", "16 bytes"]);
    refused(values.clone().with_row_scales(ones([1, 4])), &["row scales", "4 x 1"]);
    refused(values.clone().with_zero_points(ones([4, 1])), &["zero points", "not 4 x 1 of f32"]);

    // Here the two layouts have the same shape and type.
    let [by_row, by_column] =
        [ScaleLayout::RowMajor, ScaleLayout::ColumnMajor].map(|layout| with(ones([4, 4]), layout).unwrap());
    let packed = |scheme, n| DeviceWeights::new(&gpu.device, &random_weights(scheme, n, 256, 1), DType::I8).unwrap();
    let (w, mut out) = (packed("W8A8", 64), gpu.poisoned(DType::F32, [4, 64]));
    let kernel = product::prepare(&gpu.device, &by_row, &w, &out, 0).unwrap();
    let mut launch = |x: &QuantizedTensor, w: &DeviceWeights| kernel.launch(&gpu.stream, x, w, &mut out, 0);
    refused(launch(&by_column, &w), &["`x`", "ColumnMajor", "RowMajor"]);
    refused(launch(&values, &w), &["`x`", "group scales"]);
    refused(launch(&by_row.clone().with_row_scales(ones([4, 1])).unwrap(), &w), &["`x` has row scales"]);
    refused(launch(&by_row, &packed("W8A8", 80)), &["`w`", "1 x 80 x 256", "1 x 64 x 256"]);
    refused(launch(&by_row, &packed("w=int4:channel,a=int8:token", 64)), &["`w` is packed as"]);
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as for the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as for the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_launch_allocates_nothing_and_never_waits() {
    TestDriver::new().gpu("h100").null().run(|| {
        let gpu = Gpu::open("cuda");
        let (x, mut out) = (gpu.poisoned(DType::F16, [64, 256]), gpu.poisoned(DType::F32, [64, 128]));
        let w = DeviceWeights::new(&gpu.device, &random_weights("W4A16", 128, 256, 1), DType::F16).unwrap();
        let kernel = product::prepare_with(&gpu.device, Tiling::new(64, 128, 64), &(&x).into(), &w, &out, 0).unwrap();
        let mut launch = || kernel.launch(&gpu.stream, &(&x).into(), &w, &mut out, 0).unwrap();
        launch();
        let state = || (["cuMemAlloc_v2", "cuStreamSynchronize", "cuModuleLoadDataEx"].map(calls), ALLOCATIONS.get());
        let before = state();
        let allocations = ALLOCATIONS.get();
        (0..10).for_each(|_| launch());
        assert_eq!(ALLOCATIONS.get(), allocations);
        assert_eq!(state().0, before.0);
    });
}

#[test]
fn a_captured_launch_keeps_its_arguments_and_sees_reloaded_weights() {
    TestDriver::new().run(|| {
        let gpu = Gpu::open("cuda");
        let [first, second] = [1, 2].map(|seed| random_weights("W4A16", 64, 128, seed));
        let w = DeviceWeights::new(&gpu.device, &first, DType::F16).unwrap();
        let mut out = gpu.poisoned(DType::F32, [3, 64]);
        let graph = {
            let x = gpu.tensor(DType::F16, [3, 128], |row, col| f32::from(row == col)).into();
            let kernel = product::prepare(&gpu.device, &x, &w, &out, 0).unwrap();
            gpu.stream.capture(|| kernel.launch(&gpu.stream, &x, &w, &mut out, 0)).unwrap()
        };
        for matrix in [second, first] {
            w.reload(&gpu.stream, std::slice::from_ref(&matrix)).unwrap();
            graph.replay().unwrap();
            let weights = matrix.dequantize().unwrap();
            gpu.expect_within(&out, 1e-3, |row, col| weights[col * 128 + row]);
        }
    });
}
