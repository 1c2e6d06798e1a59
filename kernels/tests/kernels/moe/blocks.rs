//! Whole blocks give the reference's result: published ones, random ones, and those with unlike experts.

use bittile_formats::{Activation, DType, GlobalScale, StaticInput};
use bittile_kernels::MoeOptions;
use bittile_kernels::moe::realistic_routing;
use bittile_runtime::Tiling;
use bittile_tools::ranks::MoeParallel;
use bittile_tools::ranks::MoeSplit;

use super::*;

#[test]
fn published_blocks_choose_the_same_experts_and_give_the_same_output() {
    let mut blocks = 0;
    for case in Case::all() {
        for name in case.checkpoint.moe_names() {
            let (block, stored) =
                (case.checkpoint.moe(&name).unwrap(), |part| case.expected.get(&format!("{name}.{part}")));
            let [x, output, ids, weights] =
                ["moe_input", "moe_output", "topk_ids", "topk_weights"].map(|p| stored(p).unwrap());
            let cuts = [("a100", 1, MoeSplit::Experts), ("h100", 1, MoeSplit::Experts)];
            let more = [("h100", 3, MoeSplit::Experts), ("a100", 3, MoeSplit::Inner), ("h100", 2, MoeSplit::Inner)];
            for (gpu, ranks, split) in cuts.into_iter().chain(more.into_iter().take(effort(2, 3))) {
                let parallel = MoeParallel::new(ranks, split);
                let (y, routing) = parallel.run(&device(gpu), &block, MoeOptions::default(), &x, None).unwrap();
                let what = format!("{} on {gpu}, {parallel:?}", case.name);
                assert_eq!(routing.ids, ids.to_i32().unwrap(), "{what}");
                assert!(reference::relative_l2(&routing.weights, &weights.to_f32()) < 1e-5, "{what}");
                assert!(reference::relative_l2(&y.to_f32(), &output.to_f64()) <= 1.2e-2, "{what}");
            }
            blocks += 1;
        }
    }
    assert!(blocks >= 2);
}

#[test]
fn experts_with_offsets_or_multipliers() {
    let case = |(seed, (gpu, [gate, down], count)): (u64, (&str, [&str; 2], usize))| {
        let mut mixed = block(gate, [3, 320, 96], 2, seed);
        let downs = block(down, [3, 320, 96], 2, seed).experts;
        mixed.experts.iter_mut().zip(downs).for_each(|(expert, other)| expert.down = other.down);
        let routing = skewed(&mut fastrand::Rng::with_seed(seed), count, 3, 2);
        fault(&Moe::new(&device(gpu), &mixed).unwrap(), &mixed, &tokens(&mixed, count, seed), &routing)
    };
    let mlx = "w=int4:g64:offset,a=bf16";
    let cases = [("a100", ["Q4_K", "Q6_K"], 3), ("h100", ["Q2_K", "IQ4_XS"], 70), ("b200", [mlx, "Q5_K,a=bf16"], 20)];
    assert_no_faults((0..).zip(cases).filter_map(case));
}

/// Most slots go to a few experts, some to none, and a token may name one expert twice.
fn skewed(rng: &mut fastrand::Rng, count: usize, experts: usize, top_k: usize) -> Routing {
    let (power, shift) = (rng.i32(1..6), rng.usize(..experts));
    let mut id = |_| match rng.u8(..12) {
        0 => -1,
        _ => (((rng.f64().powi(power) * experts as f64) as usize + shift) % experts) as i32,
    };
    let ids = (0..count * top_k).map(&mut id).collect();
    Routing { top_k, ids, weights: (0..count * top_k).map(|_| rng.f32() - 0.25).collect() }
}

