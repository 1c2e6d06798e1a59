//! The quantizer gives the host's bits, and a caller's own quantized input is accepted or refused, never misread.

use bittile_formats::{
    DType, InputGranularity, InputScheme, Layer, QuantizedInput, Rounding, ScaleLayout, StaticInput, TensorFile,
};
use bittile_kernels::{InputPlan, Linear, Plan, Quantizer};
use bittile_runtime::lang::InputGroups;
use bittile_runtime::{Buffer, Device, QuantizedTensor, Result, Stream, Tensor};
use bittile_tools::verify;

use crate::common::*;

/// Every valid scheme, with one size of group.
pub fn input_schemes(group: u32) -> Vec<InputScheme> {
    let mut schemes = Vec::new();
    for dtype in [DType::I8, DType::I4, DType::E4m3, DType::E5m2, DType::E2m1] {
        let granularities = [InputGranularity::Tensor, InputGranularity::Token, InputGranularity::Group(group)];
        let dynamic = granularities
            .into_iter()
            .flat_map(|each| Rounding::ALL.map(|rule| InputScheme::dynamic(dtype, each, rule)));
        for scheme in dynamic.chain([InputScheme::fixed(dtype)]) {
            let mut asymmetric = scheme;
            asymmetric.symmetric = false;
            schemes.extend([scheme, asymmetric]);
        }
    }
    schemes.retain(|scheme| scheme.validate().is_ok());
    schemes
}

/// Rows that are ordinary, zero, tiny, huge, constant, all positive, and full of ties.
fn awkward_rows(dtype: DType, k: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(k as u64);
    let (tiny, huge) = if dtype == DType::F16 { (1e-6, 6e4) } else { (1e-38, 1e30) };
    let mut value = |row, col: usize| match row {
        0 => rng.f32() * 2.0 - 1.0,
        1 => 0.0,
        2 => (rng.f32() - 0.5) * tiny,
        3 => (rng.f32() - 0.5) * huge,
        4 => -0.75,
        5 => 3.0 + rng.f32(),
        _ => (col % 31) as f32 * 0.5 - 7.5,
    };
    (0..7 * k).map(|at| dtype.round(value(at / k, at % k))).collect()
}

fn quantize(device: &Device, plan: InputPlan, stored: &StaticInput, x: &Tensor) -> Result<QuantizedTensor> {
    let quantizer = Quantizer::prepare(device, plan, stored, x)?;
    let mut out = QuantizedTensor::new(device, quantizer.spec(), x.rows())?;
    let (stream, workspace) = (Stream::new(device)?, Buffer::new(device, Quantizer::WORKSPACE_BYTES)?);
    quantizer.forward(&stream, x, &mut out, &workspace)?;
    stream.synchronize()?;
    Ok(out)
}

/// The group scales, row-major, whatever their layout.
fn group_scales(stream: &Stream, q: &QuantizedTensor) -> Option<Vec<f32>> {
    let ((tensor, groups), [m, k]) = (q.group_scales()?, q.values().shape());
    let count = k.div_ceil(groups.size as usize);
    if groups.layout == ScaleLayout::RowMajor {
        return Some(tensor.to_f32(stream).unwrap());
    }
    let bytes = tensor.slice_cols(..m).unwrap().to_bytes(stream).unwrap();
    let scale = |row: usize, group: usize| match groups.bytes() {
        None => f32::from_le_bytes(bytes.as_chunks().0[group * m + row]),
        Some(dtype) => dtype.decode(bytes[(group / 4 * m + row) * 4 + group % 4].into()),
    };
    Some((0..m * count).map(|at| scale(at / count, at % count)).collect())
}

/// What the GEMM takes each element to mean, as a value before and a scale after.
fn meaning(stream: &Stream, q: &QuantizedTensor) -> Vec<f64> {
    let (k, values) = (q.values().cols(), q.values().to_f32(stream).unwrap());
    let size = q.group_scales().map_or(k, |(_, groups)| groups.size as usize);
    let read = |part: Option<&Tensor>| part.map(|part| part.to_f32(stream).unwrap());
    let (scales, rows, zeros) = (group_scales(stream, q), read(q.row_scales()), read(q.zero_points()));
    let at =
        |part: &Option<Vec<f32>>, index: usize, absent| part.as_ref().map_or(absent, |part| f64::from(part[index]));
    let element = |(index, &value): (usize, &f32)| {
        let group = index / k * k.div_ceil(size) + index % k / size;
        (f64::from(value) - at(&zeros, group, 0.0)) * at(&scales, group, 1.0) * at(&rows, index / k, 1.0)
    };
    values.iter().enumerate().map(element).collect()
}

