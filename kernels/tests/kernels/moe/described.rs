//! Every part that a block's description can have: alone, all together, and as published models have them.

use bittile_formats::check::{self, Options, Snapshot};
use bittile_formats::{
    Activation, Checkpoint, DType, Latent, Norm, Parameter, RouterKind, Score, Scoring, StaticInput, TensorFile,
};
use bittile_kernels::moe::MoeTuning;
use bittile_kernels::{LiveLayers, MoeOptions, RowRange};
use bittile_runtime::tune::{Search, Tunable};
use bittile_tools::ranks::{MoeParallel, MoeSplit};

use super::*;

const SIZES: [usize; 3] = [4, 160, 128];
const INT4: &str = "w=int4:g32,a=f16";
const STATIC_FP8: &str = "w=e4m3:tensor,a=e4m3:tensor:static,dtype=bf16";

#[test]
fn blocks_from_the_field_choose_the_same_experts_and_give_the_same_output() {
    let (mut faults, mut blocks) = (Vec::new(), 0);
    for entry in cases_folder().with_file_name("field-checkpoints").read_dir().unwrap() {
        let (folder, case) = entry.map(|entry| (entry.path(), entry.file_name().into_string().unwrap())).unwrap();
        if !case.contains("moe") && !case.contains("gptoss") {
            continue;
        }
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let expected = TensorFile::open(folder.join("expected.safetensors")).unwrap();
        for name in checkpoint.moe_names() {
            let [x, output, ids, weights] = ["moe_input", "moe_output", "topk_ids", "topk_weights"]
                .map(|part| expected.get(&format!("{name}.{part}")).unwrap());
            let block = checkpoint.moe(&name).unwrap();
            let limit = if block.layers().any(|layer| layer.scheme.input.is_some()) { 5e-2 } else { 1.2e-2 };
            let whole = ["a100", "h100", "b200"].map(|gpu| (gpu, MoeParallel::default()));
            for (gpu, parallel) in whole.into_iter().chain([("h100", MoeParallel::new(2, MoeSplit::Experts))]) {
                let why = match parallel.run(&device(gpu), &block, MoeOptions::default(), &x, None) {
                    Ok((_, routing)) if routing.ids != ids.to_i32().unwrap() => "other experts".into(),
                    Ok((y, routing)) => {
                        let of_weights = reference::relative_l2(&routing.weights, &weights.to_f32());
                        match reference::relative_l2(&y.to_f32(), &output.to_f64()) {
                            error if error <= limit && of_weights < 1e-5 => continue,
                            error => format!("errors of {error:.1e}, and of {of_weights:.1e} in the weights"),
                        }
                    }
                    Err(error) => error.to_string(),
                };
                faults.push(format!("{case} on {gpu}, {parallel:?}: {why}"));
            }
            blocks += 1;
        }
    }
    assert_no_faults(faults);
    assert!(blocks >= 3);
}

fn noise(dtype: DType, shape: &[usize], middle: f32, seed: u64) -> HostTensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(|_| middle + (rng.f32() - 0.5) / 4.0).collect();
    HostTensor::from_f32(dtype, shape, &values).unwrap()
}

fn vector(name: &str, len: usize, middle: f32, seed: u64) -> Parameter {
    Parameter::new(name, noise(DType::Bf16, &[len], middle, seed))
}

fn unquantize(layer: &mut Layer, seed: u64) {
    let (shape, dtype) = ([layer.weights.rows(), layer.weights.cols()], layer.scheme.dtype);
    let old = std::mem::replace(layer, Layer::unquantized(&noise(dtype, &shape, 0.0, seed), dtype).unwrap());
    (layer.name, layer.bias) = (old.name, old.bias);
}

/// Changes to a block. Each takes a seed.
type Part = fn(&mut MoeBlock, u64);

