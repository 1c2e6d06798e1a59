//! How much a block does, by the simulator's counters and by ptxas. None of it is a time.

use bittile_formats::{DType, Router, RouterKind};
use bittile_kernels::moe::{MoeTuning, realistic_routing};
use bittile_kernels::{Linear, LinearOptions, MoeOptions, MoePlan, RowRange};
use bittile_runtime::tune::{Search, Tunable};
use bittile_runtime::{Cache, Device, LaunchProfile, Tiling};
use bittile_test_driver::{TestDriver, calls};

use super::*;

/// For each array of packed weights, the bytes that `launches` read of it, and the bytes of one expert.
pub fn weight_traffic<'a>(moe: &'a Moe, launches: &'a [LaunchProfile]) -> impl Iterator<Item = (u64, u64)> + 'a {
    moe.weights().flat_map(move |stack| {
        stack.buffers().iter().flatten().map(move |buffer| {
            let all = launches.iter().flat_map(|launch| &launch.counters.allocations);
            let read = all.filter(|traffic| traffic.address == buffer.address()).map(|traffic| traffic.bytes_read);
            (read.sum(), buffer.len() as u64 / u64::from(stack.spec().experts))
        })
    })
}

#[test]
fn at_decode_an_active_expert_is_read_once_and_an_idle_one_not_at_all() {
    // A step of K that is shorter than a group would ask for its scales again.
    let block = block("w=int4:g64,a=f16", [128, 256, 128], 8, 1);
    for (gpu, count) in [("h100", 1), ("a100", 8), ("h100", 16)] {
        let device = device(gpu);
        let (moe, x) = (Moe::new(&device, &block).unwrap(), tokens(&block, count, 2));
        let routing = reference::route(&block.router, &x).unwrap();
        let active = (0..128).filter(|id| routing.ids.contains(id)).count() as u64;
        device.start_profile().unwrap();
        let y = run(&moe, &x, None).unwrap();
        assert!(reference::relative_l2(&y, &reference::moe(&block, &x, &routing).unwrap()) < moe::tolerance(&block));
        let launches = device.take_profile();
        assert_eq!(
            launches.iter().map(|launch| &*launch.kernel).collect::<Vec<_>>(),
            ["bittile_route", "bittile_gate_up", "bittile_grouped_gemm"]
        );
        for (read, each) in weight_traffic(&moe, &launches) {
            assert_eq!(read, active * each, "{gpu}, M = {count}");
        }
    }
}

/// A block of a real model's sizes, with no weights behind it.
fn outline(text: &str, [experts, hidden, inner]: [usize; 3], top_k: usize, shared: bool) -> MoeBlock {
    let scheme = scheme(text);
    let layer = |n, k| Layer::new(scheme, QuantizedMatrix::placeholder(scheme.weights, n, k).unwrap()).unwrap();
    let expert = Expert::new(layer(inner, hidden), layer(inner, hidden), layer(hidden, inner)).unwrap();
    let mut router = Router::external(experts, hidden, top_k).unwrap();
    router.kind = match shared {
        true => RouterKind::GroupedSigmoid { groups: 8, kept_groups: 4, renormalize: true },
        false => RouterKind::TopKThenSoftmax,
    };
    MoeBlock::new(router, bittile_formats::Activation::Silu, vec![expert.clone(); experts], shared.then_some(expert))
        .unwrap()
}