/// The same of the host's result. Each product is exact in f64, so any differing bit of a code or a scale shows.
fn host_meaning(host: &QuantizedInput, stored: &StaticInput) -> Vec<f64> {
    let size = if let InputGranularity::Group(size) = host.scheme.granularity { size as usize } else { host.cols };
    let global = match host.scheme.rounding {
        Rounding::Nvfp4 => 1.0 / stored.global,
        Rounding::ModelOptNvfp4 => stored.global,
        _ => 1.0,
    };
    let element = |(index, &code): (usize, &u8)| {
        let group = index / host.cols * host.groups + index % host.cols / size;
        let value = f64::from(host.scheme.dtype.decode(code.into())) - f64::from(host.zeros[group]);
        value * f64::from(host.scales[group]) * f64::from(global)
    };
    host.codes.iter().enumerate().map(element).collect()
}

fn difference(gpu: &str, plan: InputPlan, dtype: DType, k: usize) -> Option<String> {
    let (device, x, scheme) = (device(gpu), awkward_rows(dtype, k), plan.scheme);
    // One scale for all would flatten every row but the huge one.
    let x = if scheme.granularity == InputGranularity::Tensor { [&x[..3 * k], &x[4 * k..]].concat() } else { x };
    let stored =
        StaticInput { scale: 0.0625, zero: if scheme.symmetric || scheme.dynamic { 0 } else { -3 }, global: 1.7 };
    let expected = host_meaning(&scheme.quantize(&x, k, &stored).unwrap(), &stored);
    let tensor = Tensor::from_f32(&device, dtype, [x.len() / k, k], &x).unwrap();
    let why = match quantize(&device, plan, &stored, &tensor).map(|q| meaning(&Stream::new(&device).unwrap(), &q)) {
        Ok(actual) => {
            let at = (0..x.len()).find(|&at| actual[at] != expected[at])?;
            format!("{:e} at row {}, column {} gave {:e}, not {:e}", x[at], at / k, at % k, actual[at], expected[at])
        }
        Err(error) => error.to_string(),
    };
    Some(format!("{gpu} {dtype} {scheme} as {} {:?}: {why}", plan.values, plan.layout))
}

#[test]
fn every_scheme_gives_the_host_s_bits() {
    let check = |(index, scheme): (usize, InputScheme)| {
        let layouts = ScaleLayout::ALL.into_iter().cycle().skip(index);
        let plan = layouts.take(3).find_map(|layout| InputPlan::native(scheme, layout).ok()).unwrap();
        let gpu = GPUS[index % GPUS.len()];
        let dtype = if gpu == "t4" || index % 4 == 0 { DType::F16 } else { DType::Bf16 };
        difference(gpu, plan, dtype, [200, if scheme.dtype.bits() == 4 { 78 } else { 77 }, 2100][index % 5 % 3])
    };
    assert_no_faults(input_schemes(32).into_iter().enumerate().filter_map(check));
}

#[test]
fn four_bit_inputs_of_odd_width_are_widened() {
    for (gpu, text) in [("a100", "w=int4:channel,a=int4:token"), ("rtx5090", "NVFP4"), ("rtx5090", "MXFP4")] {
        assert_no_faults(fault(gpu, &random_layer(scheme(text), [32, 77], 1), Default::default(), 5));
    }
    let (device, input) = (device("a100"), scheme("W4A4").input.unwrap());
    let (plan, x) = (InputPlan::native(input, ScaleLayout::RowMajor), Tensor::zeros(&device, DType::F16, [1, 77]));
    assert_refused(quantize(&device, plan.unwrap(), &StaticInput::default(), &x.unwrap()), "an even number");
}

#[test]
fn widened_values_mean_the_same() {
    let cases = [
        ("h100", "w=int4:g128,a=int4:token:zp"),
        ("a100", "w=int8:g128:zp,a=int8:g16:zp"),
        ("t4", "w=e4m3:channel,a=e5m2:token,dtype=f16"),
        ("a100", "FP8_BLOCK"),
        ("a100", "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0,dtype=f16"),
        ("a100", "MXFP4"),
        ("a100", "MXFP8"),
        ("t4", "w=e2m1:g32:e8m0,a=e2m1:g32:mx,dtype=f16"),
        ("h100", "NVFP4"),
        ("t4", "w=e2m1:g16:e4m3:global,a=e2m1:g16:modelopt,dtype=f16"),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, text)| {
        let input = Plan::new(scheme(text), device(gpu).info()).unwrap().input.unwrap();
        assert_ne!(input.values, input.scheme.dtype, "{gpu} {text}");
        difference(gpu, input, scheme(text).dtype, 300)
    }));
}