const SHARED: Part = |block, seed| {
    let text = block.experts[0].up.scheme.to_string();
    let mut shared = super::block(&text, [1, block.hidden(), 256], 1, !seed).experts.remove(0);
    layers(&mut shared).into_iter().for_each(|layer| layer.name.insert_str(0, "shared_"));
    block.shared = Some(shared);
};
/// One that takes the tokens in another form than NVFP4 or int8 experts do.
const FP8_SHARED: Part = |block, seed| {
    let mut shared = super::block(STATIC_FP8, [1, block.hidden(), 256], 1, !seed).experts.remove(0);
    layers(&mut shared).into_iter().for_each(|layer| layer.name.insert_str(0, "shared_"));
    block.shared = Some(shared);
};
const PLAIN_SHARED: Part = |block, seed| *block = with_plain_shared(block.clone(), 72, seed);
const SHARED_GATE: Part = |block, seed| block.shared_gate = Some(vector("open.weight", block.hidden(), 0.0, seed));
const UNGATED: Part = |block, _| {
    block.activation = Activation::Relu2;
    for expert in block.experts.iter_mut().chain(&mut block.shared) {
        *expert = Expert::ungated(expert.up.clone(), expert.down.clone()).unwrap();
    }
};
const CLAMPED: Part = |block, _| block.activation = Activation::ClampedSilu { limit: 0.25 };
const WEIGHTS_INPUT: Part = |block, _| block.weights_input = true;
const NORMS: Part = |block, seed| {
    let hidden = block.hidden();
    block.input_norm = Some(Norm::new(vector("norm.weight", hidden, 1.0, seed), 1e-2));
    block.router.norm = Some(Norm::new(vector("gate.scale", hidden, 2.0, !seed), 0.5));
    block.router.expert_scales = Some(vector("gate.per_expert_scale", block.router.experts(), 1.0, seed));
    block.router.logit_scale = 0.3;
};
const LATENT: Part = |block, seed| {
    let (scheme, hidden) = (block.experts[0].up.scheme, block.hidden());
    block.experts = super::block(&scheme.to_string(), [SIZES[0], 64, SIZES[2]], 1, seed).experts;
    let [mut to, mut from] = [[64, hidden], [hidden, 64]].map(|shape| random_layer(scheme, shape, seed));
    (to.name, from.name) = ("to".into(), "from".into());
    block.latent = Some(Latent::new(to, with_bias(from, seed)));
};
const PLAIN_LATENT: Part = |block, seed| {
    block.latent.iter_mut().flat_map(|own| [&mut own.to, &mut own.from]).for_each(|layer| unquantize(layer, seed));
};
const BIASES: Part = |block, _| *block = with_layers(block.clone(), |layer, seed, _| with_bias(layer, seed));
/// One expert whole, and one matrix of each of the others.
const PARTLY_PLAIN: Part = |block, seed| {
    (seed..).zip(layers(&mut block.experts[0])).for_each(|(seed, layer)| unquantize(layer, seed));
    for (which, expert) in block.experts[1..].iter_mut().enumerate() {
        unquantize(layers(expert)[which], seed);
    }
};
const ALL_PLAIN: Part = |block, seed| (seed..).zip(block.layers_mut()).for_each(|(seed, own)| unquantize(own, seed));
const OWN_SCALES: Part = |block, seed| {
    for (index, expert) in (seed..).zip(block.experts.iter_mut().chain(&mut block.shared)) {
        let input = StaticInput { scale: 0.02 + index as f32 / 128.0, zero: 0, global: 1.3 + index as f32 };
        layers(expert).into_iter().for_each(|layer| layer.input = input);
    }
};

const CASES: [(&str, &str, &[Part]); 15] = [
    ("h100", INT4, &[LATENT, SHARED, SHARED_GATE, NORMS, WEIGHTS_INPUT, PARTLY_PLAIN]),
    ("a100", STATIC_FP8, &[LATENT, SHARED, UNGATED, OWN_SCALES, PLAIN_LATENT]),
    ("h100", "FP8_BLOCK", &[PLAIN_SHARED, SHARED_GATE, CLAMPED]),
    ("t4", INT4, &[SHARED, BIASES, ALL_PLAIN]),
    ("rtx5090", "NVFP4", &[PLAIN_SHARED, SHARED_GATE, OWN_SCALES]),
    ("b200", "MXFP8", &[SHARED, NORMS]),
    ("a100", "w=int8:channel,a=int8:token,dtype=f16", &[SHARED, SHARED_GATE, UNGATED]),
    ("h100", STATIC_FP8, &[PLAIN_SHARED, WEIGHTS_INPUT, OWN_SCALES]),
    ("h100", STATIC_FP8, &[SHARED, SHARED_GATE, NORMS, OWN_SCALES]),
    ("b200", "w=int8:channel,a=int8:tensor:static,dtype=f16", &[SHARED, WEIGHTS_INPUT, OWN_SCALES]),
    ("t4", INT4, &[PLAIN_SHARED, SHARED_GATE, BIASES]),
    ("a100", INT4, &[LATENT, PLAIN_SHARED, SHARED_GATE, NORMS]),
    ("h100", "w=int4:g32,a=bf16", &[LATENT, UNGATED, ALL_PLAIN]),
    ("h100", "FP8_DYNAMIC", &[BIASES, PARTLY_PLAIN]),
    ("rtx4090", "w=int4:g128,a=int8:tensor,dtype=f16", &[SHARED, WEIGHTS_INPUT, BIASES]),
];

fn described(text: &str, parts: &[Part], seed: u64) -> MoeBlock {
    let mut block = block(text, SIZES, 2, seed);
    block.router.kind = RouterKind::Scored(Scoring::new(Score::SqrtSoftplus, true));
    parts.iter().for_each(|part| part(&mut block, seed));
    block
}

