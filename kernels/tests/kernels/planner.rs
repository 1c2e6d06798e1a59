//! Planning is total, its defaults fit every GPU, and the documentation's table is the planner's own.

use std::fmt::Write;

use bittile_formats::{Code, DType, Granularity, NF4, Rank, ScaleLayout, Scheme, Split, WeightScheme};
use bittile_kernels::{Linear, LinearOptions, LinearPlan, Plan, RowRange};
use bittile_runtime::{Error, Refusal, Tiling};

use crate::common::*;
use crate::quantizer::input_schemes;
use crate::shapes::act_order_layer;

fn weight_schemes() -> Vec<WeightScheme> {
    let floats = (1..=7).flat_map(|exponent| (0..=6).map(move |mantissa| Code::Float { exponent, mantissa }));
    let codes = (1..=8).map(|bits| Code::Int { bits }).chain(floats).chain([Code::Codebook(NF4)]);
    let scales = [
        (Granularity::Tensor, DType::F32, false),
        (Granularity::Channel, DType::Bf16, false),
        (Granularity::Group(16), DType::E4m3, true),
        (Granularity::Group(32), DType::E8m0, false),
        (Granularity::Group(64), DType::Bf16, false),
        (Granularity::Group(128), DType::F16, false),
        (Granularity::Block { rows: 128, cols: 128 }, DType::F32, false),
    ];
    let mut schemes = Vec::new();
    for (code, (granularity, scale_type, global_scale)) in codes.flat_map(|code| scales.map(|scales| (code, scales))) {
        schemes.extend([false, true].map(|zero_point| {
            let mut scheme = WeightScheme::new(code, granularity, scale_type);
            (scheme.zero_point, scheme.global_scale) = (zero_point, global_scale);
            scheme
        }));
    }
    schemes.retain(|scheme| scheme.validate().is_ok());
    schemes
}

fn all_schemes() -> Vec<Scheme> {
    let mut inputs = vec![None];
    inputs
        .extend([16, 32, 128].into_iter().flat_map(input_schemes).map(Some).collect::<std::collections::HashSet<_>>());
    inputs.sort_by_key(|input| input.map(|input| input.to_string()));
    let with_inputs = |weights| inputs.iter().map(move |&input| (weights, input));
    let in_both_types = |(weights, input)| {
        [DType::F16, DType::Bf16].map(|dtype| {
            let mut scheme = Scheme::weight_only(weights, dtype);
            scheme.input = input;
            scheme
        })
    };
    weight_schemes().into_iter().flat_map(with_inputs).flat_map(in_both_types).collect()
}

#[test]
fn every_scheme_on_every_gpu_gives_a_plan_or_a_refusal() {
    let schemes = all_schemes();
    assert!(schemes.len() > 40_000, "{}", schemes.len());
    for gpu in GPUS {
        let device = device(gpu);
        for &scheme in &schemes {
            let wide_code =
                matches!(scheme.weights.code, Code::Float { exponent: 5.., .. }) && scheme.weights.code != Code::E5M2;
            match Plan::new(scheme, device.info()) {
                Ok(plan) => assert!(plan.target.decodes(scheme.weights.code, scheme.weights.zero_point, plan.operand)),
                Err(Error::Refused(Refusal::NoBf16 { .. })) => assert!(gpu == "t4" && scheme.dtype == DType::Bf16),
                Err(Error::Refused(Refusal::CodeOutOfRange { .. })) => assert!(wide_code && scheme.dtype == DType::F16),
                Err(Error::Refused(Refusal::UnboundedZeroPoint)) => assert!(scheme.to_string().contains(":zp:vllm")),
                Err(error) => panic!("{gpu} {scheme}: {error}"),
            }
        }
    }
}

/// Uniform draws would nearly all be widened to 16 bits, so each GPU gets some plans of every operand type it has.
fn sample(gpu: &str, per_operand: usize) -> Vec<Scheme> {
    let (device, mut schemes) = (device(gpu), all_schemes());
    fastrand::Rng::with_seed(gpu.bytes().map(u64::from).sum()).shuffle(&mut schemes);
    let mut counts = std::collections::HashMap::new();
    schemes.retain(|&scheme| {
        let Ok(plan) = Plan::new(scheme, device.info()) else { return false };
        let count = counts.entry((plan.operand, plan.block_scaled, plan.input.is_some())).or_insert(0);
        *count += 1;
        *count <= per_operand
    });
    schemes
}

