//! The indexed, contiguous and masked GEMMs.

use bittile_formats::{DType, HostTensor, ScaleLayout};
use bittile_kernels::{GroupedLinear, Grouping, InputPlan, LinearOptions, Quantizer};
use bittile_runtime::{Device, QuantizedTensor, Tiling};
use bittile_tools::verify::tolerance;

use super::*;

const N: usize = 72;
const K: usize = 256;
/// What the output holds before a call.
const UNTOUCHED: f32 = -7.0;

fn experts(text: &str, count: u64) -> Vec<Layer> {
    (0..count).map(|seed| with_bias(random_layer(scheme(text), [N, K], seed), seed)).collect()
}

fn integers(device: &Device, rows: usize, values: &[i32]) -> Tensor {
    upload(device, &HostTensor::from_i32(&[rows, values.len() / rows], values).unwrap())
}

fn multiply(grouped: &GroupedLinear, dtype: DType, x: &[f32], grouping: Grouping, rows: usize) -> Vec<f32> {
    let (device, stream) = (grouped.device(), Stream::new(grouped.device()).unwrap());
    let x = Tensor::from_f32(device, dtype, [x.len() / K, K], x).unwrap();
    let mut out = Tensor::from_f32(device, DType::F32, [rows, N], &vec![UNTOUCHED; rows * N]).unwrap();
    grouped.prepare_for(&x, grouping, &out).unwrap();
    let workspace = Buffer::new(device, grouped.workspace_bytes(rows)).unwrap();
    workspace.poison(&stream).unwrap();
    grouped.forward(&stream, &x, grouping, &mut out, &workspace).unwrap();
    out.to_f32(&stream).unwrap()
}

/// `sources` has the expert, the row of `x` and the factor of each row of `y` that has any.
#[track_caller]
fn assert_rows(experts: &[Layer], x: &[f32], y: &[f32], sources: &[Option<(usize, usize, f32)>]) {
    assert_eq!(y.len(), sources.len() * N);
    for (index, (row, source)) in y.chunks(N).zip(sources).enumerate() {
        let Some((expert, from, factor)) = *source else {
            assert_eq!(row, [UNTOUCHED; N], "row {index}");
            continue;
        };
        let expected = reference::linear(&experts[expert], &x[from * K..][..K]).unwrap();
        let error = reference::relative_l2(row, &expected.iter().map(|y| y * f64::from(factor)).collect::<Vec<_>>());
        assert!(error <= tolerance(&experts[0].scheme), "{}, row {index}: {error}", experts[0].scheme);
    }
}

#[test]
fn indexed_gathers_and_scatters() {
    for (gpu, text, count, per_slot) in
        [("a100", "W4A16", 4, false), ("h100", "FP8_BLOCK", 70, false), ("h100", "w=int3:g32:zp,a=f16", 70, true)]
    {
        let (device, experts) = (device(gpu), experts(text, 3));
        let ids: Vec<i32> = (0..2 * count).map(|slot| [0, 2, -1, 2, 1, 3, 2][slot % 7]).collect();
        let factors: Vec<f32> = (0..2 * count).map(|slot| if per_slot { slot as f32 - 0.5 } else { 1.0 }).collect();
        let weights = Tensor::from_f32(&device, DType::F32, [count, 2], &factors).unwrap();
        let grouping =
            Grouping::Indexed { ids: &integers(&device, count, &ids), weights: per_slot.then_some(&weights) };
        let x = random_input(&experts[0], if per_slot { 2 * count } else { count }, 1);
        let y =
            multiply(&GroupedLinear::new(&device, &experts).unwrap(), experts[0].scheme.dtype, &x, grouping, 2 * count);
        let source = |(slot, &id): (usize, &i32)| {
            (0..3).contains(&id).then(|| (id as usize, if per_slot { slot } else { slot / 2 }, factors[slot]))
        };
        assert_rows(&experts, &x, &y, &ids.iter().enumerate().map(source).collect::<Vec<_>>());
    }
}

fn by_offsets(offsets: &[i32], rows: usize) -> Vec<Option<(usize, usize, f32)>> {
    let expert = |row: usize| offsets.windows(2).position(|ends| (ends[0]..ends[1]).contains(&(row as i32)));
    (0..rows).map(|row| Some((expert(row)?, row, 1.0))).collect()
}

#[test]
fn contiguous_follows_row_offsets() {
    let (offsets, plain) = ([2, 2, 81, 82, 140], LinearOptions::default());
    let cases = [
        ("h100", "W4A16", plain.tiling(Tiling::new(64, 64, 64).persistent(3))),
        ("a100", "w=int8:channel,a=int8:tensor:static:zp,dtype=f16", plain),
    ];
    for (gpu, text, options) in cases {
        let (device, experts) = (device(gpu), experts(text, 4));
        let (grouped, x) =
            (GroupedLinear::with_options(&device, &experts, options).unwrap(), random_input(&experts[0], 150, 1));
        let y =
            multiply(&grouped, DType::F16, &x, Grouping::Contiguous { offsets: &integers(&device, 1, &offsets) }, 150);
        assert_rows(&experts, &x, &y, &by_offsets(&offsets, 150));
    }
}