#[test]
fn random_widths_numbers_of_experts_and_skewed_routing() {
    let case = |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (bits, experts) = (2 + seed % 7, [1, 256, 3, 8, 33, 128, 2, 61][seed as usize % 8]);
        let scales = ["g32", "g64:zp", "channel", "g128", "channel:zp"][rng.usize(..5)];
        let text = format!("w=int{bits}:{scales},a={}", ["f16", "bf16"][rng.usize(..2)]);
        let (sizes, top_k) = ([experts, rng.usize(17..200), rng.usize(9..100)], rng.usize(1..=experts.min(8)));
        let mut block = block(&text, sizes, top_k, seed);
        block.activation = [
            Activation::Silu,
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::ClampedSwiglu { limit: 0.5, alpha: 1.702 },
        ][rng.usize(..4)];
        block.shared = rng.bool().then(|| block.experts[0].clone());
        if rng.bool() {
            block = with_layers(block, |layer, seed, is_up| with_bias(layer, 2 * seed + u64::from(is_up)));
        }
        if experts > 2 && rng.u8(..3) == 0 {
            block = block.select_experts(&[experts - 1, 0]).unwrap();
        }
        let count = [1, rng.usize(2..17), rng.usize(17..150)][seed as usize % 3];
        let moe = Moe::new(&device(["a100", "h100"][rng.usize(..2)]), &block).unwrap();
        let fault = fault(&moe, &block, &tokens(&block, count, seed), &skewed(&mut rng, count, experts, top_k));
        fault.map(|fault| format!("seed {seed}: {fault}"))
    };
    assert_no_faults((0..effort(16, 400) as u64).filter_map(case));
}

#[test]
fn the_widths_of_real_models_with_their_default_tilings() {
    let cases = [
        ("w=int4:g128,a=bf16", [8, 2048, 768], 8, 1),
        ("MXFP4A16", [4, 2880, 2880], 4, 1),
        ("w=int4:g128,a=bf16", [2, 2048, 768], 2, 300),
        ("MXFP4A16", [2, 2880, 2880], 1, 270),
        ("FP8_BLOCK", [2, 2048, 768], 2, 300),
    ];
    for (text, sizes, top_k, count) in cases.into_iter().take(effort(1, 5)) {
        let (block, options) = (block(text, sizes, top_k, 1), MoeOptions::default());
        let accuracy = moe::verify(&device("h100"), &block, options, MoeParallel::default(), count, 2).unwrap();
        assert!(accuracy.passed(), "{text} {sizes:?}, M = {count}: {accuracy:?}");
    }
}

/// Gives each expert input scales of its own. Gate and up share theirs, unless `apart`.
fn with_input_scales(block: MoeBlock, apart: bool) -> MoeBlock {
    with_layers(block, |layer, seed, is_up| {
        let step = (seed + u64::from(apart && is_up)) as f32;
        let zero =
            if layer.scheme.input.is_some_and(|input| !input.symmetric && !input.dynamic) { step as i32 } else { 0 };
        layer.with_input(StaticInput { scale: 0.02 + step / 128.0, zero, global: 1.3 + step }).unwrap()
    })
}