#[test]
fn a_sample_of_the_plans_runs_and_assembles() {
    let mut faults = Vec::new();
    for gpu in GPUS {
        for (index, scheme) in sample(gpu, effort(1, 4)).into_iter().enumerate() {
            let (layer, m) = (random_layer(scheme, [72, 400], index as u64), [3, 70, 20][index % 3]);
            faults.extend(fault(gpu, &layer, LinearOptions::default(), m));
            let (device, rows) = (device(gpu), RowRange::of(m));
            let plan = LinearPlan::new(device.info(), &layer, LinearOptions::default()).unwrap();
            let Ok((tiling, _)) = plan.untuned(rows) else { continue };
            for (family, tiling) in plan.input_kernels(rows).into_iter().chain([(plan.gemm(tiling), tiling)]) {
                let fault =
                    family.build(&device, tiling).map_or_else(|e| Some(e.to_string()), |v| assembly_fault(v.ptx()));
                faults.extend(fault.map(|fault| format!("{gpu} {scheme} {} {tiling}: {fault}", family.name())));
            }
        }
    }
    assert_no_faults(faults);
}

/// Any scheme, on a ragged shard or under a forced tiling, as the tuner would try it.
#[test]
fn a_sample_of_the_plans_runs_on_any_shard_and_candidate() {
    let mut faults = Vec::new();
    for gpu in GPUS {
        let mut rng = fastrand::Rng::with_seed(gpu.bytes().map(u64::from).product());
        for scheme in sample(gpu, effort(2, 16)).into_iter().skip(1).step_by(effort(3, 1)) {
            // The widest codes overflow f16 even with the smallest f16 scale.
            let scheme = with_f32_output(scheme);
            let (m, n, k) = (rng.choice([1, 13, 30, 70, 140]).unwrap(), rng.usize(17..200), rng.usize(100..900));
            let whole = with_bias(random_layer(scheme, [n, if rng.bool() { k / 32 * 32 } else { k }], 1), 1);
            let rank = Rank { index: rng.usize(..2), count: 2 };
            let layer = rng.choice([Split::N, Split::K]).map(|split| whole.shard(split, rank).unwrap()).unwrap();
            let options = LinearOptions::default().batch_invariant(rng.u8(..4) == 0);
            let plan = match LinearPlan::new(device(gpu).info(), &layer, options) {
                Err(Error::Refused(Refusal::BatchDependentScale | Refusal::ReorderedInputGroups)) => continue,
                plan => plan.unwrap(),
            };
            let mut tilings = plan.candidates(RowRange::of(m));
            rng.shuffle(&mut tilings);
            let fits = |t: &Tiling| plan.gemm(*t).trace(plan.arithmetic().target, *t).unwrap().schedule().is_ok();
            let tiling = tilings.into_iter().find(fits).unwrap_or_else(|| panic!("nothing fits {gpu} {scheme}"));
            faults.extend(fault(gpu, &layer, options.tiling(tiling), m));
        }
    }
    assert_no_faults(faults);
}

#[test]
fn every_preset_has_an_untuned_default_that_fits_every_gpu() {
    let named =
        ["W2A16", "W4A16", "W8A16", "W4A8", "W4A4", "W8A8", "FP8_BLOCK", "FP8_DYNAMIC", "MXFP8", "MXFP4A16", "NVFP4"];
    for (index, (gpu, name)) in GPUS.into_iter().flat_map(|gpu| named.map(|name| (gpu, name))).enumerate() {
        let (device, f16) = (device(gpu), with_types(scheme(name), DType::F16, DType::F16));
        let options = LinearOptions::default().batch_invariant(index % 5 == 0);
        let plan =
            LinearPlan::for_shape(device.info(), if gpu == "t4" { f16 } else { scheme(name) }, [8192, 8192], options)
                .unwrap();
        assert!(RowRange::all().all(|rows| !plan.candidates(rows).is_empty()), "{gpu} {name}");
        for m in [[1, 16, 64][index % 3], 4096] {
            let (tiling, traced) =
                plan.untuned(RowRange::of(m)).unwrap_or_else(|error| panic!("{gpu} {name} {m}: {error}"));
            let shared = traced.schedule().unwrap().launch().shared_bytes;
            assert!(shared <= device.info().shared_bytes_per_block, "{gpu} {name} {tiling}");
        }
    }
}

#[test]
fn every_shape_has_an_untuned_default() {
    let (schemes, sides) = (all_schemes(), [1, 7, 16, 36, 64, 65, 100, 128, 200, 256, 1000, 4096]);
    let (mut rng, mut faults) = (fastrand::Rng::with_seed(1), Vec::new());
    for gpu in GPUS.into_iter().cycle().take(effort(120, 3000)) {
        // Most schemes are widened to 16 bits, and most presets are not.
        let scheme = if rng.bool() { *rng.choice(&schemes).unwrap() } else { preset(&mut rng, gpu) };
        let shape = [0; 2].map(|_| rng.choice(sides).unwrap());
        let options = LinearOptions::default().batch_invariant(rng.u8(..4) == 0);
        let rows = RowRange::of(1 << rng.u32(..13));
        match LinearPlan::for_shape(device(gpu).info(), scheme, shape, options).map(|plan| plan.untuned(rows)) {
            Ok(Ok(_)) | Err(Error::Refused(_)) => {}
            Ok(Err(error)) | Err(error) => faults.push(format!("{gpu} {scheme} {shape:?}, M {rows}: {error}")),
        }
    }
    assert_no_faults(faults);
}