fn real_models() -> [(&'static str, MoeBlock); 6] {
    [
        ("qwen3", outline("w=int4:g128,a=bf16", [128, 2048, 768], 8, false)),
        ("qwen3f16", outline("W4A16", [128, 2048, 768], 8, false)),
        ("gptoss", outline("MXFP4A16", [32, 2880, 2880], 4, false)),
        ("deepseek", outline("w=int4:g128,a=bf16", [256, 7168, 2048], 8, true)),
        ("mixtral", outline("w=int3:g128,a=bf16", [8, 4096, 14336], 2, false)),
        ("qwen3fp8", outline("FP8_BLOCK", [128, 2048, 768], 8, false)),
    ]
}

#[test]
fn real_models_decode_in_at_most_five_launches_and_prefill_on_warpgroups() {
    let gpu = device("h100");
    for (name, block) in &real_models()[..5] {
        let plan = MoePlan::new(gpu.info(), block, MoeOptions::default()).unwrap();
        assert_eq!([1, 8, 64].map(|count| plan.steps(count).unwrap().len()), [3, 3, 5], "{name}");
        let products = plan.steps(4096).unwrap().into_iter().filter(|step| step.kernel.starts_with('g'));
        assert_eq!(products.filter(|step| step.instructions.iter().any(|i| i.contains("wgmma"))).count(), 2, "{name}");
    }
    let reordered = with_layers(block("W4A16", [4, 256, 256], 2, 1), |layer, seed, _| act_order(layer, seed));
    let mut unlike = block("W4A16", [4, 256, 256], 2, 1);
    unlike.shared = block("W8A16", [1, 256, 512], 1, 1).experts.pop();
    for block in [reordered, unlike] {
        assert_eq!(MoePlan::new(gpu.info(), &block, MoeOptions::default()).unwrap().steps(16).unwrap().len(), 5);
    }
}

#[test]
fn the_defaults_of_real_models_assemble_without_spills() {
    let gpu = device("h100");
    let mut faults = Vec::new();
    for (name, block) in real_models().into_iter().take(effort(2, 6)) {
        let ranges = [16, 4096, 8, 64, 256, 1024].into_iter().take(effort(2, 6)).map(RowRange::of);
        for job in MoeTuning::new(gpu.info(), &block, MoeOptions::default(), ranges).unwrap().iter() {
            let build = |tiling| {
                job.variants(tiling).iter().map(|(family, t)| family.build(&gpu, *t)).collect::<Result<Vec<_>>>()
            };
            for variant in gpu.cache().choose(gpu.info(), job, build).unwrap() {
                let what = format!("{name} M={} {variant:?}", job.size().rows);
                faults.extend(assembly_fault(variant.ptx()).map(|fault| format!("{what}: {fault}")));
            }
        }
    }
    assert_no_faults(faults);
}

/// The warp instructions that one more step of K costs, for each tile of weights.
fn instructions_per_step(kernel: &str, tiles: u64, launch: impl Fn(usize) -> Vec<LaunchProfile>) -> f64 {
    let count = |k| {
        launch(k).iter().find(|launch| launch.kernel == format!("bittile_{kernel}")).unwrap().counters.warp_instructions
    };
    (count(2048) - count(1024)) as f64 / tiles as f64
}

#[test]
fn the_gathering_loop_is_within_a_tenth_of_the_dense_one() {
    for (gpu, t) in [("a100", Tiling::new(16, 128, 128).stages(4)), ("h100", Tiling::new(8, 128, 128).stages(4))] {
        let (device, rows) = (device(gpu), t.m as usize);
        let profile = |work: &dyn Fn()| {
            device.start_profile().unwrap();
            work();
            device.take_profile()
        };
        let dense = instructions_per_step("gemm", 1, |k| {
            let layer = random_layer(scheme("W4A16"), [128, k], 1);
            let linear = Linear::with_options(&device, &layer, LinearOptions::default().tiling(t)).unwrap();
            profile(&|| drop(forward(&linear, &random_input(&layer, rows, 1)).unwrap()))
        });
        let gathering = instructions_per_step("gate_up", 2, |k| {
            let block = block("W4A16", [1, k, 128], 1, 1);
            let moe = Moe::with_options(&device, &block, MoeOptions::default().tilings(t, t)).unwrap();
            profile(&|| drop(run(&moe, &tokens(&block, rows, 1), None).unwrap()))
        });
        let indexed = instructions_per_step("grouped_gemm", 1, |k| {
            let layer = random_layer(scheme("W4A16"), [128, k], 1);
            let grouped =
                bittile_kernels::GroupedLinear::with_options(&device, &[layer], LinearOptions::default().tiling(t))
                    .unwrap();
            let [ids, x, out] = [(DType::I32, 1), (DType::F16, k), (DType::F16, 128)]
                .map(|(dtype, cols)| Tensor::zeros(&device, dtype, [rows, cols]).unwrap());
            let grouping = bittile_kernels::Grouping::Indexed { ids: &ids, weights: None };
            grouped.prepare_for(&x, grouping, &out).unwrap();
            let (stream, workspace) =
                (Stream::new(&device).unwrap(), Buffer::new(&device, grouped.workspace_bytes(rows)).unwrap());
            profile(&|| grouped.forward(&stream, &x, grouping, &mut out.clone(), &workspace).unwrap())
        });
        assert!(gathering.max(indexed) <= 1.1 * dense, "{gpu}: {gathering} and {indexed} against {dense}");
    }
}

#[test]
fn the_workspace_grows_with_the_slots_and_not_with_the_experts() {
    let bytes = |scheme, experts, top_k| {
        let moe = Moe::new(&device("a100"), &block(scheme, [experts, 512, 128], top_k, 1)).unwrap();
        moe.prepare(4096..=4096).unwrap();
        moe.workspace_bytes(200_000) - moe.workspace_bytes(100_000)
    };
    // A slot has an output, an inner activation, an id, a weight, a place and a share of a tile.
    let f16_gains = 4 * (128 / 16 + 1);
    let (bf16, f16) = (("w=int4:g128,a=bf16", 2 * 512 + 2 * 128), ("W4A16", 4 * 512 + 2 * 128 + f16_gains));
    for ((scheme, values), experts, top_k) in [(bf16, 4, 2), (bf16, 256, 2), (bf16, 256, 4), (f16, 4, 2)] {
        let per_slot = bytes(scheme, experts, top_k) / (100_000 * top_k);
        assert!((values..=values + 16).contains(&per_slot), "{scheme}, {experts} experts, top-{top_k}: {per_slot}");
    }
}

#[test]
fn a_launch_through_the_driver_neither_allocates_nor_compiles_nor_waits_nor_reads_back() {
    TestDriver::new().gpu("h100").run(|| {
        let (device, block) = (Device::open("cuda").unwrap(), block("W4A16", [4, 128, 128], 2, 1));
        device.set_cache(Cache::in_memory());
        let (stream, moe, values) =
            (Stream::new(&device).unwrap(), Moe::new(&device, &block).unwrap(), tokens(&block, 200, 1));
        let x = Tensor::from_f32(&device, DType::F16, [200, 128], &values).unwrap();
        let mut out = Tensor::new(&device, DType::F16, [200, 128]).unwrap();
        moe.prepare(200..=200).unwrap();
        let workspace = Buffer::new(&device, moe.workspace_bytes(200)).unwrap();
        // A capture fails on any copy to the host.
        let graph = stream.capture(|| moe.forward(&stream, &x, &mut out, &workspace)).unwrap();
        let counts = || ["cuMemAlloc_v2", "cuModuleLoadDataEx", "cuModuleLoadData", "cuStreamSynchronize"].map(calls);
        let before = counts();
        moe.forward(&stream, &x, &mut out, &workspace).unwrap();
        assert_eq!(counts(), before);
        out.buffer().poison(&stream).unwrap();
        graph.replay().unwrap();
        let expected = reference::moe(&block, &values, &reference::route(&block.router, &values).unwrap()).unwrap();
        assert!(reference::relative_l2(&out.to_f32(&stream).unwrap(), &expected) < moe::tolerance(&block));
    });
}

#[test]
fn tuning_sees_the_rows_that_a_rank_s_own_experts_get() {
    let routing = realistic_routing(4096, 128, 8, 0);
    assert!(
        routing.ids.chunks(8).all(|ids| (0..8).all(|at| (0..128).contains(&ids[at]) && !ids[..at].contains(&ids[at])))
    );
    let busiest = (0..128).map(|id| routing.ids.iter().filter(|&&own| own == id).count()).max().unwrap();
    assert!((2 * 256..4 * 256).contains(&busiest), "{busiest}");

    let ([(_, whole), ..], gpu) = (real_models(), device("h100"));
    let job = |block: &MoeBlock| {
        MoeTuning::new(gpu.info(), block, MoeOptions::default(), [RowRange::of(4096)]).unwrap().remove(1)
    };
    let (whole, rank) = (job(&whole), job(&whole.select_experts(&Vec::from_iter(16..32)).unwrap()));
    let own = routing.ids.iter().filter(|id| (16..32).contains(*id)).count();
    assert_eq!(rank.size().flops, 2.0 * own as f64 * 2048.0 * 768.0);
    assert!(rank.candidates()[0].persistent > 0, "most of a grid for every slot would be idle");
    assert_ne!(rank.problem().unwrap(), whole.problem().unwrap());
}

#[test]
fn the_tuner_s_check_passes_right_candidates_of_unusual_blocks() {
    let mut mixed =
        with_layers(block("w=int4:g32,a=f16", [5, 400, 300], 3, 1), |layer, seed, _| act_order(layer, seed));
    mixed.shared = block("w=int8:channel,a=f16", [1, 400, 600], 1, 2).experts.pop();
    let cases = [
        (mixed, 16, false),
        (block("w=int4:g128,a=int4:token,dtype=f16", [4, 256, 256], 2, 1).select_experts(&[2, 1]).unwrap(), 64, false),
        (block("w=int8:channel,a=int8:tensor", [4, 128, 128], 2, 1), 32, false),
        (block("FP8_BLOCK", [4, 1024, 128], 2, 1), 32, true),
    ];
    let device = device("a100");
    for (index, (block, count, invariant)) in cases.into_iter().enumerate() {
        let options = MoeOptions::default().batch_invariant(invariant);
        for job in MoeTuning::new(device.info(), &block, options, [RowRange::of(count)]).unwrap() {
            let (stream, mut bench) = (Stream::new(&device).unwrap(), job.bench(&device).unwrap());
            for tiling in job.candidates().into_iter().take(effort(1, 12)) {
                match bench.check(&stream, tiling) {
                    Err(bittile_runtime::Error::Compile(_)) if tiling != job.candidates()[0] => {}
                    verdict => assert_eq!(verdict.unwrap(), None, "case {index}, {tiling}"),
                }
            }
        }
    }
}