#[test]
fn every_kind_of_scheme_on_every_gpu() {
    let schemes = [
        ("h100", "FP8_BLOCK"),
        ("rtx5090", "NVFP4"),
        ("t4", "w=int8:channel,a=int8:tensor:static:zp,dtype=f16"),
        ("a100", "w=int4:g128,a=int8:tensor,dtype=f16"),
        ("b200", "MXFP8"),
        ("a100", "w=int4:g128,a=int4:token:zp,dtype=f16"),
        ("rtx4090", "W4AFP8"),
        ("h100", "NF4"),
        ("rtx5090", "MXFP4"),
        ("h100", "w=int8:channel,a=int8:token:vllm,dtype=f16"),
        ("h100", "w=e4m3:b128x128:f32,a=e4m3:g128:ue8m0,dtype=bf16"),
        ("a100", "w=e2m1:g16:e4m3:global,a=e2m1:g16:modelopt,dtype=f16"),
        ("h100", "w=e5m2:channel,a=e5m2:token,dtype=bf16"),
        ("h100", "w=int1:g32:zp,a=bf16"),
        ("h100", "w=e3m2:g32:e8m0,a=bf16"),
    ];
    let mut faults = Vec::new();
    for (index, (own, text)) in schemes.into_iter().enumerate() {
        let block = with_input_scales(block(text, [3, 256, 160], 2, 1), false);
        let others = GPUS.into_iter().filter(|&gpu| gpu != own && (gpu != "t4" || scheme(text).dtype == DType::F16));
        for gpu in [own].into_iter().chain(others).take(effort(1, 6)) {
            let moe = Moe::new(&device(gpu), &block).unwrap();
            for count in [3, 90].into_iter().cycle().skip(index + 1).take(effort(1, 2)) {
                faults.extend(fault(&moe, &block, &tokens(&block, count, 2), &realistic_routing(count, 3, 2, 3)));
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn each_expert_and_projection_may_order_and_quantize_its_input_in_its_own_way() {
    let reordered = |text, apart: bool| {
        with_layers(block(text, [3, 192, 128], 2, 1), |layer, seed, is_up| {
            act_order(layer, seed + 9 * u64::from(apart && is_up))
        })
    };
    let mut only_up = block("w=int4:g32,a=f16", [3, 200, 64], 2, 1);
    only_up.experts[1].up = act_order(only_up.experts[1].up.clone(), 1);
    let cases = [
        ("h100", 70, reordered("w=int4:g32:zp,a=f16", false)),
        ("a100", 2, reordered("w=int3:g64,a=bf16", true)),
        ("a100", 20, reordered("w=int4:g64,a=int8:token,dtype=f16", false)),
        ("h100", 5, with_input_scales(block("w=e4m3:tensor,a=e4m3:tensor:static", [3, 128, 64], 2, 1), true)),
        ("a100", 5, only_up),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, count, block)| {
        let moe = Moe::new(&device(gpu), &block).unwrap();
        fault(&moe, &block, &tokens(&block, count, 2), &realistic_routing(count, 3, 2, 3))
    }));
}

#[test]
fn experts_may_differ_in_scheme_and_the_shared_one_in_width() {
    let mut mixed = block("w=int4:g32,a=f16", [5, 96, 64], 2, 1);
    let (wide, narrow) =
        (block("w=int8:channel,a=f16", [5, 96, 64], 2, 2), block("w=int2:g32,a=f16", [1, 96, 160], 1, 3));
    for index in [0, 3] {
        mixed.experts[index].up = wide.experts[index].up.clone();
    }
    mixed.shared = narrow.experts.first().cloned();
    let moe = Moe::new(&device("a100"), &mixed).unwrap();
    assert_eq!(moe.weights().map(|stack| stack.spec().experts).collect::<Vec<_>>(), [2, 2, 2, 3, 3, 3, 1, 1, 1]);
    for count in [4, 37] {
        assert_computes(&moe, &mixed, &tokens(&mixed, count, 4), &realistic_routing(count, 5, 2, 5));
    }
}

#[test]
fn any_tiling_and_any_cut_of_k_gives_the_result() {
    let block = with_layers(block("w=int4:g64,a=f16", [4, 320, 272], 2, 1), |layer, seed, _| with_bias(layer, seed));
    let (small, large) = (Tiling::new(8, 32, 64).warps(2), Tiling::new(64, 64, 64));
    let cases = [
        ("a100", 7, small.split(3), small.split(2)),
        ("a100", 7, small.persistent(5), Tiling::new(16, 64, 128)),
        ("h100", 150, large.persistent(7), Tiling::new(40, 128, 64).split(2)),
        ("h100", 150, large, Tiling::new(128, 128, 64).warps(8).persistent(3)),
        ("h100", 70, large.persistent(5).stream_k(false), large.persistent(3).stream_k(false)),
    ];
    assert_no_faults(cases.into_iter().filter_map(|(gpu, count, gate_up, down)| {
        let moe = Moe::with_options(&device(gpu), &block, MoeOptions::default().tilings(gate_up, down)).unwrap();
        let routing = skewed(&mut fastrand::Rng::with_seed(1), count, 4, 2);
        fault(&moe, &block, &tokens(&block, count, 2), &routing).map(|fault| format!("{gate_up}, {down}: {fault}"))
    }));
}

#[test]
fn gate_and_up_keep_their_own_global_scales() {
    let mut block = block("w=e2m1:g16:e4m3:global,a=f16", [1, 64, 16], 1, 1);
    let uniform = |layer: &mut Layer, global| {
        let (scheme, n, k) = (layer.scheme.weights, layer.weights.rows(), layer.weights.cols());
        let ones = QuantizedMatrix::builder(scheme, n, k).codes(vec![scheme.code.nearest(1.0); n * k]);
        layer.weights = ones.scales(vec![1.0; n * k / 16]).global_scales(vec![global]).build().unwrap();
    };
    let globals = [GlobalScale::Multiply(0.5), GlobalScale::Divide(20.0), GlobalScale::Multiply(1.0)];
    layers(&mut block.experts[0]).into_iter().zip(globals).for_each(|(layer, global)| uniform(layer, global));
    // Gate is 32, which SiLU leaves as it is, and up is 3.2.
    let y = run(&Moe::new(&device("a100"), &block).unwrap(), &[1.0; 64], None).unwrap();
    assert_eq!(y, [16.0 * DType::F16.round(32.0 * 3.2); 64]);
}

#[test]
fn equal_inputs_give_equal_bits() {
    let (block, t) = (block("w=int4:g64,a=f16", [4, 256, 128], 3, 1), Tiling::new(8, 64, 64));
    for (count, tiling) in [(5, t.split(2)), (21, t.persistent(5))] {
        let moe = Moe::with_options(&device("a100"), &block, MoeOptions::default().tilings(tiling, tiling)).unwrap();
        let outputs = || bits(&run(&moe, &tokens(&block, count, 2), None).unwrap());
        let first = outputs();
        assert!((0..effort(10, 100)).all(|_| outputs() == first), "{tiling}");
    }
}

#[test]
fn a_batch_invariant_token_depends_on_neither_its_batch_nor_the_tilings() {
    let cases = [
        ("h100", "FP8_BLOCK", false),
        ("a100", "w=int4:g128,a=bf16", false),
        ("h100", "w=int4:g128,a=bf16", true),
        ("a100", "w=int4:g128,a=int8:token,dtype=f16", false),
    ];
    for (gpu, text, plain_shared) in cases.into_iter().take(effort(3, 4)) {
        let mut block = block(text, [5, 1024, 128], 2, 1);
        block.router.kind = bittile_formats::RouterKind::SoftmaxThenTopK { renormalize: false };
        if plain_shared {
            block = with_plain_shared(block, 288, 1);
        }
        let block = block.with_types(scheme(text).dtype, DType::F32).unwrap();
        let (options, row) = (MoeOptions::default().batch_invariant(true), tokens(&block, 1, 2));
        let moe = Moe::with_options(&device(gpu), &block, options).unwrap();
        let alone = run(&moe, &row, None).unwrap();
        assert_computes(&moe, &block, &row, &reference::route(&block.router, &row).unwrap());

        let other = Tiling::new(32, 32, 128).warps(2).stages(2);
        let forced = Moe::with_options(&device(gpu), &block, options.tilings(other, other)).unwrap();
        let sizes = [(&forced, 4), (&moe, 257), (&moe, 16), (&moe, 64), (&moe, 4)];
        for (moe, count) in sizes.into_iter().take(effort(3, 5)) {
            let (mut x, places) = (tokens(&block, count, 3), [0, count / 2, count - 1]);
            places.iter().for_each(|place| x[place * 1024..][..1024].copy_from_slice(&row));
            let y = run(moe, &x, None).unwrap();
            assert!(places.iter().all(|place| bits(&y[place * 1024..][..1024]) == bits(&alone)), "{text}, M = {count}");
        }
    }
    let by_tensor = block("w=int8:channel,a=int8:tensor", [2, 64, 64], 1, 1);
    assert_refused(
        Moe::with_options(&device("a100"), &by_tensor, MoeOptions::default().batch_invariant(true)),
        "whole batch",
    );
}
