//! Any shape, any view and any tiling give the reference's result, and touch nothing outside the output.

use std::collections::HashSet;

use bittile_formats::{DType, Layer, QuantizedMatrix, reference};
use bittile_kernels::gemm::Schedule;
use bittile_kernels::{Linear, LinearOptions, LinearPlan, RowRange};
use bittile_runtime::{Buffer, CostModel, Error, Stream, Tensor, Tiling};
use bittile_tools::verify;

use crate::common::*;

/// A scheme, a ragged shape, and one of the tilings that the tuner may try, with K cut in some way.
fn random_case(seed: u64) -> Option<String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let gpu = GPUS[seed as usize % GPUS.len()];
    let scales = rng.choice(["tensor", "channel", "g16", "g32", "g64", "g128", "g256", "g96", "b32x64"]).unwrap();
    let zero_points = if rng.bool() { ":zp" } else { "" };
    let dtype = if gpu == "t4" || rng.bool() { "f16" } else { "bf16" };
    let out = rng.choice([dtype, "f16", "f32"]).unwrap();
    let scheme = scheme(&format!("w=int{}:{scales}{zero_points},a={dtype},out={out}", 1 + seed / 6 % 8));
    let m = rng.choice([1..9, 9..33, 33..140]).map(|range| rng.usize(range)).unwrap();
    let (n, k) = (rng.usize(40..300), if rng.bool() { 8 * rng.usize(4..130) } else { rng.usize(30..700) });
    let layer = random_layer(scheme, [n, k], seed);
    let layer = if rng.bool() { with_bias(layer, seed) } else { layer };

    let plan = LinearPlan::new(device(gpu).info(), &layer, LinearOptions::default()).unwrap();
    let mut tilings = plan.candidates(RowRange::of(m));
    rng.shuffle(&mut tilings);
    let (split, blocks, cut) = (rng.i32(2..6), rng.i32(1..12), rng.u8(..3));
    let cut = |t: Tiling| {
        [t.split(1).persistent(0), t.split(split).persistent(0), t.split(1).persistent(blocks)][cut as usize]
    };
    let fits = |t: &Tiling| plan.gemm(*t).trace(plan.arithmetic().target, *t).unwrap().schedule().is_ok();
    let tiling = tilings.into_iter().map(cut).find(fits).expect("some candidate fits");
    fault(gpu, &layer, LinearOptions::default().tiling(tiling), m).map(|fault| format!("seed {seed}: {fault}"))
}

#[test]
fn random_schemes_shapes_and_tilings() {
    assert_no_faults((0..effort(48, 480) as u64).filter_map(random_case));
}

#[test]
fn one_packed_copy_serves_every_number_of_rows() {
    let layer = with_bias(random_layer(scheme("W4A16"), [136, 256], 1), 1);
    for gpu in ["a100", "h100"] {
        let device = device(gpu);
        let linear = Linear::new(&device, &layer).unwrap();
        linear.prepare(1..=1 << 30).unwrap();
        let tilings: HashSet<Tiling> = (1..=16384).map(|m| linear.tiling(m).unwrap()).collect();
        assert!((3..=RowRange::all().count()).contains(&tilings.len()), "{gpu}: {tilings:?}");
        for m in RowRange::all().map(|range| *range.rows().start()).step_by(effort(3, 1)) {
            assert!(verify::live(&linear, &layer, m, 7).unwrap().passed(), "{gpu}, M = {m}");
        }
        // Hopper's kernels each keep 16 bytes for their empty tensor maps.
        assert!(device.memory_in_use() <= linear.weights().bytes() + 4 * 136 + 16 * tilings.len(), "{gpu}");
    }
}

#[test]
fn a_kernel_runs_all_rows_between_the_same_powers_of_two_until_they_have_their_own() {
    let (device, layer) = (device("h100"), random_layer(scheme("W4A16"), [136, 2048], 1));
    let (linear, stream) = (Linear::new(&device, &layer).unwrap(), Stream::new(&device).unwrap());
    linear.prepare(72..=72).unwrap();
    let workspace = Buffer::new(&device, linear.workspace_bytes(128)).unwrap();
    let run = |m: usize| {
        let x = Vec::from_iter((0..m * 2048).map(|index| (index % 13) as f32 / 8.0 - 0.75));
        let mut out = Tensor::new(&device, DType::F16, [m, 136])?;
        linear.forward(&stream, &Tensor::from_f32(&device, DType::F16, [m, 2048], &x)?, &mut out, &workspace)?;
        out.to_f32(&stream).map(|actual| assert_matches_reference(&layer, &x, &actual))
    };
    run(128).unwrap();
    assert_eq!(linear.tiling(128), linear.tiling(72));
    for m in [64, 129] {
        assert!(matches!(run(m), Err(Error::NotPrepared { .. })), "{m}");
    }
    linear.prepare(128..=128).unwrap();
    assert_eq!(linear.tiling(128), Some(linear.plan().untuned(RowRange::of(128)).unwrap().0));
    run(128).unwrap();
}