#[test]
fn masked_uses_only_each_expert_s_count_whatever_the_rest_holds() {
    let (device, experts, counts) = (device("h100"), experts("W4A16", 5), [3, 0, 20, 99, -4]);
    let source = |row: usize| ((row % 20) < counts[row / 20].max(0) as usize).then_some((row / 20, row, 1.0));
    let sources: Vec<_> = (0..100).map(source).collect();
    let mut x = random_input(&experts[0], 100, 1);
    x.chunks_mut(K).zip(&sources).filter(|(_, source)| source.is_none()).for_each(|(row, _)| row.fill(f32::NAN));
    let grouping = Grouping::Masked { counts: &integers(&device, 1, &counts), expected_rows: 40 };
    let y = multiply(&GroupedLinear::new(&device, &experts).unwrap(), DType::F16, &x, grouping, 100);
    assert_rows(&experts, &x, &y, &sources);
}

#[test]
fn a_large_capacity_for_few_rows_gets_a_persistent_grid() {
    let (device, experts, counts) = (device("h100"), experts("W4A16", 2), [3, 9]);
    let (capacity, mut x) = (1 << 13, random_input(&experts[0], 9, 1));
    x.resize(capacity * K, 0.0);
    let (grouped, x) = (GroupedLinear::new(&device, &experts).unwrap(), x.repeat(2));
    device.start_profile().unwrap();
    let grouping = Grouping::Masked { counts: &integers(&device, 1, &counts), expected_rows: 12 };
    let y = multiply(&grouped, DType::F16, &x, grouping, 2 * capacity);
    assert!(device.take_profile().iter().all(|launch| launch.grid.iter().product::<u32>() <= 4 * 132));
    let source = |row: usize| (row % capacity < counts[row / capacity] as usize).then_some((row / capacity, row, 1.0));
    assert_rows(&experts, &x, &y, &(0..2 * capacity).map(source).collect::<Vec<_>>());
}

/// The simulator fails a launch that leaves its allocations, or in which two blocks write one element.
#[test]
fn no_offsets_lead_outside_the_rows_or_make_experts_overlap() {
    let (device, experts) = (device("a100"), experts("W4A16", 4));
    let (grouped, x) = (GroupedLinear::new(&device, &experts).unwrap(), random_input(&experts[0], 30, 1));
    for offsets in
        [[0, 30, 0, 30, 0], [i32::MIN, i32::MAX, i32::MIN, 7, i32::MAX], [40, 50, 60, 70, 80], [9, 5, 3, 1, -1]]
    {
        let y =
            multiply(&grouped, DType::F16, &x, Grouping::Contiguous { offsets: &integers(&device, 1, &offsets) }, 30);
        let first = [offsets[0].clamp(0, 30), offsets[1].clamp(0, 30)];
        assert_rows(&experts, &x, &y, &by_offsets(&first, 30));
    }
}

#[test]
fn an_input_that_is_already_quantized_is_taken_in_any_layout_and_an_expert_reloads() {
    let (device, mut experts, offsets) = (device("h100"), experts("FP8_BLOCK", 3), [0, 5, 5, 23]);
    let (stream, grouped) = (Stream::new(&device).unwrap(), GroupedLinear::new(&device, &experts).unwrap());
    experts[2] = with_bias(random_layer(scheme("FP8_BLOCK"), [N, K], 9), 9);
    grouped.reload_expert(&stream, 2, &experts[2]).unwrap();
    assert_refused(grouped.reload_expert(&stream, 3, &experts[2]), "no expert 3");

    let values = random_input(&experts[0], 23, 1);
    let (x, bounds) =
        (Tensor::from_f32(&device, DType::Bf16, [23, K], &values).unwrap(), integers(&device, 1, &offsets));
    let (grouping, nothing) = (Grouping::Contiguous { offsets: &bounds }, Buffer::new(&device, 0).unwrap());
    for layout in [ScaleLayout::RowMajor, ScaleLayout::ColumnMajor] {
        let plan = InputPlan::native(experts[0].scheme.input.unwrap(), layout).unwrap();
        let quantizer = Quantizer::prepare(&device, plan, &experts[0].input, &x).unwrap();
        let mut quantized = QuantizedTensor::new(&device, quantizer.spec(), 23).unwrap();
        quantizer.forward(&stream, &x, &mut quantized, &nothing).unwrap();
        let mut out = Tensor::new(&device, DType::F32, [23, N]).unwrap();
        grouped.prepare_quantized(&quantized, grouping, &out).unwrap();
        let workspace = Buffer::new(&device, grouped.workspace_bytes(23)).unwrap();
        grouped.forward_quantized(&stream, &quantized, grouping, &mut out, &workspace).unwrap();
        assert_rows(&experts, &values, &out.to_f32(&stream).unwrap(), &by_offsets(&offsets, 23));
    }
}

#[test]
fn bad_groupings_are_named() {
    let (device, experts) = (device("a100"), experts("W4A16", 3));
    let grouped = GroupedLinear::new(&device, &experts).unwrap();
    let [x, out] = [K, N].map(|cols| Tensor::zeros(&device, DType::F16, [10, cols]).unwrap());
    let (three, ids) = (&integers(&device, 1, &[0; 3]), &integers(&device, 4, &[0; 8]));
    assert_refused(grouped.prepare_for(&x, Grouping::Contiguous { offsets: three }, &out), "offsets must be 1 x 4");
    assert_refused(
        grouped.prepare_for(&x, Grouping::Masked { counts: three, expected_rows: 1 }, &out),
        "10 rows are not",
    );
    assert_refused(grouped.prepare_for(&x, Grouping::Indexed { ids, weights: None }, &out), "4 or 8 rows, not 10");
    assert_refused(GroupedLinear::new(&device, &[]), "not 0");
    let unlike = [experts[0].clone(), random_layer(scheme("W8A16"), [N, K], 1)];
    assert_refused(GroupedLinear::new(&device, &unlike), "expert 1 differs");
}