#[test]
fn each_part_runs_with_few_tokens_and_with_many_whole_or_cut() {
    let mut faults = Vec::new();
    for (index, (gpu, text, parts)) in CASES.into_iter().enumerate() {
        let (block, whole) = (described(text, parts, 1), MoeParallel::default());
        let [one, other] = if index % 2 == 0 { [3, 70] } else { [70, 3] };
        let cut = MoeParallel::new(2, [MoeSplit::Experts, MoeSplit::Inner][index / 2 % 2]);
        let calls = [(one, whole), (other, cut), (other, whole), (1, whole), (16, whole), (300, whole)];
        for (count, parallel) in calls.into_iter().take(effort(if index < 4 { 2 } else { 1 }, 6)) {
            let outcome = moe::verify(&device(gpu), &block, MoeOptions::default(), parallel, count, 2);
            if !outcome.as_ref().is_ok_and(|accuracy| accuracy.passed()) {
                faults.push(format!("case {index}, M = {count}, {parallel:?}: {outcome:?}"));
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn the_router_s_launch_quantizes_the_tokens_in_both_forms() {
    let cases: [(&str, &str, &[Part], usize); 3] = [
        ("b200", "NVFP4,dtype=bf16", &[FP8_SHARED, UNGATED, OWN_SCALES], 1),
        ("h100", "NVFP4,dtype=bf16", &[FP8_SHARED, NORMS, OWN_SCALES], 8),
        ("h100", "FP8_DYNAMIC,dtype=bf16", &[FP8_SHARED, SHARED_GATE, OWN_SCALES], 3),
    ];
    for (gpu, text, parts, count) in cases {
        let (device, block) = (device(gpu), described(text, parts, 1));
        let (moe, x) = (Moe::new(&device, &block).unwrap(), moe::random_tokens(&block, count, 2).unwrap());
        let routing = reference::route(&block.router, &x).unwrap();
        device.start_profile().unwrap();
        let y = run(&moe, &x, None).unwrap();
        let launches = Vec::from_iter(device.take_profile().into_iter().map(|launch| launch.kernel));
        assert_eq!([launches.len(), moe.plan().steps(count).unwrap().len()], [5; 2], "{text}: {launches:?}");
        let error = reference::relative_l2(&y, &reference::moe(&block, &x, &routing).unwrap());
        assert!(error <= moe::tolerance(&block), "{text} on {gpu}: {error}");
        assert_computes(&moe, &block, &x, &routing);
    }
}

#[test]
fn a_given_routing_gives_the_output_of_the_router_s_own() {
    for (index, (gpu, text, parts)) in CASES.into_iter().enumerate().step_by(2).take(effort(3, 7)) {
        let (device, block) = (device(gpu), described(text, parts, 1));
        let options = MoeOptions::default().batch_invariant(index == 2);
        let (stream, moe) = (Stream::new(&device).unwrap(), Moe::with_options(&device, &block, options).unwrap());
        let values = moe::random_tokens(&block, 3, 2).unwrap();
        let x = Tensor::from_f32(&device, moe.plan().dtype(), [3, block.hidden()], &values).unwrap();
        let (y, routing) = moe.run(&stream, &x, None).unwrap();
        let [own, given] = [y.to_f32(&stream), run(&moe, &values, Some(&routing.to_host(&stream).unwrap()))];
        assert!(reference::relative_l2(&given.unwrap(), &own.unwrap()) < 1e-3, "case {index}");
    }
}

#[test]
fn every_part_reloads_and_is_seen_by_the_checker() {
    for (index, (gpu, text, parts)) in CASES.into_iter().enumerate().take(effort(4, CASES.len())) {
        let (device, [old, new]) = (device(gpu), [1, 2].map(|seed| described(text, parts, seed)));
        let (stream, all) = (Stream::new(&device).unwrap(), Options::default());
        let [moe, fresh] = [&old, &new].map(|block| Moe::new(&device, block).unwrap());
        let [live, wanted] = [&moe, &fresh].map(|moe| {
            let mut live = LiveLayers::new(&stream);
            live.add_moe(moe).map(|()| live).unwrap()
        });
        let before = Snapshot::of(&live).unwrap();
        live.scramble(&all, 1).unwrap();
        let changed = check::compare(&before, &live, &all).failures.len();
        assert_eq!(changed, check::WeightSource::names(&live).len(), "case {index}");

        moe.reload(&stream, &new).unwrap();
        assert!(check::compare(&wanted, &live, &all).failures.is_empty(), "case {index}");
        let x = moe::random_tokens(&new, 3, 2).unwrap();
        assert_eq!(bits(&run(&moe, &x, None).unwrap()), bits(&run(&fresh, &x, None).unwrap()), "case {index}");
        assert_refused(moe.reload(&stream, &described(text, &[], 1)), "cannot reload in place");
    }
}

#[test]
fn the_tuner_s_check_passes_every_gemm_of_such_blocks() {
    for (index, (gpu, text, parts)) in CASES.into_iter().enumerate().take(effort(3, CASES.len())) {
        let (device, block) = (device(gpu), described(text, parts, 1));
        let jobs = MoeTuning::new(device.info(), &block, MoeOptions::default(), [RowRange::of(16)]).unwrap();
        for job in jobs.iter().step_by(effort(3, 1)) {
            let (stream, mut bench) = (Stream::new(&device).unwrap(), job.bench(&device).unwrap());
            assert_eq!(bench.check(&stream, job.candidates()[0]).unwrap(), None, "case {index}");
        }
    }
}