#[test]
fn deepgemm_s_vectors_match_bit_for_bit() {
    let file = TensorFile::open(cases_folder().join("vectors-act-fp8/expected.safetensors")).unwrap();
    let shapes: Vec<_> =
        file.names().into_iter().filter_map(|name| Some(name.strip_suffix(".input")?.to_owned())).collect();
    assert!(!shapes.is_empty());
    let forms = [
        ("h100", "f32", Rounding::DeepGemm, ScaleLayout::ColumnMajor),
        ("a100", "ue8m0", Rounding::DeepGemmUe8m0, ScaleLayout::RowMajor),
        ("b200", "ue8m0", Rounding::DeepGemmUe8m0, ScaleLayout::PackedUe8m0),
    ];
    for (shape, (gpu, kind, rounding, layout)) in shapes.iter().flat_map(|shape| forms.map(|form| (shape, form))) {
        let (device, get) = (device(gpu), |part: &str| file.get(&format!("{shape}.{part}")).unwrap());
        let (stream, x) = (Stream::new(&device).unwrap(), upload(&device, &get("input")));
        let plan = InputPlan::native(InputScheme::dynamic(DType::E4m3, InputGranularity::Group(128), rounding), layout);
        let q = quantize(&device, plan.unwrap(), &StaticInput::default(), &x).unwrap();
        assert_eq!(q.values().to_bytes(&stream).unwrap(), get(&format!("{kind}.codes")).bytes(), "{shape} {kind}");
        assert_eq!(
            bits(&group_scales(&stream, &q).unwrap()),
            bits(&get(&format!("{kind}.scales")).to_f32()),
            "{shape}"
        );
        if layout == ScaleLayout::PackedUe8m0 {
            let lines = q.group_scales().unwrap().0.slice_cols(..x.rows()).unwrap().to_host(&stream).unwrap();
            let (words, per_row) = (lines.to_i32().unwrap(), lines.shape()[0]);
            let by_row: Vec<i32> = (0..words.len()).map(|at| words[at % per_row * x.rows() + at / per_row]).collect();
            assert_eq!(by_row, get("ue8m0.packed").to_i32().unwrap(), "{shape}");
        }
    }
}

fn quantized_input(
    device: &Device,
    layer: &Layer,
    scheme: InputScheme,
    layout: ScaleLayout,
) -> (Vec<f32>, QuantizedTensor) {
    let values = verify::random_input(layer, 6, 1);
    let x = Tensor::from_f32(device, layer.scheme.dtype, [6, layer.weights.cols()], &values).unwrap();
    (values, quantize(device, InputPlan::native(scheme, layout).unwrap(), &layer.input, &x).unwrap())
}

fn run_quantized(linear: &Linear, x: &QuantizedTensor) -> Result<Vec<f32>> {
    let (device, stream) = (linear.device(), Stream::new(linear.device())?);
    let mut out = Tensor::new(device, DType::F32, [6, linear.plan().shape()[0]])?;
    linear.prepare_quantized(x, &out)?;
    linear.forward_quantized(&stream, x, &mut out, &Buffer::new(device, linear.workspace_bytes(6))?)?;
    out.to_f32(&stream)
}

#[test]
fn quantized_input_is_read_rightly_in_every_layout() {
    let block = "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0";
    let everywhere = [("h100", block), ("a100", block), ("rtx5090", "MXFP4")];
    let cases = everywhere.into_iter().flat_map(|(gpu, text)| ScaleLayout::ALL.map(|layout| (gpu, text, layout)));
    let others = [("a100", "NVFP4"), ("h100", "w=int4:g128,a=int4:token:zp")]
        .map(|(gpu, text)| (gpu, text, ScaleLayout::RowMajor));
    for (gpu, text, layout) in cases.chain(others) {
        let (device, layer) = (device(gpu), random_layer(scheme(text), [48, 704], 1));
        let (values, x) = quantized_input(&device, &layer, layer.scheme.input.unwrap(), layout);
        let y = run_quantized(&Linear::new(&device, &layer).unwrap(), &x);
        assert_matches_reference(
            &layer,
            &values,
            &y.unwrap_or_else(|error| panic!("{gpu} {text} {layout:?}: {error}")),
        );
    }
}

#[test]
fn quantized_input_of_another_kind_is_refused_by_name() {
    let device = device("rtx5090");
    let attempt = |text: &str, given: &str, change: &dyn Fn(QuantizedTensor) -> QuantizedTensor| {
        let layer = random_layer(scheme(text), [48, 704], 1);
        let (_, x) = quantized_input(&device, &layer, scheme(given).input.unwrap(), ScaleLayout::RowMajor);
        run_quantized(&Linear::new(&device, &layer).unwrap(), &change(x))
    };
    let same = |x| x;
    assert_refused(attempt("W4A16,a=bf16", "FP8_BLOCK", &same), "takes its input unquantized");
    assert_refused(attempt("W8A8", "FP8_BLOCK", &same), "these values are e4m3");
    assert_refused(attempt("FP8_DYNAMIC", "FP8_BLOCK", &same), "a scale per group of 128");
    assert_refused(attempt("FP8_BLOCK", "FP8_DYNAMIC", &same), "no group scales");
    assert_refused(attempt("FP8_BLOCK", "MXFP8", &same), "a scale per group of 32");
    let as_f32 = |x: QuantizedTensor| {
        let scales = x.group_scales().unwrap().0.clone();
        x.with_group_scales(scales, InputGroups::new(32, ScaleLayout::RowMajor, DType::F32)).unwrap()
    };
    assert_refused(attempt("MXFP4", "MXFP4", &as_f32), "need e8m0 scales, not row-major f32");
    assert_refused(
        InputPlan::native(scheme("FP8_BLOCK").input.unwrap(), ScaleLayout::PackedUe8m0),
        "only powers of two",
    );
}