fn preset(rng: &mut fastrand::Rng, gpu: &str) -> Scheme {
    let (_, scheme) = rng.choice(Scheme::presets()).unwrap();
    if gpu == "t4" { with_types(scheme, DType::F16, DType::F16) } else { scheme }
}

#[test]
fn a_tiling_that_the_gpu_cannot_hold_is_refused_before_it_is_compiled() {
    let options = LinearOptions::default().tiling(Tiling::new(128, 256, 128).warps(8).stages(4));
    // On sm_89 the second set of sums, for promotion to f32, is the first thing that does not fit.
    for (gpu, reason) in [("rtx5090", "101376"), ("rtx4090", "registers")] {
        let linear = Linear::with_options(&device(gpu), &random_layer(scheme("FP8_DYNAMIC"), [256, 512], 1), options);
        assert_refused(linear.unwrap().prepare(128..=128), reason);
    }
}

#[test]
fn plain_fp8_takes_the_full_rate_instruction_on_sm_120() {
    let plan =
        LinearPlan::for_shape(device("rtx5090").info(), scheme("FP8_DYNAMIC"), [256; 2], LinearOptions::default());
    let scheduled = plan.unwrap().untuned(RowRange::of(64)).unwrap().1.schedule().unwrap();
    assert_eq!(scheduled.summary().instructions, ["mma.m16n8k32.e4m3.block_scale.e8m0", "cp.async"]);
}

#[test]
fn defaults_fill_the_gpu_with_few_rows_and_use_large_tiles_with_many() {
    for gpu in ["a100", "h100", "h200"] {
        let device = device(gpu);
        let plan =
            LinearPlan::for_shape(device.info(), scheme("W4A16"), [8192, 8192], LinearOptions::default()).unwrap();
        let best = |m| plan.untuned(RowRange::of(m)).unwrap().0;
        for (m, t) in [(8, best(1)), (16, best(16))] {
            let blocks = (8192 / t.n * t.split) as f64;
            assert!(t.m == m && t.stages >= 3 && blocks >= 0.95 * f64::from(device.info().sm_count), "{gpu}: {t}");
        }
        let t = best(4096);
        assert!(t.m >= 128 && t.n >= 128, "{gpu}: {t}");
    }
}

#[test]
fn scale_layouts_follow_the_gpu() {
    let layout = |gpu, text| Plan::new(scheme(text), device(gpu).info()).unwrap().input.unwrap().layout;
    let powers = "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0,dtype=f16";
    assert_eq!(layout("h100", powers), Some(ScaleLayout::ColumnMajor));
    assert_eq!([layout("b200", powers), layout("rtx5090", powers)], [Some(ScaleLayout::PackedUe8m0); 2]);
    assert_eq!(layout("rtx5090", "FP8_BLOCK"), Some(ScaleLayout::ColumnMajor));
}

#[test]
fn refusals_name_the_way_out() {
    let plan = |gpu, text| Plan::new(scheme(text), device(gpu).info());
    assert_refused(plan("t4", "W4A16,a=bf16"), "--dtype f16");
    assert_refused(plan("a100", "w=e6m1:channel,a=f16"), "--dtype bf16");
    assert_refused(plan("a100", "w=int8:channel,a=int8:g48"), "a power of two from 16 to 2048");
    assert_refused(plan("a100", "w=int8:channel:zp,a=int8:token:zp:vllm"), "the standard rounding");
    let layer = act_order_layer("w=int4:g64,a=int8:g64", 1);
    assert_refused(Linear::new(&device("a100"), &layer), "quantize the input per token");
}

fn support_table() -> String {
    let mut table = format!("| Preset | Scheme | {} |\n|---|---|{}\n", GPUS.join(" | "), "---|".repeat(GPUS.len()));
    for (name, scheme) in Scheme::presets() {
        let cell = |gpu| {
            let in_f16 = || Plan::new(with_types(scheme, DType::F16, DType::F16), device(gpu).info());
            let (plan, note) =
                Plan::new(scheme, device(gpu).info()).map_or_else(|_| (in_f16().unwrap(), "†"), |plan| (plan, ""));
            format!("{}{}{note}", plan.operand, if plan.block_scaled { " scaled" } else { "" })
        };
        writeln!(table, "| `{name}` | `{scheme}` | {} |", GPUS.map(cell).join(" | ")).unwrap();
    }
    table
}

#[test]
fn the_support_table_in_the_docs_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/schemes.md");
    let text = std::fs::read_to_string(path).unwrap();
    let start = text.find("| Preset | Scheme |").unwrap();
    let end = start + text[start..].find("\n\n").unwrap() + 1;
    if std::env::var_os("BITTILE_UPDATE_DOCS").is_some() {
        std::fs::write(path, format!("{}{}{}", &text[..start], support_table(), &text[end..])).unwrap();
    } else {
        assert_eq!(&text[start..end], support_table(), "run this test with BITTILE_UPDATE_DOCS=1");
    }
}