#[test]
fn defaults_share_the_products_evenly_at_middle_numbers_of_rows() {
    let device = device("h100");
    // Layers of Qwen2.5-7B and Gemma-2-9B, which the sweep of `make instructions` does not have.
    for shape in [[4608, 3584], [3584, 18944], [28672, 3584]] {
        let plan = LinearPlan::for_shape(device.info(), scheme("W4A16"), shape, LinearOptions::default()).unwrap();
        let model = CostModel::new(device.info(), plan.arithmetic().target);
        for m in [40, 72, 136, 200, 264, 392] {
            let tiling = plan.candidates(RowRange::of(m))[0];
            assert!(model.unevenness(&plan.workload_at(m), tiling) <= 1.3, "{m} x {shape:?}: {tiling}");
        }
    }
}

#[test]
fn stream_k_covers_every_step_once_whatever_the_grid() {
    let layer = with_bias(random_layer(scheme("W4A16"), [1100, 1160], 2), 2);
    let options = |blocks| LinearOptions::default().tiling(Tiling::new(64, 64, 64).persistent(blocks));
    // Fewer blocks than tiles, a whole number of waves, and more blocks than there are shares.
    let cases = [("a100", 5, 70), ("a100", 18, 33), ("a100", 200, 20), ("h100", 7, 70)];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, blocks, m)| fault(gpu, &layer, options(blocks), m)));
}

#[test]
fn a_persistent_grid_of_whole_tiles_covers_each_once_and_needs_no_scratch() {
    let layer = with_bias(random_layer(scheme("W4A16"), [300, 392], 2), 2);
    let tiling = |blocks| Tiling::new(64, 64, 64).persistent(blocks).stream_k(false);
    assert_eq!(bittile_kernels::gemm::Schedule::scratch(70, 300, tiling(4)), None);
    let cases = [("a100", 4, 70, false), ("a100", 200, 20, true), ("h100", 3, 70, false), ("h100", 5, 130, true)];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, blocks, m, invariant)| {
        fault(gpu, &layer, LinearOptions::default().tiling(tiling(blocks)).batch_invariant(invariant), m)
    }));
}

#[test]
fn more_slices_than_steps_leave_some_blocks_idle() {
    let layer = random_layer(scheme("W4A16"), [64, 256], 3);
    let options = |m| LinearOptions::default().tiling(Tiling::new(m, 64, 128).split(5));
    assert_no_faults([("a100", 8), ("h100", 64)].into_iter().filter_map(|(gpu, m)| fault(gpu, &layer, options(m), 7)));
}

#[test]
fn the_smallest_layers_run() {
    for [n, k] in [[1, 1], [1, 70], [3, 2], [1, 4096], [4096, 1]] {
        let layer = random_layer(scheme("w=int8:channel,a=f16,out=f32"), [n, k], 4);
        assert_no_faults(fault("a100", &layer, LinearOptions::default(), 3));
    }
}

#[test]
fn widths_off_the_tile_grid_write_nothing_past_the_output() {
    let (device, k) = (device("a100"), 192);
    let stream = Stream::new(&device).unwrap();
    for (n, m) in [(32, 1), (32, 17), (72, 1), (72, 17)] {
        let layer = random_layer(scheme("w=int4:g64,a=f16"), [n, k], 5);
        let (linear, values) = (Linear::new(&device, &layer).unwrap(), verify::random_input(&layer, m, 5));
        let x = Tensor::from_f32(&device, DType::F16, [m, k], &values).unwrap();
        let frame = Tensor::from_f32(&device, DType::F16, [m + 16, 160], &vec![7.0; (m + 16) * 160]).unwrap();
        let mut out = frame.slice_rows(1..=m).unwrap().slice_cols(8..8 + n).unwrap();
        linear.prepare_for(&x, &out).unwrap();
        linear.forward(&stream, &x, &mut out, &Buffer::new(&device, linear.workspace_bytes(m)).unwrap()).unwrap();

        assert_matches_reference(&layer, &values, &out.to_f32(&stream).unwrap());
        let inside = |at: usize| (1..=m).contains(&(at / 160)) && (8..8 + n).contains(&(at % 160));
        assert!(frame.to_f32(&stream).unwrap().iter().enumerate().all(|(at, &value)| inside(at) || value == 7.0));
    }
}

#[test]
fn no_rows_need_no_kernel() {
    let device = device("a100");
    let linear = Linear::new(&device, &random_layer(scheme("W8A8"), [64, 256], 6)).unwrap();
    device.start_profile().unwrap();
    let (x, mut out) =
        (Tensor::new(&device, DType::Bf16, [0, 256]), Tensor::new(&device, DType::Bf16, [0, 64]).unwrap());
    let (stream, workspace) = (Stream::new(&device).unwrap(), Buffer::new(&device, 0).unwrap());
    linear.forward(&stream, &x.unwrap(), &mut out, &workspace).unwrap();
    assert!(device.take_profile().is_empty());
    assert_eq!(linear.workspace_bytes(0), 0);
}

#[test]
fn strided_and_misaligned_views_are_honoured() {
    let cases = [("a100", "W4A16", 5, 0), ("a100", "W4A16,a=bf16", 5, 1), ("h100", "W4A16,a=bf16", 70, 1)];
    for (gpu, text, m, first) in cases.into_iter().chain([("h100", "W4A16", 70, 8), ("a100", "W8A8", 5, 1)]) {
        let (device, layer) = (device(gpu), random_layer(scheme(text), [64, 512], 7));
        let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
        let values = verify::random_input(&layer, m, 7);
        // What lies between the rows must not reach the output.
        let row = |row: &[f32]| [&vec![f32::NAN; first], row, &vec![f32::NAN; 64 - first]].concat();
        let wide: Vec<f32> = values.chunks(512).flat_map(row).collect();
        let x = Tensor::from_f32(&device, layer.scheme.dtype, [m, 576], &wide)
            .unwrap()
            .slice_cols(first..first + 512)
            .unwrap();
        let mut out = Tensor::new(&device, layer.scheme.out, [m, 67])
            .unwrap()
            .slice_cols(first.min(1)..first.min(1) + 64)
            .unwrap();

        linear.prepare(m..=m).unwrap();
        let workspace = Buffer::new(&device, 1 << 20).unwrap();
        assert!(matches!(linear.forward(&stream, &x, &mut out, &workspace), Err(Error::NotPrepared { .. })));
        linear.prepare_for(&x, &out).unwrap();
        linear.forward(&stream, &x, &mut out, &workspace).unwrap();
        assert_matches_reference(&layer, &values, &out.to_f32(&stream).unwrap());
    }
}

#[test]
fn rows_past_two_to_the_31_elements_are_right() {
    let ([m, n, k], stride) = ([70, 64, 128], 1 << 25);
    assert!((m - 1) * stride > 1 << 31);
    for (gpu, text) in [("a100", "W4A16"), ("h100", "W4A16"), ("a100", "w=int8:channel,a=int8:token,dtype=f16")] {
        let (device, layer) = (device(gpu), random_layer(scheme(text), [n, k], 8));
        let (stream, linear) = (Stream::new(&device).unwrap(), Linear::new(&device, &layer).unwrap());
        // The simulator backs only the pages that are touched.
        let wide = Tensor::new(&device, DType::F16, [m, stride]).unwrap();
        let (x, mut out) = (wide.slice_cols(..k).unwrap(), wide.slice_cols(k..k + n).unwrap());
        let values = verify::random_input(&layer, m, 8);
        x.upload(&stream, bittile_formats::HostTensor::from_f32(DType::F16, &[m, k], &values).unwrap().bytes())
            .unwrap();
        linear.prepare_for(&x, &out).unwrap();
        linear.forward(&stream, &x, &mut out, &Buffer::new(&device, linear.workspace_bytes(m)).unwrap()).unwrap();
        let y = out.to_f32(&stream).unwrap();
        assert_matches_reference(&layer, &values[(m - 1) * k..], &y[(m - 1) * n..]);
        assert_matches_reference(&layer, &values, &y);
    }
}

/// Groups of 64 over 256 columns, in a shuffled order.
pub fn act_order_layer(text: &str, seed: u64) -> Layer {
    let (scheme, mut rng) = (scheme(text), fastrand::Rng::with_seed(seed));
    let plain = random_layer(scheme, [48, 256], seed);
    let mut groups: Vec<i32> = (0..256).map(|col| col / 64).collect();
    rng.shuffle(&mut groups);
    let (codes, scales) = (plain.weights.codes(0..48).unwrap(), plain.weights.scales(0..48).unwrap());
    let builder = QuantizedMatrix::builder(scheme.weights, 48, 256).codes(codes).scales(scales).group_index(groups);
    let weights = builder.zeros(plain.weights.zeros(0..48).unwrap().unwrap_or_default()).build().unwrap();
    Layer::new(scheme, weights).unwrap().with_input(plain.input).unwrap()
}

#[test]
fn act_order_uses_each_column_s_own_group() {
    for text in ["w=int4:g64:zp,a=f16", "w=int4:g64,a=int8:token:zp,dtype=f16", "w=nf4:g64,a=int4:token:zp,dtype=f16"] {
        let layer = act_order_layer(text, 9);
        for part in [layer.clone(), layer.slice_cols(0..128).unwrap(), layer.slice_cols(128..256).unwrap()] {
            assert_no_faults(fault("a100", &part, LinearOptions::default(), 5));
        }
    }
    let layer = act_order_layer("w=int4:g64:zp,a=f16", 9);
    let (x, plain) = (verify::random_input(&layer, 5, 1), random_layer(layer.scheme, [48, 256], 9));
    let ignoring = reference::linear(&plain, &x).unwrap();
    assert!(reference::relative_l2(&ignoring, &reference::linear(&layer, &x).unwrap()) > 0.1);
}

#[test]
fn scratch_does_not_grow_with_rows_in_the_open_range() {
    for gpu in GPUS {
        let plan = LinearPlan::for_shape(device(gpu).info(), scheme("W4A16"), [512, 8192], LinearOptions::default());
        for tiling in plan.unwrap().candidates(RowRange::of(1 << 20)) {
            assert_eq!(Schedule::scratch(1 << 20, 512, tiling), Schedule::scratch(4096, 512, tiling));
        }
    }
}
